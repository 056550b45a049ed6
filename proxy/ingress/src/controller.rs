//! Keeps the model up to date, and reports on each Ingress in its status and in events.

use std::net::IpAddr;
use std::sync::Arc;

use futures::FutureExt;
use futures::stream::{self, StreamExt};
use k8s_openapi::api::networking::v1::{Ingress, IngressLoadBalancerIngress as Address};
use keelson_client::{Name, Recorder, WorkQueue, describe, status_code};
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, Resource, ResourceExt};
use parking_lot::RwLock;
use serde_json::{Value, json};

use crate::NAME;
use crate::model::Model;
use crate::observe;

/// The most changes that share one rebuilding of the routes.
const BATCH: usize = 256;

pub(crate) struct Controller {
    client: Client,
    recorder: Recorder,
    model: Arc<RwLock<Model>>,
    addresses: Vec<Address>,
    statuses: WorkQueue<Name>,
}

impl Controller {
    pub(crate) fn new(client: Client, model: Arc<RwLock<Model>>, addresses: &[IpAddr]) -> Self {
        let addresses = addresses.iter().map(|ip| Address { ip: Some(ip.to_string()), ..Default::default() }).collect();
        Self {
            recorder: Recorder::new(client.clone(), NAME, None),
            client,
            model,
            addresses,
            statuses: WorkQueue::new(),
        }
    }

    /// Never ends.
    pub(crate) async fn run(&self) {
        tokio::join!(self.observe(), self.write_statuses());
    }

    async fn observe(&self) {
        let mut changes = stream::select_all([observe::ingresses(&self.client)]);
        while let Some(first) = changes.next().await {
            let waiting: Vec<_> = std::iter::from_fn(|| changes.next().now_or_never()?).take(BATCH).collect();
            let mut model = self.model.write();
            [first].into_iter().chain(waiting).for_each(|change| model.absorb(change));
            if changes.len() == 1 && !model.ingresses.is_empty() {
                changes.extend(observe::referents(&self.client));
            }
            self.report(&mut model);
        }
    }

    fn report(&self, model: &mut Model) {
        let Some(problems) = model.settle() else { return };
        for problem in problems {
            if let Some(ingress) = model.ingresses.get(&problem.ingress) {
                self.recorder.warning(&ingress.object_ref(&()), problem.reason, problem.message);
            }
        }
        for (name, ingress) in &model.ingresses {
            if status_change(ingress, model.is_ours(ingress), &self.addresses).is_some() {
                self.statuses.add(name.clone());
            }
        }
    }

    async fn write_statuses(&self) {
        loop {
            let name = self.statuses.next().await;
            let Some(patch) = self.status_patch(&name) else {
                self.statuses.done(&name);
                continue;
            };
            let api = Api::<Ingress>::namespaced(self.client.clone(), &name.namespace);
            match api.patch_status(&name.name, &PatchParams::default(), &Patch::Merge(patch)).await {
                // After a conflict, the watch brings the newer version, and the name is queued again.
                Err(error) if !matches!(status_code(&error), Some(404 | 409)) => {
                    tracing::warn!("cannot write the status of the Ingress {name}: {}", describe(&error));
                    self.statuses.retry(name);
                }
                _ => self.statuses.done(&name),
            }
        }
    }

    fn status_patch(&self, name: &Name) -> Option<Value> {
        let model = self.model.read();
        let ingress = model.ingresses.get(name)?.as_ref();
        let addresses = status_change(ingress, model.is_ours(ingress), &self.addresses)?;
        let metadata = json!({"resourceVersion": ingress.resource_version()});
        Some(json!({"metadata": metadata, "status": {"loadBalancer": {"ingress": addresses}}}))
    }
}

/// The addresses to write, if any must be. From an Ingress that is not ours, only our own are taken away.
pub(crate) fn status_change<'a>(ingress: &Ingress, is_ours: bool, own: &'a [Address]) -> Option<&'a [Address]> {
    let present = ingress.status.as_ref().and_then(|status| status.load_balancer.as_ref()?.ingress.as_deref());
    let shows_ours = present.unwrap_or_default() == own;
    (!own.is_empty() && is_ours != shows_ours).then_some(if is_ours { own } else { &[] })
}
