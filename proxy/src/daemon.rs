//! Wires the running proxy together.

use std::sync::Arc;
use std::sync::mpsc::Sender;

use anyhow::{Context, Result};
use futures::FutureExt;
use http::StatusCode;
use k8s_openapi::api::core::v1::ObjectReference;
use keelson_client::Recorder;
use keelson_policy::Policies;
use kube::Api;
use tokio::sync::{mpsc, oneshot};

use crate::config::Config;
use crate::dataplanes::Dataplanes;
use crate::engine::{Engine, Input, Output};
use crate::health::{Health, HealthChecks};
use crate::http::{Handler, not_found, response, serve};
use crate::model::Owner;
use crate::node::{OwnNode, Report};
use crate::observe::Observer;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Nothing is undone on the way out: the kernel carries on, and the next process adopts what it holds.
pub(crate) async fn run(config: Config) -> Result<()> {
    let client = keelson_client::connect(config.kubeconfig.as_deref(), "kube-proxy").await?;
    let name = config.node_name.clone();
    let recorder = Recorder::new(client.clone(), "kube-proxy", Some(&name));
    recorder.normal(&node_reference(&name), "Starting", "");

    let health = Arc::new(Health::new(2 * config.audit_period));
    let (inputs, engine_inputs) = std::sync::mpsc::channel();
    let (engine_outputs, outputs) = mpsc::unbounded_channel();
    let (reports, node_reports) = mpsc::unbounded_channel();
    let addresses = inputs.clone();
    crate::addresses::watch(move |ips| _ = addresses.send(Input::Addresses(ips)))
        .context("cannot watch the node's addresses")?;
    for (address, handler) in [
        (config.healthz_address, health_handler(health.clone())),
        (config.metrics_address, metrics_handler(health.clone(), inputs.clone())),
    ] {
        if let Some(address) = address {
            tokio::spawn(serve(address, handler));
        }
    }

    let policies = Policies::new(keelson_policy::Options {
        node_name: name.clone(),
        enabled: config.network_policy,
        cluster_dns: config.cluster_dns.clone(),
    });
    let enforce = policies.clone().run(client.clone(), recorder.clone());

    let dataplanes = Dataplanes::of_this_node(&config);
    let engine = Engine::new(config, dataplanes, health.clone(), engine_outputs);
    let (finished, outcome) = oneshot::channel();
    let thread = std::thread::Builder::new().name("engine".into());
    thread.spawn(move || finished.send(engine.run(&engine_inputs))).context("cannot start a thread")?;

    let own_node = OwnNode::new(Api::all(client.clone()), name.clone(), inputs.clone(), health.clone(), policies);
    let observer = Observer { client, recorder: recorder.clone(), inputs };
    let deliver = deliver(outputs, &name, &recorder, HealthChecks::new(health), reports);
    let around = Box::pin(async { tokio::join!(observer.run(&name), own_node.run(node_reports), deliver, enforce) });
    tokio::select! {
        outcome = outcome => outcome.context("the engine panicked")?,
        _ = around => Ok(()),
    }
}

/// Takes each of the engine's outputs to where it belongs.
async fn deliver(
    mut outputs: mpsc::UnboundedReceiver<Output>,
    node_name: &str,
    recorder: &Recorder,
    mut health_checks: HealthChecks,
    reports: mpsc::UnboundedSender<Report>,
) {
    while let Some(output) = outputs.recv().await {
        match output {
            Output::Report(report) => _ = reports.send(report),
            Output::HealthChecks(checks) => {
                checks.into_iter().for_each(|(name, check)| health_checks.update(name, check))
            }
            Output::Event { subject, warning, reason, message } => {
                let object = subject.map_or_else(|| node_reference(node_name), |(owner, uid)| reference(owner, uid));
                if warning {
                    recorder.warning(&object, reason, message)
                } else {
                    recorder.normal(&object, reason, message)
                }
            }
        }
    }
}

/// `kubectl describe node` finds events by a uid that is the node's name.
fn node_reference(name: &str) -> ObjectReference {
    let name = Some(name.to_owned());
    ObjectReference { kind: Some("Node".into()), uid: name.clone(), name, ..ObjectReference::default() }
}

fn reference(owner: Owner, uid: Option<String>) -> ObjectReference {
    let (kind, name) = match owner {
        Owner::Service(name) => ("Service", name),
        Owner::Pod(name) => ("Pod", name),
    };
    ObjectReference {
        api_version: Some("v1".into()),
        kind: Some(kind.into()),
        namespace: Some(name.namespace.into()),
        name: Some(name.name.into()),
        uid,
        ..ObjectReference::default()
    }
}

fn health_handler(health: Arc<Health>) -> Handler {
    Arc::new(move |path| std::future::ready(health.answer(path)).boxed())
}

fn metrics_handler(health: Arc<Health>, inputs: Sender<Input>) -> Handler {
    Arc::new(move |path| {
        let at_once = match (path, health.mode()) {
            ("/metrics", _) => {
                let (reply, page) = oneshot::channel();
                _ = inputs.send(Input::Scrape(reply));
                return page.map(|page| response(StatusCode::OK, OPEN_METRICS, page.unwrap_or_default())).boxed();
            }
            ("/proxyMode", Some(mode)) => response(StatusCode::OK, "text/plain", mode.name()),
            ("/healthz", _) => response(StatusCode::OK, "text/plain", "ok"),
            _ => not_found(),
        };
        std::future::ready(at_once).boxed()
    })
}
