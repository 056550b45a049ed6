//! Hollow nodes: many kubelets in one process, for trying a control plane at scale without machines.
//!
//! Each registers, renews its lease, admits, plans and reports as any kubelet does, under its own node's identity. Only
//! the planner's steps are simulated, in `pod::perform::simulated`. No runtime, cgroup or file is touched.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures::stream::{FuturesUnordered, StreamExt};
use http::HeaderValue;
use keelson_conventions::Quantity;
use keelson_cri::{Runtime, v1};
use parking_lot::Mutex;
use serde_json::json;

use crate::kubelet::{Kubelet, Parts};
use crate::sources::services::Services;
use crate::{dispatch, node};

/// Set to `true` on every hollow node.
pub const SIMULATED_LABEL: &str = "keelson.dev/simulated";
/// Nothing can be found or made there.
const NOWHERE: &str = "/proc/hollow";
/// Nodes that start together would also renew their leases together for ever, which no real cluster does.
const STAGGER: Duration = Duration::from_millis(10);

#[derive(clap::Args, Debug)]
pub struct HollowOptions {
    /// How to reach the API server, as a user who may impersonate nodes
    #[arg(long, value_name = "FILE")]
    kubeconfig: PathBuf,
    /// How many nodes to simulate
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    nodes: u16,
    /// The number of the first, which is named hollow-N
    #[arg(long, value_name = "N", default_value_t = 1)]
    first: u16,
}

/// Runs the nodes. It returns only if one fails.
pub async fn hollow(options: HollowOptions) -> anyhow::Result<()> {
    let last = options.first.checked_add(options.nodes - 1).context("hollow nodes are numbered up to 65535")?;
    keelson_process::raise_descriptor_limit();
    let client = keelson_client::connect(Some(&options.kubeconfig), "kubelet").await?;
    let runtime = Runtime::new(NOWHERE)?;
    let capacity = [
        ("cpu", Quantity::from_value(32)),
        ("memory", Quantity::from_bytes(128 << 30)),
        ("ephemeral-storage", Quantity::from_bytes(1 << 40)),
        ("pods", Quantity::from_value(110)),
    ];
    let capacity = capacity.into_iter().map(|(name, amount)| (name.to_owned(), amount)).collect();
    let machine = keelson_node::Node::simulated(capacity, runtime.clone())?;

    let mut nodes = FuturesUnordered::new();
    for number in options.first..=last {
        let node_name = format!("hollow-{number}");
        let parts = Parts {
            root_dir: NOWHERE.into(),
            client: Some(as_node(client.clone(), &node_name)?),
            node_name,
            // Without an address, no real node makes a route to it.
            node_ips: Vec::new(),
            cloud: node::Cloud::None,
            runtime: runtime.clone(),
            runtime_version: v1::VersionResponse {
                runtime_name: "simulated".into(),
                runtime_version: env!("CARGO_PKG_VERSION").into(),
                ..Default::default()
            },
            node: machine.clone(),
            simulation: Some(Simulation { number, leases: Mutex::default() }),
        };
        nodes.push(run(parts, STAGGER * u32::from(number - options.first)));
    }
    tracing::info!("simulating hollow-{} to hollow-{last}: their pods run nothing", options.first);
    nodes.next().await.context("there is no node")?
}

async fn run(parts: Parts, delay: Duration) -> anyhow::Result<()> {
    tokio::time::sleep(delay).await;
    let config = serde_json::from_value(json!({"pluginInterfaces": []}))?;
    let kubelet = Arc::new(Kubelet::assemble(config, parts).await?);
    let mut registration = node::registration(&kubelet, [(SIMULATED_LABEL.into(), "true".into())].into());
    registration.spec.get_or_insert_default().pod_cidr = kubelet.simulation.as_ref().map(Simulation::range);
    kubelet.node_object.send_replace(Arc::new(registration.clone()));
    tokio::spawn(node::maintain(kubelet.clone(), registration));
    if let Some(client) = &kubelet.client {
        tokio::spawn(Services::follow(kubelet.clone(), client.clone()));
    }
    let (_no_monitor, verdicts) = tokio::sync::mpsc::unbounded_channel();
    dispatch::run(kubelet, verdicts).await
}

/// So that the node authorizer and node restriction do for each request what they would for a real node's.
fn as_node(client: kube::Client, name: &str) -> anyhow::Result<kube::Client> {
    let user = HeaderValue::try_from(format!("system:node:{name}"))?;
    let service = tower::service_fn(move |mut request: http::Request<kube::client::Body>| {
        request.headers_mut().insert("impersonate-user", user.clone());
        request.headers_mut().insert("impersonate-group", HeaderValue::from_static("system:nodes"));
        let client = client.clone();
        async move { client.send(request).await }
    });
    Ok(kube::Client::new(service, "default"))
}

/// All that a hollow node has in place of a runtime: its pods' addresses.
pub(crate) struct Simulation {
    number: u16,
    /// The last byte of each pod's address, by uid.
    leases: Mutex<HashMap<String, u8>>,
}

impl Simulation {
    /// In 240.0.0.0/4, which is reserved: it takes nothing from the real nodes' range, and leads to nobody.
    fn address(&self, last: u8) -> IpAddr {
        let [high, low] = self.number.to_be_bytes();
        Ipv4Addr::new(240, high, low, last).into()
    }

    fn range(&self) -> String {
        format!("{}/24", self.address(0))
    }

    pub(crate) fn lease_address(&self, uid: &str) -> Option<IpAddr> {
        let mut leases = self.leases.lock();
        let free = (2..u8::MAX).find(|last| !leases.values().any(|taken| taken == last))?;
        leases.insert(uid.into(), free);
        Some(self.address(free))
    }

    pub(crate) fn release_address(&self, uid: &str) {
        self.leases.lock().remove(uid);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_come_from_the_nodes_own_range_until_it_is_full() {
        let simulation = Simulation { number: 1000, leases: Mutex::default() };
        let leased = Vec::from_iter((0..300).filter_map(|pod| simulation.lease_address(&pod.to_string())));
        assert_eq!((simulation.range().as_str(), leased.len()), ("240.3.232.0/24", 253));
        simulation.release_address("7");
        assert_eq!(simulation.lease_address("next"), Some(leased[7]));
    }
}
