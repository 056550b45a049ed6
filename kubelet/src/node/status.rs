//! The node's status, as a pure function of the stored one and what the kubelet knows.

use std::net::IpAddr;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{
    DaemonEndpoint, NodeCondition, NodeDaemonEndpoints, NodeFeatures, NodeStatus, NodeSystemInfo,
};
use keelson_conventions::Resources;
use keelson_node::Pressure;

use super::Cloud;
use super::health::Health;
use crate::kubelet::Kubelet;
use crate::pod::time;

/// The release of Kubernetes whose kubelet this one stands in for.
pub(crate) const VERSION: &str = concat!("v1.34.0+keelson.", env!("CARGO_PKG_VERSION"));

/// Each condition's type, and then its reason, message and event when it is true and when it is false.
const CONDITIONS: [(&str, [&str; 3], [&str; 3]); 4] = [
    (
        "MemoryPressure",
        ["KubeletHasInsufficientMemory", "kubelet has insufficient memory available", "NodeHasInsufficientMemory"],
        ["KubeletHasSufficientMemory", "kubelet has sufficient memory available", "NodeHasSufficientMemory"],
    ),
    (
        "DiskPressure",
        ["KubeletHasDiskPressure", "kubelet has disk pressure", "NodeHasDiskPressure"],
        ["KubeletHasNoDiskPressure", "kubelet has no disk pressure", "NodeHasNoDiskPressure"],
    ),
    (
        "PIDPressure",
        ["KubeletHasInsufficientPID", "kubelet has insufficient PID available", "NodeHasInsufficientPID"],
        ["KubeletHasSufficientPID", "kubelet has sufficient PID available", "NodeHasSufficientPID"],
    ),
    (
        "Ready",
        ["KubeletReady", "kubelet is posting ready status", "NodeReady"],
        ["KubeletNotReady", "", "NodeNotReady"],
    ),
];

pub(super) struct Facts<'a> {
    name: &'a str,
    ips: &'a [IpAddr],
    port: u16,
    cloud: &'a Cloud,
    capacity: Arc<Resources>,
    allocatable: Arc<Resources>,
    info: NodeSystemInfo,
    pressure: Pressure,
    shutting_down: bool,
    health: &'a Health,
}

impl<'a> Facts<'a> {
    pub(super) fn of(kubelet: &'a Kubelet, health: &'a Health) -> Self {
        let runtime = &kubelet.runtime_version;
        let runtime = format!("{}://{}", runtime.runtime_name, runtime.runtime_version.trim_start_matches('v'));
        Self {
            name: &kubelet.node_name,
            ips: &kubelet.node_ips,
            port: kubelet.config().server.port,
            cloud: &kubelet.cloud,
            capacity: kubelet.node.capacity(),
            allocatable: kubelet.node.allocatable(),
            info: NodeSystemInfo {
                container_runtime_version: runtime,
                kubelet_version: VERSION.into(),
                ..kubelet.node.system_info()
            },
            pressure: *kubelet.pressure.borrow(),
            shutting_down: *kubelet.shutting_down.borrow(),
            health,
        }
    }
}

/// Conditions and extended resources that others have added are kept. Equal to `stored` if nothing has changed.
pub(super) fn desired(stored: &NodeStatus, facts: &Facts<'_>, now: Timestamp) -> NodeStatus {
    let mut extended = stored.capacity.clone().unwrap_or_default();
    extended.retain(|name, _| name.contains('/'));
    let with_extended = |own: &Resources| Some(extended.clone().into_iter().chain(own.to_api()).collect());
    let health = facts.health;
    NodeStatus {
        capacity: with_extended(&facts.capacity),
        allocatable: with_extended(&facts.allocatable),
        addresses: Some(facts.cloud.addresses(stored.addresses.as_deref().unwrap_or_default(), facts.name, facts.ips)),
        conditions: Some(conditions(stored, facts, now)),
        daemon_endpoints: Some(NodeDaemonEndpoints {
            kubelet_endpoint: Some(DaemonEndpoint { port: facts.port.into() }),
        }),
        node_info: Some(facts.info.clone()),
        images: Some(health.images.clone()).filter(|images| !images.is_empty() || stored.images.is_some()),
        runtime_handlers: Some(health.handlers.clone()).filter(|handlers| !handlers.is_empty()),
        features: health.strict_groups.map(|strict| NodeFeatures { supplemental_groups_policy: Some(strict) }),
        ..stored.clone()
    }
}

fn conditions(stored: &NodeStatus, facts: &Facts<'_>, now: Timestamp) -> Vec<NodeCondition> {
    let Pressure { memory, disk, pid } = facts.pressure;
    let faults = facts.health.faults.iter().map(String::as_str);
    let faults: Vec<_> = faults.chain(facts.shutting_down.then_some("node is shutting down")).collect();
    let own =
        CONDITIONS.iter().zip([memory, disk, pid, faults.is_empty()]).map(|((kind, if_true, if_false), holds)| {
            let (status, [reason, message, _]) = if holds { ("True", if_true) } else { ("False", if_false) };
            let before = condition(stored, kind);
            let unchanged = before.filter(|before| before.status == status);
            NodeCondition {
                type_: (*kind).into(),
                status: status.into(),
                reason: Some((*reason).into()),
                message: Some(if message.is_empty() { faults.join(", ") } else { (*message).into() }),
                last_heartbeat_time: before.map_or(Some(time(now)), |before| before.last_heartbeat_time.clone()),
                last_transition_time: unchanged.map_or(Some(time(now)), |before| before.last_transition_time.clone()),
            }
        });
    stored.conditions.iter().flatten().filter(|it| !is_own(it)).cloned().chain(own).collect()
}

pub(super) fn with_heartbeat(mut status: NodeStatus, now: Timestamp) -> NodeStatus {
    for condition in status.conditions.iter_mut().flatten().filter(|it| is_own(it)) {
        condition.last_heartbeat_time = Some(time(now));
    }
    status
}

/// For telling whether two statuses say the same.
pub(super) fn without_times(status: &NodeStatus) -> NodeStatus {
    let mut status = status.clone();
    for condition in status.conditions.iter_mut().flatten() {
        (condition.last_heartbeat_time, condition.last_transition_time) = (None, None);
    }
    status
}

/// The reason of an event for each condition that changed.
pub(super) fn transitions(old: &NodeStatus, new: &NodeStatus) -> Vec<&'static str> {
    let changed = CONDITIONS.iter().filter_map(|(kind, [.., if_true], [.., if_false])| {
        let [before, after] = [old, new].map(|status| condition(status, kind).map(|it| it.status.as_str()));
        (before != after).then_some(if after == Some("True") { *if_true } else { *if_false })
    });
    changed.collect()
}

fn condition<'a>(status: &'a NodeStatus, kind: &str) -> Option<&'a NodeCondition> {
    status.conditions.iter().flatten().find(|condition| condition.type_ == kind)
}

fn is_own(condition: &NodeCondition) -> bool {
    CONDITIONS.iter().any(|(kind, ..)| *kind == condition.type_)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn over(stored: &NodeStatus, second: i64) -> NodeStatus {
        let resources = Arc::new([("cpu".to_owned(), "2".parse().unwrap())].into_iter().collect());
        let facts = Facts {
            name: "node",
            ips: &[],
            port: 10250,
            cloud: &Cloud::None,
            capacity: Arc::clone(&resources),
            allocatable: resources,
            info: NodeSystemInfo::default(),
            pressure: Pressure::default(),
            shutting_down: false,
            health: &Health::default(),
        };
        desired(stored, &facts, Timestamp::from_second(second).unwrap())
    }

    #[test]
    fn a_restarted_kubelet_has_nothing_to_change() {
        let first = over(&NodeStatus::default(), 1);
        assert_eq!(over(&first, 1000), first);
    }

    #[test]
    fn what_others_added_is_kept_and_what_they_overrode_is_restored() {
        let stored = json!({
            "capacity": {"cpu": "9", "example.com/gpu": "4"},
            "conditions": [{"type": "KernelDeadlock", "status": "False"}, {"type": "Ready", "status": "Unknown"}],
        });
        let stored = serde_json::from_value(stored).unwrap();
        let status = over(&stored, 1);
        assert_eq!(json!(status.allocatable), json!({"cpu": "2", "example.com/gpu": "4"}));
        assert!(condition(&status, "KernelDeadlock").is_some());
        assert!(transitions(&stored, &status).contains(&"NodeReady"));
    }
}
