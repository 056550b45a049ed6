//! The trait that each mode implements.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{Backend, Change, Client, FrontendKey, Frontends, Mode, Result};

/// What holds for the whole node. It changes rarely, and only through [`Dataplane::sync`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    /// The sources that count as pods, of both families. In a family that has none, nobody counts as a pod.
    pub cluster_cidrs: Vec<IpNet>,
    /// Whether a flow that a pod opens to a unicast address outside `cluster_cidrs` (after any translation) leaves with
    /// the node's address. Replies to a flow that somebody opened to the pod are left alone.
    pub masquerade_egress: bool,
    /// The node's addresses, sorted, without loopback and link-local ones.
    pub node_addresses: Vec<IpAddr>,
}

impl Settings {
    pub fn client_at(&self, source: IpAddr) -> Client {
        if source.is_loopback() || self.node_addresses.contains(&source) {
            Client::Node
        } else if self.cluster_cidrs.iter().any(|cidr| cidr.contains(&source)) {
            Client::Pod
        } else {
            Client::Outside
        }
    }
}

/// A frontend that the kernel did not take, as when a map is full. It keeps its last good state, the others are
/// unaffected, and the caller reports it and offers it again later.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rejected {
    pub key: FrontendKey,
    pub reason: String,
}

/// What the kernel holds of a dataplane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    Absent,
    Active,
    Draining,
}

/// One rule, element or map entry, as read from the kernel.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KernelEntry {
    /// The chain, set or map that holds it.
    pub place: String,
    pub text: String,
}

/// Totals since the backend joined the frontend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BackendCounters {
    pub frontend: FrontendKey,
    pub backend: Backend,
    pub connections: u64,
    pub open_connections: u64,
}

/// One way of carrying service traffic in the kernel.
///
/// Making or dropping a value changes nothing in the kernel, and cannot fail: traffic flows while the proxy is down,
/// and the proxy holds a value for every mode. Calls block, and act on the network namespace of the calling thread.
/// Only `apply` and `is_intact` need a `sync` before them; the rest also work on what an earlier process left.
///
/// # A live switch
///
/// The proxy calls `sync` on the new dataplane, compares its `read` with the table, and calls `drain` on the old one.
/// In between, both hold the same table, so it does not matter which of them meets a new flow first: the packet then
/// has a backend's address, and is nothing to the other. After `drain` the new dataplane has precedence because the old
/// one passes on all that it does not already know. The proxy calls `cleanup` once `open_flows` is zero.
///
/// For this to break no connection, an *active* dataplane must pass on untouched (no translation, masquerade or
/// refusal) a TCP or SCTP packet that neither opens a connection nor belongs to one that it knows. A datagram has no
/// such mark, so the dataplane that meets it first may take its flow over. Nor may a new flow be made to look
/// like an open one that the other dataplane began: see `avoid_foreign_flows` and `avoid_open_sockets`.
pub trait Dataplane: Send {
    fn mode(&self) -> Mode;

    /// Fails with [`Error::Unavailable`](crate::Error::Unavailable) if this machine lacks what the mode needs. Changes
    /// nothing.
    fn probe(&mut self) -> Result<()>;

    /// Asks the kernel, cheaply. A mode that the machine lacks is absent.
    fn presence(&mut self) -> Result<Presence>;

    /// Makes the kernel hold exactly this and take new flows, from any state: absent, draining, damaged, or left by an
    /// earlier process. What is already right is not interrupted, and flows and affinity keep their backends.
    fn sync(&mut self, settings: &Settings, frontends: &Frontends) -> Result<Vec<Rejected>>;

    /// Carries out changes, at most one for a key, at a cost that depends on them alone. A new connection meets either
    /// the old or the new state of a frontend. After an error the caller's next call is `sync`.
    fn apply(&mut self, changes: &[Change]) -> Result<Vec<Rejected>>;

    /// Ends each UDP flow to a changed key whose backend that frontend no longer has, so that its next datagram is
    /// balanced afresh. Other flows stay. The caller does this after each `sync` and `apply`, on draining dataplanes
    /// too. A dataplane that checks the backend on every datagram has nothing to do while it is active.
    fn forget_stale_flows(&mut self, changes: &[Change]) -> Result<()>;

    /// Whether the hooks and tables that `sync` installed are still there. It is asked every second, so it must not
    /// read the whole state. The caller answers `false` with a `sync`.
    fn is_intact(&mut self) -> Result<bool>;

    /// True only if it is certain that no other program has changed anything since the last call or `sync`. That spares
    /// the caller its periodic `read`, which holds up changes.
    fn is_untouched(&mut self) -> bool {
        false
    }

    /// The table as the kernel has it, never from memory: equal to what was applied unless somebody changed it. Empty
    /// when absent or draining.
    fn read(&mut self) -> Result<Frontends>;

    /// The kernel's entries for one frontend, in the order that a packet meets them.
    fn entries(&mut self, key: &FrontendKey) -> Result<Vec<KernelEntry>>;

    /// Stops translating, masquerading and refusing new flows, and goes on carrying those that it has, including the
    /// peer name of sockets that it translated. The state outlives the process, until `sync` or `cleanup`.
    fn drain(&mut self) -> Result<()>;

    /// How many flows `cleanup` would break or change.
    fn open_flows(&mut self) -> Result<usize>;

    /// Keeps new flows off the source ports of those that other dataplanes masquerade now. A `sync` that makes this one
    /// active does so too, and the caller repeats it every second while any dataplane drains. A dataplane whose ports
    /// conntrack picks has nothing to do.
    fn avoid_foreign_flows(&mut self) -> Result<()> {
        Ok(())
    }

    /// Keeps new flows from looking like a connection that a socket of the node or of a pod has straight to a backend. The
    /// caller does this between the `sync` of this dataplane and the `drain` of one that translates at the socket.
    fn avoid_open_sockets(&mut self, _frontends: &Frontends) -> Result<()> {
        Ok(())
    }

    /// Removes all that is this dataplane's and nothing else. Succeeds when there is nothing.
    fn cleanup(&mut self) -> Result<()>;

    /// Empty in a mode that does not count.
    fn counters(&mut self) -> Result<Vec<BackendCounters>> {
        Ok(Vec::new())
    }

    /// Bytes of kernel memory, in a mode where the kernel tells.
    fn kernel_memory(&mut self) -> Result<Option<u64>> {
        Ok(None)
    }
}
