use serde_json::{Value, json};

use super::SELECTED_NODE;
use crate::simulation::{Cluster, merged, object, pod};

const CLAIM: &str = "PersistentVolumeClaim";
const VOLUME: &str = "PersistentVolume";

fn claim(name: &str, spec: Value) -> Value {
    let base = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    object(
        CLAIM,
        name,
        json!({"metadata": {"finalizers": ["kubernetes.io/pvc-protection"]}, "spec": merged(base, &spec)}),
    )
}

fn volume(name: &str, size: &str, spec: Value) -> Value {
    let base = json!({"accessModes": ["ReadWriteOnce"], "capacity": {"storage": size}});
    object(
        VOLUME,
        name,
        json!({"metadata": {"finalizers": ["kubernetes.io/pv-protection"]}, "spec": merged(base, &spec)}),
    )
}

#[test]
fn a_claim_takes_the_best_volume_that_suits_it() {
    for (size, spec, expected) in [
        ("2Gi", json!({}), "other"),
        ("9Gi", json!({}), "plain"),
        ("1023Mi", json!({}), "plain"),
        ("2Gi", json!({"storageClassName": "fast"}), "plain"),
        ("2Gi", json!({"volumeMode": "Block"}), "plain"),
        ("2Gi", json!({"accessModes": ["ReadOnlyMany"]}), "plain"),
        ("2Gi", json!({"claimRef": {"namespace": "test", "name": "stranger"}}), "plain"),
        ("9Gi", json!({"claimRef": {"namespace": "test", "name": "data"}}), "other"),
    ] {
        let mut cluster = Cluster::default();
        cluster.create(volume("plain", "5Gi", json!({})));
        cluster.create(volume("other", size, spec));
        cluster.create(claim("data", json!({})));
        assert_eq!(cluster.only(CLAIM)["spec"]["volumeName"], expected);
        assert_eq!(
            [&cluster.only(CLAIM)["status"]["phase"], &cluster.get(VOLUME, expected)["status"]["phase"]],
            ["Bound"; 2]
        );
    }
}

#[test]
fn one_volume_serves_only_one_of_two_waiting_claims() {
    let mut cluster = Cluster::default();
    ["a", "b"].into_iter().for_each(|name| cluster.create(claim(name, json!({}))));
    cluster.create(volume("only", "1Gi", json!({})));
    assert_eq!(cluster.list(CLAIM).filter(|claim| claim["spec"]["volumeName"] == "only").count(), 1);
}

#[test]
fn a_pod_holds_its_claim_and_the_claim_its_volume() {
    let mut cluster = Cluster::with_nodes(1);
    cluster.create(volume("disk", "1Gi", json!({})));
    cluster.create(claim("data", json!({})));
    cluster.create(pod("p", json!({"volumes": [{"name": "d", "persistentVolumeClaim": {"claimName": "data"}}]})));
    cluster.start_pods();
    for (kind, name) in [(VOLUME, "disk"), (CLAIM, "data"), ("Pod", "p")] {
        cluster.delete(kind, name, "Background");
        assert_eq!(cluster.list(VOLUME).chain(cluster.list(CLAIM)).count(), 2);
    }
    cluster.finish_deletions();
    assert_eq!(cluster.list(VOLUME).chain(cluster.list(CLAIM)).count(), 0);
}

#[test]
fn a_released_volume_is_not_given_to_a_new_claim_of_the_same_name() {
    let mut cluster = Cluster::default();
    cluster.create(volume("disk", "1Gi", json!({})));
    cluster.create(claim("data", json!({})));
    cluster.delete(CLAIM, "data", "Background");
    cluster.create(claim("data", json!({})));
    assert_eq!(cluster.only(VOLUME)["status"]["phase"], "Released");
    cluster.patch(VOLUME, "disk", json!({"spec": {"claimRef": null}}));
    assert_eq!(cluster.only(CLAIM)["status"]["phase"], "Bound");
}

#[test]
fn the_default_class_provisions_on_the_selected_node_and_cleans_up() {
    let mut cluster = Cluster::with_nodes(2);
    cluster.settings.local_path_helper_image = Some("busybox".into());
    cluster.create(claim("data", json!({})));
    cluster.create(object("Namespace", "kube-system", json!({})));
    assert_eq!(cluster.names(VOLUME).len(), 0);

    cluster.patch(CLAIM, "data", json!({"metadata": {"annotations": {SELECTED_NODE: "node-2"}}}));
    assert_eq!(cluster.only(CLAIM)["status"]["capacity"]["storage"], "1Gi");
    assert!(cluster.only(VOLUME)["spec"]["nodeAffinity"].to_string().contains("node-2"));

    cluster.delete(CLAIM, "data", "Background");
    assert_eq!(cluster.only("Pod")["spec"]["nodeName"], "node-2");
    cluster.patch("Pod", &cluster.names("Pod").remove(0), json!({"status": {"phase": "Succeeded"}}));
    assert_eq!(cluster.list(VOLUME).chain(cluster.list("Pod")).count(), 0);
}

#[test]
fn an_ephemeral_claim_lives_as_long_as_its_pod() {
    let mut cluster = Cluster::default();
    cluster.create(pod(
        "p",
        json!({"volumes": [{"name": "scratch", "ephemeral": {"volumeClaimTemplate": {"spec": {}}}}]}),
    ));
    assert_eq!(cluster.names(CLAIM), ["p-scratch"]);
    cluster.delete("Pod", "p", "Background");
    assert_eq!(cluster.names(CLAIM).len(), 0);
}

#[test]
fn a_bound_claim_shows_the_attributes_class_of_its_volume() {
    let (mut cluster, fast) = (Cluster::default(), json!({"volumeAttributesClassName": "fast"}));
    cluster.create(volume("disk", "1Gi", fast.clone()));
    cluster.create(claim("data", fast));
    assert_eq!(cluster.only(CLAIM)["status"]["currentVolumeAttributesClassName"], "fast");
}

const ATTACHMENT: &str = "VolumeAttachment";
const DISK: &str = "kubernetes.io/csi/d^h";

fn user(name: &str, node: &str) -> Value {
    pod(name, json!({"nodeName": node, "volumes": [{"name": "d", "persistentVolumeClaim": {"claimName": "data"}}]}))
}

fn attached_nodes(cluster: &Cluster) -> Vec<String> {
    let mut nodes: Vec<String> =
        cluster.list(ATTACHMENT).map(|it| it["spec"]["nodeName"].as_str().unwrap().into()).collect();
    nodes.sort();
    nodes
}

/// The pod `first` has a CSI volume mounted on `node-1`, and `second` wants it on `node-2`.
fn contending(mode: &str) -> Cluster {
    let mut cluster = Cluster::with_nodes(2);
    cluster.create(user("first", "node-1"));
    cluster.create(claim("data", json!({"accessModes": [mode]})));
    cluster.create(volume("disk", "1Gi", json!({"accessModes": [mode], "csi": {"driver": "d", "volumeHandle": "h"}})));
    cluster.patch(ATTACHMENT, &cluster.names(ATTACHMENT).remove(0), json!({"status": {"attached": true}}));
    assert_eq!(cluster.get("Node", "node-1")["status"]["volumesAttached"][0]["name"], DISK);
    cluster.patch("Node", "node-1", json!({"status": {"volumesInUse": [DISK]}}));
    cluster.create(user("second", "node-2"));
    cluster
}

#[test]
fn only_a_shareable_volume_is_attached_to_two_nodes() {
    assert_eq!(attached_nodes(&contending("ReadWriteMany")), ["node-1", "node-2"]);
    assert_eq!(attached_nodes(&contending("ReadWriteOnce")), ["node-1"]);
}

#[test]
fn a_volume_moves_once_its_node_has_unmounted_it_or_is_given_up() {
    let endings: [fn(&mut Cluster); 4] = [
        |cluster| cluster.patch("Node", "node-1", json!({"status": {"volumesInUse": null}})),
        |cluster| cluster.delete("Node", "node-1", "Background"),
        |cluster| {
            let taint = json!({"key": "node.kubernetes.io/out-of-service", "effect": "NoExecute"});
            cluster.patch("Node", "node-1", json!({"spec": {"taints": [taint]}}));
        },
        |cluster| {
            cluster.silence(&["node-1"]);
            cluster.advance(300);
            assert_eq!(attached_nodes(cluster), ["node-1"]);
            cluster.advance(200);
        },
    ];
    for (index, end) in endings.into_iter().enumerate() {
        let mut cluster = contending("ReadWriteOnce");
        cluster.patch("Pod", "first", json!({"status": {"phase": "Succeeded"}}));
        cluster.advance(1000);
        assert_eq!(attached_nodes(&cluster), ["node-1"], "a ready node keeps what it uses");
        end(&mut cluster);
        assert_eq!(attached_nodes(&cluster), ["node-2"], "ending {index}");
        assert!(cluster.list("Node").all(|node| node["status"]["volumesAttached"].is_null()));
    }
}

#[test]
fn a_disk_is_detached_though_its_volume_was_deleted_first() {
    let mut cluster = contending("ReadWriteOnce");
    cluster.delete(VOLUME, "disk", "Background");
    cluster.patch(VOLUME, "disk", json!({"metadata": {"finalizers": null}}));
    assert!(cluster.names(VOLUME).is_empty());
    assert_eq!(attached_nodes(&cluster), ["node-1"], "the node still uses it");
    cluster.patch("Node", "node-1", json!({"status": {"volumesInUse": null}}));
    assert!(attached_nodes(&cluster).is_empty());
}

#[test]
fn a_driver_that_needs_no_attachment_gets_none_and_a_strangers_is_left_alone() {
    let mut cluster = contending("ReadWriteMany");
    let spec = json!({"attacher": "d", "nodeName": "node-3", "source": {"persistentVolumeName": "disk"}});
    cluster.create(object(ATTACHMENT, "own", json!({"spec": spec})));
    cluster.patch("Node", "node-1", json!({"status": {"volumesInUse": null}}));
    cluster.create(object("CSIDriver", "d", json!({"spec": {"attachRequired": false}})));
    assert_eq!(cluster.names(ATTACHMENT), ["own"]);
}
