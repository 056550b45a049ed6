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
    webhook::Converter,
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
    conversion: Option<Arc<Conversion>>,
}

/// For a definition whose versions differ in more than their names.
struct Conversion {
    webhook: Converter,
    storage: Arc<Kind>,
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

    pub(crate) fn converter(&self) -> Option<&Converter> {
        Some(&self.definition.as_ref()?.conversion.as_ref()?.webhook)
    }

    /// The kind as which objects are stored, if a webhook converts them.
    pub(crate) fn converted_storage(&self) -> Option<&Self> {
        Some(&self.definition.as_ref()?.conversion.as_ref()?.storage)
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

    /// An object that needs a [`converter`](Self::converter) must have been through it.
    pub(crate) fn value(&self, object: &Object) -> Value {
        let value = object.value();
        if self.serves_as_stored(object) {
            return value;
        }
        if self.definition.is_none() {
            return self.resource.from_stored(value);
        }
        self.adopt(value)
    }

    /// Gives a custom object this version's name, fields and defaults.
    pub(crate) fn adopt(&self, mut value: Value) -> Value {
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
    measured: Vec<Arc<Kind>>,
}

impl Catalog {
    pub(crate) fn new(measures: bool) -> Self {
        let kinds = |rows: &'static [Resource]| rows.iter().map(|row| Kind::new(Cow::Borrowed(row), None)).collect();
        let measured = if measures { keelson_resources::measured() } else { &[] };
        Self { builtin: kinds(keelson_resources::builtin()), measured: kinds(measured) }
    }

    /// The kinds of `metrics.k8s.io`, unless another server has been registered for them.
    pub(crate) fn measured(&self, store: &Store) -> &[Arc<Kind>] {
        let registered = store.get("apiservices.apiregistration.k8s.io", "", "v1beta1.metrics.k8s.io");
        if registered.is_some() { &[] } else { &self.measured }
    }

    pub(crate) fn find(&self, store: &Store, group: &str, version: &str, plural: &str) -> Option<Arc<Kind>> {
        let wanted = |kind: &&Arc<Kind>| {
            kind.resource.plural == plural && kind.resource.group == group && kind.resource.version == version
        };
        self.builtin.iter().find(wanted).or_else(|| self.measured(store).iter().find(wanted)).cloned().or_else(|| {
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

    /// The rows that serve the same objects as this one.
    pub(crate) fn equivalents(&self, store: &Store, kind: &Kind) -> Vec<Arc<Kind>> {
        if kind.definition.is_none() {
            return self.builtin.iter().filter(|row| row.collection() == kind.collection()).cloned().collect();
        }
        store.get(DEFINITIONS, "", kind.collection()).map(|stored| custom_kinds(&stored).to_vec()).unwrap_or_default()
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
/// there is no registry to keep in step: a definition serves from the moment that its write is acknowledged. The
/// storage version comes first, as it can be read and written without a conversion.
pub(crate) fn custom_kinds(stored: &Object) -> Arc<Vec<Arc<Kind>>> {
    stored.derived(|stored| {
        let value = stored.value();
        let Some(storage) = Resource::stored_by(&value).filter(|_| definition::is_established(&value)) else {
            return Vec::new();
        };
        let mut definition = Definition {
            revision: stored.revision,
            json: stored.json.clone(),
            terminating: value.is_being_deleted(),
            stored_as: storage.api_version().to_owned(),
            conversion: None,
        };
        let storage = Kind::new(Cow::Owned(storage), Some(definition.clone()));
        definition.conversion = Converter::of(&value).map(|webhook| Arc::new(Conversion { webhook, storage }));
        let mut rows = Resource::from_definition(&value);
        rows.sort_by_key(|row| row.api_version() != definition.stored_as);
        rows.into_iter().map(|row| Kind::new(Cow::Owned(row), Some(definition.clone()))).collect()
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
