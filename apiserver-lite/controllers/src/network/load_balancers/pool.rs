//! The addresses that Services may be given.

use std::net::IpAddr;
use std::str::FromStr;

use ipnet::{IpAddrRange, IpNet, Ipv4AddrRange, Ipv6AddrRange};

/// Consecutive addresses of one family.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AddressRange {
    first: IpAddr,
    last: IpAddr,
}

impl AddressRange {
    pub(super) fn contains(&self, address: IpAddr) -> bool {
        (self.first..=self.last).contains(&address)
    }

    /// In order; none if the range is of the other family.
    pub(super) fn addresses(&self, ipv6: bool) -> impl Iterator<Item = IpAddr> + use<> {
        let all: Option<IpAddrRange> = match (self.first, self.last) {
            (IpAddr::V4(first), IpAddr::V4(last)) if !ipv6 => Some(Ipv4AddrRange::new(first, last).into()),
            (IpAddr::V6(first), IpAddr::V6(last)) if ipv6 => Some(Ipv6AddrRange::new(first, last).into()),
            _ => None,
        };
        all.into_iter().flatten()
    }
}

impl FromStr for AddressRange {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (first, last) = ends(text.trim()).ok_or("write an address, a CIDR, or FIRST-LAST")?;
        if first.is_ipv4() != last.is_ipv4() || first > last {
            return Err("the last address must be of the first one's family, and not before it");
        }
        if [first, last].iter().any(|end| end.is_unspecified() || end.is_loopback() || end.is_multicast()) {
            return Err("the addresses must be unicast, and not loopback");
        }
        Ok(Self { first, last })
    }
}

fn ends(text: &str) -> Option<(IpAddr, IpAddr)> {
    if let Ok(network) = text.parse::<IpNet>() {
        // The first address of an IPv6 network means any of its routers.
        let reserved = usize::from(network.addr().is_ipv6() && network.prefix_len() < 127);
        return Some((network.hosts().nth(reserved)?, network.hosts().next_back()?));
    }
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some((first.trim().parse().ok()?, last.trim().parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_holds_only_addresses_that_a_host_may_have() {
        for (text, expected) in [
            ("192.0.2.0/24", "192.0.2.1 192.0.2.254"),
            ("192.0.2.7/32", "192.0.2.7 192.0.2.7"),
            ("192.0.2.7", "192.0.2.7 192.0.2.7"),
            (" 192.0.2.7 - 192.0.3.9", "192.0.2.7 192.0.3.9"),
            ("2001:db8::/64", "2001:db8::1 2001:db8::ffff:ffff:ffff:ffff"),
            ("192.0.2.9-192.0.2.7", ""),
            ("192.0.2.9-2001:db8::1", ""),
            ("127.0.0.0/8", ""),
            ("pool", ""),
        ] {
            let range = text.parse::<AddressRange>().map(|it| format!("{} {}", it.first, it.last));
            assert_eq!(range.unwrap_or_default(), expected, "{text}");
        }
    }
}
