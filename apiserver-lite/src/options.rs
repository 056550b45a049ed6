//! The command line, in upstream's spelling.

use std::{
    net::IpAddr,
    ops::RangeInclusive,
    path::{Path, PathBuf},
    time::Duration,
};

use ipnet::IpNet;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{audit, authn, authz, json::Json};

#[derive(clap::Args, Debug)]
pub struct Options {
    #[command(flatten)]
    pub(crate) store: crate::store::Options,
    /// Follow changes to the file of --encryption-provider-config
    #[arg(long, value_name = "BOOL", action = clap::ArgAction::Set, num_args = 0..=1, default_value_t = false, default_missing_value = "true")]
    pub(crate) encryption_provider_config_automatic_reload: bool,
    /// Address to listen on; sockets inherited through LISTEN_FDS are served too
    #[arg(long, default_value = "0.0.0.0")]
    pub(crate) bind_address: IpAddr,
    /// Port to listen on
    #[arg(long, default_value_t = 6443)]
    pub(crate) secure_port: u16,
    /// Address at which pods and nodes reach this server
    #[arg(long)]
    pub(crate) advertise_address: IpAddr,
    /// Serving certificate, followed by any intermediates
    #[arg(long)]
    pub(crate) tls_cert_file: PathBuf,
    /// Key of the serving certificate
    #[arg(long)]
    pub(crate) tls_private_key_file: PathBuf,
    /// Authorities whose client certificates name a user (CN) and groups (O)
    #[arg(long)]
    pub(crate) client_ca_file: Option<PathBuf>,
    /// Static bearer tokens, as lines of token,user,uid,"group,group"
    #[arg(long)]
    pub(crate) token_auth_file: Option<PathBuf>,
    /// Accept the bootstrap tokens that Secrets in kube-system hold
    #[arg(long, value_name = "BOOL", action = clap::ArgAction::Set, num_args = 0..=1, default_value_t = false, default_missing_value = "true")]
    pub(crate) enable_bootstrap_token_auth: bool,
    /// ECDSA P-256 key (PKCS#8) that signs service account tokens
    #[arg(long)]
    pub(crate) service_account_signing_key_file: PathBuf,
    /// Issuer of service account tokens, and the audience that this server accepts
    #[arg(long, default_value = "https://kubernetes.default.svc.cluster.local")]
    pub(crate) service_account_issuer: String,
    /// Addresses for services: one range, or one of each family
    #[arg(long, value_delimiter = ',', default_value = "10.0.0.0/24")]
    pub(crate) service_cluster_ip_range: Vec<IpNet>,
    /// Ports for NodePort services
    #[arg(long, default_value = "30000-32767", value_parser = port_range)]
    pub(crate) service_node_port_range: RangeInclusive<u16>,
    /// Certificate to show to kubelets
    #[arg(long, requires = "kubelet_client_key")]
    pub(crate) kubelet_client_certificate: Option<PathBuf>,
    /// Key of the certificate shown to kubelets
    #[arg(long, requires = "kubelet_client_certificate")]
    pub(crate) kubelet_client_key: Option<PathBuf>,
    /// Authority of the kubelets' serving certificates; without it they are not verified
    #[arg(long)]
    pub(crate) kubelet_certificate_authority: Option<PathBuf>,
    /// How long a kubelet's figures are reused for metrics.k8s.io; 0s turns that API off
    #[arg(long, default_value = "5s", value_parser = duration)]
    pub(crate) metric_resolution: Duration,
    /// How long an event is kept after its last change
    #[arg(long, default_value = "1h", value_parser = duration)]
    pub(crate) event_ttl: Duration,
    /// Most reads in flight, watches and tunnels aside; 0 for no limit
    #[arg(long, default_value_t = 400)]
    pub(crate) max_requests_inflight: usize,
    /// Most writes in flight; 0 for no limit
    #[arg(long, default_value_t = 200)]
    pub(crate) max_mutating_requests_inflight: usize,
    /// Certificate to show to aggregated API servers, which then believe the user in the headers
    #[arg(long, requires = "proxy_client_key_file")]
    pub(crate) proxy_client_cert_file: Option<PathBuf>,
    /// Key of the certificate shown to aggregated API servers
    #[arg(long, requires = "proxy_client_cert_file")]
    pub(crate) proxy_client_key_file: Option<PathBuf>,
    /// An AdmissionConfiguration with Pod Security's defaults and exemptions, and the credentials to show to webhooks
    #[arg(long)]
    pub(crate) admission_control_config_file: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) front_proxy: authn::front_proxy::Options,
    #[command(flatten)]
    pub(crate) oidc: authn::oidc::Options,
    #[command(flatten)]
    pub(crate) token_webhook: authn::token_webhook::Options,
    #[command(flatten)]
    pub(crate) authorization: authz::Options,
    #[command(flatten)]
    pub(crate) audit: audit::Options,
}

fn port_range(text: &str) -> Result<RangeInclusive<u16>, &'static str> {
    let parse = |(first, last): (&str, &str)| Some(first.parse().ok()?..=last.parse().ok()?);
    let range = text.split_once('-').and_then(parse);
    range.filter(|range| !range.is_empty() && !range.contains(&0)).ok_or("expected FIRST-LAST, as in 30000-32767")
}

pub(crate) fn duration(text: &str) -> Result<Duration, jiff::Error> {
    text.parse::<jiff::SignedDuration>()?.try_into()
}

/// The one object, in YAML or JSON, of a file that a flag names.
pub(crate) fn read_document(path: &Path) -> anyhow::Result<Value> {
    decode_document(&std::fs::read(path)?)
}

pub(crate) fn decode_document(file: &[u8]) -> anyhow::Result<Value> {
    let documents = keelson_conventions::decode_documents(file)?;
    let count = documents.len();
    let [document] = documents.try_into().map_err(|_| anyhow::anyhow!("it must hold one document, not {count}"))?;
    Ok(document)
}

/// What one of upstream's configuration files holds beside its version and kind.
pub(crate) fn configuration<T: DeserializeOwned>(document: Value, kind: &str) -> anyhow::Result<T> {
    configuration_of(&["apiserver.config.k8s.io", "apiserver.k8s.io"], document, kind)
}

/// Like [`configuration`], for a file of one of these API groups.
pub(crate) fn configuration_of<T: DeserializeOwned>(
    groups: &[&str],
    mut document: Value,
    kind: &str,
) -> anyhow::Result<T> {
    let is_ours = document["apiVersion"].text().split_once('/').is_some_and(|(group, _)| groups.contains(&group));
    anyhow::ensure!(is_ours && document["kind"] == kind, "its kind must be {kind}, of {}", groups.join(" or "));
    document.unset(&["apiVersion"]);
    document.unset(&["kind"]);
    drop_nulls(&mut document);
    Ok(serde_json::from_value(document)?)
}

/// A YAML key with nothing but comments beneath it is as good as absent.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}
