//! The autoscaler's flags.

use anyhow::ensure;
use jiff::SignedDuration;
use k8s_openapi::api::autoscaling::v2::{HPAScalingRules, HorizontalPodAutoscalerSpec};
use keelson_conventions::Quantity;

use super::replicas::Tolerance;

#[derive(clap::Args, Clone, Debug)]
pub(crate) struct Tuning {
    /// How often each autoscaler reads its metrics
    #[arg(long = "horizontal-pod-autoscaler-sync-period", value_name = "DURATION", default_value = "15s")]
    pub sync_period: SignedDuration,
    /// How long fewer replicas must have been enough before an autoscaler removes any
    #[arg(long = "horizontal-pod-autoscaler-downscale-stabilization", value_name = "DURATION", default_value = "5m")]
    pub downscale_stabilization: SignedDuration,
    /// By what share a metric may miss its target without a change
    #[arg(long = "horizontal-pod-autoscaler-tolerance", value_name = "RATIO", default_value_t = 0.1)]
    tolerance: f64,
    /// For how long after a pod's start its CPU counts only if it was ready for the whole sample
    #[arg(long = "horizontal-pod-autoscaler-cpu-initialization-period", value_name = "DURATION", default_value = "5m")]
    pub cpu_initialization_period: SignedDuration,
    /// A pod that has been unready since this soon after its start is taken never to have been ready
    #[arg(long = "horizontal-pod-autoscaler-initial-readiness-delay", value_name = "DURATION", default_value = "30s")]
    pub initial_readiness_delay: SignedDuration,
}

impl Tuning {
    pub(crate) fn checked(&self) -> anyhow::Result<Self> {
        ensure!(self.sync_period.as_millis() >= 100, "--horizontal-pod-autoscaler-sync-period must be at least 100ms");
        ensure!(self.tolerance >= 0.0, "--horizontal-pod-autoscaler-tolerance must not be negative");
        Ok(self.clone())
    }

    pub(super) fn tolerance(&self, spec: &HorizontalPodAutoscalerSpec) -> Tolerance {
        let of = |rules: Option<&HPAScalingRules>| {
            let own = rules.and_then(|rules| Quantity::try_from(rules.tolerance.as_ref()?).ok());
            own.map_or(self.tolerance, |own| own.milli_value() as f64 / 1e3)
        };
        let behavior = spec.behavior.as_ref();
        Tolerance {
            down: of(behavior.and_then(|it| it.scale_down.as_ref())),
            up: of(behavior.and_then(|it| it.scale_up.as_ref())),
        }
    }
}

/// What the flags are when none is given.
#[cfg(test)]
impl Default for Tuning {
    fn default() -> Self {
        use clap::{Args, FromArgMatches};
        Self::from_arg_matches(&Self::augment_args(clap::Command::new("test")).get_matches_from(["test"])).unwrap()
    }
}
