//! StatefulSets: pods with lasting names and claims, started, stopped and replaced in order.

mod identity;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ops::Range;

use k8s_openapi::api::apps::v1::{ControllerRevision, StatefulSet, StatefulSetSpec, StatefulSetStatus};
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod, PodTemplateSpec};
use keelson_conventions::{is_ready, is_terminal};

use self::identity::Identity;
use super::BURST;
use super::revisions::{History, REVISION_LABEL};
use crate::observe::{Change, Key, Object, World};
use crate::ownership::{claim, wake_owners, wake_self};
use crate::plan::{Controller, Pass, Plan, Step};
use crate::pods::{self, Availability};
use crate::values::{Round, count, length, non_zero, share};

pub(crate) const STATEFUL_SETS: Controller = Controller {
    names: &["statefulset-controller", "statefulset"],
    component: "statefulset-controller",
    serial: false,
    wake,
    plan,
};

fn wake(change: &Change, world: &World, keys: &mut Vec<Key>) {
    wake_self::<StatefulSet>(change, keys);
    wake_owners::<StatefulSet, Pod>(change, world, keys);
    wake_owners::<StatefulSet, ControllerRevision>(change, world, keys);
    if let Some(claim) = change.of::<PersistentVolumeClaim>().filter(|claim| claim.new.is_none()) {
        keys.extend(world.selecting::<StatefulSet>(claim.object).into_iter().map(Object::key));
    }
}

/// A StatefulSet and its pods.
struct Members<'a> {
    set: &'a StatefulSet,
    spec: &'a StatefulSetSpec,
    ordinals: Range<i32>,
    pods: BTreeMap<i32, &'a Pod>,
    availability: Availability,
    /// The revision that pods are moving to.
    target: &'a str,
    /// The revision that they are moving from, with its template, until all have moved.
    previous: Option<(&'a str, PodTemplateSpec)>,
}

fn plan(pass: &Pass, plan: &mut Plan) {
    let Some(set @ StatefulSet { spec: Some(spec), status, .. }) = pass.object() else { return };
    let pods = claim::<Pod>(pass, set, |pod| identity::ordinal(set, pod).is_some(), plan);
    let collisions = status.as_ref().and_then(|status| status.collision_count);
    let Some(history) = History::record(pass, set, &spec.template, "controller.kubernetes.io/hash", collisions, plan)
    else {
        return;
    };
    let first = spec.ordinals.as_ref().and_then(|ordinals| ordinals.start).unwrap_or(0);
    let previous = status.as_ref().and_then(|status| status.current_revision.as_deref());
    let members = Members {
        set,
        spec,
        ordinals: first..first.saturating_add(spec.replicas.unwrap_or(1)),
        pods: pods.iter().filter_map(|pod| Some((identity::ordinal(set, pod)?, *pod))).collect(),
        availability: Availability::new(spec.min_ready_seconds, &pods, pass.now, plan),
        target: &history.name,
        previous: previous.and_then(|name| Some((name, history.earlier_template(name)?))),
    };
    plan.report(set, status.as_ref(), &members.status());
    if !set.is_deleting() {
        members.advance(pass, plan);
        history.prune(spec.revision_history_limit, &pods, previous.unwrap_or_default(), plan);
    }
}

impl Members<'_> {
    fn identity(&self, ordinal: i32) -> Identity<'_> {
        Identity { set: self.set, spec: self.spec, ordinal }
    }

    fn is_ordered(&self) -> bool {
        self.spec.pod_management_policy.as_deref() != Some("Parallel")
    }

    fn rolls(&self) -> bool {
        self.spec.update_strategy.as_ref().is_none_or(|strategy| strategy.type_.as_deref() != Some("OnDelete"))
    }

    /// The first ordinal that a rolling update may touch, and how many pods it may have down at once.
    fn rolling_limits(&self) -> (i32, usize) {
        let limits = self.spec.update_strategy.as_ref().and_then(|it| it.rolling_update.clone()).unwrap_or_default();
        let down = share(limits.max_unavailable.as_ref(), self.spec.replicas.unwrap_or(1), Round::Down);
        (self.ordinals.start.saturating_add(limits.partition.unwrap_or(0)), length(down).max(1))
    }

    fn is_healthy(&self, ordinal: i32) -> bool {
        self.pods.get(&ordinal).is_some_and(|pod| pods::is_active(pod) && self.availability.includes(pod))
    }

    fn advance(&self, pass: &Pass, plan: &mut Plan) {
        for (ordinal, pod) in &self.pods {
            self.identity(*ordinal).repair(pod, !self.ordinals.contains(ordinal), pass.world, plan);
        }
        let unhealthy = self.ordinals.clone().filter(|ordinal| !self.is_healthy(*ordinal));
        let unhealthy: Vec<_> = unhealthy.take(if self.is_ordered() { 1 } else { BURST }).collect();
        self.revive(&unhealthy, pass, plan);
        if self.is_ordered() && !unhealthy.is_empty() {
            return;
        }
        let is_shrinking = self.shrink(plan);
        if self.rolls() && !(self.is_ordered() && is_shrinking) {
            self.roll(plan);
        }
    }

    /// Creates the pods and claims that are missing, and clears away pods that have ended.
    fn revive(&self, ordinals: &[i32], pass: &Pass, plan: &mut Plan) {
        let mut missing = Vec::new();
        for &ordinal in ordinals {
            match self.pods.get(&ordinal) {
                Some(pod) if pod.is_deleting() => {}
                Some(pod) if is_terminal(pod) => {
                    let (namespace, name) = (self.set.namespace(), self.set.name());
                    let message = format!("StatefulSet {namespace}/{name} is recreating failed Pod {}", pod.name());
                    plan.warning(self.set, "RecreatingFailedPod", message);
                    plan.push(self.delete(pod));
                }
                Some(_) => drop(self.identity(ordinal).ensure_claims(pass.world, plan)),
                None => missing.extend(self.identity(ordinal).ensure_claims(pass.world, plan).then_some(ordinal)),
            }
        }
        for ordinal in missing {
            let (revision, template) = match &self.previous {
                Some((name, template)) if self.rolls() && ordinal < self.rolling_limits().0 => (*name, template),
                _ => (self.target, &self.spec.template),
            };
            let pod = self.identity(ordinal).pod(pass, template, revision);
            plan.push(self.narrate(Step::create(&pod), "create", ["SuccessfulCreate", "FailedCreate"]));
        }
    }

    /// Deletes the pods outside the range of ordinals, highest first. Returns whether any remain.
    fn shrink(&self, plan: &mut Plan) -> bool {
        let surplus: Vec<_> = self.pods.keys().copied().filter(|ordinal| !self.ordinals.contains(ordinal)).collect();
        let first_unhealthy = surplus.iter().find(|ordinal| !self.is_healthy(**ordinal));
        for ordinal in surplus.iter().rev().take(if self.is_ordered() { 1 } else { BURST }) {
            let may_go = !self.is_ordered() || self.is_healthy(*ordinal) || Some(ordinal) == first_unhealthy;
            plan.extend(self.pods.get(ordinal).filter(|pod| may_go && !pod.is_deleting()).map(|pod| self.delete(pod)));
        }
        !surplus.is_empty()
    }

    /// Deletes outdated pods from the highest ordinal down, waiting for each replacement to become available.
    fn roll(&self, plan: &mut Plan) {
        let (partition, most_down) = self.rolling_limits();
        let is_outdated = |pod: &&&Pod| pod.label(REVISION_LABEL) != Some(self.target) && pods::is_active(pod);
        let outdated = |ordinal: &i32| self.pods.get(ordinal).filter(is_outdated);
        let unsettled =
            (partition..self.ordinals.end).rev().filter(|it| outdated(it).is_some() || !self.is_healthy(*it));
        plan.extend(unsettled.take(most_down.min(BURST)).filter_map(|it| outdated(&it)).map(|pod| self.delete(pod)));
    }

    fn delete(&self, pod: &Pod) -> Step {
        self.narrate(Step::delete(pod), "delete", ["SuccessfulDelete", "FailedDelete"])
    }

    fn narrate(&self, step: Step, verb: &str, [success, failure]: [&str; 2]) -> Step {
        let deed = format!("{verb} Pod {} in StatefulSet {}", step.target.name, self.set.name());
        step.announce(self.set, success, format!("{deed} successful")).or_warn(
            self.set,
            failure,
            deed + " failed error: ",
        )
    }

    fn status(&self) -> StatefulSetStatus {
        let tally = |test: &dyn Fn(&Pod) -> bool| count(self.pods.values().filter(|pod| test(pod)));
        let running = |revision| tally(&|pod| !pod.is_deleting() && pod.label(REVISION_LABEL) == Some(revision));
        let (updated, ready) = (running(self.target), tally(&is_ready));
        let has_moved = self.rolls() && updated.min(ready) >= self.spec.replicas.unwrap_or(1);
        let current = self.previous.as_ref().filter(|_| !has_moved).map_or(self.target, |(name, _)| name);
        let old = self.set.status.clone().unwrap_or_default();
        StatefulSetStatus {
            observed_generation: self.set.metadata.generation,
            replicas: count(&self.pods),
            ready_replicas: non_zero(ready),
            available_replicas: Some(tally(&|pod| self.availability.includes(pod))),
            current_replicas: non_zero(running(current)),
            updated_replicas: non_zero(updated),
            current_revision: Some(current.into()),
            update_revision: Some(self.target.into()),
            collision_count: old.collision_count.or(Some(0)),
            conditions: old.conditions,
        }
    }
}
