//! Cluster DNS, after the Kubernetes DNS-based service discovery specification 1.1.0.
//!
//! Watches of Services and EndpointSlices feed the `catalog`, which turns each changed service into `records` and swaps
//! them into the `zone`. The `server` reads queries over UDP and TCP, `answer` decides each from the zone alone, and what
//! is not the cluster's goes to `forward`.

mod answer;
mod catalog;
mod forward;
mod records;
mod server;
mod zone;

use std::net::{AddrParseError, IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use futures::StreamExt;
use hickory_proto::rr::Name;
use kube::Api;
use kube::runtime::watcher;
use parking_lot::RwLock;

use crate::catalog::Catalog;
use crate::server::Server;
use crate::zone::Zone;

#[derive(clap::Args, Debug)]
pub struct Options {
    /// How to reach the API server [default: the usual places, or the pod's service account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Where to serve, over UDP and TCP
    #[arg(long, value_name = "ADDRESS[:PORT]", value_parser = dns_address)]
    listen: SocketAddr,
    /// The zone that holds the services
    #[arg(long, value_name = "DOMAIN", default_value = "cluster.local", value_parser = domain)]
    cluster_domain: Name,
    /// Resolvers for every other name, tried in order. Without any, such names are refused
    #[arg(long, value_name = "ADDRESS[:PORT]", value_delimiter = ',', value_parser = dns_address)]
    forward: Vec<SocketAddr>,
}

fn dns_address(text: &str) -> Result<SocketAddr, AddrParseError> {
    text.parse::<IpAddr>().map(|ip| SocketAddr::new(ip, 53)).or_else(|_| text.parse())
}

fn domain(text: &str) -> Result<Name, hickory_proto::ProtoError> {
    Name::from_ascii(text)?.append_domain(&Name::root())
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let client = keelson_client::connect(options.kubeconfig.as_deref(), "keelson-dns").await?;
    let mut services = keelson_client::watch(Api::all(client.clone()), watcher::Config::default());
    // Only a headless service's records depend on its endpoints, and the label spares us all the others.
    let headless = watcher::Config::default().labels("service.kubernetes.io/headless");
    let mut slices = keelson_client::watch(Api::all(client), headless);

    let zone = Arc::new(RwLock::new(Zone::new(options.cluster_domain)));
    let server = Server::bind(options.listen, zone.clone(), options.forward).await;
    let mut serving = tokio::spawn(server.with_context(|| format!("cannot listen on {}", options.listen))?.serve());
    let mut catalog = Catalog::default();
    loop {
        tokio::select! {
            Some(event) = services.next() => catalog.observe_service(event, &mut zone.write()),
            Some(event) = slices.next() => catalog.observe_slice(event, &mut zone.write()),
            ended = &mut serving => return ended.context("the DNS server failed"),
        }
    }
}

#[cfg(test)]
mod tests;
