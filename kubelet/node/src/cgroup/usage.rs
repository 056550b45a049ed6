//! Reads a cgroup's counters, on v1 and v2. Everything here blocks.
//!
//! cgroups-rs reads a dozen files for each controller and lacks most of v2's keys, so the few that count are read here.

use std::fs;

use super::Hierarchy;
use crate::stats::{CpuUsage, DeviceUsage, MemoryUsage};

/// v1 spells "no limit" as a number just below 2^63.
const LARGEST_REAL_LIMIT: u64 = 1 << 62;

/// The lines of a file such as `memory.stat`.
struct Counters(String);

impl Counters {
    fn get(&self, key: &str) -> u64 {
        self.0.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok()).unwrap_or(0)
    }
}

impl Hierarchy {
    /// `None` if the cgroup is gone.
    pub(crate) fn cpu(&self, path: &str) -> Option<CpuUsage> {
        let stat = Counters(self.read("cpu", path, "cpu.stat")?);
        let usage = CpuUsage {
            periods: stat.get("nr_periods"),
            throttled_periods: stat.get("nr_throttled"),
            ..Default::default()
        };
        if self.is_v2() {
            let nanos = |key| stat.get(key) * 1000;
            let limit = self.read("cpu", path, "cpu.max").unwrap_or_default();
            let mut limit = limit.split_whitespace().map(|word| word.parse().ok());
            return Some(CpuUsage {
                total: nanos("usage_usec"),
                user: nanos("user_usec"),
                system: nanos("system_usec"),
                throttled: nanos("throttled_usec"),
                quota_micros: limit.next().flatten(),
                period_micros: limit.next().flatten().unwrap_or(0),
                shares: self
                    .number("cpu", path, "cpu.weight")
                    .map_or(0, |it| 2 + it.saturating_sub(1) * 262_142 / 9999),
                ..usage
            });
        }
        Some(CpuUsage {
            total: self.number("cpuacct", path, "cpuacct.usage")?,
            user: self.number("cpuacct", path, "cpuacct.usage_user").unwrap_or(0),
            system: self.number("cpuacct", path, "cpuacct.usage_sys").unwrap_or(0),
            throttled: stat.get("throttled_time"),
            quota_micros: self.number("cpu", path, "cpu.cfs_quota_us"),
            period_micros: self.number("cpu", path, "cpu.cfs_period_us").unwrap_or(0),
            shares: self.number("cpu", path, "cpu.shares").unwrap_or(0),
            ..usage
        })
    }

    /// `None` if the cgroup is gone.
    pub(crate) fn memory(&self, path: &str) -> Option<MemoryUsage> {
        let stat = Counters(self.read("memory", path, "memory.stat")?);
        let number = |file| self.number("memory", path, file);
        Some(if self.is_v2() {
            let (swap, limit) = (number("memory.swap.current").unwrap_or(0), number("memory.max"));
            MemoryUsage { swap, limit, ..memory_usage(number("memory.current")?, &stat, true) }
        } else {
            let limit = number("memory.limit_in_bytes").filter(|limit| *limit < LARGEST_REAL_LIMIT);
            MemoryUsage { limit, ..memory_usage(number("memory.usage_in_bytes")?, &stat, false) }
        })
    }

    pub(crate) fn oom_kills(&self, path: &str) -> u64 {
        let file = if self.is_v2() { "memory.events" } else { "memory.oom_control" };
        self.read("memory", path, file).map_or(0, |text| Counters(text).get("oom_kill"))
    }

    pub(crate) fn threads(&self, path: &str) -> u64 {
        self.number("pids", path, "pids.current").unwrap_or(0)
    }

    pub(crate) fn devices(&self, path: &str) -> Vec<DeviceUsage> {
        if self.is_v2() {
            return devices_v2(&self.read("io", path, "io.stat").unwrap_or_default());
        }
        let read = |file| self.read("blkio", path, file).unwrap_or_default();
        devices_v1(&read("blkio.throttle.io_service_bytes_recursive"), &read("blkio.throttle.io_serviced_recursive"))
    }

    fn read(&self, controller: &str, path: &str, file: &str) -> Option<String> {
        fs::read_to_string(self.folder(controller, path).join(file)).ok()
    }

    /// `None` also for `max` and -1.
    fn number(&self, controller: &str, path: &str, file: &str) -> Option<u64> {
        self.read(controller, path, file)?.trim().parse().ok()
    }
}

fn memory_usage(usage: u64, stat: &Counters, v2: bool) -> MemoryUsage {
    let get = |v1_key, v2_key| stat.get(if v2 { v2_key } else { v1_key });
    MemoryUsage {
        usage,
        working_set: usage.saturating_sub(get("total_inactive_file", "inactive_file")),
        rss: get("total_rss", "anon"),
        cache: get("total_cache", "file"),
        swap: stat.get("total_swap"),
        page_faults: get("total_pgfault", "pgfault"),
        major_page_faults: get("total_pgmajfault", "pgmajfault"),
        limit: None,
    }
}

/// Lines such as `8:0 rbytes=1 wbytes=2 rios=3 wios=4`.
fn devices_v2(text: &str) -> Vec<DeviceUsage> {
    let device = |line: &str| {
        let get = |key| line.split(' ').find_map(|word| word.strip_prefix(key)?.parse().ok()).unwrap_or(0);
        let (bytes, operations) = ([get("rbytes="), get("wbytes=")], [get("rios="), get("wios=")]);
        Some(DeviceUsage::new(line.split_once(' ')?.0, bytes, operations))
    };
    text.lines().filter_map(device).collect()
}

/// Lines such as `8:0 Read 1`.
fn devices_v1(bytes: &str, operations: &str) -> Vec<DeviceUsage> {
    let counters = [bytes, operations].map(|text| Counters(text.into()));
    let device = |(number, _)| {
        let [bytes, operations] =
            counters.each_ref().map(|it| ["Read", "Write"].map(|way| it.get(&format!("{number} {way}"))));
        DeviceUsage::new(number, bytes, operations)
    };
    bytes.lines().filter_map(|line| line.split_once(" Read ")).map(device).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_versions_give_the_same_memory_figures() {
        let v1 = Counters("rss 1\ntotal_cache 60\ntotal_rss_huge 9\ntotal_rss 40\ntotal_inactive_file 25\n".into());
        let v2 = Counters("anon_thp 9\nanon 40\nfile_mapped 7\nfile 60\ninactive_file 25\n".into());
        let expected = MemoryUsage { usage: 100, working_set: 75, rss: 40, cache: 60, ..Default::default() };
        assert_eq!(memory_usage(100, &v1, false), expected);
        assert_eq!(memory_usage(100, &v2, true), expected);
    }

    #[test]
    fn both_versions_give_the_same_device_figures() {
        let expected = [DeviceUsage::new("8:0", [1, 2], [3, 4])];
        assert_eq!(devices_v1("8:0 Read 1\n8:0 Write 2\nTotal 3\n", "8:0 Read 3\n8:0 Write 4\n"), expected);
        assert_eq!(devices_v2("8:0 rbytes=1 wbytes=2 rios=3 wios=4 dbytes=0\n"), expected);
    }
}
