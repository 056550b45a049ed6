//! The contract between the service model and the kernel.
//!
//! The model reduces Kubernetes objects to a flat table of [`Frontend`]s, each found by one [`FrontendKey`]. A
//! [`Dataplane`] takes the whole table once and [`Change`]s from then on, and can read the table back from the kernel.
//! Nothing here knows of Kubernetes: a cluster address, a node port, an external or load balancer address and a host
//! port differ only in the fields of their frontend.

mod dataplane;
mod error;
mod frontend;
mod mode;

pub use dataplane::{BackendCounters, Dataplane, KernelEntry, Presence, Rejected, Settings};
pub use error::{Error, Result};
pub use frontend::{
    Backend, Balancing, Change, Client, Family, Frontend, FrontendKey, Frontends, Masquerade, Protocol, Target, diff,
};
pub use mode::Mode;
