//! Strategic merge patch: a merge patch that merges some lists by key, and obeys `$` directives.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value};

use crate::PatchError;
use crate::shape::{Shape, Strategy};

const DIRECTIVE: &str = "$patch";
const RETAIN_KEYS: &str = "$retainKeys";
const ORDER: &str = "$setElementOrder/";
const DELETE_VALUES: &str = "$deleteFromPrimitiveList/";

pub(super) fn merge_object(shape: &Shape, original: Value, mut patch: Map<String, Value>) -> Result<Value, PatchError> {
    let mut object = if let Value::Object(object) = original { object } else { Map::new() };
    match patch.remove(DIRECTIVE) {
        None => {}
        Some(directive) if directive == "replace" => object.clear(),
        Some(directive) if directive == "delete" => return Ok(Map::new().into()),
        Some(directive) => return Err(unknown(&directive)),
    }
    if let Some(keys) = patch.remove(RETAIN_KEYS) {
        retain_keys(&mut object, &patch, &into_list(RETAIN_KEYS, keys)?)?;
    }
    for (name, values) in take_directives(&mut patch, DELETE_VALUES)? {
        if let Some(Value::Array(items)) = object.get_mut(&name) {
            let deleted: HashSet<_> = values.iter().collect();
            items.retain(|item| !deleted.contains(item));
        }
    }
    let mut orders = take_directives(&mut patch, ORDER)?;
    for name in orders.keys() {
        if merged_list(shape, name).is_some() && object.contains_key(name) {
            patch.entry(name).or_insert_with(|| Value::Array(Vec::new()));
        }
    }
    for (name, change) in patch {
        let original = object.remove(&name);
        if let Some(value) = merge_field(shape, &name, original, change, orders.remove(&name))? {
            object.insert(name, value);
        }
    }
    Ok(object.into())
}

fn merge_field(
    parent: &Shape,
    name: &str,
    original: Option<Value>,
    change: Value,
    order: Option<Vec<Value>>,
) -> Result<Option<Value>, PatchError> {
    let shape = parent.child(name);
    Ok(match change {
        Value::Null => None,
        Value::Object(patch)
            if original.is_none() && patch.get(DIRECTIVE).is_some_and(|directive| directive == "delete") =>
        {
            None
        }
        // What a field holds as raw JSON may have `$` keys and nulls of its own.
        change if matches!(shape, Shape::Opaque) || matches!(shape, Shape::Any) && original.is_none() => Some(change),
        Value::Object(patch) => {
            let replaced = parent.field(name).is_some_and(|field| field.strategy.replace);
            Some(merge_object(shape, original.filter(|_| !replaced).unwrap_or_default(), patch)?)
        }
        Value::Array(mut patch) => Some(Value::Array(match merged_list(parent, name) {
            Some(list) => {
                list.merge(if let Some(Value::Array(items)) = original { items } else { Vec::new() }, patch, order)?
            }
            None => {
                patch.retain(|item| item.get(DIRECTIVE).is_none());
                patch
            }
        })),
        scalar => Some(scalar),
    })
}

/// Removes the directives that start with `prefix`, and returns their lists by the field that each is about.
fn take_directives(patch: &mut Map<String, Value>, prefix: &str) -> Result<HashMap<String, Vec<Value>>, PatchError> {
    let names: Vec<_> = patch.keys().filter_map(|key| key.strip_prefix(prefix)).map(str::to_owned).collect();
    let take = |name: String| {
        let key = format!("{prefix}{name}");
        Ok((name, into_list(&key, patch.remove(&key).unwrap_or_default())?))
    };
    names.into_iter().map(take).collect()
}

fn retain_keys(object: &mut Map<String, Value>, patch: &Map<String, Value>, keys: &[Value]) -> Result<(), PatchError> {
    let keys: HashSet<_> = keys.iter().filter_map(Value::as_str).collect();
    let mut set = patch.iter().filter(|(key, value)| !value.is_null() && !key.starts_with('$'));
    if let Some((key, _)) = set.find(|(key, _)| !keys.contains(key.as_str())) {
        return Err(PatchError::Malformed(format!("the patch sets {key:?}, which its {RETAIN_KEYS} leaves out")));
    }
    object.retain(|key, _| keys.contains(key.as_str()));
    Ok(())
}

fn into_list(directive: &str, value: Value) -> Result<Vec<Value>, PatchError> {
    if let Value::Array(items) = value {
        Ok(items)
    } else {
        Err(PatchError::Malformed(format!("{directive} must be a list")))
    }
}

fn unknown(directive: &Value) -> PatchError {
    PatchError::Malformed(format!("unknown patch type: {directive}"))
}

struct MergedList<'a> {
    items: &'a Shape,
    /// `None` in a list of scalars, which identify themselves.
    key: Option<&'static str>,
}

fn merged_list<'a>(parent: &'a Shape, name: &str) -> Option<MergedList<'a>> {
    let field = parent.field(name)?;
    match (&field.shape, field.strategy) {
        (Shape::List(list), Strategy { merge: true, merge_key, .. }) => {
            Some(MergedList { items: &list.items, key: merge_key })
        }
        _ => None,
    }
}

impl MergedList<'_> {
    fn merge(
        &self,
        mut items: Vec<Value>,
        patch: Vec<Value>,
        order: Option<Vec<Value>>,
    ) -> Result<Vec<Value>, PatchError> {
        let (directives, patch): (Vec<_>, Vec<_>) = patch.into_iter().partition(|item| item.get(DIRECTIVE).is_some());
        let mut deleted = HashSet::new();
        for item in &directives {
            match &item[DIRECTIVE] {
                directive if directive == "replace" => return Ok(patch),
                directive if directive == "delete" => deleted.insert(self.identify(item)?),
                directive => return Err(unknown(directive)),
            };
        }
        items.retain(|item| !self.identify(item).is_ok_and(|identity| deleted.contains(identity)));

        let stored_order = self.positions(&items);
        let wanted_order = self.positions(order.as_ref().unwrap_or(&patch));
        let mut places = stored_order.clone();
        for change in patch {
            let identity = self.identify(&change)?.clone();
            if !wanted_order.contains_key(&identity) {
                return Err(PatchError::Malformed(format!(
                    "the patch has {identity}, which its {ORDER} list leaves out"
                )));
            }
            // A new list may repeat a key: the same port for TCP and for UDP.
            let place =
                if stored_order.is_empty() { items.len() } else { *places.entry(identity).or_insert(items.len()) };
            if place == items.len() {
                items.push(Value::Null);
            }
            items[place] = match change {
                Value::Object(change) => merge_object(self.items, items[place].take(), change)?,
                scalar => scalar,
            };
        }
        Ok(self.arrange(items, &wanted_order, &stored_order))
    }

    /// Puts the items that the patch names in its order. Each other item stays ahead of the stored ones that it preceded.
    fn arrange(&self, items: Vec<Value>, wanted: &HashMap<Value, usize>, stored: &HashMap<Value, usize>) -> Vec<Value> {
        let place = |order: &HashMap<Value, usize>, item: &Value| order.get(self.identify(item).ok()?).copied();
        let (mut named, others): (Vec<_>, Vec<_>) = items.into_iter().partition(|item| place(wanted, item).is_some());
        named.sort_by_cached_key(|item| place(wanted, item));
        let (mut others, mut arranged) = (others.into_iter().peekable(), Vec::new());
        for item in named {
            while let Some(other) = others.next_if(|other| place(stored, other) < place(stored, &item)) {
                arranged.push(other);
            }
            arranged.push(item);
        }
        arranged.extend(others);
        arranged
    }

    /// Where each identity first appears.
    fn positions(&self, items: &[Value]) -> HashMap<Value, usize> {
        items
            .iter()
            .enumerate()
            .rev()
            .filter_map(|(index, item)| Some((self.identify(item).ok()?.clone(), index)))
            .collect()
    }

    fn identify<'v>(&self, item: &'v Value) -> Result<&'v Value, PatchError> {
        let Some(key) = self.key else { return Ok(item) };
        item.get(key)
            .ok_or_else(|| PatchError::Malformed(format!("map: {item} does not contain declared merge key: {key}")))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::table;

    fn merged(name: &str, original: Value, patch: Value) -> Result<Value, PatchError> {
        let Value::Object(patch) = patch else { panic!("not an object") };
        merge_object(&table::named(name).unwrap().shape(), original, patch)
    }

    fn env(names: &str) -> Value {
        names.chars().map(|name| json!({"name": name})).collect()
    }

    #[test]
    fn keyed_lists_merge_in_the_order_that_upstream_gives() {
        let cases = [
            ("a new item goes first", json!({"env": env("x")}), "xabc"),
            ("a changed item stays", json!({"env": env("b")}), "abc"),
            ("a new item follows the one before it in the patch", json!({"env": env("bx")}), "abxc"),
            ("deletion", json!({"env": [{"name": "b", "$patch": "delete"}]}), "ac"),
            ("replacement", json!({"env": [{"name": "x"}, {"$patch": "replace"}]}), "x"),
            ("order alone", json!({"$setElementOrder/env": env("cba")}), "cba"),
            ("order that omits a stored item", json!({"$setElementOrder/env": env("axc"), "env": env("x")}), "axbc"),
        ];
        for (case, patch, wanted) in cases {
            assert_eq!(
                merged("core.v1.Container", json!({"env": env("abc")}), patch).unwrap(),
                json!({"env": env(wanted)}),
                "{case}"
            );
        }
    }

    #[test]
    fn each_field_follows_its_strategy_and_directives() {
        let cases = [
            (
                "core.v1.Container",
                json!({"args": ["a"], "image": "x"}),
                json!({"args": ["b"], "image": null}),
                json!({"args": ["b"]}),
            ),
            (
                "meta.v1.ObjectMeta",
                json!({"finalizers": ["a", "b"]}),
                json!({"finalizers": ["b", "c"], "$deleteFromPrimitiveList/finalizers": ["a"]}),
                json!({"finalizers": ["b", "c"]}),
            ),
            (
                "apps.v1.DeploymentStrategy",
                json!({"type": "RollingUpdate", "rollingUpdate": {}}),
                json!({"$retainKeys": ["type"], "type": "Recreate"}),
                json!({"type": "Recreate"}),
            ),
            (
                "meta.v1.ObjectMeta",
                json!({"labels": {"a": "1"}}),
                json!({"labels": {"$patch": "replace", "b": "2"}}),
                json!({"labels": {"b": "2"}}),
            ),
            (
                "meta.v1.ObjectMeta",
                json!({"labels": {"a": "1"}}),
                json!({"labels": {"$patch": "delete"}}),
                json!({"labels": {}}),
            ),
            ("meta.v1.ObjectMeta", json!({}), json!({"labels": {"a": null, "b": "2"}}), json!({"labels": {"b": "2"}})),
            (
                "policy.v1.PodDisruptionBudgetSpec",
                json!({"selector": {"matchLabels": {"a": "1"}}}),
                json!({"selector": {}}),
                json!({"selector": {}}),
            ),
            (
                "core.v1.ServiceSpec",
                json!({}),
                json!({"ports": [{"port": 53, "protocol": "TCP"}, {"port": 53, "protocol": "UDP"}]}),
                json!({"ports": [{"port": 53, "protocol": "TCP"}, {"port": 53, "protocol": "UDP"}]}),
            ),
        ];
        for (name, original, patch, wanted) in cases {
            assert_eq!(merged(name, original, patch.clone()).unwrap(), wanted, "{patch}");
        }
    }

    #[test]
    fn a_patch_that_contradicts_itself_is_refused() {
        for patch in [
            json!({"env": [{"value": "nameless"}]}),
            json!({"$patch": "shuffle"}),
            json!({"$retainKeys": ["name"], "image": "x"}),
            json!({"$setElementOrder/env": env("a"), "env": env("b")}),
            json!({"$setElementOrder/env": "a"}),
        ] {
            assert!(merged("core.v1.Container", json!({"env": env("a")}), patch.clone()).is_err(), "{patch}");
        }
    }
}
