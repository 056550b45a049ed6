//! Pods, and the templates that workloads make them from.

mod columns;
mod container;
mod defaults;
mod lifecycle;
pub(crate) mod placement;
pub(crate) mod references;
mod requirements;
mod security;
mod spec;
mod update;
pub(crate) mod volumes;
mod warnings;

use k8s_openapi::api::core::v1::{Container, PodSpec, ResourceRequirements};
use serde_json::Value;

pub(crate) use defaults::{round_amounts, template as default_template};
pub use lifecycle::{bind, mark_evicted};
pub(crate) use spec::template as validate_template;
pub(crate) use warnings::about as template_warnings;

use crate::json::Json;
use crate::rules::{Rules, Selectable};
use crate::table::{NONE, computed, label_list};

pub(crate) const APP_ARMOR_ANNOTATION: &str = "container.apparmor.security.beta.kubernetes.io/";
const MIRROR: &str = "kubernetes.io/config.mirror";
const CONTAINER_LISTS: [&str; 3] = ["initContainers", "containers", "ephemeralContainers"];

pub(crate) static POD: Rules = Rules {
    default: defaults::pod,
    create: lifecycle::create,
    update: lifecycle::update,
    grace_period: lifecycle::grace_period,
    validate: spec::pod,
    validate_part: update::part,
    warnings: |pod| warnings::about(pod, ""),
    selectable: &[
        Selectable::path("spec.nodeName"),
        Selectable::path("spec.restartPolicy"),
        Selectable::path("spec.schedulerName"),
        Selectable::path("spec.serviceAccountName"),
        Selectable::path("spec.hostNetwork").or("false"),
        Selectable::path("status.phase"),
        Selectable::path("status.podIP"),
        Selectable::path("status.nominatedNodeName"),
    ],
    columns: columns::COLUMNS,
    ..Rules::GENERATIONAL
};

pub(crate) static TEMPLATE: Rules = Rules {
    default: |object| defaults::template(object, "template"),
    validate: |object| spec::template(&object.field("template")),
    warnings: |object| warnings::about(object, "template"),
    columns: &[
        computed("Containers", |row| row.joined("template.spec.containers", "name")),
        computed("Images", |row| row.joined("template.spec.containers", "image")),
        computed("Pod Labels", |row| label_list(row.at("template.metadata.labels"))).or(NONE),
    ],
    ..Rules::GENERATIONAL
};

/// The containers of all three kinds.
pub(crate) fn containers(spec: &Value) -> impl Iterator<Item = &Value> {
    CONTAINER_LISTS.iter().flat_map(|list| spec.items(list))
}

pub(crate) fn is_mirror(pod: &Value) -> bool {
    pod.annotation(MIRROR).is_some()
}

pub(crate) fn has_ended(pod: &Value) -> bool {
    matches!(pod.text("status.phase"), "Succeeded" | "Failed")
}

fn is_sidecar(init_container: &Value) -> bool {
    init_container["restartPolicy"] == "Always"
}

/// Just enough of a spec to work out its requests, limits and class of service.
pub(crate) fn resource_outline(spec: &Value) -> PodSpec {
    let requirements = |holder: &Value| ResourceRequirements {
        requests: Some(holder.resources("resources.requests").to_api()),
        limits: Some(holder.resources("resources.limits").to_api()),
        claims: None,
    };
    let outline = |container: &Value| Container {
        resources: Some(requirements(container)),
        restart_policy: container["restartPolicy"].as_str().map(String::from),
        ..Container::default()
    };
    PodSpec {
        containers: spec.items("containers").iter().map(outline).collect(),
        init_containers: Some(spec.items("initContainers").iter().map(outline).collect()),
        resources: Some(requirements(spec)),
        overhead: Some(spec.resources("overhead").to_api()),
        ..PodSpec::default()
    }
}
