//! Routing a packet whose destination changed after the kernel had routed it.

use aya_ebpf::helpers::generated::bpf_fib_lookup;

use crate::layout::{Address, Clients};
use crate::maps::client_at;
use crate::packet::Packet;
use crate::skb::{LOOPBACK, Skb, Verdict};

#[derive(Default)]
pub struct Route {
    /// The node's address on this route.
    pub source: Address,
    link: u32,
    /// The link's MTU if the packet is too large for it, or zero.
    pub exceeded_mtu: u32,
}

/// The kernel's `bpf_fib_lookup`, without its unions. An IPv4 address is the first word of its field.
#[repr(C)]
#[derive(Default)]
struct Lookup {
    family: u8,
    protocol: u8,
    ports: [u16; 2],
    mtu: u16,
    link: u32,
    metric: u32,
    source: Address,
    destination: Address,
    link_layer: [u64; 2],
}

impl Route {
    #[inline(never)]
    pub fn find(&mut self, skb: Skb, destination: &Address) -> bool {
        const AF_INET: u8 = 2;
        const AF_INET6: u8 = 10;
        const SKIP_NEIGHBOUR: u32 = 1 << 2;
        const FIND_SOURCE: u32 = 1 << 4;
        const FRAGMENTATION_NEEDED: i64 = 8;
        if destination.is_loopback() || client_at(destination) == Clients::NODE {
            (self.source, self.link) = (*destination, LOOPBACK);
            return true;
        }
        let mut lookup = Lookup { family: AF_INET6, link: skb.link(), destination: *destination, ..Lookup::default() };
        if destination.is_v4() {
            (lookup.family, lookup.destination.head) = (AF_INET, destination.v4().into());
        }
        let (len, flags) = (size_of::<Lookup>() as i32, SKIP_NEIGHBOUR | FIND_SOURCE);
        // SAFETY: `Lookup` has the kernel's layout, and is plain integers.
        match unsafe { bpf_fib_lookup(skb.raw().cast(), (&raw mut lookup).cast(), len, flags) } {
            0 => {}
            FRAGMENTATION_NEEDED => self.exceeded_mtu = lookup.mtu.into(),
            _ => return false,
        }
        self.source =
            if lookup.family == AF_INET { Address::from_v4(lookup.source.head as u32) } else { lookup.source };
        self.link = lookup.link;
        true
    }

    /// The node's own packets go through loopback, where a source such as its own address is not taken for a forgery.
    #[inline(always)]
    pub fn send(&self, skb: Skb, packet: &Packet) -> Verdict {
        if self.link == LOOPBACK && skb.link() == LOOPBACK {
            Verdict::Next
        } else if packet.network == 0 && skb.add_link_header().is_none() {
            Verdict::Drop
        } else {
            skb.redirect(self.link)
        }
    }
}
