//! Whether a Job has succeeded or failed, and why.

use jiff::Timestamp;
use k8s_openapi::api::batch::v1::{JobCondition, JobSpec, SuccessPolicyRule};
use k8s_openapi::api::core::v1::Pod;

use super::indexes::Indexes;
use super::ledger::Ledger;
use crate::conditions::Condition;
use crate::pods;

/// The conditions that say how a Job will end. `Complete` or `Failed` follows once its pods have stopped.
pub(super) const SUCCEEDING: &str = "SuccessCriteriaMet";
pub(super) const FAILING: &str = "FailureTarget";

/// The condition to add, if the Job's outcome has now become certain.
pub(super) fn reach(
    spec: &JobSpec,
    ledger: &Ledger,
    active: &[&Pod],
    is_overdue: bool,
    now: Timestamp,
) -> Option<JobCondition> {
    let failure = failure(spec, ledger, active, is_overdue).map(|cause| (FAILING, cause));
    let (kind, (reason, message)) = failure.or_else(|| Some((SUCCEEDING, success(spec, ledger, active)?)))?;
    Some(JobCondition::new(kind, "True", reason, &message, now))
}

fn failure(spec: &JobSpec, ledger: &Ledger, active: &[&Pod], is_overdue: bool) -> Option<(&'static str, String)> {
    if let Some(explanation) = &ledger.fatal {
        return Some(("PodFailurePolicy", explanation.clone()));
    }
    let limit = spec.backoff_limit.unwrap_or(if spec.backoff_limit_per_index.is_some() { i32::MAX } else { 6 });
    let restarts_in_place =
        spec.template.spec.as_ref().is_some_and(|it| it.restart_policy.as_deref() == Some("OnFailure"));
    let restarts = active.iter().flat_map(|pod| pods::container_statuses(pod)).map(|status| status.restart_count);
    let restarts = if restarts_in_place { restarts.fold(0, i32::saturating_add) } else { 0 };
    let lost = ledger.failed_indexes.len();
    let causes = [
        (
            ledger.failures() > limit || restarts >= limit.max(1),
            "BackoffLimitExceeded",
            "Job has reached the specified backoff limit",
        ),
        (is_overdue, "DeadlineExceeded", "Job was active longer than specified deadline"),
        (
            spec.max_failed_indexes.is_some_and(|most| lost > most),
            "MaxFailedIndexesExceeded",
            "Job has exceeded the specified maximal number of failed indexes",
        ),
        (
            lost > 0 && Some(lost + ledger.completed_indexes.len()) >= spec.completions,
            "FailedIndexes",
            "Job has failed indexes",
        ),
    ];
    causes.into_iter().find(|(applies, ..)| *applies).map(|(_, reason, message)| (reason, message.into()))
}

fn success(spec: &JobSpec, ledger: &Ledger, active: &[&Pod]) -> Option<(&'static str, String)> {
    let is_met = |rule: &SuccessPolicyRule| {
        let Some(text) = &rule.succeeded_indexes else {
            return rule.succeeded_count.is_some_and(|needed| ledger.completed_indexes.len() >= needed);
        };
        let named = Indexes::parse(Some(text), spec.completions.unwrap_or(0));
        ledger.completed_indexes.shared_with(&named) >= rule.succeeded_count.unwrap_or(named.len()).max(1)
    };
    if let Some(position) = spec.success_policy.iter().flat_map(|policy| &policy.rules).position(is_met) {
        return Some(("SuccessPolicy", format!("Matched rules at index {position}")));
    }
    let is_done = active.is_empty() && ledger.successes(spec) >= spec.completions.unwrap_or(1);
    is_done.then(|| ("CompletionsReached", "Reached expected number of succeeded pods".into()))
}
