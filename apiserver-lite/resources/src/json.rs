//! Reading and writing objects by dotted path. As in Go, a field that is absent reads as its type's zero.

use std::collections::HashMap;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};
use keelson_conventions::{Quantity, Resources, Selector};
use serde_json::{Map, Value, json};

pub(crate) static NULL: Value = Value::Null;

fn steps(path: &str) -> impl Iterator<Item = &str> {
    path.split_terminator('.')
}

pub(crate) trait Json {
    fn at(&self, path: &str) -> &Value;

    fn has(&self, path: &str) -> bool {
        !self.at(path).is_null()
    }

    /// Whether the field is absent, or is an empty text, list or map.
    fn lacks(&self, path: &str) -> bool {
        match self.at(path) {
            Value::Null => true,
            Value::String(text) => text.is_empty(),
            Value::Array(items) => items.is_empty(),
            Value::Object(entries) => entries.is_empty(),
            Value::Bool(_) | Value::Number(_) => false,
        }
    }

    fn text(&self, path: &str) -> &str {
        self.at(path).as_str().unwrap_or_default()
    }

    fn int(&self, path: &str) -> i64 {
        self.at(path).as_i64().unwrap_or_default()
    }

    fn flag(&self, path: &str) -> bool {
        self.at(path).as_bool().unwrap_or_default()
    }

    fn items(&self, path: &str) -> &[Value] {
        self.at(path).as_array().map_or(&[], Vec::as_slice)
    }

    fn texts(&self, path: &str) -> Vec<&str> {
        self.items(path).iter().filter_map(Value::as_str).collect()
    }

    /// The items of a list, for looking up many. Of two with one name, the first counts.
    fn by_name(&self, path: &str) -> HashMap<&str, &Value> {
        self.items(path).iter().rev().map(|item| (item.text("name"), item)).collect()
    }

    fn lists(&self, path: &str, text: &str) -> bool {
        self.items(path).iter().any(|item| item == text)
    }

    fn entries(&self, path: &str) -> Vec<(&str, &Value)> {
        self.at(path).as_object().into_iter().flatten().map(|(key, value)| (key.as_str(), value)).collect()
    }

    /// A text, number or boolean as a table or field selector shows it.
    fn shown(&self, path: &str) -> String {
        match self.at(path) {
            Value::Null => String::new(),
            Value::String(text) => text.clone(),
            other => other.to_string(),
        }
    }

    fn quantity(&self, path: &str) -> Option<Quantity> {
        self.shown(path).parse().ok()
    }

    fn resources(&self, path: &str) -> Resources {
        let entries = self.entries(path).into_iter();
        entries.filter_map(|(name, amount)| Some((name.to_owned(), amount.quantity("")?))).collect()
    }

    fn time(&self, path: &str) -> Option<Timestamp> {
        self.text(path).parse().ok()
    }

    /// The label selector at `path`, unless it is absent or malformed.
    fn selector(&self, path: &str) -> Option<Selector> {
        let selector = Some(self.at(path)).filter(|selector| selector.is_object())?;
        let labels = selector.entries("matchLabels").into_iter().map(|(key, value)| (key.into(), value.shown("")));
        let expressions = selector.items("matchExpressions").iter().map(|expression| LabelSelectorRequirement {
            key: expression.shown("key"),
            operator: expression.shown("operator"),
            values: Some(expression.texts("values").into_iter().map(String::from).collect()),
        });
        let typed =
            LabelSelector { match_labels: Some(labels.collect()), match_expressions: Some(expressions.collect()) };
        Selector::try_from(&typed).ok()
    }

    fn name(&self) -> &str {
        self.text("metadata.name")
    }

    fn namespace(&self) -> &str {
        self.text("metadata.namespace")
    }

    fn label(&self, key: &str) -> Option<&str> {
        self.at("metadata.labels")[key].as_str()
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        self.at("metadata.annotations")[key].as_str()
    }

    fn is_deleting(&self) -> bool {
        self.has("metadata.deletionTimestamp")
    }

    fn condition(&self, kind: &str) -> &Value {
        self.items("status.conditions").iter().find(|condition| condition["type"] == kind).unwrap_or(&NULL)
    }

    fn is(&self, condition: &str) -> bool {
        self.condition(condition)["status"] == "True"
    }
}

impl Json for Value {
    fn at(&self, path: &str) -> &Value {
        steps(path).fold(self, |value, step| &value[step])
    }
}

pub(crate) trait JsonMut {
    fn at_mut(&mut self, path: &str) -> Option<&mut Value>;

    /// The map at `path`, made along with its parents if need be.
    fn map(&mut self, path: &str) -> &mut Map<String, Value>;

    fn slot(&mut self, path: &str) -> &mut Value {
        let (parent, key) = path.rsplit_once('.').unwrap_or(("", path));
        self.map(parent).entry(key).or_insert(Value::Null)
    }

    /// Sets a field, or removes it if the value is null.
    fn set(&mut self, path: &str, value: impl Into<Value>) {
        match value.into() {
            Value::Null => drop(self.remove(path)),
            value => *self.slot(path) = value,
        }
    }

    /// Sets a field that is absent or is an empty text.
    fn fill(&mut self, path: &str, value: impl Into<Value>) {
        if self.at_mut(path).is_none_or(|current| current.is_null() || *current == "") {
            self.set(path, value);
        }
    }

    fn remove(&mut self, path: &str) -> Value {
        let (parent, key) = path.rsplit_once('.').unwrap_or(("", path));
        self.at_mut(parent).and_then(|parent| parent.as_object_mut()?.remove(key)).unwrap_or_default()
    }

    /// Makes a field what it is in `source`.
    fn copy(&mut self, path: &str, source: &Value) {
        self.set(path, source.at(path).clone());
    }

    fn rename(&mut self, from: &str, to: &str) {
        let value = self.remove(from);
        self.set(to, value);
    }

    fn items_mut(&mut self, path: &str) -> &mut [Value] {
        self.at_mut(path).and_then(Value::as_array_mut).map_or(&mut [], Vec::as_mut_slice)
    }

    fn push(&mut self, path: &str, item: impl Into<Value>) {
        match self.slot(path) {
            Value::Array(items) => items.push(item.into()),
            other => *other = Value::Array(vec![item.into()]),
        }
    }

    /// Adds an item to a list that does not have it yet.
    fn include(&mut self, path: &str, item: impl Into<Value>) {
        let item = item.into();
        if !self.items_mut(path).contains(&item) {
            self.push(path, item);
        }
    }

    /// Adds or replaces a status condition. Its transition time moves only if its status does.
    fn set_condition(&mut self, mut condition: Value, now: Timestamp) {
        condition.set("lastTransitionTime", timestamp(now));
        match self.items_mut("status.conditions").iter_mut().find(|old| old["type"] == condition["type"]) {
            Some(old) => {
                if old["status"] == condition["status"] {
                    condition.copy("lastTransitionTime", old);
                }
                *old = condition;
            }
            None => self.push("status.conditions", condition),
        }
    }
}

impl JsonMut for Value {
    fn at_mut(&mut self, path: &str) -> Option<&mut Value> {
        steps(path).try_fold(self, |value, step| value.get_mut(step))
    }

    fn map(&mut self, path: &str) -> &mut Map<String, Value> {
        steps(path).fold(as_map(self), |map, step| as_map(map.entry(step).or_insert(Value::Null)))
    }
}

fn as_map(value: &mut Value) -> &mut Map<String, Value> {
    match value {
        Value::Object(map) => map,
        other => {
            *other = json!({});
            as_map(other)
        }
    }
}

/// A time as the API writes it: to the second.
pub(crate) fn timestamp(time: Timestamp) -> String {
    format!("{time:.0}")
}

pub(crate) fn resource_list(resources: &Resources) -> Value {
    resources.iter().map(|(name, amount)| (name.clone(), amount.to_string())).collect()
}
