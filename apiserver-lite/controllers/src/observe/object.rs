//! Objects of any kind, and how they are named.

use std::any::{Any, TypeId};
use std::borrow::Cow;
use std::fmt;

use jiff::Timestamp;
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};

/// A kind of object, and where the API serves it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Kind {
    pub name: Cow<'static, str>,
    pub group: Cow<'static, str>,
    pub version: Cow<'static, str>,
    pub plural: Cow<'static, str>,
    pub namespaced: bool,
}

impl Kind {
    pub(crate) fn of<K: Typed>() -> Self {
        Self {
            name: K::KIND.into(),
            group: K::GROUP.into(),
            version: K::VERSION.into(),
            plural: K::URL_PATH_SEGMENT.into(),
            namespaced: TypeId::of::<K::Scope>() == TypeId::of::<NamespaceResourceScope>(),
        }
    }

    pub(crate) fn api_version(&self) -> String {
        if self.group.is_empty() { self.version.to_string() } else { format!("{}/{}", self.group, self.version) }
    }

    /// Whether `owner` is of this kind, in any version.
    pub(crate) fn describes(&self, owner: &OwnerReference) -> bool {
        self.name == owner.kind && self.group == owner.api_version.split_once('/').map_or("", |(group, _)| group)
    }

    /// The namespace is ignored for a kind that has none.
    pub(crate) fn key(self, namespace: &str, name: &str) -> Key {
        Key { namespace: if self.namespaced { namespace.into() } else { String::new() }, name: name.into(), kind: self }
    }
}

/// Names one object, whether or not it exists.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Key {
    pub kind: Kind,
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub(crate) fn of<K: Typed>(namespace: &str, name: &str) -> Self {
        Kind::of::<K>().key(namespace, name)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if self.namespace.is_empty() { "" } else { "/" };
        write!(f, "{} {}{separator}{}", self.kind.name, self.namespace, self.name)
    }
}

/// A kind that has a Rust type.
pub(crate) trait Typed: k8s_openapi::Metadata<Ty = ObjectMeta> + 'static {}

impl<K: k8s_openapi::Metadata<Ty = ObjectMeta> + 'static> Typed for K {}

/// What all objects have in common.
pub(crate) trait Object: Any {
    fn kind(&self) -> Kind;

    fn meta(&self) -> &ObjectMeta;

    fn name(&self) -> &str {
        self.meta().name.as_deref().unwrap_or_default()
    }

    /// Empty for a kind that has none.
    fn namespace(&self) -> &str {
        self.meta().namespace.as_deref().unwrap_or_default()
    }

    fn uid(&self) -> &str {
        self.meta().uid.as_deref().unwrap_or_default()
    }

    fn key(&self) -> Key {
        self.kind().key(self.namespace(), self.name())
    }

    fn label(&self, name: &str) -> Option<&str> {
        self.meta().labels.as_ref()?.get(name).map(String::as_str)
    }

    fn annotation(&self, name: &str) -> Option<&str> {
        self.meta().annotations.as_ref()?.get(name).map(String::as_str)
    }

    fn created(&self) -> Timestamp {
        self.meta().creation_timestamp.as_ref().map_or(Timestamp::UNIX_EPOCH, |time| time.0)
    }

    fn is_deleting(&self) -> bool {
        self.meta().deletion_timestamp.is_some()
    }

    fn finalizers(&self) -> &[String] {
        self.meta().finalizers.as_deref().unwrap_or_default()
    }

    fn has_finalizer(&self, name: &str) -> bool {
        self.finalizers().iter().any(|finalizer| finalizer == name)
    }

    fn owners(&self) -> &[OwnerReference] {
        self.meta().owner_references.as_deref().unwrap_or_default()
    }

    fn controller(&self) -> Option<&OwnerReference> {
        self.owners().iter().find(|owner| owner.controller == Some(true))
    }

    fn is_controlled_by(&self, owner: &dyn Object) -> bool {
        self.controller().is_some_and(|controller| controller.uid == owner.uid())
    }

    /// The reference that makes this object another's controller.
    fn as_controller(&self) -> OwnerReference {
        let kind = self.kind();
        OwnerReference {
            api_version: kind.api_version(),
            kind: kind.name.into(),
            name: self.name().into(),
            uid: self.uid().into(),
            controller: Some(true),
            block_owner_deletion: Some(true),
        }
    }

    fn reference(&self) -> ObjectReference {
        let (kind, meta) = (self.kind(), self.meta());
        ObjectReference {
            api_version: Some(kind.api_version()),
            kind: Some(kind.name.into()),
            namespace: meta.namespace.clone(),
            name: meta.name.clone(),
            uid: meta.uid.clone(),
            resource_version: meta.resource_version.clone(),
            field_path: None,
        }
    }
}

impl<K: Typed> Object for K {
    fn kind(&self) -> Kind {
        Kind::of::<K>()
    }

    fn meta(&self) -> &ObjectMeta {
        self.metadata()
    }
}

impl dyn Object {
    pub(crate) fn cast<K: Typed>(&self) -> Option<&K> {
        (self as &dyn Any).downcast_ref()
    }
}

/// An object of which only the metadata is watched.
pub(super) struct Outline {
    pub kind: Kind,
    pub meta: ObjectMeta,
}

impl Object for Outline {
    fn kind(&self) -> Kind {
        self.kind.clone()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.meta
    }
}
