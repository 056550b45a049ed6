//! Simulated nodes, and the benchmark that rests on them.

use std::collections::BTreeSet;
use std::process::Command;

use serde_json::{Value, json};

use crate::fixture::{Cluster, KEELSON, assert_mentions, eventually};
use crate::pods::{PODS, main_status};

#[test]
fn hollow_nodes_say_that_they_are_simulated_and_carry_pods_through_their_lives() {
    let cluster = Cluster::up(&["--nodes", "1", "--hollow-nodes", "3"]);
    let nodes = cluster.get("/api/v1/nodes?labelSelector=keelson.dev/simulated=true");
    assert_eq!(nodes["items"].as_array().unwrap().len(), 3);
    let runtime = nodes["items"][0]["status"]["nodeInfo"]["containerRuntimeVersion"].as_str().unwrap();
    assert!(runtime.starts_with("simulated://"), "{runtime}");
    assert!(nodes["items"][0]["status"]["addresses"][0].is_null(), "{nodes}");

    cluster.apply_example("hollow-nodes.yaml");
    let pods = || cluster.get(PODS)["items"].as_array().unwrap().clone();
    let ready = eventually(pods, |pods| pods.iter().filter(|pod| main_status(pod)["ready"] == true).count() == 12);
    let distinct =
        |pointer| BTreeSet::from_iter(ready.iter().map(|pod| pod.pointer(pointer).unwrap().to_string())).len();
    assert_eq!((distinct("/status/podIP"), distinct("/spec/nodeName")), (12, 3));
    assert_eq!(ready[0]["status"]["initContainerStatuses"][0]["state"]["terminated"]["exitCode"], 0);

    let greedy = json!({"name": "main", "image": "any", "resources": {"requests": {"cpu": "1000"}}});
    cluster.create(
        PODS,
        &json!({"metadata": {"name": "greedy"}, "spec": {"nodeName": "hollow-1", "containers": [greedy]}}),
    );
    eventually(|| cluster.find_pod("greedy")["status"]["reason"].clone(), |reason| reason == "OutOfcpu");
    cluster.delete(&format!("{PODS}/greedy"));

    let missing = json!({"name": "settings"});
    let needy = json!({"name": "main", "image": "any", "envFrom": [{"secretRef": missing}], "volumeMounts": [{"name": "v", "mountPath": "/v"}]});
    let spec = json!({"nodeName": "hollow-2", "containers": [needy], "volumes": [{"name": "v", "configMap": missing}]});
    cluster.create(PODS, &json!({"metadata": {"name": "needy"}, "spec": spec}));
    let events = || cluster.get("/api/v1/namespaces/default/events?fieldSelector=reason=FailedMount").to_string();
    eventually(events, |events| events.contains("needy"));
    cluster.create("/api/v1/namespaces/default/configmaps", &json!({"metadata": missing}));
    let status = || main_status(&cluster.find_pod("needy")).clone();
    eventually(status, |status| status["state"]["waiting"]["reason"] == "CreateContainerConfigError");
    cluster.create("/api/v1/namespaces/default/secrets", &json!({"metadata": missing}));
    eventually(status, |status| status["ready"] == true);
    cluster.delete(&format!("{PODS}/needy"));
    cluster.delete("/apis/apps/v1/namespaces/default/deployments/crowd");
    eventually(pods, Vec::<Value>::is_empty);
}

#[test]
fn the_scale_benchmark_grows_in_steps() {
    // A slow machine may miss a goal, which is no fault of the benchmark.
    let words = ["bench", "scale", "--nodes=2,5", "--pods-per-node=2", "--rate=20"];
    let output = Command::new(KEELSON).args(words).output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert_mentions(&text, &["simulated", "| 2 | 4 |"]);
    assert!(output.status.success() == (text.contains("| 5 | 10 |") && !text.contains("\nWith ")), "{text}");
    assert!(!text.contains("error"), "{text}");
}
