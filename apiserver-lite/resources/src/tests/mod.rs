//! Tests through the public API, in the order in which the API server calls it.

mod admission;
mod authorization;
mod hostile;
mod reads;
mod validation;
mod writes;

use std::sync::{Arc, LazyLock};

use jiff::Timestamp;
use keelson_conventions::decode_documents;
use keelson_schema::{PatchKind, Schema};
use serde_json::{Value, json};

use crate::json::{Json, JsonMut};
use crate::{Cluster, FieldError, Resource, Subresource, User, builtin};

fn now() -> Timestamp {
    "2026-01-03T00:00:00Z".parse().unwrap()
}

fn yaml(text: &str) -> Value {
    decode_documents(text.as_bytes()).unwrap().remove(0)
}

fn samples() -> &'static [Value] {
    static SAMPLES: LazyLock<Vec<Value>> = LazyLock::new(|| decode_documents(include_bytes!("samples.yaml")).unwrap());
    &SAMPLES
}

fn sample(kind: &str) -> Value {
    samples().iter().find(|sample| sample["kind"] == kind).unwrap().clone()
}

/// A pod with one container, `main`, after a strategic merge of `change`.
fn pod(change: &str) -> Value {
    let plain =
        yaml("{apiVersion: v1, kind: Pod, metadata: {name: p}, spec: {containers: [{name: main, image: web}]}}");
    patched(&plain, change)
}

/// A pod with `fields` in its container.
fn pod_running(fields: &str) -> Value {
    pod(&format!("{{spec: {{containers: [{{name: main, {fields}}}]}}}}"))
}

fn row(object: &Value) -> &'static Resource {
    builtin().iter().find(|row| object["apiVersion"] == row.api_version() && object["kind"] == row.kind).unwrap()
}

fn schema(object: &Value) -> Schema {
    Schema::builtin(object.text("apiVersion"), object.text("kind")).unwrap()
}

fn patched(object: &Value, change: &str) -> Value {
    schema(object).patch(PatchKind::Strategic, object.clone(), yaml(change)).unwrap()
}

/// The object as admission first sees it.
fn decoded(mut object: Value) -> Value {
    let row = row(&object);
    assert_eq!(schema(&object).normalize(&mut object).unwrap(), []);
    row.default(&mut object);
    object.fill("metadata.namespace", row.namespaced.then_some("default"));
    object.fill("metadata.uid", "1");
    object.fill("metadata.creationTimestamp", "2026-01-01T00:00:00Z");
    object
}

fn create(object: Value) -> Result<Value, String> {
    let (row, mut object) = (row(&object), decoded(object));
    if object["kind"] == "Pod" {
        object.fill("spec.serviceAccountName", "default");
        row.default(&mut object);
    }
    row.prepare_create(&mut object, &User::default(), now());
    verdict(&row.validate_create(&object), object)
}

fn update(old: &Value, change: &str, part: Option<Subresource>) -> Result<Value, String> {
    let mut object = decoded(patched(old, change));
    row(old).prepare_update(&mut object, old, part, now());
    verdict(&row(old).validate_update(&object, old, part), object)
}

fn verdict(errors: &[FieldError], object: Value) -> Result<Value, String> {
    if errors.is_empty() { Ok(object) } else { Err(FieldError::summary(errors)) }
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, String>, cause: &str) {
    assert!(result.as_ref().is_err_and(|message| message.contains(cause)), "expected {cause:?}, got {result:?}");
}

/// A cluster that holds the namespace `default`, its default account, and some more objects.
struct Objects(Vec<Arc<Value>>);

impl Objects {
    fn new(more: impl IntoIterator<Item = Value>) -> Self {
        let base = ["Namespace", "ServiceAccount"].map(|kind| object("v1", kind, "default", "{}"));
        Self(more.into_iter().chain(base).map(decoded).map(Arc::new).collect())
    }
}

impl Cluster for Objects {
    fn get(&self, resource: &str, namespace: &str, name: &str) -> Option<Arc<Value>> {
        self.list(resource, namespace).into_iter().find(|object| object.name() == name)
    }

    fn list(&self, resource: &str, namespace: &str) -> Vec<Arc<Value>> {
        let wanted = |object: &&Arc<Value>| row(object).qualified_name() == resource && object.namespace() == namespace;
        self.0.iter().filter(wanted).cloned().collect()
    }
}

fn object(api_version: &str, kind: &str, name: &str, fields: &str) -> Value {
    patched(&json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}}), fields)
}

fn user(name: &str, groups: &[&str]) -> User {
    User { name: name.into(), groups: groups.iter().map(|group| (*group).into()).collect(), ..User::default() }
}
