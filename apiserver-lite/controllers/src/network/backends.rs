//! The pods behind a Service, as both EndpointSlices and Endpoints see them.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::{ObjectReference, Pod, Service, ServicePort, ServiceSpec};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use keelson_conventions::{is_ready, is_sidecar, is_terminal};

use crate::observe::{Change, Key, Object, World};

pub(super) const HEADLESS_LABEL: &str = "service.kubernetes.io/headless";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Family {
    V4,
    V6,
}

impl Family {
    pub(super) fn of(address: &str) -> Option<Self> {
        Some(if address.parse::<IpAddr>().ok()?.is_ipv4() { Self::V4 } else { Self::V6 })
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::V4 => "IPv4",
            Self::V6 => "IPv6",
        }
    }
}

/// One port of a Service, as one backend serves it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Port {
    pub name: String,
    pub number: i32,
    pub protocol: String,
    pub app_protocol: Option<String>,
}

/// A Service that chooses its backends by label, and the pods that it matches.
pub(super) struct Backends<'a> {
    pub spec: &'a ServiceSpec,
    name: &'a str,
    pods: Vec<&'a Pod>,
}

/// Wakes the Services of a pod that changed in a way that endpoints show.
pub(super) fn wake_services(change: &Change, world: &World, keys: &mut Vec<Key>) {
    let Some(changed) = change.of::<Pod>() else { return };
    let shown = |pod| (is_ready(pod), is_terminal(pod), addresses(pod), pod.is_deleting(), &pod.metadata.labels);
    if changed.alters(shown) {
        let addressed = changed.sides().filter(|pod| !addresses(pod).is_empty());
        keys.extend(addressed.flat_map(|pod| world.selecting::<Service>(pod)).map(Object::key));
    }
}

fn addresses(pod: &Pod) -> Vec<&str> {
    let Some(status) = &pod.status else { return Vec::new() };
    status.pod_ips.iter().flatten().map(|entry| entry.ip.as_str()).chain(status.pod_ip.as_deref()).collect()
}

pub(super) fn is_headless(spec: &ServiceSpec) -> bool {
    spec.cluster_ip.as_deref() == Some("None")
}

pub(super) fn target(pod: &Pod) -> ObjectReference {
    ObjectReference { api_version: None, resource_version: None, ..pod.reference() }
}

impl<'a> Backends<'a> {
    pub(super) fn of(service: &'a Service, world: &'a World) -> Option<Self> {
        let spec = service.spec.as_ref().filter(|spec| spec.type_.as_deref() != Some("ExternalName"))?;
        let mut pods = world.select::<Pod>(service.namespace(), &(service as &dyn Object).selector()?);
        pods.retain(|pod| !is_terminal(pod));
        Some(Self { spec, name: service.name(), pods })
    }

    /// The Service's address families, the primary one first.
    pub(super) fn families(&self) -> Vec<Family> {
        let named = |name: &String| [Family::V4, Family::V6].into_iter().find(|family| family.name() == name);
        let families: Vec<_> = self.spec.ip_families.iter().flatten().filter_map(named).collect();
        if families.is_empty() { vec![Family::V4] } else { families }
    }

    /// The pods that have an address of this family, with it.
    pub(super) fn addressed(&self, family: Family) -> impl Iterator<Item = (&'a Pod, &'a str)> {
        let address = move |pod| addresses(pod).into_iter().find(|address| Family::of(address) == Some(family));
        self.pods.iter().filter_map(move |pod| Some((*pod, address(pod)?)))
    }

    pub(super) fn publishes_unready(&self) -> bool {
        self.spec.publish_not_ready_addresses == Some(true)
    }

    /// A pod has a name under this Service only if it names the Service as its subdomain.
    pub(super) fn hostname(&self, pod: &Pod) -> Option<String> {
        pod.spec.as_ref().filter(|spec| spec.subdomain.as_deref() == Some(self.name))?.hostname.clone()
    }

    /// The Service's ports that `pod` serves. A named target may mean a different number in each pod.
    pub(super) fn ports(&self, pod: &Pod) -> Vec<Port> {
        self.spec.ports.iter().flatten().filter_map(|port| resolve(port, pod)).collect()
    }
}

fn resolve(port: &ServicePort, pod: &Pod) -> Option<Port> {
    let protocol = port.protocol.as_deref().unwrap_or("TCP");
    let number = match &port.target_port {
        None => port.port,
        Some(IntOrString::Int(number)) => *number,
        Some(IntOrString::String(name)) => {
            let spec = pod.spec.as_ref()?;
            let sidecars = spec.init_containers.iter().flatten().filter(|container| is_sidecar(container));
            let mut offered = spec.containers.iter().chain(sidecars).flat_map(|container| &container.ports).flatten();
            offered
                .find(|it| it.name.as_ref() == Some(name) && it.protocol.as_deref().unwrap_or("TCP") == protocol)?
                .container_port
        }
    };
    let name = port.name.clone().unwrap_or_default();
    Some(Port { name, number, protocol: protocol.into(), app_protocol: port.app_protocol.clone() })
}
