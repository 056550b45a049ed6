//! Custom resources. A definition's structural schema is compiled once into a tree of nodes, which then prunes,
//! defaults and validates objects, and gives the shape by which their fields are owned.

mod authorizer;
mod compile;
mod comprehensions;
mod expression;
mod formats;
mod library;
mod objections;
mod prune;
mod rules;
#[cfg(test)]
mod tests;
mod time;
mod typing;
mod unordered;
mod url;
mod validate;
mod variables;
mod versions;

use std::collections::BTreeMap;
use std::fmt::Display;

use regex::Regex;
use serde_json::Value;

pub use self::authorizer::AccessReviews;
pub use self::expression::{Evaluation, Expression};
use self::rules::Rule;
use crate::path::Path;
use crate::shape::{Field, Identity, List, Shape, Struct, StructRef};
use crate::{DecodeError, Dropped, Violation, table};

/// The fields that every resource has, whatever its schema says.
const RESOURCE_FIELDS: [&str; 3] = ["apiVersion", "kind", "metadata"];

/// One version of a CustomResourceDefinition.
#[derive(Debug)]
pub(crate) struct Definition {
    root: Node,
    /// The schema as JSON text, which is far smaller than as a tree and is needed only for OpenAPI.
    source: String,
}

impl Definition {
    pub(crate) fn compile(definition: &Value, version: &str) -> Result<Self, Vec<Violation>> {
        let index = versions(definition).iter().position(|other| other["name"] == version);
        let (source, path) = schema(definition, index.unwrap_or(versions(definition).len()))?;
        Ok(Self { root: compile::root(source, &path)?, source: source.to_string() })
    }

    pub(crate) fn faults(definition: &Value) -> Vec<Violation> {
        let mut schemas: Vec<_> = (0..versions(definition).len()).map(|index| schema(definition, index)).collect();
        schemas.dedup();
        let judge = |(source, path): (&Value, String)| Ok(objections::of(&compile::root(source, &path)?, &path, None));
        schemas.into_iter().flat_map(|schema| schema.and_then(judge).unwrap_or_else(|faults| faults)).collect()
    }

    pub(crate) fn normalize(&self, object: &mut Value, dropped: &mut Vec<Dropped>) -> Result<(), DecodeError> {
        if !object.is_object() {
            return Err(crate::normalize::mismatch(object, &Path::ROOT, "object"));
        }
        prune::prune_and_default(&self.root, object, &Path::ROOT, dropped)
    }

    pub(crate) fn validate(&self, object: &Value, old: Option<&Value>) -> Vec<Violation> {
        validate::validate(&self.root, object, old)
    }

    pub(crate) fn shape(&self) -> Shape {
        self.root.shape()
    }

    pub(crate) fn source(&self) -> Value {
        serde_json::from_str(&self.source).unwrap_or_default()
    }
}

fn versions(definition: &Value) -> &[Value] {
    definition["spec"]["versions"].as_array().map_or(&[], Vec::as_slice)
}

/// The schema of a version, and the path under which its faults are reported.
fn schema(definition: &Value, index: usize) -> Result<(&Value, String), Vec<Violation>> {
    let schema = &definition["spec"]["versions"][index]["schema"];
    let path = format!("spec.versions[{index}].schema.openAPIV3Schema");
    let Some(source) = schema.get("openAPIV3Schema") else { return Err(vec![Violation::required(path, "")]) };
    // Upstream reports a schema that all versions share once, under the name that it had in v1beta1.
    let shared = versions(definition).iter().all(|other| other["schema"] == *schema);
    Ok((source, if shared { "spec.validation.openAPIV3Schema".into() } else { path }))
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Type {
    #[default]
    Any,
    Object,
    Array,
    String,
    Integer,
    Number,
    Boolean,
    IntOrString,
}

impl Type {
    fn name(self) -> &'static str {
        match self {
            Self::Any => "",
            Self::Object => "object",
            Self::Array => "array",
            Self::String => "string",
            Self::Integer => "integer",
            Self::Number => "number",
            Self::Boolean => "boolean",
            Self::IntOrString => "integer,string",
        }
    }
}

#[derive(Debug, Default)]
struct Node {
    ty: Type,
    format: Option<String>,
    nullable: bool,
    preserves_unknown: bool,
    /// The root, or an embedded resource.
    is_resource: bool,
    atomic: bool,
    default: Option<Value>,
    properties: BTreeMap<String, Node>,
    /// For a map's values or a list's items.
    elements: Option<Box<Node>>,
    identity: Identity,
    checks: Vec<Check>,
    rules: Vec<Rule>,
    /// Whether there is a rule here or further down.
    has_rules: bool,
}

/// One of OpenAPI's constraints on a value. Each applies only to values of the type that it is about.
#[derive(Debug)]
enum Check {
    Required(String),
    Enum(Vec<Value>),
    Maximum {
        limit: f64,
        exclusive: bool,
    },
    Minimum {
        limit: f64,
        exclusive: bool,
    },
    MultipleOf(f64),
    Longest(Type, usize),
    Shortest(Type, usize),
    /// Compiled, and as written.
    Pattern(Regex, String),
    AllOf(Vec<Node>),
    AnyOf(Vec<Node>),
    OneOf(Vec<Node>),
    NoneOf(Vec<Node>),
}

impl Node {
    /// The node under a key of an object.
    fn child(&self, name: &str) -> Option<&Self> {
        self.properties.get(name).or(self.elements.as_deref().filter(|_| self.ty == Type::Object))
    }

    /// What tells an item of a set or a keyed list from the others.
    fn identify(&self, item: &Value) -> Option<Value> {
        match &self.identity {
            Identity::Atomic => None,
            Identity::Set => Some(item.clone()),
            Identity::Keys(keys) => {
                Some(keys.iter().filter_map(|key| Some((key.clone(), item.get(key)?.clone()))).collect())
            }
        }
    }

    fn shape(&self) -> Shape {
        let elements = || self.elements.as_ref().map_or(Shape::Any, |elements| elements.shape());
        match self.ty {
            Type::Any => Shape::Any,
            Type::Array => Shape::List(Box::new(List { items: elements(), identity: self.identity.clone() })),
            Type::Object if self.elements.is_some() && self.properties.is_empty() && !self.is_resource => {
                Shape::Map { values: Box::new(elements()), atomic: self.atomic }
            }
            Type::Object => {
                let own = self.properties.iter().filter(|(name, _)| !(self.is_resource && *name == "metadata"));
                let own = own.map(|(name, node)| Field {
                    default: node.default.clone(),
                    ..Field::new(name.clone(), node.shape())
                });
                let mut fields: Vec<_> =
                    own.chain(self.is_resource.then(|| Field::new("metadata", table::object_meta()))).collect();
                fields.sort_by(|left, right| left.name.cmp(&right.name));
                Shape::Struct { of: StructRef::Custom(Struct { fields }), atomic: self.atomic }
            }
            _ => Shape::Opaque,
        }
    }
}

impl Violation {
    fn new(field: impl Display, reason: &'static str, head: impl Display, detail: impl Display) -> Self {
        let (field, detail) = (field.to_string(), detail.to_string());
        Self {
            field: if field.is_empty() { "<nil>".into() } else { field },
            reason,
            message: if detail.is_empty() { head.to_string() } else { format!("{head}: {detail}") },
        }
    }

    fn required(field: impl Display, detail: impl Display) -> Self {
        Self::new(field, "FieldValueRequired", "Required value", detail)
    }

    fn forbidden(field: impl Display, detail: impl Display) -> Self {
        Self::new(field, "FieldValueForbidden", "Forbidden", detail)
    }

    fn invalid(field: impl Display, value: &Value, detail: impl Display) -> Self {
        Self::new(field, "FieldValueInvalid", format_args!("Invalid value: {value}"), detail)
    }

    fn duplicate(field: impl Display, value: &Value) -> Self {
        Self::new(field, "FieldValueDuplicate", "Duplicate value", value)
    }

    fn unsupported(field: impl Display, value: &Value, supported: &[Value]) -> Self {
        let supported: Vec<_> = supported
            .iter()
            .map(|value| if value.is_string() { value.to_string() } else { format!("\"{value}\"") })
            .collect();
        Self::new(
            field,
            "FieldValueNotSupported",
            format_args!("Unsupported value: {value}"),
            format_args!("supported values: {}", supported.join(", ")),
        )
    }
}
