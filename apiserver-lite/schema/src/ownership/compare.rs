//! From objects to sets of paths: what a configuration states, and what a write changed.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use super::Writer;
use super::field_set::{FieldSet, field_step, item_step};
use crate::shape::{Identity, List, Shape};

/// A value as ownership sees it.
pub(super) enum Parts<'a> {
    Whole,
    Fields(&'a Map<String, Value>),
    Items(&'a List, &'a [Value]),
}

impl<'a> Parts<'a> {
    pub(super) fn of(shape: &'a Shape, value: &'a Value) -> Self {
        match (shape, value) {
            (
                Shape::Struct { atomic: false, .. } | Shape::Map { atomic: false, .. } | Shape::Any,
                Value::Object(fields),
            ) => Self::Fields(fields),
            (Shape::List(list), Value::Array(items)) if list.identity != Identity::Atomic => Self::Items(list, items),
            _ => Self::Whole,
        }
    }
}

/// The paths that an applied configuration has an opinion on. It must not name one list item twice.
pub(super) fn fields_of(shape: &Shape, value: &Value) -> Result<FieldSet, String> {
    let mut set = FieldSet::default();
    match Parts::of(shape, value) {
        Parts::Whole => set.member = true,
        Parts::Fields(fields) => {
            set.member = fields.is_empty();
            for (name, value) in fields {
                let mut child = fields_of(shape.child(name), value).map_err(|cause| format!(".{name}{cause}"))?;
                // A struct's fields exist whether or not anyone mentions them; a map's keys do not.
                child.member |= shape.field(name).is_none();
                set.attach(|| field_step(name), child);
            }
        }
        Parts::Items(list, items) => {
            for (index, item) in items.iter().enumerate() {
                let child = fields_of(&list.items, item).map_err(|cause| format!("[{index}]{cause}"))?;
                if set.children.insert(item_step(list, item), FieldSet { member: true, ..child }).is_some() {
                    return Err(format!(": duplicate entries for key {}", &item_step(list, item)[2..]));
                }
            }
        }
    }
    Ok(set)
}

/// Every path into a value, its own included.
fn all_paths(shape: &Shape, value: &Value) -> FieldSet {
    let children = match Parts::of(shape, value) {
        Parts::Whole => BTreeMap::new(),
        Parts::Fields(fields) => {
            fields.iter().map(|(name, value)| (field_step(name), all_paths(shape.child(name), value))).collect()
        }
        Parts::Items(list, items) => {
            items.iter().map(|item| (item_step(list, item), all_paths(&list.items, item))).collect()
        }
    };
    FieldSet { member: true, children }
}

#[derive(Default)]
pub(super) struct Difference {
    /// Added or given another value.
    pub(super) changed: FieldSet,
    pub(super) removed: FieldSet,
}

impl Difference {
    /// The difference between two whole objects, within what the writer can change and own.
    pub(super) fn of_objects(shape: &Shape, old: &Value, new: &Value, writer: Writer) -> Self {
        let (Value::Object(old), Value::Object(new)) = (old, new) else { return Self::default() };
        let mut difference = Self::of_fields(shape, old, new, &|name| writer.reaches(name));
        difference.changed.drop_unowned();
        difference.removed.drop_unowned();
        difference
    }

    fn of(shape: &Shape, old: Option<&Value>, new: Option<&Value>) -> Self {
        match (old, new) {
            _ if old == new => Self::default(),
            (Some(old), Some(new)) => match (Parts::of(shape, old), Parts::of(shape, new)) {
                (Parts::Fields(old), Parts::Fields(new)) => Self::of_fields(shape, old, new, &|_| true),
                (Parts::Items(list, old), Parts::Items(_, new)) => Self::of_items(list, old, new),
                (Parts::Whole, Parts::Whole) => Self { changed: FieldSet::LEAF, removed: FieldSet::default() },
                _ => Self { changed: all_paths(shape, new), removed: all_paths(shape, old) },
            },
            _ => {
                let paths = |value: Option<&Value>| value.map(|value| all_paths(shape, value)).unwrap_or_default();
                Self { changed: paths(new), removed: paths(old) }
            }
        }
    }

    fn of_fields(
        shape: &Shape,
        old: &Map<String, Value>,
        new: &Map<String, Value>,
        wanted: &dyn Fn(&str) -> bool,
    ) -> Self {
        let mut difference = Self::default();
        let names = new.keys().chain(old.keys().filter(|name| !new.contains_key(*name)));
        // The record is the largest part of most objects, and no part of the comparison.
        let is_record =
            |name: &str| name == "managedFields" && shape.field(name).is_some_and(|field| field.number != 0);
        for name in names.filter(|name| wanted(name) && !is_record(name)) {
            let mut child = Self::of(shape.child(name), old.get(name), new.get(name));
            // To Go such a field was there before, as a null, so only what it now holds is new.
            if !child.changed.children.is_empty() && shape.field(name).is_some_and(|field| field.always) {
                child.changed.member = false;
            }
            difference.attach(|| field_step(name), child);
        }
        difference
    }

    fn of_items(list: &List, old: &[Value], new: &[Value]) -> Self {
        let mut pairs: BTreeMap<String, [Option<&Value>; 2]> = BTreeMap::new();
        for (side, items) in [old, new].into_iter().enumerate() {
            for item in items {
                pairs.entry(item_step(list, item)).or_default()[side] = Some(item);
            }
        }
        let mut difference = Self::default();
        for (step, [old, new]) in pairs {
            difference.attach(|| step.clone(), Self::of(&list.items, old, new));
        }
        difference
    }

    fn attach(&mut self, step: impl Fn() -> String, child: Self) {
        self.changed.attach(&step, child.changed);
        self.removed.attach(&step, child.removed);
    }
}
