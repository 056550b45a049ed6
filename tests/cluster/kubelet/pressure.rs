//! Storage limits, image collection and eviction. A threshold is crossed by moving it, which spares the machine.

use std::path::Path;

use serde_json::{Value, json};

use super::assert_no_trace;
use super::node::{Node, condition};
use crate::fixture::{assert_mentions, eventually};
use crate::image::Image;
use crate::pods::{BUSYBOX, container, idle, main_status};

const SPARE: &str = "localhost/keelson/spare:1";
const JOB: &str = "localhost/keelson/job:1";

#[test]
fn a_node_that_runs_short_sheds_images_dead_containers_and_pods() {
    let node = Node::up(&[]);
    let settings = node.folder().join("node-1/containerd.toml");
    node.sh(&format!("sed -i '/^sandbox_image/i stats_collect_period = 1' {}", settings.display()));
    node.restart("containerd");
    let keeper = node.run_static("keeper", json!({"containers": [idle("true")]}));
    let busybox = node.sh("command -v busybox");
    for (name, program) in [(SPARE, "/spare/busybox"), (JOB, "/job/busybox")] {
        node.load(&Image::of_program(name, Path::new(busybox.trim()), &[program]));
    }
    let mut task = container("main", "echo done");
    task["image"] = JOB.into();
    let job = node.place("job", json!({"restartPolicy": "Never", "containers": [task]}));

    a_pod_over_a_storage_limit_is_evicted(&node);
    let finished = node.reaches("job", "Succeeded");

    node.configure("images", json!({"imageGCHighThresholdPercent": 1, "imageGCLowThresholdPercent": 0}));
    assert_mentions(&images_without(&node, SPARE), &[JOB]);
    node.configure("images", json!({}));

    each_hard_threshold_evicts_and_raises_its_condition(&node);
    assert_mentions(&images_without(&node, JOB), &[BUSYBOX, "keelson/sandbox"]);
    assert_no_trace(&node, job["metadata"]["uid"].as_str().unwrap());
    assert_eq!(node.find_pod("job")["status"], finished);
    assert_eq!(main_status(&node.find_pod("keeper-node-1")), main_status(&keeper));
}

#[track_caller]
fn images_without(node: &Node, image: &str) -> String {
    eventually(|| node.sh("ctr -n k8s.io images ls -q"), |images| !images.contains(image))
}

#[track_caller]
fn assert_evicted(node: &Node, name: &str, why: &str) {
    let status = node.reaches(name, "Failed");
    assert_eq!(status["reason"], "Evicted");
    assert_eq!(condition(&status, "DisruptionTarget")["reason"], "TerminationByKubelet");
    assert_mentions(status["message"].as_str().unwrap(), &[why]);
}

fn a_pod_over_a_storage_limit_is_evicted(node: &Node) {
    let limited = |script: &str, name: &str, limit: &str| -> Value {
        let mut container = idle(script);
        (container["name"], container["resources"]) = (name.into(), json!({"limits": {"ephemeral-storage": limit}}));
        container
    };
    let fill = |path: &str| format!("/busybox head -c 2000000 /dev/zero >{path}");
    let mut in_volume = idle(&fill("/v/file"));
    in_volume["volumeMounts"] = json!([{"name": "v", "mountPath": "/v"}]);
    let volumes = json!([{"name": "v", "emptyDir": {"sizeLimit": "1Mi"}}]);
    let chatty = [limited("/busybox seq 40000", "main", "1Mi"), limited("true", "quiet", "100Mi")];
    let cases = [
        ("volume", json!({"containers": [in_volume], "volumes": volumes}), "Usage of EmptyDir volume \"v\" exceeds"),
        ("layer", json!({"containers": [limited(&fill("/file"), "main", "1Mi")]}), "total limit of containers 1Mi"),
        ("logs", json!({"containers": chatty}), "Container main exceeded its local ephemeral storage limit"),
    ];
    for (name, spec, _) in &cases {
        node.place(name, spec.clone());
    }
    for (name, _, why) in cases {
        assert_evicted(node, name, why);
    }
}

fn each_hard_threshold_evicts_and_raises_its_condition(node: &Node) {
    for (signal, resource, condition) in [
        ("memory.available", "memory", "MemoryPressure"),
        ("nodefs.available", "ephemeral-storage", "DiskPressure"),
        ("imagefs.inodesFree", "inodes", "DiskPressure"),
        ("pid.available", "pids", "PIDPressure"),
    ] {
        node.run(resource, json!({"containers": [idle("true")]}));
        node.configure("eviction", json!({"evictionHard": {signal: "99.9999%"}}));
        assert_evicted(node, resource, &format!("The node was low on resource: {resource}."));
        node.condition(condition, "True");
        let late = format!("late-{resource}");
        node.place(&late, json!({"containers": [idle("true")]}));
        assert_mentions(&node.reaches(&late, "Failed").to_string(), &["Evicted", condition]);
        node.configure("eviction", json!({}));
        node.condition(condition, "False");
    }
}
