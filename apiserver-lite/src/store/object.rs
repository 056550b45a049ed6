//! A stored object: its key, its revision, and the one encoding that every reader shares.

use std::{
    any::Any,
    fmt,
    sync::{Arc, OnceLock},
};

use bytes::Bytes;
use serde::Deserialize;
use serde_json::Value;

/// The position of a write in the store's single order. Clients know it as `resourceVersion`.
pub(crate) type Revision = u64;

/// `namespace/name`, with an empty namespace for objects that have none. Keys sort by namespace first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Key(Arc<str>);

impl Key {
    pub(crate) fn new(namespace: &str, name: &str) -> Self {
        Self([namespace, name].join("/").into())
    }

    /// The inverse of [`Key::as_str`].
    pub(crate) fn from_encoded(encoded: &str) -> Self {
        Self(encoded.into())
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }

    pub(crate) fn namespace(&self) -> &str {
        self.0.split_once('/').map_or("", |(namespace, _)| namespace)
    }

    pub(crate) fn name(&self) -> &str {
        self.0.split_once('/').map_or("", |(_, name)| name)
    }
}

/// What selectors match on, taken out of an object once so that a thousand watchers do not each parse it.
#[derive(Debug, Default)]
pub(crate) struct Selectable {
    pub(crate) labels: Pairs,
    pub(crate) fields: Pairs,
}

/// A few strings by name. A scan beats a map at this size, in time and in memory.
#[derive(Debug, Default)]
pub(crate) struct Pairs(Box<[(Box<str>, Box<str>)]>);

impl Pairs {
    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(key, _)| **key == *name).map(|(_, value)| &**value)
    }
}

impl<K: Into<Box<str>>, V: Into<Box<str>>> FromIterator<(K, V)> for Pairs {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(key, value)| (key.into(), value.into())).collect())
    }
}

#[derive(Deserialize)]
struct Placed {
    spec: Option<Placement>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Placement {
    node_name: Option<Arc<str>>,
}

/// One immutable version of an object.
pub(crate) struct Object {
    pub(crate) key: Key,
    pub(crate) revision: Revision,
    /// The object as JSON, `metadata.resourceVersion` included.
    pub(crate) json: Bytes,
    node: OnceLock<Arc<str>>,
    selectable: OnceLock<Selectable>,
    derived: OnceLock<Arc<dyn Any + Send + Sync>>,
}

impl Object {
    pub(crate) fn new(key: Key, revision: Revision, json: Bytes) -> Self {
        Self { key, revision, json, node: OnceLock::new(), selectable: OnceLock::new(), derived: OnceLock::new() }
    }

    pub(super) fn encode(key: Key, revision: Revision, mut value: Value) -> Self {
        if let Some(metadata) = value.get_mut("metadata").and_then(Value::as_object_mut) {
            metadata.insert("resourceVersion".into(), revision.to_string().into());
        }
        // Copied to an allocation of the exact size, because it may live for years.
        Self::new(key, revision, Bytes::copy_from_slice(&crate::json::encode(&value)))
    }

    /// What a dry run answers with in place of a stored object.
    pub(crate) fn unsaved(key: Key, value: &Value) -> Self {
        Self::new(key, Revision::MAX, crate::json::encode(value).into())
    }

    /// The same content at a later revision.
    pub(crate) fn at(&self, revision: Revision) -> Self {
        Self::encode(self.key.clone(), revision, self.value())
    }

    pub(crate) fn value(&self) -> Value {
        self.parse().unwrap_or_default()
    }

    pub(crate) fn parse<'a, T: Deserialize<'a>>(&'a self) -> Option<T> {
        let failed = |error: &serde_json::Error| tracing::error!(key = self.key.as_str(), %error, "unreadable object");
        serde_json::from_slice(&self.json).inspect_err(failed).ok()
    }

    /// The node that a pod is bound to, or else the empty string.
    pub(crate) fn node(&self) -> &Arc<str> {
        self.node.get_or_init(|| self.parse::<Placed>().and_then(|pod| pod.spec?.node_name).unwrap_or_default())
    }

    pub(crate) fn selectable(&self, extract: impl FnOnce(&Value) -> Selectable) -> &Selectable {
        self.selectable.get_or_init(|| extract(&self.value()))
    }

    /// A form computed from this version, such as a role's rules or a compiled schema. It lives and dies with the
    /// version, so it is a cache that can never be stale. Only the first type asked for is remembered.
    pub(crate) fn derived<T: Any + Send + Sync>(&self, derive: impl Fn(&Self) -> T) -> Arc<T> {
        let remembered = self.derived.get_or_init(|| Arc::new(derive(self)));
        Arc::clone(remembered).downcast().unwrap_or_else(|_| Arc::new(derive(self)))
    }

    /// Whether `text` occurs anywhere in the encoding: a cheap way to rule an object out before parsing it.
    pub(crate) fn mentions(&self, text: &str) -> bool {
        str::from_utf8(&self.json).is_ok_and(|json| json.contains(text))
    }
}

impl fmt::Debug for Object {
    /// Leaves the content out, as it may be a secret.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.key.as_str(), self.revision)
    }
}
