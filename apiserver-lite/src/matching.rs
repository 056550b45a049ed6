//! Which requests an admission webhook, an admission policy or a policy's binding concerns.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use keelson_conventions::Selector;
use keelson_resources::Resource;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::json::Json;

/// What rules match on.
#[derive(Clone, Copy)]
pub(crate) struct Action<'a> {
    pub(crate) operation: &'a str,
    pub(crate) resource: &'a Resource,
    pub(crate) subresource: &'a str,
    pub(crate) name: &'a str,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Rule {
    operations: Vec<String>,
    api_groups: Vec<String>,
    api_versions: Vec<String>,
    resources: Vec<String>,
    resource_names: Vec<String>,
    scope: String,
}

impl Rule {
    pub(crate) fn matches(&self, Action { operation, resource, subresource, name }: Action) -> bool {
        let covers = |pattern: &str, name: &str| pattern == "*" || pattern == name;
        let lists = |patterns: &[String], name: &str| patterns.iter().any(|pattern| covers(pattern, name));
        let mut resources = self.resources.iter().map(|pattern| pattern.split_once('/').unwrap_or((pattern, "")));
        resources.any(|(whole, part)| covers(whole, &resource.plural) && covers(part, subresource))
            && lists(&self.operations, operation)
            && lists(&self.api_groups, &resource.group)
            && lists(&self.api_versions, &resource.version)
            && self.scope != if resource.namespaced { "Cluster" } else { "Namespaced" }
            && (self.resource_names.is_empty() || self.resource_names.iter().any(|listed| listed == name))
    }
}

/// Its sources have been validated, and have their defaults.
pub(crate) struct Matcher {
    pub(crate) included: Vec<Rule>,
    pub(crate) excluded: Vec<Rule>,
    /// Whether a rule also matches requests that come through another version or group of a resource that it names.
    pub(crate) takes_equivalents: bool,
    namespaces: Selector,
    objects: Selector,
}

impl Matcher {
    pub(crate) fn of_webhook(webhook: &Value) -> Self {
        Self::new(webhook, &webhook["rules"])
    }

    /// For a policy's `matchConstraints` or a binding's `matchResources`. Without rules, they include everything.
    pub(crate) fn of_resources(source: &Value) -> Self {
        let everything = json!([{"operations": ["*"], "apiGroups": ["*"], "apiVersions": ["*"], "resources": ["*/*"]}]);
        let rules = &source["resourceRules"];
        Self::new(source, if rules.items().is_empty() { &everything } else { rules })
    }

    fn new(source: &Value, rules: &Value) -> Self {
        Self {
            included: Deserialize::deserialize(rules).unwrap_or_default(),
            excluded: Deserialize::deserialize(&source["excludeResourceRules"]).unwrap_or_default(),
            takes_equivalents: source["matchPolicy"] != "Exact",
            namespaces: selector(&source["namespaceSelector"]),
            objects: selector(&source["objectSelector"]),
        }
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
}

/// One that is absent selects everything.
pub(crate) fn selector(source: &Value) -> Selector {
    Selector::try_from(&LabelSelector::deserialize(source).unwrap_or_default()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn includes(matcher: &Matcher, plural: &str, subresource: &str, name: &str) -> bool {
        let resource = keelson_resources::find("", plural).unwrap();
        matcher.included.iter().any(|rule| rule.matches(Action { operation: "CREATE", resource, subresource, name }))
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
            let matcher = Matcher::of_webhook(&json!({"rules": [rule]}));
            assert_eq!(
                includes(&matcher, plural, subresource, "a"),
                expected,
                "{pattern} {scope} {plural}/{subresource}"
            );
        }
    }

    #[test]
    fn without_rules_a_webhook_sees_nothing_and_a_binding_everything() {
        assert!(!includes(&Matcher::of_webhook(&Value::Null), "pods", "", "a"));
        assert!(["", "exec"].iter().all(|part| includes(&Matcher::of_resources(&Value::Null), "pods", part, "a")));
    }

    #[test]
    fn an_object_selector_sees_both_versions_and_never_matches_what_is_absent() {
        let unlabelled = json!({"matchExpressions": [{"key": "skip", "operator": "DoesNotExist"}]});
        let matcher = Matcher::of_webhook(&json!({"objectSelector": unlabelled}));
        let (plain, skipped) = (json!({"metadata": {}}), json!({"metadata": {"labels": {"skip": ""}}}));
        assert!(matcher.selects_object([&skipped, &plain]));
        assert!(!matcher.selects_object([&skipped, &Value::Null]));
    }
}
