//! Validation of a Service, before or after its addresses and ports are allocated.

use std::collections::HashSet;

use itertools::Itertools;
use keelson_conventions::names;
use serde_json::json;

use super::{Family, is_headless, is_reachable_from_outside, kind, needs_health_check_port};
use crate::check::Field;
use crate::json::Json;
use crate::kinds::endpoints::routable_ip;
use crate::metadata;

const MAX_AFFINITY_SECONDS: i64 = 24 * 60 * 60;

pub(super) fn service(service: &Field) {
    let spec = service.field("spec");
    if !is_headless(service) && kind(service) != "ExternalName" {
        spec.field("ports").require();
    }
    if kind(service) == "ExternalName" {
        external_name(&spec)
    } else {
        cluster_ips(&spec)
    }
    ports(&spec);
    metadata::labels(&spec.field("selector"));
    spec.field("sessionAffinity").require_one_of(&["ClientIP", "None"]);
    if let Some(seconds) = spec.present("sessionAffinityConfig.clientIP.timeoutSeconds")
        && !(1..=MAX_AFFINITY_SECONDS).contains(&seconds.int(""))
    {
        seconds.invalid(format_args!("must be greater than 0 and less than {MAX_AFFINITY_SECONDS}"));
    }
    spec.each("externalIPs").for_each(|address| _ = routable_ip(&address));
    spec.field("type").require_one_of(&["ClusterIP", "ExternalName", "LoadBalancer", "NodePort"]);
    load_balancer(&spec);
    traffic_policies(service);
}

fn external_name(spec: &Field) {
    for path in ["clusterIPs", "ipFamilies", "ipFamilyPolicy"] {
        spec.field(path).forbid("may not be set for ExternalName services");
    }
    let name = spec.field("externalName");
    name.showing(&name.str().strip_suffix('.').unwrap_or(name.str()).into()).require_shaped(names::dns_subdomain);
}

fn cluster_ips(spec: &Field) {
    let (list, families) = (spec.field("clusterIPs"), spec.field("ipFamilies"));
    let addresses = list.texts("");
    if addresses.first().is_some_and(|first| *first != spec.text("clusterIP")) {
        list.invalid("first value must match `clusterIP`");
    }
    let mut seen = HashSet::new();
    for family in families.each("") {
        family.one_of(&["IPv4", "IPv6"]);
        family.unique(&mut seen);
    }
    spec.field("ipFamilyPolicy").one_of(&["PreferDualStack", "RequireDualStack", "SingleStack"]);
    let mut parsed = Vec::new();
    for (index, address) in list.each("").enumerate() {
        if index > 0 || address.str() != "None" {
            let family = address.ip().map(Family::of);
            if let (Some(family), Some(declared)) = (family, families.value[index].as_str())
                && family.name() != declared
            {
                address.invalid(format_args!("expected an {declared} value as indicated by `ipFamilies[{index}]`"));
            }
            parsed.extend(family);
        } else if addresses.len() > 1 {
            list.invalid("'None' must be the first and only value");
        } else if spec.text("type") != "ClusterIP" {
            address.invalid(format_args!("may not be set to 'None' for {} services", spec.text("type")));
        }
    }
    if !parsed.iter().all_unique() {
        list.invalid("may specify no more than one IP for each IP family");
    }
    fixed_once_set(&list);
    if spec.text("clusterIP") != "None" {
        fixed_once_set(&families);
    }
}

/// A second entry may come and go, but none may change.
fn fixed_once_set(list: &Field) {
    for entry in list.each("").filter(|entry| entry.is_changed() && !entry.before().is_null()) {
        entry.invalid_as(list.value.clone(), "may not change once set");
    }
}

fn ports(spec: &Field) {
    let (mut names, mut numbers, mut node_ports) = (HashSet::new(), HashSet::new(), HashSet::new());
    for port in spec.each("ports") {
        let (name, node_port, protocol) = (port.field("name"), port.field("nodePort"), port.value.text("protocol"));
        if !name.is_empty() || spec.items("ports").len() > 1 && name.require() {
            name.shaped(names::dns_label);
            name.unique(&mut names);
        }
        port.field("port").port();
        port.field("protocol").protocol();
        port.field("targetPort").port_or_name();
        port.field("appProtocol").shaped_if_set(names::qualified_name);
        node_port.between(1, 65535);
        if spec.text("type") == "ClusterIP" {
            node_port.forbid("may not be used when `type` is 'ClusterIP'");
        }
        if node_port.is_set() && !node_ports.insert((protocol, node_port.int(""))) {
            node_port.duplicate();
        }
        if !numbers.insert((protocol, port.int("port"))) {
            port.showing(&json!({"protocol": protocol, "port": port.int("port")})).duplicate();
        }
    }
}

fn load_balancer(spec: &Field) {
    let class = spec.field("loadBalancerClass");
    let ranges = spec.aliased("loadBalancerSourceRanges", "LoadBalancerSourceRanges");
    if spec.text("type") != "LoadBalancer" {
        for field in [ranges, spec.field("allocateLoadBalancerNodePorts"), class] {
            field.forbid("may only be used when `type` is 'LoadBalancer'");
        }
        return;
    }
    ranges.each("").for_each(|range| _ = range.cidr());
    class.shaped_if_set(names::qualified_name);
    if spec.before()["type"] == "LoadBalancer" && class.is_changed() {
        class.invalid("may not change once set");
    }
}

fn traffic_policies(service: &Field) {
    let (external, health) = (service.field("spec.externalTrafficPolicy"), service.field("spec.healthCheckNodePort"));
    if is_reachable_from_outside(service) {
        external.require_one_of(&["Cluster", "Local"]);
    } else if external.is_set() {
        external.invalid("may only be set for externally-accessible services");
    }
    health.between(1, 65535);
    if health.is_set() && !needs_health_check_port(service) {
        health.invalid("may only be set when `type` is 'LoadBalancer' and `externalTrafficPolicy` is 'Local'");
    } else if needs_health_check_port(service) && needs_health_check_port(service.before()) && health.is_changed() {
        health.forbidden("field is immutable");
    }
    service.field("spec.internalTrafficPolicy").one_of(&["Cluster", "Local"]);
    service.field("spec.trafficDistribution").one_of(&["PreferClose", "PreferSameZone", "PreferSameNode"]);
}

pub(super) fn status(service: &Field) {
    let ingress = service.field("status.loadBalancer.ingress");
    if kind(service) != "LoadBalancer" {
        return ingress.forbid("may only be used when `spec.type` is 'LoadBalancer'");
    }
    for point in ingress.each("") {
        match point.filled("ip") {
            Some(address) => _ = address.ip(),
            None => point.field("ipMode").forbid("may not be specified when `ip` is not set"),
        }
        point.field("ipMode").one_of(&["Proxy", "VIP"]);
        point.field("hostname").shaped_if_set(names::dns_subdomain);
    }
}
