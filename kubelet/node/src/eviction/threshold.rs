//! The signals of a node running short, and the thresholds on them.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::Settings;
use crate::error::{Error, Result};
use crate::settings::amount;

const DEFAULT_HARD: [(&str, &str); 5] = [
    ("memory.available", "100Mi"),
    ("nodefs.available", "10%"),
    ("nodefs.inodesFree", "5%"),
    ("imagefs.available", "15%"),
    ("imagefs.inodesFree", "5%"),
];

/// In the order in which they are dealt with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Signal {
    Memory,
    /// What is left below the limit of the cgroup above all pods.
    PodMemory,
    NodeFsBytes,
    ImageFsBytes,
    NodeFsInodes,
    ImageFsInodes,
    Pids,
}

/// What a pod can be evicted for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scarce {
    Memory,
    Storage,
    Inodes,
    Pids,
}

impl Signal {
    fn parse(field: &'static str, name: &str) -> Result<Self> {
        Ok(match name {
            "memory.available" => Self::Memory,
            "nodefs.available" => Self::NodeFsBytes,
            "nodefs.inodesFree" => Self::NodeFsInodes,
            // Writable layers lie with the images.
            "imagefs.available" | "containerfs.available" => Self::ImageFsBytes,
            "imagefs.inodesFree" | "containerfs.inodesFree" => Self::ImageFsInodes,
            "pid.available" => Self::Pids,
            _ => return Err(Error::setting(field, format!("{name:?} is not an eviction signal"))),
        })
    }

    pub(crate) fn resource(self) -> Scarce {
        match self {
            Self::Memory | Self::PodMemory => Scarce::Memory,
            Self::NodeFsBytes | Self::ImageFsBytes => Scarce::Storage,
            Self::NodeFsInodes | Self::ImageFsInodes => Scarce::Inodes,
            Self::Pids => Scarce::Pids,
        }
    }
}

impl Scarce {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Storage => "ephemeral-storage",
            Self::Inodes => "inodes",
            Self::Pids => "pids",
        }
    }

    pub(crate) fn is_on_disk(self) -> bool {
        matches!(self, Self::Storage | Self::Inodes)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Level {
    Amount(u64),
    Percent(f64),
}

impl Level {
    fn parse(field: &'static str, text: &str) -> Result<Self> {
        let Some(number) = text.strip_suffix('%') else {
            return Ok(Self::Amount(amount(field, text)?.value().unsigned_abs()));
        };
        let percent = number.parse().ok().filter(|percent| (0.0..=100.0).contains(percent));
        percent.map(Self::Percent).ok_or_else(|| Error::setting(field, format!("{text:?} is not from 0% to 100%")))
    }

    pub(crate) fn of(self, capacity: u64) -> u64 {
        match self {
            Self::Amount(amount) => amount,
            Self::Percent(percent) => (capacity as f64 * percent / 100.0) as u64,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Threshold {
    pub(crate) signal: Signal,
    pub(crate) level: Level,
    /// How long a soft threshold may stay crossed. A hard one has `None`.
    pub(crate) grace: Option<Duration>,
    /// How far above the level the signal must climb again to end the eviction.
    pub(crate) reclaim: Level,
}

/// Ordered by signal, hard before soft.
pub(crate) fn thresholds(settings: &Settings) -> Result<Vec<Threshold>> {
    let with_defaults = settings.eviction_hard.is_none() || settings.merge_default_eviction_settings;
    let mut hard: BTreeMap<_, _> = DEFAULT_HARD.into_iter().filter(|_| with_defaults).collect();
    hard.extend(settings.eviction_hard.iter().flatten().map(|(name, level)| (name.as_str(), level.0.as_str())));

    let mut all = Vec::new();
    for (name, level) in hard {
        all.push(threshold(settings, "evictionHard", name, level, None)?);
    }
    for (name, level) in &settings.eviction_soft {
        let missing = || Error::setting("evictionSoftGracePeriod", format!("the soft threshold on {name} needs one"));
        let grace = settings.eviction_soft_grace_period.get(name).ok_or_else(missing)?;
        all.push(threshold(settings, "evictionSoft", name, &level.0, Some(grace.0))?);
    }
    // Both ends of the range mean "off".
    all.retain(|threshold| ![Level::Percent(0.0), Level::Percent(100.0)].contains(&threshold.level));
    let on_pods =
        all.iter().find(|it| it.signal == Signal::Memory && it.grace.is_none() && settings.enforces_allocatable());
    all.extend(on_pods.map(|threshold| Threshold { signal: Signal::PodMemory, ..*threshold }));
    all.sort_by_key(|threshold| (threshold.signal, threshold.grace));
    Ok(all)
}

fn threshold(
    settings: &Settings,
    field: &'static str,
    name: &str,
    level: &str,
    grace: Option<Duration>,
) -> Result<Threshold> {
    let reclaim = settings.eviction_minimum_reclaim.get(name).map_or("0", |level| &level.0);
    let reclaim = Level::parse("evictionMinimumReclaim", reclaim)?;
    Ok(Threshold { signal: Signal::parse(field, name)?, level: Level::parse(field, level)?, grace, reclaim })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::from_json;

    #[test]
    fn naming_one_hard_threshold_drops_the_defaults_unless_they_are_merged() {
        for (settings, count) in [
            (json!({}), Some(6)),
            (json!({"evictionHard": {"pid.available": "5%"}}), Some(1)),
            (json!({"evictionHard": {"pid.available": "5%"}, "mergeDefaultEvictionSettings": true}), Some(7)),
            (json!({"evictionHard": {"nodefs.available": "0%"}}), Some(0)),
            (json!({"evictionHard": {"nodefs.available": "101%"}}), None),
            (json!({"evictionHard": {"cpu.available": "1"}}), None),
            (json!({"evictionSoft": {"memory.available": "1Gi"}}), None),
        ] {
            assert_eq!(thresholds(&from_json(settings.clone())).ok().map(|all| all.len()), count, "{settings}");
        }
    }
}
