//! From `up` to `down`.

use std::process::Command;

use crate::fixture::{Cluster, assert_mentions, eventually, success};

/// What a cluster must leave as it is.
fn the_machines_network() -> String {
    let script =
        "ip -br link; ip route; ip -6 route; nft -s list ruleset; cat /proc/sys/net/ipv4/ip_forward; ls /sys/fs/bpf";
    success(Command::new("sh").args(["-c", script]))
}

#[test]
fn the_demo_answers_through_each_dataplane_and_down_leaves_nothing() {
    for mode in ["ebpf", "iptables", "nftables"] {
        let before = the_machines_network();
        let cluster = Cluster::up(&["--proxy-mode", mode]);
        assert_mentions(
            &cluster.succeeds(&["demo"]),
            &[&format!("through the {mode} dataplane"), "Hello from pod demo-"],
        );
        assert_eq!(the_machines_network(), before);
        cluster.succeeds(&["down"]);
        cluster.assert_gone();
        cluster.succeeds(&["down"]);
    }
}

#[test]
fn the_demo_answers_with_the_standard_cni_plugins_and_crun() {
    let cluster = Cluster::up(&["--nodes", "1", "--cni", "/usr/lib/cni", "--runtime", "crun"]);
    assert_mentions(&cluster.succeeds(&["demo"]), &["Hello from pod demo-"]);
    assert_mentions(&cluster.succeeds(&["exec", "node-1", "--", "ip", "-br", "link"]), &["veth"]);
    assert_mentions(&cluster.on("node-1", "crun --root /run/containerd/runc/k8s.io list"), &["running"]);
}

#[test]
fn pods_have_names_and_both_families_across_nodes_and_no_way_out() {
    let cluster = Cluster::up(&["--ip-family", "dual"]);
    cluster.succeeds(&["demo"]);
    let on = |host, words: &[&str]| cluster.succeeds(&[&["exec", host, "--"], words].concat());
    for pod in cluster.get("/api/v1/namespaces/default/pods")["items"].as_array().unwrap() {
        let [v4, v6] = [0, 1].map(|family| pod["status"]["podIPs"][family]["ip"].as_str().unwrap());
        for url in [format!("http://{v4}:8080/"), format!("http://[{v6}]:8080/")] {
            for host in ["node-1", "node-2", "outside"] {
                let answer = on(host, &["busybox", "wget", "-Y", "off", "-qO-", &url]);
                assert_mentions(&answer, &[pod["metadata"]["name"].as_str().unwrap()]);
            }
        }
    }
    let service = cluster.get("/api/v1/namespaces/default/services/demo");
    let found = on("outside", &["busybox", "nslookup", "-type=a", "demo.default.svc.cluster.local", "10.99.0.1"]);
    assert_mentions(&found, &[service["spec"]["clusterIP"].as_str().unwrap()]);
    assert_mentions(
        &cluster.fails(&["exec", "control-plane", "--", "ip", "route", "get", "192.0.2.1"]),
        &["unreachable"],
    );
}

#[test]
fn a_command_runs_as_a_process_of_its_host() {
    let cluster = Cluster::up(&["--nodes", "1"]);
    assert_eq!(cluster.succeeds(&["exec", "node-1", "--", "uname", "-n"]), "node-1\n");
    assert_eq!(cluster.command(&["exec", "outside", "--", "sh", "-c", "exit 7"]).status().unwrap().code(), Some(7));
    assert_mentions(&cluster.fails(&["exec", "node-2", "--", "true"]), &["no node-2"]);
    assert_mentions(&cluster.fails(&["exec", "node-1", "--", "no-such-program"]), &["no-such-program", "node-1"]);
}

#[test]
fn every_component_can_be_killed_and_started_under_running_pods() {
    let cluster = Cluster::up(&["--nodes", "1"]);
    cluster.succeeds(&["demo"]);
    let containers = || {
        let pods = cluster.get("/api/v1/namespaces/default/pods");
        pods["items"]
            .as_array()
            .unwrap()
            .iter()
            .map(|pod| pod["status"]["containerStatuses"][0]["containerID"].clone())
            .collect::<Vec<_>>()
    };
    let before = containers();
    for component in ["apiserver", "controllers", "scheduler", "dns", "containerd", "network", "kubelet", "proxy"] {
        cluster.succeeds(&["stop", component]);
        let status = cluster.fails(&["status"]);
        assert!(status.lines().any(|line| line.contains(component) && line.ends_with("stopped")), "{status}");
        cluster.succeeds(&["start", component]);
    }
    eventually(|| cluster.command(&["demo"]).output().unwrap(), |demo| demo.status.success());
    cluster.succeeds(&["status"]);
    assert_eq!(containers(), before);
    eventually(|| cluster.succeeds(&["logs", "containerd"]), |log| log.matches("successfully booted").count() == 2);
    assert_mentions(&cluster.fails(&["stop", "kubelet", "--node", "outside"]), &["--node node-1"]);
}
