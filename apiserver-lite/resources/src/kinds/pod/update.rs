//! The few ways in which a pod may change once it exists.

use std::collections::HashSet;

use itertools::Itertools;
use keelson_conventions::{QosClass, names};
use serde_json::Value;

use super::{APP_ARMOR_ANNOTATION, MIRROR, is_mirror, is_sidecar, resource_outline, spec};
use crate::Subresource;
use crate::check::Field;
use crate::json::{Json, JsonMut};

const LISTS: [&str; 2] = ["containers", "initContainers"];
const REQUIRED_TERMS: &str = "affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms";
const ONLY_THESE: &str = "pod updates may not change fields other than `spec.containers[*].image`,\
    `spec.initContainers[*].image`,`spec.activeDeadlineSeconds`,`spec.tolerations` (only additions to existing \
    tolerations),`spec.terminationGracePeriodSeconds` (allow it to be set to 1 if it was previously negative)";

pub(super) fn pod(pod: &Field) {
    fixed_annotations(pod);
    let spec = pod.field("spec");
    if !spec.is_changed() {
        return;
    }
    let old = spec.before();
    if let Some(list) = LISTS.iter().find(|list| spec.items(list).len() != old.items(list).len()) {
        return spec.field(list).forbidden("pod updates may not add or remove containers");
    }
    deadline(&spec.field("activeDeadlineSeconds"));
    tolerations(&spec.field("tolerations"));
    let gates: HashSet<_> = old.items("schedulingGates").iter().collect();
    for gate in spec.each("schedulingGates").filter(|gate| !gates.contains(gate.value)) {
        let name = gate.text("name");
        gate.field("name").forbidden(format_args!("only deletion is allowed, but found new scheduling gate '{name}'"));
    }
    let mut rest = spec.value.clone();
    for list in LISTS {
        rest.items_mut(list).iter_mut().zip(old.items(list)).for_each(|(new, old)| new.copy("image", old));
    }
    ["activeDeadlineSeconds", "tolerations", "schedulingGates"].iter().for_each(|path| rest.copy(path, old));
    if !old.lacks("schedulingGates") {
        narrowed_placement(&spec);
        rest.copy("nodeSelector", old);
        rest.copy("affinity.nodeAffinity", old);
        if rest.lacks("affinity") && old.lacks("affinity") {
            rest.copy("affinity", old);
        }
    }
    if rest != *old {
        let fields = [&rest, old].into_iter().flat_map(|spec| spec.entries("")).map(|(name, _)| name).unique();
        let changed = fields.filter(|name| rest[name] != old[name]).map(|name| format!("spec.{name}")).join(", ");
        spec.forbidden(format_args!("{ONLY_THESE}\nchanged: {changed}"));
    }
}

fn fixed_annotations(pod: &Field) {
    let annotations = pod.field("metadata.annotations");
    let keys =
        [annotations.value, annotations.before()].into_iter().flat_map(|map| map.entries("")).map(|(key, _)| key);
    for key in keys.filter(|key| *key == MIRROR || key.starts_with(APP_ARMOR_ANNOTATION)).unique() {
        if annotations.key(key).is_changed() {
            let what = if key == MIRROR { "mirror pod annotation" } else { "AppArmor annotations" };
            annotations.key(key).forbidden(format_args!("may not add, remove or update {what}"));
        }
    }
}

fn deadline(deadline: &Field) {
    match (deadline.as_i64(), deadline.before().as_i64()) {
        (Some(new), Some(old)) if new > old => deadline.invalid("must be less than or equal to previous value"),
        (None, Some(_)) => deadline.invalid_as(Value::Null, "must not update from a positive integer to nil value"),
        _ => {}
    }
}

fn tolerations(tolerations: &Field) {
    fn identity(toleration: &Value) -> [&str; 4] {
        ["key", "operator", "value", "effect"].map(|field| toleration.text(field))
    }
    let kept: HashSet<_> = tolerations.items("").iter().map(identity).collect();
    if !tolerations.before().items("").iter().all(|old| kept.contains(&identity(old))) {
        tolerations.forbidden("existing toleration can not be modified except its tolerationSeconds");
    }
}

/// While a gate holds the pod back, its choice of nodes may shrink but not grow.
fn narrowed_placement(spec: &Field) {
    let selector = spec.field("nodeSelector");
    if selector.before().entries("").into_iter().any(|(key, value)| selector.value[key] != *value) {
        selector.invalid("only additions to spec.nodeSelector are allowed (no mutations or deletions)");
    }
    let terms = spec.field(REQUIRED_TERMS);
    if terms.before().lacks("") {
        return;
    }
    if terms.items("").len() != terms.before().items("").len() {
        return terms.invalid("no additions/deletions to non-empty NodeSelectorTerms list are allowed");
    }
    for term in terms.each("") {
        if !["matchExpressions", "matchFields"]
            .iter()
            .all(|list| term.items(list).starts_with(term.before().items(list)))
        {
            term.invalid("only additions are allowed (no mutations or deletions)");
        }
    }
}

pub(super) fn part(pod: &Field, part: Subresource) {
    let spec = pod.field("spec");
    match part {
        Subresource::Status => {
            fixed_annotations(pod);
            status(&pod.field("status"));
        }
        _ if is_mirror(pod) => {
            spec.forbidden(format_args!("static pods do not support the {} subresource", part.name()))
        }
        Subresource::Resize => resize(&spec),
        _ => ephemeral_containers(&spec),
    }
}

fn status(status: &Field) {
    status.field("qosClass").immutable();
    status.field("nominatedNodeName").shaped_if_set(names::dns_subdomain);
    status.non_negative(&["observedGeneration"]);
    for condition in status.each("conditions") {
        condition.field("type").shaped(names::qualified_name);
    }
    for list in ["podIPs", "hostIPs"] {
        let addresses: Vec<_> = status.each(list).filter_map(|entry| entry.showing(entry.at("ip")).ip()).collect();
        if !addresses.iter().map(|address| address.is_ipv4()).all_unique() {
            status.field(list).invalid("may specify no more than one IP for each IP family");
        }
    }
}

fn ephemeral_containers(spec: &Field) {
    spec::pod_spec(spec);
    let list = spec.field("ephemeralContainers");
    let kept = list.by_name("");
    for old in list.before().items("") {
        let name = old.text("name");
        match kept.get(name).copied() {
            None => list.forbidden(format_args!("existing ephemeral containers {name:?} may not be removed")),
            Some(new) if new != old => {
                list.forbidden(format_args!("existing ephemeral containers {name:?} may not be changed"))
            }
            Some(_) => {}
        }
    }
}

fn resize(spec: &Field) {
    spec::pod_spec(spec);
    let old = spec.before();
    if !old.lacks("resources") {
        return spec.forbidden("pods with pod-level resources cannot be resized");
    }
    let name = |container: &Value| container["name"].clone();
    if let Some(list) =
        LISTS.iter().find(|list| !spec.items(list).iter().map(name).eq(old.items(list).iter().map(name)))
    {
        return spec.field(list).forbidden("containers may not be added, removed, renamed or reordered on resize");
    }
    let class = QosClass::of(&resource_outline(spec));
    if class != QosClass::of(&resource_outline(old)) {
        spec.invalid_as(class.as_str(), "Pod QOS Class may not change as a result of resizing");
    }
    if spec.each("initContainers").any(|container| container.is_changed() && !is_sidecar(&container)) {
        spec.forbidden("resources for non-sidecar init containers are immutable");
    }
    for container in LISTS.iter().flat_map(|list| spec.each(list)) {
        for (path, side) in [("resources.requests", "requests"), ("resources.limits", "limits")] {
            let (new, old) = (container.resources(path), container.before().resources(path));
            let is_fixed = |name: &&String| *name != "cpu" && *name != "memory";
            if old.keys().any(|name| !new.contains_key(name)) {
                container.field(path).forbidden(format_args!("resource {side} cannot be removed"));
            } else if new.keys().filter(is_fixed).any(|name| new.get(name) != old.get(name)) {
                spec.forbidden("only cpu and memory resources are mutable");
            }
        }
    }
}
