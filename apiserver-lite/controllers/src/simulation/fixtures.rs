//! Objects as the API server would store them, defaults included.

use json_patch::merge;
use serde_json::{Value, json};

use crate::observe::Watches;

/// An object in the namespace `test`. A kind that is not built in belongs to `example.com`.
pub(crate) fn object(kind: &str, name: &str, fields: Value) -> Value {
    let known = Watches::typed_kinds().into_iter().find(|known| known.name == kind);
    let api_version = known.as_ref().map_or("example.com/v1".into(), |known| known.api_version());
    let mut object = json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}});
    if known.is_none_or(|known| known.namespaced) {
        object["metadata"]["namespace"] = "test".into();
    }
    merged(object, &fields)
}

pub(crate) fn merged(mut base: Value, changes: &Value) -> Value {
    merge(&mut base, changes);
    base
}

fn template() -> Value {
    json!({"metadata": {"labels": {"app": "web"}}, "spec": {"containers": [{"name": "main", "image": "v1"}]}})
}

/// A pod with the label `app=web`.
pub(crate) fn pod(name: &str, spec: Value) -> Value {
    object("Pod", name, merged(template(), &json!({"spec": spec})))
}

/// A controller of pods with the label `app=web` and the image `v1`.
pub(crate) fn workload(kind: &str, name: &str, spec: Value) -> Value {
    let defaults = match kind {
        "Deployment" => {
            json!({"progressDeadlineSeconds": 600, "strategy": {"rollingUpdate": {"maxSurge": "25%", "maxUnavailable": "25%"}}})
        }
        "DaemonSet" => json!({"updateStrategy": {"rollingUpdate": {"maxUnavailable": 1}}}),
        _ => json!({}),
    };
    let base = json!({"selector": {"matchLabels": {"app": "web"}}, "template": template()});
    object(kind, name, json!({"spec": merged(merged(base, &defaults), &spec)}))
}

/// The patch that changes a workload's image.
pub(crate) fn image(name: &str) -> Value {
    json!({"spec": {"template": {"spec": {"containers": [{"name": "main", "image": name}]}}}})
}

/// The Service `web`.
pub(crate) fn service(spec: Value) -> Value {
    let base = json!({"selector": {"app": "web"}, "ipFamilies": ["IPv4"], "ports": [{"port": 80, "targetPort": 8080}]});
    object("Service", "web", json!({"spec": merged(base, &spec)}))
}

pub(crate) fn node(name: &str) -> Value {
    let status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
    object("Node", name, json!({"metadata": {"labels": {"kubernetes.io/hostname": name}}, "status": status}))
}
