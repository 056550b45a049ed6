//! What a machine was enrolled as: written once by `init` or `join`, and read whenever a component starts.

use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use ipnet::IpNet;
use keelson_proxy::Mode;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::paths;
use crate::cluster::pki::write_private;
use crate::cluster::{Component, ExtraArgument};

const FORMAT: u32 = 1;
const FILE: &str = "machine.json";

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Record {
    pub(super) node_name: String,
    pub(super) node_ips: Vec<IpAddr>,
    /// Not a copy: replacing this file and restarting is the upgrade.
    pub(super) program: PathBuf,
    pub(super) cgroup_root: PathBuf,
    pub(super) network: Network,
    /// Only a control plane has one.
    pub(super) api_port: Option<u16>,
    pub(super) extra_arguments: Vec<ExtraArgument>,
}

/// What all the machines of a cluster must agree on. `init` publishes it for `join`.
#[derive(clap::Args, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Network {
    /// The addresses of pods: one range, or one of each family
    #[arg(long, value_name = "CIDR", value_delimiter = ',', default_value = "10.244.0.0/16")]
    pub(super) pod_network_cidr: Vec<IpNet>,
    /// The addresses of services: one range, or one of each family
    #[arg(long, value_name = "CIDR", value_delimiter = ',', default_value = "10.96.0.0/16")]
    pub(super) service_cidr: Vec<IpNet>,
    /// The domain under which services have their names
    #[arg(long, value_name = "DOMAIN", default_value = "cluster.local")]
    pub(super) service_dns_domain: String,
    /// The service proxy's dataplane
    #[arg(long, value_name = "MODE", default_value = "ebpf")]
    pub(super) proxy_mode: Mode,
}

impl Network {
    pub(super) fn check(&self, node_ips: &[IpAddr]) -> anyhow::Result<()> {
        let ranges = || self.pod_network_cidr.iter().chain(&self.service_cidr);
        for (flag, ranges) in [("pod-network-cidr", &self.pod_network_cidr), ("service-cidr", &self.service_cidr)] {
            let families: Vec<_> = ranges.iter().map(|range| range.addr().is_ipv4()).collect();
            ensure!(
                matches!(families[..], [true] | [true, false]),
                "--{flag} takes an IPv4 range, and at most an IPv6 one after it"
            );
        }
        for range in ranges() {
            let overlapping = ranges().filter(|other| other.contains(range) || range.contains(*other)).count();
            ensure!(overlapping == 1, "the ranges of pods and services overlap at {range}");
            ensure!(
                !node_ips.iter().any(|ip| range.contains(ip)),
                "this machine's address lies in {range}, which the cluster uses for pods or services"
            );
            ensure!(
                node_ips.iter().any(|ip| ip.is_ipv4() == range.addr().is_ipv4()),
                "this machine needs an address in the family of {range}; give one of each with --node-ip"
            );
        }
        let faults = keelson_conventions::names::dns_subdomain(&self.service_dns_domain);
        ensure!(faults.is_empty(), "--service-dns-domain: {}", faults.join("; "));
        Ok(())
    }
}

pub(super) fn encode(content: &impl Serialize) -> anyhow::Result<String> {
    let mut value = serde_json::to_value(content)?;
    value["format"] = FORMAT.into();
    Ok(format!("{value:#}\n"))
}

pub(super) fn decode<T: DeserializeOwned>(text: &str) -> anyhow::Result<T> {
    let value: Value = serde_json::from_str(text)?;
    ensure!(value["format"] == FORMAT, "it has format {}, and this release knows format {FORMAT}", value["format"]);
    Ok(serde_json::from_value(value)?)
}

impl Record {
    pub(super) fn exists() -> bool {
        paths::data(FILE).exists()
    }

    pub(super) fn load() -> anyhow::Result<Self> {
        ensure!(Self::exists(), "this machine is in no cluster; see `keelson init` and `keelson join`");
        let path = paths::data(FILE);
        let read = || decode(&keelson_conventions::read_text(&path)?);
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    pub(super) fn save(&self) -> anyhow::Result<()> {
        write_private(&paths::data(FILE), &encode(self)?)
    }

    pub(super) fn components(&self) -> Vec<Component> {
        use Component::*;
        let control_plane = self.api_port.map(|_| [Apiserver, Controllers, Scheduler]);
        control_plane.into_iter().flatten().chain([Containerd, Kubelet, Network, Proxy, Dns]).collect()
    }

    /// Relative to the root of a hierarchy.
    pub(super) fn cgroup(&self) -> PathBuf {
        self.cgroup_root.components().skip(1).collect()
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    const FIRST_FORMAT: &str = r#"{"format": 1, "nodeName": "a", "nodeIps": ["192.168.0.2"], "apiPort": 6443,
        "program": "/usr/bin/keelson", "cgroupRoot": "/lab", "extraArguments": [],
        "network": {"podNetworkCidr": ["10.244.0.0/16"], "serviceCidr": ["10.96.0.0/16"],
            "serviceDnsDomain": "cluster.local", "proxyMode": "ebpf"}}"#;

    pub(in crate::machine) fn example() -> Record {
        decode(FIRST_FORMAT).unwrap()
    }

    #[test]
    fn the_first_format_opens_and_a_later_one_is_refused_by_its_number() {
        assert_eq!(decode::<Record>(&encode(&example()).unwrap()).unwrap().components().len(), 8);
        assert!(decode::<Record>(r#"{"format": 2}"#).unwrap_err().to_string().contains("format 2"));
    }

    #[test]
    fn ranges_must_keep_clear_of_each_other_and_of_the_machine() {
        for (pods, expected) in [
            ("10.244.0.0/16", ""),
            ("10.0.0.0/8", "overlap"),
            ("192.168.0.0/16", "address lies in"),
            ("10.1.0.0/16,10.2.0.0/16", "takes an IPv4 range"),
            ("10.244.0.0/16,fd00::/56", "--node-ip"),
        ] {
            let Record { network, node_ips, .. } = example();
            let pod_network_cidr = pods.split(',').map(|range| range.parse().unwrap()).collect();
            let error = Network { pod_network_cidr, ..network }.check(&node_ips).err().map(|error| error.to_string());
            assert!(
                error.as_ref().map_or(expected.is_empty(), |it| !expected.is_empty() && it.contains(expected)),
                "{pods}: {error:?}"
            );
        }
    }
}
