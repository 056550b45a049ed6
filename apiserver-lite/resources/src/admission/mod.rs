//! Admission: what the cluster adds to an object, and the policies that may refuse it.

mod classes;
mod limit_range;
mod node_restriction;
mod pod_security;
mod service_account;

use serde_json::{Value, json};

pub use pod_security::PodSecurity;
pub(crate) use pod_security::validate_labels as validate_security_labels;

use crate::access::forbid;
use crate::json::{Json, JsonMut};
use crate::kinds::certificate::{self, Subject};
use crate::rbac::SUPERUSERS;
use crate::{Cluster, Denied, Resource, Storage, Subresource, User};

const IMMORTAL_NAMESPACES: [&str; 3] = ["default", "kube-system", "kube-public"];
const NOT_READY: &str = "node.kubernetes.io/not-ready";
const UNREACHABLE: &str = "node.kubernetes.io/unreachable";
/// How long a pod stays on a node that has failed.
const DEFAULT_TOLERATION_SECONDS: i64 = 300;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Create,
    Update,
    Delete,
}

#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    pub operation: Operation,
    pub resource: &'a Resource,
    pub subresource: Option<Subresource>,
    pub namespace: &'a str,
    pub name: &'a str,
    pub user: &'a User,
    /// The stored object, for an update or a delete.
    pub old: Option<&'a Value>,
}

impl Request<'_> {
    /// The resource, the part of it, and what is done to it.
    pub(crate) fn action(&self) -> (&str, Option<Subresource>, Operation) {
        (self.resource.qualified_name(), self.subresource, self.operation)
    }
}

/// Completes an object that is being created or updated, before it is validated.
pub fn mutate(request: &Request, object: &mut Value, cluster: &dyn Cluster) -> Result<(), Denied> {
    use Operation::{Create, Update};
    require_live_namespace(request, cluster)?;
    match request.action() {
        ("pods", None, Create) => {
            limit_range::apply_defaults(object, &cluster.list("limitranges", request.namespace));
            service_account::mount(object, request.namespace, cluster)?;
            classes::resolve_priority(object, cluster)?;
            tolerate_failed_node(object);
            classes::apply_runtime_class(object, cluster)?;
        }
        ("pods", None, Update) => {
            for path in ["spec.priority", "spec.preemptionPolicy"] {
                object.fill(path, request.old.map(|old| old.at(path).clone()));
            }
            tolerate_failed_node(object);
        }
        ("nodes", None, Create) => taint_until_ready(object),
        ("persistentvolumeclaims", None, Create) => {
            classes::default_storage_class(object, cluster);
            object.include("metadata.finalizers", "kubernetes.io/pvc-protection");
        }
        ("persistentvolumes", None, Create) => object.include("metadata.finalizers", "kubernetes.io/pv-protection"),
        ("ingresses.networking.k8s.io", None, Create) => classes::default_ingress_class(object, cluster),
        _ => {}
    }
    Ok(())
}

/// Holds a valid object, or a delete, to the cluster's policies. [`PodSecurity`] has its say after this.
pub fn validate(request: &Request, object: Option<&Value>, cluster: &dyn Cluster) -> Result<(), Denied> {
    use Operation::{Create, Delete, Update};
    node_restriction::validate(request, object, cluster)?;
    let ranges = || cluster.list("limitranges", request.namespace);
    match (request.action(), object) {
        (("namespaces", None, Delete), _) if IMMORTAL_NAMESPACES.contains(&request.name) => {
            return forbid("this namespace may not be deleted");
        }
        (("priorityclasses.scheduling.k8s.io", None, Delete), _) if request.name.starts_with("system-") => {
            return forbid("this is a system priority class and cannot be deleted");
        }
        ((_, _, Delete), _) | (_, None) => {}
        (("pods", None, Create), Some(pod)) => {
            limit_range::check_pod(pod, &ranges())?;
            service_account::validate(pod, cluster)?;
        }
        (("pods", Some(Subresource::Resize), Update), Some(pod)) => limit_range::check_pod(pod, &ranges())?,
        (("pods", Some(Subresource::EphemeralContainers), Update), Some(pod)) => {
            service_account::validate(pod, cluster)?
        }
        (("persistentvolumeclaims", None, _), Some(claim)) if !claim.is_deleting() => {
            limit_range::check_claim(claim, &ranges())?;
            classes::check_expansion(claim, request.old, cluster)?;
        }
        ((certificate::RESOURCE, None, Create), Some(request)) => forbid_superuser_certificate(request)?,
        (("priorityclasses.scheduling.k8s.io", None, _), Some(class)) => classes::check_only_default(class, cluster)?,
        _ => {}
    }
    Ok(())
}

fn require_live_namespace(request: &Request, cluster: &dyn Cluster) -> Result<(), Denied> {
    let creates = request.operation == Operation::Create;
    if !creates || !request.resource.namespaced || request.resource.storage == Storage::Review {
        return Ok(());
    }
    match cluster.get("namespaces", "", request.namespace) {
        None => Err(Denied::NamespaceNotFound(request.namespace.into())),
        Some(namespace) if namespace.is_deleting() => Err(Denied::NamespaceTerminating(request.namespace.into())),
        Some(_) => Ok(()),
    }
}

/// Nothing can revoke a certificate, and RBAC cannot take anything from that group.
fn forbid_superuser_certificate(request: &Value) -> Result<(), Denied> {
    let signer = request.text("spec.signerName");
    let groups = Subject::of(request).map(|subject| subject.groups).unwrap_or_default();
    if signer == "kubernetes.io/kube-apiserver-client" && groups.iter().any(|group| group == SUPERUSERS) {
        return forbid(format!("use of {signer} signer with {SUPERUSERS} group is not allowed"));
    }
    Ok(())
}

fn taint_until_ready(node: &mut Value) {
    if !node.items("spec.taints").iter().any(|taint| taint["key"] == NOT_READY && taint["effect"] == "NoSchedule") {
        node.push("spec.taints", json!({"key": NOT_READY, "effect": "NoSchedule"}));
    }
}

fn tolerate_failed_node(pod: &mut Value) {
    for key in [NOT_READY, UNREACHABLE] {
        let covers =
            |own: &Value| [key, ""].contains(&own.text("key")) && ["NoExecute", ""].contains(&own.text("effect"));
        if !pod.items("spec.tolerations").iter().any(covers) {
            let seconds = DEFAULT_TOLERATION_SECONDS;
            let toleration =
                json!({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": seconds});
            pod.push("spec.tolerations", toleration);
        }
    }
}
