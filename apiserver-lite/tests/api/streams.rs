//! Watches, and connections to a kubelet.

use std::convert::Infallible;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::Full;
use hyper::{body::Incoming, server::conn::http1, service::service_fn, upgrade};
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};

use crate::harness::{CONFIG_MAPS, Client, Cluster, PODS, named, text, version};

#[tokio::test]
async fn a_watch_replays_history_and_follows_its_selector() {
    let (_cluster, admin) = Cluster::start(&[]);
    let (path, before) = (format!("{CONFIG_MAPS}/c"), admin.get(CONFIG_MAPS).await.ok());
    admin.post(CONFIG_MAPS, json!({"metadata": {"name": "c", "labels": {"on": "yes"}}})).await.ok();
    admin.post(CONFIG_MAPS, named("unselected")).await.ok();
    let mut events = admin.watch(CONFIG_MAPS, &format!("labelSelector=on&resourceVersion={}", version(&before))).await;
    admin.merge(&path, json!({"data": {"k": "v"}})).await.ok();
    let left = admin.merge(&path, json!({"metadata": {"labels": null}})).await.ok();
    assert_eq!([events.summary().await, events.summary().await], ["ADDED c", "MODIFIED c"]);
    let last = events.next().await.unwrap();
    assert_eq!((text(&last["type"]), version(&last["object"])), ("DELETED", version(&left)));
}

#[tokio::test]
async fn a_streaming_list_marks_the_end_of_what_existed() {
    let (_cluster, admin) = Cluster::start(&[]);
    admin.post(CONFIG_MAPS, named("old")).await.ok();
    let query = "sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true";
    let mut events = admin.watch(CONFIG_MAPS, query).await;
    admin.post(CONFIG_MAPS, named("new")).await.ok();
    assert_eq!(events.summary().await, "ADDED old");
    assert_eq!(events.next().await.unwrap()["object"]["metadata"]["annotations"]["k8s.io/initial-events-end"], "true");
    assert_eq!(events.summary().await, "ADDED new");
}

/// Answers with the URL that it was asked for, and echoes bytes after an upgrade.
async fn kubelet(mut request: Request<Incoming>) -> Result<Response<Full<Bytes>>, Infallible> {
    let response = Response::builder().header("asked", request.uri().to_string());
    assert!(!request.headers().contains_key("authorization"));
    let response = match request.headers().get("upgrade").cloned() {
        Some(protocol) => {
            let upgraded = upgrade::on(&mut request);
            tokio::spawn(async {
                let (mut input, mut output) = tokio::io::split(TokioIo::new(upgraded.await.unwrap()));
                tokio::io::copy(&mut input, &mut output).await
            });
            response.status(101).header("connection", "upgrade").header("upgrade", protocol).body(Full::default())
        }
        None if request.uri().query() == Some("previous=true") => {
            response.status(400).body("no previous container".into())
        }
        None => response.body("a line".into()),
    };
    Ok(response.unwrap())
}

async fn start_node(cluster: &Cluster, admin: &Client) {
    let (listener, acceptor) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), cluster.authority.acceptor());
    let status = json!({
        "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": listener.local_addr().unwrap().port()}},
    });
    admin.post("/api/v1/nodes", json!({"metadata": {"name": "one"}, "status": status})).await.ok();
    tokio::spawn(async move {
        loop {
            // The server of another test may still call whoever had this port before.
            let Ok(stream) = acceptor.accept(listener.accept().await.unwrap().0).await else { continue };
            tokio::spawn(
                http1::Builder::new().serve_connection(TokioIo::new(stream), service_fn(kubelet)).with_upgrades(),
            );
        }
    });
}

#[tokio::test]
async fn logs_and_upgrades_pass_through_to_the_kubelet() {
    let (cluster, admin) = Cluster::start(&[]);
    start_node(&cluster, &admin).await;
    admin.create_pod("p", "one", json!({})).await;
    assert_eq!(admin.get(&format!("{PODS}/p/log")).await.ok(), "a line");
    admin.get(&format!("{PODS}/p/log?previous=true")).await.refused(400, "no previous container");
    let proxied = admin.with("authorization", "Bearer private").get("/api/v1/nodes/one/proxy/stats/summary?a=b").await;
    assert_eq!(proxied.headers["asked"], "/stats/summary?a=b");
    assert_eq!(admin.get("/api/v1/nodes/one/proxy?a=b").await.headers["location"], "/api/v1/nodes/one/proxy/?a=b");

    for (method, protocol) in [("GET", "websocket"), ("POST", "SPDY/3.1")] {
        let client = admin.with("connection", "Upgrade").with("upgrade", protocol);
        let response = client.open(method, &format!("{PODS}/p/exec?command=cat&stdin=true"), String::new()).await;
        assert_eq!(response.headers()["asked"], "/exec/default/p/main?command=cat&input=1");
        let mut tunnel = TokioIo::new(upgrade::on(response).await.unwrap());
        tunnel.write_u32(7).await.unwrap();
        tunnel.flush().await.unwrap();
        assert_eq!(tunnel.read_u32().await.unwrap(), 7);
    }
}
