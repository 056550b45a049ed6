//! One pod's volumes, from set-up for as long as they are kept fresh.

use std::path::PathBuf;
use std::sync::Arc;

use futures::future::{join_all, try_join_all};
use k8s_openapi::api::core::v1::{Container, Pod, PodSpec, ProjectedVolumeSource, Volume, VolumeProjection};
use keelson_conventions::Resources;
use keelson_cri::v1;
use kube::ResourceExt;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep_until};

use crate::claim::{Claim, Found};
use crate::empty_dir::Medium;
use crate::error::{Error, Result, blocking};
use crate::kind::{self, Kind};
use crate::layout::{Layout, PodDirs, VOLUMES, create_dirs, file_name};
use crate::payload::{self, Fetched, Payload};
use crate::token::{RETRY, Tokens};
use crate::{Backing, Csi, Placed, PodSources, Sources, atomic, csi, host_path, mounts};

/// What all pods share.
pub(crate) struct Context {
    pub(crate) layout: Layout,
    pub(crate) allocatable: Mutex<Arc<Resources>>,
    pub(crate) sources: Sources,
    pub(crate) csi: Option<Arc<Csi>>,
    pub(crate) is_simulated: bool,
}

/// Lets one piece of work at a time change a pod's folders.
#[derive(Clone, Default)]
pub(crate) struct Disk(Arc<tokio::sync::Mutex<()>>);

impl Disk {
    /// The lock goes with the work and not with the caller, so a removal waits for a set-up that was cancelled.
    pub(crate) async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
        let guard = self.0.clone().lock_owned().await;
        blocking(move || {
            let _guard = guard;
            work()
        })
        .await
    }
}

pub(crate) struct PodVolumes {
    context: Arc<Context>,
    dirs: PodDirs,
    disk: Disk,
    pod: Mutex<Arc<Pod>>,
    pub(crate) sources: PodSources,
    tokens: Tokens,
    /// `None` until the pod's folder exists.
    placed: Mutex<Option<Vec<Placed>>>,
    stale: Notify,
    refresher: Mutex<Option<AbortHandle>>,
}

/// What is left to do on disk for one volume.
enum Work {
    Nothing,
    Scratch(Medium, Option<u32>),
    Files(Result<Payload>),
}

/// What a round of [`PodVolumes::place`] achieved.
#[derive(Default)]
struct Outcome {
    placed: Vec<Placed>,
    /// Why a volume is not ready.
    failure: Option<Error>,
    /// Why a volume still has its previous files.
    staleness: Option<Error>,
}

impl PodVolumes {
    pub(crate) fn new(context: &Arc<Context>, disk: Disk, pod: &Arc<Pod>) -> Result<Self> {
        Ok(Self {
            dirs: context.layout.pod(pod.metadata.uid.as_deref().unwrap_or_default())?,
            sources: context.sources.for_pod(pod.metadata.namespace.as_deref().unwrap_or_default()),
            context: context.clone(),
            disk,
            pod: Mutex::new(pod.clone()),
            tokens: Tokens::default(),
            placed: Mutex::default(),
            stale: Notify::new(),
            refresher: Mutex::default(),
        })
    }

    pub(crate) fn placed(&self) -> Vec<Placed> {
        self.placed.lock().clone().unwrap_or_default()
    }

    pub(crate) fn update(&self, pod: &Arc<Pod>) {
        let old = std::mem::replace(&mut *self.pod.lock(), pod.clone());
        let (before, now) = (&old.metadata, &pod.metadata);
        let is_same = || before.labels == now.labels && before.annotations == now.annotations && old.spec == pod.spec;
        if !Arc::ptr_eq(&old, pod) && !is_same() {
            self.stale.notify_one();
            self.context.csi.iter().for_each(|csi| csi.nudge(now.uid.as_deref().unwrap_or_default()));
        }
    }

    pub(crate) async fn set_up(self: &Arc<Self>) -> Result<()> {
        let pod = self.pod.lock().clone();
        let Some(spec) = &pod.spec else { return Ok(()) };
        let pending: Vec<_> = {
            let placed = self.placed.lock();
            let is_placed = |name: &str| placed.iter().flatten().any(|it| it.name == name);
            let pending: Vec<_> = kind::mounted(spec).filter(|volume| !is_placed(&volume.name)).collect();
            if pending.is_empty() && placed.is_some() {
                return Ok(());
            }
            pending
        };
        let outcome = Box::pin(self.place(&pod, spec, &pending)).await?;
        self.placed.lock().get_or_insert_default().extend(outcome.placed);
        if outcome.staleness.is_some() {
            self.stale.notify_one();
        }
        if let Some(failure) = outcome.failure {
            return Err(failure);
        }
        if self.placed().iter().any(|volume| volume.backing.is_projected()) {
            self.refresher.lock().get_or_insert_with(|| tokio::spawn(self.clone().keep_fresh()).abort_handle());
        }
        Ok(())
    }

    pub(crate) async fn mounts(
        &self,
        container: &Container,
        expand: &(dyn Fn(&str) -> String + Sync),
    ) -> Result<Vec<v1::Mount>> {
        let planner = mounts::Planner { container: &container.name, dirs: &self.dirs, placed: &self.placed(), expand };
        let wanted = container.volume_mounts.iter().flatten().enumerate();
        let planned = wanted.map(|(index, wanted)| planner.plan(index, wanted)).collect::<Result<Vec<_>>>()?;
        let mounts = planned.iter().map(|planned| planned.mount.clone()).collect();
        if mounts::need_preparation(&planned) {
            let name = container.name.clone();
            self.disk.run(move || mounts::prepare(&planned, &name)).await?;
        }
        Ok(mounts)
    }

    pub(crate) fn stop_refreshing(&self) {
        if let Some(task) = self.refresher.lock().take() {
            task.abort();
        }
    }

    /// Runs until the pod is released, so a terminating pod's token stays valid for all of its grace period.
    async fn keep_fresh(self: Arc<Self>) {
        let mut due = self.tokens.next_renewal();
        let mut complaint = None;
        loop {
            tokio::select! {
                () = self.sources.changed() => {}
                () = self.stale.notified() => {}
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
            }
            let error = Box::pin(self.refresh()).await.err().map(|error| error.to_string());
            if let Some(error) = error.as_ref().filter(|error| complaint.as_ref() != Some(*error)) {
                tracing::warn!(pod = self.pod.lock().name_any(), error, "a volume keeps its previous files");
            }
            due = if error.is_some() { Some(Instant::now() + RETRY) } else { self.tokens.next_renewal() };
            complaint = error;
        }
    }

    async fn refresh(&self) -> Result<()> {
        let (pod, placed) = (self.pod.lock().clone(), self.placed());
        let Some(spec) = &pod.spec else { return Ok(()) };
        let is_projected = |name: &str| placed.iter().any(|it| it.name == name && it.backing.is_projected());
        let volumes: Vec<_> = kind::mounted(spec).filter(|volume| is_projected(&volume.name)).collect();
        let outcome = self.place(&pod, spec, &volumes).await?;
        outcome.failure.or(outcome.staleness).map_or(Ok(()), Err)
    }

    /// Fetches for all the volumes at once, then writes them in one trip to a blocking thread.
    async fn place(&self, pod: &Pod, spec: &PodSpec, volumes: &[&Volume]) -> Result<Outcome> {
        if self.context.is_simulated {
            return self.rehearse(pod, spec, volumes).await;
        }
        let decisions = join_all(volumes.iter().map(|volume| async move {
            self.decide(pod, spec, volume).await.map_err(|error| error.in_volume(&volume.name))
        }))
        .await;
        let (context, pod_dir) = (self.context.clone(), self.dirs.disk.clone());
        self.disk
            .run(move || {
                create_dirs(&pod_dir)?;
                let mut outcome = Outcome::default();
                for decision in decisions {
                    if let Err(error) = decision.and_then(|(volume, work)| apply(&context, volume, work, &mut outcome))
                    {
                        outcome.failure.get_or_insert(error);
                    }
                }
                Ok(outcome)
            })
            .await
    }

    /// Makes the files of the projected volumes, which takes all their calls to the API, and writes none.
    async fn rehearse(&self, pod: &Pod, spec: &PodSpec, volumes: &[&Volume]) -> Result<Outcome> {
        let mut outcome = Outcome::default();
        for volume in volumes.iter().filter(|volume| matches!(Kind::of(volume), Ok(Kind::Projected { .. }))) {
            match self.decide(pod, spec, volume).await? {
                (_, Work::Files(Err(error))) => return Err(error.in_volume(&volume.name)),
                (placed, _) => outcome.placed.push(placed),
            }
        }
        Ok(outcome)
    }

    async fn decide(&self, pod: &Pod, spec: &PodSpec, volume: &Volume) -> Result<(Placed, Work)> {
        let name = file_name("volume", &volume.name)?;
        let placed = |path, backing: Backing| Placed {
            name: name.into(),
            path,
            backing,
            read_only: backing.is_projected(),
            claim: None,
        };
        let claim = match Kind::of(volume)? {
            Kind::EmptyDir(source) => {
                let medium = Medium::of(source, spec, &self.context.allocatable.lock())?;
                let placed = placed(self.path("empty-dir", medium.backing(), name), medium.backing());
                return Ok((placed, Work::Scratch(medium, payload::fs_group(spec))));
            }
            Kind::Projected { plugin, backing, source } => {
                let files = self.project(pod, spec, &source).await;
                return Ok((placed(self.path(plugin, backing, name), backing), Work::Files(files)));
            }
            Kind::HostPath(source) => {
                // Not under the pod's lock: a path that hangs must not keep the pod from being removed.
                let source = source.clone();
                let path = blocking(move || host_path::prepare(&source)).await?;
                return Ok((placed(path, Backing::HostPath), Work::Nothing));
            }
            Kind::Csi(source) => {
                let (path, backing, read_only) =
                    self.publish(pod, csi::Volume::inline(pod, name, source.clone())).await?;
                return Ok((Placed { read_only, ..placed(path, backing) }, Work::Nothing));
            }
            Kind::Claim { name, read_only } => Claim { name: name.into(), read_only, must_be_owned: false },
            Kind::Ephemeral => {
                Claim { name: format!("{}-{name}", pod.name_any()), read_only: false, must_be_owned: true }
            }
        };
        let (path, backing, read_only) = match Box::pin(claim.prepare(&self.context.sources, pod, spec)).await? {
            Found::Ready(path, backing) => (path, backing, false),
            Found::Csi(volume) => self.publish(pod, *volume).await?,
        };
        let read_only = read_only || claim.read_only;
        Ok((Placed { read_only, claim: Some(claim.name), ..placed(path, backing) }, Work::Nothing))
    }

    /// Also returns whether the volume is read-only.
    async fn publish(&self, pod: &Pod, volume: csi::Volume) -> Result<(PathBuf, Backing, bool)> {
        let csi = self
            .context
            .csi
            .as_ref()
            .ok_or_else(|| Error::Invalid("CSI is not among the node's pluginInterfaces".into()))?;
        let read_only = volume.read_only;
        Box::pin(csi.set_up(pod, volume)).await.map(|(path, backing)| (path, backing, read_only))
    }

    fn path(&self, plugin: &str, backing: Backing, name: &str) -> PathBuf {
        let base = if backing == Backing::MemoryFiles { &self.dirs.memory } else { &self.dirs.disk };
        base.join(VOLUMES).join(format!("kubernetes.io~{plugin}")).join(name)
    }

    async fn project(&self, pod: &Pod, spec: &PodSpec, volume: &ProjectedVolumeSource) -> Result<Payload> {
        let fetched = try_join_all(volume.sources.iter().flatten().map(|source| self.fetch(pod, source))).await?;
        payload::project(pod, spec, volume, &fetched, &self.context.allocatable.lock())
    }

    async fn fetch(&self, pod: &Pod, source: &VolumeProjection) -> Result<Fetched> {
        let mut fetched = Fetched::default();
        if let Some(projection) = &source.config_map {
            fetched.config_map = self.sources.config_map(&projection.name).await?;
        }
        if let Some(projection) = &source.secret {
            fetched.secret = self.sources.secret(&projection.name).await?;
        }
        if let Some(projection) = &source.service_account_token {
            fetched.token = Some(self.tokens.get(self.context.sources.client.as_ref(), pod, projection).await?.token);
        }
        Ok(fetched)
    }
}

fn apply(context: &Context, volume: Placed, work: Work, outcome: &mut Outcome) -> Result<()> {
    let done = match work {
        Work::Nothing => Ok(()),
        Work::Scratch(medium, group) => medium.create(&volume.path, group),
        Work::Files(Ok(payload)) => {
            let mounted = if volume.backing == Backing::MemoryFiles { context.layout.mount_secrets() } else { Ok(()) };
            mounted.and_then(|()| atomic::write(&volume.path, &payload))
        }
        // Files from before a restart of the kubelet, or from before their source was deleted, still serve.
        Work::Files(Err(error)) if atomic::is_populated(&volume.path) => {
            outcome.staleness = Some(error.in_volume(&volume.name));
            Ok(())
        }
        Work::Files(Err(error)) => Err(error),
    };
    done.map_err(|error| error.in_volume(&volume.name))?;
    outcome.placed.push(volume);
    Ok(())
}
