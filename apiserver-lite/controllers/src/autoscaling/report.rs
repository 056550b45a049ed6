//! An autoscaler's status and warnings. The types and reasons of its conditions are upstream's.

use jiff::Timestamp;
use k8s_openapi::api::autoscaling::v2::{HorizontalPodAutoscaler, HorizontalPodAutoscalerStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::behavior::Damped;
use super::metrics::{Failure, Proposal};
use crate::conditions::{self, Condition};
use crate::plan::{Plan, Step};

pub(super) const ABLE: &str = "AbleToScale";
pub(super) const ACTIVE: &str = "ScalingActive";
const LIMITED: &str = "ScalingLimited";

pub(super) struct Report<'a> {
    autoscaler: &'a HorizontalPodAutoscaler,
    pub status: HorizontalPodAutoscalerStatus,
    /// Whether the status is already among the steps of the plan.
    is_filed: bool,
    warnings: Vec<(String, String)>,
    now: Timestamp,
}

impl<'a> Report<'a> {
    pub(super) fn new(autoscaler: &'a HorizontalPodAutoscaler, now: Timestamp) -> Self {
        let status = autoscaler.status.clone().unwrap_or_default();
        Self { autoscaler, status, is_filed: false, warnings: Vec::new(), now }
    }

    /// A condition's time moves only if its status differs from the stored one, whatever this pass said on the way.
    pub(super) fn note(&mut self, kind: &str, holds: bool, reason: &str, message: &str) {
        let mut stored = self.autoscaler.status.as_ref().and_then(|status| status.conditions.clone());
        conditions::set(
            &mut stored,
            Condition::new(kind, if holds { "True" } else { "False" }, reason, message, self.now),
        );
        let Some(new) = conditions::find(&stored, kind).cloned() else { return };
        let all = self.status.conditions.get_or_insert_default();
        match all.iter_mut().find(|old| old.kind() == kind) {
            Some(old) => *old = new,
            None => all.push(new),
        }
    }

    pub(super) fn fail(&mut self, kind: &str, reason: &str, message: String) {
        self.note(kind, false, reason, &message);
        self.warnings.push((reason.into(), message));
    }

    pub(super) fn measured(&mut self, chosen: Option<&Proposal>, failures: &[&Failure], metrics: usize) {
        self.warnings.extend(failures.iter().map(|failure| (failure.reason.clone(), failure.message.clone())));
        if let Some(chosen) = chosen {
            self.note(ACTIVE, true, "ValidMetricFound", &format!("the replica count follows {}", chosen.metric));
        } else if let Some(first) = failures.first() {
            self.note(ACTIVE, false, &first.reason, &first.message);
            let message =
                format!("{} of {metrics} metrics cannot be used; the first: {}", failures.len(), first.message);
            self.warnings.push(("FailedComputeMetricsReplicas".into(), message));
        }
    }

    pub(super) fn damped(&mut self, damped: &Damped) {
        match damped.stabilized {
            Some(reason) => self.note(ABLE, true, reason, "a recent recommendation holds the present one back"),
            None => self.note(ABLE, true, "ReadyForNewScale", "no recent recommendation holds the present one back"),
        }
        match damped.limited {
            Some(reason) => {
                self.note(LIMITED, true, reason, &format!("the desired count is held to {}", damped.replicas))
            }
            None => self.note(LIMITED, false, "DesiredWithinRange", "the desired count is within all limits"),
        }
    }

    /// Follows the step that writes the scale, so success is reported only once it is true. `refusal` is the last try's.
    pub(super) fn rescale(&mut self, plan: &mut Plan, refusal: Option<&String>) {
        let stored = self.autoscaler.status.as_ref();
        if let Some(refusal) = refusal {
            self.note(ABLE, false, "FailedUpdateScale", &format!("cannot write the target's scale: {refusal}"));
            // If this try succeeds, the step below has changed the object first, and this one lapses.
            plan.report(self.autoscaler, stored, &self.status);
        }
        self.note(
            ABLE,
            true,
            "SucceededRescale",
            &format!("the target was scaled to {}", self.status.desired_replicas),
        );
        self.status.last_scale_time = Some(Time(self.now));
        plan.extend(Step::status(self.autoscaler, stored, &self.status));
        self.is_filed = true;
    }

    pub(super) fn file(self, plan: &mut Plan) {
        self.warnings.into_iter().for_each(|(reason, message)| plan.warning(self.autoscaler, &reason, message));
        if !self.is_filed {
            plan.report(self.autoscaler, self.autoscaler.status.as_ref(), &self.status);
        }
    }
}
