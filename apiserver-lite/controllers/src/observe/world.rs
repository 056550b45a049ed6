//! All the caches, and the questions that controllers ask of them.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use keelson_conventions::Selector;

use super::cache::Cache;
use super::{Change, Key, Kind, Object, Observation, Progress, Term, Typed};

/// The cluster as last seen. It may lag, but never behind the writes made earlier for the key being planned.
pub(crate) struct World {
    caches: BTreeMap<Kind, Cache>,
    /// When discovery last altered the set of kinds. `None` until it has first been read.
    discovered: Option<Timestamp>,
    /// False while an aggregated API may have kinds that discovery could not list.
    knows_every_kind: bool,
    /// The last time that the API server did not answer. Others' silence before then proves nothing.
    pub last_outage: Timestamp,
}

impl World {
    /// Empty caches for the kinds that are known before discovery.
    pub(crate) fn new(kinds: impl IntoIterator<Item = Kind>) -> Self {
        let caches = kinds.into_iter().map(|kind| (kind, Cache::default())).collect();
        Self { caches, discovered: None, knows_every_kind: false, last_outage: Timestamp::UNIX_EPOCH }
    }

    pub(crate) fn apply(&mut self, observation: Observation, now: Timestamp) -> Vec<Change> {
        match observation {
            Observation::Event(kind, event) => {
                self.caches.get_mut(&kind).map(|cache| cache.apply(event, now)).unwrap_or_default()
            }
            Observation::Kinds { kinds, complete } => {
                if self.discovered.is_none() || !self.kinds().eq(&kinds) {
                    self.discovered = Some(now);
                }
                self.knows_every_kind = complete;
                self.caches.retain(|kind, _| kinds.contains(kind));
                for kind in kinds {
                    self.caches.entry(kind).or_default();
                }
                Vec::new()
            }
        }
    }

    pub(crate) fn kinds(&self) -> impl Iterator<Item = &Kind> {
        self.caches.keys()
    }

    pub(crate) fn discovered(&self) -> Option<Timestamp> {
        self.discovered
    }

    pub(crate) fn knows_every_kind(&self) -> bool {
        self.knows_every_kind
    }

    pub(crate) fn is_listed(&self, kind: &Kind) -> bool {
        self.caches.get(kind).is_some_and(Cache::is_listed)
    }

    /// Marks a write that has just been acknowledged, for [`has_passed`](Self::has_passed).
    pub(crate) fn progress(&self, kind: &Kind, version: u64) -> Option<Progress> {
        Some(self.caches.get(kind)?.progress(version))
    }

    pub(crate) fn has_passed(&self, kind: &Kind, progress: Progress) -> bool {
        self.caches.get(kind).is_none_or(|cache| cache.has_passed(progress))
    }

    pub(crate) fn object(&self, key: &Key) -> Option<&dyn Object> {
        Some(&*self.caches.get(&key.kind)?.entry(&key.namespace, &key.name)?.object)
    }

    /// When an object last changed, by our own clock.
    pub(crate) fn seen(&self, key: &Key) -> Option<Timestamp> {
        Some(self.caches.get(&key.kind)?.entry(&key.namespace, &key.name)?.seen)
    }

    pub(crate) fn objects<'a>(
        &'a self,
        kind: &Kind,
        namespace: &str,
    ) -> impl Iterator<Item = &'a dyn Object> + use<'a> {
        self.caches.get(kind).map(|cache| cache.within(namespace)).into_iter().flatten()
    }

    /// Where the owner that `dependent` names would be. `None` if no such kind is served.
    pub(crate) fn owner_key(&self, dependent: &dyn Object, owner: &OwnerReference) -> Option<Key> {
        Some(self.kinds().find(|kind| kind.describes(owner))?.clone().key(dependent.namespace(), &owner.name))
    }

    pub(crate) fn owner(&self, dependent: &dyn Object, owner: &OwnerReference) -> Option<&dyn Object> {
        self.object(&self.owner_key(dependent, owner)?).filter(|found| found.uid() == owner.uid)
    }

    /// The objects of every kind that name `owner` as an owner.
    pub(crate) fn dependents<'a>(&'a self, owner: &'a dyn Object) -> impl Iterator<Item = &'a dyn Object> {
        self.caches.values().flat_map(|cache| cache.find(Term::OwnedBy(owner.uid())))
    }

    pub(crate) fn get<K: Typed>(&self, namespace: &str, name: &str) -> Option<&K> {
        self.cache::<K>()?.entry(namespace, name)?.object.cast()
    }

    pub(crate) fn all<K: Typed>(&self) -> impl Iterator<Item = &K> {
        self.cache::<K>().into_iter().flat_map(Cache::all).filter_map(|object| object.cast())
    }

    pub(crate) fn within<'a, K: Typed>(&'a self, namespace: &str) -> impl Iterator<Item = &'a K> + use<'a, K> {
        self.objects(&Kind::of::<K>(), namespace).filter_map(|object| object.cast())
    }

    pub(crate) fn find<'a, K: Typed>(&'a self, term: Term) -> impl Iterator<Item = &'a K> + use<'a, K> {
        self.cache::<K>().map(|cache| cache.find(term)).into_iter().flatten().filter_map(|object| object.cast())
    }

    /// The objects whose controller is `owner`.
    pub(crate) fn controlled_by<'a, K: Typed>(&'a self, owner: &'a dyn Object) -> impl Iterator<Item = &'a K> {
        let owned = self.find::<K>(Term::OwnedBy(owner.uid()));
        owned.filter(move |object| object.is_controlled_by(owner) && object.namespace() == owner.namespace())
    }

    /// The objects that `selector` matches, in order of name.
    pub(crate) fn select<K: Typed>(&self, namespace: &str, selector: &Selector) -> Vec<&K> {
        let found = self.cache::<K>().map(|cache| select(cache, namespace, selector));
        found.into_iter().flatten().filter_map(|object| object.cast()).collect()
    }

    /// The objects whose selector matches `target`.
    pub(crate) fn selecting<K: Typed>(&self, target: &dyn Object) -> Vec<&K> {
        let found = self.cache::<K>().map(|cache| selecting(cache, target));
        found.into_iter().flatten().filter_map(|object| object.cast()).collect()
    }

    fn cache<K: Typed>(&self) -> Option<&Cache> {
        self.caches.get(&Kind::of::<K>())
    }
}

fn select<'a>(cache: &'a Cache, namespace: &str, selector: &Selector) -> Vec<&'a dyn Object> {
    let matches = |object: &&dyn Object| selector.matches(object.meta().labels.as_ref());
    let terms = selector.required_labels().map(|label| Term::Labelled(namespace, label));
    let mut runners: Vec<_> = terms.map(|term| (term, cache.find(term))).collect();
    if runners.is_empty() {
        return cache.within(namespace).filter(matches).collect();
    }
    // Stepping through all the labels together finds the rarest without counting the others to their end.
    loop {
        for (term, runner) in &mut runners {
            if runner.next().is_none() {
                return cache.find(*term).filter(matches).collect();
            }
        }
    }
}

fn selecting<'a>(cache: &'a Cache, target: &dyn Object) -> Vec<&'a dyn Object> {
    let labels = target.meta().labels.as_ref();
    let demands = labels.into_iter().flatten().map(|(name, value)| Some((name.as_str(), value.as_str()))).chain([None]);
    let candidates = demands.flat_map(|label| cache.find(Term::Selects(target.namespace(), label)));
    candidates.filter(|object| object.selector().is_some_and(|selector| selector.matches(labels))).collect()
}
