//! Pods and services come and go, and no container that has run is replaced while its pod is wanted.

use std::collections::HashMap;
use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};

use super::load::{Counter, Shift};
use super::session::{Failure, Session, items, name};
use crate::fixture::{Cluster, eventually};
use crate::pods::{PODS, idle, main_status};

const SERVICES: &str = "/api/v1/namespaces/default/services";
const DEPLOYMENTS: &str = "/apis/apps/v1/namespaces/default/deployments";
const OURS: &str = "labelSelector=churn";
const REPLICAS: usize = 3;
/// The oldest pod is deleted when this many run, so one that the runtime holds up does not stop the churn.
const ENOUGH: usize = 2;
const PAUSE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Churn {
    pub(super) pods: Counter,
}

impl Churn {
    pub(super) fn begin(cluster: &Cluster) {
        let mut main = idle("true");
        main["volumeMounts"] = json!([{"name": "scratch", "mountPath": "/scratch"}]);
        let volumes = json!([{"name": "scratch", "emptyDir": {"medium": "Memory"}}]);
        let pod = json!({"containers": [main], "volumes": volumes, "terminationGracePeriodSeconds": 1});
        let template = json!({"metadata": {"labels": {"churn": ""}}, "spec": pod});
        let spec = json!({"replicas": REPLICAS, "selector": {"matchLabels": {"churn": ""}}, "template": template});
        cluster.create(DEPLOYMENTS, &json!({"metadata": {"name": "churn"}, "spec": spec}));
    }

    pub(super) fn run(&self, cluster: &Cluster, shift: &Shift) {
        let (api, mut containers) = (Session::open(cluster), HashMap::new());
        while shift.lasts() {
            // A failure is the faults' doing. The waits notice if it lasts.
            let _ = self.turn(&api, &mut containers);
            sleep(PAUSE);
        }
    }

    /// `containers` has the first that each pod was seen to run.
    fn turn(&self, api: &Session, containers: &mut HashMap<String, Value>) -> Result<(), Failure> {
        let (list, mut running) = (api.get(&format!("{PODS}?{OURS}"))?, Vec::new());
        for pod in items(&list).iter().filter(|pod| pod["metadata"]["deletionTimestamp"].is_null()) {
            let (uid, status) = (pod["metadata"]["uid"].as_str().unwrap(), main_status(pod));
            let runs = status["state"]["running"].is_object();
            if let Some(first) = containers.get(uid) {
                assert!(runs && status["containerID"] == *first, "{first} was ended without cause: {pod}");
                running.push(pod);
            } else if runs {
                containers.insert(uid.into(), status["containerID"].clone());
                self.pods.add();
            }
        }
        let oldest = running.iter().min_by_key(|pod| pod["metadata"]["creationTimestamp"].as_str());
        if let Some(pod) = oldest.filter(|_| running.len() >= ENOUGH) {
            api.delete(&format!("{PODS}/{}", name(pod)))?;
            toggle_service(api, &format!("churn-{}", self.pods.get() % 3))?;
        }
        Ok(())
    }

    pub(super) fn end(cluster: &Cluster) {
        cluster.delete(&format!("{DEPLOYMENTS}/churn"));
        cluster.delete(&format!("{SERVICES}?{OURS}"));
        let state = |pod: &Value| format!("{} {}", pod["metadata"], pod["status"]);
        eventually(|| Vec::from_iter(items(&cluster.get(&format!("{PODS}?{OURS}"))).iter().map(state)), Vec::is_empty);
    }
}

fn toggle_service(api: &Session, name: &str) -> Result<Value, Failure> {
    let ports = json!([{"name": "tcp", "port": 80}, {"name": "udp", "port": 53, "protocol": "UDP"}]);
    let spec = json!({"type": "NodePort", "selector": {"churn": ""}, "ports": ports});
    let service = json!({"metadata": {"name": name, "labels": {"churn": ""}}, "spec": spec});
    api.post(SERVICES, &service).or_else(|_| api.delete(&format!("{SERVICES}/{name}")))
}
