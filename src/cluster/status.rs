//! `keelson status`: what runs where.

use std::process::ExitCode;
use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use keelson_proxy::{DRAINING_ANNOTATION, MODE_ANNOTATION};
use kube::api::ListParams;
use kube::{Api, ResourceExt};

use super::component::Component;
use super::host::{self, Request, State};
use super::layout::Layout;
use super::spec::Spec;
use super::topology::Host;

/// The status is wanted most when the API does not answer.
const API_PATIENCE: Duration = Duration::from_secs(2);

pub(super) async fn run(layout: &Layout) -> anyhow::Result<ExitCode> {
    let spec = Spec::load(layout)?;
    let api = Api::<Node>::all(layout.client().await?);
    let nodes = tokio::time::timeout(API_PATIENCE, api.list(&ListParams::default())).await;
    let nodes = nodes.ok().and_then(Result::ok).map(|list| list.items).unwrap_or_default();

    let (mut rows, mut whole) = (vec![["HOST", "ADDRESS", "COMPONENT", "STATE"].map(String::from)], true);
    for host in spec.hosts() {
        let address = spec.ip_family.list(|family| host.ip(family));
        let mut add =
            |component: String, state: String| rows.push([host.to_string(), address.clone(), component, state]);
        let Ok(states) = host::ask(layout, host, Request::Status).await else {
            add("-".into(), "down".into());
            whole = false;
            continue;
        };
        if spec.components(host).is_empty() {
            add("-".into(), State::Running.to_string());
        }
        for &component in spec.components(host) {
            let state = states.get(&component).copied().unwrap_or(State::Stopped);
            let detail = (component == Component::Proxy && state == State::Running).then(|| proxy_detail(&nodes, host));
            add(component.to_string(), format!("{state}{}", detail.flatten().unwrap_or_default()));
            whole &= state == State::Running;
        }
    }

    let mut report = format!("Cluster:    {}\nAPI:        https://127.0.0.1:{}\n", layout.name, spec.api_port);
    report += &format!("Kubeconfig: {}\n\n", layout.kubeconfig().display());
    let width = rows.iter().map(|[_, address, ..]| address.len()).max().unwrap_or_default();
    let host_width = rows.iter().map(|[host, ..]| host.len()).max().unwrap_or_default();
    for [host, address, component, state] in &rows {
        report += &format!("{host:host_width$}   {address:width$}   {component:11}   {state}\n");
    }
    print!("{report}");
    Ok(if whole { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn proxy_detail(nodes: &[Node], host: Host) -> Option<String> {
    let annotations = nodes.iter().find(|node| node.name_any() == host.to_string())?.annotations();
    let draining =
        annotations.get(DRAINING_ANNOTATION).map(|modes| format!("; {modes} still draining")).unwrap_or_default();
    Some(format!(" ({}{draining})", annotations.get(MODE_ANNOTATION)?))
}
