//! Devices from a real plugin, exclusive CPUs, and the pod resources API that tells of both.

mod gadgets;
mod plugin;

use std::time::Duration;

use keelson_cri::v1::CreateContainerRequest;
use keelson_plugins::CpuSet;
use keelson_plugins::rpc::{Call, Peer};
use keelson_plugins::wire::pod_resources::{ContainerResources, Get, GetAllocatableResources, List};
use serde_json::{Value, json};

use self::gadgets::{GADGET, Gadgets};
use self::plugin::{RESOURCE, Widgets};
use crate::api::example;
use crate::fixture::{Cluster, assert_mentions, eventually};
use crate::kubelet::node::Node;
use crate::kubelet::relay::Relay;
use crate::plugin_host::{CALL_LIMIT, NODE, Plugin};
use crate::pods::{PODS, container, idle, main_status, pod};

#[test]
fn devices_and_cpus_are_assigned_kept_across_a_restart_and_given_back() {
    let (cluster, widgets) = (Node::up(&[]), Widgets::default());
    cluster.run_pod("shared", json!({"containers": [idle("true")]}));
    let all = cpus_of(&cluster, "shared");
    let mut settings = example("static-cpus.yaml").remove(0);
    settings["pluginRequestTimeout"] = CALL_LIMIT.into();
    cluster.configure("plugins", settings);
    let relay = Relay::insert(&cluster);
    let served = widgets.clone();
    let plugin = cluster.plug_in(|| served.serve());
    let gadgets = Gadgets::default();
    let found = plug_in(&cluster, &gadgets);
    await_offer(&cluster, GADGET, ["1", "1"]);

    only_healthy_devices_are_offered_and_the_preferred_one_is_given(&cluster, &widgets);
    a_plugin_that_hangs_or_has_too_few_fails_only_its_own_pod(&cluster, &relay);
    let own = a_whole_cpu_leaves_the_shared_pool(&cluster, &all);
    a_new_kubelet_keeps_what_was_assigned(&cluster, &widgets, own);
    all_of_an_allocation_reaches_the_container(&cluster, &relay);
    drop(found);
    let _found = after_a_reboot_a_container_waits_for_its_plugin(&cluster, &gadgets);
    cluster.on("node-1", &format!("rm {}", gadgets::SOCKET));
    await_offer(&cluster, GADGET, ["1", "0"]);

    cluster.delete(&format!("{PODS}/pinned"));
    eventually(|| cpus_of(&cluster, "shared"), |cpus| *cpus == all);
    drop(plugin);
    await_offer(&cluster, RESOURCE, ["4", "0"]);
    assert_eq!(widget_of(&cluster, "widget-user"), "c");
}

fn plug_in(cluster: &Cluster, gadgets: &Gadgets) -> Plugin {
    let gadgets = gadgets.clone();
    cluster.plug_in(|| gadgets.serve())
}

/// Waits for the capacity and the allocatable.
#[track_caller]
fn await_offer(cluster: &Cluster, resource: &str, expected: [&str; 2]) {
    let offer = || {
        let node = cluster.get(NODE);
        ["capacity", "allocatable"].map(|list| node["status"][list][resource].clone())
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

fn kill(cluster: &Cluster, pod: &str) {
    let id = main_status(&cluster.find_pod(pod))["containerID"].as_str().unwrap().replace("containerd://", "");
    cluster.on("node-1", &format!("ctr -n k8s.io tasks kill -s KILL {id}"));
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
    await_offer(cluster, RESOURCE, ["4", "4"]);
    widgets.broken.send_replace("d");
    await_offer(cluster, RESOURCE, ["4", "3"]);
    cluster.apply_example("device-pod.yaml");
    cluster.ready_pod("widget-user", |_| true);
    assert_eq!(widget_of(cluster, "widget-user"), "c");
    assert_eq!(*widgets.prepared.lock(), ["c"]);
    assert_eq!(ask(cluster, GetAllocatableResources {}).devices.len(), 4, "three widgets and a gadget");
}

fn a_plugin_that_hangs_or_has_too_few_fails_only_its_own_pod(cluster: &Cluster, relay: &Relay) {
    cluster.apply(&pod("too-many", json!({"nodeName": "node-1", "containers": [asking(idle("true"), 3)]})));
    cluster.apply(&pod("greedy", json!({"containers": [asking(idle("true"), 2)]})));
    let failed = eventually(|| cluster.find_pod("greedy")["status"].take(), |status| status["phase"] == "Failed");
    assert_eq!(failed["reason"], "UnexpectedAdmissionError");
    let silence = format!("no answer within {CALL_LIMIT}");
    assert_mentions(failed["message"].as_str().unwrap(), &[RESOURCE, "Allocate failed", &silence]);
    let refused = eventually(|| cluster.find_pod("too-many")["status"].take(), |status| status["phase"] == "Failed");
    assert_eq!(refused["reason"], "UnexpectedAdmissionError");
    assert_mentions(refused["message"].as_str().unwrap(), &[RESOURCE, "requested number of devices unavailable"]);
    assert!(relay.seen::<()>("RunPodSandbox", "greedy").is_none(), "a network plugin must find the devices assigned");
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
    kill(cluster, "widget-user");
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

fn all_of_an_allocation_reaches_the_container(cluster: &Cluster, relay: &Relay) {
    let mut main = idle("echo $(ALLOCATION) >/dev/shm/argument");
    main["resources"] = json!({"limits": {GADGET: 1}});
    main["env"] = json!([{"name": "OWN", "value": "pod"}]);
    cluster.run_pod("gadget-user", json!({"containers": [main]}));
    let script = "echo $ALLOCATION $OWN; /busybox cat /dev/shm/argument /firmware; /busybox touch /firmware";
    eventually(
        || cluster.exec_in("gadget-user", script),
        |seen| seen.starts_with("1 pod\n1\nv7") && seen.contains("Read-only"),
    );
    let config = relay.seen::<CreateContainerRequest>("CreateContainer", "gadget-user").unwrap().config.unwrap();
    assert_eq!(config.annotations[GADGET], "one");
    assert_eq!(Vec::from_iter(config.cdi_devices.into_iter().map(|it| it.name)), [format!("{GADGET}=one")]);
}

fn after_a_reboot_a_container_waits_for_its_plugin(cluster: &Cluster, gadgets: &Gadgets) -> Plugin {
    cluster.succeeds(&["stop", "kubelet"]);
    kill(cluster, "gadget-user");
    cluster.on("node-1", r#"sed -i 's/"boot":"/&earlier-/' /var/lib/kubelet/assignments.json"#);
    cluster.succeeds(&["start", "kubelet"]);
    cluster.await_pod_event("gadget-user", &format!("the device plugin of {GADGET} is not registered"));
    let plugin = plug_in(cluster, gadgets);
    cluster.ready_pod("gadget-user", |pod| main_status(pod)["restartCount"] == 1);
    assert_eq!(cluster.exec_in("gadget-user", "echo -n $ALLOCATION"), "2");
    await_offer(cluster, RESOURCE, ["4", "3"]);
    plugin
}
