//! As much of an API server as the controllers' writes can tell.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::observe::{Key, decode};
use crate::plan::{Action, Expectation};

#[derive(Default)]
pub(super) struct Store {
    pub objects: BTreeMap<Key, Value>,
    /// Each object as it was written, and whether that removed it.
    pub log: Vec<(Value, bool)>,
    version: u64,
}

fn is_empty(list: &Value) -> bool {
    list.as_array().is_none_or(Vec::is_empty)
}

impl Store {
    /// Whether the request succeeds.
    pub(super) fn perform(&mut self, key: &Key, action: &Action, now: Timestamp) -> bool {
        let old = self.objects.get(key).cloned();
        let meets = |wanted: &Value| {
            let holds = |old: &Value, field| wanted[field].is_null() || wanted[field] == old["metadata"][field];
            old.clone().filter(|old| holds(old, "uid") && holds(old, "resourceVersion"))
        };
        let new = match action {
            Action::Create(body) => old.is_none().then(|| self.created(body.clone(), now)),
            Action::Patch { patch, status } => meets(&patch["metadata"]).map(|old| patched(old, patch, *status)),
            Action::Scale(patch) => meets(&patch["metadata"]).map(|old| patched(old, patch, false)),
            Action::Delete { options, .. } => meets(&options["preconditions"]).map(|old| deleted(old, options, now)),
            Action::Finalize(body) => meets(&body["metadata"]).map(|_| body.clone()),
            Action::Approve(patch) => meets(&patch["metadata"]).map(|old| patched(old, patch, true)),
            Action::DeleteAll => return true,
            // A group has the right to the subresource that it is named after.
            Action::Expect(Expectation::Allowed(reviews)) => {
                return reviews.iter().any(|review| review["groups"][0] == review["resourceAttributes"]["subresource"]);
            }
            Action::Expect(Expectation::Version(version)) => {
                return old.is_none() || meets(&json!({"resourceVersion": version})).is_some();
            }
            Action::Expect(Expectation::Absent) => return old.is_none(),
            Action::Expect(Expectation::Gone(uid)) => return meets(&json!({"uid": uid})).is_none(),
            Action::Expect(Expectation::Alive(uid)) => {
                return meets(&json!({"uid": uid})).is_some_and(|old| old["metadata"]["deletionTimestamp"].is_null());
            }
            Action::Expect(Expectation::Empty) => {
                return !self.objects.keys().any(|other| other.kind == key.kind && other.namespace == key.namespace);
            }
        };
        new.map(|new| self.put(new)).is_some()
    }

    fn created(&self, mut object: Value, now: Timestamp) -> Value {
        let fields =
            json!({"uid": format!("uid-{}", self.version), "creationTimestamp": now.to_string(), "generation": 1});
        json_patch::merge(&mut object["metadata"], &fields);
        object
    }

    pub(super) fn put(&mut self, mut object: Value) {
        let key = decode(&object).key();
        if self.objects.get(&key) == Some(&object) {
            return;
        }
        self.version += 1;
        object["metadata"]["resourceVersion"] = self.version.to_string().into();
        let meta = &object["metadata"];
        let is_gone = meta["deletionGracePeriodSeconds"] == 0
            && is_empty(&meta["finalizers"])
            && is_empty(&object["spec"]["finalizers"]);
        if is_gone {
            self.objects.remove(&key);
        } else {
            self.objects.insert(key, object.clone());
        }
        self.log.push((object, is_gone));
    }
}

fn patched(old: Value, patch: &Value, status: bool) -> Value {
    let mut new = old.clone();
    json_patch::merge(&mut new, patch);
    if new["spec"] != old["spec"] {
        assert!(!status, "a status write changed the spec: {patch}");
        new["metadata"]["generation"] = (old["metadata"]["generation"].as_i64().unwrap() + 1).into();
    }
    new
}

fn deleted(mut object: Value, options: &Value, now: Timestamp) -> Value {
    let is_running = object["kind"] == "Pod"
        && object["spec"]["nodeName"].is_string()
        && !matches!(object["status"]["phase"].as_str(), Some("Succeeded" | "Failed"));
    let meta = &mut object["metadata"];
    meta["deletionGracePeriodSeconds"] = if is_running && options["gracePeriodSeconds"] != 0 { 30 } else { 0 }.into();
    if meta["deletionTimestamp"].is_null() {
        meta["deletionTimestamp"] = now.to_string().into();
        let finalizer = match options["propagationPolicy"].as_str() {
            Some("Orphan") => "orphan",
            Some("Foreground") => "foregroundDeletion",
            _ => return object,
        };
        meta["finalizers"] =
            meta["finalizers"].as_array().into_iter().flatten().cloned().chain([finalizer.into()]).collect();
    }
    object
}
