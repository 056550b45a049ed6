//! Deletes the pods that do not tolerate their node's NoExecute taints, or no longer do.

use k8s_openapi::api::core::v1::{Node, Pod, Taint, Toleration};
use keelson_conventions::tolerates;

use super::{disrupted, taints};
use crate::observe::{Change, Key, Object, Term, World};
use crate::plan::{Controller, Pass, Plan, Step};
use crate::pods;
use crate::values::after;

pub(crate) const TAINT_EVICTION: Controller = Controller {
    names: &["taint-eviction-controller"],
    component: "taint-eviction-controller",
    serial: false,
    wake,
    plan,
};

fn evicting(node: &Node) -> Vec<&Taint> {
    taints(node).iter().filter(|taint| taint.effect == "NoExecute").collect()
}

fn taints_on<'w>(pod: &Pod, world: &'w World) -> Vec<&'w Taint> {
    pods::node_name(pod).and_then(|name| world.get("", name)).map(evicting).unwrap_or_default()
}

fn wake(change: &Change, world: &World, keys: &mut Vec<Key>) {
    if let Some(node) = change.of::<Node>().filter(|node| node.alters(evicting)) {
        keys.extend(world.find::<Pod>(Term::OnNode(node.object.name())).map(Object::key));
    }
    keys.extend(change.of::<Pod>().filter(|pod| !taints_on(pod.object, world).is_empty()).map(|pod| pod.object.key()));
}

fn plan(pass: &Pass, plan: &mut Plan) {
    let Some(pod @ Pod { spec: Some(spec), .. }) = pass.object().filter(|pod: &&Pod| !pod.is_deleting()) else {
        return;
    };
    let tolerations = spec.tolerations.as_deref().unwrap_or_default();
    let Some(seconds) = taints_on(pod, pass.world).into_iter().filter_map(|it| patience(tolerations, it)).min() else {
        return;
    };
    // Taints need not say when they were added, so the time runs from the first pass that saw one.
    let deadline = pass.previous.revisit.into_iter().fold(after(pass.now, seconds), Ord::min);
    if deadline > pass.now {
        return plan.revisit(deadline);
    }
    let status = disrupted(pod, "DeletionByTaintManager", "Taint manager: deleting due to NoExecute taint", pass.now);
    plan.extend(Step::status(pod, pod.status.as_ref(), &status));
    let message = format!("Marking for deletion Pod {}/{}", pod.namespace(), pod.name());
    plan.push(Step::delete(pod).announce(pod, "TaintManagerEviction", message));
    // Keeps the deadline for the next pass, should a step fail.
    plan.revisit(deadline);
}

/// For how many seconds a taint is tolerated. `None` is for ever.
fn patience(tolerations: &[Toleration], taint: &Taint) -> Option<i64> {
    let matching = tolerations.iter().find(|toleration| tolerates(std::slice::from_ref(toleration), taint));
    matching.map_or(Some(0), |toleration| toleration.toleration_seconds)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::simulation::{Cluster, pod};

    #[test]
    fn each_pod_leaves_when_its_toleration_runs_out() {
        let mut cluster = Cluster::with_nodes(1);
        for (name, tolerations) in [
            ("intolerant", json!([])),
            ("patient", json!([{"key": "check", "operator": "Exists", "tolerationSeconds": 10}])),
            ("tolerant", json!([{"operator": "Exists"}])),
        ] {
            cluster.create(pod(name, json!({"nodeName": "node-1", "tolerations": tolerations})));
        }
        cluster.patch("Node", "node-1", json!({"spec": {"taints": [{"key": "check", "effect": "NoExecute"}]}}));
        assert_eq!(cluster.condition("Pod", "intolerant", "DisruptionTarget"), "True DeletionByTaintManager");
        cluster.advance(9);
        cluster.run_pods();
        assert_eq!(cluster.names("Pod"), ["patient", "tolerant"]);
        cluster.advance(1);
        cluster.finish_deletions();
        assert_eq!(cluster.names("Pod"), ["tolerant"]);
    }
}
