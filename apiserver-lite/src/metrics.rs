//! `/metrics`, under the names that upstream's dashboards use.

use std::time::Duration;

use http::StatusCode;
use prometheus_client::{
    encoding::{EncodeLabelSet, text},
    metrics::{counter::Counter, family::Family, gauge::Gauge, histogram::Histogram},
    registry::Registry,
};

use crate::{
    http::{
        response::{self, Response},
        target::{Target, Verb},
    },
    status::{Result, Status},
    store::Store,
};

const SECONDS: [f64; 10] = [0.0005, 0.001, 0.0025, 0.005, 0.025, 0.1, 0.4, 1.0, 5.0, 60.0];

/// Empty until a request has named a resource that exists, so that clients cannot invent series.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, EncodeLabelSet)]
pub(crate) struct Labels {
    verb: &'static str,
    group: String,
    version: String,
    resource: String,
    subresource: String,
}

impl Labels {
    pub(crate) fn of(verb: Verb, target: &Target) -> Self {
        let verb = match verb {
            Verb::Get => "GET",
            Verb::List => "LIST",
            Verb::Watch => "WATCH",
            Verb::Create => "POST",
            Verb::Update => "PUT",
            Verb::Patch => "PATCH",
            Verb::Delete | Verb::DeleteCollection => "DELETE",
        };
        let Target { group, version, resource, subresource, .. } = target.clone();
        Self { verb, group, version, resource, subresource }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct Code {
    code: u16,
}

pub(crate) struct Metrics {
    registry: Registry,
    requests: Family<(Labels, Code), Counter>,
    durations: Family<Labels, Histogram, fn() -> Histogram>,
    objects: Family<[(&'static str, String); 1], Gauge>,
    pub(crate) watches: Gauge,
    pub(crate) dropped_watches: Counter,
}

impl Metrics {
    pub(crate) fn new() -> Self {
        let mut metrics = Self {
            registry: Registry::with_prefix("apiserver"),
            requests: Family::default(),
            durations: Family::new_with_constructor(|| Histogram::new(SECONDS)),
            objects: Family::default(),
            watches: Gauge::default(),
            dropped_watches: Counter::default(),
        };
        let registry = &mut metrics.registry;
        registry.register("request", "Requests answered", metrics.requests.clone());
        registry.register("request_duration_seconds", "Time until the answer began", metrics.durations.clone());
        registry.register("storage_objects", "Objects stored", metrics.objects.clone());
        registry.register("longrunning_requests", "Watches open", metrics.watches.clone());
        registry.register("terminated_watchers", "Watches ended for not keeping up", metrics.dropped_watches.clone());
        metrics
    }

    pub(crate) fn record(&self, labels: Labels, code: StatusCode, took: Duration) {
        self.durations.get_or_create(&labels).observe(took.as_secs_f64());
        self.requests.get_or_create(&(labels, Code { code: code.as_u16() })).inc();
    }

    pub(crate) fn render(&self, store: &Store) -> Result<Response> {
        for (collection, count) in store.counts() {
            self.objects.get_or_create(&[("resource", collection.to_string())]).set(count as i64);
        }
        let mut body = String::new();
        text::encode(&mut body, &self.registry).map_err(Status::internal)?;
        Ok(response::bytes(StatusCode::OK, "application/openmetrics-text; version=1.0.0; charset=utf-8", body))
    }
}
