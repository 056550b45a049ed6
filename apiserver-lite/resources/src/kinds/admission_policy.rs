//! ValidatingAdmissionPolicies and their bindings.

use std::collections::HashSet;

use keelson_conventions::names;
use keelson_schema::Expression;
use serde_json::Value;

use super::webhook::{self, compiles};
use crate::check::Field;
use crate::json::{Json, JsonMut};
use crate::metadata;
use crate::rules::Rules;
use crate::table::{AGE, UNSET, computed, counted, selector_text, text};

const RULE_LISTS: [&str; 2] = ["resourceRules", "excludeResourceRules"];
const MAX_ANNOTATIONS: usize = 20;

pub(crate) static POLICY: Rules = Rules {
    default: |policy| {
        policy.fill("spec.failurePolicy", "Fail");
        policy.at_mut("spec.matchConstraints").into_iter().for_each(default_matching);
    },
    validate: |policy| validate_policy(&policy.field("spec")),
    validate_part: |policy, _| metadata::conditions(&policy.field("status")),
    columns: &[
        counted("Validations", |row| row.items("spec.validations").len().into()),
        computed("ParamKind", |row| parameter_kind(row.at("spec.paramKind"))),
        AGE,
    ],
    ..Rules::GENERATIONAL
};

pub(crate) static BINDING: Rules = Rules {
    default: |binding| binding.at_mut("spec.matchResources").into_iter().for_each(default_matching),
    validate: |binding| validate_binding(&binding.field("spec")),
    columns: &[
        text("PolicyName", "spec.policyName"),
        computed("ParamRef", |row| parameter_reference(row.at("spec.paramRef"))),
        AGE,
    ],
    ..Rules::GENERATIONAL
};

fn default_matching(matching: &mut Value) {
    webhook::default_matching(matching, &RULE_LISTS);
}

fn validate_policy(spec: &Field) {
    spec.field("failurePolicy").one_of(&["Fail", "Ignore"]);
    if let Some(kind) = spec.present("paramKind") {
        kind.require_all(&["apiVersion", "kind"]);
        kind.field("kind").shaped_if_set(|name| names::dns_1035_label(&name.to_lowercase()));
    }
    let constraints = spec.field("matchConstraints");
    if constraints.require() {
        constraints.field("resourceRules").require();
        validate_matching(&constraints);
    }
    webhook::conditions(&spec.field("matchConditions"), Expression::POLICY_MATCH);
    spec.field("variables").unique_by("name");
    let mut declared = HashSet::new();
    for variable in spec.each("variables") {
        variable.field("name").require_shaped(identifier);
        validate_expression(&variable.field("expression"), &declared);
        declared.insert(variable.text("name").to_owned());
    }
    let expression = |field: &Field| validate_expression(field, &declared);
    if spec.lacks("validations") && spec.lacks("auditAnnotations") {
        spec.field("validations").required("validations or auditAnnotations must contain at least one item");
    }
    for validation in spec.each("validations") {
        expression(&validation.field("expression"));
        validation.filled("messageExpression").iter().for_each(expression);
        validation.field("reason").one_of(&["Forbidden", "Invalid", "RequestEntityTooLarge"]);
        if validation.text("message").trim().contains('\n') {
            validation.field("message").invalid("must not contain line breaks");
        }
    }
    let annotations = spec.field("auditAnnotations");
    annotations.at_most_items(MAX_ANNOTATIONS);
    annotations.unique_by("key");
    for annotation in annotations.each("").take(MAX_ANNOTATIONS) {
        // The policy's name becomes its prefix, so it may have none of its own.
        annotation.field("key").require_shaped(|key| names::qualified_name(&format!("policy/{key}")));
        expression(&annotation.field("valueExpression"));
    }
}

fn validate_expression(field: &Field, declared: &HashSet<String>) {
    let Some(expression) = compiles(field, Expression::POLICY) else { return };
    for name in expression.variables().filter(|name| !declared.contains(*name)) {
        field.invalid(format_args!("compilation failed: undefined field '{name}'"));
    }
}

fn identifier(name: &str) -> Vec<String> {
    let is_valid = !name.starts_with(|first: char| first.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    Vec::from_iter((!is_valid).then(|| "must be a valid CEL identifier".into()))
}

fn validate_binding(spec: &Field) {
    spec.field("policyName").require_shaped(names::dns_subdomain);
    if let Some(reference) = spec.present("paramRef") {
        match (reference.filled("name"), reference.present("selector")) {
            (Some(name), None) => name.shaped(names::path_segment),
            (None, Some(selector)) => metadata::label_selector(&selector),
            (Some(name), Some(_)) => name.forbidden("name and selector are mutually exclusive"),
            (None, None) => reference.required("one of name or selector must be specified"),
        }
        reference.field("parameterNotFoundAction").require_one_of(&["Deny", "Allow"]);
    }
    spec.present("matchResources").iter().for_each(validate_matching);
    let (actions, mut seen) = (spec.field("validationActions"), HashSet::new());
    for action in actions.each("") {
        action.one_of(&["Audit", "Deny", "Warn"]);
        action.unique(&mut seen);
    }
    if seen.is_empty() {
        actions.required("at least one validation action is required");
    } else if seen.contains("Deny") && seen.contains("Warn") {
        actions.invalid("must not contain both Deny and Warn");
    }
}

fn validate_matching(matching: &Field) {
    webhook::validate_matching(matching, &RULE_LISTS);
}

fn parameter_kind(kind: &Value) -> String {
    if kind.is_null() { UNSET.into() } else { format!("{}/{}", kind.text("apiVersion"), kind.text("kind")) }
}

fn parameter_reference(reference: &Value) -> String {
    match reference["name"].as_str() {
        _ if reference.is_null() => UNSET.into(),
        Some(name) => format!("{}/{name}", reference["namespace"].as_str().unwrap_or("*")),
        None => selector_text(reference, "selector"),
    }
}
