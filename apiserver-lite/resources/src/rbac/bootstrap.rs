//! The roles and bindings that every cluster starts with.

use serde_json::{Value, json};

use super::GROUP;
use crate::json::JsonMut;

const READ: &str = "get list watch";
const WRITE: &str = "create delete deletecollection patch update";
const READ_WRITE: &str = "create delete deletecollection get list patch update watch";
const CHANGE: &str = "patch update";
const CERTIFICATES: &str = "certificates.k8s.io";
const COORDINATION: &str = "coordination.k8s.io";
const DISCOVERY: &str = "discovery.k8s.io";
const NETWORKING: &str = "networking.k8s.io";
const STORAGE: &str = "storage.k8s.io";

/// Every default role and binding. The aggregating roles already hold the rules that they gather.
pub fn bootstrap() -> Vec<Value> {
    [for_people(), for_everyone(), for_components(), for_add_ons(), for_certificates()].concat()
}

fn for_people() -> Vec<Value> {
    let (view, edit, admin) = (view(), edit(), admin());
    vec![
        role("cluster-admin", vec![allow("*", "*", "*"), paths("*", "*")]),
        binding("cluster-admin", "Group", "system:masters"),
        gathered_by("admin", role("system:aggregate-to-admin", admin.clone())),
        gathered_by("edit", role("system:aggregate-to-edit", edit.clone())),
        gathered_by("view", role("system:aggregate-to-view", view.clone())),
        gathering("admin", [&edit[..], &view, &admin].concat()),
        gathered_by("admin", gathering("edit", [&edit[..], &view].concat())),
        gathered_by("edit", gathering("view", view)),
    ]
}

fn view() -> Vec<Value> {
    vec![
        allow(READ, "", "bindings configmaps endpoints events limitranges serviceaccounts"),
        allow(READ, "", "namespaces namespaces/status resourcequotas resourcequotas/status services services/status"),
        allow(READ, "", "persistentvolumeclaims persistentvolumeclaims/status pods pods/log pods/status"),
        allow(READ, "", "replicationcontrollers replicationcontrollers/scale replicationcontrollers/status"),
        allow(READ, DISCOVERY, "endpointslices"),
        allow(READ, "apps", "controllerrevisions daemonsets daemonsets/status"),
        allow(READ, "apps", "deployments deployments/scale deployments/status"),
        allow(READ, "apps", "replicasets replicasets/scale replicasets/status"),
        allow(READ, "apps", "statefulsets statefulsets/scale statefulsets/status"),
        allow(READ, "autoscaling", "horizontalpodautoscalers horizontalpodautoscalers/status"),
        allow(READ, "batch", "cronjobs cronjobs/status jobs jobs/status"),
        allow(READ, "metrics.k8s.io", "nodes pods"),
        allow(READ, "policy", "poddisruptionbudgets poddisruptionbudgets/status"),
        allow(READ, NETWORKING, "ingresses ingresses/status networkpolicies"),
        // Nothing is served in this group, but charts still name it, and one can grant only what one holds.
        allow(READ, "extensions", "daemonsets deployments ingresses networkpolicies replicasets"),
    ]
}

fn edit() -> Vec<Value> {
    vec![
        allow(READ_WRITE, "", "pods/attach pods/exec pods/portforward pods/proxy secrets services/proxy"),
        allow("impersonate", "", "serviceaccounts"),
        allow("create", "", "pods/eviction serviceaccounts/token"),
        allow(WRITE, "", "configmaps events persistentvolumeclaims pods serviceaccounts services"),
        allow(WRITE, "", "replicationcontrollers replicationcontrollers/scale"),
        allow(WRITE, "apps", "daemonsets deployments deployments/rollback deployments/scale"),
        allow(WRITE, "apps", "replicasets replicasets/scale statefulsets statefulsets/scale"),
        allow(WRITE, "autoscaling", "horizontalpodautoscalers"),
        allow(WRITE, "batch", "cronjobs jobs"),
        allow(WRITE, "policy", "poddisruptionbudgets"),
        allow(WRITE, NETWORKING, "ingresses networkpolicies"),
        allow(WRITE, "extensions", "daemonsets deployments ingresses networkpolicies replicasets"),
        allow(READ_WRITE, COORDINATION, "leases"),
    ]
}

fn admin() -> Vec<Value> {
    vec![
        allow("create", "authorization.k8s.io", "localsubjectaccessreviews"),
        allow(READ_WRITE, GROUP, "rolebindings roles"),
    ]
}

fn for_everyone() -> Vec<Value> {
    let public = "/healthz /livez /readyz /version /version/";
    let issuer =
        "/.well-known/openid-configuration /.well-known/openid-configuration/ /openid/v1/jwks /openid/v1/jwks/";
    let monitoring = "/healthz /healthz/* /livez /livez/* /metrics /metrics/slis /readyz /readyz/*";
    let about_self = vec![
        allow("create", "authorization.k8s.io", "selfsubjectaccessreviews selfsubjectrulesreviews"),
        allow("create", "authentication.k8s.io", "selfsubjectreviews"),
    ];
    let discovery = vec![paths("get", &format!("/api /api/* /apis /apis/* /openapi /openapi/* {public}"))];
    let metrics = vec![paths("get", monitoring), allow("get", "", "nodes/metrics")];
    let group = |name, groups, rules| [role(name, rules), binding(name, "Group", groups)];
    [
        group("system:basic-user", "system:authenticated", about_self),
        group("system:discovery", "system:authenticated", discovery),
        group("system:public-info-viewer", "system:authenticated system:unauthenticated", vec![paths("get", public)]),
        group("system:service-account-issuer-discovery", "system:serviceaccounts", vec![paths("get", issuer)]),
        group("system:monitoring", "system:monitoring", metrics),
    ]
    .concat()
}

/// Kubelets are not here: the node authorizer gives each only what its own pods need.
fn for_components() -> Vec<Value> {
    let dns = vec![allow("list watch", "", "endpoints services"), allow("list watch", DISCOVERY, "endpointslices")];
    let kubelet_api = vec![
        allow("get list proxy watch", "", "nodes"),
        allow("*", "", "nodes/configz nodes/healthz nodes/log nodes/metrics nodes/pods nodes/proxy nodes/stats"),
    ];
    let user = |name, user, rules| [role(name, rules), binding(name, "User", user)];
    [
        user("system:kube-controller-manager", "system:kube-controller-manager", controllers()),
        user("system:kube-scheduler", "system:kube-scheduler", scheduler()),
        user("system:volume-scheduler", "system:kube-scheduler", volume_scheduler()),
        user("system:node-proxier", "system:kube-proxy", proxy()),
        user("system:kube-dns", "system:kube-dns", dns),
        user("system:keelson-network", "system:keelson-network", vec![allow(READ, "", "nodes")]),
        user("system:keelson-balancer", "system:keelson-network", vec![allow("list watch", "", "services")]),
        balancer_leases(),
        user("system:keelson-ingress", "system:keelson-ingress", ingress()),
        user("system:kubelet-api-admin", "kube-apiserver-kubelet-client", kubelet_api),
    ]
    .concat()
}

fn ingress() -> Vec<Value> {
    vec![
        events(),
        allow("list watch", "", "secrets services"),
        allow("list watch", DISCOVERY, "endpointslices"),
        allow("list watch", NETWORKING, "ingressclasses ingresses"),
        allow("create", NETWORKING, "ingressclasses"),
        allow("patch", NETWORKING, "ingresses/status"),
    ]
}

/// A node that can announce load balancer addresses says so with a Lease.
fn balancer_leases() -> [Value; 2] {
    let name = "system:keelson-balancer-leases";
    let mut role = role(name, vec![allow("create patch", COORDINATION, "leases")]);
    let mut binding = binding(name, "User", "system:keelson-network");
    binding.set("roleRef.kind", "Role");
    for (object, kind) in [(&mut role, "Role"), (&mut binding, "RoleBinding")] {
        object.set("kind", kind);
        object.set("metadata.namespace", "kube-public");
    }
    [role, binding]
}

fn controllers() -> Vec<Value> {
    vec![
        // The garbage collector and namespace deletion reach every kind.
        allow("delete deletecollection get list patch update watch", "*", "*"),
        events(),
        allow("create", COORDINATION, "leases"),
        allow("create", "", "configmaps endpoints persistentvolumeclaims persistentvolumes pods serviceaccounts"),
        allow("create", "apps", "controllerrevisions replicasets"),
        allow("create", "batch", "jobs"),
        allow("create", DISCOVERY, "endpointslices"),
        allow("create", STORAGE, "storageclasses volumeattachments"),
        allow("escalate", GROUP, "clusterroles"),
        allow("create", "authorization.k8s.io", "subjectaccessreviews"),
        named("kubernetes.io/*", allow("approve sign", CERTIFICATES, "signers")),
    ]
}

fn scheduler() -> Vec<Value> {
    vec![
        events(),
        allow("create", COORDINATION, "leases"),
        named("kube-scheduler", allow("get list patch update watch", COORDINATION, "leases")),
        allow(READ, "", "namespaces nodes pods replicationcontrollers services"),
        allow("delete", "", "pods"),
        allow("create", "", "bindings pods/binding"),
        allow(CHANGE, "", "pods/status"),
        allow(READ, "apps", "replicasets statefulsets"),
        allow(READ, "policy", "poddisruptionbudgets"),
        allow(READ, STORAGE, "csidrivers csinodes csistoragecapacities volumeattachments"),
    ]
}

fn volume_scheduler() -> Vec<Value> {
    vec![
        allow("get list patch update watch", "", "persistentvolumeclaims persistentvolumes"),
        allow(READ, STORAGE, "storageclasses"),
    ]
}

fn proxy() -> Vec<Value> {
    vec![
        events(),
        // Pods are read for their host ports, and with namespaces for network policies.
        allow("list watch", "", "endpoints namespaces pods services"),
        // Admission holds the patch to the proxy's own annotations.
        allow("get list patch watch", "", "nodes"),
        allow("list watch", NETWORKING, "networkpolicies servicecidrs"),
        allow("list watch", DISCOVERY, "endpointslices"),
    ]
}

/// Bound to nobody; charts bind their own accounts to these.
fn for_add_ons() -> Vec<Value> {
    let delegator = vec![
        allow("create", "authentication.k8s.io", "tokenreviews"),
        allow("create", "authorization.k8s.io", "subjectaccessreviews"),
    ];
    let provisioner = vec![
        events(),
        allow("watch", "", "events"),
        allow("create delete get list watch", "", "persistentvolumes"),
        allow("get list update watch", "", "persistentvolumeclaims"),
        allow(READ, STORAGE, "storageclasses"),
    ];
    let reader = vec![named("extension-apiserver-authentication", allow(READ, "", "configmaps"))];
    let mut reader = role("extension-apiserver-authentication-reader", reader);
    reader.set("kind", "Role");
    reader.set("metadata.namespace", "kube-system");
    vec![
        role("system:auth-delegator", delegator),
        role("system:persistent-volume-provisioner", provisioner),
        role(
            "system:node-bootstrapper",
            vec![allow("create get list watch", CERTIFICATES, "certificatesigningrequests")],
        ),
        role(
            "system:node-problem-detector",
            vec![events(), allow("get", "", "nodes"), allow("patch", "", "nodes/status")],
        ),
        reader,
    ]
}

/// Bound to nobody. Whoever holds one of the first kind has such requests approved for them.
fn for_certificates() -> Vec<Value> {
    let automatic = ["nodeclient", "selfnodeclient", "selfnodeserver"].map(|kind| {
        let rule = allow("create", CERTIFICATES, &format!("certificatesigningrequests/{kind}"));
        role(&format!("system:{CERTIFICATES}:certificatesigningrequests:{kind}"), vec![rule])
    });
    let approvers = ["kube-apiserver-client", "kube-apiserver-client-kubelet", "kubelet-serving"].map(|signer| {
        let rule = named(&format!("kubernetes.io/{signer}"), allow("approve", CERTIFICATES, "signers"));
        role(&format!("system:{CERTIFICATES}:{signer}-approver"), vec![rule])
    });
    [automatic, approvers].concat()
}

fn words(text: &str) -> Vec<&str> {
    text.split(' ').collect()
}

fn allow(verbs: &str, groups: &str, resources: &str) -> Value {
    json!({"verbs": words(verbs), "apiGroups": words(groups), "resources": words(resources)})
}

fn named(name: &str, mut rule: Value) -> Value {
    rule.push("resourceNames", name);
    rule
}

fn paths(verbs: &str, paths: &str) -> Value {
    json!({"verbs": words(verbs), "nonResourceURLs": words(paths)})
}

fn events() -> Value {
    json!({"verbs": ["create", "patch", "update"], "apiGroups": ["", "events.k8s.io"], "resources": ["events"]})
}

fn object(kind: &str, name: &str) -> Value {
    let metadata = json!({
        "name": name,
        "labels": {"kubernetes.io/bootstrapping": "rbac-defaults"},
        "annotations": {"rbac.authorization.kubernetes.io/autoupdate": "true"},
    });
    json!({"apiVersion": format!("{GROUP}/v1"), "kind": kind, "metadata": metadata})
}

fn role(name: &str, rules: Vec<Value>) -> Value {
    let mut role = object("ClusterRole", name);
    role.set("rules", rules);
    role
}

fn aggregation_label(target: &str) -> String {
    format!("{GROUP}/aggregate-to-{target}")
}

fn gathering(name: &str, rules: Vec<Value>) -> Value {
    let mut role = role(name, rules);
    role.push("aggregationRule.clusterRoleSelectors", json!({"matchLabels": {aggregation_label(name): "true"}}));
    role
}

fn gathered_by(target: &str, mut role: Value) -> Value {
    role.map("metadata.labels").insert(aggregation_label(target), "true".into());
    role
}

fn binding(role: &str, subject_kind: &str, subjects: &str) -> Value {
    let mut binding = object("ClusterRoleBinding", role);
    binding.set("roleRef", json!({"apiGroup": GROUP, "kind": "ClusterRole", "name": role}));
    for name in words(subjects) {
        binding.push("subjects", json!({"apiGroup": GROUP, "kind": subject_kind, "name": name}));
    }
    binding
}
