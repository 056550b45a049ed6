//! Deciding what becomes of the first packet of a flow.

use crate::balance::{self, Choice, Request};
use crate::flow::is_taken;
use crate::layout::{Clients, Endpoint, Flow, Hook, Pair, Tuple, UDP};
use crate::maps::{FLOWS, active_node, client_at, find};
use crate::route::Route;
use crate::skb::{LOOPBACK, Skb};
use crate::stage::arguments;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Plan {
    /// None of ours.
    Pass,
    Refuse,
    Drop,
    /// To a backend.
    Translate,
    /// From the node's address.
    Masquerade,
    /// Unchanged, but entered so that no other flow is mistaken for it. Where one would be, its source port changes.
    Watch,
}

/// `flow` comes as the packet's own tuple, and leaves as its translation.
#[inline(always)]
pub fn plan(skb: Skb, flow: &mut Flow, hook: Hook) -> Plan {
    if hook == Hook::INGRESS { arriving(skb, flow) } else { leaving(skb, flow) }
}

#[inline(always)]
fn arriving(skb: Skb, flow: &mut Flow) -> Plan {
    let tuple = &flow.to;
    // What arrives on loopback was dealt with as it left.
    if skb.link() == LOOPBACK || tuple.destination.is_loopback() {
        return Plan::Pass;
    }
    if has_frontend(tuple, Tuple::receiver) {
        return to_service(flow, remote_client(tuple).0);
    }
    // Without an entry, the pod's answer would look like a flow of its own, and be masqueraded.
    let enters_pod_network = || {
        client_at(&tuple.source) != Clients::POD
            && client_at(&tuple.destination) == Clients::POD
            && active_node().is_some()
    };
    if is_taken(tuple) || enters_pod_network() { Plan::Watch } else { Plan::Pass }
}

#[inline(always)]
fn leaving(skb: Skb, flow: &mut Flow) -> Plan {
    let tuple = &flow.to;
    let earlier = flags_from_ingress(tuple);
    if earlier & Flow::SERVICE == 0 && has_frontend(tuple, Tuple::receiver) {
        // From the node itself, or from a link that came up while the proxy was down.
        let client = if skb.is_local() { Clients::NODE } else { remote_client(tuple) };
        flow.flags = Flow::REROUTED;
        return match to_service(flow, client.0) {
            Plan::Translate if !take_node_address(skb, &mut flow.to) => Plan::Drop,
            plan => plan,
        };
    }
    if earlier & Flow::MASQUERADE != 0 || !skb.is_local() && is_pod_egress(tuple) {
        return if take_node_address(skb, &mut flow.to) { Plan::Masquerade } else { Plan::Drop };
    }
    // The answer to a datagram sent from a node port's number would look like a new flow to that service.
    let from_frontend = || tuple.protocol == UDP && skb.is_local() && has_frontend(tuple, Tuple::sender);
    if is_taken(tuple) || from_frontend() { Plan::Watch } else { Plan::Pass }
}

#[inline(always)]
fn has_frontend(tuple: &Tuple, side: fn(&Tuple) -> Endpoint) -> bool {
    balance::service_at(&side(tuple)).is_some()
}

/// A packet from another host or a pod is not the node's, whatever its source claims.
#[inline(always)]
fn remote_client(tuple: &Tuple) -> Clients {
    if client_at(&tuple.source) == Clients::POD { Clients::POD } else { Clients::OUTSIDE }
}

/// The flags of the flow that made this leaving packet when it arrived.
#[inline(never)]
fn flags_from_ingress(tuple: &Tuple) -> u32 {
    find(&FLOWS, &tuple.reversed()).filter(|flow| flow.has(Flow::REPLY)).map_or(0, |flow| flow.flags)
}

#[inline(always)]
fn is_pod_egress(tuple: &Tuple) -> bool {
    active_node().is_some_and(|node| node.masquerade_egress != 0)
        && tuple.destination.is_unicast()
        && client_at(&tuple.destination) != Clients::POD
        && client_at(&tuple.source) == Clients::POD
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn to_service(flow: &mut Flow, client: u32) -> Plan {
    arguments!(flow else Plan::Drop);
    let client = Clients(client);
    let tuple = &mut flow.to;
    let mut pair = Pair { frontend: tuple.receiver(), backend: Endpoint::default() };
    match balance::choose(&Request { source: tuple.source, client, hash: hash(tuple) }, &mut pair) {
        Choice::Refuse => return Plan::Refuse,
        Choice::Drop => return Plan::Drop,
        Choice::Backend => {}
    }
    (tuple.destination, tuple.destination_port) = (pair.backend.address, pair.backend.port);
    let hairpin = tuple.source == tuple.destination;
    if hairpin || balance::service_at(&pair.frontend).is_some_and(|service| service.masquerade.contains(client)) {
        flow.flags |= Flow::MASQUERADE;
    }
    flow.flags |= Flow::SERVICE;
    Plan::Translate
}

/// Depends on the client alone, so every node agrees on it.
#[inline(always)]
fn hash(tuple: &Tuple) -> u32 {
    let mix = |state: u64, word: u64| (state.rotate_left(32) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mix(mix(mix(0, tuple.source.head), tuple.source.tail), tuple.source_port.into()) >> 32) as u32
}

/// Sets the source that the node itself would use towards the destination.
#[inline(never)]
fn take_node_address(skb: Skb, tuple: &mut Tuple) -> bool {
    let mut route = Route::default();
    let found = route.find(skb, &tuple.destination);
    tuple.source = route.source;
    found
}
