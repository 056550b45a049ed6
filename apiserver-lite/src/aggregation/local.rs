//! The APIServices that stand for this server's own APIs. They route nothing, and are there for clients that list them.

use std::{collections::BTreeSet, convert::Infallible, sync::Arc};

use keelson_resources::Resource;
use serde_json::{Value, json};

use super::{API_SERVICES, Priority};
use crate::{
    bootstrap,
    catalog::{self, DEFINITIONS},
    json::Json,
    server::Server,
    status::{Result, Status, unless_raced},
    store::{Mutation, Snapshot},
};

const MANAGED: &str = "kube-aggregator.kubernetes.io/automanaged";

fn versions<'a>(rows: impl Iterator<Item = &'a Resource>) -> BTreeSet<(&'a str, &'a str)> {
    rows.map(|row| (row.group.as_str(), row.version.as_str())).collect()
}

fn service(group: &str, version: &str, managed: &str, priority: Priority) -> Value {
    json!({
        "apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService",
        "metadata": {"name": format!("{version}.{group}"), "labels": {MANAGED: managed}},
        "spec": {
            "group": group, "version": version,
            "groupPriorityMinimum": priority.group, "versionPriority": priority.version,
        },
    })
}

pub(crate) fn builtin_services() -> Vec<Value> {
    let versions = versions(keelson_resources::builtin().iter()).into_iter();
    versions.map(|(group, version)| service(group, version, "onstart", Priority::BUILTIN)).collect()
}

/// Keeps one for each version that some CustomResourceDefinition serves.
pub(super) async fn list_definitions(server: &Arc<Server>) -> Infallible {
    loop {
        let definitions = server.store.snapshot(DEFINITIONS);
        let mut changes = server.store.follow(DEFINITIONS, definitions.revision);
        if let Err(status) = Box::pin(reconcile(server, definitions)).await {
            tracing::warn!(%status, "cannot list the custom resources' versions as APIServices");
        }
        let _ = changes.next().await;
    }
}

async fn reconcile(server: &Arc<Server>, definitions: Snapshot) -> Result<()> {
    let kinds: Vec<_> = definitions.iter("").flat_map(|stored| catalog::custom_kinds(stored).to_vec()).collect();
    let mut wanted = versions(kinds.iter().map(|kind| &*kind.resource));
    let services: Vec<_> = server.store.snapshot(API_SERVICES).iter("").cloned().collect();
    for stored in &services {
        let (version, group) = stored.key.name().split_once('.').unwrap_or_default();
        if wanted.remove(&(group, version)) {
            continue;
        }
        let service = stored.value();
        if service["metadata"]["labels"][MANAGED] == "true" && service["spec"]["service"].is_null() {
            let removal = Mutation::Delete(stored.revision, service);
            unless_raced(server.store.write(API_SERVICES, stored.key.clone(), removal).await)?;
        }
    }
    let kind = server.catalog.of("apiregistration.k8s.io/v1", "APIService").ok_or_else(Status::no_such_path)?;
    for (group, version) in wanted {
        let service = service(group, version, "true", Priority::CUSTOM);
        let call = bootstrap::own_call(server, Arc::clone(&kind), "", service.name());
        // Another server may have come first.
        call.create(service).await.map(drop).or_else(|status| call.current().map(drop).map_err(|_| status))?;
    }
    Ok(())
}
