//! Asks the runtime how it is: often while the node is not ready, and rarely once it is.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{ContainerImage, NodeRuntimeHandler, NodeRuntimeHandlerFeatures};
use keelson_cri::v1;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use crate::kubelet::Kubelet;

/// A runtime that restarts within this time does not make the node unready: its containers keep running.
const OUTAGE_PATIENCE: Duration = Duration::from_secs(30);
const CALL_LIMIT: Duration = Duration::from_secs(10);
const QUICKEST_CHECK: Duration = Duration::from_millis(25);
const SLOWEST_CHECK_WHILE_UNREADY: Duration = Duration::from_secs(1);
const NAMES_PER_IMAGE: usize = 5;

/// What the runtime can do for a pod now.
#[derive(Clone, Copy, Default)]
pub(crate) struct Abilities {
    pub network: bool,
    /// Whether all of its handlers can.
    pub recursive_read_only: bool,
}

#[derive(Clone, Default, PartialEq)]
pub(super) struct Health {
    /// Why the node is not ready.
    pub faults: Vec<String>,
    pub images: Vec<ContainerImage>,
    pub handlers: Vec<NodeRuntimeHandler>,
    pub strict_groups: Option<bool>,
}

pub(super) async fn follow(kubelet: Arc<Kubelet>, sender: watch::Sender<Health>) {
    if kubelet.simulation.is_some() {
        sender.send_replace(Health::default());
        return sender.closed().await;
    }
    let runtime = kubelet.runtime.with_deadline(CALL_LIMIT);
    let (mut answered, mut was_ready) = (Instant::now(), Instant::now());
    let (mut health, mut announced, mut told_cidr) = (None::<Health>, false, String::new());
    loop {
        // Runtimes that configure their network from a template wait for this.
        let cidr = kubelet
            .node_object
            .borrow()
            .spec
            .as_ref()
            .and_then(|spec| spec.pod_cidrs.as_ref())
            .map(|all| all.join(","));
        if let Some(cidr) = cidr.filter(|cidr| *cidr != told_cidr)
            && runtime.update_pod_cidr(&cidr).await.is_ok()
        {
            told_cidr = cidr;
        }
        match tokio::try_join!(runtime.status(false), runtime.list_images()) {
            Ok((status, images)) => {
                answered = Instant::now();
                kubelet.abilities.send_replace(Abilities::of(&status));
                health = Some(Health::of(&status, images, kubelet.config().node_status_max_images));
            }
            Err(error) if answered.elapsed() > OUTAGE_PATIENCE => {
                health.get_or_insert_default().faults = vec![format!("container runtime is down: {}", error.message())];
            }
            Err(_) => {}
        }
        if let Some(health) = health.as_ref().filter(|health| !announced || **health != *sender.borrow()) {
            sender.send_replace(health.clone());
            announced = true;
        }
        if health.as_ref().is_some_and(|health| health.faults.is_empty()) {
            sleep(kubelet.config().node_status_update_frequency.0).await;
            was_ready = Instant::now();
        } else {
            sleep((was_ready.elapsed() / 50).clamp(QUICKEST_CHECK, SLOWEST_CHECK_WHILE_UNREADY)).await;
        }
    }
}

impl Abilities {
    fn of(status: &v1::StatusResponse) -> Self {
        let handlers = &status.runtime_handlers;
        let recursive = |handler: &v1::RuntimeHandler| handler.features.is_some_and(|it| it.recursive_read_only_mounts);
        Self {
            network: fault(status, "NetworkReady").is_none(),
            recursive_read_only: !handlers.is_empty() && handlers.iter().all(recursive),
        }
    }
}

impl Health {
    fn of(status: &v1::StatusResponse, mut images: Vec<v1::Image>, most_images: i32) -> Self {
        let conditions = [("RuntimeReady", "container runtime"), ("NetworkReady", "container runtime network")];
        let faults = conditions.map(|(kind, subject)| Some(format!("{subject} not ready: {}", fault(status, kind)?)));
        images.sort_by(|one, other| other.size.cmp(&one.size).then_with(|| one.id.cmp(&other.id)));
        images.truncate(usize::try_from(most_images).unwrap_or(usize::MAX));
        let images = images.into_iter().map(|image| ContainerImage {
            names: Some(image.repo_digests.into_iter().chain(image.repo_tags).take(NAMES_PER_IMAGE).collect()),
            size_bytes: i64::try_from(image.size).ok(),
        });
        let mut handlers: Vec<_> = status.runtime_handlers.iter().map(handler).collect();
        handlers.sort_by(|one, other| one.name.cmp(&other.name));
        Self {
            faults: faults.into_iter().flatten().collect(),
            images: images.collect(),
            handlers,
            strict_groups: status.features.as_ref().map(|features| features.supplemental_groups_policy),
        }
    }
}

fn handler(handler: &v1::RuntimeHandler) -> NodeRuntimeHandler {
    let features = NodeRuntimeHandlerFeatures {
        recursive_read_only_mounts: handler.features.as_ref().map(|features| features.recursive_read_only_mounts),
        user_namespaces: Some(false),
    };
    NodeRuntimeHandler { name: Some(handler.name.clone()), features: Some(features) }
}

fn fault(status: &v1::StatusResponse, kind: &str) -> Option<String> {
    match status.status.iter().flat_map(|status| &status.conditions).find(|condition| condition.r#type == kind) {
        Some(condition) if condition.status => None,
        Some(condition) => Some(format!("{kind}=false reason:{} message:{}", condition.reason, condition.message)),
        None => Some(format!("the runtime does not report {kind}")),
    }
}
