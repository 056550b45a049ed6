//! Decides when a starting cluster can be used, or has failed.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::anyhow;
use k8s_openapi::api::core::v1::{Endpoints, Node, ServiceAccount};
use keelson_proxy::MODE_ANNOTATION;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use tokio::time::sleep;

use super::component::Component;
use super::host::{self, Request, State};
use super::layout::Layout;
use super::logs;
use super::spec::Spec;

const POLL_PERIOD: Duration = Duration::from_millis(15);

pub(crate) async fn api(client: &Client) -> anyhow::Result<()> {
    while client.request_text(http::Request::get("/readyz").body(Vec::new())?).await.is_err() {
        sleep(POLL_PERIOD).await;
    }
    Ok(())
}

/// Each server lists itself once it is ready.
pub(super) async fn every_api_server(client: &Client, spec: &Spec) -> anyhow::Result<()> {
    let endpoints = Api::<Endpoints>::namespaced(client.clone(), "default");
    let count =
        |own: Endpoints| own.subsets.into_iter().flatten().flat_map(|subset| subset.addresses).flatten().count();
    while spec.is_replicated() && count(endpoints.get("kubernetes").await?) < spec.api_servers().count() {
        sleep(POLL_PERIOD).await;
    }
    Ok(())
}

/// Waits until pods can be created and scheduled. `waiting_for` always names what is still missing.
pub(super) async fn cluster(client: &Client, spec: &Spec, waiting_for: &mut String) -> anyhow::Result<()> {
    let (nodes, accounts) =
        (Api::<Node>::all(client.clone()), Api::<ServiceAccount>::namespaced(client.clone(), "default"));
    loop {
        *waiting_for = match missing(spec, &nodes.list(&ListParams::default()).await?.items) {
            Some(missing) => missing,
            None if accounts.get_metadata_opt("default").await?.is_none() => "the default service account".into(),
            None => return Ok(()),
        };
        sleep(POLL_PERIOD * (u16::from(spec.nodes) + spec.hollow_nodes).div_ceil(4).into()).await;
    }
}

fn missing(spec: &Spec, nodes: &[Node]) -> Option<String> {
    let nodes: HashMap<_, _> = nodes.iter().map(|node| (node.name_any(), node)).collect();
    let real = spec.node_hosts().map(|host| (host.to_string(), spec.kube_proxy.is_none()));
    let hollow = (1..=spec.hollow_nodes).map(|number| (format!("hollow-{number}"), false));
    real.chain(hollow).find_map(|(name, has_own_proxy)| match nodes.get(&name) {
        Some(node) => missing_from(node, has_own_proxy),
        None => Some(format!("{name} to register")),
    })
}

/// The first thing that keeps pods off a node.
pub(crate) fn missing_from(node: &Node, has_own_proxy: bool) -> Option<String> {
    let host = node.name_any();
    let conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let mut taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
    match conditions.into_iter().find(|condition| condition.type_ == "Ready") {
        Some(ready) if ready.status == "True" => {}
        other => {
            return Some(format!(
                "{host} to be ready ({})",
                other.and_then(|c| c.message.as_deref()).unwrap_or("no status")
            ));
        }
    }
    // Other taints are the user's own.
    if let Some(taint) = taints.find(|taint| taint.key.starts_with("node.kubernetes.io/")) {
        return Some(format!("{host} to lose the taint {}", taint.key));
    }
    // The proxy sets this once the services are in the kernel.
    (has_own_proxy && !node.annotations().contains_key(MODE_ANNOTATION)).then(|| format!("the proxy on {host}"))
}

/// Resolves only if a component ends, with the reason.
pub(super) async fn first_death(layout: &Layout, spec: &Spec) -> anyhow::Error {
    loop {
        for host in spec.hosts() {
            let states = match host::ask(layout, host, Request::Status).await {
                Ok(states) => states,
                Err(error) => return error,
            };
            if let Some((&component, state)) = states.iter().find(|(_, state)| **state != State::Running) {
                let log = logs::ending(&layout.log(host, component));
                return anyhow!(
                    "{component} on {host} {state} while starting. Its log ends:\n{log}\n{}",
                    remedy(component)
                );
            }
        }
        sleep(4 * POLL_PERIOD).await;
    }
}

fn remedy(component: Component) -> &'static str {
    match component {
        Component::Proxy => "If this kernel lacks what the mode needs, choose another with --proxy-mode.",
        Component::Containerd => {
            "containerd 1.6 or later is needed, and a file system under /var/lib that can hold overlay mounts."
        }
        _ => "Correct that and try again; KEELSON_LOG=debug makes the components say more.",
    }
}

/// The last line of each component's log, for a cluster that is about to be removed with them.
pub(super) fn last_words(layout: &Layout, spec: &Spec) -> String {
    let logs = spec.hosts().flat_map(|host| spec.components(host).iter().map(move |component| (host, *component)));
    let lines = logs.filter_map(|(host, component)| {
        Some(format!("  {host} {component}: {}", logs::ending(&layout.log(host, component)).lines().last()?.trim()))
    });
    lines.collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::cluster::spec::tests::example;

    #[test]
    fn the_first_thing_that_keeps_pods_off_a_node_is_named() {
        let node = |ready: &str, taint: &str, annotation: &str| {
            let node = json!({
                "metadata": {"name": "node-1", "annotations": {annotation: "ebpf"}},
                "spec": {"taints": [{"key": taint, "effect": "NoSchedule"}]},
                "status": {"conditions": [{"type": "Ready", "status": ready, "message": "no network"}]},
            });
            serde_json::from_value::<Node>(node).unwrap()
        };
        for (node, expected) in [
            (node("False", "own", "x"), "node-1 to be ready (no network)"),
            (
                node("True", "node.kubernetes.io/not-ready", "x"),
                "node-1 to lose the taint node.kubernetes.io/not-ready",
            ),
            (node("True", "own", "x"), "the proxy on node-1"),
            (node("True", "own", MODE_ANNOTATION), "node-2 to register"),
        ] {
            assert_eq!(missing(&example(), &[node]).unwrap(), expected);
        }
    }
}
