//! Resource metrics from real kubelets, and an autoscaler that acts on them.

use keelson_conventions::Quantity;
use serde_json::{Value, json};

use crate::fixture::{Cluster, assert_mentions, eventually};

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
    assert_eq!(nodes().iter().filter(|node| milli(&node["usage"]["memory"]) > 0).count(), 2);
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
