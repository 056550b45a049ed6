//! What the controllers and the nodes tell each other through the API.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::Service;

/// True on a Service whose addresses are from the pool. It is in the status, which the Service's author cannot write.
pub const CONDITION: &str = "keelson.dev/AddressAssigned";
/// The annotation that names the node which answers for a Service's addresses.
pub const ANNOUNCER: &str = "keelson.dev/announced-by";
/// Where a node that is able to announce renews a Lease of its own name. Nodes may write any Lease here, which in the
/// other system namespaces would let them stop a controller or speak for a kubelet.
pub const LEASE_NAMESPACE: &str = "kube-public";

/// The addresses in a Service's status, whoever wrote them.
pub fn addresses(service: &Service) -> impl Iterator<Item = IpAddr> {
    let entries = service.status.as_ref().and_then(|status| status.load_balancer.as_ref()?.ingress.as_ref());
    entries.into_iter().flatten().filter_map(|entry| entry.ip.as_ref()?.parse().ok())
}

/// Whether a Service has addresses from the pool.
pub fn is_assigned(service: &Service) -> bool {
    let mut conditions = service.status.iter().flat_map(|status| &status.conditions).flatten();
    conditions.any(|it| it.type_ == CONDITION && it.status == "True") && addresses(service).next().is_some()
}

/// The node that is to answer for a Service's addresses.
pub fn announcer(service: &Service) -> Option<&str> {
    service.metadata.annotations.as_ref()?.get(ANNOUNCER).map(String::as_str)
}
