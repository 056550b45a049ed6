//! A NetworkPolicy, checked and with its defaults spelled out. What is invalid in it allows nothing.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;
use k8s_openapi::api::networking::v1::{IPBlock, NetworkPolicy, NetworkPolicyPeer, NetworkPolicyPort};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use keelson_client::Name;
use keelson_conventions::Selector;
use keelson_dataplane::{FrontendKey, Protocol};
use keelson_dataplane_ebpf::filter::RuleId;
use serde::{Deserialize, Serialize};

use crate::pod::{Labels, Pod};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    Ingress,
    Egress,
}

impl fmt::Display for Direction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Ingress { "ingress" } else { "egress" })
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Policy {
    pub(crate) uid: Option<String>,
    pub(crate) pods: Selector,
    pub(crate) isolates: Vec<Direction>,
    pub(crate) rules: Vec<Rule>,
    /// The first thing that was invalid.
    pub(crate) fault: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rule {
    pub(crate) id: RuleId,
    pub(crate) direction: Direction,
    pub(crate) peers: Vec<Peer>,
    pub(crate) ports: Vec<Port>,
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub(crate) enum Peer {
    Pods { namespaces: Namespaces, pods: Selector },
    Block(IpNet),
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub(crate) enum Namespaces {
    Named(Box<str>),
    Matching(Selector),
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub(crate) enum Port {
    Any,
    Range { protocol: Protocol, first: u16, last: u16 },
    Named { protocol: Protocol, name: Box<str> },
}

/// A pod with what selectors ask about its namespace.
#[derive(Clone, Copy)]
pub(crate) struct Member<'a> {
    pub(crate) name: &'a Name,
    pub(crate) pod: &'a Pod,
    /// `None` until the namespace is known, and no selector matches it till then.
    pub(crate) namespace_labels: Option<&'a Labels>,
}

impl Policy {
    pub(crate) fn parse(object: &NetworkPolicy) -> Self {
        let (spec, name) = (object.spec.clone().unwrap_or_default(), Name::of(&object.metadata));
        let ingress = Vec::from_iter(spec.ingress.into_iter().flatten().map(|rule| (rule.from, rule.ports)));
        let egress = Vec::from_iter(spec.egress.into_iter().flatten().map(|rule| (rule.to, rule.ports)));
        let mut policy = Self { uid: object.metadata.uid.clone(), ..Self::default() };
        let types = spec.policy_types.unwrap_or_default();
        for (direction, kind, rules) in
            [(Direction::Ingress, "Ingress", ingress), (Direction::Egress, "Egress", egress)]
        {
            let is_implied = types.is_empty() && (direction == Direction::Ingress || !rules.is_empty());
            if !is_implied && !types.iter().any(|listed| listed == kind) {
                continue;
            }
            policy.isolates.push(direction);
            for (index, (peers, ports)) in rules.into_iter().enumerate() {
                match Rule::parse(&name.namespace, direction, &peers.unwrap_or_default(), &ports.unwrap_or_default()) {
                    Ok(rule) => policy.rules.push(rule),
                    Err(error) => _ = policy.fault.get_or_insert(format!("spec.{direction}[{index}]: {error:#}")),
                }
            }
        }
        match selector(spec.pod_selector.as_ref()) {
            Ok(pods) => Self { pods, ..policy },
            // It may mean any pod of its namespace, so it isolates them all.
            Err(error) => Self { rules: Vec::new(), fault: Some(format!("spec.podSelector: {error:#}")), ..policy },
        }
    }

    /// For a pod of the policy's own namespace.
    pub(crate) fn selects(&self, pod: &Pod) -> bool {
        self.pods.matches(Some(&pod.labels))
    }

    pub(crate) fn rules(&self, direction: Direction) -> impl Iterator<Item = &Rule> {
        self.rules.iter().filter(move |rule| rule.direction == direction)
    }
}

impl Rule {
    fn parse(
        namespace: &str,
        direction: Direction,
        listed_peers: &[NetworkPolicyPeer],
        listed_ports: &[NetworkPolicyPort],
    ) -> Result<Self> {
        let mut peers = Vec::new();
        for listed in listed_peers {
            peers.extend(peer(namespace, listed)?);
        }
        if listed_peers.is_empty() {
            let everywhere = [IpAddr::from(Ipv4Addr::UNSPECIFIED), Ipv6Addr::UNSPECIFIED.into()];
            peers.extend(everywhere.map(|ip| Peer::Block(IpNet::new_assert(ip, 0))));
        }
        let mut ports = listed_ports.iter().map(port).collect::<Result<Vec<_>>>()?;
        ports.extend(listed_ports.is_empty().then_some(Port::Any));
        let mut digest = DefaultHasher::new();
        (direction, &peers, &ports).hash(&mut digest);
        Ok(Self { id: RuleId(digest.finish()), direction, peers, ports })
    }

    pub(crate) fn selects(&self, member: Member<'_>) -> bool {
        self.peers.iter().any(|peer| {
            let Peer::Pods { namespaces, pods } = peer else { return false };
            let is_within = match namespaces {
                Namespaces::Named(namespace) => *namespace == member.name.namespace,
                Namespaces::Matching(selector) => member.namespace_labels.is_some_and(|it| selector.matches(Some(it))),
            };
            is_within && pods.matches(Some(&member.pod.labels))
        })
    }

    pub(crate) fn has_block_around(&self, ip: IpAddr) -> bool {
        self.peers.iter().any(|peer| matches!(peer, Peer::Block(block) if block.contains(&ip)))
    }

    /// A port's name means what the pod at the destination says.
    pub(crate) fn has_port(&self, destination: &FrontendKey, pod: Option<&Pod>) -> bool {
        self.ports.iter().any(|port| match *port {
            Port::Any => true,
            Port::Range { protocol, first, last } => {
                protocol == destination.protocol && (first..=last).contains(&destination.port)
            }
            Port::Named { protocol, ref name } => {
                protocol == destination.protocol
                    && pod.is_some_and(|pod| pod.ports_named(name, protocol).any(|port| port == destination.port))
            }
        })
    }
}

fn selector(selector: Option<&LabelSelector>) -> Result<Selector> {
    Ok(selector.map(Selector::try_from).transpose()?.unwrap_or_default())
}

fn peer(namespace: &str, peer: &NetworkPolicyPeer) -> Result<Vec<Peer>> {
    let namespaces = match (&peer.ip_block, &peer.namespace_selector, &peer.pod_selector) {
        (Some(block), None, None) => return Ok(blocks(block)?.into_iter().map(Peer::Block).collect()),
        (None, Some(namespaces), _) => Namespaces::Matching(namespaces.try_into()?),
        (None, None, Some(_)) => Namespaces::Named(namespace.into()),
        _ => bail!("a peer has either an ipBlock or selectors"),
    };
    Ok(vec![Peer::Pods { namespaces, pods: selector(peer.pod_selector.as_ref())? }])
}

fn blocks(block: &IPBlock) -> Result<Vec<IpNet>> {
    let range = |text: &String| text.parse().map(|net: IpNet| net.trunc()).with_context(|| format!("{text:?}"));
    Ok(without(range(&block.cidr)?, &block.except.iter().flatten().map(range).collect::<Result<Vec<_>>>()?))
}

/// An exception binds only its own block: another peer may allow the same address. So it is cut out here, and the
/// kernel holds nothing but what is allowed.
fn without(block: IpNet, exceptions: &[IpNet]) -> Vec<IpNet> {
    if exceptions.iter().any(|exception| exception.contains(&block)) {
        return Vec::new();
    }
    let within = Vec::from_iter(exceptions.iter().copied().filter(|exception| block.contains(exception)));
    if within.is_empty() {
        return vec![block];
    }
    let halves = [block.network(), block.broadcast()].map(|end| IpNet::new(end, block.prefix_len() + 1));
    halves.into_iter().flatten().flat_map(|half| without(half.trunc(), &within)).collect()
}

fn port(port: &NetworkPolicyPort) -> Result<Port> {
    let protocol = port.protocol.as_deref().unwrap_or("TCP");
    let protocol = Protocol::from_name(protocol).with_context(|| format!("{protocol:?} is not a protocol"))?;
    let number = |number: i32| u16::try_from(number).with_context(|| format!("{number} is not a port"));
    Ok(match &port.port {
        None => Port::Range { protocol, first: 0, last: u16::MAX },
        Some(IntOrString::String(name)) => Port::Named { protocol, name: name.as_str().into() },
        Some(IntOrString::Int(first)) => {
            let (first, last) = (number(*first)?, number(port.end_port.unwrap_or(*first))?);
            ensure!(first <= last, "endPort {last} is below port {first}");
            Port::Range { protocol, first, last }
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_covers_each_address_outside_its_exceptions_once() {
        let mut rng = fastrand::Rng::with_seed(1);
        let address = |last| IpAddr::from([10, 0, 0, last]);
        for _ in 0..200 {
            let count = rng.usize(..5);
            let mut net = || IpNet::new_assert(address(rng.u8(..)), rng.u8(24..=32)).trunc();
            let (block, exceptions) = (net(), Vec::from_iter(std::iter::repeat_with(&mut net).take(count)));
            let left = without(block, &exceptions);
            for ip in (0..=255).map(address) {
                let is_allowed = block.contains(&ip) && !exceptions.iter().any(|exception| exception.contains(&ip));
                assert_eq!(
                    left.iter().filter(|net| net.contains(&ip)).count(),
                    usize::from(is_allowed),
                    "{block} {ip}"
                );
            }
        }
        assert_eq!(without("::/0".parse().unwrap(), &["fd00::1/128".parse().unwrap()]).len(), 128);
    }
}
