//! The little that the proxy keeps of each API object. What is checked here can be trusted everywhere else.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;
use jiff::Timestamp;
use k8s_openapi::api::{core::v1 as core, discovery::v1 as discovery};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use keelson_client::Name;
use keelson_dataplane::{Backend, Balancing, Protocol};

pub(crate) const PROXY_NAME_LABEL: &str = "service.kubernetes.io/service-proxy-name";
const SERVICE_NAME_LABEL: &str = "kubernetes.io/service-name";
const SOURCE_RANGES_ANNOTATION: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";
const TRIGGER_TIME_ANNOTATION: &str = "endpoints.kubernetes.io/last-change-trigger-time";
const BALANCING_ANNOTATION: &str = "keelson.dev/balancing";
const DEFAULT_AFFINITY_SECONDS: i32 = 10_800;

/// A traffic policy: which nodes' endpoints may serve.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Policy {
    Cluster,
    Local,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Port {
    pub(crate) name: Box<str>,
    pub(crate) protocol: Protocol,
    pub(crate) number: u16,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Service {
    pub(crate) uid: Option<Box<str>>,
    pub(crate) created: Option<Timestamp>,
    pub(crate) cluster_ips: Box<[IpAddr]>,
    pub(crate) external_ips: Box<[IpAddr]>,
    pub(crate) load_balancer_ips: Box<[IpAddr]>,
    pub(crate) source_ranges: Box<[IpNet]>,
    /// Each with its node port.
    pub(crate) ports: Box<[(Port, Option<u16>)]>,
    pub(crate) internal_policy: Policy,
    pub(crate) external_policy: Policy,
    pub(crate) health_check_port: Option<u16>,
    pub(crate) affinity_seconds: Option<u32>,
    pub(crate) balancing: Balancing,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Endpoint {
    pub(crate) ip: IpAddr,
    pub(crate) ready: bool,
    pub(crate) serving: bool,
    pub(crate) terminating: bool,
    pub(crate) node: Option<Box<str>>,
    pub(crate) for_nodes: Box<[Box<str>]>,
    pub(crate) for_zones: Box<[Box<str>]>,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Slice {
    pub(crate) service: Name,
    pub(crate) ports: Box<[Port]>,
    pub(crate) endpoints: Box<[Endpoint]>,
    /// When the pod or service changed that made the slice change.
    pub(crate) triggered: Option<Timestamp>,
}

#[derive(Debug, PartialEq)]
pub(crate) struct HostPort {
    /// `None` for every address of the backend's family.
    pub(crate) ip: Option<IpAddr>,
    pub(crate) port: u16,
    pub(crate) protocol: Protocol,
    pub(crate) backend: Backend,
}

/// A pod of this node that has host ports.
#[derive(Debug, PartialEq)]
pub(crate) struct Pod {
    pub(crate) created: Option<Timestamp>,
    pub(crate) host_ports: Vec<HostPort>,
}

fn entry<'a>(map: &'a Option<BTreeMap<String, String>>, key: &str) -> Option<&'a str> {
    map.as_ref()?.get(key).map(String::as_str)
}

fn given(text: &Option<String>) -> Option<&str> {
    text.as_deref().filter(|text| !text.is_empty())
}

/// Whether the node could dial it for somebody else.
fn unicast(text: &str) -> Result<IpAddr> {
    let ip: IpAddr = text.parse().ok().with_context(|| format!("{text:?} is not an IP address"))?;
    let ip = ip.to_canonical();
    ensure!(!(ip.is_unspecified() || ip.is_loopback() || ip.is_multicast()), "{ip} is not the address of a host");
    Ok(ip)
}

fn port_number(number: i32) -> Result<u16> {
    u16::try_from(number).ok().filter(|number| *number > 0).with_context(|| format!("{number} is not a port"))
}

fn optional_port(number: Option<i32>) -> Result<Option<u16>> {
    number.filter(|number| *number != 0).map(port_number).transpose()
}

fn protocol(name: &Option<String>) -> Result<Protocol> {
    let name = given(name).unwrap_or("TCP");
    Protocol::from_name(name).with_context(|| format!("{name:?} is not a protocol"))
}

impl Port {
    fn parse(name: &Option<String>, protocol_name: &Option<String>, number: i32) -> Result<Self> {
        let name = name.as_deref().unwrap_or_default().into();
        Ok(Self { name, protocol: protocol(protocol_name)?, number: port_number(number)? })
    }
}

impl Policy {
    fn parse(name: &Option<String>) -> Self {
        if given(name) == Some("Local") { Self::Local } else { Self::Cluster }
    }
}

impl Service {
    /// `None` for a service that is not this proxy's to carry.
    pub(crate) fn parse(service: &core::Service) -> Result<Option<Self>> {
        let (metadata, Some(spec)) = (&service.metadata, &service.spec) else { return Ok(None) };
        let cluster_ips =
            spec.cluster_ips.as_deref().filter(|ips| !ips.is_empty()).unwrap_or(spec.cluster_ip.as_slice());
        let is_headless = cluster_ips.first().is_none_or(|ip| ip.is_empty() || ip == "None");
        if is_headless
            || given(&spec.type_) == Some("ExternalName")
            || entry(&metadata.labels, PROXY_NAME_LABEL).is_some()
        {
            return Ok(None);
        }
        let port = |port: &core::ServicePort| {
            Ok((Port::parse(&port.name, &port.protocol, port.port)?, optional_port(port.node_port)?))
        };
        Ok(Some(Self {
            uid: metadata.uid.as_deref().map(Into::into),
            created: metadata.creation_timestamp.as_ref().map(|time| time.0),
            cluster_ips: cluster_ips.iter().map(|ip| unicast(ip)).collect::<Result<_>>()?,
            external_ips: spec.external_ips.iter().flatten().map(|ip| unicast(ip)).collect::<Result<_>>()?,
            load_balancer_ips: load_balancer_ips(service)?,
            source_ranges: source_ranges(metadata, spec)?,
            ports: spec.ports.iter().flatten().map(port).collect::<Result<_>>()?,
            internal_policy: Policy::parse(&spec.internal_traffic_policy),
            external_policy: Policy::parse(&spec.external_traffic_policy),
            health_check_port: optional_port(spec.health_check_node_port)?,
            affinity_seconds: affinity_seconds(spec)?,
            balancing: match entry(&metadata.annotations, BALANCING_ANNOTATION) {
                None | Some("random") => Balancing::Random,
                Some("maglev") => Balancing::Maglev,
                Some("least-connections") => Balancing::LeastConnections,
                Some(other) => bail!("{BALANCING_ANNOTATION} is {other:?}, not random, maglev or least-connections"),
            },
        }))
    }
}

/// A load balancer in `Proxy` mode must see all of its traffic, so its address is not ours to take.
fn load_balancer_ips(service: &core::Service) -> Result<Box<[IpAddr]>> {
    let ingress = service.status.as_ref().and_then(|status| status.load_balancer.as_ref()?.ingress.as_ref());
    let ours = ingress.into_iter().flatten().filter(|ingress| given(&ingress.ip_mode) != Some("Proxy"));
    ours.filter_map(|ingress| given(&ingress.ip)).map(unicast).collect()
}

fn source_ranges(metadata: &ObjectMeta, spec: &core::ServiceSpec) -> Result<Box<[IpNet]>> {
    let mut ranges: Vec<_> = spec.load_balancer_source_ranges.iter().flatten().map(String::as_str).collect();
    if ranges.is_empty() {
        ranges.extend(
            entry(&metadata.annotations, SOURCE_RANGES_ANNOTATION).into_iter().flat_map(|list| list.split(',')),
        );
    }
    let parse = |range: &str| range.parse().ok().with_context(|| format!("the source range {range:?} is not a CIDR"));
    ranges.into_iter().map(str::trim).filter(|range| !range.is_empty()).map(parse).collect()
}

fn affinity_seconds(spec: &core::ServiceSpec) -> Result<Option<u32>> {
    if given(&spec.session_affinity) != Some("ClientIP") {
        return Ok(None);
    }
    let seconds = spec.session_affinity_config.as_ref().and_then(|config| config.client_ip.as_ref()?.timeout_seconds);
    let seconds = seconds.unwrap_or(DEFAULT_AFFINITY_SECONDS);
    ensure!(seconds > 0, "an affinity of {seconds} seconds is too short");
    Ok(Some(seconds.unsigned_abs()))
}

impl Slice {
    /// `None` for a slice of no service, or of names instead of addresses.
    pub(crate) fn parse(slice: &discovery::EndpointSlice) -> Result<Option<Self>> {
        let service = entry(&slice.metadata.labels, SERVICE_NAME_LABEL);
        let (Some(service), "IPv4" | "IPv6") = (service, slice.address_type.as_str()) else { return Ok(None) };
        let numbered = slice.ports.iter().flatten().filter_map(|port| Some((port, port.port?)));
        let endpoint = |endpoint| Endpoint::parse(endpoint, &slice.address_type);
        Ok(Some(Self {
            service: Name { name: service.into(), ..Name::of(&slice.metadata) },
            ports: numbered
                .map(|(port, number)| Port::parse(&port.name, &port.protocol, number))
                .collect::<Result<_>>()?,
            endpoints: slice.endpoints.iter().map(endpoint).collect::<Result<_>>()?,
            triggered: entry(&slice.metadata.annotations, TRIGGER_TIME_ANNOTATION).and_then(|time| time.parse().ok()),
        }))
    }
}

impl Endpoint {
    fn parse(endpoint: &discovery::Endpoint, address_type: &str) -> Result<Self> {
        // Any further addresses are the same endpoint's.
        let ip = unicast(endpoint.addresses.first().context("an endpoint has no address")?)?;
        ensure!(ip.is_ipv4() == (address_type == "IPv4"), "{ip} is not an {address_type} address");
        let conditions = endpoint.conditions.clone().unwrap_or_default();
        let hints = endpoint.hints.iter();
        Ok(Self {
            ip,
            ready: conditions.ready.unwrap_or(true),
            serving: conditions.serving.unwrap_or(true),
            terminating: conditions.terminating.unwrap_or(false),
            node: given(&endpoint.node_name).map(Into::into),
            for_nodes: hints
                .clone()
                .flat_map(|hints| hints.for_nodes.iter().flatten())
                .map(|n| (&*n.name).into())
                .collect(),
            for_zones: hints
                .flat_map(|hints| hints.for_zones.iter().flatten())
                .map(|zone| (&*zone.name).into())
                .collect(),
        })
    }
}

impl Pod {
    /// `None` unless the pod has host ports that need translating now.
    pub(crate) fn parse(pod: &core::Pod) -> Result<Option<Self>> {
        let (Some(spec), Some(status)) = (&pod.spec, &pod.status) else { return Ok(None) };
        if spec.host_network == Some(true) || keelson_conventions::is_terminal(pod) {
            return Ok(None);
        }
        let mut pod_ips: Vec<_> = status.pod_ips.iter().flatten().map(|entry| entry.ip.as_str()).collect();
        pod_ips.extend(given(&status.pod_ip).filter(|_| pod_ips.is_empty()));
        let sidecars = spec.init_containers.iter().flatten().filter(|init| keelson_conventions::is_sidecar(init));
        let mut host_ports = Vec::new();
        for wanted in spec.containers.iter().chain(sidecars).flat_map(|container| container.ports.iter().flatten()) {
            let Some(port) = optional_port(wanted.host_port)? else { continue };
            let parse = |ip: &str| ip.parse().ok().with_context(|| format!("the host IP {ip:?} is not an IP address"));
            let ip: Option<IpAddr> = given(&wanted.host_ip).map(parse).transpose()?;
            for pod_ip in &pod_ips {
                let backend = Backend { ip: unicast(pod_ip)?, port: port_number(wanted.container_port)? };
                if ip.is_none_or(|ip| ip.is_ipv4() == backend.ip.is_ipv4()) {
                    let (ip, protocol) = (ip.filter(|ip| !ip.is_unspecified()), protocol(&wanted.protocol)?);
                    host_ports.push(HostPort { ip, port, protocol, backend });
                }
            }
        }
        let created = pod.metadata.creation_timestamp.as_ref().map(|time| time.0);
        Ok((!host_ports.is_empty()).then_some(Self { created, host_ports }))
    }
}
