//! DaemonSets: one pod on each node that will take it.

use std::collections::BTreeMap;

use k8s_openapi::api::apps::v1::{ControllerRevision, DaemonSet, DaemonSetSpec, DaemonSetStatus};
use k8s_openapi::api::core::v1::{
    Node, NodeSelectorRequirement, NodeSelectorTerm, Pod, PodSpec, PodTemplateSpec, Toleration,
};
use keelson_conventions::{is_ready, is_terminal, pod_fits_node, tolerates};

use super::BURST;
use super::revisions::{History, REVISION_LABEL};
use crate::nodes::taints;
use crate::observe::{Change, Key, Object, World};
use crate::ownership::{claim, wake_owners, wake_self};
use crate::plan::{Controller, Pass, Plan};
use crate::pods::{self, Availability};
use crate::values::{Round, after, count, length, non_zero, set, share};

pub(crate) const DAEMON_SETS: Controller = Controller {
    names: &["daemonset-controller", "daemonset"],
    component: "daemonset-controller",
    serial: false,
    wake,
    plan,
};

/// A pod that has ended is replaced no sooner than this many seconds after its creation, in case its node rejects all.
const REPLACEMENT_PAUSE: i64 = 5;
const NODE_NAME_FIELD: &str = "metadata.name";

fn wake(change: &Change, world: &World, keys: &mut Vec<Key>) {
    wake_self::<DaemonSet>(change, keys);
    wake_owners::<DaemonSet, Pod>(change, world, keys);
    wake_owners::<DaemonSet, ControllerRevision>(change, world, keys);
    if change.of::<Node>().is_some_and(|node| node.alters(|node| (&node.metadata.labels, taints(node)))) {
        keys.extend(world.all::<DaemonSet>().map(Object::key));
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Fit {
    Run,
    /// A NoSchedule taint keeps new pods away, and leaves a running one alone.
    Stay,
    Leave,
}

/// One node and the set's pods for it, oldest first.
struct Slot<'a> {
    node: &'a str,
    fit: Fit,
    pods: Vec<&'a Pod>,
}

#[derive(Default)]
struct Moves<'a> {
    create: Vec<&'a str>,
    delete: Vec<&'a Pod>,
}

struct Rules<'a> {
    hash: &'a str,
    availability: Availability,
    rolls: bool,
    surge: usize,
    unavailable: usize,
}

fn plan(pass: &Pass, plan: &mut Plan) {
    let Some(owner @ DaemonSet { spec: Some(spec), status, .. }) = pass.object() else { return };
    let pods = claim::<Pod>(pass, owner, |_| true, plan);
    let collisions = status.as_ref().and_then(|status| status.collision_count);
    let Some(history) = History::record(pass, owner, &spec.template, REVISION_LABEL, collisions, plan) else { return };
    let template = pod_template(owner, spec, &history.hash);
    let Some(pod_spec) = &template.spec else { return };

    let slots = slots(pass.world, pod_spec, &pods);
    let availability = Availability::new(spec.min_ready_seconds, &pods, pass.now, plan);
    let rules = Rules::new(spec, &history.hash, availability, &slots);
    plan.report(owner, status.as_ref(), &rules.status(owner, &slots));
    if owner.is_deleting() {
        return;
    }

    let mut moves = Moves::default();
    slots.iter().for_each(|slot| rules.tend(slot, &mut moves));
    rules.roll(&slots, &mut moves);
    for pod in slots.iter().flat_map(|slot| &slot.pods).filter(|pod| is_terminal(pod)) {
        match after(pod.created(), REPLACEMENT_PAUSE) {
            due if due > pass.now => plan.revisit(due),
            _ => moves.delete.push(pod),
        }
    }
    plan.extend(moves.delete.iter().take(BURST).map(|pod| pods::delete(owner, pod)));
    for node in moves.create.into_iter().take(BURST) {
        let mut pod = pods::from_template(pass, owner, &template, format!("{}-", owner.name()));
        pin(pod.spec.get_or_insert_default(), node);
        plan.push(pods::create(owner, &pod));
    }
    history.prune(spec.revision_history_limit, &pods, "", plan);
}

/// The set's template, with its revision and the tolerations that keep daemons on nodes in trouble.
fn pod_template(owner: &DaemonSet, spec: &DaemonSetSpec, hash: &str) -> PodTemplateSpec {
    let mut template = spec.template.clone();
    let labels = &mut template.metadata.get_or_insert_default().labels;
    set(labels, REVISION_LABEL, hash);
    if let Some(generation) = owner.annotation("deprecated.daemonset.template.generation") {
        set(labels, "pod-template-generation", generation);
    }
    let pod = template.spec.get_or_insert_default();
    let kept_despite = ["not-ready", "unreachable"].map(|name| (name, "NoExecute"));
    let placed_despite = ["disk-pressure", "memory-pressure", "pid-pressure", "unschedulable"].into_iter();
    let placed_despite = placed_despite.chain((pod.host_network == Some(true)).then_some("network-unavailable"));
    let tolerations = pod.tolerations.get_or_insert_default();
    for (name, effect) in kept_despite.into_iter().chain(placed_despite.map(|name| (name, "NoSchedule"))) {
        let (key, effect) = (Some(format!("node.kubernetes.io/{name}")), Some(effect.into()));
        tolerations.retain(|own| (&own.key, &own.effect) != (&key, &effect));
        tolerations.push(Toleration { key, effect, operator: Some("Exists".into()), ..Default::default() });
    }
    template
}

/// The scheduler still places the pod, so that it is counted and may preempt, but it has only one node to choose.
fn pin(spec: &mut PodSpec, node: &str) {
    let affinity = spec.affinity.get_or_insert_default().node_affinity.get_or_insert_default();
    let terms =
        &mut affinity.required_during_scheduling_ignored_during_execution.get_or_insert_default().node_selector_terms;
    let here =
        NodeSelectorRequirement { key: NODE_NAME_FIELD.into(), operator: "In".into(), values: Some(vec![node.into()]) };
    *terms = vec![NodeSelectorTerm { match_fields: Some(vec![here]), match_expressions: None }];
}

fn destination(pod: &Pod) -> Option<&str> {
    pods::node_name(pod).or_else(|| {
        let affinity = pod.spec.as_ref()?.affinity.as_ref()?.node_affinity.as_ref()?;
        let terms = &affinity.required_during_scheduling_ignored_during_execution.as_ref()?.node_selector_terms;
        let pin = terms.iter().flat_map(|term| &term.match_fields).flatten().find(|it| it.key == NODE_NAME_FIELD)?;
        pin.values.as_ref()?.first().map(String::as_str)
    })
}

fn fit(spec: &PodSpec, node: &Node) -> Fit {
    let tolerations = spec.tolerations.as_deref().unwrap_or_default();
    let repels = |effect| taints(node).iter().any(|taint| taint.effect == effect && !tolerates(tolerations, taint));
    let is_named = spec.node_name.as_deref().is_none_or(|name| name.is_empty() || name == node.name());
    if !is_named || !pod_fits_node(spec, node) || repels("NoExecute") {
        Fit::Leave
    } else if repels("NoSchedule") {
        Fit::Stay
    } else {
        Fit::Run
    }
}

fn slots<'a>(world: &'a World, spec: &PodSpec, pods: &[&'a Pod]) -> Vec<Slot<'a>> {
    let slot = |node: &'a Node| (node.name(), Slot { node: node.name(), fit: fit(spec, node), pods: Vec::new() });
    let mut slots: BTreeMap<_, _> = world.all().map(slot).collect();
    let mut pods: Vec<_> = pods.iter().filter(|pod| !(is_terminal(pod) && pod.is_deleting())).collect();
    pods.sort_by_key(|pod| (pods::node_name(pod).is_none(), pod.created()));
    for pod in pods {
        let node = destination(pod).unwrap_or_default();
        // A pod that is bound to a missing node is left to pod collection, which gives the node time to return.
        if slots.contains_key(node) || pods::node_name(pod).is_none() {
            slots.entry(node).or_insert(Slot { node, fit: Fit::Leave, pods: Vec::new() }).pods.push(pod);
        }
    }
    slots.into_values().collect()
}

impl<'a> Slot<'a> {
    fn active(&self) -> impl Iterator<Item = &'a Pod> {
        self.pods.iter().copied().filter(|pod| pods::is_active(pod))
    }
}

impl<'a> Rules<'a> {
    fn new(spec: &DaemonSetSpec, hash: &'a str, availability: Availability, slots: &[Slot]) -> Self {
        let strategy = spec.update_strategy.clone().unwrap_or_default();
        let (rolls, limits) =
            (strategy.type_.as_deref() != Some("OnDelete"), strategy.rolling_update.unwrap_or_default());
        let desired = count(slots.iter().filter(|slot| slot.fit == Fit::Run));
        let [surge, unavailable] =
            [limits.max_surge, limits.max_unavailable].map(|it| length(share(it.as_ref(), desired, Round::Up)));
        Self { hash, availability, rolls, surge: if rolls { surge } else { 0 }, unavailable: unavailable.max(1) }
    }

    fn is_updated(&self, pod: &Pod) -> bool {
        pod.label(REVISION_LABEL) == Some(self.hash)
    }

    /// The oldest active pod of an earlier revision, and the oldest of the present one.
    fn old_and_new<'p>(&self, slot: &Slot<'p>) -> [Option<&'p Pod>; 2] {
        [false, true].map(|updated| slot.active().find(|pod| self.is_updated(pod) == updated))
    }

    /// Brings a node to one pod or none. During a surge it may have an old and a new one.
    fn tend<'p>(&self, slot: &Slot<'p>, moves: &mut Moves<'p>) {
        let kept = match self.old_and_new(slot) {
            _ if slot.fit == Fit::Leave => [None; 2],
            _ if self.surge == 0 => [slot.active().next(), None],
            [Some(old), Some(new)] if !is_ready(old) || self.availability.includes(new) => [None, Some(new)],
            both => both,
        };
        moves.delete.extend(slot.active().filter(|pod| !kept.iter().flatten().any(|kept| kept.uid() == pod.uid())));
        // Without a surge the next pod waits until the last has stopped, as both may need the same host port.
        let is_vacant = slot.pods.iter().all(|pod| self.surge > 0 && pod.is_deleting());
        if slot.fit == Fit::Run && is_vacant {
            moves.create.push(slot.node);
        }
    }

    /// Starts to update as many nodes as the limits allow. A node whose pod is down already costs nothing.
    fn roll<'p>(&self, slots: &[Slot<'p>], moves: &mut Moves<'p>) {
        let (mut broken, mut working, mut under_way) = (Vec::new(), Vec::new(), 0);
        for slot in slots.iter().filter(|slot| self.rolls && slot.fit == Fit::Run) {
            match self.old_and_new(slot) {
                [Some(old), None] if self.availability.includes(old) => working.push((slot.node, old)),
                [Some(old), None] => broken.push((slot.node, old)),
                [None, Some(new)] if self.availability.includes(new) => {}
                [None, _] if self.surge > 0 => {}
                _ => under_way += 1,
            }
        }
        if self.surge > 0 {
            working.truncate(self.surge.saturating_sub(under_way));
            moves.create.extend(broken.iter().chain(&working).map(|(node, _)| node));
        } else {
            working.truncate(self.unavailable.saturating_sub(under_way + broken.len()));
            moves.delete.extend(broken.iter().chain(&working).map(|(_, pod)| pod));
        }
    }

    fn status(&self, owner: &DaemonSet, slots: &[Slot]) -> DaemonSetStatus {
        let (wanted, unwanted): (Vec<_>, Vec<_>) = slots.iter().partition(|slot| slot.fit == Fit::Run);
        let tally = |test: &dyn Fn(&Pod) -> bool| {
            count(wanted.iter().filter_map(|slot| slot.pods.first()).filter(|pod| test(pod)))
        };
        let available = tally(&|pod| self.availability.includes(pod));
        DaemonSetStatus {
            observed_generation: owner.metadata.generation,
            desired_number_scheduled: count(&wanted),
            current_number_scheduled: tally(&|_| true),
            number_misscheduled: count(unwanted.iter().filter(|slot| !slot.pods.is_empty())),
            number_ready: tally(&is_ready),
            updated_number_scheduled: non_zero(tally(&|pod| self.is_updated(pod))),
            number_available: non_zero(available),
            number_unavailable: non_zero(count(&wanted) - available),
            ..owner.status.clone().unwrap_or_default()
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::simulation::{Cluster, image, node, workload};

    fn running(nodes: usize, spec: Value) -> Cluster {
        let mut cluster = Cluster::with_nodes(nodes);
        cluster.create(workload("DaemonSet", "agent", spec));
        cluster.run_pods();
        cluster
    }

    fn images(cluster: &Cluster) -> String {
        let mut images: Vec<_> =
            cluster.list("Pod").map(|pod| pod["spec"]["containers"][0]["image"].as_str().unwrap()).collect();
        images.sort_unstable();
        images.join(" ")
    }

    #[test]
    fn a_node_gets_keeps_or_loses_its_pod_as_its_labels_and_taints_say() {
        let taint = |effect| json!({"spec": {"taints": [{"key": "check", "effect": effect}]}});
        for (change, kept, placed) in [
            (json!({"spec": {"unschedulable": true}}), 1, 1),
            (taint("NoSchedule"), 1, 0),
            (taint("NoExecute"), 0, 0),
            (json!({"metadata": {"labels": {"pool": null}}}), 0, 0),
        ] {
            let mut cluster = running(0, json!({"template": {"spec": {"nodeSelector": {"pool": "a"}}}}));
            cluster.create(node("node-1"));
            cluster.patch("Node", "node-1", json!({"metadata": {"labels": {"pool": "a"}}}));
            cluster.run_pods();
            cluster.patch("Node", "node-1", change);
            cluster.run_pods();
            assert_eq!(cluster.names("Pod").len(), kept);
            cluster.names("Pod").iter().for_each(|name| cluster.delete("Pod", name, "Background"));
            cluster.run_pods();
            assert_eq!(cluster.names("Pod").len(), placed);
        }
    }

    #[test]
    fn an_update_stays_within_its_limits_and_finishes() {
        for (strategy, first_move, end) in [
            (json!({}), "v1 v1 v2", "v2 v2 v2"),
            (json!({"rollingUpdate": {"maxUnavailable": "50%"}}), "v1 v2 v2", "v2 v2 v2"),
            (json!({"rollingUpdate": {"maxUnavailable": 0, "maxSurge": 1}}), "v1 v1 v1 v2", "v2 v2 v2"),
            (json!({"type": "OnDelete"}), "v1 v1 v1", "v1 v1 v1"),
        ] {
            let mut cluster = running(3, json!({"updateStrategy": strategy}));
            cluster.patch("DaemonSet", "agent", image("v2"));
            cluster.finish_deletions();
            assert_eq!(images(&cluster), first_move);
            cluster.run_pods();
            assert_eq!(images(&cluster), end);
            assert_eq!(cluster.only("DaemonSet")["status"]["numberAvailable"], 3);
        }
    }

    #[test]
    fn a_pod_that_its_node_rejects_is_replaced_after_a_pause() {
        let mut cluster = running(1, json!({}));
        let rejected = cluster.names("Pod").remove(0);
        cluster.patch("Pod", &rejected, json!({"status": {"phase": "Failed"}}));
        assert_eq!(cluster.only("Pod")["status"]["phase"], "Failed");
        cluster.advance(super::REPLACEMENT_PAUSE);
        assert!(cluster.only("Pod")["status"].is_null());
    }
}
