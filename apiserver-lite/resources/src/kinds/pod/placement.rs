//! Validation of what steers a pod to a node: affinity, spread and tolerations.

use std::collections::HashSet;

use keelson_conventions::names;

use crate::check::Field;
use crate::json::Json;
use crate::metadata;

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";
pub(crate) const TAINT_EFFECTS: [&str; 3] = ["NoSchedule", "PreferNoSchedule", "NoExecute"];

pub(super) fn validate(spec: &Field) {
    let nodes = spec.field("affinity.nodeAffinity");
    nodes.present(REQUIRED).iter().for_each(node_selector);
    for weighted in nodes.each(PREFERRED) {
        weight(&weighted);
        node_term(&weighted.field("preference"));
    }
    for pods in [spec.field("affinity.podAffinity"), spec.field("affinity.podAntiAffinity")] {
        pods.each(REQUIRED).for_each(|term| pod_term(&term));
        for weighted in pods.each(PREFERRED) {
            weight(&weighted);
            pod_term(&weighted.field("podAffinityTerm"));
        }
    }
    spread(spec);
    spec.each("tolerations").for_each(|each| toleration(&each));
}

fn weight(weighted: &Field) {
    if !(1..=100).contains(&weighted.int("weight")) {
        weighted.field("weight").invalid_as(weighted.int("weight"), "must be in the range 1-100");
    }
}

pub(crate) fn node_selector(selector: &Field) {
    if selector.lacks("nodeSelectorTerms") {
        selector.field("nodeSelectorTerms").required("must have at least one node selector term");
    }
    selector.each("nodeSelectorTerms").for_each(|term| node_term(&term));
}

fn node_term(term: &Field) {
    for expression in term.each("matchExpressions") {
        if matches!(expression.text("operator"), "Gt" | "Lt") {
            if expression.items("values").len() != 1 {
                expression.field("values").required("must be specified single value when `operator` is 'Lt' or 'Gt'");
            }
        } else if !metadata::set_operator(&expression) {
            expression.field("operator").invalid("not a valid selector operator");
        }
        expression.field("key").shaped(names::qualified_name);
        expression.each("values").for_each(|value| value.shaped(names::label_value));
    }
    for expression in term.each("matchFields") {
        if !matches!(expression.text("operator"), "In" | "NotIn") {
            expression.field("operator").invalid("not a valid selector operator");
        } else if expression.items("values").len() != 1 {
            let detail = "must be only one value when `operator` is 'In' or 'NotIn' for node field selector";
            expression.field("values").required(detail);
        }
        if expression.text("key") != "metadata.name" {
            expression.field("key").invalid("not a valid field selector key");
        }
        expression.each("values").for_each(|value| value.shaped(names::dns_subdomain));
    }
}

fn pod_term(term: &Field) {
    selector_with_keys(term);
    metadata::label_selector(&term.field("namespaceSelector"));
    for namespace in term.texts("namespaces") {
        term.field("namespace").text_shaped(namespace, names::dns_label);
    }
    for key in term.each("matchLabelKeys").filter(|key| term.lists("mismatchLabelKeys", key.str())) {
        key.invalid("exists in both matchLabelKeys and mismatchLabelKeys");
    }
    if term.lacks("topologyKey") {
        term.field("topologyKey").required("can not be empty");
    }
    term.field("topologyKey").shaped(names::qualified_name);
}

fn selector_with_keys(holder: &Field) {
    metadata::label_selector(&holder.field("labelSelector"));
    for keys in [holder.field("matchLabelKeys"), holder.field("mismatchLabelKeys")] {
        if !holder.has("labelSelector") {
            keys.forbid("must not be specified when labelSelector is not set");
        }
        keys.each("").for_each(|key| key.shaped(names::qualified_name));
        keys.unique_by("");
    }
}

fn spread(spec: &Field) {
    let mut seen = HashSet::new();
    for constraint in spec.each("topologySpreadConstraints") {
        let (key, action) = (constraint.value.text("topologyKey"), constraint.value.text("whenUnsatisfiable"));
        if constraint.int("maxSkew") <= 0 {
            constraint.field("maxSkew").invalid_as(constraint.int("maxSkew"), "must be greater than zero");
        }
        if key.is_empty() {
            constraint.field("topologyKey").required("can not be empty");
        }
        constraint.field("whenUnsatisfiable").showing(&action.into()).one_of(&["DoNotSchedule", "ScheduleAnyway"]);
        if !seen.insert((key, action)) {
            constraint
                .field("{topologyKey, whenUnsatisfiable}")
                .showing(&format!("{{{key}, {action}}}").into())
                .duplicate();
        }
        if let Some(least) = constraint.present("minDomains") {
            if least.int("") <= 0 {
                least.invalid("must be greater than zero");
            }
            if action != "DoNotSchedule" {
                least.invalid(format_args!("can only use minDomains if whenUnsatisfiable=DoNotSchedule, not {action}"));
            }
        }
        constraint.field("nodeAffinityPolicy").one_of(&["Honor", "Ignore"]);
        constraint.field("nodeTaintsPolicy").one_of(&["Honor", "Ignore"]);
        selector_with_keys(&constraint);
    }
}

pub(crate) fn toleration(toleration: &Field) {
    let (operator, effect, value) =
        (toleration.field("operator"), toleration.field("effect"), toleration.text("value"));
    toleration.field("key").shaped_if_set(names::qualified_name);
    if toleration.lacks("key") && operator.str() != "Exists" {
        operator.invalid("operator must be Exists when `key` is empty, which means \"match all values and all keys\"");
    }
    if toleration.has("tolerationSeconds") && effect.str() != "NoExecute" {
        effect.invalid("effect must be 'NoExecute' when `tolerationSeconds` is set");
    }
    match operator.str() {
        "" | "Equal" => operator.text_shaped(value, names::label_value),
        "Exists" if value.is_empty() => {}
        "Exists" => operator.invalid_as(value, "value must be empty when `operator` is 'Exists'"),
        _ => operator.unsupported(&["Equal", "Exists"]),
    }
    effect.one_of(&TAINT_EFFECTS);
}
