//! APIServices, and the identity that a front proxy passes on.

use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{
    custom::DEFINITIONS,
    harness::{Authority, Client, Cluster, Files, example, named, names, text},
    peer::{Peer, Reply, Seen},
};

const API_SERVICES: &str = "/apis/apiregistration.k8s.io/v1/apiservices";
const VERSION: &str = "/apis/weather.example.com/v1";

fn serve(seen: &Seen) -> Reply {
    let resource = |name| json!({"name": name, "kind": "Forecast", "namespaced": true, "verbs": ["get"]});
    let index = json!({"paths": {&VERSION[1..]: {"serverRelativeURL": format!("/openapi/v3{VERSION}?hash=1")}}});
    Some(match seen.head.uri.path() {
        VERSION => (
            200,
            json!({"groupVersion": &VERSION[6..], "resources": [resource("forecasts/status"), resource("forecasts")]}),
        ),
        "/openapi/v3" => (200, index),
        _ if seen.head.headers.contains_key("upgrade") => (101, Value::Null),
        _ if seen.head.uri.query() == Some("watch=1&") => (200, json!({"type": "ADDED", "object": named("today")})),
        _ => (201, json!({"sent": seen.body})),
    })
}

async fn register(admin: &Client, peer: &Peer) {
    let [_, mut service] = example("api-service.yaml");
    peer.stand_behind(admin, &mut service["spec"]).await;
    admin.post(API_SERVICES, service).await.ok();
    await_reason(admin, "Passed").await;
}

async fn await_reason(admin: &Client, reason: &str) {
    let mut events = admin.watch(API_SERVICES, "fieldSelector=metadata.name%3Dv1.weather.example.com").await;
    while events.next().await.unwrap()["object"]["status"]["conditions"][0]["reason"] != reason {}
}

async fn discovered(admin: &Client) -> Value {
    let aggregated = admin.with("accept", "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList");
    let groups = aggregated.get("/apis").await.ok();
    let index = names(&groups).iter().position(|name| *name == "weather.example.com").unwrap();
    groups["items"][index]["versions"][0].clone()
}

#[tokio::test]
async fn a_request_is_authorized_here_and_passed_on_under_its_users_name() {
    let (files, (certificate, key)) = (Files::new(), Authority::new().issue("aggregator", "proxies"));
    let flags = [
        files.flag("proxy-client-cert-file", certificate.pem()),
        files.flag("proxy-client-key-file", key.serialize_pem()),
    ];
    let ((cluster, admin), peer) = (Cluster::start(&flags.each_ref().map(String::as_str)), Peer::start(serve));
    register(&admin, &peer).await;
    let version = discovered(&admin).await;
    assert_eq!(
        (text(&version["freshness"]), text(&version["resources"][0]["subresources"][0]["subresource"])),
        ("Current", "status")
    );
    assert_eq!(admin.get("/apis/weather.example.com").await.ok()["preferredVersion"]["version"], "v1");
    let document = admin.get("/openapi/v3").await.ok()["paths"][&VERSION[1..]]["serverRelativeURL"].clone();
    assert_eq!(admin.get(text(&document)).await.code, 201);

    let (ann, forecasts) =
        (cluster.bearer("ann").with("x-remote-group", "system:masters"), format!("{VERSION}/namespaces/a/forecasts"));
    ann.get(&forecasts).await.refused(403, "cannot list");
    ann.get(VERSION).await.ok();
    let seen = peer.seen().pop().unwrap();
    assert_eq!(
        (seen.certificate.as_ref(), &seen.head.headers["x-remote-user"]),
        (Some(certificate.der()), &"ann".parse().unwrap())
    );
    assert_eq!(
        seen.head.headers.get_all("x-remote-group").iter().collect::<Vec<_>>(),
        ["staff", "system:authenticated"]
    );
    assert!(!seen.head.headers.contains_key("authorization"));

    let answer = admin.post(&format!("{forecasts}?a=b"), json!({"sky": "clear"})).await;
    assert_eq!((answer.code, answer.body), (201, json!({"sent": {"sky": "clear"}})));
    let seen = peer.seen().pop().unwrap();
    assert_eq!(seen.head.uri.query(), Some("a=b"));
    assert!(seen.head.headers.contains_key("x-remote-extra-authentication.kubernetes.io%2fcredential-id"));
}

#[tokio::test]
async fn a_watch_and_an_upgraded_connection_pass_through() {
    let ((_cluster, admin), peer) = (Cluster::start(&[]), Peer::start(serve));
    register(&admin, &peer).await;
    let mut events = admin.watch(&format!("{VERSION}/forecasts"), "").await;
    assert_eq!(events.summary().await, "ADDED today", "an event does not wait for the end of the answer");

    let upgrading = admin.with("connection", "Upgrade").with("upgrade", "websocket");
    let response = upgrading.open("GET", &format!("{VERSION}/forecasts/today/console"), String::new()).await;
    assert_eq!((response.status().as_u16(), response.headers()["upgrade"].as_bytes()), (101, &b"websocket"[..]));
    let mut tunnel = TokioIo::new(hyper::upgrade::on(response).await.unwrap());
    tunnel.write_u32(7).await.unwrap();
    tunnel.flush().await.unwrap();
    assert_eq!(tunnel.read_u32().await.unwrap(), 7);
    assert_eq!(peer.seen().pop().unwrap().head.headers["x-remote-user"], "admin");
}

#[tokio::test]
async fn a_server_that_is_down_fails_its_own_requests_and_leaves_discovery_whole() {
    let ((_cluster, admin), mut peer) = (Cluster::start(&[]), Peer::start(serve));
    register(&admin, &peer).await;
    peer.stop().await;
    admin.get(VERSION).await.refused(503, "APIService v1.weather.example.com");
    let service = "/api/v1/namespaces/default/services/extension";
    admin.merge(service, json!({"metadata": {"labels": {"touched": ""}}})).await.ok();
    await_reason(&admin, "FailedDiscoveryCheck").await;
    assert_eq!(discovered(&admin).await, json!({"version": "v1", "freshness": "Stale", "resources": []}));
    admin.delete(service).await.ok();
    await_reason(&admin, "ServiceNotFound").await;
    admin.get(VERSION).await.refused(503, "ServiceNotFound");
    admin.delete(&format!("{API_SERVICES}/v1.weather.example.com")).await.ok();
    admin.get(VERSION).await.refused(404, "could not find");
}

#[tokio::test]
async fn the_servers_own_apis_are_listed_and_cannot_be_given_away() {
    let ((_cluster, admin), [definition, _]) = (Cluster::start(&[]), example("validation-rules.yaml"));
    let moved = json!({"spec": {"service": {"namespace": "a", "name": "b"}}});
    admin.merge(&format!("{API_SERVICES}/v1.apps"), moved).await.refused(422, "built-in");
    let mut events = admin.watch(API_SERVICES, "fieldSelector=metadata.name%3Dv1.example.com").await;
    admin.post(DEFINITIONS, definition).await.ok();
    assert_eq!(events.next().await.unwrap()["object"]["status"]["conditions"][0]["reason"], "Local");
    admin.delete(&format!("{DEFINITIONS}/pools.example.com")).await.ok();
    assert_eq!(events.summary().await, "DELETED v1.example.com");
}

#[tokio::test]
async fn only_an_allowed_front_proxy_may_name_the_user() {
    let (files, proxies) = (Files::new(), Authority::new());
    let (cluster, admin) = Cluster::start(&[
        &files.flag("requestheader-client-ca-file", proxies.pem()),
        "--requestheader-allowed-names=front",
        "--requestheader-username-headers=X-Remote-User",
        "--requestheader-group-headers=X-Remote-Group",
        "--requestheader-extra-headers-prefix=X-Remote-Extra-",
    ]);
    let as_bob = |client: Client| {
        client.with("x-remote-user", "bob").with("x-remote-group", "dev").with("x-remote-extra-a%2fb", "c")
    };
    let front = cluster.certified(&proxies, "front", "system:masters");
    let expected = json!({"username": "bob", "groups": ["dev", "system:authenticated"], "extra": {"a/b": ["c"]}});
    assert_eq!(as_bob(front.clone()).whoami().await, expected);
    front.get("/api").await.refused(401, "Unauthorized");
    as_bob(cluster.certified(&proxies, "other", "proxies")).get("/api").await.refused(401, "Unauthorized");
    assert_eq!(as_bob(cluster.certified(&cluster.authority, "front", "users")).whoami().await["username"], "front");

    let published =
        admin.get("/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication").await.ok();
    assert_eq!(published["data"]["requestheader-client-ca-file"], proxies.pem());
    assert_eq!(published["data"]["requestheader-allowed-names"], r#"["front"]"#);
}

/// A server on upstream's library is not ready, and refuses every write, until it has listed these.
#[tokio::test]
async fn what_an_aggregated_server_waits_for_can_be_listed() {
    let (_cluster, admin) = Cluster::start(&[]);
    for (group, resources) in [
        ("admissionregistration.k8s.io", ["mutatingwebhookconfigurations", "validatingwebhookconfigurations"]),
        ("admissionregistration.k8s.io", ["validatingadmissionpolicies", "validatingadmissionpolicybindings"]),
        ("flowcontrol.apiserver.k8s.io", ["flowschemas", "prioritylevelconfigurations"]),
    ] {
        for resource in resources {
            assert_eq!(admin.get(&format!("/apis/{group}/v1/{resource}")).await.ok()["items"], json!([]));
        }
    }
    let limited = json!({"limitResponse": {"type": "Queue", "queuing": {"queues": 16}}});
    let level = json!({"metadata": {"name": "slow"}, "spec": {"type": "Limited", "limited": limited}});
    let created = admin.post("/apis/flowcontrol.apiserver.k8s.io/v1/prioritylevelconfigurations", level).await;
    assert!(created.headers["warning"].to_str().unwrap().contains("does not apply flow control"));
    let queuing = json!({"queues": 16, "handSize": 8, "queueLengthLimit": 50});
    let response = json!({"type": "Queue", "queuing": queuing});
    let completed = json!({"nominalConcurrencyShares": 30, "lendablePercent": 0, "limitResponse": response});
    assert_eq!(created.ok()["spec"]["limited"], completed);
}
