//! The workloads that keep pods running: Deployments, ReplicaSets, StatefulSets, DaemonSets and their relatives.

use std::collections::BTreeSet;

use keelson_conventions::names;
use serde_json::{Value, json};

use super::{pod, volume};
use crate::check::Field;
use crate::json::{Json, JsonMut};
use crate::metadata;
use crate::resource::qualify;
use crate::rules::{Generation, Rules, Selectable};
use crate::table::{AGE, NONE, Printer, computed, label_list, number, selector_text};

pub(super) const CONTAINERS: Printer =
    computed("Containers", |row| row.joined("spec.template.spec.containers", "name")).wide();
pub(super) const IMAGES: Printer =
    computed("Images", |row| row.joined("spec.template.spec.containers", "image")).wide();
pub(super) const SELECTOR: Printer = computed("Selector", |row| selector_text(row, "spec.selector")).or(NONE).wide();
const READY: Printer =
    computed("Ready", |row| format!("{}/{}", row.int("status.readyReplicas"), row.int("spec.replicas")));
const DESIRED: Printer = number("Desired", "spec.replicas");
const CURRENT: Printer = number("Current", "status.replicas");
const READY_COUNT: Printer = number("Ready", "status.readyReplicas");

const WORKLOAD: Rules = Rules {
    complete_status: |status| status.fill("replicas", 0),
    validate_part: |workload, _| counts(&workload.field("status")),
    warnings: |workload| pod::template_warnings(workload, "spec.template"),
    ..Rules::GENERATIONAL
};

pub(crate) static DEPLOYMENT: Rules = Rules {
    // Annotations are copied to the ReplicaSets, so a change to them is work for the controller.
    generation: Generation::ContentAnd("metadata.annotations"),
    default: default_deployment,
    complete_status: |_| {},
    update: |deployment, update| {
        if update.part.is_some() {
            deployment.copy("metadata.labels", update.old);
        }
    },
    validate: |deployment| validate_deployment(&deployment.field("spec")),
    columns: &[
        READY,
        number("Up-to-date", "status.updatedReplicas").typed("string"),
        number("Available", "status.availableReplicas").typed("string"),
        AGE,
        CONTAINERS,
        IMAGES,
        SELECTOR,
    ],
    ..WORKLOAD
};

pub(crate) static REPLICA_SET: Rules = Rules {
    default: default_replicated,
    validate: |set| selecting_workload(&set.field("spec"), "ReplicaSet"),
    selectable: &[Selectable::path("status.replicas").or("0")],
    columns: &[DESIRED, CURRENT, READY_COUNT, AGE, CONTAINERS, IMAGES, SELECTOR],
    ..WORKLOAD
};

pub(crate) static REPLICATION_CONTROLLER: Rules = Rules {
    default: default_replication_controller,
    validate: |controller| validate_replication_controller(&controller.field("spec")),
    selectable: &[Selectable::path("status.replicas").or("0")],
    columns: &[
        DESIRED,
        CURRENT,
        READY_COUNT,
        AGE,
        CONTAINERS,
        IMAGES,
        computed("Selector", |row| label_list(row.at("spec.selector"))).or(NONE).wide(),
    ],
    ..WORKLOAD
};

pub(crate) static STATEFUL_SET: Rules = Rules {
    // Its name goes into its pods' host names.
    name: names::dns_label,
    default: default_stateful_set,
    complete_status: |status| ["replicas", "availableReplicas"].iter().for_each(|count| status.fill(count, 0)),
    validate: |set| validate_stateful_set(&set.field("spec")),
    columns: &[READY, AGE, CONTAINERS, IMAGES],
    ..WORKLOAD
};

pub(crate) static DAEMON_SET: Rules = Rules {
    default: default_daemon_set,
    complete_status: |status| {
        let counts = ["currentNumberScheduled", "numberMisscheduled", "desiredNumberScheduled", "numberReady"];
        counts.iter().for_each(|count| status.fill(count, 0));
    },
    create: |set, _, _| count_template_generation(set, &Value::Null),
    update: |set, update| count_template_generation(set, update.old),
    validate: |set| validate_daemon_set(&set.field("spec")),
    columns: &[
        number("Desired", "status.desiredNumberScheduled"),
        number("Current", "status.currentNumberScheduled"),
        number("Ready", "status.numberReady"),
        number("Up-to-date", "status.updatedNumberScheduled"),
        number("Available", "status.numberAvailable"),
        computed("Node Selector", |row| label_list(row.at("spec.template.spec.nodeSelector"))).or(NONE),
        AGE,
        CONTAINERS,
        IMAGES,
        SELECTOR,
    ],
    ..WORKLOAD
};

pub(crate) static CONTROLLER_REVISION: Rules = Rules {
    validate: |revision| {
        revision.non_negative(&["revision"]);
        if !revision.has("data") {
            revision.field("data").required("data is mandatory");
        }
        revision.field("data").immutable();
    },
    columns: &[
        computed("Controller", |row| controller_of(row)).or(NONE),
        number("Revision", "revision").typed("string"),
        AGE,
    ],
    ..Rules::PLAIN
};

fn controller_of(object: &Value) -> String {
    let owner = object.items("metadata.ownerReferences").iter().find(|owner| owner.flag("controller"));
    owner.map_or_else(String::new, |owner| {
        let group = owner.text("apiVersion").split_once('/').map_or("", |(group, _)| group);
        format!("{}/{}", qualify(&owner.text("kind").to_lowercase(), group), owner.text("name"))
    })
}

fn default_replicated(workload: &mut Value) {
    workload.fill("spec.replicas", 1);
    pod::default_template(workload, "spec.template");
}

fn default_deployment(deployment: &mut Value) {
    default_replicated(deployment);
    deployment.fill("spec.revisionHistoryLimit", 10);
    deployment.fill("spec.progressDeadlineSeconds", 600);
    let strategy = deployment.slot("spec.strategy");
    strategy.fill("type", "RollingUpdate");
    if strategy["type"] == "RollingUpdate" {
        strategy.fill("rollingUpdate.maxUnavailable", "25%");
        strategy.fill("rollingUpdate.maxSurge", "25%");
    }
}

fn default_replication_controller(controller: &mut Value) {
    controller.fill("spec.replicas", 1);
    if controller.has("spec.template") {
        pod::default_template(controller, "spec.template");
    }
    let labels = controller.at("spec.template.metadata.labels").clone();
    controller.fill("spec.selector", labels.clone());
    controller.fill("metadata.labels", labels);
}

fn default_stateful_set(set: &mut Value) {
    default_replicated(set);
    let spec = set.slot("spec");
    spec.fill("podManagementPolicy", "OrderedReady");
    spec.fill("revisionHistoryLimit", 10);
    spec.fill("persistentVolumeClaimRetentionPolicy.whenDeleted", "Retain");
    spec.fill("persistentVolumeClaimRetentionPolicy.whenScaled", "Retain");
    if spec.lacks("updateStrategy.type") {
        spec.set("updateStrategy.type", "RollingUpdate");
        spec.map("updateStrategy.rollingUpdate");
    }
    if spec.text("updateStrategy.type") == "RollingUpdate" && spec.has("updateStrategy.rollingUpdate") {
        spec.fill("updateStrategy.rollingUpdate.partition", 0);
    }
    for claim in spec.items_mut("volumeClaimTemplates") {
        claim.set("apiVersion", "v1");
        claim.set("kind", "PersistentVolumeClaim");
        volume::default_claim(claim);
    }
}

fn default_daemon_set(set: &mut Value) {
    pod::default_template(set, "spec.template");
    set.fill("spec.revisionHistoryLimit", 10);
    let strategy = set.slot("spec.updateStrategy");
    strategy.fill("type", "RollingUpdate");
    if strategy["type"] == "RollingUpdate" {
        strategy.fill("rollingUpdate.maxUnavailable", 1);
        strategy.fill("rollingUpdate.maxSurge", 0);
    }
}

/// Upstream's DaemonSet controller labels its pods with this count.
fn count_template_generation(set: &mut Value, old: &Value) {
    const KEY: &str = "deprecated.daemonset.template.generation";
    let before: i64 = old.annotation(KEY).and_then(|count| count.parse().ok()).unwrap_or_default();
    let count = before.saturating_add((set.at("spec.template") != old.at("spec.template")).into());
    set.map("metadata.annotations").insert(KEY.into(), count.to_string().into());
}

fn counts(status: &Field) {
    status.entries("").into_iter().for_each(|(name, _)| status.field(name).at_least(0));
}

/// What the workloads of the `apps` group share.
fn selecting_workload(spec: &Field, kind: &str) {
    spec.non_negative(&["replicas", "minReadySeconds", "revisionHistoryLimit"]);
    let selector = spec.field("selector");
    if !selector.is_set() {
        selector.required("");
    } else if selector.is_empty() {
        let noun = if kind == "ReplicaSet" { "deployment".into() } else { kind.to_lowercase() };
        selector.invalid(format_args!("empty selector is invalid for {noun}"));
    }
    metadata::label_selector(&selector);
    selects_template(spec);
    let owner = if kind == "Deployment" { "ReplicaSet" } else { kind };
    match spec.items("volumeClaimTemplates") {
        [] => lasting_template(&spec.field("template"), owner),
        claims => lasting_template(&spec.field("template").showing(&with_claims(spec.at("template"), claims)), owner),
    }
    if kind != "StatefulSet" {
        selector.immutable();
    }
}

/// A StatefulSet's template with the volumes that its pods will get, so that mounts of them can be checked.
fn with_claims(template: &Value, claims: &[Value]) -> Value {
    let claimed: BTreeSet<_> = claims.iter().map(Json::name).collect();
    let own = template.items("spec.volumes").iter().filter(|volume| !claimed.contains(volume.text("name"))).cloned();
    let added = claimed.iter().map(|name| json!({"name": name, "persistentVolumeClaim": {"claimName": name}}));
    let mut completed = template.clone();
    completed.set("spec.volumes", own.chain(added).collect::<Value>());
    completed
}

pub(super) fn selects_template(spec: &Field) {
    let labels = spec.field("template.metadata.labels");
    match spec.selector("selector") {
        Some(selector) if selector.matches_with(|key| labels.value[key].as_str()) => {}
        None if spec.has("selector") => spec.field("selector").invalid("invalid label selector"),
        _ => labels.invalid_as(labels.value.clone(), "`selector` does not match template `labels`"),
    }
}

/// A template for pods that are replaced, never finished.
fn lasting_template(template: &Field, owner: &str) {
    pod::validate_template(template);
    template.field("spec.restartPolicy").one_of(&["Always"]);
    template
        .field("spec.activeDeadlineSeconds")
        .forbid(format_args!("activeDeadlineSeconds in {owner} is not Supported"));
}

fn validate_replication_controller(spec: &Field) {
    spec.non_negative(&["replicas", "minReadySeconds"]);
    spec.field("selector").require();
    let (template, labels) = (spec.field("template"), spec.field("template.metadata.labels"));
    if template.require() {
        if spec.entries("selector").into_iter().any(|(key, value)| labels.value[key] != *value) {
            labels.invalid_as(labels.value.clone(), "`selector` does not match template `labels`");
        }
        lasting_template(&template, "ReplicationController");
    }
}

fn validate_deployment(spec: &Field) {
    selecting_workload(spec, "Deployment");
    let (strategy, rolling) = (spec.field("strategy"), spec.field("strategy.rollingUpdate"));
    match strategy.text("type") {
        "Recreate" if rolling.is_set() => rolling.forbidden("may not be specified when strategy `type` is 'Recreate'"),
        "Recreate" => {}
        "RollingUpdate" => {
            let unavailable = rolling.field("maxUnavailable");
            if (unavailable.count_or_share(), rolling.field("maxSurge").count_or_percent()) == (0, 0) {
                unavailable.invalid("may not be 0 when `maxSurge` is 0");
            }
        }
        _ => strategy.unsupported(&["Recreate", "RollingUpdate"]),
    }
    let deadline = spec.field("progressDeadlineSeconds");
    deadline.at_least(0);
    if deadline.int("") <= spec.int("minReadySeconds") {
        deadline.invalid("must be greater than minReadySeconds");
    }
}

fn validate_daemon_set(spec: &Field) {
    selecting_workload(spec, "DaemonSet");
    let (strategy, rolling) = (spec.field("updateStrategy"), spec.field("updateStrategy.rollingUpdate"));
    match strategy.text("type") {
        "OnDelete" => {}
        "RollingUpdate" => {
            let (unavailable, surge) = (rolling.field("maxUnavailable"), rolling.field("maxSurge"));
            match (unavailable.count_or_share(), surge.count_or_share()) {
                (0, 0) => unavailable.required("cannot be 0 when maxSurge is 0"),
                (0, _) | (_, 0) => {}
                _ => surge.invalid("may not be set when maxUnavailable is non-zero"),
            }
        }
        _ => strategy.unsupported(&["RollingUpdate", "OnDelete"]),
    }
}

fn validate_stateful_set(spec: &Field) {
    if !matches!(spec.text("podManagementPolicy"), "OrderedReady" | "Parallel") {
        spec.field("podManagementPolicy").invalid("must be 'OrderedReady' or 'Parallel'");
    }
    let (strategy, rolling) = (spec.field("updateStrategy"), spec.field("updateStrategy.rollingUpdate"));
    match strategy.text("type") {
        "OnDelete" if rolling.is_set() => rolling.invalid("only allowed for updateStrategy 'RollingUpdate'"),
        "OnDelete" | "RollingUpdate" => rolling.non_negative(&["partition"]),
        _ => strategy.invalid("must be 'RollingUpdate' or 'OnDelete'"),
    }
    if let Some(unavailable) = rolling.present("maxUnavailable").filter(|most| most.count_or_share() == 0) {
        unavailable.invalid("cannot be 0");
    }
    for path in ["persistentVolumeClaimRetentionPolicy.whenDeleted", "persistentVolumeClaimRetentionPolicy.whenScaled"]
    {
        spec.field(path).one_of(&["Retain", "Delete"]);
    }
    spec.non_negative(&["ordinals.start"]);
    spec.field("serviceName").shaped_if_set(names::dns_label);
    spec.each("volumeClaimTemplates").for_each(|claim| volume::claim_spec(&claim.field("spec")));
    selecting_workload(spec, "StatefulSet");
    let fixed = ["selector", "serviceName", "podManagementPolicy", "volumeClaimTemplates"];
    if fixed.iter().any(|path| spec.field(path).is_changed()) {
        spec.forbidden(
            "updates to statefulset spec for fields other than 'replicas', 'ordinals', 'template', 'updateStrategy', \
             'revisionHistoryLimit', 'persistentVolumeClaimRetentionPolicy' and 'minReadySeconds' are forbidden",
        );
    }
}
