//! Draws the traffic for load balancer addresses to this node.
//!
//! The controllers give each Service its addresses and one node, and write both in the `record`. A watch reduces the
//! Services to this node's `duties`. While any Service has such an address, the `heartbeat` says that this node can take
//! one, and the `responder` answers for those that it has, with `frames` on the node's `link`. No address is put on an
//! interface: the service proxy takes the packets from there.

mod duties;
mod frames;
mod heartbeat;
mod link;
pub mod record;
mod responder;

use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use clap::ArgAction;
use k8s_openapi::api::core::v1::Node;
use keelson_client::Backoff;
use kube::{Api, Client};
use tokio::sync::watch;

use crate::duties::Duties;
use crate::heartbeat::Heartbeat;
use crate::link::Link;

const NAME: &str = "keelson-balancer";

#[derive(clap::Args, Debug)]
#[group(skip)]
pub struct Options {
    /// Answer ARP and NDP for the load balancer addresses that the controllers give to this node
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_value_t = true, default_missing_value = "true")]
    announce: bool,
    /// How long this node may be silent before its load balancer addresses move to another
    #[arg(long, value_name = "SECONDS", default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    announce_lease_seconds: u16,
}

/// Announces for the Node called `node` for ever, unless that is turned off.
pub async fn run(kubeconfig: Option<&Path>, node: &str, options: &Options) -> anyhow::Result<()> {
    if !options.announce {
        return Ok(());
    }
    let client = keelson_client::connect(kubeconfig, NAME).await?;
    let term = Duration::from_secs(options.announce_lease_seconds.into());
    let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(5));
    // Each round starts from a fresh list, so that a node which was cut off never announces from memory.
    loop {
        let (sender, duties) = watch::channel(Duties::default());
        let ended = tokio::select! {
            () = duties::follow(client.clone(), node, sender) => Ok(()),
            ended = Box::pin(serve(&client, node, term, duties)) => ended,
        };
        match ended {
            Ok(()) => backoff.reset(),
            Err(error) => {
                tracing::warn!("cannot announce load balancer addresses: {error:#}");
                tokio::time::sleep(backoff.fail()).await;
            }
        }
    }
}

/// Returns when the last address of the cluster has gone, or the API server is back after an absence.
async fn serve(client: &Client, name: &str, term: Duration, mut duties: watch::Receiver<Duties>) -> anyhow::Result<()> {
    duties.wait_for(|duties| duties.stand_by).await?;
    let node = Api::<Node>::all(client.clone()).get(name).await.context("cannot read this host's Node")?;
    // The link comes first: a node that cannot answer must not offer to.
    let link = Link::holding(internal_ip(&node).context("this host's Node has no InternalIP")?)?;
    let heartbeat = Heartbeat::new(client.clone(), &node, term);
    let answering = responder::run(&link, duties.clone(), &heartbeat);
    tokio::select! {
        () = heartbeat.keep() => Ok(()),
        ended = answering => ended,
        _ = duties.wait_for(|duties| !duties.stand_by) => Ok(()),
    }
}

fn internal_ip(node: &Node) -> Option<IpAddr> {
    let addresses = node.status.as_ref()?.addresses.as_ref()?;
    addresses.iter().filter(|it| it.type_ == "InternalIP").find_map(|it| it.address.parse().ok())
}
