//! Validation of requests and limits.

use std::collections::{HashMap, HashSet};

use keelson_conventions::{Quantity, pod_requests};
use serde_json::Value;

use super::resource_outline;
use crate::check::Field;
use crate::json::Json;
use crate::kinds::limits::{amount, container_resource_name, is_extended, is_huge_pages};

const SIZE_DIVISORS: [&str; 13] = ["1", "1k", "1M", "1G", "1T", "1P", "1E", "1Ki", "1Mi", "1Gi", "1Ti", "1Pi", "1Ei"];

pub(super) fn of_container(container: &Field, spec: &Value, claims: &HashMap<&str, &Value>) {
    let resources = container.field("resources");
    requirements(&resources);
    for claim in resources.each("claims") {
        if !claims.contains_key(claim.text("name")) {
            claim.showing(claim.at("name")).not_found();
        }
    }
    let mut seen = HashSet::new();
    for policy in container.each("resizePolicy") {
        policy.aliased("resourceName", "").unique(&mut seen);
    }
    for policy in container.each_unnumbered("resizePolicy") {
        policy.aliased("resourceName", "").require_one_of(&["cpu", "memory"]);
        policy.aliased("restartPolicy", "").require_one_of(&["NotRequired", "RestartContainer"]);
        if spec["restartPolicy"] == "Never" && policy.text("restartPolicy") != "NotRequired" {
            policy.field("restartPolicy").invalid("must be 'NotRequired' when `restartPolicy` is 'Never'");
        }
    }
}

fn requirements(resources: &Field) {
    let (limits, requests) = (resources.field("limits"), resources.field("requests"));
    for list in [limits, requests] {
        for (name, _) in list.entries("") {
            list.key(name).text_shaped(name, container_resource_name);
            amount(&list.key(name), name);
            whole_pages(&list.key(name), name);
        }
    }
    let (limited, requested) = (limits.resources(""), requests.resources(""));
    for (name, request) in requested.iter() {
        let is_exclusive = is_extended(name) || is_huge_pages(name);
        match limited.get(name) {
            Some(limit) if is_exclusive && request != limit => {
                requests.invalid_as(request.to_string(), format_args!("must be equal to {name} limit of {limit}"));
            }
            Some(limit) if request > limit => requests
                .invalid_as(request.to_string(), format_args!("must be less than or equal to {name} limit of {limit}")),
            None if is_exclusive => limits.required("Limit must be set for non overcommitable resources"),
            _ => {}
        }
    }
    let names = || limited.keys().chain(requested.keys());
    if names().any(|name| is_huge_pages(name)) && !names().any(|name| name == "cpu" || name == "memory") {
        resources.forbidden("HugePages require cpu or memory");
    }
}

fn whole_pages(amount: &Field, name: &str) {
    let Some(page) = name.strip_prefix("hugepages-") else { return };
    let page = page.parse::<Quantity>().unwrap_or_default().value();
    if page <= 0 || amount.quantity("").unwrap_or_default().value() % page != 0 {
        amount.invalid(format_args!("{} is not positive integer multiple of {name}", amount.str()));
    }
}

/// The pod's own requests and limits, within which its containers' must fit.
pub(super) fn of_pod(spec: &Field) {
    let Some(resources) = spec.filled("resources") else { return };
    requirements(&resources);
    resources.field("claims").forbid("claims may not be set for Resources at pod-level");
    for list in [resources.field("limits"), resources.field("requests")] {
        for (name, _) in list.entries("").into_iter().filter(|(name, _)| !is_huge_pages(name)) {
            list.key(name).showing(&name.into()).one_of(&["cpu", "hugepages-", "memory"]);
        }
    }
    let mut outline = resource_outline(spec);
    (outline.resources, outline.overhead) = (None, None);
    let (needed, requests) = (pod_requests(&outline), resources.field("requests"));
    for (name, _) in requests.resources("").iter().filter(|(name, own)| **own < needed.amount(name)) {
        let needed = needed.amount(name);
        requests
            .key(name)
            .invalid(format_args!("must be greater than or equal to aggregate container requests of {needed}"));
    }
    for (name, most) in resources.resources("limits").iter() {
        for container in spec.each("containers") {
            let limits = container.field("resources.limits");
            if limits.key(name).quantity("").is_some_and(|limit| limit > *most) {
                limits.key(name).invalid(format_args!("must be less than or equal to pod limits of {most}"));
            }
        }
    }
}

/// A reference from the downward API to a request or limit.
pub(super) fn field_reference(reference: &Field) {
    let resource = reference.field("resource");
    let name = resource.str().strip_prefix("limits.").or(resource.str().strip_prefix("requests.")).unwrap_or_default();
    if !is_huge_pages(name) {
        resource.require_one_of(&[
            "limits.cpu",
            "limits.ephemeral-storage",
            "limits.memory",
            "requests.cpu",
            "requests.ephemeral-storage",
            "requests.memory",
        ]);
    }

    let Some(divisor) = reference.quantity("divisor").filter(|divisor| *divisor != Quantity::ZERO) else { return };
    let (allowed, listed) = match name {
        "" => return,
        "cpu" => (&["1m", "1"][..], "1m and 1".to_owned()),
        _ => (&SIZE_DIVISORS[..], SIZE_DIVISORS.join(", ")),
    };
    if !allowed.contains(&divisor.to_string().as_str()) {
        let detail = format!("only divisor's values {listed} are supported with the {name} resource");
        reference.field("divisor").invalid_as(resource.str(), detail);
    }
}
