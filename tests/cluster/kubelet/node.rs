//! A cluster of one node whose kubelet a test configures while it runs.

use std::fs;
use std::ops::Deref;
use std::path::PathBuf;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::fixture::{Cluster, eventually};
use crate::pods::{PODS, pod};

pub(super) const NODE: &str = "/api/v1/nodes/node-1";

pub(crate) struct Node {
    cluster: Cluster,
    /// The kubelet's drop-in folder. The node sees it too, so it also holds what a test shares with the node.
    shared: TempDir,
}

impl Deref for Node {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl Node {
    pub(crate) fn up(kubelet_flags: &[&str]) -> Self {
        let shared = tempfile::tempdir().unwrap();
        let drop_ins = format!("--config-dir={}", shared.path().display());
        let flags = kubelet_flags.iter().copied().chain([drop_ins.as_str()]);
        let options: Vec<_> = flags.map(|flag| format!("--arg=kubelet={flag}")).chain(["--nodes=1".into()]).collect();
        Self { cluster: Cluster::with_busybox(&options.iter().map(String::as_str).collect::<Vec<_>>()), shared }
    }

    pub(super) fn shared(&self, name: &str) -> PathBuf {
        self.shared.path().join(name)
    }

    /// Replaces the drop-in of this name.
    pub(crate) fn configure(&self, name: &str, settings: Value) {
        fs::write(self.shared(&format!("{name}.conf")), settings.to_string()).unwrap();
    }

    pub(super) fn configure_by_example(&self, file: &str) {
        fs::copy(format!("{}/examples/kubelet/{file}", env!("CARGO_MANIFEST_DIR")), self.shared(file)).unwrap();
    }

    pub(super) fn restart(&self, component: &str) {
        self.succeeds(&["stop", component]);
        self.succeeds(&["start", component]);
    }

    pub(super) fn sh(&self, script: &str) -> String {
        self.on("node-1", script)
    }

    /// Past the scheduler, which keeps pods off a node under pressure.
    pub(super) fn place(&self, name: &str, mut spec: Value) -> Value {
        spec["nodeName"] = "node-1".into();
        self.create(PODS, &pod(name, spec))
    }

    #[track_caller]
    pub(super) fn run(&self, name: &str, spec: Value) -> Value {
        self.place(name, spec);
        self.ready_pod(name, |_| true)
    }

    /// Returns its mirror, `NAME-node-1`.
    #[track_caller]
    pub(super) fn run_static(&self, name: &str, spec: Value) -> Value {
        fs::write(self.folder().join(format!("node-1/manifests/{name}.json")), pod(name, spec).to_string()).unwrap();
        self.ready_pod(&format!("{name}-node-1"), |_| true)
    }

    /// Waits for the pod's phase, and returns its status.
    #[track_caller]
    pub(super) fn reaches(&self, name: &str, phase: &str) -> Value {
        eventually(|| self.find_pod(name)["status"].take(), |status| status["phase"] == phase)
    }

    /// Waits for the node's condition to have this status.
    #[track_caller]
    pub(super) fn condition(&self, kind: &str, status: &str) -> Value {
        eventually(|| condition(&self.get(NODE)["status"], kind), |condition| condition["status"] == status)
    }

    /// Waits for an event about the pod or node of this name, whose message has `part`.
    #[track_caller]
    pub(super) fn event(&self, name: &str, reason: &str, part: &str) {
        let path = format!("/api/v1/events?fieldSelector=involvedObject.name={name},reason={reason}");
        let messages =
            || json!(self.get(&path)["items"].as_array().unwrap().iter().map(|it| &it["message"]).collect::<Vec<_>>());
        eventually(messages, |messages| messages.to_string().contains(part));
    }
}

/// Null if the status has none of this type.
pub(super) fn condition(status: &Value, kind: &str) -> Value {
    status["conditions"].as_array().into_iter().flatten().find(|it| it["type"] == kind).cloned().unwrap_or_default()
}

/// The spec of a pod whose one container has `path` of the node at `/v`.
pub(super) fn mounting(mut container: Value, path: &str, kind: &str) -> Value {
    container["volumeMounts"] = json!([{"name": "v", "mountPath": "/v"}]);
    json!({"containers": [container], "volumes": [{"name": "v", "hostPath": {"path": path, "type": kind}}]})
}
