//! The keys and values of every map. This file is compiled into both the programs and the proxy.
//!
//! Each type is plain integers without hidden padding, so any bytes are a valid value and equal keys hash alike. Ports
//! are in network order. Any change here needs a new [`LAYOUT_VERSION`], because pinned maps outlive a release.

pub const LAYOUT_VERSION: u32 = 1;

pub const TCP: u16 = 6;
pub const UDP: u16 = 17;
pub const SCTP: u16 = 132;

/// The sixteen bytes of an IPv6 address as they lie in memory. IPv4 addresses are in their mapped form.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Address {
    pub head: u64,
    pub tail: u64,
}

impl Address {
    const MAPPED: u32 = 0xffff_0000;

    /// `raw` is the four bytes as they lie in a packet.
    pub fn from_v4(raw: u32) -> Self {
        Self { head: 0, tail: u64::from(raw) << 32 | u64::from(Self::MAPPED) }
    }

    pub fn v4(&self) -> u32 {
        (self.tail >> 32) as u32
    }

    pub fn is_v4(&self) -> bool {
        self.head == 0 && self.tail as u32 == Self::MAPPED
    }

    pub fn is_loopback(&self) -> bool {
        if self.is_v4() { self.v4() as u8 == 127 } else { self.head == 0 && self.tail == 1 << 56 }
    }

    pub fn is_unicast(&self) -> bool {
        if self.is_v4() { (self.v4() as u8) < 224 } else { self.head as u8 != 0xff }
    }
}

/// A frontend or a backend.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Endpoint {
    pub address: Address,
    pub port: u16,
    pub protocol: u16,
    reserved: u32,
}

impl Endpoint {
    pub fn new(address: Address, port: u16, protocol: u16) -> Self {
        Self { address, port, protocol, reserved: 0 }
    }
}

/// The one value of the map `node`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Node {
    /// The cookie of the node's network namespace.
    pub namespace: u64,
    /// Zero until every hook is attached, and again while draining: known flows go on, and new ones are passed by.
    pub active: u32,
    pub masquerade_egress: u32,
}

/// The one value of the map `totals`, which only the programs write.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    /// Open sockets that were translated at `connect`.
    pub sockets: u64,
    /// Entries ever made in `flows` and `affinity`, so that an idle node need not scan them.
    pub entries_made: u64,
    /// Flows that found no room in `flows`, or no free source port.
    pub flows_lost: u64,
    pub fragments_held: u64,
}

/// A kind of client as one bit, or a set of kinds. The value of the map `clients`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Clients(pub u32);

impl Clients {
    pub const NODE: Self = Self(1);
    pub const POD: Self = Self(2);
    pub const OUTSIDE: Self = Self(4);

    pub fn contains(self, client: Self) -> bool {
        self.0 & client.0 != 0
    }
}

/// A run of a frontend's slots.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pool {
    pub first: u32,
    pub len: u32,
    /// Whether an empty pool drops rather than refuses.
    pub drops: u32,
}

/// The value of the map `frontends`. Replacing it is the one step in which a frontend changes.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Service {
    /// Selects this state's entries in `slots` and `ranges`. The next state's are written beside them beforehand.
    pub generation: u32,
    pub internal: Pool,
    pub external: Pool,
    pub masquerade: Clients,
    pub affinity_seconds: u32,
    pub flags: u32,
}

impl Service {
    /// Only sources listed in `ranges` are admitted.
    pub const RESTRICTED: u32 = 1;
    pub const AFFINITY: u32 = 2;
    /// Each pool is a Maglev lookup table.
    pub const MAGLEV: u32 = 4;
    pub const LEAST_CONNECTIONS: u32 = 8;

    pub fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }
}

/// The key of the map `slots`, whose values are backends.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Slot {
    pub frontend: Endpoint,
    pub generation: u32,
    pub index: u32,
}

/// The key of the prefix map `ranges`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Range {
    /// Counts from `generation` on.
    pub bits: u32,
    pub generation: u32,
    pub frontend: Endpoint,
    pub source: Address,
}

impl Range {
    /// The bits that come before `source`.
    pub const FIXED_BITS: u32 = 8 * (4 + size_of::<Endpoint>() as u32);
}

/// The key of the prefix map `clients`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Prefix {
    /// Counts from `is_v4` on.
    pub bits: u32,
    /// Keeps a short IPv6 prefix from covering the mapped addresses.
    pub is_v4: u32,
    pub address: Address,
}

impl Prefix {
    pub fn new(address: Address, bits: u32) -> Self {
        Self { bits: 32 + bits, is_v4: address.is_v4().into(), address }
    }
}

/// The key of the map `members`, and what a translated socket remembers.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Pair {
    pub frontend: Endpoint,
    pub backend: Endpoint,
}

/// A backend of a frontend. It outlasts generations, so its presence says whether a flow or an affinity still holds.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Member {
    pub connections: u64,
    pub open: u64,
    pub serves: Clients,
    pub reserved: u32,
}

/// The key of the map `affinity`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Visitor {
    pub frontend: Endpoint,
    pub client: Address,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Visit {
    pub backend: Endpoint,
    /// Nanoseconds on the coarse monotonic clock, as all times here.
    pub seen: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Hook(pub u16);

impl Hook {
    pub const INGRESS: Self = Self(0);
    pub const EGRESS: Self = Self(1);
}

/// The key of the map `flows`: a packet as one hook sees it. It begins like the kernel's IPv6 `bpf_sock_tuple`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Tuple {
    pub source: Address,
    pub destination: Address,
    pub source_port: u16,
    pub destination_port: u16,
    pub protocol: u16,
    pub hook: Hook,
}

impl Tuple {
    /// The other direction at the same hook.
    pub fn reversed(&self) -> Self {
        Self {
            source: self.destination,
            destination: self.source,
            source_port: self.destination_port,
            destination_port: self.source_port,
            ..*self
        }
    }

    /// The answer to this packet, which crosses the same link the other way.
    pub fn reply(&self) -> Self {
        Self { hook: Hook(self.hook.0 ^ 1), ..self.reversed() }
    }

    pub fn sender(&self) -> Endpoint {
        Endpoint::new(self.source, self.source_port, self.protocol)
    }

    pub fn receiver(&self) -> Endpoint {
        Endpoint::new(self.destination, self.destination_port, self.protocol)
    }
}

/// How far one direction of a connection has come.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Phase(pub u16);

impl Phase {
    pub const SILENT: Self = Self(0);
    pub const OPENING: Self = Self(1);
    pub const OPEN: Self = Self(2);
    pub const FINISHED: Self = Self(3);
    pub const RESET: Self = Self(4);

    pub fn has_ended(self) -> bool {
        self.0 >= Self::FINISHED.0
    }
}

/// One direction of a translation. The other is found at `to.reply()`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flow {
    pub to: Tuple,
    pub seen: u64,
    pub flags: u32,
    pub phase: Phase,
    /// Whether this is among its member's open connections.
    pub counted: u16,
}

impl Flow {
    /// The direction of the answers.
    pub const REPLY: u32 = 1;
    /// Goes from a frontend to a backend.
    pub const SERVICE: u32 = 2;
    /// Is also to get the node's address, when it leaves.
    pub const MASQUERADE: u32 = 4;
    /// Was translated after the kernel had routed it, so the programs route it, both ways.
    pub const REROUTED: u32 = 8;

    pub fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }
}

/// The packet that the proxy gives to the program `expire`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Expiry {
    /// The kernel reads a link header here.
    pub zeros: [u64; 2],
    pub key: Tuple,
    /// The flow stays if it has carried a packet since.
    pub seen: u64,
}
