//! What a cluster was asked to be: written once by `up`, read by its hosts and by every later command.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, ensure};
use clap::ValueEnum;
use keelson_proxy::Mode;
use serde::{Deserialize, Serialize};

use super::component::Component;
use super::layout::Layout;
use super::publish::Published;
use super::topology::{API_PORT, Family, Host, IpFamily};

const FORMAT: u32 = 1;
/// For several control planes, which the first format's readers would take for one.
const REPLICATED_FORMAT: u32 = 2;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Spec {
    pub(super) nodes: u8,
    #[serde(default = "one")]
    pub(super) control_planes: u8,
    /// The program, where there are several control planes.
    pub(super) etcd: Option<PathBuf>,
    #[serde(default)]
    pub(super) hollow_nodes: u16,
    pub(super) proxy_mode: Mode,
    pub(super) ip_family: IpFamily,
    /// On 127.0.0.1 of the machine.
    pub(super) api_port: u16,
    pub(super) kubelet: Option<PathBuf>,
    pub(super) kube_proxy: Option<PathBuf>,
    /// A folder of the standard CNI plugins, to use in place of Keelson's.
    pub(super) cni: Option<PathBuf>,
    pub(super) offline: bool,
    pub(super) egress: bool,
    pub(super) registry_ports: Vec<u16>,
    #[serde(default)]
    pub(super) published: Vec<Published>,
    pub(super) extra_arguments: Vec<ExtraArgument>,
}

fn one() -> u8 {
    1
}

/// One more word for a component's command line.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ExtraArgument {
    pub(crate) component: Component,
    pub(crate) word: String,
}

impl FromStr for ExtraArgument {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, word) = text.split_once('=').ok_or("write COMPONENT=ARGUMENT, as in kubelet=--log-level=debug")?;
        let component = Component::from_str(name, false).map_err(|_| format!("there is no component {name:?}"))?;
        Ok(Self { component, word: word.into() })
    }
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
}

impl Spec {
    pub(super) fn load(layout: &Layout) -> anyhow::Result<Self> {
        layout.require_up()?;
        let read = std::fs::read(layout.spec()).map_err(Into::into).and_then(|bytes| Self::decode(&bytes));
        read.with_context(|| {
            format!("cannot read {}; {} removes the cluster", layout.spec().display(), layout.command("down"))
        })
    }

    fn decode(bytes: &[u8]) -> anyhow::Result<Self> {
        let Versioned { format, content } = serde_json::from_slice::<Versioned<serde_json::Value>>(bytes)?;
        ensure!(
            matches!(format, FORMAT | REPLICATED_FORMAT),
            "it has format {format}, and this release knows formats up to {REPLICATED_FORMAT}"
        );
        Ok(serde_json::from_value(content)?)
    }

    pub(super) fn save(&self, layout: &Layout) -> anyhow::Result<()> {
        let format = if self.is_replicated() { REPLICATED_FORMAT } else { FORMAT };
        let text = serde_json::to_string_pretty(&Versioned { format, content: self })?;
        std::fs::write(layout.spec(), text).with_context(|| format!("cannot write {}", layout.spec().display()))
    }

    pub(super) fn is_replicated(&self) -> bool {
        self.control_planes > 1
    }

    pub(super) fn control_plane_hosts(&self) -> impl Iterator<Item = Host> + use<> {
        [Host::ControlPlane].into_iter().chain((2..=self.control_planes).map(Host::Peer))
    }

    pub(super) fn api_servers(&self) -> impl Iterator<Item = SocketAddr> + use<> {
        self.control_plane_hosts().map(|host| SocketAddr::new(host.ip(Family::V4), API_PORT))
    }

    /// The host with the bridge, the default route and cluster DNS.
    pub(super) fn hub(&self) -> Host {
        if self.is_replicated() { Host::Gateway } else { Host::ControlPlane }
    }

    pub(super) fn node_hosts(&self) -> impl Iterator<Item = Host> + use<> {
        (1..=self.nodes).map(Host::Node)
    }

    pub(super) fn hosts(&self) -> impl Iterator<Item = Host> + use<> {
        let gateway = self.is_replicated().then_some(Host::Gateway);
        self.control_plane_hosts().chain(gateway).chain(self.node_hosts()).chain([Host::Outside])
    }

    /// What runs on `host`, in the order in which it starts.
    pub(super) fn components(&self, host: Host) -> &'static [Component] {
        use Component::*;
        match host {
            Host::ControlPlane | Host::Peer(_) if self.is_replicated() => {
                &[Etcd, Apiserver, Controllers, Scheduler, Network]
            }
            Host::Gateway if self.egress => &[Door, Egress, Dns, Network],
            Host::Gateway => &[Door, Dns, Network],
            Host::ControlPlane if self.egress => &[Apiserver, Egress, Controllers, Scheduler, Dns, Network],
            Host::ControlPlane | Host::Peer(_) => &[Apiserver, Controllers, Scheduler, Dns, Network],
            Host::Node(_) if self.offline => &[Containerd, Network, Kubelet, Proxy],
            Host::Node(_) => &[Containerd, Relay, Network, Kubelet, Proxy],
            Host::Outside => match (self.published.is_empty(), self.hollow_nodes) {
                (true, 0) => &[],
                (true, _) => &[Hollow],
                (false, 0) => &[Publish],
                (false, _) => &[Publish, Hollow],
            },
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    const FIRST_FORMAT: &str = r#"{"format": 1, "nodes": 2, "proxyMode": "iptables", "ipFamily": "dual", "apiPort": 7443,
        "kubelet": null, "kubeProxy": null, "cni": "/plugins", "offline": false, "egress": true, "registryPorts": [5000],
        "extraArguments": [{"component": "kubelet", "word": "--log-level=debug"}]}"#;

    pub(in crate::cluster) fn example() -> Spec {
        Spec::decode(FIRST_FORMAT.as_bytes()).unwrap()
    }

    #[test]
    fn the_first_format_opens() {
        let hosts: Vec<_> = example().hosts().map(|host| host.to_string()).collect();
        assert_eq!(hosts, ["control-plane", "node-1", "node-2", "outside"]);
    }

    #[test]
    fn a_later_format_is_refused_by_its_number() {
        assert!(Spec::decode(br#"{"format": 9}"#).unwrap_err().to_string().contains("format 9"));
    }
}
