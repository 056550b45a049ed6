//! A runtime or a file system that hangs for one pod, and runtimes other than containerd.

use keelson_cri::v1::{self, security_profile::ProfileType};
use serde_json::{Value, json};

use super::assert_no_trace;
use super::node::{NODE, Node, condition, mounting};
use super::relay::{Guise, Relay};
use crate::fixture::eventually;
use crate::pods::{PODS, idle, main_status};

fn once() -> Value {
    json!({"restartPolicy": "Never", "containers": [idle("true")]})
}

fn container_id(pod: &Value) -> &str {
    main_status(pod)["containerID"].as_str().unwrap().rsplit('/').next().unwrap()
}

fn kill(node: &Node, pod: &Value) {
    node.sh(&format!("ctr -n k8s.io tasks kill -s KILL {}", container_id(pod)));
}

#[track_caller]
fn assert_killed(node: &Node, name: &str) {
    assert_eq!(node.reaches(name, "Failed")["containerStatuses"][0]["state"]["terminated"]["exitCode"], 137);
}

#[test]
fn whatever_hangs_for_one_pod_holds_up_no_other_and_no_deletion() {
    let node = Node::up(&[]);
    node.configure("lease", json!({"nodeLeaseDurationSeconds": 4}));
    let relay = Relay::insert(&node);
    // A file system whose server never answers.
    node.sh("set -e; mkdir /run/hung; exec 9<>/dev/fuse
        mount -i -t fuse -o fd=9,rootmode=40000,user_id=0,group_id=0 hung /run/hung; sleep 3600 >/dev/null 2>&1 &");
    let (ready, unseen) = (node.condition("Ready", "True"), node.run("unseen", once()));
    relay.hold("ContainerStatus", container_id(&unseen));
    kill(&node, &unseen);

    relay.hold("RunPodSandbox", "no-sandbox");
    let stuck = [
        node.place("no-sandbox", once()),
        // With no type to check, it is containerd that first looks at the path.
        node.place("no-container", mounting(idle("true"), "/run/hung/a", "")),
    ];
    let no_volume = node.place("no-volume", mounting(idle("true"), "/run/hung/b", "Directory"));
    eventually(|| relay.seen::<()>("RunPodSandbox", "no-sandbox"), Option::is_some);
    eventually(|| relay.seen::<()>("CreateContainer", "no-container"), Option::is_some);
    stuck.iter().for_each(|pod| delete(&node, pod));
    other_pods_and_the_heartbeat_go_on(&node, "before");
    stuck.iter().for_each(|pod| assert_gone(&node, pod));

    node.restart("kubelet");
    other_pods_and_the_heartbeat_go_on(&node, "after");
    assert_eq!(node.find_pod("no-volume")["status"]["phase"], "Pending");
    delete(&node, &no_volume);
    assert_gone(&node, &no_volume);
    assert_eq!(condition(&node.get(NODE)["status"], "Ready")["lastTransitionTime"], ready["lastTransitionTime"]);

    assert_eq!(node.find_pod("unseen")["status"]["phase"], "Running");
    relay.release();
    assert_killed(&node, "unseen");

    another_runtime_is_told_the_whole_pod_and_its_exits_are_seen(&node, &relay);
    connections_to_the_api_that_go_silent_are_replaced(&node);
}

fn connections_to_the_api_that_go_silent_are_replaced(node: &Node) {
    let sockets = node.sh("ss -Htnp state established");
    let kubelet = node.sh("ss -Htlnp sport = :10250 | grep -o 'pid=[0-9]*,'");
    let of_kubelet = sockets.lines().filter(|socket| socket.contains(kubelet.trim()));
    let ports: Vec<_> =
        of_kubelet.map(|socket| socket.split_whitespace().nth(2).unwrap().rsplit(':').next().unwrap()).collect();
    let chain = format!("type filter hook input priority 0; tcp dport {{ {} }} drop;", ports.join(","));
    node.sh(&format!("nft 'table ip silence {{ chain arrivals {{ {chain} }}; }}'"));
    node.run("unheard", once());
    let before = lease(node);
    eventually(|| lease(node), |lease| *lease != before);
}

fn lease(node: &Node) -> Value {
    node.get("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/node-1")["spec"].take()
}

fn delete(node: &Node, pod: &Value) {
    node.delete(&format!("{PODS}/{}", pod["metadata"]["name"].as_str().unwrap()));
}

#[track_caller]
fn assert_gone(node: &Node, pod: &Value) {
    eventually(|| node.find_pod(pod["metadata"]["name"].as_str().unwrap()), Value::is_null);
    assert_no_trace(node, pod["metadata"]["uid"].as_str().unwrap());
}

fn other_pods_and_the_heartbeat_go_on(node: &Node, name: &str) {
    let (before, pod) = (lease(node), node.run(name, once()));
    kill(node, &pod);
    assert_killed(node, name);
    delete(node, &pod);
    assert_gone(node, &pod);
    eventually(|| lease(node), |lease| *lease != before);
}

fn another_runtime_is_told_the_whole_pod_and_its_exits_are_seen(node: &Node, relay: &Relay) {
    for (name, guise) in [("listed", Guise::WithoutEvents), ("streamed", Guise::WithEvents)] {
        relay.pose_as(guise);
        node.restart("kubelet");
        let pod = node.run(name, once());
        assert!(main_status(&pod)["containerID"].as_str().unwrap().starts_with("other://"));
        if guise == Guise::WithEvents {
            relay.hold("ListContainers", "");
        }
        kill(node, &pod);
        assert_killed(node, name);
        relay.release();
    }
    what_only_a_runtime_can_enforce_is_passed_on(node, relay);
}

fn what_only_a_runtime_can_enforce_is_passed_on(node: &Node, relay: &Relay) {
    let class = json!({"metadata": {"name": "heavy"}, "handler": "runc", "overhead": {"podFixed": {"memory": "8Mi"}}});
    node.create("/apis/node.k8s.io/v1/runtimeclasses", &class);
    let mut spec = mounting(idle("true"), "/var/log", "Directory");
    spec["runtimeClassName"] = "heavy".into();
    spec["securityContext"] =
        json!({"seLinuxOptions": {"level": "s0:c1,c2"}, "appArmorProfile": {"type": "Unconfined"}});
    spec["containers"][0]["resources"] = json!({"limits": {"memory": "64Mi"}});
    spec["containers"][0]["volumeMounts"] =
        json!([{"name": "v", "mountPath": "/v", "readOnly": true, "recursiveReadOnly": "Enabled"}]);
    let pod = node.place("confined", spec);
    let uid = pod["metadata"]["uid"].as_str().unwrap();

    let request =
        eventually(|| relay.seen::<v1::CreateContainerRequest>("CreateContainer", uid), Option::is_some).unwrap();
    let (container, sandbox) = (request.config.unwrap(), request.sandbox_config.unwrap().linux.unwrap());
    let security = container.linux.unwrap().security_context.unwrap();
    assert_eq!(security.apparmor.unwrap().profile_type(), ProfileType::Unconfined);
    for options in [security.selinux_options, sandbox.security_context.unwrap().selinux_options] {
        assert_eq!(options.unwrap().level, "s0:c1,c2");
    }
    assert!(container.mounts.iter().any(|it| it.container_path == "/v" && it.readonly && it.recursive_read_only));
    assert_eq!([sandbox.resources, sandbox.overhead].map(|it| it.unwrap().memory_limit_in_bytes), [64 << 20, 8 << 20]);
    assert_eq!(main_status(&node.ready_pod("confined", |_| true))["volumeMounts"][0]["recursiveReadOnly"], "Enabled");
}
