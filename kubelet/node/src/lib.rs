//! The machine under the kubelet: capacity, cgroups, statistics and pressure.
//!
//! [`Node`] reads the machine once, and turns each pod's resources into limits in the cgroup tree. [`Monitor`] reads
//! usage back from cgroups, procfs and the file systems, only when asked. Its background loops compare a few
//! node-wide numbers with the thresholds, collect images and rotate logs; what needs a pod to end leaves as a
//! [`Verdict`] for the kubelet to carry out.

mod cgroup;
mod duration;
mod error;
mod eviction;
mod images;
mod log_rotation;
mod machine;
mod monitor;
mod node;
mod settings;
pub mod stats;

pub use cgroup::SandboxSize;
pub use duration::GoDuration;
pub use error::Error;
pub use eviction::{Eviction, Pressure, Verdict, is_critical};
pub use machine::has_apparmor;
pub use monitor::{Monitor, Pods};
pub use node::Node;
pub use settings::{CgroupDriver, Settings};

#[cfg(test)]
fn from_json<T: serde::de::DeserializeOwned>(value: serde_json::Value) -> T {
    serde_json::from_value(value).unwrap()
}
