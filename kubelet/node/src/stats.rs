//! What the node, its pods and their containers use at one moment. Times are Unix nanoseconds, sizes are bytes.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use keelson_volumes::{Fullness, Placed};

/// How much a snapshot looks at. Each level costs more than the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Detail {
    CpuAndMemory,
    /// Also interfaces, block devices, threads and OOM kills.
    Counters,
    /// Also walks the logs and volumes.
    Storage,
}

#[derive(Debug, Default)]
pub struct Snapshot {
    pub time: i64,
    pub boot_time: i64,
    pub node: Usage,
    /// The cgroup above all pods.
    pub all_pods: Usage,
    pub interfaces: Vec<Interface>,
    pub processes: Processes,
    pub node_fs: FileSystem,
    /// `used_bytes` and `inodes_used` are what the images take.
    pub image_fs: Option<FileSystem>,
    pub pods: Vec<PodStats>,
}

#[derive(Debug, Default)]
pub struct PodStats {
    pub pod: Arc<Pod>,
    pub started: i64,
    pub usage: Usage,
    pub interfaces: Vec<Interface>,
    /// The running ones.
    pub containers: Vec<ContainerStats>,
    pub volumes: Vec<(Placed, FileSystem)>,
    /// Writable layers, logs, and the volumes on the node's disk.
    pub ephemeral: FileSystem,
}

#[derive(Debug, Default)]
pub struct ContainerStats {
    pub id: String,
    pub name: String,
    pub started: i64,
    pub usage: Usage,
    pub root_fs: FileSystem,
    pub logs: FileSystem,
}

/// The counters of one cgroup.
#[derive(Debug, Default)]
pub struct Usage {
    pub cgroup: String,
    pub cpu: CpuUsage,
    pub memory: MemoryUsage,
    pub oom_kills: u64,
    pub threads: u64,
    pub processes: u64,
    pub devices: Vec<DeviceUsage>,
}

/// Processor time in nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CpuUsage {
    pub total: u64,
    pub user: u64,
    pub system: u64,
    /// The rate since the previous snapshot, or else since the start.
    pub nano_cores: u64,
    pub periods: u64,
    pub throttled_periods: u64,
    pub throttled: u64,
    pub shares: u64,
    pub quota_micros: Option<u64>,
    pub period_micros: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemoryUsage {
    pub usage: u64,
    /// Usage less the inactive page cache.
    pub working_set: u64,
    pub rss: u64,
    pub cache: u64,
    pub swap: u64,
    pub page_faults: u64,
    pub major_page_faults: u64,
    pub limit: Option<u64>,
}

impl MemoryUsage {
    pub fn available(&self) -> Option<u64> {
        self.limit.map(|limit| limit.saturating_sub(self.working_set))
    }
}

/// The traffic of one block device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceUsage {
    /// `major:minor` as the kernel reports it; a snapshot holds the path under `/dev` where there is one.
    pub device: String,
    pub read_bytes: u64,
    pub written_bytes: u64,
    pub reads: u64,
    pub writes: u64,
}

impl DeviceUsage {
    pub(crate) fn new(device: &str, [read_bytes, written_bytes]: [u64; 2], [reads, writes]: [u64; 2]) -> Self {
        Self { device: device.into(), read_bytes, written_bytes, reads, writes }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Interface {
    pub name: String,
    pub received: Traffic,
    pub sent: Traffic,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    pub bytes: u64,
    pub packets: u64,
    pub errors: u64,
    pub dropped: u64,
}

/// Threads on the whole machine.
#[derive(Clone, Copy, Debug, Default)]
pub struct Processes {
    pub running: u64,
    pub limit: u64,
}

/// A file system, or something that lies on one: then the two `used` figures are its own.
#[derive(Clone, Copy, Debug, Default)]
pub struct FileSystem {
    pub capacity_bytes: u64,
    pub available_bytes: u64,
    pub used_bytes: u64,
    pub inodes: u64,
    pub inodes_free: u64,
    pub inodes_used: u64,
}

impl From<Fullness> for FileSystem {
    fn from(Fullness { bytes, inodes }: Fullness) -> Self {
        Self {
            capacity_bytes: bytes.total,
            available_bytes: bytes.available,
            used_bytes: bytes.used,
            inodes: inodes.total,
            inodes_free: inodes.available,
            inodes_used: inodes.used,
        }
    }
}

impl FileSystem {
    pub(crate) fn holding(self, used_bytes: u64, inodes_used: u64) -> Self {
        Self { used_bytes, inodes_used, ..self }
    }
}
