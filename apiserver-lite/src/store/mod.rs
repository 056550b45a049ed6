//! A revisioned key-value store that knows nothing of Kubernetes kinds, but that a pod is on a node.
//!
//! Reads never leave memory ([`cache`]). A write is a compare-and-swap, which is durable before any reader, watcher or
//! caller can see it: in one server's own file ([`writer`], [`storage`]), or in the [`etcd`] that several share. On
//! its way to either it passes through [`encryption`].

mod cache;
mod encryption;
mod etcd;
mod history;
mod object;
mod options;
mod overlay;
mod snapshot;
mod storage;
#[cfg(test)]
pub(crate) mod tests;
mod writer;

use std::{convert::Infallible, future, net::SocketAddr, sync::Arc, time::Instant};

use parking_lot::RwLock;
use serde_json::Value;
use tokio::{sync::watch, task::JoinSet};

pub use self::options::Options;
use self::{cache::Cache, etcd::Etcd, storage::Redb, writer::Queue};
pub(crate) use self::{
    encryption::{Encryption, is_sealed},
    history::{Change, Compacted, Topic},
    object::{Key, Object, Revision, Selectable},
    snapshot::{PODS, Snapshot},
};

/// Objects of any collections, each with the name of its own.
pub(crate) type Objects = Vec<(Arc<str>, Arc<Object>)>;

/// All of a store at one revision.
pub(crate) struct Contents {
    pub(crate) revision: Revision,
    pub(crate) objects: Objects,
}

/// A write, with the revision that the key must still have.
pub(crate) enum Mutation {
    Create(Value),
    Update(Revision, Value),
    /// The value is the last state that watchers see.
    Delete(Revision, Value),
}

impl Mutation {
    /// The revision expected, the value, and whether the object goes.
    fn into_parts(self) -> (Option<Revision>, Value, bool) {
        match self {
            Self::Create(value) => (None, value, false),
            Self::Update(revision, value) => (Some(revision), value, false),
            Self::Delete(revision, value) => (Some(revision), value, true),
        }
    }
}

/// Values that only one object may have, which were free at a revision. A write behind a fence is a conflict if
/// another server has claimed one of them since. Keeping its own writes apart is each server's business.
#[derive(Default)]
pub(crate) struct Fence {
    pub(crate) since: Revision,
    pub(crate) claims: Vec<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum WriteError {
    #[error("another write came first")]
    Conflict,
    #[error("{0}")]
    Storage(String),
}

/// It names no address, as it also goes to callers who have not said who they are.
#[derive(Debug, thiserror::Error)]
#[error("this API server is not in step with etcd; its log says why")]
pub(crate) struct Unreachable;

pub(crate) struct Store {
    cache: Arc<RwLock<Cache>>,
    encryption: Arc<Encryption>,
    backend: Backend,
}

enum Backend {
    Own(Queue, Arc<parking_lot::Mutex<Redb>>),
    Shared { etcd: Arc<Etcd>, _tasks: JoinSet<Infallible> },
}

/// Makes a store that holds `contents`, where no server is running.
pub(crate) async fn restore(
    options: &Options,
    encryption: Arc<Encryption>,
    contents: &Contents,
    replace: bool,
) -> anyhow::Result<()> {
    match &options.data_dir {
        Some(folder) => Ok(Redb::restore(folder, encryption, contents, replace)?),
        None => Box::pin(etcd::restore(options, &encryption, contents, replace)).await,
    }
}

impl Store {
    /// Also returns the objects that stay encrypted in a former way until they are written again. A file has none, as
    /// it is rewritten whole; in etcd that takes ordinary writes.
    pub(crate) async fn open(options: &Options) -> anyhow::Result<(Self, Objects)> {
        let encryption = options.encryption()?;
        let Some(folder) = &options.data_dir else {
            let (etcd, _tasks, stale) = Box::pin(Etcd::open(options, Arc::clone(&encryption))).await?;
            let cache = Arc::clone(&etcd.cache);
            return Ok((Self { cache, encryption, backend: Backend::Shared { etcd, _tasks } }, stale));
        };
        let (redb, contents) = Redb::open(folder, Arc::clone(&encryption))?;
        let cache = Arc::new(RwLock::new(Cache::new(contents.revision, contents.objects)));
        let file = Arc::new(parking_lot::Mutex::new(redb));
        let backend = Backend::Own(Queue::start(Box::new(Arc::clone(&file)), Arc::clone(&cache))?, file);
        Ok((Self { cache, encryption, backend }, Vec::new()))
    }

    fn etcd(&self) -> Option<&Etcd> {
        match &self.backend {
            Backend::Own(..) => None,
            Backend::Shared { etcd, .. } => Some(etcd),
        }
    }

    /// Returns once every write that any server has acknowledged is visible here.
    pub(crate) async fn catch_up(&self) -> Result<(), Unreachable> {
        let Some(etcd) = self.etcd() else { return Ok(()) };
        Box::pin(etcd.catch_up()).await
    }

    /// Waits until this server no longer learns of the others' writes, so that its watchers had better go to them.
    pub(crate) async fn out_of_step(&self) {
        let Some(etcd) = self.etcd() else { return future::pending().await };
        Box::pin(etcd.out_of_step()).await;
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.etcd().is_some()
    }

    /// Notes for a while that this server is present at `address`, and returns all that are.
    pub(crate) async fn attend(&self, address: SocketAddr) -> anyhow::Result<Vec<SocketAddr>> {
        let Some(etcd) = self.etcd() else { return Ok(vec![address]) };
        Box::pin(etcd.attend(address)).await
    }

    pub(crate) fn encryption(&self) -> Arc<Encryption> {
        Arc::clone(&self.encryption)
    }

    /// After a change of keys, does what [`Store::open`] does about the objects that a former one has written.
    pub(crate) async fn renew_encryption(&self) -> anyhow::Result<Objects> {
        let file = match &self.backend {
            Backend::Own(_, file) => Arc::clone(file),
            Backend::Shared { etcd, .. } => return Box::pin(etcd.stale()).await,
        };
        tokio::task::spawn_blocking(move || file.lock().encrypt_anew()).await??;
        Ok(Vec::new())
    }

    pub(crate) fn contents(&self) -> Contents {
        self.cache.read().contents()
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
        self.follow_topic(collection, None, after)
    }

    /// Like [`Store::follow`], passing over the changes outside a topic.
    pub(crate) fn follow_topic(&self, collection: &str, topic: Option<Topic>, after: Revision) -> Cursor {
        let changed = self.cache.write().subscribe(collection, topic.as_ref(), after);
        Cursor { cache: Arc::clone(&self.cache), collection: collection.into(), topic, revision: after, changed }
    }

    /// Returns once the write is durable and visible.
    pub(crate) async fn write(
        &self,
        collection: &str,
        key: Key,
        mutation: Mutation,
    ) -> Result<Arc<Object>, WriteError> {
        self.write_behind(&Fence::default(), collection, key, mutation).await
    }

    pub(crate) async fn write_behind(
        &self,
        fence: &Fence,
        collection: &str,
        key: Key,
        mutation: Mutation,
    ) -> Result<Arc<Object>, WriteError> {
        match &self.backend {
            Backend::Own(queue, _) => queue.write(collection, key, mutation).await,
            Backend::Shared { etcd, .. } => Box::pin(etcd.write(collection, key, mutation, fence)).await,
        }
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

/// A position in a collection's shared history. It buffers nothing, so a slow reader costs writers nothing; one
/// that falls behind the history is told so.
pub(crate) struct Cursor {
    cache: Arc<RwLock<Cache>>,
    collection: Box<str>,
    topic: Option<Topic>,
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
        let changes = cache.changes(&self.collection, self.topic.as_ref(), self.revision, Self::BATCH)?;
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
