//! Pods for tests.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use super::Spec;

/// The pod `ns/p` with these spec fields, and a container `main` unless they list others.
pub(crate) fn pod(mut fields: Value) -> Pod {
    fields.as_object_mut().unwrap().entry("containers").or_insert(json!([{"name": "main"}]));
    serde_json::from_value(json!({"metadata": {"name": "p", "namespace": "ns", "uid": "u"}, "spec": fields})).unwrap()
}

pub(crate) fn spec(fields: Value) -> Spec {
    Spec::new(Arc::new(pod(fields)))
}
