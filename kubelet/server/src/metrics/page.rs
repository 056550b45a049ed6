//! Prometheus's text format, for figures that are read at the moment of a scrape.
//!
//! prometheus-client keeps series between scrapes and has no sample times, which metrics-server derives rates from.

use std::fmt::{Display, Write};

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Counter,
    Gauge,
}

/// Label pairs, rendered once for all the series that share them.
#[derive(Clone, Default)]
pub(super) struct Labels(String);

impl Labels {
    pub(super) fn new(pairs: &[(&str, &str)]) -> Self {
        pairs.iter().fold(Self::default(), |labels, (name, value)| labels.with(name, value))
    }

    pub(super) fn with(&self, name: &str, value: &str) -> Self {
        let value = value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        Self(format!("{}{}{name}=\"{value}\"", self.0, if self.0.is_empty() { "" } else { "," }))
    }
}

#[derive(Default)]
pub(super) struct Page {
    pub(super) text: String,
    /// With its leading space.
    time: String,
}

impl Page {
    /// A page whose samples carry their time, given in Unix nanoseconds.
    pub(super) fn at(nanos: i64) -> Self {
        Self { text: String::new(), time: format!(" {}", nanos / 1_000_000) }
    }

    pub(super) fn family<L: AsRef<str>>(
        &mut self,
        name: &str,
        kind: Kind,
        help: &str,
        samples: impl IntoIterator<Item = (L, impl Display)>,
    ) {
        let kind = match kind {
            Kind::Counter => "counter",
            Kind::Gauge => "gauge",
        };
        // Writing to a string cannot fail.
        let _ = writeln!(self.text, "# HELP {name} {help}\n# TYPE {name} {kind}");
        for (labels, value) in samples {
            let _ = match labels.as_ref() {
                "" => writeln!(self.text, "{name} {value}{}", self.time),
                labels => writeln!(self.text, "{name}{{{labels}}} {value}{}", self.time),
            };
        }
    }

    pub(super) fn single(&mut self, name: &str, kind: Kind, help: &str, value: f64) {
        self.family(name, kind, help, [(Labels::default(), value)]);
    }
}

impl AsRef<str> for Labels {
    fn as_ref(&self) -> &str {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_chosen_inside_a_pod_cannot_forge_a_series() {
        let mut page = Page::at(2_000_000);
        page.family("m", Kind::Gauge, "Help.", [(Labels::new(&[("a", "1"), ("interface", "\"}\n\\")]), 3)]);
        assert_eq!(page.text.lines().skip(2).collect::<Vec<_>>(), [r#"m{a="1",interface="\"}\n\\"} 3 2"#]);
    }
}
