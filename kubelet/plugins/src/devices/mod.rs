//! The device plugins that are registered on this node, and the health of their devices.

mod access;
mod allocate;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures::{FutureExt, StreamExt};
use keelson_client::Backoff;
use keelson_conventions::names;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::error::{Error, Result};
use crate::files;
use crate::ledger::Ledger;
use crate::rpc::{self, Call, Peer, Status};
use crate::wire::devices::{Device, GetDevicePluginOptions, ListAndWatch, Options, Register, UNHEALTHY, VERSION};

/// No call to a device plugin may take longer, whatever CSI drivers are allowed.
const LONGEST_CALL: Duration = Duration::from_secs(30);
/// How long a plugin has to register after the kubelet has restarted, then to listen, and then to list its devices.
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
    /// Set from the plugin's first list on, so that no device is picked from the list of an earlier one.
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
            devices.link(resource, async move {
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
            self.register(&resource_name, &folder.join(endpoint.trim_start_matches('/'))).await.map(drop)
        };
        outcome.map_err(|error| {
            tracing::warn!("cannot register the device plugin of {resource_name:?}: {error}");
            Status::unknown(error.to_string())
        })
    }

    /// The plugin is followed until it ends its lists, another takes its place, or the token is cancelled.
    pub(crate) async fn register(&self, resource: &str, socket: &Path) -> Result<CancellationToken> {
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
        let departure = CancellationToken::new();
        self.link(resource.into(), self.clone().follow(plugin, departure.clone()));
        tracing::info!(resource, "registered a device plugin");
        Ok(departure)
    }

    fn link(&self, resource: String, task: impl Future<Output = ()> + Send + 'static) {
        self.links.send_modify(|links| {
            links.insert(resource, Link { plugin: None, _task: AbortOnDropHandle::new(tokio::spawn(task)) });
        });
    }

    async fn follow(self, plugin: Plugin, departure: CancellationToken) {
        let resource = plugin.resource.clone();
        let why = departure.run_until_cancelled(self.take_lists(plugin)).await;
        tracing::warn!("lost the device plugin of {resource}: {}", why.as_deref().unwrap_or("its socket is gone"));
        self.lose(&resource).await;
    }

    /// Returns why the lists have ended.
    async fn take_lists(&self, plugin: Plugin) -> String {
        let peer = plugin.peer.clone();
        let mut lists = async move { peer.follow(ListAndWatch {}).await }.boxed().flatten_stream();
        let mut next = match timeout(ARRIVAL_PATIENCE, lists.next()).await {
            Ok(first) => first,
            Err(_) => {
                tracing::warn!("the device plugin of {} has registered, but lists no devices", plugin.resource);
                self.distrust(&plugin.resource).await;
                lists.next().await
            }
        };
        loop {
            match next {
                Some(Ok(list)) => self.list(&plugin.resource, list.devices, Some(plugin.clone())).await,
                Some(Err(failure)) => return failure.to_string(),
                None => return "it ended ListAndWatch".into(),
            }
            next = lists.next().await;
        }
    }

    async fn lose(&self, resource: &str) {
        self.distrust(resource).await;
        sleep(MEMORY).await;
        self.list(resource, Vec::new(), None).await;
    }

    async fn distrust(&self, resource: &str) {
        let known = self.ledger.read(|book| book.devices.get(resource).cloned()).unwrap_or_default();
        let devices = known.into_iter().map(|it| Device { health: UNHEALTHY.into(), ..it }).collect();
        self.list(resource, devices, None).await;
    }

    async fn list(&self, resource: &str, mut devices: Vec<Device>, plugin: Option<Plugin>) {
        devices.sort_by(|a, b| a.id.cmp(&b.id));
        devices.dedup_by(|a, b| a.id == b.id);
        self.ledger.update(|book| book.devices.insert(resource.into(), devices.clone()) != Some(devices));
        self.links.send_modify(|links| {
            if let Some(link) = links.get_mut(resource) {
                link.plugin = plugin;
            }
        });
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
    use crate::testing::{Node, RESOURCE, pod, widgets};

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

    #[tokio::test]
    async fn a_plugin_that_lists_nothing_has_no_healthy_device_until_it_does() {
        let (node, pod) = (Node::start(json!({}), &[]), pod(&[], &[("app", 1)]));
        node.plug_in("old", "DevicePlugin", RESOURCE).await.list(&["x"]);
        node.offers(&["x"]).await;
        let silent = node.plug_in("silent", "DevicePlugin", RESOURCE).await;
        // Lets the last call of that registration end, whose deadline a paused clock would overtake.
        node.plug_in("witness", "CSIPlugin", "witness").await;

        tokio::time::pause();
        let error = widgets(&node, &pod).await.unwrap_err().to_string();
        assert!(error.contains("has not listed its devices"), "{error}");
        node.offers(&[]).await;
        tokio::time::resume();

        silent.list(&["y"]);
        assert_eq!(widgets(&node, &pod).await.unwrap(), ["silent=y"]);
    }
}
