//! One collection at one revision.

use std::{ops::Bound, sync::Arc};

use imbl::OrdMap;

use super::{Key, Object, Revision};

/// The one collection that is also indexed by [`Object::node`], as each node asks for its own part of it.
pub(crate) const PODS: &str = "pods";

/// A node, and a pod on it.
type Place = (Arc<str>, Key);

/// Taking it costs nothing, and later writes do not change it.
#[derive(Clone, Default)]
pub(crate) struct Snapshot {
    pub(crate) revision: Revision,
    objects: OrdMap<Key, Arc<Object>>,
    by_node: Option<OrdMap<Place, Arc<Object>>>,
}

impl Snapshot {
    pub(super) fn empty(collection: &str) -> Self {
        Self { by_node: (collection == PODS).then(OrdMap::new), ..Self::default() }
    }

    pub(super) fn insert(&mut self, object: Arc<Object>) {
        let previous = self.objects.insert(object.key.clone(), Arc::clone(&object));
        let Some(by_node) = &mut self.by_node else { return };
        if let Some(moved) = previous.filter(|previous| previous.node() != object.node()) {
            by_node.remove(&place(&moved));
        }
        by_node.insert(place(&object), object);
    }

    pub(super) fn remove(&mut self, key: &Key) {
        if let (Some(removed), Some(by_node)) = (self.objects.remove(key), &mut self.by_node) {
            by_node.remove(&place(&removed));
        }
    }

    pub(super) fn len(&self) -> usize {
        self.objects.len()
    }

    pub(crate) fn get(&self, key: &Key) -> Option<&Arc<Object>> {
        self.objects.get(key)
    }

    /// The objects of one namespace, or of all when it is empty, in key order.
    pub(crate) fn iter<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = &'a Arc<Object>> {
        self.after(namespace, None)
    }

    /// Like [`Snapshot::iter`], beginning after a key.
    pub(crate) fn after<'a>(&'a self, namespace: &'a str, key: Option<Key>) -> impl Iterator<Item = &'a Arc<Object>> {
        self.objects
            .range::<_, Key>((start(namespace, key), Bound::Unbounded))
            .take_while(move |(key, _)| namespace.is_empty() || key.namespace() == namespace)
            .map(|(_, object)| object)
    }

    /// The [`PODS`] of one node, or of none when it is empty, in key order and beginning after a key.
    pub(crate) fn on_node(&self, node: &str, after: Option<Key>) -> impl Iterator<Item = &Arc<Object>> + use<'_> {
        let node = Arc::<str>::from(node);
        let range = (start("", after).map(|key| (Arc::clone(&node), key)), Bound::Unbounded);
        let onwards = self.by_node.as_ref().map(|by_node| by_node.range::<_, Place>(range));
        onwards.into_iter().flatten().take_while(move |((on, _), _)| *on == node).map(|(_, object)| object)
    }
}

fn place(pod: &Object) -> Place {
    (Arc::clone(pod.node()), pod.key.clone())
}

fn start(namespace: &str, after: Option<Key>) -> Bound<Key> {
    let first = if namespace.is_empty() { Key::from_encoded("") } else { Key::new(namespace, "") };
    after.filter(|key| *key >= first).map_or(Bound::Included(first), Bound::Excluded)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_namespace_excludes_those_whose_names_it_begins() {
        let mut snapshot = Snapshot::empty("c");
        for key in ["a-b/x", "a/x", "a/y", "ab/x"] {
            snapshot.insert(Arc::new(Object::new(Key::from_encoded(key), 1, "{}".into())));
        }
        assert_eq!(Vec::from_iter(snapshot.iter("a").map(|object| object.key.as_str())), ["a/x", "a/y"]);
        assert_eq!(snapshot.after("a", Some(Key::new("a", "x"))).count(), 1);
        assert_eq!(snapshot.after("ab", Some(Key::new("a", "x"))).count(), 1, "a foreign key leaks nothing");
    }
}
