//! What an object takes from its class: priority, runtime, storage and ingress.

use std::cmp::Reverse;
use std::sync::Arc;

use serde_json::Value;

use crate::access::forbid;
use crate::json::{Json, JsonMut};
use crate::kinds::storage::is_default_class;
use crate::kinds::volume::{LEGACY_CLASS, class_of};
use crate::{Cluster, Denied};

const PRIORITY_CLASSES: &str = "priorityclasses.scheduling.k8s.io";
const STORAGE_CLASSES: &str = "storageclasses.storage.k8s.io";

fn default_priority_class(cluster: &dyn Cluster) -> Option<Arc<Value>> {
    let defaults = cluster.list(PRIORITY_CLASSES, "").into_iter().filter(|class| class.flag("globalDefault"));
    defaults.min_by_key(|class| class.int("value"))
}

pub(super) fn resolve_priority(pod: &mut Value, cluster: &dyn Cluster) -> Result<(), Denied> {
    let class = match pod.text("spec.priorityClassName") {
        "" => default_priority_class(cluster).unwrap_or_default(),
        name => match cluster.get(PRIORITY_CLASSES, "", name) {
            Some(class) => class,
            None => return forbid(format!("no PriorityClass with name {name} was found")),
        },
    };
    let policy = class["preemptionPolicy"].as_str().unwrap_or("PreemptLowerPriority");
    let computed: [(_, _, Value); 2] = [
        ("spec.priority", "integer value of priority", class.int("value").into()),
        ("spec.preemptionPolicy", "string value of PreemptionPolicy", policy.into()),
    ];
    for (path, what, value) in computed {
        if pod.has(path) && *pod.at(path) != value {
            return forbid(format!(
                "the {what} ({}) must not be provided in pod spec; \
                 priority admission controller computed {} from the given PriorityClass name",
                pod.shown(path),
                value.shown("")
            ));
        }
        pod.set(path, value);
    }
    pod.fill("spec.priorityClassName", class.at("metadata.name").clone());
    Ok(())
}

pub(super) fn check_only_default(class: &Value, cluster: &dyn Cluster) -> Result<(), Denied> {
    match default_priority_class(cluster) {
        Some(other) if class.flag("globalDefault") && other.name() != class.name() => {
            forbid(format!("PriorityClass {} is already marked as default. Only one default can exist", other.name()))
        }
        _ => Ok(()),
    }
}

pub(super) fn apply_runtime_class(pod: &mut Value, cluster: &dyn Cluster) -> Result<(), Denied> {
    let class = match pod.text("spec.runtimeClassName") {
        "" => Arc::default(),
        name => match cluster.get("runtimeclasses.node.k8s.io", "", name) {
            Some(class) => class,
            None => return forbid(format!("pod rejected: RuntimeClass {name:?} not found")),
        },
    };
    if !pod.lacks("spec.overhead") && pod.resources("spec.overhead") != class.resources("overhead.podFixed") {
        return forbid(if class.has("overhead") {
            "pod rejected: Pod's Overhead doesn't match RuntimeClass's defined Overhead"
        } else {
            "pod rejected: Pod Overhead set without corresponding RuntimeClass defined Overhead"
        });
    }
    pod.set("spec.overhead", class.at("overhead.podFixed").clone());
    for (key, value) in class.entries("scheduling.nodeSelector") {
        if let Some(own) = pod.map("spec.nodeSelector").insert(key.into(), value.clone()).filter(|own| own != value) {
            return forbid(format!(
                "conflict: runtimeClass.scheduling.nodeSelector[{key}] = {}; pod.spec.nodeSelector[{key}] = {}",
                value.text(""),
                own.text("")
            ));
        }
    }
    for toleration in class.items("scheduling.tolerations") {
        pod.include("spec.tolerations", toleration.clone());
    }
    Ok(())
}

/// The name of the newest class that is marked as a default.
fn newest_default(classes: &[Arc<Value>], is_default: fn(&Value) -> bool) -> Option<String> {
    let defaults = classes.iter().filter(|class| is_default(class));
    let newest = defaults.min_by_key(|class| (Reverse(class.text("metadata.creationTimestamp")), class.name()));
    newest.map(|class| class.name().to_owned())
}

pub(super) fn default_storage_class(claim: &mut Value, cluster: &dyn Cluster) {
    if !claim.has("spec.storageClassName") && claim.annotation(LEGACY_CLASS).is_none() {
        claim.set("spec.storageClassName", newest_default(&cluster.list(STORAGE_CLASSES, ""), is_default_class));
    }
}

pub(super) fn default_ingress_class(ingress: &mut Value, cluster: &dyn Cluster) {
    if !ingress.has("spec.ingressClassName") && ingress.annotation("kubernetes.io/ingress.class").is_none() {
        let classes = cluster.list("ingressclasses.networking.k8s.io", "");
        let is_default =
            |class: &Value| class.annotation("ingressclass.kubernetes.io/is-default-class") == Some("true");
        ingress.set("spec.ingressClassName", newest_default(&classes, is_default));
    }
}

pub(super) fn check_expansion(claim: &Value, old: Option<&Value>, cluster: &dyn Cluster) -> Result<(), Denied> {
    let size = |claim: &Value| claim.quantity("spec.resources.requests.storage");
    let expandable =
        || cluster.get(STORAGE_CLASSES, "", class_of(claim)).is_some_and(|class| class.flag("allowVolumeExpansion"));
    if old.is_some_and(|old| size(claim) > size(old)) && !expandable() {
        return forbid(
            "only dynamically provisioned pvc can be resized \
             and the storageclass that provisions the pvc must support resize",
        );
    }
    Ok(())
}
