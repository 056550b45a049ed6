//! Volumes that a CSI driver provides.
//!
//! A pod's use of a volume goes from `Reserved` to `Published`, and back when the pod ends. Each step is written to
//! the pod's folder before the driver is asked, so that a later kubelet can undo whatever may have been done.

mod api;
mod expansion;
mod meter;
mod mount_table;
mod publication;
mod record;
mod removal;
mod upkeep;
mod volume;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use futures::stream::{self, BoxStream, StreamExt};
use k8s_openapi::api::core::v1::{Node, NodeStatus};
use keelson_client::Recorder;
use keelson_plugins::Drivers;
use keelson_plugins::rpc::{Call, Peer};
use kube::{Client, ResourceExt};
use tokio::sync::{Mutex, Notify, OwnedMutexGuard, watch};
use tokio::task::AbortHandle;

use self::meter::Meter;
use self::record::{Progress, Record};
pub(crate) use self::volume::Volume;
use crate::error::{Error, Result, blocking};

/// The CSI volumes of all the node's pods.
pub struct Csi {
    root: PathBuf,
    pub(crate) drivers: Drivers,
    client: Option<Client>,
    recorder: OnceLock<Recorder>,
    node: watch::Receiver<Arc<Node>>,
    uses: watch::Sender<BTreeMap<Key, Use>>,
}

/// A pod's uid, and the name of the volume's folder in that pod.
type Key = (String, String);

/// Lets one piece of work at a time reach a volume, as CSI demands. It holds the path at which this process staged it.
type Turn = Arc<Mutex<Option<PathBuf>>>;

struct Use {
    record: Record,
    /// Shared by all uses of the volume.
    turn: Turn,
    /// The task that looks after it once it is published, and a way to wake that.
    upkeep: Option<(AbortHandle, Arc<Notify>)>,
    meter: Meter,
}

/// A registered driver.
#[derive(Clone)]
struct Driver {
    name: String,
    peer: Peer,
}

impl Driver {
    async fn call<C: Call>(&self, request: C) -> Result<C::Answer> {
        self.peer.call(request).await.map_err(|cause| Error::Driver { driver: self.name.clone(), cause })
    }
}

impl Csi {
    /// Reads what an earlier kubelet left under `root_dir`, so that the node never reports a mounted volume as unused.
    pub async fn recall(
        root_dir: &Path,
        drivers: Drivers,
        client: Option<Client>,
        node: watch::Receiver<Arc<Node>>,
    ) -> Result<Self> {
        let (recorder, uses) = Default::default();
        let csi = Self { root: root_dir.into(), drivers, client, recorder, node, uses };
        let root = csi.root.clone();
        for record in blocking(move || record::read_all(&root)).await? {
            csi.enter(record);
        }
        Ok(csi)
    }

    /// Names the attached volumes that pods use or wait for. The control plane detaches none of them.
    pub(crate) fn describe(&self, status: &mut NodeStatus) {
        let uses = self.uses.borrow();
        let attached = uses.values().map(|it| &it.record).filter(|record| !record.attachment.is_empty());
        let names: BTreeSet<_> = attached.map(Record::unique_name).collect();
        if !names.is_empty() || status.volumes_in_use.is_some() {
            status.volumes_in_use = Some(names.into_iter().collect());
        }
    }

    pub(crate) fn changes(&self) -> BoxStream<'static, ()> {
        stream::unfold(self.uses.subscribe(), |mut uses| async move { Some((uses.changed().await.ok()?, uses)) })
            .boxed()
    }

    /// Has the pod's volumes looked after now rather than at their next period.
    pub(crate) fn nudge(&self, uid: &str) {
        let uses = self.uses.borrow();
        of_pod(&uses, uid).filter_map(|it| it.upkeep.as_ref()).for_each(|(_, wake)| wake.notify_one());
    }

    /// A use that is known already keeps its progress, and any attachment that it may rest on. Until then that follows
    /// the CSIDriver object, which may be installed after the pod was made.
    fn enter(&self, record: Record) {
        self.uses.send_modify(|uses| {
            let turn = uses.values().find(|other| other.record.is_same_volume(&record)).map(|other| other.turn.clone());
            let attachment = record.attachment.clone();
            let new = Use { record, turn: turn.unwrap_or_default(), upkeep: None, meter: Meter::default() };
            let known = &mut uses.entry(new.record.key()).or_insert(new).record;
            if known.progress == Progress::Reserved || known.attachment.is_empty() {
                known.attachment = attachment;
            }
        });
    }

    /// Whether `holds` of any other use of the same volume.
    fn has_other_use(&self, record: &Record, holds: impl Fn(&Record) -> bool) -> bool {
        let is_other = |other: &Record| other.is_same_volume(record) && other.key() != record.key();
        self.uses.borrow().values().any(|it| is_other(&it.record) && holds(&it.record))
    }

    fn recorder(&self) -> Option<&Recorder> {
        let client = self.client.clone()?;
        Some(self.recorder.get_or_init(|| Recorder::new(client, "kubelet", Some(&self.node.borrow().name_any()))))
    }

    fn record(&self, key: &Key) -> Option<Record> {
        self.uses.borrow().get(key).map(|it| it.record.clone())
    }

    async fn driver(&self, name: &str) -> Result<Driver> {
        Ok(Driver { name: name.into(), peer: self.drivers.get(name).await? })
    }

    /// Waits for the volume's turn, and runs `work` to its end even if the caller gives up. So a removal waits for the
    /// answer to a call that a cancelled set-up has made. Nothing is done if the use has ended meanwhile.
    async fn in_turn<F>(
        &self,
        key: &Key,
        work: impl FnOnce(Record, OwnedMutexGuard<Option<PathBuf>>) -> F,
    ) -> Result<()>
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let Some(turn) = self.uses.borrow().get(key).map(|it| it.turn.clone()) else { return Ok(()) };
        let staged = turn.lock_owned().await;
        let Some(record) = self.record(key) else { return Ok(()) };
        let finished = tokio::spawn(Box::pin(work(record, staged))).await;
        finished.map_err(|error| Error::Invalid(format!("the work on a volume was interrupted: {error}")))?
    }

    async fn note(&self, record: &mut Record, progress: Progress) -> Result<()> {
        let (root, noted) = (self.root.clone(), Record { progress, ..record.clone() });
        *record = blocking(move || noted.write(&root).map(|()| noted)).await?;
        self.uses
            .send_modify(|uses| uses.get_mut(&record.key()).into_iter().for_each(|it| it.record.progress = progress));
        Ok(())
    }
}

fn of_pod<'a>(uses: &'a BTreeMap<Key, Use>, uid: &'a str) -> impl Iterator<Item = &'a Use> {
    uses.range((uid.to_owned(), String::new())..).take_while(move |((owner, _), _)| owner == uid).map(|(_, it)| it)
}

fn text(path: &Path) -> String {
    path.display().to_string()
}
