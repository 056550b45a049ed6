//! Service addresses and node ports.
//!
//! The stored Services are the only record of what is taken. This is an index over them, rebuilt at each start, so
//! a crash can neither leak a value nor hand one out twice.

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
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Claim {
    Address(IpAddr),
    Port(u16),
}

pub(crate) struct Allocator {
    /// The primary family first.
    ranges: Vec<IpNet>,
    ports: RangeInclusive<u16>,
    taken: Mutex<HashSet<Claim>>,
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

    pub(crate) fn restore(&self, service: &Value) {
        self.taken.lock().extend(claims(service));
    }

    /// Frees what a deleted Service held.
    pub(crate) fn release(&self, service: &Value) {
        self.free(claims(service));
    }

    fn free(&self, claims: impl IntoIterator<Item = Claim>) {
        let mut taken = self.taken.lock();
        for claim in claims {
            taken.remove(&claim);
        }
    }

    /// Takes the values that a Service asks for and fills in those that it leaves open.
    pub(crate) fn reserve(&self, service: &mut Value, old: Option<&Value>) -> Result<Reservation<'_>> {
        let family = |range: &IpNet| if range.addr().is_ipv4() { Family::V4 } else { Family::V6 };
        let families: Vec<_> = self.ranges.iter().map(family).collect();
        service::settle_families(service, old, &families).map_err(|errors| invalid(service, errors))?;
        let mut reservation =
            Reservation { allocator: self, fresh: Vec::new(), spare: old.map(claims).unwrap_or_default() };
        if service::needs_cluster_ips(service) {
            reservation.addresses(service)?;
        }
        if matches!(service["spec"]["type"].text(), "NodePort" | "LoadBalancer") {
            reservation.node_ports(service)?;
        }
        if service::needs_health_check_port(service) {
            reservation.health_check_port(service)?;
        }
        let kept = claims(service);
        reservation.spare.retain(|claim| !kept.contains(claim));
        Ok(reservation)
    }
}

/// Values held for a write that may yet fail. Dropping it gives them back.
pub(crate) struct Reservation<'a> {
    allocator: &'a Allocator,
    /// Taken for this write.
    fresh: Vec<Claim>,
    /// Held by the old version, and not so far by the new one.
    spare: HashSet<Claim>,
}

impl Reservation<'_> {
    /// The write is stored: keep what it took, and free what it let go of.
    pub(crate) fn confirm(mut self) {
        self.fresh.clear();
        self.allocator.free(self.spare.drain());
    }

    fn take(&mut self, claim: Claim) -> bool {
        let free = self.allocator.taken.lock().insert(claim);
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
        self.allocator.free(self.fresh.drain(..));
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

    fn allocator() -> Allocator {
        Allocator::new(&["10.0.0.0/29".parse().unwrap(), "fd00::/112".parse().unwrap()], 30000..=30001).unwrap()
    }

    fn create(allocator: &Allocator, spec: Value) -> Result<Value> {
        let mut service = json!({"metadata": {"name": "s"}, "spec": spec});
        keelson_resources::find("", "services").unwrap().default(&mut service);
        allocator.reserve(&mut service, None)?.confirm();
        Ok(service)
    }

    #[test]
    fn a_range_is_handed_out_once_and_reused_after_release() {
        let allocator = allocator();
        let services: Vec<_> = (0..6).map(|_| create(&allocator, json!({})).unwrap()).collect();
        let addresses: HashSet<_> =
            services.iter().map(|service| service["spec"]["clusterIP"].text().to_owned()).collect();
        assert_eq!(addresses, (1..=6).map(|host| format!("10.0.0.{host}")).collect());
        assert!(create(&allocator, json!({})).unwrap_err().to_string().contains("range is full"));
        allocator.release(&services[3]);
        assert_eq!(create(&allocator, json!({})).unwrap()["spec"]["clusterIP"], services[3]["spec"]["clusterIP"]);
    }

    #[test]
    fn a_refused_service_keeps_nothing() {
        let allocator = allocator();
        let ports = json!([{"port": 1, "nodePort": 30000}, {"port": 2, "nodePort": 80}]);
        let error = create(&allocator, json!({"type": "NodePort", "ports": ports})).unwrap_err();
        assert!(error.to_string().contains("spec.ports[1].nodePort: Invalid value: 80"), "{error}");
        assert!(allocator.taken.lock().is_empty());
    }

    #[test]
    fn protocols_share_a_node_port_and_the_health_check_gets_its_own() {
        let ports = json!([{"port": 53, "protocol": "TCP"}, {"port": 53, "protocol": "UDP"}]);
        let spec = json!({"type": "LoadBalancer", "externalTrafficPolicy": "Local", "ipFamilyPolicy": "RequireDualStack", "ports": ports});
        let spec = &create(&allocator(), spec).unwrap()["spec"];
        assert_eq!(spec["ports"][0]["nodePort"], spec["ports"][1]["nodePort"]);
        assert_eq!(port(&spec["ports"][0]["nodePort"]).unwrap() + port(&spec["healthCheckNodePort"]).unwrap(), 60001);
        assert!(spec["clusterIPs"][1].text().starts_with("fd00::"));
    }

    #[test]
    fn an_update_frees_its_old_port_only_once_it_is_stored() {
        let allocator = allocator();
        let old = create(&allocator, json!({"type": "NodePort", "ports": [{"port": 1, "nodePort": 30000}]})).unwrap();
        let mut new = old.clone();
        new["spec"]["ports"][0]["nodePort"] = 30001.into();
        drop(allocator.reserve(&mut new, Some(&old)).unwrap());
        assert_eq!(*allocator.taken.lock(), claims(&old));
        allocator.reserve(&mut new, Some(&old)).unwrap().confirm();
        assert_eq!(*allocator.taken.lock(), claims(&new));
    }
}
