//! Which standard holds in each mode: a namespace's labels say, and the cluster's defaults fill in the rest.

use std::collections::BTreeMap;
use std::fmt;

use itertools::Itertools;
use serde::Deserialize;
use serde_json::Value;

use super::controls::{self, Level, Violation};
use crate::check::Field;
use crate::json::Json;

pub(super) const PREFIX: &str = "pod-security.kubernetes.io/";
const LATEST: u32 = u32::MAX;
const BAD_LEVEL: &str = "must be one of privileged, baseline, restricted";
const BAD_VERSION: &str = r#"must be "latest" or "v1.x""#;

#[derive(Clone, Copy)]
pub(super) enum Mode {
    Enforce,
    Audit,
    Warn,
}

impl Mode {
    pub(super) const ALL: [Self; 3] = [Self::Enforce, Self::Audit, Self::Warn];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Enforce => "enforce",
            Self::Audit => "audit",
            Self::Warn => "warn",
        }
    }

    /// The names of its level and of its version.
    fn keys(self, prefix: &str) -> [String; 2] {
        ["", "-version"].map(|suffix| format!("{prefix}{}{suffix}", self.name()))
    }

    /// Its level and its version, as far as the namespace gives them.
    pub(super) fn labels(self, namespace: &Value) -> [Option<&str>; 2] {
        self.keys(PREFIX).map(|key| namespace.label(&key))
    }
}

/// A level as it stood in one minor release.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Standard {
    pub(super) level: Level,
    pub(super) minor: u32,
}

impl Default for Standard {
    fn default() -> Self {
        Self { level: Level::Privileged, minor: LATEST }
    }
}

impl Standard {
    pub(super) fn violations(self, pod: &Value) -> Vec<Violation> {
        controls::violations(self.level, self.minor, pod)
    }

    pub(super) fn complaint(self, pod: &Value) -> Option<String> {
        let found = self.violations(pod);
        let details = found.iter().map(|violation| format!("{} ({})", violation.reason, violation.detail)).join(", ");
        (!found.is_empty()).then(|| format!("PodSecurity \"{self}\": {details}"))
    }
}

impl fmt::Display for Standard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.minor {
            LATEST => write!(f, "{}:latest", self.level.name()),
            minor => write!(f, "{}:v1.{minor}", self.level.name()),
        }
    }
}

/// One for each mode.
#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(try_from = "BTreeMap<String, String>")]
pub(super) struct Standards([Standard; 3]);

impl Standards {
    pub(super) fn of(self, mode: Mode) -> Standard {
        self.0[mode as usize]
    }

    /// These defaults under a namespace's labels. A label that cannot be read fails closed.
    pub(super) fn in_namespace(self, namespace: &Value) -> Self {
        let [enforce, audit, mut warn] = Mode::ALL.map(|mode| {
            let ([level, version], default) = (mode.labels(namespace), self.of(mode));
            Standard {
                level: level.map_or(default.level, |name| Level::parse(name).unwrap_or(Level::Restricted)),
                minor: version.map_or(default.minor, |text| parse_version(text).unwrap_or(LATEST)),
            }
        });
        // Whoever applies a workload should hear that its pods will be refused.
        if let ([Some(_), _], [None, version]) = (Mode::Enforce.labels(namespace), Mode::Warn.labels(namespace))
            && enforce.level > warn.level
        {
            warn = Standard { level: enforce.level, minor: version.map_or(enforce.minor, |_| warn.minor) };
        }
        Self([enforce, audit, warn])
    }
}

/// The `defaults` of a configuration, whose keys are the labels without their prefix.
impl TryFrom<BTreeMap<String, String>> for Standards {
    type Error = String;

    fn try_from(mut fields: BTreeMap<String, String>) -> Result<Self, String> {
        let mut standards = Self::default();
        for (mode, standard) in Mode::ALL.into_iter().zip(&mut standards.0) {
            let [level, version] = mode.keys("").map(|key| fields.remove_entry(&key).filter(|it| !it.1.is_empty()));
            if let Some((key, name)) = level {
                standard.level = Level::parse(&name).ok_or_else(|| format!("defaults.{key} {BAD_LEVEL}"))?;
            }
            if let Some((key, text)) = version {
                standard.minor = parse_version(&text).ok_or_else(|| format!("defaults.{key} {BAD_VERSION}"))?;
            }
        }
        fields.into_keys().next().map_or(Ok(standards), |key| Err(format!("unknown field `defaults.{key}`")))
    }
}

fn parse_version(text: &str) -> Option<u32> {
    if text == "latest" { Some(LATEST) } else { text.strip_prefix("v1.")?.parse().ok() }
}

pub(crate) fn validate_labels(labels: &Field) {
    for [level, version] in Mode::ALL.map(|mode| mode.keys(PREFIX)) {
        let (level, version) = (labels.key(&level), labels.key(&version));
        if level.is_set() && Level::parse(level.str()).is_none() {
            level.invalid(BAD_LEVEL);
        }
        if version.is_set() && parse_version(version.str()).is_none() {
            version.invalid(BAD_VERSION);
        }
    }
}
