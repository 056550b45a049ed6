//! The kubelet against a real runtime, in the situations that its planner's tests can only imagine.

mod features;
pub(crate) mod node;
mod pressure;
pub(crate) mod relay;
mod reload;
mod runtimes;
mod shutdown;

use std::fs;

use serde_json::{Value, json};

use self::node::Node;
use crate::fixture::{Cluster, KEELSON, assert_mentions, eventually};
use crate::pods::{PODS, container, idle, main_status, pod};

/// The cases share one node.
#[test]
fn pods_are_run_kept_and_removed_whatever_befalls_them() {
    let cluster = Node::up(&[]);
    features::mounts_probes_and_old_clients_work_as_upstreams_do(&cluster);
    a_static_pod_follows_its_manifest_and_not_its_mirror(&cluster);
    a_pod_survives_its_kubelet_and_its_sandbox_and_then_leaves_nothing(&cluster);
    a_pod_that_is_stuck_can_be_deleted(&cluster);
    a_standalone_kubelet_runs_its_manifests(&cluster);
}

fn delete(cluster: &Cluster, name: &str) {
    cluster.delete(&format!("{PODS}/{name}"));
}

fn on_node(cluster: &Cluster, script: &str) -> String {
    cluster.on("node-1", script)
}

fn ids_in_runtime(uid: &str, kind: &str) -> String {
    format!(
        r#"ctr -n k8s.io containers ls -q 'labels."io.kubernetes.pod.uid"=={uid},labels."io.cri-containerd.kind"=={kind}'"#
    )
}

#[track_caller]
fn assert_no_trace(cluster: &Cluster, uid: &str) {
    let places = format!(
        "/var/lib/kubelet/pods /var/log/pods /sys/fs/cgroup/*/keelson-{0} /sys/fs/cgroup/keelson-{0}",
        cluster.name
    );
    let script = format!(
        "find {places} -name '*{uid}*' 2>/dev/null; grep {uid} /proc/self/mountinfo; {}",
        ids_in_runtime(uid, "sandbox")
    );
    eventually(|| on_node(cluster, &script), String::is_empty);
}

fn a_static_pod_follows_its_manifest_and_not_its_mirror(cluster: &Cluster) {
    let manifest = cluster.folder().join("node-1/manifests/web.json");
    let write = |first| fs::write(&manifest, pod("web", json!({"containers": [idle(first)]})).to_string()).unwrap();
    write("true");
    let first = cluster.ready_pod("web-node-1", |_| true);

    delete(cluster, "web-node-1");
    let mirrored = cluster.ready_pod("web-node-1", |pod| pod["metadata"]["uid"] != first["metadata"]["uid"]);
    assert_eq!(main_status(&mirrored), main_status(&first));

    fs::write(&manifest, "spec: [").unwrap();
    eventually(|| cluster.succeeds(&["logs", "kubelet"]), |log| log.contains("web.json"));
    assert_eq!(main_status(&cluster.find_pod("web-node-1")), main_status(&first));

    write("echo edited");
    let edited = cluster.ready_pod("web-node-1", |pod| pod["spec"] != first["spec"]);
    fs::remove_file(&manifest).unwrap();
    eventually(|| cluster.find_pod("web-node-1"), Value::is_null);
    for pod in [first, edited] {
        assert_no_trace(cluster, pod["metadata"]["annotations"]["kubernetes.io/config.hash"].as_str().unwrap());
    }
}

fn a_standalone_kubelet_runs_its_manifests(cluster: &Cluster) {
    cluster.succeeds(&["stop", "kubelet"]);
    let node = cluster.folder().join("node-1");
    let server = container("main", "echo alone >/index.html; exec /busybox httpd -f -p 127.0.0.1:8099 -h /");
    let spec = json!({"hostNetwork": true, "containers": [server]});
    fs::write(node.join("manifests/web.json"), pod("web", spec).to_string()).unwrap();
    // The swap and the disk are the whole machine's.
    let lenient = "--fail-swap-on=false --eviction-hard='memory.available<100Mi'";
    let endpoint = "--container-runtime-endpoint=unix:///run/containerd/containerd.sock";
    let own =
        format!("--cgroup-root=/keelson-{}/node-1 --pod-manifest-path={}/manifests", cluster.name, node.display());
    on_node(cluster, &format!("{KEELSON} kubelet {endpoint} {own} {lenient} >/var/log/alone 2>&1 &"));
    let answer = "busybox wget -Y off -qO- http://127.0.0.1:8099/ || cat /var/log/alone";
    eventually(|| on_node(cluster, answer), |answer| answer == "alone\n");
}

fn a_pod_survives_its_kubelet_and_its_sandbox_and_then_leaves_nothing(cluster: &Cluster) {
    let mut main = idle("true");
    // It cannot pass a second time, so its first run must not be given up on.
    main["startupProbe"] = json!({"exec": {"command": ["/busybox", "mkdir", "/only-once"]}, "timeoutSeconds": 60});
    cluster.create(PODS, &pod("p", json!({"initContainers": [container("init", "true")], "containers": [main]})));
    let started = cluster.ready_pod("p", |_| true);
    let uid = started["metadata"]["uid"].as_str().unwrap();
    let steps = ["volumes", "sandbox", "network", "pull init", "create main", "start main", "startup main", "reported"];
    let trace = eventually(|| cluster.succeeds(&["trace", "pod", "p"]), |trace| trace.contains("reported"));
    assert_mentions(&trace, &steps);

    let orphan = cluster.run_pod("orphan", json!({"containers": [idle("true")]}));
    cluster.succeeds(&["stop", "kubelet"]);
    delete(cluster, "orphan?gracePeriodSeconds=0");
    cluster.patch(node::NODE, &json!({"metadata": {"labels": {"kubernetes.io/os": null}}}));
    cluster.create(PODS, &pod("witness", json!({"containers": [idle("true")]})));
    cluster.succeeds(&["start", "kubelet"]);
    cluster.ready_pod("witness", |_| true);
    assert_eq!(cluster.find_pod("p"), started, "not even the resource version may change");
    assert_no_trace(cluster, orphan["metadata"]["uid"].as_str().unwrap());
    eventually(|| cluster.get(node::NODE)["metadata"]["labels"].take(), |labels| labels["kubernetes.io/os"] == "linux");

    on_node(cluster, &format!("ctr -n k8s.io tasks kill -s KILL $({})", ids_in_runtime(uid, "sandbox")));
    let again = cluster.ready_pod("p", |pod| main_status(pod)["restartCount"] == 1);
    assert_eq!(again["status"]["initContainerStatuses"][0]["restartCount"], 1);

    delete(cluster, "p");
    eventually(|| cluster.find_pod("p"), Value::is_null);
    assert_no_trace(cluster, uid);
}

fn a_pod_that_is_stuck_can_be_deleted(cluster: &Cluster) {
    // A registry that takes the connection and never answers.
    on_node(cluster, "busybox nc -l -p 5999 -e sleep 3600 >/dev/null 2>&1 &");
    let (mut mounting, mut pulling) = (idle("true"), idle("true"));
    mounting["volumeMounts"] = json!([{"name": "v", "mountPath": "/v"}]);
    (pulling["image"], pulling["imagePullPolicy"]) = ("127.0.0.1:5999/never:1".into(), "Always".into());
    let volumes = json!([{"name": "v", "configMap": {"name": "absent"}}]);
    for (name, spec, event) in [
        ("mounting", json!({"containers": [mounting], "volumes": volumes}), "FailedMount"),
        ("pulling", json!({"containers": [pulling]}), "Pulling"),
    ] {
        let created = cluster.create(PODS, &pod(name, spec));
        let events =
            format!("/api/v1/namespaces/default/events?fieldSelector=involvedObject.name={name},reason={event}");
        eventually(|| cluster.get(&events), |events| !events["items"][0].is_null());
        delete(cluster, name);
        eventually(|| cluster.find_pod(name), Value::is_null);
        assert_no_trace(cluster, created["metadata"]["uid"].as_str().unwrap());
    }
}
