//! What policies need to know of a pod.

use std::collections::BTreeMap;
use std::net::IpAddr;

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use keelson_client::Name;
use keelson_conventions::{is_sidecar, is_terminal};
use keelson_dataplane::Protocol;

pub(crate) type Labels = BTreeMap<String, String>;

pub(crate) const DNS_PORT: u16 = 53;

pub(crate) fn in_namespace<'a, T>(
    objects: &'a BTreeMap<Name, T>,
    namespace: &'a str,
) -> impl Iterator<Item = (&'a Name, &'a T)> {
    let first = Name::new(namespace, "");
    objects.range(first..).take_while(move |(name, _)| *name.namespace == *namespace)
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Pod {
    pub(crate) labels: Labels,
    pub(crate) ips: Vec<IpAddr>,
    pub(crate) node: Box<str>,
    pub(crate) named_ports: Vec<(Box<str>, Protocol, u16)>,
    /// Of two pods that claim one address, the younger has it.
    pub(crate) created: Option<Time>,
}

impl Pod {
    /// `None` for a pod that has no address of its own: not yet, no longer, or because it uses the node's.
    pub(crate) fn parse(pod: &core::Pod) -> Option<Self> {
        let (spec, status) = (pod.spec.as_ref()?, pod.status.as_ref()?);
        let listed = status.pod_ips.iter().flatten().map(|entry| &entry.ip).chain(&status.pod_ip);
        let mut ips: Vec<IpAddr> = listed.filter_map(|ip| ip.parse().ok()).collect();
        ips.sort_unstable();
        ips.dedup();
        if ips.is_empty() || spec.host_network == Some(true) || is_terminal(pod) {
            return None;
        }
        let containers =
            spec.containers.iter().chain(spec.init_containers.iter().flatten().filter(|it| is_sidecar(it)));
        let named = |port: &core::ContainerPort| {
            let protocol = Protocol::from_name(port.protocol.as_deref().unwrap_or("TCP"))?;
            Some((port.name.as_deref()?.into(), protocol, port.container_port.try_into().ok()?))
        };
        Some(Self {
            labels: pod.metadata.labels.clone().unwrap_or_default(),
            ips,
            node: spec.node_name.as_deref().unwrap_or_default().into(),
            named_ports: containers.flat_map(|container| container.ports.iter().flatten()).filter_map(named).collect(),
            created: pod.metadata.creation_timestamp.clone(),
        })
    }

    /// The pod that policies expect to serve DNS, with the labels and port names that it has on most clusters.
    pub(crate) fn dns_stand_in(ips: Vec<IpAddr>) -> (Name, Self) {
        let pod = Self {
            labels: [("k8s-app".into(), "kube-dns".into())].into(),
            ips,
            named_ports: vec![("dns".into(), Protocol::Udp, DNS_PORT), ("dns-tcp".into(), Protocol::Tcp, DNS_PORT)],
            ..Self::default()
        };
        (Name::new("kube-system", "kube-dns"), pod)
    }

    pub(crate) fn ports_named(&self, name: &str, protocol: Protocol) -> impl Iterator<Item = u16> {
        self.named_ports.iter().filter(move |port| (&*port.0, port.1) == (name, protocol)).map(|port| port.2)
    }
}
