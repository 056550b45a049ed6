//! One client over several API servers. It stays with one until that fails, and then takes the next.
//!
//! A kubeconfig has room for one server, so the others are in an extension of its cluster, which other programs ignore.

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use http::{Method, Request, Response, StatusCode, Uri, header::RETRY_AFTER};
use hyper_util::client::legacy;
use kube::client::Body;
use kube::config::Kubeconfig;
use kube::{Client, Config};
use serde_json::Value;
use tokio::time::Instant;

/// The name of the extension, whose content is `servers: [URL, ...]`.
pub const FAILOVER_EXTENSION: &str = "keelson.dev/failover";
/// A server that has kept a caller waiting this long, until the caller gave up, is likely gone.
const SUSPICIOUS: Duration = Duration::from_millis(500);

/// The other servers of the current context's cluster, or the entry that is no server.
pub(crate) fn other_servers(kubeconfig: &Kubeconfig) -> Result<Vec<Uri>, String> {
    let extension = || {
        let context = kubeconfig.contexts.iter().find(|named| Some(&named.name) == kubeconfig.current_context.as_ref());
        let name = &context?.context.as_ref()?.cluster;
        let cluster = kubeconfig.clusters.iter().find(|named| named.name == *name)?.cluster.as_ref()?;
        cluster.extensions.as_ref()?.iter().find(|named| named.name == FAILOVER_EXTENSION)
    };
    let Some(content) = extension().map(|named| &named.extension) else { return Ok(Vec::new()) };
    let server = |entry: &Value| {
        let url = entry.as_str().and_then(|url| url.parse::<Uri>().ok());
        url.filter(|url| url.scheme_str() == Some("https")).ok_or_else(|| entry.to_string())
    };
    content["servers"].as_array().ok_or_else(|| content.to_string())?.iter().map(server).collect()
}

pub(crate) fn across(
    config: Config,
    mut others: Vec<Uri>,
    build: impl Fn(Config) -> kube::Result<Client>,
) -> kube::Result<Client> {
    others.retain(|url| *url != config.cluster_url);
    if others.is_empty() {
        return build(config);
    }
    // So that the clients of a lost server do not all go to the same one.
    fastrand::shuffle(&mut others);
    let urls = [config.cluster_url.clone()].into_iter().chain(others);
    let all = urls.map(|url| {
        let mut config = config.clone();
        config.cluster_url = url.clone();
        Ok((url, build(config)?))
    });
    let servers = Arc::new(Servers { all: all.collect::<kube::Result<_>>()?, turn: AtomicUsize::new(0) });
    Ok(Client::new(tower::service_fn(move |request| Arc::clone(&servers).send(request)), config.default_namespace))
}

struct Servers {
    all: Vec<(Uri, Client)>,
    /// How many times a server has been given up on, which also says whose turn it is.
    turn: AtomicUsize,
}

impl Servers {
    fn at(&self, turn: usize) -> &(Uri, Client) {
        &self.all[turn % self.all.len()]
    }

    /// Of all the requests that fail on one server, only the first moves on.
    fn give_up_on(&self, turn: usize) {
        if self.turn.compare_exchange(turn, turn + 1, Ordering::Relaxed, Ordering::Relaxed).is_ok() {
            tracing::debug!("leaving the API server {} for {}", self.at(turn).0, self.at(turn + 1).0);
        }
    }

    /// A request goes to another server only if it cannot have changed anything: a write that got no answer may have.
    async fn send(self: Arc<Self>, mut request: Request<Body>) -> kube::Result<Response<Body>> {
        let (mut turn, mut untried) = (self.turn.load(Ordering::Relaxed), self.all.len() - 1);
        loop {
            let spare = copy(&request).filter(|_| untried > 0);
            let mut waiting = Waiting { servers: &self, turn, since: Some(Instant::now()) };
            let outcome = self.at(turn).1.send(request).await;
            waiting.since = None;
            let had_no_effect = match &outcome {
                Ok(response) if !sends_away(response) => return outcome,
                Ok(_) => true,
                Err(error) => never_connected(error),
            };
            self.give_up_on(turn);
            match spare.filter(|spare| had_no_effect || spare.method() == Method::GET) {
                Some(spare) => (request, turn, untried) = (spare, turn + 1, untried - 1),
                None => return outcome,
            }
        }
    }
}

/// Callers with a deadline of their own drop a request before it fails. Otherwise they would never move on.
struct Waiting<'a> {
    servers: &'a Servers,
    turn: usize,
    since: Option<Instant>,
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        if self.since.is_some_and(|since| since.elapsed() >= SUSPICIOUS) {
            self.servers.give_up_on(self.turn);
        }
    }
}

fn copy(request: &Request<Body>) -> Option<Request<Body>> {
    let mut copy = Request::new(request.body().try_clone()?);
    *copy.method_mut() = request.method().clone();
    *copy.uri_mut() = request.uri().clone();
    *copy.headers_mut() = request.headers().clone();
    Some(copy)
}

/// How a server that has lost etcd answers, before it has looked at the request.
fn sends_away(response: &Response<Body>) -> bool {
    response.status() == StatusCode::SERVICE_UNAVAILABLE && response.headers().contains_key(RETRY_AFTER)
}

fn never_connected(error: &kube::Error) -> bool {
    std::iter::successors(error.source(), |cause| (*cause).source())
        .any(|cause| cause.downcast_ref::<legacy::Error>().is_some_and(legacy::Error::is_connect))
}

#[cfg(test)]
mod tests {
    use parking_lot::Mutex;

    use super::*;

    /// A client whose first server behaves as it is named, and the names of the servers that it has asked.
    fn client(first: &str) -> (Client, Arc<Mutex<Vec<String>>>) {
        let asked = Arc::new(Mutex::new(Vec::new()));
        let build = |config: Config| {
            let (asked, name) = (Arc::clone(&asked), config.cluster_url.host().unwrap().to_owned());
            let server = tower::service_fn(move |_| {
                asked.lock().push(name.clone());
                let (name, response) = (name.clone(), Response::builder());
                async move {
                    match name.as_str() {
                        "silent" => std::future::pending().await,
                        "broken" => Err(std::io::Error::other("reset")),
                        "sick" => Ok(response.status(503).header(RETRY_AFTER, 1).body(Body::empty()).unwrap()),
                        "refusing" => Ok(response.status(503).body(Body::empty()).unwrap()),
                        _ => Ok(response.body(Body::empty()).unwrap()),
                    }
                }
            });
            Ok(Client::new(server, "default"))
        };
        let config = Config::new(format!("https://{first}").parse().unwrap());
        (across(config, vec![Uri::from_static("https://well")], build).unwrap(), asked)
    }

    #[tokio::test(start_paused = true)]
    async fn a_failed_server_is_left_but_a_write_in_doubt_is_not_repeated() {
        for (first, method, expected) in [
            ("broken", "GET", &["broken", "well", "well"][..]),
            ("broken", "POST", &["broken", "well"]),
            ("sick", "POST", &["sick", "well", "well"]),
            ("silent", "POST", &["silent", "well"]),
            ("refusing", "GET", &["refusing", "refusing"]),
        ] {
            let (client, asked) = client(first);
            for _ in 0..2 {
                let request = Request::builder().method(method).body(Body::from(b"{}".to_vec())).unwrap();
                let _ = tokio::time::timeout(Duration::from_secs(4), client.send(request)).await;
            }
            assert_eq!(*asked.lock(), expected, "{method} to {first}");
        }
    }
}
