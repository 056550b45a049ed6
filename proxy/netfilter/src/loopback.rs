//! Frontends on 127.0.0.0/8, which only host ports ask for.
//!
//! Their packets have a loopback source until they are masqueraded, and the kernel routes those off the node only under
//! `route_localnet`. That setting would also let neighbours reach the node's loopback, so the rules drop such flows,
//! and it is on only while a frontend needs it and our rules are there.

use keelson_dataplane::{Dataplane, Error, FrontendKey, Presence, Result};

use crate::{Iptables, Ipvs, Nftables};

const ROUTE_LOCALNET: &str = "/proc/sys/net/ipv4/conf/all/route_localnet";

pub(crate) fn needs_routing(key: &FrontendKey) -> bool {
    key.ip.is_ipv4() && key.ip.is_loopback()
}

pub(crate) fn is_routed() -> bool {
    std::fs::read(ROUTE_LOCALNET).is_ok_and(|value| value.starts_with(b"1"))
}

pub(crate) fn route(on: bool) -> std::io::Result<()> {
    if is_routed() == on { Ok(()) } else { std::fs::write(ROUTE_LOCALNET, if on { "1" } else { "0" }) }
}

pub(crate) fn stop_routing() -> Result<()> {
    route(false).map_err(|error| Error::failed(format!("turn off {ROUTE_LOCALNET}"), error))
}

/// For a mode whose rules have just gone. After a switch between two modes here, the setting is the other one's.
pub(crate) fn hand_over() -> Result<()> {
    let presences = [Iptables::default().presence()?, Nftables::default().presence()?, Ipvs::default().presence()?];
    if presences.contains(&Presence::Active) { Ok(()) } else { stop_routing() }
}
