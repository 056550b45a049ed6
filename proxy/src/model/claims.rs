//! The frontends that one service or pod asks for.

use std::net::IpAddr;

use ipnet::IpNet;
use jiff::Timestamp;
use keelson_dataplane::{Backend, Balancing, Family, Frontend, FrontendKey, Masquerade, Mode, Target};
use serde::{Deserialize, Serialize};

use super::objects::{Pod, Policy, Port, Service, Slice};
use super::selection::{self, Candidate, Place};
use super::{NodeFacts, NodePortAddresses, Options};

/// In the order of precedence, where two want one address: what the API server allocates comes before what anybody may
/// write into a manifest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Kind {
    ClusterIp,
    NodePort,
    HostPort,
    LoadBalancer,
    ExternalIp,
}

#[derive(Debug)]
pub(super) struct Claim {
    pub(super) key: FrontendKey,
    pub(super) kind: Kind,
    pub(super) created: Option<Timestamp>,
    pub(super) frontend: Frontend,
}

/// All that a frontend depends on besides its own objects.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Context {
    pub(super) node_name: String,
    pub(super) options: Options,
    pub(super) node: NodeFacts,
    pub(super) addresses: Vec<IpAddr>,
    pub(super) mode: Mode,
}

impl Context {
    pub(super) fn place(&self) -> Place<'_> {
        Place { node: &self.node_name, zone: self.node.zone.as_deref() }
    }

    pub(super) fn serves_node_ports(&self, ip: &IpAddr) -> bool {
        match &self.options.node_port_addresses {
            NodePortAddresses::All => true,
            NodePortAddresses::Primary => self.node.primary_ips.contains(ip),
            NodePortAddresses::Within(ranges) => ranges.iter().any(|range| range.contains(ip)),
        }
    }

    pub(super) fn candidates<'a>(&self, slices: &[&'a Slice], port: &Port, family: Family) -> Vec<Candidate<'a>> {
        let mut candidates = Vec::new();
        for slice in slices {
            let target = slice.ports.iter().find(|target| target.name == port.name && target.protocol == port.protocol);
            let Some(target) = target else { continue };
            let endpoints = slice.endpoints.iter().filter(|endpoint| Family::of(endpoint.ip) == family);
            let backend = |ip| Backend { ip, port: target.number };
            candidates.extend(endpoints.map(|endpoint| Candidate { backend: backend(endpoint.ip), endpoint }));
        }
        selection::distinct(candidates, self.place())
    }

    pub(super) fn service_claims(&self, service: &Service, slices: &[&Slice]) -> Vec<Claim> {
        let mut claims = Vec::new();
        for (&cluster_ip, (port, node_port)) in
            service.cluster_ips.iter().flat_map(|ip| service.ports.iter().map(move |port| (ip, port)))
        {
            let family = Family::of(cluster_ip);
            let (inner, outer) = self.frontends(service, &self.candidates(slices, port, family), family);
            let mut claim = |kind, ip: IpAddr, number, frontend: &Frontend| {
                let key = FrontendKey { ip, port: number, protocol: port.protocol };
                if key.family() == family {
                    claims.push(Claim { key, kind, created: service.created, frontend: frontend.clone() });
                }
            };
            claim(Kind::ClusterIp, cluster_ip, port.number, &inner);
            for (&ip, &number) in
                self.addresses.iter().filter(|ip| self.serves_node_ports(ip)).zip(node_port.iter().cycle())
            {
                claim(Kind::NodePort, ip, number, &outer);
            }
            for &ip in &service.load_balancer_ips {
                let guarded = Frontend { source_ranges: self.source_ranges(service, ip), ..outer.clone() };
                claim(Kind::LoadBalancer, ip, port.number, &guarded);
            }
            for &ip in &service.external_ips {
                claim(Kind::ExternalIp, ip, port.number, &outer);
            }
        }
        claims
    }

    /// One port's frontend for the cluster address, and its frontend for all the other addresses.
    fn frontends(&self, service: &Service, candidates: &[Candidate], family: Family) -> (Frontend, Frontend) {
        let choose = |policy, when_empty| {
            let chosen = selection::judge(candidates, policy, self.place()).filter(|(_, verdict)| verdict.is_chosen());
            Target::backends_or(chosen.map(|(candidate, _)| candidate.backend), when_empty)
        };
        let anywhere = choose(Policy::Cluster, Target::Refuse);
        let under = |policy| match (policy, &anywhere) {
            (Policy::Local, Target::Backends(_)) => choose(Policy::Local, Target::Drop),
            _ => anywhere.clone(),
        };
        let knows_pods = self.options.cluster_cidrs.iter().any(|cidr| Family::of(cidr.addr()) == family);
        let inner = Frontend {
            masquerade: match (self.options.masquerade_all, knows_pods) {
                (true, _) => Masquerade::Always,
                (false, true) => Masquerade::NonPod,
                (false, false) => Masquerade::Node,
            },
            affinity_seconds: service.affinity_seconds,
            balancing: if self.mode.offers(service.balancing) { service.balancing } else { Balancing::Random },
            ..Frontend::new(under(service.internal_policy))
        };
        // The external policy is about clients that a load balancer steered here. Ours would only go out and come back.
        let outer = Frontend {
            internal: anywhere.clone(),
            external: under(service.external_policy),
            masquerade: if service.external_policy == Policy::Local { Masquerade::Node } else { Masquerade::Always },
            ..inner.clone()
        };
        (inner, outer)
    }

    fn source_ranges(&self, service: &Service, ip: IpAddr) -> Option<Vec<IpNet>> {
        if service.source_ranges.is_empty() {
            return None;
        }
        let own = service.source_ranges.iter().filter(|range| Family::of(range.addr()) == Family::of(ip));
        let mut ranges: Vec<_> = own.copied().collect();
        // Where the load balancer's address is also on an interface, the node dials it from that very address.
        if self.addresses.iter().any(|address| ranges.iter().any(|range| range.contains(address))) {
            ranges.push(ip.into());
        }
        Some(IpNet::aggregate(&ranges))
    }

    pub(super) fn pod_claims(&self, pod: &Pod) -> Vec<Claim> {
        let mut claims = Vec::new();
        for wanted in &pod.host_ports {
            let target = Target::backends_or([wanted.backend], Target::Refuse);
            let frontend = Frontend { masquerade: Masquerade::Node, ..Frontend::new(target) };
            // A pod's author may name any address, and must not capture the traffic of one that is not the node's.
            let loopback = wanted.ip.filter(IpAddr::is_loopback);
            let named = self.addresses.iter().copied().filter(|ip| wanted.ip.is_none_or(|named| named == *ip));
            for ip in named.chain(loopback).filter(|ip| ip.is_ipv4() == wanted.backend.ip.is_ipv4()) {
                let key = FrontendKey { ip, port: wanted.port, protocol: wanted.protocol };
                claims.push(Claim { key, kind: Kind::HostPort, created: pod.created, frontend: frontend.clone() });
            }
        }
        claims
    }
}
