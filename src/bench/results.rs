//! The raw samples of a run, and what it ran on.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, ensure};
use procfs::Current;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::figure::Measure;

const FORMAT: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Results {
    format: u32,
    /// False if the run was interrupted or failed: the samples are good, but fewer than were asked for.
    pub(super) complete: bool,
    /// Of the machine that ran the benchmark.
    pub(super) facts: BTreeMap<String, String>,
    pub(super) clusters: Vec<Observed>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Observed {
    pub(super) label: String,
    pub(super) facts: BTreeMap<String, String>,
    /// What could not be measured here, and why.
    pub(super) gaps: BTreeSet<String>,
    pub(super) series: Vec<Series>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Series {
    #[serde(flatten)]
    pub(super) measure: Measure,
    /// The samples of each round. They are kept apart since those of one round are more alike than those of two.
    pub(super) rounds: Vec<Vec<f64>>,
}

impl Series {
    pub(super) fn samples(&self) -> Vec<f64> {
        self.rounds.concat()
    }
}

impl Observed {
    pub(super) fn series(&self, measure: &Measure) -> Option<&Series> {
        self.series.iter().find(|series| series.measure == *measure)
    }

    /// Adds all that one round found for a measure.
    pub(super) fn record(&mut self, measure: impl Into<Measure>, samples: impl IntoIterator<Item = f64>) {
        let (measure, samples) =
            (measure.into(), Vec::from_iter(samples.into_iter().filter(|sample| sample.is_finite())));
        match self.series.iter_mut().find(|series| series.measure == measure) {
            _ if samples.is_empty() => {}
            Some(series) => series.rounds.push(samples),
            None => self.series.push(Series { measure, rounds: vec![samples] }),
        }
    }
}

impl Results {
    pub(super) fn begin(labels: impl Iterator<Item = String>) -> anyhow::Result<Self> {
        let processors = procfs::CpuInfo::current()?;
        let facts = [
            ("Date", jiff::Timestamp::now().strftime("%F").to_string()),
            ("CPU", format!("{} × {}", processors.num_cores(), processors.model_name(0).unwrap_or("unknown"))),
            ("Memory", format!("{} GiB", procfs::Meminfo::current()?.mem_total >> 30)),
            ("Kernel", nix::sys::utsname::uname()?.release().to_string_lossy().into()),
            ("Keelson", env!("CARGO_PKG_VERSION").into()),
        ];
        Ok(Self {
            format: FORMAT,
            complete: false,
            facts: facts.map(|(name, value)| (name.into(), value)).into(),
            clusters: labels.map(|label| Observed { label, ..Observed::default() }).collect(),
        })
    }

    pub(super) fn measures(&self) -> BTreeSet<&Measure> {
        self.clusters.iter().flat_map(|cluster| &cluster.series).map(|series| &series.measure).collect()
    }

    pub(super) fn load(path: &Path) -> anyhow::Result<Self> {
        let read = std::fs::read(path).map_err(Into::into).and_then(|bytes| Self::decode(&bytes));
        read.with_context(|| format!("cannot read the results in {}", path.display()))
    }

    fn decode(bytes: &[u8]) -> anyhow::Result<Self> {
        let document: Value = serde_json::from_str(&keelson_conventions::decode_text(bytes)?)?;
        ensure!(
            document["format"] == FORMAT,
            "they have format {}, and this release knows format {FORMAT}",
            document["format"]
        );
        Ok(serde_json::from_value(document)?)
    }

    /// In one step, so that a run that is killed leaves its last whole results.
    pub(super) fn save(&self, path: &Path) -> anyhow::Result<()> {
        let (scratch, text) = (path.with_extension("partial"), serde_json::to_string(self)?);
        let saved = std::fs::write(&scratch, text).and_then(|()| std::fs::rename(scratch, path));
        saved.with_context(|| format!("cannot write {}", path.display()))
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::bench::figure::{Figure, Part};

    const FIRST_FORMAT: &str = r#"{"format": 1, "complete": true, "facts": {"CPU": "2 × test"}, "clusters": [
        {"label": "old", "facts": {}, "gaps": [], "series": [
            {"figure": "podStart", "rounds": [[600, 610, 620, 630, 640], [605, 615, 625, 635, 645]]},
            {"figure": "churn", "rounds": [[2.0], [2.1], [1.9]]},
            {"figure": "change", "load": 100, "rounds": [[40, 41, 42]]},
            {"figure": "change", "load": 1000, "rounds": [[400, 410, 420]]},
            {"figure": {"idleMemory": "kubelet"}, "rounds": [[80]]}]},
        {"label": "<new>", "facts": {}, "gaps": ["Cold sync: <why>"], "series": [
            {"figure": "podStart", "rounds": [[150, 152, 155, 157, 160], [151, 153, 156, 158, 161]]},
            {"figure": "churn", "rounds": [[8.0], [8.2], [7.9]]},
            {"figure": {"phaseBegins": "<sandbox>"}, "rounds": [[5]]},
            {"figure": {"phaseTakes": "<sandbox>"}, "rounds": [[90]]},
            {"figure": {"idleMemory": "kubelet"}, "rounds": [[8]]}]}]}"#;

    pub(in crate::bench) fn example() -> Results {
        Results::decode(FIRST_FORMAT.as_bytes()).unwrap()
    }

    #[test]
    fn the_first_format_opens_even_as_an_editor_saves_it() {
        let saved = format!("\u{feff}{}", FIRST_FORMAT.replace('\n', "\r\n"));
        let results = Results::decode(saved.as_bytes()).unwrap();
        assert_eq!(results.clusters[1].series(&Figure::IdleMemory(Part::Kubelet).into()).unwrap().samples(), [8.0]);
        assert!(Results::decode(br#"{"format": 2}"#).unwrap_err().to_string().contains("format 2"));
    }
}
