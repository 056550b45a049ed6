//! Which devices the node has, and which devices and CPUs each container holds.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Container, Pod};
use keelson_conventions::is_sidecar;
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, timeout_at};

use crate::cpus::CpuSet;
use crate::error::{At, Error, Result};
use crate::wire::devices::{Access, Device, HEALTHY, UNHEALTHY};
use crate::write_durably;

const VERSION: u32 = 1;

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Book {
    version: u32,
    /// The run of the machine in which the plugins said what is here.
    #[serde(skip_serializing_if = "String::is_empty")]
    boot: String,
    /// By resource name, as last listed.
    pub devices: BTreeMap<String, Vec<Device>>,
    /// By pod uid and container name. Most pods hold nothing, and are not here.
    pub pods: BTreeMap<String, BTreeMap<String, Holding>>,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Holding {
    pub cpus: CpuSet,
    /// By resource name.
    pub devices: BTreeMap<String, Grant>,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Grant {
    pub ids: BTreeSet<String>,
    /// `None` until the plugin has answered `Allocate`.
    pub access: Option<Access>,
    pub needs_pre_start: bool,
}

/// One container's place in its pod.
#[derive(Clone, Copy)]
pub(crate) struct Seat<'a> {
    pub pod: &'a Pod,
    pub container: &'a Container,
}

impl<'a> Seat<'a> {
    /// In the order of starting, each with whether it lasts as long as the pod.
    pub(crate) fn all(pod: &'a Pod) -> impl Iterator<Item = (Self, bool)> {
        let init =
            pod.spec.iter().flat_map(|spec| spec.init_containers.iter().flatten()).map(|it| (it, is_sidecar(it)));
        let apps = pod.spec.iter().flat_map(|spec| &spec.containers).map(|it| (it, true));
        init.chain(apps).map(move |(container, lasts)| (Self { pod, container }, lasts))
    }

    fn uid(self) -> &'a str {
        self.pod.metadata.uid.as_deref().unwrap_or_default()
    }
}

impl Book {
    /// After a reboot, a device may have no driver yet, and its files may be gone or have other names. So containers
    /// keep their devices, but cannot start before the plugin has been asked again.
    pub(crate) fn enter_boot(&mut self, boot: String) {
        if !self.boot.is_empty() && self.boot != boot {
            self.devices.values_mut().flatten().for_each(|device| device.health = UNHEALTHY.into());
            let holdings = self.pods.values_mut().flat_map(BTreeMap::values_mut);
            holdings.flat_map(|holding| holding.devices.values_mut()).for_each(|grant| grant.access = None);
        }
        self.boot = boot;
    }

    pub(crate) fn healthy<'a>(&'a self, resource: &str) -> impl Iterator<Item = &'a String> + use<'a> {
        let devices = self.devices.get(resource).into_iter().flatten();
        devices.filter(|device| device.health == HEALTHY).map(|device| &device.id)
    }

    pub(crate) fn holding(&self, seat: Seat<'_>) -> Option<&Holding> {
        self.pods.get(seat.uid())?.get(&seat.container.name)
    }

    pub(crate) fn holding_mut(&mut self, seat: Seat<'_>) -> &mut Holding {
        self.pods.entry(seat.uid().into()).or_default().entry(seat.container.name.clone()).or_default()
    }

    pub(crate) fn holdings(&self) -> impl Iterator<Item = &Holding> {
        self.pods.values().flat_map(BTreeMap::values)
    }

    /// What init containers will have left behind by the time that this container starts, and no other has taken.
    pub(crate) fn inheritance<T: Ord + Clone>(
        &self,
        seat: Seat<'_>,
        part: impl Fn(&Holding) -> Option<&BTreeSet<T>>,
    ) -> BTreeSet<T> {
        let mut left = BTreeSet::new();
        for (earlier, lasts) in Seat::all(seat.pod).take_while(|(it, _)| it.container.name != seat.container.name) {
            let Some(held) = self.holding(earlier).and_then(&part) else { continue };
            left = if lasts { &left - held } else { &left | held };
        }
        left
    }
}

/// Why a container cannot have something now.
pub(crate) struct Shortage {
    pub error: Error,
    /// Whether other pods hold what is missing. The node's admission counted them out, so they are on their way out.
    pub may_pass: bool,
}

/// The book, and its copy on disk.
pub(crate) struct Ledger {
    book: watch::Sender<Book>,
    path: PathBuf,
    /// Marks the version that the file has. Its lock keeps writes in order.
    saved: Arc<Mutex<watch::Receiver<Book>>>,
}

impl Ledger {
    pub(crate) fn open(path: PathBuf) -> Result<Self> {
        let mut book = match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Book::default(),
            content => decode(&content.at("read", &path)?).map_err(|why| {
                Error::Invalid(format!("{} {why}; drain the node and remove the file to start afresh", path.display()))
            })?,
        };
        book.version = VERSION;
        let (book, saved) = watch::channel(book);
        Ok(Self { book, path, saved: Arc::new(Mutex::new(saved)) })
    }

    pub(crate) fn read<T>(&self, look: impl FnOnce(&Book) -> T) -> T {
        look(&self.book.borrow())
    }

    /// `change` returns whether it has changed anything.
    pub(crate) fn update(&self, change: impl FnOnce(&mut Book) -> bool) -> bool {
        self.book.send_if_modified(change)
    }

    pub(crate) fn subscribe(&self) -> watch::Receiver<Book> {
        self.book.subscribe()
    }

    /// Repeats `look` at each change, for as long as its shortage may pass.
    pub(crate) async fn wait_for<T>(
        &self,
        patience: Duration,
        look: impl Fn(&Book) -> Result<T, Shortage>,
    ) -> Result<T> {
        let (mut changes, deadline) = (self.subscribe(), Instant::now() + patience);
        loop {
            let shortage = match self.read(&look) {
                Ok(found) => return Ok(found),
                Err(shortage) => shortage,
            };
            if !shortage.may_pass || timeout_at(deadline, changes.changed()).await.is_err() {
                return Err(shortage.error);
            }
        }
    }

    /// Returns when every change so far is on disk.
    pub(crate) async fn save(&self) -> Result<()> {
        let (mut saved, path) = (self.saved.clone().lock_owned().await, self.path.clone());
        if !saved.has_changed().unwrap_or_default() {
            return Ok(());
        }
        let written = tokio::task::spawn_blocking(move || {
            let content = serde_json::to_vec(&*saved.borrow_and_update())?;
            write_durably(&path, &content).inspect_err(|_| saved.mark_changed())
        });
        written.await.at("write", &self.path)?.at("write", &self.path)
    }
}

fn decode(content: &[u8]) -> Result<Book, String> {
    let damaged = |error| format!("is damaged ({error})");
    let value: serde_json::Value = serde_json::from_slice(content).map_err(damaged)?;
    if value["version"] != VERSION {
        return Err(format!("has version {}, and this release reads version {VERSION}", value["version"]));
    }
    let mut book: Book = serde_json::from_value(value).map_err(damaged)?;
    book.devices.retain(|_, devices| !devices.is_empty());
    Ok(book)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::from_json;

    #[test]
    fn a_container_inherits_from_init_containers_what_no_lasting_one_has_taken() {
        let init = json!([{"name": "first"}, {"name": "sidecar", "restartPolicy": "Always"}, {"name": "second"}]);
        let spec = json!({"initContainers": init, "containers": [{"name": "a"}, {"name": "b"}]});
        let pod = from_json(json!({"metadata": {"uid": "u"}, "spec": spec}));
        let held =
            json!({"first": {"cpus": "1-3"}, "sidecar": {"cpus": "1"}, "second": {"cpus": "2-4"}, "a": {"cpus": "2"}});
        let book: Book = from_json(json!({"pods": {"u": held}}));
        let left = Seat::all(&pod).map(|(seat, _)| CpuSet(book.inheritance(seat, |it| Some(&it.cpus.0))).to_string());
        assert_eq!(left.collect::<Vec<_>>(), ["", "1-3", "2-3", "2-4", "3-4"]);
    }

    #[test]
    fn only_a_reboot_voids_what_the_plugins_have_said() {
        for (earlier, is_kept) in [("", true), ("this", true), ("other", false)] {
            let pods = json!({"u": {"c": {"devices": {"a/b": {"ids": ["x"], "access": {}}}}}});
            let devices = json!({"a/b": [{"id": "x", "health": HEALTHY}]});
            let mut book: Book = from_json(json!({"boot": earlier, "devices": devices, "pods": pods}));
            book.enter_boot("this".into());
            let grant = &book.pods["u"]["c"].devices["a/b"];
            assert_eq!([grant.access.is_some(), book.healthy("a/b").count() == 1], [is_kept; 2], "{earlier}");
            assert!(grant.ids.contains("x"));
        }
    }

    #[tokio::test]
    async fn the_first_format_opens_whole_and_a_later_one_is_refused_by_name() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("assignments.json");
        let access = json!({"envs": {"A": "1"}, "annotations": {}, "cdiDevices": [{"name": "a/b=c"}],
            "mounts": [{"containerPath": "/a", "hostPath": "/b", "readOnly": true}],
            "devices": [{"containerPath": "/dev/a", "hostPath": "/dev/b", "permissions": "rw"}]});
        let holding = json!({"cpus": "1", "devices": {"a/b": {"ids": ["x"], "access": access, "needsPreStart": true}}});
        let devices = json!({"a/b": [{"id": "x", "health": "Healthy", "topology": {"nodes": [{"id": 1}]}}]});
        let first = json!({"version": 1, "devices": devices, "pods": {"u": {"c": holding}}});
        std::fs::write(&path, first.to_string()).unwrap();
        let ledger = Ledger::open(path.clone()).unwrap();
        std::fs::remove_file(&path).unwrap();
        ledger.update(|_| true);
        ledger.save().await.unwrap();
        assert_eq!(serde_json::from_slice::<serde_json::Value>(&std::fs::read(&path).unwrap()).unwrap(), first);

        std::fs::write(&path, r#"{"version": 2, "pods": []}"#).unwrap();
        assert!(Ledger::open(path).err().unwrap().to_string().contains("assignments.json has version 2"));
    }
}
