//! Fills the cache from etcd, and keeps it in step. Every write reaches the cache this way, the server's own too.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use etcd_client::{Event, EventType, GetOptions, KeyValue, WatchOptions};
use serde_json::Value;
use tokio::time::sleep;

use super::{
    Etcd,
    layout::{Position, WriteId},
    members::{Member, PAUSE, describe},
};
use crate::{
    json::Json,
    store::{Change, Contents, Key, Object, Objects, cache::Cache},
};

const PAGE: i64 = 500;
const PAGE_TIME: Duration = Duration::from_secs(20);

/// All of the store at one position.
pub(super) struct Loaded {
    pub(super) contents: Contents,
    /// The objects that are not encrypted as they would be now.
    pub(super) stale: Objects,
    pub(super) position: Position,
}

/// Why a watch ended.
enum End {
    /// The member failed, or has been given up on.
    Member(String),
    /// The changes cannot be replayed one by one.
    Gap,
}

impl Etcd {
    pub(super) async fn load(&self) -> anyhow::Result<Loaded> {
        let prefix = &self.layout.prefix;
        let mut latest = self.read_head().await?;
        let (mut objects, mut stale, mut position) = (Vec::new(), Vec::new(), 0);
        let mut from = Some(prefix.as_str().as_bytes().to_vec());
        while let Some(start) = from {
            let range = GetOptions::new().with_range(prefix.end()).with_limit(PAGE).with_revision(position);
            let ask = |mut member: Member| {
                let (start, range) = (start.clone(), range.clone());
                async move { member.kv.get(start, Some(range)).await }
            };
            let page = self.members.call(PAGE_TIME, ask).await?;
            if position == 0 {
                position = page.header().context("etcd sent no header")?.revision();
            }
            for entry in page.kvs() {
                if entry.key() == prefix.own("head").as_bytes() {
                    latest = latest.max(self.check_head(Some(entry))?);
                }
                let Some((collection, key)) = prefix.parse(entry.key()) else { continue };
                let (object, is_stale) = self.decode(collection, key, entry.value(), entry.mod_revision())?;
                latest = latest.max(entry.mod_revision());
                stale.extend(is_stale.then(|| (collection.into(), Arc::clone(&object))));
                objects.push((collection.into(), object));
            }
            from = page.kvs().last().filter(|_| page.more()).map(|last| [last.key(), &[0]].concat());
        }
        Ok(Loaded { contents: Contents { revision: self.layout.revision(latest), objects }, stale, position })
    }

    fn decode(&self, collection: &str, key: Key, stored: &[u8], at: Position) -> anyhow::Result<(Arc<Object>, bool)> {
        let opened = self.encryption.open(collection, &key, stored)?;
        let unreadable = || format!("{} in etcd is not an object", self.layout.prefix.object(collection, &key));
        let value: Value = serde_json::from_slice(&opened.json).ok().with_context(unreadable)?;
        let object = if at < self.layout.origin {
            let restored = value["metadata"]["resourceVersion"].text().parse().with_context(unreadable)?;
            Object::new(key, restored, Bytes::copy_from_slice(&opened.json))
        } else {
            Object::encode(key, self.layout.revision(at), value)
        };
        Ok((Arc::new(object), opened.stale))
    }

    /// What cannot be applied is never skipped: the cache stays behind, and so the server stops answering.
    pub(super) async fn follow(self: Arc<Self>) -> Infallible {
        let mut last_complaint = String::new();
        loop {
            let turn = *self.members.turn.borrow();
            let outcome = match self.watch(turn).await {
                Ok(End::Gap) => self.reload().await,
                Ok(End::Member(cause)) => {
                    tracing::debug!(cause, "stopped watching etcd at {}", self.members.at(turn).0);
                    self.members.give_up_on(turn);
                    Ok(())
                }
                Err(error) => Err(error),
            };
            let complaint = outcome.err().map(|error| format!("{error:#}")).unwrap_or_default();
            if !complaint.is_empty() && complaint != last_complaint {
                tracing::error!("cannot follow etcd: {complaint}");
            }
            sleep(if complaint.is_empty() { PAUSE } else { super::HEARTBEAT }).await;
            last_complaint = complaint;
        }
    }

    async fn watch(&self, turn: usize) -> anyhow::Result<End> {
        let (mut member, mut turns) = (self.members.at(turn).1.clone(), self.members.turn.subscribe());
        let options = WatchOptions::new().with_prefix().with_start_revision(*self.applied.borrow() + 1);
        let watching = async {
            let mut stream = match member.watch.watch(self.layout.prefix.as_str(), Some(options)).await {
                Ok(stream) => stream,
                Err(error) => return Ok(End::Member(describe(&error))),
            };
            loop {
                let response = match stream.message().await {
                    Ok(Some(response)) if response.compact_revision() > 0 => return Ok(End::Gap),
                    Ok(Some(response)) if !response.canceled() => response,
                    Ok(_) => return Ok(End::Member("it ended the watch".into())),
                    Err(error) => return Ok(End::Member(describe(&error))),
                };
                let position = |event: &Event| event.kv().map(KeyValue::mod_revision);
                for transaction in response.events().chunk_by(|a, b| position(a) == position(b)) {
                    if let Some(end) = self.apply(transaction)? {
                        return Ok(end);
                    }
                }
            }
        };
        tokio::select! {
            ended = watching => ended,
            _ = turns.wait_for(|current| *current != turn) => Ok(End::Member("a call to it failed".into())),
        }
    }

    /// Takes in the events of one transaction, which may also be one that somebody made with `etcdctl`.
    fn apply(&self, events: &[Event]) -> anyhow::Result<Option<End>> {
        let prefix = &self.layout.prefix;
        let (head, header) = (prefix.own("head"), prefix.own("format"));
        let (mut position, mut receipt, mut written) = (0, None, None);
        for event in events {
            let entry = event.kv().context("etcd sent an event without a key")?;
            position = entry.mod_revision();
            ensure!(entry.key() != header.as_bytes(), super::REPLACED);
            if entry.key() == head.as_bytes() {
                receipt = entry.value().split_first_chunk::<{ size_of::<WriteId>() }>();
            } else if let Some(slot) = prefix.parse(entry.key())
                && written.replace((slot, entry.value(), event.event_type() == EventType::Delete)).is_some()
            {
                // Watchers could not resume between two changes of one revision.
                return Ok(Some(End::Gap));
            }
        }
        if let Some(((collection, key), stored, deleted)) = written {
            let previous = self.cache.read().get(collection, &key);
            let object = match (deleted, receipt, &previous) {
                (false, ..) => self.decode(collection, key, stored, position)?.0,
                (true, Some((_, last_state)), _) => self.decode(collection, key, last_state, position)?.0,
                (true, None, Some(previous)) => Arc::new(previous.at(self.layout.revision(position))),
                (true, None, None) => bail!("etcd deleted {}, which it never held", prefix.object(collection, &key)),
            };
            let change = Change { object, previous, deleted };
            let followers = self.cache.write().apply([(collection.into(), change)], Instant::now());
            followers.wake();
        }
        if let Some((id, _)) = receipt {
            self.receipts.lock().entry(*id).and_modify(|landed| *landed = Some(position));
        }
        self.applied.send_replace(position);
        Ok(None)
    }

    async fn reload(&self) -> anyhow::Result<()> {
        tracing::info!("reading all of etcd again, as its changes cannot be replayed");
        let Loaded { contents, position, .. } = self.load().await?;
        // Later than every watcher, so that each is told to list again.
        let fresh = Cache::new(self.layout.revision(position), contents.objects);
        self.cache.write().replace(fresh);
        self.applied.send_replace(position);
        Ok(())
    }
}
