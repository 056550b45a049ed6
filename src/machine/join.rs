//! `keelson join`: makes this machine a node of a cluster that `keelson init` made.

use anyhow::{Context, ensure};
use futures::FutureExt;
use k8s_openapi::api::core::v1::Node;
use keelson_resources::bootstrap_token::Token;
use serde_json::json;
use url::Url;

use super::discovery::{self, AuthorityHash};
use super::enrol::{self, Enrolment, NodeOptions};
use super::init::{SETTINGS_KEY, SETTINGS_NAME};
use super::{keys, record, token};
use crate::cluster::pki::write_private;
use crate::cluster::step;

#[derive(clap::Args, Debug)]
#[group(id = "join")]
pub(crate) struct Options {
    /// The API server, as https://HOST:PORT or HOST:PORT
    #[arg(value_name = "URL", value_parser = server_url)]
    server: Url,
    /// A token from `keelson init` or `keelson token create`
    #[arg(long, value_name = "TOKEN", env = "KEELSON_TOKEN", hide_env_values = true)]
    token: String,
    /// The hash of the cluster's authority, printed with the token
    #[arg(long, value_name = "sha256:HEX", alias = "discovery-token-ca-cert-hash")]
    ca_hash: AuthorityHash,
    #[command(flatten)]
    node: NodeOptions,
}

fn server_url(text: &str) -> Result<Url, &'static str> {
    let url = Url::parse(&if text.contains("://") { text.into() } else { format!("https://{text}") }).ok();
    let is_bare = |url: &Url| url.as_str() == format!("{}/", url.origin().ascii_serialization());
    url.filter(|url| url.scheme() == "https" && is_bare(url)).ok_or("expected https://HOST:PORT")
}

pub(super) async fn run(options: Options) -> anyhow::Result<()> {
    enrol::require_vacant()?;
    let (token, server) = (token::parse(&options.token)?, options.server.origin().ascii_serialization());
    let found = discovery::authority(&server, &token, &options.ca_hash);
    let authority = step("Finding the cluster", "Cluster verified", found).await?;

    let api = connect(&server, &authority, &token).await?;
    let settings = discovery::get(&api, &format!("/api/v1/namespaces/kube-system/configmaps/{SETTINGS_NAME}")).await?;
    let network = record::decode(settings["data"][SETTINGS_KEY].as_str().unwrap_or_default())
        .with_context(|| format!("cannot read the cluster's {SETTINGS_NAME}"))?;
    let addresses = options.server.socket_addrs(|| None).with_context(|| format!("cannot resolve {server}"))?;
    let peer = addresses.into_iter().min_by_key(|address| address.is_ipv6()).context("the server has no address")?;
    let record = options.node.record(network, None, peer)?;
    require_free_name(api, &record.node_name).await?;

    let enrolment = Enrolment {
        server: &server,
        token: &token,
        write_keys: &|| {
            write_private(&keys::files(keys::AUTHORITY).certificate, &authority).map(|()| authority.clone())
        },
        set_up: std::future::ready(Ok(format!("This machine has joined as {}.", record.node_name))).boxed_local(),
    };
    enrol::run(&record, &options.node, enrolment).await
}

async fn connect(server: &str, authority: &str, token: &Token) -> anyhow::Result<kube::Client> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, keys::kubeconfig(server, authority, Some(json!({"token": token.to_string()}))))?;
    Ok(keelson_client::connect(Some(file.path()), "keelson").await?)
}

/// Two machines with one name would each run that node's pods.
async fn require_free_name(api: kube::Client, name: &str) -> anyhow::Result<()> {
    let node = kube::Api::<Node>::all(api).get_opt(name).await.context("cannot look for the node's name")?;
    let conditions = node.and_then(|node| node.status?.conditions).unwrap_or_default();
    ensure!(
        !conditions.iter().any(|condition| condition.type_ == "Ready" && condition.status == "True"),
        "the cluster has a ready node named {name}; choose another --node-name, or run `kubectl delete node {name}`"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_is_a_host_and_a_port_over_tls() {
        for text in ["10.0.0.1:6443", "https://api.example.com:6443/", "[fd00::1]:6443"] {
            assert_eq!(server_url(text).unwrap().port(), Some(6443), "{text}");
        }
        for text in ["http://a:6443", "https://a:6443/api", "https://user@a", "", "a:port"] {
            assert!(server_url(text).is_err(), "{text}");
        }
    }
}
