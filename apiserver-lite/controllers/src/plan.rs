//! What a controller is given, and what it answers with.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::Settings;
use crate::autoscaling::History;
use crate::observe::{Change, Key, Object, Typed, World};
use crate::questions::Answers;
use crate::values::{NAME_ALPHABET, non_empty};

/// A controller: two pure functions that the shared loop calls.
pub(crate) struct Controller {
    /// Its name in `--controllers`, then any other names that upstream accepts for it.
    pub names: &'static [&'static str],
    /// The source of its events.
    pub component: &'static str,
    /// Whether keys compete for something, so that each pass must see the writes of all earlier ones.
    pub serial: bool,
    /// Adds the keys whose plan a change may alter.
    pub wake: fn(&Change, &World, &mut Vec<Key>),
    /// Decides what to write for one key.
    pub plan: fn(&Pass, &mut Plan),
}

/// Everything that one decision may depend on.
pub(crate) struct Pass<'a> {
    pub world: &'a World,
    pub settings: &'a Settings,
    pub key: &'a Key,
    pub now: Timestamp,
    pub previous: &'a Outcome,
    pub answers: &'a Answers,
    pub names_generated: Cell<u32>,
}

/// What is remembered of a key's last pass.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Outcome {
    /// The time at which it asked to be run again.
    pub revisit: Option<Timestamp>,
    /// The reason and the API server's message, if a step with a failure event was refused.
    pub refusal: Option<(String, String)>,
    /// Only an autoscaler has one.
    pub history: Option<Box<History>>,
}

impl<'a> Pass<'a> {
    /// The object being planned for, if it exists and is a `K`.
    pub(crate) fn object<K: Typed>(&self) -> Option<&'a K> {
        self.world.object(self.key)?.cast()
    }

    /// A name as `generateName` would give, known before the write so that events can mention it.
    pub(crate) fn generate_name(&self, prefix: &str) -> String {
        let mut hasher = DefaultHasher::new();
        (self.key, self.now, self.names_generated.replace(self.names_generated.get() + 1)).hash(&mut hasher);
        let base = NAME_ALPHABET.len() as u64;
        let digits = std::iter::successors(Some(hasher.finish()), |rest| Some(rest / base));
        prefix.chars().take(58).chain(digits.take(5).map(|rest| NAME_ALPHABET[(rest % base) as usize].into())).collect()
    }
}

/// The writes that bring one key closer to what it should be.
#[derive(Debug, Default)]
pub(crate) struct Plan {
    /// Made in order until one fails. Neighbours that do the same to the same kind may run together.
    pub steps: Vec<Step>,
    /// Made last, even if a step failed.
    pub status: Option<Step>,
    pub notices: Vec<Notice>,
    /// Paths to read before planning again; see [`Pass::ask`].
    pub questions: BTreeSet<String>,
    pub history: Option<Box<History>>,
    pub revisit: Option<Timestamp>,
}

impl Plan {
    pub(crate) fn push(&mut self, step: Step) {
        self.steps.push(step);
    }

    pub(crate) fn extend(&mut self, steps: impl IntoIterator<Item = Step>) {
        self.steps.extend(steps);
    }

    /// Reports what was observed, unless the object says so already.
    pub(crate) fn report<S: Serialize + PartialEq>(&mut self, object: &dyn Object, old: Option<&S>, new: &S) {
        self.status = Step::status(object, old, new);
    }

    /// Asks for another pass no later than `time`.
    pub(crate) fn revisit(&mut self, time: Timestamp) {
        self.revisit = Some(self.revisit.map_or(time, |asked| asked.min(time)));
    }

    pub(crate) fn normal(&mut self, about: &dyn Object, reason: &str, message: impl Into<String>) {
        self.notices.push(Notice::new(about, false, reason, message.into()));
    }

    pub(crate) fn warning(&mut self, about: &dyn Object, reason: &str, message: impl Into<String>) {
        self.notices.push(Notice::new(about, true, reason, message.into()));
    }
}

/// An event for users.
#[derive(Debug)]
pub(crate) struct Notice {
    pub about: ObjectReference,
    pub is_warning: bool,
    pub reason: String,
    pub message: String,
}

impl Notice {
    fn new(about: &dyn Object, is_warning: bool, reason: &str, message: String) -> Self {
        Self { about: about.reference(), is_warning, reason: reason.into(), message }
    }
}

/// One request.
#[derive(Debug)]
pub(crate) struct Step {
    pub target: Key,
    pub action: Action,
    pub on_success: Option<Notice>,
    /// The API server's message is appended to this one's.
    pub on_failure: Option<Notice>,
}

#[derive(Debug)]
pub(crate) enum Action {
    Create(Value),
    /// A JSON merge patch to the object, or to its `status` subresource.
    Patch {
        patch: Value,
        status: bool,
    },
    Delete {
        uid: String,
        options: Value,
    },
    /// A JSON merge patch to the `scale` subresource.
    Scale(Value),
    /// A JSON merge patch to a certificate signing request's `approval` subresource.
    Approve(Value),
    /// Replaces a namespace through its `finalize` subresource.
    Finalize(Value),
    /// Deletes every object of the target's kind in its namespace.
    DeleteAll,
    /// Asks the API server itself, where acting on a stale cache would do lasting harm. Fails unless it holds.
    Expect(Expectation),
}

#[derive(Debug)]
pub(crate) enum Expectation {
    /// The object with this UID exists and is not being deleted.
    Alive(String),
    /// The object with this UID does not exist.
    Gone(String),
    /// The object has not been written since this resource version.
    Version(Option<String>),
    /// No object has the target's name.
    Absent,
    /// The target's namespace holds nothing of its kind.
    Empty,
    /// A SubjectAccessReview allows one of these specs.
    Allowed(Vec<Value>),
}

impl Step {
    pub(crate) fn new(target: Key, action: Action) -> Self {
        Self { target, action, on_success: None, on_failure: None }
    }

    pub(crate) fn create<K: Typed + Serialize>(object: &K) -> Self {
        Self::new(object.key(), Action::Create(json!(object)))
    }

    /// Creates an object from JSON that leaves out its kind and name.
    pub(crate) fn create_as(key: Key, mut object: Value) -> Self {
        (object["apiVersion"], object["kind"]) = (key.kind.api_version().into(), json!(key.kind.name));
        object["metadata"]["name"] = json!(key.name);
        if key.kind.namespaced {
            object["metadata"]["namespace"] = json!(key.namespace);
        }
        Self::new(key, Action::Create(object))
    }

    /// Applies a merge patch to this object, and never to a later one of the same name.
    pub(crate) fn patch(object: &dyn Object, mut patch: Value) -> Self {
        patch["metadata"]["uid"] = object.uid().into();
        Self::new(object.key(), Action::Patch { patch, status: false })
    }

    /// Writes the difference between two states, if there is any and the object is still as `old`.
    pub(crate) fn update<K: Typed + Serialize + PartialEq>(old: &K, new: &K) -> Option<Self> {
        if old == new { None } else { Self::between(old, &json!(old), json!(new)) }
    }

    /// Like [`update`](Self::update), for an object's status.
    pub(crate) fn status<S: Serialize + PartialEq>(object: &dyn Object, old: Option<&S>, new: &S) -> Option<Self> {
        if old == Some(new) {
            return None;
        }
        Self::between(object, &json!({"status": old}), json!({"status": new})).map(Self::through_status)
    }

    fn between(object: &dyn Object, old: &Value, new: Value) -> Option<Self> {
        Some(Self::patch(object, difference(old, new)?).if_unchanged(object))
    }

    pub(crate) fn set_owners(object: &dyn Object, owners: Vec<OwnerReference>) -> Self {
        Self::patch(object, json!({"metadata": {"ownerReferences": non_empty(owners)}})).if_unchanged(object)
    }

    pub(crate) fn remove_finalizer(object: &dyn Object, name: &str) -> Self {
        let rest = non_empty(object.finalizers().iter().filter(|finalizer| *finalizer != name).collect());
        Self::patch(object, json!({"metadata": {"finalizers": rest}})).if_unchanged(object)
    }

    /// Deletes this object, and never a later one of the same name. Its dependents follow in the background.
    pub(crate) fn delete(object: &dyn Object) -> Self {
        let options = json!({
            "apiVersion": "v1",
            "kind": "DeleteOptions",
            "preconditions": {"uid": object.uid()},
            "propagationPolicy": "Background",
        });
        Self::new(object.key(), Action::Delete { uid: object.uid().into(), options })
    }

    pub(crate) fn expect(target: Key, expectation: Expectation) -> Self {
        Self::new(target, Action::Expect(expectation))
    }

    /// Sets a field of a deletion's `DeleteOptions`.
    pub(crate) fn with_option(mut self, name: &str, value: impl Into<Value>) -> Self {
        if let Action::Delete { options, .. } = &mut self.action {
            options[name] = value.into();
        }
        self
    }

    /// Makes a patch or deletion fail if the object has changed since it was cached.
    pub(crate) fn if_unchanged(mut self, object: &dyn Object) -> Self {
        let version = json!(object.meta().resource_version);
        match &mut self.action {
            Action::Patch { patch, .. } => patch["metadata"]["resourceVersion"] = version,
            Action::Delete { options, .. } => options["preconditions"]["resourceVersion"] = version,
            _ => {}
        }
        self
    }

    /// Sends a patch to the `status` subresource.
    pub(crate) fn through_status(mut self) -> Self {
        if let Action::Patch { status, .. } = &mut self.action {
            *status = true;
        }
        self
    }

    /// Records a Normal event if the step succeeds.
    pub(crate) fn announce(self, about: &dyn Object, reason: &str, message: impl Into<String>) -> Self {
        Self { on_success: Some(Notice::new(about, false, reason, message.into())), ..self }
    }

    /// Records a Warning event if the step succeeds.
    pub(crate) fn alert(self, about: &dyn Object, reason: &str, message: impl Into<String>) -> Self {
        Self { on_success: Some(Notice::new(about, true, reason, message.into())), ..self }
    }

    /// Records a Warning event if the API server refuses the step.
    pub(crate) fn or_warn(self, about: &dyn Object, reason: &str, preamble: impl Into<String>) -> Self {
        Self { on_failure: Some(Notice::new(about, true, reason, preamble.into())), ..self }
    }
}

/// The merge patch that turns `old` into `new`, if they differ.
fn difference(old: &Value, new: Value) -> Option<Value> {
    let (old, new) = match (old, new) {
        (Value::Object(old), Value::Object(new)) => (old, new),
        (old, new) => return (*old != new).then_some(new),
    };
    let mut patch: Map<_, _> =
        old.keys().filter(|name| !new.contains_key(*name)).map(|name| (name.clone(), Value::Null)).collect();
    for (name, value) in new {
        patch.extend(difference(old.get(&name).unwrap_or(&Value::Null), value).map(|change| (name, change)));
    }
    (!patch.is_empty()).then_some(patch.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn document(rng: &mut fastrand::Rng, depth: u8) -> Value {
        match rng.u8(..if depth == 0 { 2 } else { 6 }) {
            0 => rng.u8(..3).into(),
            1 => vec![1; rng.usize(..3)].into(),
            _ => (0..rng.u8(..4)).map(|_| (rng.char('a'..='c'), document(rng, depth - 1))).collect(),
        }
    }

    #[test]
    fn a_difference_turns_the_old_document_into_the_new_and_is_absent_only_for_equals() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let (mut old, new) = (document(&mut rng, 3), document(&mut rng, 3));
            let patch = difference(&old, new.clone());
            assert_eq!(patch.is_none(), old == new);
            patch.iter().for_each(|patch| json_patch::merge(&mut old, patch));
            assert_eq!(old, new);
        }
    }
}
