//! A frontend as map entries, and back.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;
use keelson_dataplane::{
    Backend, Balancing, Frontend, FrontendKey, KernelEntry, Masquerade, Protocol, Settings, Target,
};
use keelson_dataplane_netfilter::Connection;
use keelson_ebpf::{Address, Clients, Endpoint, Hook, Pool, Prefix, Range, Service, Slot, Tuple};

use crate::maglev;

const INTERNAL: Clients = Clients(Clients::NODE.0 | Clients::POD.0);

/// All that the maps hold under one frontend's key. When read from the kernel it may be damaged, or have leftovers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Entries {
    pub(crate) service: Option<Service>,
    pub(crate) slots: Vec<(Slot, Endpoint)>,
    pub(crate) ranges: Vec<Range>,
    /// Each backend, with the clients that it serves.
    pub(crate) members: Vec<(Endpoint, Clients)>,
}

impl Entries {
    pub(crate) fn new(key: &FrontendKey, frontend: &Frontend, generation: u32) -> Self {
        let mut entries = Self::default();
        let internal = entries.add_pool(key, &frontend.internal, frontend.balancing, generation);
        let external = if frontend.external == frontend.internal {
            internal
        } else {
            entries.add_pool(key, &frontend.external, frontend.balancing, generation)
        };
        entries.members = members(key, frontend);
        for range in frontend.source_ranges.iter().flatten() {
            let (source, bits) = prefix(range);
            entries.ranges.push(Range { bits: Range::FIXED_BITS + bits, generation, frontend: endpoint(key), source });
        }
        let flag = |flag, wanted| if wanted { flag } else { 0 };
        entries.service = Some(Service {
            generation,
            internal,
            external,
            masquerade: masqueraded(frontend.masquerade),
            affinity_seconds: frontend.affinity_seconds.unwrap_or(0),
            flags: flag(Service::RESTRICTED, frontend.source_ranges.is_some())
                | flag(Service::AFFINITY, frontend.affinity_seconds.is_some())
                | flag(Service::MAGLEV, frontend.balancing == Balancing::Maglev)
                | flag(Service::LEAST_CONNECTIONS, frontend.balancing == Balancing::LeastConnections),
        });
        entries.sort();
        entries
    }

    fn add_pool(&mut self, key: &FrontendKey, target: &Target, balancing: Balancing, generation: u32) -> Pool {
        let mut backends: Vec<_> = target.backends().iter().map(|backend| backend_endpoint(key, backend)).collect();
        if balancing == Balancing::Maglev {
            backends = maglev::table(&backends);
        }
        let pool = Pool {
            first: self.slots.len() as u32,
            len: backends.len() as u32,
            drops: (*target == Target::Drop).into(),
        };
        let frontend = endpoint(key);
        self.slots.extend((pool.first..).map(|index| Slot { frontend, generation, index }).zip(backends));
        pool
    }

    /// Puts the entries in the one order in which they are compared and searched.
    pub(crate) fn sort(&mut self) {
        self.slots.sort_unstable_by_key(|(slot, _)| place(slot));
        self.ranges.sort_unstable_by_key(|range| (range.generation, ip(range.source), range.bits));
        self.members.sort_unstable_by_key(|(backend, _)| order(backend));
    }

    pub(crate) fn clients_of(&self, backend: &Endpoint) -> Option<Clients> {
        let index = self.members.binary_search_by_key(&order(backend), |(member, _)| order(member)).ok()?;
        Some(self.members[index].1)
    }

    pub(crate) fn backend_in(&self, wanted: &Slot) -> Option<Endpoint> {
        let index = self.slots.binary_search_by_key(&place(wanted), |(slot, _)| place(slot)).ok()?;
        Some(self.slots[index].1)
    }

    /// The slots that `other` lacks, or has another backend in.
    pub(crate) fn slots_beyond<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = &'a (Slot, Endpoint)> {
        self.slots.iter().filter(|(slot, backend)| other.backend_in(slot) != Some(*backend))
    }

    /// A generation under which nothing lies.
    pub(crate) fn next_generation(&self) -> u32 {
        let used = self.slots.iter().map(|(slot, _)| slot.generation).chain(self.ranges.iter().map(|it| it.generation));
        used.chain(self.service.map(|service| service.generation)).max().map_or(0, |last| last.wrapping_add(1))
    }

    /// What the programs make of these entries.
    pub(crate) fn frontend(&self) -> Option<Frontend> {
        let service = self.service?;
        let target = |pool: Pool| {
            let live = self.pool(pool).map(|(_, backend)| backend).filter(|backend| self.clients_of(backend).is_some());
            Target::backends_or(live.map(backend), if pool.drops == 0 { Target::Refuse } else { Target::Drop })
        };
        Some(Frontend {
            internal: target(service.internal),
            external: target(service.external),
            masquerade: Masquerade::ALL.into_iter().find(|rule| masqueraded(*rule) == service.masquerade)?,
            source_ranges: service.has(Service::RESTRICTED).then(|| self.source_ranges().collect()),
            affinity_seconds: service.has(Service::AFFINITY).then_some(service.affinity_seconds),
            balancing: balancing(&service),
        })
    }

    fn is_current(&self, generation: u32) -> bool {
        self.service.is_some_and(|service| service.generation == generation)
    }

    fn pool(&self, pool: Pool) -> impl Iterator<Item = &(Slot, Endpoint)> {
        let holds = move |slot: &Slot| slot.index.checked_sub(pool.first).is_some_and(|offset| offset < pool.len);
        self.slots.iter().filter(move |(slot, _)| self.is_current(slot.generation) && holds(slot))
    }

    fn source_ranges(&self) -> impl Iterator<Item = IpNet> {
        self.ranges.iter().filter(|range| self.is_current(range.generation)).filter_map(|range| {
            let skipped = Range::FIXED_BITS + if range.source.is_v4() { 96 } else { 0 };
            IpNet::new(ip(range.source), range.bits.checked_sub(skipped)?.try_into().ok()?).ok()
        })
    }

    /// In the order that a new connection meets them.
    pub(crate) fn describe(&self, key: &FrontendKey) -> Vec<KernelEntry> {
        let Some(service) = self.service else { return Vec::new() };
        let entry = |place: &str, text| KernelEntry { place: place.into(), text };
        let pool = |pool: Pool| match pool {
            Pool { len: 0, drops: 0, .. } => "refuse".into(),
            Pool { len: 0, .. } => "drop".into(),
            Pool { first, len, .. } => format!("slots {first}..{}", first.saturating_add(len)),
        };
        let mut text = format!(
            "{key}: generation {}, internal {}, external {}, {:?}, masquerade {}",
            service.generation,
            pool(service.internal),
            pool(service.external),
            balancing(&service),
            names(service.masquerade),
        );
        if service.has(Service::AFFINITY) {
            text += &format!(", affinity {} s", service.affinity_seconds);
        }
        let mut entries = vec![entry("frontends", text)];
        entries.extend(self.source_ranges().map(|range| entry("ranges", format!("admit {range}"))));
        let mut places: HashMap<_, Vec<_>> = HashMap::new();
        for (slot, backend) in self.slots.iter().filter(|(slot, _)| self.is_current(slot.generation)) {
            places.entry(backend).or_default().push(slot.index);
        }
        for (member, clients) in &self.members {
            let slots = match places.get(member).map_or(&[][..], Vec::as_slice) {
                [index] => format!("slot {index}"),
                several => format!("{} slots", several.len()),
            };
            entries.push(entry("slots", format!("{slots}: {}, for {}", backend(member), names(*clients))));
        }
        entries
    }
}

fn members(key: &FrontendKey, frontend: &Frontend) -> Vec<(Endpoint, Clients)> {
    let (internal, external) = (frontend.internal.backends(), frontend.external.backends());
    let among = |pool: &[Backend], backend, clients: Clients| pool.binary_search(backend).map_or(0, |_| clients.0);
    let serves = |backend| Clients(among(internal, backend, INTERNAL) | among(external, backend, Clients::OUTSIDE));
    let only_external = external.iter().filter(|backend| internal.binary_search(backend).is_err());
    internal.iter().chain(only_external).map(|backend| (backend_endpoint(key, backend), serves(backend))).collect()
}

/// The contents of the map `clients`.
pub(crate) fn clients(settings: &Settings) -> HashMap<Prefix, Clients> {
    let pods = settings.cluster_cidrs.iter().map(|cidr| (prefix(cidr), Clients::POD));
    let node = settings.node_addresses.iter().map(|&ip| ((address(ip), 128), Clients::NODE));
    pods.chain(node).map(|((address, bits), client)| (Prefix::new(address, bits), client)).collect()
}

fn masqueraded(rule: Masquerade) -> Clients {
    match rule {
        Masquerade::Node => Clients::NODE,
        Masquerade::NonPod => Clients(Clients::NODE.0 | Clients::OUTSIDE.0),
        Masquerade::Always => Clients(INTERNAL.0 | Clients::OUTSIDE.0),
    }
}

fn names(clients: Clients) -> String {
    let all = [(Clients::NODE, "node"), (Clients::POD, "pod"), (Clients::OUTSIDE, "outside")];
    all.iter().filter(|(client, _)| clients.contains(*client)).map(|(_, name)| *name).collect::<Vec<_>>().join("+")
}

fn balancing(service: &Service) -> Balancing {
    if service.has(Service::MAGLEV) {
        Balancing::Maglev
    } else if service.has(Service::LEAST_CONNECTIONS) {
        Balancing::LeastConnections
    } else {
        Balancing::Random
    }
}

fn place(slot: &Slot) -> (u32, u32) {
    (slot.generation, slot.index)
}

fn order(endpoint: &Endpoint) -> (u64, u64, u16) {
    (endpoint.address.head, endpoint.address.tail, endpoint.port)
}

fn address(ip: IpAddr) -> Address {
    let bits = match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().to_bits(),
        IpAddr::V6(ip) => ip.to_bits(),
    };
    Address { head: ((bits >> 64) as u64).to_be(), tail: (bits as u64).to_be() }
}

fn ip(address: Address) -> IpAddr {
    let bits = u128::from(u64::from_be(address.head)) << 64 | u128::from(u64::from_be(address.tail));
    Ipv6Addr::from_bits(bits).to_canonical()
}

/// The network, and its length within the 128 bits of an [`Address`].
pub(crate) fn prefix(net: &IpNet) -> (Address, u32) {
    (address(net.network()), u32::from(128 - net.max_prefix_len() + net.prefix_len()))
}

pub(crate) fn endpoint(key: &FrontendKey) -> Endpoint {
    Endpoint::new(address(key.ip), key.port.to_be(), key.protocol.number().into())
}

fn backend_endpoint(key: &FrontendKey, backend: &Backend) -> Endpoint {
    endpoint(&FrontendKey::new(backend.address(), key.protocol))
}

pub(crate) fn backend(endpoint: &Endpoint) -> Backend {
    SocketAddr::new(ip(endpoint.address), u16::from_be(endpoint.port)).into()
}

pub(crate) fn key(endpoint: &Endpoint) -> Option<FrontendKey> {
    Some(FrontendKey::new(backend(endpoint).address(), Protocol::from_number(endpoint.protocol.try_into().ok()?)?))
}

/// The flow's requests, as the egress hook sees them.
pub(crate) fn leaving(Connection { protocol, source, destination }: &Connection) -> Tuple {
    Tuple {
        source: address(source.ip()),
        destination: address(destination.ip()),
        source_port: source.port().to_be(),
        destination_port: destination.port().to_be(),
        protocol: protocol.number().into(),
        hook: Hook::EGRESS,
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    fn any_frontend(rng: &mut Rng) -> (FrontendKey, Frontend) {
        let is_v4 = rng.bool();
        let ip = |rng: &mut Rng| match is_v4 {
            true => IpAddr::from([10, rng.u8(..3), 0, rng.u8(..3)]),
            false => IpAddr::from([0xfd00, rng.u16(..3), 0, 0, 0, 0, 0, rng.u16(..3)]),
        };
        let target = |rng: &mut Rng| {
            let backends: Vec<_> = (0..rng.u8(..4)).map(|_| Backend { ip: ip(rng), port: rng.u16(255..258) }).collect();
            Target::backends_or(backends, if rng.bool() { Target::Refuse } else { Target::Drop })
        };
        let range = |rng: &mut Rng| IpNet::new(ip(rng), rng.u8(..=32)).unwrap();
        let internal = target(rng);
        let frontend = Frontend {
            external: if rng.bool() { internal.clone() } else { target(rng) },
            internal,
            masquerade: rng.choice(Masquerade::ALL).unwrap(),
            source_ranges: rng.bool().then(|| IpNet::aggregate(&(0..rng.u8(..4)).map(|_| range(rng)).collect())),
            affinity_seconds: rng.bool().then(|| rng.u32(..3)),
            balancing: rng.choice([Balancing::Random, Balancing::Maglev, Balancing::LeastConnections]).unwrap(),
        };
        (FrontendKey { ip: ip(rng), port: rng.u16(..), protocol: rng.choice(Protocol::ALL).unwrap() }, frontend)
    }

    #[test]
    fn any_frontend_reads_back_as_written() {
        let mut rng = Rng::with_seed(1);
        for _ in 0..300 {
            let (written_key, frontend) = any_frontend(&mut rng);
            assert_eq!(key(&endpoint(&written_key)), Some(written_key));
            assert_eq!(Entries::new(&written_key, &frontend, rng.u32(..)).frontend(), Some(frontend));
        }
    }

    #[test]
    fn leftovers_of_an_interrupted_change_are_neither_read_nor_reused() {
        let mut rng = Rng::with_seed(2);
        for _ in 0..100 {
            let ((key, frontend), (_, next)) = (any_frontend(&mut rng), any_frontend(&mut rng));
            let (mut entries, leftovers) = (Entries::new(&key, &frontend, 4), Entries::new(&key, &next, 5));
            entries.slots.extend(&leftovers.slots);
            entries.ranges.extend(&leftovers.ranges);
            assert_eq!(entries.frontend(), Some(frontend));
            assert!(entries.next_generation() > 5 || leftovers.slots.is_empty() && leftovers.ranges.is_empty());
        }
    }
}
