//! The record in `metadata.managedFields`.

use std::fmt;

use serde_json::{Map, Value};

use super::Writer;
use super::field_set::FieldSet;

const RECORD: &str = "managedFields";
/// Past this many managers that update, the oldest are folded into one.
const MAX_UPDATERS: usize = 10;
const FOLDED: &str = "ancient-changes";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Operation {
    Apply,
    Update,
}

/// Its fields are in the order that the record is sorted by.
#[derive(Debug)]
pub(super) struct Manager {
    operation: Operation,
    time: String,
    name: String,
    api_version: String,
    subresource: String,
    pub(super) fields: FieldSet,
}

impl Manager {
    pub(super) fn new(writer: Writer, operation: Operation, api_version: &str, fields: FieldSet) -> Self {
        let [time, name, api_version, subresource] =
            [writer.time, writer.manager, api_version, writer.subresource].map(str::to_owned);
        Self { operation, time, name, api_version, subresource, fields }
    }

    /// An applier is the same in every version; an updater is not.
    fn is(&self, other: &Self) -> bool {
        (self.operation, &self.name, &self.subresource) == (other.operation, &other.name, &other.subresource)
            && (self.operation == Operation::Apply || self.api_version == other.api_version)
    }

    fn parse(entry: Value) -> Option<Self> {
        let Value::Object(mut entry) = entry else { return None };
        let mut text = |key| if let Some(Value::String(text)) = entry.remove(key) { text } else { String::new() };
        let operation = match text("operation").as_str() {
            "Apply" => Operation::Apply,
            "Update" => Operation::Update,
            _ => return None,
        };
        let [time, name, api_version, subresource, fields_type] =
            ["time", "manager", "apiVersion", "subresource", "fieldsType"].map(text);
        let fields =
            FieldSet { member: false, ..entry.remove("fieldsV1").map_or(Some(FieldSet::LEAF), FieldSet::parse)? };
        (fields_type == "FieldsV1" && !api_version.is_empty()).then_some(Self {
            operation,
            time,
            name,
            api_version,
            subresource,
            fields,
        })
    }

    fn into_json(self) -> Value {
        let texts = [
            ("manager", self.name),
            ("operation", format!("{:?}", self.operation)),
            ("apiVersion", self.api_version),
            ("time", self.time),
            ("subresource", self.subresource),
            ("fieldsType", "FieldsV1".into()),
        ];
        let texts = texts.into_iter().filter(|(_, text)| !text.is_empty()).map(|(key, text)| (key, text.into()));
        texts.chain([("fieldsV1", self.fields.into_json())]).collect()
    }
}

impl fmt::Display for Manager {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:?}", self.name)?;
        if !self.subresource.is_empty() {
            write!(formatter, " with subresource {:?}", self.subresource)?;
        }
        if self.operation == Operation::Update {
            write!(formatter, " using {}", self.api_version)?;
        }
        Ok(())
    }
}

#[derive(Debug, Default)]
pub(super) struct Managers(pub(super) Vec<Manager>);

pub(super) fn take_record(object: &mut Value) -> Option<Value> {
    object.get_mut("metadata")?.as_object_mut()?.remove(RECORD)
}

impl Managers {
    pub(super) fn stored(object: &Value) -> Option<Self> {
        Self::parse(object["metadata"].get(RECORD)?.clone())
    }

    /// `None` if the record is not valid. `[{}]` is how a client clears it.
    pub(super) fn parse(record: Value) -> Option<Self> {
        match record {
            Value::Array(entries) if entries == [Value::Object(Map::new())] => Some(Self::default()),
            Value::Array(entries) => entries.into_iter().map(Manager::parse).collect::<Option<_>>().map(Self),
            _ => None,
        }
    }

    /// Removes a manager's earlier entry, and returns what it owned.
    pub(super) fn take(&mut self, manager: &Manager) -> Option<FieldSet> {
        self.0.iter().position(|other| other.is(manager)).map(|index| self.0.remove(index).fields)
    }

    pub(super) fn store(mut self, object: &mut Value) {
        self.0.retain(|manager| !manager.fields.is_empty());
        self.sort();
        self.fold_oldest_updaters();
        take_record(object);
        if let Some(Value::Object(metadata)) = object.get_mut("metadata").filter(|_| !self.0.is_empty()) {
            metadata.insert(RECORD.into(), self.0.into_iter().map(Manager::into_json).collect());
        }
    }

    fn sort(&mut self) {
        fn key(manager: &Manager) -> impl Ord {
            (manager.operation, &manager.time, &manager.name, &manager.api_version, &manager.subresource)
        }
        self.0.sort_by(|left, right| key(left).cmp(&key(right)));
    }

    fn fold_oldest_updaters(&mut self) {
        let first = self.0.partition_point(|manager| manager.operation == Operation::Apply);
        let excess = (self.0.len() - first).saturating_sub(MAX_UPDATERS);
        if excess == 0 {
            return;
        }
        let folded = self.0.drain(first..=first + excess).reduce(|older, mut newer| {
            newer.fields.extend(older.fields);
            newer
        });
        if let Some(oldest) = folded {
            let mut folded = Manager { name: FOLDED.into(), subresource: String::new(), ..oldest };
            folded.fields.extend(self.take(&folded).unwrap_or_default());
            self.0.push(folded);
            self.sort();
        }
    }
}

/// Whether a write would change nothing but the times in `managedFields`, and so must not be stored.
pub fn is_unchanged(old: &Value, new: &Value) -> bool {
    fn equal_but_for(key: &str, old: &Value, new: &Value) -> bool {
        let (Value::Object(old), Value::Object(new)) = (old, new) else { return old == new };
        old.iter().filter(|(name, _)| *name != key).eq(new.iter().filter(|(name, _)| *name != key))
    }
    fn record(object: &Value) -> &[Value] {
        object["metadata"][RECORD].as_array().map_or(&[], Vec::as_slice)
    }
    // The record is sorted by time, so its order may differ too.
    equal_but_for("metadata", old, new)
        && equal_but_for(RECORD, &old["metadata"], &new["metadata"])
        && record(old).len() == record(new).len()
        && record(new).iter().all(|new| record(old).iter().any(|old| equal_but_for("time", old, new)))
}
