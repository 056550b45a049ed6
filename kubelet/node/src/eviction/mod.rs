//! Keeps the node and its pods within their bounds, by naming the pods that have to end.

mod gauge;
mod threshold;
mod victim;

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::{Instant, sleep, timeout};

use self::gauge::{Gauge, Reading, Readings, Shortage};
use self::threshold::Scarce;
pub(crate) use self::threshold::{Signal, Threshold, thresholds};
pub use self::victim::is_critical;
use crate::error::{Result, blocking};
use crate::images::Collector;
use crate::monitor::{NodeEvents, uid};
use crate::stats::Detail;
use crate::{Monitor, Node, machine};

/// The grace of a pod that has to go at once.
const SHORTEST_GRACE: Duration = Duration::from_secs(1);
/// How long an evicted pod may take beyond its grace before the next one is chosen.
const CLEANUP_PATIENCE: Duration = Duration::from_secs(30);
/// The time for a finished pod's volumes to go, and for the counters to show it.
const SETTLING: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_secs(10);
const STORAGE_PERIOD: Duration = Duration::from_secs(5);
const LONGEST_STORAGE_PERIOD: Duration = Duration::from_secs(30);

/// What the kubelet has to act on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The node's conditions have changed. They start as all false.
    Pressure(Pressure),
    Evict(Eviction),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pressure {
    pub memory: bool,
    pub disk: bool,
    pub pid: bool,
}

/// A pod to stop and fail with the reason `Evicted`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Eviction {
    pub uid: String,
    pub message: String,
    pub grace: Duration,
}

/// Reads a few node-wide numbers; pods are measured only once something is short.
pub(crate) async fn relieve_pressure(
    monitor: Monitor,
    images: Arc<Collector>,
    events: NodeEvents,
    verdicts: UnboundedSender<Verdict>,
) {
    let mut changes = monitor.node().0.terms.subscribe();
    let mut relief =
        Relief { monitor, images, events, verdicts, gauge: Gauge::default(), pressure: Pressure::default() };
    while !relief.verdicts.is_closed() {
        let terms = changes.borrow_and_update().clone();
        relief.gauge.watch(&terms.thresholds, terms.settings.eviction_pressure_transition_period.0);
        let pause = relief.step().await.inspect_err(|error| tracing::warn!(%error, "cannot check for pressure"));
        let _ = timeout(pause.unwrap_or(RETRY), changes.changed()).await;
    }
}

struct Relief {
    monitor: Monitor,
    images: Arc<Collector>,
    events: NodeEvents,
    verdicts: UnboundedSender<Verdict>,
    gauge: Gauge,
    pressure: Pressure,
}

impl Relief {
    /// Evicts one pod at most, and returns how long to wait.
    async fn step(&mut self) -> Result<Duration> {
        let (shortage, pause) = self.assess().await?;
        let Some(mut shortage) = shortage else { return Ok(pause) };
        self.events.warn("EvictionThresholdMet", format!("Attempting to reclaim {}", shortage.resource.name()));
        if shortage.resource.is_on_disk() {
            // First, because a dead container keeps its image in use.
            let _ = timeout(RETRY, self.monitor.pods.remove_dead_containers()).await;
            self.images.remove_all_unused().await;
            let (Some(still), _) = self.assess().await? else { return Ok(pause) };
            shortage = still;
        }
        let detail = match shortage.resource {
            Scarce::Memory => Detail::CpuAndMemory,
            Scarce::Pids => Detail::Counters,
            Scarce::Storage | Scarce::Inodes => Detail::Storage,
        };
        let pods = self.monitor.measure_pods(detail).await?;
        let Some(chosen) = victim::choose(&pods, shortage.resource) else { return Ok(RETRY) };
        let (pod, message) = (chosen.pod.clone(), victim::explain(chosen, &shortage));
        let longest = self.monitor.node().settings().eviction_max_pod_grace_period;
        let grace = if shortage.is_hard { SHORTEST_GRACE } else { soft_grace(&pod, longest) };
        self.send(Verdict::Evict(Eviction { uid: uid(&pod).into(), message, grace }));
        self.wait_for_end(&pod, grace).await;
        Ok(SETTLING)
    }

    async fn assess(&mut self) -> Result<(Option<Shortage>, Duration)> {
        let node = self.monitor.node().clone();
        let watches_images =
            node.terms().thresholds.iter().any(|it| matches!(it.signal, Signal::ImageFsBytes | Signal::ImageFsInodes));
        let image_store = if watches_images { self.images.store().await.ok() } else { None };
        let readings = blocking(move || read(&node, image_store)).await?;
        let assessment = self.gauge.assess(&readings, Instant::now());
        if std::mem::replace(&mut self.pressure, assessment.pressure) != assessment.pressure {
            self.send(Verdict::Pressure(assessment.pressure));
        }
        Ok((assessment.shortage, assessment.pause))
    }

    async fn wait_for_end(&self, pod: &Pod, grace: Duration) {
        let ended = async {
            while self.monitor.pods.admitted().iter().any(|other| uid(other) == uid(pod)) {
                sleep(Duration::from_millis(200)).await;
            }
        };
        if timeout(grace.saturating_add(CLEANUP_PATIENCE), ended).await.is_err() {
            tracing::warn!(pod = pod.metadata.name, "an evicted pod has not ended yet");
        }
    }

    fn send(&self, verdict: Verdict) {
        // The loop ends when the receiver is gone.
        let _ = self.verdicts.send(verdict);
    }
}

/// The pod's own grace period, but at most `longest_seconds` unless that is negative.
fn soft_grace(pod: &Pod, longest_seconds: i64) -> Duration {
    let own = pod.spec.as_ref().and_then(|spec| spec.termination_grace_period_seconds).unwrap_or(30);
    let seconds = if longest_seconds < 0 { own } else { own.min(longest_seconds) };
    Duration::from_secs(seconds.try_into().unwrap_or(0)).max(SHORTEST_GRACE)
}

/// Reads the signals that have a threshold.
fn read(node: &Node, image_store: Option<PathBuf>) -> Result<Readings> {
    let mut readings = Readings::new();
    for Threshold { signal, .. } in &node.terms().thresholds {
        let memory = |usage: crate::stats::MemoryUsage| usage.available().zip(usage.limit);
        let image_fs = || machine::file_system(image_store.as_ref()?).ok();
        let pair = match signal {
            Signal::Memory => memory(machine::memory()?),
            Signal::PodMemory => node.0.cgroups.hierarchy.memory(&node.0.cgroups.all_pods()).and_then(memory),
            Signal::NodeFsBytes => {
                Some(machine::file_system(&node.0.root_dir)?).map(|it| (it.available_bytes, it.capacity_bytes))
            }
            Signal::NodeFsInodes => Some(machine::file_system(&node.0.root_dir)?).map(|it| (it.inodes_free, it.inodes)),
            Signal::ImageFsBytes => image_fs().map(|it| (it.available_bytes, it.capacity_bytes)),
            Signal::ImageFsInodes => image_fs().map(|it| (it.inodes_free, it.inodes)),
            Signal::Pids => Some(machine::processes()?).map(|it| (it.limit.saturating_sub(it.running), it.limit)),
        };
        readings.extend(pair.map(|(available, capacity)| (*signal, Reading { available, capacity })));
    }
    Ok(readings)
}

/// Measures the pods that have a limit on their storage, and no others.
pub(crate) async fn enforce_storage_limits(monitor: Monitor, verdicts: UnboundedSender<Verdict>) {
    let mut evicted = HashSet::new();
    let mut pause = STORAGE_PERIOD;
    while !verdicts.is_closed() {
        sleep(pause).await;
        let mut pods = monitor.pods.admitted();
        evicted.retain(|gone: &String| pods.iter().any(|pod| uid(pod) == gone));
        pods.retain(|pod| !evicted.contains(uid(pod)) && !is_critical(pod));
        let started = Instant::now();
        for pod in pods {
            if let Some(message) = check_storage(&monitor, &pod).await {
                evicted.insert(uid(&pod).into());
                let _ =
                    verdicts.send(Verdict::Evict(Eviction { uid: uid(&pod).into(), message, grace: SHORTEST_GRACE }));
            }
        }
        // Many such pods, or volumes with millions of files, are checked less often rather than at a higher cost.
        // A moment's wait for a busy runtime looks the same, so only a round of over a second earns a long pause.
        let took = started.elapsed();
        pause = (took * 100).clamp(STORAGE_PERIOD, STORAGE_PERIOD * 2).max(took * 10).min(LONGEST_STORAGE_PERIOD);
    }
}

async fn check_storage(monitor: &Monitor, pod: &Arc<Pod>) -> Option<String> {
    let spec = pod.spec.as_ref()?;
    let containers = victim::limits_containers(spec);
    if !containers && !victim::limits_volumes(spec) {
        return None;
    }
    let measured = monitor.measure_storage(pod.clone(), containers).await;
    let warn = |error: &_| tracing::warn!(pod = pod.metadata.name, %error, "cannot check the storage limits");
    victim::exceeded_storage_limit(&measured.inspect_err(warn).ok()?)
}
