//! Rules as map entries.

use ipnet::IpNet;
use keelson_ebpf::policy::{self as layout, MOST_RULES, Rules, Subject};
use keelson_ebpf::{Address, Endpoint, Prefix};

use super::{Access, Grant, RuleId};
use crate::encode::{endpoint, prefix};

pub(super) fn subject(net: &IpNet, access: &Access) -> (Prefix, Subject) {
    let (address, bits) = prefix(net);
    let subject = Subject { ingress: rules(access.ingress.as_deref()), egress: rules(access.egress.as_deref()) };
    (Prefix::new(address, bits), subject)
}

fn rules(ids: Option<&[RuleId]>) -> Rules {
    let Some(ids) = ids else { return Rules::default() };
    let mut rules = Rules { is_isolated: 1, len: ids.len().min(MOST_RULES) as u32, ..Rules::default() };
    rules.ids.iter_mut().zip(ids).for_each(|(place, id)| *place = id.0);
    rules
}

pub(super) fn grants(grants: &[(RuleId, Grant)]) -> impl Iterator<Item = layout::Grant> {
    grants.iter().flat_map(|&(RuleId(rule), grant)| match grant {
        Grant::Peer(net) => {
            let (address, bits) = prefix(&net);
            vec![layout::Grant::peer(rule, address, net.addr().is_ipv4(), bits)]
        }
        Grant::AnyPort => vec![layout::Grant::ports(rule, &Endpoint::default(), 0)],
        Grant::Ports { protocol, first, last } => {
            let start = |port: u16| Endpoint::new(Address::default(), port.to_be(), protocol.number().into());
            port_prefixes(first, last).map(|(port, bits)| layout::Grant::ports(rule, &start(port), 16 + bits)).collect()
        }
        Grant::PortAt(key) => vec![layout::Grant::ports(rule, &endpoint(&key), 32)],
        Grant::Endpoint(key) => vec![layout::Grant::endpoint(rule, &endpoint(&key))],
    })
}

/// The fewest prefixes that cover exactly these ports, each as its first port and its length.
fn port_prefixes(first: u16, last: u16) -> impl Iterator<Item = (u16, u32)> {
    let (mut next, end) = (u32::from(first), u32::from(last) + 1);
    std::iter::from_fn(move || {
        let (start, free_bits) = (next, end.checked_sub(next)?.checked_ilog2()?.min(next.trailing_zeros()));
        next += 1 << free_bits;
        Some((start as u16, 16 - free_bits))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prefixes_cover_a_port_range_and_nothing_else() {
        let mut rng = fastrand::Rng::with_seed(1);
        let random = std::iter::repeat_with(|| (rng.u16(..), rng.u16(..))).take(50);
        for (first, last) in [(0, 65535), (1, 65535), (80, 80), (65535, 65535)].into_iter().chain(random) {
            let ports = |(start, bits): (u16, u32)| {
                assert!(start.trailing_zeros() >= 16 - bits, "{start}/{bits}");
                start..=start | (0xffff_u32 >> bits) as u16
            };
            assert!(port_prefixes(first, last).flat_map(ports).eq(first..=last), "{first} to {last}");
            assert!(port_prefixes(first, last).count() <= 30);
        }
    }
}
