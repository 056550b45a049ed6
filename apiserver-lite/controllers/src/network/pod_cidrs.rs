//! Gives each node its own part of the cluster's pod addresses. The nodes themselves are the record of what is taken.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Context, ensure};
use ipnet::IpNet;
use k8s_openapi::api::core::v1::Node;
use serde_json::json;

use crate::observe::{Change, Key, Object, World};
use crate::plan::{Controller, Pass, Plan, Step};

pub(crate) const POD_CIDRS: Controller =
    Controller { names: &["node-ipam-controller", "nodeipam"], component: "cidrAllocator", serial: true, wake, plan };

/// The pod addresses of one family, and how many of them each node gets.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PodRange {
    cluster: IpNet,
    node_prefix: u8,
}

impl PodRange {
    /// One range for each of `--cluster-cidr`, given the prefix lengths for IPv4 and IPv6 nodes.
    pub(crate) fn all(cidrs: &[IpNet], v4_prefix: u8, v6_prefix: u8) -> anyhow::Result<Vec<Self>> {
        let v4_count = cidrs.iter().filter(|cidr| cidr.addr().is_ipv4()).count();
        ensure!(v4_count <= 1 && cidrs.len() - v4_count <= 1, "--cluster-cidr takes at most one range of each family");
        let range = |cidr: &IpNet| {
            let node_prefix = if cidr.addr().is_ipv4() { v4_prefix } else { v6_prefix };
            let subnets = cidr.subnets(node_prefix).ok();
            let range = subnets.map(|_| Self { cluster: cidr.trunc(), node_prefix });
            range
                .with_context(|| format!("--cluster-cidr {cidr} cannot be divided into a /{node_prefix} for each node"))
        };
        cidrs.iter().map(range).collect()
    }

    /// The lowest subnet that overlaps none of `taken`, which must be sorted.
    fn first_free(self, taken: &[IpNet]) -> Option<IpNet> {
        let mut candidate = IpNet::new(self.cluster.network(), self.node_prefix).ok()?;
        for used in taken {
            if used.contains(&candidate) || candidate.contains(used) {
                let last = used.broadcast().max(candidate.broadcast());
                candidate = IpNet::new(successor(last)?, self.node_prefix).ok()?;
            }
        }
        self.cluster.contains(&candidate).then_some(candidate)
    }
}

fn successor(address: IpAddr) -> Option<IpAddr> {
    Some(match address {
        IpAddr::V4(address) => Ipv4Addr::from_bits(address.to_bits().checked_add(1)?).into(),
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits().checked_add(1)?).into(),
    })
}

fn wake(change: &Change, world: &World, keys: &mut Vec<Key>) {
    match change.of::<Node>().map(|node| node.new) {
        Some(Some(node)) if lacks_cidr(node) => keys.push(node.key()),
        Some(None) => keys.extend(world.all::<Node>().filter(|node| lacks_cidr(node)).map(Object::key)),
        _ => {}
    }
}

fn cidrs(node: &Node) -> impl Iterator<Item = &String> {
    node.spec.iter().flat_map(|spec| spec.pod_cidrs.iter().flatten().chain(&spec.pod_cidr))
}

fn lacks_cidr(node: &Node) -> bool {
    cidrs(node).all(String::is_empty)
}

fn plan(pass: &Pass, plan: &mut Plan) {
    let ranges = &pass.settings.pod_ranges;
    let Some(node) = pass.object::<Node>().filter(|node| lacks_cidr(node) && !ranges.is_empty()) else { return };
    let mut taken: Vec<IpNet> = pass.world.all::<Node>().flat_map(cidrs).filter_map(|cidr| cidr.parse().ok()).collect();
    taken.sort_by_key(IpNet::network);
    match ranges.iter().map(|range| Some(range.first_free(&taken)?.to_string())).collect::<Option<Vec<_>>>() {
        Some(free) => plan.push(Step::patch(node, json!({"spec": {"podCIDR": free.first(), "podCIDRs": free}}))),
        None => plan.normal(node, "CIDRNotAvailable", format!("Node {} status is now: CIDRNotAvailable", node.name())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simulation::{Cluster, node};

    fn nets(text: &str) -> Vec<IpNet> {
        text.split_whitespace().map(|cidr| cidr.parse().unwrap()).collect()
    }

    #[test]
    fn the_lowest_subnet_that_overlaps_nothing_is_chosen() {
        let range = PodRange::all(&nets("10.0.0.0/22"), 24, 64).unwrap()[0];
        for (taken, expected) in [
            ("", "10.0.0.0/24"),
            ("9.0.0.0/24 10.0.0.0/24 10.0.0.0/24 10.0.2.0/24 fd00::/64", "10.0.1.0/24"),
            ("10.0.0.0/23 10.0.2.128/25", "10.0.3.0/24"),
            ("10.0.0.0/23 10.0.2.0/23", ""),
            ("0.0.0.0/0", ""),
        ] {
            assert_eq!(range.first_free(&nets(taken)), nets(expected).pop(), "{taken}");
        }
    }

    #[test]
    fn unusable_ranges_are_refused() {
        for cidrs in ["10.0.0.0/25", "10.0.0.0/16 10.1.0.0/16", "fd00::/96"] {
            assert!(PodRange::all(&nets(cidrs), 24, 64).unwrap_err().to_string().contains("--cluster-cidr"));
        }
    }

    #[test]
    fn a_node_gets_both_families_and_a_deleted_nodes_subnets_are_used_again() {
        let mut cluster = Cluster::with_nodes(2);
        assert_eq!(cluster.get("Node", "node-2")["spec"]["podCIDRs"], json!(["10.244.1.0/24", "fd00:244:0:1::/64"]));
        cluster.delete("Node", "node-1", "Background");
        cluster.create(node("node-3"));
        assert_eq!(cluster.get("Node", "node-3")["spec"]["podCIDR"], "10.244.0.0/24");
    }
}
