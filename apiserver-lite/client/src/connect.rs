//! From a kubeconfig to a client that notices dead connections.

use std::path::{Path, PathBuf};
use std::time::Duration;

use http::{HeaderValue, Uri, header::USER_AGENT};
use hyper_util::client::legacy::{self, connect::HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::ConfigExt;
use kube::config::{Kubeconfig, KubeconfigError};
use kube::{Client, Config};
use tower::{BoxError, Service, ServiceBuilder};

use crate::failover::{self, FAILOVER_EXTENSION};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A peer that acknowledges nothing for this long is gone. Well inside a node's 50 s grace period.
const SILENCE_LIMIT: Duration = Duration::from_secs(15);
const KEEPALIVE: Duration = Duration::from_secs(5);
/// For a peer that acknowledges packets but never answers. It bounds the wait for headers, not a watch's body.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
/// Each idle connection holds TLS buffers on both sides, so a burst's connections are not kept for long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(15);

/// Why no client could be made.
#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error("cannot load the kubeconfig {}: {cause}", path.display())]
    Kubeconfig { path: PathBuf, cause: String },
    #[error("no kubeconfig was given, and none was found: {0}")]
    Infer(String),
    #[error("the kubeconfig asks for the proxy {0}, but proxies are not supported")]
    Proxy(String),
    #[error("cannot use the kubeconfig's certificates and credentials")]
    Credentials(#[source] Box<kube::Error>),
    #[error("the kubeconfig's extension {FAILOVER_EXTENSION} takes `servers`, a list of https URLs, and not {0}")]
    Failover(String),
    #[error("{0:?} cannot be sent as a user agent")]
    Agent(String),
}

/// Makes a client, without touching the network. With no path it tries `$KUBECONFIG`, `~/.kube/config` and then the
/// pod's service account. `agent` names the component, and so becomes the field manager of its writes.
pub async fn connect(kubeconfig: Option<&Path>, agent: &str) -> Result<Client, ConnectError> {
    let (mut config, others) = match kubeconfig {
        Some(path) => load(path)?,
        None => (Config::infer().await.map_err(|source| ConnectError::Infer(unquoted(&source)))?, Vec::new()),
    };
    if let Some(proxy) = config.proxy_url.as_ref().filter(|proxy| !is_from_environment(proxy)) {
        return Err(ConnectError::Proxy(proxy.host().unwrap_or_default().into()));
    }
    let user_agent = HeaderValue::try_from(format!("{agent}/{}", env!("CARGO_PKG_VERSION")));
    config.headers.push((USER_AGENT, user_agent.map_err(|_| ConnectError::Agent(agent.into()))?));
    failover::across(config, others, build).map_err(|source| ConnectError::Credentials(Box::new(source)))
}

/// Unlike kube's own reader, its errors can be logged.
pub fn read_kubeconfig(path: &Path) -> Result<Kubeconfig, ConnectError> {
    Kubeconfig::read_from(path).map_err(|error| unusable(path, &error))
}

fn unusable(path: &Path, error: &KubeconfigError) -> ConnectError {
    ConnectError::Kubeconfig { path: path.into(), cause: unquoted(error) }
}

/// A parser's message goes on to quote the lines around the fault, and in a kubeconfig those are keys and tokens.
fn unquoted(error: &dyn std::fmt::Display) -> String {
    error.to_string().lines().take(1).collect()
}

/// kube also reads `HTTPS_PROXY`, but not `NO_PROXY`. That proxy is for the internet, and the cluster is reached directly.
fn is_from_environment(proxy: &Uri) -> bool {
    let values = ["HTTPS_PROXY", "https_proxy"].into_iter().filter_map(|name| std::env::var(name).ok());
    values.filter_map(|value| value.parse::<Uri>().ok()).any(|uri| uri == *proxy)
}

/// With the servers to fail over to.
fn load(path: &Path) -> Result<(Config, Vec<Uri>), ConnectError> {
    let kubeconfig = read_kubeconfig(path)?;
    let others = failover::other_servers(&kubeconfig).map_err(ConnectError::Failover)?;
    Ok((Config::try_from(kubeconfig).map_err(|error| unusable(path, &error))?, others))
}

fn build(config: Config) -> kube::Result<Client> {
    crate::renewal::following(config, assemble)
}

/// Unlike kube's own stack, this one repeats no request: a create that timed out may have succeeded.
fn assemble(config: Config) -> kube::Result<Client> {
    let connections = legacy::Builder::new(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(IDLE_TIMEOUT)
        .build(crate::trust::connector(&config, tcp())?);
    let with_deadline = tower::service_fn(move |request| {
        let response = connections.clone().call(request);
        async move {
            let response = tokio::time::timeout(ANSWER_TIMEOUT, response).await;
            Ok::<_, BoxError>(response.map_err(|_| "the API server did not answer in time")??)
        }
    });
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .service(with_deadline);
    Ok(Client::new(service, config.default_namespace))
}

fn tcp() -> HttpConnector {
    let mut connector = HttpConnector::new();
    connector.enforce_http(false);
    connector.set_nodelay(true);
    connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
    connector.set_keepalive(Some(KEEPALIVE));
    connector.set_keepalive_interval(Some(KEEPALIVE));
    connector.set_tcp_user_timeout(Some(SILENCE_LIMIT));
    connector
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_missing_kubeconfig_is_named() {
        let error = connect(Some(Path::new("/nonexistent/kubeconfig")), "test").await.err().unwrap();
        let message = error.to_string();
        assert!(message.starts_with("cannot load the kubeconfig /nonexistent/kubeconfig: "), "{message}");
        assert!(message.contains("No such file"), "{message}");
    }
}
