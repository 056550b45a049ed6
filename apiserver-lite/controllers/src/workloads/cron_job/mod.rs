//! CronJobs: a Job for each time that a schedule fires.

mod schedule;

use jiff::Timestamp;
use k8s_openapi::api::batch::v1::{CronJob, CronJobSpec, CronJobStatus, Job};
use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::ObjectMeta;

use self::schedule::Schedule;
use super::job::ending;
use crate::observe::{Change, Key, Object, World};
use crate::ownership::{wake_owners, wake_self};
use crate::plan::{Controller, Pass, Plan, Step};
use crate::values::{after, length, non_empty, set};

pub(crate) const CRON_JOBS: Controller = Controller {
    names: &["cronjob-controller", "cronjob"],
    component: "cronjob-controller",
    serial: false,
    wake,
    plan,
};

/// Only Jobs that the schedule started have this; those from `kubectl create job --from` do not.
const SCHEDULED_AT: &str = "batch.kubernetes.io/cronjob-scheduled-timestamp";
/// Timers do not follow the wall clock when it is set or the machine sleeps, so none is longer than this, in seconds.
const LONGEST_WAIT: i64 = 300;

fn wake(change: &Change, world: &World, keys: &mut Vec<Key>) {
    wake_self::<CronJob>(change, keys);
    wake_owners::<CronJob, Job>(change, world, keys);
}

fn plan(pass: &Pass, plan: &mut Plan) {
    let Some(owner @ CronJob { spec: Some(spec), .. }) = pass.object() else { return };
    let mut jobs: Vec<_> = pass.world.controlled_by::<Job>(owner).filter(|job| !job.is_deleting()).collect();
    jobs.sort_by_key(|job| job.created());
    let active: Vec<_> =
        jobs.iter().copied().filter(|job| ending(job).is_none() && scheduled_at(job).is_some()).collect();
    let mut status = status(owner, &jobs, &active, plan);

    if let Some(time) = due(pass, owner, spec, &status, plan) {
        match spec.concurrency_policy.as_deref() {
            Some("Forbid") if !active.is_empty() => {
                let message = "Not starting job because prior execution is running and concurrency policy is Forbid";
                plan.normal(owner, "JobAlreadyActive", message);
            }
            policy => {
                plan.extend(active.iter().filter(|_| policy == Some("Replace")).map(|job| delete(owner, job)));
                plan.extend(start(owner, spec, time, pass.world));
                status.last_schedule_time = Some(Time(time));
            }
        }
    }
    // A step, so that a firing is recorded only if its Job exists, and before history that proves it is cut.
    plan.extend(Step::status(owner, owner.status.as_ref(), &status));
    for (kind, limit) in [("Complete", spec.successful_jobs_history_limit), ("Failed", spec.failed_jobs_history_limit)]
    {
        let ended = jobs.iter().rev().filter(|job| ending(job).is_some_and(|ending| ending.type_ == kind));
        plan.extend(ended.skip(limit.map_or(usize::MAX, length)).map(|job| delete(owner, job)));
    }
}

fn scheduled_at(job: &Job) -> Option<Timestamp> {
    job.annotation(SCHEDULED_AT)?.parse().ok()
}

fn status(owner: &CronJob, jobs: &[&Job], active: &[&Job], plan: &mut Plan) -> CronJobStatus {
    let old = owner.status.clone().unwrap_or_default();
    for listed in old.active.iter().flatten() {
        let name = listed.name.as_deref().unwrap_or_default();
        match jobs.iter().find(|job| job.metadata.uid == listed.uid).map(|job| ending(job)) {
            Some(Some(ending)) => {
                plan.normal(
                    owner,
                    "SawCompletedJob",
                    format!("Saw completed job: {name}, condition: {}", ending.type_),
                );
            }
            Some(None) => {}
            None => plan.normal(owner, "MissingJob", format!("Active job went missing: {name}")),
        }
    }
    let firings = jobs.iter().filter_map(|job| scheduled_at(job).map(Time));
    let successes = jobs.iter().filter_map(|job| job.status.as_ref()?.completion_time.clone());
    CronJobStatus {
        active: non_empty(
            active.iter().map(|it| ObjectReference { resource_version: None, ..it.reference() }).collect(),
        ),
        last_schedule_time: firings.chain(old.last_schedule_time).max(),
        last_successful_time: successes.chain(old.last_successful_time).max(),
    }
}

/// The firing that still needs a Job. Of several that were missed, only the latest does.
fn due(pass: &Pass, owner: &CronJob, spec: &CronJobSpec, status: &CronJobStatus, plan: &mut Plan) -> Option<Timestamp> {
    if owner.is_deleting() || spec.suspend == Some(true) {
        return None;
    }
    let schedule = Schedule::parse(&spec.schedule, spec.time_zone.as_deref());
    let schedule = schedule.map_err(|(reason, message)| plan.warning(owner, reason, message)).ok()?;
    let since = status.last_schedule_time.as_ref().map_or(owner.created(), |time| time.0);
    let (latest, next) = schedule.around(since, pass.now);
    plan.revisit(next.into_iter().fold(after(pass.now, LONGEST_WAIT), Ord::min));
    let lateness = pass.now.as_second() - latest?.as_second();
    latest.filter(|_| spec.starting_deadline_seconds.is_none_or(|deadline| lateness <= deadline))
}

/// The name comes from the time, so no firing can ever get two Jobs.
fn start(owner: &CronJob, spec: &CronJobSpec, time: Timestamp, world: &World) -> Option<Step> {
    let name = format!("{}-{}", owner.name(), time.as_second() / 60);
    if world.get::<Job>(owner.namespace(), &name).is_some() {
        return None;
    }
    let ObjectMeta { labels, mut annotations, .. } = spec.job_template.metadata.clone().unwrap_or_default();
    set(&mut annotations, SCHEDULED_AT, time);
    let message = format!("Created job {name}");
    let (namespace, owner_references) = (owner.metadata.namespace.clone(), Some(vec![owner.as_controller()]));
    let metadata =
        ObjectMeta { name: Some(name), namespace, labels, annotations, owner_references, ..Default::default() };
    let step = Step::create(&Job { metadata, spec: spec.job_template.spec.clone(), status: None });
    Some(step.announce(owner, "SuccessfulCreate", message).or_warn(owner, "FailedCreate", "Error creating job: "))
}

fn delete(owner: &CronJob, job: &Job) -> Step {
    let step = Step::delete(job).announce(owner, "SuccessfulDelete", format!("Deleted job {}", job.name()));
    step.or_warn(owner, "FailedDelete", "Error deleting job: ")
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::simulation::{Cluster, merged, object, workload};

    fn ticking(spec: Value) -> Cluster {
        let base = json!({"schedule": "* * * * *", "timeZone": "UTC", "jobTemplate": {"spec": workload("Job", "", json!({}))["spec"]}});
        let mut cluster = Cluster::default();
        cluster.create(object("CronJob", "tick", json!({"spec": merged(base, &spec)})));
        cluster
    }

    /// For each Job, the minute of the test at which it was due.
    fn minutes(cluster: &Cluster) -> Vec<i64> {
        cluster.names("Job").iter().map(|name| name["tick-".len()..].parse::<i64>().unwrap() % 60).collect()
    }

    #[test]
    fn the_concurrency_policy_decides_what_happens_to_a_job_that_still_runs() {
        for (policy, expected) in [("Allow", vec![1, 2]), ("Forbid", vec![1]), ("Replace", vec![2])] {
            let mut cluster = ticking(json!({"concurrencyPolicy": policy}));
            cluster.advance(120);
            assert_eq!(minutes(&cluster), expected);
            assert_eq!(cluster.only("CronJob")["status"]["active"].as_array().unwrap().len(), expected.len());
        }
    }

    #[test]
    fn of_the_missed_firings_only_the_latest_runs_and_only_within_the_deadline() {
        for (deadline, expected) in [(Value::Null, vec![3]), (json!(30), vec![3]), (json!(29), vec![])] {
            let mut cluster = ticking(json!({"suspend": true, "startingDeadlineSeconds": deadline}));
            cluster.advance(210);
            cluster.patch("CronJob", "tick", json!({"spec": {"suspend": false}}));
            assert_eq!(minutes(&cluster), expected);
        }
    }

    #[test]
    fn history_is_cut_and_a_firing_never_runs_twice() {
        for (limit, expected) in [(0, vec![]), (2, vec![2, 3])] {
            let mut cluster = ticking(json!({"successfulJobsHistoryLimit": limit}));
            for _ in 0..3 {
                cluster.advance(60);
                let newest = cluster.names("Pod").pop().unwrap();
                cluster.patch("Pod", &newest, json!({"status": {"phase": "Succeeded"}}));
            }
            assert_eq!(minutes(&cluster), expected);
            assert_eq!(cluster.only("CronJob")["status"]["lastSuccessfulTime"], cluster.now.to_string());
        }
    }
}
