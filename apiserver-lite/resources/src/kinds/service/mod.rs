//! Services. The API server allocates their addresses and ports; this module says which they need.

mod families;
mod validate;

use std::collections::HashSet;

use itertools::Itertools;
use keelson_conventions::names;
use serde_json::{Value, json};

pub use families::{Family, settle_families};

use crate::json::{Json, JsonMut};
use crate::rules::{Rules, Selectable, Update};
use crate::table::{AGE, NONE, Row, computed, label_list, text};

const DEFAULT_AFFINITY_SECONDS: i64 = 3 * 60 * 60;

pub(crate) static SERVICE: Rules = Rules {
    name: names::dns_1035_label,
    default,
    complete_status: |status| _ = status.map("loadBalancer"),
    create: |service, _, _| pair_cluster_ips(service, &Value::Null),
    update,
    validate: validate::service,
    validate_part: |service, _| validate::status(service),
    warnings,
    selectable: &[Selectable::path("spec.clusterIP"), Selectable::path("spec.type")],
    columns: &[
        text("Type", "spec.type"),
        text("Cluster-IP", "spec.clusterIP").or(NONE),
        computed("External-IP", external_addresses).or(NONE),
        computed("Port(s)", ports).or(NONE),
        AGE,
        computed("Selector", |row| label_list(row.at("spec.selector"))).or(NONE).wide(),
    ],
    ..Rules::PLAIN
};

fn kind(service: &Value) -> &str {
    service.text("spec.type")
}

fn is_headless(service: &Value) -> bool {
    service.text("spec.clusterIP") == "None"
}

fn has_node_ports(service: &Value) -> bool {
    matches!(kind(service), "NodePort" | "LoadBalancer")
}

fn is_reachable_from_outside(service: &Value) -> bool {
    has_node_ports(service) || kind(service) == "ClusterIP" && !service.lacks("spec.externalIPs")
}

/// Whether the Service holds addresses from the cluster's ranges.
pub fn needs_cluster_ips(service: &Value) -> bool {
    kind(service) != "ExternalName" && !is_headless(service)
}

/// Whether each port without a node port gets one.
pub fn allocates_node_ports(service: &Value) -> bool {
    kind(service) == "NodePort"
        || kind(service) == "LoadBalancer" && *service.at("spec.allocateLoadBalancerNodePorts") != false
}

pub fn needs_health_check_port(service: &Value) -> bool {
    kind(service) == "LoadBalancer" && service.text("spec.externalTrafficPolicy") == "Local"
}

fn default(service: &mut Value) {
    service.fill("spec.type", "ClusterIP");
    service.fill("spec.sessionAffinity", "None");
    match service.text("spec.sessionAffinity") {
        "ClientIP" => service.fill("spec.sessionAffinityConfig.clientIP.timeoutSeconds", DEFAULT_AFFINITY_SECONDS),
        "None" => _ = service.remove("spec.sessionAffinityConfig"),
        _ => {}
    }
    for port in service.items_mut("spec.ports") {
        port.fill("protocol", "TCP");
        if port.lacks("targetPort") || port["targetPort"] == 0 {
            port.set("targetPort", port.int("port"));
        }
    }
    if is_reachable_from_outside(service) {
        service.fill("spec.externalTrafficPolicy", "Cluster");
    }
    if kind(service) != "ExternalName" {
        service.fill("spec.internalTrafficPolicy", "Cluster");
    }
    if kind(service) == "LoadBalancer" {
        service.fill("spec.allocateLoadBalancerNodePorts", true);
        for ingress in service.items_mut("status.loadBalancer.ingress").iter_mut().filter(|ingress| ingress.has("ip")) {
            ingress.fill("ipMode", "VIP");
        }
    }
}

fn update(service: &mut Value, &Update { old, part, .. }: &Update) {
    if part.is_none() {
        keep_allocations(service, old);
        pair_cluster_ips(service, old);
        drop_what_the_type_lost(service, old);
    }
}

/// A manifest that never named an address or a port can be applied again without losing them.
fn keep_allocations(service: &mut Value, old: &Value) {
    if kind(service) != "ExternalName" && kind(old) != "ExternalName" {
        service.fill("spec.clusterIP", old.at("spec.clusterIP").clone());
        service.fill("spec.clusterIPs", old.at("spec.clusterIPs").clone());
    }
    if allocates_node_ports(service) && has_node_ports(old) {
        let taken: HashSet<_> = service.items("spec.ports").iter().map(|port| port.int("nodePort")).collect();
        let earlier = old.by_name("spec.ports");
        for port in service.items_mut("spec.ports") {
            let before = earlier.get(port.text("name"));
            port.fill(
                "nodePort",
                before.map(|old| old.int("nodePort")).filter(|old| *old != 0 && !taken.contains(old)),
            );
        }
    }
    if needs_health_check_port(service) && needs_health_check_port(old) {
        service.fill("spec.healthCheckNodePort", old.at("spec.healthCheckNodePort").clone());
    }
}

/// Follows a client that knows only `clusterIP` with the list that replaced it.
fn pair_cluster_ips(service: &mut Value, old: &Value) {
    let address = service.shown("spec.clusterIP");
    let only_address_changed =
        address != old.text("spec.clusterIP") && service.at("spec.clusterIPs") == old.at("spec.clusterIPs");
    if only_address_changed || service.lacks("spec.clusterIPs") {
        service.set("spec.clusterIPs", (!address.is_empty()).then(|| json!([address])));
    }
}

/// A change of type clears the fields that no longer apply, unless the same update sets them.
fn drop_what_the_type_lost(service: &mut Value, old: &Value) {
    type Applies = fn(&Value) -> bool;
    let addressed = ["clusterIP", "clusterIPs", "ipFamilies", "ipFamilyPolicy", "internalTrafficPolicy"];
    let fields: [(Applies, &[&str]); 4] = [
        (|service| kind(service) != "ExternalName", &addressed),
        (|service| kind(service) == "LoadBalancer", &["allocateLoadBalancerNodePorts", "loadBalancerClass"]),
        (needs_health_check_port, &["healthCheckNodePort"]),
        (is_reachable_from_outside, &["externalTrafficPolicy"]),
    ];
    let lost: Vec<_> = fields.into_iter().filter(|(applies, _)| applies(old) && !applies(service)).collect();
    for name in lost.into_iter().flat_map(|(_, names)| names) {
        if service["spec"][name] == old["spec"][name] {
            service.slot("spec").remove(name);
        }
    }
    let allocated: HashSet<_> = old.items("spec.ports").iter().map(|port| &port["nodePort"]).collect();
    let was_allocated = |port: &Value| allocated.contains(&port["nodePort"]);
    let mut numbered = service.items("spec.ports").iter().filter(|port| port.has("nodePort"));
    if has_node_ports(old) && !has_node_ports(service) && numbered.all(was_allocated) {
        service.items_mut("spec.ports").iter_mut().for_each(|port| _ = port.remove("nodePort"));
    }
    if kind(service) != "LoadBalancer" {
        service.remove("status.loadBalancer");
    }
}

fn warnings(service: &Value) -> Vec<String> {
    let (headless, alias) = (is_headless(service), kind(service) == "ExternalName");
    let cases = [
        (headless && service.has("spec.loadBalancerIP"), "spec.loadBalancerIP is ignored for headless services"),
        (headless && service.has("spec.externalIPs"), "spec.externalIPs is ignored for headless services"),
        (
            headless && service.text("spec.sessionAffinity") != "None",
            "spec.SessionAffinity is ignored for headless services",
        ),
        (alias && service.has("spec.externalIPs"), r#"spec.externalIPs is ignored when spec.type is "ExternalName""#),
        (
            !alias && service.has("spec.externalName"),
            r#"spec.externalName is ignored when spec.type is not "ExternalName""#,
        ),
    ];
    cases.into_iter().filter(|(found, _)| *found).map(|(_, warning)| warning.into()).collect()
}

/// The addresses and names that a load balancer has published.
pub(crate) fn balancer_addresses(object: &Value) -> Vec<&str> {
    let ingress = object.items("status.loadBalancer.ingress").iter();
    ingress.filter_map(|point| point["ip"].as_str().or(point["hostname"].as_str())).sorted().dedup().collect()
}

fn external_addresses(service: &Row) -> String {
    let addresses = [balancer_addresses(service), service.texts("spec.externalIPs")].concat();
    match kind(service) {
        "ExternalName" => service.shown("spec.externalName"),
        "LoadBalancer" if addresses.is_empty() => "<pending>".into(),
        _ => addresses.join(","),
    }
}

fn ports(service: &Row) -> String {
    let show = |port: &Value| match port.int("nodePort") {
        0 => format!("{}/{}", port.int("port"), port.text("protocol")),
        node_port => format!("{}:{node_port}/{}", port.int("port"), port.text("protocol")),
    };
    service.items("spec.ports").iter().map(show).join(",")
}
