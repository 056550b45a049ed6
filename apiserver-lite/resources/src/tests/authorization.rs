use super::*;
use crate::rbac::{Policy, bootstrap};
use crate::{Access, node_access};

/// As in `get apps:deployments/scale default web`, or `get /healthz`.
fn access(text: &str) -> Access<'_> {
    let mut words = text.split(' ');
    let [verb, target, namespace, name] = [(); 4].map(|()| words.next().unwrap_or_default());
    let (group, resource) = target.split_once(':').unwrap_or(("", target));
    let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
    let path = Some(target).filter(|target| target.starts_with('/'));
    Access { verb, group, resource, subresource, namespace, name, path, ..Access::default() }
}

fn rbac(kind: &str, name: &str, fields: &str) -> Value {
    decoded(object("rbac.authorization.k8s.io/v1", kind, name, fields))
}

fn bound_to_ann(kind: &str, role: &str) -> Value {
    rbac(
        "RoleBinding",
        role,
        &format!("{{roleRef: {{kind: {kind}, name: {role}}}, subjects: [{{kind: User, name: ann}}]}}"),
    )
}

fn policy(more: &[Value]) -> Policy {
    let mut policy = Policy::default();
    bootstrap().iter().chain(more).for_each(|object| policy.insert(object));
    policy
}

fn granting(rules: &str) -> Policy {
    policy(&[rbac("Role", "own", &format!("{{rules: [{rules}]}}")), bound_to_ann("Role", "own")])
}

#[test]
fn the_default_roles_are_valid_and_each_binding_has_its_role() {
    let defaults = bootstrap();
    for object in &defaults {
        assert_eq!(create(object.clone()).err(), None);
        let is_role =
            |role: &Value| role["kind"] == object.text("roleRef.kind") && role.name() == object.text("roleRef.name");
        assert!(!object.has("roleRef") || defaults.iter().any(is_role), "{}", object.name());
    }
}

#[test]
fn each_component_may_do_its_job_and_no_more() {
    let policy = policy(&[]);
    let cases = [
        ("system:kube-scheduler", "create pods/binding default p", "get secrets default s"),
        ("system:kube-proxy", "watch discovery.k8s.io:endpointslices", "patch nodes/status  a"),
        ("system:kube-dns", "list services", "list pods"),
        ("system:keelson-network", "watch nodes", "patch nodes  a"),
        (
            "system:keelson-network",
            "patch coordination.k8s.io:leases kube-public a",
            "patch coordination.k8s.io:leases kube-system a",
        ),
        ("system:kube-controller-manager", "delete example.com:widgets default w", "create pods/exec default p"),
        ("kube-apiserver-kubelet-client", "create nodes/proxy  a", "list pods"),
        ("nobody", "get /apis/apps/v1", "get /metrics"),
    ];
    for (name, allowed, refused) in cases {
        let may = |what| policy.authorize(&user(name, &["system:authenticated"]), &access(what)).is_some();
        assert_eq!((may(allowed), may(refused)), (true, false), "{name}");
    }
}

#[test]
fn a_rule_allows_exactly_what_it_names() {
    let cases = [
        ("resources: [pods]", "get pods default p", true),
        ("resources: [pods]", "get pods other p", false),
        ("resources: [pods]", "get pods", false),
        ("resources: [pods]", "get pods/log default p", false),
        ("resources: [pods]", "get apps:pods default p", false),
        ("resources: ['*/status']", "get pods/status default p", true),
        ("resources: ['*/status']", "get pods default p", false),
        ("resources: ['pods/*']", "get pods/log default p", false),
        ("resources: ['*'], resourceNames: [p]", "get pods/log default p", true),
        ("resources: ['*'], resourceNames: [p]", "get pods default", false),
    ];
    for (rule, asked, expected) in cases {
        let policy = granting(&format!("{{verbs: [get], apiGroups: [''], {rule}}}"));
        assert_eq!(policy.authorize(&user("ann", &[]), &access(asked)).is_some(), expected, "{rule}: {asked}");
    }
}

#[test]
fn a_grant_ends_with_its_binding() {
    let binding = bound_to_ann("ClusterRole", "view");
    let (mut policy, ann) = (policy(std::slice::from_ref(&binding)), user("ann", &[]));
    let reason = r#"RBAC: allowed by RoleBinding "view/default" of ClusterRole "view" to User "ann""#;
    assert_eq!(policy.authorize(&ann, &access("list pods default")).as_deref(), Some(reason));
    assert!(!policy.rules_review(&ann, "default").lacks("resourceRules"));
    policy.remove(&binding);
    assert_eq!(policy.authorize(&ann, &access("list pods default")), None);
}

#[test]
fn nobody_grants_more_than_they_hold() {
    let check = |policy: &Policy, object| {
        policy.check_escalation(&user("ann", &[]), &object, None).map_err(|it| it.to_string())
    };
    let role = |rule: &str| rbac("Role", "new", &format!("{{rules: [{{apiGroups: [''], {rule}}}]}}"));
    let reader = granting("{verbs: [get], apiGroups: [''], resources: [secrets], resourceNames: [a]}");
    assert_eq!(check(&reader, role("verbs: [get], resources: [secrets], resourceNames: [a]")), Ok(()));
    assert_refused(
        check(&reader, role("verbs: [get], resources: [secrets]")),
        r#"Resources:["secrets"], Verbs:["get"]"#,
    );
    assert_refused(
        check(&reader, role("verbs: ['*'], resources: [secrets], resourceNames: [a]")),
        "not currently held",
    );
    let gathering = rbac("ClusterRole", "new", "{aggregationRule: {clusterRoleSelectors: [{}]}}");
    assert_refused(check(&reader, gathering), "cluster-admin privileges");
    let admin = policy(&[bound_to_ann("ClusterRole", "admin")]);
    assert_eq!(check(&admin, bound_to_ann("ClusterRole", "edit")), Ok(()));
    assert_refused(check(&admin, bound_to_ann("ClusterRole", "cluster-admin")), "not currently held");
    assert_refused(check(&admin, bound_to_ann("Role", "later")), "not found");
    let trusted = granting("{verbs: [bind, escalate], apiGroups: ['*'], resources: [roles, clusterroles]}");
    assert_eq!(check(&trusted, bound_to_ann("ClusterRole", "cluster-admin")), Ok(()));
    assert_eq!(check(&trusted, role("verbs: ['*'], resources: ['*']")), Ok(()));
}

#[test]
fn approving_a_certificate_takes_a_right_to_its_signer() {
    let role =
        "{rules: [{verbs: [approve], apiGroups: ['*'], resources: [signers], resourceNames: ['example.com/*']}]}";
    let binding = "{roleRef: {kind: ClusterRole, name: r}, subjects: [{kind: User, name: ann}]}";
    let policy = policy(&[rbac("ClusterRole", "r", role), rbac("ClusterRoleBinding", "r", binding)]);
    let allowed = |signer: &str, status: &str| {
        let (old, new) = (json!({"spec": {"signerName": signer}}), json!({"status": yaml(status)}));
        let signing = crate::rbac::Signing::of(&new, &old).unwrap();
        signing.permissions().iter().any(|access| policy.authorize(&user("ann", &[]), access).is_some())
    };
    let approved = "{conditions: [{type: Approved, status: 'True'}]}";
    assert!(allowed("example.com/web", approved));
    assert!(
        !allowed("kubernetes.io/kube-apiserver-client", approved) && !allowed("example.com/web", "{certificate: AAEC}")
    );
}

#[test]
fn a_kubelet_reaches_only_what_its_own_pods_use() {
    let cluster = Objects::new([patched(&sample("Pod"), "{spec: {nodeName: a, serviceAccountName: web}}")]);
    let pods_on = |node: &str| {
        cluster.list("pods", "default").into_iter().filter(|pod| pod.text("spec.nodeName") == node).collect()
    };
    let may = |node: &str, access: Access| {
        node_access::authorize(&user(&format!("system:node:{node}"), &["system:nodes"]), &access, &cluster, &pods_on)
    };
    let own = [
        "get secrets default keys",
        "watch secrets default credentials",
        "get configmaps default files",
        "get persistentvolumeclaims default sample-temporary",
        "create serviceaccounts/token default web",
        "get pods default sample",
        "update coordination.k8s.io:leases kube-node-lease a",
    ];
    for asked in own {
        assert!(may("a", access(asked)) && !may("b", access(asked)), "{asked}");
    }
    for asked in
        ["get secrets other keys", "list secrets default", "update secrets default keys", "list pods", "get nodes  b"]
    {
        assert!(!may("a", access(asked)), "{asked}");
    }
    assert!(may("a", Access { selected_node: Some("a"), ..access("watch pods") }));
}
