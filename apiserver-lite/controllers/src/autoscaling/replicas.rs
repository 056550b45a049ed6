//! How many replicas would bring one metric to its target. Every amount is in thousandths.

use std::collections::HashMap;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Pod, ResourceRequirements};
use keelson_conventions::{Quantity, is_ready, is_sidecar};

use super::Tuning;
use crate::conditions::Condition;
use crate::observe::Object;
use crate::pods::{condition, phase};

/// How far below and above 1 the ratio of use to target may be without a change.
#[derive(Clone, Copy)]
pub(super) struct Tolerance {
    pub down: f64,
    pub up: f64,
}

impl Tolerance {
    fn covers(self, ratio: f64) -> bool {
        (1.0 - self.down..=1.0 + self.up).contains(&ratio)
    }
}

/// The target's pods and counts.
pub(super) struct Workload<'a> {
    pub pods: Vec<&'a Pod>,
    /// The replicas in its spec.
    pub current: i32,
    /// The replicas in its status.
    pub running: i32,
    pub tolerance: Tolerance,
    pub tuning: &'a Tuning,
    pub now: Timestamp,
}

#[derive(Clone, Copy)]
pub(super) struct Sample {
    pub value: i64,
    /// For processor time, when the window of its rate opened.
    pub cpu_since: Option<Timestamp>,
}

/// By the pod's name.
pub(super) type Samples<'a> = HashMap<&'a str, Sample>;

/// What each pod should use on average.
#[derive(Clone, Copy)]
pub(super) enum Goal<'a> {
    Value(i64),
    /// A percentage of what the pod, or one container of it, requests.
    Utilization {
        percent: i32,
        resource: &'a str,
        container: Option<&'a str>,
    },
}

/// A count, and what the pods that could be believed use.
pub(super) struct Estimate {
    pub replicas: i32,
    pub average: i64,
    pub utilization: Option<i32>,
}

/// A sum over pods. Without a utilization target, each pod counts as requesting one.
#[derive(Clone, Copy, Default)]
struct Tally {
    pods: i32,
    used: i128,
    requested: i128,
}

impl Tally {
    fn with(self, other: Self) -> Self {
        Self { pods: self.pods + other.pods, used: self.used + other.used, requested: self.requested + other.requested }
    }
}

impl Goal<'_> {
    fn request(self, pod: &Pod) -> Result<i64, String> {
        match self {
            Self::Value(_) => Ok(1),
            Self::Utilization { resource, container, .. } => request(pod, resource, container),
        }
    }

    fn utilization(self, tally: Tally) -> Option<i32> {
        let percent =
            (tally.used * 100).checked_div(tally.requested).filter(|_| matches!(self, Self::Utilization { .. }));
        percent.map(|percent| percent.try_into().unwrap_or(i32::MAX))
    }

    fn ratio(self, tally: Tally) -> f64 {
        match self {
            Self::Value(value) => (tally.used / i128::from(tally.pods)) as f64 / value as f64,
            Self::Utilization { percent, .. } => f64::from(self.utilization(tally).unwrap_or(0)) / f64::from(percent),
        }
    }

    /// What silent pods are feared to use when fewer seem enough.
    fn busy(self, silent: Tally) -> Tally {
        let used = match self {
            Self::Value(value) => i128::from(value) * i128::from(silent.pods),
            Self::Utilization { percent, .. } => silent.requested * i128::from(percent.max(100)) / 100,
        };
        Tally { used, ..silent }
    }
}

fn request(pod: &Pod, resource: &str, container: Option<&str>) -> Result<i64, String> {
    let amount = |resources: &Option<ResourceRequirements>| {
        Quantity::try_from(resources.as_ref()?.requests.as_ref()?.get(resource)?).ok()
    };
    let Some(spec) = &pod.spec else { return Ok(0) };
    if let Some(whole) = amount(&spec.resources).filter(|_| container.is_none()) {
        return Ok(whole.milli_value());
    }
    let all = spec.containers.iter().chain(spec.init_containers.iter().flatten().filter(|it| is_sidecar(it)));
    let amounts = all.filter(|it| container.is_none_or(|name| it.name == name)).map(|it| {
        let missing = || format!("missing request for {resource} in container {} of Pod {}", it.name, pod.name());
        amount(&it.resources).ok_or_else(missing)
    });
    Ok(amounts.sum::<Result<Quantity, _>>()?.milli_value())
}

fn scaled(ratio: f64, count: i32) -> i32 {
    (ratio * f64::from(count)).ceil() as i32
}

impl Workload<'_> {
    /// For a metric that each pod has. Pods that are silent or still starting may only hold a change back.
    pub(super) fn per_pod(&self, samples: &Samples, goal: Goal) -> Result<Estimate, String> {
        let [ready, starting, silent] = self.tallies(samples, goal)?;
        if ready.pods == 0 {
            return Err("did not receive metrics for targeted pods (pods might be unready)".into());
        }
        if ready.requested == 0 {
            return Err("the pods request none of the resource".into());
        }
        let ratio = goal.ratio(ready);
        let cautious = if ratio > 1.0 { ready.with(starting).with(silent) } else { ready.with(goal.busy(silent)) };
        let cautious_ratio = goal.ratio(cautious);
        let replicas = match scaled(cautious_ratio, cautious.pods) {
            _ if self.tolerance.covers(ratio) && cautious.pods == ready.pods => self.current,
            replicas if cautious.pods == ready.pods => replicas,
            _ if self.tolerance.covers(cautious_ratio) || (ratio > 1.0) != (cautious_ratio > 1.0) => self.current,
            replicas if ratio > 1.0 => replicas.max(self.current),
            replicas => replicas.min(self.current),
        };
        let average = (ready.used / i128::from(ready.pods)).try_into().unwrap_or(i64::MAX);
        Ok(Estimate { replicas, average, utilization: goal.utilization(ready) })
    }

    /// The pods whose samples count, those that are starting, and those that have none.
    fn tallies(&self, samples: &Samples, goal: Goal) -> Result<[Tally; 3], String> {
        let [mut ready, mut starting, mut silent] = [Tally::default(); 3];
        for pod in self.pods.iter().copied().filter(|pod| !pod.is_deleting() && phase(pod) != "Failed") {
            let (tally, used) = match samples.get(pod.name()) {
                _ if phase(pod) == "Pending" => (&mut starting, 0),
                None => (&mut silent, 0),
                Some(sample) if sample.cpu_since.is_some_and(|since| self.is_starting(pod, since)) => {
                    (&mut starting, 0)
                }
                Some(sample) => (&mut ready, sample.value),
            };
            *tally = tally.with(Tally { pods: 1, used: used.into(), requested: goal.request(pod)?.into() });
        }
        Ok([ready, starting, silent])
    }

    /// Whether a pod's processor time since `sampled` may be that of its start, which says nothing of its load.
    fn is_starting(&self, pod: &Pod, sampled: Timestamp) -> bool {
        let started = pod.status.as_ref().and_then(|status| status.start_time.as_ref());
        let (Some(started), Some(ready)) = (started, condition(pod, "Ready")) else { return true };
        let is_within = |time: Timestamp, period: SignedDuration| time.duration_since(started.0) < period;
        let (is_unready, changed) = (ready.status() == "False", ready.since().unwrap_or(started.0));
        if is_within(self.now, self.tuning.cpu_initialization_period) {
            is_unready || sampled < changed
        } else {
            is_unready && is_within(changed, self.tuning.initial_readiness_delay)
        }
    }

    /// For a figure that should stay at `target`, and falls as replicas are added.
    pub(super) fn for_value(&self, value: i64, target: i64) -> Result<i32, String> {
        let ratio = value as f64 / target as f64;
        if self.tolerance.covers(ratio) {
            return Ok(self.current);
        }
        if self.pods.is_empty() {
            return Err("no pods returned by selector while calculating replica count".into());
        }
        Ok(scaled(ratio, crate::values::count(self.pods.iter().filter(|pod| phase(pod) == "Running" && is_ready(pod)))))
    }

    /// For a total of which each replica should have `share`.
    pub(super) fn for_total(&self, total: i64, share: i64) -> Estimate {
        let (needed, running) = (total as f64 / share as f64, f64::from(self.running));
        let replicas = if self.tolerance.covers(needed / running) { self.running } else { scaled(needed, 1) };
        Estimate { replicas, average: (total as f64 / running.max(1.0)).ceil() as i64, utilization: None }
    }
}
