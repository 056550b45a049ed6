//! The objects of role-based access. What they mean is in `rbac`.

use itertools::Itertools;
use keelson_conventions::names;
use serde_json::Value;

use crate::check::Field;
use crate::json::{Json, JsonMut};
use crate::metadata;
use crate::rbac::GROUP;
use crate::rules::Rules;
use crate::table::{AGE, CREATED_AT, Row, computed};

const ANY_ROLE: Rules = Rules { name: names::path_segment, columns: &[CREATED_AT], ..Rules::PLAIN };
const ANY_BINDING: Rules = Rules {
    default: default_binding,
    columns: &[
        computed("Role", |row| format!("{}/{}", row.text("roleRef.kind"), row.text("roleRef.name"))),
        AGE,
        computed("Users", |row| subjects(row, "User")).wide(),
        computed("Groups", |row| subjects(row, "Group")).wide(),
        computed("ServiceAccounts", |row| subjects(row, "ServiceAccount")).wide(),
    ],
    ..ANY_ROLE
};

pub(crate) static ROLE: Rules = Rules { validate: |role| validate_role(role, true), ..ANY_ROLE };
pub(crate) static CLUSTER_ROLE: Rules = Rules { validate: |role| validate_role(role, false), ..ANY_ROLE };
pub(crate) static ROLE_BINDING: Rules = Rules { validate: |binding| validate_binding(binding, true), ..ANY_BINDING };
pub(crate) static CLUSTER_ROLE_BINDING: Rules =
    Rules { validate: |binding| validate_binding(binding, false), ..ANY_BINDING };

fn default_binding(binding: &mut Value) {
    binding.fill("roleRef.apiGroup", GROUP);
    for subject in binding.items_mut("subjects").iter_mut().filter(|it| matches!(it.text("kind"), "User" | "Group")) {
        subject.fill("apiGroup", GROUP);
    }
}

fn validate_role(role: &Field, namespaced: bool) {
    role.each("rules").for_each(|rule| validate_rule(&rule, namespaced));
    if let Some(aggregation) = role.present("aggregationRule") {
        if aggregation.is_empty() {
            let detail = "at least one clusterRoleSelector required if aggregationRule is non-nil";
            aggregation.field("clusterRoleSelectors").required(detail);
        }
        aggregation.each("clusterRoleSelectors").for_each(|selector| metadata::label_selector(&selector));
    }
}

fn validate_rule(rule: &Field, namespaced: bool) {
    if rule.lacks("verbs") {
        rule.field("verbs").required("verbs must contain at least one value");
    }
    let Some(paths) = rule.filled("nonResourceURLs") else {
        for (path, noun) in
            [("apiGroups", "api group"), ("resources", "resource")].into_iter().filter(|(path, _)| rule.lacks(path))
        {
            rule.field(path).required(format_args!("resource rules must supply at least one {noun}"));
        }
        return;
    };
    if namespaced {
        paths.invalid("namespaced rules cannot apply to non-resource URLs");
    }
    if ["apiGroups", "resources", "resourceNames"].iter().any(|path| !rule.lacks(path)) {
        paths.invalid("rules cannot apply to both regular resources and non-resource URLs");
    }
}

fn validate_binding(binding: &Field, namespaced: bool) {
    let role = binding.field("roleRef");
    let exactly =
        |holder: &Field, path, values: &[&str]| holder.field(path).showing(&holder.text(path).into()).one_of(values);
    exactly(&role, "apiGroup", &[GROUP]);
    exactly(&role, "kind", if namespaced { &["Role", "ClusterRole"] } else { &["ClusterRole"] });
    role.field("name").require_shaped(names::path_segment);
    for subject in binding.each("subjects") {
        subject.field("name").require();
        match subject.text("kind") {
            "User" | "Group" => exactly(&subject, "apiGroup", &[GROUP]),
            "ServiceAccount" => {
                subject.field("name").shaped_if_set(names::dns_subdomain);
                exactly(&subject, "apiGroup", &[""]);
                if !namespaced {
                    subject.field("namespace").require();
                }
            }
            _ => subject.field("kind").unsupported(&["ServiceAccount", "User", "Group"]),
        }
    }
    if role.is_changed() {
        role.invalid("cannot change roleRef");
    }
}

fn subjects(binding: &Row, kind: &str) -> String {
    let show = |subject: &Value| match kind {
        "ServiceAccount" => format!("{}/{}", subject.text("namespace"), subject.text("name")),
        _ => subject.shown("name"),
    };
    binding.items("subjects").iter().filter(|subject| subject["kind"] == kind).map(show).join(", ")
}
