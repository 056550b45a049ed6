//! Remembering the connections of the node's pods, so that their answers pass and their rules are read only once.

use aya_ebpf::helpers::generated::bpf_ktime_get_ns;

use crate::layout::{Phase, SCTP, TCP, Tuple};
use crate::maps::{CONNECTIONS, connection, epoch};
use crate::packet::{Kind, Packet, read_packet};
use crate::policy::Connection;
use crate::rules::{Side, Verdict, verdict};
use crate::skb::{Passage, Skb};

const SECOND: u64 = 1_000_000_000;

#[inline(always)]
pub fn passes(packet: &Packet, passage: Passage) -> bool {
    // SAFETY: the helper takes nothing.
    let now = unsafe { bpf_ktime_get_ns() };
    // The epoch is read before the rules, so that a verdict is never taken for newer than it is.
    let fresh = Connection { seen: now, epoch: epoch(), is_the_nodes: (passage == Passage::Sent).into() };
    let mut opener = packet.tuple;
    // What begins a connection is always judged, so the remains of an earlier one give it nothing.
    let begins = packet.phase == Phase::OPENING || packet.kind == Kind::Echo && packet.opens;
    if !begins && let Some(known) = recall(&mut opener, now) {
        if known.epoch == fresh.epoch || known.is_the_nodes != 0 {
            known.seen = now;
            return true;
        }
        // The pod's next packet has it judged again.
        if passage == Passage::Sent {
            return true;
        }
    }
    judge(&opener, &fresh, passage == Passage::Received)
}

/// Turns `tuple` round if it is an answer.
#[inline(always)]
fn recall(tuple: &mut Tuple, now: u64) -> Option<&'static mut Connection> {
    let patience = if matches!(tuple.protocol, TCP | SCTP) { 24 * 60 * 60 * SECOND } else { 120 * SECOND };
    let live = |opener: &Tuple| connection(opener).filter(|known| now <= known.seen + patience);
    live(tuple).or_else(|| {
        let reversed = tuple.reversed();
        live(&reversed).inspect(|_| *tuple = reversed)
    })
}

#[inline(never)]
fn judge(opener: &Tuple, fresh: &Connection, ends_here: bool) -> bool {
    let egress = verdict(opener, Side::Sender);
    // The node has an address of its own within its pod range.
    let ingress = if ends_here { Verdict::NoPod } else { verdict(opener, Side::Receiver) };
    let strictest = egress.max(ingress);
    if strictest == Verdict::NoPod {
        return true;
    }
    if strictest == Verdict::Allowed || fresh.is_the_nodes != 0 || opener.source == opener.destination {
        // The map makes room by itself. Should it fail all the same, the opener's next packet tries again.
        let _ = CONNECTIONS.insert(opener, fresh, 0);
        true
    } else {
        let _ = CONNECTIONS.remove(opener);
        false
    }
}

/// Whether an ICMP error is on its way to the sender of a packet that passed.
#[inline(never)]
pub fn is_quoted_in(skb: Skb, error: &Packet) -> bool {
    let mut quote = Packet { network: error.transport + 8, is_v6: error.is_v6, ..Packet::default() };
    read_packet(skb, &mut quote)
        && quote.tuple.source == error.tuple.destination
        && (connection(&quote.tuple).is_some() || connection(&quote.tuple.reversed()).is_some())
}
