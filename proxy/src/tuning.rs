//! Conntrack's size and timeouts, for the modes that rest on it.

use std::path::Path;
use std::time::Duration;

const SYSCTLS: &str = "/proc/sys/net/netfilter";
const HASH_SIZE: &str = "/sys/module/nf_conntrack/parameters/hashsize";
/// The kernel shows this file in the machine's own network namespace only.
const ONLY_ON_THE_MACHINE: &str = "/proc/sys/net/core/netdev_max_backlog";

/// Zero leaves the kernel's value.
#[derive(Clone, Debug, Default)]
pub(crate) struct Conntrack {
    pub(crate) max_per_core: u32,
    pub(crate) min: u32,
    pub(crate) tcp_established: Duration,
    pub(crate) tcp_close_wait: Duration,
    pub(crate) udp: Duration,
    pub(crate) udp_stream: Duration,
}

impl Conntrack {
    /// Services work without any of this, so a failure is a warning.
    pub(crate) fn apply(&self) {
        for (name, timeout) in [
            ("tcp_timeout_established", self.tcp_established),
            ("tcp_timeout_close_wait", self.tcp_close_wait),
            ("udp_timeout", self.udp),
            ("udp_timeout_stream", self.udp_stream),
        ] {
            if !timeout.is_zero() {
                write(&format!("{SYSCTLS}/nf_conntrack_{name}"), timeout.as_secs());
            }
        }
        if self.max_per_core > 0 {
            let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u64);
            grow((u64::from(self.max_per_core) * cores).max(self.min.into()));
        }
    }
}

fn grow(entries: u64) {
    for (path, least) in [(&*format!("{SYSCTLS}/nf_conntrack_max"), entries), (HASH_SIZE, entries / 4)] {
        let current = std::fs::read_to_string(path).ok().and_then(|text| text.trim().parse::<u64>().ok());
        match current {
            Some(current) if current >= least => {}
            _ if Path::new(ONLY_ON_THE_MACHINE).exists() => write(path, least),
            _ => tracing::warn!("not raising {path} to {least}: it is the machine's, and this node is a namespace"),
        }
    }
}

fn write(path: &str, value: u64) {
    if let Err(error) = std::fs::write(path, value.to_string()) {
        tracing::warn!("cannot set {path} to {value}: {error}");
    }
}
