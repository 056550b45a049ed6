//! From a body to an object of the expected kind, in its normal form.

use keelson_resources::FieldError;
use keelson_schema::{Dropped, Schema};
use serde_json::Value;

use super::Call;
use crate::{
    catalog::{self, Kind},
    http::{body::Payload, query::Query},
    json::Json,
    status::{Result, Status},
};

/// What `fieldValidation` asks to be done about unknown and duplicate fields.
#[derive(Clone, Copy)]
pub(super) enum Strictness {
    Ignore,
    Warn,
    Strict,
}

impl Strictness {
    pub(super) fn of(query: &Query) -> Result<Self> {
        match query.get("fieldValidation") {
            Some("Ignore") => Ok(Self::Ignore),
            Some("Warn") | None => Ok(Self::Warn),
            Some("Strict") => Ok(Self::Strict),
            Some(other) => {
                let error =
                    FieldError::invalid("fieldValidation", other, r#"supported values: "Ignore", "Strict", "Warn""#);
                Err(Status::invalid_option("UpdateOptions", error))
            }
        }
    }
}

/// The type that a body must have.
pub(super) struct Shape {
    api_version: String,
    kind: String,
    pub(super) schema: Schema,
}

impl Shape {
    pub(super) fn builtin(api_version: &str, kind: &str) -> Result<Self> {
        let schema = catalog::builtin_schema(api_version, kind)?;
        Ok(Self { api_version: api_version.into(), kind: kind.into(), schema })
    }

    pub(super) fn of(kind: &Kind) -> Result<Self> {
        let (resource, schema) = (&kind.resource, kind.schema()?.clone());
        Ok(Self { api_version: resource.api_version().into(), kind: resource.kind.clone(), schema })
    }

    /// Fills in `apiVersion` and `kind` where they are left out, and refuses others.
    pub(super) fn expect(&self, object: &mut Value) -> Result<()> {
        if !object.is_object() {
            return Err(Status::bad_request(format!("the body must be a {} object", self.kind)));
        }
        for (field, name, expected) in [("apiVersion", "API version", &self.api_version), ("kind", "kind", &self.kind)]
        {
            match &object[field] {
                given if given == expected => {}
                given if given.is_null() || given == "" => object.set(&[field], expected.as_str()),
                given => {
                    let given = given.as_str().map_or_else(|| given.to_string(), str::to_owned);
                    let message =
                        format!("the {name} in the data ({given}) does not match the expected {name} ({expected})");
                    return Err(Status::bad_request(message));
                }
            }
        }
        Ok(())
    }

    fn unreadable(&self, why: impl std::fmt::Display) -> Status {
        let (kind, version) = (&self.kind, self.api_version.rsplit('/').next().unwrap_or_default());
        Status::bad_request(format!("{kind} in version {version:?} cannot be handled as a {kind}: {why}"))
    }
}

impl Call {
    pub(super) fn shape(&self) -> Result<Shape> {
        Shape::of(&self.kind)
    }

    /// The body as an object of the call's own kind, with its defaults.
    pub(super) fn decode_object(&self, payload: &Payload) -> Result<Value> {
        let (object, duplicates) = payload.decode()?;
        self.complete(object, &duplicates)
    }

    pub(super) fn decode(&self, shape: &Shape, payload: &Payload) -> Result<Value> {
        let (object, duplicates) = payload.decode()?;
        self.normalize(shape, object, &duplicates)
    }

    /// Gives an object of the call's own kind its normal form and its defaults.
    pub(crate) fn complete(&self, object: Value, duplicates: &[Dropped]) -> Result<Value> {
        let mut object = self.normalize(&self.shape()?, object, duplicates)?;
        self.resource().default(&mut object);
        Ok(object)
    }

    pub(super) fn normalize(&self, shape: &Shape, mut object: Value, duplicates: &[Dropped]) -> Result<Value> {
        shape.expect(&mut object)?;
        let unknown = shape.schema.normalize(&mut object).map_err(|error| shape.unreadable(error))?;
        let dropped: Vec<_> = duplicates.iter().chain(&unknown).map(Dropped::to_string).collect();
        match self.strictness {
            Strictness::Strict if !dropped.is_empty() => {
                return Err(shape.unreadable(format!("strict decoding error: {}", dropped.join(", "))));
            }
            Strictness::Warn => self.warn(dropped),
            Strictness::Strict | Strictness::Ignore => {}
        }
        self.place(&mut object)?;
        Ok(object)
    }

    /// Holds an object to the namespace and name in the URL, which are what was authorized.
    pub(super) fn place(&self, object: &mut Value) -> Result<()> {
        if self.namespace.is_empty() {
            object.unset(&["metadata", "namespace"]);
        } else if object.namespace().is_empty() {
            object.set(&["metadata", "namespace"], self.namespace.as_str());
        } else if object.namespace() != self.namespace {
            let message = "the namespace of the provided object does not match the namespace sent on the request";
            return Err(Status::bad_request(message));
        }
        match (object.name(), self.name.as_str()) {
            (_, "") => {}
            ("", name) if self.subresource.is_some() => object.set(&["metadata", "name"], name),
            (given, name) if given != name => {
                let message = format!("the name of the object ({given}) does not match the name on the URL ({name})");
                return Err(Status::bad_request(message));
            }
            _ => {}
        }
        Ok(())
    }
}
