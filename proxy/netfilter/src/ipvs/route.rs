//! IPVS sees only packets for the node itself, so the address of our virtual services needs a local route.

use std::io;
use std::net::IpAddr;

use keelson_dataplane::Family;

use crate::netlink::{Socket, Writer, family_number, octets};

const LOOPBACK_LINK: u32 = 1;

/// A route and not an address, so that nothing takes it for one of the node's.
pub(super) fn set_local(ip: IpAddr, on: bool) -> io::Result<()> {
    let (kind, flags) =
        if on { (libc::RTM_NEWROUTE, libc::NLM_F_CREATE | libc::NLM_F_EXCL) } else { (libc::RTM_DELROUTE, 0) };
    let (family, destination) = (family_number(Family::of(ip)), octets(ip));
    let place = [family, 8 * destination.len() as u8, 0, 0];
    let nature = [libc::RT_TABLE_LOCAL, libc::RTPROT_STATIC, libc::RT_SCOPE_HOST, libc::RTN_LOCAL];
    let mut request = Writer::default();
    request.with_header(kind, flags as u16, [place, nature, [0; 4]].as_flattened(), |route| {
        route.bytes(libc::RTA_DST, &destination).bytes(libc::RTA_OIF, &LOOPBACK_LINK.to_ne_bytes());
    });
    match Socket::new(netlink_sys::protocols::NETLINK_ROUTE).exchange(&request, &mut |_| {}) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::EEXIST | libc::ESRCH | libc::EOPNOTSUPP)) => Ok(()),
        outcome => outcome,
    }
}
