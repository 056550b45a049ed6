//! Conversion to and from `autoscaling/v1`, which has fields for the CPU target only. The rest travels in
//! annotations, so that a `v1` client's update loses nothing.

use keelson_schema::Schema;
use serde_json::{Value, json};

use super::SOURCES;
use crate::json::{Json, JsonMut};

const CARRIED: [(&str, &str); 4] = [
    ("spec.metrics", "autoscaling.alpha.kubernetes.io/metrics"),
    ("spec.behavior", "autoscaling.alpha.kubernetes.io/behavior"),
    ("status.currentMetrics", "autoscaling.alpha.kubernetes.io/current-metrics"),
    ("status.conditions", "autoscaling.alpha.kubernetes.io/conditions"),
];

/// For the spec and the status: the list of metrics, the `v1` field, and the word for a metric's amounts.
const SIDES: [(&str, &str, &str); 2] = [
    ("spec.metrics", "spec.targetCPUUtilizationPercentage", "target"),
    ("status.currentMetrics", "status.currentCPUUtilizationPercentage", "current"),
];

/// Each field of a metric's source, in `v2` and in `v1`.
fn renamed(source: &str, side: &str) -> [(String, String); 6] {
    let average = if source == "object" { "averageValue".into() } else { format!("{side}AverageValue") };
    [
        (format!("{side}.averageUtilization"), format!("{side}AverageUtilization")),
        (format!("{side}.averageValue"), average),
        (format!("{side}.value"), format!("{side}Value")),
        ("metric.name".into(), "metricName".into()),
        ("metric.selector".into(), if source == "external" { "metricSelector" } else { "selector" }.into()),
        ("describedObject".into(), "target".into()),
    ]
}

fn flatten(metric: &mut Value, side: &str) {
    for (_, name) in SOURCES {
        let Some(source) = metric.get_mut(name) else { continue };
        let fields = renamed(name, side).map(|(nested, flat)| (flat, source.remove(&nested)));
        source.remove(side);
        source.remove("metric");
        fields.into_iter().for_each(|(flat, value)| source.set(&flat, value));
    }
}

fn nest(metric: &mut Value, side: &str) {
    for (_, name) in SOURCES {
        let Some(source) = metric.get_mut(name) else { continue };
        let fields = renamed(name, side).map(|(nested, flat)| (nested, source.remove(&flat)));
        fields.into_iter().for_each(|(nested, value)| source.set(&nested, value));
        if side == "target" {
            let types = [("target.averageUtilization", "Utilization"), ("target.averageValue", "AverageValue")];
            source
                .set("target.type", types.iter().find(|(path, _)| source.has(path)).map_or("Value", |(_, kind)| kind));
        }
    }
}

pub(super) fn from_v2(autoscaler: &mut Value) {
    for (list, field, side) in SIDES {
        let Value::Array(mut metrics) = autoscaler.remove(list) else { continue };
        metrics.iter_mut().for_each(|metric| flatten(metric, side));
        let percent = format!("resource.{side}AverageUtilization");
        let is_cpu = |metric: &Value| metric.text("resource.name") == "cpu" && metric.has(&percent);
        if let Some(cpu) = metrics.iter().position(is_cpu) {
            autoscaler.set(field, metrics.remove(cpu).remove(&percent));
        }
        autoscaler.set(list, Some(metrics).filter(|rest| !rest.is_empty()));
    }
    for (path, key) in CARRIED {
        if autoscaler.has(path) {
            let text = autoscaler.remove(path).to_string();
            autoscaler.map("metadata.annotations").insert(key.into(), text.into());
        }
    }
    autoscaler.fill("status.currentReplicas", 0);
}

pub(super) fn to_v2(autoscaler: &mut Value) {
    let carried = take_carried(autoscaler);
    CARRIED.iter().for_each(|(path, _)| autoscaler.copy(path, &carried));
    for (list, field, side) in SIDES {
        if autoscaler.has(field) {
            let percent = autoscaler.remove(field);
            let mut metric =
                json!({"type": "Resource", "resource": {"name": "cpu", format!("{side}AverageUtilization"): percent}});
            nest(&mut metric, side);
            autoscaler.push(list, metric);
        }
    }
    if autoscaler.int("status.currentReplicas") == 0 {
        autoscaler.remove("status.currentReplicas");
    }
    super::default(autoscaler);
}

/// An annotation is free text, so what it holds counts only if it has the shape of the field that it stands for.
fn take_carried(autoscaler: &mut Value) -> Value {
    let mut carried = json!({});
    for (path, key) in CARRIED {
        let text = autoscaler.map("metadata.annotations").remove(key).unwrap_or_default();
        carried.set(path, serde_json::from_str::<Value>(text.text("")).ok());
    }
    if autoscaler.lacks("metadata.annotations") {
        autoscaler.remove("metadata.annotations");
    }
    for (list, _, side) in SIDES {
        carried.items_mut(list).iter_mut().for_each(|metric| nest(metric, side));
    }
    let schema = Schema::builtin("autoscaling/v2", "HorizontalPodAutoscaler");
    if schema.is_some_and(|schema| schema.normalize(&mut carried).is_ok()) { carried } else { Value::Null }
}
