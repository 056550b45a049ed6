//! The one model of a type that decoding, patching, field ownership and OpenAPI all walk.

use std::borrow::Cow;

use serde_json::Value;

use crate::table::Entry;

#[derive(Debug)]
pub(crate) enum Shape {
    Scalar(Scalar),
    /// Any JSON. Its objects are owned key by key, and its lists whole.
    Any,
    /// Any JSON, owned whole.
    Opaque,
    /// A JSON schema inside a definition, or the alternative that may stand in for one.
    SchemaOr(Alternative),
    Struct {
        of: StructRef,
        atomic: bool,
    },
    Map {
        values: Box<Shape>,
        atomic: bool,
    },
    List(Box<List>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scalar {
    String,
    Bool,
    Int32,
    Int64,
    Float,
    Bytes,
    Quantity,
    IntOrString,
    Time,
    MicroTime,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Alternative {
    Schemas,
    Bool,
    Strings,
}

#[derive(Debug)]
pub(crate) enum StructRef {
    Builtin(&'static Entry),
    Custom(Struct),
}

impl StructRef {
    pub(crate) fn get(&self) -> &Struct {
        match self {
            Self::Builtin(entry) => entry.definition(),
            Self::Custom(definition) => definition,
        }
    }
}

#[derive(Debug)]
pub(crate) struct Struct {
    /// Sorted by name.
    pub(crate) fields: Vec<Field>,
}

impl Struct {
    pub(crate) fn field(&self, name: &str) -> Option<&Field> {
        self.fields.binary_search_by(|field| field.name.as_ref().cmp(name)).ok().map(|index| &self.fields[index])
    }
}

#[derive(Debug)]
pub(crate) struct Field {
    pub(crate) name: Cow<'static, str>,
    pub(crate) shape: Shape,
    /// The protobuf number, with one more byte in front for each struct that the field is inlined from.
    pub(crate) number: u32,
    /// In Go: so that zero and absent differ.
    pub(crate) pointer: bool,
    /// In Go: not `omitempty`.
    pub(crate) always: bool,
    pub(crate) required: bool,
    pub(crate) strategy: Strategy,
    /// Identifies a list item that leaves this key out.
    pub(crate) default: Option<Value>,
}

impl Field {
    pub(crate) fn new(name: impl Into<Cow<'static, str>>, shape: Shape) -> Self {
        let (name, strategy) = (name.into(), Strategy::default());
        Self { name, shape, number: 0, pointer: false, always: false, required: false, strategy, default: None }
    }

    /// Whether Go would leave this value out of its JSON.
    pub(crate) fn omits(&self, value: &Value) -> bool {
        let empty = match (&self.shape, value) {
            (_, Value::Null) => return true,
            (Shape::Scalar(Scalar::IntOrString), _) => false,
            (Shape::Scalar(_), Value::String(text)) => text.is_empty(),
            (Shape::Scalar(_), Value::Bool(flag)) => !flag,
            (Shape::Scalar(_), Value::Number(number)) => number.as_f64() == Some(0.0),
            (Shape::List(_), Value::Array(items)) => items.is_empty(),
            (Shape::Map { .. }, Value::Object(entries)) => entries.is_empty(),
            _ => false,
        };
        empty && !self.pointer && !self.always
    }

    /// Whether Go writes a zero value when the field was not given.
    pub(crate) fn is_filled_in(&self) -> bool {
        !self.pointer
            && match self.shape {
                Shape::Struct { .. } | Shape::Scalar(Scalar::Quantity | Scalar::IntOrString) => true,
                Shape::Scalar(Scalar::Time | Scalar::MicroTime | Scalar::Bytes) => false,
                Shape::Scalar(_) => self.always,
                _ => false,
            }
    }
}

/// How a strategic merge patch treats a field.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Strategy {
    /// A list is merged rather than replaced.
    pub(crate) merge: bool,
    /// What identifies the objects of a merged list.
    pub(crate) merge_key: Option<&'static str>,
    /// Clients send `$retainKeys` for it.
    pub(crate) retain_keys: bool,
    /// An object is replaced rather than merged.
    pub(crate) replace: bool,
}

#[derive(Debug)]
pub(crate) struct List {
    pub(crate) items: Shape,
    pub(crate) identity: Identity,
}

/// What tells a list's items apart, for field ownership.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum Identity {
    /// Nothing: the list is owned whole.
    #[default]
    Atomic,
    Set,
    Keys(Vec<String>),
}

impl Shape {
    pub(crate) fn field(&self, name: &str) -> Option<&Field> {
        match self {
            Self::Struct { of, .. } => of.get().field(name),
            _ => None,
        }
    }

    /// The shape under a key of an object.
    pub(crate) fn child(&self, name: &str) -> &Self {
        match self {
            Self::Map { values, .. } => values,
            _ => self.field(name).map_or(&Self::Any, |field| &field.shape),
        }
    }
}
