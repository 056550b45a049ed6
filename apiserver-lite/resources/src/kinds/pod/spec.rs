//! Validation of a pod's spec as a whole.

use std::collections::HashSet;

use keelson_conventions::names;

use super::{
    APP_ARMOR_ANNOTATION, CONTAINER_LISTS, MIRROR, container, containers, placement, requirements, security, update,
    volumes,
};
use crate::check::Field;
use crate::json::Json;
use crate::metadata;

/// The kernel's limit.
const MAX_HOSTNAME_BYTES: usize = 64;
/// The limits of a resolver's configuration file.
const MAX_NAMESERVERS: usize = 3;
const MAX_SEARCHES: usize = 32;
const MAX_SEARCH_BYTES: usize = 2048;

pub(super) fn pod(pod: &Field) {
    let spec = pod.field("spec");
    annotations(pod);
    // Labels and finalizers change far more often than a spec, which was valid when it was stored.
    if !pod.is_update() || spec.is_changed() {
        pod_spec(&spec);
    }
    if pod.is_update() {
        return update::pod(pod);
    }
    spec.field("ephemeralContainers").forbid("cannot be set on create");
    if !spec.lacks("schedulingGates") {
        spec.field("nodeName").forbid("cannot be set until all schedulingGates have been cleared");
    }
}

/// What holds for a pod but not yet for its template.
pub(super) fn pod_spec(spec: &Field) {
    shared(spec);
    for container in CONTAINER_LISTS.iter().flat_map(|list| spec.each(list)) {
        if container.text("image").trim() != container.text("image") {
            container.field("image").invalid("must not have leading or trailing whitespace");
        }
    }
    let sources = spec.items("volumes").iter().flat_map(|volume| volume.items("projected.sources"));
    if spec.lacks("serviceAccountName") && sources.into_iter().any(|source| source.has("serviceAccountToken")) {
        spec.field("volumes")
            .forbidden("a serviceAccountToken must not be projected when serviceAccountName is not set");
    }
}

pub(crate) fn template(template: &Field) {
    // Upstream reports a template's labels and annotations without their `metadata`.
    metadata::labels(&template.aliased("metadata.labels", "labels"));
    metadata::annotations(&template.aliased("metadata.annotations", "annotations"));
    annotations(template);
    shared(&template.field("spec"));
    template.field("spec.ephemeralContainers").forbid("ephemeral containers not allowed in pod template");
}

fn annotations(pod: &Field) {
    let annotations = pod.field("metadata.annotations");
    let names: HashSet<_> = containers(pod.at("spec")).map(|container| container.text("name")).collect();
    for (key, value) in annotations.entries("") {
        let (annotation, text) = (annotations.key(key), value.text(""));
        if key == MIRROR && pod.lacks("spec.nodeName") {
            annotation.invalid("must set spec.nodeName if mirror pod annotation is set");
        } else if key == "controller.kubernetes.io/pod-deletion-cost" && text.parse::<i32>().is_err() {
            annotation.invalid("must be a 32bit integer");
        } else if let Some(name) = key.strip_prefix(APP_ARMOR_ANNOTATION) {
            if !names.contains(name) {
                annotation.invalid_as(name, "container not found");
            }
            if !matches!(text, "" | "runtime/default" | "unconfined") && !text.starts_with("localhost/") {
                annotation.invalid(format_args!("invalid AppArmor profile name: {text:?}"));
            }
        }
    }
}

fn shared(spec: &Field) {
    volumes::validate(spec);
    resource_claims(spec);
    container::validate_all(spec);
    requirements::of_pod(spec);
    spec.field("restartPolicy").require_one_of(&["Always", "OnFailure", "Never"]);
    spec.field("dnsPolicy").require_one_of(&["ClusterFirstWithHostNet", "ClusterFirst", "Default", "None"]);
    metadata::labels(&spec.field("nodeSelector"));
    security::of_pod(spec);
    placement::validate(spec);
    dns(spec);
    gates(spec);
    for path in ["serviceAccountName", "nodeName", "priorityClassName", "runtimeClassName"] {
        spec.field(path).shaped_if_set(names::dns_subdomain);
    }
    for path in ["hostname", "subdomain"] {
        spec.field(path).shaped_if_set(names::dns_label);
    }
    spec.field("hostnameOverride").shaped_if_set(names::dns_subdomain);
    spec.field("hostnameOverride").at_most_bytes(MAX_HOSTNAME_BYTES);
    spec.field("activeDeadlineSeconds").between(1, i32::MAX.into());
    for alias in spec.each("hostAliases") {
        alias.field("ip").ip();
        alias.each("hostnames").for_each(|name| name.shaped(names::dns_subdomain));
    }
    spec.field("preemptionPolicy").one_of(&["PreemptLowerPriority", "Never"]);
    if spec.has("os") && spec.field("os.name").require() {
        spec.aliased("os.name", "os").one_of(&["linux", "windows"]);
    }
}

fn resource_claims(spec: &Field) {
    let mut seen = HashSet::new();
    for claim in spec.each("resourceClaims") {
        claim.field("name").require_shaped(names::dns_label);
        claim.field("name").unique(&mut seen);
        if claim.has("resourceClaimName") == claim.has("resourceClaimTemplateName") {
            claim.invalid("must specify one of: `resourceClaimName`, `resourceClaimTemplateName`");
        }
    }
}

fn gates(spec: &Field) {
    for gate in spec.each("readinessGates") {
        gate.field("conditionType").shaped(names::qualified_name);
    }
    let mut seen = HashSet::new();
    for gate in spec.each("schedulingGates") {
        let name = gate.aliased("name", "");
        name.shaped(names::qualified_name);
        name.unique(&mut seen);
    }
}

fn dns(spec: &Field) {
    let config = spec.field("dnsConfig");
    let (servers, searches) = (config.field("nameservers"), config.field("searches"));
    if spec.text("dnsPolicy") == "None" && !config.is_set() {
        config.required("must provide `dnsConfig` when `dnsPolicy` is None");
    } else if spec.text("dnsPolicy") == "None" && servers.is_empty() {
        servers.required("must provide at least one DNS nameserver when `dnsPolicy` is None");
    }
    if servers.items("").len() > MAX_NAMESERVERS {
        servers.invalid(format_args!("must not have more than {MAX_NAMESERVERS} nameservers"));
    }
    servers.each("").for_each(|server| _ = server.ip());
    if searches.items("").len() > MAX_SEARCHES {
        searches.invalid(format_args!("must not have more than {MAX_SEARCHES} search paths"));
    }
    if searches.texts("").join(" ").len() > MAX_SEARCH_BYTES {
        searches.invalid(format_args!(
            "must not have more than {MAX_SEARCH_BYTES} characters (including spaces) in the search list"
        ));
    }
    for search in searches.each("").filter(|search| search.str() != ".") {
        search.shaped(|domain| names::dns_subdomain(&domain.strip_suffix('.').unwrap_or(domain).replace('_', "a")));
    }
    for option in config.each("options").filter(|option| option.lacks("name")) {
        option.required("must not be empty");
    }
}
