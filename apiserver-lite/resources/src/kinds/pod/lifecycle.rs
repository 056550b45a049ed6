//! What the server itself writes into a pod, from its creation to its deletion.

use std::collections::HashMap;

use jiff::Timestamp;
use keelson_conventions::QosClass;
use serde_json::{Value, json};

use super::{APP_ARMOR_ANNOTATION, CONTAINER_LISTS, has_ended, resource_outline};
use crate::json::{Json, JsonMut};
use crate::resource::keep_all_but;
use crate::rules::Update;
use crate::{Subresource, User};

pub(super) fn create(pod: &mut Value, _: &User, now: Timestamp) {
    let class = QosClass::of(&resource_outline(&pod["spec"]));
    pod.set("status", json!({"phase": "Pending", "qosClass": class.as_str()}));
    if !pod.lacks("spec.schedulingGates") {
        let message = "Scheduling is blocked due to non-empty scheduling gates";
        let gated = json!({"type": "PodScheduled", "status": "False", "reason": "SchedulingGated", "message": message});
        pod.set_condition(gated, now);
    }
    resolve_label_keys(pod);
    adopt_app_armor_annotations(pod);
}

/// Turns `matchLabelKeys` and `mismatchLabelKeys` into plain requirements on the pod's own label values.
fn resolve_label_keys(pod: &mut Value) {
    if !pod.has("spec.affinity") && !pod.has("spec.topologySpreadConstraints") {
        return;
    }
    let labels = pod.at("metadata.labels").clone();
    let resolve = |term: &mut Value| {
        for (keys, operator) in [("matchLabelKeys", "In"), ("mismatchLabelKeys", "NotIn")] {
            let known = term.texts(keys).into_iter().filter(|key| term.has("labelSelector") && labels[key].is_string());
            let added: Vec<_> =
                known.map(|key| json!({"key": key, "operator": operator, "values": [labels[key]]})).collect();
            added.into_iter().for_each(|requirement| term.include("labelSelector.matchExpressions", requirement));
        }
    };
    pod.items_mut("spec.topologySpreadConstraints").iter_mut().for_each(resolve);
    for path in ["spec.affinity.podAffinity", "spec.affinity.podAntiAffinity"] {
        let Some(affinity) = pod.at_mut(path) else { continue };
        affinity.items_mut("requiredDuringSchedulingIgnoredDuringExecution").iter_mut().for_each(resolve);
        let preferred = affinity.items_mut("preferredDuringSchedulingIgnoredDuringExecution").iter_mut();
        preferred.filter_map(|weighted| weighted.get_mut("podAffinityTerm")).for_each(resolve);
    }
}

/// Copies each old-style AppArmor annotation into its container's field, so that a kubelet need read only one.
fn adopt_app_armor_annotations(pod: &mut Value) {
    let profile = |(key, value): (&str, &Value)| {
        let container = key.strip_prefix(APP_ARMOR_ANNOTATION)?.to_owned();
        let profile = match value.text("") {
            "unconfined" => json!({"type": "Unconfined"}),
            "runtime/default" => json!({"type": "RuntimeDefault"}),
            other => json!({"type": "Localhost", "localhostProfile": other.strip_prefix("localhost/")?}),
        };
        (profile != *pod.at("spec.securityContext.appArmorProfile")).then_some((container, profile))
    };
    let mut profiles: HashMap<_, _> = pod.entries("metadata.annotations").into_iter().filter_map(profile).collect();
    for list in CONTAINER_LISTS {
        for container in pod.slot("spec").items_mut(list) {
            let profile = profiles.remove(container.text("name"));
            container.fill("securityContext.appArmorProfile", profile);
        }
    }
}

pub(super) fn update(pod: &mut Value, &Update { old, part, .. }: &Update) {
    match part {
        Some(Subresource::Status) => {
            pod.copy("metadata.ownerReferences", old);
            pod.copy("metadata.deletionTimestamp", old);
            pod.fill("status.qosClass", old.at("status.qosClass").clone());
        }
        Some(Subresource::EphemeralContainers) => keep_all_but(pod, old, &["spec.ephemeralContainers"]),
        Some(Subresource::Resize) => keep_all_but_resources(pod, old),
        _ => {}
    }
}

/// Containers that were added, removed or moved stay as they came, for validation to refuse.
fn keep_all_but_resources(pod: &mut Value, old: &Value) {
    let lists = ["spec.containers", "spec.initContainers"];
    keep_all_but(pod, old, &lists);
    for list in lists {
        for (new, old) in
            pod.items_mut(list).iter_mut().zip(old.items(list)).filter(|(new, old)| new["name"] == old["name"])
        {
            let mut resized = std::mem::replace(new, old.clone());
            for field in ["resources", "resizePolicy"] {
                new.set(field, resized.remove(field));
            }
        }
    }
}

/// A pod with nothing running has nothing to wait for.
pub(super) fn grace_period(pod: &Value, requested: Option<i64>) -> Option<i64> {
    if pod.lacks("spec.nodeName") || has_ended(pod) {
        return Some(0);
    }
    let seconds = requested.unwrap_or(pod.int("spec.terminationGracePeriodSeconds"));
    Some(if seconds < 0 { 1 } else { seconds })
}

/// Assigns the pod to the Binding's target, or says what conflicts with that.
pub fn bind(pod: &mut Value, binding: &Value, now: Timestamp) -> Result<(), String> {
    let name = pod.name();
    for (path, what) in [("metadata.uid", "UID"), ("metadata.resourceVersion", "ResourceVersion")] {
        let (wanted, actual) = (binding.text(path), pod.text(path));
        if !wanted.is_empty() && wanted != actual {
            return Err(format!(
                "Precondition failed: {what} in precondition: {wanted}, {what} in object meta: {actual}"
            ));
        }
    }
    if pod.is_deleting() {
        return Err(format!("pod {name} is being deleted, cannot be assigned to a host"));
    }
    if !pod.lacks("spec.nodeName") {
        return Err(format!("pod {name} is already assigned to node {:?}", pod.text("spec.nodeName")));
    }
    if !pod.lacks("spec.schedulingGates") {
        return Err(format!("pod {name} has non-empty .spec.schedulingGates"));
    }
    pod.set("spec.nodeName", binding.text("target.name"));
    for (key, value) in binding.entries("metadata.annotations") {
        pod.map("metadata.annotations").insert(key.into(), value.clone());
    }
    pod.set_condition(json!({"type": "PodScheduled", "status": "True"}), now);
    Ok(())
}

/// Tells the pod's controller that its end is an eviction, not a failure.
pub fn mark_evicted(pod: &mut Value, now: Timestamp) {
    let (reason, message) = ("EvictionByEvictionAPI", "Eviction API: evicting");
    pod.set_condition(json!({"type": "DisruptionTarget", "status": "True", "reason": reason, "message": message}), now);
}
