//! Conversion webhooks.

use serde_json::{Value, json};

use crate::{
    custom::DEFINITIONS,
    harness::{Client, Cluster, example, names, text},
    peer::{Peer, Reply, Seen, review},
    webhooks::{VALIDATING, hook, install},
};

const V1: &str = "/apis/example.com/v1/namespaces/default/backends";
const V2: &str = "/apis/example.com/v2/namespaces/default/backends";

fn convert(seen: &Seen) -> Reply {
    let request = &seen.body["request"];
    let Some(mut objects) = request["objects"].as_array().cloned() else {
        return review(seen, json!({"allowed": true}));
    };
    for object in &mut objects {
        let spec = object["spec"].take();
        object["apiVersion"] = request["desiredAPIVersion"].clone();
        object["spec"] = match text(&spec["address"]).split_once(':') {
            Some((host, port)) => json!({"host": host, "port": port}),
            None if spec["host"].is_null() => {
                return review(seen, json!({"result": {"status": "Failed", "message": "no port"}}));
            }
            None => json!({"address": format!("{}:{}", text(&spec["host"]), text(&spec["port"])), "unknown": 1}),
        };
    }
    review(seen, json!({"result": {"status": "Success"}, "convertedObjects": objects}))
}

async fn start() -> (Cluster, Client, Peer) {
    let ((cluster, admin), peer, [mut definition]) =
        (Cluster::start(&[]), Peer::start(convert), example("conversion-webhook.yaml"));
    peer.stand_behind(&admin, &mut definition["spec"]["conversion"]["webhook"]["clientConfig"]).await;
    admin.post(DEFINITIONS, definition).await.ok();
    (cluster, admin, peer)
}

fn backend(name: &str, spec: Value) -> Value {
    json!({"metadata": {"name": name}, "spec": spec})
}

#[tokio::test]
async fn every_verb_speaks_the_version_in_its_path() {
    let (_cluster, admin, peer) = start().await;
    admin.post(V1, backend("a", json!({"address": "east:80"}))).await.ok();
    let mut events = admin.watch(V2, "fieldSelector=spec.host%3Deast").await;
    assert_eq!(events.next().await.unwrap()["object"]["spec"], json!({"host": "east", "port": "80"}));

    let spec = json!({"host": "west", "port": "81"});
    assert_eq!(admin.post(V2, backend("b", spec.clone())).await.ok()["spec"], spec);
    assert_eq!(admin.get(&format!("{V1}/b")).await.ok()["spec"], json!({"address": "west:81"}));
    assert_eq!(names(&admin.get(&format!("{V2}?fieldSelector=spec.host%3Dwest")).await.ok()), ["b"]);
    admin.merge(&format!("{V2}/b"), json!({"spec": {"host": "east"}})).await.ok();
    assert_eq!(admin.get(&format!("{V1}/b")).await.ok()["spec"]["address"], "east:81");
    admin.delete(&format!("{V2}/a")).await.ok();
    assert_eq!([events.summary().await, events.summary().await], ["ADDED b", "DELETED a"]);

    let rules =
        json!([{"operations": ["CREATE"], "apiGroups": ["*"], "apiVersions": ["v2"], "resources": ["backends"]}]);
    install(&admin, VALIDATING, &[hook(&peer, "admit", "", json!({"rules": rules}))]).await;
    admin.post(V1, backend("c", json!({"address": "north:82"}))).await.ok();
    let admitted = peer.seen().into_iter().find(|seen| seen.head.uri.path() == "/admit").unwrap();
    assert_eq!(admitted.body["request"]["object"]["spec"]["host"], "north");
}

#[tokio::test]
async fn a_write_that_changes_nothing_still_migrates_to_the_new_storage_version() {
    let (_cluster, admin, mut peer) = start().await;
    admin.post(V1, backend("a", json!({"address": "east:80"}))).await.ok();
    let swap = [(0, false), (1, true)]
        .map(|(index, value)| json!({"op": "add", "path": format!("/spec/versions/{index}/storage"), "value": value}));
    let patcher = admin.with("content-type", "application/json-patch+json");
    patcher.send("PATCH", &format!("{DEFINITIONS}/backends.example.com"), json!(swap)).await.ok();
    admin.merge(&format!("{V2}/a"), json!({})).await.ok();
    peer.stop().await;
    assert_eq!(admin.get(V2).await.ok()["items"][0]["spec"]["host"], "east");
}

#[tokio::test]
async fn a_webhook_that_fails_spares_the_stored_version_and_the_metadata() {
    let (_cluster, admin, mut peer) = start().await;
    admin.post(V1, backend("a", json!({"address": "east"}))).await.ok();
    admin.get(V2).await.refused(500, "conversion webhook for example.com/v1, Kind=Backend failed: no port");
    peer.stop().await;
    admin.get(&format!("{V2}/a")).await.refused(500, "extension.default.svc");
    assert_eq!(admin.watch(V2, "").await.next().await.unwrap()["type"], "ERROR");
    let metadata = admin.with("accept", "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1");
    assert_eq!(names(&metadata.get(V2).await.ok()), ["a"]);

    let mut events = admin.watch(V1, "").await;
    admin.delete(&format!("{DEFINITIONS}/backends.example.com")).await.ok();
    assert_eq!([events.summary().await, events.summary().await], ["ADDED a", "DELETED a"]);
}
