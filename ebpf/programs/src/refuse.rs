//! Turning a packet into the answer that refuses it.

use crate::checksum::Sum;
use crate::layout::TCP;
use crate::packet::{ICMP, ICMP6, Kind, Packet};
use crate::route::Route;
use crate::skb::{Skb, Verdict};
use crate::stage::arguments;

/// The start of the refused packet, enough for any transport header that its sender needs.
type Quote = [u64; 12];

const HOP_LIMIT: u32 = 64;

/// Says that the port is closed or, given an `mtu`, that the packet is too large.
#[inline(never)]
#[unsafe(no_mangle)]
pub extern "C" fn refuse(skb: Skb, packet: &Packet, mtu: u32) -> Verdict {
    arguments!(packet else Verdict::Drop);
    if matches!(packet.kind, Kind::Error | Kind::Continuation) || !packet.tuple.source.is_unicast() {
        return Verdict::Drop;
    }
    let made = if mtu == 0 && packet.tuple.protocol == TCP { reset(skb, packet) } else { error(skb, packet, mtu) };
    let mut route = Route::default();
    if made.is_some() && route.find(skb, &packet.tuple.source) { route.send(skb, packet) } else { Verdict::Drop }
}

/// A reset, because Linux ignores an ICMP error that comes while `connect` still holds the socket.
#[inline(never)]
fn reset(skb: Skb, packet: &Packet) -> Option<()> {
    const RST_ACK: u32 = 0x14;
    let tuple = &packet.tuple;
    let [_, sequence, acknowledged, control] = skb.load::<[u32; 4]>(packet.transport)?;
    let (next, reset) = (u32::from_be(sequence).wrapping_add(1).to_be(), control & 0xf0 | RST_ACK << 8);
    let ports = u32::from(tuple.destination_port) | u32::from(tuple.source_port) << 16;
    skb.store_balanced(packet.transport, &[ports, 0, next, reset])?;
    let removed = Sum::default().plus(sequence).plus(acknowledged).plus(control);
    skb.adjust_transport_checksum(packet.transport + 16, Sum::default().plus(next).plus(reset).minus(removed), 0)?;
    // Exchanging the addresses changes no sum.
    let (from, to) = (&tuple.destination, &tuple.source);
    if packet.is_v6 {
        skb.store_balanced(packet.network + 8, &[from.head, from.tail, to.head, to.tail])
    } else {
        skb.store_balanced(packet.network + 12, &[from.v4(), to.v4()])
    }
}

#[inline(never)]
fn error(skb: Skb, packet: &Packet, mtu: u32) -> Option<()> {
    let mut quote = Quote::default();
    let quoted = (packet.end.min(skb.len()) - packet.network).min(size_of::<Quote>() as u32);
    skb.load_part(packet.network, &mut quote, quoted)?;
    let (from, to, len) = (&packet.tuple.destination, &packet.tuple.source, 8 + quoted);
    let at = packet.network + if packet.is_v6 { 40 } else { 20 };
    skb.resize(at + len)?;
    skb.store_part(at + 8, &quote, quoted)?;

    let mut sum = quote.iter().fold(Sum::default(), |sum, &long| sum.plus_long(long)).plus(mtu.to_be());
    let type_and_code = if packet.is_v6 {
        let first = 6 << 60 | u64::from(len << 16 | u32::from(ICMP6) << 8 | HOP_LIMIT);
        skb.store(packet.network, &[first.to_be(), from.head, from.tail, to.head, to.tail])?;
        sum = sum.plus_address(from).plus_address(to).plus((len + u32::from(ICMP6)).to_be());
        if mtu == 0 { [1, 4] } else { [2, 0] }
    } else {
        let (first, third) = (0x4500_0014 + len, HOP_LIMIT << 24 | u32::from(ICMP) << 16);
        let mut header = [first.to_be(), 0, third.to_be(), from.v4(), to.v4()];
        header[2] |= u32::from(header.iter().fold(Sum::default(), |sum, &word| sum.plus(word)).checksum()) << 16;
        skb.store(packet.network, &header)?;
        if mtu == 0 { [3, 3] } else { [3, 4] }
    };
    let first = u32::from(u16::from_ne_bytes(type_and_code));
    skb.store(at, &[first | u32::from(sum.plus(first).checksum()) << 16, mtu.to_be()])
}
