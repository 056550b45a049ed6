//! What an external cloud controller takes over from the kubelet: the node's addresses, and its readiness for pods.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::{Node, NodeAddress, Taint};

/// Tells the controller which of the machine's addresses the administrator chose.
pub(super) const PROVIDED_IP: &str = "alpha.kubernetes.io/provided-node-ip";

#[derive(Clone, Debug, Default)]
pub(crate) enum Cloud {
    #[default]
    None,
    External {
        /// From `--node-ip`.
        provided_ips: Vec<IpAddr>,
    },
}

impl Cloud {
    /// Keeps pods off a new node until the controller has seen to it.
    pub(super) fn taint(&self) -> Option<Taint> {
        matches!(self, Self::External { .. }).then(|| Taint {
            key: "node.cloudprovider.kubernetes.io/uninitialized".into(),
            value: Some("true".into()),
            effect: "NoSchedule".into(),
            time_added: None,
        })
    }

    /// The value of [`PROVIDED_IP`].
    pub(super) fn annotation(&self) -> Option<String> {
        let Self::External { provided_ips } = self else { return None };
        Some(provided_ips.iter().map(IpAddr::to_string).collect::<Vec<_>>().join(",")).filter(|ips| !ips.is_empty())
    }

    /// The addresses for the Node's status. Under a controller, the kubelet only ever fills an empty list.
    pub(super) fn addresses(&self, stored: &[NodeAddress], name: &str, own: &[IpAddr]) -> Vec<NodeAddress> {
        let ips = match self {
            // A hollow node, whose name must not be looked up either.
            Self::None if own.is_empty() => return Vec::new(),
            Self::None => own,
            Self::External { provided_ips } if stored.is_empty() => provided_ips,
            Self::External { .. } => return stored.to_vec(),
        };
        let internal = ips.iter().map(|ip| NodeAddress { type_: "InternalIP".into(), address: ip.to_string() });
        internal.chain([NodeAddress { type_: "Hostname".into(), address: name.into() }]).collect()
    }

    /// The node's addresses as pods are told them: at most one of each family, internal ones first.
    pub(crate) fn host_ips(&self, node: &Node, own: &[IpAddr]) -> Vec<IpAddr> {
        let stored = node.status.as_ref().and_then(|status| status.addresses.as_deref()).unwrap_or_default();
        let of_kind = |kind: &'static str| stored.iter().filter(move |address| address.type_ == kind);
        let mut ips =
            of_kind("InternalIP").chain(of_kind("ExternalIP")).filter_map(|it| it.address.parse::<IpAddr>().ok());
        match (self, ips.next()) {
            (Self::External { .. }, Some(first)) => {
                [first].into_iter().chain(ips.find(|ip| ip.is_ipv4() != first.is_ipv4())).collect()
            }
            _ => own.to_vec(),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_controllers_addresses_stand_and_reach_pods() {
        let own = ["10.0.0.1".parse().unwrap()];
        let stored = [("ExternalIP", "192.0.2.1"), ("InternalIP", "10.0.0.2"), ("ExternalIP", "2001:db8::1")];
        let stored = stored.map(|(kind, address)| NodeAddress { type_: kind.into(), address: address.into() });
        let (given, silent) = (Cloud::External { provided_ips: own.into() }, Cloud::External { provided_ips: vec![] });
        for (cloud, stored, reported, of_pods) in [
            (&Cloud::None, &stored[..], "10.0.0.1 n", json!(["10.0.0.1"])),
            (&given, &[], "10.0.0.1 n", json!(["10.0.0.1"])),
            (&silent, &[], "n", json!(["10.0.0.1"])),
            (&given, &stored, "192.0.2.1 10.0.0.2 2001:db8::1", json!(["10.0.0.2", "2001:db8::1"])),
        ] {
            let addresses: Vec<_> = cloud.addresses(stored, "n", &own).into_iter().map(|it| it.address).collect();
            let node = serde_json::from_value(json!({"status": {"addresses": stored}})).unwrap();
            assert_eq!((addresses.join(" ").as_str(), json!(cloud.host_ips(&node, &own))), (reported, of_pods));
        }
    }
}
