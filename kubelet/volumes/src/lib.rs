//! Pod volumes and the shared watches that feed them.
//!
//! [`Sources`] watches each ConfigMap and Secret once for all the pods that use it. [`Volumes`] gathers what a pod's
//! volumes need (those objects, tokens, claims), works out their files without I/O, and writes them on a blocking
//! thread, so a file system that hangs holds up one pod only. A small task for each pod then sleeps until a source
//! changes or a token is due, and swaps the new files in atomically. [`Csi`] has drivers provide the rest.

mod atomic;
mod claim;
mod csi;
mod downward;
mod empty_dir;
mod error;
mod host_path;
mod kind;
mod layout;
mod mounts;
mod payload;
mod pod;
mod sources;
mod sub_path;
#[cfg(test)]
mod testing;
mod token;
mod tree;
mod volumes;

pub use csi::Csi;
pub use downward::{field_value, resource_value};
pub use error::Error;
pub use kind::{Backing, Fullness, Gauge, Placed, check_supported};
pub use sources::{PodSources, Sources};
pub use tree::{DiskUsage, disk_usage};
pub use volumes::Volumes;
