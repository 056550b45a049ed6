//! The addresses on this node's interfaces.

use std::io;
use std::net::IpAddr;

use netlink_sys::{Socket, SocketAddr, protocols::NETLINK_ROUTE};

/// Sorted, without loopback and link-local ones.
fn list() -> io::Result<Vec<IpAddr>> {
    let ip = |interface: nix::ifaddrs::InterfaceAddress| {
        let address = interface.address?;
        let v4 = address.as_sockaddr_in().map(|v4| v4.ip()).filter(|ip| !ip.is_link_local());
        let v6 = address.as_sockaddr_in6().map(|v6| v6.ip()).filter(|ip| !ip.is_unicast_link_local());
        v4.map(IpAddr::V4).or(v6.map(IpAddr::V6)).filter(|ip| !ip.is_loopback())
    };
    let mut ips: Vec<_> = nix::ifaddrs::getifaddrs()?.filter_map(ip).collect();
    ips.sort_unstable();
    ips.dedup();
    Ok(ips)
}

/// Reports the addresses at once, and then from a thread whenever they change.
pub(crate) fn watch(report: impl Fn(Vec<IpAddr>) + Send + 'static) -> io::Result<()> {
    let mut socket = Socket::new(NETLINK_ROUTE)?;
    socket.bind(&SocketAddr::new(0, (libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR) as u32))?;
    let mut known = list()?;
    report(known.clone());
    let follow = move || {
        loop {
            // What a notice says does not matter, nor that some were lost: each only prompts a new listing.
            _ = socket.recv(&mut &mut [0; 16][..], 0);
            while socket.recv(&mut &mut [0; 16][..], libc::MSG_DONTWAIT).is_ok() {}
            match list() {
                Ok(ips) if ips == known => {}
                Ok(ips) => {
                    known.clone_from(&ips);
                    report(ips);
                }
                Err(error) => tracing::warn!("cannot list the node's addresses: {error}"),
            }
        }
    };
    std::thread::Builder::new().name("addresses".into()).spawn(follow).map(drop)
}
