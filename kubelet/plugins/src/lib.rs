//! The node's extension points: CSI drivers, device plugins, exclusive CPUs and the pod resources API.
//!
//! A plugin is a gRPC server on a Unix socket (`rpc`, `wire`). It makes itself known by putting a socket where
//! `registry` looks, or by calling the kubelet's own. A CSI driver then enters [`Drivers`], where the volumes find it.
//! A device plugin streams its devices into the `ledger`, which also records the devices and CPUs that each container
//! holds, and outlives the process. Every call to a plugin has a deadline and is made by the task of the pod that
//! needs it, so a plugin that hangs holds up no other pod.

mod cpus;
mod csi;
mod devices;
mod equipment;
mod error;
mod files;
mod ledger;
mod plugins;
mod pod_resources;
mod registry;
pub mod rpc;
#[cfg(test)]
mod testing;
pub mod wire;

pub use cpus::{CpuSet, StaticPolicy, exclusive_cpus};
pub use csi::{CONTROLLER_ATTACHES, Drivers};
pub use equipment::Equipment;
pub use error::Error;
pub use files::write_durably;
pub use plugins::{Host, Interface, Plugins};

#[cfg(test)]
fn from_json<T: serde::de::DeserializeOwned>(value: serde_json::Value) -> T {
    serde_json::from_value(value).unwrap()
}
