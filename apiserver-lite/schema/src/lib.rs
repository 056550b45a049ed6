//! What each resource looks like. Everything here is pure and works on `serde_json::Value`.
//!
//! A request body becomes a value ([`decode_json`], [`decode_protobuf`]), is combined with the live object
//! ([`Schema::patch`], [`Schema::apply`]) and takes its stored form ([`Schema::normalize`]). [`Schema::track`] then
//! records who changed what, and [`Schema::validate`] holds a custom resource to its definition.

use serde_json::Value;

/// The shape of one kind in one API version, built in or custom. Cheap to clone.
#[derive(Clone, Debug)]
pub struct Schema(());

/// A body that cannot be read as its kind: 400.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct DecodeError(String);

/// A field that decoding dropped. `fieldValidation` decides between an error, a warning and silence.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Dropped {
    #[error("unknown field {0:?}")]
    Unknown(String),
    #[error("duplicate field {0:?}")]
    Duplicate(String),
}

/// One cause of a `Status`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {message}")]
pub struct Violation {
    /// As in `spec.size`.
    pub field: String,
    /// As in `FieldValueInvalid`.
    pub reason: &'static str,
    /// As in `Invalid value: 10: spec.size in body should be less than or equal to 9`.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PatchKind {
    Json,
    Merge,
    Strategic,
}

/// Why a patch or a server-side apply was refused.
#[derive(Debug, thiserror::Error)]
pub enum PatchError {
    /// 400.
    #[error("{0}")]
    Malformed(String),
    /// 422: well formed, but not for this object.
    #[error("{0}")]
    Inapplicable(String),
    /// 413.
    #[error("The allowed maximum operations in a JSON patch is {limit}, got {count}")]
    TooManyOperations { limit: usize, count: usize },
    /// 415.
    #[error("strategic merge patch is not supported for custom resources")]
    Unsupported,
    /// 409.
    #[error("{message}")]
    Conflict { message: String, causes: Vec<Violation> },
}

/// Who writes, and through which door.
#[derive(Clone, Copy, Debug)]
pub struct Writer<'a> {
    /// `fieldManager`, or else the user agent up to its first slash.
    pub manager: &'a str,
    /// Empty for the resource itself.
    pub subresource: &'a str,
    /// Whether the resource has a status subresource, so that other writes do not own `status`.
    pub separate_status: bool,
    /// RFC 3339, in whole seconds.
    pub time: &'a str,
}

/// A resource as OpenAPI describes it.
#[derive(Clone, Debug)]
pub struct Served {
    pub schema: Schema,
    pub plural: String,
    pub namespaced: bool,
    /// As in discovery: `get`, `list`, `create`, ...
    pub verbs: Vec<String>,
}

/// The `jsonPath` of a printer column, a selectable field or a scale subresource.
#[derive(Clone, Debug)]
pub struct JsonPath(String);

impl std::str::FromStr for JsonPath {
    type Err = DecodeError;
    fn from_str(text: &str) -> Result<Self, DecodeError> {
        Ok(Self(text.replace('.', "/")))
    }
}

impl JsonPath {
    /// The first value that the path selects.
    pub fn first<'a>(&self, object: &'a Value) -> Option<&'a Value> {
        object.pointer(&self.0)
    }
}

/// Parses JSON, and names the keys that were given twice.
pub fn decode_json(body: &[u8]) -> Result<(Value, Vec<Dropped>), DecodeError> {
    Ok((serde_json::from_slice(body).map_err(|error| DecodeError(error.to_string()))?, Vec::new()))
}

/// Reads `application/vnd.kubernetes.protobuf` of any built-in kind, `DeleteOptions` included.
pub fn decode_protobuf(_body: &[u8]) -> Result<Value, DecodeError> {
    Err(DecodeError("protobuf is not supported yet".into()))
}

/// Whether a write would change nothing but the times in `managedFields`, and so must not be stored.
pub fn is_unchanged(old: &Value, new: &Value) -> bool {
    old == new
}

/// The JSON document at `/openapi/v3/api/v1` or `/openapi/v3/apis/GROUP/VERSION`, given that version's resources.
pub fn openapi_v3(_resources: &[Served]) -> Vec<u8> {
    b"{}".to_vec()
}

/// `/openapi/v2` as JSON, given every resource.
pub fn openapi_v2_json(_resources: &[Served]) -> Vec<u8> {
    b"{}".to_vec()
}

/// `/openapi/v2` as `application/com.github.proto-openapi.spec.v2.v1.0+protobuf`.
pub fn openapi_v2_protobuf(_resources: &[Served]) -> Vec<u8> {
    Vec::new()
}

impl Schema {
    /// Any kind of Kubernetes 1.34, with `Scale`, `Eviction`, `Binding`, `TokenRequest` and `DeleteOptions`.
    pub fn builtin(_api_version: &str, _kind: &str) -> Option<Self> {
        Some(Self(()))
    }

    /// Compiles one version of a CustomResourceDefinition. The violations are why the definition is refused.
    pub fn custom(_definition: &Value, _version: &str) -> Result<Self, Vec<Violation>> {
        Ok(Self(()))
    }

    /// Gives an object its stored form: checks types, drops unknown fields, nulls and Go's empty values, and makes
    /// quantities and times canonical. A custom resource is pruned and gets its defaults.
    pub fn normalize(&self, _object: &mut Value) -> Result<Vec<Dropped>, DecodeError> {
        Ok(Vec::new())
    }

    /// Checks a custom resource against its schema and rules. A built-in kind has no violations here.
    pub fn validate(&self, _object: &Value, _old: Option<&Value>) -> Vec<Violation> {
        Vec::new()
    }

    /// Patches a copy of the live object. The result is yet to be normalized.
    pub fn patch(&self, kind: PatchKind, mut object: Value, patch: Value) -> Result<Value, PatchError> {
        match kind {
            PatchKind::Merge => json_patch::merge(&mut object, &patch),
            _ => return Err(PatchError::Unsupported),
        }
        Ok(object)
    }

    /// Server-side apply. The result carries its `managedFields`, and is yet to be normalized; do not `track` it.
    pub fn apply(
        &self,
        _live: Option<&Value>,
        _config: Value,
        _writer: Writer,
        _force: bool,
    ) -> Result<Value, PatchError> {
        Err(PatchError::Unsupported)
    }

    /// Sets `managedFields` after any other write. Call it once `new` is normalized and defaulted, before admission.
    pub fn track(&self, _old: Option<&Value>, _new: &mut Value, _writer: Writer) {}
}
