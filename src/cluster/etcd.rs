//! The etcd of a cluster with several control planes: one member on each, which speaks only to holders of its own
//! authority's certificates.

use std::net::SocketAddr;

use itertools::Itertools;

use super::component::{Invocation, Site};
use super::pki;
use super::topology::{Family, Host};

const CLIENT_PORT: u16 = 2379;
const PEER_PORT: u16 = 2380;
/// Room for the largest object that the API accepts. etcd's default is half of that.
const MAX_REQUEST_BYTES: usize = 4 << 20;

fn url(host: Host, port: u16) -> String {
    format!("https://{}", SocketAddr::new(host.ip(Family::V4), port))
}

pub(super) fn member(site: &Site) -> Invocation {
    let Site { layout, spec, host, .. } = *site;
    let peers = spec.control_plane_hosts().map(|peer| format!("{peer}={}", url(peer, PEER_PORT))).join(",");
    let etcd = Invocation::of(spec.etcd.as_deref().unwrap_or("etcd".as_ref()))
        .flag("name", host.to_string())
        .flag("data-dir", layout.host(host).join("etcd"))
        .flag("listen-client-urls", url(host, CLIENT_PORT))
        .flag("advertise-client-urls", url(host, CLIENT_PORT))
        .flag("listen-peer-urls", url(host, PEER_PORT))
        .flag("initial-advertise-peer-urls", url(host, PEER_PORT))
        .flag("initial-cluster", peers)
        // A member that comes back then forces no election on the others.
        .flag("pre-vote", "true")
        .flag("max-request-bytes", MAX_REQUEST_BYTES.to_string());
    let files = pki::etcd_member(layout, host);
    ["", "peer-"].into_iter().fold(etcd, |etcd, side| {
        etcd.flag(&format!("{side}cert-file"), &files.certificate)
            .flag(&format!("{side}key-file"), &files.key)
            .flag(&format!("{side}trusted-ca-file"), pki::etcd_authority(layout))
            .flag(&format!("{side}client-cert-auth"), "true")
    })
}

/// An API server asks the member beside it first, so that a host's loss disturbs no other.
pub(super) fn as_client(site: &Site, apiserver: Invocation) -> Invocation {
    let members = site.spec.control_plane_hosts().sorted_by_key(|member| *member != site.host);
    let files = pki::etcd_client(site.layout);
    apiserver
        .flag("etcd-servers", members.map(|member| url(member, CLIENT_PORT)).join(","))
        .flag("etcd-cafile", pki::etcd_authority(site.layout))
        .flag("etcd-certfile", files.certificate)
        .flag("etcd-keyfile", files.key)
}
