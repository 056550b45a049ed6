//! Asking each APIService's server what it serves, and recording in its condition whether it answered.

use std::{collections::HashMap, convert::Infallible, sync::Arc, time::Duration};

use http::HeaderMap;
use jiff::Timestamp;
use keelson_resources::{User, api_service};
use serde_json::Value;
use tokio::{task::JoinSet, time::sleep};

use super::{API_SERVICES, Extension, Offer, proxy};
use crate::{
    authn::{Identity, MASTERS},
    connect::{self, SLICES},
    json::Json,
    server::Server,
    store::{Change, Cursor, Store},
};

const CHECK_TIME: Duration = Duration::from_secs(5);
const PERIOD: Duration = Duration::from_secs(30);
/// After a failure the wait doubles from here, as a server's pod is often ready a moment before it listens.
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_secs(5);

struct Outage {
    reason: &'static str,
    message: String,
}

/// Runs one task for each APIService that names a Service, and replaces it when its spec changes.
pub(super) async fn supervise(server: &Arc<Server>) -> Infallible {
    // A set stops its task when it is dropped.
    let mut tasks = HashMap::<String, (Value, JoinSet<Infallible>)>::new();
    loop {
        let (snapshot, mut before) = (server.store.snapshot(API_SERVICES), std::mem::take(&mut tasks));
        for stored in snapshot.iter("") {
            let Some(extension) = server.aggregator.extension(stored) else { continue };
            let (name, service) = (extension.name.clone(), stored.value());
            let same = |(known, _): &(Value, _)| known["spec"] == service["spec"] && known.uid() == service.uid();
            let task = before.remove(&name).filter(same).unwrap_or_else(|| {
                let mut task = JoinSet::new();
                task.spawn(monitor(Arc::clone(server), extension, service.clone()));
                (service, task)
            });
            tasks.insert(name, task);
        }
        drop(before);
        server.aggregator.heard.lock().retain(|name, _| tasks.contains_key(name));
        let mut changes = server.store.follow(API_SERVICES, snapshot.revision);
        drop(snapshot);
        let _ = changes.next().await;
    }
}

async fn monitor(server: Arc<Server>, extension: Arc<Extension>, service: Value) -> Infallible {
    let (store, reference, mut retry) = (&server.store, &service["spec"]["service"], FIRST_RETRY);
    loop {
        let [services, slices] = ["services", SLICES].map(|collection| store.follow(collection, store.revision()));
        let outage = match check(store, &extension, reference).await {
            Ok(offer) => {
                server.aggregator.heard.lock().insert(extension.name.clone(), Arc::new(offer));
                None
            }
            Err(outage) => Some(outage),
        };
        record(&server, &service, outage.as_ref()).await;
        let wait;
        (wait, retry) = if outage.is_some() { (retry, LAST_RETRY.min(retry * 2)) } else { (PERIOD, FIRST_RETRY) };
        tokio::select! {
            () = sleep(wait) => {}
            () = touched(services, reference) => {}
            () = touched(slices, reference) => retry = FIRST_RETRY,
        }
    }
}

/// Waits for a change that may concern a Service.
async fn touched(mut changes: Cursor, reference: &Value) {
    let (namespace, name) = (reference["namespace"].text(), reference["name"].text());
    let concerns = |change: &Change| change.object.key.namespace() == namespace && change.object.mentions(name);
    while changes.next().await.is_ok_and(|changes| !changes.iter().any(concerns)) {}
}

async fn check(store: &Store, extension: &Extension, reference: &Value) -> Result<Offer, Outage> {
    let port = reference["port"].as_u64().and_then(|port| port.try_into().ok()).unwrap_or(443);
    connect::backend(store, reference["namespace"].text(), reference["name"].text(), port)
        .map_err(|why| Outage { reason: why.reason(), message: why.to_string() })?;
    ask(store, extension).await.map_err(|cause| Outage {
        reason: "FailedDiscoveryCheck",
        message: format!("failing or missing response: {cause:#}"),
    })
}

async fn ask(store: &Store, Extension { group, version, remote, .. }: &Extension) -> anyhow::Result<Offer> {
    let mut headers = HeaderMap::new();
    proxy::vouch(&User::authenticated("system:kube-aggregator", [MASTERS]), &mut headers)?;
    let list = remote.get(store, &format!("/apis/{group}/{version}"), headers.clone(), CHECK_TIME).await?;
    // Few small servers have OpenAPI, and none needs it.
    let index = remote.get(store, "/openapi/v3", headers, CHECK_TIME).await.unwrap_or_default();
    Offer::new(group, version, &list, &index)
}

async fn record(server: &Server, checked: &Value, outage: Option<&Outage>) {
    let (reason, message) = outage.map_or(("Passed", "all checks passed"), |outage| (outage.reason, &outage.message));
    let change = |service: &mut Value| {
        if service["spec"] == checked["spec"] {
            api_service::set_availability(service, outage.is_none(), reason, message, Timestamp::now());
        }
        Ok(())
    };
    if let Err(status) = server.edit(API_SERVICES, "", checked.name(), &change).await {
        tracing::warn!(name = checked.name(), %status, "cannot record whether an APIService is available");
    }
}
