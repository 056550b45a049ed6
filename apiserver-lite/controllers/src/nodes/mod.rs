//! The controllers that act when a node fails, is tainted or is removed.

mod lifecycle;
mod pod_collection;
mod taint_eviction;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, NodeCondition, Pod, PodCondition, PodStatus, Taint};

pub(crate) use lifecycle::NODE_LIFECYCLE;
pub(crate) use pod_collection::POD_COLLECTION;
pub(crate) use taint_eviction::TAINT_EVICTION;

use crate::conditions::{self, Condition};

pub(crate) fn taints(node: &Node) -> &[Taint] {
    node.spec.as_ref().and_then(|spec| spec.taints.as_deref()).unwrap_or_default()
}

pub(crate) fn condition<'a>(node: &'a Node, kind: &str) -> Option<&'a NodeCondition> {
    conditions::find(&node.status.as_ref()?.conditions, kind)
}

pub(crate) fn is_ready(node: &Node) -> bool {
    condition(node, "Ready").is_some_and(Condition::is_true)
}

/// A pod's status with the note that it is about to be removed through no fault of its own.
fn disrupted(pod: &Pod, reason: &str, message: &str, now: Timestamp) -> PodStatus {
    let mut status = pod.status.clone().unwrap_or_default();
    conditions::set(&mut status.conditions, PodCondition::new("DisruptionTarget", "True", reason, message, now));
    status
}
