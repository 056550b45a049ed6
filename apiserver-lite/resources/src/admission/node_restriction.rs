//! Holds the components on a node to that node, so that one taken node cannot draw other nodes' work and secrets.

use serde_json::Value;

use super::{Operation, Request};
use crate::access::forbid;
use crate::json::{Json, NULL};
use crate::kinds::certificate::{self, Subject};
use crate::kinds::pod::{is_mirror, references};
use crate::{Cluster, Denied, Subresource};

const PROXY: &str = "system:kube-proxy";
/// The labels in the reserved domains that describe the machine, and so are the kubelet's to set.
const KUBELET_LABELS: [&str; 10] = [
    "kubernetes.io/hostname",
    "kubernetes.io/arch",
    "kubernetes.io/os",
    "beta.kubernetes.io/arch",
    "beta.kubernetes.io/os",
    "beta.kubernetes.io/instance-type",
    "topology.kubernetes.io/zone",
    "topology.kubernetes.io/region",
    "failure-domain.beta.kubernetes.io/zone",
    "failure-domain.beta.kubernetes.io/region",
];

pub(super) fn validate(request: &Request, object: Option<&Value>, cluster: &dyn Cluster) -> Result<(), Denied> {
    use Operation::{Create, Delete, Update};
    let (object, old) = (object.unwrap_or(&NULL), request.old.unwrap_or(&NULL));
    if request.user.name == PROXY && request.resource.qualified_name() == "nodes" {
        return check_proxy_change(object, old);
    }
    let Some(node) = request.user.node_name() else { return Ok(()) };
    let name = if request.name.is_empty() { object.name() } else { request.name };
    let require = |holds: bool, what: &str| if holds { Ok(()) } else { forbid(format!("node {node:?} {what}")) };
    let own = |pod: &Value, verb: &str| {
        require(pod.text("spec.nodeName") == node, &format!("can only {verb} pods with spec.nodeName set to itself"))
    };
    match request.action() {
        ("nodes", _, operation) => {
            require(name == node, &format!("is not allowed to modify node {name:?}"))?;
            let changes = |path| operation == Update && object.at(path) != old.at(path);
            require(!changes("spec.taints"), "is not allowed to modify taints")?;
            require(!changes("metadata.ownerReferences"), "is not allowed to modify ownerReferences")?;
            let mut labels = changed_keys(object, old, "metadata.labels");
            labels.retain(|key| operation != Delete && is_reserved(key));
            require(labels.is_empty(), &format!("is not allowed to modify labels: {}", labels.join(", ")))
        }
        ("pods", None, Create) => {
            own(object, "create")?;
            mirror_fault(object, node).map_or(Ok(()), |fault| require(false, fault))
        }
        ("pods", None, Delete) => own(old, "delete"),
        ("pods", Some(Subresource::Status), Update) => {
            own(old, "update the status of")?;
            let same_labels = object.at("metadata.labels") == old.at("metadata.labels");
            require(same_labels, "cannot update labels through pod status")
        }
        ("pods", Some(Subresource::Eviction), _) => {
            cluster.get("pods", request.namespace, name).map_or(Ok(()), |pod| own(&pod, "evict"))
        }
        ("pods", ..) => require(false, "can only create and delete mirror pods"),
        ("serviceaccounts", Some(Subresource::Token), _) => {
            let bound = object.at("spec.boundObjectRef");
            require(bound["kind"] == "Pod" && !bound.lacks("uid"), "requested token not bound to a pod")?;
            let pod = cluster.get("pods", request.namespace, bound.text("name")).unwrap_or_default();
            require(*pod.at("metadata.uid") == bound["uid"], "requested token bound to a pod that does not exist")?;
            require(pod.text("spec.nodeName") == node, "requested token bound to a pod scheduled on a different node")?;
            let audiences = object.texts("spec.audiences");
            require(
                audiences.iter().all(|audience| may_ask_for(audience, &pod, cluster)),
                "requested an audience that the pod does not",
            )
        }
        ("leases.coordination.k8s.io", ..) => require(
            request.namespace == "kube-node-lease" && name == node,
            "can only access node lease with the same name as the requesting node",
        ),
        (certificate::RESOURCE, None, Create) if object.text("spec.signerName").contains("kubelet") => {
            let is_own = Subject::of(object).is_some_and(|subject| subject.names == [request.user.name.as_str()]);
            require(is_own, "can only request a certificate with its own name as the CN")
        }
        ("csinodes.storage.k8s.io", ..) => require(name == node, "can only access CSINode with the same name"),
        ("persistentvolumeclaims", part, _) => {
            let kept = [
                "metadata.labels",
                "metadata.annotations",
                "metadata.finalizers",
                "status.phase",
                "status.accessModes",
            ];
            let resizes = part == Some(Subresource::Status) && kept.iter().all(|path| object.at(path) == old.at(path));
            require(resizes, "is not allowed to update fields other than status.capacity and status.conditions")
        }
        _ => Ok(()),
    }
}

fn mirror_fault(pod: &Value, node: &str) -> Option<&'static str> {
    let owners = pod.items("metadata.ownerReferences");
    let is_node = |owner: &Value| owner["kind"] == "Node" && owner["name"] == node && owner.flag("controller");
    let faults = [
        (!is_mirror(pod), "can only create mirror pods"),
        (!matches!(owners, [owner] if is_node(owner)), "can only create pods with an owner reference set to itself"),
        (!references::service_account(pod).is_empty(), "can not create pods that reference a service account"),
        (!references::secrets(pod).is_empty(), "can not create pods that reference secrets"),
        (!references::config_maps(pod).is_empty(), "can not create pods that reference configmaps"),
        (!references::claims(pod).is_empty(), "can not create pods that reference persistentvolumeclaims"),
        (!pod.lacks("spec.resourceClaims"), "can not create pods that reference resourceclaims"),
    ];
    faults.into_iter().find_map(|(found, fault)| found.then_some(fault))
}

/// A pod names its audiences in its projected volumes; a CSI driver names its own for the pods that it serves.
fn may_ask_for(audience: &str, pod: &Value, cluster: &dyn Cluster) -> bool {
    let volumes = pod.items("spec.volumes");
    let mut sources = volumes.iter().flat_map(|volume| volume.items("projected.sources"));
    let serves = |driver: &Value| {
        driver.items("spec.tokenRequests").iter().any(|request| request["audience"] == audience)
            && (volumes.iter().any(|volume| volume.text("csi.driver") == driver.name())
                || !references::claims(pod).is_empty())
    };
    audience.is_empty()
        || sources.any(|source| source.text("serviceAccountToken.audience") == audience)
        || cluster.list("csidrivers.storage.k8s.io", "").iter().any(|driver| serves(driver))
}

fn changed_keys<'a>(object: &'a Value, old: &'a Value, path: &str) -> Vec<&'a str> {
    let (new, old) = (object.at(path), old.at(path));
    let mut keys: Vec<_> = [new, old].into_iter().flat_map(|map| map.entries("")).map(|(key, _)| key).collect();
    keys.retain(|key| new[key] != old[key]);
    keys.sort_unstable();
    keys.dedup();
    keys
}

fn is_within(key: &str, domain: &str) -> bool {
    let prefix = key.split_once('/').map_or("", |(prefix, _)| prefix);
    prefix.strip_suffix(domain).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

fn is_reserved(label: &str) -> bool {
    let within = |domains: [&str; 2]| domains.iter().any(|domain| is_within(label, domain));
    within(["kubernetes.io", "k8s.io"])
        && !within(["kubelet.kubernetes.io", "node.kubernetes.io"])
        && !KUBELET_LABELS.contains(&label)
}

/// The proxy reports its mode on its Node, which RBAC alone could allow only along with everything else.
fn check_proxy_change(node: &Value, old: &Value) -> Result<(), Denied> {
    let kept = ["spec", "status", "metadata.labels", "metadata.ownerReferences", "metadata.finalizers"];
    let annotations = changed_keys(node, old, "metadata.annotations");
    if kept.iter().all(|path| node.at(path) == old.at(path))
        && annotations.iter().all(|key| is_within(key, "keelson.dev"))
    {
        return Ok(());
    }
    forbid(format!("{PROXY} may change only a node's keelson.dev annotations"))
}
