//! Lays an applied configuration over the live object, and removes what its manager has let go of.

use std::collections::{HashMap, HashSet, VecDeque};

use serde_json::Value;

use super::compare::Parts;
use super::field_set::{FieldSet, field_step, item_step};
use crate::shape::{List, Shape};

pub(super) fn merge(shape: &Shape, live: Value, config: Value) -> Value {
    if matches!(Parts::of(shape, &live), Parts::Whole) {
        return config;
    }
    match (shape, live, config) {
        // A null claims a container, but does not empty it of what others put there.
        (_, live, Value::Null) => live,
        (_, Value::Object(mut fields), Value::Object(config)) => {
            for (name, value) in config {
                let merged = merge(shape.child(&name), fields.remove(&name).unwrap_or_default(), value);
                fields.insert(name, merged);
            }
            fields.into()
        }
        (Shape::List(list), Value::Array(live), Value::Array(config)) => merge_items(list, live, config).into(),
        (_, _, config) => config,
    }
}

/// Applied items take the configuration's order. Each other item stays ahead of the applied ones that it preceded.
fn merge_items(list: &List, live: Vec<Value>, config: Vec<Value>) -> Vec<Value> {
    let steps: Vec<_> = config.iter().map(|item| item_step(list, item)).collect();
    let applied: HashSet<_> = steps.iter().collect();
    let (mut shared, mut others) = (HashMap::new(), Vec::new());
    for (place, item) in live.into_iter().enumerate() {
        match applied.get(&item_step(list, &item)) {
            Some(&step) => drop(shared.insert(step, (place, item))),
            None => others.push((place, item)),
        }
    }
    let mut places: VecDeque<_> = steps.iter().filter_map(|step| Some(shared.get(step)?.0)).collect();
    let (mut others, mut merged) = (others.into_iter().peekable(), Vec::new());
    for (step, item) in steps.iter().zip(config) {
        while let Some((_, other)) = others.next_if(|(place, _)| places.front().is_none_or(|next| place < next)) {
            merged.push(other);
        }
        let live = shared.remove(step).map(|(_, live)| live);
        if live.is_some() {
            places.pop_front();
        }
        merged.push(merge(&list.items, live.unwrap_or_default(), item));
    }
    merged.extend(others.map(|(_, other)| other));
    merged
}

/// Removes each part that was in `previous` and is in none of `owners`.
pub(super) fn prune(shape: &Shape, value: &mut Value, previous: &FieldSet, owners: &[&FieldSet]) {
    // Owning anything inside a struct's field holds the field, but a list item or a map entry must be owned itself.
    let keeps = |step: &str, is_field: bool, shape: &Shape, value: &mut Value| {
        let Some(previous) = previous.children.get(step) else { return true };
        let owners: Vec<_> = owners.iter().filter_map(|owner| owner.children.get(step)).collect();
        let holds = |set: &FieldSet| is_field || set.member;
        prune(shape, value, previous, &owners);
        !holds(previous) || owners.into_iter().any(holds)
    };
    match (shape, value) {
        (_, Value::Object(fields)) => {
            fields
                .retain(|name, value| keeps(&field_step(name), shape.field(name).is_some(), shape.child(name), value));
        }
        (Shape::List(list), Value::Array(items)) => {
            items.retain_mut(|item| keeps(&item_step(list, item), false, &list.items, item))
        }
        _ => {}
    }
}
