//! Slices for the systemd driver, asked for through `busctl`, which comes with systemd. Everything here blocks.

use std::process::Command;

use super::Limits;
use crate::error::{At, Result};

const MANAGER: [&str; 3] =
    ["org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager"];
const UNLIMITED: u64 = u64::MAX;

pub(super) fn ensure(unit: &str, limits: &Limits, v2: bool) -> Result<()> {
    let properties = properties(limits, v2);
    let start = ["StartTransientUnit", "ssa(sv)a(sa(sv))", unit, "replace"];
    let no_other_units = ["0".to_owned()];
    // Starting fails if the unit exists.
    call(&start, &[&properties[..], &no_other_units].concat())
        .or_else(|_| call(&["SetUnitProperties", "sba(sv)", unit, "true"], &properties))
        .at("have systemd make", unit)
}

pub(super) fn stop(unit: &str) -> Result<()> {
    match call(&["StopUnit", "ss", unit, "replace"], &[]) {
        Err(message) if message.contains("not loaded") => Ok(()),
        other => other.at("have systemd stop", unit),
    }
}

/// An `a(sv)` as `busctl` takes it: the count, then each name, type and value.
fn properties(limits: &Limits, v2: bool) -> Vec<String> {
    // systemd keeps whole percents, so the quota is rounded up to stay above the containers' own.
    let per_second = limits.quota.map(|it| (it.time.saturating_mul(1_000_000) / it.period).next_multiple_of(10_000));
    let mut numbers = vec![
        (if v2 { "CPUWeight" } else { "CPUShares" }, limits.cpu_weight(v2)),
        (if v2 { "MemoryMax" } else { "MemoryLimit" }, limits.memory.unwrap_or(UNLIMITED)),
        ("CPUQuotaPerSecUSec", per_second.unwrap_or(UNLIMITED)),
        ("TasksMax", limits.pids.unwrap_or(UNLIMITED)),
    ];
    numbers.extend(limits.quota.map(|quota| ("CPUQuotaPeriodUSec", quota.period)));
    let numbers = numbers.into_iter().map(|(name, value)| [name.into(), "t".into(), value.to_string()]);
    let switches =
        ["CPUAccounting", "MemoryAccounting", "TasksAccounting"].map(|name| [name, "b", "true"].map(Into::into));
    let all: Vec<_> = numbers.chain(switches).collect();
    [all.len().to_string()].into_iter().chain(all.into_iter().flatten()).collect()
}

fn call(method: &[&str], rest: &[String]) -> Result<(), String> {
    let output = Command::new("busctl").args(["call", "--"]).args(MANAGER).args(method).args(rest).output();
    let output = output.map_err(|error| format!("cannot run busctl: {error}"))?;
    if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).trim().into()) }
}

#[cfg(test)]
mod tests {
    use super::super::limits::Quota;
    use super::*;

    #[test]
    fn the_quota_is_rounded_up_to_a_whole_percent() {
        let limits =
            Limits { milli_cpu: 1000, quota: Some(Quota { time: 1500, period: 100_000 }), ..Limits::default() };
        let words = properties(&limits, true).join(" ");
        assert!(words.starts_with("8 CPUWeight t 39 ") && words.contains(" CPUQuotaPerSecUSec t 20000 "), "{words}");
    }
}
