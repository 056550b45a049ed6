//! What protects a pod from being displaced: PriorityClasses and PodDisruptionBudgets.

use crate::check::Field;
use crate::json::{Json, JsonMut};
use crate::metadata;
use crate::rules::Rules;
use crate::table::{AGE, flag, number, text};

const HIGHEST_USER_PRIORITY: i64 = 1_000_000_000;
const SYSTEM_CLASSES: [(&str, i64); 2] =
    [("system-cluster-critical", 2_000_000_000), ("system-node-critical", 2_000_001_000)];

pub(crate) static PRIORITY_CLASS: Rules = Rules {
    default: |class| class.fill("preemptionPolicy", "PreemptLowerPriority"),
    validate: validate_priority_class,
    columns: &[
        number("Value", "value"),
        flag("Global-Default", "globalDefault"),
        AGE,
        text("PreemptionPolicy", "preemptionPolicy"),
    ],
    ..Rules::GENERATIONAL
};

pub(crate) static DISRUPTION_BUDGET: Rules = Rules {
    name: keelson_conventions::names::path_segment,
    complete_status: |status| {
        ["disruptionsAllowed", "currentHealthy", "desiredHealthy", "expectedPods"]
            .iter()
            .for_each(|count| status.fill(count, 0));
    },
    validate: |budget| validate_budget(&budget.field("spec")),
    validate_part: |budget, _| {
        budget.field("status").non_negative(&[
            "disruptionsAllowed",
            "currentHealthy",
            "desiredHealthy",
            "expectedPods",
        ]);
    },
    columns: &[
        text("Min Available", "spec.minAvailable").or("N/A"),
        text("Max Unavailable", "spec.maxUnavailable").or("N/A"),
        number("Allowed Disruptions", "status.disruptionsAllowed"),
        AGE,
    ],
    ..Rules::GENERATIONAL
};

fn validate_priority_class(class: &Field) {
    let (name, value) = (class.name(), class.field("value"));
    if !name.starts_with("system-") {
        if value.int("") > HIGHEST_USER_PRIORITY {
            value
                .forbidden(format_args!("maximum allowed value of a user defined priority is {HIGHEST_USER_PRIORITY}"));
        }
    } else if !SYSTEM_CLASSES.contains(&(name, value.int(""))) || class.flag("globalDefault") {
        class.field("metadata.name").forbidden(format_args!(
            "priority class names with 'system-' prefix are reserved for system use only. \
             error: {name} is not a known system priority class"
        ));
    }
    if value.is_changed() {
        value.forbidden("may not be changed in an update.");
    }
    class.field("preemptionPolicy").one_of(&["PreemptLowerPriority", "Never"]);
    class.field("preemptionPolicy").immutable();
}

fn validate_budget(spec: &Field) {
    if spec.has("minAvailable") && spec.has("maxUnavailable") {
        spec.invalid("minAvailable and maxUnavailable cannot be both set");
    }
    spec.field("minAvailable").count_or_share();
    spec.field("maxUnavailable").count_or_share();
    metadata::label_selector(&spec.field("selector"));
    spec.field("unhealthyPodEvictionPolicy").one_of(&["AlwaysAllow", "IfHealthyBudget"]);
}
