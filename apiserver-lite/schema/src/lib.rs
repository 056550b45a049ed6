//! What each resource looks like. Everything here is pure and works on `serde_json::Value`.
//!
//! A request body becomes a value ([`decode_json`], [`decode_protobuf`]), is combined with the live object
//! ([`Schema::patch`], [`Schema::apply`]) and takes its stored form ([`Schema::normalize`]). [`Schema::track`] then
//! records who changed what, and [`Schema::validate`] holds a custom resource to its definition.
//!
//! Each of these is one walk over a *shape*. The shapes of the built-in kinds come from `kinds.txt`, which
//! `cargo xtask schema` derives from upstream; those of custom resources come from their definitions.

mod custom;
mod error;
mod json;
mod jsonpath;
mod normalize;
mod openapi;
mod ownership;
mod patch;
mod path;
mod protobuf;
mod shape;
mod table;
mod wire;

use std::sync::Arc;

use serde_json::{Map, Value};

use self::custom::Definition;
pub use self::custom::{AccessReviews, Evaluation, Expression};
pub use self::error::{DecodeError, Dropped, PatchError, Violation};
pub use self::json::decode_json;
pub use self::jsonpath::JsonPath;
pub use self::openapi::{Served, openapi_v2_json, openapi_v2_protobuf, openapi_v3};
pub use self::ownership::{Writer, is_unchanged};
pub use self::patch::PatchKind;
use self::path::Path;
pub use self::protobuf::decode_protobuf;
use self::shape::Shape;

/// The shape of one kind in one API version, built in or custom. Cheap to clone.
#[derive(Clone, Debug)]
pub struct Schema(Arc<Kind>);

#[derive(Debug)]
struct Kind {
    api_version: String,
    name: String,
    shape: Shape,
    custom: Option<Box<Definition>>,
}

impl Schema {
    /// A stable kind of Kubernetes 1.34, with `Scale`, `Eviction`, `Binding`, `TokenRequest` and `DeleteOptions`.
    pub fn builtin(api_version: &str, kind: &str) -> Option<Self> {
        let shape = table::kind(api_version, kind)?.shape();
        Some(Self(Arc::new(Kind { api_version: api_version.into(), name: kind.into(), shape, custom: None })))
    }

    /// Why a CustomResourceDefinition is refused. A stored one is held to less, so that it goes on working.
    pub fn faults(definition: &Value) -> Vec<Violation> {
        Definition::faults(definition)
    }

    /// Compiles one version of a CustomResourceDefinition.
    pub fn custom(definition: &Value, version: &str) -> Result<Self, Vec<Violation>> {
        let text = |pointer| definition.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
        let (api_version, name) = (format!("{}/{version}", text("/spec/group")), text("/spec/names/kind").into());
        let custom = Definition::compile(definition, version)?;
        Ok(Self(Arc::new(Kind { api_version, name, shape: custom.shape(), custom: Some(Box::new(custom)) })))
    }

    /// Gives an object its stored form: checks types, drops unknown fields, nulls and Go's empty values, and makes
    /// quantities and times canonical. A custom resource is pruned and gets its defaults.
    pub fn normalize(&self, object: &mut Value) -> Result<Vec<Dropped>, DecodeError> {
        normalize::check_crowding(object)?;
        let mut dropped = Vec::new();
        match &self.0.custom {
            Some(custom) => custom.normalize(object, &mut dropped)?,
            None => normalize::normalize(self.shape(), object, &Path::ROOT, &mut dropped)?,
        }
        Ok(dropped)
    }

    /// Checks a custom resource against its schema and rules. A built-in kind has no violations here.
    pub fn validate(&self, object: &Value, old: Option<&Value>) -> Vec<Violation> {
        self.0.custom.as_ref().map(|custom| custom.validate(object, old)).unwrap_or_default()
    }

    /// Patches a copy of the live object. The result is yet to be normalized.
    pub fn patch(&self, kind: PatchKind, object: Value, patch: Value) -> Result<Value, PatchError> {
        if kind == PatchKind::Strategic && self.is_custom() {
            return Err(PatchError::Unsupported);
        }
        patch::patch(self.shape(), kind, object, patch)
    }

    /// Server-side apply. The result carries its `managedFields`, and is yet to be normalized; do not `track` it.
    pub fn apply(&self, live: Option<&Value>, config: Value, writer: Writer, force: bool) -> Result<Value, PatchError> {
        ownership::apply(self, live, config, writer, force)
    }

    /// Sets `managedFields` after any other write. Call it once `new` is normalized and defaulted, before admission.
    pub fn track(&self, old: Option<&Value>, new: &mut Value, writer: Writer) {
        ownership::track(self, old, new, writer);
    }

    fn api_version(&self) -> &str {
        &self.0.api_version
    }

    fn kind(&self) -> &str {
        &self.0.name
    }

    fn shape(&self) -> &Shape {
        &self.0.shape
    }

    fn is_custom(&self) -> bool {
        self.0.custom.is_some()
    }

    /// What an object of this kind has before anyone sets anything.
    fn blank(&self) -> Value {
        let mut blank = Value::from_iter([("metadata", Map::new())]);
        if !self.is_custom() {
            // It has no field that could be refused.
            let _ = self.normalize(&mut blank);
        }
        blank
    }
}
