//! What the kubelet asks of all this, at each point of a pod's life.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt};
use k8s_openapi::api::core::v1::{Container, Node, NodeStatus, Pod, PodSpec};
use keelson_conventions::Quantity;
use keelson_cri::Runtime;
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, watch};

use crate::cpus::{Cpus, StaticPolicy, exclusive_cpus, keep_pinned, may_pin};
use crate::devices::Devices;
use crate::error::{Error, Result};
use crate::ledger::{Book, Ledger, Seat};
use crate::wire::devices::HEALTHY;
use crate::{CpuSet, Drivers, Equipment, files, pod_resources, registry};

/// Something that the kubelet offers to other programs on its node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Interface {
    #[serde(rename = "CSI")]
    Csi,
    DevicePlugin,
    PodResources,
}

/// The kubelet, as far as plugins need it.
pub struct Host {
    pub root_dir: PathBuf,
    pub interfaces: Vec<Interface>,
    /// The limit on one call to a plugin.
    pub patience: Duration,
    pub cpu_policy: Option<StaticPolicy>,
    pub runtime: Runtime,
    /// Absent in standalone mode.
    pub client: Option<kube::Client>,
    pub node: watch::Receiver<Arc<Node>>,
    /// The pods that were admitted and have not finished.
    pub active_pods: Box<dyn Fn() -> Vec<Arc<Pod>> + Send + Sync>,
}

/// It must be used from one thread: no other pod may come between a look at what is free and the taking of it.
#[derive(Clone)]
pub struct Plugins(Arc<Parts>);

struct Parts {
    host: Host,
    ledger: Arc<Ledger>,
    drivers: Drivers,
    devices: Devices,
    cpus: Option<Arc<Cpus>>,
    /// By pod uid. A pod's containers are created side by side, and each sees to it that the pod has its share.
    turns: Mutex<HashMap<String, Arc<Mutex<()>>>>,
}

impl Plugins {
    /// Reads what an earlier kubelet assigned, and opens the node to plugins.
    pub fn start(host: Host) -> Result<Self> {
        let ledger = Arc::new(Ledger::open(host.root_dir.join("assignments.json"))?);
        let cpus = host.cpu_policy.clone().map(Cpus::of_machine).transpose()?.map(Arc::new);
        let (drivers, devices) = (Drivers::new(&host), Devices::new(ledger.clone(), host.patience));
        let plugins = Self(Arc::new(Parts { host, ledger, drivers, devices, cpus, turns: Mutex::default() }));
        let boot = procfs::sys::kernel::random::boot_id().map_err(Error::BootId)?;
        plugins.ledger().update(|book| {
            book.enter_boot(boot.trim().into());
            take_back_all_but(&plugins.assignable_cpus(), book)
        });
        if let Some(cpus) = plugins.0.cpus.clone() {
            tokio::spawn(keep_pinned(cpus, plugins.0.ledger.clone(), plugins.0.host.runtime.clone()));
        }
        plugins.open();
        Ok(plugins)
    }

    /// An interface that cannot be opened is no reason to keep other pods from running.
    fn open(&self) {
        fn run(task: Result<impl Future<Output = ()> + Send + 'static>) {
            match task {
                Ok(task) => drop(tokio::spawn(task)),
                Err(error) => tracing::error!("some plugins will not work on this node: {error}"),
            }
        }
        let root = &self.0.host.root_dir;
        if self.offers(Interface::Csi) {
            // Drivers' manifests mount these folders, and expect to find them.
            let made = ["plugins", "pods"].iter().try_for_each(|name| files::create_folder(&root.join(name)));
            run(made.map(|()| self.drivers().clone().introduce_node()));
        }
        if self.offers(Interface::DevicePlugin) {
            run(self.devices().clone().serve(root.join("device-plugins")));
        }
        if self.offers(Interface::Csi) || self.offers(Interface::DevicePlugin) {
            run(registry::watch(root.join("plugins_registry"), self.clone()));
        }
        if self.offers(Interface::PodResources) {
            run(pod_resources::serve(&root.join("pod-resources"), self.clone()));
        }
    }

    pub fn drivers(&self) -> &Drivers {
        &self.0.drivers
    }

    /// Gives the pod's containers their devices and exclusive CPUs. It may be cancelled and repeated.
    pub async fn assign(&self, pod: &Pod) -> Result<()> {
        let mut needs = Vec::new();
        for (seat, _) in Seat::all(pod) {
            let pinning = pod.spec.as_ref().filter(|_| self.0.cpus.is_some());
            let cpus = pinning.map_or(0, |spec| exclusive_cpus(spec, seat.container));
            let devices = self.devices().wanted(seat);
            if cpus > 0 || !devices.is_empty() {
                needs.push((seat, cpus, devices));
            }
        }
        if needs.is_empty() {
            return Ok(());
        }
        let turn = self.0.turns.lock().await.entry(pod.metadata.uid.clone().unwrap_or_default()).or_default().clone();
        let _turn = turn.lock().await;
        for (seat, count, devices) in needs {
            if let Some(cpus) = self.0.cpus.as_ref().filter(|_| count > 0) {
                self.assign_cpus(cpus, seat, count).await?;
            }
            for (resource, count) in devices {
                Box::pin(self.devices().allocate(seat, &resource, count)).await?;
            }
        }
        self.ledger().save().await
    }

    async fn assign_cpus(&self, cpus: &Cpus, seat: Seat<'_>, count: usize) -> Result<()> {
        if self.ledger().read(|book| book.holding(seat).is_none_or(|holding| holding.cpus.0.is_empty())) {
            let picked = self.ledger().wait_for(self.0.host.patience, |book| cpus.pick(book, seat, count)).await?;
            self.ledger().update(|book| {
                book.holding_mut(seat).cpus = picked;
                true
            });
        }
        Ok(())
    }

    /// What a container holds. A pod from before a reboot, or from a kubelet with other settings, gets its share first.
    pub async fn equipment(&self, pod: &Pod, container: &Container) -> Result<Equipment<'_>> {
        self.assign(pod).await?;
        let holding = self.ledger().read(|book| book.holding(Seat { pod, container }).cloned()).unwrap_or_default();
        Ok(Equipment { plugins: self, holding })
    }

    /// Frees what a pod held, once its containers have stopped.
    pub async fn release(&self, uid: &str) {
        self.0.turns.lock().await.remove(uid);
        // A holding that stays on disk is harmless: the next kubelet finds that its pod is gone.
        if self.ledger().update(|book| book.pods.remove(uid).is_some())
            && let Err(error) = self.ledger().save().await
        {
            tracing::warn!("{error}");
        }
    }

    /// The pods that hold something.
    pub fn pod_uids(&self) -> Vec<String> {
        self.ledger().read(|book| book.pods.keys().cloned().collect())
    }

    /// Whether a device plugin provides the resource, or lately did.
    pub fn provides(&self, resource: &str) -> bool {
        self.ledger().read(|book| book.devices.contains_key(resource))
    }

    /// Whether the static CPU policy applies to the pod, so that it cannot be resized.
    pub fn may_pin(&self, spec: &PodSpec) -> bool {
        self.0.cpus.is_some() && may_pin(spec)
    }

    /// Adds the devices to the node's capacity, and the healthy ones to its allocatable.
    pub fn describe(&self, status: &mut NodeStatus) {
        let amount = |count: usize| Quantity::from_value(count.try_into().unwrap_or(i64::MAX)).into();
        self.ledger().read(|book| {
            for (resource, devices) in &book.devices {
                let healthy = devices.iter().filter(|device| device.health == HEALTHY).count();
                status.capacity.get_or_insert_default().insert(resource.clone(), amount(devices.len()));
                status.allocatable.get_or_insert_default().insert(resource.clone(), amount(healthy));
            }
        });
    }

    /// Yields whenever [`Self::describe`] may have something new to say.
    pub fn changes(&self) -> BoxStream<'static, ()> {
        stream::unfold(self.ledger().subscribe(), |mut book| async move { Some((book.changed().await.ok()?, book)) })
            .boxed()
    }

    pub(crate) fn offers(&self, interface: Interface) -> bool {
        self.0.host.interfaces.contains(&interface)
    }

    pub(crate) fn devices(&self) -> &Devices {
        &self.0.devices
    }

    pub(crate) fn cpus(&self) -> Option<&Cpus> {
        self.0.cpus.as_deref()
    }

    pub(crate) fn ledger(&self) -> &Ledger {
        &self.0.ledger
    }

    pub(crate) fn active_pods(&self) -> Vec<Arc<Pod>> {
        (self.0.host.active_pods)()
    }

    pub(crate) fn assignable_cpus(&self) -> BTreeSet<u32> {
        self.cpus().map(Cpus::assignable).unwrap_or_default()
    }
}

/// After a change of the settings or the machine, a container may hold CPUs that can no longer be assigned.
fn take_back_all_but(assignable: &BTreeSet<u32>, book: &mut Book) -> bool {
    let mut has_changed = false;
    for (uid, containers) in &mut book.pods {
        for (name, holding) in containers.iter_mut().filter(|(_, holding)| !holding.cpus.0.is_subset(assignable)) {
            tracing::warn!(uid, container = name, "CPUs {} are no longer its own", holding.cpus);
            (holding.cpus, has_changed) = (CpuSet::default(), true);
        }
    }
    has_changed
}
