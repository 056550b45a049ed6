//! Pod Security admission: a namespace's labels choose the standard that its pods are held to.

use std::fmt;
use std::sync::Arc;

use itertools::Itertools;
use serde_json::Value;

use super::standards::{self, Level, Violation};
use super::{Operation, Request};
use crate::access::forbid;
use crate::check::Field;
use crate::json::{Json, NULL};
use crate::kinds::pod::containers;
use crate::{Cluster, Denied, Subresource};

const PREFIX: &str = "pod-security.kubernetes.io/";
const LATEST: u32 = u32::MAX;
const UNLABELLED: Standard = Standard { level: Level::Privileged, minor: LATEST };

/// A level as it stood in one minor release.
#[derive(Clone, Copy, PartialEq)]
struct Standard {
    level: Level,
    minor: u32,
}

fn parse_version(text: &str) -> Option<u32> {
    if text == "latest" { Some(LATEST) } else { text.strip_prefix("v1.")?.parse().ok() }
}

impl Standard {
    /// `mode` is `enforce`, `warn` or `audit`. A label that cannot be read fails closed.
    fn labelled(namespace: &Value, mode: &str) -> Option<Self> {
        let level = Level::parse(namespace.label(&format!("{PREFIX}{mode}"))?).unwrap_or(Level::Restricted);
        let minor = namespace.label(&format!("{PREFIX}{mode}-version")).and_then(parse_version);
        Some(Self { level, minor: minor.unwrap_or(LATEST) })
    }

    fn violations(self, pod: &Value) -> Vec<Violation> {
        standards::violations(self.level, self.minor, pod)
    }

    fn complaint(self, pod: &Value) -> Option<String> {
        let found = self.violations(pod);
        let details = found.iter().map(|violation| format!("{} ({})", violation.reason, violation.detail)).join(", ");
        (!found.is_empty()).then(|| format!("PodSecurity \"{self}\": {details}"))
    }
}

impl fmt::Display for Standard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.minor {
            LATEST => write!(f, "{}:latest", self.level.name()),
            minor => write!(f, "{}:v1.{minor}", self.level.name()),
        }
    }
}

/// The pod or the pod template that a write is judged by.
struct Subject<'a> {
    pod: &'a Value,
    /// A template is never refused, though its pods may be.
    is_template: bool,
    namespace: Arc<Value>,
}

impl<'a> Subject<'a> {
    fn of(request: &Request, object: &'a Value, cluster: &dyn Cluster) -> Option<Self> {
        let old = request.old.unwrap_or(&NULL);
        let (pod, is_template) = match request.action() {
            (_, _, Operation::Delete) => return None,
            ("pods", None | Some(Subresource::EphemeralContainers), _) if runs_something_new(object, old) => {
                (object, false)
            }
            ("podtemplates", None, _) => (&object["template"], true),
            ("cronjobs.batch", None, _) => (object.at("spec.jobTemplate.spec.template"), true),
            (_, None, _) if !request.resource.custom && object.has("spec.template") => {
                (object.at("spec.template"), true)
            }
            _ => return None,
        };
        Some(Self { pod, is_template, namespace: cluster.get("namespaces", "", request.namespace).unwrap_or_default() })
    }

    fn standard(&self, mode: &str) -> Option<Standard> {
        Standard::labelled(&self.namespace, mode)
    }

    fn objection(&self, standard: Option<Standard>) -> Option<String> {
        standard?.complaint(self.pod).map(|complaint| format!("would violate {complaint}"))
    }
}

pub(super) fn validate(request: &Request, object: &Value, cluster: &dyn Cluster) -> Result<Vec<String>, Denied> {
    if let ("namespaces", None, Operation::Update) = request.action() {
        return Ok(existing_pods(object, request.old.unwrap_or(&NULL), cluster));
    }
    let Some(subject) = Subject::of(request, object, cluster) else { return Ok(Vec::new()) };
    let enforce = subject.standard("enforce");
    if !subject.is_template
        && let Some(complaint) = enforce.and_then(|standard| standard.complaint(subject.pod))
    {
        return forbid(format!("violates {complaint}"));
    }
    Ok(Vec::from_iter(subject.objection(subject.standard("warn").or(enforce.filter(|_| subject.is_template)))))
}

/// What the audit log says of a write, whether or not it is admitted: the standard that a pod is held to, and how a pod
/// or a template falls short of the one that its namespace audits.
pub fn audit_annotations(request: &Request, object: &Value, cluster: &dyn Cluster) -> Vec<(String, String)> {
    let Some(subject) = Subject::of(request, object, cluster) else { return Vec::new() };
    let enforced = (!subject.is_template).then(|| subject.standard("enforce").unwrap_or(UNLABELLED).to_string());
    let notes = [("enforce-policy", enforced), ("audit-violations", subject.objection(subject.standard("audit")))];
    notes.into_iter().filter_map(|(key, text)| Some((format!("{PREFIX}{key}"), text?))).collect()
}

/// A pod that predates its namespace's label may still have its labels and finalizers changed.
fn runs_something_new(pod: &Value, old: &Value) -> bool {
    let image = |container: &'_ Value| container["image"].clone();
    !containers(&pod["spec"]).map(image).eq(containers(&old["spec"]).map(image))
}

/// Warns of the running pods that a newly enforced standard would have refused.
fn existing_pods(namespace: &Value, old: &Value, cluster: &dyn Cluster) -> Vec<String> {
    let before = Standard::labelled(old, "enforce");
    let Some(standard) = Standard::labelled(namespace, "enforce").filter(|new| Some(*new) != before) else {
        return Vec::new();
    };
    let pods = cluster.list("pods", namespace.name());
    let reasons = |pod| standard.violations(pod).iter().map(|violation| violation.reason).join(", ");
    let by_reasons =
        pods.iter().map(|pod| (reasons(pod), pod.name())).filter(|(why, _)| !why.is_empty()).into_group_map();
    let lines = by_reasons.into_iter().map(|(reasons, names)| {
        let first = names.iter().min().copied().unwrap_or_default();
        match names.len() - 1 {
            0 => format!("{first}: {reasons}"),
            1 => format!("{first} (and 1 other pod): {reasons}"),
            others => format!("{first} (and {others} other pods): {reasons}"),
        }
    });
    let mut warnings = lines.sorted().collect_vec();
    if !warnings.is_empty() {
        let name = namespace.name();
        warnings.insert(
            0,
            format!("existing pods in namespace {name:?} violate the new PodSecurity enforce level \"{standard}\""),
        );
    }
    warnings
}

pub(crate) fn validate_labels(labels: &Field) {
    for mode in ["enforce", "audit", "warn"] {
        let (level, version) = (format!("{PREFIX}{mode}"), format!("{PREFIX}{mode}-version"));
        let (level, version) = (labels.key(&level), labels.key(&version));
        if level.is_set() && Level::parse(level.str()).is_none() {
            level.invalid("must be one of privileged, baseline, restricted");
        }
        if version.is_set() && parse_version(version.str()).is_none() {
            version.invalid(r#"must be "latest" or "v1.x""#);
        }
    }
}
