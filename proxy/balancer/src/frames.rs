//! Ethernet frames of ARP (RFC 826) and neighbour discovery (RFC 4861).

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

pub(crate) type Mac = [u8; 6];

pub(crate) const ARP: u16 = 0x0806;
pub(crate) const IPV6: u16 = 0x86dd;
pub(crate) const ICMPV6: u8 = 58;
pub(crate) const SOLICITATION: u8 = 135;
pub(crate) const ADVERTISEMENT: u8 = 136;

/// Ethernet and IPv4, with the lengths of their addresses.
const ARP_HEADER: [u8; 6] = [0, 1, 8, 0, 6, 4];
const ARP_REQUEST: u8 = 1;
const ARP_REPLY: u8 = 2;
/// A packet with any other has crossed a router, and so is not from a neighbour.
const HOP_LIMIT: u8 = 255;
const SOLICITED: u8 = 0x40;
const OVERRIDE: u8 = 0x20;
const EVERYONE: Mac = [0xff; 6];
const ALL_NODES: (Mac, Ipv6Addr) = ([0x33, 0x33, 0, 0, 0, 1], Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1));

/// What a neighbour says of an address.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Message {
    Question { about: IpAddr, asker: (Mac, IpAddr) },
    Claim { about: IpAddr, by: Mac },
}

pub(crate) fn parse(frame: &[u8]) -> Option<Message> {
    let sender = field(frame, 6)?;
    match u16::from_be_bytes(field(frame, 12)?) {
        ARP => parse_arp(frame.get(14..)?),
        IPV6 => parse_ndp(frame.get(14..)?, sender),
        _ => None,
    }
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

fn parse_arp(packet: &[u8]) -> Option<Message> {
    let [source, target] = [field::<4>(packet, 14)?, field(packet, 24)?].map(IpAddr::from);
    let sender = field(packet, 8)?;
    match (field(packet, 0)?, field(packet, 6)?) {
        (ARP_HEADER, [0, ARP_REQUEST]) if source != target => {
            Some(Message::Question { about: target, asker: (sender, source) })
        }
        (ARP_HEADER, [0, ARP_REQUEST | ARP_REPLY]) => Some(Message::Claim { about: source, by: sender }),
        _ => None,
    }
}

fn parse_ndp(packet: &[u8], sender: Mac) -> Option<Message> {
    let [source, about] = [field::<16>(packet, 8)?, field(packet, 48)?].map(IpAddr::from);
    match (field(packet, 6)?, field(packet, 40)?) {
        ([ICMPV6, HOP_LIMIT], [SOLICITATION, 0]) => Some(Message::Question { about, asker: (sender, source) }),
        ([ICMPV6, HOP_LIMIT], [ADVERTISEMENT, 0]) => Some(Message::Claim { about, by: sender }),
        _ => None,
    }
}

/// Tells `asker`, or with none the whole link, that `address` is at `own`.
pub(crate) fn claim(address: IpAddr, own: Mac, asker: Option<(Mac, IpAddr)>) -> Vec<u8> {
    match (address, asker) {
        (IpAddr::V4(address), Some((mac, IpAddr::V4(ip)))) => arp(ARP_REPLY, (own, address), (mac, ip)),
        // An announcement is a request, as RFC 5227 has it: some hosts ignore a reply that they did not ask for.
        (IpAddr::V4(address), _) => arp(ARP_REQUEST, (own, address), (EVERYONE, address)),
        (IpAddr::V6(address), Some((mac, IpAddr::V6(ip)))) if !ip.is_unspecified() => {
            advertisement(SOLICITED | OVERRIDE, (own, address), (mac, ip))
        }
        (IpAddr::V6(address), _) => advertisement(OVERRIDE, (own, address), ALL_NODES),
    }
}

fn arp(operation: u8, from: (Mac, Ipv4Addr), to: (Mac, Ipv4Addr)) -> Vec<u8> {
    let target = if operation == ARP_REPLY { to.0 } else { Mac::default() };
    let header = [&to.0[..], &from.0, &ARP.to_be_bytes(), &ARP_HEADER, &[0, operation]].concat();
    [&header[..], &from.0, &from.1.octets(), &target, &to.1.octets()].concat()
}

fn advertisement(flags: u8, from: (Mac, Ipv6Addr), to: (Mac, Ipv6Addr)) -> Vec<u8> {
    const LENGTH: u8 = 32;
    const TARGET_MAC_OPTION: [u8; 2] = [2, 1];
    let addresses = [from.1.octets(), to.1.octets()].concat();
    let body = [&[flags, 0, 0, 0][..], &from.1.octets(), &TARGET_MAC_OPTION, &from.0].concat();
    let sum = checksum(&[&addresses[..], &[0, LENGTH, 0, ICMPV6, ADVERTISEMENT, 0], &body].concat());
    let header = [&to.0[..], &from.0, &IPV6.to_be_bytes(), &[0x60, 0, 0, 0, 0, LENGTH, ICMPV6, HOP_LIMIT]].concat();
    [&header[..], &addresses, &[ADVERTISEMENT, 0], &sum.to_be_bytes(), &body].concat()
}

fn checksum(bytes: &[u8]) -> u16 {
    let words = bytes.as_chunks().0.iter().map(|word| u16::from_be_bytes(*word));
    !words.fold(0u16, |sum, word| {
        let (sum, carry) = sum.overflowing_add(word);
        sum + u16::from(carry)
    })
}

/// The multicast group in which neighbours ask for `address`.
pub(crate) fn solicited_group(address: Ipv6Addr) -> Ipv6Addr {
    Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0) | Ipv6Addr::from_bits(address.to_bits() & 0xff_ffff)
}

#[cfg(test)]
mod tests {
    use super::*;

    const OWN: Mac = [2, 0, 0, 0, 0, 1];
    const OTHER: Mac = [2, 0, 0, 0, 0, 2];
    const WHO_HAS: &str =
        "ffffffffffff 020000000002 0806 000108000604 0001 020000000002 c0000202 000000000000 c0000201";

    fn bytes(text: &str) -> Vec<u8> {
        hex::decode(text.replace(' ', "")).unwrap()
    }

    fn ip(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    #[test]
    fn an_arp_request_is_answered_to_its_sender() {
        let (about, asker) = (ip("192.0.2.1"), (OTHER, ip("192.0.2.2")));
        assert_eq!(parse(&bytes(WHO_HAS)), Some(Message::Question { about, asker }));
        let reply = "020000000002 020000000001 0806 000108000604 0002 020000000001 c0000201 020000000002 c0000202";
        assert_eq!(claim(about, OWN, Some(asker)), bytes(reply));
    }

    #[test]
    fn another_node_reads_an_announcement_as_a_claim_and_not_as_a_question() {
        for about in ["192.0.2.1", "2001:db8::1"].map(ip) {
            assert_eq!(parse(&claim(about, OWN, None)), Some(Message::Claim { about, by: OWN }));
        }
    }

    #[test]
    fn an_advertisement_has_a_true_checksum_and_a_probe_is_answered_to_all() {
        for (asker, flags, to) in [("2001:db8::2", SOLICITED | OVERRIDE, OTHER), ("::", OVERRIDE, ALL_NODES.0)] {
            let frame = claim(ip("2001:db8::1"), OWN, Some((OTHER, ip(asker))));
            assert_eq!(checksum(&[&frame[22..], &[0, 32, 0, ICMPV6]].concat()), 0);
            assert_eq!((frame[58], field(&frame, 0)), (flags, Some(to)));
        }
    }

    #[test]
    fn a_message_from_beyond_a_router_is_ignored() {
        let mut frame = claim(ip("2001:db8::1"), OTHER, None);
        frame[21] = 254;
        assert_eq!(parse(&frame), None);
    }

    #[test]
    fn a_frame_cut_short_of_its_addresses_is_ignored_whatever_it_holds() {
        let mut rng = fastrand::Rng::with_seed(1);
        for (whole, needed) in [(bytes(WHO_HAS), 42), (claim(ip("2001:db8::1"), OTHER, None), 78)] {
            for _ in 0..2000 {
                let mut frame = whole.clone();
                frame[rng.usize(14..whole.len())] = rng.u8(..);
                assert_eq!(parse(&frame[..rng.usize(..needed)]), None);
            }
        }
    }
}
