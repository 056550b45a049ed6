//! The authorities and certificates of a control plane.

use std::net::IpAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use super::paths;
use super::record::Record;
use crate::cluster::pki::{self, Authority, Files, Identity, write_private};

pub(super) const AUTHORITY: &str = "ca";
/// Signs the kubelets' serving certificates alone. Nodes choose the addresses in those, so none of them may pass for
/// the API server's.
pub(super) const KUBELET_AUTHORITY: &str = "kubelet-ca";
pub(super) const APISERVER: &str = "apiserver";
pub(super) const KUBELET_CLIENT: &str = "apiserver-kubelet-client";
pub(super) const TOKEN_KEY: &str = "sa.key";

pub(super) fn files(name: &str) -> Files {
    Files::within(&paths::pki(""), name)
}

/// Returns the certificate of the cluster's authority.
pub(super) fn write(record: &Record, server: &str, extra_names: &[String]) -> anyhow::Result<String> {
    let authority = Authority::new("keelson-ca")?;
    files(AUTHORITY).write(&authority.own())?;
    files(KUBELET_AUTHORITY).write(&Authority::new("keelson-kubelet-ca")?.own())?;
    files(APISERVER).write(&authority.server("kube-apiserver", server_names(record, extra_names))?)?;
    files(KUBELET_CLIENT).write(&authority.client(Identity::Apiserver)?)?;
    pki::write_front_proxy(&paths::pki(""))?;
    write_private(&paths::pki(TOKEN_KEY), &pki::new_key()?.serialize_pem())?;

    let certificate = authority.own().certificate;
    for (identity, path) in [
        (Identity::Admin, paths::admin_kubeconfig()),
        (Identity::Controllers, paths::data("controllers.conf")),
        (Identity::Scheduler, paths::data("scheduler.conf")),
    ] {
        let issued = authority.client(identity)?;
        let user = json!({
            "client-certificate-data": BASE64_STANDARD.encode(issued.certificate),
            "client-key-data": BASE64_STANDARD.encode(issued.key),
        });
        write_private(&path, &kubeconfig(server, &certificate, Some(user)))?;
    }
    Ok(certificate)
}

fn server_names(record: &Record, extra: &[String]) -> Vec<String> {
    let usual =
        ["localhost", "127.0.0.1", "kubernetes", "kubernetes.default", "kubernetes.default.svc", &record.node_name];
    let service = record.network.service_cidr.first().and_then(|range| range.hosts().next());
    let addresses = record.node_ips.iter().chain(&service).map(IpAddr::to_string);
    let full_name = format!("kubernetes.default.svc.{}", record.network.service_dns_domain);
    usual.map(String::from).into_iter().chain([full_name]).chain(addresses).chain(extra.iter().cloned()).collect()
}

/// Without a user it is the public one in `cluster-info`, whose cluster kubeadm expects to have no name.
pub(super) fn kubeconfig(server: &str, authority: &str, user: Option<serde_json::Value>) -> String {
    let name = if user.is_some() { "keelson" } else { "" };
    let cluster = json!({"server": server, "certificate-authority-data": BASE64_STANDARD.encode(authority)});
    let mut kubeconfig =
        json!({"apiVersion": "v1", "kind": "Config", "clusters": [{"name": name, "cluster": cluster}]});
    if let Some(user) = user {
        kubeconfig["users"] = json!([{"name": name, "user": user}]);
        kubeconfig["contexts"] = json!([{"name": name, "context": {"cluster": name, "user": name}}]);
        kubeconfig["current-context"] = name.into();
    }
    format!("{kubeconfig:#}\n")
}
