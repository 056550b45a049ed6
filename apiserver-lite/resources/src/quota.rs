//! Resource quotas: what an object uses, whether a write fits, and the recount that gives usage back.

use itertools::Itertools;
use keelson_conventions::{QosClass, Quantity, Resources, pod_limits, pod_requests};
use serde_json::{Value, json};

use crate::access::forbid;
use crate::admission::Request;
use crate::json::{Json, JsonMut, resource_list};
use crate::kinds::limits::is_extended;
use crate::kinds::pod::{has_ended, resource_outline};
use crate::kinds::volume::class_of;
use crate::{Cluster, Denied, Subresource, service};

const CLAIMS: &str = "persistentvolumeclaims";
const BY_CLASS: &str = ".storageclass.storage.k8s.io/";
/// Counted under their bare names, as well as under `count/`.
pub(crate) const LEGACY_COUNTS: [&str; 7] =
    ["configmaps", CLAIMS, "pods", "replicationcontrollers", "resourcequotas", "secrets", "services"];

/// Checks a write against the namespace's quotas. Returns those that it draws on, with their new usage.
pub fn charge(request: &Request, object: &Value, cluster: &dyn Cluster) -> Result<Vec<Value>, Denied> {
    let resource = request.resource.storage_name();
    let may_grow = match request.subresource {
        None => request.old.is_none() || matches!(resource, "pods" | "services" | CLAIMS),
        Some(part) => part == Subresource::Resize,
    };
    if !may_grow || !request.resource.namespaced || resource == "events" {
        return Ok(Vec::new());
    }
    let mut charged = Vec::new();
    for quota in cluster.list("resourcequotas", request.namespace) {
        if !is_in_scope(&quota, resource, object) {
            continue;
        }
        let mut growth = usage(resource, object);
        if let Some(old) = request.old.filter(|old| is_in_scope(&quota, resource, old)) {
            growth -= &usage(resource, old);
        }
        if resource == "pods" && request.old.is_none() {
            require_declared(&quota, object)?;
        }
        charged.extend(draw(&quota, growth)?);
    }
    Ok(charged)
}

fn draw(quota: &Value, mut growth: Resources) -> Result<Option<Value>, Denied> {
    let (hard, mut used) = (quota.resources("spec.hard"), quota.resources("status.used"));
    growth.retain(|name, amount| hard.contains_key(name) && *amount > Quantity::ZERO);
    let unknown = growth.keys().filter(|name| !used.contains_key(*name)).join(",");
    if !unknown.is_empty() {
        return forbid(format!("status unknown for quota: {}, resources: {unknown}", quota.name()));
    }
    let exceeded =
        growth.keys().filter(|name| used.amount(name) + growth.amount(name) > hard.amount(name)).collect_vec();
    if !exceeded.is_empty() {
        let [requested, used, limited] = [&growth, &used, &hard]
            .map(|amounts| exceeded.iter().map(|name| format!("{name}={}", amounts.amount(name))).join(","));
        let name = quota.name();
        return forbid(format!("exceeded quota: {name}, requested: {requested}, used: {used}, limited: {limited}"));
    }
    Ok((!growth.is_empty()).then(|| {
        used += &growth;
        let mut quota = quota.clone();
        quota.set("status.used", resource_list(&used));
        quota
    }))
}

/// A quota on CPU or memory would mean nothing if a container could leave them out.
fn require_declared(quota: &Value, pod: &Value) -> Result<(), Denied> {
    if !pod.lacks("spec.resources.requests") || !pod.lacks("spec.resources.limits") {
        return Ok(());
    }
    let all = || pod.items("spec.containers").iter().chain(pod.items("spec.initContainers"));
    let silent_on = |name: &str| {
        let (side, resource) = name.split_once('.').unwrap_or(("requests", name));
        let silent = all().filter(|container| !container["resources"][side].has(resource));
        let names = silent.map(|container| container.text("name")).sorted().join(",");
        (matches!(resource, "cpu" | "memory") && !names.is_empty()).then(|| format!("{name} for: {names}"))
    };
    let missing = quota.entries("spec.hard").into_iter().filter_map(|(name, _)| silent_on(name)).join("; ");
    if missing.is_empty() { Ok(()) } else { forbid(format!("failed quota: {}: must specify {missing}", quota.name())) }
}

/// The qualified names of the resources whose objects the quota counts.
pub fn counted(quota: &Value) -> Vec<String> {
    quota.entries("spec.hard").into_iter().map(|(name, _)| source_of(name).to_owned()).sorted().dedup().collect()
}

fn source_of(name: &str) -> &str {
    match name.strip_prefix("count/") {
        Some(resource) => resource,
        None if LEGACY_COUNTS.contains(&name) => name,
        None if name.starts_with("services.") => "services",
        None if name == "requests.storage" || name.contains(BY_CLASS) => CLAIMS,
        None => "pods",
    }
}

/// The quota's `status`, counted afresh.
pub fn status(quota: &Value, cluster: &dyn Cluster) -> Value {
    let hard = quota.resources("spec.hard");
    let mut total = Resources::default();
    for resource in counted(quota) {
        for object in cluster.list(&resource, quota.namespace()) {
            if is_in_scope(quota, &resource, &object) {
                total += &usage(&resource, &object);
            }
        }
    }
    let used: Resources = hard.keys().map(|name| (name.clone(), total.amount(name))).collect();
    if hard.is_empty() { json!({}) } else { json!({"hard": resource_list(&hard), "used": resource_list(&used)}) }
}

fn usage(resource: &str, object: &Value) -> Resources {
    let count = |count: usize| Quantity::from_value(count as i64);
    let mut used = Resources::from_iter([(format!("count/{resource}"), count(1))]);
    if resource == "pods" && has_ended(object) {
        return used;
    }
    if LEGACY_COUNTS.contains(&resource) {
        used.insert(resource.into(), count(1));
    }
    match resource {
        "pods" => add_compute(&mut used, object),
        "services" => {
            let ports = object.items("spec.ports").iter();
            let node_ports = ports.filter(|port| service::allocates_node_ports(object) || port.has("nodePort")).count();
            used.insert("services.nodeports".into(), count(node_ports));
            used.insert("services.loadbalancers".into(), count((object.text("spec.type") == "LoadBalancer").into()));
        }
        CLAIMS => {
            let sizes = ["spec.resources.requests.storage", "status.allocatedResources.storage"];
            let size = sizes.iter().filter_map(|path| object.quantity(path)).max().unwrap_or_default();
            used.insert("requests.storage".into(), size);
            used.insert(format!("{}{BY_CLASS}requests.storage", class_of(object)), size);
            used.insert(format!("{}{BY_CLASS}{CLAIMS}", class_of(object)), count(1));
        }
        _ => {}
    }
    used
}

fn add_compute(used: &mut Resources, pod: &Value) {
    let spec = resource_outline(&pod["spec"]);
    for (name, amount) in pod_requests(&spec).0 {
        used.insert(format!("requests.{name}"), amount);
        if !is_extended(&name) {
            used.insert(name, amount);
        }
    }
    let limits = pod_limits(&spec).0.into_iter().filter(|(name, _)| !is_extended(name));
    used.extend(limits.map(|(name, amount)| (format!("limits.{name}"), amount)));
}

fn is_in_scope(quota: &Value, resource: &str, object: &Value) -> bool {
    let plain = quota.texts("spec.scopes").into_iter().map(|name| json!({"scopeName": name, "operator": "Exists"}));
    let mut scopes = plain.chain(quota.items("spec.scopeSelector.matchExpressions").iter().cloned());
    let is_best_effort = || QosClass::of(&resource_outline(&object["spec"])) == QosClass::BestEffort;
    scopes.all(|scope| match (resource, scope.text("scopeName")) {
        ("pods", "Terminating") => object.has("spec.activeDeadlineSeconds"),
        ("pods", "NotTerminating") => !object.has("spec.activeDeadlineSeconds"),
        ("pods", "BestEffort") => is_best_effort(),
        ("pods", "NotBestEffort") => !is_best_effort(),
        ("pods", "PriorityClass") => selects_class(&scope, object.text("spec.priorityClassName")),
        ("pods", "CrossNamespacePodAffinity") => looks_across_namespaces(object),
        (CLAIMS, "VolumeAttributesClass") => selects_class(&scope, object.text("spec.volumeAttributesClassName")),
        _ => false,
    })
}

fn selects_class(scope: &Value, class: &str) -> bool {
    match scope.text("operator") {
        "In" => scope.lists("values", class),
        "NotIn" => !scope.lists("values", class),
        "Exists" => !class.is_empty(),
        _ => class.is_empty(),
    }
}

fn looks_across_namespaces(pod: &Value) -> bool {
    ["spec.affinity.podAffinity", "spec.affinity.podAntiAffinity"].iter().map(|path| pod.at(path)).any(|affinity| {
        let preferred = affinity.items("preferredDuringSchedulingIgnoredDuringExecution").iter();
        let required = affinity.items("requiredDuringSchedulingIgnoredDuringExecution").iter();
        let mut terms = required.chain(preferred.map(|weighted| &weighted["podAffinityTerm"]));
        terms.any(|term| term.has("namespaceSelector") || !term.lacks("namespaces"))
    })
}
