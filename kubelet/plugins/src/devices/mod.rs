//! The device plugins that are registered on this node, and the health of their devices.

mod access;
mod allocate;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use keelson_client::Backoff;
use keelson_conventions::names;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::error::{Error, Result};
use crate::files;
use crate::ledger::Ledger;
use crate::rpc::{self, Call, Peer, Status};
use crate::wire::devices::{Device, GetDevicePluginOptions, ListAndWatch, Options, Register, VERSION};

/// No call to a device plugin may take longer, whatever CSI drivers are allowed.
const LONGEST_CALL: Duration = Duration::from_secs(30);
/// How long a plugin has to listen after it has registered, and to register after the kubelet has restarted.
const ARRIVAL_PATIENCE: Duration = Duration::from_secs(10);
/// How long a lost plugin's devices still count as capacity.
const MEMORY: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub(crate) struct Devices {
    ledger: Arc<Ledger>,
    /// By resource name.
    links: watch::Sender<BTreeMap<String, Link>>,
    patience: Duration,
}

/// A new registration replaces the link, and with it the task that follows or mourns the previous plugin.
struct Link {
    plugin: Option<Plugin>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Clone)]
struct Plugin {
    resource: String,
    peer: Peer,
    options: Options,
}

impl Plugin {
    async fn call<C: Call>(&self, request: C) -> Result<C::Answer> {
        let failed = |cause| Error::Call { plugin: format!("the device plugin of {}", self.resource), cause };
        self.peer.call(request).await.map_err(failed)
    }
}

impl Devices {
    /// The devices that an earlier kubelet knew keep their health for a moment, so that a restart shows nowhere.
    pub(crate) fn new(ledger: Arc<Ledger>, patience: Duration) -> Self {
        let devices = Self { ledger, links: watch::Sender::default(), patience };
        for resource in devices.ledger.read(|book| book.devices.keys().cloned().collect::<Vec<_>>()) {
            let (own, name) = (devices.clone(), resource.clone());
            devices.link(resource, None, async move {
                sleep(ARRIVAL_PATIENCE).await;
                own.lose(&name).await;
            });
        }
        devices
    }

    /// Takes registrations on the kubelet's socket in `folder`.
    pub(crate) fn serve(self, folder: PathBuf) -> Result<impl Future<Output = ()>> {
        Ok(rpc::serve(files::listen_in(&folder)?, move |method, request| match method {
            Register::METHOD => rpc::answer(request, |request: Register| self.clone().accept(request, folder.clone())),
            other => rpc::unknown(other),
        }))
    }

    async fn accept(self, request: Register, folder: PathBuf) -> Result<(), Status> {
        let Register { version, endpoint, resource_name } = request;
        let outcome = if version != VERSION {
            Err(Error::Invalid(format!("the API version {version:?} is not supported, only {VERSION:?} is")))
        } else if endpoint.split('/').any(|step| step == "..") {
            Err(Error::Invalid(format!("the endpoint {endpoint:?} is not in {}", folder.display())))
        } else {
            self.register(&resource_name, &folder.join(endpoint.trim_start_matches('/'))).await
        };
        outcome.map_err(|error| {
            tracing::warn!("cannot register the device plugin of {resource_name:?}: {error}");
            Status::unknown(error.to_string())
        })
    }

    pub(crate) async fn register(&self, resource: &str, socket: &Path) -> Result<()> {
        if !is_extended(resource) {
            return Err(Error::Invalid(format!("the ResourceName {resource:?} is invalid")));
        }
        let peer = Peer::new(socket, self.patience.min(LONGEST_CALL))?;
        let mut plugin = Plugin { resource: resource.into(), peer, options: Options::default() };
        let (deadline, mut backoff) = (Instant::now() + ARRIVAL_PATIENCE, Backoff::default());
        plugin.options = loop {
            match plugin.call(GetDevicePluginOptions {}).await {
                Err(Error::Call { cause, .. }) if !cause.is_final() && Instant::now() < deadline => {}
                options => break options?,
            }
            sleep(backoff.fail()).await;
        };
        self.link(resource.into(), Some(plugin.clone()), self.clone().follow(plugin));
        tracing::info!(resource, "registered a device plugin");
        Ok(())
    }

    fn link(&self, resource: String, plugin: Option<Plugin>, task: impl Future<Output = ()> + Send + 'static) {
        self.links.send_modify(|links| {
            links.insert(resource, Link { plugin, _task: AbortOnDropHandle::new(tokio::spawn(task)) });
        });
    }

    async fn follow(self, plugin: Plugin) {
        let mut lists = plugin.peer.follow(ListAndWatch {}).await;
        let why = loop {
            match lists.next().await {
                Some(Ok(list)) => self.list(&plugin.resource, list.devices).await,
                Some(Err(failure)) => break failure.to_string(),
                None => break "it ended ListAndWatch".into(),
            }
        };
        tracing::warn!("lost the device plugin of {}: {why}", plugin.resource);
        self.lose(&plugin.resource).await;
    }

    async fn lose(&self, resource: &str) {
        self.links.send_modify(|links| links.get_mut(resource).into_iter().for_each(|link| link.plugin = None));
        let known = self.ledger.read(|book| book.devices.get(resource).cloned()).unwrap_or_default();
        self.list(resource, known.into_iter().map(|it| Device { health: "Unhealthy".into(), ..it }).collect()).await;
        sleep(MEMORY).await;
        self.list(resource, Vec::new()).await;
    }

    async fn list(&self, resource: &str, mut devices: Vec<Device>) {
        devices.sort_by(|a, b| a.id.cmp(&b.id));
        devices.dedup_by(|a, b| a.id == b.id);
        self.ledger.update(|book| book.devices.insert(resource.into(), devices.clone()) != Some(devices));
        if let Err(error) = self.ledger.save().await {
            tracing::warn!("{error}");
        }
    }

    async fn plugin(&self, resource: &str) -> Result<Plugin> {
        let find = |links: &BTreeMap<String, Link>| links.get(resource)?.plugin.clone();
        let mut changes = self.links.subscribe();
        drop(timeout(ARRIVAL_PATIENCE.min(self.patience), changes.wait_for(|links| find(links).is_some())).await);
        let plugin = find(&self.links.borrow());
        plugin.ok_or_else(|| Error::NoPlugin(resource.into()))
    }
}

/// Whether a plugin may offer this resource. Quotas put `requests.` before its name, so that must be valid too.
fn is_extended(resource: &str) -> bool {
    resource.contains('/')
        && !resource.contains("kubernetes.io/")
        && !resource.starts_with("requests.")
        && names::qualified_name(&format!("requests.{resource}")).is_empty()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::from_json;

    #[test]
    fn a_plugin_cannot_offer_the_nodes_own_resources() {
        assert!(is_extended("example.com/gpu"));
        for name in ["", "cpu", "kubernetes.io/gpu", "a.kubernetes.io/gpu", "requests.a/b", "a/b/c", "a.com/b c"] {
            assert!(!is_extended(name), "{name}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn the_devices_of_a_plugin_that_does_not_come_back_turn_unhealthy_and_then_go() {
        let folder = tempfile::tempdir().unwrap();
        let ledger = Arc::new(Ledger::open(folder.path().join("assignments.json")).unwrap());
        ledger.update(|book| book.devices.insert("a/b".into(), from_json(json!([{"health": "Healthy"}]))).is_none());
        let _devices = Devices::new(ledger.clone(), LONGEST_CALL);
        for (seconds, expected) in [(9, Some("Healthy")), (2, Some("Unhealthy")), (301, None)] {
            sleep(Duration::from_secs(seconds)).await;
            assert_eq!(
                ledger.read(|book| book.devices["a/b"].first().map(|it| it.health.clone())).as_deref(),
                expected
            );
        }
    }
}
