//! The kubelet's HTTPS server: logs, streams, statistics and metrics.
//!
//! Each request is authenticated and authorized before it is routed. Answers are made on demand: pods come from the
//! [`Kubelet`], usage from the node's monitor, logs from the runtime's files, and interactive streams are relayed to
//! the runtime's streaming server. The only state kept here is a cache of access decisions and the [`Metrics`].

mod access;
mod certificate;
mod listener;
mod logs;
mod metrics;
mod reply;
mod routes;
mod settings;
mod streaming;
mod summary;
mod tls;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use keelson_cri::Runtime;
use keelson_node::Monitor;
pub use logs::log_tail;
pub use metrics::Metrics;
pub use settings::ServerSettings;

/// What the server reads from the kubelet. Pods carry its newest status, which the API may not have yet.
pub trait Kubelet: Send + Sync + 'static {
    fn pods(&self) -> Vec<Pod>;
    fn pod(&self, namespace: &str, name: &str) -> Option<Pod>;
    /// The timeline of the pod's start.
    fn trace(&self, namespace: &str, name: &str) -> Option<serde_json::Value>;
    /// The `KubeletConfiguration` in force.
    fn configuration(&self) -> serde_json::Value;
}

pub struct Server {
    pub settings: ServerSettings,
    pub node_name: String,
    /// A self-signed certificate is kept here if the settings name none.
    pub root_dir: PathBuf,
    pub client: Option<kube::Client>,
    pub runtime: Runtime,
    pub monitor: Monitor,
    pub metrics: Metrics,
    pub kubelet: Arc<dyn Kubelet>,
}

impl Server {
    /// Serves for ever, and returns only if it cannot start.
    pub async fn run(self) -> Result<(), Error> {
        listener::serve(self).await
    }
}

/// Why the server cannot start.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot listen on {address}: {cause}")]
    Listen { address: SocketAddr, cause: std::io::Error },
    #[error("cannot use {} as {role}: {cause}", path.display())]
    Credentials { role: &'static str, path: PathBuf, cause: String },
}
