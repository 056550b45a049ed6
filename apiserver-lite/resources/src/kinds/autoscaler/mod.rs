//! HorizontalPodAutoscalers. They are stored as `autoscaling/v2`; `v1` shows their CPU target.

mod v1;

use itertools::Itertools;
use keelson_conventions::names;
use serde_json::{Value, json};

use crate::check::Field;
use crate::json::{Json, JsonMut};
use crate::resource::View;
use crate::rules::Rules;
use crate::table::{AGE, NONE, Row, UNKNOWN, UNSET, computed, number, text};

const DEFAULT_CPU_PERCENT: i64 = 80;
/// Each type of metric, and the field that describes it.
const SOURCES: [(&str, &str); 5] = [
    ("ContainerResource", "containerResource"),
    ("External", "external"),
    ("Object", "object"),
    ("Pods", "pods"),
    ("Resource", "resource"),
];

pub(crate) const VIEW: View = View {
    of: "horizontalpodautoscalers.autoscaling",
    api_version: "autoscaling/v2",
    to_stored: v1::to_v2,
    from_stored: v1::from_v2,
};

const ANY_VERSION: Rules = Rules {
    complete_status: |status| status.fill("desiredReplicas", 0),
    columns: &[
        computed("Reference", |row| {
            format!("{}/{}", row.text("spec.scaleTargetRef.kind"), row.text("spec.scaleTargetRef.name"))
        }),
        computed("Targets", targets).or(NONE),
        text("MinPods", "spec.minReplicas").or(UNSET),
        number("MaxPods", "spec.maxReplicas").typed("string"),
        number("Replicas", "status.currentReplicas").typed("string"),
        AGE,
    ],
    ..Rules::PLAIN
};

pub(crate) static V2: Rules =
    Rules { default, validate: |autoscaler| validate(&autoscaler.field("spec")), ..ANY_VERSION };

pub(crate) static V1: Rules = Rules {
    default: |autoscaler| autoscaler.fill("spec.minReplicas", 1),
    validate: |autoscaler| validate(&autoscaler.field("spec").showing(&as_v2(autoscaler)["spec"])),
    ..ANY_VERSION
};

fn default(autoscaler: &mut Value) {
    autoscaler.fill("spec.minReplicas", 1);
    let target = json!({"type": "Utilization", "averageUtilization": DEFAULT_CPU_PERCENT});
    autoscaler.fill("spec.metrics", json!([{"type": "Resource", "resource": {"name": "cpu", "target": target}}]));
    let Some(behavior) = autoscaler.at_mut("spec.behavior") else { return };
    let policy = |kind, value| json!({"type": kind, "value": value, "periodSeconds": 15});
    behavior.fill("scaleUp.stabilizationWindowSeconds", 0);
    behavior.fill("scaleUp.selectPolicy", "Max");
    behavior.fill("scaleUp.policies", json!([policy("Pods", 4), policy("Percent", 100)]));
    behavior.fill("scaleDown.selectPolicy", "Max");
    behavior.fill("scaleDown.policies", json!([policy("Percent", 100)]));
}

fn as_v2(autoscaler: &Value) -> Value {
    let mut autoscaler = autoscaler.clone();
    if autoscaler["apiVersion"] == "autoscaling/v1" {
        v1::to_v2(&mut autoscaler);
    }
    autoscaler
}

fn validate(spec: &Field) {
    spec.field("minReplicas").at_least(1);
    let most = spec.field("maxReplicas");
    if most.int("") < 1 {
        most.invalid("must be greater than 0");
    }
    if most.int("") < spec.int("minReplicas") {
        most.invalid("must be greater than or equal to `minReplicas`");
    }
    spec.field("scaleTargetRef.kind").require_shaped(names::path_segment);
    spec.field("scaleTargetRef.name").require_shaped(names::path_segment);
    let version = spec.field("scaleTargetRef.apiVersion");
    if version.str().split('/').count() != 2 && spec.text("scaleTargetRef.kind") != "ReplicationController" {
        version.invalid("apiVersion must specify API group");
    }
    spec.each("metrics").for_each(|each| metric(&each));
    // Earlier releases stored what this refuses, and such an object must still be able to lose a finalizer.
    if !spec.is_update() || spec.is_changed() {
        spec.each("metrics").for_each(|each| usable_source(&each));
    }
    for rules in [spec.field("behavior.scaleUp"), spec.field("behavior.scaleDown")] {
        rules.field("stabilizationWindowSeconds").between(0, 3600);
        rules.field("selectPolicy").one_of(&["Disabled", "Max", "Min"]);
        for policy in rules.each("policies") {
            policy.field("type").one_of(&["Percent", "Pods"]);
            policy.field("value").positive();
            policy.field("periodSeconds").between(1, 1800);
        }
    }
}

fn metric(metric: &Field) {
    metric.field("type").require_one_of(&SOURCES.map(|(kind, _)| kind));
    for (kind, path) in SOURCES {
        let source = metric.field(path);
        if metric.text("type") != kind {
            source.forbid("must populate the given metric source only");
        } else if source.is_set() {
            source
                .field(if kind.ends_with("Resource") { "name" } else { "metric.name" })
                .require_shaped(names::path_segment);
            source.field("target.type").require_one_of(&["Utilization", "Value", "AverageValue"]);
            ["target.averageUtilization", "target.averageValue", "target.value"]
                .iter()
                .for_each(|path| source.field(path).positive());
        } else {
            source.required("must populate information for the given metric source");
        }
    }
}

/// Each type of metric has its own amounts, and would ignore any other.
fn usable_source(metric: &Field) {
    let Some((kind, path)) = SOURCES.into_iter().find(|(kind, _)| metric.text("type") == *kind) else { return };
    let Some(source) = metric.present(path) else { return };
    let amounts = ["target.value", "target.averageValue", "target.averageUtilization"].map(|path| source.field(path));
    let [value, average, utilization] = &amounts;
    match (kind, value.is_set(), average.is_set(), utilization.is_set()) {
        ("Pods", _, false, _) => average.required("must specify a positive target averageValue"),
        ("Object" | "External", false, false, _) => average.required("must set either a target value or averageValue"),
        ("External", true, true, _) => {
            value.forbidden("may not set both a target value for metric and a per-pod target")
        }
        ("Resource" | "ContainerResource", _, false, false) => {
            utilization.required("must set either a target raw value or a target utilization");
        }
        ("Resource" | "ContainerResource", _, true, true) => {
            average.forbidden("may not set both a target raw value and a target utilization");
        }
        _ => {}
    }
    match kind {
        "ContainerResource" => source.field("container").require_shaped(names::dns_label),
        "Object" => source.require_all(&["describedObject.kind", "describedObject.name"]),
        _ => {}
    }
}

fn targets(row: &Row) -> String {
    const SHOWN: usize = 2;
    let autoscaler = as_v2(row);
    let metrics = autoscaler.items("spec.metrics").iter().enumerate();
    let all =
        metrics.map(|(index, metric)| progress(metric, &autoscaler.at("status.currentMetrics")[index])).collect_vec();
    let shown = all.iter().take(SHOWN).join(", ");
    if all.len() > SHOWN { format!("{shown} + {} more...", all.len() - SHOWN) } else { shown }
}

/// As in `cpu: 12%/80%`.
fn progress(metric: &Value, status: &Value) -> String {
    let Some((kind, path)) = SOURCES.into_iter().find(|(kind, _)| metric["type"] == *kind) else {
        return "<unknown type>".into();
    };
    let (target, current) = (&metric[path]["target"], &status[path]["current"]);
    let measure =
        ["averageValue", "averageUtilization"].into_iter().find(|measure| target.has(measure)).unwrap_or("value");
    let unit = if measure == "averageUtilization" { "%" } else { "" };
    let [current, target] = [current, target]
        .map(|side| if side.has(measure) { format!("{}{unit}", side.shown(measure)) } else { UNKNOWN.into() });
    match kind {
        "Resource" | "ContainerResource" => format!("{}: {current}/{target}", metric[path].text("name")),
        "External" | "Object" if measure == "averageValue" => format!("{current}/{target} (avg)"),
        _ => format!("{current}/{target}"),
    }
}
