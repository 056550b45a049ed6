//! Jobs: pods that run until enough of them have succeeded.

mod failures;
mod indexes;
mod ledger;
mod staffing;
#[cfg(test)]
mod tests;
mod verdict;

use jiff::Timestamp;
use k8s_openapi::api::batch::v1::{Job, JobCondition, JobSpec, JobStatus};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use keelson_conventions::{is_ready, is_terminal};

use self::ledger::Ledger;
use self::verdict::{FAILING, SUCCEEDING};
use super::BURST;
use crate::conditions::{self, Condition};
use crate::observe::{Change, Key, Object, World};
use crate::ownership::{claim, controller_key, wake_owners, wake_self};
use crate::plan::{Controller, Expectation, Pass, Plan, Step};
use crate::pods;
use crate::values::{after, count, non_zero};

pub(crate) const JOBS: Controller =
    Controller { names: &["job-controller", "job"], component: "job-controller", serial: false, wake, plan };

pub(crate) const JOB_EXPIRY: Controller = Controller {
    names: &["ttl-after-finished-controller", "ttl-after-finished"],
    component: "ttl-after-finished-controller",
    serial: false,
    wake: |change, _, keys| wake_self::<Job>(change, keys),
    plan: plan_expiry,
};

const FINALIZER: &str = "batch.kubernetes.io/job-tracking";
const INDEX: &str = "batch.kubernetes.io/job-completion-index";
const SUSPENDED: &str = "Suspended";

fn true_condition<'a>(status: &'a JobStatus, kinds: [&str; 2]) -> Option<&'a JobCondition> {
    status.conditions.iter().flatten().find(|condition| kinds.contains(&condition.kind()) && condition.is_true())
}

/// A finished Job's `Complete` or `Failed` condition.
pub(super) fn ending(job: &Job) -> Option<&JobCondition> {
    true_condition(job.status.as_ref()?, ["Complete", "Failed"])
}

fn is_indexed(spec: &JobSpec) -> bool {
    spec.completion_mode.as_deref() == Some("Indexed")
}

fn index(pod: &Pod, spec: &JobSpec) -> Option<i32> {
    pod.annotation(INDEX)?.parse().ok().filter(|index| (0..spec.completions.unwrap_or(0)).contains(index))
}

fn is_over(job: &Job) -> bool {
    job.is_deleting() || ending(job).is_some()
}

fn wake(change: &Change, world: &World, keys: &mut Vec<Key>) {
    wake_self::<Job>(change, keys);
    wake_owners::<Job, Pod>(change, world, keys);
    let changed_pod = change.of::<Pod>().and_then(|pod| pod.new);
    let ended = change.of::<Job>().filter(|job| job.new.is_none_or(is_over));
    let left_behind = ended.into_iter().flat_map(|job| world.controlled_by::<Pod>(job.object));
    keys.extend(left_behind.chain(changed_pod).filter(|pod| pod.has_finalizer(FINALIZER)).map(Object::key));
}

fn plan(pass: &Pass, plan: &mut Plan) {
    if let Some(pod) = pass.object() {
        return release_if_untracked(pass.world, pod, plan);
    }
    let Some(job @ Job { spec: Some(spec), .. }) = pass.object().filter(|job| !is_over(job)) else { return };
    if spec.managed_by.as_deref().is_some_and(|manager| manager != "kubernetes.io/job-controller") {
        return;
    }
    let pods = claim::<Pod>(pass, job, |_| true, plan);
    let mut status = job.status.clone().unwrap_or_default();
    let verdict = true_condition(&status, [SUCCEEDING, FAILING]).cloned();
    let ledger = Ledger::new(spec, &status, &pods, verdict.is_some());
    let (terminating, active) = pods.iter().filter(|pod| !is_terminal(pod)).partition(|pod| pod.is_deleting());
    let run = Run { job, spec, pods, active, terminating, ledger };

    run.ledger.store(spec, &mut status);
    status.active = non_zero(count(&run.active));
    status.ready = Some(count(run.active.iter().filter(|pod| is_ready(pod))));
    status.terminating = Some(count(&run.terminating));
    plan.extend(run.ledger.settled.iter().take(BURST).map(|pod| Step::remove_finalizer(*pod, FINALIZER)));
    let news = match verdict {
        Some(verdict) => run.wind_down(&verdict, &mut status, pass.now, plan),
        None => run.proceed(&mut status, pass, plan),
    };
    plan.status = Step::status(job, job.status.as_ref(), &status).map(|step| match news {
        Some(News::Good(reason, message)) => step.announce(job, reason, message),
        Some(News::Bad(condition)) => {
            step.alert(job, condition.reason(), condition.message.as_deref().unwrap_or_default())
        }
        None => step,
    });
}

/// A Job that has not finished, and its pods.
struct Run<'a> {
    job: &'a Job,
    spec: &'a JobSpec,
    pods: Vec<&'a Pod>,
    active: Vec<&'a Pod>,
    terminating: Vec<&'a Pod>,
    ledger: Ledger<'a>,
}

/// An event to record once the status that it describes is stored.
enum News {
    Good(&'static str, &'static str),
    Bad(Box<JobCondition>),
}

impl Run<'_> {
    fn is_suspended(&self) -> bool {
        self.spec.suspend == Some(true)
    }

    fn proceed(&self, status: &mut JobStatus, pass: &Pass, plan: &mut Plan) -> Option<News> {
        let news = self.note_suspension(status, pass.now);
        let started = status.start_time.as_ref().filter(|_| !self.is_suspended());
        let deadline = started.zip(self.spec.active_deadline_seconds).map(|(start, seconds)| after(start.0, seconds));
        let is_overdue = deadline.is_some_and(|deadline| deadline <= pass.now);
        if let Some(verdict) = verdict::reach(self.spec, &self.ledger, &self.active, is_overdue, pass.now) {
            conditions::set(&mut status.conditions, verdict);
        } else {
            deadline.into_iter().for_each(|deadline| plan.revisit(deadline));
            self.staff(pass, plan);
        }
        news
    }

    /// Resuming starts the clock again, so that time spent suspended does not count towards the deadline.
    fn note_suspension(&self, status: &mut JobStatus, now: Timestamp) -> Option<News> {
        let was_suspended = conditions::find(&status.conditions, SUSPENDED).is_some_and(Condition::is_true);
        if !self.is_suspended() && (was_suspended || status.start_time.is_none()) {
            status.start_time = Some(Time(now));
        }
        let (verdict, reason, event, message) = match (was_suspended, self.is_suspended()) {
            (false, true) => ("True", "JobSuspended", SUSPENDED, "Job suspended"),
            (true, false) => ("False", "JobResumed", "Resumed", "Job resumed"),
            _ => return None,
        };
        conditions::set(&mut status.conditions, JobCondition::new(SUSPENDED, verdict, reason, message, now));
        Some(News::Good(event, message))
    }

    /// Stops the remaining pods, and ends the Job once all have stopped and been counted.
    fn wind_down(
        &self,
        verdict: &JobCondition,
        status: &mut JobStatus,
        now: Timestamp,
        plan: &mut Plan,
    ) -> Option<News> {
        let succeeded = verdict.kind() == SUCCEEDING;
        if succeeded {
            self.dismiss(&self.active, plan);
        } else {
            plan.extend(self.active.iter().take(BURST).map(|pod| pods::delete(self.job, pod)));
        }
        if self.pods.iter().any(|pod| !is_terminal(pod) || pod.has_finalizer(FINALIZER)) {
            return None;
        }
        let (kind, message) =
            (if succeeded { "Complete" } else { "Failed" }, verdict.message.as_deref().unwrap_or_default());
        let ending = JobCondition::new(kind, "True", verdict.reason(), message, now);
        conditions::set(&mut status.conditions, ending.clone());
        status.completion_time = succeeded.then_some(Time(now));
        Some(if succeeded { News::Good("Completed", "Job completed") } else { News::Bad(ending.into()) })
    }

    /// Deletes pods that the Job no longer needs. Their finalizers go first, so that they do not count as failures.
    fn dismiss(&self, pods: &[&Pod], plan: &mut Plan) {
        let pods = pods.iter().take(BURST);
        plan.extend(
            pods.clone().filter(|pod| pod.has_finalizer(FINALIZER)).map(|it| Step::remove_finalizer(*it, FINALIZER)),
        );
        plan.extend(pods.map(|pod| pods::delete(self.job, pod)));
    }
}

/// Removes the finalizer from a pod that no Job will ever count.
fn release_if_untracked(world: &World, pod: &Pod, plan: &mut Plan) {
    if !pod.has_finalizer(FINALIZER) {
        return;
    }
    if let (Some(key), Some(owner)) = (controller_key::<Job>(pod), pod.controller()) {
        match world.owner(pod, owner).and_then(|job| job.cast()) {
            Some(job) if is_over(job) => {}
            Some(_) => return,
            None => plan.push(Step::expect(key, Expectation::Gone(owner.uid.clone()))),
        }
    }
    plan.push(Step::remove_finalizer(pod, FINALIZER));
}

fn plan_expiry(pass: &Pass, plan: &mut Plan) {
    let Some(job) = pass.object::<Job>().filter(|job| !job.is_deleting()) else { return };
    let lifetime = job.spec.as_ref().and_then(|spec| spec.ttl_seconds_after_finished);
    match ending(job).and_then(Condition::since).zip(lifetime).map(|(ended, seconds)| after(ended, seconds)) {
        Some(expiry) if expiry > pass.now => plan.revisit(expiry),
        Some(_) => plan.push(Step::delete(job).with_option("propagationPolicy", "Foreground").if_unchanged(job)),
        None => {}
    }
}
