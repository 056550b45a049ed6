//! A configuration that changes under running pods, and a node that a cloud controller initializes.

use std::fs;

use serde_json::{Value, json};

use super::node::{NODE, Node, condition};
use crate::fixture::{assert_mentions, eventually};
use crate::pods::{PODS, idle, pod};

#[test]
fn a_cloud_controller_and_a_new_configuration_change_the_node_and_not_its_pods() {
    let node =
        Node::up(&["--cloud-provider=external", "--provider-id=test://1", "--v=2", "--cluster-domain=flag.test"]);
    assert_mentions(&node.succeeds(&["logs", "kubelet"]), &["the flag --v has no effect"]);
    assert_eq!(node.sh("busybox wget -Y off -qO- http://127.0.0.1:10248/healthz"), "ok");
    let addresses = pods_wait_for_the_cloud_controller_and_get_its_addresses(&node);
    let running = node.find_pod("first");

    the_file_and_then_its_drop_ins_take_effect(&node);
    an_invalid_change_is_explained_and_changes_nothing(&node);
    the_static_pod_folder_can_move(&node);

    assert_eq!(node.get(NODE)["status"]["addresses"], addresses);
    assert_eq!(node.find_pod("first"), running);
}

/// The test does what a cloud controller does.
fn pods_wait_for_the_cloud_controller_and_get_its_addresses(node: &Node) -> Value {
    let registered = node.get(NODE);
    let own = &registered["status"]["addresses"][0]["address"];
    assert_eq!(registered["spec"]["providerID"], "test://1");
    assert_eq!(registered["metadata"]["annotations"]["alpha.kubernetes.io/provided-node-ip"], *own);
    node.create(PODS, &pod("first", json!({"containers": [idle("true")]})));
    let refusal = || condition(&node.find_pod("first")["status"], "PodScheduled")["message"].to_string();
    eventually(refusal, |message| message.contains("taint"));
    assert_mentions(&registered["spec"]["taints"].to_string(), &["node.cloudprovider.kubernetes.io/uninitialized"]);

    node.patch(NODE, &json!({"spec": {"taints": null}}));
    node.ready_pod("first", |_| true);
    let addresses = json!([{"type": "InternalIP", "address": own}, {"type": "ExternalIP", "address": "2001:db8::1"}]);
    node.patch(&format!("{NODE}/status"), &json!({"status": {"addresses": addresses}}));
    node.ready_pod("first", |pod| pod["status"]["hostIPs"] == json!([{"ip": own}, {"ip": "2001:db8::1"}]));
    addresses
}

#[track_caller]
fn takes_pods(node: &Node, count: &str) -> Value {
    eventually(|| node.get(NODE)["status"].take(), |status| status["allocatable"]["pods"] == count)
}

fn in_force(node: &Node) -> Value {
    node.get(&format!("{NODE}/proxy/configz"))["kubeletconfig"].take()
}

fn the_file_and_then_its_drop_ins_take_effect(node: &Node) {
    let file = node.folder().join("node-1/kubelet.json");
    let mut settings: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
    settings["maxPods"] = 77.into();
    fs::write(file.with_extension("draft"), settings.to_string()).unwrap();
    fs::rename(file.with_extension("draft"), &file).unwrap();
    let before = takes_pods(node, "77");

    node.configure_by_example("10-reserve.conf");
    let after = takes_pods(node, "60");
    assert_ne!(after["allocatable"]["memory"], before["allocatable"]["memory"]);
    node.event("node-1", "KubeletConfigChanged", "kubeReserved");

    node.configure("20-dns", json!({"clusterDNS": ["10.9.9.9"], "clusterDomain": "file.test", "port": 10999}));
    node.event("node-1", "KubeletRestartRequired", "port");
    node.run("second", json!({"containers": [idle("true")]}));
    assert_mentions(&node.exec_in("second", "/busybox cat /etc/resolv.conf"), &["10.9.9.9", "svc.flag.test"]);
}

fn an_invalid_change_is_explained_and_changes_nothing(node: &Node) {
    let good = in_force(node);
    for (text, why) in [
        ("maxPods: 5\npodPidsLimit: many\n", "30-bad.conf: line 2: podPidsLimit"),
        ("maxPods: 5\nkubeReserved: {cpu: '9000'}\n", "more cpu is set aside"),
        ("maxPods: 5\ncpuManagerPolicy: static\nreservedSystemCPUs: '9000'\n", "the machine's CPUs are"),
    ] {
        fs::write(node.shared("30-bad.conf"), text).unwrap();
        node.event("node-1", "InvalidKubeletConfig", why);
        assert_eq!(in_force(node), good);
    }
    fs::remove_file(node.shared("30-bad.conf")).unwrap();
    fs::remove_file(node.shared("10-reserve.conf")).unwrap();
    takes_pods(node, "77");
}

fn the_static_pod_folder_can_move(node: &Node) {
    fs::create_dir(node.shared("pods")).unwrap();
    fs::write(node.shared("pods/a.json"), pod("moved", json!({"containers": [idle("true")]})).to_string()).unwrap();
    node.configure("40-pods", json!({"staticPodPath": "pods"}));
    node.ready_pod("moved-node-1", |_| true);
}
