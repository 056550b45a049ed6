//! The one thread that orders writes. Whatever queued up while the disk was busy shares the next commit.

use std::{
    collections::{HashMap, HashSet},
    io, iter,
    sync::{Arc, mpsc},
    thread,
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

struct Write {
    collection: Arc<str>,
    key: Key,
    mutation: Mutation,
    reply: Reply,
}

/// The way to the thread, which ends with it.
pub(super) struct Queue {
    /// Unbounded, as the limit on requests in flight already bounds the writers.
    writes: mpsc::Sender<Write>,
    /// Declared after `writes`, whose end is what stops the thread.
    _writer: JoinOnDrop,
}

impl Queue {
    pub(super) fn start(storage: Box<dyn Storage>, cache: Arc<RwLock<Cache>>) -> io::Result<Self> {
        let (writes, queue) = mpsc::channel();
        let writer = Writer::new(storage, cache);
        let thread = thread::Builder::new().name("store".into()).spawn(move || writer.run(&queue))?;
        Ok(Self { writes, _writer: JoinOnDrop(Some(thread)) })
    }

    pub(super) async fn write(
        &self,
        collection: &str,
        key: Key,
        mutation: Mutation,
    ) -> Result<Arc<Object>, WriteError> {
        let stopped = || WriteError::Storage("the store has stopped".into());
        let (reply, outcome) = oneshot::channel();
        self.writes.send(Write { collection: collection.into(), key, mutation, reply }).map_err(|_| stopped())?;
        outcome.await.map_err(|_| stopped())?
    }
}

/// Waits for the writer, so that storage is closed once the store is gone.
struct JoinOnDrop(Option<thread::JoinHandle<()>>);

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        let _ = self.0.take().map(thread::JoinHandle::join);
    }
}

struct Writer {
    storage: Box<dyn Storage>,
    cache: Arc<RwLock<Cache>>,
    revision: Revision,
    /// Keys of failed commits, which may have reached the disk all the same. The next commit puts them right.
    in_doubt: HashSet<Slot>,
}

impl Writer {
    fn new(storage: Box<dyn Storage>, cache: Arc<RwLock<Cache>>) -> Self {
        let revision = cache.read().revision();
        Self { storage, cache, revision, in_doubt: HashSet::new() }
    }

    fn run(mut self, writes: &mpsc::Receiver<Write>) {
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
            let followers = self.cache.write().apply(changes, Instant::now());
            followers.wake();
        }
        // Refusals wait too: they may rest on a write of this batch, which a retry must be able to read.
        for (reply, outcome) in replies {
            let _ = reply.send(failure.clone().map_or(outcome, Err));
        }
    }

    fn order(&mut self, key: Key, mutation: Mutation, previous: Option<Arc<Object>>) -> Result<Change, WriteError> {
        let (expected, value, deleted) = mutation.into_parts();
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
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};

    use serde_json::json;

    use super::*;
    use crate::store::storage::{Redb, StorageError};

    /// Reports failure after writing, which is the worst that a failing disk can do.
    struct Unreliable(Redb, Arc<AtomicBool>);

    impl Storage for Unreliable {
        fn commit(&mut self, revision: Revision, records: &[Record]) -> Result<(), StorageError> {
            self.0.commit(revision, records)?;
            if self.1.load(Ordering::SeqCst) {
                return Err(StorageError::Failed { step: "write to", path: "disk".into(), cause: "it failed".into() });
            }
            Ok(())
        }
    }

    #[tokio::test]
    async fn a_refused_write_that_reached_the_disk_leaves_no_trace() {
        let (folder, failing) = (tempfile::tempdir().unwrap(), Arc::new(AtomicBool::new(true)));
        let open = || Redb::open(folder.path(), Arc::default()).unwrap();
        let cache = Arc::new(RwLock::new(Cache::new(1, [])));
        let queue = Queue::start(Box::new(Unreliable(open().0, Arc::clone(&failing))), cache).unwrap();
        let create = |name| queue.write("c", Key::new("ns", name), Mutation::Create(json!({})));
        assert_eq!(create("refused").await.unwrap_err().to_string(), "cannot write to disk: it failed");
        failing.store(false, Ordering::SeqCst);
        create("after").await.unwrap();
        drop(queue);
        assert_eq!(open().1.objects.iter().map(|(_, object)| object.key.name()).collect::<Vec<_>>(), ["after"]);
    }
}
