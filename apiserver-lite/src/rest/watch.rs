//! Watches. Each is a task with a cursor into its collection's shared history.

use std::{future, mem, sync::Arc, time::Duration};

use bytes::Bytes;
use http::HeaderMap;
use keelson_resources::FieldError;
use tokio::{
    sync::mpsc::{self, error::SendTimeoutError},
    time::{Instant, interval_at, sleep},
};

use super::{
    Call, Slot, convert, list,
    selection::Selection,
    view::{CHUNK_BYTES, View},
};
use crate::{
    catalog::{DEFINITIONS, Kind},
    http::response::{self, Response},
    json, limits,
    server::Server,
    status::{Result, Status},
    store::{Change, Compacted, Cursor, Object, Snapshot},
};

const BOOKMARK_PERIOD: Duration = Duration::from_secs(60);
/// A watch that names no timeout gets a random one, so that clients do not all come back together.
const DEFAULT_SECONDS: std::ops::Range<u64> = 1800..3600;

/// Why a watch ends before its time.
enum End {
    Disconnected,
    Stalled,
    Expired(Compacted),
    Unconvertible(Status),
}

struct Watch {
    server: Arc<Server>,
    kind: Arc<Kind>,
    selection: Selection,
    view: View,
    cursor: Cursor,
    bookmarks: bool,
    columns_sent: bool,
    unsent: Vec<u8>,
    client: mpsc::Sender<Bytes>,
}

pub(crate) fn watch(call: Call, headers: &HeaderMap) -> Result<Response> {
    let (query, store, collection) = (&call.query, &call.server.store, call.kind.collection());
    let (streaming_list, asked) = (query.switch("sendInitialEvents"), list::asked_revision(&call)?);
    if query.get("resourceVersionMatch") != streaming_list.map(|_| "NotOlderThan") {
        let why = "a watch takes sendInitialEvents and resourceVersionMatch=NotOlderThan together, or neither";
        return Err(Status::invalid_option("ListOptions", FieldError::forbidden("resourceVersionMatch", why)));
    }
    list::check_reached(&call, asked)?;
    let seconds = query.number("timeoutSeconds")?.filter(|seconds| *seconds > 0);
    let lifetime = Duration::from_secs(seconds.unwrap_or_else(|| fastrand::u64(DEFAULT_SECONDS)));

    let snapshot = store.snapshot(collection);
    let sends_initial = streaming_list.unwrap_or(asked.is_none());
    let (client, mut chunks) = mpsc::channel(2);
    let selection = Selection::of(&call)?;
    let start = asked.filter(|_| !sends_initial).unwrap_or(snapshot.revision);
    let watch = Watch {
        server: Arc::clone(&call.server),
        kind: Arc::clone(&call.kind),
        view: View::negotiate(&call, headers)?,
        cursor: store.follow_topic(collection, selection.topic(), start),
        selection,
        bookmarks: query.is_on("allowWatchBookmarks"),
        columns_sent: false,
        unsent: Vec::new(),
        client,
    };
    let definition = call.kind.definition.as_ref().map(|_| store.follow(DEFINITIONS, snapshot.revision));
    let name = call.resource().qualified_name().to_owned();
    let over = async move {
        tokio::select! {
            () = sleep(lifetime) => {}
            () = redefined(definition, &name) => {}
        }
    };
    tokio::spawn(watch.run(sends_initial.then_some(snapshot), streaming_list == Some(true), over));
    Ok(response::json_stream(futures::stream::poll_fn(move |context| chunks.poll_recv(context))))
}

/// Waits until a custom resource's definition is deleted or has another spec, which the watch would not follow.
async fn redefined(definitions: Option<Cursor>, name: &str) {
    let Some(mut definitions) = definitions else { return future::pending().await };
    let redefines = |change: &Change| {
        let other_spec = |previous: &Arc<Object>| previous.value()["spec"] != change.object.value()["spec"];
        change.object.key.name() == name && (change.deleted || change.previous.as_ref().is_some_and(other_spec))
    };
    while definitions.next().await.is_ok_and(|changes| !changes.iter().any(redefines)) {}
}

impl Watch {
    async fn run(mut self, initial: Option<Snapshot>, mark_initial: bool, over: impl Future<Output = ()>) {
        self.server.metrics.watches.inc();
        let outcome = async {
            if let Some(snapshot) = initial {
                self.send_initial(snapshot, mark_initial).await?;
            }
            self.follow(over).await
        };
        match outcome.await {
            Ok(()) | Err(End::Disconnected) => {}
            Err(End::Stalled) => drop(self.server.metrics.dropped_watches.inc()),
            Err(End::Expired(compacted)) => self.fail(Status::expired(self.cursor.revision(), compacted)).await,
            Err(End::Unconvertible(status)) => self.fail(status).await,
        }
        self.server.metrics.watches.dec();
    }

    async fn fail(&mut self, status: Status) {
        self.push("ERROR", &json::encode(&status.into_value()));
        let _ = self.flush().await;
    }

    /// Has a webhook convert those of the objects that the watch may concern.
    async fn convert(&self, mut objects: Vec<&mut Arc<Object>>) -> Result<(), End> {
        objects.retain(|object| self.selection.matches(object));
        let converted = convert::to_served(&self.server.store, &self.kind, &Slot::default(), objects).await;
        converted.map_err(End::Unconvertible)
    }

    fn wants(&self, object: &Object) -> bool {
        self.selection.matches(object) && self.selection.matches_converted(object)
    }

    async fn send_initial(&mut self, snapshot: Snapshot, mark_end: bool) -> Result<(), End> {
        let mut objects: Vec<_> = self.selection.select(&snapshot, None).cloned().collect();
        if self.selection.needs_conversion(&self.view) {
            Box::pin(self.convert(objects.iter_mut().collect())).await?;
            objects.retain(|object| self.wants(object));
        }
        for object in objects {
            self.send("ADDED", &object).await?;
        }
        if mark_end && self.bookmarks {
            self.push("BOOKMARK", &json::encode(&self.view.bookmark(snapshot.revision, true)));
        }
        self.flush().await
    }

    async fn follow(&mut self, over: impl Future<Output = ()>) -> Result<(), End> {
        let mut over = std::pin::pin!(over);
        let mut bookmarks = interval_at(Instant::now() + BOOKMARK_PERIOD, BOOKMARK_PERIOD);
        loop {
            tokio::select! {
                changes = self.cursor.next() => self.forward(changes.map_err(End::Expired)?).await?,
                _ = bookmarks.tick(), if self.bookmarks => self.catch_up().await?,
                () = &mut over => return self.catch_up().await,
                () = self.server.store.out_of_step() => return Ok(()),
                () = self.client.closed() => return Err(End::Disconnected),
            }
        }
    }

    /// Sends everything up to the present, and a bookmark from which the client can resume.
    async fn catch_up(&mut self) -> Result<(), End> {
        let present = self.server.store.revision();
        while self.cursor.revision() < present {
            let changes = self.cursor.poll().map_err(End::Expired)?;
            self.forward(changes).await?;
        }
        if self.bookmarks {
            self.push("BOOKMARK", &json::encode(&self.view.bookmark(self.cursor.revision(), false)));
        }
        self.flush().await
    }

    async fn forward(&mut self, mut changes: Vec<Change>) -> Result<(), End> {
        if self.selection.needs_conversion(&self.view) {
            let mut versions = Vec::new();
            for Change { object, previous, .. } in &mut changes {
                versions.extend(previous.iter_mut().chain([object]));
            }
            Box::pin(self.convert(versions)).await?;
        }
        for Change { object, previous, deleted } in changes {
            let before = previous.filter(|previous| self.wants(previous));
            match (before, !deleted && self.wants(&object)) {
                (None, false) => {}
                (None, true) => self.send("ADDED", &object).await?,
                (Some(_), true) => self.send("MODIFIED", &object).await?,
                (Some(_), false) if deleted => self.send("DELETED", &object).await?,
                // It left the selection: the client gets the last state that it was entitled to.
                (Some(before), false) => self.send("DELETED", &before.at(object.revision)).await?,
            }
        }
        self.flush().await
    }

    async fn send(&mut self, event: &str, object: &Object) -> Result<(), End> {
        let with_columns = !mem::replace(&mut self.columns_sent, true);
        self.push(event, &self.view.single(object, with_columns));
        if self.unsent.len() < CHUNK_BYTES { Ok(()) } else { self.flush().await }
    }

    fn push(&mut self, event: &str, object: &[u8]) {
        let parts = [br#"{"type":""#, event.as_bytes(), br#"","object":"#, object, b"}\n"];
        self.unsent.reserve(parts.iter().map(|part| part.len()).sum());
        parts.iter().for_each(|part| self.unsent.extend_from_slice(part));
    }

    async fn flush(&mut self) -> Result<(), End> {
        if self.unsent.is_empty() {
            return Ok(());
        }
        self.client.send_timeout(mem::take(&mut self.unsent).into(), limits::WATCH_STALL).await.map_err(|error| {
            match error {
                SendTimeoutError::Timeout(_) => End::Stalled,
                SendTimeoutError::Closed(_) => End::Disconnected,
            }
        })
    }
}
