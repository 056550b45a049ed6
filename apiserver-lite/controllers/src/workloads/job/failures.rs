//! What a failed pod means for its Job: the failure policy, and the pause before the next try.

use jiff::Timestamp;
use k8s_openapi::api::batch::v1::{JobSpec, PodFailurePolicyOnExitCodesRequirement, PodFailurePolicyRule};
use k8s_openapi::api::core::v1::{ContainerStateTerminated, Pod};
use keelson_conventions::is_terminal;

use crate::conditions::Condition;
use crate::observe::Object;
use crate::pods;
use crate::values::after;

/// How many earlier pods of the same index failed, and how many more did but were excused by the policy.
pub(super) const COUNTED: &str = "batch.kubernetes.io/job-index-failure-count";
pub(super) const IGNORED: &str = "batch.kubernetes.io/job-index-ignored-failure-count";

#[derive(Debug, PartialEq)]
pub(super) enum Consequence {
    Count,
    Ignore,
    FailIndex,
    /// With the explanation for the Job's condition.
    FailJob(String),
}

/// Whether a pod's replacement must wait until it has stopped, and not only until it is deleted.
pub(super) fn awaits_stopping(spec: &JobSpec) -> bool {
    spec.pod_replacement_policy.as_deref() == Some("Failed") || spec.pod_failure_policy.is_some()
}

pub(super) fn has_failed(pod: &Pod, spec: &JobSpec) -> bool {
    pods::phase(pod) == "Failed" || (pod.is_deleting() && !is_terminal(pod) && !awaits_stopping(spec))
}

/// The first rule that matches decides.
pub(super) fn consequence(pod: &Pod, spec: &JobSpec) -> Consequence {
    let mut rules = spec.pod_failure_policy.iter().flat_map(|policy| &policy.rules).enumerate();
    let found = rules.find_map(|(position, rule)| Some((position, rule.action.as_str(), evidence(rule, pod)?)));
    match found {
        Some((position, "FailJob", cause)) => {
            Consequence::FailJob(format!("{cause} matching FailJob rule at index {position}"))
        }
        Some((_, "FailIndex", _)) => Consequence::FailIndex,
        Some((_, "Ignore", _)) => Consequence::Ignore,
        _ => Consequence::Count,
    }
}

fn evidence(rule: &PodFailurePolicyRule, pod: &Pod) -> Option<String> {
    let name = format!("{}/{}", pod.namespace(), pod.name());
    if let Some(PodFailurePolicyOnExitCodesRequirement { container_name, operator, values }) = &rule.on_exit_codes {
        let (container, exit) = exits(pod).find(|(container, exit)| {
            container_name.as_ref().is_none_or(|wanted| wanted == container)
                && exit.exit_code != 0
                && values.contains(&exit.exit_code) == (operator == "In")
        })?;
        return Some(format!("Container {container} for pod {name} failed with exit code {}", exit.exit_code));
    }
    let mut patterns = rule.on_pod_conditions.iter().flatten();
    let pattern = patterns.find(|it| pods::condition(pod, &it.type_).is_some_and(|found| found.status == it.status))?;
    Some(format!("Pod {name} has condition {}", pattern.type_))
}

fn exits(pod: &Pod) -> impl Iterator<Item = (&str, &ContainerStateTerminated)> {
    pods::container_statuses(pod).filter_map(|it| Some((it.name.as_str(), it.state.as_ref()?.terminated.as_ref()?)))
}

pub(super) fn noted(pod: &Pod, annotation: &str) -> i32 {
    pod.annotation(annotation).and_then(|text| text.parse().ok()).unwrap_or(0).clamp(0, i32::MAX / 4)
}

/// How many pods of the same index came before this one.
pub(super) fn attempt(pod: &Pod) -> i32 {
    noted(pod, COUNTED) + noted(pod, IGNORED)
}

pub(super) fn finish_time(pod: &Pod) -> Timestamp {
    let exited = exits(pod).filter_map(|(_, exit)| Some(exit.finished_at.as_ref()?.0)).max();
    let grace = pod.metadata.deletion_grace_period_seconds.unwrap_or(0);
    let deleted = pod.metadata.deletion_timestamp.as_ref().map(|time| after(time.0, grace.saturating_neg()));
    let unready = pods::condition(pod, "Ready").filter(|ready| !ready.is_true()).and_then(Condition::since);
    exited.or(deleted).or(unready).unwrap_or(pod.created())
}

/// When a pod may follow `last`, the latest of `failures` in a row: after 10 s, doubling up to 10 minutes.
pub(super) fn retry_time(last: &Pod, failures: i32) -> Timestamp {
    after(finish_time(last), (10 << (failures - 1).clamp(0, 6)).min(600))
}
