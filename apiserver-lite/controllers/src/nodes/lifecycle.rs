//! Notices nodes that have gone silent, and turns a node's conditions into taints.

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, NodeCondition, Pod, Taint};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::json;

use super::{condition, is_ready, taints};
use crate::conditions::{self, Condition};
use crate::observe::{Change, Key, Object, Term, World};
use crate::plan::{Controller, Expectation, Pass, Plan, Step};
use crate::values::{after, non_empty};

pub(crate) const NODE_LIFECYCLE: Controller = Controller {
    names: &["node-lifecycle-controller", "nodelifecycle"],
    component: "node-controller",
    serial: true,
    wake,
    plan,
};

const LEASE_NAMESPACE: &str = "kube-node-lease";
const NOT_READY: &str = "node.kubernetes.io/not-ready";
const UNREACHABLE: &str = "node.kubernetes.io/unreachable";
const UNSCHEDULABLE: &str = "node.kubernetes.io/unschedulable";
/// A condition, its status, and the taint that follows from it.
const CONDITION_TAINTS: [(&str, &str, &str); 6] = [
    ("Ready", "False", NOT_READY),
    ("Ready", "Unknown", UNREACHABLE),
    ("MemoryPressure", "True", "node.kubernetes.io/memory-pressure"),
    ("DiskPressure", "True", "node.kubernetes.io/disk-pressure"),
    ("PIDPressure", "True", "node.kubernetes.io/pid-pressure"),
    ("NetworkUnavailable", "True", "node.kubernetes.io/network-unavailable"),
];
/// Seconds that a new node has to post its first status.
const STARTUP_GRACE: i64 = 60;
/// Seconds between one failed node's eviction and the next: normally, and when most of a large cluster has failed.
const EVICTION_INTERVAL: i64 = 10;
const CAUTIOUS_INTERVAL: i64 = 100;
const LARGE_CLUSTER: usize = 50;

fn wake(change: &Change, world: &World, keys: &mut Vec<Key>) {
    if let Some(node) = change.of::<Node>() {
        keys.push(node.object.key());
        // Whether failed nodes are emptied depends on how many others are healthy.
        if node.alters(is_ready) {
            keys.extend(world.all::<Node>().filter(|node| !is_ready(node)).map(Object::key));
        }
    }
    let lease = change.of::<Lease>().filter(|lease| lease.object.namespace() == LEASE_NAMESPACE);
    keys.extend(lease.map(|lease| Key::of::<Node>("", lease.object.name())));
}

fn plan(pass: &Pass, plan: &mut Plan) {
    let Some(node) = pass.object::<Node>() else { return };
    let deadline = silence_deadline(pass, node);
    if deadline > pass.now {
        plan.revisit(deadline);
    } else if let Some(step) = mark_unknown(node, pass.now) {
        // The silence could be our own watch's.
        let lease = pass.world.get::<Lease>(LEASE_NAMESPACE, node.name());
        plan.extend(lease.map(|it| Step::expect(it.key(), Expectation::Version(it.metadata.resource_version.clone()))));
        return plan.push(step);
    }

    let wanted = wanted_taints(pass, node, plan);
    let newly_failed =
        wanted.iter().any(|it| is_failure(it) && it.effect == "NoSchedule" && !taints(node).contains(it));
    // A kubelet that is still there may disagree, so its pods are marked only once.
    if newly_failed || deadline <= pass.now {
        plan.extend(pass.world.find::<Pod>(Term::OnNode(node.name())).filter_map(|pod| mark_unready(pod, pass.now)));
    }
    if wanted != taints(node) {
        plan.push(Step::patch(node, json!({"spec": {"taints": non_empty(wanted)}})).if_unchanged(node));
    }
}

/// When the node will have been silent for too long. Heartbeats are timed by their arrival, not by the node's clock.
fn silence_deadline(pass: &Pass, node: &Node) -> Timestamp {
    let ready = condition(node, "Ready");
    let renewed = pass.world.seen(&Key::of::<Lease>(LEASE_NAMESPACE, node.name()));
    let claimed = ready.and_then(|ready| ready.last_heartbeat_time.as_ref()).map_or(node.created(), |time| time.0);
    let posted = pass.world.seen(&node.key()).map(|seen| seen.min(claimed));
    let last_sign = renewed.max(posted).unwrap_or(pass.now).max(node.created()).max(pass.world.last_outage);
    after(last_sign, if ready.is_some() { pass.settings.node_grace_seconds } else { STARTUP_GRACE })
}

fn mark_unknown(node: &Node, now: Timestamp) -> Option<Step> {
    let mut status = node.status.clone().unwrap_or_default();
    for kind in ["MemoryPressure", "DiskPressure", "PIDPressure", "Ready"] {
        let (reason, message, last_heartbeat_time) = match condition(node, kind) {
            Some(known) if known.status == "Unknown" => continue,
            Some(known) => ("NodeStatusUnknown", "Kubelet stopped posting node status.", &known.last_heartbeat_time),
            None => ("NodeStatusNeverUpdated", "Kubelet never posted node status.", &node.metadata.creation_timestamp),
        };
        let unknown = NodeCondition::new(kind, "Unknown", reason, message, now);
        conditions::set(
            &mut status.conditions,
            NodeCondition { last_heartbeat_time: last_heartbeat_time.clone(), ..unknown },
        );
    }
    let step = Step::status(node, node.status.as_ref(), &status)?;
    Some(step.announce(node, "NodeNotReady", format!("Node {} status is now: NodeNotReady", node.name())))
}

fn mark_unready(pod: &Pod, now: Timestamp) -> Option<Step> {
    let mut status = pod.status.clone()?;
    let ready = status.conditions.iter_mut().flatten().find(|it| it.kind() == "Ready" && it.is_true())?;
    (ready.status, ready.last_transition_time) = ("False".into(), Some(Time(now)));
    Some(Step::status(pod, pod.status.as_ref(), &status)?.alert(pod, "NodeNotReady", "Node is not ready"))
}

fn is_failure(taint: &Taint) -> bool {
    [NOT_READY, UNREACHABLE].contains(&taint.key.as_str())
}

fn is_evicting(taint: &Taint) -> bool {
    is_failure(taint) && taint.effect == "NoExecute"
}

/// The node's taints, with those that belong to this controller brought in line with its conditions.
fn wanted_taints(pass: &Pass, node: &Node, plan: &mut Plan) -> Vec<Taint> {
    let holds = |kind, status| condition(node, kind).is_some_and(|condition| condition.status == status);
    let mut keys: Vec<_> = CONDITION_TAINTS.iter().filter(|row| holds(row.0, row.1)).map(|row| row.2).collect();
    keys.extend(node.spec.as_ref().is_some_and(|spec| spec.unschedulable == Some(true)).then_some(UNSCHEDULABLE));
    let taint = |key: &str, effect: &str| Taint {
        key: key.into(),
        effect: effect.into(),
        value: None,
        time_added: Some(Time(pass.now)),
    };
    let mut due: Vec<_> = keys.iter().map(|key| taint(key, "NoSchedule")).collect();
    if let Some(failure) = due.iter().find(|taint| is_failure(taint)).filter(|_| may_evict(pass, node, plan)) {
        due.push(taint(&failure.key, "NoExecute"));
    }

    let is_ours = |taint: &Taint| {
        let is_known = taint.key == UNSCHEDULABLE || CONDITION_TAINTS.iter().any(|row| row.2 == taint.key);
        is_evicting(taint) || (is_known && taint.effect == "NoSchedule")
    };
    let same = |a: &Taint, b: &Taint| a.key == b.key && a.effect == b.effect;
    let mut wanted = taints(node).to_vec();
    wanted.retain(|taint| !is_ours(taint) || due.iter().any(|due| same(due, taint)));
    due.retain(|due| !wanted.iter().any(|taint| same(due, taint)));
    wanted.extend(due);
    wanted
}

/// When many nodes fail together the fault is probably not theirs, and emptying them would only do harm.
fn may_evict(pass: &Pass, node: &Node, plan: &mut Plan) -> bool {
    let has_failed = |node: &&Node| !is_ready(node) || silence_deadline(pass, node) <= pass.now;
    let (total, failed) = (pass.world.all::<Node>().count(), pass.world.all().filter(has_failed).count());
    let most_failed = failed > 2 && failed * 100 >= total * 55;
    if failed == total {
        return false;
    }
    if taints(node).iter().any(is_evicting) {
        return true;
    }
    if most_failed && total <= LARGE_CLUSTER {
        return false;
    }
    let evictions = pass.world.all().flat_map(taints).filter(|taint| is_evicting(taint));
    let Some(latest) = evictions.filter_map(|taint| Some(taint.time_added.as_ref()?.0)).max() else { return true };
    let turn = after(latest, if most_failed { CAUTIOUS_INTERVAL } else { EVICTION_INTERVAL });
    if turn > pass.now {
        plan.revisit(turn);
    }
    turn <= pass.now
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::simulation::{Cluster, node, pod};

    fn taints(cluster: &Cluster, node: &str) -> Vec<String> {
        let taints = cluster.get("Node", node)["spec"]["taints"].as_array().cloned().unwrap_or_default();
        let describe = |it: &Value| format!("{}:{}", it["key"].as_str().unwrap(), it["effect"].as_str().unwrap());
        taints.iter().map(|taint| describe(taint).replace("node.kubernetes.io/", "")).collect()
    }

    #[test]
    fn taints_follow_conditions_and_leave_the_users_own_alone() {
        let status = |kind, status| json!({"status": {"conditions": [{"type": kind, "status": status}]}});
        let cases: [(Value, &[&str]); 4] = [
            (json!({}), &["mine:NoSchedule"]),
            (json!({"spec": {"unschedulable": true}}), &["mine:NoSchedule", "unschedulable:NoSchedule"]),
            (status("DiskPressure", "True"), &["mine:NoSchedule", "disk-pressure:NoSchedule"]),
            (status("Ready", "False"), &["mine:NoSchedule", "not-ready:NoSchedule", "not-ready:NoExecute"]),
        ];
        for (change, expected) in cases {
            let mut cluster = Cluster::with_nodes(2);
            let initial = [super::NOT_READY, "mine"].map(|key| json!({"key": key, "effect": "NoSchedule"}));
            cluster.patch("Node", "node-1", json!({"spec": {"taints": initial}}));
            cluster.patch("Node", "node-1", change);
            assert_eq!(taints(&cluster, "node-1"), expected);
        }
    }

    #[test]
    fn a_silent_node_is_marked_with_its_pods_and_recovers() {
        let mut cluster = Cluster::with_nodes(2);
        let patient = json!([{"key": super::UNREACHABLE, "operator": "Exists", "tolerationSeconds": 300}]);
        cluster.create(pod("p", json!({"nodeName": "node-2", "tolerations": patient})));
        cluster.start_pods();
        cluster.silence(&["node-2"]);
        cluster.advance(49);
        assert_eq!(cluster.condition("Node", "node-2", "Ready"), "True ");
        cluster.advance(1);
        assert_eq!(cluster.condition("Node", "node-2", "Ready"), "Unknown NodeStatusUnknown");
        assert_eq!(cluster.condition("Pod", "p", "Ready"), "False ");
        assert_eq!(taints(&cluster, "node-2"), ["unreachable:NoSchedule", "unreachable:NoExecute"]);

        cluster.silence(&[]);
        cluster.advance(1);
        cluster.patch("Node", "node-2", node("node-2"));
        assert_eq!(taints(&cluster, "node-2"), [""; 0]);
        cluster.advance(400);
        assert!(cluster.get("Pod", "p")["metadata"]["deletionTimestamp"].is_null());
    }

    #[test]
    fn nodes_are_emptied_one_at_a_time_and_not_at_all_when_most_have_failed() {
        for (total, silent, at_once, later) in [(4, 2, 1, 2), (2, 2, 0, 0), (5, 4, 0, 0)] {
            let mut cluster = Cluster::with_nodes(total);
            cluster.silence(&["node-1", "node-2", "node-3", "node-4"][..silent]);
            let evicting = |cluster: &Cluster| {
                cluster.names("Node").iter().filter(|name| taints(cluster, name).len() == 2).count()
            };
            cluster.advance(50);
            assert_eq!(evicting(&cluster), at_once);
            cluster.advance(100);
            assert_eq!(evicting(&cluster), later);
        }
    }
}
