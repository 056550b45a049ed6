//! The keys and values of the policy filter's maps, under the same rules as those of the dataplane. The filter has maps
//! of its own, and so a layout version of its own.

use crate::layout::{Address, Endpoint};

pub const LAYOUT_VERSION: u32 = 1;

/// For one pod in one direction. A power of two, so that the verifier sees an index bounded by a mask.
pub const MOST_RULES: usize = 128;

/// The program calls these as if they were helpers. The loader puts their real numbers in, which differ from kernel to
/// kernel.
#[derive(Clone, Copy, Debug)]
pub enum KernelFunction {
    OpenPacket = 0x6b00,
    BeginLoop,
    NextTurn,
    EndLoop,
}

impl KernelFunction {
    pub const ALL: [(Self, &str); 4] = [
        (Self::OpenPacket, "bpf_dynptr_from_skb"),
        (Self::BeginLoop, "bpf_iter_num_new"),
        (Self::NextTurn, "bpf_iter_num_next"),
        (Self::EndLoop, "bpf_iter_num_destroy"),
    ];
}

/// The value of the prefix map `subjects`, which holds the node's pods and, beneath them, its pod ranges.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Subject {
    pub ingress: Rules,
    pub egress: Rules,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rules {
    /// Zero if every connection may pass. Otherwise one of the rules must allow it.
    pub is_isolated: u32,
    pub len: u32,
    pub ids: [u64; MOST_RULES],
}

impl Default for Rules {
    fn default() -> Self {
        Self { is_isolated: 0, len: 0, ids: [0; MOST_RULES] }
    }
}

/// The key of the prefix map `grants`. An entry only ever allows, so one that is missing fails closed.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Grant {
    /// Counts from `kind` on.
    pub bits: u32,
    pub kind: u32,
    pub rule: u64,
    pub address: Address,
    pub protocol: u16,
    pub port: u16,
    reserved: u32,
}

impl Grant {
    /// The other end of a connection. With a kind for each family, no IPv6 prefix covers the mapped addresses.
    const PEER_V4: u32 = 0;
    const PEER_V6: u32 = 1;
    /// A destination port, on one address or, with the zero address, on any.
    const PORT: u32 = 2;
    /// A destination that is allowed outright.
    const ENDPOINT: u32 = 3;

    const FIXED_BITS: u32 = 8 * (4 + 8);

    pub fn peer(rule: u64, address: Address, is_v4: bool, bits: u32) -> Self {
        let kind = if is_v4 { Self::PEER_V4 } else { Self::PEER_V6 };
        Self { bits: Self::FIXED_BITS + bits, kind, rule, address, ..Self::default() }
    }

    /// `bits` counts within the 16 of the protocol and the 16 of the port.
    pub fn ports(rule: u64, first: &Endpoint, bits: u32) -> Self {
        let Endpoint { address, protocol, port, .. } = *first;
        Self { bits: Self::FIXED_BITS + 128 + bits, kind: Self::PORT, rule, address, protocol, port, reserved: 0 }
    }

    pub fn endpoint(rule: u64, endpoint: &Endpoint) -> Self {
        Self { kind: Self::ENDPOINT, ..Self::ports(rule, endpoint, 32) }
    }
}

/// The value of the map `connections`, whose key is the tuple of the side that opened.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Connection {
    /// Nanoseconds on the monotonic clock.
    pub seen: u64,
    /// The value of the map `epoch` when it was allowed. Under another, it is judged again.
    pub epoch: u32,
    /// Whether the node opened it, which no policy can forbid.
    pub is_the_nodes: u32,
}
