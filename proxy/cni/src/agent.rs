//! `keelson network`: follows the Nodes, and keeps this host's routes and CNI configuration in step with them.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use futures::StreamExt;
use k8s_openapi::api::core::v1::Node;
use kube::runtime::watcher::{self, Event};
use kube::{Api, ResourceExt};
use tracing::{info, warn};

use crate::config::{DEFAULT_MTU, Maker, Network, Range, default_state_dir};
use crate::netlink::{Link, Netlink};
use crate::routes::{self, Encapsulation, Member, Paths};
use crate::tunnel::{Tunnel, inner_mtu};

/// How soon a failed change is retried, and a route that someone else deleted comes back.
const REPAIR_PERIOD: Duration = Duration::from_secs(10);

#[derive(clap::Args, Debug)]
pub struct Options {
    /// How to reach the API server [default: the usual places, or the pod's service account]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// This host's Node. Without it the host only gets routes to the pods
    #[arg(long, value_name = "NAME")]
    pub node: Option<String>,
    /// The folder from which the container runtime reads its network configuration
    #[arg(long, value_name = "DIR", default_value = "/etc/cni/net.d")]
    cni_conf_dir: PathBuf,
    /// Whose CNI plugins the configuration names
    #[arg(long, value_name = "MAKER", default_value = "keelson")]
    plugins: Maker,
    /// When pod traffic between nodes goes inside VXLAN, on UDP port 4789. All nodes must agree
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    encapsulation: Encapsulation,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let client = keelson_client::connect(options.kubeconfig.as_deref(), "keelson-network").await?;
    let mut events = keelson_client::watch(Api::<Node>::all(client), watcher::Config::default());
    let netlink = Netlink::open()?;
    let (mut nodes, mut tunnel) = (Nodes::default(), Tunnel::default());
    let mut repair = tokio::time::interval(REPAIR_PERIOD);
    loop {
        let changed = tokio::select! {
            event = events.next() => nodes.observe(event.context("the watch of nodes ended")?),
            _ = repair.tick() => true,
        };
        let Some(members) = nodes.listed.as_ref().filter(|_| changed) else { continue };
        if let Err(error) = apply(&netlink, &mut tunnel, members, &options).await {
            warn!("the pod network is not up to date: {error:#}");
        }
    }
}

/// The nodes as last listed. Nothing is removed from the kernel on the word of half a list.
#[derive(Default)]
struct Nodes {
    listed: Option<BTreeMap<String, Member>>,
    listing: BTreeMap<String, Member>,
}

impl Nodes {
    /// Returns whether the pod network is affected.
    fn observe(&mut self, event: Event<Node>) -> bool {
        match (event, &mut self.listed) {
            (Event::Init, _) => self.listing.clear(),
            (Event::InitApply(node), _) => drop(self.listing.insert(node.name_any(), Member::from(&node))),
            (Event::InitDone, listed) => {
                *listed = Some(std::mem::take(&mut self.listing));
                return true;
            }
            (Event::Apply(node), Some(listed)) => {
                let member = Member::from(&node);
                return listed.insert(node.name_any(), member.clone()) != Some(member);
            }
            (Event::Delete(node), Some(listed)) => return listed.remove(&node.name_any()).is_some(),
            (Event::Apply(_) | Event::Delete(_), None) => {}
        }
        false
    }
}

/// Removes the routes and the tunnel that an agent made.
pub async fn withdraw(netlink: &Netlink) -> anyhow::Result<()> {
    Tunnel::default().close(netlink).await?;
    for route in netlink.node_routes().await? {
        netlink.delete_node_route(route).await?;
    }
    Ok(())
}

async fn route(netlink: &Netlink, tunnel: &mut Tunnel, link: Option<&Link>, paths: &Paths) -> anyhow::Result<()> {
    let plan = paths.plan(&netlink.node_routes().await?);
    // One unreachable node must not keep the others from being routed.
    for route in plan.delete {
        netlink.delete_node_route(route).await.unwrap_or_else(|error| warn!("{error}"));
    }
    if let Some(link) = link {
        plan.add.iter().for_each(|route| tunnel.doubt(route.to, &paths.peers));
        tunnel.lead_to(netlink, link, &paths.peers).await.unwrap_or_else(|error| warn!("{error}"));
    }
    for route in plan.add {
        let link = link.filter(|_| route.via == route.to.addr());
        netlink.add_node_route(route, link).await.unwrap_or_else(|error| warn!("{error} via {}", route.via));
    }
    Ok(())
}

async fn apply(
    netlink: &Netlink,
    tunnel: &mut Tunnel,
    members: &BTreeMap<String, Member>,
    options: &Options,
) -> anyhow::Result<()> {
    let paths = routes::paths(members, options.node.as_deref(), &netlink.networks().await?, options.encapsulation);
    let own = options.node.as_ref().and_then(|name| members.get_key_value(name));
    let (mut mtu, mut link) = (DEFAULT_MTU, None);
    if let Some((name, own)) = own
        && let Some(&address) = own.addresses.first()
    {
        mtu = netlink.mtu_at(address).await?.unwrap_or(mtu);
        if paths.peers.is_empty() {
            tunnel.close(netlink).await?;
        } else {
            // Pods that started before there was a tunnel learn its MTU from their node's ICMP errors.
            mtu = inner_mtu(mtu, address);
            let opened = tunnel.open(netlink, name, address, &own.pod_ranges, mtu).await;
            link = opened.inspect_err(|error| warn!("nodes on other networks cannot be reached: {error}")).ok();
        }
    }
    route(netlink, tunnel, link.as_ref(), &paths).await?;
    let Some((_, own)) = own.filter(|(_, own)| !own.pod_ranges.is_empty()) else { return Ok(()) };
    let ranges = own.pod_ranges.iter().copied().map(Range::try_from).collect::<Result<_, _>>()?;
    let network = Network { ranges, mtu, state_dir: default_state_dir() };
    let folder = &options.cni_conf_dir;
    publish(folder, &network.into_list(options.plugins))
        .with_context(|| format!("cannot write the CNI configuration in {}", folder.display()))
}

/// The runtime watches the folder, so the file appears whole and only when it changes.
fn publish(folder: &Path, list: &serde_json::Value) -> std::io::Result<()> {
    let (path, text) = (folder.join("10-keelson.conflist"), format!("{list:#}\n"));
    if std::fs::read_to_string(&path).is_ok_and(|present| present == text) {
        return Ok(());
    }
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(text.as_bytes())?;
    file.persist(&path)?;
    info!(path = %path.display(), "wrote the CNI configuration");
    Ok(())
}
