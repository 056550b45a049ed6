//! Removes what a schema does not declare, and adds its defaults.

use serde_json::{Map, Value};

use super::{Node, RESOURCE_FIELDS, Type};
use crate::error::note;
use crate::normalize::{integer, normalize};
use crate::path::{MAX_DEPTH, Path, weigh};
use crate::shape::{Scalar, Shape};
use crate::{DecodeError, Dropped, table};

/// A value of the wrong type is left for validation to report.
pub(super) fn prune_and_default(
    node: &Node,
    value: &mut Value,
    path: &Path,
    dropped: &mut Vec<Dropped>,
) -> Result<(), DecodeError> {
    if let Some(default) = node.default.as_ref().filter(|_| value.is_null() && !node.nullable) {
        *value = default.clone();
    }
    match (value, &node.elements) {
        (Value::Object(fields), _) if matches!(node.ty, Type::Object | Type::Any) => {
            prune_fields(node, fields, path, dropped)
        }
        (Value::Array(items), Some(elements)) => items
            .iter_mut()
            .enumerate()
            .try_for_each(|(index, item)| prune_and_default(elements, item, &path.index(index), dropped)),
        (value @ Value::Number(_), _) => {
            // 1.0 and 1 must be one value, or lists could not tell their items apart.
            *value = integer(value).map_or_else(|| value.take(), Value::from);
            Ok(())
        }
        (value, _) => keep(value, path),
    }
}

fn prune_fields(
    node: &Node,
    fields: &mut Map<String, Value>,
    path: &Path,
    dropped: &mut Vec<Dropped>,
) -> Result<(), DecodeError> {
    for (name, default) in
        node.properties.iter().filter_map(|(name, property)| Some((name, property.default.as_ref()?)))
    {
        fields.entry(name).or_insert_with(|| default.clone());
    }
    let mut failure = None;
    fields.retain(|name, value| {
        let (path, child) = (path.field(name), node.child(name));
        let outcome = match child {
            _ if node.is_resource && RESOURCE_FIELDS.contains(&name.as_str()) => {
                let shape = if name == "metadata" { table::object_meta() } else { Shape::Scalar(Scalar::String) };
                normalize(&shape, value, &path, dropped)
            }
            Some(child) => prune_and_default(child, value, &path, dropped),
            None if node.preserves_unknown => keep(value, &path),
            None => {
                note(dropped, || Dropped::Unknown(path.to_string()));
                return false;
            }
        };
        failure = failure.take().or(outcome.err());
        !value.is_null() || child.is_none_or(|child| child.nullable)
    });
    failure.map_or(Ok(()), Err)
}

fn keep(value: &Value, path: &Path) -> Result<(), DecodeError> {
    weigh(value, MAX_DEPTH.saturating_sub(path.depth())).map(drop).ok_or_else(DecodeError::too_deep)
}
