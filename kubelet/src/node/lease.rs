//! The node's heartbeat: a Lease, renewed four times within its duration.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use keelson_client::{Backoff, describe, status_code};
use kube::api::{Api, Patch, PatchParams, PostParams};
use serde_json::json;
use tokio::time::{sleep, timeout};

use crate::kubelet::Kubelet;

const NAMESPACE: &str = "kube-node-lease";

pub(super) async fn renew(kubelet: Arc<Kubelet>, client: kube::Client) {
    let api = Api::<Lease>::namespaced(client, NAMESPACE);
    let mut nodes = kubelet.node_object.subscribe();
    let (mut backoff, mut failing) = (Backoff::default(), false);
    while let Ok(node) = nodes.wait_for(|node| node.metadata.uid.is_some()).await.map(|node| node.clone()) {
        let seconds = kubelet.config().node_lease_duration_seconds;
        let period = Duration::from_secs(seconds.into()) / 4;
        // Giving up on a call closes its connection, so the next one opens another.
        let failure =
            match timeout((period / 2).max(Duration::from_secs(2)), Box::pin(write(&api, &node, seconds))).await {
                Ok(Ok(())) => None,
                Ok(Err(error)) => Some(describe(&error)),
                Err(_) => {
                    kubelet.silence.notify_waiters();
                    Some("the API server did not answer in time".into())
                }
            };
        if let Some(failure) = failure.as_ref().filter(|_| !failing) {
            tracing::warn!("cannot renew the node's lease, retrying: {failure}");
        }
        failing = failure.is_some();
        if !failing {
            backoff.reset();
        }
        sleep(if failing { backoff.fail() } else { period }).await;
    }
}

async fn write(api: &Api<Lease>, node: &Node, seconds: u16) -> kube::Result<()> {
    let name = node.metadata.name.as_deref().unwrap_or_default();
    let owner = json!({"apiVersion": "v1", "kind": "Node", "name": name, "uid": node.metadata.uid});
    let lease = json!({
        "metadata": {"name": name, "ownerReferences": [owner]},
        "spec": {"holderIdentity": name, "leaseDurationSeconds": seconds, "renewTime": MicroTime(Timestamp::now())},
    });
    match api.patch(name, &PatchParams::default(), &Patch::Merge(&lease)).await {
        Err(error) if status_code(&error) == Some(404) => {
            let lease = serde_json::from_value(lease).map_err(kube::Error::SerdeError)?;
            api.create(&PostParams::default(), &lease).await.map(drop)
        }
        renewed => renewed.map(drop),
    }
}
