//! PodDisruptionBudgets: how many more of a group of pods may be evicted. The API server spends what is allowed here.

use std::collections::BTreeMap;

use k8s_openapi::api::apps::v1::{Deployment, ReplicaSet, StatefulSet};
use k8s_openapi::api::core::v1::{Pod, ReplicationController};
use k8s_openapi::api::policy::v1::{PodDisruptionBudget, PodDisruptionBudgetSpec, PodDisruptionBudgetStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition as BudgetCondition, Time};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use keelson_conventions::is_ready;

use crate::conditions::{self, Condition};
use crate::observe::{Change, Key, Object, World};
use crate::ownership::wake_self;
use crate::plan::{Controller, Pass, Plan, Step};
use crate::pods;
use crate::values::{Round, after, count, share};

pub(crate) const DISRUPTION_BUDGETS: Controller = Controller {
    names: &["disruption-controller", "disruption"],
    component: "controllermanager",
    serial: false,
    wake,
    plan,
};

const ALLOWED: &str = "DisruptionAllowed";
const TARGET: &str = "DisruptionTarget";
/// Seconds after which an eviction that has not deleted its pod is taken to have been given up.
const EVICTION_TIMEOUT: i64 = 120;

fn wake(change: &Change, world: &World, keys: &mut Vec<Key>) {
    wake_self::<PodDisruptionBudget>(change, keys);
    if let Some(pod) = change.of::<Pod>() {
        keys.extend(pod.sides().flat_map(|pod| world.selecting::<PodDisruptionBudget>(pod)).map(Object::key));
        keys.extend(pod.new.filter(|pod| pods::condition(pod, TARGET).is_some()).map(Object::key));
    } else if change.old.as_deref().and_then(scale) != change.new.as_deref().and_then(scale) {
        let namespace = change.sides().map(Object::namespace).next().unwrap_or_default();
        keys.extend(world.within::<PodDisruptionBudget>(namespace).map(Object::key));
    }
}

fn scale(workload: &dyn Object) -> Option<i32> {
    None.or_else(|| Some(workload.cast::<Deployment>()?.spec.as_ref()?.replicas))
        .or_else(|| Some(workload.cast::<ReplicaSet>()?.spec.as_ref()?.replicas))
        .or_else(|| Some(workload.cast::<StatefulSet>()?.spec.as_ref()?.replicas))
        .or_else(|| Some(workload.cast::<ReplicationController>()?.spec.as_ref()?.replicas))
        .map(|replicas| replicas.unwrap_or(1))
}

fn plan(pass: &Pass, plan: &mut Plan) {
    if let Some(pod) = pass.object() {
        return withdraw_stale_notice(pass, pod, plan);
    }
    let Some(budget @ PodDisruptionBudget { spec: Some(spec), .. }) = pass.object() else { return };
    let selector = (budget as &dyn Object).selector();
    let pods = selector.map(|selector| pass.world.select::<Pod>(budget.namespace(), &selector)).unwrap_or_default();
    let mut status = budget.status.clone().unwrap_or_default();

    // An eviction lists its pod here before deleting it, so that the pod is not counted as healthy meanwhile.
    let mut evicted = status.disrupted_pods.take().unwrap_or_default();
    evicted.retain(|name, time| {
        after(time.0, EVICTION_TIMEOUT) > pass.now && pods.iter().any(|pod| pod.name() == name && !pod.is_deleting())
    });
    evicted.values().for_each(|time| plan.revisit(after(time.0, EVICTION_TIMEOUT)));
    status.current_healthy =
        count(pods.iter().filter(|it| is_ready(it) && !it.is_deleting() && !evicted.contains_key(it.name())));
    status.disrupted_pods = (!evicted.is_empty()).then_some(evicted);
    status.observed_generation = budget.metadata.generation;
    status.disruptions_allowed = 0;

    let (reason, message) = match requirement(spec, &pods, pass.world) {
        Ok((expected, desired)) => {
            (status.expected_pods, status.desired_healthy) = (expected, desired);
            status.disruptions_allowed = if expected > 0 { (status.current_healthy - desired).max(0) } else { 0 };
            (if status.disruptions_allowed > 0 { "SufficientPods" } else { "InsufficientPods" }, String::new())
        }
        Err(cause) => ("SyncFailed", cause),
    };
    note_allowance(&mut status, reason, &message, pass);
    plan.status = Step::status(budget, budget.status.as_ref(), &status).map(|step| match reason {
        "SyncFailed" => step.alert(budget, "CalculateExpectedPodCountFailed", message),
        _ if pods.is_empty() => step.announce(budget, "NoPods", "No matching pods found"),
        _ => step,
    });
}

/// How many pods there should be, and how many of those must be healthy.
fn requirement(spec: &PodDisruptionBudgetSpec, pods: &[&Pod], world: &World) -> Result<(i32, i32), String> {
    match (&spec.max_unavailable, &spec.min_available) {
        (None, None) => Ok((0, 0)),
        (None, Some(IntOrString::Int(fewest))) => Ok((count(pods), *fewest)),
        (None, Some(fewest)) => expected_pods(pods, world).map(|all| (all, share(Some(fewest), all, Round::Up))),
        (Some(most), _) => {
            expected_pods(pods, world).map(|all| (all, (all - share(Some(most), all, Round::Up)).max(0)))
        }
    }
}

/// The replicas that the pods' workloads ask for. A pod without a controller adds nothing.
fn expected_pods(pods: &[&Pod], world: &World) -> Result<i32, String> {
    let mut scales = BTreeMap::new();
    for (pod, controller) in pods.iter().filter_map(|pod| Some((*pod, pod.controller()?))) {
        let owner =
            world.owner(pod, controller).ok_or_else(|| format!("found no controllers for pod {:?}", pod.name()))?;
        let deployment =
            owner.controller().and_then(|it| world.owner(owner, it)).filter(|it| it.cast::<Deployment>().is_some());
        let workload = deployment.unwrap_or(owner);
        let replicas = scale(workload).ok_or_else(|| {
            format!("the scale of a {} cannot be read: give minAvailable as a number", controller.kind)
        })?;
        scales.insert(workload.uid(), replicas);
    }
    Ok(scales.into_values().fold(0, i32::saturating_add))
}

fn note_allowance(status: &mut PodDisruptionBudgetStatus, reason: &str, message: &str, pass: &Pass) {
    let verdict = if status.disruptions_allowed > 0 { "True" } else { "False" };
    let conditions = status.conditions.get_or_insert_default();
    let old = conditions.extract_if(.., |condition| condition.type_ == ALLOWED).last();
    conditions.push(BudgetCondition {
        type_: ALLOWED.into(),
        status: verdict.into(),
        reason: reason.into(),
        message: message.into(),
        observed_generation: status.observed_generation,
        last_transition_time: old
            .filter(|old| old.status == verdict)
            .map_or(Time(pass.now), |old| old.last_transition_time),
    });
}

/// Whoever marked a pod for removal may have stopped before deleting it.
fn withdraw_stale_notice(pass: &Pass, pod: &Pod, plan: &mut Plan) {
    let notice = pods::condition(pod, TARGET).filter(|it| it.is_true() && it.reason() != "TerminationByKubelet");
    match notice.filter(|_| pods::is_active(pod)).and_then(Condition::since).map(|since| after(since, EVICTION_TIMEOUT))
    {
        Some(expiry) if expiry > pass.now => plan.revisit(expiry),
        Some(_) => {
            let mut status = pod.status.clone().unwrap_or_default();
            conditions::set(&mut status.conditions, Condition::new(TARGET, "False", "", "", pass.now));
            plan.extend(Step::status(pod, pod.status.as_ref(), &status));
        }
        None => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::simulation::{Cluster, merged, object, workload};

    const BUDGET: &str = "PodDisruptionBudget";

    fn guarded(kind: &str, spec: Value) -> Cluster {
        let mut cluster = Cluster::with_nodes(1);
        cluster.create(object(
            BUDGET,
            "keep",
            json!({"spec": merged(json!({"selector": {"matchLabels": {"app": "web"}}}), &spec)}),
        ));
        cluster.create(workload(kind, "web", json!({"replicas": 5})));
        cluster.run_pods();
        cluster
    }

    #[test]
    fn the_allowance_follows_from_the_budget_and_the_workloads_scale() {
        for (kind, spec, allowed, reason) in [
            ("Deployment", json!({"minAvailable": 4}), 1, "True SufficientPods"),
            ("Deployment", json!({"minAvailable": "50%"}), 2, "True SufficientPods"),
            ("StatefulSet", json!({"maxUnavailable": "50%"}), 3, "True SufficientPods"),
            ("Deployment", json!({"maxUnavailable": 0}), 0, "False InsufficientPods"),
            ("Deployment", json!({"minAvailable": 1, "selector": null}), 0, "False InsufficientPods"),
            ("DaemonSet", json!({"maxUnavailable": 1}), 0, "False SyncFailed"),
        ] {
            let cluster = guarded(kind, spec);
            assert_eq!(cluster.only(BUDGET)["status"]["disruptionsAllowed"], allowed);
            assert_eq!(cluster.condition(BUDGET, "keep", "DisruptionAllowed"), reason);
        }
    }

    #[test]
    fn an_eviction_that_never_deletes_its_pod_is_forgotten() {
        let mut cluster = guarded("Deployment", json!({"maxUnavailable": 1}));
        let (victim, now) = (cluster.names("Pod").remove(0), cluster.now.to_string());
        let conditions = ["Ready", "DisruptionTarget"]
            .map(|kind| json!({"type": kind, "status": "True", "lastTransitionTime": now}));
        cluster.patch("Pod", &victim, json!({"status": {"conditions": conditions}}));
        cluster.patch(BUDGET, "keep", json!({"status": {"disruptionsAllowed": 0, "disruptedPods": {&victim: now}}}));
        for (seconds, allowed, notice) in [(119, 0, "True "), (1, 1, "False ")] {
            cluster.advance(seconds);
            assert_eq!(cluster.only(BUDGET)["status"]["disruptionsAllowed"], allowed);
            assert_eq!(cluster.condition("Pod", &victim, "DisruptionTarget"), notice);
        }
    }
}
