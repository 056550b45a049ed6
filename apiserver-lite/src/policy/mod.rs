//! ValidatingAdmissionPolicies and their bindings: what they match, and what they find in a request. There is no I/O.
//!
//! As with webhooks, each is parsed once for each stored version and hangs on that, so it holds as soon as its write is
//! acknowledged.

mod binding;

use keelson_schema::{AccessReviews, Evaluation, Expression};
use serde_json::Value;

pub(crate) use self::binding::{Binding, Parameters, Sanction};
use crate::{json::Json, matching::Matcher};

pub(crate) const POLICIES: &str = "validatingadmissionpolicies.admissionregistration.k8s.io";
pub(crate) const BINDINGS: &str = "validatingadmissionpolicybindings.admissionregistration.k8s.io";

const MAX_MESSAGE_BYTES: usize = 5 << 10;
const MAX_ANNOTATION_BYTES: usize = 10 << 10;

pub(crate) struct Policy {
    pub(crate) name: String,
    pub(crate) matcher: Matcher,
    pub(crate) parameter_kind: Option<ParameterKind>,
    pub(crate) fails_open: bool,
    conditions: Vec<Expression>,
    variables: Vec<(String, Expression)>,
    validations: Vec<Validation>,
    annotations: Vec<(String, Expression)>,
}

pub(crate) struct ParameterKind {
    pub(crate) api_version: String,
    pub(crate) kind: String,
}

impl ParameterKind {
    pub(crate) fn of(policy: &Value) -> Option<Self> {
        let source = policy["spec"].get("paramKind")?;
        Some(Self { api_version: source["apiVersion"].text().into(), kind: source["kind"].text().into() })
    }
}

struct Validation {
    expression: Expression,
    message: String,
    message_expression: Option<Expression>,
    reason: Option<String>,
}

/// A validation that is false, or that cannot be evaluated.
#[derive(Debug, PartialEq)]
pub(crate) struct Failure {
    pub(crate) index: usize,
    pub(crate) message: String,
    /// The one that the policy gives for a refusal.
    pub(crate) reason: Option<String>,
}

impl Failure {
    pub(crate) fn error(message: String) -> Self {
        Self { index: 0, message, reason: None }
    }
}

/// What a policy finds in one request, with one object of parameters.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Findings {
    /// The binding says what comes of these.
    pub(crate) failures: Vec<Failure>,
    /// For the audit log.
    pub(crate) annotations: Vec<(String, String)>,
    /// Why an annotation could not be made, which refuses the request whatever the binding says.
    pub(crate) fault: Option<String>,
}

impl Policy {
    /// `source` has been validated, and has its defaults.
    pub(crate) fn new(source: &Value) -> Self {
        let spec = &source["spec"];
        let compile = |text: &Value| Expression::stored(text.text().trim(), Expression::POLICY);
        let named = |list: &str, name: &str, expression: &str| {
            spec[list].items().iter().map(|entry| (entry[name].text().into(), compile(&entry[expression]))).collect()
        };
        let validation = |entry: &Value| Validation {
            expression: compile(&entry["expression"]),
            message: entry["message"].text().trim().into(),
            message_expression: entry.get("messageExpression").map(compile),
            reason: entry["reason"].as_str().map(String::from),
        };
        Self {
            name: source.name().into(),
            matcher: Matcher::of_resources(&spec["matchConstraints"]),
            parameter_kind: ParameterKind::of(source),
            fails_open: spec["failurePolicy"] == "Ignore",
            conditions: spec["matchConditions"].items().iter().map(|entry| compile(&entry["expression"])).collect(),
            variables: named("variables", "name", "expression"),
            validations: spec["validations"].items().iter().map(validation).collect(),
            annotations: named("auditAnnotations", "key", "valueExpression"),
        }
    }

    pub(crate) fn examine(&self, inputs: &[(&str, &Value)], reviews: &AccessReviews) -> Findings {
        let (mut evaluation, mut findings) = (Evaluation::new(inputs, reviews), Findings::default());
        let heeded = |error: String| (!self.fails_open).then_some(error);
        match evaluation.all_hold(&self.conditions) {
            Ok(true) => {}
            Ok(false) => return findings,
            Err(error) => return Findings { failures: Vec::from_iter(heeded(error).map(Failure::error)), ..findings },
        }
        self.variables.iter().for_each(|(name, expression)| evaluation.define(name, expression));
        for (index, validation) in self.validations.iter().enumerate() {
            findings.failures.extend(match evaluation.holds(&validation.expression) {
                Ok(true) => None,
                Ok(false) => Some(Failure {
                    index,
                    message: validation.message(&mut evaluation),
                    reason: validation.reason.clone(),
                }),
                Err(error) => heeded(error).map(|message| Failure { index, message, reason: None }),
            });
        }
        for (key, expression) in &self.annotations {
            match evaluation.text(expression) {
                Ok(text) if text.is_empty() => {}
                Ok(mut text) => {
                    text.truncate(text.floor_char_boundary(MAX_ANNOTATION_BYTES));
                    findings.annotations.push((key.clone(), text));
                }
                Err(error) => findings.fault = findings.fault.or(heeded(error)),
            }
        }
        findings
    }
}

impl Validation {
    /// The first that is fit to show: the computed one, the fixed one, or the expression itself.
    fn message(&self, evaluation: &mut Evaluation) -> String {
        let computed = self.message_expression.as_ref().and_then(|expression| evaluation.text(expression).ok());
        let computed = computed.filter(|text| text.len() <= MAX_MESSAGE_BYTES && !text.contains('\n'));
        let given = computed.into_iter().chain([self.message.clone()]).find(|text| !text.is_empty());
        given.unwrap_or_else(|| format!("failed expression: {}", self.expression.text()))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn examine(spec: Value) -> Findings {
        Policy::new(&json!({"spec": spec})).examine(&[("object", &json!({"size": 3}))], &AccessReviews::default())
    }

    #[test]
    fn a_message_that_cannot_be_computed_gives_way_to_the_next_best() {
        for (computed, fixed, expected) in [
            ("' it is ' + string(object.size)", "fixed", "it is 3"),
            ("object.absent", "fixed", "fixed"),
            (r"'two\nlines'", "fixed", "fixed"),
            ("' '", "", "failed expression: object.size < 2"),
        ] {
            let validation =
                json!({"expression": "object.size < 2\n", "messageExpression": computed, "message": fixed});
            assert_eq!(examine(json!({"validations": [validation]})).failures[0].message, expected);
        }
    }

    #[test]
    fn only_errors_are_ignored_by_a_policy_that_fails_open() {
        let found = |failure_policy: &str, condition: &str| {
            let findings = examine(json!({
                "failurePolicy": failure_policy,
                "matchConditions": [{"expression": condition}],
                "validations": [{"expression": "object.absent"}, {"expression": "true"}, {"expression": "false"}],
                "auditAnnotations": [{"key": "a", "valueExpression": "object.absent"}],
            }));
            (Vec::from_iter(findings.failures.iter().map(|failure| failure.index)), findings.fault.is_some())
        };
        assert_eq!([found("Fail", "true"), found("Ignore", "true")], [(vec![0, 2], true), (vec![2], false)]);
        assert_eq!(
            [found("Fail", "object.absent"), found("Ignore", "object.absent")],
            [(vec![0], false), (vec![], false)]
        );
        assert_eq!(found("Fail", "false"), (vec![], false));
    }

    #[test]
    fn an_annotation_is_left_out_when_empty_and_cut_between_characters_when_long() {
        let long = "lists.range(4000).map(i, '€').join('')";
        let annotations = [("null", "null"), ("empty", "' '"), ("long", long)];
        let annotations = annotations.map(|(key, text)| json!({"key": key, "valueExpression": text}));
        let expected = Findings { annotations: vec![("long".into(), "€".repeat(3413))], ..Findings::default() };
        assert_eq!(examine(json!({"auditAnnotations": annotations})), expected);
    }
}
