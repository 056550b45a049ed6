//! The way of one packet through one hook.

use crate::flow::{enter_flow, follow_flow};
use crate::fragment::{follow_fragment, lead_fragments};
use crate::icmp::translate_quote;
use crate::layout::{Flow, Hook};
use crate::maps::{BARE_LINKS, find};
use crate::open::{self, Plan};
use crate::packet::{Kind, Packet, read_packet};
use crate::refuse::refuse;
use crate::rewrite::{rewrite, rewrite_crc};
use crate::route::Route;
use crate::skb::{ETHERNET_HEADER, Skb, Verdict};

const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;

#[inline(always)]
pub fn handle(skb: Skb, hook: Hook) -> Verdict {
    let ether_type = skb.ether_type();
    // A tagged packet also crosses its VLAN's own link.
    if skb.take_translated() || !matches!(ether_type, IPV4 | IPV6) || skb.has_vlan_tag() {
        return Verdict::Next;
    }
    let network = if find(&BARE_LINKS, &skb.link()).is_some() { 0 } else { ETHERNET_HEADER };
    let mut packet = Packet { network, is_v6: ether_type == IPV6, ..Packet::default() };
    packet.tuple.hook = hook;
    if !read_packet(skb, &mut packet) {
        return Verdict::Next;
    }

    let mut flow = Flow { to: packet.tuple, ..Flow::default() };
    let plan = decide(skb, &packet, &mut flow, hook);
    if packet.is_fragment && packet.kind != Kind::Continuation && lead_fragments(skb, &packet, &mut flow) {
        return Verdict::Drop;
    }
    let mut route = Route::default();
    match plan {
        Plan::Pass => return Verdict::Next,
        Plan::Drop => return Verdict::Drop,
        Plan::Refuse => {}
        _ if flow.has(Flow::REROUTED) && !route.find(skb, &flow.to.destination) => return Verdict::Drop,
        _ if route.exceeded_mtu == 0 => return carry(skb, &packet, &flow, &route),
        _ => {}
    }
    refuse(skb, &packet, route.exceeded_mtu)
}

/// Finds the packet's translation, or makes one.
#[inline(always)]
fn decide(skb: Skb, packet: &Packet, flow: &mut Flow, hook: Hook) -> Plan {
    let known = match packet.kind {
        Kind::Continuation => follow_fragment(skb, packet, flow),
        Kind::Error => translate_quote(skb, packet, flow),
        Kind::Ports | Kind::Echo | Kind::Portless => follow_flow(packet, flow),
    };
    if known {
        return Plan::Translate;
    }
    if !packet.opens {
        return Plan::Pass;
    }
    *flow = Flow { to: packet.tuple, ..Flow::default() };
    match open::plan(skb, flow, hook) {
        plan @ (Plan::Pass | Plan::Refuse | Plan::Drop) => plan,
        plan if enter_flow(skb, packet, flow, plan != Plan::Masquerade) => plan,
        // A full table is no reason to drop what is not ours.
        Plan::Watch => Plan::Pass,
        _ => Plan::Drop,
    }
}

#[inline(always)]
fn carry(skb: Skb, packet: &Packet, flow: &Flow, route: &Route) -> Verdict {
    if flow.to != packet.tuple && !(rewrite(skb, packet, &flow.to) && rewrite_crc(skb, packet, &flow.to).is_some()) {
        return Verdict::Drop;
    }
    if flow.has(Flow::REROUTED) { route.send(skb, packet) } else { Verdict::Next }
}
