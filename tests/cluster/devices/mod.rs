//! Devices from a real plugin, exclusive CPUs, and the pod resources API that tells of both.

mod plugin;

use std::time::Duration;

use keelson_plugins::CpuSet;
use keelson_plugins::rpc::{Call, Peer};
use keelson_plugins::wire::pod_resources::{ContainerResources, Get, GetAllocatableResources, List};
use serde_json::{Value, json};

use self::plugin::{RESOURCE, Widgets};
use crate::api::example;
use crate::fixture::{Cluster, assert_mentions, eventually};
use crate::plugin_host::NODE;
use crate::pods::{PODS, container, idle, main_status, pod};

#[test]
fn devices_and_cpus_are_assigned_kept_across_a_restart_and_given_back() {
    let (cluster, widgets) = (Cluster::with_busybox(&["--nodes", "1"]), Widgets::default());
    cluster.run_pod("shared", json!({"containers": [idle("true")]}));
    let all = cpus_of(&cluster, "shared");
    let mut settings = example("static-cpus.yaml").remove(0);
    settings["pluginRequestTimeout"] = "1s".into();
    cluster.restart_kubelet_with(&settings);
    let served = widgets.clone();
    let plugin = cluster.plug_in(|| served.serve());

    only_healthy_devices_are_offered_and_the_preferred_one_is_given(&cluster, &widgets);
    a_plugin_that_hangs_fails_only_its_own_pod(&cluster);
    let own = a_whole_cpu_leaves_the_shared_pool(&cluster, &all);
    a_new_kubelet_keeps_what_was_assigned(&cluster, &widgets, own);

    cluster.delete(&format!("{PODS}/pinned"));
    eventually(|| cpus_of(&cluster, "shared"), |cpus| *cpus == all);
    drop(plugin);
    await_offer(&cluster, ["4", "0"]);
    assert_eq!(widget_of(&cluster, "widget-user"), "c");
}

/// Waits for the capacity and the allocatable.
#[track_caller]
fn await_offer(cluster: &Cluster, expected: [&str; 2]) {
    let offer = || {
        let node = cluster.get(NODE);
        ["capacity", "allocatable"].map(|list| node["status"][list][RESOURCE].clone())
    };
    eventually(offer, |offer| *offer == expected);
}

fn asking(mut container: Value, count: u32) -> Value {
    container["resources"] = json!({"limits": {RESOURCE: count}});
    container
}

/// The one that the container is told of, and can read from.
fn widget_of(cluster: &Cluster, pod: &str) -> String {
    cluster.exec_in(pod, "/busybox head -c 1 /dev/widget-$WIDGET >/dev/null && echo -n $WIDGET")
}

fn cpus_of(cluster: &Cluster, pod: &str) -> CpuSet {
    cluster.exec_in(pod, "/busybox awk '/Cpus_allowed_list/ {print $2}' /proc/1/status").parse().unwrap()
}

fn ask<C: Call>(cluster: &Cluster, request: C) -> C::Answer {
    let socket = cluster.folder().join("node-1/var-lib/kubelet/pod-resources/kubelet.sock");
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { Peer::new(&socket, Duration::from_secs(60)).unwrap().call(request).await.unwrap() })
}

fn reported(cluster: &Cluster, pod: &str) -> ContainerResources {
    ask(cluster, Get { pod_name: pod.into(), pod_namespace: "default".into() }).pod.unwrap().containers.remove(0)
}

fn only_healthy_devices_are_offered_and_the_preferred_one_is_given(cluster: &Cluster, widgets: &Widgets) {
    await_offer(cluster, ["4", "4"]);
    widgets.broken.send_replace("d");
    await_offer(cluster, ["4", "3"]);
    cluster.apply_example("device-pod.yaml");
    cluster.ready_pod("widget-user", |_| true);
    assert_eq!(widget_of(cluster, "widget-user"), "c");
    assert_eq!(*widgets.prepared.lock(), ["c"]);
    assert_eq!(ask(cluster, GetAllocatableResources {}).devices.len(), 3);
}

fn a_plugin_that_hangs_fails_only_its_own_pod(cluster: &Cluster) {
    cluster.apply(&pod("greedy", json!({"containers": [asking(idle("true"), 2)]})));
    let failed = eventually(|| cluster.find_pod("greedy")["status"].take(), |status| status["phase"] == "Failed");
    assert_eq!(failed["reason"], "UnexpectedAdmissionError");
    assert_mentions(failed["message"].as_str().unwrap(), &[RESOURCE, "Allocate failed", "no answer within 1s"]);
}

fn a_whole_cpu_leaves_the_shared_pool(cluster: &Cluster, all: &CpuSet) -> CpuSet {
    cluster.apply_example("pinned-pod.yaml");
    cluster.ready_pod("pinned", |_| true);
    let own = cpus_of(cluster, "pinned");
    assert!(own.0.len() == 1 && !own.0.contains(&0), "{own}");
    eventually(|| cpus_of(cluster, "shared"), |cpus| cpus.0 == &all.0 - &own.0);
    let allocatable = &cluster.get(NODE)["status"]["allocatable"];
    assert_eq!(allocatable["cpu"], ask(cluster, GetAllocatableResources {}).cpu_ids.len().to_string());

    let half = json!({"cpu": "500m", "memory": "64Mi"});
    let resize = json!({"spec": {"containers": [{"name": "main", "resources": {"limits": half, "requests": half}}]}});
    let request = http::Request::patch(format!("{PODS}/pinned/resize"));
    cluster.request(crate::api::with_body(request, "application/strategic-merge-patch+json", &resize));
    eventually(|| cluster.find_pod("pinned")["status"]["conditions"].to_string(), |it| it.contains("Infeasible"));
    own
}

fn a_new_kubelet_keeps_what_was_assigned(cluster: &Cluster, widgets: &Widgets, own: CpuSet) {
    cluster.succeeds(&["stop", "kubelet"]);
    let id =
        main_status(&cluster.find_pod("widget-user"))["containerID"].as_str().unwrap().replace("containerd://", "");
    cluster.on("node-1", &format!("ctr -n k8s.io tasks kill -s KILL {id}"));
    let (init, main) = (asking(container("init", "true"), 1), asking(idle("true"), 1));
    cluster.apply(&pod("later", json!({"initContainers": [init], "containers": [main]})));
    cluster.succeeds(&["start", "kubelet"]);
    cluster.ready_pod("widget-user", |pod| main_status(pod)["restartCount"] == 1);
    cluster.ready_pod("later", |_| true);

    assert_eq!([widget_of(cluster, "widget-user"), widget_of(cluster, "later")], ["c", "b"]);
    let mut prepared = widgets.prepared.lock().clone();
    prepared.sort();
    assert_eq!(prepared, ["b", "b", "c", "c"], "the init container hands its widget on");
    assert_eq!(cpus_of(cluster, "pinned"), own);
    assert!(cpus_of(cluster, "later").0.is_disjoint(&own.0));
    assert_eq!(reported(cluster, "widget-user").devices[0].device_ids, ["c"]);
    assert_eq!(reported(cluster, "pinned").cpu_ids, Vec::from_iter(own.0.into_iter().map(i64::from)));
    assert_eq!(ask(cluster, List {}).pods.len(), 4);
}
