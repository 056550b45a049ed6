//! The eBPF dataplane.
//!
//! A frontend becomes map entries in `encode`, and `table` puts their `successor` into the kernel at each change. `pins`
//! loads the programs and keeps all of it alive between processes, and `hooks` attaches them. Meanwhile one thread, the
//! `keeper`, hooks each link that `links` reports, and has `expiry` remove idle flows. Around a switch of modes, a
//! `reservation` keeps new flows off each source port that conntrack uses.
//!
//! The [`filter`] that enforces NetworkPolicy stands apart from all that, and works beside any mode.

mod dataplane;
mod encode;
mod expiry;
pub mod filter;
mod hooks;
mod keeper;
mod links;
mod maglev;
mod maps;
mod pins;
mod probe;
mod reservation;
mod successor;
mod sys;
mod table;

use std::path::PathBuf;

pub use dataplane::Ebpf;

#[derive(Clone, Debug)]
pub struct Config {
    /// A cgroup2 folder above the node's processes and pods. Their TCP sockets are translated at `connect`.
    pub cgroup_path: PathBuf,
    /// A folder of the dataplane's own, directly within a mounted BPF file system.
    pub pin_path: PathBuf,
    pub capacity: Capacity,
}

impl Config {
    pub fn new(cgroup_path: PathBuf) -> Self {
        Self { cgroup_path, pin_path: "/sys/fs/bpf/keelson".into(), capacity: Capacity::default() }
    }
}

/// The sizes that the maps are made with. Each unused place costs 16 bytes. Maps that exist keep their sizes.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// Also the number of clients with affinity.
    pub frontends: u32,
    /// Counted once for each frontend that has them. Also the number of source ranges.
    pub backends: u32,
    /// A flow takes two, or four if it is both sent to a backend and masqueraded.
    pub flow_entries: u32,
}

impl Default for Capacity {
    fn default() -> Self {
        Self { frontends: 1 << 16, backends: 1 << 18, flow_entries: 1 << 18 }
    }
}

/// Names the step that an error comes from. It completes "cannot …".
trait Step<T> {
    fn step(self, step: impl FnOnce() -> String) -> keelson_dataplane::Result<T>;
}

impl<T, E: Into<Box<dyn std::error::Error + Send + Sync>>> Step<T> for Result<T, E> {
    fn step(self, step: impl FnOnce() -> String) -> keelson_dataplane::Result<T> {
        self.map_err(|cause| keelson_dataplane::Error::failed(step(), cause))
    }
}
