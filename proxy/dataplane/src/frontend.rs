//! What a dataplane is told to carry out.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const ALL: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(ip: IpAddr) -> Self {
        if ip.is_ipv4() { Self::V4 } else { Self::V6 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "UPPERCASE")]
pub enum Protocol {
    Tcp,
    Udp,
    Sctp,
}

impl Protocol {
    pub const ALL: [Self; 3] = [Self::Tcp, Self::Udp, Self::Sctp];

    /// The number in the IP header.
    pub fn number(self) -> u8 {
        match self {
            Self::Tcp => 6,
            Self::Udp => 17,
            Self::Sctp => 132,
        }
    }

    pub fn from_number(number: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|protocol| protocol.number() == number)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
            Self::Sctp => "sctp",
        }
    }

    /// Accepts either case.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|protocol| protocol.name().eq_ignore_ascii_case(name))
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// What a client dials.
///
/// The address is always concrete: the model turns a node port or a host port into one frontend for each of the node's
/// addresses. It may therefore be an address of the node, whose other traffic must pass untouched, including replies
/// to a connection that left from this very port. A loopback address serves the node's own processes only.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FrontendKey {
    pub ip: IpAddr,
    pub port: u16,
    pub protocol: Protocol,
}

impl FrontendKey {
    pub fn new(address: SocketAddr, protocol: Protocol) -> Self {
        Self { ip: address.ip(), port: address.port(), protocol }
    }

    pub fn address(&self) -> SocketAddr {
        SocketAddr::new(self.ip, self.port)
    }

    pub fn family(&self) -> Family {
        Family::of(self.ip)
    }
}

impl fmt::Display for FrontendKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.address(), self.protocol)
    }
}

/// Where a connection ends up: a pod or a host, on any node, in the family of its frontend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Backend {
    pub ip: IpAddr,
    pub port: u16,
}

impl Backend {
    pub fn address(&self) -> SocketAddr {
        SocketAddr::new(self.ip, self.port)
    }
}

impl From<SocketAddr> for Backend {
    fn from(address: SocketAddr) -> Self {
        Self { ip: address.ip(), port: address.port() }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address().fmt(f)
    }
}

/// Who opens a connection, as seen from this node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Client {
    /// A process in the node's own network namespace.
    Node,
    /// Any other source within [`Settings::cluster_cidrs`](crate::Settings::cluster_cidrs).
    Pod,
    /// Everyone else.
    Outside,
}

/// What happens to a new connection.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Target {
    /// It goes to one of these. Never empty, sorted, and without repeats: build it with [`Target::backends_or`].
    Backends(Arc<[Backend]>),
    /// It fails at once: by a reset, an ICMP port unreachable, or an error from `connect`.
    Refuse,
    /// Its packets vanish, so that a load balancer's client tries again and may reach another node. A dataplane that
    /// acts at the socket may fail the call instead.
    Drop,
}

impl Target {
    pub fn backends_or(backends: impl IntoIterator<Item = Backend>, when_empty: Self) -> Self {
        let mut backends: Vec<_> = backends.into_iter().collect();
        backends.sort_unstable();
        backends.dedup();
        if backends.is_empty() { when_empty } else { Self::Backends(backends.into()) }
    }

    pub fn backends(&self) -> &[Backend] {
        match self {
            Self::Backends(backends) => backends,
            Self::Refuse | Self::Drop => &[],
        }
    }
}

/// Whose source address becomes the node's, so that replies come back through this node.
///
/// A backend that is sent its own connection (hairpin) is masqueraded whatever this says. A connection translated at
/// its socket needs no reply to come back, and keeps its source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Masquerade {
    /// Only the node's own processes, whose source may be an address that the backend cannot answer: host ports, and
    /// external addresses under the Local traffic policy.
    Node,
    /// The node and outside clients: cluster addresses.
    NonPod,
    /// Everyone: external addresses under the Cluster traffic policy, and `--masquerade-all`.
    Always,
}

impl Masquerade {
    pub const ALL: [Self; 3] = [Self::Node, Self::NonPod, Self::Always];

    pub fn applies_to(self, client: Client) -> bool {
        match self {
            Self::Node => client == Client::Node,
            Self::NonPod => client != Client::Pod,
            Self::Always => true,
        }
    }
}

/// How one backend is picked among several.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Balancing {
    /// Evenly. IPVS uses its configured scheduler.
    #[default]
    Random,
    /// By a consistent hash of the flow, alike on every node.
    Maglev,
    LeastConnections,
}

/// How new connections to one [`FrontendKey`] are treated. An open TCP or SCTP connection keeps its backend whatever
/// becomes of its frontend.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Frontend {
    /// For [`Client::Node`] and [`Client::Pod`].
    pub internal: Target,
    /// For [`Client::Outside`]. Mostly equal to `internal`.
    pub external: Target,
    pub masquerade: Masquerade,
    /// When set, a client of any kind whose source is in none of these is dropped, before all else. They are of the
    /// frontend's family, sorted and aggregated ([`IpNet::aggregate`]). An empty list admits nobody.
    pub source_ranges: Option<Vec<IpNet>>,
    /// When set, a client address returns to its last backend, if it connected within this many seconds and that
    /// backend is still in its target. Otherwise it gets a new backend and sticks to that.
    pub affinity_seconds: Option<u32>,
    pub balancing: Balancing,
}

impl Frontend {
    /// A plain cluster address: the same target for everyone.
    pub fn new(target: Target) -> Self {
        Self {
            internal: target.clone(),
            external: target,
            masquerade: Masquerade::NonPod,
            source_ranges: None,
            affinity_seconds: None,
            balancing: Balancing::Random,
        }
    }

    pub fn target(&self, client: Client) -> &Target {
        match client {
            Client::Node | Client::Pod => &self.internal,
            Client::Outside => &self.external,
        }
    }

    pub fn admits(&self, source: IpAddr) -> bool {
        self.source_ranges.as_ref().is_none_or(|ranges| ranges.iter().any(|range| range.contains(&source)))
    }

    /// Whether either target holds `backend`.
    pub fn has_backend(&self, backend: &Backend) -> bool {
        [&self.internal, &self.external].iter().any(|target| target.backends().binary_search(backend).is_ok())
    }

    /// The backends of both targets. One that is in both comes twice.
    pub fn backends(&self) -> impl Iterator<Item = &Backend> {
        self.internal.backends().iter().chain(self.external.backends())
    }
}

/// All that a dataplane carries.
pub type Frontends = BTreeMap<FrontendKey, Frontend>;

/// The new state of one key, whatever it was before.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    pub key: FrontendKey,
    /// `None` removes the frontend.
    pub frontend: Option<Frontend>,
}

/// The changes that turn `old` into `new`, removals first so that they make room.
pub fn diff(old: &Frontends, new: &Frontends) -> Vec<Change> {
    let removed = old.keys().filter(|key| !new.contains_key(key)).map(|&key| Change { key, frontend: None });
    let set = new.iter().filter(|(key, frontend)| old.get(key) != Some(frontend));
    removed.chain(set.map(|(&key, frontend)| Change { key, frontend: Some(frontend.clone()) })).collect()
}
