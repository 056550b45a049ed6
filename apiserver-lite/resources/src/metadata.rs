//! The rules that every object's metadata follows, and those for labels and selectors wherever they appear.

use std::collections::HashSet;

use itertools::Itertools;
use keelson_conventions::names::{self, Check};
use serde_json::Value;

use crate::check::Field;
use crate::json::{Json, JsonMut};

const MAX_ANNOTATION_BYTES: usize = 256 << 10;
const STANDARD_FINALIZERS: [&str; 3] = ["kubernetes", "orphan", "foregroundDeletion"];

pub(crate) fn validate(metadata: &Field, name_shape: Check, namespaced: bool) {
    if metadata.is_update() {
        validate_change(metadata);
    } else {
        validate_identity(metadata, name_shape, namespaced);
    }
    labels(&metadata.field("labels"));
    annotations(&metadata.field("annotations"));
    owners(&metadata.field("ownerReferences"));
    let finalizers = metadata.field("finalizers");
    for finalizer in finalizers.texts("") {
        finalizers.text_shaped(finalizer, names::qualified_name);
    }
    if finalizers.lists("", "orphan") && finalizers.lists("", "foregroundDeletion") {
        finalizers.invalid("finalizer orphan and foregroundDeletion cannot be both set");
    }
}

fn validate_identity(metadata: &Field, name_shape: Check, namespaced: bool) {
    if let Some(prefix) = metadata.filled("generateName") {
        let completed = prefix.str().strip_suffix('-').map_or(prefix.shown(""), |stem| format!("{stem}a"));
        name_shape(&completed).into_iter().for_each(|reason| prefix.invalid(reason));
    }
    match metadata.filled("name") {
        Some(name) => name.shaped(name_shape),
        None => metadata.field("name").required("name or generateName is required"),
    }
    let namespace = metadata.field("namespace");
    if namespaced { namespace.require_shaped(names::dns_label) } else { namespace.forbid("not allowed on this type") }
}

fn validate_change(metadata: &Field) {
    if metadata.before().has("deletionTimestamp") {
        let before: HashSet<_> = metadata.before().texts("finalizers").into_iter().collect();
        let mut added = metadata.texts("finalizers");
        added.retain(|finalizer| !before.contains(finalizer));
        if !added.is_empty() {
            let added = format!("{added:?}").replace('[', "[]string{").replace(']', "}");
            metadata.field("finalizers").forbidden(format_args!(
                "no new finalizers can be added if the object is being deleted, found new finalizers {added}"
            ));
        }
    }
    for name in ["name", "namespace", "uid", "deletionTimestamp", "deletionGracePeriodSeconds"] {
        metadata.field(name).immutable();
    }
}

/// On a built-in kind, a finalizer is one of the standard ones or names its owner's domain.
pub(crate) fn qualified_finalizer(finalizer: &Field) {
    if !finalizer.str().contains('/') && !STANDARD_FINALIZERS.contains(&finalizer.str()) {
        finalizer.invalid("name is neither a standard finalizer name nor is it fully qualified");
    }
}

fn owners(references: &Field) {
    let mut controller = None;
    for owner in references.items("") {
        let version = owner.text("apiVersion");
        if !matches!(version.split('/').collect::<Vec<_>>()[..], [version] | [_, version] if !version.is_empty()) {
            references.field("apiVersion").invalid_as(version, "version must not be empty");
        }
        for name in ["kind", "name", "uid"].iter().filter(|name| owner.lacks(name)) {
            references.field(name).invalid("must not be empty");
        }
        if (owner.text("apiVersion"), owner.text("kind")) == ("v1", "Event") {
            references.invalid_as(owner.clone(), "/v1, Kind=Event is disallowed from being an owner");
        }
        if owner.flag("controller") {
            let this = format!("{}/{}", owner.text("kind"), owner.text("name"));
            match &controller {
                None => controller = Some(this),
                Some(first) => {
                    return references.invalid(format_args!(
                        "Only one reference can have Controller set to true. \
                         Found \"true\" in references for {first} and {this}"
                    ));
                }
            }
        }
    }
}

pub(crate) fn labels(labels: &Field) {
    for (key, value) in labels.entries("") {
        labels.text_shaped(key, names::qualified_name);
        labels.text_shaped(value.text(""), names::label_value);
    }
}

pub(crate) fn annotations(annotations: &Field) {
    let mut size = 0;
    for (key, value) in annotations.entries("") {
        annotations.text_shaped(key, |key| names::qualified_name(&key.to_ascii_lowercase()));
        size += key.len() + value.text("").len();
    }
    if size > MAX_ANNOTATION_BYTES {
        annotations.too_long(MAX_ANNOTATION_BYTES);
    }
}

pub(crate) fn label_selector(selector: &Field) {
    labels(&selector.field("matchLabels"));
    for expression in selector.each("matchExpressions") {
        if !set_operator(&expression) {
            expression.field("operator").invalid("not a valid selector operator");
        }
        expression.field("key").shaped(names::qualified_name);
        expression.each("values").for_each(|value| value.shaped(names::label_value));
    }
}

/// Checks that an expression's values suit its operator. False if that is none of the four set operators.
pub(crate) fn set_operator(expression: &Field) -> bool {
    let values = expression.field("values");
    match expression.text("operator") {
        "In" | "NotIn" if values.is_empty() => values.required("must be specified when `operator` is 'In' or 'NotIn'"),
        "In" | "NotIn" => {}
        "Exists" | "DoesNotExist" => {
            values.forbid("may not be specified when `operator` is 'Exists' or 'DoesNotExist'")
        }
        _ => return false,
    }
    true
}

/// The standard form of `status.conditions`.
pub(crate) fn conditions(status: &Field) {
    let mut types = HashSet::new();
    for condition in status.each("conditions") {
        condition.field("type").unique(&mut types);
        condition.field("type").shaped(names::qualified_name);
        condition.field("status").require_one_of(&["False", "True", "Unknown"]);
        condition.require_all(&["lastTransitionTime", "reason"]);
        condition.non_negative(&["observedGeneration"]);
    }
}

/// A patch that is applied twice can repeat an owner, which is no reason to refuse it.
pub(crate) fn drop_repeated_owners(object: &mut Value) {
    if let Some(Value::Array(owners)) = object.at_mut("metadata.ownerReferences")
        && owners.len() > 1
    {
        *owners = owners.drain(..).unique().collect();
    }
}
