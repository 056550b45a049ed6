//! The node authorizer: a kubelet reaches its own node, its own pods, and what those pods use.

use std::sync::Arc;

use serde_json::Value;

use crate::json::Json;
use crate::kinds::pod::references;
use crate::{Access, Cluster, User};

/// Whether the user is a kubelet that may do this. `pods_on` lists the pods bound to a node. Admission narrows the
/// writes allowed here, since it sees the object.
pub fn authorize(
    user: &User,
    access: &Access,
    cluster: &dyn Cluster,
    pods_on: &dyn Fn(&str) -> Vec<Arc<Value>>,
) -> bool {
    let Some(node) = user.node_name().filter(|node| !node.is_empty() && access.path.is_none()) else { return false };
    let Access { verb, namespace, name, .. } = *access;
    let reads = matches!(verb, "get" | "list" | "watch");
    let changes = matches!(verb, "update" | "patch");
    let keeps_own = verb == "create" || name == node && (changes || matches!(verb, "get" | "delete"));
    let used = |names: fn(&Value) -> Vec<&str>| {
        !name.is_empty() && pods_on(node).iter().any(|pod| pod.namespace() == namespace && names(pod).contains(&name))
    };
    let is_on_node =
        |resource| cluster.get(resource, namespace, name).is_some_and(|it| it.text("spec.nodeName") == node);
    let volumes = || volumes_of(&pods_on(node), cluster);
    match (access.group, access.resource, access.subresource) {
        ("", "nodes", "") => verb == "create" || changes || reads && name == node,
        ("", "nodes" | "pods", "status") => changes,
        ("", "pods", "") if reads => verb != "get" && access.selected_node == Some(node) || is_on_node("pods"),
        ("", "pods", "") => matches!(verb, "create" | "delete"),
        ("", "pods", "eviction") => verb == "create",
        ("", "secrets", "") => {
            let unlocks = |volume: &Arc<Value>| references::volume_uses_secret(volume, namespace, name);
            reads && (used(references::secrets) || !name.is_empty() && volumes().iter().any(unlocks))
        }
        ("", "configmaps", "") => reads && used(references::config_maps),
        ("", "persistentvolumeclaims", part @ ("" | "status")) => {
            let claims =
                |pod: &Arc<Value>| pod.namespace() == namespace && references::claims(pod).iter().any(|c| c == name);
            (verb == "get" || changes && part == "status") && pods_on(node).iter().any(claims)
        }
        ("", "persistentvolumes", "") => verb == "get" && volumes().iter().any(|volume| volume.name() == name),
        ("", "serviceaccounts", "") => verb == "get" && used(references::service_account),
        ("", "serviceaccounts", "token") => verb == "create" && used(references::service_account),
        ("", "services", "") | ("node.k8s.io", "runtimeclasses", "") | ("storage.k8s.io", "csidrivers", "") => reads,
        ("", "endpoints", "") => verb == "get",
        ("" | "events.k8s.io", "events", "") => verb == "create" || changes,
        ("coordination.k8s.io", "leases", "") => namespace == "kube-node-lease" && keeps_own,
        ("storage.k8s.io", "csinodes", "") => keeps_own,
        ("storage.k8s.io", "volumeattachments", "") => verb == "get" && is_on_node("volumeattachments.storage.k8s.io"),
        ("certificates.k8s.io", "certificatesigningrequests", "") => verb == "create" || reads,
        ("authentication.k8s.io", "tokenreviews", "")
        | ("authorization.k8s.io", "subjectaccessreviews" | "localsubjectaccessreviews", "") => verb == "create",
        _ => false,
    }
}

/// The persistent volumes bound to the pods' claims. Anyone can name a volume in a claim, so the volume must agree.
fn volumes_of(pods: &[Arc<Value>], cluster: &dyn Cluster) -> Vec<Arc<Value>> {
    let bound = |namespace: &str, claim: &str| {
        let claim = cluster.get("persistentvolumeclaims", namespace, claim)?;
        let volume = cluster.get("persistentvolumes", "", claim.text("spec.volumeName"))?;
        let owner = (volume.text("spec.claimRef.namespace"), volume.text("spec.claimRef.name"));
        (owner == (namespace, claim.name())).then_some(volume)
    };
    let claims = pods.iter().flat_map(|pod| references::claims(pod).into_iter().map(move |claim| (pod, claim)));
    claims.filter_map(|(pod, claim)| bound(pod.namespace(), &claim)).collect()
}
