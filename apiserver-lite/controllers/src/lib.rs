//! The workload, network, storage and lifecycle controllers.
//!
//! `observe` keeps one indexed cache for each resource. For every change, each controller names the keys that it
//! affects. For each of those, the controller makes a `plan`: a list of writes, from the caches and the time alone.
//! `apply` sends them, and `reconcile`, the one loop that all controllers share, holds the key until the caches show
//! those writes, so that no decision is made twice.

mod apply;
mod autoscaling;
mod catalog;
mod certificates;
mod cluster;
mod conditions;
mod network;
mod nodes;
mod observe;
mod options;
mod ownership;
mod plan;
mod pods;
mod questions;
mod reconcile;
#[cfg(test)]
mod simulation;
mod storage;
mod values;
mod workloads;

pub use options::Options;
use options::Settings;

/// The name of upstream's twin, which is also its field manager and its lease. Sharing it keeps the two from both leading.
const NAME: &str = "kube-controller-manager";

/// Runs the chosen controllers until leadership is lost.
pub async fn run(options: Options) -> anyhow::Result<()> {
    let (controllers, settings) = (catalog::choose(&options.controllers)?, options.settings()?);
    let client = keelson_client::connect(options.kubeconfig.as_deref(), NAME).await?;
    let work = Box::pin(reconcile::run(client.clone(), controllers, settings));
    if options.leader_elect {
        options.election.lead(client, NAME, work).await?;
    } else {
        work.await;
    }
    Ok(())
}
