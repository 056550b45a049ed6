//! The objects of one kind, as its watch last showed them.

use std::collections::{BTreeMap, HashSet};
use std::ops::Bound;
use std::rc::Rc;

use jiff::Timestamp;
use kube::runtime::watcher::Event;

use super::index::{self, Term};
use super::{Object, Typed};

/// `namespace/name`, which keeps a namespace's objects together.
type Path = Rc<str>;

#[derive(Default)]
pub(super) struct Cache {
    objects: BTreeMap<Path, Entry>,
    index: BTreeMap<(u64, Path), Rc<dyn Object>>,
    /// During a listing, the cached objects that it has not shown yet.
    unlisted: HashSet<Path>,
    /// Every change up to this resource version has been applied.
    version: u64,
    listings_begun: u64,
    listings_done: u64,
}

pub(super) struct Entry {
    pub object: Rc<dyn Object>,
    /// When this version of the object arrived, by our own clock.
    pub seen: Timestamp,
}

/// A point in the history of one kind that its cache can be asked to have passed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Progress {
    version: u64,
    listings_begun: u64,
}

/// An object was added, altered or removed. Both sides have the same UID.
pub(crate) struct Change {
    pub old: Option<Rc<dyn Object>>,
    pub new: Option<Rc<dyn Object>>,
}

/// A [`Change`] to an object of a known kind.
pub(crate) struct Changed<'a, K> {
    pub old: Option<&'a K>,
    pub new: Option<&'a K>,
    /// The new state, or else the last.
    pub object: &'a K,
}

impl Change {
    pub(crate) fn of<K: Typed>(&self) -> Option<Changed<'_, K>> {
        let [old, new] = [&self.old, &self.new].map(|side| side.as_deref().and_then(|object| object.cast()));
        Some(Changed { old, new, object: new.or(old)? })
    }

    pub(crate) fn sides(&self) -> impl Iterator<Item = &dyn Object> {
        self.old.as_deref().into_iter().chain(self.new.as_deref())
    }
}

impl<'a, K> Changed<'a, K> {
    pub(crate) fn sides(&self) -> impl Iterator<Item = &'a K> + use<'a, K> {
        self.old.into_iter().chain(self.new)
    }

    /// Whether the object came or went, or `aspect` of it is different.
    pub(crate) fn alters<T: PartialEq>(&self, aspect: impl Fn(&'a K) -> T) -> bool {
        self.old.map(&aspect) != self.new.map(&aspect)
    }
}

fn path(object: &dyn Object) -> Path {
    format!("{}/{}", object.namespace(), object.name()).into()
}

fn version(object: &dyn Object) -> u64 {
    object.meta().resource_version.as_deref().and_then(|text| text.parse().ok()).unwrap_or(0)
}

impl Cache {
    pub(super) fn apply(&mut self, event: Event<Rc<dyn Object>>, now: Timestamp) -> Vec<Change> {
        match event {
            Event::Apply(object) => {
                self.version = version(&*object);
                self.insert(object, now)
            }
            Event::Delete(object) => {
                self.version = version(&*object);
                self.remove(&path(&*object)).into_iter().collect()
            }
            Event::Init => {
                self.listings_begun += 1;
                self.unlisted = self.objects.keys().cloned().collect();
                Vec::new()
            }
            Event::InitApply(object) => {
                self.unlisted.remove(&path(&*object));
                self.insert(object, now)
            }
            Event::InitDone => {
                let removed = std::mem::take(&mut self.unlisted).iter().filter_map(|path| self.remove(path)).collect();
                self.version = self.objects.values().map(|entry| version(&*entry.object)).max().unwrap_or(0);
                self.listings_done = self.listings_begun;
                removed
            }
        }
    }

    fn insert(&mut self, object: Rc<dyn Object>, seen: Timestamp) -> Vec<Change> {
        let path = path(&*object);
        if self.objects.get(&path).is_some_and(|known| known.object.meta() == object.meta()) {
            return Vec::new();
        }
        let old = self.remove(&path).and_then(|change| change.old);
        self.index.extend(index::digests(&*object).into_iter().map(|digest| ((digest, path.clone()), object.clone())));
        self.objects.insert(path, Entry { object: object.clone(), seen });
        if old.as_ref().is_some_and(|old| old.uid() != object.uid()) {
            return vec![Change { old, new: None }, Change { old: None, new: Some(object) }];
        }
        vec![Change { old, new: Some(object) }]
    }

    fn remove(&mut self, path: &Path) -> Option<Change> {
        let old = self.objects.remove(path)?.object;
        for digest in index::digests(&*old) {
            self.index.remove(&(digest, path.clone()));
        }
        Some(Change { old: Some(old), new: None })
    }

    pub(super) fn is_listed(&self) -> bool {
        self.listings_done > 0
    }

    /// Marks a write that has just been acknowledged with the resource version `version`.
    pub(super) fn progress(&self, version: u64) -> Progress {
        Progress { version, listings_begun: self.listings_begun }
    }

    /// A listing that began after a write reflects it, even if the object is gone again and no version says so.
    pub(super) fn has_passed(&self, progress: Progress) -> bool {
        self.version >= progress.version || self.listings_done > progress.listings_begun
    }

    pub(super) fn entry(&self, namespace: &str, name: &str) -> Option<&Entry> {
        self.objects.get(format!("{namespace}/{name}").as_str())
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &dyn Object> {
        self.objects.values().map(|entry| &*entry.object)
    }

    pub(super) fn within<'a>(&'a self, namespace: &str) -> impl Iterator<Item = &'a dyn Object> + use<'a> {
        // '0' is the character after '/'.
        let (first, end) = (format!("{namespace}/"), format!("{namespace}0"));
        let range = self.objects.range::<str, _>((Bound::Included(&*first), Bound::Excluded(&*end)));
        range.map(|(_, entry)| &*entry.object)
    }

    pub(super) fn find<'a>(&'a self, term: Term) -> impl Iterator<Item = &'a dyn Object> + use<'a> {
        let digest = term.digest();
        let entries = self.index.range((digest, Path::default())..);
        entries.take_while(move |((found, _), _)| *found == digest).map(|(_, object)| &**object)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pod(name: &str, uid: &str, version: u64) -> Rc<dyn Object> {
        let labels = json!({"version": version.to_string()});
        let metadata = json!({"namespace": "a", "name": name, "uid": uid, "resourceVersion": version.to_string(), "labels": labels});
        crate::observe::decode(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata}))
    }

    fn feed(cache: &mut Cache, events: impl IntoIterator<Item = Event<Rc<dyn Object>>>) -> Vec<String> {
        let changes = events.into_iter().flat_map(|event| cache.apply(event, Timestamp::UNIX_EPOCH));
        let uid = |side: Option<Rc<dyn Object>>| side.map(|object| object.uid().to_owned()).unwrap_or_default();
        changes.map(|change| format!("{}>{}", uid(change.old), uid(change.new))).collect()
    }

    #[test]
    fn a_new_listing_reports_exactly_what_the_broken_watch_missed() {
        let mut cache = Cache::default();
        let before = [pod("same", "s", 1), pod("gone", "g", 2), pod("edited", "e", 3), pod("reborn", "r1", 4)];
        feed(&mut cache, before.map(Event::Apply));
        let after = [pod("same", "s", 1), pod("edited", "e", 5), pod("reborn", "r2", 6)].map(Event::InitApply);

        let changes = feed(&mut cache, [Event::Init].into_iter().chain(after).chain([Event::InitDone]));

        assert_eq!(changes, ["e>e", "r1>", ">r2", "g>"]);
        let labelled = |value| cache.find(Term::Labelled("a", ("version", value))).count();
        assert_eq!(["1", "2", "3", "4", "5", "6"].map(labelled), [1, 0, 0, 0, 1, 1]);
    }

    #[test]
    fn a_write_is_passed_by_its_event_or_by_a_later_listing() {
        let mut cache = Cache::default();
        feed(&mut cache, [Event::Init]);
        let (first, second) = (cache.progress(7), cache.progress(9));
        feed(&mut cache, [Event::InitApply(pod("p", "p", 5)), Event::InitDone]);
        assert!(!cache.has_passed(first));
        feed(&mut cache, [Event::Delete(pod("p", "p", 7))]);
        assert!(cache.has_passed(first) && !cache.has_passed(second));
        feed(&mut cache, [Event::Init, Event::InitDone]);
        assert!(cache.has_passed(second));
    }
}
