//! One admission webhook, and the requests that it wants to see.

use std::time::Duration;

use anyhow::Context;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use keelson_conventions::Selector;
use keelson_resources::Resource;
use keelson_schema::Expression;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Phase, Verdict, review_version};
use crate::{json::Json, remote::Remote, store::Store};

pub(crate) struct Hook {
    pub(crate) name: String,
    pub(crate) configuration: String,
    pub(crate) phase: Phase,
    /// Whether it also wants requests that come through another version or group of a resource that it names.
    pub(crate) takes_equivalents: bool,
    pub(crate) fails_open: bool,
    /// Whether it wants a second look when the object changes after its first.
    pub(crate) is_reinvoked: bool,
    pub(crate) remote: Remote,
    rules: Vec<Rule>,
    namespaces: Selector,
    objects: Selector,
    conditions: Vec<(String, Result<Expression, String>)>,
    review_version: String,
    time: Duration,
}

/// What rules match on.
#[derive(Clone, Copy)]
pub(crate) struct Action<'a> {
    pub(crate) operation: &'a str,
    pub(crate) resource: &'a Resource,
    pub(crate) subresource: &'a str,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Rule {
    operations: Vec<String>,
    api_groups: Vec<String>,
    api_versions: Vec<String>,
    resources: Vec<String>,
    scope: String,
}

impl Rule {
    fn matches(&self, Action { operation, resource, subresource }: Action) -> bool {
        let covers = |pattern: &str, name: &str| pattern == "*" || pattern == name;
        let lists = |patterns: &[String], name: &str| patterns.iter().any(|pattern| covers(pattern, name));
        let mut resources = self.resources.iter().map(|pattern| pattern.split_once('/').unwrap_or((pattern, "")));
        resources.any(|(whole, part)| covers(whole, &resource.plural) && covers(part, subresource))
            && lists(&self.operations, operation)
            && lists(&self.api_groups, &resource.group)
            && lists(&self.api_versions, &resource.version)
            && self.scope != if resource.namespaced { "Cluster" } else { "Namespaced" }
    }
}

impl Hook {
    /// `source` has been validated, and has its defaults.
    pub(super) fn new(phase: Phase, configuration: &str, source: &Value) -> Self {
        let selector = |field: &str| {
            let typed = LabelSelector::deserialize(&source[field]).unwrap_or_default();
            Selector::try_from(&typed).unwrap_or_default()
        };
        let condition = |entry: &Value| {
            let text = entry["expression"].text();
            (text.to_owned(), Expression::compile(text))
        };
        Self {
            name: source["name"].text().to_owned(),
            configuration: configuration.to_owned(),
            phase,
            takes_equivalents: source["matchPolicy"] != "Exact",
            fails_open: source["failurePolicy"] == "Ignore",
            is_reinvoked: source["reinvocationPolicy"] == "IfNeeded",
            remote: Remote::webhook(&source["clientConfig"]),
            rules: Deserialize::deserialize(&source["rules"]).unwrap_or_default(),
            namespaces: selector("namespaceSelector"),
            objects: selector("objectSelector"),
            conditions: source["matchConditions"].items().iter().map(condition).collect(),
            review_version: review_version("admission.k8s.io", &source["admissionReviewVersions"]),
            time: Duration::from_secs(source["timeoutSeconds"].as_u64().unwrap_or(10)),
        }
    }

    pub(crate) fn wants(&self, action: Action) -> bool {
        self.rules.iter().any(|rule| rule.matches(action))
    }

    /// `labels` is asked only if there is a selector. It gives `None` for what is in no namespace, which always passes.
    pub(crate) fn selects_namespace(&self, labels: impl FnOnce() -> Option<Value>) -> bool {
        self.namespaces.is_empty()
            || labels().is_none_or(|labels| self.namespaces.matches_with(|key| labels[key].as_str()))
    }

    /// Either version of the object may match. What has no metadata matches no selector, not even a negative one.
    pub(crate) fn selects_object(&self, versions: [&Value; 2]) -> bool {
        let matches = |metadata: &Value| self.objects.matches_with(|key| metadata["labels"][key].as_str());
        self.objects.is_empty() || versions.into_iter().filter_map(|object| object.get("metadata")).any(matches)
    }

    /// Whether the match conditions hold for an `AdmissionRequest`. One that is false outweighs one that fails.
    pub(crate) fn conditions_hold(&self, request: &Value, [object, old]: [&Value; 2]) -> Result<bool, String> {
        let variables = [("request", request), ("object", object), ("oldObject", old)];
        let mut outcome = Ok(true);
        for (text, condition) in &self.conditions {
            match condition.as_ref().map_err(String::clone).and_then(|condition| condition.holds(&variables)) {
                Ok(true) => {}
                Ok(false) => return Ok(false),
                Err(why) => outcome = outcome.and(Err(format!("expression '{text}' resulted in error: {why}"))),
            }
        }
        outcome
    }

    pub(crate) async fn ask(&self, store: &Store, mut request: Value) -> anyhow::Result<Verdict> {
        request.set(&["uid"], uuid::Uuid::new_v4().to_string());
        let mut review = json!({"apiVersion": self.review_version, "kind": "AdmissionReview"});
        review.set(&["request"], request);
        let answer = self.remote.post(store, &review, self.time).await.context("failed to call webhook")?;
        Verdict::read(self.phase, &review, &answer).context("received invalid webhook response")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hook(source: Value) -> Hook {
        let mut source = source;
        source.set(&["clientConfig"], json!({"url": "https://127.0.0.1/", "caBundle": "bm9uZQ=="}));
        Hook::new(Phase::Validating, "test", &source)
    }

    #[test]
    fn a_rule_tells_resources_from_their_parts_and_heeds_scope() {
        for (pattern, scope, plural, subresource, expected) in [
            ("pods", "*", "pods", "", true),
            ("pods", "*", "pods", "status", false),
            ("*", "*", "pods", "status", false),
            ("pods/*", "*", "pods", "exec", true),
            ("*/status", "*", "nodes", "status", true),
            ("*/status", "*", "nodes", "", false),
            ("*/*", "Namespaced", "pods", "", true),
            ("*/*", "Namespaced", "namespaces", "", false),
            ("*/*", "Cluster", "pods", "", false),
        ] {
            let rule = json!({"operations": ["*"], "apiGroups": [""], "apiVersions": ["v1"], "resources": [pattern], "scope": scope});
            let action =
                Action { operation: "CREATE", resource: keelson_resources::find("", plural).unwrap(), subresource };
            assert_eq!(
                hook(json!({"rules": [rule]})).wants(action),
                expected,
                "{pattern} {scope} {plural}/{subresource}"
            );
        }
    }

    #[test]
    fn an_object_selector_sees_both_versions_and_never_matches_what_is_absent() {
        let unlabelled = json!({"matchExpressions": [{"key": "skip", "operator": "DoesNotExist"}]});
        let hook = hook(json!({"objectSelector": unlabelled}));
        let (plain, skipped) = (json!({"metadata": {}}), json!({"metadata": {"labels": {"skip": ""}}}));
        assert!(hook.selects_object([&skipped, &plain]));
        assert!(!hook.selects_object([&skipped, &Value::Null]));
    }

    #[test]
    fn a_false_condition_outweighs_one_that_fails() {
        let hold = |expressions: &[&str]| {
            let conditions: Value = expressions.iter().map(|text| json!({"expression": text})).collect();
            let (request, object) = (json!({"name": "a"}), json!({"size": 2}));
            hook(json!({"matchConditions": conditions})).conditions_hold(&request, [&object, &Value::Null])
        };
        assert_eq!(hold(&["object.size > 1", "oldObject == null", "request.name == 'a'"]), Ok(true));
        assert_eq!(hold(&["object.colour == 'red'", "false"]), Ok(false));
        assert!(hold(&["object.colour == 'red'", "true"]).unwrap_err().ends_with("no such key: colour"));
    }
}
