//! LimitRanges and ResourceQuotas, and the names and amounts of resources.

use std::collections::HashSet;

use itertools::Itertools;
use keelson_conventions::{Quantity, names};
use serde_json::Value;

use super::pod::round_amounts;
use crate::check::Field;
use crate::json::{Json, JsonMut};
use crate::metadata;
use crate::quota::LEGACY_COUNTS;
use crate::rules::Rules;
use crate::table::{AGE, CREATED_AT, Row, computed};

const COMPUTE: [&str; 3] = ["cpu", "memory", "ephemeral-storage"];
const BOUNDS: [&str; 5] = ["max", "min", "default", "defaultRequest", "maxLimitRequestRatio"];
#[rustfmt::skip]
const SCOPES: [&str; 7] = [
    "Terminating", "NotTerminating", "BestEffort", "NotBestEffort", "PriorityClass", "CrossNamespacePodAffinity",
    "VolumeAttributesClass",
];

pub(crate) static LIMIT_RANGE: Rules = Rules {
    default: |range| range.items_mut("spec.limits").iter_mut().for_each(default_limit),
    validate: |range| {
        let mut seen = HashSet::new();
        for limit in range.each("spec.limits") {
            limit.field("type").unique(&mut seen);
            validate_limit(&limit);
        }
    },
    columns: &[CREATED_AT],
    ..Rules::PLAIN
};

pub(crate) static QUOTA: Rules = Rules {
    default: |quota| round_amounts(quota, "spec.hard"),
    validate: |quota| validate_quota(&quota.field("spec")),
    validate_part: |quota, _| ["status.hard", "status.used"].iter().for_each(|path| amounts(&quota.field(path))),
    columns: &[computed("Request", |row| usage(row, false)), computed("Limit", |row| usage(row, true)), AGE],
    ..Rules::PLAIN
};

/// A resource that a device plugin or an operator defines.
pub(crate) fn is_extended(name: &str) -> bool {
    name.contains('/') && !name.contains("kubernetes.io/") && !name.starts_with("requests.")
}

pub(super) fn is_huge_pages(name: &str) -> bool {
    name.starts_with("hugepages-")
}

fn is_compute(name: &str) -> bool {
    COMPUTE.contains(&name) || is_huge_pages(name)
}

fn is_standard_for_quota(name: &str) -> bool {
    let bare = name.strip_prefix("requests.").or(name.strip_prefix("limits.")).unwrap_or(name);
    is_compute(bare) || is_counted(name) || name == "requests.storage"
}

fn is_counted(name: &str) -> bool {
    LEGACY_COUNTS.contains(&name) || matches!(name, "services.nodeports" | "services.loadbalancers")
}

fn resource_name(name: &str, is_standard: fn(&str) -> bool, purpose: &str) -> Vec<String> {
    let mut reasons = names::qualified_name(name);
    if !name.contains('/') && !is_standard(name) {
        if reasons.is_empty() && !is_standard_for_quota(name) && name != "storage" {
            reasons.push("must be a standard resource type or fully qualified".into());
        }
        reasons.push(format!("must be a standard resource for {purpose}"));
    }
    reasons
}

pub(super) fn container_resource_name(name: &str) -> Vec<String> {
    resource_name(name, is_compute, "containers")
}

/// An amount of the named resource.
pub(super) fn amount(field: &Field, name: &str) {
    let amount = field.quantity("").unwrap_or_default();
    if amount.is_negative() {
        field.invalid("must be greater than or equal to 0");
    }
    if (is_extended(name) || is_counted(name)) && amount != Quantity::from_value(amount.value()) {
        field.invalid("must be an integer");
    }
}

pub(super) fn amounts(list: &Field) {
    list.entries("").into_iter().for_each(|(name, _)| amount(&list.key(name), name));
}

fn default_limit(limit: &mut Value) {
    BOUNDS.iter().for_each(|bound| round_amounts(limit, bound));
    if limit["type"] == "Container" {
        for (to, from) in [("default", "max"), ("defaultRequest", "default"), ("defaultRequest", "min")] {
            for (name, amount) in limit[from].as_object().cloned().unwrap_or_default() {
                limit.map(to).entry(name).or_insert(amount);
            }
        }
    }
}

fn validate_limit(limit: &Field) {
    let kind = limit.text("type");
    limit.field("type").shaped(names::qualified_name);
    if !["Pod", "Container", "PersistentVolumeClaim"].contains(&kind) && !kind.contains('/') {
        limit.field("type").invalid("must be a standard limit type or fully qualified");
    }
    for bound in BOUNDS.map(|bound| limit.field(bound)).iter().filter(|_| matches!(kind, "Pod" | "Container")) {
        bound.entries("").into_iter().for_each(|(name, _)| bound.key(name).text_shaped(name, container_resource_name));
    }
    if kind == "Pod" {
        ["default", "defaultRequest"]
            .iter()
            .for_each(|path| limit.field(path).forbid("may not be specified when `type` is 'Pod'"));
    }
    if kind == "PersistentVolumeClaim" && !limit.has("min.storage") && !limit.has("max.storage") {
        limit.field("limits").required("either minimum or maximum storage value is required, but neither was provided");
    }
    let ascending =
        [("min", "min"), ("defaultRequest", "default request"), ("default", "default limit"), ("max", "max")];
    for [(lower, lower_noun), (upper, upper_noun)] in ascending.into_iter().array_combinations() {
        let ceilings = limit.resources(upper);
        for (name, value) in limit.resources(lower).iter() {
            if let Some(ceiling) = ceilings.get(name).filter(|ceiling| value > ceiling) {
                let detail = format!("{lower_noun} value {value} is greater than {upper_noun} value {ceiling}");
                limit.field(lower).key(name).invalid(detail);
            }
        }
    }
    let ratios = limit.field("maxLimitRequestRatio");
    for (name, ratio) in ratios.resources("").iter().filter(|(_, ratio)| **ratio < Quantity::from_value(1)) {
        ratios.key(name).invalid(format_args!("ratio {ratio} is less than 1"));
    }
}

fn validate_quota(spec: &Field) {
    let (hard, scopes) = (spec.field("hard"), spec.field("scopes"));
    for (name, _) in hard.entries("") {
        hard.key(name).text_shaped(name, |name| resource_name(name, is_standard_for_quota, "quota"));
    }
    amounts(&hard);
    scopes.texts("").into_iter().for_each(|name| scope(&scopes, name, &hard));
    for (one, other) in [("BestEffort", "NotBestEffort"), ("Terminating", "NotTerminating")] {
        if scopes.lists("", one) && scopes.lists("", other) {
            scopes.invalid("conflicting scopes");
        }
    }
    scopes.immutable();
    for expression in spec.each_unnumbered("scopeSelector.matchExpressions") {
        let (name, operator) = (expression.field("scopeName"), expression.field("operator"));
        scope(&name, name.str(), &hard);
        if !metadata::set_operator(&expression) {
            operator.invalid("not a valid selector operator");
        } else if !name.str().ends_with("Class") && operator.str() != "Exists" {
            operator.invalid(format_args!("must be 'Exists' when scope is {}", name.str()));
        }
    }
}

fn scope(field: &Field, scope: &str, hard: &Value) {
    let fits = |name: &str| match scope {
        "BestEffort" => name == "pods",
        "VolumeAttributesClass" => matches!(name, "persistentvolumeclaims" | "requests.storage"),
        _ => name == "pods" || name.ends_with("cpu") || name.ends_with("memory"),
    };
    if !SCOPES.contains(&scope) {
        field.invalid("unsupported scope");
    } else if hard.entries("").into_iter().any(|(name, _)| is_standard_for_quota(name) && !fits(name)) {
        field.invalid("unsupported scope applied to resource");
    }
}

fn usage(quota: &Row, limits: bool) -> String {
    let (hard, used) = (quota.resources("status.hard"), quota.resources("status.used"));
    let shown = hard.iter().filter(|(name, _)| name.starts_with("limits.") == limits);
    shown.map(|(name, most)| format!("{name}: {}/{most}", used.amount(name))).join(", ")
}
