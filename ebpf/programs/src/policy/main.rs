//! The kernel half of NetworkPolicy: one netfilter program, in an object of its own.
//!
//! It runs where the node forwards, receives and sends a packet. In every proxy mode that is after a service's address
//! has become a backend's and before a source is masqueraded, so both directions show the two real ends. The kernel has
//! also put fragments together by then. [`connection`] lets through what belongs to a known connection, and has
//! [`rules`] judge the rest.

#![no_std]
#![no_main]

mod connection;
mod kernel;
#[allow(dead_code, reason = "most of it is for the dataplane")]
#[path = "../../../src/layout.rs"]
mod layout;
mod maps;
#[path = "../packet.rs"]
mod packet;
#[allow(dead_code, reason = "some of it is for the proxy")]
#[path = "../../../src/policy.rs"]
mod policy;
mod rules;
mod skb;
#[path = "../stage.rs"]
mod stage;

use crate::kernel::View;
use crate::packet::{ICMP6, Kind, Packet, read_packet};
use crate::skb::{Context, Skb};

const DROP: i32 = 0;
const ACCEPT: i32 = 1;

/// The ELF parser knows no section for netfilter programs. The loader gives this one its real type.
#[unsafe(link_section = "classifier")]
#[unsafe(no_mangle)]
extern "C" fn filter(context: &Context) -> i32 {
    let mut view = View::EMPTY;
    if context.open(&mut view).is_some_and(|skb| passes(context, skb)) { ACCEPT } else { DROP }
}

#[inline(always)]
fn passes(context: &Context, skb: Skb) -> bool {
    let mut packet = Packet { is_v6: context.is_v6(), ..Packet::default() };
    if !read_packet(skb, &mut packet) {
        // On the wire a mapped address is a forgery. Anything else is judged by as much as could be read.
        if packet.is_v6 && (packet.tuple.source.is_v4() || packet.tuple.destination.is_v4()) {
            return false;
        }
        if is_neighbour_discovery(skb, &packet) {
            return true;
        }
    }
    if packet.kind == Kind::Error && connection::is_quoted_in(skb, &packet) {
        return true;
    }
    connection::passes(&packet, context.passage())
}

/// IPv6's counterpart of ARP. Its hop limit shows that it has not been routed.
#[inline(always)]
fn is_neighbour_discovery(skb: Skb, packet: &Packet) -> bool {
    const HOP_LIMIT: u32 = 7;
    packet.is_v6
        && packet.tuple.protocol == ICMP6
        && skb.load::<u8>(HOP_LIMIT) == Some(255)
        && matches!(skb.load::<u8>(packet.transport), Some(133..=137))
}

/// The kernel keeps its own functions for programs under a licence compatible with its own.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// The verifier rejects a program that can get here.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
