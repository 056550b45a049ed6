//! NetworkPolicy and bandwidth limits, between real pods.

use serde_json::{Value, json};

use crate::fixture::{Cluster, assert_mentions, eventually};
use crate::pods::{container, idle, pod};

const POLICIES: &str = "/apis/networking.k8s.io/v1/namespaces/shop/networkpolicies";

/// The shell stays, since the first process of a container would ignore the signal that ends the wait.
fn fetch(address: &str, seconds: u32) -> String {
    format!("/busybox timeout {seconds} /busybox wget -qO- {address}; exit $?")
}

#[track_caller]
fn assert_reaches(cluster: &Cluster, client: &str, address: &str) {
    eventually(|| cluster.exec_in(client, &fetch(address, 2)), |answer| answer.contains("rows"));
}

#[track_caller]
fn assert_dropped(cluster: &Cluster, client: &str, address: &str) {
    let answer = cluster.exec_in(client, &fetch(address, 1));
    assert!(!answer.contains("rows") && !answer.contains("wget:"), "{client} to {address}: {answer}");
}

fn is_filtering(cluster: &Cluster) -> bool {
    cluster.on("node-1", "ls /sys/fs/bpf").contains("keelson-policy")
}

#[test]
fn policies_hold_from_a_pods_first_packet_and_across_a_switch() {
    let cluster = Cluster::with_busybox(&[]);
    let open = cluster.run_pod("open", json!({"containers": [idle("echo rows >/index.html; /busybox httpd -p 80")]}));
    let open = open["status"]["podIP"].as_str().unwrap();
    assert!(!is_filtering(&cluster), "nothing is loaded without a policy");

    cluster.apply_example("network-policy.yaml");
    // The database is ready only if the node's probes pass its policy.
    for name in ["shop/db", "shop/web", "shop/stranger"] {
        cluster.ready_pod(name, |_| true);
    }
    let service = cluster.get("/api/v1/namespaces/shop/services/db");
    let db = format!("{}:80", service["spec"]["clusterIP"].as_str().unwrap());
    assert_reaches(&cluster, "shop/web", "db");
    assert_reaches(&cluster, "shop/stranger", open);
    assert_dropped(&cluster, "shop/stranger", &db);

    let explain = |client| cluster.succeeds(&["proxy", "explain", &db, "--from", client]);
    assert_mentions(&explain("shop/stranger"), &["DROPPED", "ingress of pod shop/db is isolated by shop/db"]);
    assert_mentions(&explain("shop/web"), &["egress of pod shop/web is allowed by shop/web"]);

    assert_eq!(phase_of_a_web_pod_that_only_runs(&cluster, "shop/forbidden", &fetch(open, 2)), "Failed");
    assert_eq!(phase_of_a_web_pod_that_only_runs(&cluster, "shop/allowed", &fetch(&db, 60)), "Succeeded");

    cluster.succeeds(&["proxy", "switch", "nftables"]);
    assert_reaches(&cluster, "shop/web", "db");
    assert_dropped(&cluster, "shop/stranger", &db);
    cluster.patch("/api/v1/namespaces/shop/pods/stranger", &json!({"metadata": {"labels": {"app": "web"}}}));
    assert_reaches(&cluster, "shop/stranger", &db);

    reports_a_policy_that_does_not_fit(&cluster);
    cluster.delete(POLICIES);
    eventually(|| is_filtering(&cluster), |&is_filtering| !is_filtering);
    assert_reaches(&cluster, "open", &db);
}

fn phase_of_a_web_pod_that_only_runs(cluster: &Cluster, name: &str, script: &str) -> Value {
    let mut pod = pod(name, json!({"containers": [container("main", script)], "restartPolicy": "Never"}));
    pod["metadata"]["labels"] = json!({"app": "web"});
    cluster.apply(&pod);
    eventually(|| cluster.find_pod(name)["status"]["phase"].clone(), |phase| phase == "Succeeded" || phase == "Failed")
}

fn reports_a_policy_that_does_not_fit(cluster: &Cluster) {
    let rules = Vec::from_iter((1..=200).map(|port| json!({"ports": [{"port": port}]})));
    cluster.create(POLICIES, &json!({"metadata": {"name": "vast"}, "spec": {"podSelector": {}, "ingress": rules}}));
    let events =
        || cluster.get("/api/v1/namespaces/shop/events?fieldSelector=involvedObject.name=vast")["items"].clone();
    let events = eventually(events, |events: &Value| !events[0].is_null());
    assert_mentions(&events[0].to_string(), &["NotProgrammed", "more than 128 rules"]);
}

#[test]
fn bandwidth_annotations_limit_each_direction() {
    let cluster = Cluster::with_busybox(&["--nodes", "1"]);
    cluster.apply_example("bandwidth.yaml");
    let limited = cluster.ready_pod("limited", |_| true);
    let download = format!("busybox wget -qO- {}:8080 | wc -c", limited["status"]["podIP"].as_str().unwrap());
    assert_eq!(cluster.on("node-1", &download).trim(), "500000");
    assert_mentions(&cluster.on("node-1", "tc qdisc show"), &["tbf", "rate 8Mbit"]);
    let inside = cluster.on("node-1", "nsenter --net=$(ls /run/netns/cni-*) tc -s qdisc show dev eth0");
    assert_mentions(&inside, &["tbf", "rate 16Mbit"]);
    assert!(!inside.contains("overlimits 0"), "no packet had to wait: {inside}");
}
