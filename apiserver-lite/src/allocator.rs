//! Service addresses and node ports.
//!
//! The stored Services are the only record of what is taken. This is an index that follows them, so a crash can
//! neither leak a value nor hand one out twice. Between servers, the store's fences decide who was first.

use std::{
    collections::{HashMap, HashSet},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    ops::RangeInclusive,
};

use anyhow::ensure;
use ipnet::IpNet;
use keelson_resources::{
    FieldError,
    service::{self, Family},
};
use parking_lot::Mutex;
use serde_json::Value;

use crate::{
    json::Json,
    status::{Result, Status, violation},
    store::{Compacted, Cursor, Fence, Revision, Store},
};

const SERVICES: &str = "services";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Claim {
    Address(IpAddr),
    Port(u16),
}

pub(crate) struct Allocator {
    /// The primary family first.
    ranges: Vec<IpNet>,
    ports: RangeInclusive<u16>,
    taken: Mutex<Taken>,
}

#[derive(Default)]
struct Taken {
    stored: HashSet<Claim>,
    /// How far into the Services `stored` reaches.
    cursor: Option<Cursor>,
    /// By this server's writes in flight.
    reserved: HashSet<Claim>,
}

impl Taken {
    fn take(&mut self, claim: Claim, store: &Store) -> bool {
        while self.replay().is_err() {
            let snapshot = store.snapshot(SERVICES);
            self.stored = snapshot.iter("").flat_map(|service| claims(&service.value())).collect();
            self.cursor = Some(store.follow(SERVICES, snapshot.revision));
        }
        !self.stored.contains(&claim) && self.reserved.insert(claim)
    }

    fn replay(&mut self) -> Result<(), Compacted> {
        let cursor = self.cursor.as_mut().ok_or(Compacted { oldest: 0 })?;
        while let changes @ [_, ..] = cursor.poll()?.as_slice() {
            for change in changes {
                for claim in change.previous.iter().flat_map(|previous| claims(&previous.value())) {
                    self.stored.remove(&claim);
                }
                if !change.deleted {
                    self.stored.extend(claims(&change.object.value()));
                }
            }
        }
        Ok(())
    }
}

impl Allocator {
    pub(crate) fn new(ranges: &[IpNet], ports: RangeInclusive<u16>) -> anyhow::Result<Self> {
        let families: HashSet<_> = ranges.iter().map(|range| range.addr().is_ipv4()).collect();
        ensure!(families.len() == ranges.len(), "--service-cluster-ip-range takes at most one range of each family");
        for range in ranges {
            ensure!(
                range.max_prefix_len() - range.prefix_len() >= 3,
                "the service range {range} has fewer than 8 addresses"
            );
        }
        Ok(Self { ranges: ranges.iter().map(IpNet::trunc).collect(), ports, taken: Mutex::default() })
    }

    pub(crate) fn ranges(&self) -> &[IpNet] {
        &self.ranges
    }

    /// The address of the `kubernetes` Service: the first of the primary range.
    pub(crate) fn first_address(&self) -> Option<IpAddr> {
        self.ranges.first().map(|range| address(range, *usable(range).start()))
    }

    /// Takes the values that a Service asks for and fills in those that it leaves open.
    pub(crate) fn reserve<'a>(
        &'a self,
        store: &'a Store,
        service: &mut Value,
        old: Option<&Value>,
    ) -> Result<Reservation<'a>> {
        let family = |range: &IpNet| if range.addr().is_ipv4() { Family::V4 } else { Family::V6 };
        let families: Vec<_> = self.ranges.iter().map(family).collect();
        service::settle_families(service, old, &families).map_err(|errors| invalid(service, errors))?;
        let mut reservation = Reservation {
            allocator: self,
            store,
            since: store.revision(),
            fresh: Vec::new(),
            spare: old.map(claims).unwrap_or_default(),
        };
        if service::needs_cluster_ips(service) {
            reservation.addresses(service)?;
        }
        if matches!(service["spec"]["type"].text(), "NodePort" | "LoadBalancer") {
            reservation.node_ports(service)?;
        }
        if service::needs_health_check_port(service) {
            reservation.health_check_port(service)?;
        }
        Ok(reservation)
    }
}

/// Values held while a write is in flight. After that they are either stored or free again.
pub(crate) struct Reservation<'a> {
    allocator: &'a Allocator,
    store: &'a Store,
    /// What it has taken was free at this revision, or later.
    since: Revision,
    /// Taken for this write.
    fresh: Vec<Claim>,
    /// Held by the old version, and not so far by the new one.
    spare: HashSet<Claim>,
}

impl Reservation<'_> {
    /// What must still be free at the other servers when the write is stored.
    pub(crate) fn fence(&self) -> Fence {
        let numbered = |claim: &Claim| match *claim {
            Claim::Address(address) => number(address) as u64,
            Claim::Port(port) => port.into(),
        };
        Fence { since: self.since, claims: self.fresh.iter().map(numbered).collect() }
    }

    fn take(&mut self, claim: Claim) -> bool {
        let free = self.allocator.taken.lock().take(claim, self.store);
        self.fresh.extend(free.then_some(claim));
        free
    }

    /// Takes a free number at random. The lowest `reserved` go last, which leaves them to those who ask by number.
    fn take_any(
        &mut self,
        numbers: RangeInclusive<u128>,
        reserved: u128,
        claim: impl Fn(u128) -> Claim,
    ) -> Option<u128> {
        let (first, last) = numbers.into_inner();
        let split = if last - first > reserved { first + reserved } else { first };
        let start = fastrand::u128(split..=last);
        (start..=last).chain(split..start).chain(first..split).find(|number| self.take(claim(*number)))
    }

    fn addresses(&mut self, service: &mut Value) -> Result<()> {
        let mut addresses = service["spec"]["clusterIPs"].items().to_vec();
        for (index, family) in service["spec"]["ipFamilies"].items().iter().enumerate() {
            let of_family = |range: &&IpNet| range.addr().is_ipv4() == (family == "IPv4");
            let Some(range) = self.allocator.ranges.iter().find(of_family) else { continue };
            match addresses.get(index).map(|asked| asked.text().parse()) {
                Some(Ok(asked)) => self.address(range, asked).map_err(|why| {
                    let detail = format!("failed to allocate IP {asked}: {why}");
                    invalid(service, vec![FieldError::invalid("spec.clusterIPs", addresses.clone(), detail)])
                })?,
                // Validation reports it.
                Some(Err(_)) => {}
                None => addresses.push(self.any_address(range)?.to_string().into()),
            }
        }
        if let Some(first) = addresses.first() {
            if service["spec"]["clusterIP"].text().is_empty() {
                service.set(&["spec", "clusterIP"], first.clone());
            }
            service.set(&["spec", "clusterIPs"], addresses);
        }
        Ok(())
    }

    fn address(&mut self, range: &IpNet, asked: IpAddr) -> Result<(), String> {
        if self.spare.remove(&Claim::Address(asked)) {
            return Ok(());
        }
        if !range.contains(&asked) || !usable(range).contains(&number(asked)) {
            return Err(format!(
                "the provided IP ({asked}) is not in the valid range. The range of valid IPs is {range}"
            ));
        }
        if self.take(Claim::Address(asked)) { Ok(()) } else { Err("provided IP is already allocated".into()) }
    }

    fn any_address(&mut self, range: &IpNet) -> Result<IpAddr> {
        let numbers = usable(range);
        let reserved = ((numbers.end() - numbers.start()) / 16 + 1).clamp(16, 256);
        let taken = self.take_any(numbers, reserved, |number| Claim::Address(address(range, number)));
        taken
            .map(|number| address(range, number))
            .ok_or_else(|| Status::internal("failed to allocate a serviceIP: range is full"))
    }

    fn node_ports(&mut self, service: &mut Value) -> Result<()> {
        let mut ports = service["spec"]["ports"].items().to_vec();
        // One number may serve a port over several protocols.
        let (mut held, mut by_port) = (HashSet::new(), HashMap::new());
        for (index, entry) in ports.iter().enumerate() {
            let Some(asked) = port(&entry["nodePort"]) else { continue };
            if held.insert(asked) {
                let field = format!("spec.ports[{index}].nodePort");
                self.port(asked).map_err(|why| invalid(service, vec![FieldError::invalid(field, asked, why)]))?;
            }
            by_port.entry(port(&entry["port"])).or_insert(asked);
        }
        if service::allocates_node_ports(service) && !ports.is_empty() {
            for entry in ports.iter_mut().filter(|entry| entry["nodePort"].as_i64().unwrap_or(0) == 0) {
                let shared = by_port.get(&port(&entry["port"])).copied();
                let chosen = shared.map_or_else(|| self.any_port(), Ok)?;
                by_port.insert(port(&entry["port"]), chosen);
                entry.set(&["nodePort"], chosen);
            }
            service.set(&["spec", "ports"], ports);
        }
        Ok(())
    }

    fn health_check_port(&mut self, service: &mut Value) -> Result<()> {
        let field = &service["spec"]["healthCheckNodePort"];
        if let Some(asked) = port(field) {
            let refused = |why| invalid(service, vec![FieldError::invalid("spec.healthCheckNodePort", asked, why)]);
            self.port(asked).map_err(refused)?;
        } else if field.as_i64().unwrap_or(0) == 0 {
            service.set(&["spec", "healthCheckNodePort"], self.any_port()?);
        }
        Ok(())
    }

    fn port(&mut self, asked: u16) -> Result<(), String> {
        if self.spare.remove(&Claim::Port(asked)) {
            return Ok(());
        }
        if !self.allocator.ports.contains(&asked) {
            let (first, last) = self.allocator.ports.clone().into_inner();
            return Err(format!("provided port is not in the valid range. The range of valid ports is {first}-{last}"));
        }
        if self.take(Claim::Port(asked)) { Ok(()) } else { Err("provided port is already allocated".into()) }
    }

    fn any_port(&mut self) -> Result<u16> {
        let (first, last) = (u128::from(*self.allocator.ports.start()), u128::from(*self.allocator.ports.end()));
        let reserved = ((last - first + 1) / 32).clamp(16, 128);
        let taken = self.take_any(first..=last, reserved, |number| Claim::Port(number as u16));
        taken
            .map(|number| number as u16)
            .ok_or_else(|| Status::internal("failed to allocate a nodePort: range is full"))
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        let mut taken = self.allocator.taken.lock();
        for claim in &self.fresh {
            taken.reserved.remove(claim);
        }
    }
}

fn invalid(service: &Value, errors: Vec<FieldError>) -> Status {
    Status::invalid("", "Service", service.name(), errors.into_iter().map(violation).collect())
}

fn claims(service: &Value) -> HashSet<Claim> {
    let spec = &service["spec"];
    let addresses = spec["clusterIPs"].items().iter().filter_map(|address| address.text().parse().ok());
    let ports = spec["ports"].items().iter().map(|entry| &entry["nodePort"]).chain([&spec["healthCheckNodePort"]]);
    addresses.map(Claim::Address).chain(ports.filter_map(port).map(Claim::Port)).collect()
}

fn port(value: &Value) -> Option<u16> {
    u16::try_from(value.as_u64()?).ok().filter(|port| *port != 0)
}

/// All of a range but its network address and, in IPv4, its broadcast address.
fn usable(range: &IpNet) -> RangeInclusive<u128> {
    number(range.network()) + 1..=number(range.broadcast()) - u128::from(range.addr().is_ipv4())
}

fn number(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

fn address(range: &IpNet, number: u128) -> IpAddr {
    match range {
        IpNet::V4(_) => Ipv4Addr::from_bits(number as u32).into(),
        IpNet::V6(_) => Ipv6Addr::from_bits(number).into(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::store::{Key, Mutation, tests::Place};

    async fn allocator() -> (Allocator, Store, Place) {
        let (ranges, place) = (["10.0.0.0/29".parse().unwrap(), "fd00::/112".parse().unwrap()], Place::file());
        (Allocator::new(&ranges, 30000..=30001).unwrap(), place.open().await, place)
    }

    async fn create(allocator: &Allocator, store: &Store, name: &str, spec: Value) -> Result<Value> {
        let mut service = json!({"metadata": {"name": name}, "spec": spec});
        keelson_resources::find("", "services").unwrap().default(&mut service);
        let _reservation = allocator.reserve(store, &mut service, None)?;
        Ok(store.write(SERVICES, Key::new("", name), Mutation::Create(service)).await.unwrap().value())
    }

    #[tokio::test]
    async fn a_range_is_handed_out_once_and_reused_after_a_deletion() {
        let (allocator, store, _place) = &allocator().await;
        let names = ["a", "b", "c", "d", "e", "f"];
        let services = futures::future::try_join_all(names.map(|name| create(allocator, store, name, json!({}))));
        let address = |service: &Value| service["spec"]["clusterIP"].text().to_owned();
        let addresses: HashSet<_> = services.await.unwrap().iter().map(address).collect();
        assert_eq!(addresses, (1..=6).map(|host| format!("10.0.0.{host}")).collect());
        assert!(create(allocator, store, "g", json!({})).await.unwrap_err().to_string().contains("range is full"));
        let gone = store.get(SERVICES, "", "d").unwrap();
        store.write(SERVICES, gone.key.clone(), Mutation::Delete(gone.revision, gone.value())).await.unwrap();
        assert_eq!(address(&create(allocator, store, "g", json!({})).await.unwrap()), address(&gone.value()));
    }

    #[tokio::test]
    async fn a_refused_service_keeps_nothing() {
        let (allocator, store, _place) = &allocator().await;
        let ports = json!([{"port": 1, "nodePort": 30000}, {"port": 2, "nodePort": 80}]);
        let error = create(allocator, store, "s", json!({"type": "NodePort", "ports": ports})).await.unwrap_err();
        assert!(error.to_string().contains("spec.ports[1].nodePort: Invalid value: 80"), "{error}");
        assert!(allocator.taken.lock().reserved.is_empty());
    }

    #[tokio::test]
    async fn protocols_share_a_node_port_and_the_health_check_gets_its_own() {
        let (allocator, store, _place) = &allocator().await;
        let ports = json!([{"port": 53, "protocol": "TCP"}, {"port": 53, "protocol": "UDP"}]);
        let spec = json!({"type": "LoadBalancer", "externalTrafficPolicy": "Local", "ipFamilyPolicy": "RequireDualStack", "ports": ports});
        let spec = &create(allocator, store, "s", spec).await.unwrap()["spec"];
        assert_eq!(spec["ports"][0]["nodePort"], spec["ports"][1]["nodePort"]);
        assert_eq!(port(&spec["ports"][0]["nodePort"]).unwrap() + port(&spec["healthCheckNodePort"]).unwrap(), 60001);
        assert!(spec["clusterIPs"][1].text().starts_with("fd00::"));
    }

    #[tokio::test]
    async fn an_update_frees_its_old_port_only_once_it_is_stored() {
        let (allocator, store, _place) = &allocator().await;
        let first_port = || json!({"type": "NodePort", "ports": [{"port": 1, "nodePort": 30000}]});
        let old = create(allocator, store, "s", first_port()).await.unwrap();
        let mut new = old.clone();
        new["spec"]["ports"][0]["nodePort"] = 30001.into();
        let _reservation = allocator.reserve(store, &mut new, Some(&old)).unwrap();
        assert!(create(allocator, store, "t", first_port()).await.is_err());
        store.write(SERVICES, Key::new("", "s"), Mutation::Update(store.revision(), new)).await.unwrap();
        create(allocator, store, "t", first_port()).await.unwrap();
    }
}
