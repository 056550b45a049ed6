//! The whole product, driven through its command line: real hosts, real containers, real packets. These need root.

#![cfg(test)]

mod api;
mod autoscaling;
mod bad_input;
mod bench;
mod chaos;
mod csi;
mod devices;
mod egress;
mod extensions;
mod fixture;
mod hollow;
mod hostile;
#[path = "../../src/image.rs"]
mod image;
mod kubelet;
mod lifecycle;
mod machines;
mod plugin_host;
mod pods;
mod policy;
mod pulls;
mod storage;
mod traffic;
mod upstream;
