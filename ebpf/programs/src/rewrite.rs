//! Giving a packet other addresses and ports, with its checksums kept right.

use aya_ebpf::bindings::{BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR};

use crate::checksum::{Sum, crc_change};
use crate::layout::{SCTP, TCP, Tuple, UDP};
use crate::packet::{ICMP, ICMP6, Kind, Packet};
use crate::skb::Skb;
use crate::stage::arguments;

#[inline(never)]
#[unsafe(no_mangle)]
pub extern "C" fn rewrite(skb: Skb, packet: &Packet, to: &Tuple) -> bool {
    arguments!(packet, to else false);
    rewrite_headers(skb, packet, to).is_some()
}

#[inline(always)]
fn rewrite_headers(skb: Skb, packet: &Packet, to: &Tuple) -> Option<()> {
    let from = &packet.tuple;
    let sum = |tuple: &Tuple| Sum::default().plus_address(&tuple.source).plus_address(&tuple.destination);
    let moved = sum(to).minus(sum(from));
    if packet.is_v6 {
        skb.store(packet.network + 8, &[to.source.head, to.source.tail, to.destination.head, to.destination.tail])?;
    } else {
        skb.store_balanced(packet.network + 12, &[to.source.v4(), to.destination.v4()])?;
        skb.adjust_ip_checksum(packet.network + 10, moved)?;
    }
    match packet.kind {
        Kind::Continuation => return Some(()),
        Kind::Ports => skb.store_balanced(packet.transport, &ports(to))?,
        // One of the two is zero.
        Kind::Echo => skb.store_balanced(packet.transport + 4, &(to.source_port | to.destination_port))?,
        Kind::Error | Kind::Portless => {}
    }
    let (offset, flags) = match from.protocol {
        TCP => (16, 0),
        // Zero means that there is no checksum.
        UDP => (6, BPF_F_MARK_MANGLED_0),
        ICMP | ICMP6 if packet.kind != Kind::Portless => (2, 0),
        _ => return Some(()),
    };
    let at = packet.transport + offset;
    // A quoted header may stop short of its checksum.
    if at + 2 > skb.len() {
        return Some(());
    }
    if from.protocol != ICMP {
        skb.adjust_transport_checksum(at, moved, flags | BPF_F_PSEUDO_HDR)?;
    }
    skb.adjust_transport_checksum(at, Sum::default().plus(ports(to)).minus(Sum::default().plus(ports(from))), flags)
}

/// SCTP's checksum covers the ports and not the addresses.
#[inline(always)]
pub fn rewrite_crc(skb: Skb, packet: &Packet, to: &Tuple) -> Option<()> {
    if packet.tuple.protocol != SCTP || packet.kind != Kind::Ports {
        return Some(());
    }
    let crc = skb.load::<u32>(packet.transport + 8)?;
    // Zero until the network card computes it.
    if crc == 0 {
        return Some(());
    }
    let change = crc_change(ports(&packet.tuple) ^ ports(to), packet.end.wrapping_sub(packet.transport));
    skb.store(packet.transport + 8, &(crc ^ change))
}

#[inline(always)]
fn ports(tuple: &Tuple) -> u32 {
    u32::from(tuple.source_port) | u32::from(tuple.destination_port) << 16
}
