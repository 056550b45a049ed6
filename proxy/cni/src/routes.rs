//! Decides which routes a host needs to reach the pods of every other node.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use k8s_openapi::api::core::v1::Node;

use crate::netlink::Route;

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
    fn routes(&self) -> impl Iterator<Item = Route> {
        self.pod_ranges.iter().filter_map(|&to| {
            let via = self.addresses.iter().find(|address| address.is_ipv4() == to.addr().is_ipv4())?;
            Some(Route { to, via: *via })
        })
    }
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Plan {
    pub(crate) add: Vec<Route>,
    pub(crate) delete: Vec<Route>,
}

pub(crate) fn plan(members: &BTreeMap<String, Member>, own: Option<&str>, present: &[Route]) -> Plan {
    let others = members.iter().filter(|(name, _)| Some(name.as_str()) != own);
    let wanted: BTreeSet<Route> = others.flat_map(|(_, member)| member.routes()).collect();
    let destinations: BTreeSet<IpNet> = wanted.iter().map(|route| route.to).collect();
    Plan {
        add: wanted.difference(&present.iter().copied().collect()).copied().collect(),
        // A route whose next hop changed is replaced in one step, not deleted first.
        delete: present.iter().filter(|route| !destinations.contains(&route.to)).copied().collect(),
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

    #[test]
    fn each_range_of_another_node_goes_via_its_address_of_that_family() {
        let add = vec![route("10.2.0.0/24", "10.0.0.2"), route("fd02::/64", "fd00::2")];
        assert_eq!(plan(&members(), Some("own"), &[]), Plan { add: add.clone(), delete: vec![] });
        assert_eq!(plan(&members(), Some("own"), &add), Plan::default());
    }

    #[test]
    fn a_moved_node_is_rerouted_without_a_gap_and_a_deleted_one_is_forgotten() {
        let present =
            [route("10.2.0.0/24", "10.0.0.9"), route("fd02::/64", "fd00::2"), route("10.4.0.0/24", "10.0.0.4")];
        let expected = Plan { add: vec![route("10.2.0.0/24", "10.0.0.2")], delete: vec![present[2]] };
        assert_eq!(plan(&members(), Some("own"), &present), expected);
    }
}
