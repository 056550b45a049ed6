//! Nodes, their Leases, and RuntimeClasses.

use std::collections::HashSet;

use itertools::Itertools;
use keelson_conventions::names;
use serde_json::{Value, json};

use super::limits::amounts;
use super::pod::placement::{TAINT_EFFECTS, toleration};
use super::pod::round_amounts;
use crate::check::Field;
use crate::json::{Json, JsonMut};
use crate::metadata;
use crate::rules::{Rules, Selectable};
use crate::table::{AGE, NONE, Row, UNKNOWN, computed, text};

pub(crate) static NODE: Rules = Rules {
    default,
    created_with_status: true,
    validate,
    validate_part: |node, _| status(&node.field("status")),
    selectable: &[Selectable::path("spec.unschedulable").or("false")],
    columns: &[
        computed("Status", readiness),
        computed("Roles", roles).or(NONE),
        AGE,
        text("Version", "status.nodeInfo.kubeletVersion"),
        computed("Internal-IP", |row| address(row, "InternalIP")).or(NONE).wide(),
        computed("External-IP", |row| address(row, "ExternalIP")).or(NONE).wide(),
        text("OS-Image", "status.nodeInfo.osImage").or(UNKNOWN).wide(),
        text("Kernel-Version", "status.nodeInfo.kernelVersion").or(UNKNOWN).wide(),
        text("Container-Runtime", "status.nodeInfo.containerRuntimeVersion").or(UNKNOWN).wide(),
    ],
    ..Rules::PLAIN
};

pub(crate) static LEASE: Rules = Rules {
    validate: |lease| {
        lease.field("spec.leaseDurationSeconds").positive();
        lease.non_negative(&["spec.leaseTransitions"]);
    },
    columns: &[text("Holder", "spec.holderIdentity"), AGE],
    ..Rules::PLAIN
};

pub(crate) static RUNTIME_CLASS: Rules = Rules {
    validate: |class| {
        class.field("handler").shaped(names::dns_label);
        class.field("handler").immutable();
        amounts(&class.field("overhead.podFixed"));
        metadata::labels(&class.field("scheduling.nodeSelector"));
        class.each("scheduling.tolerations").for_each(|each| toleration(&each));
    },
    columns: &[text("Handler", "handler"), AGE],
    ..Rules::PLAIN
};

fn default(node: &mut Value) {
    round_amounts(node, "status.capacity");
    round_amounts(node, "status.allocatable");
    node.fill("status.allocatable", node.at("status.capacity").clone());
    // `podCIDR` is the first of `podCIDRs`. Where they differ, the writer knew only the older field.
    let listed = node.at("spec.podCIDRs")[0].clone();
    if node.lacks("spec.podCIDR") {
        node.set("spec.podCIDR", listed);
    } else if *node.at("spec.podCIDR") != listed {
        node.set("spec.podCIDRs", json!([node.at("spec.podCIDR")]));
    }
}

fn validate(node: &Field) {
    let mut seen = HashSet::new();
    for taint in node.aliased("spec.taints", "metadata.taints").each("") {
        taint.field("key").shaped(names::qualified_name);
        taint.field("value").shaped(names::label_value);
        taint.field("effect").require_one_of(&TAINT_EFFECTS);
        if !seen.insert((taint.value.text("key"), taint.value.text("effect"))) {
            taint.duplicate();
        }
    }
    node.field("spec.podCIDRs").one_range_for_each_family();
    for (path, name) in [("spec.podCIDRs", "podCIDR"), ("spec.providerID", "providerID")] {
        if node.field(path).is_changed() && !node.before().lacks(path) {
            node.field(path).forbidden(format_args!(r#"node updates may not change {name} except from "" to valid"#));
        }
    }
    amounts(&node.field("status.capacity"));
}

fn status(status: &Field) {
    amounts(&status.field("capacity"));
    amounts(&status.field("allocatable"));
    let mut seen = HashSet::new();
    status.each("addresses").filter(|address| !seen.insert(address.value)).for_each(|address| address.duplicate());
}

fn readiness(node: &Row) -> String {
    let state = match node.condition("Ready").text("status") {
        "" => "Unknown",
        "True" => "Ready",
        _ => "NotReady",
    };
    if node.flag("spec.unschedulable") { format!("{state},SchedulingDisabled") } else { state.into() }
}

fn roles(node: &Row) -> String {
    let keyed =
        node.entries("metadata.labels").into_iter().filter_map(|(key, _)| key.strip_prefix("node-role.kubernetes.io/"));
    keyed.chain(node.label("kubernetes.io/role")).filter(|role| !role.is_empty()).sorted().dedup().join(",")
}

fn address(node: &Row, kind: &str) -> String {
    let first = node.items("status.addresses").iter().find(|address| address["type"] == kind);
    first.map(|address| address.shown("address")).unwrap_or_default()
}
