//! Rates, from one set of counters to the next.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};

use super::counters::{Counter, Counters, Subject};

/// A rate over less is mostly noise.
const SHORTEST_WINDOW: SignedDuration = SignedDuration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Usage {
    pub(crate) nano_cores: u64,
    pub(crate) memory_bytes: u64,
    /// The end of the window over which the processor's rate was taken.
    pub(crate) time: Timestamp,
    pub(crate) window: SignedDuration,
}

/// One node at one moment.
#[derive(Default)]
pub(crate) struct Reading(BTreeMap<Subject, (Counter, Option<Usage>)>);

impl Reading {
    pub(super) fn followed_by(&self, counters: Counters) -> Self {
        let next = |(subject, counter): (Subject, Counter)| {
            let entry = match self.0.get(&subject).filter(|(earlier, _)| earlier.started == counter.started) {
                // Upstream's kubelet gives the same sample for many seconds.
                Some(same @ (earlier, _)) if earlier.cpu == counter.cpu => *same,
                Some((earlier, _)) => (counter, usage(earlier.cpu, counter)),
                None => (counter, usage(origin(counter), counter)),
            };
            (subject, entry)
        };
        Self(counters.into_iter().map(next).collect())
    }

    pub(crate) fn node(&self) -> Option<Usage> {
        self.0.get(&Subject::default())?.1
    }

    /// A pod's running containers. `None` unless all have a rate, since part of a pod would pass for the whole.
    pub(crate) fn containers(&self, namespace: &str, pod: &str) -> Option<Vec<(&str, Usage)>> {
        let first = Subject { namespace: namespace.into(), pod: pod.into(), container: String::new() };
        let own = self.0.range(first..).take_while(|(it, _)| it.namespace == namespace && it.pod == pod);
        own.map(|(subject, (_, usage))| Some((subject.container.as_str(), (*usage)?))).collect()
    }
}

/// A container that was not there before had used nothing at its start.
fn origin(counter: Counter) -> Option<(f64, Timestamp)> {
    Some((0.0, Timestamp::from_millisecond((counter.started? * 1e3) as i64).ok()?))
}

fn usage(earlier: Option<(f64, Timestamp)>, counter: Counter) -> Option<Usage> {
    let ((used_before, began), (used, time)) = earlier.zip(counter.cpu)?;
    let window = time.duration_since(began);
    (window >= SHORTEST_WINDOW && used >= used_before).then_some(Usage {
        nano_cores: ((used - used_before) / window.as_secs_f64() * 1e9) as u64,
        memory_bytes: counter.memory_bytes? as u64,
        time,
        window,
    })
}

#[cfg(test)]
mod tests {
    use super::{super::counters::parse, *};

    fn page(started: u32, used: f64, second: u32) -> Counters {
        let (labels, time) = (r#"{container="c",namespace="n",pod="p"}"#, second * 1000);
        parse(&format!(
            "# HELP node_cpu_usage_seconds_total Processor time.\n\
             node_cpu_usage_seconds_total {second} {time}\n\
             node_memory_working_set_bytes 2.048e+03 {time}\n\
             container_cpu_usage_seconds_total{labels} {used} {time}\n\
             container_memory_working_set_bytes{labels} 1024 {time}\n\
             container_start_time_seconds{labels} {started}\n"
        ))
    }

    #[test]
    fn a_rate_runs_from_the_last_sample_of_the_same_run_or_else_from_its_start() {
        let mut reading = Reading::default();
        for (counters, node, container) in [
            (page(90, 1.0, 100), None, Some(100)),
            (page(90, 6.0, 110), Some(1000), Some(500)),
            (page(90, 6.0, 110), Some(1000), Some(500)),
            (page(120, 0.0, 120), Some(1000), None),
            (page(126, 1.0, 130), Some(1000), Some(250)),
        ] {
            reading = reading.followed_by(counters);
            let milli = |usage: Usage| usage.nano_cores / 1_000_000;
            assert_eq!(reading.node().map(milli), node);
            assert_eq!(reading.containers("n", "p").map(|all| milli(all[0].1)), container);
        }
        assert_eq!(reading.node().unwrap().memory_bytes, 2048);
        assert_eq!(reading.containers("n", "o"), Some(Vec::new()));
    }
}
