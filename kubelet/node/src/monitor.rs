//! Takes snapshots of usage, and starts the loops that watch over the node.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, join_all};
use k8s_openapi::api::core::v1::{ObjectReference, Pod};
use keelson_client::Recorder;
use keelson_conventions::QosClass;
use keelson_cri::{labels, v1};
use keelson_volumes::{Backing, Placed, Volumes, disk_usage};
use parking_lot::Mutex;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::time::{Instant, timeout};

use crate::error::{Result, blocking};
use crate::stats::{ContainerStats, Detail, FileSystem, Interface, PodStats, Snapshot, Traffic, Usage};
use crate::{Node, Verdict, eviction, images, log_rotation, machine};

/// Statistics give up on the runtime long before a pod's start would.
const RUNTIME_PATIENCE: Duration = Duration::from_secs(10);
const URGENT_PATIENCE: Duration = Duration::from_secs(3);
const VOLUME_PATIENCE: Duration = Duration::from_secs(2);
/// A rate over a shorter time is mostly noise.
const SHORTEST_RATE_WINDOW: Duration = Duration::from_secs(5);

/// The kubelet's pods.
pub trait Pods: Send + Sync + 'static {
    /// Those that were admitted and have not finished. Their status is not read.
    fn admitted(&self) -> Vec<Arc<Pod>>;
    /// Removes the containers and logs of those that have finished.
    fn remove_dead_containers(&self) -> BoxFuture<'_, ()>;
}

#[derive(Clone)]
pub struct Monitor {
    node: Node,
    volumes: Volumes,
    pub(crate) pods: Arc<dyn Pods>,
    memory: Arc<Memory>,
}

#[derive(Default)]
struct Memory {
    /// By cgroup.
    cpu_samples: Mutex<HashMap<String, CpuSample>>,
    /// Volumes whose file system has not answered yet. Asking again would only cost another thread.
    unanswered: Mutex<HashSet<PathBuf>>,
}

#[derive(Clone, Copy)]
struct CpuSample {
    at: Instant,
    total: u64,
    nano_cores: u64,
}

/// Where the node's own events go.
#[derive(Clone)]
pub(crate) struct NodeEvents(Option<(Recorder, ObjectReference)>);

impl NodeEvents {
    pub(crate) fn warn(&self, reason: &str, message: String) {
        tracing::warn!(reason, "{message}");
        if let Some((recorder, node)) = &self.0 {
            recorder.warning(node, reason, message);
        }
    }
}

/// What the runtime knows about the pods of a snapshot.
#[derive(Default)]
struct Listing {
    sandboxes: Vec<v1::PodSandbox>,
    containers: Vec<v1::Container>,
    layers: HashMap<String, v1::FilesystemUsage>,
    image_store: Option<v1::FilesystemUsage>,
}

impl Monitor {
    pub fn new(node: Node, volumes: Volumes, pods: Arc<dyn Pods>) -> Self {
        Self { node, volumes, pods, memory: Arc::default() }
    }

    pub fn node(&self) -> &Node {
        &self.node
    }

    /// Starts eviction, storage limits, image collection and log rotation. `events` is where to report on the node.
    pub fn supervise(&self, events: Option<(Recorder, ObjectReference)>) -> UnboundedReceiver<Verdict> {
        let (verdicts, receiver) = unbounded_channel();
        let events = NodeEvents(events);
        let images = Arc::new(images::Collector::new(self.node.clone(), events.clone()));
        tokio::spawn(eviction::relieve_pressure(self.clone(), images.clone(), events, verdicts.clone()));
        tokio::spawn(eviction::enforce_storage_limits(self.clone(), verdicts));
        tokio::spawn(images.run());
        tokio::spawn(log_rotation::run(self.clone()));
        receiver
    }

    /// Reads the usage of the node and all its pods now.
    pub async fn snapshot(&self, detail: Detail) -> Result<Snapshot> {
        let mut snapshot = self.read_off_thread(self.list(detail).await?, detail).await?;
        self.add_rates(&mut snapshot);
        if detail == Detail::Storage {
            join_all(snapshot.pods.iter_mut().map(|pod| self.add_persistent_volumes(pod))).await;
        }
        Ok(snapshot)
    }

    /// Enough to rank the pods. It does without a runtime that is struggling, as it may well be under pressure.
    pub(crate) async fn measure_pods(&self, detail: Detail) -> Result<Vec<PodStats>> {
        let listing = timeout(URGENT_PATIENCE, self.list(detail)).await.ok().and_then(Result::ok);
        Ok(self.read_off_thread(listing.unwrap_or_default(), detail).await?.pods)
    }

    /// Only the bytes and inodes that one pod takes. Without `containers` the runtime is not asked.
    pub(crate) async fn measure_storage(&self, pod: Arc<Pod>, containers: bool) -> Result<PodStats> {
        let (mut stats, mut listing) = (PodStats { pod, ..PodStats::default() }, Listing::default());
        if containers {
            let label_selector = [(labels::POD_UID.to_owned(), uid(&stats.pod).to_owned())].into();
            let filter = v1::ContainerStatsFilter { label_selector, ..Default::default() };
            let listed = self.node.0.runtime.with_deadline(URGENT_PATIENCE).list_container_stats(filter).await?;
            // Only a running container has a processor figure.
            for it in listed.into_iter().filter(|it| it.cpu.is_some()) {
                let v1::ContainerAttributes { id, metadata, .. } = it.attributes.unwrap_or_default();
                listing.layers.insert(id.clone(), it.writable_layer.unwrap_or_default());
                stats.containers.push(ContainerStats {
                    id,
                    name: metadata.unwrap_or_default().name,
                    ..Default::default()
                });
            }
        }
        let monitor = self.clone();
        blocking(move || {
            monitor.add_storage(&mut stats, &listing, FileSystem::default(), FileSystem::default());
            Ok(stats)
        })
        .await
    }

    async fn list(&self, detail: Detail) -> Result<Listing> {
        let runtime = self.node.0.runtime.with_deadline(RUNTIME_PATIENCE);
        let ready = Some(v1::PodSandboxStateValue { state: v1::PodSandboxState::SandboxReady.into() });
        let running = Some(v1::ContainerStateValue { state: v1::ContainerState::ContainerRunning.into() });
        let (sandboxes, containers) = tokio::try_join!(
            runtime.list_pod_sandboxes(v1::PodSandboxFilter { state: ready, ..Default::default() }),
            runtime.list_containers(v1::ContainerFilter { state: running, ..Default::default() }),
        )?;
        let mut listing = Listing { sandboxes, containers, ..Listing::default() };
        if detail == Detail::Storage {
            let stats = runtime.list_container_stats(Default::default()).await?;
            listing.layers = stats.into_iter().filter_map(|it| Some((it.attributes?.id, it.writable_layer?))).collect();
            listing.image_store = runtime.image_fs_info().await?.image_filesystems.into_iter().next();
        }
        Ok(listing)
    }

    async fn read_off_thread(&self, listing: Listing, detail: Detail) -> Result<Snapshot> {
        let (monitor, pods) = (self.clone(), self.pods.admitted());
        blocking(move || monitor.read(pods, &listing, detail)).await
    }

    fn read(&self, pods: Vec<Arc<Pod>>, listing: &Listing, detail: Detail) -> Result<Snapshot> {
        let (cpu, boot_time) = machine::cpu()?;
        let image_fs = listing.image_store.as_ref().and_then(|store| {
            Some(holding(machine::file_system(Path::new(&store.fs_id.as_ref()?.mountpoint)).ok()?, store))
        });
        let mut snapshot = Snapshot {
            time: jiff::Timestamp::now().as_nanosecond() as i64,
            boot_time,
            node: Usage { cgroup: "/".into(), cpu, memory: machine::memory_and_faults()?, ..Usage::default() },
            all_pods: self.usage(self.node.0.cgroups.all_pods(), detail).unwrap_or_default(),
            interfaces: if detail >= Detail::Counters { interfaces(nix::unistd::getpid()) } else { Vec::new() },
            processes: machine::processes()?,
            node_fs: machine::file_system(&self.node.0.root_dir)?,
            image_fs,
            pods: pods.into_iter().filter_map(|pod| self.read_pod(pod, listing, detail)).collect(),
        };
        if detail == Detail::Storage {
            for pod in &mut snapshot.pods {
                self.add_storage(pod, listing, snapshot.node_fs, image_fs.unwrap_or(snapshot.node_fs));
            }
        }
        Ok(snapshot)
    }

    fn read_pod(&self, pod: Arc<Pod>, listing: &Listing, detail: Detail) -> Option<PodStats> {
        let hierarchy = &self.node.0.cgroups.hierarchy;
        let mut usage = self.usage(self.node.cgroup_parent(uid(&pod), QosClass::of(pod.spec.as_ref()?)), detail)?;
        let is_ours = |labels: &HashMap<_, String>| labels.get(labels::POD_UID).is_some_and(|it| it == uid(&pod));
        // Each runtime and driver has its own way to name a container's cgroup, but all of them include the id.
        let children: Vec<_> =
            hierarchy.children(&usage.cgroup).iter().map(|it| format!("{}/{it}", usage.cgroup)).collect();
        let cgroup_of = |id: &str| children.iter().find(|child| child.contains(id) && !child.contains("conmon"));
        let container = |it: &v1::Container| {
            let (name, usage) = (it.metadata.as_ref()?.name.clone(), self.usage(cgroup_of(&it.id)?.clone(), detail)?);
            Some(ContainerStats { id: it.id.clone(), name, started: it.created_at, usage, ..Default::default() })
        };
        let containers = listing.containers.iter().filter(|it| is_ours(&it.labels)).filter_map(container).collect();
        let started = listing.sandboxes.iter().find(|it| is_ours(&it.labels)).map_or(0, |it| it.created_at);
        let counted = children.iter().filter(|_| detail >= Detail::Counters);
        let processes: Vec<_> = counted.flat_map(|child| hierarchy.processes(child)).collect();
        usage.processes = processes.len() as u64;
        // The oldest process is the sandbox's, which cannot have left the pod's network.
        let interfaces = processes.into_iter().min().map(interfaces).unwrap_or_default();
        Some(PodStats { pod, started, usage, interfaces, containers, ..Default::default() })
    }

    fn usage(&self, cgroup: String, detail: Detail) -> Option<Usage> {
        let hierarchy = &self.node.0.cgroups.hierarchy;
        let mut usage = Usage { cpu: hierarchy.cpu(&cgroup)?, memory: hierarchy.memory(&cgroup)?, ..Usage::default() };
        if detail >= Detail::Counters {
            usage.oom_kills = hierarchy.oom_kills(&cgroup);
            usage.threads = hierarchy.threads(&cgroup);
            usage.processes = hierarchy.processes(&cgroup).len() as u64;
            usage.devices = hierarchy.devices(&cgroup);
            usage.devices.iter_mut().for_each(|it| it.device = device_path(&it.device));
        }
        Some(Usage { cgroup, ..usage })
    }

    fn add_storage(&self, stats: &mut PodStats, listing: &Listing, node_fs: FileSystem, image_fs: FileSystem) {
        let walked = |path: &Path, base: FileSystem| {
            let usage = disk_usage(path).unwrap_or_default();
            base.holding(usage.bytes, usage.inodes)
        };
        let logs = log_rotation::pod_folder(&self.node.settings().pod_logs_dir, &stats.pod);
        for container in &mut stats.containers {
            container.root_fs = holding(image_fs, listing.layers.get(&container.id).unwrap_or(&Default::default()));
            container.logs = walked(&logs.join(&container.name), node_fs);
        }
        stats.volumes = (self.volumes.placed(uid(&stats.pod)).into_iter())
            .filter_map(|volume| {
                let usage = match volume.backing {
                    Backing::DiskScratch | Backing::DiskFiles => walked(&volume.path, node_fs),
                    Backing::MemoryFiles => walked(&volume.path, machine::file_system(&volume.path).ok()?),
                    Backing::MemoryScratch => machine::file_system(&volume.path).ok()?,
                    Backing::HostPath
                    | Backing::Local
                    | Backing::LocalDevice
                    | Backing::CsiFolder
                    | Backing::CsiDevice => return None,
                };
                Some((volume, usage))
            })
            .collect();
        let volumes = stats.volumes.iter().filter(|(it, _)| it.backing.is_ephemeral_storage()).map(|(_, usage)| *usage);
        let parts = stats.containers.iter().map(|it| it.root_fs).chain(volumes).chain([walked(&logs, node_fs)]);
        stats.ephemeral = parts.fold(node_fs.holding(0, 0), |sum, part| {
            sum.holding(sum.used_bytes + part.used_bytes, sum.inodes_used + part.inodes_used)
        });
    }

    /// Measures only the pods' local and CSI volumes, which costs nothing on a node that has none.
    pub async fn persistent_volumes(&self) -> Vec<PodStats> {
        let mut pods: Vec<_> =
            self.pods.admitted().into_iter().map(|pod| PodStats { pod, ..PodStats::default() }).collect();
        join_all(pods.iter_mut().map(|pod| self.add_persistent_volumes(pod))).await;
        pods
    }

    async fn add_persistent_volumes(&self, stats: &mut PodStats) {
        self.add_local_volumes(stats).await;
        let uid = uid(&stats.pod);
        let is_csi = |volume: &Placed| matches!(volume.backing, Backing::CsiFolder | Backing::CsiDevice);
        let answers = self.volumes.placed(uid).into_iter().filter(is_csi).map(|volume| async move {
            let fullness = timeout(VOLUME_PATIENCE, self.volumes.fullness(uid, &volume)).await.ok()??;
            Some((volume, fullness.into()))
        });
        stats.volumes.extend(join_all(answers).await.into_iter().flatten());
    }

    /// These lie on file systems that may hang, so each gets a thread of its own and a deadline.
    async fn add_local_volumes(&self, stats: &mut PodStats) {
        let is_local = |volume: &Placed| volume.backing == Backing::Local;
        for volume in self.volumes.placed(uid(&stats.pod)).into_iter().filter(is_local) {
            let (memory, path) = (self.memory.clone(), volume.path.clone());
            let measured = blocking(move || {
                if !memory.unanswered.lock().insert(path.clone()) {
                    return Ok(None);
                }
                let usage = machine::file_system(&path);
                memory.unanswered.lock().remove(&path);
                usage.map(Some)
            });
            if let Ok(Ok(Some(usage))) = timeout(VOLUME_PATIENCE, measured).await {
                stats.volumes.push((volume, usage));
            }
        }
    }

    fn add_rates(&self, snapshot: &mut Snapshot) {
        let (now, time) = (Instant::now(), snapshot.time);
        let mut samples = self.memory.cpu_samples.lock();
        let previous = std::mem::take(&mut *samples);
        let mut rate = |usage: &mut Usage, started: i64| {
            let age = Duration::from_nanos(time.saturating_sub(started).try_into().unwrap_or(0));
            let sample = CpuSample::after(previous.get(&usage.cgroup), usage.cpu.total, now, age);
            usage.cpu.nano_cores = sample.nano_cores;
            samples.insert(usage.cgroup.clone(), sample);
        };
        rate(&mut snapshot.node, snapshot.boot_time);
        rate(&mut snapshot.all_pods, snapshot.boot_time);
        for pod in &mut snapshot.pods {
            rate(&mut pod.usage, pod.started);
            pod.containers.iter_mut().for_each(|container| rate(&mut container.usage, container.started));
        }
    }
}

impl CpuSample {
    fn after(previous: Option<&Self>, total: u64, at: Instant, age: Duration) -> Self {
        let (used, window) = match previous {
            Some(previous) if at - previous.at < SHORTEST_RATE_WINDOW => return *previous,
            Some(previous) => (total.saturating_sub(previous.total), at - previous.at),
            None => (total, age.max(Duration::from_secs(1))),
        };
        Self { at, total, nano_cores: (used as f64 / window.as_secs_f64()) as u64 }
    }
}

pub(crate) fn uid(pod: &Pod) -> &str {
    pod.metadata.uid.as_deref().unwrap_or_default()
}

fn holding(file_system: FileSystem, usage: &v1::FilesystemUsage) -> FileSystem {
    file_system.holding(usage.used_bytes.map_or(0, |it| it.value), usage.inodes_used.map_or(0, |it| it.value))
}

/// Those of the process's network namespace, but for loopback.
fn interfaces(process: nix::unistd::Pid) -> Vec<Interface> {
    let devices = procfs::process::Process::new(process.as_raw()).and_then(|process| process.dev_status());
    let mut interfaces: Vec<_> = (devices.into_iter().flat_map(HashMap::into_values).filter(|it| it.name != "lo"))
        .map(|it| Interface {
            received: Traffic {
                bytes: it.recv_bytes,
                packets: it.recv_packets,
                errors: it.recv_errs,
                dropped: it.recv_drop,
            },
            sent: Traffic {
                bytes: it.sent_bytes,
                packets: it.sent_packets,
                errors: it.sent_errs,
                dropped: it.sent_drop,
            },
            name: it.name,
        })
        .collect();
    interfaces.sort_by(|a, b| a.name.cmp(&b.name));
    interfaces
}

fn device_path(number: &str) -> String {
    let link = std::fs::read_link(format!("/sys/dev/block/{number}")).ok();
    link.and_then(|link| Some(format!("/dev/{}", link.file_name()?.to_str()?))).unwrap_or_else(|| number.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cpu_rate_starts_as_the_lifetime_average_and_ignores_tiny_windows() {
        let (start, seconds) = (Instant::now(), Duration::from_secs);
        let first = CpuSample::after(None, 1000, start, seconds(10));
        let hasty = CpuSample::after(Some(&first), 1900, start + seconds(1), seconds(11));
        let later = CpuSample::after(Some(&hasty), 4000, start + seconds(10), seconds(20));
        assert_eq!([first, hasty, later].map(|sample| sample.nano_cores), [100, 100, 300]);
    }
}
