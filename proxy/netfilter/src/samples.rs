//! Random frontends for the property tests.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use fastrand::Rng;
use ipnet::IpNet;
use keelson_dataplane::{Backend, Family, Frontend, FrontendKey, Frontends, Masquerade, Protocol, Target};

fn ip(rng: &mut Rng, family: Family) -> IpAddr {
    let host = rng.u16(..);
    match family {
        Family::V4 => Ipv4Addr::from(0x0a60_0000 | u32::from(host)).into(),
        Family::V6 => Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, host).into(),
    }
}

fn target(rng: &mut Rng, family: Family) -> Target {
    let when_empty = if rng.bool() { Target::Refuse } else { Target::Drop };
    Target::backends_or((0..rng.u8(..4)).map(|_| Backend { ip: ip(rng, family), port: rng.u16(1..) }), when_empty)
}

fn frontend(rng: &mut Rng, family: Family) -> Frontend {
    let mut frontend = Frontend::new(target(rng, family));
    if rng.bool() {
        frontend.external = target(rng, family);
    }
    if rng.bool() {
        let longest = if family == Family::V4 { 32 } else { 128 };
        let ranges = (0..rng.u8(..3)).map(|_| IpNet::new(ip(rng, family), rng.u8(0..=longest)).unwrap().trunc());
        frontend.source_ranges = Some(IpNet::aggregate(&ranges.collect()));
    }
    frontend.masquerade = rng.choice(Masquerade::ALL).unwrap();
    frontend.affinity_seconds = rng.bool().then(|| rng.u32(1..=86400));
    frontend
}

/// Half of the keys share an address, as node ports do.
pub(crate) fn frontends(rng: &mut Rng, family: Family, count: usize) -> Frontends {
    let node = ip(rng, family);
    let entry = |_| {
        let ip = if rng.bool() { node } else { ip(rng, family) };
        let key = FrontendKey { ip, port: rng.u16(1..), protocol: rng.choice(Protocol::ALL).unwrap() };
        (key, frontend(rng, family))
    };
    (0..count).map(entry).collect()
}
