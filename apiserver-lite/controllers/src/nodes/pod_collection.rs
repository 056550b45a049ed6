//! Removes the pods that no kubelet ever will, and the oldest finished ones when there are too many.

use k8s_openapi::api::core::v1::{Node, Pod};
use keelson_conventions::is_terminal;

use super::{disrupted, is_ready, taints};
use crate::observe::{Change, Key, Object, Term, World};
use crate::plan::{Controller, Expectation, Pass, Plan, Step};
use crate::pods;
use crate::values::after;

pub(crate) const POD_COLLECTION: Controller = Controller {
    names: &["pod-garbage-collector-controller", "podgc"],
    component: "pod-garbage-collector",
    serial: false,
    wake,
    plan,
};

/// Seconds that a pod's node may be missing, as it is while a kubelet registers again.
const QUARANTINE: i64 = 40;
/// Seconds between counts of the finished pods, while pods keep finishing.
const COUNT_INTERVAL: i64 = 20;

fn is_out_of_service(node: &Node) -> bool {
    !is_ready(node) && taints(node).iter().any(|taint| taint.key == "node.kubernetes.io/out-of-service")
}

enum Abandoned<'a> {
    /// It is being deleted, and no kubelet will confirm that.
    Stuck,
    NodeMissing(&'a str),
}

fn abandonment<'a>(pod: &'a Pod, world: &World) -> Option<Abandoned<'a>> {
    let Some(name) = pods::node_name(pod) else { return pod.is_deleting().then_some(Abandoned::Stuck) };
    match world.get::<Node>("", name) {
        Some(node) => (pod.is_deleting() && is_out_of_service(node)).then_some(Abandoned::Stuck),
        None => Some(Abandoned::NodeMissing(name)),
    }
}

fn wake(change: &Change, world: &World, keys: &mut Vec<Key>) {
    if let Some(node) = change.of::<Node>().filter(|node| node.alters(is_out_of_service)) {
        keys.extend(world.find::<Pod>(Term::OnNode(node.object.name())).map(Object::key));
    }
    if let Some(pod) = change.of::<Pod>() {
        keys.extend(abandonment(pod.object, world).map(|_| pod.object.key()));
        // The key without a name stands for all finished pods.
        keys.extend((pod.new.is_some_and(is_terminal) && pod.alters(is_terminal)).then(|| Key::of::<Pod>("", "")));
    }
}

fn plan(pass: &Pass, plan: &mut Plan) {
    if pass.key.name.is_empty() {
        return limit_finished(pass, plan);
    }
    let Some(pod) = pass.object::<Pod>() else { return };
    let mut status = match abandonment(pod, pass.world) {
        None => return,
        // Only finalizers can still be holding it.
        Some(_) if is_terminal(pod) && pod.metadata.deletion_grace_period_seconds == Some(0) => return,
        Some(Abandoned::Stuck) => pod.status.clone().unwrap_or_default(),
        Some(Abandoned::NodeMissing(node)) => {
            let deadline = pass.previous.revisit.unwrap_or(after(pass.now, QUARANTINE));
            plan.revisit(deadline);
            if deadline > pass.now {
                return;
            }
            plan.push(Step::expect(Key::of::<Node>("", node), Expectation::Absent));
            disrupted(pod, "DeletionByPodGC", "PodGC: node no longer exists", pass.now)
        }
    };
    if !is_terminal(pod) {
        status.phase = Some("Failed".into());
        plan.extend(Step::status(pod, pod.status.as_ref(), &status));
    }
    plan.push(Step::delete(pod).with_option("gracePeriodSeconds", 0));
}

fn limit_finished(pass: &Pass, plan: &mut Plan) {
    let due = pass.previous.revisit.unwrap_or(after(pass.now, COUNT_INTERVAL));
    if due > pass.now {
        return plan.revisit(due);
    }
    let limit = pass.settings.finished_pod_limit;
    let mut finished: Vec<_> = pass.world.all::<Pod>().filter(|pod| is_terminal(pod) && !pod.is_deleting()).collect();
    if limit > 0 && finished.len() > limit {
        let is_evicted = |pod: &Pod| pod.status.as_ref().is_some_and(|it| it.reason.as_deref() == Some("Evicted"));
        finished.sort_by_key(|pod| (!is_evicted(pod), pod.created()));
        plan.extend(finished.iter().take(finished.len() - limit).map(|pod| Step::delete(*pod)));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::simulation::{Cluster, node, pod};

    #[test]
    fn the_pods_of_a_deleted_node_go_unless_it_registers_again() {
        for (returns, left) in [(false, 0), (true, 1)] {
            let mut cluster = Cluster::with_nodes(1);
            cluster.create(pod("p", json!({"nodeName": "node-1"})));
            cluster.delete("Node", "node-1", "Background");
            cluster.advance(39);
            assert_eq!(cluster.names("Pod"), ["p"]);
            if returns {
                cluster.create(node("node-1"));
            }
            cluster.advance(1);
            assert_eq!(cluster.names("Pod").len(), left);
        }
    }

    #[test]
    fn a_node_that_is_out_of_service_loses_its_pods_without_a_kubelet() {
        let mut cluster = Cluster::with_nodes(1);
        cluster.create(pod("p", json!({"nodeName": "node-1"})));
        let taint = json!({"key": "node.kubernetes.io/out-of-service", "effect": "NoExecute"});
        cluster.patch("Node", "node-1", json!({"spec": {"taints": [taint]}, "status": {"conditions": []}}));
        assert_eq!(cluster.names("Pod").len(), 0);
    }

    #[test]
    fn the_oldest_finished_pods_go_when_there_are_too_many() {
        let mut cluster = Cluster::default();
        cluster.settings.finished_pod_limit = 1;
        for name in ["old", "new"] {
            cluster.create(pod(name, json!({})));
            cluster.patch("Pod", name, json!({"status": {"phase": "Succeeded"}}));
            cluster.advance(20);
        }
        assert_eq!(cluster.names("Pod"), ["new"]);
    }
}
