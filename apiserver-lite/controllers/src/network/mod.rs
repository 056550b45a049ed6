//! The controllers that say where Services lead, and which addresses nodes may give to pods.

mod backends;
mod endpoint_slices;
mod endpoints;
mod load_balancers;
mod mirroring;
mod packing;
mod pod_cidrs;

pub(crate) use endpoint_slices::ENDPOINT_SLICES;
pub(crate) use endpoints::ENDPOINTS;
pub(crate) use load_balancers::{AddressRange, BALANCER_ADDRESSES, BALANCER_NODES};
pub(crate) use mirroring::MIRRORING;
pub(crate) use pod_cidrs::{POD_CIDRS, PodRange};
