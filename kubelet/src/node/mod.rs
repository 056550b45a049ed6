//! The node as the API sees it: its registration, its status and its lease.

mod cloud;
mod health;
mod identity;
mod lease;
mod status;

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, NodeSpec, NodeStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use keelson_client::{Backoff, describe, status_code};
use kube::ResourceExt;
use kube::api::{Api, Patch, PatchParams, PostParams};
use kube::runtime::watcher::Event;
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

pub(crate) use self::cloud::Cloud;
use self::cloud::PROVIDED_IP;
pub(crate) use self::health::Abilities;
use self::health::Health;
pub(crate) use self::identity::{addresses, name, reference};
use self::status::Facts;
pub(crate) use self::status::VERSION;
use crate::kubelet::Kubelet;
use crate::pod::Message;

/// The Node that this kubelet would create, before the runtime has been asked how it is.
pub(crate) fn registration(kubelet: &Kubelet, mut labels: BTreeMap<String, String>) -> Node {
    let config = kubelet.config();
    let status = status::desired(&NodeStatus::default(), &Facts::of(kubelet, &Health::default()), Timestamp::now());
    let architecture = status.node_info.as_ref().map(|info| info.architecture.as_str()).unwrap_or_default();
    labels.insert("kubernetes.io/hostname".into(), kubelet.node_name.clone());
    for domain in ["kubernetes.io", "beta.kubernetes.io"] {
        labels.extend([(format!("{domain}/os"), "linux".into()), (format!("{domain}/arch"), architecture.into())]);
    }
    let mut taints = config.register_with_taints.clone();
    taints.extend(kubelet.cloud.taint().filter(|own| config.register_with_taints.iter().all(|it| it.key != own.key)));
    let provided_ip = kubelet.cloud.annotation().map(|ips| (PROVIDED_IP.to_owned(), ips));
    let annotations =
        Some(provided_ip.into_iter().chain([(keelson_plugins::CONTROLLER_ATTACHES.into(), "true".into())]).collect());
    let spec = NodeSpec {
        provider_id: Some(config.provider_id.clone()).filter(|id| !id.is_empty()),
        taints: Some(taints).filter(|taints| !taints.is_empty()),
        ..NodeSpec::default()
    };
    let metadata = ObjectMeta {
        name: Some(kubelet.node_name.clone()),
        labels: Some(labels),
        annotations,
        ..ObjectMeta::default()
    };
    Node { metadata, spec: Some(spec), status: Some(status) }
}

/// Watches the runtime's health and, if there is an API server, keeps the Node and its lease there.
pub(crate) async fn maintain(kubelet: Arc<Kubelet>, registration: Node) {
    let (sender, mut health) = watch::channel(Health::default());
    tokio::spawn(health::follow(kubelet.clone(), sender));
    let Some(client) = kubelet.client.clone() else { return };
    tokio::spawn(lease::renew(kubelet.clone(), client.clone()));
    // Nothing is written before the runtime has answered, so a restart never shows the node as not ready.
    let _ = health.changed().await;
    let reporter = Reporter { kubelet, api: Api::all(client), registration, stored: Stored::Unknown, written: None };
    Box::pin(reporter.run(health)).await;
}

struct Reporter {
    kubelet: Arc<Kubelet>,
    api: Api<Node>,
    registration: Node,
    stored: Stored,
    /// The status last sent, what the API made of it, and when.
    written: Option<Box<(NodeStatus, Option<NodeStatus>, Instant)>>,
}

enum Stored {
    Unknown,
    Absent,
    Present(Arc<Node>),
}

impl Reporter {
    async fn run(mut self, mut health: watch::Receiver<Health>) {
        let mut events = self.kubelet.watch(self.api.clone(), &format!("metadata.name={}", self.kubelet.node_name));
        let mut equipment = self.kubelet.device_and_volume_changes();
        let mut pressure = self.kubelet.pressure.subscribe();
        let (mut configs, mut shutting_down) =
            (self.kubelet.config.subscribe(), self.kubelet.shutting_down.subscribe());
        let (mut backoff, mut next, mut listed) = (Backoff::default(), Instant::now(), None);
        loop {
            tokio::select! {
                Some(event) = events.next() => match event {
                    Event::Init => listed = None,
                    Event::InitApply(node) => listed = Some(node),
                    Event::InitDone => self.store(listed.take()),
                    Event::Apply(node) => self.store(Some(node)),
                    Event::Delete(_) => self.store(None),
                },
                Ok(()) = health.changed() => {}
                Ok(()) = pressure.changed() => {}
                Some(()) = equipment.next() => {}
                Ok(()) = configs.changed() => {}
                Ok(()) = shutting_down.changed() => {}
                () = sleep_until(next) => {}
            }
            let health = health.borrow_and_update().clone();
            next = Instant::now();
            match Box::pin(self.reconcile(&health)).await {
                Ok(()) => {
                    backoff.reset();
                    next += self.kubelet.config().node_status_update_frequency.0;
                }
                Err(error) => {
                    if status_code(&error).is_some_and(|code| code != 409) {
                        tracing::warn!("cannot report the node, retrying: {}", describe(&error));
                    }
                    next += backoff.fail();
                }
            }
        }
    }

    fn store(&mut self, node: Option<Node>) {
        self.stored = node.map(Arc::new).map_or(Stored::Absent, Stored::Present);
        if let Stored::Present(node) = &self.stored {
            let before = self.kubelet.host_ips();
            self.kubelet.node_object.send_replace(node.clone());
            if self.kubelet.host_ips() != before {
                self.kubelet.pods.all().iter().for_each(|pod| pod.send(Message::Assigned));
            }
        }
    }

    /// A Node that exists already may have been made by an administrator, or by a kubelet with other flags.
    async fn adopt(&self, node: Arc<Node>) -> kube::Result<Arc<Node>> {
        let provided = self.kubelet.cloud.annotation();
        let is_own = |key: &str| {
            key.split_once("kubernetes.io/")
                .is_some_and(|parts| matches!(parts, ("" | "beta.", "hostname" | "os" | "arch")))
        };
        let mut labels = self.registration.labels().clone();
        labels.retain(|key, value| self.written.is_none() && is_own(key) && node.labels().get(key) != Some(value));
        if labels.is_empty() && node.annotations().get(PROVIDED_IP) == provided.as_ref() {
            return Ok(node);
        }
        let patch = Patch::Merge(json!({"metadata": {"labels": labels, "annotations": {PROVIDED_IP: provided}}}));
        self.api.patch(&self.kubelet.node_name, &PatchParams::default(), &patch).await.map(Arc::new)
    }

    async fn reconcile(&mut self, health: &Health) -> kube::Result<()> {
        let (kubelet, now) = (self.kubelet.clone(), Timestamp::now());
        let facts = Facts::of(&kubelet, health);
        let node = match &self.stored {
            // A node that an administrator has deleted stays deleted until its kubelet restarts.
            Stored::Absent if kubelet.config().register_node && self.written.is_none() => {
                let status = Some(status::desired(&NodeStatus::default(), &facts, now));
                let node =
                    self.api.create(&PostParams::default(), &Node { status, ..self.registration.clone() }).await?;
                tracing::info!("registered the node");
                self.store(Some(node));
                return Ok(());
            }
            Stored::Absent | Stored::Unknown => return Ok(()),
            Stored::Present(node) => self.adopt(node.clone()).await?,
        };
        let current = node.status.clone().unwrap_or_default();
        let desired = kubelet.with_devices_and_volumes(status::desired(&current, &facts, now));
        let is_settled = self.written.as_deref().is_some_and(|(sent, made, at)| {
            let is_fresh = at.elapsed() < kubelet.config().node_status_report_frequency.0;
            is_fresh && (desired == current || status::without_times(&desired) == *sent && *made == node.status)
        });
        if is_settled {
            return Ok(());
        }
        // The version makes the write fail if it would undo another's, such as a new condition or resource.
        let patch = json!({
            "metadata": {"resourceVersion": node.metadata.resource_version},
            "status": status::with_heartbeat(desired.clone(), now),
        });
        let made = self.api.patch_status(&kubelet.node_name, &PatchParams::default(), &Patch::Merge(patch)).await?;
        if let Some(recorder) = &kubelet.recorder {
            let subject = reference(&kubelet.node_name);
            if self.written.is_none() {
                recorder.normal(&subject, "Starting", "Starting kubelet.");
            }
            for reason in status::transitions(&current, &desired) {
                recorder.normal(&subject, reason, format!("Node {} status is now: {reason}", kubelet.node_name));
            }
        }
        self.written = Some(Box::new((status::without_times(&desired), made.status.clone(), Instant::now())));
        self.store(Some(made));
        Ok(())
    }
}
