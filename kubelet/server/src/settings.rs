//! The fields of `KubeletConfiguration` that concern the server. Each has upstream's name, meaning and default.

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::time::Duration;

use keelson_node::GoDuration;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ServerSettings {
    pub address: IpAddr,
    pub port: u16,
    pub healthz_bind_address: IpAddr,
    /// Zero turns it off.
    pub healthz_port: u16,
    pub tls_cert_file: PathBuf,
    pub tls_private_key_file: PathBuf,
    /// The cluster issues the certificate, so its files may not be there yet.
    #[serde(rename = "serverTLSBootstrap")]
    pub server_tls_bootstrap: bool,
    /// Logs, exec, attach and port-forward.
    pub enable_debugging_handlers: bool,
    pub(crate) authentication: Authentication,
    pub(crate) authorization: Authorization,
}

impl Default for ServerSettings {
    fn default() -> Self {
        Self {
            address: Ipv4Addr::UNSPECIFIED.into(),
            port: 10250,
            healthz_bind_address: Ipv4Addr::LOCALHOST.into(),
            healthz_port: 10248,
            tls_cert_file: PathBuf::new(),
            tls_private_key_file: PathBuf::new(),
            server_tls_bootstrap: false,
            enable_debugging_handlers: true,
            authentication: Authentication::default(),
            authorization: Authorization::default(),
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Authentication {
    pub(crate) x509: X509,
    pub(crate) webhook: TokenWebhook,
    pub(crate) anonymous: Anonymous,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct X509 {
    #[serde(rename = "clientCAFile")]
    pub(crate) client_ca_file: PathBuf,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct TokenWebhook {
    enabled: Option<bool>,
    #[serde(rename = "cacheTTL")]
    cache_ttl: GoDuration,
}

impl TokenWebhook {
    pub(crate) fn is_enabled(&self) -> bool {
        self.enabled != Some(false)
    }

    pub(crate) fn ttl(&self) -> Duration {
        or_seconds(self.cache_ttl, 120)
    }
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Anonymous {
    pub(crate) enabled: bool,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Authorization {
    pub(crate) mode: Mode,
    pub(crate) webhook: ReviewWebhook,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) enum Mode {
    AlwaysAllow,
    #[default]
    Webhook,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct ReviewWebhook {
    #[serde(rename = "cacheAuthorizedTTL")]
    authorized_ttl: GoDuration,
    #[serde(rename = "cacheUnauthorizedTTL")]
    unauthorized_ttl: GoDuration,
}

impl ReviewWebhook {
    pub(crate) fn ttl(&self, allowed: bool) -> Duration {
        if allowed { or_seconds(self.authorized_ttl, 300) } else { or_seconds(self.unauthorized_ttl, 30) }
    }
}

/// kubeadm writes `0s` for a duration that it leaves at its default.
fn or_seconds(duration: GoDuration, default: u64) -> Duration {
    if duration.0.is_zero() { Duration::from_secs(default) } else { duration.0 }
}
