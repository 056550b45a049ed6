//! The one thread that orders writes. Whatever queued up while the disk was busy shares the next commit.

use std::{
    collections::{HashMap, HashSet},
    iter,
    sync::{Arc, mpsc},
    time::Instant,
};

use parking_lot::RwLock;
use tokio::sync::oneshot;

use super::{
    Change, Key, Mutation, Object, Revision, WriteError,
    cache::Cache,
    storage::{Record, Storage},
};

/// Bounds the wait that a write can suffer from those that share its commit.
const MAX_BATCH: usize = 256;

type Reply = oneshot::Sender<Result<Arc<Object>, WriteError>>;
type Slot = (Arc<str>, Key);

pub(super) struct Write {
    pub(super) collection: Arc<str>,
    pub(super) key: Key,
    pub(super) mutation: Mutation,
    pub(super) reply: Reply,
}

pub(super) struct Writer {
    storage: Box<dyn Storage>,
    cache: Arc<RwLock<Cache>>,
    revision: Revision,
    /// Keys of failed commits, which may have reached the disk all the same. The next commit puts them right.
    in_doubt: HashSet<Slot>,
}

impl Writer {
    pub(super) fn new(storage: Box<dyn Storage>, cache: Arc<RwLock<Cache>>) -> Self {
        let revision = cache.read().revision();
        Self { storage, cache, revision, in_doubt: HashSet::new() }
    }

    pub(super) fn run(mut self, writes: &mpsc::Receiver<Write>) {
        while let Ok(first) = writes.recv() {
            self.commit(iter::once(first).chain(writes.try_iter()).take(MAX_BATCH));
        }
    }

    fn commit(&mut self, writes: impl Iterator<Item = Write>) {
        let mut pending = HashMap::new();
        let mut changes = Vec::new();
        let mut replies = Vec::new();
        for Write { collection, key, mutation, reply } in writes {
            let slot = (collection, key);
            let current = pending.get(&slot).cloned().unwrap_or_else(|| self.cache.read().get(&slot.0, &slot.1));
            let outcome = self.order(slot.1.clone(), mutation, current).map(|change| {
                let object = Arc::clone(&change.object);
                pending.insert(slot.clone(), (!change.deleted).then(|| Arc::clone(&object)));
                changes.push((slot.0, change));
                object
            });
            replies.push((reply, outcome));
        }
        let failure = self.persist(pending).err();
        if failure.is_none() {
            self.publish(changes);
        }
        // Refusals wait too: they may rest on a write of this batch, which a retry must be able to read.
        for (reply, outcome) in replies {
            let _ = reply.send(failure.clone().map_or(outcome, Err));
        }
    }

    fn order(&mut self, key: Key, mutation: Mutation, previous: Option<Arc<Object>>) -> Result<Change, WriteError> {
        let (expected, value, deleted) = match mutation {
            Mutation::Create(value) => (None, value, false),
            Mutation::Update(revision, value) => (Some(revision), value, false),
            Mutation::Delete(revision, value) => (Some(revision), value, true),
        };
        if previous.as_ref().map(|previous| previous.revision) != expected {
            return Err(WriteError::Conflict);
        }
        self.revision += 1;
        Ok(Change { object: Arc::new(Object::encode(key, self.revision, value)), previous, deleted })
    }

    fn persist(&mut self, mut pending: HashMap<Slot, Option<Arc<Object>>>) -> Result<(), WriteError> {
        if pending.is_empty() {
            return Ok(());
        }
        for slot in self.in_doubt.drain() {
            pending.entry(slot).or_insert_with_key(|(collection, key)| self.cache.read().get(collection, key));
        }
        let records: Vec<_> =
            pending.into_iter().map(|((collection, key), object)| Record { collection, key, object }).collect();
        self.storage.commit(self.revision, &records).map_err(|error| {
            tracing::error!(%error, "refusing writes");
            self.in_doubt.extend(records.into_iter().map(|record| (record.collection, record.key)));
            WriteError::Storage(error.to_string())
        })
    }

    fn publish(&self, changes: Vec<(Arc<str>, Change)>) {
        let now = Instant::now();
        let mut cache = self.cache.write();
        let mut signals: Vec<_> =
            changes.into_iter().map(|(collection, change)| cache.apply(collection, change, now)).collect();
        drop(cache);
        signals.dedup_by(|a, b| a.same_channel(b));
        for signal in signals {
            signal.send_replace(());
        }
    }
}
