//! A namespace's LimitRanges: defaults for containers, and bounds on containers, pods and claims.

use std::sync::Arc;

use keelson_conventions::{Quantity, Resources, pod_limits, pod_requests};
use serde_json::Value;

use crate::Denied;
use crate::access::forbid;
use crate::error::summarize;
use crate::json::{Json, JsonMut};
use crate::kinds::pod::resource_outline;

fn limits_for<'a>(kind: &'a str, ranges: &'a [Arc<Value>]) -> impl Iterator<Item = &'a Value> {
    ranges.iter().flat_map(|range| range.items("spec.limits")).filter(move |limit| limit["type"] == kind)
}

pub(super) fn apply_defaults(pod: &mut Value, ranges: &[Arc<Value>]) {
    let mut notes = Vec::new();
    for limit in limits_for("Container", ranges) {
        for (list, noun) in [("spec.containers", "container"), ("spec.initContainers", "init container")] {
            for container in pod.items_mut(list) {
                for (side, defaults) in [("request", "defaultRequest"), ("limit", "default")] {
                    let added = add_missing(container, &format!("resources.{side}s"), &limit[defaults]);
                    if !added.is_empty() {
                        notes.push(format!("{} {side} for {noun} {}", added.join(", "), container.text("name")));
                    }
                }
            }
        }
    }
    if !notes.is_empty() {
        let note = format!("LimitRanger plugin set: {}", notes.join("; "));
        pod.map("metadata.annotations").insert("kubernetes.io/limit-ranger".into(), note.into());
    }
}

fn add_missing<'a>(container: &mut Value, path: &str, defaults: &'a Value) -> Vec<&'a str> {
    let mut missing = defaults.entries("");
    missing.retain(|(name, _)| container.at(path)[name].is_null());
    for (name, amount) in &missing {
        container.map(path).insert((*name).into(), (*amount).clone());
    }
    missing.into_iter().map(|(name, _)| name).collect()
}

pub(super) fn check_pod(pod: &Value, ranges: &[Arc<Value>]) -> Result<(), Denied> {
    let mut faults = Vec::new();
    for limit in limits_for("Container", ranges) {
        for container in pod.items("spec.containers").iter().chain(pod.items("spec.initContainers")) {
            let (requests, limits) =
                (container.resources("resources.requests"), container.resources("resources.limits"));
            faults.extend(breaches(limit, &requests, &limits));
        }
    }
    for limit in limits_for("Pod", ranges) {
        let mut spec = resource_outline(&pod["spec"]);
        spec.overhead = None;
        faults.extend(breaches(limit, &pod_requests(&spec), &pod_limits(&spec)));
    }
    verdict(faults)
}

pub(super) fn check_claim(claim: &Value, ranges: &[Arc<Value>]) -> Result<(), Denied> {
    let requests = claim.resources("spec.resources.requests");
    let faults = limits_for("PersistentVolumeClaim", ranges).flat_map(|limit| breaches(limit, &requests, &requests));
    // A claim has a request only, which stands in for the limit as well.
    verdict(faults.map(|fault| fault.replace("but limit is", "but request is")).collect())
}

fn verdict(faults: Vec<String>) -> Result<(), Denied> {
    if faults.is_empty() { Ok(()) } else { forbid(summarize(faults)) }
}

fn breaches(limit: &Value, requests: &Resources, limits: &Resources) -> Vec<String> {
    type Bound = fn(Quantity, Option<Quantity>, Option<Quantity>) -> Option<String>;
    let kind = limit.text("type");
    let mut faults = Vec::new();
    for (field, bound) in [("min", below as Bound), ("max", above), ("maxLimitRequestRatio", too_far_apart)] {
        for (name, &amount) in limit.resources(field).iter() {
            let Some(fault) = bound(amount, requests.get(name).copied(), limits.get(name).copied()) else { continue };
            faults.push(match field {
                "min" => format!("minimum {name} usage per {kind} is {amount}{fault}"),
                "max" => format!("maximum {name} usage per {kind} is {amount}{fault}"),
                _ => format!("{name} max limit to request ratio per {kind} is {amount}, but {fault}"),
            });
        }
    }
    faults
}

fn below(least: Quantity, request: Option<Quantity>, limit: Option<Quantity>) -> Option<String> {
    match (request, limit) {
        (None, _) => Some(".  No request is specified".into()),
        (Some(request), _) if request < least => Some(format!(", but request is {request}")),
        (_, Some(limit)) if limit < least => Some(format!(", but limit is {limit}")),
        _ => None,
    }
}

fn above(most: Quantity, request: Option<Quantity>, limit: Option<Quantity>) -> Option<String> {
    match (request, limit) {
        (_, None) => Some(".  No limit is specified".into()),
        (_, Some(limit)) if limit > most => Some(format!(", but limit is {limit}")),
        (Some(request), _) if request > most => Some(format!(", but request is {request}")),
        _ => None,
    }
}

fn too_far_apart(ratio: Quantity, request: Option<Quantity>, limit: Option<Quantity>) -> Option<String> {
    let milli = |amount: Option<Quantity>| i128::from(amount.unwrap_or_default().milli_value());
    match (milli(request), milli(limit)) {
        (0, _) => Some("no request is specified or request is 0".into()),
        (_, 0) => Some("no limit is specified or limit is 0".into()),
        (request, limit) if limit * 1000 > request * milli(Some(ratio)) => {
            Some(format!("provided ratio is {:.6}", limit as f64 / request as f64))
        }
        _ => None,
    }
}
