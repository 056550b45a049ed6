//! The hosts of a cluster and their addresses. Every cluster uses the same ones, since no two share a network.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use ipnet::IpNet;
use keelson_cni::netlink::Mac;
use serde::{Deserialize, Serialize};

pub(super) const MOST_NODES: u8 = 100;
pub(super) const MOST_CONTROL_PLANES: u8 = 5;
pub(super) const API_PORT: u16 = 6443;
pub(super) const CLUSTER_DOMAIN: &str = "cluster.local";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Host {
    ControlPlane,
    /// A further control plane, numbered from 2 to [`MOST_CONTROL_PLANES`].
    Peer(u8),
    /// Holds the network together where there are several control planes, so that any of them can be lost.
    Gateway,
    /// Numbered from 1 to [`MOST_NODES`].
    Node(u8),
    /// On the nodes' network, but no node: a stand-in for the cluster's clients.
    Outside,
}

impl FromStr for Host {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let all =
            [Self::ControlPlane, Self::Gateway, Self::Outside].into_iter().chain((1..=MOST_NODES).map(Self::Node));
        let all = all.chain((2..=MOST_CONTROL_PLANES).map(Self::Peer));
        all.into_iter()
            .find(|host| host.to_string() == text)
            .ok_or("a host is control-plane, control-plane-N, gateway, node-N or outside")
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ControlPlane => f.pad("control-plane"),
            Self::Peer(number) => f.pad(&format!("control-plane-{number}")),
            Self::Gateway => f.pad("gateway"),
            Self::Node(number) => f.pad(&format!("node-{number}")),
            Self::Outside => f.pad("outside"),
        }
    }
}

impl Host {
    pub(super) fn is_control_plane(self) -> bool {
        matches!(self, Self::ControlPlane | Self::Peer(_))
    }

    /// The last byte of each of its addresses.
    pub(super) fn station(self) -> u8 {
        match self {
            Self::ControlPlane => 1,
            Self::Peer(number) => number,
            Self::Gateway => 254,
            Self::Node(number) => 10 + number,
            Self::Outside => 200,
        }
    }

    pub(super) fn address(self, family: Family) -> IpNet {
        match family {
            Family::V4 => IpNet::new_assert(Ipv4Addr::new(10, 99, 0, self.station()).into(), 24),
            Family::V6 => {
                IpNet::new_assert(Ipv6Addr::new(0xfd00, 0x99, 0, 0, 0, 0, 0, self.station().into()).into(), 64)
            }
        }
    }

    pub(super) fn ip(self, family: Family) -> IpAddr {
        self.address(family).addr()
    }

    pub(super) fn mac(self) -> Mac {
        Mac([0x02, 0, 0, 0, 0, self.station()])
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Family {
    V4,
    V6,
}

impl Family {
    pub(super) fn pods(self) -> IpNet {
        match self {
            Self::V4 => IpNet::new_assert(Ipv4Addr::new(10, 244, 0, 0).into(), 16),
            Self::V6 => IpNet::new_assert(Ipv6Addr::new(0xfd00, 0x244, 0, 0, 0, 0, 0, 0).into(), 56),
        }
    }

    /// On the hosts' own network, between the last node and `outside`.
    pub(super) fn load_balancers(self) -> &'static str {
        match self {
            Self::V4 => "10.99.0.128-10.99.0.199",
            Self::V6 => "fd00:99::100-fd00:99::1ff",
        }
    }

    pub(super) fn services(self) -> IpNet {
        match self {
            Self::V4 => IpNet::new_assert(Ipv4Addr::new(10, 96, 0, 0).into(), 16),
            Self::V6 => IpNet::new_assert(Ipv6Addr::new(0xfd00, 0x96, 0, 0, 0, 0, 0, 0).into(), 112),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum IpFamily {
    Ipv4,
    Dual,
}

impl IpFamily {
    pub(super) fn each(self) -> impl Iterator<Item = Family> {
        [Family::V4].into_iter().chain((self == Self::Dual).then_some(Family::V6))
    }

    /// One value for each family, as flags take them.
    pub(super) fn list<T: fmt::Display>(self, value: impl Fn(Family) -> T) -> String {
        self.each().map(|family| value(family).to_string()).collect::<Vec<_>>().join(",")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_has_one_spelling() {
        assert_eq!("node-12".parse(), Ok(Host::Node(12)));
        for text in ["node-0", "node-01", "node-+1", "node-101", "node", "../outside"] {
            assert!(text.parse::<Host>().is_err(), "{text}");
        }
    }

    #[test]
    fn flags_list_ipv4_first() {
        assert_eq!(IpFamily::Dual.list(|family| Host::Node(1).ip(family)), "10.99.0.11,fd00:99::b");
        assert_eq!(IpFamily::Ipv4.list(Family::pods), "10.244.0.0/16");
    }
}
