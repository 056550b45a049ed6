//! A port that no other test can draw, whether or not something listens on it.

use std::net::{Ipv4Addr, SocketAddr};

use socket2::{Domain, Socket, Type};

/// Holds a port on loopback, and refuses connections to it. A server that sets `SO_REUSEADDR` can listen beside it.
pub(crate) struct Port {
    pub(crate) address: SocketAddr,
    _holder: Socket,
}

impl Port {
    pub(crate) fn reserve() -> Self {
        let holder = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        holder.set_reuse_address(true).unwrap();
        holder.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
        Self { address: holder.local_addr().unwrap().as_socket().unwrap(), _holder: holder }
    }
}
