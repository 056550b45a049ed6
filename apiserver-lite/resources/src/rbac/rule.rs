//! One rule of a role, and what it allows.

use itertools::{Itertools, iproduct};
use serde_json::{Value, json};

use crate::Access;
use crate::json::{Json, JsonMut};

#[derive(Clone, Debug, Default)]
pub(super) struct Rule {
    verbs: Vec<String>,
    groups: Vec<String>,
    resources: Vec<String>,
    names: Vec<String>,
    paths: Vec<String>,
}

/// The smallest thing that a rule can grant.
pub(super) struct Permission<'a> {
    verb: &'a str,
    target: Target<'a>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Target<'a> {
    /// Without a name: every object.
    Resource {
        group: &'a str,
        resource: &'a str,
        name: Option<&'a str>,
    },
    Path(&'a str),
}

fn admits(patterns: &[String], value: &str) -> bool {
    patterns.iter().any(|pattern| pattern == "*" || pattern == value)
}

impl Rule {
    pub(super) fn parse(rule: &Value) -> Self {
        let list = |path| rule.texts(path).into_iter().map(String::from).collect();
        Self {
            verbs: list("verbs"),
            groups: list("apiGroups"),
            resources: list("resources"),
            names: list("resourceNames"),
            paths: list("nonResourceURLs"),
        }
    }

    pub(super) fn everything() -> [Self; 2] {
        let all = || vec!["*".to_owned()];
        [
            Self { verbs: all(), groups: all(), resources: all(), ..Self::default() },
            Self { verbs: all(), paths: all(), ..Self::default() },
        ]
    }

    pub(super) fn to_value(&self) -> Value {
        let mut rule = json!({"verbs": self.verbs});
        let lists = [
            ("apiGroups", &self.groups),
            ("resources", &self.resources),
            ("resourceNames", &self.names),
            ("nonResourceURLs", &self.paths),
        ];
        for (field, list) in lists.into_iter().filter(|(_, list)| !list.is_empty()) {
            rule.set(field, list.clone());
        }
        rule
    }

    pub(super) fn is_for_paths(&self) -> bool {
        !self.paths.is_empty()
    }

    pub(super) fn allows(&self, access: &Access) -> bool {
        admits(&self.verbs, access.verb)
            && match access.path {
                Some(path) => self.admits_path(path),
                None => {
                    let subresource = Some(access.subresource).filter(|name| !name.is_empty());
                    self.admits_resource(access.group, access.resource, subresource, Some(access.name))
                }
            }
    }

    pub(super) fn covers(&self, permission: &Permission) -> bool {
        admits(&self.verbs, permission.verb)
            && match permission.target {
                Target::Path(path) => self.admits_path(path),
                Target::Resource { group, resource, name } => match resource.split_once('/') {
                    Some((resource, subresource)) => self.admits_resource(group, resource, Some(subresource), name),
                    None => self.admits_resource(group, resource, None, name),
                },
            }
    }

    fn admits_path(&self, path: &str) -> bool {
        let matches = |pattern: &String| {
            pattern == path || pattern.ends_with('*') && path.starts_with(pattern.trim_end_matches('*'))
        };
        self.paths.iter().any(matches)
    }

    fn admits_resource(&self, group: &str, resource: &str, subresource: Option<&str>, name: Option<&str>) -> bool {
        let matches = |pattern: &String| match pattern.split_once('/') {
            Some((parent, child)) => (parent == "*" || parent == resource) && subresource == Some(child),
            None => pattern == "*" || pattern == resource && subresource.is_none(),
        };
        admits(&self.groups, group)
            && self.resources.iter().any(matches)
            && (self.names.is_empty() || self.names.iter().any(|own| Some(own.as_str()) == name))
    }

    pub(super) fn permissions(&self) -> impl Iterator<Item = Permission<'_>> {
        let names = self.names.iter().map(|name| Some(name.as_str())).chain(self.names.is_empty().then_some(None));
        let resources = iproduct!(&self.groups, &self.resources, names)
            .map(|(group, resource, name)| Target::Resource { group, resource, name });
        let targets = resources.chain(self.paths.iter().map(|path| Target::Path(path)));
        iproduct!(targets, &self.verbs).map(|(target, verb)| Permission { verb, target })
    }
}

/// A line for each target, with all of its verbs.
pub(super) fn describe(permissions: &[Permission]) -> String {
    let by_target = permissions.iter().into_group_map_by(|permission| permission.target);
    let lines = by_target.into_iter().map(|(target, permissions)| {
        let verbs = permissions.iter().map(|permission| format!("{:?}", permission.verb)).unique().join(" ");
        match target {
            Target::Path(path) => format!("{{NonResourceURLs:[{path:?}], Verbs:[{verbs}]}}"),
            Target::Resource { group, resource, name } => {
                let name = name.map(|name| format!(" ResourceNames:[{name:?}],")).unwrap_or_default();
                format!("{{APIGroups:[{group:?}], Resources:[{resource:?}],{name} Verbs:[{verbs}]}}")
            }
        }
    });
    lines.sorted().join("\n")
}
