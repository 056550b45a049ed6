//! Custom resources.

use serde_json::{Value, json};

use crate::harness::{Cluster, named, names};

const DEFINITIONS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";

fn definition() -> Value {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let version = |name: &str| json!({"name": name, "served": true, "storage": name == "v1", "schema": schema});
    let names = json!({"kind": "Widget", "plural": "widgets"});
    let spec = json!({"group": "example.com", "scope": "Namespaced", "names": names, "versions": [version("v1"), version("v2")]});
    json!({"metadata": {"name": "widgets.example.com"}, "spec": spec})
}

fn widgets(version: &str) -> String {
    format!("/apis/example.com/{version}/namespaces/default/widgets")
}

#[tokio::test]
async fn a_definition_serves_at_once_in_every_version() {
    let (_cluster, admin) = Cluster::start(&[]);
    admin.post(DEFINITIONS, definition()).await.ok();
    assert_eq!(admin.post(&widgets("v2"), named("w")).await.ok()["apiVersion"], "example.com/v2");
    assert_eq!(admin.get(&widgets("v1")).await.ok()["items"][0]["apiVersion"], "example.com/v1");
    assert_eq!(admin.get("/apis/example.com").await.ok()["preferredVersion"]["version"], "v2");
    let deep = (0..110).fold(json!(1), |inner, _| json!([inner]));
    admin.merge(&format!("{}/w", widgets("v1")), json!({"spec": deep})).await.refused(400, "nested");
}

#[tokio::test]
async fn deleting_a_definition_deletes_its_objects_and_ends_their_watches() {
    let (_cluster, admin) = Cluster::start(&[]);
    admin.post(DEFINITIONS, definition()).await.ok();
    admin.post(&widgets("v1"), named("w")).await.ok();
    let mut events = admin.watch(&widgets("v1"), "").await;
    admin.delete(&format!("{DEFINITIONS}/widgets.example.com")).await.ok();
    assert_eq!([events.summary().await, events.summary().await], ["ADDED w", "DELETED w"]);
    assert_eq!(events.next().await, None);
    admin.get(&widgets("v1")).await.refused(404, "could not find");
    admin.post(DEFINITIONS, definition()).await.ok();
    assert!(names(&admin.get(&widgets("v1")).await.ok()).is_empty());
}
