//! Every object in memory, with the recent changes that watches replay and that earlier snapshots are rebuilt from.

use std::{
    collections::{HashMap, VecDeque},
    mem,
    ops::Bound,
    sync::Arc,
    time::{Duration, Instant},
};

use imbl::OrdMap;
use tokio::sync::watch;

use super::{Contents, Key, Object, Revision};

/// How long a change stays available to watches and to `continue` tokens.
const HISTORY_AGE: Duration = Duration::from_secs(5 * 60);
/// How many bytes of superseded objects one collection's history may keep alive.
const HISTORY_BYTES: usize = 16 << 20;
/// How many changes one collection's history may hold.
const HISTORY_LENGTH: usize = 100_000;

/// One committed write.
#[derive(Clone, Debug)]
pub(crate) struct Change {
    /// The object as written; for a deletion, its last state at the deletion's revision.
    pub(crate) object: Arc<Object>,
    pub(crate) previous: Option<Arc<Object>>,
    pub(crate) deleted: bool,
}

impl Change {
    /// The bytes that only the history keeps alive.
    fn weight(&self) -> usize {
        let superseded = self.previous.as_ref().map_or(0, |previous| previous.json.len());
        superseded + if self.deleted { self.object.json.len() } else { 0 }
    }
}

/// The history no longer reaches back to the revision asked for.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Compacted {
    pub(crate) oldest: Revision,
}

/// One collection at one revision. Taking it costs nothing, and later writes do not change it.
#[derive(Clone, Default)]
pub(crate) struct Snapshot {
    pub(crate) revision: Revision,
    objects: OrdMap<Key, Arc<Object>>,
}

impl Snapshot {
    pub(crate) fn get(&self, key: &Key) -> Option<&Arc<Object>> {
        self.objects.get(key)
    }

    /// The objects of one namespace, or of all when it is empty, in key order.
    pub(crate) fn iter<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = &'a Arc<Object>> {
        self.after(namespace, None)
    }

    /// Like [`Snapshot::iter`], beginning after a key.
    pub(crate) fn after<'a>(&'a self, namespace: &'a str, key: Option<Key>) -> impl Iterator<Item = &'a Arc<Object>> {
        let first = if namespace.is_empty() { Key::from_encoded("") } else { Key::new(namespace, "") };
        let start = match key {
            Some(key) if key >= first => Bound::Excluded(key),
            _ => Bound::Included(first),
        };
        self.objects
            .range::<_, Key>((start, Bound::Unbounded))
            .take_while(move |(key, _)| namespace.is_empty() || key.namespace() == namespace)
            .map(|(_, object)| object)
    }
}

struct Collection {
    objects: OrdMap<Key, Arc<Object>>,
    history: VecDeque<(Instant, Change)>,
    history_bytes: usize,
    /// Every change after this revision is in `history`.
    complete_after: Revision,
    changed: watch::Sender<()>,
}

impl Collection {
    fn since(&self, revision: Revision) -> Result<impl DoubleEndedIterator<Item = &Change>, Compacted> {
        if revision < self.complete_after {
            return Err(Compacted { oldest: self.complete_after });
        }
        let start = self.history.partition_point(|(_, change)| change.object.revision <= revision);
        Ok(self.history.range(start..).map(|(_, change)| change))
    }

    fn compact(&mut self, now: Instant) {
        while let Some((at, oldest)) = self.history.front() {
            let too_much = self.history_bytes > HISTORY_BYTES || self.history.len() > HISTORY_LENGTH;
            if !too_much && now.saturating_duration_since(*at) < HISTORY_AGE {
                break;
            }
            self.history_bytes -= oldest.weight();
            self.complete_after = oldest.object.revision;
            self.history.pop_front();
        }
    }
}

pub(super) struct Cache {
    revision: Revision,
    /// The revision that was loaded from storage, where every history begins.
    loaded: Revision,
    collections: HashMap<Arc<str>, Collection>,
}

impl Cache {
    pub(super) fn new(revision: Revision, objects: impl IntoIterator<Item = (Arc<str>, Arc<Object>)>) -> Self {
        let mut cache = Self { revision, loaded: revision, collections: HashMap::new() };
        for (collection, object) in objects {
            cache.collection(collection).objects.insert(object.key.clone(), object);
        }
        cache
    }

    /// Takes on another cache's contents, and wakes every watcher to learn that the history has a gap.
    pub(super) fn replace(&mut self, fresh: Self) {
        for (name, former) in mem::replace(self, fresh).collections {
            former.changed.send_replace(());
            self.collection(name).changed = former.changed;
        }
    }

    pub(super) fn contents(&self) -> Contents {
        let objects = self.collections.iter().flat_map(|(name, collection)| {
            collection.objects.values().map(|object| (Arc::clone(name), Arc::clone(object)))
        });
        Contents { revision: self.revision, objects: objects.collect() }
    }

    fn collection(&mut self, name: Arc<str>) -> &mut Collection {
        self.collections.entry(name).or_insert_with(|| Collection {
            objects: OrdMap::new(),
            history: VecDeque::new(),
            history_bytes: 0,
            complete_after: self.loaded,
            changed: watch::Sender::new(()),
        })
    }

    pub(super) fn revision(&self) -> Revision {
        self.revision
    }

    pub(super) fn get(&self, collection: &str, key: &Key) -> Option<Arc<Object>> {
        self.collections.get(collection)?.objects.get(key).cloned()
    }

    pub(super) fn snapshot(&self, collection: &str) -> Snapshot {
        let objects = self.collections.get(collection).map(|found| found.objects.clone()).unwrap_or_default();
        Snapshot { revision: self.revision, objects }
    }

    /// The past is the present with the later changes undone, so no snapshot is kept for a client that may never
    /// ask for its next page.
    pub(super) fn snapshot_at(&self, collection: &str, revision: Revision) -> Result<Snapshot, Compacted> {
        let mut objects = self.snapshot(collection).objects;
        for change in self.changes(collection, revision, usize::MAX)?.into_iter().rev() {
            match change.previous {
                Some(previous) => objects.insert(previous.key.clone(), previous),
                None => objects.remove(&change.object.key),
            };
        }
        Ok(Snapshot { revision, objects })
    }

    pub(super) fn changes(&self, collection: &str, after: Revision, limit: usize) -> Result<Vec<Change>, Compacted> {
        match self.collections.get(collection) {
            Some(collection) => Ok(collection.since(after)?.take(limit).cloned().collect()),
            None if after < self.loaded => Err(Compacted { oldest: self.loaded }),
            None => Ok(Vec::new()),
        }
    }

    pub(super) fn subscribe(&mut self, collection: &str) -> watch::Receiver<()> {
        self.collection(collection.into()).changed.subscribe()
    }

    /// Returns the signal that wakes the collection's watchers, to be sent once the cache is unlocked.
    pub(super) fn apply(&mut self, collection: Arc<str>, change: Change, now: Instant) -> watch::Sender<()> {
        self.revision = change.object.revision;
        let collection = self.collection(collection);
        if change.deleted {
            collection.objects.remove(&change.object.key);
        } else {
            collection.objects.insert(change.object.key.clone(), Arc::clone(&change.object));
        }
        collection.history_bytes += change.weight();
        collection.history.push_back((now, change));
        collection.compact(now);
        collection.changed.clone()
    }

    pub(super) fn compact(&mut self, now: Instant) {
        for collection in self.collections.values_mut() {
            collection.compact(now);
            collection.history.shrink_to(collection.history.len() * 2);
        }
    }

    pub(super) fn counts(&self) -> Vec<(Arc<str>, usize)> {
        self.collections.iter().map(|(name, collection)| (Arc::clone(name), collection.objects.len())).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(cache: &mut Cache, key: &str, size: usize, deleted: bool, now: Instant) {
        let key = Key::from_encoded(key);
        let previous = cache.get("c", &key);
        let object = Arc::new(Object::new(key, cache.revision + 1, vec![0; size].into()));
        cache.apply("c".into(), Change { object, previous, deleted }, now);
    }

    fn contents(snapshot: &Snapshot, namespace: &str) -> Vec<String> {
        snapshot.iter(namespace).map(|object| format!("{object:?}")).collect()
    }

    #[test]
    fn every_past_revision_can_be_rebuilt() {
        let (mut cache, mut random, now) = (Cache::new(1, []), fastrand::Rng::with_seed(1), Instant::now());
        let mut past = Vec::new();
        for _ in 0..200 {
            let key = format!("ns/{}", random.u8(..8));
            let deleted = random.bool() && cache.get("c", &Key::from_encoded(&key)).is_some();
            write(&mut cache, &key, 1, deleted, now);
            past.push(cache.snapshot("c"));
        }
        for snapshot in past {
            assert_eq!(contents(&cache.snapshot_at("c", snapshot.revision).unwrap(), ""), contents(&snapshot, ""));
        }
    }

    #[test]
    fn a_namespace_excludes_those_whose_names_it_begins() {
        let mut cache = Cache::new(0, []);
        for key in ["a-b/x", "a/x", "a/y", "ab/x"] {
            write(&mut cache, key, 1, false, Instant::now());
        }
        let snapshot = cache.snapshot("c");
        assert_eq!(contents(&snapshot, "a"), ["a/x@2", "a/y@3"]);
        assert_eq!(snapshot.after("a", Some(Key::new("a", "x"))).count(), 1);
        assert_eq!(snapshot.after("ab", Some(Key::new("a", "x"))).count(), 1, "a foreign key leaks nothing");
    }

    #[test]
    fn old_changes_are_forgotten_but_a_quiet_collection_stays_resumable() {
        let (mut cache, start) = (Cache::new(0, []), Instant::now());
        write(&mut cache, "ns/a", 1, false, start);
        write(&mut cache, "ns/a", 1, false, start);
        cache.compact(start + HISTORY_AGE);
        assert_eq!(cache.changes("c", 1, 10).unwrap_err(), Compacted { oldest: 2 });
        assert!(cache.changes("c", 2, 10).unwrap().is_empty());
    }

    #[test]
    fn large_objects_shorten_the_history() {
        let mut cache = Cache::new(0, []);
        for _ in 0..4 {
            write(&mut cache, "ns/a", HISTORY_BYTES / 2, false, Instant::now());
        }
        assert_eq!(cache.changes("c", 0, 10).unwrap_err(), Compacted { oldest: 2 });
    }
}
