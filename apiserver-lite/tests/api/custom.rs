//! Custom resources.

use serde_json::{Value, json};

use crate::harness::{Cluster, example, named, names};

pub(crate) const DEFINITIONS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";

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

#[tokio::test]
async fn the_rules_of_the_example_hold_on_creation_and_on_change() {
    let ((_cluster, admin), [definition, pool]) = (Cluster::start(&[]), example("validation-rules.yaml"));
    let (pools, path) =
        ("/apis/example.com/v1/namespaces/default/pools", "/apis/example.com/v1/namespaces/default/pools/web");
    let mut broken = definition.clone();
    broken["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["x-kubernetes-validations"] =
        json!([{"rule": "self.colour"}]);
    admin.post(DEFINITIONS, broken).await.refused(422, "undefined field 'colour'");
    admin.post(DEFINITIONS, definition).await.ok();
    admin.post(pools, pool.clone()).await.ok();
    for (spec, cause) in [
        (json!({"min": 9}), "spec.min: Invalid value: \"object\": min is 9, which is more than max (5)"),
        (json!({"zone": "west"}), "zone cannot change"),
        (json!({"memory": "2Ti"}), "failed rule: quantity(self)"),
    ] {
        admin.merge(path, json!({"spec": spec})).await.refused(422, cause);
    }
    admin.merge(path, json!({"spec": {"min": 5}})).await.ok();

    // What is wrong with an object is said before the fact that its name is taken.
    let mut invalid = pool.clone();
    invalid["spec"]["min"] = 9.into();
    admin.post(pools, invalid).await.refused(422, "more than max");
    admin.post(pools, pool).await.refused(409, "already exists");
}
