//! Shapes as OpenAPI schemas, under upstream's names.

use serde_json::{Map, Value, json};

use super::descriptions::Descriptions;
use super::{Served, group_version_kind};
use crate::shape::{Field, Identity, Scalar, Shape, Struct, StructRef};
use crate::table::Entry;
use crate::{Schema, table};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Dialect {
    V2,
    V3,
}

pub(super) struct Definitions {
    dialect: Dialect,
    descriptions: Descriptions,
    by_name: Map<String, Value>,
}

impl Definitions {
    /// The definitions of the resources and of all that they refer to.
    pub(super) fn of(resources: &[Served], dialect: Dialect) -> Value {
        let described = resources.iter().filter(|_| dialect == Dialect::V3).map(|resource| &resource.schema);
        let mut definitions = Self { dialect, descriptions: Descriptions::of(described), by_name: Map::new() };
        for resource in resources {
            match &resource.schema.0.custom {
                Some(custom) => definitions.custom(&resource.schema, custom.source()),
                None => drop(definitions.schema(resource.schema.shape())),
            }
        }
        definitions.by_name.into()
    }

    fn custom(&mut self, kind: &Schema, mut schema: Value) {
        if self.dialect == Dialect::V2 {
            schema = downgrade(&schema);
        }
        // In version 2, to name any field is to refuse the others.
        if self.dialect == Dialect::V3 || schema.get("properties").is_some() {
            schema["properties"]["apiVersion"] =
                json!({"type": "string", "description": "The group and version of this object's schema."});
            schema["properties"]["kind"] = json!({"type": "string", "description": "What this object is."});
            schema["properties"]["metadata"] = self.property(&Field::new("metadata", table::object_meta()));
        }
        schema["x-kubernetes-group-version-kind"] = json!([group_version_kind(kind.api_version(), kind.kind())]);
        let (group, version) = kind.api_version().split_once('/').unwrap_or_default();
        let name: Vec<_> = group.rsplit('.').chain([version, kind.kind()]).collect();
        self.by_name.insert(name.join("."), schema);
    }

    fn schema(&mut self, shape: &Shape) -> Value {
        match shape {
            Shape::Scalar(scalar) => self.scalar(*scalar),
            Shape::Any => json!({"type": "object"}),
            Shape::Opaque | Shape::SchemaOr(_) => json!({}),
            Shape::Struct { of: StructRef::Builtin(entry), .. } => self.builtin(entry),
            Shape::Struct { of: StructRef::Custom(definition), .. } => self.object(definition, ""),
            Shape::Map { values, .. } => json!({"type": "object", "additionalProperties": self.schema(values)}),
            Shape::List(list) => {
                let mut schema = json!({"type": "array", "items": self.schema(&list.items)});
                schema["x-kubernetes-list-type"] = match &list.identity {
                    Identity::Atomic => "atomic".into(),
                    Identity::Set => "set".into(),
                    Identity::Keys(keys) => {
                        schema["x-kubernetes-list-map-keys"] = keys.as_slice().into();
                        "map".into()
                    }
                };
                schema
            }
        }
    }

    fn scalar(&mut self, scalar: Scalar) -> Value {
        let string_or = |other: &str| match self.dialect {
            Dialect::V2 => json!({"type": "string"}),
            Dialect::V3 => json!({"oneOf": [{"type": "string"}, {"type": other}]}),
        };
        let (name, mut schema) = match scalar {
            Scalar::String => return json!({"type": "string"}),
            Scalar::Bool => return json!({"type": "boolean"}),
            Scalar::Int32 => return json!({"type": "integer", "format": "int32"}),
            Scalar::Int64 => return json!({"type": "integer", "format": "int64"}),
            Scalar::Float => return json!({"type": "number", "format": "double"}),
            Scalar::Bytes => return json!({"type": "string", "format": "byte"}),
            Scalar::Quantity => ("api.resource.Quantity", string_or("number")),
            Scalar::IntOrString => ("util.intstr.IntOrString", string_or("integer")),
            Scalar::Time => ("apis.meta.v1.Time", json!({"type": "string", "format": "date-time"})),
            Scalar::MicroTime => ("apis.meta.v1.MicroTime", json!({"type": "string", "format": "date-time"})),
        };
        if scalar == Scalar::IntOrString {
            schema["format"] = "int-or-string".into();
        }
        let name = format!("io.k8s.apimachinery.pkg.{name}");
        describe(&mut schema, self.descriptions.of_type(&name));
        self.by_name.insert(name.clone(), schema);
        self.reference(&name)
    }

    fn builtin(&mut self, entry: &Entry) -> Value {
        let name = match entry.name.split('.').next() {
            Some("meta") => format!("io.k8s.apimachinery.pkg.apis.{}", entry.name),
            Some("apiextensions") => format!("io.k8s.apiextensions-apiserver.pkg.apis.{}", entry.name),
            Some("apiregistration") => format!("io.k8s.kube-aggregator.pkg.apis.{}", entry.name),
            _ => format!("io.k8s.api.{}", entry.name),
        };
        if !self.by_name.contains_key(&name) {
            // The name is claimed before the fields are walked, because a type may contain itself.
            self.by_name.insert(name.clone(), Value::Null);
            let mut schema = self.object(entry.definition(), &name);
            if let Some(api_version) = entry.api_version {
                schema["x-kubernetes-group-version-kind"] = json!([group_version_kind(api_version, entry.ident())]);
            }
            if entry.atomic {
                schema["x-kubernetes-map-type"] = "atomic".into();
            }
            self.by_name.insert(name.clone(), schema);
        }
        self.reference(&name)
    }

    fn object(&mut self, definition: &Struct, name: &str) -> Value {
        let mut schema = json!({"type": "object"});
        describe(&mut schema, self.descriptions.of_type(name));
        for field in &definition.fields {
            let mut property = self.property(field);
            describe(&mut property, self.descriptions.of_field(name, &field.name));
            schema["properties"][field.name.as_ref()] = property;
        }
        let required: Vec<_> =
            definition.fields.iter().filter(|field| field.required).map(|field| field.name.as_ref()).collect();
        if !required.is_empty() {
            schema["required"] = required.into();
        }
        schema
    }

    fn property(&mut self, field: &Field) -> Value {
        let mut schema = self.schema(&field.shape);
        // In version 3, whatever stands beside a reference is ignored.
        if self.dialect == Dialect::V3 && schema.get("$ref").is_some() {
            schema = json!({"allOf": [schema]});
        }
        let strategy = field.strategy;
        let strategies =
            [(strategy.merge, "merge"), (strategy.retain_keys, "retainKeys"), (strategy.replace, "replace")];
        let strategies: Vec<_> = strategies.into_iter().filter_map(|(applies, name)| applies.then_some(name)).collect();
        if !strategies.is_empty() {
            schema["x-kubernetes-patch-strategy"] = strategies.join(",").into();
        }
        if let Some(key) = strategy.merge_key {
            schema["x-kubernetes-patch-merge-key"] = key.into();
        }
        if let Shape::Map { atomic: true, .. } | Shape::Struct { atomic: true, .. } = field.shape {
            schema["x-kubernetes-map-type"] = "atomic".into();
        }
        if let Some(default) = field.default.as_ref().filter(|_| self.dialect == Dialect::V3) {
            schema["default"] = default.clone();
        }
        schema
    }

    fn reference(&self, name: &str) -> Value {
        let folder = if self.dialect == Dialect::V2 { "definitions" } else { "components/schemas" };
        json!({"$ref": format!("#/{folder}/{name}")})
    }
}

fn describe(schema: &mut Value, description: Option<&Value>) {
    if let Some(description) = description {
        schema["description"] = description.clone();
    }
}

/// What version 2 can say of a custom schema without making a client refuse a valid object.
fn downgrade(source: &Value) -> Value {
    if ["nullable", "x-kubernetes-preserve-unknown-fields", "x-kubernetes-embedded-resource"]
        .iter()
        .any(|flag| source[flag] == true)
    {
        return json!({});
    }
    let part = |(keyword, value): (&String, &Value)| {
        let is_demanded = |name: &&Value| {
            let property = &source["properties"][name.as_str().unwrap_or_default()];
            property["nullable"] != true && property.get("default").is_none()
        };
        let value = match (keyword.as_str(), value) {
            ("type" | "format", _) => value.clone(),
            ("required", Value::Array(names)) => names.iter().filter(is_demanded).cloned().collect(),
            ("items" | "additionalProperties", Value::Object(_)) => downgrade(value),
            ("properties", Value::Object(properties)) => {
                properties.iter().map(|(name, property)| (name, downgrade(property))).collect()
            }
            _ => return None,
        };
        Some((keyword.clone(), value))
    };
    source.as_object().into_iter().flatten().filter_map(part).collect()
}
