//! ReplicaSets and ReplicationControllers: a number of identical pods.

use std::collections::HashMap;

use k8s_openapi::api::apps::v1::{ReplicaSet, ReplicaSetCondition, ReplicaSetStatus};
use k8s_openapi::api::core::v1::{Pod, PodTemplateSpec, ReplicationController};
use keelson_conventions::is_ready;
use serde_json::json;

use super::BURST;
use crate::conditions::{self, Condition};
use crate::observe::{Change, Key, Object, Term, Typed, World};
use crate::ownership::{claim, wake_owners, wake_self};
use crate::plan::{Controller, Pass, Plan};
use crate::pods::{self, Availability};
use crate::values::{count, length, non_zero};

pub(crate) const REPLICA_SETS: Controller = Controller {
    names: &["replicaset-controller", "replicaset"],
    component: "replicaset-controller",
    serial: false,
    wake: wake::<ReplicaSet>,
    plan: plan_replica_set,
};

pub(crate) const REPLICATION_CONTROLLERS: Controller = Controller {
    names: &["replicationcontroller-controller", "replicationcontroller"],
    component: "replication-controller",
    serial: false,
    wake: wake::<ReplicationController>,
    plan: plan_replication_controller,
};

pub(super) const REPLICA_FAILURE: &str = "ReplicaFailure";

/// What the two kinds have in common.
struct Replicas<'a> {
    owner: &'a dyn Object,
    wanted: Option<i32>,
    min_ready_seconds: Option<i32>,
    template: Option<&'a PodTemplateSpec>,
    status: Option<&'a ReplicaSetStatus>,
}

fn wake<Owner: Typed>(change: &Change, world: &World, keys: &mut Vec<Key>) {
    wake_self::<Owner>(change, keys);
    wake_owners::<Owner, Pod>(change, world, keys);
}

fn plan_replica_set(pass: &Pass, plan: &mut Plan) {
    let Some(owner @ ReplicaSet { spec: Some(spec), status, .. }) = pass.object() else { return };
    let (template, status) = (spec.template.as_ref(), status.as_ref());
    Replicas { owner, wanted: spec.replicas, min_ready_seconds: spec.min_ready_seconds, template, status }
        .plan(pass, plan);
}

fn plan_replication_controller(pass: &Pass, plan: &mut Plan) {
    let Some(owner @ ReplicationController { spec: Some(spec), status, .. }) = pass.object() else { return };
    // On the wire the two statuses are the same.
    let status = serde_json::from_value(json!(status)).ok();
    let (template, status) = (spec.template.as_ref(), status.as_ref());
    Replicas { owner, wanted: spec.replicas, min_ready_seconds: spec.min_ready_seconds, template, status }
        .plan(pass, plan);
}

impl Replicas<'_> {
    fn plan(&self, pass: &Pass, plan: &mut Plan) {
        let mut active = claim::<Pod>(pass, self.owner, |_| true, plan);
        active.retain(|pod| pods::is_active(pod));
        let status = self.status(pass, &active, plan);
        plan.report(self.owner, self.status, &status);
        let (Some(template), false) = (self.template, self.owner.is_deleting()) else { return };

        let wanted = length(self.wanted.unwrap_or(1));
        for _ in 0..wanted.saturating_sub(active.len()).min(BURST) {
            let pod = pods::from_template(pass, self.owner, template, format!("{}-", self.owner.name()));
            plan.push(pods::create(self.owner, &pod));
        }
        if active.len() > wanted {
            let kin = self.kin_by_node(pass.world);
            active.sort_by_cached_key(|pod| pods::expendability(pod, kin.get(&pods::node_name(pod)).map_or(0, |n| *n)));
            let surplus = (active.len() - wanted).min(BURST);
            plan.extend(active.iter().take(surplus).map(|pod| pods::delete(self.owner, pod)));
        }
    }

    /// How many pods of this set, and of the others in its Deployment, are on each node.
    fn kin_by_node<'w>(&'w self, world: &'w World) -> HashMap<Option<&'w str>, usize> {
        let family: Vec<&dyn Object> = match self.owner.controller() {
            Some(parent) => world.find::<ReplicaSet>(Term::OwnedBy(&parent.uid)).map(|set| set as _).collect(),
            None => vec![self.owner],
        };
        let mut counts = HashMap::new();
        for pod in family.into_iter().flat_map(|set| world.controlled_by::<Pod>(set)) {
            *counts.entry(pods::node_name(pod)).or_default() += usize::from(pods::is_active(pod));
        }
        counts
    }

    fn status(&self, pass: &Pass, active: &[&Pod], plan: &mut Plan) -> ReplicaSetStatus {
        let availability = Availability::new(self.min_ready_seconds, active, pass.now, plan);
        let labels = self.template.and_then(|template| template.metadata.as_ref()?.labels.as_ref());
        let fully_labelled =
            |pod: &Pod| labels.into_iter().flatten().all(|(name, value)| pod.label(name) == Some(value));
        let tally = |test: &dyn Fn(&Pod) -> bool| non_zero(count(active.iter().filter(|pod| test(pod))));

        let mut conditions = self.status.and_then(|status| status.conditions.clone());
        match &pass.previous.refusal {
            None if count(active) == self.wanted.unwrap_or(1) => conditions::remove(&mut conditions, REPLICA_FAILURE),
            // Each refusal names another pod, so keeping the first avoids a write for every retry.
            Some((reason, message)) if conditions::find(&conditions, REPLICA_FAILURE).is_none() => {
                let failure = ReplicaSetCondition::new(REPLICA_FAILURE, "True", reason, message, pass.now);
                conditions::set(&mut conditions, failure);
            }
            _ => {}
        }
        ReplicaSetStatus {
            replicas: count(active),
            fully_labeled_replicas: tally(&fully_labelled),
            ready_replicas: tally(&is_ready),
            available_replicas: tally(&|pod| availability.includes(pod)),
            observed_generation: self.owner.meta().generation,
            terminating_replicas: None,
            conditions,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::simulation::{Cluster, pod, workload};

    #[test]
    fn both_kinds_keep_their_count_and_report_it() {
        for (kind, spec) in [
            ("ReplicaSet", json!({})),
            ("ReplicationController", json!({"selector": {"matchLabels": null, "app": "web"}})),
        ] {
            let mut cluster = Cluster::with_nodes(1);
            cluster.create(workload(kind, "web", spec));
            cluster.patch(kind, "web", json!({"spec": {"replicas": 3}}));
            cluster.start_pods();
            let victim = cluster.names("Pod").remove(0);
            cluster.delete("Pod", &victim, "Background");

            let status = &cluster.get(kind, "web")["status"];
            assert_eq!([&status["replicas"], &status["readyReplicas"], &status["observedGeneration"]], [3, 2, 2]);
        }
    }

    #[test]
    fn adopts_a_stray_then_releases_and_replaces_it() {
        let mut cluster = Cluster::default();
        cluster.create(pod("stray", json!({})));
        cluster.create(workload("ReplicaSet", "web", json!({})));
        assert_eq!(cluster.names("Pod"), ["stray"]);
        assert_eq!(cluster.get("Pod", "stray")["metadata"]["ownerReferences"][0]["name"], "web");

        cluster.patch("Pod", "stray", json!({"metadata": {"labels": null}}));
        assert!(cluster.get("Pod", "stray")["metadata"]["ownerReferences"].is_null());
        assert_eq!(cluster.names("Pod").len(), 2);
    }

    #[test]
    fn scaling_down_removes_the_least_useful_pod() {
        let cheap = json!({"metadata": {"annotations": {"controller.kubernetes.io/pod-deletion-cost": "-1"}}});
        let restarted = json!({"status": {"containerStatuses": [{"name": "main", "restartCount": 3}]}});
        let unready = json!({"status": {"conditions": []}});
        for flaw in [cheap, restarted, unready, json!({"status": {"phase": "Pending"}})] {
            let mut cluster = Cluster::with_nodes(1);
            ["a", "b", "c"].into_iter().for_each(|name| cluster.create(pod(name, json!({}))));
            cluster.start_pods();
            cluster.patch("Pod", "b", flaw);
            cluster.create(workload("ReplicaSet", "web", json!({"replicas": 2})));
            cluster.finish_deletions();
            assert_eq!(cluster.names("Pod"), ["a", "c"]);
        }
    }

    #[test]
    fn a_pod_becomes_available_after_min_ready_seconds_without_any_event() {
        let mut cluster = Cluster::with_nodes(1);
        cluster.create(workload("ReplicaSet", "web", json!({"minReadySeconds": 5})));
        cluster.start_pods();
        cluster.advance(4);
        assert!(cluster.get("ReplicaSet", "web")["status"]["availableReplicas"].is_null());
        cluster.advance(1);
        assert_eq!(cluster.get("ReplicaSet", "web")["status"]["availableReplicas"], 1);
    }

    #[test]
    fn a_refused_pod_shows_on_the_set_and_its_deployment_until_it_is_let_in() {
        let mut cluster = Cluster::default();
        cluster.refuse(Some("Pod"));
        cluster.create(workload("Deployment", "web", json!({})));
        assert_eq!(cluster.condition("Deployment", "web", "ReplicaFailure"), "True FailedCreate");
        cluster.refuse(None);
        assert_eq!(cluster.condition("Deployment", "web", "ReplicaFailure"), "");
    }
}
