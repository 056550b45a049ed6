//! Busybox pods for tests. A pod is named `NAME` in the default namespace, or `NAMESPACE/NAME`.

use std::fs::File;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::fixture::{Cluster, eventually, success};
use crate::image::Image;

pub(crate) const PODS: &str = "/api/v1/namespaces/default/pods";

/// The image of `keelson demo`, which the examples use too. It holds only `/busybox`, its entry point.
pub(crate) const BUSYBOX: &str = "localhost/keelson/demo:1";

pub(crate) fn container(name: &str, script: &str) -> Value {
    json!({"name": name, "image": BUSYBOX, "imagePullPolicy": "Never", "args": ["sh", "-c", script]})
}

/// A container named `main` that runs `first`, and then waits until it is asked to stop.
pub(crate) fn idle(first: &str) -> Value {
    container("main", &format!("{first}; trap exit TERM; /busybox sleep 3600 & wait"))
}

pub(crate) fn pod(name: &str, spec: Value) -> Value {
    let (namespace, name) = split(name);
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": namespace, "name": name}, "spec": spec})
}

pub(crate) fn main_status(pod: &Value) -> &Value {
    &pod["status"]["containerStatuses"][0]
}

fn split(name: &str) -> (&str, &str) {
    name.split_once('/').unwrap_or(("default", name))
}

impl Cluster {
    /// A cluster whose nodes have [`BUSYBOX`].
    pub(crate) fn with_busybox(options: &[&str]) -> Self {
        let cluster = Self::up(options);
        cluster.load_busybox();
        cluster
    }

    pub(crate) fn load_busybox(&self) {
        let program = success(Command::new("sh").args(["-c", "command -v busybox"]));
        self.load(&Image::of_program(BUSYBOX, Path::new(program.trim()), &["/busybox"]));
    }

    pub(crate) fn load(&self, image: &Image<'_>) {
        let archive = tempfile::NamedTempFile::new().unwrap();
        image.write(File::create(&archive).unwrap()).unwrap();
        success(self.command(&["image", "load"]).arg(archive.path()));
    }

    /// Null while there is no such pod.
    pub(crate) fn find_pod(&self, name: &str) -> Value {
        let (namespace, name) = split(name);
        self.get(&format!("/api/v1/namespaces/{namespace}/pods?fieldSelector=metadata.name={name}"))["items"][0].clone()
    }

    /// Waits until the pod's first container is ready and `also` holds.
    #[track_caller]
    pub(crate) fn ready_pod(&self, name: &str, also: impl Fn(&Value) -> bool) -> Value {
        eventually(|| self.find_pod(name), |pod| main_status(pod)["ready"] == true && also(pod))
    }

    /// Creates a pod, and waits until it is ready.
    #[track_caller]
    pub(crate) fn run_pod(&self, name: &str, spec: Value) -> Value {
        self.apply(&pod(name, spec));
        self.ready_pod(name, |_| true)
    }

    /// Runs a script in the pod's first container. Returns what it printed, whatever its exit code.
    pub(crate) fn exec_in(&self, name: &str, script: &str) -> String {
        let pod = self.find_pod(name);
        let id = main_status(&pod)["containerID"].as_str().unwrap().trim_start_matches("containerd://");
        let mut exec = self.command(&["exec", pod["spec"]["nodeName"].as_str().unwrap(), "--"]);
        exec.args(["ctr", "-n", "k8s.io", "tasks", "exec", "--exec-id", &uuid::Uuid::new_v4().to_string(), id]);
        success(exec.args(["/busybox", "sh", "-c", &format!("exec 2>&1; ({script}\n); true")]))
    }
}
