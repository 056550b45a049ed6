//! A pod's row in `kubectl get`.

use std::collections::HashSet;

use serde_json::Value;

use super::{has_ended, is_sidecar};
use crate::json::Json;
use crate::table::{AGE, NONE, Printer, Row, computed, text};

pub(super) const COLUMNS: &[Printer] = &[
    computed("Ready", ready),
    computed("Status", |row| status(row)),
    computed("Restarts", restarts),
    AGE,
    text("IP", "status.podIP").or(NONE).wide(),
    text("Node", "spec.nodeName").or(NONE).wide(),
    text("Nominated Node", "status.nominatedNodeName").or(NONE).wide(),
    computed("Readiness Gates", readiness_gates).or(NONE).wide(),
];

/// Tells whether a container's status is a sidecar's.
fn sidecar_test(pod: &Value) -> impl Fn(&Value) -> bool {
    let containers = pod.by_name("spec.initContainers");
    move |status| containers.get(status.text("name")).is_some_and(|container| is_sidecar(container))
}

/// The position of the init container that the pod is waiting for.
fn pending_init(pod: &Value) -> Option<usize> {
    let of_sidecar = sidecar_test(pod);
    pod.items("status.initContainerStatuses").iter().position(|status| {
        let succeeded = status.has("state.terminated") && status.int("state.terminated.exitCode") == 0;
        !(succeeded || status.flag("started") && of_sidecar(status))
    })
}

/// The statuses that speak for the pod: those of the init containers until it is initialized, and then the rest.
fn current_statuses(pod: &Value) -> Vec<&Value> {
    let (init, of_sidecar) = (pod.items("status.initContainerStatuses").iter(), sidecar_test(pod));
    match pending_init(pod).filter(|_| !pod.is("Initialized")) {
        Some(position) => init.take(position + 1).collect(),
        None => init.filter(|status| of_sidecar(status)).chain(pod.items("status.containerStatuses")).collect(),
    }
}

fn is_serving(status: &Value) -> bool {
    status.flag("ready") && status.has("state.running")
}

fn ready(pod: &Row) -> String {
    let sidecars = pod.items("spec.initContainers").iter().filter(|container| is_sidecar(container)).count();
    let ready = current_statuses(pod).into_iter().filter(|status| is_serving(status)).count();
    format!("{ready}/{}", pod.items("spec.containers").len() + sidecars)
}

fn restarts(pod: &Row) -> String {
    let statuses = current_statuses(pod);
    let count: i64 = statuses.iter().map(|status| status.int("restartCount")).sum();
    match statuses.iter().filter_map(|status| status.time("lastState.terminated.finishedAt")).max() {
        Some(last) if count > 0 => format!("{count} ({} ago)", pod.since(last)),
        _ => count.to_string(),
    }
}

/// Why a container is not running, if its status says.
fn trouble(status: &Value) -> Option<String> {
    let ended = status.at("state.terminated");
    if ended.is_null() {
        status.at("state.waiting.reason").as_str().map(String::from)
    } else if !ended.lacks("reason") {
        Some(ended.shown("reason"))
    } else if ended.int("signal") != 0 {
        Some(format!("Signal:{}", ended.int("signal")))
    } else {
        Some(format!("ExitCode:{}", ended.int("exitCode")))
    }
}

fn status(pod: &Value) -> String {
    if pod.is_deleting() && pod.text("status.reason") == "NodeLost" {
        return "Unknown".into();
    }
    if pod.is_deleting() && !has_ended(pod) {
        return "Terminating".into();
    }
    let initializing = pending_init(pod).map(|position| {
        let why = trouble(&pod.at("status.initContainerStatuses")[position]).filter(|why| why != "PodInitializing");
        format!("Init:{}", why.unwrap_or(format!("{position}/{}", pod.items("spec.initContainers").len())))
    });
    let running = container_trouble(pod).filter(|_| initializing.is_none() || pod.is("Initialized"));
    running.or(initializing).unwrap_or_else(|| match pod.text("status.reason") {
        _ if pod.condition("PodScheduled")["reason"] == "SchedulingGated" => "SchedulingGated".into(),
        "" => pod.shown("status.phase"),
        reason => reason.into(),
    })
}

/// The first container's trouble. One that has merely completed does not hide the others.
fn container_trouble(pod: &Value) -> Option<String> {
    let statuses = pod.items("status.containerStatuses");
    let first = statuses.iter().find_map(trouble)?;
    if first != "Completed" {
        return Some(first);
    }
    let serving = statuses.iter().any(is_serving);
    match statuses.iter().find(|status| status.int("state.terminated.exitCode") != 0) {
        _ if serving && pod.is("Ready") => Some("Running".into()),
        Some(failed) => trouble(failed),
        None if serving => Some("NotReady".into()),
        None => Some(first),
    }
}

fn readiness_gates(pod: &Row) -> String {
    let gates = pod.items("spec.readinessGates");
    let met = pod.items("status.conditions").iter().filter(|condition| condition["status"] == "True");
    let met: HashSet<_> = met.map(|condition| condition.text("type")).collect();
    let open = gates.iter().filter(|gate| met.contains(gate.text("conditionType"))).count();
    if gates.is_empty() { String::new() } else { format!("{open}/{}", gates.len()) }
}
