//! Durations as Kubernetes configuration files spell them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

const UNITS: [(&str, u64); 7] = [
    ("h", 3_600_000_000_000),
    ("m", 60_000_000_000),
    ("s", 1_000_000_000),
    ("ms", 1_000_000),
    ("us", 1_000),
    ("ns", 1),
    ("µs", 1_000),
];

/// A duration such as `1m30s` or `0.5s`. It is never negative, and at most Go's 292 years.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct GoDuration(pub Duration);

impl GoDuration {
    pub const fn from_secs(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }
}

impl FromStr for GoDuration {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let nanos = if text == "0" { Some(0) } else { nanoseconds(text) };
        let nanos = nanos.ok_or_else(|| format!("{text:?} is not a duration such as \"1m30s\""))?;
        Ok(Self(Duration::from_nanos(nanos)))
    }
}

fn nanoseconds(mut rest: &str) -> Option<u64> {
    let is_numeric = |character: char| character.is_ascii_digit() || character == '.';
    let mut total = 0_u64;
    loop {
        let (number, tail) = rest.split_at(rest.find(|character| !is_numeric(character))?);
        let (unit, tail) = tail.split_at(tail.find(is_numeric).unwrap_or(tail.len()));
        let (_, scale) = UNITS.into_iter().find(|(name, _)| *name == unit)?;
        let part = match number.parse::<u64>() {
            Ok(whole) => whole.checked_mul(scale)?,
            Err(_) => (number.parse::<f64>().ok()? * scale as f64).round() as u64,
        };
        total = total.checked_add(part).filter(|total| i64::try_from(*total).is_ok())?;
        rest = tail;
        if rest.is_empty() {
            return Some(total);
        }
    }
}

impl fmt::Display for GoDuration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rest = self.0.as_nanos();
        if rest == 0 {
            return f.write_str("0s");
        }
        for (unit, scale) in UNITS.map(|(unit, scale)| (unit, u128::from(scale))) {
            if rest >= scale {
                write!(f, "{}{unit}", rest / scale)?;
                rest %= scale;
            }
        }
        Ok(())
    }
}

impl TryFrom<String> for GoDuration {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<GoDuration> for String {
    fn from(duration: GoDuration) -> Self {
        duration.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_go_reads() {
        for (text, millis) in [("0", 0), ("0s", 0), ("1m30s", 90_000), ("1.5h", 5_400_000), (".5s", 500), ("20ms", 20)]
        {
            assert_eq!(text.parse(), Ok(GoDuration(Duration::from_millis(millis))), "{text}");
        }
        for text in ["", "5", "s", "-1s", "1d", "1s2", "1..2s", "9999999999h", "99999999999999999999999s"] {
            assert!(text.parse::<GoDuration>().is_err(), "{text}");
        }
    }

    #[test]
    fn reads_back_what_it_writes() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            let duration = GoDuration(Duration::from_nanos(random.u64(..) >> random.u32(1..64)));
            assert_eq!(duration.to_string().parse(), Ok(duration));
        }
    }
}
