//! Whether the proxy keeps up, as told to probes and to load balancers.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use http::StatusCode;
use jiff::Timestamp;
use keelson_client::Name;
use keelson_dataplane::Mode;
use parking_lot::Mutex;
use prometheus_client::metrics::{counter::Counter, family::Family};
use serde_json::json;
use tokio::task::JoinSet;

use crate::http::{Handler, Response, not_found, response, serve};
use crate::metrics::Labels;
use crate::model::HealthCheck;

#[derive(Default)]
struct State {
    last_synced: Option<Timestamp>,
    /// When the oldest change that is not yet in the kernel was taken up.
    behind_since: Option<Instant>,
    node_is_leaving: bool,
    mode: Option<Mode>,
}

pub(crate) struct Health {
    state: Mutex<State>,
    patience: Duration,
    pub(crate) healthz_answers: Family<Labels, Counter>,
    pub(crate) livez_answers: Family<Labels, Counter>,
}

fn json_response(healthy: bool, body: &serde_json::Value) -> Response {
    let status = if healthy { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    response(status, "application/json", body.to_string())
}

impl Health {
    /// The proxy is unhealthy once a change has waited for longer than `patience`.
    pub(crate) fn new(patience: Duration) -> Self {
        Self { state: Mutex::default(), patience, healthz_answers: Family::default(), livez_answers: Family::default() }
    }

    pub(crate) fn begin_sync(&self) {
        self.state.lock().behind_since.get_or_insert_with(Instant::now);
    }

    pub(crate) fn end_sync(&self) {
        let mut state = self.state.lock();
        (state.last_synced, state.behind_since) = (Some(Timestamp::now()), None);
    }

    pub(crate) fn set_node_is_leaving(&self, leaving: bool) {
        self.state.lock().node_is_leaving = leaving;
    }

    pub(crate) fn set_mode(&self, mode: Mode) {
        self.state.lock().mode = Some(mode);
    }

    pub(crate) fn mode(&self) -> Option<Mode> {
        self.state.lock().mode
    }

    /// An absent API server is no reason to restart the proxy, so a proxy that has had nothing to sync is live.
    fn keeps_up(&self) -> bool {
        self.state.lock().behind_since.is_none_or(|since| since.elapsed() <= self.patience)
    }

    /// Unlike `/livez`, `/healthz` also turns load balancers away before the first sync and from a node that is leaving.
    pub(crate) fn answer(&self, path: &str) -> Response {
        let live = self.keeps_up();
        let State { last_synced, node_is_leaving, .. } = *self.state.lock();
        let mut body = json!({"lastUpdated": last_synced, "currentTime": Timestamp::now(), "healthy": live});
        let (healthy, answers) = match path {
            "/livez" => (live, &self.livez_answers),
            "/healthz" => {
                body["nodeEligible"] = (!node_is_leaving).into();
                (live && last_synced.is_some() && !node_is_leaving, &self.healthz_answers)
            }
            _ => return not_found(),
        };
        let response = json_response(healthy, &body);
        answers.get_or_create(&vec![("code", response.status().as_str().into())]).inc();
        response
    }

    fn answer_for(&self, service: &Name, local_endpoints: usize) -> Response {
        let live = self.keeps_up();
        let body = json!({
            "service": {"namespace": service.namespace, "name": service.name},
            "localEndpoints": local_endpoints,
            "serviceProxyHealthy": live,
        });
        let mut response = json_response(live && local_endpoints > 0, &body);
        response.headers_mut().insert("x-load-balancing-endpoint-weight", local_endpoints.into());
        response
    }
}

struct Listening {
    check: Arc<Mutex<HealthCheck>>,
    /// Dropping it closes the ports.
    _servers: JoinSet<()>,
}

/// The health check node ports of services whose external policy is Local.
pub(crate) struct HealthChecks {
    health: Arc<Health>,
    services: BTreeMap<Name, Listening>,
}

impl HealthChecks {
    pub(crate) fn new(health: Arc<Health>) -> Self {
        Self { health, services: BTreeMap::new() }
    }

    pub(crate) fn update(&mut self, name: Name, check: Option<HealthCheck>) {
        let old = self.services.remove(&name);
        let Some(check) = check else { return };
        let same_ports = |old: &Listening| {
            let old = old.check.lock();
            old.port == check.port && old.addresses == check.addresses
        };
        let listening = old.filter(same_ports).unwrap_or_else(|| self.listen(name.clone(), &check));
        *listening.check.lock() = check;
        self.services.insert(name, listening);
    }

    fn listen(&self, name: Name, check: &HealthCheck) -> Listening {
        let shared = Arc::new(Mutex::new(check.clone()));
        let (health, latest) = (self.health.clone(), shared.clone());
        let handler: Handler =
            Arc::new(move |_| std::future::ready(health.answer_for(&name, latest.lock().local_endpoints)).boxed());
        let servers = check.addresses.iter().map(|ip| serve(SocketAddr::new(*ip, check.port), handler.clone()));
        Listening { check: shared, _servers: servers.collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn healthz_is_stricter_than_livez() {
        let health = Health::new(Duration::from_secs(60));
        let codes = || ["/healthz", "/livez"].map(|path| health.answer(path).status().as_u16());
        assert_eq!(codes(), [503, 200], "before the first sync");
        health.end_sync();
        assert_eq!(codes(), [200, 200]);
        health.set_node_is_leaving(true);
        assert_eq!(codes(), [503, 200], "on a node that is leaving");
        health.set_node_is_leaving(false);
        health.state.lock().behind_since = Instant::now().checked_sub(Duration::from_secs(61));
        assert_eq!(codes(), [503, 503], "with a change stuck");
    }
}
