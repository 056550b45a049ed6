//! The `networking.k8s.io` group.

use std::net::IpAddr;

use itertools::Itertools;
use keelson_conventions::names;
use serde_json::Value;

use super::service::balancer_addresses;
use crate::check::Field;
use crate::json::{Json, JsonMut};
use crate::metadata;
use crate::resource::qualify;
use crate::rules::Rules;
use crate::table::{AGE, NONE, Row, abridged, computed, selector_text, text};

pub(crate) static INGRESS: Rules = Rules {
    complete_status: |status| _ = status.map("loadBalancer"),
    validate: |ingress| validate_ingress(&ingress.field("spec")),
    columns: &[
        text("Class", "spec.ingressClassName").or(NONE),
        computed("Hosts", hosts).or("*"),
        computed("Address", |row| balancer_addresses(row).join(",")),
        computed("Ports", |row| if row.lacks("spec.tls") { "80" } else { "80, 443" }.into()),
        AGE,
    ],
    ..Rules::GENERATIONAL
};

pub(crate) static INGRESS_CLASS: Rules = Rules {
    default: |class| {
        class.at_mut("spec.parameters").into_iter().for_each(|parameters| parameters.fill("scope", "Cluster"))
    },
    validate: validate_ingress_class,
    columns: &[text("Controller", "spec.controller"), computed("Parameters", parameters).or(NONE), AGE],
    ..Rules::GENERATIONAL
};

pub(crate) static POLICY: Rules = Rules {
    default: default_policy,
    validate: |policy| validate_policy(&policy.field("spec")),
    columns: &[computed("Pod-Selector", |row| selector_text(row, "spec.podSelector")).or(NONE), AGE],
    ..Rules::GENERATIONAL
};

pub(crate) static SERVICE_CIDR: Rules = Rules {
    validate: |range| {
        range.field("spec.cidrs").require();
        range.field("spec.cidrs").one_range_for_each_family();
    },
    validate_part: |range, _| metadata::conditions(&range.field("status")),
    warnings: |_| vec!["Keelson allocates Service addresses from --service-cluster-ip-range only".into()],
    columns: &[computed("CIDRs", |row| row.texts("spec.cidrs").join(",")), AGE],
    ..Rules::PLAIN
};

fn validate_ingress(spec: &Field) {
    if spec.lacks("rules") && !spec.has("defaultBackend") {
        spec.invalid("either `defaultBackend` or `rules` must be specified");
    }
    spec.present("defaultBackend").iter().for_each(backend);
    for rule in spec.each("rules") {
        rule.filled("host").iter().for_each(host);
        if rule.has("http") {
            rule.field("http.paths").require();
        }
        for route in rule.each("http.paths") {
            route_path(&route);
            backend(&route.field("backend"));
        }
    }
    for tls in spec.each("tls") {
        tls.each("hosts").for_each(|name| host(&name));
        tls.field("secretName").shaped_if_set(names::dns_subdomain);
    }
    spec.field("ingressClassName").shaped_if_set(names::dns_subdomain);
}

fn host(host: &Field) {
    if host.str().parse::<IpAddr>().is_ok() {
        host.invalid("must be a DNS name, not an IP address");
    }
    host.shaped(|name| names::dns_subdomain(name.strip_prefix("*.").unwrap_or(name)));
}

fn route_path(route: &Field) {
    let (kind, path) = (route.field("pathType"), route.field("path"));
    if !kind.is_set() {
        return kind.required("pathType must be specified");
    }
    kind.one_of(&["Exact", "ImplementationSpecific", "Prefix"]);
    let literal = kind.str() != "ImplementationSpecific";
    if (literal || !path.is_empty()) && !path.str().starts_with('/') {
        path.invalid("must be an absolute path");
    }
    for sequence in ["//", "/./", "/../", "%2f", "%2F"].iter().filter(|it| literal && path.str().contains(**it)) {
        path.invalid(format_args!("must not contain '{sequence}'"));
    }
    for suffix in ["/..", "/."].iter().filter(|suffix| literal && path.str().ends_with(**suffix)) {
        path.invalid(format_args!("cannot end with '{suffix}'"));
    }
}

fn backend(backend: &Field) {
    match (backend.present("service"), backend.present("resource")) {
        (Some(_), Some(_)) => backend.invalid_as("", "cannot set both resource and service backends"),
        (None, None) => backend.invalid_as("", "resource or service backend is required"),
        (None, Some(resource)) => resource.require_all(&["kind", "name"]),
        (Some(service), None) => {
            service.field("name").require_shaped(names::dns_1035_label);
            match (service.filled("port.name"), service.present("port.number")) {
                (Some(_), Some(_)) => backend.invalid_as("", "cannot set both port name & port number"),
                (None, None) => backend.required("port name or number is required"),
                (Some(port), None) | (None, Some(port)) => port.port_or_name(),
            }
        }
    }
}

fn validate_ingress_class(class: &Field) {
    let controller = class.field("spec.controller");
    if controller.require()
        && controller.str().split_once('/').is_none_or(|(domain, path)| domain.is_empty() || path.is_empty())
    {
        controller.invalid(r#"must be a domain-prefixed path (such as "acme.io/foo")"#);
    }
    controller.immutable();
    let Some(parameters) = class.present("spec.parameters") else { return };
    parameters.field("apiGroup").shaped_if_set(names::dns_subdomain);
    ["kind", "name"].iter().for_each(|path| parameters.field(path).require_shaped(names::path_segment));
    parameters.field("scope").one_of(&["Cluster", "Namespace"]);
    match parameters.text("scope") {
        "Namespace" => parameters.field("namespace").require_shaped(names::dns_label),
        _ => parameters.field("namespace").forbid("`parameters.scope` is set to 'Cluster'"),
    }
}

fn default_policy(policy: &mut Value) {
    let spec = policy.slot("spec");
    spec.fill("policyTypes", if spec.lacks("egress") { &["Ingress"][..] } else { &["Ingress", "Egress"] });
    for direction in ["ingress", "egress"] {
        let ports = spec.items_mut(direction).iter_mut().flat_map(|rule| rule.items_mut("ports"));
        ports.for_each(|port| port.fill("protocol", "TCP"));
    }
}

fn validate_policy(spec: &Field) {
    metadata::label_selector(&spec.field("podSelector"));
    for rule in spec.each("ingress").chain(spec.each("egress")) {
        rule.each("ports").for_each(|port| policy_port(&port));
        rule.each("from").chain(rule.each("to")).for_each(|each| peer(&each));
    }
    spec.each("policyTypes").for_each(|kind| kind.one_of(&["Ingress", "Egress"]));
}

fn policy_port(entry: &Field) {
    entry.field("protocol").one_of(&["TCP", "UDP", "SCTP"]);
    entry.present("port").iter().for_each(Field::port_or_name);
    let Some(end) = entry.present("endPort") else { return };
    match entry.at("port") {
        Value::Null => end.invalid("may not be specified when `port` is not specified"),
        Value::String(_) => end.invalid("may not be specified when `port` is non-numeric"),
        start if end.int("") < start.int("") => end.invalid("must be greater than or equal to `port`"),
        _ => end.port(),
    }
}

fn peer(peer: &Field) {
    metadata::label_selector(&peer.field("podSelector"));
    metadata::label_selector(&peer.field("namespaceSelector"));
    if peer.is_empty() {
        peer.required("must specify a peer");
    }
    let Some(block) = peer.present("ipBlock") else { return };
    if peer.entries("").len() > 1 {
        peer.forbidden("may not specify both ipBlock and another peer");
    }
    let Some(range) = Some(block.field("cidr")).filter(Field::require).and_then(|cidr| cidr.cidr()) else { return };
    for exception in block.each("except") {
        if exception.cidr().is_some_and(|inner| !range.contains(&inner) || inner.prefix_len() == range.prefix_len()) {
            exception.invalid("must be a strict subset of `cidr`");
        }
    }
}

fn hosts(ingress: &Row) -> String {
    let hosts = ingress.items("spec.rules").iter().map(|rule| rule.shown("host")).filter(|host| !host.is_empty());
    abridged(&hosts.collect_vec(), 3)
}

fn parameters(class: &Row) -> String {
    let parameters = class.at("spec.parameters");
    let kind = qualify(parameters.text("kind"), parameters.text("apiGroup"));
    if parameters.is_null() { String::new() } else { format!("{kind}/{}", parameters.text("name")) }
}
