//! The addresses on this node's links.

use std::io;
use std::net::IpAddr;

/// The link on which kube-proxy's IPVS mode makes every service address the node's own.
pub(crate) const KUBE_IPVS_LINK: &str = "kube-ipvs0";

/// Sorted, without loopback and link-local ones, nor those of kube-proxy's services.
pub fn node_addresses() -> io::Result<Vec<IpAddr>> {
    on_links(|link| link != KUBE_IPVS_LINK)
}

pub(crate) fn on_links(counts: impl Fn(&str) -> bool) -> io::Result<Vec<IpAddr>> {
    let ip = |interface: nix::ifaddrs::InterfaceAddress| {
        let address = interface.address.filter(|_| counts(&interface.interface_name))?;
        let v4 = address.as_sockaddr_in().map(|v4| v4.ip()).filter(|ip| !ip.is_link_local());
        let v6 = address.as_sockaddr_in6().map(|v6| v6.ip()).filter(|ip| !ip.is_unicast_link_local());
        v4.map(IpAddr::V4).or(v6.map(IpAddr::V6)).filter(|ip| !ip.is_loopback())
    };
    let mut ips: Vec<_> = nix::ifaddrs::getifaddrs()?.filter_map(ip).collect();
    ips.sort_unstable();
    ips.dedup();
    Ok(ips)
}
