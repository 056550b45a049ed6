//! The CSI drivers that are registered on this node.

mod announce;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use keelson_conventions::names;
use tokio::sync::watch;
use tokio::time::timeout;

use self::announce::Announcer;
pub use self::announce::CONTROLLER_ATTACHES;
use crate::Host;
use crate::error::{Error, Result};
use crate::rpc::Peer;
use crate::wire::csi::{NodeGetInfo, NodeInfo};

/// Long enough for a driver that was there before the kubelet started to be found again.
const ARRIVAL_PATIENCE: Duration = Duration::from_secs(2);
const LONGEST_NAME: usize = 63;

/// Finds a driver by name.
#[derive(Clone)]
pub struct Drivers {
    registered: watch::Sender<BTreeMap<String, Vec<Arc<Instance>>>>,
    announcer: Option<Arc<Announcer>>,
    patience: Duration,
}

/// While a driver is replaced, two instances may be registered. The later one serves.
struct Instance {
    peer: Peer,
    info: NodeInfo,
}

/// Keeps an instance registered until it is dropped.
pub(crate) struct Registration {
    drivers: Drivers,
    name: String,
    instance: Arc<Instance>,
}

impl Drivers {
    pub(crate) fn new(host: &Host) -> Self {
        let announcer = host.client.clone().map(|client| Arc::new(Announcer::new(client, host.node.clone())));
        Self { registered: watch::Sender::default(), announcer, patience: host.patience }
    }

    pub async fn get(&self, name: &str) -> Result<Peer> {
        let mut changes = self.registered.subscribe();
        drop(timeout(ARRIVAL_PATIENCE, changes.wait_for(|drivers| drivers.contains_key(name))).await);
        self.find(name).ok_or_else(|| Error::NoDriver(name.into()))
    }

    /// Does not wait for a driver that may be about to register.
    pub fn find(&self, name: &str) -> Option<Peer> {
        self.serving(name).map(|instance| instance.peer.clone())
    }

    /// Ends when a driver comes or goes.
    pub async fn changed(&self) {
        let _ = self.registered.subscribe().changed().await;
    }

    /// Makes the node's CSINode, which schedulers and autoscalers expect even if it lists no driver.
    pub(crate) async fn introduce_node(self) {
        self.announce_persistently(None).await;
    }

    pub(crate) async fn register(&self, name: &str, endpoint: &Path) -> Result<Registration> {
        // The name becomes a step of a path.
        if name.len() > LONGEST_NAME || !names::dns_subdomain(&name.to_ascii_lowercase()).is_empty() {
            return Err(Error::Invalid(format!("{name:?} is not a valid name for a CSI driver")));
        }
        let peer = Peer::new(endpoint, self.patience)?;
        let failed = |cause| Error::Call { plugin: format!("CSI driver {name}"), cause };
        let info = peer.call(NodeGetInfo {}).await.map_err(failed)?;
        if info.node_id.is_empty() {
            return Err(Error::Invalid(format!("CSI driver {name} gave this node no id")));
        }
        let instance = Arc::new(Instance { peer, info });
        self.registered.send_modify(|drivers| drivers.entry(name.into()).or_default().push(instance.clone()));
        let registration = Registration { drivers: self.clone(), name: name.into(), instance };
        self.announce(Some(name)).await?;
        tracing::info!(driver = name, "registered a CSI driver");
        Ok(registration)
    }

    fn serving(&self, name: &str) -> Option<Arc<Instance>> {
        self.registered.borrow().get(name)?.last().cloned()
    }

    /// Makes the API say of a driver what holds when its turn comes, so the order of announcements does not matter.
    async fn announce(&self, name: Option<&str>) -> Result<()> {
        let Some(announcer) = &self.announcer else { return Ok(()) };
        let _turn = announcer.turn.lock().await;
        let instance = name.and_then(|name| self.serving(name));
        Box::pin(announcer.announce(name.map(|name| (name, instance.as_ref().map(|it| &it.info))))).await
    }

    async fn announce_persistently(&self, name: Option<&str>) {
        let mut backoff = keelson_client::Backoff::new(Duration::from_secs(1), Duration::from_secs(120));
        while let Err(error) = self.announce(name).await {
            tracing::warn!("{error}; retrying");
            tokio::time::sleep(backoff.fail()).await;
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.drivers.registered.send_modify(|drivers| {
            drivers.retain(|_, instances| {
                instances.retain(|instance| !Arc::ptr_eq(instance, &self.instance));
                !instances.is_empty()
            });
        });
        let (drivers, name) = (self.drivers.clone(), std::mem::take(&mut self.name));
        tokio::spawn(async move { drivers.announce_persistently(Some(&name)).await });
    }
}
