//! Frontends as set elements, and back.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use keelson_dataplane::{Backend, Balancing, Family, Frontend, FrontendKey, Frontends, Protocol, Target};

use super::expression::Verdict;
use super::shape::{Pick, Shape};
use crate::netlink::{ip_from, octets};

/// The slot of the first backend for outside clients, where these have their own.
pub(super) const OUTSIDE_SLOTS: u32 = 1_000_000;

/// In a table that leads to IPVS, the slot of a real backend for the datagrams that IPVS would refuse.
pub(super) const BYPASS_SLOT: u32 = 2 * OUTSIDE_SLOTS;

/// The type of one part of a key or a value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Part {
    Address,
    Protocol,
    Port,
    Slot,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Set {
    /// Frontend → the chain of its shape.
    Frontends,
    /// Frontend and a range of admitted sources.
    SourceRanges,
    /// Frontend and client → backend. The kernel fills it.
    Affinity,
    /// Frontend and slot → backend.
    Backends,
    /// Frontend with affinity → the chain that fills `Affinity` with its timeout.
    Sticky,
    /// A backend's address, twice: nftables cannot compare a source with a destination.
    Hairpin,
}

impl Set {
    pub(super) const ALL: [Self; 6] =
        [Self::Frontends, Self::SourceRanges, Self::Affinity, Self::Backends, Self::Sticky, Self::Hairpin];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Frontends => "frontends",
            Self::SourceRanges => "source-ranges",
            Self::Affinity => "affinity",
            Self::Backends => "backends",
            Self::Sticky => "sticky",
            Self::Hairpin => "hairpin",
        }
    }

    pub(super) fn key(self) -> &'static [Part] {
        use Part::{Address, Port, Protocol, Slot};
        match self {
            Self::Frontends | Self::Sticky => &[Address, Protocol, Port],
            Self::SourceRanges | Self::Affinity => &[Address, Protocol, Port, Address],
            Self::Backends => &[Address, Protocol, Port, Slot],
            Self::Hairpin => &[Address, Address],
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Element {
    Frontend { key: FrontendKey, shape: Shape },
    SourceRange { key: FrontendKey, range: IpNet },
    Affinity { key: FrontendKey, client: IpAddr, backend: Backend },
    Backend { key: FrontendKey, slot: u32, backend: Backend },
    Sticky { key: FrontendKey, seconds: u32 },
    Hairpin(IpAddr),
}

/// An element as the kernel holds it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct RawElement {
    pub(super) key: Vec<u8>,
    pub(super) key_end: Option<Vec<u8>>,
    pub(super) value: Option<Vec<u8>>,
    pub(super) verdict: Option<Verdict>,
}

const REMEMBER_PREFIX: &str = "remember-";

pub(super) fn remember_chain(seconds: u32) -> String {
    format!("{REMEMBER_PREFIX}{seconds}")
}

/// Each part of a concatenation is padded to four bytes.
fn concatenate(parts: &[&[u8]]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(40);
    for part in parts {
        bytes.extend_from_slice(part);
        bytes.resize(bytes.len().next_multiple_of(4), 0);
    }
    bytes
}

fn keyed(key: &FrontendKey, rest: &[u8]) -> Vec<u8> {
    concatenate(&[&octets(key.ip), &[key.protocol.number()], &key.port.to_be_bytes(), rest])
}

fn backend_bytes(backend: &Backend) -> Option<Vec<u8>> {
    Some(concatenate(&[&octets(backend.ip), &backend.port.to_be_bytes()]))
}

impl Element {
    pub(super) fn set(&self) -> Set {
        match self {
            Self::Frontend { .. } => Set::Frontends,
            Self::SourceRange { .. } => Set::SourceRanges,
            Self::Affinity { .. } => Set::Affinity,
            Self::Backend { .. } => Set::Backends,
            Self::Sticky { .. } => Set::Sticky,
            Self::Hairpin(_) => Set::Hairpin,
        }
    }

    pub(super) fn frontend(&self) -> Option<&FrontendKey> {
        match self {
            Self::Frontend { key, .. }
            | Self::SourceRange { key, .. }
            | Self::Affinity { key, .. }
            | Self::Backend { key, .. }
            | Self::Sticky { key, .. } => Some(key),
            Self::Hairpin(_) => None,
        }
    }

    pub(super) fn encode(&self) -> RawElement {
        let raw = |key| RawElement { key, ..RawElement::default() };
        match self {
            Self::Frontend { key, shape } => {
                RawElement { verdict: Some(Verdict::Goto(shape.chain())), ..raw(keyed(key, &[])) }
            }
            Self::SourceRange { key, range } => {
                let key_end = Some(keyed(key, &octets(range.broadcast())));
                RawElement { key_end, ..raw(keyed(key, &octets(range.network()))) }
            }
            Self::Affinity { key, client, backend } => {
                RawElement { value: backend_bytes(backend), ..raw(keyed(key, &octets(*client))) }
            }
            Self::Backend { key, slot, backend } => {
                RawElement { value: backend_bytes(backend), ..raw(keyed(key, &slot.to_ne_bytes())) }
            }
            Self::Sticky { key, seconds } => {
                RawElement { verdict: Some(Verdict::Jump(remember_chain(*seconds))), ..raw(keyed(key, &[])) }
            }
            Self::Hairpin(ip) => raw(octets(*ip).repeat(2)),
        }
    }

    /// `None` for an element that `encode` cannot have made.
    pub(super) fn decode(set: Set, family: Family, raw: &RawElement) -> Option<Self> {
        let width = if family == Family::V4 { 4 } else { 16 };
        let (ip, rest) = raw.key.split_at_checked(width)?;
        let ip = ip_from(ip)?;
        let port = |bytes: &[u8]| Some(u16::from_be_bytes(*bytes.first_chunk()?));
        let key =
            || Some(FrontendKey { ip, protocol: Protocol::from_number(*rest.first()?)?, port: port(rest.get(4..)?)? });
        let backend = || {
            let (ip, rest) = raw.value.as_ref()?.split_at_checked(width)?;
            Some(Backend { ip: ip_from(ip)?, port: port(rest)? })
        };
        let last = rest.get(8..).unwrap_or_default();
        Some(match (set, &raw.verdict) {
            (Set::Frontends, Some(Verdict::Goto(chain))) => {
                Self::Frontend { key: key()?, shape: Shape::from_chain(chain)? }
            }
            (Set::Sticky, Some(Verdict::Jump(chain))) => {
                Self::Sticky { key: key()?, seconds: chain.strip_prefix(REMEMBER_PREFIX)?.parse().ok()? }
            }
            (Set::SourceRanges, None) => {
                let end = raw.key_end.as_ref().unwrap_or(&raw.key).get(width + 8..)?;
                let shared_bits: u32 = last.iter().zip(end).map(|(first, end)| (first ^ end).count_zeros()).sum();
                Self::SourceRange { key: key()?, range: IpNet::new(ip_from(last)?, shared_bits as u8).ok()? }
            }
            (Set::Affinity, None) => Self::Affinity { key: key()?, client: ip_from(last)?, backend: backend()? },
            (Set::Backends, None) => {
                Self::Backend { key: key()?, slot: u32::from_ne_bytes(last.try_into().ok()?), backend: backend()? }
            }
            (Set::Hairpin, None) if ip_from(rest) == Some(ip) => Self::Hairpin(ip),
            _ => return None,
        })
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(key) = self.frontend() {
            write!(f, "{} . {} . {}", key.ip, key.protocol, key.port)?;
        }
        match self {
            Self::Frontend { shape, .. } => write!(f, " : goto {}", shape.chain()),
            Self::SourceRange { range, .. } => write!(f, " . {range}"),
            Self::Affinity { client, backend, .. } => write!(f, " . {client} : {} . {}", backend.ip, backend.port),
            Self::Backend { slot, backend, .. } => write!(f, " . {slot} : {} . {}", backend.ip, backend.port),
            Self::Sticky { seconds, .. } => write!(f, " : jump {}", remember_chain(*seconds)),
            Self::Hairpin(ip) => write!(f, "{ip} . {ip}"),
        }
    }
}

/// The elements that belong to this frontend alone, sorted.
pub(super) fn elements_of(key: FrontendKey, frontend: &Frontend) -> Vec<Element> {
    let shape = Shape::of(frontend);
    let outside = if shape.outside.is_some() { frontend.external.backends() } else { &[] };
    let slots = (0..).zip(frontend.internal.backends()).chain((OUTSIDE_SLOTS..).zip(outside));
    let mut elements = vec![Element::Frontend { key, shape }];
    elements.extend(frontend.source_ranges.iter().flatten().map(|&range| Element::SourceRange { key, range }));
    elements.extend(slots.map(|(slot, &backend)| Element::Backend { key, slot, backend }));
    elements.extend(frontend.affinity_seconds.map(|seconds| Element::Sticky { key, seconds }));
    elements
}

/// The inverse of [`elements_of`], over sorted elements. A frontend with empty slots gets only the backends that exist.
pub(super) fn frontends_from(elements: &[Element]) -> Frontends {
    let (mut ranges, mut slots) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
    for element in elements {
        match element {
            Element::SourceRange { key, range } => ranges.entry(key).or_default().push(*range),
            Element::Backend { key, slot, backend } => _ = slots.insert((key, *slot), *backend),
            _ => {}
        }
    }
    let frontend = |element: &Element| {
        let Element::Frontend { key, shape } = element else { return None };
        let target = |pick, first: u32| match pick {
            Pick::Among(count) => {
                let filled = slots.range((key, first)..(key, first.saturating_add(count)));
                Target::backends_or(filled.map(|(_, backend)| *backend), Target::Drop)
            }
            Pick::Refuse => Target::Refuse,
            Pick::Drop => Target::Drop,
        };
        let internal = target(shape.internal, 0);
        let frontend = Frontend {
            external: shape.outside.map_or_else(|| internal.clone(), |pick| target(pick, OUTSIDE_SLOTS)),
            internal,
            masquerade: shape.masquerade,
            source_ranges: shape.ranged.then(|| ranges.get(key).cloned().unwrap_or_default()),
            affinity_seconds: shape.affinity_seconds,
            balancing: Balancing::Random,
        };
        Some((*key, frontend))
    };
    elements.iter().filter_map(frontend).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples;

    #[test]
    fn frontends_come_back_from_their_wire_form() {
        let mut rng = fastrand::Rng::with_seed(1);
        for family in Family::ALL {
            let frontends = samples::frontends(&mut rng, family, 300);
            let mut decoded = Vec::new();
            for (key, frontend) in &frontends {
                let elements = elements_of(*key, frontend);
                assert!(elements.is_sorted());
                decoded.extend(elements.iter().map(|e| Element::decode(e.set(), family, &e.encode()).unwrap()));
            }
            decoded.sort();
            assert_eq!(frontends_from(&decoded), frontends);
        }
    }
}
