//! The kubelet's own counters and histograms: `/metrics` and `/metrics/probes`.

mod claims;
mod page;
mod usage;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{ContainerState, Pod};
use parking_lot::Mutex;
use prometheus_client::encoding::prometheus_text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

pub(crate) use self::claims::claims;
use self::page::{Kind, Labels, Page};
pub(crate) use self::usage::{cadvisor, resource};
use crate::reply::{self, Response};

/// Upstream's, and finer ones below its first.
const START_BUCKETS: [f64; 16] =
    [0.1, 0.2, 0.3, 0.5, 1.0, 2.0, 3.0, 5.0, 10.0, 20.0, 30.0, 60.0, 120.0, 300.0, 600.0, 1800.0];
const PROBE_BUCKETS: [f64; 11] = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0];

type LabelPairs = Vec<(&'static str, String)>;

/// The handles that the kubelet feeds.
#[derive(Clone, Default)]
pub struct Metrics(Arc<Series>);

struct Series {
    pod_start: Histogram,
    start_steps: Family<LabelPairs, Histogram>,
    image_pull: Histogram,
    containers: Attempts,
    sandboxes: Attempts,
    probes: Family<LabelPairs, Counter>,
    probe_durations: Family<LabelPairs, Histogram>,
    /// By pod uid, to drop a pod's series with the pod.
    probe_labels: Mutex<HashMap<String, HashSet<LabelPairs>>>,
}

#[derive(Default)]
struct Attempts {
    all: Counter,
    failed: Counter,
}

impl Attempts {
    fn count(&self, ok: bool) {
        self.all.inc();
        self.failed.inc_by((!ok).into());
    }
}

impl Default for Series {
    fn default() -> Self {
        Self {
            pod_start: Histogram::new(START_BUCKETS),
            start_steps: Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 2.0, 16))),
            image_pull: Histogram::new(START_BUCKETS),
            containers: Attempts::default(),
            sandboxes: Attempts::default(),
            probes: Family::default(),
            probe_durations: Family::new_with_constructor(|| Histogram::new(PROBE_BUCKETS)),
            probe_labels: Mutex::default(),
        }
    }
}

impl Metrics {
    pub fn pod_started(&self, took: Duration) {
        self.0.pod_start.observe(took.as_secs_f64());
    }

    pub fn start_step(&self, step: &'static str, took: Duration) {
        self.0.start_steps.get_or_create(&vec![("step", step.into())]).observe(took.as_secs_f64());
    }

    pub fn container_started(&self, ok: bool) {
        self.0.containers.count(ok);
    }

    pub fn sandbox_started(&self, ok: bool) {
        self.0.sandboxes.count(ok);
    }

    pub fn image_pulled(&self, took: Duration) {
        self.0.image_pull.observe(took.as_secs_f64());
    }

    /// `kind` is `Liveness`, `Readiness` or `Startup`; `result` is `successful`, `failed` or `unknown`.
    pub fn probe(&self, pod: &Pod, container: &str, kind: &'static str, result: &'static str, took: Duration) {
        let metadata = &pod.metadata;
        let [namespace, name, uid] =
            [&metadata.namespace, &metadata.name, &metadata.uid].map(|it| it.clone().unwrap_or_default());
        let timed =
            vec![("container", container.into()), ("namespace", namespace), ("pod", name), ("probe_type", kind.into())];
        let counted = [timed.clone(), vec![("pod_uid", uid.clone()), ("result", result.into())]].concat();
        self.0.probe_durations.get_or_create(&timed).observe(took.as_secs_f64());
        self.0.probes.get_or_create(&counted).inc();
        self.0.probe_labels.lock().entry(uid).or_default().extend([timed, counted]);
    }

    pub fn forget_pod(&self, uid: &str) {
        for labels in self.0.probe_labels.lock().remove(uid).into_iter().flatten() {
            self.0.probes.remove(&labels);
            self.0.probe_durations.remove(&labels);
        }
    }

    pub(crate) fn render(&self, node_name: &str, pods: &[Pod]) -> String {
        let (series, mut registry) = (&self.0, Registry::default());
        for (name, help, histogram) in [
            ("kubelet_pod_start_duration_seconds", "From first seeing a pod until it runs", &series.pod_start),
            ("kubelet_image_pull_duration_seconds", "Pulls of an image", &series.image_pull),
        ] {
            registry.register(name, help, histogram.clone());
        }
        registry.register(
            "keelson_pod_start_step_duration_seconds",
            "The steps of a pod's start",
            series.start_steps.clone(),
        );
        let mut page = Page::default();
        for (name, help, counter) in [
            ("kubelet_started_containers_total", "Attempts to start a container.", &series.containers.all),
            ("kubelet_started_containers_errors_total", "Containers that failed to start.", &series.containers.failed),
            ("kubelet_started_pods_total", "Attempts to start a sandbox.", &series.sandboxes.all),
            ("kubelet_started_pods_errors_total", "Sandboxes that failed to start.", &series.sandboxes.failed),
        ] {
            page.single(name, Kind::Counter, help, counter.get() as f64);
        }
        page.family("kubelet_node_name", Kind::Gauge, "The node's name.", [(Labels::new(&[("node", node_name)]), 1)]);
        count_pods(&mut page, pods);
        describe_process(&mut page);
        page.text + &text(&registry)
    }

    pub(crate) fn render_probes(&self) -> String {
        let mut registry = Registry::default();
        registry.register("prober_probe", "Probes by their result", self.0.probes.clone());
        registry.register("prober_probe_duration_seconds", "How long probes take", self.0.probe_durations.clone());
        text(&registry)
    }
}

pub(crate) fn reply(page: String) -> Response {
    reply::whole("text/plain; version=0.0.4; charset=utf-8", page)
}

fn text(registry: &Registry) -> String {
    let mut text = String::new();
    // Writing to a string cannot fail.
    let _ = encode(&mut text, registry);
    text
}

fn count_pods(page: &mut Page, pods: &[Pod]) {
    fn states(pod: &Pod) -> impl Iterator<Item = &ContainerState> {
        let lists = pod.status.iter().flat_map(|it| [&it.init_container_statuses, &it.container_statuses]);
        lists.flatten().flatten().filter_map(|status| status.state.as_ref())
    }
    let running = pods.iter().filter(|pod| states(pod).any(|state| state.running.is_some())).count();
    page.single("kubelet_running_pods", Kind::Gauge, "Pods with a running container.", running as f64);
    let count = |name, is_in: fn(&&ContainerState) -> bool| {
        (Labels::new(&[("container_state", name)]), pods.iter().flat_map(states).filter(is_in).count())
    };
    let counts = [count("running", |it| it.running.is_some()), count("exited", |it| it.terminated.is_some())];
    page.family("kubelet_running_containers", Kind::Gauge, "Containers by their state.", counts);
}

/// These two procfs files never block.
fn describe_process(page: &mut Page) {
    let Ok(stat) = procfs::process::Process::myself().and_then(|process| process.stat()) else { return };
    let seconds = |ticks| ticks as f64 / procfs::ticks_per_second() as f64;
    page.single("process_cpu_seconds_total", Kind::Counter, "Processor time used.", seconds(stat.utime + stat.stime));
    page.single(
        "process_resident_memory_bytes",
        Kind::Gauge,
        "Resident memory.",
        (stat.rss * procfs::page_size()) as f64,
    );
    if let Ok(boot) = procfs::boot_time_secs() {
        page.single(
            "process_start_time_seconds",
            Kind::Gauge,
            "The start, in Unix time.",
            boot as f64 + seconds(stat.starttime),
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pods_probe_series_go_with_the_pod() {
        let (metrics, mut pod) = (Metrics::default(), Pod::default());
        pod.metadata.uid = Some("u".into());
        metrics.probe(&pod, "web", "Liveness", "failed", Duration::ZERO);
        let page = metrics.render_probes();
        assert!(page.contains("# TYPE prober_probe_total counter\nprober_probe_total{container=\"web\""), "{page}");

        metrics.forget_pod("u");
        assert!(!metrics.render_probes().contains("web"));
    }
}
