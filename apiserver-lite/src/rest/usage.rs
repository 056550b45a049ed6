//! NodeMetrics and PodMetrics: the stored nodes and pods that a request selects, each with what it uses now.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use futures::{StreamExt, stream};
use http::StatusCode;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    Call,
    selection::Selection,
    view::{Page, View},
};
use crate::{
    http::response::Response,
    json::{self, Json},
    status::{Result, Status},
    store::Object,
    usage::{Reading, Usage},
};

const KUBELETS_AT_ONCE: usize = 256;
const FAILURES_NAMED: usize = 5;

/// A list leaves out what a silent kubelet runs, and says so in a warning.
pub(super) async fn serve(call: &Call, view: View) -> Result<Response> {
    let subjects = subjects(call)?;
    let nodes: BTreeSet<String> = subjects.iter().map(|subject| node(subject).to_owned()).collect();
    let asked = stream::iter(nodes).map(|node| {
        let server = Arc::clone(&call.server);
        async move {
            let reading = server.meter.read(&server, &node).await;
            (node, reading)
        }
    });
    let readings: BTreeMap<_, _> = asked.buffer_unordered(KUBELETS_AT_ONCE).collect().await;
    let mut failures = readings.values().filter_map(|reading| reading.as_ref().err());
    let mut objects = subjects.iter().filter_map(|subject| {
        let metrics = metrics(call, &subject.value(), readings.get(node(subject))?.as_ref().ok()?)?;
        Some(Arc::new(Object::unsaved(subject.key.clone(), &metrics)))
    });
    if call.name.is_empty() {
        call.warn(failures.by_ref().take(FAILURES_NAMED).map(Status::to_string));
        if let others @ 1.. = failures.count() {
            call.warn([format!("no metrics from {others} more nodes")]);
        }
        let revision = call.server.store.revision();
        return Ok(view.respond_list(Page { objects: objects.collect(), revision, next: None, remaining: None }));
    }
    let object =
        objects.next().ok_or_else(|| failures.next().cloned().unwrap_or_else(|| call.not_found(&call.name)))?;
    Ok(view.respond(StatusCode::OK, &object))
}

/// Selectors are those of the core resource that has the same name.
fn subjects(call: &Call) -> Result<Vec<Arc<Object>>> {
    let Call { server, user, namespace, name, .. } = call;
    let kind =
        server.catalog.find(&server.store, "", "v1", &call.resource().plural).ok_or_else(Status::no_such_path)?;
    let snapshot = server.store.snapshot(kind.collection());
    let core = Call::on_behalf(Arc::clone(server), kind, Arc::clone(user), namespace, name);
    let selection = Selection::of(&Call { query: call.query.clone(), ..core })?;
    Ok(selection.select(&snapshot, None).filter(|subject| !node(subject).is_empty()).cloned().collect())
}

fn node(subject: &Object) -> &str {
    if subject.key.namespace().is_empty() { subject.key.name() } else { subject.node() }
}

fn metrics(call: &Call, subject: &Value, reading: &Reading) -> Option<Value> {
    let metadata = json!({"name": subject.name(), "creationTimestamp": json::timestamp(Timestamp::now())});
    let resource = call.resource();
    let mut metrics = json!({"kind": resource.kind, "apiVersion": resource.api_version(), "metadata": metadata});
    if let Some(labels) = subject["metadata"].get("labels") {
        metrics.set(&["metadata", "labels"], labels.clone());
    }
    let oldest = if resource.namespaced {
        let containers = reading.containers(subject.namespace(), subject.name())?;
        let entries = containers.iter().map(|(name, usage)| json!({"name": name, "usage": amounts(usage)}));
        metrics.set(&["metadata", "namespace"], subject.namespace());
        metrics.set(&["containers"], entries.collect::<Value>());
        containers.iter().map(|(_, usage)| *usage).max_by_key(|usage| usage.window)?
    } else {
        let usage = reading.node()?;
        metrics.set(&["usage"], amounts(&usage));
        usage
    };
    metrics.set(&["timestamp"], json::timestamp(oldest.time));
    metrics.set(&["window"], format!("{}s", oldest.window.as_millis() as f64 / 1e3));
    Some(metrics)
}

fn amounts(usage: &Usage) -> Value {
    json!({"cpu": format!("{}n", usage.nano_cores), "memory": format!("{}Ki", usage.memory_bytes / 1024)})
}
