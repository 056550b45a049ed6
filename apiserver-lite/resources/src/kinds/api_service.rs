//! APIServices: which server answers for a version of a group, and whether it does.

use jiff::Timestamp;
use keelson_conventions::names;
use serde_json::{Value, json};

use super::webhook;
use crate::check::Field;
use crate::json::{Json, JsonMut};
use crate::rules::Rules;
use crate::table::{AGE, UNKNOWN, computed};

const AVAILABLE: &str = "Available";

pub(crate) static API_SERVICE: Rules = Rules {
    name: names::path_segment,
    default: |service| service.at_mut("spec.service").into_iter().for_each(|reference| reference.fill("port", 443)),
    create: |service, _, now| mark_local(service, now),
    update: |service, update| mark_local(service, update.now),
    validate,
    validate_part: |service, _| {
        for condition in service.each("status.conditions") {
            condition.field("status").require_one_of(&["False", "True", "Unknown"]);
        }
    },
    columns: &[
        computed("Service", |row| match row.at("spec.service") {
            Value::Null => "Local".into(),
            service => format!("{}/{}", service.text("namespace"), service.text("name")),
        }),
        computed("Available", |row| match availability(row) {
            Value::Null => UNKNOWN.into(),
            condition if condition["status"] == "True" => "True".into(),
            condition => format!("{} ({})", condition.text("status"), condition.text("reason")),
        }),
        AGE,
    ],
    ..Rules::PLAIN
};

/// The condition that says whether the server answers. Null until that has been tried.
pub fn availability(service: &Value) -> &Value {
    service.condition(AVAILABLE)
}

pub fn set_availability(service: &mut Value, available: bool, reason: &str, message: &str, now: Timestamp) {
    let status = if available { "True" } else { "False" };
    service.set_condition(json!({"type": AVAILABLE, "status": status, "reason": reason, "message": message}), now);
}

fn mark_local(service: &mut Value, now: Timestamp) {
    if !service.has("spec.service") {
        set_availability(service, true, "Local", "Local APIServices are always available", now);
    }
}

fn validate(service: &Field) {
    let spec = service.field("spec");
    let (group, version) = (spec.text("group"), spec.text("version"));
    if service.name() != format!("{version}.{group}") {
        service
            .field("metadata.name")
            .invalid(format_args!(r#"must be `spec.version+"."+spec.group`: "{version}.{group}""#));
    }
    if !group.is_empty() || version != "v1" {
        spec.field("group").require_shaped(names::dns_subdomain);
    }
    spec.field("version").shaped(names::dns_1035_label);
    spec.field("groupPriorityMinimum").between(1, 20_000);
    spec.field("versionPriority").between(1, 1000);
    let (bundle, insecure) = (spec.field("caBundle"), spec.field("insecureSkipTLSVerify"));
    let Some(reference) = spec.present("service") else {
        bundle.forbid("local APIs may not have a caBundle");
        return insecure.forbid("local APIs may not have insecureSkipTLSVerify");
    };
    webhook::service_reference(&reference);
    if insecure.flag("") && !bundle.is_empty() {
        insecure.invalid("may not be true if caBundle is present");
    }
    if crate::builtin().iter().any(|row| row.group == group && row.version == version) {
        reference.forbidden("a built-in API cannot be served by another server");
    }
}
