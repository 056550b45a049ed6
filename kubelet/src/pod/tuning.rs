//! The annotations with which a pod sets its own probe periods and crash back-off.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use keelson_node::GoDuration;

use crate::backoff::Backoff;
use crate::probe::ProbeKind;

const STARTUP_PERIOD: &str = "keelson.dev/startup-probe-period";
const READINESS_PERIOD: &str = "keelson.dev/readiness-probe-period";
const LIVENESS_PERIOD: &str = "keelson.dev/liveness-probe-period";
const BACKOFF_INITIAL: &str = "keelson.dev/crash-backoff-initial";
const BACKOFF_MAX: &str = "keelson.dev/crash-backoff-max";

/// Anything shorter would let one pod keep the runtime busy.
const SHORTEST: Duration = Duration::from_millis(100);
const LONGEST: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Tuning {
    startup_period: Option<Duration>,
    readiness_period: Option<Duration>,
    liveness_period: Option<Duration>,
    backoff_initial: Option<Duration>,
    backoff_max: Option<Duration>,
    /// One message for each annotation that is ignored.
    pub complaints: Vec<String>,
}

impl Tuning {
    pub(crate) fn of(metadata: &ObjectMeta) -> Self {
        let mut complaints = Vec::new();
        let mut read = |key: &str| {
            let text = metadata.annotations.as_ref()?.get(key)?;
            let value = text
                .parse::<GoDuration>()
                .ok()
                .map(|value| value.0)
                .filter(|value| (SHORTEST..=LONGEST).contains(value));
            if value.is_none() {
                complaints.push(format!("Ignoring annotation {key}: {text:?} is not a duration from 100ms to 1h"));
            }
            value
        };
        Self {
            startup_period: read(STARTUP_PERIOD),
            readiness_period: read(READINESS_PERIOD),
            liveness_period: read(LIVENESS_PERIOD),
            backoff_initial: read(BACKOFF_INITIAL),
            backoff_max: read(BACKOFF_MAX),
            complaints,
        }
    }

    pub(crate) fn probe_period(&self, kind: ProbeKind) -> Option<Duration> {
        match kind {
            ProbeKind::Startup => self.startup_period,
            ProbeKind::Readiness => self.readiness_period,
            ProbeKind::Liveness => self.liveness_period,
        }
    }

    /// The node's crash back-off, with what the pod overrides.
    pub(crate) fn crash_backoff(&self, node: Backoff) -> Backoff {
        let initial = self.backoff_initial.unwrap_or(node.initial);
        let max = self.backoff_max.unwrap_or(node.max.max(self.backoff_initial.unwrap_or_default()));
        Backoff { initial, max }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tuning(annotations: &[(&str, &str)]) -> Tuning {
        let annotations = annotations.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
        Tuning::of(&ObjectMeta { annotations: Some(annotations), ..ObjectMeta::default() })
    }

    #[test]
    fn a_period_applies_to_its_own_kind_of_probe() {
        let tuning = tuning(&[(READINESS_PERIOD, "250ms")]);
        assert_eq!(tuning.probe_period(ProbeKind::Readiness), Some(Duration::from_millis(250)));
        assert_eq!(tuning.probe_period(ProbeKind::Liveness), None);
    }

    #[test]
    fn a_bad_value_is_ignored_and_named() {
        for bad in ["soon", "", "1ms", "-1s", "9999h"] {
            let tuning = tuning(&[(BACKOFF_MAX, bad)]);
            assert_eq!(tuning.crash_backoff(Backoff::CRASH), Backoff::CRASH);
            assert!(tuning.complaints[0].contains(BACKOFF_MAX), "{bad}");
        }
    }

    #[test]
    fn a_low_ceiling_also_caps_the_first_delay() {
        let backoff = tuning(&[(BACKOFF_MAX, "2s")]).crash_backoff(Backoff::CRASH);
        assert_eq!(backoff.delay(1), Duration::from_secs(2));
    }
}
