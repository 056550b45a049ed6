//! The resources that are served: the built-in rows, and those that CustomResourceDefinitions add.

use std::{
    borrow::Cow,
    sync::{Arc, OnceLock},
};

use bytes::Bytes;
use keelson_resources::{Resource, Storage, definition};
use keelson_schema::Schema;
use serde_json::Value;

use crate::{
    json::{self, Json},
    status::{Result, Status},
    store::{Object, Revision, Store},
};

pub(crate) const DEFINITIONS: &str = "customresourcedefinitions.apiextensions.k8s.io";

/// One resource in one version.
pub(crate) struct Kind {
    pub(crate) resource: Cow<'static, Resource>,
    /// Compiled at first use: most definitions that a chart installs never get an object.
    schema: OnceLock<Result<Schema>>,
    pub(crate) definition: Option<Definition>,
}

/// What a custom kind remembers of its definition.
#[derive(Clone)]
pub(crate) struct Definition {
    pub(crate) revision: Revision,
    terminating: bool,
    /// The `apiVersion` under which objects are stored.
    stored_as: String,
    json: Bytes,
}

impl Kind {
    fn new(resource: Cow<'static, Resource>, definition: Option<Definition>) -> Arc<Self> {
        Arc::new(Self { resource, schema: OnceLock::new(), definition })
    }

    pub(crate) fn schema(&self) -> Result<&Schema> {
        let Resource { version, kind, .. } = &*self.resource;
        let compile = || match &self.definition {
            Some(definition) => {
                let definition = serde_json::from_slice(&definition.json).map_err(Status::internal)?;
                Schema::custom(&definition, version)
                    .map_err(|why| Status::internal(format!("the schema of {kind} is unusable: {why:?}")))
            }
            None => builtin_schema(self.resource.api_version(), kind),
        };
        self.schema.get_or_init(compile).as_ref().map_err(Status::clone)
    }

    pub(crate) fn collection(&self) -> &str {
        self.resource.storage_name()
    }

    /// Whether its definition is being deleted.
    pub(crate) fn is_terminating(&self) -> bool {
        self.definition.as_ref().is_some_and(|definition| definition.terminating)
    }

    /// Whether the stored bytes are already what this version serves.
    fn serves_as_stored(&self, object: &Object) -> bool {
        match &self.definition {
            // An object from before its definition's last change may lack new defaults, or be in another version.
            Some(definition) => {
                definition.stored_as == self.resource.api_version() && object.revision > definition.revision
            }
            None => matches!(self.resource.storage, Storage::Own),
        }
    }

    pub(crate) fn json(&self, object: &Object) -> Bytes {
        if self.serves_as_stored(object) { object.json.clone() } else { json::encode(&self.value(object)).into() }
    }

    pub(crate) fn value(&self, object: &Object) -> Value {
        let mut value = object.value();
        if self.serves_as_stored(object) {
            return value;
        }
        if self.definition.is_none() {
            return self.resource.from_stored(value);
        }
        value.set(&["apiVersion"], self.resource.api_version());
        value.set(&["kind"], self.resource.kind.as_str());
        // What no longer fits the schema is still served, so that its owner can repair or delete it.
        let _ = self.schema().map(|schema| schema.normalize(&mut value));
        value
    }

    pub(crate) fn to_stored(&self, mut value: Value) -> Value {
        match &self.definition {
            Some(definition) => value.set(&["apiVersion"], definition.stored_as.as_str()),
            None => value = self.resource.to_stored(value),
        }
        value
    }
}

pub(crate) fn builtin_schema(api_version: &str, kind: &str) -> Result<Schema> {
    Schema::builtin(api_version, kind).ok_or_else(|| Status::internal(format!("there is no schema for {kind}")))
}

pub(crate) struct Catalog {
    builtin: Vec<Arc<Kind>>,
}

impl Catalog {
    pub(crate) fn new() -> Self {
        Self { builtin: keelson_resources::builtin().iter().map(|row| Kind::new(Cow::Borrowed(row), None)).collect() }
    }

    pub(crate) fn find(&self, store: &Store, group: &str, version: &str, plural: &str) -> Option<Arc<Kind>> {
        let wanted = |kind: &&Arc<Kind>| {
            kind.resource.plural == plural && kind.resource.group == group && kind.resource.version == version
        };
        self.builtin.iter().find(wanted).cloned().or_else(|| {
            custom_kinds(store.get(DEFINITIONS, "", &format!("{plural}.{group}"))?.as_ref())
                .iter()
                .find(wanted)
                .cloned()
        })
    }

    /// A built-in kind by its `apiVersion` and `kind`.
    pub(crate) fn of(&self, api_version: &str, kind: &str) -> Option<Arc<Kind>> {
        self.builtin.iter().find(|row| row.resource.kind == kind && row.resource.api_version() == api_version).cloned()
    }

    pub(crate) fn all(&self, store: &Store) -> Vec<Arc<Kind>> {
        let mut kinds = self.builtin.clone();
        for definition in store.snapshot(DEFINITIONS).iter("") {
            kinds.extend(custom_kinds(definition).iter().cloned());
        }
        kinds
    }
}

/// The kinds that a stored definition serves. They are made once for each of its versions and hang on it, so
/// there is no registry to keep in step: a definition serves from the moment that its write is acknowledged.
pub(crate) fn custom_kinds(stored: &Object) -> Arc<Vec<Arc<Kind>>> {
    stored.derived(|stored| {
        let value = stored.value();
        if !definition::is_established(&value) {
            return Vec::new();
        }
        let storage = value["spec"]["versions"].items().iter().find(|version| version["storage"] == true);
        let definition = Definition {
            revision: stored.revision,
            json: stored.json.clone(),
            terminating: value.is_being_deleted(),
            stored_as: format!(
                "{}/{}",
                value["spec"]["group"].text(),
                storage.map_or("", |version| version["name"].text())
            ),
        };
        let rows = Resource::from_definition(&value).into_iter();
        rows.map(|row| Kind::new(Cow::Owned(row), Some(definition.clone()))).collect()
    })
}

/// The other definitions of a definition's group, with which its names could clash.
pub(crate) fn rivals(store: &Store, definition: &Value) -> Vec<Arc<Value>> {
    let is_rival = |name: &str| {
        name != definition.name() && name.split_once('.').is_some_and(|(_, group)| definition["spec"]["group"] == group)
    };
    let definitions = store.snapshot(DEFINITIONS);
    definitions.iter("").filter(|other| is_rival(other.key.name())).map(|other| Arc::new(other.value())).collect()
}
