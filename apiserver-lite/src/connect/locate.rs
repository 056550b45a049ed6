//! Where a connection goes, from the stored pods, nodes and endpoints.

use std::net::IpAddr;

use keelson_resources::FieldError;
use serde_json::Value;

use super::{
    Kind,
    tunnel::{Destination, Transport},
};
use crate::{
    http::query::Query,
    json::Json,
    rest::Call,
    server::Server,
    status::{Result, Status, violation},
    store::Store,
};

pub(crate) const SLICES: &str = "endpointslices.discovery.k8s.io";
const KUBELET_PORT: u16 = 10250;

/// The path and query under which a kubelet serves the request. Only known parameters are passed on.
pub(super) fn kubelet_path(kind: Kind, pod: &Value, query: &Query) -> Result<String> {
    let mut passed = form_urlencoded::Serializer::new(String::new());
    let of_pod = |route: &str| format!("/{route}/{}/{}", pod.namespace(), pod.name());
    let path = match kind {
        Kind::Log => {
            check_log_options(pod.name(), query)?;
            for name in ["follow", "previous", "timestamps"].into_iter().filter(|name| query.is_on(name)) {
                passed.append_pair(name, "true");
            }
            for name in ["sinceSeconds", "sinceTime", "tailLines", "limitBytes"] {
                passed.extend_pairs(query.get(name).map(|value| (name, value)));
            }
            format!("{}/{}", of_pod("containerLogs"), container(pod, query)?)
        }
        Kind::Exec | Kind::Attach => {
            passed.extend_pairs(query.all("command").filter(|_| kind == Kind::Exec).map(|word| ("command", word)));
            let streams = [("stdin", "input"), ("stdout", "output"), ("stderr", "error"), ("tty", "tty")];
            passed.extend_pairs(
                streams.into_iter().filter(|(ours, _)| query.is_on(ours)).map(|(_, theirs)| (theirs, "1")),
            );
            format!("{}/{}", of_pod(if kind == Kind::Exec { "exec" } else { "attach" }), container(pod, query)?)
        }
        Kind::PortForward | Kind::Proxy => {
            passed.extend_pairs(query.all("ports").map(|ports| ("port", ports)));
            of_pod("portForward")
        }
    };
    Ok(format!("{path}?{}", passed.finish()))
}

fn check_log_options(pod: &str, query: &Query) -> Result<()> {
    let mut errors = Vec::new();
    for (name, least) in [("tailLines", 0), ("limitBytes", 1), ("sinceSeconds", 1)] {
        if let Some(value) = query.number::<i64>(name)?.filter(|value| *value < least) {
            errors.push(FieldError::invalid(name, value, format!("must be greater than or equal to {least}")));
        }
    }
    if query.number::<jiff::Timestamp>("sinceTime")?.is_some() && query.get("sinceSeconds").is_some() {
        errors
            .push(FieldError::forbidden("sinceTime", "at most one of `sinceTime` or `sinceSeconds` may be specified"));
    }
    if errors.is_empty() {
        return Ok(());
    }
    Err(Status::invalid("", "PodLogOptions", pod, errors.into_iter().map(violation).collect()))
}

/// The container that the query names, or the pod's only one.
fn container<'a>(pod: &'a Value, query: &'a Query) -> Result<&'a str> {
    let lists = ["initContainers", "containers", "ephemeralContainers"];
    let names: Vec<_> =
        lists.iter().flat_map(|list| pod["spec"][list].items()).map(|container| container["name"].text()).collect();
    match (query.get("container"), pod["spec"]["containers"].items()) {
        (Some(name), _) if names.contains(&name) => Ok(name),
        (Some(name), _) => Err(Status::bad_request(format!("container {name} is not valid for pod {}", pod.name()))),
        (None, [only]) => Ok(only["name"].text()),
        (None, _) => {
            let (pod, names) = (pod.name(), names.join(" "));
            Err(Status::bad_request(format!(
                "a container name must be specified for pod {pod}, choose one of: [{names}]"
            )))
        }
    }
}

/// `None` for a pod that has no node.
pub(super) fn kubelet_of(server: &Server, pod: &Value) -> Result<Option<Destination>> {
    pod["spec"]["nodeName"].as_str().map(|node| kubelet(server, node)).transpose()
}

pub(super) fn kubelet(server: &Server, name: &str) -> Result<Destination> {
    let node = server.find("nodes", "", name)?.value();
    let address = |kind: &str| node["status"]["addresses"].items().iter().find(|address| address["type"] == kind);
    let address = ["InternalIP", "ExternalIP", "InternalDNS", "Hostname", "ExternalDNS"].into_iter().find_map(address);
    let host = address.ok_or_else(|| Status::internal(format!("node {name} reports no address")))?["address"].text();
    let port = port(&node["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"]).unwrap_or(KUBELET_PORT);
    Ok(Destination { host: host.to_owned(), port, transport: Transport::Kubelet })
}

fn port(value: &Value) -> Option<u16> {
    u16::try_from(value.as_u64()?).ok().filter(|port| *port != 0)
}

/// Follows a name of the form `[scheme:]name[:port]`.
pub(super) fn proxied(call: &Call) -> Result<Destination> {
    let invalid = || Status::bad_request(format!("invalid {} request {:?}", call.resource().singular, call.name));
    let (transport, name, wanted) = match *call.name.split(':').collect::<Vec<_>>() {
        [name] => (Transport::Plain, name, ""),
        [name, port] | ["" | "http", name, port] => (Transport::Plain, name, port),
        ["https", name, port] => (Transport::Unverified, name, port),
        _ => return Err(invalid()),
    };
    let number = || (!wanted.is_empty()).then(|| wanted.parse::<u16>().map_err(|_| invalid())).transpose();
    let (host, port) = match call.kind.collection() {
        "nodes" => {
            let kubelet = kubelet(&call.server, name)?;
            match number()?.filter(|port| *port != kubelet.port) {
                Some(port) => (kubelet.host, port),
                None => return Ok(kubelet),
            }
        }
        "pods" => {
            let pod = call.server.find("pods", &call.namespace, name)?.value();
            let ports = pod["spec"]["containers"].items().iter().flat_map(|container| container["ports"].items());
            let declared = ports.into_iter().find_map(|entry| port(&entry["containerPort"]));
            let standard = if transport == Transport::Plain { 80 } else { 443 };
            (pod["status"]["podIP"].text().to_owned(), number()?.or(declared).unwrap_or(standard))
        }
        _ => pod_behind(call, name, wanted)?,
    };
    if !host.parse().is_ok_and(is_routable) {
        return Err(Status::bad_request("address not allowed"));
    }
    Ok(Destination { host, port, transport })
}

/// An address that is only meaningful on this machine or its link must not be reachable through the proxy.
fn is_routable(address: IpAddr) -> bool {
    let local = match address.to_canonical() {
        IpAddr::V4(address) => {
            address.is_loopback() || address.is_link_local() || address.is_broadcast() || address.octets()[0] == 0
        }
        IpAddr::V6(address) => address.is_loopback() || address.is_unicast_link_local() || address.is_unspecified(),
    };
    !local && !address.to_canonical().is_multicast()
}

/// A ready pod behind a service's port, which is given by name or number.
fn pod_behind(call: &Call, service: &str, wanted: &str) -> Result<(String, u16)> {
    let (store, namespace) = (&call.server.store, call.namespace.as_str());
    // Whoever may write endpoints must not gain the server's view of the network, so only a pod's address counts.
    let is_its_pods = |endpoint: &Value| {
        let pod = store.get("pods", namespace, endpoint["targetRef"]["name"].text()).map(|pod| pod.value());
        pod.is_some_and(|pod| {
            pod["status"]["podIPs"].items().iter().any(|entry| entry["ip"] == endpoint["addresses"][0])
        })
    };
    let service = call.server.find("services", namespace, service)?.value();
    endpoint(store, &service, wanted, &is_its_pods).map_err(|why| match why {
        Unreachable::Endpoints(_) => Status::unavailable(Unreachable::Endpoints(call.name.clone())),
        other => Status::unavailable(other),
    })
}

/// Why a service that extends the API cannot be reached.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Unreachable {
    #[error("service {0:?} not found")]
    Service(String),
    #[error("no service port {1} found for service {0:?}")]
    Port(String, u16),
    #[error("no endpoints available for service {0:?}")]
    Endpoints(String),
}

impl Unreachable {
    /// As an APIService's condition gives it.
    pub(crate) fn reason(&self) -> &'static str {
        match self {
            Self::Service(_) => "ServiceNotFound",
            Self::Port(..) => "ServicePortError",
            Self::Endpoints(_) => "MissingEndpoints",
        }
    }
}

/// The host and port at which such a service is reached. Any endpoint will do, because it must show a certificate for
/// the service's name.
pub(crate) fn backend(store: &Store, namespace: &str, name: &str, port: u16) -> Result<String, Unreachable> {
    let service = store.get("services", namespace, name).ok_or_else(|| Unreachable::Service(name.into()))?.value();
    let (host, port) = match &service["spec"] {
        spec if spec["type"] == "ExternalName" => (spec["externalName"].text().to_owned(), port),
        _ => endpoint(store, &service, &port.to_string(), &|_| true)?,
    };
    Ok(Destination { host, port, transport: Transport::Plain }.authority())
}

fn endpoint(
    store: &Store,
    service: &Value,
    wanted: &str,
    accept: &dyn Fn(&Value) -> bool,
) -> Result<(String, u16), Unreachable> {
    let (ports, namespace, service) = (service["spec"]["ports"].items(), service.namespace(), service.name());
    let name = match wanted.parse::<u16>() {
        Ok(number) => {
            let entry = ports.iter().find(|entry| entry["port"] == number);
            entry.ok_or_else(|| Unreachable::Port(service.into(), number))?["name"].text()
        }
        Err(_) => wanted,
    };
    let mut candidates = Vec::new();
    for slice in store.snapshot(SLICES).iter(namespace).filter(|slice| slice.mentions(service)) {
        let slice = slice.value();
        let ours = slice["metadata"]["labels"]["kubernetes.io/service-name"] == service;
        let entry = slice["ports"].items().iter().find(|entry| ours && entry["name"].text() == name);
        let Some(port) = entry.and_then(|entry| port(&entry["port"])) else { continue };
        for endpoint in slice["endpoints"].items().iter().filter(|endpoint| endpoint["conditions"]["ready"] != false) {
            candidates.extend(accept(endpoint).then(|| (endpoint["addresses"][0].text().to_owned(), port)));
        }
    }
    fastrand::choice(candidates).ok_or_else(|| Unreachable::Endpoints(service.into()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn path(kind: Kind, containers: &[&str], query: &str) -> String {
        let containers: Value = containers.iter().map(|name| json!({"name": name})).collect();
        let pod = json!({"metadata": {"namespace": "ns", "name": "p"}, "spec": {"containers": containers}});
        kubelet_path(kind, &pod, &Query::parse(query)).unwrap_or_else(|status| status.to_string())
    }

    #[test]
    fn a_command_keeps_its_words_and_streams_take_the_kubelets_names() {
        let query = "command=sh&command=a%26tty%3D1&stdin=true&stdout=True&stderr=false&other=1";
        assert_eq!(path(Kind::Exec, &["c"], query), "/exec/ns/p/c?command=sh&command=a%26tty%3D1&input=1&output=1");
    }

    #[test]
    fn the_container_must_be_clear_and_the_pods_own() {
        assert!(path(Kind::Log, &["a", "b"], "").ends_with("choose one of: [a b]"));
        assert!(path(Kind::Log, &["a"], "container=../../x").contains("is not valid for pod p"));
        assert_eq!(path(Kind::Log, &["a", "b"], "container=b&tailLines=0"), "/containerLogs/ns/p/b?tailLines=0");
    }

    #[test]
    fn local_addresses_are_not_proxied_to_in_any_spelling() {
        for address in ["127.0.0.2", "::1", "::ffff:127.0.0.1", "169.254.0.9", "fe80::1", "0.0.0.0", "224.0.0.1"] {
            assert!(!is_routable(address.parse().unwrap()), "{address}");
        }
        assert!(is_routable("10.244.0.2".parse().unwrap()));
    }
}
