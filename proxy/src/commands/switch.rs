//! Changes the mode node by node, and puts every node back if one fails.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::Node;
use keelson_dataplane::Mode;
use kube::ResourceExt;

use super::proxies::Proxies;
use super::text;
use crate::query::{Query, Verification, WANTED_ANNOTATION};

/// A whole table has to be written and read back.
const PATIENCE: Duration = Duration::from_secs(120);

pub(super) async fn run(proxies: &Proxies, mode: Mode, nodes: &[Node]) -> Result<()> {
    for node in nodes {
        proxies.ask::<()>(&node.name_any(), &Query::Probe(mode)).await.context("nothing was switched")?;
    }
    for (done, node) in nodes.iter().enumerate() {
        if let Err(error) = switch(proxies, &node.name_any(), mode).await {
            let stuck = roll_back(proxies, &nodes[..=done]).await;
            ensure!(stuck.is_empty(), "{error:#}; and the switch could not be rolled back on {}", stuck.join(", "));
            bail!("{error:#}; the switch was rolled back");
        }
    }
    Ok(())
}

async fn want(proxies: &Proxies, node: &str, wanted: Option<String>) -> Result<Verification> {
    proxies.ask_with(node, &Query::Verify, [(WANTED_ANNOTATION.into(), wanted)].into(), PATIENCE).await
}

async fn switch(proxies: &Proxies, node: &str, mode: Mode) -> Result<()> {
    let found = want(proxies, node, Some(mode.to_string())).await?;
    let cause = found.switch_failure.as_deref().unwrap_or("somebody else chose another mode meanwhile");
    ensure!(found.mode == mode, "{node} stays in {} mode: {cause}", found.mode);
    ensure!(found.agrees(), "{node} does not verify in {mode} mode");
    super::print(&text::verification(&found))
}

/// Restores the choice that each node had, and returns the nodes where that failed.
async fn roll_back(proxies: &Proxies, nodes: &[Node]) -> Vec<String> {
    let mut stuck = Vec::new();
    for node in nodes.iter().rev() {
        match want(proxies, &node.name_any(), node.annotations().get(WANTED_ANNOTATION).cloned()).await {
            Ok(Verification { switch_failure: None, .. }) => {}
            Ok(Verification { switch_failure: Some(cause), node, .. }) => stuck.push(format!("{node} ({cause})")),
            Err(error) => stuck.push(format!("{} ({error:#})", node.name_any())),
        }
    }
    stuck
}
