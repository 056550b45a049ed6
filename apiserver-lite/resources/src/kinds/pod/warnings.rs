//! What is allowed in a pod but is probably not what its author meant.

use std::collections::HashSet;

use keelson_conventions::names;
use serde_json::Value;

use super::{APP_ARMOR_ANNOTATION, CONTAINER_LISTS};

use crate::check::{Field, check};
use crate::json::Json;

const RENAMED_LABELS: [(&str, &str, &str); 5] = [
    ("beta.kubernetes.io/arch", "v1.14", "kubernetes.io/arch"),
    ("beta.kubernetes.io/os", "v1.14", "kubernetes.io/os"),
    ("beta.kubernetes.io/instance-type", "v1.17", "node.kubernetes.io/instance-type"),
    ("failure-domain.beta.kubernetes.io/region", "v1.17", "topology.kubernetes.io/region"),
    ("failure-domain.beta.kubernetes.io/zone", "v1.17", "topology.kubernetes.io/zone"),
];

/// Warnings about the pod or template at `path`.
pub(crate) fn about(object: &Value, path: &str) -> Vec<String> {
    let found = check(object, None, |object| {
        let pod = object.field(path);
        deprecations(&pod);
        let spec = pod.field("spec");
        if path.is_empty()
            && let Some(fault) = names::dns_label(pod.name()).pop()
        {
            pod.field("metadata.name").forbidden(format_args!(
                "this is used in the Pod's hostname, which can result in surprising behavior; \
                 a DNS label is recommended: [{fault}]"
            ));
        }
        for container in CONTAINER_LISTS.iter().flat_map(|list| spec.each(list)) {
            slips(&container);
        }
    });
    found.into_iter().map(|warning| format!("{}: {}", warning.field, warning.detail)).collect()
}

fn deprecations(pod: &Field) {
    let (selector, annotations) = (pod.field("spec.nodeSelector"), pod.field("metadata.annotations"));
    for (old, since, new) in RENAMED_LABELS.into_iter().filter(|(old, ..)| selector.key(old).is_set()) {
        selector.key(old).forbidden(format_args!("deprecated since {since}; use {new:?} instead"));
    }
    for (key, _) in annotations.entries("") {
        if key.starts_with(APP_ARMOR_ANNOTATION) {
            annotations.key(key).forbidden(r#"deprecated since v1.30; use the "appArmorProfile" field instead"#);
        } else if key.contains("seccomp.security.alpha.kubernetes.io/") {
            annotations.key(key).forbidden(r#"non-functional in v1.27+; use the "seccompProfile" field instead"#);
        }
    }
}

fn slips(container: &Field) {
    for list in [container.field("resources.limits"), container.field("resources.requests")] {
        for size in [list.key("memory"), list.key("ephemeral-storage")] {
            if size.quantity("").is_some_and(|bytes| bytes.milli_value() % 1000 != 0 && bytes.milli_value() < i64::MAX)
            {
                size.forbidden(format_args!("fractional byte value {} is invalid, must be an integer", size.value));
            }
        }
    }
    let mut seen = HashSet::new();
    for variable in container.each("env") {
        let name = variable.value.text("name");
        if !seen.insert(name) && !variable.text("value").contains(&format!("$({name})")) {
            variable.forbidden(format_args!(
                "hides previous definition of {name:?}, which may be dropped when using apply"
            ));
        }
    }
}
