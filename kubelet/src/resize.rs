//! Which resources a pod is granted when it asks for others while it runs. Pure.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{Container, Pod};
use keelson_conventions::Resources;

use crate::admission::{Shortage, shortages};
use crate::pod::{Problem, RESIZE_PENDING, container_statuses, pod_spec, uid};

pub(crate) fn differs(granted: &Pod, wanted: &Pod) -> bool {
    !containers(granted).map(|it| &it.resources).eq(containers(wanted).map(|it| &it.resources))
}

/// `Infeasible` if the node is too small, and `Deferred` if it is only too full.
pub(crate) fn check(wanted: &Pod, active: &[Arc<Pod>], allocatable: &Resources) -> Result<(), Problem> {
    let others: Vec<_> = active.iter().filter(|other| uid(other) != uid(wanted)).cloned().collect();
    let lacking = |beside: &[Arc<Pod>]| {
        let mut short = shortages(wanted, beside, allocatable).into_iter();
        short.find(|shortage| matches!(shortage.resource.as_str(), "cpu" | "memory"))
    };
    if let Some(Shortage { resource, requested, capacity, .. }) = lacking(&[]) {
        let message =
            format!("Node didn't have enough capacity: {resource}, requested: {requested}, capacity: {capacity}");
        return Err(Problem::new("Infeasible", message));
    }
    lacking(&others).map_or(Ok(()), |shortage| Err(Problem::new("Deferred", shortage)))
}

pub(crate) fn with_resources_of(wanted: &Pod, granted: &Pod) -> Pod {
    let mut pod = wanted.clone();
    for (container, old) in containers_mut(&mut pod).zip(containers(granted)) {
        container.resources.clone_from(&old.resources);
    }
    pod
}

/// The pod with what an earlier kubelet granted it, and why that is not what it asks for.
pub(crate) fn recall(pod: &Arc<Pod>) -> (Arc<Pod>, Option<Problem>) {
    let pending = pod.status.as_ref().and_then(|status| {
        Some((status, status.conditions.iter().flatten().find(|condition| condition.type_ == RESIZE_PENDING)?))
    });
    let Some((status, condition)) = pending else { return (pod.clone(), None) };
    let mut granted = Pod::clone(pod);
    for container in containers_mut(&mut granted) {
        let reported = container_statuses(status).find(|reported| reported.name == container.name);
        container.resources = reported.and_then(|it| it.resources.clone()).or(container.resources.take());
    }
    let [reason, message] = [&condition.reason, &condition.message].map(|text| text.as_deref().unwrap_or_default());
    (Arc::new(granted), Some(Problem::new(reason, message)))
}

fn containers(pod: &Pod) -> impl Iterator<Item = &Container> {
    pod_spec(pod).init_containers.iter().flatten().chain(&pod_spec(pod).containers)
}

pub(crate) fn containers_mut(pod: &mut Pod) -> impl Iterator<Item = &mut Container> {
    pod.spec.iter_mut().flat_map(|spec| spec.init_containers.iter_mut().flatten().chain(&mut spec.containers))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::pod::example::pod;

    fn asking(uid: &str, cpu: &str) -> Arc<Pod> {
        let mut pod = pod(json!({"containers": [{"name": "main", "resources": {"requests": {"cpu": cpu}}}]}));
        pod.metadata.uid = Some(uid.into());
        Arc::new(pod)
    }

    #[test]
    fn a_resize_is_granted_deferred_or_infeasible() {
        let allocatable = [("cpu".to_owned(), "4".parse().unwrap())].into_iter().collect();
        let active = [asking("self", "1"), asking("other", "2")];
        let reason = |cpu| check(&asking("self", cpu), &active, &allocatable).err().map(|problem| problem.reason);
        assert_eq!([reason("2"), reason("3"), reason("5")], [None, Some("Deferred".into()), Some("Infeasible".into())]);
    }

    #[test]
    fn a_pending_resize_is_not_granted_by_a_restart() {
        let mut waiting = Pod::clone(&asking("self", "5"));
        let status = json!({
            "conditions": [{"type": RESIZE_PENDING, "status": "True", "reason": "Infeasible"}],
            "containerStatuses": [{"name": "main", "resources": {"requests": {"cpu": "1"}}}],
        });
        waiting.status = serde_json::from_value(status).unwrap();
        let (granted, pending) = recall(&Arc::new(waiting));
        assert!(!differs(&granted, &asking("self", "1")));
        assert_eq!(pending.unwrap().reason, "Infeasible");
    }
}
