//! Decides from readings over time whether the node is under pressure, and when a pod has to go. No I/O, no clock.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::Pressure;
use super::threshold::{Scarce, Signal, Threshold};

const LONGEST_PAUSE: Duration = Duration::from_secs(10);
const SHORTEST_PAUSE: Duration = Duration::from_millis(250);
/// About as fast as a process can fill memory.
const FILL_BYTES_PER_SECOND: f64 = (1 << 29) as f64;

#[derive(Clone, Copy, Debug)]
pub(super) struct Reading {
    pub(super) available: u64,
    pub(super) capacity: u64,
}

pub(super) type Readings = BTreeMap<Signal, Reading>;

/// A threshold that has been crossed for longer than its grace.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Shortage {
    pub(super) resource: Scarce,
    pub(super) level: u64,
    pub(super) available: u64,
    pub(super) is_hard: bool,
}

#[derive(Debug)]
pub(super) struct Assessment {
    pub(super) pressure: Pressure,
    pub(super) shortage: Option<Shortage>,
    /// When to look again: before memory could run out. One rule serves v1 and v2, which has no usage alarms.
    pub(super) pause: Duration,
}

#[derive(Default)]
pub(super) struct Gauge {
    watched: Vec<Watched>,
    /// How long a condition outlasts its cause, so that it does not flap.
    transition: Duration,
}

#[derive(Clone, Copy)]
struct Watched {
    threshold: Threshold,
    crossed_since: Option<Instant>,
    last_crossed: Option<Instant>,
    evicting: bool,
}

impl Gauge {
    /// A threshold that was watched already keeps its history.
    pub(super) fn watch(&mut self, thresholds: &[Threshold], transition: Duration) {
        let watch = |&threshold: &Threshold| {
            let known = self.watched.iter().find(|known| known.threshold == threshold).copied();
            known.unwrap_or(Watched { threshold, crossed_since: None, last_crossed: None, evicting: false })
        };
        *self = Self { watched: thresholds.iter().map(watch).collect(), transition };
    }

    pub(super) fn assess(&mut self, readings: &Readings, now: Instant) -> Assessment {
        let mut assessment = Assessment { pressure: Pressure::default(), shortage: None, pause: LONGEST_PAUSE };
        for watched in &mut self.watched {
            let resource = watched.threshold.signal.resource();
            // A file system without a fixed number of inodes reports none at all.
            let reading = readings.get(&watched.threshold.signal).filter(|reading| reading.capacity > 0);
            if let Some(&reading) = reading {
                assessment.shortage = assessment.shortage.or(watched.observe(reading, now));
                if resource == Scarce::Memory {
                    let room = reading.available.saturating_sub(watched.threshold.level.of(reading.capacity));
                    let until_full = Duration::from_secs_f64(room as f64 / FILL_BYTES_PER_SECOND);
                    assessment.pause = assessment.pause.min(until_full.max(SHORTEST_PAUSE));
                }
            }
            let is_raised = watched.last_crossed.is_some_and(|last| last == now || now - last < self.transition);
            match resource {
                Scarce::Memory => assessment.pressure.memory |= is_raised,
                Scarce::Storage | Scarce::Inodes => assessment.pressure.disk |= is_raised,
                Scarce::Pids => assessment.pressure.pid |= is_raised,
            }
        }
        assessment
    }
}

impl Watched {
    fn observe(&mut self, Reading { available, capacity }: Reading, now: Instant) -> Option<Shortage> {
        let Threshold { signal, level, grace, reclaim } = self.threshold;
        let level = level.of(capacity);
        if available >= level.saturating_add(if self.evicting { reclaim.of(capacity) } else { 0 }) {
            (self.crossed_since, self.evicting) = (None, false);
            return None;
        }
        self.last_crossed = Some(now);
        self.evicting = now - *self.crossed_since.get_or_insert(now) >= grace.unwrap_or_default();
        self.evicting.then_some(Shortage { resource: signal.resource(), level, available, is_hard: grace.is_none() })
    }
}

#[cfg(test)]
mod tests {
    use super::super::threshold::Level;
    use super::*;

    fn gauge(grace: Option<u64>, reclaim: u64) -> Gauge {
        let (level, reclaim, grace) = (Level::Amount(100), Level::Amount(reclaim), grace.map(Duration::from_secs));
        let mut gauge = Gauge::default();
        gauge.watch(&[Threshold { signal: Signal::Memory, level, grace, reclaim }], Duration::from_secs(60));
        gauge
    }

    fn memory(available: u64) -> Readings {
        [(Signal::Memory, Reading { available, capacity: u64::MAX })].into()
    }

    /// Each step is the second, what is available, and whether that gives the condition and an eviction.
    fn play(mut gauge: Gauge, steps: &[(u64, u64, bool, bool)]) {
        let start = Instant::now();
        for &(second, available, condition, evicts) in steps {
            let it = gauge.assess(&memory(available), start + Duration::from_secs(second));
            assert_eq!((it.pressure.memory, it.shortage.is_some()), (condition, evicts), "at second {second}");
        }
    }

    #[test]
    fn a_hard_threshold_evicts_at_once_and_its_condition_lingers() {
        play(
            gauge(None, 0),
            &[(0, 100, false, false), (1, 99, true, true), (2, 500, true, false), (61, 500, false, false)],
        );
    }

    #[test]
    fn a_soft_threshold_evicts_only_after_an_unbroken_grace_period() {
        let steps = [(0, 99, true, false), (20, 500, true, false), (30, 99, true, false), (60, 99, true, true)];
        play(gauge(Some(30), 0), &steps);
    }

    #[test]
    fn eviction_goes_on_until_the_minimum_is_reclaimed() {
        play(
            gauge(None, 50),
            &[(0, 120, false, false), (1, 99, true, true), (2, 120, true, true), (3, 150, true, false)],
        );
    }

    #[test]
    fn a_new_configuration_restarts_only_the_thresholds_that_it_changes() {
        let (mut gauge, start, minute) = (gauge(Some(30), 0), Instant::now(), Duration::from_secs(60));
        let kept = gauge.watched[0].threshold;
        gauge.assess(&memory(99), start);
        gauge.watch(&[kept], minute);
        assert!(gauge.assess(&memory(99), start + minute).shortage.is_some());
        gauge.watch(&[Threshold { level: Level::Amount(50), ..kept }], minute);
        assert!(!gauge.assess(&memory(99), start + minute).pressure.memory);
    }

    #[test]
    fn memory_is_checked_more_often_as_it_runs_out() {
        let pause = |available| gauge(None, 0).assess(&memory(available), Instant::now()).pause;
        assert_eq!([1 << 40, (1 << 30) + 100, 0].map(pause), [LONGEST_PAUSE, Duration::from_secs(2), SHORTEST_PAUSE]);
    }
}
