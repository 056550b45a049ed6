//! Giving all fragments of a datagram the translation of the first, which alone has the ports.
//!
//! A fragment that overtakes the first goes on unchanged, since it may be none of ours, and a copy is held. If the
//! first then gets other addresses, the copies are sent after it. The strays time out wherever they land.

use crate::layout::{Flow, Phase, Tuple};
use crate::maps::{DATAGRAMS, HELD, SECOND, count, find, now};
use crate::packet::Packet;
use crate::skb::Skb;
use crate::stage::arguments;

/// Enough for the largest datagram on an ordinary link.
pub const HELD_FRAGMENTS: usize = 64;

/// After this, an identification is taken to name another datagram.
const LIFETIME: u64 = 5 * SECOND;

#[repr(C)]
pub struct Held {
    datagram: Tuple,
    /// The time of the datagram's first early fragment, which tells it from an older one of the same name.
    since: u64,
    len: u32,
    bytes: [u8; 9216],
}

#[inline(always)]
fn datagram(packet: &Packet) -> Tuple {
    Tuple {
        source_port: packet.datagram as u16,
        destination_port: (packet.datagram >> 16) as u16,
        // Only the first fragment of IPv6 is sure to name the protocol.
        protocol: if packet.is_v6 { 0 } else { packet.tuple.protocol },
        ..packet.tuple
    }
}

/// Copies out the translation of a later fragment, or holds a copy of it until that is known.
#[inline(never)]
#[unsafe(no_mangle)]
pub extern "C" fn follow_fragment(skb: Skb, packet: &Packet, found: &mut Flow) -> bool {
    arguments!(packet, found else false);
    let key = datagram(packet);
    found.seen = now();
    match find(&DATAGRAMS, &key).filter(|known| found.seen <= known.seen + LIFETIME) {
        Some(known) => *found = *known,
        None => drop(DATAGRAMS.insert(&key, &*found, 0)),
    }
    if found.phase != Phase::SILENT {
        return true;
    }
    let index = count(|totals| &mut totals.fragments_held, 1) % HELD_FRAGMENTS as u64;
    if let Some(held) = find(&HELD, &(index as u32)) {
        (held.datagram, held.since, held.len) = (key, found.seen, skb.len() - packet.network);
        if skb.load_part(packet.network, &mut held.bytes, held.len).is_none() {
            held.len = 0;
        }
    }
    false
}

/// Records the translation of a first fragment. Returns true if it has sent the packet on, and used up its buffer to
/// send the fragments that came early.
#[inline(never)]
#[unsafe(no_mangle)]
pub extern "C" fn lead_fragments(skb: Skb, packet: &Packet, flow: &mut Flow) -> bool {
    arguments!(packet, flow else false);
    let key = datagram(packet);
    let waiting = find(&DATAGRAMS, &key).filter(|known| known.phase == Phase::SILENT).map_or(0, |known| known.seen);
    (flow.seen, flow.phase) = (now(), Phase::OPEN);
    let moves = flow.to.source != key.source || flow.to.destination != key.destination;
    if DATAGRAMS.insert(&key, &*flow, 0).is_err() || !moves || waiting == 0 || flow.seen > waiting + LIFETIME {
        return false;
    }
    // Each comes through this hook again, and now finds its translation.
    skb.repeat(key.hook);
    for index in 0..HELD_FRAGMENTS as u32 {
        send_held(skb, packet.network, &key, waiting, index);
    }
    true
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn send_held(skb: Skb, network: u32, datagram: &Tuple, since: u64, index: u32) -> bool {
    arguments!(datagram else false);
    let Some(held) = find(&HELD, &index).filter(|held| held.since == since && held.datagram == *datagram) else {
        return false;
    };
    let len = core::mem::take(&mut held.len);
    let restored = skb.resize(network + len).and_then(|()| skb.store_part(network, &held.bytes, len)).is_some();
    if restored {
        skb.repeat(datagram.hook);
    }
    restored
}
