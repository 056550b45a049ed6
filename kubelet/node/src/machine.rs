//! Facts about the machine, from procfs and sysfs. Everything here blocks.

use std::fs;
use std::path::Path;

use k8s_openapi::api::core::v1::NodeSystemInfo;
use keelson_conventions::{Quantity, Resources};
use procfs::{Current, CurrentSI, KernelStats, LoadAverage, Meminfo};

use crate::error::{At, Result};
use crate::stats::{CpuUsage, FileSystem, MemoryUsage, Processes};

/// All but the number of pods.
pub(crate) fn capacity(root_dir: &Path) -> Result<Resources> {
    let cores = KernelStats::current().at("read", "/proc/stat")?.cpu_time.len();
    let fixed = [
        ("cpu", Quantity::from_value(i64::try_from(cores).unwrap_or(1))),
        ("memory", bytes(meminfo()?.mem_total)),
        ("ephemeral-storage", bytes(file_system(root_dir)?.capacity_bytes)),
    ];
    Ok(fixed.into_iter().map(|(name, amount)| (name.to_owned(), amount)).chain(huge_pages()).collect())
}

pub(crate) fn bytes(count: u64) -> Quantity {
    Quantity::from_bytes(i64::try_from(count).unwrap_or(i64::MAX))
}

fn huge_pages() -> impl Iterator<Item = (String, Quantity)> {
    fs::read_dir("/sys/kernel/mm/hugepages").into_iter().flatten().flatten().filter_map(|pool| {
        let kibibytes: u64 = pool.file_name().to_str()?.strip_prefix("hugepages-")?.strip_suffix("kB")?.parse().ok()?;
        let pages: u64 = first_line(pool.path().join("nr_hugepages")).parse().ok()?;
        Some((format!("hugepages-{}", bytes(kibibytes << 10)), bytes(pages * (kibibytes << 10))))
    })
}

pub(crate) fn system_info() -> NodeSystemInfo {
    let architecture = match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        "powerpc64" => "ppc64le",
        other => other,
    };
    let machine_id = first_line("/etc/machine-id");
    let product_uuid = Some(first_line("/sys/class/dmi/id/product_uuid")).filter(|uuid| !uuid.is_empty());
    let release = fs::read_to_string("/etc/os-release").or_else(|_| fs::read_to_string("/usr/lib/os-release"));
    let release = release.unwrap_or_default();
    let os_image = release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME=")).unwrap_or("Linux");
    NodeSystemInfo {
        architecture: architecture.into(),
        boot_id: procfs::sys::kernel::random::boot_id().unwrap_or_default().trim().into(),
        kernel_version: first_line("/proc/sys/kernel/osrelease"),
        operating_system: "linux".into(),
        os_image: os_image.trim_matches(['"', '\'']).into(),
        system_uuid: product_uuid.unwrap_or_else(|| machine_id.clone()),
        machine_id,
        ..Default::default()
    }
}

fn first_line(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default().lines().next().unwrap_or_default().trim().into()
}

fn meminfo() -> Result<Meminfo> {
    Meminfo::current().at("read", "/proc/meminfo")
}

/// Whether the kernel can enforce AppArmor profiles.
pub fn has_apparmor() -> bool {
    let is_enabled = std::fs::read("/sys/module/apparmor/parameters/enabled").is_ok_and(|flag| flag.starts_with(b"Y"));
    is_enabled && Path::new("/sys/kernel/security/apparmor").exists()
}

pub(crate) fn has_swap() -> Result<bool> {
    Ok(meminfo()?.swap_total > 0)
}

/// Counts as the root cgroup of v1 does, which v2 has no file for: anonymous memory and the page cache.
pub(crate) fn memory() -> Result<MemoryUsage> {
    let info = meminfo()?;
    let (rss, cache) = (info.anon_pages.unwrap_or(0), info.cached + info.buffers + info.swap_cached);
    Ok(MemoryUsage {
        usage: rss + cache,
        working_set: (rss + cache).saturating_sub(info.inactive_file.unwrap_or(0)),
        rss,
        cache,
        swap: info.swap_total.saturating_sub(info.swap_free),
        limit: Some(info.mem_total),
        ..Default::default()
    })
}

/// [`memory`] with the fault counters, which the pressure check has no use for.
pub(crate) fn memory_and_faults() -> Result<MemoryUsage> {
    let counters = procfs::vmstat().at("read", "/proc/vmstat")?;
    let counter = |name| counters.get(name).map_or(0, |count| count.unsigned_abs());
    Ok(MemoryUsage { page_faults: counter("pgfault"), major_page_faults: counter("pgmajfault"), ..memory()? })
}

/// The processor time used since boot, and the time of the boot in Unix nanoseconds.
pub(crate) fn cpu() -> Result<(CpuUsage, i64)> {
    let stats = KernelStats::current().at("read", "/proc/stat")?;
    let time = &stats.total;
    let user = (time.user_duration() + time.nice_duration()).as_nanos() as u64;
    let interrupts = time.irq_duration().unwrap_or_default() + time.softirq_duration().unwrap_or_default();
    let system = (time.system_duration() + interrupts).as_nanos() as u64;
    let usage = CpuUsage { total: user + system, user, system, ..Default::default() };
    Ok((usage, stats.btime.cast_signed() * 1_000_000_000))
}

pub(crate) fn processes() -> Result<Processes> {
    let pid_max = procfs::sys::kernel::pid_max().at("read", "/proc/sys/kernel/pid_max")?.unsigned_abs();
    let limit = procfs::sys::kernel::threads_max().map_or(pid_max, |threads| threads.min(pid_max));
    let running = LoadAverage::current().at("read", "/proc/loadavg")?.max;
    Ok(Processes { running: running.into(), limit: limit.into() })
}

pub(crate) fn file_system(path: &Path) -> Result<FileSystem> {
    let stats = nix::sys::statvfs::statvfs(path).at("measure the file system of", path)?;
    Ok(FileSystem {
        capacity_bytes: stats.blocks() * stats.fragment_size(),
        available_bytes: stats.blocks_available() * stats.fragment_size(),
        used_bytes: stats.blocks().saturating_sub(stats.blocks_free()) * stats.fragment_size(),
        inodes: stats.files(),
        inodes_free: stats.files_free(),
        inodes_used: stats.files().saturating_sub(stats.files_free()),
    })
}
