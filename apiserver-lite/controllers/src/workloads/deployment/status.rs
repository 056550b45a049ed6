//! What a Deployment says about its rollout. `kubectl rollout status` and Helm read this.

use jiff::Timestamp;
use k8s_openapi::api::apps::v1::{DeploymentCondition, DeploymentStatus, ReplicaSetStatus};

use super::{NewSet, REVISION, Rollout, replicas};
use crate::conditions::{self, Condition};
use crate::observe::Object;
use crate::plan::{Pass, Plan, Step};
use crate::values::{after, non_zero, set};
use crate::workloads::replica_set::REPLICA_FAILURE;

pub(super) const CREATE_ERROR: &str = "ReplicaSetCreateError";
const PROGRESSING: &str = "Progressing";
const FINISHED: &str = "NewReplicaSetAvailable";
const UPDATED: &str = "ReplicaSetUpdated";
const PAUSED: &str = "DeploymentPaused";
const TIMED_OUT: &str = "ProgressDeadlineExceeded";

impl Rollout<'_> {
    fn total(&self, part: fn(&ReplicaSetStatus) -> Option<i32>) -> i32 {
        self.sets().filter_map(|set| part(set.status.as_ref()?)).fold(0, i32::saturating_add)
    }

    fn updated(&self) -> i32 {
        self.new.and_then(|set| set.status.as_ref()).map_or(0, |status| status.replicas)
    }

    pub(super) fn is_complete(&self) -> bool {
        let counts = [self.updated(), self.total(|set| Some(set.replicas)), self.total(|set| set.available_replicas)];
        self.new.is_some() && counts == [self.limits.replicas; 3]
    }

    pub(super) fn report(&self, new_set: &NewSet, pass: &Pass, plan: &mut Plan) {
        let old = self.deployment.status.clone().unwrap_or_default();
        let available = self.total(|set| set.available_replicas);
        let wanted = self.sets().map(replicas).fold(0, i32::saturating_add);
        let mut status = DeploymentStatus {
            observed_generation: self.deployment.metadata.generation,
            replicas: non_zero(self.total(|set| Some(set.replicas))),
            updated_replicas: non_zero(self.updated()),
            ready_replicas: non_zero(self.total(|set| set.ready_replicas)),
            available_replicas: non_zero(available),
            unavailable_replicas: non_zero((wanted - available).max(0)),
            ..old.clone()
        };
        if matches!(new_set, NewSet::NameTaken) {
            status.collision_count = Some(old.collision_count.unwrap_or(0).saturating_add(1));
        }
        let (verdict, reason, message) = if available >= self.limits.fewest() {
            ("True", "MinimumReplicasAvailable", "Deployment has minimum availability.")
        } else {
            ("False", "MinimumReplicasUnavailable", "Deployment does not have minimum availability.")
        };
        note(&mut status, DeploymentCondition::new("Available", verdict, reason, message, pass.now));
        self.note_progress(&old, &mut status, new_set, pass, plan);
        self.note_failure(&mut status, pass.now);

        let mut reported = self.deployment.clone();
        reported.status = Some(status);
        if self.new.is_some() || matches!(new_set, NewSet::Created(_)) {
            // Through the status subresource, an annotation does not count as a new generation.
            set(&mut reported.metadata.annotations, REVISION, self.next_revision());
        }
        plan.status = Step::update(self.deployment, &reported).map(Step::through_status);
    }

    fn note_progress(
        &self,
        old: &DeploymentStatus,
        status: &mut DeploymentStatus,
        new_set: &NewSet,
        pass: &Pass,
        plan: &mut Plan,
    ) {
        let Some(seconds) = self.spec.progress_deadline_seconds.filter(|seconds| *seconds != i32::MAX) else {
            return conditions::remove(&mut status.conditions, PROGRESSING);
        };
        let deadline = |status: &DeploymentStatus| {
            let condition = conditions::find(&status.conditions, PROGRESSING)?;
            let is_running = ![FINISHED, PAUSED, TIMED_OUT, CREATE_ERROR].contains(&condition.reason());
            // The stored time is rounded down, and a rollout must get all of its allowance.
            is_running.then_some(after(condition.last_update_time.as_ref()?.0, i64::from(seconds) + 1))
        };
        let is_late = deadline(old).is_some_and(|deadline| deadline <= pass.now);
        if let Some((verdict, reason, message)) = self.progress(old, status, new_set, is_late, pass) {
            let condition = DeploymentCondition::new(PROGRESSING, verdict, reason, &message, pass.now);
            if reason == UPDATED {
                restate(status, condition);
            } else {
                note(status, condition);
            }
        }
        deadline(status).into_iter().for_each(|deadline| plan.revisit(deadline));
    }

    /// The status, reason and message of the Progressing condition, if there is news.
    fn progress(
        &self,
        old: &DeploymentStatus,
        new: &DeploymentStatus,
        new_set: &NewSet,
        is_late: bool,
        pass: &Pass,
    ) -> Option<(&'static str, &'static str, String)> {
        let was = conditions::find(&old.conditions, PROGRESSING).map_or("", Condition::reason);
        let subject = match self.new {
            Some(set) => format!("ReplicaSet {:?}", set.name()),
            None => format!("Deployment {:?}", self.deployment.name()),
        };
        Some(match (new_set, &pass.previous.refusal) {
            _ if self.is_paused() && was == TIMED_OUT => return None,
            _ if self.is_paused() => ("Unknown", PAUSED, "Deployment is paused".into()),
            (NewSet::Created(name), Some((_, cause))) => {
                ("False", CREATE_ERROR, format!("Failed to create new replica set {name:?}: {cause}"))
            }
            (NewSet::Created(name), _) => ("True", "NewReplicaSetCreated", format!("Created new replica set {name:?}")),
            _ if was == PAUSED => ("Unknown", "DeploymentResumed", "Deployment is resumed".into()),
            // Once finished, losing or adding pods is not a rollout, and has no deadline.
            _ if was == FINISHED && new.replicas == new.updated_replicas => return None,
            _ if self.is_complete() => ("True", FINISHED, format!("{subject} has successfully progressed.")),
            _ if has_progressed(old, new) || was == FINISHED => ("True", UPDATED, format!("{subject} is progressing.")),
            _ if is_late => ("False", TIMED_OUT, format!("{subject} has timed out progressing.")),
            _ if matches!(was, "" | CREATE_ERROR) => {
                ("True", "FoundNewReplicaSet", format!("Found new replica set {:?}", self.new?.name()))
            }
            _ => return None,
        })
    }

    fn note_failure(&self, status: &mut DeploymentStatus, now: Timestamp) {
        let mut sets = self.new.iter().chain(&self.old);
        let Some(failure) = sets.find_map(|set| conditions::find(&set.status.as_ref()?.conditions, REPLICA_FAILURE))
        else {
            return conditions::remove(&mut status.conditions, REPLICA_FAILURE);
        };
        let message = failure.message.as_deref().unwrap_or_default();
        note(status, DeploymentCondition::new(REPLICA_FAILURE, "True", failure.reason(), message, now));
    }
}

fn has_progressed(old: &DeploymentStatus, new: &DeploymentStatus) -> bool {
    let outdated = |status: &DeploymentStatus| status.replicas.unwrap_or(0) - status.updated_replicas.unwrap_or(0);
    new.updated_replicas > old.updated_replicas
        || new.ready_replicas > old.ready_replicas
        || new.available_replicas > old.available_replicas
        || outdated(new) < outdated(old)
}

/// Sets a condition, unless it already has this status and reason.
fn note(status: &mut DeploymentStatus, condition: DeploymentCondition) {
    let known = conditions::find(&status.conditions, condition.kind());
    if known.is_none_or(|known| (known.status(), known.reason()) != (condition.status(), condition.reason())) {
        restate(status, condition);
    }
}

/// Sets a condition and its update time. As upstream does, it lists the latest news last.
fn restate(status: &mut DeploymentStatus, condition: DeploymentCondition) {
    let kind = condition.type_.clone();
    conditions::set(&mut status.conditions, condition);
    status.conditions.iter_mut().for_each(|conditions| conditions.sort_by_key(|condition| condition.type_ == kind));
}
