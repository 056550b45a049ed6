//! A kubelet's `/metrics/resource`, which is in Prometheus's text format.

use std::collections::BTreeMap;

use jiff::Timestamp;

/// A container, or with every part empty the node itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Subject {
    pub(super) namespace: String,
    pub(super) pod: String,
    pub(super) container: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Counter {
    /// Seconds of processor time since the start, and when the kubelet read that.
    pub(super) cpu: Option<(f64, Timestamp)>,
    pub(super) memory_bytes: Option<f64>,
    /// In Unix seconds.
    pub(super) started: Option<f64>,
}

pub(super) type Counters = BTreeMap<Subject, Counter>;

/// Lines of other families, and those that make no sense, are skipped.
pub(super) fn parse(page: &str) -> Counters {
    let mut counters = Counters::new();
    for line in page.lines() {
        note(line, &mut counters);
    }
    counters
}

fn note(line: &str, counters: &mut Counters) -> Option<()> {
    let (series, sample) = line.rsplit_once('}').or_else(|| line.split_once(' '))?;
    let (family, labels) = series.split_once('{').unwrap_or((series, ""));
    let (subject, figure) = match family.split_once('_')? {
        ("node", figure) => (Subject::default(), figure),
        ("container", figure) => (subject(labels)?, figure),
        _ => return None,
    };
    let mut words = sample.split_whitespace();
    let value = words.next()?.parse().ok().filter(|value: &f64| value.is_finite() && *value >= 0.0)?;
    let time = words.next().and_then(|millis| Timestamp::from_millisecond(millis.parse().ok()?).ok());
    let counter = counters.entry(subject).or_default();
    match figure {
        "cpu_usage_seconds_total" => counter.cpu = Some((value, time?)),
        "memory_working_set_bytes" => counter.memory_bytes = Some(value),
        "start_time_seconds" => counter.started = Some(value),
        _ => {}
    }
    Some(())
}

/// These labels hold DNS names, which need no unescaping.
fn subject(labels: &str) -> Option<Subject> {
    let label = |name: &str| {
        let value = labels.split(',').find_map(|pair| pair.strip_prefix(name)?.strip_prefix("=\"")?.strip_suffix('"'));
        value.filter(|value| !value.is_empty()).map(String::from)
    };
    Some(Subject { namespace: label("namespace")?, pod: label("pod")?, container: label("container")? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_page_yields_a_figure_that_is_negative_or_not_a_number() {
        let families =
            ["node_memory_working_set_bytes", "node_cpu_usage_seconds_total", "container_start_time_seconds"];
        let pieces = [" ", " ", "{", "}", "pod=\"é\"", ",", "1", "-1", "NaN", "+Inf", "1e308", "99999999999999999999"];
        let (mut random, mut found) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..5000 {
            let tail: String = (0..random.usize(..7)).map(|_| pieces[random.usize(..pieces.len())]).collect();
            for counter in parse(&format!("{}{tail}", families[random.usize(..families.len())])).into_values() {
                for figure in
                    [counter.cpu.map(|cpu| cpu.0), counter.memory_bytes, counter.started].into_iter().flatten()
                {
                    assert!(figure.is_finite() && figure >= 0.0, "{tail}");
                    found += 1;
                }
            }
        }
        assert!(found > 0);
    }
}
