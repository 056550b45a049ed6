//! A watch whose objects are reduced as they arrive, so that no whole one is kept.

use std::collections::BTreeMap;
use std::fmt::{self, Debug};
use std::future::ready;

use futures::StreamExt;
use futures::stream::BoxStream;
use kube::api::ObjectMeta;
use kube::runtime::watcher::{Config, Event};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;

/// An object among those of its kind. Ordered so that the objects of a namespace lie together.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name {
    /// Empty for a kind that has none.
    pub namespace: Box<str>,
    pub name: Box<str>,
}

impl Name {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }

    pub fn of(metadata: &ObjectMeta) -> Self {
        Self::new(metadata.namespace.as_deref().unwrap_or_default(), metadata.name.as_deref().unwrap_or_default())
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

#[derive(Debug, PartialEq)]
pub enum Update<T> {
    /// `None` for an object that is gone, or of no interest.
    One(Name, Option<T>),
    /// A complete listing: whatever it lacks is gone.
    All(BTreeMap<Name, T>),
}

impl<T> Update<T> {
    /// What this means for each object, to somebody who holds `known`. Those that are gone come first.
    pub fn into_each<V>(self, known: &BTreeMap<Name, V>) -> Vec<(Name, Option<T>)> {
        match self {
            Self::One(name, object) => vec![(name, object)],
            Self::All(listed) => {
                let gone = known.keys().filter(|name| !listed.contains_key(name));
                let mut each = Vec::from_iter(gone.map(|name| (name.clone(), None)));
                each.extend(listed.into_iter().map(|(name, object)| (name, Some(object))));
                each
            }
        }
    }
}

/// Watches `api` for ever. The first update is a complete listing.
pub fn follow<K, T>(
    api: Api<K>,
    config: Config,
    mut reduce: impl FnMut(K) -> Option<T> + Send + 'static,
) -> BoxStream<'static, Update<T>>
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    T: Send + 'static,
{
    let mut listing = BTreeMap::new();
    crate::watch(api, config).filter_map(move |event| ready(update(event, &mut listing, &mut reduce))).boxed()
}

fn update<K: Resource, T>(
    event: Event<K>,
    listing: &mut BTreeMap<Name, T>,
    reduce: impl FnOnce(K) -> Option<T>,
) -> Option<Update<T>> {
    match event {
        Event::Apply(object) => Some(Update::One(Name::of(object.meta()), reduce(object))),
        Event::Delete(object) => Some(Update::One(Name::of(object.meta()), None)),
        Event::InitDone => Some(Update::All(std::mem::take(listing))),
        Event::Init => {
            listing.clear();
            None
        }
        Event::InitApply(object) => {
            let name = Name::of(object.meta());
            listing.extend(reduce(object).map(|reduced| (name, reduced)));
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Pod;

    use super::*;

    #[test]
    fn a_listing_that_broke_off_leaves_no_trace_and_a_whole_one_removes_what_it_lacks() {
        let pod = |name: &str| Pod {
            metadata: ObjectMeta { name: Some(name.into()), ..Default::default() },
            ..Pod::default()
        };
        let [old, new, dull] = ["old", "new", "dull"].map(|name| Event::InitApply(pod(name)));
        let (mut listing, reduce) = (BTreeMap::new(), |it: Pod| (it != pod("dull")).then_some(()));
        let events = [Event::Init, old, Event::Init, new, dull, Event::InitDone, Event::Apply(pod("dull"))];
        let updates = events.into_iter().filter_map(|event| update(event, &mut listing, reduce));
        let known = BTreeMap::from([(Name::new("", "old"), ())]);
        let expected = [("old", None), ("new", Some(())), ("dull", None)].map(|(name, it)| (Name::new("", name), it));
        assert_eq!(Vec::from_iter(updates.flat_map(|update| update.into_each(&known))), expected);
    }
}
