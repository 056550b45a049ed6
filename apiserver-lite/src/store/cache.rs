//! Every object in memory: for each collection, its present and its recent history.

use std::{collections::HashMap, mem, sync::Arc, time::Instant};

use tokio::sync::watch;

use super::{
    Change, Compacted, Contents, Key, Object, Revision, Snapshot, Topic,
    history::{Followers, History},
};

struct Collection {
    present: Snapshot,
    history: History,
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
            cache.collection(collection).present.insert(object);
        }
        cache
    }

    /// Takes on another cache's contents, and wakes every watcher to learn that the history has a gap.
    pub(super) fn replace(&mut self, fresh: Self) {
        for (name, Collection { mut history, .. }) in mem::replace(self, fresh).collections {
            history.restart(self.revision);
            self.collection(name).history = history;
        }
    }

    pub(super) fn contents(&self) -> Contents {
        let objects = self.collections.iter().flat_map(|(name, collection)| {
            collection.present.iter("").map(|object| (Arc::clone(name), Arc::clone(object)))
        });
        Contents { revision: self.revision, objects: objects.collect() }
    }

    fn collection(&mut self, name: Arc<str>) -> &mut Collection {
        self.collections.entry(name).or_insert_with_key(|name| Collection {
            present: Snapshot::empty(name),
            history: History::new(name, self.loaded),
        })
    }

    pub(super) fn revision(&self) -> Revision {
        self.revision
    }

    pub(super) fn get(&self, collection: &str, key: &Key) -> Option<Arc<Object>> {
        self.collections.get(collection)?.present.get(key).cloned()
    }

    pub(super) fn snapshot(&self, collection: &str) -> Snapshot {
        let mut snapshot = self.collections.get(collection).map(|found| found.present.clone()).unwrap_or_default();
        snapshot.revision = self.revision;
        snapshot
    }

    /// The past is the present with the later changes undone, so no snapshot is kept for a client that may never
    /// ask for its next page.
    pub(super) fn snapshot_at(&self, collection: &str, revision: Revision) -> Result<Snapshot, Compacted> {
        let mut snapshot = self.snapshot(collection);
        for change in self.changes(collection, None, revision, usize::MAX)?.into_iter().rev() {
            match change.previous {
                Some(previous) => snapshot.insert(previous),
                None => snapshot.remove(&change.object.key),
            }
        }
        snapshot.revision = revision;
        Ok(snapshot)
    }

    pub(super) fn changes(
        &self,
        collection: &str,
        topic: Option<&Topic>,
        after: Revision,
        limit: usize,
    ) -> Result<Vec<Change>, Compacted> {
        match self.collections.get(collection) {
            Some(collection) => Ok(collection.history.since(topic, after)?.take(limit).cloned().collect()),
            None if after < self.loaded => Err(Compacted { oldest: self.loaded }),
            None => Ok(Vec::new()),
        }
    }

    pub(super) fn subscribe(
        &mut self,
        collection: &str,
        topic: Option<&Topic>,
        after: Revision,
    ) -> watch::Receiver<()> {
        self.collection(collection.into()).history.subscribe(topic, after)
    }

    #[must_use]
    pub(super) fn apply(&mut self, changes: impl IntoIterator<Item = (Arc<str>, Change)>, now: Instant) -> Followers {
        let mut followers = Followers::default();
        for (collection, change) in changes {
            self.revision = change.object.revision;
            let Collection { present, history } = self.collection(collection);
            if change.deleted {
                present.remove(&change.object.key);
            } else {
                present.insert(Arc::clone(&change.object));
            }
            history.record(change, now, &mut followers);
        }
        followers
    }

    pub(super) fn compact(&mut self, now: Instant) {
        self.collections.values_mut().for_each(|collection| collection.history.compact(now));
    }

    pub(super) fn counts(&self) -> Vec<(Arc<str>, usize)> {
        self.collections.iter().map(|(name, collection)| (Arc::clone(name), collection.present.len())).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::store::{PODS, history};

    const NODES: [&str; 3] = ["", "a", "ab"];

    /// Without a node, the pod is deleted.
    fn write(cache: &mut Cache, key: &str, node: Option<&str>, size: usize, now: Instant) {
        let key = Key::from_encoded(key);
        let previous = cache.get(PODS, &key);
        let last = node.or(previous.as_ref().map(|previous| &**previous.node()));
        let json = json!({"spec": {"nodeName": last}}).to_string() + &" ".repeat(size);
        let object = Arc::new(Object::new(key, cache.revision + 1, json.into()));
        cache.apply([(PODS.into(), Change { object, previous, deleted: node.is_none() })], now).wake();
    }

    fn write_any(cache: &mut Cache, random: &mut fastrand::Rng, now: Instant) {
        let key = format!("ns{}/{}", random.u8(..2), random.u8(..4));
        let stays = random.bool() || cache.get(PODS, &Key::from_encoded(&key)).is_none();
        write(cache, &key, random.choice(NODES).filter(|_| stays), 0, now);
    }

    fn names<'a>(objects: impl Iterator<Item = &'a Arc<Object>>) -> Vec<String> {
        objects.map(|object| format!("{object:?}")).collect()
    }

    fn revisions(cache: &Cache, topic: Option<&Topic>, after: Revision) -> Result<Vec<Revision>, Compacted> {
        Ok(cache.changes(PODS, topic, after, usize::MAX)?.iter().map(|change| change.object.revision).collect())
    }

    #[test]
    fn every_past_revision_can_be_rebuilt_and_read_by_node() {
        let (mut cache, mut random, now) = (Cache::new(1, []), fastrand::Rng::with_seed(1), Instant::now());
        let mut past = Vec::new();
        for _ in 0..200 {
            write_any(&mut cache, &mut random, now);
            past.push(cache.snapshot(PODS));
        }
        for snapshot in past {
            let rebuilt = cache.snapshot_at(PODS, snapshot.revision).unwrap();
            assert_eq!(names(rebuilt.iter("")), names(snapshot.iter("")));
            for node in NODES {
                let after = random.bool().then(|| Key::new("ns0", "2"));
                let scanned = snapshot.after("", after.clone()).filter(|pod| **pod.node() == *node);
                assert_eq!(names(rebuilt.on_node(node, after)), names(scanned));
            }
        }
    }

    #[test]
    fn a_topic_has_exactly_its_share_of_all_changes_whenever_it_is_first_followed() {
        let (mut cache, mut random, now) = (Cache::new(0, []), fastrand::Rng::with_seed(2), Instant::now());
        let mut followed = Vec::new();
        for _ in 0..100 {
            write_any(&mut cache, &mut random, now);
            let topics = [Topic::Name("1".into()), Topic::Node(random.choice(NODES).unwrap().into())];
            let (topic, after) = (random.choice(topics).unwrap(), random.u64(..=cache.revision));
            followed.push((cache.subscribe(PODS, Some(&topic), after), topic, after));
        }
        cache.compact(now);
        for (_signal, topic, after) in &followed {
            let concerns = |change: &&Change| match topic {
                Topic::Name(name) => change.object.key.name() == &**name,
                Topic::Node(node) => change.previous.iter().chain([&change.object]).any(|pod| pod.node() == node),
            };
            let all = cache.changes(PODS, None, *after, usize::MAX).unwrap();
            let share = all.iter().filter(concerns).map(|change| change.object.revision);
            assert_eq!(revisions(&cache, Some(topic), *after), Ok(share.collect()));
        }
    }

    #[test]
    fn other_topics_neither_wake_a_follower_nor_expire_its_place() {
        let (mut cache, start, topic) = (Cache::new(0, []), Instant::now(), Topic::Node("a".into()));
        let signal = cache.subscribe(PODS, Some(&topic), 0);
        write(&mut cache, "ns/other", Some("b"), 0, start);
        cache.compact(start + history::AGE);
        assert!(!signal.has_changed().unwrap());
        write(&mut cache, "ns/own", Some("a"), 0, start);
        assert!(signal.has_changed().unwrap());
        assert_eq!(revisions(&cache, Some(&topic), 0), Ok(vec![2]));
        cache.compact(start + history::AGE);
        assert_eq!(revisions(&cache, Some(&topic), 0), Err(Compacted { oldest: 2 }));
    }

    #[test]
    fn a_topics_follower_learns_that_the_contents_were_replaced() {
        let (mut cache, topic) = (Cache::new(0, []), Topic::Name("a".into()));
        let signal = cache.subscribe(PODS, Some(&topic), 0);
        cache.replace(Cache::new(7, []));
        assert!(signal.has_changed().unwrap());
        assert_eq!(revisions(&cache, Some(&topic), 0), Err(Compacted { oldest: 7 }));
    }

    #[test]
    fn old_changes_are_forgotten_but_a_quiet_collection_stays_resumable() {
        let (mut cache, start) = (Cache::new(0, []), Instant::now());
        write(&mut cache, "ns/a", Some(""), 0, start);
        write(&mut cache, "ns/a", Some(""), 0, start);
        cache.compact(start + history::AGE);
        assert_eq!(revisions(&cache, None, 1), Err(Compacted { oldest: 2 }));
        assert_eq!(revisions(&cache, None, 2), Ok(vec![]));
    }

    #[test]
    fn large_objects_shorten_the_history() {
        let mut cache = Cache::new(0, []);
        for _ in 0..4 {
            write(&mut cache, "ns/a", Some(""), history::BYTES / 2 - 100, Instant::now());
        }
        assert_eq!(revisions(&cache, None, 0), Err(Compacted { oldest: 2 }));
    }
}
