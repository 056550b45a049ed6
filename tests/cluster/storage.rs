//! Several control planes, backups, and encryption at rest.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use serde_json::{Value, json};

use crate::fixture::{Cluster, assert_mentions, eventually};
use crate::pods::{PODS, idle, main_status};

const SECRETS: &str = "/api/v1/namespaces/default/secrets";
const ENDPOINTS: &str = "/api/v1/namespaces/default/endpoints/kubernetes";
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases";
const ENCRYPTED: &str =
    concat!("--arg=apiserver=--encryption-provider-config=", env!("CARGO_MANIFEST_DIR"), "/examples/encryption.yaml");
/// Where `cargo xtask test` unpacks the distribution's package, unless `etcd` is on the path.
const ETCD: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/etcd-server/usr/bin/etcd");
const CONTROL_PLANE: [&str; 4] = ["etcd", "apiserver", "controllers", "scheduler"];

fn secret(name: &str) -> Value {
    json!({"metadata": {"name": name}, "data": {"word": "b3Blbi1zZXNhbWU="}})
}

/// Saves a backup, changes the cluster, and restores it under a running pod.
fn go_back_to_a_backup(cluster: &Cluster) {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("backup.gz");
    let (kept, pod) =
        (cluster.create(SECRETS, &secret("kept")), cluster.run_pod("old", json!({"containers": [idle(":")]})));
    cluster.succeeds(&["backup", file.to_str().unwrap()]);
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    cluster.delete(&format!("{SECRETS}/kept"));
    cluster.create(SECRETS, &secret("later"));

    assert_mentions(&cluster.fails(&["restore", file.to_str().unwrap()]), &["--replace"]);
    assert_mentions(&cluster.fails(&["restore", "--replace", "/etc/passwd"]), &["not a Keelson backup"]);
    cluster.succeeds(&["restore", "--replace", file.to_str().unwrap()]);
    assert_eq!(cluster.get(SECRETS)["items"], json!([kept]));
    cluster.run_pod("new", json!({"containers": [idle(":")]}));
    assert_eq!(main_status(&cluster.find_pod("old"))["containerID"], main_status(&pod)["containerID"]);
}

#[test]
fn an_encrypted_cluster_goes_back_to_its_backup() {
    let reloading = "--arg=apiserver=--encryption-provider-config-automatic-reload";
    let cluster = Cluster::with_busybox(&["--nodes=1", ENCRYPTED, reloading]);
    go_back_to_a_backup(&cluster);
    let file = std::fs::read(cluster.folder().join("control-plane/store/store.redb")).unwrap();
    let file = String::from_utf8_lossy(&file);
    assert!(file.contains("k8s:enc:aesgcm:v1:first:") && !file.contains("b3Blbi1zZXNhbWU="));
}

#[test]
fn three_control_planes_outlive_the_loss_of_their_leader() {
    let mut options = vec![format!("--etcd={}", if Path::new(ETCD).exists() { ETCD } else { "etcd" })];
    for time in ["lease-duration=4s", "renew-deadline=3s", "retry-period=500ms"] {
        options
            .extend(["controllers", "scheduler"].map(|component| format!("--arg={component}=--leader-elect-{time}")));
    }
    let options = options.iter().map(String::as_str).chain(["--nodes=1", "--control-planes=3", ENCRYPTED]);
    let cluster = Cluster::with_busybox(&options.collect::<Vec<_>>());
    let servers = || {
        let endpoints = cluster.try_request(http::Request::get(ENDPOINTS).body(Vec::new()).unwrap());
        endpoints.ok().and_then(|endpoints| endpoints["subsets"][0]["addresses"].as_array().map(Vec::len))
    };
    assert_eq!(servers(), Some(3));
    go_back_to_a_backup(&cluster);

    // The first is where every client begins. Its candidates lead too, once they are the only ones.
    let leader = |lease: &str| {
        let lease = cluster.get(&format!("{LEASES}/{lease}"));
        lease["spec"]["holderIdentity"].as_str().unwrap().split('_').next().unwrap().to_owned()
    };
    for (component, lease) in [("controllers", "kube-controller-manager"), ("scheduler", "kube-scheduler")] {
        cluster.succeeds(&["stop", component]);
        cluster.succeeds(&["start", component, "--node=control-plane"]);
        cluster.delete(&format!("{LEASES}/{lease}"));
        let leases = || cluster.get(LEASES).to_string();
        eventually(leases, |leases| leases.contains(lease));
        assert_eq!(leader(lease), "control-plane");
        cluster.succeeds(&["start", component]);
    }
    for component in CONTROL_PLANE {
        cluster.succeeds(&["stop", component, "--node=control-plane"]);
    }

    let template = json!({"metadata": {"labels": {"app": "web"}}, "spec": {"containers": [idle(":")]}});
    let spec = json!({"selector": {"matchLabels": {"app": "web"}}, "template": template});
    cluster.apply(&json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}, "spec": spec}));
    let pod = || cluster.get(&format!("{PODS}?labelSelector=app=web"))["items"][0].clone();
    eventually(pod, |pod| main_status(pod)["ready"] == true);
    assert_ne!(leader("kube-scheduler"), "control-plane");
    eventually(servers, |count| *count == Some(2));

    for component in CONTROL_PLANE {
        cluster.succeeds(&["start", component]);
    }
    eventually(servers, |count| *count == Some(3));
    cluster.succeeds(&["status"]);
}
