//! An audit Policy: the first rule that matches a request says how much of it is recorded.

use anyhow::ensure;
use keelson_resources::{Access, User};
use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub(super) enum Level {
    None,
    Metadata,
    Request,
    RequestResponse,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(super) enum Stage {
    RequestReceived,
    ResponseStarted,
    ResponseComplete,
    Panic,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct Policy {
    api_version: String,
    kind: String,
    #[serde(rename = "metadata")]
    _metadata: IgnoredAny,
    rules: Vec<Rule>,
    omit_stages: Vec<Stage>,
    omit_managed_fields: bool,
}

/// An empty list matches everything, so a misspelt field must not be passed over.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Rule {
    level: Option<Level>,
    users: Vec<String>,
    user_groups: Vec<String>,
    verbs: Vec<String>,
    resources: Vec<Resources>,
    namespaces: Vec<String>,
    #[serde(rename = "nonResourceURLs")]
    non_resource_urls: Vec<String>,
    omit_stages: Vec<Stage>,
    omit_managed_fields: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Resources {
    group: String,
    resources: Vec<String>,
    resource_names: Vec<String>,
}

/// What the policy wants of one request.
pub(super) struct Treatment {
    pub(super) level: Level,
    pub(super) omits_managed_fields: bool,
    omitted_stages: Vec<Stage>,
}

impl Treatment {
    pub(super) fn records(&self, stage: Stage) -> bool {
        self.level != Level::None && !self.omitted_stages.contains(&stage)
    }
}

impl Policy {
    pub(super) fn parse(document: Value) -> anyhow::Result<Self> {
        let policy: Self = serde_json::from_value(document)?;
        ensure!(
            policy.api_version == "audit.k8s.io/v1" && policy.kind == "Policy",
            "it is not an audit.k8s.io/v1 Policy"
        );
        ensure!(!policy.rules.is_empty(), "it has no rules");
        for (index, rule) in policy.rules.iter().enumerate() {
            ensure!(rule.level.is_some(), "rules[{index}] has no level");
            let is_mixed = rule.is_about_resources() && !rule.non_resource_urls.is_empty();
            ensure!(!is_mixed, "rules[{index}] cannot apply to both resources and non-resource URLs");
            let is_path =
                |url: &String| url == "*" || (url.starts_with('/') && !url.trim_end_matches('*').contains('*'));
            ensure!(
                rule.non_resource_urls.iter().all(is_path),
                "rules[{index}]: a URL begins with /, and only ends with *"
            );
            let is_aimless = |entry: &Resources| entry.resources.is_empty() && !entry.resource_names.is_empty();
            ensure!(!rule.resources.iter().any(is_aimless), "rules[{index}]: resourceNames needs a resource");
        }
        Ok(policy)
    }

    pub(super) fn judge(&self, user: &User, access: &Access) -> Treatment {
        let rule = self.rules.iter().find(|rule| rule.matches(user, access));
        Treatment {
            level: rule.and_then(|rule| rule.level).unwrap_or(Level::None),
            omits_managed_fields: rule.and_then(|rule| rule.omit_managed_fields).unwrap_or(self.omit_managed_fields),
            omitted_stages: rule.iter().flat_map(|rule| &rule.omit_stages).chain(&self.omit_stages).copied().collect(),
        }
    }
}

fn admits<T>(list: &[T], matches: impl Fn(&T) -> bool) -> bool {
    list.is_empty() || list.iter().any(matches)
}

impl Rule {
    fn is_about_resources(&self) -> bool {
        !self.resources.is_empty() || !self.namespaces.is_empty()
    }

    fn matches(&self, user: &User, access: &Access) -> bool {
        let is_aimed_at = match access.path {
            Some(path) => {
                let covers =
                    |url: &String| url.strip_suffix('*').map_or(url == path, |prefix| path.starts_with(prefix));
                !self.is_about_resources() && admits(&self.non_resource_urls, covers)
            }
            None => {
                self.non_resource_urls.is_empty()
                    && admits(&self.namespaces, |namespace| namespace == access.namespace)
                    && admits(&self.resources, |resources| resources.matches(access))
            }
        };
        is_aimed_at
            && admits(&self.users, |name| *name == user.name)
            && admits(&self.user_groups, |group| user.is_in(group))
            && admits(&self.verbs, |verb| verb == access.verb)
    }
}

impl Resources {
    fn matches(&self, access: &Access) -> bool {
        let covers = |pattern: &String| match pattern.split_once('/') {
            None => pattern == "*" || (pattern == access.resource && access.subresource.is_empty()),
            Some(("*", part)) => part == access.subresource,
            Some((whole, part)) => whole == access.resource && (part == "*" || part == access.subresource),
        };
        (self.group == access.group || self.group == "*")
            && admits(&self.resources, covers)
            && admits(&self.resource_names, |name| name == access.name)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn policy(mut rule: Value) -> anyhow::Result<Policy> {
        rule["level"] = "Request".into();
        Policy::parse(json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [rule]}))
    }

    #[test]
    fn a_rule_matches_only_if_all_its_lists_do() {
        let user = User { name: "ann".into(), groups: vec!["staff".into()], ..User::default() };
        let pod = Access { verb: "get", resource: "pods", namespace: "a", name: "p", ..Access::default() };
        let requests = [
            pod,
            Access { subresource: "log", ..pod },
            Access { verb: "get", path: Some("/healthz/ping"), ..Access::default() },
        ];
        for (rule, expected) in [
            (json!({}), [true, true, true]),
            (json!({"userGroups": ["staff"], "verbs": ["list"]}), [false, false, false]),
            (json!({"users": ["ann"], "namespaces": ["a"]}), [true, true, false]),
            (json!({"namespaces": [""]}), [false, false, false]),
            (json!({"resources": [{"resources": ["pods"]}]}), [true, false, false]),
            (json!({"resources": [{"resources": ["pods/*"], "resourceNames": ["p"]}]}), [true, true, false]),
            (json!({"resources": [{"resources": ["*/log"]}, {"group": "apps"}]}), [false, true, false]),
            (json!({"nonResourceURLs": ["/healthz*"]}), [false, false, true]),
            (json!({"nonResourceURLs": ["/healthz"]}), [false, false, false]),
        ] {
            let policy = policy(rule.clone()).unwrap();
            assert_eq!(requests.map(|access| policy.judge(&user, &access).level == Level::Request), expected, "{rule}");
        }
    }

    #[test]
    fn a_rule_that_cannot_mean_what_it_says_is_refused() {
        for (rule, cause) in [
            (json!({"user": ["ann"]}), "unknown field `user`"),
            (json!({"omitStages": ["Received"]}), "unknown variant `Received`"),
            (json!({"namespaces": ["a"], "nonResourceURLs": ["/a"]}), "both"),
            (json!({"nonResourceURLs": ["/a/*/b"]}), "only ends with *"),
        ] {
            assert!(policy(rule.clone()).is_err_and(|error| error.to_string().contains(cause)), "{rule}");
        }
    }
}
