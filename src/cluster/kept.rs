//! A cluster whose processes are gone and whose files are whole: after `down --keep`, or a reboot.

use std::fs;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::parser::ValueSource;
use clap::{ArgMatches, Command};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use keelson_proxy::MODE_ANNOTATION;
use kube::{Api, Client};
use serde_json::{Value, json};

use super::layout::Layout;
use super::spec::Spec;

/// The mark of a cluster that has once been whole. What an interrupted first `up` leaves has none.
const MARK: &str = "complete";

pub(super) fn mark(layout: &Layout) -> anyhow::Result<()> {
    fs::write(layout.root.join(MARK), "").with_context(|| format!("cannot write in {}", layout.root.display()))
}

/// Comes first in a removal, so that one that is interrupted leaves nothing that passes for whole.
pub(super) fn unmark(layout: &Layout) {
    let _ = fs::remove_file(layout.root.join(MARK));
}

pub(super) fn is_whole(layout: &Layout) -> bool {
    layout.root.join(MARK).exists()
}

/// The names of the options that were written out, as against left at their defaults.
#[derive(Debug, Default)]
pub(super) struct Given(Vec<String>);

impl clap::Args for Given {
    fn augment_args(command: Command) -> Command {
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        command
    }
}

impl clap::FromArgMatches for Given {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = matches.ids().filter(|id| matches.value_source(id.as_str()) == Some(ValueSource::CommandLine));
        Ok(Self(given.map(ToString::to_string).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|given| *self = given)
    }
}

impl Given {
    pub(super) fn has(&self, option: &str) -> bool {
        self.0.iter().any(|given| given == option)
    }

    /// The first setting that was asked for and that `stored` does not have. Each is named as its option is, but for
    /// the case and an ending.
    fn conflict(&self, asked: &Value, stored: &Value) -> Option<(String, Value)> {
        let is_given = |key: &str| self.0.iter().any(|option| key.to_lowercase().starts_with(&option.replace('_', "")));
        let (key, _) =
            asked.as_object()?.iter().find(|(key, value)| is_given(key) && stored[key.as_str()] != **value)?;
        Some((key.clone(), stored[key.as_str()].clone()))
    }
}

/// The options that the cluster was made with. They may be repeated or left out, but not changed.
pub(super) fn spec(layout: &Layout, asked: &Spec, given: &Given) -> anyhow::Result<Spec> {
    let stored = Spec::load(layout)?;
    let conflict = given.conflict(&json!(asked), &json!(stored)).map(|(key, value)| format!("{key}: {value}"));
    require_no_conflict(layout, conflict).map(|()| stored)
}

pub(super) fn require_no_conflict(layout: &Layout, conflict: Option<String>) -> anyhow::Result<()> {
    ensure!(
        conflict.is_none(),
        "the cluster \"{}\" was kept with {}; leave that option out, or remove the cluster with {}",
        layout.name,
        conflict.unwrap_or_default(),
        layout.command("down")
    );
    Ok(())
}

/// The Nodes still say what was true before. Each proxy writes this anew once the services are back in the kernel.
pub(super) async fn forget_proxies(api: &Client, spec: &Spec) -> anyhow::Result<()> {
    let patch = json!({"metadata": {"annotations": {MODE_ANNOTATION: null}}}).to_string();
    for node in spec.node_hosts() {
        let request = http::Request::patch(format!("/api/v1/nodes/{node}"))
            .header(http::header::CONTENT_TYPE, "application/merge-patch+json");
        match api.request_text(request.body(patch.clone().into_bytes())?).await {
            Err(error) if keelson_client::status_code(&error) != Some(404) => return Err(error.into()),
            _ => {}
        }
    }
    Ok(())
}

/// Waits for a heartbeat of each kubelet that is later than `since`.
pub(super) async fn kubelets(
    api: &Client,
    spec: &Spec,
    since: Timestamp,
    waiting_for: &mut String,
) -> anyhow::Result<()> {
    let leases = Api::<Lease>::namespaced(api.clone(), "kube-node-lease");
    for node in spec.node_hosts() {
        *waiting_for = format!("the kubelet on {node}");
        let renewed = |lease: Lease| Some(lease.spec?.renew_time?.0);
        while leases.get_opt(&node.to_string()).await?.and_then(renewed).is_none_or(|time| time < since) {
            tokio::time::sleep(Duration::from_millis(15)).await;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_option_that_was_written_out_can_conflict() {
        let stored = json!({"nodes": 1, "offline": true, "registryPorts": []});
        let asked = json!({"nodes": 2, "offline": true, "registryPorts": [5000]});
        for (given, expected) in [("offline", None), ("nodes", Some("nodes")), ("registry_port", Some("registryPorts"))]
        {
            let conflict = Given(vec![given.into()]).conflict(&asked, &stored);
            assert_eq!(conflict.as_ref().map(|(key, _)| key.as_str()), expected);
        }
    }
}
