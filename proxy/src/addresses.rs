//! Follows the addresses on this node's interfaces.

use std::io;
use std::net::IpAddr;

use keelson_dataplane_netfilter::node_addresses;
use netlink_sys::{Socket, SocketAddr, protocols::NETLINK_ROUTE};

/// Reports the addresses at once, and then from a thread whenever they change.
pub(crate) fn watch(report: impl Fn(Vec<IpAddr>) + Send + 'static) -> io::Result<()> {
    let mut socket = Socket::new(NETLINK_ROUTE)?;
    socket.bind(&SocketAddr::new(0, (libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR) as u32))?;
    let mut known = node_addresses()?;
    report(known.clone());
    let follow = move || {
        loop {
            // What a notice says does not matter, nor that some were lost: each only prompts a new listing.
            _ = socket.recv(&mut &mut [0; 16][..], 0);
            while socket.recv(&mut &mut [0; 16][..], libc::MSG_DONTWAIT).is_ok() {}
            match node_addresses() {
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
