//! The network configuration that the agent writes and the runtime hands to the plugin.

use std::net::IpAddr;
use std::path::PathBuf;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::bandwidth::Bandwidth;
use crate::netlink::Route;

pub(crate) const SUPPORTED_VERSIONS: [&str; 4] = ["0.3.0", "0.3.1", "0.4.0", "1.0.0"];
pub(crate) const DEFAULT_MTU: u32 = 1500;

/// A node's pod addresses in one family: the first is the node's own, and the rest go to pods.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "IpNet", into = "IpNet")]
pub(crate) struct Range(IpNet);

#[derive(Debug, thiserror::Error)]
#[error("the range {0} leaves no address for a pod")]
pub(crate) struct RangeTooSmall(IpNet);

impl TryFrom<IpNet> for Range {
    type Error = RangeTooSmall;

    fn try_from(net: IpNet) -> Result<Self, RangeTooSmall> {
        if net.max_prefix_len() - net.prefix_len() < 2 { Err(RangeTooSmall(net)) } else { Ok(Self(net.trunc())) }
    }
}

impl From<Range> for IpNet {
    fn from(range: Range) -> Self {
        range.0
    }
}

impl Range {
    /// No node runs this many pods, and the bound keeps the search of an IPv6 range finite.
    const MOST_BITS: u8 = 16;

    pub(crate) fn gateway(self) -> IpAddr {
        self.nth(1)
    }

    /// Every pod address once, starting after `last` and wrapping round.
    pub(crate) fn after(self, last: Option<IpAddr>) -> impl Iterator<Item = IpAddr> {
        // Neither the network address, the gateway nor the broadcast address.
        let count = (1u32 << (self.0.max_prefix_len() - self.0.prefix_len()).min(Self::MOST_BITS)) - 3;
        let start = last.filter(|last| self.contains(*last)).map_or(0, |last| self.offset(last).saturating_sub(1));
        (0..count).map(move |step| self.nth(2 + (start % count + step) % count))
    }

    pub(crate) fn contains(self, address: IpAddr) -> bool {
        self.0.contains(&address)
    }

    fn nth(self, n: u32) -> IpAddr {
        match self.0.network() {
            IpAddr::V4(base) => IpAddr::V4((base.to_bits() | n).into()),
            IpAddr::V6(base) => IpAddr::V6((base.to_bits() | u128::from(n)).into()),
        }
    }

    fn offset(self, address: IpAddr) -> u32 {
        let bits = |ip: IpAddr| match ip {
            IpAddr::V4(ip) => u128::from(ip.to_bits()),
            IpAddr::V6(ip) => ip.to_bits(),
        };
        u32::try_from(bits(address) - bits(self.0.network())).unwrap_or_default()
    }
}

/// What the plugin reads from standard input.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Request {
    pub(crate) cni_version: String,
    #[serde(default)]
    pub(crate) runtime_config: RuntimeConfig,
    #[serde(flatten)]
    pub(crate) plugin: Plugin,
}

/// What the runtime adds for one sandbox, for each capability that the configuration declares.
#[derive(Debug, Default, Deserialize)]
pub(crate) struct RuntimeConfig {
    #[serde(default)]
    pub(crate) bandwidth: Bandwidth,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub(crate) enum Plugin {
    Keelson(Network),
    /// containerd asks a plugin of this name to bring up each sandbox's `lo`.
    Loopback,
}

#[derive(Debug, Deserialize, Serialize, PartialEq, Eq)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Network {
    /// A pod gets one address from each.
    pub(crate) ranges: Vec<Range>,
    #[serde(default = "default_mtu")]
    pub(crate) mtu: u32,
    #[serde(default = "default_state_dir")]
    pub(crate) state_dir: PathBuf,
}

fn default_mtu() -> u32 {
    DEFAULT_MTU
}

/// Under `/run`, so that leases end with the sandboxes at a reboot.
pub(crate) fn default_state_dir() -> PathBuf {
    "/run/keelson/cni".into()
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub(crate) enum Maker {
    Keelson,
    /// The CNI project's ptp and host-local, which make the same kind of link
    Standard,
}

impl Network {
    /// The file for the runtime's configuration folder.
    pub(crate) fn into_list(self, maker: Maker) -> Value {
        let plugin = match maker {
            Maker::Keelson => {
                let mut plugin = json!(Plugin::Keelson(self));
                plugin["capabilities"] = json!({"bandwidth": true});
                plugin
            }
            Maker::Standard => {
                let ranges = Vec::from_iter(self.ranges.iter().map(|range| json!([{"subnet": range}])));
                let routes = Vec::from_iter(
                    self.ranges.iter().map(|range| json!({"dst": Route::default_via(range.gateway()).to})),
                );
                json!({"type": "ptp", "mtu": self.mtu, "ipam": {"type": "host-local", "ranges": ranges, "routes": routes}})
            }
        };
        json!({"cniVersion": "1.0.0", "name": "keelson", "plugins": [plugin]})
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub(crate) fn range(text: &str) -> Range {
        text.parse::<IpNet>().unwrap().try_into().unwrap()
    }

    fn order(text: &str, last: Option<&str>) -> Vec<String> {
        range(text).after(last.map(|ip| ip.parse().unwrap())).take(9).map(|ip| ip.to_string()).collect()
    }

    #[test]
    fn pods_get_neither_the_network_gateway_nor_broadcast_address() {
        assert_eq!(range("10.0.0.9/29").gateway().to_string(), "10.0.0.9");
        assert_eq!(order("10.0.0.8/29", None), ["10.0.0.10", "10.0.0.11", "10.0.0.12", "10.0.0.13", "10.0.0.14"]);
        assert_eq!(order("10.0.0.0/30", None), ["10.0.0.2"]);
    }

    #[test]
    fn the_search_starts_after_the_last_lease_and_wraps() {
        assert_eq!(
            order("10.0.0.0/29", Some("10.0.0.5")),
            ["10.0.0.6", "10.0.0.2", "10.0.0.3", "10.0.0.4", "10.0.0.5"]
        );
        assert_eq!(order("10.0.0.0/29", Some("10.9.9.9"))[0], "10.0.0.2");
        assert_eq!(order("fd00::/64", Some("fd00::fffe"))[0], "fd00::2");
    }

    #[test]
    fn a_range_without_room_is_refused_by_name() {
        let request = r#"{"cniVersion": "1.0.0", "type": "keelson", "ranges": ["10.0.0.0/31"]}"#;
        assert!(serde_json::from_str::<Request>(request).unwrap_err().to_string().contains("10.0.0.0/31"));
    }

    #[test]
    fn the_plugin_reads_what_the_agent_writes() {
        let network = || Network { ranges: vec![range("10.0.0.0/24")], mtu: 1400, state_dir: "/run/x".into() };
        let mut entry = network().into_list(Maker::Keelson)["plugins"][0].clone();
        entry["cniVersion"] = "1.0.0".into();
        let request: Request = serde_json::from_value(entry).unwrap();
        assert!(matches!(request.plugin, Plugin::Keelson(read) if read == network()));
    }

    #[test]
    fn fuzz_cni_requests() {
        let ranges = ["10.0.0.0/30", "255.255.255.0/24", "fd00::/64", "::/0"];
        let sample = json!({"cniVersion": "1.0.0", "type": "keelson", "ranges": ranges, "mtu": 1400, "prevResult": {}});
        keelson_fuzz::fuzz(&[sample.to_string().into_bytes()], |bytes| {
            let Ok(Request { plugin: Plugin::Keelson(network), .. }) = serde_json::from_slice(bytes) else {
                return false;
            };
            for range in network.ranges {
                for last in [None, Some(range.0.network()), Some(range.gateway()), Some(range.0.broadcast())] {
                    let address = range.after(last).next().unwrap();
                    assert!(range.contains(address) && address > range.gateway() && address < range.0.broadcast());
                }
            }
            true
        });
    }
}
