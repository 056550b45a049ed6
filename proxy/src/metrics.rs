//! Prometheus metrics, under kube-proxy's names where it has one.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use keelson_dataplane::{BackendCounters, Mode};
use prometheus_client::encoding::text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

use crate::health::Health;

pub(crate) type Labels = Vec<(&'static str, String)>;

pub(crate) struct Metrics {
    registry: Registry,
    pub(crate) service_changes: Counter,
    pub(crate) endpoint_changes: Counter,
    pub(crate) failures: Counter,
    pub(crate) repairs: Counter,
    sync_duration: Histogram,
    programming_duration: Histogram,
    last_sync: Gauge,
    frontends: Gauge,
    rejected: Gauge,
}

fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

impl Metrics {
    pub(crate) fn new(health: &Health) -> Self {
        let mut registry = Registry::default();
        let r = &mut registry;
        add(r, "kubeproxy_proxy_healthz", "Answers on /healthz", health.healthz_answers.clone());
        add(r, "kubeproxy_proxy_livez", "Answers on /livez", health.livez_answers.clone());
        let mut counter = |name, help| add(r, name, help, Counter::default());
        let service_changes = counter("kubeproxy_sync_proxy_rules_service_changes", "Service updates received");
        let endpoint_changes = counter("kubeproxy_sync_proxy_rules_endpoint_changes", "EndpointSlice updates received");
        let failures = counter("keelson_proxy_sync_failures", "Syncs that the kernel refused");
        let repairs = counter("keelson_proxy_repairs", "Times that another program's change had to be undone");
        let mut gauge = |name, help| add(r, name, help, Gauge::default());
        let last_sync = gauge("kubeproxy_sync_proxy_rules_last_timestamp_seconds", "When the kernel was last changed");
        let frontends = gauge("keelson_proxy_frontends", "Addresses and ports served");
        let rejected = gauge("keelson_proxy_frontends_rejected", "Frontends that the kernel has not taken");
        let mut seconds =
            |name, help, count| add(r, name, help, Histogram::new(exponential_buckets(0.001, 2.0, count)));
        let sync_duration = seconds("kubeproxy_sync_proxy_rules_duration_seconds", "Time to apply a batch", 15);
        let programming_duration =
            seconds("kubeproxy_network_programming_duration_seconds", "Time from a pod's change to the kernel", 19);
        Self {
            registry,
            service_changes,
            endpoint_changes,
            failures,
            repairs,
            sync_duration,
            programming_duration,
            last_sync,
            frontends,
            rejected,
        }
    }

    pub(crate) fn synced(&self, took: Duration, frontends: usize, rejected: usize) {
        self.sync_duration.observe(took.as_secs_f64());
        self.last_sync.set(Timestamp::now().as_second());
        self.frontends.set(frontends as i64);
        self.rejected.set(rejected as i64);
    }

    pub(crate) fn programmed(&self, triggers: &[Timestamp]) {
        for trigger in triggers {
            self.programming_duration.observe(Timestamp::now().duration_since(*trigger).as_secs_f64().max(0.0));
        }
    }

    /// Adds what is read from the kernel for this scrape alone.
    pub(crate) fn render(
        &self,
        mode: Mode,
        draining: &BTreeMap<Mode, usize>,
        kernel_memory: Option<u64>,
        backends: &[BackendCounters],
    ) -> String {
        let mut fresh = Registry::with_prefix("keelson_proxy");
        let mut gauges = |name, help, values: &mut dyn Iterator<Item = (Labels, u64)>| {
            let family = add(&mut fresh, name, help, Family::<Labels, Gauge>::default());
            values.for_each(|(labels, value)| _ = family.get_or_create(&labels).set(value as i64));
        };
        let of_mode = |mode: Mode| vec![("mode", mode.to_string())];
        let of_backend =
            |one: &BackendCounters| vec![("frontend", one.frontend.to_string()), ("backend", one.backend.to_string())];
        gauges("mode", "The mode that takes new flows", &mut [(of_mode(mode), 1)].into_iter());
        let mut flows = draining.iter().map(|(mode, flows)| (of_mode(*mode), *flows as u64));
        gauges("draining_flows", "Flows that an earlier mode still carries", &mut flows);
        let mut memory = kernel_memory.into_iter().map(|bytes| (of_mode(mode), bytes));
        gauges("kernel_memory_bytes", "Kernel memory of the dataplane", &mut memory);
        let mut open = backends.iter().map(|one| (of_backend(one), one.open_connections));
        gauges("backend_open_connections", "Connections open to a backend", &mut open);
        let totals = add(
            &mut fresh,
            "backend_connections",
            "Connections sent to a backend",
            Family::<Labels, Counter>::default(),
        );
        backends.iter().for_each(|one| _ = totals.get_or_create(&of_backend(one)).inc_by(one.connections));

        let mut page = String::new();
        // Writing to a string cannot fail.
        _ = text::encode_registry(&mut page, &self.registry).and_then(|()| text::encode(&mut page, &fresh));
        page
    }
}
