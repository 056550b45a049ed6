//! The node's name and addresses.

use std::net::{IpAddr, UdpSocket};

use anyhow::{Context, bail};
use k8s_openapi::api::core::v1::ObjectReference;

use super::Cloud;

pub(crate) fn name(given: Option<&str>) -> anyhow::Result<String> {
    let name = match given.filter(|name| !name.is_empty()) {
        Some(name) => name.trim().to_lowercase(),
        None => nix::unistd::gethostname().context("cannot read the host name")?.to_string_lossy().to_lowercase(),
    };
    match keelson_conventions::names::dns_subdomain(&name).first() {
        Some(why) => bail!("{name:?} cannot be a node's name (set --hostname-override): {why}"),
        None => Ok(name),
    }
}

/// The given addresses, or else the one from which the node would reach the world. `::` prefers IPv6 for that.
pub(crate) fn addresses(given: &[IpAddr], cloud: &Cloud) -> anyhow::Result<Vec<IpAddr>> {
    let mut routes = [("0.0.0.0:0", "192.0.2.1:9"), ("[::]:0", "[2001:db8::1]:9")];
    match given {
        _ if given.len() <= 1 && given.iter().all(IpAddr::is_unspecified) => {
            if given.iter().any(IpAddr::is_ipv6) {
                routes.reverse();
            }
            match (routes.into_iter().find_map(|(any, destination)| source_towards(any, destination).ok()), cloud) {
                (None, Cloud::None) => {
                    bail!("the machine has no default route to take its address from; set --node-ip")
                }
                (found, _) => Ok(found.into_iter().collect()),
            }
        }
        _ if given.iter().any(IpAddr::is_unspecified) => {
            bail!("--node-ip takes 0.0.0.0 or :: only by itself")
        }
        [_] => Ok(given.to_vec()),
        [first, second] if first.is_ipv4() != second.is_ipv4() => Ok(given.to_vec()),
        _ => bail!("--node-ip takes one address, or one of each family"),
    }
}

/// Connecting a UDP socket only looks up the route. Nothing is sent.
fn source_towards(any: &str, destination: &str) -> std::io::Result<IpAddr> {
    let socket = UdpSocket::bind(any)?;
    socket.connect(destination)?;
    Ok(socket.local_addr()?.ip())
}

/// The subject of the node's events. `kubectl describe node` looks for them with the name in place of the uid.
pub(crate) fn reference(name: &str) -> ObjectReference {
    ObjectReference { kind: Some("Node".into()), name: Some(name.into()), uid: Some(name.into()), ..Default::default() }
}
