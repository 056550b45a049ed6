//! A revisioned key-value store that knows nothing of Kubernetes kinds.
//!
//! Reads never leave memory ([`cache`]). A write is a compare-and-swap, which the [`writer`] makes durable in
//! [`storage`] before any reader, watcher or caller can see it.

mod cache;
mod object;
mod storage;
mod writer;

use std::{
    sync::{Arc, mpsc},
    thread,
    time::Instant,
};

use parking_lot::RwLock;
use serde_json::Value;
use tokio::sync::{oneshot, watch};

use self::{
    cache::Cache,
    storage::Storage,
    writer::{Write, Writer},
};
pub(crate) use self::{
    cache::{Change, Compacted, Snapshot},
    object::{Key, Object, Revision, Selectable},
    storage::Redb,
};

/// A write, with the revision that the key must still have.
pub(crate) enum Mutation {
    Create(Value),
    Update(Revision, Value),
    /// The value is the last state that watchers see.
    Delete(Revision, Value),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum WriteError {
    #[error("another write came first")]
    Conflict,
    #[error("{0}")]
    Storage(String),
}

pub(crate) struct Store {
    cache: Arc<RwLock<Cache>>,
    /// Unbounded, as the limit on requests in flight already bounds the writers.
    writes: mpsc::Sender<Write>,
    /// Declared after `writes`, whose end is what stops the thread.
    _writer: JoinOnDrop,
}

impl Store {
    pub(crate) fn open(mut storage: impl Storage) -> anyhow::Result<Self> {
        let contents = storage.load()?;
        let cache = Arc::new(RwLock::new(Cache::new(contents.revision, contents.objects)));
        let (writes, queue) = mpsc::channel();
        let writer = Writer::new(Box::new(storage), Arc::clone(&cache));
        let thread = thread::Builder::new().name("store".into()).spawn(move || writer.run(&queue))?;
        Ok(Self { cache, writes, _writer: JoinOnDrop(Some(thread)) })
    }

    pub(crate) fn revision(&self) -> Revision {
        self.cache.read().revision()
    }

    pub(crate) fn get(&self, collection: &str, namespace: &str, name: &str) -> Option<Arc<Object>> {
        let key = Key::new(namespace, name);
        self.cache.read().get(collection, &key)
    }

    pub(crate) fn snapshot(&self, collection: &str) -> Snapshot {
        self.cache.read().snapshot(collection)
    }

    pub(crate) fn snapshot_at(&self, collection: &str, revision: Revision) -> Result<Snapshot, Compacted> {
        self.cache.read().snapshot_at(collection, revision)
    }

    /// Follows a collection from just after a revision.
    pub(crate) fn follow(&self, collection: &str, after: Revision) -> Cursor {
        let changed = self.cache.write().subscribe(collection);
        Cursor { cache: Arc::clone(&self.cache), collection: collection.into(), revision: after, changed }
    }

    /// Returns once the write is durable and visible.
    pub(crate) async fn write(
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

    /// Lets go of old history in collections that no write has done it for.
    pub(crate) fn compact(&self) {
        self.cache.write().compact(Instant::now());
    }

    /// How many objects each collection holds.
    pub(crate) fn counts(&self) -> Vec<(Arc<str>, usize)> {
        self.cache.read().counts()
    }
}

/// Waits for the writer, so that storage is closed once the store is gone.
struct JoinOnDrop(Option<thread::JoinHandle<()>>);

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        let _ = self.0.take().map(thread::JoinHandle::join);
    }
}

/// A position in a collection's shared history. It buffers nothing, so a slow reader costs writers nothing; one
/// that falls behind the history is told so.
pub(crate) struct Cursor {
    cache: Arc<RwLock<Cache>>,
    collection: Box<str>,
    revision: Revision,
    changed: watch::Receiver<()>,
}

impl Cursor {
    const BATCH: usize = 64;

    /// The revision up to which every change has been returned.
    pub(crate) fn revision(&self) -> Revision {
        self.revision
    }

    /// Some of the changes that are waiting: none only if there are none.
    pub(crate) fn poll(&mut self) -> Result<Vec<Change>, Compacted> {
        self.changed.mark_unchanged();
        let cache = self.cache.read();
        let changes = cache.changes(&self.collection, self.revision, Self::BATCH)?;
        self.revision = changes.last().map_or(self.revision.max(cache.revision()), |last| last.object.revision);
        Ok(changes)
    }

    /// Waits for at least one change. Cancelling it loses nothing.
    pub(crate) async fn next(&mut self) -> Result<Vec<Change>, Compacted> {
        loop {
            let changes = self.poll()?;
            if !changes.is_empty() {
                return Ok(changes);
            }
            // The sender lives in the cache, which this cursor keeps alive.
            let _ = self.changed.changed().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};

    use serde_json::json;

    use super::{
        storage::{Contents, Record, StorageError},
        *,
    };

    fn body() -> Value {
        json!({"metadata": {}})
    }

    async fn create(store: &Store, name: &str) -> Result<Arc<Object>, WriteError> {
        store.write("c", Key::new("ns", name), Mutation::Create(body())).await
    }

    /// Reports failure after writing, which is the worst that a failing disk can do.
    struct Unreliable(Redb, Arc<AtomicBool>);

    impl Storage for Unreliable {
        fn load(&mut self) -> Result<Contents, StorageError> {
            self.0.load()
        }

        fn commit(&mut self, revision: Revision, records: &[Record]) -> Result<(), StorageError> {
            self.0.commit(revision, records)?;
            if self.1.load(Ordering::SeqCst) {
                return Err(StorageError::Failed { step: "write to", path: "disk".into(), cause: "it is full".into() });
            }
            Ok(())
        }
    }

    #[tokio::test]
    async fn revisions_never_go_back_across_a_restart() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(Redb::open(folder.path()).unwrap()).unwrap();
        let kept = create(&store, "kept").await.unwrap();
        let gone = create(&store, "gone").await.unwrap();
        let last = store.write("c", gone.key.clone(), Mutation::Delete(gone.revision, body())).await.unwrap();
        drop(store);

        let store = Store::open(Redb::open(folder.path()).unwrap()).unwrap();
        assert_eq!(store.get("c", "ns", "kept").unwrap().json, kept.json);
        assert!(store.get("c", "ns", "gone").is_none());
        assert_eq!(store.follow("c", kept.revision).poll().unwrap_err(), Compacted { oldest: last.revision });
        assert_eq!(create(&store, "new").await.unwrap().revision, last.revision + 1);
    }

    #[tokio::test]
    async fn of_racing_writers_exactly_one_wins() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(Redb::open(folder.path()).unwrap()).unwrap();
        let mut cursor = store.follow("c", store.revision());
        let outcomes = futures::future::join_all((0..20).map(|_| create(&store, "a"))).await;
        assert_eq!(outcomes.iter().filter(|outcome| outcome.is_ok()).count(), 1);
        assert_eq!(cursor.next().await.unwrap().len(), 1);
    }

    #[tokio::test]
    async fn a_full_disk_refuses_writes_keeps_reads_and_leaves_no_trace() {
        let (folder, full) = (tempfile::tempdir().unwrap(), Arc::new(AtomicBool::new(false)));
        let store = Store::open(Unreliable(Redb::open(folder.path()).unwrap(), Arc::clone(&full))).unwrap();
        create(&store, "before").await.unwrap();
        full.store(true, Ordering::SeqCst);
        assert_eq!(create(&store, "refused").await.unwrap_err().to_string(), "cannot write to disk: it is full");
        assert_eq!(store.snapshot("c").iter("").count(), 1);
        full.store(false, Ordering::SeqCst);
        create(&store, "after").await.unwrap();
        drop(store);

        let snapshot = Store::open(Redb::open(folder.path()).unwrap()).unwrap().snapshot("c");
        assert_eq!(snapshot.iter("").map(|object| object.key.name()).collect::<Vec<_>>(), ["after", "before"]);
    }
}
