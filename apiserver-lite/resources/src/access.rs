//! Who is asking, what for, and the view of the cluster that a decision may consult.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

/// An authenticated identity.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct User {
    pub name: String,
    pub uid: String,
    pub groups: Vec<String>,
    pub extra: BTreeMap<String, Vec<String>>,
}

impl User {
    pub fn is_in(&self, group: &str) -> bool {
        self.groups.iter().any(|own| own == group)
    }

    /// The node whose kubelet this is, if it is one.
    pub fn node_name(&self) -> Option<&str> {
        self.name.strip_prefix("system:node:").filter(|_| self.is_in("system:nodes"))
    }
}

/// What a request would do. A part that it lacks is empty.
#[derive(Clone, Copy, Debug, Default)]
pub struct Access<'a> {
    pub verb: &'a str,
    pub group: &'a str,
    /// RBAC does not heed it, but a webhook may.
    pub version: &'a str,
    pub resource: &'a str,
    pub subresource: &'a str,
    pub namespace: &'a str,
    /// For a list or watch, the name that its field selector asks for.
    pub name: &'a str,
    /// Set for a request that names no resource.
    pub path: Option<&'a str>,
    /// The `spec.nodeName` that the field selector asks for.
    pub selected_node: Option<&'a str>,
}

/// The stored objects. `resource` is a qualified name such as `deployments.apps`; `namespace` is empty for a resource
/// that has none.
pub trait Cluster {
    fn get(&self, resource: &str, namespace: &str, name: &str) -> Option<Arc<Value>>;
    fn list(&self, resource: &str, namespace: &str) -> Vec<Arc<Value>>;
}

/// Why admission refused a request.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Denied {
    #[error("{0}")]
    Forbidden(String),
    #[error("namespaces {0:?} not found")]
    NamespaceNotFound(String),
    #[error("unable to create new content in namespace {0} because it is being terminated")]
    NamespaceTerminating(String),
}

pub(crate) fn forbid<T>(reason: impl Into<String>) -> Result<T, Denied> {
    Err(Denied::Forbidden(reason.into()))
}
