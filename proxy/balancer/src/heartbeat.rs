//! The Lease by which the controllers know that this node can announce.

use std::cell::Cell;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use crate::{NAME, record};

pub(crate) struct Heartbeat<'a> {
    leases: Api<Lease>,
    node: &'a Node,
    term: Duration,
    began: MicroTime,
    /// When the latest renewal that succeeded was sent, which is no later than the controllers saw it.
    renewed: Cell<Instant>,
}

impl<'a> Heartbeat<'a> {
    pub(crate) fn new(client: Client, node: &'a Node, term: Duration) -> Self {
        let leases = Api::namespaced(client, record::LEASE_NAMESPACE);
        Self { leases, node, term, began: MicroTime(Timestamp::now()), renewed: Cell::new(Instant::now()) }
    }

    /// Whether this node's addresses may have been given to another without its knowledge.
    pub(crate) fn has_lapsed(&self) -> bool {
        self.renewed.get().elapsed() >= self.term
    }

    /// Renews the Lease, and returns once the API server answers again after it has lapsed.
    pub(crate) async fn keep(&self) {
        let mut reported = false;
        loop {
            let sent = Instant::now();
            match self.renew().await {
                Ok(()) if self.has_lapsed() => return,
                Ok(()) => self.renewed.set(sent),
                Err(cause) if self.has_lapsed() && !std::mem::replace(&mut reported, true) => {
                    tracing::warn!(
                        "cannot renew the lease {}/{}: {cause}",
                        record::LEASE_NAMESPACE,
                        self.node.name_any()
                    );
                }
                Err(_) => {}
            }
            sleep(self.term / 3).await;
        }
    }

    async fn renew(&self) -> Result<(), String> {
        let name = self.node.name_any();
        let owner = json!({"apiVersion": "v1", "kind": "Node", "name": name, "uid": self.node.uid()});
        let lease = Patch::Apply(json!({
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {"name": name, "ownerReferences": [owner]},
            "spec": {
                "holderIdentity": name,
                "leaseDurationSeconds": self.term.as_secs(),
                "acquireTime": self.began,
                "renewTime": MicroTime(Timestamp::now()),
            },
        }));
        match timeout(self.term, self.leases.patch(&name, &PatchParams::apply(NAME).force(), &lease)).await {
            Ok(answer) => answer.map(drop).map_err(|error| keelson_client::describe(&error)),
            Err(_) => Err("the API server did not answer in time".into()),
        }
    }
}
