//! From a Service's port, as an Ingress names it, to the endpoints behind it.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, SocketAddr};

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::api::networking::v1::IngressBackend;
use keelson_client::{Name, Update};
use kube::ResourceExt;

pub(crate) const SERVICE_LABEL: &str = "kubernetes.io/service-name";

/// Where an Ingress sends requests.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Backend {
    pub(crate) service: Name,
    port: PortChoice,
}

#[derive(Clone, Debug, PartialEq)]
enum PortChoice {
    Number(i32),
    Named(String),
}

impl Backend {
    /// `None` for a backend that is not a Service.
    pub(crate) fn parse(namespace: &str, backend: &IngressBackend) -> Option<Self> {
        let service = backend.service.as_ref()?;
        let port = service.port.as_ref()?;
        let named = port.name.clone().filter(|name| !name.is_empty()).map(PortChoice::Named);
        Some(Self {
            service: Name::new(namespace, &service.name),
            port: named.or(port.number.map(PortChoice::Number))?,
        })
    }
}

impl fmt::Display for PortChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => write!(f, "{number}"),
            Self::Named(name) => f.write_str(name),
        }
    }
}

#[derive(Debug, PartialEq)]
pub(crate) enum Service {
    /// Following it would let whoever may write an Ingress reach anything that this host can.
    ExternalName,
    Ports(Vec<Port>),
}

#[derive(Debug, PartialEq)]
pub(crate) struct Port {
    name: String,
    number: i32,
    speaks_http2: bool,
}

impl Service {
    pub(crate) fn parse(service: core::Service) -> Option<Self> {
        let spec = service.spec?;
        if spec.type_.as_deref() == Some("ExternalName") {
            return Some(Self::ExternalName);
        }
        let tcp = spec.ports.into_iter().flatten().filter(|port| port.protocol.as_deref().is_none_or(|it| it == "TCP"));
        let port = |port: core::ServicePort| Port {
            speaks_http2: port.app_protocol.as_deref() == Some("kubernetes.io/h2c"),
            name: port.name.unwrap_or_default(),
            number: port.port,
        };
        Some(Self::Ports(tcp.map(port).collect()))
    }
}

pub(crate) struct Slice {
    service: Name,
    ports: Vec<(String, u16)>,
    endpoints: Vec<(Preference, IpAddr)>,
}

/// Only the endpoints that come first by this order are used. A pod of both families is in two slices, and counts once.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Preference {
    is_terminating: bool,
    is_ipv6: bool,
}

impl Slice {
    pub(crate) fn parse(slice: EndpointSlice) -> Option<Self> {
        let service = Name::new(&slice.namespace()?, slice.labels().get(SERVICE_LABEL)?);
        let ports = slice.ports.into_iter().flatten();
        let ports = ports.filter_map(|port| Some((port.name.unwrap_or_default(), port.port?.try_into().ok()?)));
        let endpoints = slice.endpoints.into_iter().filter_map(|endpoint| {
            let address = endpoint.addresses.first()?.parse::<IpAddr>().ok()?.to_canonical();
            let state = endpoint.conditions.unwrap_or_default();
            let is_ready = state.ready != Some(false);
            let is_usable = is_ready || state.serving == Some(true) && state.terminating == Some(true);
            let preference = Preference { is_terminating: !is_ready, is_ipv6: address.is_ipv6() };
            is_usable.then_some((preference, address))
        });
        Some(Self { service, ports: ports.collect(), endpoints: endpoints.collect() })
    }
}

/// The endpoints that may take a request.
pub(crate) struct Endpoints {
    pub(crate) addresses: Vec<SocketAddr>,
    pub(crate) speak_http2: bool,
}

#[derive(Default)]
pub(crate) struct Backends {
    pub(crate) services: BTreeMap<Name, Service>,
    /// By service, then by their own names.
    slices: BTreeMap<Name, BTreeMap<Box<str>, Slice>>,
    service_of_slice: BTreeMap<Name, Name>,
}

impl Backends {
    pub(crate) fn update_slices(&mut self, update: Update<Slice>) {
        match update {
            Update::One(name, slice) => self.set_slice(name, slice),
            Update::All(all) => {
                (self.slices, self.service_of_slice) = Default::default();
                all.into_iter().for_each(|(name, slice)| self.set_slice(name, Some(slice)));
            }
        }
    }

    fn set_slice(&mut self, name: Name, slice: Option<Slice>) {
        if let Some(service) = self.service_of_slice.remove(&name)
            && let Some(siblings) = self.slices.get_mut(&service)
        {
            siblings.remove(&name.name);
            if siblings.is_empty() {
                self.slices.remove(&service);
            }
        }
        let Some(slice) = slice else { return };
        self.service_of_slice.insert(name.clone(), slice.service.clone());
        self.slices.entry(slice.service.clone()).or_default().insert(name.name, slice);
    }

    /// The port that `backend` names, or what is wrong with it.
    pub(crate) fn port(&self, Backend { service, port: choice }: &Backend) -> Result<&Port, String> {
        let is_chosen = |port: &&Port| match choice {
            PortChoice::Number(number) => port.number == *number,
            PortChoice::Named(name) => port.name == *name,
        };
        match self.services.get(service) {
            None => Err(format!("there is no Service {service}")),
            Some(Service::ExternalName) => Err(format!("{service} is an ExternalName Service, which is not supported")),
            Some(Service::Ports(ports)) => {
                ports.iter().find(is_chosen).ok_or_else(|| format!("the Service {service} has no TCP port {choice}"))
            }
        }
    }

    /// `None` if there is not one.
    pub(crate) fn endpoints(&self, backend: &Backend) -> Option<Endpoints> {
        let port = self.port(backend).ok()?;
        let slices = self.slices.get(&backend.service)?.values();
        let slices = slices.filter_map(|slice| Some((slice, slice.ports.iter().find(|it| it.0 == port.name)?.1)));
        let all = slices.flat_map(|(slice, number)| {
            slice.endpoints.iter().map(move |&(preference, address)| (preference, SocketAddr::new(address, number)))
        });
        let best = all.clone().map(|(preference, _)| preference).min()?;
        let addresses = all.filter(|(preference, _)| *preference == best).map(|(_, address)| address).collect();
        Some(Endpoints { addresses, speak_http2: port.speaks_http2 })
    }
}
