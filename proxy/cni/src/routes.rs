//! Decides which routes a host needs to reach the pods of every other node.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use k8s_openapi::api::core::v1::Node;

use crate::netlink::Route;
use crate::tunnel::{Peer, mac_of};

/// What the pod network needs to know of a node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Member {
    pub(crate) addresses: Vec<IpAddr>,
    pub(crate) pod_ranges: Vec<IpNet>,
}

impl From<&Node> for Member {
    fn from(node: &Node) -> Self {
        let addresses = node.status.iter().flat_map(|status| status.addresses.iter().flatten());
        let ranges = node.spec.iter().flat_map(|spec| spec.pod_cidrs.iter().flatten());
        Self {
            addresses: addresses.filter(|a| a.type_ == "InternalIP").filter_map(|a| a.address.parse().ok()).collect(),
            pod_ranges: ranges.filter_map(|range| range.parse::<IpNet>().ok()).map(|range| range.trunc()).collect(),
        }
    }
}

impl Member {
    fn address_like(&self, other: IpAddr) -> Option<IpAddr> {
        self.addresses.iter().copied().find(|address| address.is_ipv4() == other.is_ipv4())
    }
}

/// When pod traffic goes inside VXLAN. Both ends must judge alike, since only a node that sends so can receive so.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Encapsulation {
    /// To nodes that are on none of this one's networks
    Auto,
    /// To every node, for networks that drop packets from pod addresses
    Always,
    Never,
}

/// How the other nodes' ranges are to be reached.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Paths {
    routes: BTreeSet<Route>,
    pub(crate) peers: BTreeSet<Peer>,
}

/// `networks` are those that this host has an address on. A host that is no node has no end of the tunnel.
pub(crate) fn paths(
    members: &BTreeMap<String, Member>,
    own: Option<&str>,
    networks: &[IpNet],
    when: Encapsulation,
) -> Paths {
    let own_end = own.and_then(|own| members.get(own)?.addresses.first()).filter(|_| when != Encapsulation::Never);
    let is_near = |via: IpAddr| when == Encapsulation::Auto && networks.iter().any(|network| network.contains(&via));
    let mut paths = Paths::default();
    for (name, member) in members.iter().filter(|(name, _)| Some(name.as_str()) != own) {
        let far_end = own_end.and_then(|own| member.address_like(*own));
        for &to in &member.pod_ranges {
            let direct = member.address_like(to.addr());
            if let Some(address) = far_end.filter(|_| direct.is_some_and(|via| !is_near(via))) {
                paths.peers.insert(Peer { range: to, mac: mac_of(name), address });
                paths.routes.insert(Route { to, via: to.addr() });
            } else {
                paths.routes.extend(direct.map(|via| Route { to, via }));
            }
        }
    }
    paths
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Plan {
    pub(crate) add: Vec<Route>,
    pub(crate) delete: Vec<Route>,
}

impl Paths {
    pub(crate) fn plan(&self, present: &[Route]) -> Plan {
        let destinations: BTreeSet<IpNet> = self.routes.iter().map(|route| route.to).collect();
        Plan {
            add: self.routes.difference(&present.iter().copied().collect()).copied().collect(),
            // A route whose next hop changed is replaced in one step, not deleted first.
            delete: present.iter().filter(|route| !destinations.contains(&route.to)).copied().collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn route(to: &str, via: &str) -> Route {
        Route { to: to.parse().unwrap(), via: via.parse().unwrap() }
    }

    fn members() -> BTreeMap<String, Member> {
        let member = |addresses: &[&str], ranges: &[&str]| Member {
            addresses: addresses.iter().map(|ip| ip.parse().unwrap()).collect(),
            pod_ranges: ranges.iter().map(|range| range.parse().unwrap()).collect(),
        };
        BTreeMap::from([
            ("own".into(), member(&["10.0.0.1"], &["10.1.0.0/24"])),
            ("dual".into(), member(&["fd00::2", "10.0.0.2"], &["10.2.0.0/24", "fd02::/64"])),
            ("unreachable".into(), member(&["10.0.0.3"], &["fd03::/64"])),
        ])
    }

    fn direct() -> Paths {
        let networks = ["10.0.0.1/24", "fd00::1/64"].map(|network| network.parse().unwrap());
        paths(&members(), Some("own"), &networks, Encapsulation::Auto)
    }

    #[test]
    fn the_tunnel_carries_both_families_to_a_node_on_another_network() {
        let [near, far] = ["10.0.0.1/24", "10.0.0.1/32"].map(|v4| [v4, "fd00::1/128"].map(|it| it.parse().unwrap()));
        for (own, networks, when, expected) in [
            (Some("own"), far, Encapsulation::Auto, 2),
            (Some("own"), near, Encapsulation::Auto, 1),
            (Some("own"), near, Encapsulation::Always, 2),
            (Some("own"), far, Encapsulation::Never, 0),
            (None, far, Encapsulation::Auto, 0),
        ] {
            let Paths { routes, peers } = paths(&members(), own, &networks, when);
            assert_eq!(peers.len(), expected, "{own:?} on {networks:?}, {when:?}");
            for peer in peers {
                assert_eq!((peer.address.to_string(), peer.mac), ("10.0.0.2".into(), mac_of("dual")));
                assert!(routes.contains(&Route { to: peer.range, via: peer.range.addr() }));
            }
        }
    }

    #[test]
    fn each_range_of_another_node_goes_via_its_address_of_that_family() {
        let add = vec![route("10.2.0.0/24", "10.0.0.2"), route("fd02::/64", "fd00::2")];
        assert_eq!(direct().plan(&[]), Plan { add: add.clone(), delete: vec![] });
        assert_eq!(direct().plan(&add), Plan::default());
    }

    #[test]
    fn a_moved_node_is_rerouted_without_a_gap_and_a_deleted_one_is_forgotten() {
        let present =
            [route("10.2.0.0/24", "10.0.0.9"), route("fd02::/64", "fd00::2"), route("10.4.0.0/24", "10.0.0.4")];
        let expected = Plan { add: vec![route("10.2.0.0/24", "10.0.0.2")], delete: vec![present[2]] };
        assert_eq!(direct().plan(&present), expected);
    }
}
