//! What a policy has the filter hold: some of it by itself, and the rest on account of one pod each.

use std::net::IpAddr;

use keelson_dataplane::{FrontendKey, Protocol};
use keelson_dataplane_ebpf::filter::{Grant, RuleId};

use crate::pod::{DNS_PORT, Pod};
use crate::policy::{Direction, Member, Peer, Policy, Port, Rule};

pub(super) fn fixed(policy: &Policy) -> Vec<(RuleId, Grant)> {
    let mut grants = Vec::new();
    for rule in &policy.rules {
        let blocks = rule.peers.iter().filter_map(|peer| match peer {
            Peer::Block(block) => Some(Grant::Peer(*block)),
            Peer::Pods { .. } => None,
        });
        let ports = rule.ports.iter().filter_map(|port| match *port {
            Port::Any => Some(Grant::AnyPort),
            Port::Range { protocol, first, last } => Some(Grant::Ports { protocol, first, last }),
            Port::Named { .. } => None,
        });
        grants.extend(blocks.chain(ports).map(|grant| (rule.id, grant)));
    }
    grants
}

/// `is_subject` says whether the policy selects the pod, and the pod is on this node.
pub(super) fn for_pod(policy: &Policy, member: Member<'_>, is_subject: bool) -> Vec<(RuleId, Grant)> {
    let mut grants = Vec::new();
    for rule in &policy.rules {
        let is_peer = rule.selects(member);
        for &ip in &member.pod.ips {
            grants.extend(is_peer.then_some((rule.id, Grant::Peer(ip.into()))));
            let is_destination = match rule.direction {
                Direction::Ingress => is_subject,
                Direction::Egress => is_peer || rule.has_block_around(ip),
            };
            if is_destination {
                grants.extend(named_ports(rule, member.pod, ip).map(|port| (rule.id, Grant::PortAt(port))));
            }
        }
    }
    grants
}

fn named_ports(rule: &Rule, pod: &Pod, ip: IpAddr) -> impl Iterator<Item = FrontendKey> {
    let names = rule.ports.iter().filter_map(|port| match port {
        Port::Named { protocol, name } => Some((&**name, *protocol)),
        _ => None,
    });
    names.flat_map(move |(name, protocol)| {
        pod.ports_named(name, protocol).map(move |port| FrontendKey { ip, port, protocol })
    })
}

pub(super) fn for_dns(policy: &Policy, stand_in: Member<'_>) -> Vec<(RuleId, Grant)> {
    let of_rule = |rule: &Rule| Vec::from_iter(dns_endpoints(rule, stand_in).map(|it| (rule.id, Grant::Endpoint(it))));
    policy.rules.iter().flat_map(of_rule).collect()
}

/// The host of a DNS server that is no pod has other ports, which a rule about DNS pods must not open.
pub(super) fn dns_endpoints(rule: &Rule, stand_in: Member<'_>) -> impl Iterator<Item = FrontendKey> {
    let applies = rule.direction == Direction::Egress && rule.selects(stand_in);
    let at = |&ip: &IpAddr| [Protocol::Udp, Protocol::Tcp].map(|protocol| FrontendKey { ip, port: DNS_PORT, protocol });
    stand_in.pod.ips.iter().flat_map(at).filter(move |it| applies && rule.has_port(it, Some(stand_in.pod)))
}
