//! The typed container runtime client and its event stream.
//!
//! [`Runtime`] sends CRI v1 calls over one Unix socket, each under a deadline, and dials again whenever the
//! connection is gone. [`Runtime::events`] carries news the other way: it tells of an exit at once, and again when the
//! CRI status shows it, so that nobody has to poll.

mod error;
mod events;
mod runtime;

pub use error::{Error, Result};
pub use events::Event;
pub use k8s_cri::v1;
pub use runtime::Runtime;

/// The labels that tie a sandbox or container to its pod. crictl and log shippers read the same ones.
pub mod labels {
    pub const POD_NAME: &str = "io.kubernetes.pod.name";
    pub const POD_NAMESPACE: &str = "io.kubernetes.pod.namespace";
    pub const POD_UID: &str = "io.kubernetes.pod.uid";
    pub const CONTAINER_NAME: &str = "io.kubernetes.container.name";
}
