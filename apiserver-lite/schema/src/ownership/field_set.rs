//! A set of paths into an object, kept as the tree that `fieldsV1` spells.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use crate::shape::{Identity, List};

/// The server's own bookkeeping, which nobody owns.
const UNOWNED_METADATA: [&str; 8] = [
    "f:name",
    "f:namespace",
    "f:uid",
    "f:creationTimestamp",
    "f:generation",
    "f:resourceVersion",
    "f:selfLink",
    "f:managedFields",
];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct FieldSet {
    /// Whether the path that ends here is in the set.
    pub(super) member: bool,
    /// By step: `f:NAME`, `k:{KEYS}` or `v:VALUE`. None is empty.
    pub(super) children: BTreeMap<String, FieldSet>,
}

pub(super) fn field_step(name: &str) -> String {
    ["f:", name].concat()
}

/// The step to an item of a list that is not atomic.
pub(super) fn item_step(list: &List, item: &Value) -> String {
    let Identity::Keys(keys) = &list.identity else { return format!("v:{item}") };
    let value = |key: &String| {
        let given = item.get(key).filter(|value| !value.is_null());
        Some((key.clone(), given.or_else(|| list.items.field(key)?.default.as_ref())?.clone()))
    };
    format!("k:{}", keys.iter().filter_map(value).collect::<Value>())
}

impl FieldSet {
    pub(super) const LEAF: Self = Self { member: true, children: BTreeMap::new() };

    pub(super) fn is_empty(&self) -> bool {
        !self.member && self.children.is_empty()
    }

    pub(super) fn attach(&mut self, step: impl FnOnce() -> String, child: Self) {
        if !child.is_empty() {
            self.children.insert(step(), child);
        }
    }

    pub(super) fn extend(&mut self, other: Self) {
        self.member |= other.member;
        for (step, child) in other.children {
            self.children.entry(step).or_default().extend(child);
        }
    }

    pub(super) fn subtract(&mut self, other: &Self) {
        self.member &= !other.member;
        for (step, taken) in &other.children {
            if let Some(child) = self.children.get_mut(step) {
                child.subtract(taken);
                if child.is_empty() {
                    self.children.remove(step);
                }
            }
        }
    }

    pub(super) fn retain_fields(&mut self, keep: impl Fn(&str) -> bool) {
        self.children.retain(|step, _| step.strip_prefix("f:").is_some_and(&keep));
    }

    /// Removes from a whole object's set what identifies the object.
    pub(super) fn drop_unowned(&mut self) {
        self.member = false;
        self.retain_fields(|name| !matches!(name, "apiVersion" | "kind"));
        if let Some((step, mut metadata)) = self.children.remove_entry("f:metadata") {
            metadata.member = false;
            metadata.children.retain(|step, _| !UNOWNED_METADATA.contains(&step.as_str()));
            self.attach(|| step, metadata);
        }
    }

    /// The paths in both sets, as in `.spec.containers[name="web"].image`.
    pub(super) fn paths_shared_with(&self, other: &Self) -> Vec<String> {
        let mut paths = Vec::from_iter((self.member && other.member).then(String::new));
        for (step, child) in &self.children {
            let tails = other.children.get(step).map(|other| child.paths_shared_with(other)).unwrap_or_default();
            paths.extend(tails.into_iter().map(|tail| spell(step) + &tail));
        }
        paths
    }

    pub(super) fn parse(fields: Value) -> Option<Self> {
        let Value::Object(mut steps) = fields else { return None };
        let member = steps.is_empty() || steps.remove(".").is_some();
        let children = steps.into_iter().map(|(step, child)| Some((step, Self::parse(child)?)));
        Some(Self { member, children: children.collect::<Option<_>>()? })
    }

    pub(super) fn into_json(self) -> Value {
        let own = (self.member && !self.children.is_empty()).then(|| (".".to_owned(), Map::new().into()));
        own.into_iter().chain(self.children.into_iter().map(|(step, child)| (step, child.into_json()))).collect()
    }
}

fn spell(step: &str) -> String {
    match step.split_once(':') {
        Some(("f", name)) => format!(".{name}"),
        Some(("k", keys)) => {
            let keys: Map<String, Value> = serde_json::from_str(keys).unwrap_or_default();
            format!("[{}]", keys.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(","))
        }
        Some((_, value)) => format!("[={value}]"),
        None => step.to_owned(),
    }
}
