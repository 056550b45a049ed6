use super::*;
use crate::admission::{Operation, PodSecurity, Request, mutate, validate};
use crate::quota;

fn request<'a>(object: &'a Value, old: Option<&'a Value>, user: &'a User) -> Request<'a> {
    let operation = if old.is_some() { Operation::Update } else { Operation::Create };
    Request {
        operation,
        resource: row(object),
        subresource: None,
        namespace: object.namespace(),
        name: object.name(),
        user,
        old,
    }
}

/// The object as admission leaves it, and the warnings.
fn admit(object: Value, cluster: &Objects) -> Result<(Value, Vec<String>), String> {
    let (given, user) = (decoded(object), User::default());
    let (request, mut object) = (request(&given, None, &user), given.clone());
    let warnings = mutate(&request, &mut object, cluster)
        .and_then(|()| validate(&request, Some(&object), cluster))
        .and_then(|()| PodSecurity::default().validate(&request, &object, cluster));
    Ok((object, warnings.map_err(|denied| denied.to_string())?))
}

fn namespace(metadata: &str) -> Value {
    object("v1", "Namespace", "default", &format!("{{metadata: {{{metadata}}}}}"))
}

#[test]
fn nothing_is_created_in_a_namespace_that_is_absent_or_going() {
    assert_refused(admit(pod("{metadata: {namespace: other}}"), &Objects::new([])), r#"namespaces "other" not found"#);
    let going = Objects::new([namespace("deletionTimestamp: '2026-01-01T00:00:00Z'")]);
    assert_refused(admit(pod("{}"), &going), "is being terminated");
}

#[test]
fn a_pod_gets_its_token_priority_and_tolerations() {
    let cluster = Objects::new([patched(&sample("PriorityClass"), "{globalDefault: true}"), sample("ServiceAccount")]);
    let (admitted, _) = admit(pod("{spec: {serviceAccountName: sample}}"), &cluster).unwrap();
    let spec = &admitted["spec"];
    assert_eq!(
        (spec.int("priority"), spec.text("preemptionPolicy"), spec.items("tolerations").len()),
        (100, "Never", 2)
    );
    assert_eq!(spec["containers"][0]["volumeMounts"][0]["name"], spec["volumes"][0]["name"]);
    assert_eq!(spec["imagePullSecrets"][0]["name"], "registry");
    assert!(!admit(pod("{spec: {automountServiceAccountToken: false}}"), &cluster).unwrap().0.has("spec.volumes"));
}

#[test]
fn a_pod_cannot_name_what_does_not_exist_or_choose_its_own_priority() {
    let cases = [
        ("serviceAccountName: other", r#"serviceaccount "other" not found"#),
        ("priorityClassName: other", "no PriorityClass with name other"),
        ("runtimeClassName: other", r#"RuntimeClass "other" not found"#),
        ("priority: 5", "must not be provided in pod spec"),
        ("overhead: {cpu: 1}", "Overhead set without"),
    ];
    for (fields, cause) in cases {
        assert_refused(admit(pod(&format!("{{spec: {{{fields}}}}}")), &Objects::new([])), cause);
    }
}

#[test]
fn a_claim_takes_the_default_class_unless_it_asks_for_none() {
    let marked = "{metadata: {annotations: {storageclass.kubernetes.io/is-default-class: 'true'}}}";
    let cluster = Objects::new([patched(&sample("StorageClass"), marked)]);
    for (asked, given) in [("null", "sample"), ("''", "")] {
        let claim = patched(&sample("PersistentVolumeClaim"), &format!("{{spec: {{storageClassName: {asked}}}}}"));
        assert_eq!(admit(claim, &cluster).unwrap().0.text("spec.storageClassName"), given);
    }
}

#[test]
fn a_limit_range_gives_defaults_and_bounds() {
    let cluster = Objects::new([sample("LimitRange")]);
    let (admitted, _) = admit(pod("{}"), &cluster).unwrap();
    assert_eq!(admitted["spec"]["containers"][0].text("resources.requests.memory"), "64Mi");
    let cases = [
        ("{limits: {cpu: 3}}", "maximum cpu usage per Container is 2, but limit is 3"),
        ("{limits: {cpu: 5m}}", "minimum cpu usage per Container is 10m, but request is 5m"),
        ("{requests: {cpu: 100m}}", "ratio per Container is 10, but provided ratio is 20.000000"),
    ];
    for (resources, cause) in cases {
        assert_refused(admit(pod_running(&format!("resources: {resources}")), &cluster), cause);
    }
}

#[test]
fn each_security_level_refuses_what_it_should() {
    let confined =
        "allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}, seccompProfile: {type: RuntimeDefault}";
    let secured = |more: &str| pod_running(&format!("securityContext: {{{confined}, {more}}}"));
    let cases = [
        ("privileged", pod("{spec: {hostPID: true}}"), None),
        ("baseline", pod("{}"), None),
        ("baseline", pod("{spec: {hostPID: true}}"), Some(r#""baseline:latest": host namespaces (hostPID=true)"#)),
        (
            "baseline",
            pod("{spec: {volumes: [{name: v, hostPath: {path: /}}]}}"),
            Some(r#"hostPath volumes (volume "v")"#),
        ),
        (
            "baseline",
            pod_running("ports: [{containerPort: 1, hostPort: 1}]"),
            Some(r#"container "main" uses hostPort 1"#),
        ),
        (
            "baseline",
            pod_running("securityContext: {capabilities: {add: [NET_ADMIN]}}"),
            Some("non-default capabilities"),
        ),
        (
            "baseline",
            pod("{spec: {initContainers: [{name: i, securityContext: {privileged: true}}]}}"),
            Some("privileged"),
        ),
        ("restricted", secured("runAsNonRoot: true"), None),
        ("restricted", secured("runAsUser: 1"), Some("runAsNonRoot != true")),
        ("restricted", secured("runAsNonRoot: true, runAsUser: 0"), Some("runAsUser=0")),
        ("misspelt", pod("{}"), Some("restricted:latest")),
    ];
    for (level, pod, cause) in cases {
        let result =
            admit(pod, &Objects::new([namespace(&format!("labels: {{pod-security.kubernetes.io/enforce: {level}}}"))]));
        match cause {
            Some(cause) => assert_refused(result, cause),
            None => assert_eq!(result.map(|(_, warnings)| warnings), Ok(Vec::new())),
        }
    }
}

#[test]
fn a_workload_whose_pods_would_be_refused_gets_a_warning() {
    let cluster = Objects::new([namespace("labels: {pod-security.kubernetes.io/enforce: restricted}")]);
    for kind in ["Deployment", "CronJob", "PodTemplate"] {
        assert!(admit(sample(kind), &cluster).unwrap().1[0].starts_with("would violate PodSecurity"), "{kind}");
    }
}

fn configured() -> PodSecurity {
    let exemptions = "{usernames: [trusted], namespaces: [free], runtimeClasses: [vm]}";
    let defaults = "{enforce: baseline, enforce-version: v1.30, audit: restricted, warn: ''}";
    serde_json::from_value(yaml(&format!("{{defaults: {defaults}, exemptions: {exemptions}}}"))).unwrap()
}

fn labelled(name: &str, labels: &[(&str, &str)]) -> Value {
    let labels = labels.iter().map(|(key, value)| format!("pod-security.kubernetes.io/{key}: {value}"));
    object("v1", "Namespace", name, &format!("{{metadata: {{labels: {{{}}}}}}}", Vec::from_iter(labels).join(", ")))
}

#[test]
fn pod_security_defaults_fill_in_each_label_that_is_missing() {
    let (pod, user) = (decoded(pod("{spec: {hostPID: true}}")), User::default());
    let judge = |labels| {
        let cluster = Objects::new([labelled("default", labels)]);
        configured().validate(&request(&pod, None, &user), &pod, &cluster).map_err(|denied| denied.to_string())
    };
    assert_refused(judge(&[]), "baseline:v1.30");
    assert_refused(judge(&[("enforce", "restricted")]), "restricted:v1.30");
    assert_refused(judge(&[("enforce-version", "latest")]), "baseline:latest");
    assert_eq!(judge(&[("enforce", "privileged")]), Ok(Vec::new()));
}

#[test]
fn an_exempt_pod_is_admitted_and_the_audit_log_says_why() {
    for (name, change, ground) in [
        ("trusted", "{metadata: {namespace: free}}", "namespace"),
        ("trusted", "{spec: {runtimeClassName: vm}}", "user"),
        ("other", "{spec: {runtimeClassName: vm}}", "runtimeClass"),
    ] {
        let (pod, user) = (patched(&decoded(pod("{spec: {hostPID: true}}")), change), user(name, &[]));
        let (request, cluster) = (request(&pod, None, &user), Objects::new([]));
        assert_eq!(configured().validate(&request, &pod, &cluster), Ok(Vec::new()));
        let note = ("pod-security.kubernetes.io/exempt".to_owned(), ground.to_owned());
        assert_eq!(configured().audit_annotations(&request, &pod, &cluster), [note]);
    }
}

#[test]
fn a_namespace_that_enforces_more_is_told_of_its_pods_or_of_its_exemption() {
    let pods = ["{metadata: {name: a}}", "{metadata: {name: b}, spec: {runtimeClassName: vm}}"];
    let cluster = Objects::new(pods.map(|change| patched(&decoded(pod("{spec: {hostPID: true}}")), change)));
    let relabel = |name, from, to| {
        let [old, new] = [from, to].map(|level| labelled(name, &[("enforce", level)]));
        configured().validate(&request(&new, Some(&old), &User::default()), &new, &cluster).unwrap()
    };
    assert_eq!(relabel("default", "privileged", "baseline")[1..], ["a: host namespaces"]);
    assert_eq!(relabel("default", "restricted", "baseline"), [""; 0]);
    assert!(relabel("free", "baseline", "restricted")[0].contains("the policy (enforce=restricted:v1.30) will be"));
}

#[test]
fn a_quota_is_drawn_on_until_it_is_spent() {
    let asking = |memory: &str| decoded(pod_running(&format!("resources: {{limits: {{memory: {memory}}}}}")));
    let mut quota =
        decoded(object("v1", "ResourceQuota", "q", "{spec: {hard: {limits.memory: 100Mi, count/pods: 5}}}"));
    let charge = |quota: &Value, pod: Value| {
        let cluster = Objects::new([quota.clone()]);
        quota::charge(&request(&pod, None, &User::default()), &pod, &cluster).map_err(|denied| denied.to_string())
    };
    assert_refused(charge(&quota, asking("1Mi")), "status unknown for quota");
    let ended = patched(&asking("1Gi"), "{status: {phase: Succeeded}}");
    quota["status"] = quota::status(&quota, &Objects::new([asking("64Mi"), ended]));
    assert_eq!(quota["status"]["used"], json!({"count/pods": "2", "limits.memory": "64Mi"}));
    assert_eq!(charge(&quota, asking("36Mi")).unwrap()[0]["status"]["used"]["limits.memory"], "100Mi");
    let over =
        "exceeded quota: q, requested: limits.memory=37Mi, used: limits.memory=64Mi, limited: limits.memory=100Mi";
    assert_refused(charge(&quota, asking("37Mi")), over);
    assert_refused(charge(&quota, decoded(pod("{}"))), "must specify limits.memory for: main");
    let scoped = patched(&quota, "{spec: {scopes: [Terminating]}}");
    assert_eq!(charge(&scoped, asking("1Gi")), Ok(Vec::new()));
}

fn change_as(user: &User, old: &Value, change: &str, subresource: Option<Subresource>) -> Result<(), String> {
    let new = patched(old, change);
    let request = Request { subresource, ..request(&new, Some(old), user) };
    validate(&request, Some(&new), &Objects::new([])).map_err(|denied| denied.to_string())
}

#[test]
fn a_kubelet_changes_only_its_own_node_and_not_what_steers_pods() {
    let (node, kubelet) = (decoded(sample("Node")), user("system:node:sample", &["system:nodes"]));
    let labelled = |key: &str| format!("{{metadata: {{labels: {{{key}: a}}}}}}");
    for key in ["kubernetes.io/hostname", "node.kubernetes.io/pool", "example.com/rack"] {
        assert_eq!(change_as(&kubelet, &node, &labelled(key), None), Ok(()));
    }
    assert_refused(change_as(&kubelet, &node, &labelled("node-restriction.kubernetes.io/pci"), None), "labels");
    assert_refused(change_as(&kubelet, &node, "{spec: {taints: null}}", None), "taints");
    assert_refused(
        change_as(&user("system:node:other", &["system:nodes"]), &node, "{}", None),
        "not allowed to modify node",
    );
}

#[test]
fn a_kubelet_writes_only_its_own_pods_and_mirror_pods_that_read_nothing() {
    let (kubelet, status) = (user("system:node:a", &["system:nodes"]), Some(Subresource::Status));
    let on = |node: &str| decoded(pod(&format!("{{spec: {{nodeName: {node}}}}}")));
    assert_eq!(change_as(&kubelet, &on("a"), "{status: {phase: Running}}", status), Ok(()));
    assert_refused(change_as(&kubelet, &on("b"), "{}", status), "spec.nodeName set to itself");
    assert_refused(change_as(&kubelet, &on("a"), "{metadata: {labels: {a: b}}}", status), "cannot update labels");
    let create = |pod: &Value| {
        validate(&request(pod, None, &kubelet), Some(pod), &Objects::new([])).map_err(|it| it.to_string())
    };
    let owned = "ownerReferences: [{kind: Node, name: a, uid: '1', controller: true}]";
    let mirror =
        patched(&on("a"), &format!("{{metadata: {{annotations: {{kubernetes.io/config.mirror: x}}, {owned}}}}}"));
    assert_eq!(create(&mirror), Ok(()));
    assert_refused(create(&on("a")), "can only create mirror pods");
    assert_refused(create(&patched(&mirror, "{spec: {imagePullSecrets: [{name: s}]}}")), "reference secrets");
}

#[test]
fn a_kubelet_gets_tokens_only_for_its_own_pods_and_their_audiences() {
    let cluster = Objects::new([patched(&sample("Pod"), "{spec: {nodeName: a}}")]);
    let account = decoded(sample("ServiceAccount"));
    let ask = |node: &str, spec: &str| {
        let kubelet = user(&format!("system:node:{node}"), &["system:nodes"]);
        let request = Request { subresource: Some(Subresource::Token), ..request(&account, None, &kubelet) };
        validate(&request, Some(&yaml(&format!("{{spec: {{{spec}}}}}"))), &cluster).map_err(|denied| denied.to_string())
    };
    let bound = "boundObjectRef: {kind: Pod, name: sample, uid: '1'}";
    assert_eq!(ask("a", &format!("{bound}, audiences: [vault]")), Ok(()));
    assert_refused(ask("a", &format!("{bound}, audiences: [bank]")), "audience");
    assert_refused(ask("b", bound), "on a different node");
    assert_refused(ask("a", ""), "not bound to a pod");
}

#[test]
fn the_proxy_changes_only_its_own_annotations() {
    let (node, proxy) = (decoded(sample("Node")), user("system:kube-proxy", &[]));
    assert_eq!(change_as(&proxy, &node, "{metadata: {annotations: {keelson.dev/proxy-mode: ebpf}}}", None), Ok(()));
    for change in ["{metadata: {annotations: {a: b}}}", "{metadata: {labels: {a: b}}}", "{spec: {taints: null}}"] {
        assert_refused(change_as(&proxy, &node, change, None), "may change only");
    }
}

#[test]
fn a_certificate_request_is_in_its_writers_name_and_never_for_a_superuser() {
    let asking = |groups: &[&str]| {
        let mut subject = rcgen::CertificateParams::default();
        groups.iter().for_each(|group| subject.distinguished_name.push(rcgen::DnType::OrganizationName, *group));
        let pem = subject.serialize_request(&rcgen::KeyPair::generate().unwrap()).unwrap().pem().unwrap();
        let spec = "{spec: {signerName: kubernetes.io/kube-apiserver-client, usages: [client auth], username: admin}}";
        let mut request = object("certificates.k8s.io/v1", "CertificateSigningRequest", "r", spec);
        request.set("spec.request", base64::Engine::encode(&base64::prelude::BASE64_STANDARD, pem));
        request
    };
    let stored = create(asking(&["staff"])).unwrap();
    assert!(!stored.has("spec.username"));
    assert_refused(admit(asking(&["system:masters"]), &Objects::new([])), "system:masters group is not allowed");
    let approve = "{status: {conditions: [{type: Approved, status: 'True'}]}}";
    assert!(update(&stored, approve, Some(Subresource::Approval)).unwrap().is("Approved"));
    assert_refused(update(&stored, approve, Some(Subresource::Status)), "may not add a condition");
}
