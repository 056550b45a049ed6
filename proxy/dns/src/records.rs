//! The records that one service stands for.

use std::net::IpAddr;

use hickory_proto::rr::rdata::{CNAME, PTR, SRV};
use hickory_proto::rr::{Name, RData};
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;

/// A port that has a name, and so an SRV record.
#[derive(Debug)]
struct NamedPort {
    name: String,
    protocol: String,
    number: u16,
}

impl NamedPort {
    fn new(name: Option<String>, protocol: Option<String>, number: Option<i32>) -> Option<Self> {
        Some(Self {
            name: name.filter(|name| !name.is_empty())?,
            protocol: protocol.as_deref().unwrap_or("TCP").to_ascii_lowercase(),
            number: number?.try_into().ok()?,
        })
    }

    fn record(&self, service: &Name, target: &Name) -> Option<(Name, RData)> {
        let name = under(&[&format!("_{}", self.name), &format!("_{}", self.protocol)], service)?;
        Some((name, RData::SRV(SRV::new(0, 100, self.number, target.clone()))))
    }
}

/// What DNS needs to know of a service.
#[derive(Debug)]
pub(crate) struct Target(Kind);

#[derive(Debug)]
enum Kind {
    Addresses(Vec<IpAddr>, Vec<NamedPort>),
    Headless,
    Alias(Box<Name>),
}

impl From<Service> for Target {
    fn from(service: Service) -> Self {
        let spec = service.spec.unwrap_or_default();
        let alias = spec.external_name.filter(|_| spec.type_.as_deref() == Some("ExternalName"));
        if let Some(alias) = alias.and_then(|name| crate::domain(&name).ok()) {
            return Self(Kind::Alias(Box::new(alias)));
        }
        if spec.cluster_ip.as_deref() == Some("None") {
            return Self(Kind::Headless);
        }
        let addresses = spec.cluster_ips.iter().flatten().filter_map(|ip| ip.parse().ok());
        let ports = spec.ports.into_iter().flatten().filter_map(|p| NamedPort::new(p.name, p.protocol, Some(p.port)));
        Self(Kind::Addresses(addresses.collect(), ports.collect()))
    }
}

/// The ready endpoints of one slice, each with its host name.
#[derive(Debug)]
pub(crate) struct Hosts {
    hosts: Vec<(String, IpAddr)>,
    ports: Vec<NamedPort>,
}

impl From<EndpointSlice> for Hosts {
    fn from(slice: EndpointSlice) -> Self {
        let ready = slice.endpoints.into_iter().filter(|e| e.conditions.as_ref().and_then(|c| c.ready) != Some(false));
        let hosts = ready.filter_map(|endpoint| {
            let address: IpAddr = endpoint.addresses.first()?.parse().ok()?;
            Some((endpoint.hostname.unwrap_or_else(|| address.to_string().replace(['.', ':'], "-")), address))
        });
        let ports = slice.ports.into_iter().flatten().filter_map(|p| NamedPort::new(p.name, p.protocol, p.port));
        Self { hosts: hosts.collect(), ports: ports.collect() }
    }
}

/// `labels` in front of `parent`, taken as they are; nothing if that makes a name too long to exist.
pub(crate) fn under(labels: &[&str], parent: &Name) -> Option<Name> {
    Name::from_labels(labels.iter().map(|label| label.as_bytes())).ok()?.append_domain(parent).ok()
}

pub(crate) fn of_service<'a>(
    name: &Name,
    target: &Target,
    slices: impl Iterator<Item = &'a Hosts>,
) -> Vec<(Name, RData)> {
    let mut records = Vec::new();
    let mut add_host = |host: &Name, address: IpAddr, ports: &[NamedPort]| {
        records.push((name.clone(), address.into()));
        if host != name {
            records.push((host.clone(), address.into()));
        }
        records.push((address.into(), RData::PTR(PTR(host.clone()))));
        records.extend(ports.iter().filter_map(|port| port.record(name, host)));
    };
    match &target.0 {
        Kind::Alias(alias) => return vec![(name.clone(), RData::CNAME(CNAME((**alias).clone())))],
        Kind::Addresses(addresses, ports) => addresses.iter().for_each(|address| add_host(name, *address, ports)),
        Kind::Headless => {
            for slice in slices {
                for (label, address) in &slice.hosts {
                    under(&[label], name).inspect(|host| add_host(host, *address, &slice.ports));
                }
            }
        }
    }
    records
}
