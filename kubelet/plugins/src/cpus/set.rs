//! Sets of CPUs as the kernel spells them.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Far above the most that Linux can be built for.
const HIGHEST: u32 = 65_535;

/// A list such as `0-3,8`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct CpuSet(pub BTreeSet<u32>);

impl FromStr for CpuSet {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = |text: &str| text.trim().parse().ok().filter(|cpu| *cpu <= HIGHEST);
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            Some(number(first)?..=number(last)?).filter(|range| !range.is_empty())
        };
        let ranges: Option<Vec<_>> = text.trim().split_terminator(',').map(range).collect();
        let ranges = ranges.ok_or_else(|| format!("{text:?} is not a list of CPUs such as \"0-1,4\""))?;
        Ok(Self(ranges.into_iter().flatten().collect()))
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cpus: Vec<_> = self.0.iter().collect();
        let runs = cpus.chunk_by(|a, b| **a + 1 == **b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            alone => alone.iter().map(ToString::to_string).collect(),
        });
        f.write_str(&runs.collect::<Vec<_>>().join(","))
    }
}

impl TryFrom<String> for CpuSet {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<CpuSet> for String {
    fn from(set: CpuSet) -> Self {
        set.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_are_read_as_the_kernel_writes_them_and_nonsense_is_refused() {
        assert_eq!("4, 0-2,1\n".parse::<CpuSet>().unwrap().to_string(), "0-2,4");
        for text in ["a", "1-", "-1", "3-1", "1,,2", "0-4294967295"] {
            assert!(text.parse::<CpuSet>().is_err(), "{text}");
        }
    }

    #[test]
    fn any_set_survives_being_written_out() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let set = CpuSet((0..12).filter(|_| random.bool()).collect());
            assert_eq!(set.to_string().parse(), Ok(set));
        }
    }
}
