//! The flow table: two entries for each translation, one for each direction.

use aya_ebpf::bindings::BPF_NOEXIST;

use crate::balance::{connection_closed, connection_opened};
use crate::layout::{Expiry, Flow, Hook, Pair, Phase, TCP, Tuple, UDP};
use crate::maps::{FLOWS, MEMBERS, count, find, now, random};
use crate::packet::{Kind, Packet};
use crate::skb::Skb;
use crate::stage::arguments;

/// Source ports come from below the node ports and the kernel's own ephemeral ones.
const PORTS: core::ops::Range<u32> = 1024..30000;
const ATTEMPTS: u32 = 12;

/// Copies out the translation of `packet`, if it has one that still holds.
#[inline(never)]
#[unsafe(no_mangle)]
pub extern "C" fn follow_flow(packet: &Packet, found: &mut Flow) -> bool {
    arguments!(packet, found else false);
    let Some(flow) = find(&FLOWS, &packet.tuple) else { return false };
    *found = *flow;
    if packet.opens && is_over(&packet.tuple, found) {
        forget(&packet.tuple);
        if found.flags & (Flow::MASQUERADE | Flow::REPLY | Flow::REROUTED) == Flow::MASQUERADE {
            found.to.hook = Hook::EGRESS;
            forget(&found.to);
        }
        return false;
    }
    flow.seen = now();
    // A finished direction still acknowledges, and a repeated SYN may come late. But a reset may have been forged or
    // out of window, so any later packet undoes it.
    let stays = matches!((found.phase, packet.phase), (Phase::FINISHED, Phase::OPEN) | (Phase::OPEN, Phase::OPENING));
    if !stays {
        flow.phase = packet.phase;
    }
    if packet.phase.has_ended() {
        uncount(&packet.tuple, flow);
    }
    true
}

/// Whether a packet that can open a flow is to open another. Every datagram can, so each checks its backend.
#[inline(always)]
fn is_over(key: &Tuple, flow: &Flow) -> bool {
    let to_backend = flow.has(Flow::SERVICE) && !flow.has(Flow::REPLY);
    flow.phase.has_ended() || to_backend && find(&MEMBERS, &pair(key, flow)).is_none()
}

/// Whether the answers to `tuple` would be taken for those of a flow in the table.
#[inline(never)]
pub fn is_taken(tuple: &Tuple) -> bool {
    find(&FLOWS, &tuple.reply()).is_some_and(|flow| flow.has(Flow::REPLY))
}

/// Enters both directions of a new flow, under a source port that makes its answers unlike any others. The port in
/// `flow` is tried first if `keep_port` is set.
#[inline(never)]
#[unsafe(no_mangle)]
pub extern "C" fn enter_flow(skb: Skb, packet: &Packet, flow: &mut Flow, keep_port: bool) -> bool {
    arguments!(packet, flow else false);
    (flow.seen, flow.phase) = (now(), packet.phase);
    let reply = Flow { to: packet.tuple.reply(), seen: flow.seen, flags: flow.flags | Flow::REPLY, ..Flow::default() };
    let mut key = flow.to.reply();
    if !reserve(skb, &mut key, &reply, keep_port, packet.kind != Kind::Portless) {
        count(|totals| &mut totals.flows_lost, 1);
        return false;
    }
    flow.to.source_port = key.destination_port;
    flow.counted = flow.has(Flow::SERVICE).into();
    if FLOWS.insert(&packet.tuple, &*flow, BPF_NOEXIST.into()).is_err() {
        let _ = FLOWS.remove(&key);
        // Another processor may have entered the same flow just now.
        let Some(winner) = find(&FLOWS, &packet.tuple) else {
            count(|totals| &mut totals.flows_lost, 1);
            return false;
        };
        *flow = *winner;
        return true;
    }
    count(|totals| &mut totals.entries_made, 1);
    if flow.counted != 0 {
        count_open(&packet.tuple, flow);
    }
    true
}

#[inline(always)]
fn reserve(skb: Skb, key: &mut Tuple, reply: &Flow, keep_port: bool, has_port: bool) -> bool {
    if (keep_port || !has_port) && FLOWS.insert(&*key, reply, BPF_NOEXIST.into()).is_ok() {
        return true;
    }
    if has_port {
        for _ in 0..ATTEMPTS {
            if reserve_random_port(skb, key, reply) {
                return true;
            }
        }
    }
    false
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn reserve_random_port(skb: Skb, key: &mut Tuple, reply: &Flow) -> bool {
    arguments!(key, reply else false);
    key.destination_port = ((PORTS.start + random() % (PORTS.end - PORTS.start)) as u16).to_be();
    // The node's own connections are not in the table.
    let in_use = matches!(key.protocol, TCP | UDP) && skb.has_socket_for(key);
    !in_use && FLOWS.insert(&*key, reply, BPF_NOEXIST.into()).is_ok()
}

#[inline(always)]
pub fn expire(expiry: &Expiry) {
    if find(&FLOWS, &expiry.key).is_some_and(|flow| flow.seen == expiry.seen) {
        forget(&expiry.key);
    }
}

/// Removes both directions, given either.
#[inline(never)]
fn forget(key: &Tuple) {
    let Some(flow) = find(&FLOWS, key) else { return };
    let other_key = flow.to.reply();
    uncount(key, flow);
    if let Some(other) = find(&FLOWS, &other_key)
        && other.to.reply() == *key
    {
        uncount(&other_key, other);
        let _ = FLOWS.remove(&other_key);
    }
    let _ = FLOWS.remove(key);
}

#[inline(never)]
fn count_open(key: &Tuple, flow: &Flow) {
    connection_opened(&pair(key, flow));
}

#[inline(never)]
fn uncount(key: &Tuple, flow: &mut Flow) {
    if flow.counted != 0 {
        flow.counted = 0;
        connection_closed(&pair(key, flow));
    }
}

#[inline(always)]
fn pair(key: &Tuple, flow: &Flow) -> Pair {
    Pair { frontend: key.receiver(), backend: flow.to.receiver() }
}
