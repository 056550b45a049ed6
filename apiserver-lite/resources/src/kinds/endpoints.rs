//! Endpoints and EndpointSlices.

use std::net::IpAddr;

use keelson_conventions::names::{self, Check};
use serde_json::Value;

use crate::check::Field;
use crate::json::{Json, JsonMut};
use crate::rules::{Generation, Rules};
use crate::table::{AGE, NONE, Row, UNSET, abridged, abridged_from, computed, text};

const SHOWN: usize = 3;
const MAX_ENDPOINTS: usize = 1000;
const MAX_ADDRESSES: usize = 100;
const MAX_PORTS: usize = 20_000;
const MAX_HINTS: usize = 8;

pub(crate) static ENDPOINTS: Rules = Rules {
    default: |endpoints| {
        let ports = endpoints.items_mut("subsets").iter_mut().flat_map(|subset| subset.items_mut("ports"));
        ports.for_each(|port| port.fill("protocol", "TCP"));
    },
    validate: |endpoints| endpoints.each("subsets").for_each(|each| subset(&each)),
    warnings: |_| vec!["v1 Endpoints is deprecated in v1.33+; use discovery.k8s.io/v1 EndpointSlice".into()],
    columns: &[computed("Endpoints", host_ports), AGE],
    ..Rules::PLAIN
};

pub(crate) static SLICE: Rules = Rules {
    generation: Generation::ContentAnd("metadata.labels"),
    default: |slice| {
        for port in slice.items_mut("ports") {
            port.fill("name", "");
            port.fill("protocol", "TCP");
        }
    },
    validate: validate_slice,
    columns: &[
        text("AddressType", "addressType"),
        computed("Ports", slice_ports).or(UNSET),
        computed("Endpoints", slice_addresses).or(UNSET),
        AGE,
    ],
    ..Rules::PLAIN
};

/// An address that traffic may be sent to. One that means "here" would lead into the node itself.
pub(super) fn routable_ip(field: &Field) -> Option<IpAddr> {
    let ip = field.ip()?;
    let (link_local, link_multicast) = match ip.to_canonical() {
        IpAddr::V4(ip) => (ip.is_link_local(), ip.octets().starts_with(&[224, 0, 0])),
        IpAddr::V6(ip) => (ip.is_unicast_link_local(), ip.segments()[0] & 0xff0f == 0xff02),
    };
    if ip.to_canonical().is_unspecified() {
        field.invalid(format_args!("may not be unspecified ({ip})"));
    } else if ip.to_canonical().is_loopback() {
        field.invalid("may not be in the loopback range (127.0.0.0/8, ::1/128)");
    } else if link_local {
        field.invalid("may not be in the link-local range (169.254.0.0/16, fe80::/10)");
    } else if link_multicast {
        field.invalid("may not be in the link-local multicast range (224.0.0.0/24, ff02::/10)");
    }
    Some(ip)
}

fn host_names(endpoint: &Field) {
    endpoint.field("hostname").shaped_if_set(names::dns_label);
    endpoint.field("nodeName").shaped_if_set(names::dns_subdomain);
}

fn port_labels(port: &Field) {
    port.field("name").shaped_if_set(names::dns_label);
    port.field("protocol").protocol();
    port.field("appProtocol").shaped_if_set(names::qualified_name);
}

fn subset(subset: &Field) {
    if subset.lacks("addresses") && subset.lacks("notReadyAddresses") {
        subset.required("must specify `addresses` or `notReadyAddresses`");
    }
    for address in subset.each("addresses").chain(subset.each("notReadyAddresses")) {
        routable_ip(&address.field("ip"));
        host_names(&address);
    }
    for port in subset.each("ports") {
        if subset.items("ports").len() > 1 {
            port.field("name").require();
        }
        port.field("port").port();
        port_labels(&port);
    }
}

fn validate_slice(slice: &Field) {
    let kind = slice.field("addressType");
    kind.require_one_of(&["FQDN", "IPv4", "IPv6"]);
    kind.immutable();
    slice.field("endpoints").at_most_items(MAX_ENDPOINTS);
    for endpoint in slice.each("endpoints") {
        let addresses = endpoint.field("addresses");
        if addresses.is_empty() {
            addresses.required("must contain at least 1 address");
        }
        addresses.at_most_items(MAX_ADDRESSES);
        for address in addresses.each("") {
            if kind.str() == "FQDN" {
                address.text_shaped(address.str().trim_end_matches('.'), names::dns_subdomain);
            } else if routable_ip(&address).is_some_and(|ip| ip.is_ipv4() != (kind.str() == "IPv4")) {
                address.invalid(format_args!("must be an {} address", kind.str()));
            }
        }
        host_names(&endpoint);
        for (path, shape) in [("hints.forZones", names::label_value as Check), ("hints.forNodes", names::dns_subdomain)]
        {
            let hints = endpoint.field(path);
            hints.at_most_items(MAX_HINTS);
            hints.unique_by("name");
            hints.each("").for_each(|hint| hint.field("name").shaped(shape));
        }
    }
    slice.field("ports").at_most_items(MAX_PORTS);
    slice.field("ports").unique_by("name");
    slice.each("ports").for_each(|port| port_labels(&port));
}

/// Every address goes with every port, so only those that are shown are spelled out.
fn host_ports(endpoints: &Row) -> String {
    let (mut shown, mut count) = (Vec::new(), 0);
    for subset in endpoints.items("subsets") {
        let (addresses, ports) = (subset.items("addresses"), subset.items("ports"));
        count += addresses.len() * ports.len().max(1);
        let addresses = || addresses.iter().take(SHOWN).map(|address| address.shown("ip"));
        if ports.is_empty() {
            shown.extend(addresses());
        }
        for port in ports.iter().take(SHOWN).map(|port| port.int("port")) {
            shown.extend(
                addresses().map(|ip| if ip.contains(':') { format!("[{ip}]:{port}") } else { format!("{ip}:{port}") }),
            );
        }
    }
    if endpoints.lacks("subsets") { NONE.into() } else { abridged_from(&shown, count, SHOWN) }
}

fn slice_ports(slice: &Row) -> String {
    let show = |port: &Value| port.shown(if port.has("port") { "port" } else { "name" });
    abridged(&slice.items("ports").iter().map(show).collect::<Vec<_>>(), SHOWN)
}

fn slice_addresses(slice: &Row) -> String {
    let addresses = slice.items("endpoints").iter().flat_map(|endpoint| endpoint.texts("addresses"));
    abridged(&addresses.map(String::from).collect::<Vec<_>>(), SHOWN)
}
