//! Which pods stop together in a shutdown, and how long they get. Pure.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::ensure;
use keelson_node::GoDuration;
use serde::{Deserialize, Serialize};

const CRITICAL_PRIORITY: i32 = 2_000_000_000;

/// The fields of `KubeletConfiguration` that concern a shutdown.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Settings {
    #[serde(rename = "shutdownGracePeriod")]
    total: GoDuration,
    /// The part of the total that is kept for critical pods.
    #[serde(rename = "shutdownGracePeriodCriticalPods")]
    critical: GoDuration,
    #[serde(rename = "shutdownGracePeriodByPodPriority")]
    by_priority: Vec<Allowance>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Allowance {
    priority: i32,
    shutdown_grace_period_seconds: u32,
}

/// Each stage's period, under the lowest priority that belongs to it.
#[derive(Debug, PartialEq)]
pub(super) struct Stages(BTreeMap<i32, Duration>);

impl Settings {
    pub(crate) fn validate(&self) -> anyhow::Result<()> {
        let (total, critical) = (self.total.0, self.critical.0);
        for (name, period) in [("shutdownGracePeriod", total), ("shutdownGracePeriodCriticalPods", critical)] {
            ensure!(period.is_zero() || period >= Duration::from_secs(1), "{name} must be 0s or at least 1s");
        }
        ensure!(critical <= total, "shutdownGracePeriodCriticalPods must not be longer than shutdownGracePeriod");
        ensure!(
            total.is_zero() || self.by_priority.is_empty(),
            "shutdownGracePeriodByPodPriority cannot be set together with shutdownGracePeriod"
        );
        Ok(())
    }

    pub(super) fn stages(&self) -> Stages {
        let (total, critical) = (self.total.0, self.critical.0);
        if !total.is_zero() {
            return Stages([(0, total.saturating_sub(critical)), (CRITICAL_PRIORITY, critical)].into());
        }
        let stage = |it: &Allowance| (it.priority, Duration::from_secs(it.shutdown_grace_period_seconds.into()));
        Stages(self.by_priority.iter().map(stage).collect())
    }
}

impl Stages {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn total(&self) -> Duration {
        self.0.values().sum()
    }

    /// The stages that have pods, in order. A pod below every stage belongs to the first.
    pub(super) fn divide<P>(&self, pods: impl IntoIterator<Item = (i32, P)>) -> Vec<(Duration, Vec<P>)> {
        let mut filled = BTreeMap::new();
        for (priority, pod) in pods {
            if let Some((floor, period)) = self.0.range(..=priority).next_back().or(self.0.first_key_value()) {
                filled.entry(*floor).or_insert((*period, Vec::new())).1.push(pod);
            }
        }
        filled.into_values().collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn settings(fields: &Value) -> Settings {
        serde_json::from_value(fields.clone()).unwrap()
    }

    fn by_priority(stages: &[(i32, u32)]) -> Value {
        let stage =
            |&(priority, seconds): &(i32, u32)| json!({"priority": priority, "shutdownGracePeriodSeconds": seconds});
        json!({"shutdownGracePeriodByPodPriority": stages.iter().map(stage).collect::<Value>()})
    }

    #[test]
    fn pods_stop_from_the_lowest_priority_up_and_an_empty_stage_takes_no_time() {
        const CRITICAL: i32 = CRITICAL_PRIORITY;
        for (fields, expected) in [
            (json!({}), json!([])),
            (
                json!({"shutdownGracePeriod": "30s", "shutdownGracePeriodCriticalPods": "10s"}),
                json!([[20, [100, -5, 99]], [10, [CRITICAL]]]),
            ),
            (
                by_priority(&[(100, 7), (0, 60), (5000, 1), (1000, 9)]),
                json!([[60, [-5, 99]], [7, [100]], [1, [CRITICAL]]]),
            ),
        ] {
            let divided =
                settings(&fields).stages().divide([CRITICAL, 100, -5, 99].map(|priority| (priority, priority)));
            let divided: Value = divided.iter().map(|(period, pods)| json!([period.as_secs(), pods])).collect();
            assert_eq!(divided, expected, "{fields}");
        }
    }

    #[test]
    fn periods_that_contradict_each_other_are_refused() {
        let mut both = by_priority(&[(0, 1)]);
        both["shutdownGracePeriod"] = "9s".into();
        for fields in [both, json!({"shutdownGracePeriod": "500ms"}), json!({"shutdownGracePeriodCriticalPods": "1s"})]
        {
            assert!(settings(&fields).validate().is_err(), "{fields}");
        }
    }
}
