//! CSI volumes, from a driver that mounts folders. The test plays its attacher and its resizer.

mod driver;

use keelson_plugins::wire::csi::{NodeExpandVolume, NodePublishVolume, NodeStageVolume, NodeUnstageVolume};
use serde_json::{Value, json};

use self::driver::{DATA, Driver, NAME, REGISTRAR};
use crate::fixture::{Cluster, assert_mentions, eventually};
use crate::plugin_host::{CALL_LIMIT, NODE};
use crate::pods::{PODS, idle, main_status, pod};

const ATTACHMENTS: &str = "/apis/storage.k8s.io/v1/volumeattachments";
const CSI_NODE: &str = "/apis/storage.k8s.io/v1/csinodes/node-1";
const CLAIM: &str = "/api/v1/namespaces/default/persistentvolumeclaims/disk";

#[test]
fn volumes_are_attached_staged_published_and_taken_back_whatever_restarts() {
    let (cluster, driver) = (Cluster::with_busybox(&["--nodes", "1"]), Driver::default());
    let plug_in = || {
        let driver = driver.clone();
        cluster.plug_in(|| driver.serve())
    };
    cluster.restart_kubelet_with(&json!({"pluginRequestTimeout": CALL_LIMIT}));
    let plugin = plug_in();
    a_driver_is_announced(&cluster);
    a_volume_waits_for_its_attachment_and_reaches_its_pod(&cluster, &driver);
    a_pod_on_another_node_is_told_who_has_the_disk(&cluster);
    a_second_pod_shares_the_staging_and_gets_a_block_device(&cluster, &driver);
    a_volume_is_measured_and_grows(&cluster, &driver);
    a_bad_answer_or_none_fails_only_its_own_pod(&cluster);

    drop(plugin);
    cluster.on("node-1", &format!("rm {REGISTRAR}"));
    eventually(|| cluster.get(CSI_NODE), |node| node["spec"]["drivers"][0].is_null());
    without_its_driver_a_published_volume_serves_on_and_stays_attached(&cluster);

    let _plugin = plug_in();
    a_driver_is_announced(&cluster);
    eventually(|| cluster.get(ATTACHMENTS), |list| list["items"][0].is_null());
    eventually(|| cluster.get(PODS), |list| list["items"][0].is_null());
    let status = &cluster.get(NODE)["status"];
    assert!(status["volumesInUse"][0].is_null() && status["volumesAttached"][0].is_null(), "{status}");
    let unstaged: Vec<_> = driver.calls::<NodeUnstageVolume>().into_iter().map(|it| it.volume_id).collect();
    assert_eq!(unstaged, ["raw-1", "disk-1"]);
    let left =
        "grep kubernetes.io.csi /proc/self/mountinfo; find /var/lib/kubelet -name globalmount -o -name vol_data.json";
    assert_eq!(cluster.on("node-1", &format!("{left}; cat {DATA}/disk-1/note")), "kept\n");
}

/// Plays the attacher.
fn answer_attachment(cluster: &Cluster, volume: &str, status: Value) {
    let find = || {
        let list = cluster.get(ATTACHMENTS);
        list["items"]
            .as_array()
            .unwrap()
            .iter()
            .find(|it| it["spec"]["source"]["persistentVolumeName"] == volume)
            .cloned()
    };
    let name = eventually(find, Option::is_some).unwrap()["metadata"]["name"].take();
    cluster.patch(&format!("{ATTACHMENTS}/{}/status", name.as_str().unwrap()), &json!({"status": status}));
}

fn with_inline(name: &str, source: Value) -> Value {
    let mut main = idle("true");
    main["volumeMounts"] = json!([{"name": "v", "mountPath": "/v"}]);
    pod(name, json!({"containers": [main], "volumes": [{"name": "v", "csi": source}]}))
}

fn remove(cluster: &Cluster, name: &str) {
    cluster.delete(&format!("{PODS}/{name}"));
    eventually(|| cluster.find_pod(name), Value::is_null);
}

fn a_driver_is_announced(cluster: &Cluster) {
    let drivers = || cluster.get("/apis/storage.k8s.io/v1/csinodes")["items"][0]["spec"]["drivers"].take();
    let rack = format!("{NAME}/rack");
    let expected = json!([{"name": NAME, "nodeID": "machine-1", "topologyKeys": [rack], "allocatable": {"count": 8}}]);
    eventually(drivers, |drivers| *drivers == expected);
    let node = &cluster.get(NODE)["metadata"];
    assert_eq!(node["labels"][&rack], "7");
    assert_eq!(node["annotations"]["csi.volume.kubernetes.io/nodeid"], json!({NAME: "machine-1"}).to_string());
    assert_eq!(node["annotations"]["volumes.kubernetes.io/controller-managed-attach-detach"], "true");
}

fn a_volume_waits_for_its_attachment_and_reaches_its_pod(cluster: &Cluster, driver: &Driver) {
    cluster.apply_example("csi-volume.yaml");
    answer_attachment(cluster, "disk", json!({"attached": false, "attachError": {"message": "no free slot"}}));
    cluster.await_pod_event("writer", r#"AttachVolume.Attach failed for volume "disk" : no free slot"#);
    assert!(driver.calls::<NodeStageVolume>().is_empty());
    answer_attachment(
        cluster,
        "disk",
        json!({"attached": true, "attachError": null, "attachmentMetadata": {"lun": "3"}}),
    );
    cluster.ready_pod("writer", |_| true);
    let script = "/busybox stat -c %g /data/note /scratch; /busybox cat /data/note";
    eventually(|| cluster.exec_in("writer", script), |seen| seen == "2000\n2000\nkept\n");
    assert_eq!(cluster.get(NODE)["status"]["volumesInUse"], json!([format!("kubernetes.io/csi/{NAME}^disk-1")]));

    let described =
        cluster.on("node-1", &format!("cat /var/lib/kubelet/plugins/kubernetes.io/csi/{NAME}/*/vol_data.json"));
    assert_eq!(
        serde_json::from_str::<Value>(&described).unwrap(),
        json!({"driverName": NAME, "volumeHandle": "disk-1"})
    );

    let stage = driver.calls::<NodeStageVolume>().remove(0);
    assert_eq!([&stage.secrets["user"], &stage.publish_context["lun"]], ["demo", "3"]);
    assert_eq!(stage.volume_capability.unwrap().mount.unwrap().mount_flags, ["noatime"]);
    let inline = driver.calls::<NodePublishVolume>().into_iter().find(|it| it.staging_target_path.is_empty()).unwrap();
    let told = |key: &str| inline.volume_context[&format!("csi.storage.k8s.io/{key}")].as_str();
    assert_eq!([told("pod.name"), told("ephemeral"), inline.secrets["user"].as_str()], ["writer", "true", "demo"]);
    assert_mentions(told("serviceAccount.tokens"), &[r#"{"folders":{"#, "expirationTimestamp", r#""token":"ey"#]);
}

fn a_pod_on_another_node_is_told_who_has_the_disk(cluster: &Cluster) {
    cluster.create("/api/v1/nodes", &json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "far"}}));
    let volumes = json!([{"name": "disk", "persistentVolumeClaim": {"claimName": "disk"}}]);
    cluster.apply(&pod("remote", json!({"nodeName": "far", "containers": [idle("true")], "volumes": volumes})));
    cluster
        .await_pod_event("remote", r#"Multi-Attach error for volume "disk" Volume is already used by pod(s) writer"#);
    cluster.delete(&format!("{PODS}/remote?gracePeriodSeconds=0"));
    cluster.delete("/api/v1/nodes/far");
}

fn a_second_pod_shares_the_staging_and_gets_a_block_device(cluster: &Cluster, driver: &Driver) {
    let (modes, size) = (json!(["ReadWriteOncePod"]), json!({"storage": "1Gi"}));
    let object = |kind, spec| json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": "raw"}, "spec": spec});
    let source = json!({"driver": NAME, "volumeHandle": "raw-1"});
    cluster.apply(&object(
        "PersistentVolume",
        json!({"volumeMode": "Block", "accessModes": modes, "capacity": size, "csi": source}),
    ));
    let spec =
        json!({"volumeMode": "Block", "accessModes": modes, "resources": {"requests": size}, "storageClassName": ""});
    cluster.apply(&object("PersistentVolumeClaim", spec));
    let mut main = idle("true");
    main["volumeMounts"] = json!([{"name": "disk", "mountPath": "/note", "subPath": "note"}]);
    main["volumeDevices"] = json!([{"name": "raw", "devicePath": "/dev/raw"}]);
    let volumes = ["disk", "raw"].map(|name| json!({"name": name, "persistentVolumeClaim": {"claimName": name}}));
    cluster.apply(&pod("reader", json!({"containers": [main], "volumes": volumes})));
    answer_attachment(cluster, "raw", json!({"attached": true}));
    cluster.ready_pod("reader", |_| true);
    let seen = cluster.exec_in("reader", "/busybox cat /note; /busybox stat -c '%F %t:%T' /dev/raw");
    assert_eq!(seen, "kept\nblock special file 3c:1\n");

    cluster.apply(&pod("rival", json!({"nodeName": "node-1", "containers": [main], "volumes": volumes})));
    cluster.await_pod_event("rival", "ReadWriteOncePod access mode and is already in use by another pod");
    remove(cluster, "rival");
    let racks = json!([{"matchExpressions": [{"key": format!("{NAME}/rack"), "operator": "In", "values": ["8"]}]}]);
    let elsewhere = json!({"spec": {"nodeAffinity": {"required": {"nodeSelectorTerms": racks}}}});
    cluster.patch("/api/v1/persistentvolumes/raw", &elsewhere);
    cluster.apply(&pod("stray", json!({"nodeName": "node-1", "containers": [main], "volumes": volumes})));
    cluster.await_pod_event("stray", "NodeAffinity check failed");
    remove(cluster, "stray");
    remove(cluster, "reader");
    assert_eq!(driver.calls::<NodeStageVolume>().iter().filter(|it| it.volume_id == "disk-1").count(), 1);
}

fn a_volume_is_measured_and_grows(cluster: &Cluster, driver: &Driver) {
    // A driver that is slow to answer is in the next summary.
    let disk = || {
        let summary = cluster.get(&format!("{NODE}/proxy/stats/summary"));
        let mut volumes = summary["pods"].as_array().unwrap().iter().flat_map(|it| it["volume"].as_array()).flatten();
        volumes.find(|it| it["pvcRef"]["name"] == "disk").cloned().unwrap_or_default()
    };
    eventually(disk, |disk| [&disk["usedBytes"], &disk["capacityBytes"]] == [5, 1000]);
    let series = r#"kubelet_volume_stats_used_bytes{namespace="default",persistentvolumeclaim="disk"} 5"#;
    assert_mentions(cluster.get(&format!("{NODE}/proxy/metrics")).as_str().unwrap(), &[series]);

    let published = driver.calls::<NodePublishVolume>().len();
    resize(cluster, "2Gi");
    let status = eventually(|| cluster.get(CLAIM)["status"].take(), |status| status["capacity"]["storage"] == "2Gi");
    assert!(status["allocatedResourceStatuses"]["storage"].is_null(), "{status}");
    assert_eq!(driver.calls::<NodeExpandVolume>().remove(0).capacity_range.unwrap().required_bytes, 2 << 30);
    assert!(driver.calls::<NodePublishVolume>().len() > published, "the driver asks to publish again");
    cluster.await_pod_event("writer", r#"MountVolume.NodeExpandVolume succeeded for volume "disk""#);

    resize(cluster, "3Gi");
    cluster.await_pod_event("writer", "NodeExpandVolume failed: rpc error: code = OutOfRange desc = too large");
    let is_given_up = |status: &Value| status["allocatedResourceStatuses"]["storage"] == "NodeResizeInfeasible";
    let status = eventually(|| cluster.get(CLAIM)["status"].take(), is_given_up);
    assert_eq!([&status["conditions"][0]["type"], &status["capacity"]["storage"]], ["NodeResizeError", "2Gi"]);
}

/// Plays the resizer.
fn resize(cluster: &Cluster, size: &str) {
    cluster.patch("/api/v1/persistentvolumes/disk", &json!({"spec": {"capacity": {"storage": size}}}));
    let status = json!({"allocatedResourceStatuses": {"storage": "NodeResizePending"}});
    cluster.patch(&format!("{CLAIM}/status"), &json!({"status": status}));
    nudge(cluster, "writer", size);
}

/// Has the kubelet look after a pod's volumes now.
fn nudge(cluster: &Cluster, pod: &str, mark: &str) {
    cluster.patch(&format!("{PODS}/{pod}"), &json!({"metadata": {"annotations": {"look": mark}}}));
}

fn a_bad_answer_or_none_fails_only_its_own_pod(cluster: &Cluster) {
    let silence = format!("DeadlineExceeded desc = no answer within {CALL_LIMIT}");
    let cases = [("hang", silence.as_str()), ("refuse", "Internal desc = the pool is full")];
    for (fault, _) in cases {
        cluster.apply(&with_inline(fault, json!({"driver": NAME, "volumeAttributes": {fault: "yes"}})));
    }
    cluster.apply(&with_inline("sound", json!({"driver": NAME})));
    cluster.ready_pod("sound", |_| true);
    for (fault, message) in cases {
        cluster.await_pod_event(
            fault,
            &format!("CSI driver {NAME}: NodePublishVolume failed: rpc error: code = {message}"),
        );
        cluster.delete(&format!("{PODS}/{fault}"));
    }
    eventually(|| cases.map(|(fault, _)| cluster.find_pod(fault)), |pods| pods.iter().all(Value::is_null));
}

fn without_its_driver_a_published_volume_serves_on_and_stays_attached(cluster: &Cluster) {
    cluster.succeeds(&["stop", "kubelet"]);
    cluster.delete(&format!("{PODS}/writer?gracePeriodSeconds=0"));
    cluster.apply(&with_inline("late", json!({"driver": NAME})));
    let id = main_status(&cluster.find_pod("sound"))["containerID"].as_str().unwrap().replace("containerd://", "");
    cluster.on("node-1", &format!("ctr -n k8s.io tasks kill -s KILL {id}"));
    cluster.succeeds(&["start", "kubelet"]);
    cluster.ready_pod("sound", |pod| main_status(pod)["restartCount"] == 1);
    nudge(cluster, "sound", "now");
    for pod in ["late", "sound"] {
        cluster.await_pod_event(pod, &format!("driver name {NAME} not found in the list of registered CSI drivers"));
    }
    remove(cluster, "late");
    assert_eq!(cluster.get(ATTACHMENTS)["items"].as_array().unwrap().len(), 1);
    cluster.delete(&format!("{PODS}/sound"));
    cluster.await_pod_event("sound", r#"UnmountVolume.TearDown failed for volume "v""#);
}
