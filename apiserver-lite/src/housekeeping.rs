//! Work that no request asks for: expiring events and history, and seeing definitions through their life.

use std::{
    collections::{HashSet, VecDeque},
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{StreamExt, future::join_all, stream};
use jiff::Timestamp;
use keelson_resources::definition;
use serde_json::Value;
use tokio::time::{sleep, timeout};

use crate::{
    bootstrap,
    catalog::{self, DEFINITIONS},
    json::Json,
    rest::delete,
    server::Server,
    status::{Result, unless_raced},
    store::{Mutation, Object, Objects, Revision, Store},
};

const PERIOD: Duration = Duration::from_secs(30);
/// How often a definition that is being deleted looks whether its objects' finalizers have let go.
const CLEANUP_PERIOD: Duration = Duration::from_secs(1);
/// How often each of several servers says that it is present, and looks which others are.
const ROLL_CALL_PERIOD: Duration = Duration::from_secs(2);
const CLEANUP_FINALIZER: &str = "customresourcecleanup.apiextensions.k8s.io";

pub(crate) async fn run(server: &Arc<Server>, event_ttl: Duration) -> Infallible {
    tokio::select! {
        never = periodic(server, event_ttl) => never,
        never = definitions(server) => never,
        never = Box::pin(roll_call(server)), if server.store.is_shared() => never,
    }
}

async fn roll_call(server: &Arc<Server>) -> Infallible {
    loop {
        sleep(ROLL_CALL_PERIOD).await;
        if server.store.catch_up().await.is_ok() {
            report("advertise the API servers", bootstrap::advertise(server).await);
        }
    }
}

/// Writes objects back as they are, which encrypts them with the first provider. Whoever came first has done the same.
pub(crate) async fn encrypt_anew(store: &Store, stale: Objects) -> Result<()> {
    // A custom object that is newer than its definition passes for current, so the definition is written last.
    let collections: HashSet<_> = stale.iter().map(|(collection, _)| Arc::clone(collection)).collect();
    let count = stale.len();
    write_back(store, stale).await?;
    let definitions = collections.iter().filter_map(|collection| store.get(DEFINITIONS, "", collection));
    let definitions: Objects = definitions.map(|definition| (DEFINITIONS.into(), definition)).collect();
    write_back(store, definitions).await?;
    if count > 0 {
        tracing::info!(objects = count, "rewrote objects with the first encryption provider");
    }
    Ok(())
}

async fn write_back(store: &Store, objects: Objects) -> Result<()> {
    for batch in objects.chunks(64) {
        let mut writes = Vec::new();
        for (collection, object) in batch {
            writes.push(store.write(collection, object.key.clone(), Mutation::Update(object.revision, object.value())));
        }
        join_all(writes).await.into_iter().try_for_each(|outcome| unless_raced(outcome).map(drop))?;
    }
    Ok(())
}

pub(crate) fn report(task: &str, outcome: Result<()>) {
    if let Err(status) = outcome {
        tracing::warn!(%status, "cannot {task}");
    }
}

async fn periodic(server: &Arc<Server>, event_ttl: Duration) -> Infallible {
    let mut timeline = Timeline::default();
    loop {
        if let Some(revision) = timeline.advance(Instant::now(), server.store.revision(), event_ttl) {
            let events = server.store.snapshot("events");
            let expired = events.iter("").filter(|event| event.revision <= revision).cloned().collect();
            report("expire events", purge(&server.store, "events", expired).await);
        }
        keelson_process::trim_heap();
        sleep(PERIOD.min(event_ttl).max(CLEANUP_PERIOD)).await;
        server.store.compact();
        server.openapi.forget().await;
        report("restore the built-in objects", bootstrap::maintain(server).await);
    }
}

/// Which revision the store had when. It tells an event's age without trusting the times in it, or the wall clock.
#[derive(Default)]
struct Timeline(VecDeque<(Instant, Revision)>);

impl Timeline {
    /// Notes the present, and returns the newest revision that has become older than `age`.
    fn advance(&mut self, now: Instant, revision: Revision, age: Duration) -> Option<Revision> {
        self.0.push_back((now, revision));
        let old = self.0.partition_point(|(then, _)| now.duration_since(*then) >= age);
        self.0.drain(..old).next_back().map(|(_, revision)| revision)
    }
}

/// Removes objects without ceremony, but not one that has changed meanwhile.
async fn purge(store: &Store, collection: &str, objects: Vec<Arc<Object>>) -> Result<()> {
    let remove = |object: Arc<Object>| {
        store.write(collection, object.key.clone(), Mutation::Delete(object.revision, object.value()))
    };
    let mut removals = stream::iter(objects).map(remove).buffer_unordered(64);
    while let Some(outcome) = removals.next().await {
        unless_raced(outcome)?;
    }
    Ok(())
}

/// Judged by the kinds that it serves, so that the settled definitions are not parsed on every round.
fn needs_attention(stored: &Object) -> bool {
    catalog::custom_kinds(stored).first().is_none_or(|kind| kind.is_terminating())
}

async fn definitions(server: &Arc<Server>) -> Infallible {
    loop {
        let snapshot = server.store.snapshot(DEFINITIONS);
        let mut cleaning = false;
        for stored in snapshot.iter("").filter(|stored| needs_attention(stored)) {
            let value = stored.value();
            if value["metadata"]["finalizers"].items().iter().any(|finalizer| finalizer == CLEANUP_FINALIZER)
                && value.is_being_deleted()
            {
                cleaning = true;
                report("delete a definition's objects", clean_up(server, stored, value).await);
            } else if !definition::is_established(&value) {
                // Its names may have become free.
                let establish = |value: &mut Value| {
                    let rivals = catalog::rivals(&server.store, value);
                    definition::establish(value, &rivals, Timestamp::now());
                    Ok(())
                };
                report("establish a definition", server.edit(DEFINITIONS, "", value.name(), &establish).await);
            }
        }
        let mut changes = server.store.follow(DEFINITIONS, snapshot.revision);
        drop(snapshot);
        let _ = timeout(if cleaning { CLEANUP_PERIOD } else { Duration::MAX }, changes.next()).await;
    }
}

/// Deletes a definition's objects, and lets the definition go once they are gone.
async fn clean_up(server: &Arc<Server>, stored: &Object, mut definition: Value) -> Result<()> {
    let (store, collection) = (&server.store, stored.key.name());
    let objects = store.snapshot(collection).iter("").cloned().collect();
    match catalog::custom_kinds(stored).first().cloned() {
        Some(kind) => {
            drop(bootstrap::own_call(server, kind, "", "").delete_all(objects, &delete::Options::default()).await?)
        }
        None => purge(store, collection, objects).await?,
    }
    if store.snapshot(collection).iter("").next().is_some() {
        return Ok(());
    }
    let mut finalizers = definition["metadata"]["finalizers"].items().to_vec();
    finalizers.retain(|finalizer| finalizer != CLEANUP_FINALIZER);
    let mutation = if finalizers.is_empty() {
        definition.unset(&["metadata", "finalizers"]);
        Mutation::Delete(stored.revision, definition)
    } else {
        definition.set(&["metadata", "finalizers"], finalizers);
        Mutation::Update(stored.revision, definition)
    };
    unless_raced(store.write(DEFINITIONS, stored.key.clone(), mutation).await).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_revision_expires_once_its_age_has_passed() {
        let (mut timeline, start, hour) = (Timeline::default(), Instant::now(), Duration::from_secs(3600));
        assert_eq!(timeline.advance(start, 10, hour), None);
        assert_eq!(timeline.advance(start + hour / 2, 20, hour), None);
        assert_eq!(timeline.advance(start + hour, 30, hour), Some(10));
        assert_eq!(timeline.advance(start + hour * 2, 40, hour), Some(30));
    }
}
