//! Resource metrics from real kubelets, and an autoscaler that acts on them.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::Arc;

use keelson_conventions::Quantity;
use serde_json::{Value, json};

use crate::fixture::{Cluster, assert_mentions, eventually};
use crate::traffic::listen_behind;

const METRICS: &str = "/apis/metrics.k8s.io/v1beta1";
const AUTOSCALER: &str = "/apis/autoscaling/v2/namespaces/default/horizontalpodautoscalers/worker";

fn milli(quantity: &Value) -> i64 {
    quantity.as_str().map_or(0, |text| text.parse::<Quantity>().unwrap().milli_value())
}

#[test]
fn a_deployment_under_cpu_load_scales_up_and_back_down() {
    let periods =
        ["--arg=apiserver=--metric-resolution=1s", "--arg=controllers=--horizontal-pod-autoscaler-sync-period=500ms"];
    let cluster = Cluster::with_busybox(&periods);
    cluster.apply_example("autoscaler.yaml");
    let nodes = || cluster.get(&format!("{METRICS}/nodes"))["items"].as_array().unwrap().clone();
    eventually(nodes, |nodes| nodes.iter().filter(|node| milli(&node["usage"]["memory"]) > 0).count() == 2);
    assert_eq!(cluster.get(METRICS)["resources"][1]["verbs"], json!(["get", "list"]));

    let deployment = || cluster.get("/apis/apps/v1/namespaces/default/deployments/worker");
    eventually(deployment, |deployment| deployment["status"]["readyReplicas"] == 3);
    let pods = |selector: &str| cluster.get(&format!("{METRICS}/namespaces/default/pods?labelSelector={selector}"));
    eventually(
        || pods("app=worker"),
        |list| (30..150).contains(&milli(&list["items"][2]["containers"][0]["usage"]["cpu"])),
    );
    assert_eq!(pods("app=other")["items"], json!([]));
    eventually(|| cluster.get(AUTOSCALER)["status"].to_string(), |status| status.contains("TooManyReplicas"));

    cluster.patch("/api/v1/namespaces/default/configmaps/worker", &json!({"data": {"load": "off"}}));
    eventually(deployment, |deployment| deployment["spec"]["replicas"] == 1);
    let events = || cluster.get("/api/v1/namespaces/default/events?fieldSelector=reason=SuccessfulRescale").to_string();
    let events = eventually(events, |events| events.contains("New size: 1; reason: All metrics below target"));
    assert_mentions(&events, &["cpu resource utilization (percentage of request) above target"]);

    cluster.succeeds(&["stop", "kubelet", "--node", "node-2"]);
    eventually(nodes, |nodes| nodes.len() == 1);
    let refusal = cluster.try_request(http::Request::get(format!("{METRICS}/nodes/node-2")).body(Vec::new()).unwrap());
    assert_mentions(&refusal.unwrap_err().to_string(), &["no metrics from node node-2"]);
}

/// What a metrics adapter would answer: seven jobs wait, the namespace gets 90 hits, and it knows of one node.
fn adapter_answer(target: &str) -> Option<Value> {
    Some(match target.split('/').collect::<Vec<_>>()[..] {
        ["", "apis", group, version] => {
            json!({"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": format!("{group}/{version}"), "resources": []})
        }
        [.., "default", "jobs?labelSelector=queue%3Dmail"] => json!({"items": [{"value": "3"}, {"value": "4000m"}]}),
        [.., "default", "metrics", "hits?metricLabelSelector="] => json!({"items": [{"value": "90"}]}),
        [.., "nodes"] => json!({"items": [{"metadata": {"name": "from-the-adapter"}}]}),
        _ => return None,
    })
}

fn serve_adapter(listener: TcpListener) {
    let issued = rcgen::generate_simple_self_signed(["adapter.default.svc".into()]).unwrap();
    let tls =
        rustls::ServerConfig::builder_with_provider(keelson_tls::provider()).with_safe_default_protocol_versions();
    let tls = tls.unwrap().with_no_client_auth().with_single_cert(vec![issued.cert.into()], issued.signing_key.into());
    let tls = Arc::new(tls.unwrap());
    let answer = move |socket| {
        let mut stream = rustls::StreamOwned::new(rustls::ServerConnection::new(tls.clone()).ok()?, socket);
        let head: Vec<_> =
            BufReader::new(&mut stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let body = adapter_answer(head.first()?.split(' ').nth(1)?).map(|body| body.to_string());
        let (status, body) = body.map_or(("404 Not Found", String::new()), |body| ("200 OK", body));
        let headers = format!("Connection: close\r\nContent-Type: application/json\r\nContent-Length: {}", body.len());
        write!(stream, "HTTP/1.1 {status}\r\n{headers}\r\n\r\n{body}").and_then(|()| stream.flush()).ok()
    };
    std::thread::spawn(move || listener.incoming().flatten().filter_map(answer).count());
}

#[test]
fn registered_adapters_supply_custom_and_external_metrics_and_replace_the_built_in_ones() {
    let cluster = Cluster::up(&["--nodes=1", "--arg=controllers=--horizontal-pod-autoscaler-sync-period=200ms"]);
    serve_adapter(listen_behind(&cluster, "adapter", 443));
    for group in ["metrics.k8s.io", "custom.metrics.k8s.io", "external.metrics.k8s.io"] {
        let spec = json!({
            "group": group, "version": "v1beta1", "groupPriorityMinimum": 100, "versionPriority": 100,
            "service": {"namespace": "default", "name": "adapter"}, "insecureSkipTLSVerify": true,
        });
        let metadata = json!({"name": format!("v1beta1.{group}")});
        cluster.apply(&json!({"apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService", "metadata": metadata, "spec": spec}));
    }
    let nodes = || cluster.try_request(http::Request::get(format!("{METRICS}/nodes")).body(Vec::new()).unwrap()).ok();
    eventually(nodes, |nodes| nodes.iter().any(|list| list["items"][0]["metadata"]["name"] == "from-the-adapter"));

    cluster.apply_example("autoscaler.yaml");
    let share = |amount: &str| json!({"type": "AverageValue", "averageValue": amount});
    let jobs =
        json!({"metric": {"name": "jobs", "selector": {"matchLabels": {"queue": "mail"}}}, "target": share("4")});
    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "name": "default"});
    let hits = json!({"metric": {"name": "hits"}, "describedObject": namespace, "target": share("30")});
    for (metric, replicas) in
        [(json!({"type": "External", "external": jobs}), 2), (json!({"type": "Object", "object": hits}), 3)]
    {
        cluster.patch(AUTOSCALER, &json!({"spec": {"metrics": [metric]}}));
        eventually(|| cluster.get(AUTOSCALER), |autoscaler| autoscaler["status"]["currentReplicas"] == replicas);
    }
}
