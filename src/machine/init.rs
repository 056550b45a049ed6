//! `keelson init`: a new cluster, with this machine as its control plane and first node.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::Context;
use futures::FutureExt;
use jiff::SignedDuration;
use keelson_resources::bootstrap_token::Token;
use serde_json::{Value, json};

use super::enrol::{self, Enrolment, NodeOptions};
use super::record::{self, Network, Record};
use super::{keys, paths, token};
use crate::cluster::{self, step};

/// Of the ConfigMap in `kube-system` that holds the cluster's [`Network`].
pub(super) const SETTINGS_NAME: &str = "keelson-config";
pub(super) const SETTINGS_KEY: &str = "network";

const RBAC: &str = "rbac.authorization.k8s.io";
const REQUESTS: &str = "system:certificates.k8s.io:certificatesigningrequests";
/// An address for documentation, which only the default route leads to.
const FAR_AWAY: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)), 9);

#[derive(clap::Args, Debug)]
#[group(id = "init")]
pub(crate) struct Options {
    #[command(flatten)]
    node: NodeOptions,
    #[command(flatten)]
    network: Network,
    /// The API server's port
    #[arg(long, value_name = "PORT", default_value_t = 6443, value_parser = clap::value_parser!(u16).range(1..))]
    apiserver_bind_port: u16,
    /// Further names and addresses under which the API server is reached
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    apiserver_cert_extra_sans: Vec<String>,
    /// The first token with which machines join [default: a random one]
    #[arg(long, value_name = "TOKEN", env = "KEELSON_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// How long that token lasts; 0 for ever
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = token::lifetime)]
    token_ttl: SignedDuration,
}

pub(super) async fn run(options: Options) -> anyhow::Result<()> {
    enrol::require_vacant()?;
    let token = options.token.as_deref().map_or_else(token::generate, token::parse)?;
    let record = options.node.record(options.network, Some(options.apiserver_bind_port), FAR_AWAY)?;
    let address = *record.node_ips.first().context("the machine has no address")?;
    let server = format!("https://{}", SocketAddr::new(address, options.apiserver_bind_port));
    let enrolment = Enrolment {
        server: &server,
        token: &token,
        write_keys: &|| keys::write(&record, &server, &options.apiserver_cert_extra_sans),
        set_up: step(
            "Starting the control plane",
            "Control plane",
            set_up(&record, &server, &token, options.token_ttl),
        )
        .boxed_local(),
    };
    enrol::run(&record, &options.node, enrolment).await
}

async fn set_up(record: &Record, server: &str, token: &Token, lifetime: SignedDuration) -> anyhow::Result<String> {
    let api = keelson_client::connect(Some(&paths::admin_kubeconfig()), "keelson").await?;
    cluster::api_is_ready(&api).await?;
    let authority = std::fs::read_to_string(keys::files(keys::AUTHORITY).certificate)?;
    let public = config_map("kube-public", "cluster-info", "kubeconfig", keys::kubeconfig(server, &authority, None));
    let settings = config_map("kube-system", SETTINGS_NAME, SETTINGS_KEY, record::encode(&record.network)?);
    for object in grants().into_iter().chain([public, settings]) {
        token::create_object(&api, &object).await?;
    }
    let join = token::publish(&api, token, lifetime).await?;
    let kubeconfig = paths::admin_kubeconfig();
    Ok(format!(
        "\nThe cluster is up. To use it, as root:\n\n    export KUBECONFIG={}\n\nTo add a machine, run there as root:\n\n    {join}",
        kubeconfig.display()
    ))
}

fn config_map(namespace: &str, name: &str, key: &str, text: String) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"namespace": namespace, "name": name}, "data": {key: text}})
}

/// What joining machines, nodes and strangers may do beyond the default roles.
fn grants() -> Vec<Value> {
    let object = |kind: &str, namespace: Option<&str>, name: &str| {
        let (kind, name) = (format!("{}{kind}", if namespace.is_some() { "" } else { "Cluster" }), name.to_owned());
        json!({"apiVersion": format!("{RBAC}/v1"), "kind": kind, "metadata": {"namespace": namespace, "name": name}})
    };
    let bind = |namespace: Option<&str>, name: &str, role: &str, group: &str| {
        let mut binding = object("RoleBinding", namespace, &format!("keelson:{name}"));
        binding["roleRef"] = json!({"apiGroup": RBAC, "kind": object("Role", namespace, role)["kind"], "name": role});
        binding["subjects"] = json!([{"apiGroup": RBAC, "kind": "Group", "name": group}]);
        binding
    };
    let may_get = |namespace: Option<&str>, name: &str, group: &str, resource: &str, names: &[&str]| {
        let mut role = object("Role", namespace, &format!("keelson:{name}"));
        role["rules"] = json!([{"verbs": ["get"], "apiGroups": [""], "resources": [resource], "resourceNames": names}]);
        [role, bind(namespace, name, &format!("keelson:{name}"), group)]
    };
    let (joiners, nodes) = (token::GROUP, "system:nodes");
    let reads = [
        may_get(Some("kube-public"), "cluster-info", "system:unauthenticated", "configmaps", &["cluster-info"]),
        may_get(Some("kube-system"), "join-settings", joiners, "configmaps", &[SETTINGS_NAME]),
        may_get(None, "join-name-check", joiners, "nodes", &[]),
    ];
    let roles = [
        bind(None, "kubelet-bootstrap", "system:node-bootstrapper", joiners),
        bind(None, "approve-bootstrap", &format!("{REQUESTS}:nodeclient"), joiners),
        bind(None, "approve-renewal", &format!("{REQUESTS}:selfnodeclient"), nodes),
        bind(None, "approve-serving", &format!("{REQUESTS}:selfnodeserver"), nodes),
        bind(None, "node-proxy", "system:node-proxier", nodes),
        bind(None, "node-network", "system:keelson-network", nodes),
        bind(None, "node-dns", "system:kube-dns", nodes),
        bind(None, "node-balancer", "system:keelson-balancer", nodes),
        bind(Some("kube-public"), "node-balancer", "system:keelson-balancer-leases", nodes),
    ];
    reads.into_iter().flatten().chain(roles).collect()
}
