//! kube-proxy's IPVS mode. Its connections end with their virtual service, so each service waits until it has none.

use std::io;
use std::ops::RangeInclusive;

use keelson_dataplane::FrontendKey;

use crate::addresses::{self, KUBE_IPVS_LINK};
use crate::ipvs::{Kernel, Operation};
use crate::netlink::{Socket, Writer};

const NODE_PORTS: RangeInclusive<u16> = 30000..=32767;

pub(super) fn exist() -> bool {
    nix::net::if_::if_nametoindex(KUBE_IPVS_LINK).is_ok()
}

/// Another program's virtual services, and Keelson's own, stay. The link goes with the last of kube-proxy's.
pub(super) fn remove_idle() -> io::Result<()> {
    let (services, nodes) = (addresses::on_links(|link| link == KUBE_IPVS_LINK)?, addresses::node_addresses()?);
    let is_kube_proxys = |FrontendKey { ip, port, .. }: &FrontendKey| {
        services.binary_search(ip).is_ok() || (nodes.contains(ip) && NODE_PORTS.contains(port))
    };
    let mut kernel = Kernel::new();
    let (mut deletions, mut any_busy) = (Vec::new(), false);
    for key in kernel.services()?.into_keys().filter(is_kube_proxys) {
        if kernel.servers(&key)?.values().any(|server| server.active > 0) {
            any_busy = true;
        } else {
            deletions.push((key, Operation::DeleteService));
        }
    }
    kernel.change(&deletions)?;
    if any_busy { Ok(()) } else { delete_link() }
}

fn delete_link() -> io::Result<()> {
    let mut request = Writer::default();
    request.with_header(libc::RTM_DELLINK, 0, &[0; 16], |link| _ = link.text(libc::IFLA_IFNAME, KUBE_IPVS_LINK));
    Socket::new(netlink_sys::protocols::NETLINK_ROUTE).exchange(&request, &mut |_| {})
}
