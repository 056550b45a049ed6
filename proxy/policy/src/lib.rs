//! NetworkPolicy on one node.
//!
//! `observe` watches the policies and, only while there is one, the pods and namespaces. It reduces each to the little
//! that `pod` and `policy` keep. The `model` turns every change into a change of the packet filter's table, without
//! I/O, and can say which policy decides a connection. The `enforcer` carries the changes to the kernel. Where it
//! cannot, it closes the isolated pods and reports that.

mod enforcer;
mod model;
mod observe;
mod pod;
mod policy;

use std::net::IpAddr;

pub use enforcer::{Judgement, Policies, cleanup};
pub use model::{Leg, Ruling};
pub use policy::Direction;

#[derive(Clone, Debug)]
pub struct Options {
    pub node_name: String,
    /// Off, whatever an earlier process left in the kernel is removed.
    pub enabled: bool,
    /// Cluster DNS servers that are not pods. A rule that allows the `kube-dns` pods allows these on port 53.
    pub cluster_dns: Vec<IpAddr>,
}
