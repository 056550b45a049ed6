//! Keeps an autoscaler from following every swing of its metrics: stabilization windows, rate policies and bounds.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::autoscaling::v2::{
    HPAScalingPolicy, HPAScalingRules, HorizontalPodAutoscaler, HorizontalPodAutoscalerSpec as Spec,
};

use super::Tuning;
use crate::observe::Object;

/// The longest period that a policy may have.
const LONGEST_PERIOD: SignedDuration = SignedDuration::from_secs(1800);

/// What an autoscaler has lately wanted and done. It is lost in a restart, which only delays scaling down.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct History {
    uid: String,
    proposals: Vec<(Timestamp, i32)>,
    /// By how many replicas the count changed.
    changes: Vec<(Timestamp, i32)>,
    /// A change that has been sent but not yet seen: when, from what, and to what.
    sent: Option<(Timestamp, i32, i32)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Up,
    Down,
}

/// The count to have, and the reasons of the conditions that explain it.
pub(super) struct Damped {
    pub replicas: i32,
    pub stabilized: Option<&'static str>,
    pub limited: Option<&'static str>,
}

impl History {
    pub(super) fn is_of(&self, autoscaler: &HorizontalPodAutoscaler) -> bool {
        self.uid == autoscaler.uid()
    }

    /// The count at first sight stands for all that was wanted before.
    pub(super) fn observe(&mut self, autoscaler: &HorizontalPodAutoscaler, current: i32, now: Timestamp) {
        if !self.is_of(autoscaler) {
            (self.uid, self.proposals) = (autoscaler.uid().into(), vec![(now, current)]);
        }
        let made = self.sent.take().filter(|(_, from, _)| *from != current);
        self.changes.extend(made.map(|(time, from, to)| (time, to.saturating_sub(from))));
        self.changes.retain(|(time, _)| now.duration_since(*time) < LONGEST_PERIOD);
    }

    pub(super) fn note_change(&mut self, from: i32, to: i32, now: Timestamp) {
        self.sent = Some((now, from, to));
    }

    /// `current` must be within the autoscaler's bounds.
    pub(super) fn damp(&mut self, spec: &Spec, tuning: &Tuning, current: i32, proposed: i32, now: Timestamp) -> Damped {
        let [up, down] = spec.behavior.as_ref().map_or([None; 2], |it| [it.scale_up.as_ref(), it.scale_down.as_ref()]);
        let window = |rules: Option<&HPAScalingRules>| {
            Some(SignedDuration::from_secs(rules?.stabilization_window_seconds?.into()))
        };
        let (up_window, down_window) =
            (window(up).unwrap_or_default(), window(down).unwrap_or(tuning.downscale_stabilization));
        self.proposals.retain(|(time, _)| now.duration_since(*time) < up_window.max(down_window));
        let lowest = recent(&self.proposals, up_window, now).fold(proposed, i32::min);
        let highest = recent(&self.proposals, down_window, now).fold(proposed, i32::max);
        self.proposals.push((now, proposed));

        let (stable, ceiling) = match spec.behavior {
            Some(_) => (current.clamp(lowest, highest), self.limit(up, Direction::Up, current, now)),
            None => (highest, current.saturating_mul(2).max(4)),
        };
        let floor = self.limit(down, Direction::Down, current, now);
        let (least, most) = (spec.min_replicas.unwrap_or(1), spec.max_replicas);
        let (replicas, limited) = match stable {
            _ if stable > ceiling && ceiling < most => (ceiling, Some("ScaleUpLimit")),
            _ if stable > most => (most, Some("TooManyReplicas")),
            _ if stable < floor && floor > least => (floor, Some("ScaleDownLimit")),
            _ if stable < least => (least, Some("TooFewReplicas")),
            _ => (stable, None),
        };
        let stabilized = if stable < proposed { "ScaleUpStabilized" } else { "ScaleDownStabilized" };
        Damped { replicas, stabilized: (stable != proposed).then_some(stabilized), limited }
    }

    /// The furthest from `current` that the policies allow now.
    fn limit(&self, rules: Option<&HPAScalingRules>, direction: Direction, current: i32, now: Timestamp) -> i32 {
        let sign = if direction == Direction::Up { 1 } else { -1 };
        let room = |policy: &HPAScalingPolicy| {
            let period = SignedDuration::from_secs(policy.period_seconds.into());
            let start = i64::from(current) - recent(&self.changes, period, now).map(i64::from).sum::<i64>();
            let value = i64::from(policy.value);
            let step =
                if policy.type_ == "Percent" { start.saturating_mul(value).saturating_add(99) / 100 } else { value };
            (step + sign * (start - i64::from(current))).max(0)
        };
        let rooms = rules.into_iter().flat_map(|rules| &rules.policies).flatten().map(room);
        let room = match rules.and_then(|rules| rules.select_policy.as_deref()) {
            Some("Disabled") => Some(0),
            Some("Min") => rooms.min(),
            _ => rooms.max(),
        };
        let room = room.and_then(|room| i32::try_from(room).ok()).unwrap_or(i32::MAX);
        if direction == Direction::Up { current.saturating_add(room) } else { current.saturating_sub(room) }
    }
}

fn recent(counts: &[(Timestamp, i32)], period: SignedDuration, now: Timestamp) -> impl Iterator<Item = i32> {
    counts.iter().filter(move |(time, _)| now.duration_since(*time) < period).map(|(_, count)| *count)
}
