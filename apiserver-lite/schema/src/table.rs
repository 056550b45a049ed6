//! The built-in kinds, from `kinds.txt`. A struct's fields are parsed when first used, so an idle server holds few.

use std::fmt;
use std::sync::{LazyLock, OnceLock};

use crate::shape::{Alternative, Field, Identity, List, Scalar, Shape, Struct, StructRef};

const TEXT: &str = include_str!("../kinds.txt");

/// Sorted by name, as the file is.
static ENTRIES: LazyLock<Vec<Entry>> = LazyLock::new(|| {
    let starts = TEXT.match_indices('\n').map(|(index, _)| index + 1);
    let starts: Vec<_> = starts.filter(|&start| !TEXT[start..].starts_with([' ', '#'])).collect();
    starts.windows(2).map(|span| Entry::new(&TEXT[span[0]..span[1]])).collect()
});

pub(crate) struct Entry {
    /// As in `core.v1.Pod`.
    pub(crate) name: &'static str,
    /// Set for a kind, as opposed to a part of one.
    pub(crate) api_version: Option<&'static str>,
    pub(crate) atomic: bool,
    lines: &'static str,
    definition: OnceLock<Struct>,
}

impl fmt::Debug for Entry {
    // Entries refer to each other in cycles.
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.name)
    }
}

pub(crate) fn entries() -> &'static [Entry] {
    &ENTRIES
}

pub(crate) fn named(name: &str) -> Option<&'static Entry> {
    entries().binary_search_by_key(&name, |entry| entry.name).ok().map(|index| &entries()[index])
}

pub(crate) fn kind(api_version: &str, kind: &str) -> Option<&'static Entry> {
    // Every group has the one DeleteOptions.
    let api_version = if kind == "DeleteOptions" { "meta.k8s.io/v1" } else { api_version };
    entries().iter().find(|entry| entry.api_version == Some(api_version) && entry.ident() == kind)
}

pub(crate) fn object_meta() -> Shape {
    parse_shape("meta.v1.ObjectMeta", false, Identity::Atomic)
}

pub(crate) fn json_schema() -> Shape {
    parse_shape("apiextensions.v1.JSONSchemaProps", false, Identity::Atomic)
}

impl Entry {
    fn new(text: &'static str) -> Self {
        let (head, lines) = text.split_once('\n').unwrap_or((text, ""));
        let mut words = head.split(' ');
        let name = words.next().unwrap_or_default();
        let api_version = words.find_map(|word| word.strip_prefix("kind="));
        Self { name, api_version, atomic: head.ends_with(" atomic"), lines, definition: OnceLock::new() }
    }

    /// As in `Pod`.
    pub(crate) fn ident(&self) -> &'static str {
        self.name.rsplit('.').next().unwrap_or_default()
    }

    pub(crate) fn shape(&'static self) -> Shape {
        Shape::Struct { of: StructRef::Builtin(self), atomic: self.atomic }
    }

    pub(crate) fn definition(&self) -> &Struct {
        self.definition.get_or_init(|| {
            let mut fields: Vec<_> = self.lines.lines().map(parse_field).collect();
            fields.shrink_to_fit();
            Struct { fields }
        })
    }
}

fn parse_field(line: &'static str) -> Field {
    let mut words = line.split_ascii_whitespace();
    let [name, number, ty] = std::array::from_fn(|_| words.next().unwrap_or_default());
    let mut field = Field::new(name, Shape::Any);
    let (mut atomic, mut identity) = (false, Identity::Atomic);
    for flag in words {
        match flag.split_once('=').unwrap_or((flag, "")) {
            ("always", _) => field.always = true,
            ("required", _) => field.required = true,
            ("atomic", _) => atomic = true,
            ("set", _) => identity = Identity::Set,
            ("keys", keys) => identity = Identity::Keys(keys.split(',').map(str::to_owned).collect()),
            ("merge", key) => {
                (field.strategy.merge, field.strategy.merge_key) = (true, Some(key).filter(|key| !key.is_empty()))
            }
            ("retainKeys", _) => field.strategy.retain_keys = true,
            ("replace", _) => field.strategy.replace = true,
            ("default", value) => field.default = Some(value.into()),
            _ => debug_assert!(false, "unknown flag in {line:?}"),
        }
    }
    field.number = number.split('.').fold(0, |path, number| path << 8 | number.parse().unwrap_or(0));
    field.pointer = ty.starts_with('*');
    field.shape = parse_shape(ty.trim_start_matches('*'), atomic, identity);
    field
}

fn parse_shape(ty: &str, atomic: bool, identity: Identity) -> Shape {
    let inner = |ty| parse_shape(ty, false, Identity::Atomic);
    if let Some(items) = ty.strip_prefix("[]") {
        return Shape::List(Box::new(List { items: inner(items), identity }));
    }
    if let Some(values) = ty.strip_prefix("{}") {
        return Shape::Map { values: Box::new(inner(values)), atomic };
    }
    match ty {
        "string" => Shape::Scalar(Scalar::String),
        "bool" => Shape::Scalar(Scalar::Bool),
        "int32" => Shape::Scalar(Scalar::Int32),
        "int64" => Shape::Scalar(Scalar::Int64),
        "float64" => Shape::Scalar(Scalar::Float),
        "bytes" => Shape::Scalar(Scalar::Bytes),
        "Quantity" => Shape::Scalar(Scalar::Quantity),
        "IntOrString" => Shape::Scalar(Scalar::IntOrString),
        "Time" => Shape::Scalar(Scalar::Time),
        "MicroTime" => Shape::Scalar(Scalar::MicroTime),
        "RawExtension" | "FieldsV1" => Shape::Any,
        "JSON" => Shape::Opaque,
        "JSONSchemaPropsOrArray" => Shape::SchemaOr(Alternative::Schemas),
        "JSONSchemaPropsOrBool" => Shape::SchemaOr(Alternative::Bool),
        "JSONSchemaPropsOrStringArray" => Shape::SchemaOr(Alternative::Strings),
        _ => {
            debug_assert!(named(ty).is_some(), "unknown type {ty:?}");
            let of =
                |entry: &'static Entry| Shape::Struct { of: StructRef::Builtin(entry), atomic: atomic || entry.atomic };
            named(ty).map_or(Shape::Any, of)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_whole_table_parses_and_is_sorted_for_binary_search() {
        assert!(entries().is_sorted_by_key(|entry| entry.name));
        assert_eq!(entries().len(), TEXT.lines().filter(|line| !line.starts_with([' ', '#'])).count());
        for entry in entries() {
            assert!(entry.definition().fields.is_sorted_by_key(|field| &field.name), "{}", entry.name);
        }
    }
}
