//! Pod Security admission: pods are held to the `standard` of their namespace, which is a set of `controls`.

mod controls;
mod standard;

use itertools::Itertools;
use serde::Deserialize;
use serde_json::Value;

use self::controls::Level;
pub(crate) use self::standard::validate_labels;
use self::standard::{Mode, PREFIX, Standard, Standards};
use super::{Operation, Request};
use crate::access::forbid;
use crate::json::{Json, NULL};
use crate::kinds::pod::containers;
use crate::{Cluster, Denied, Subresource};

/// What a `PodSecurityConfiguration` says. By default only labels restrict, and nothing is exempt.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PodSecurity {
    defaults: Standards,
    exemptions: Exemptions,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Exemptions {
    usernames: Vec<String>,
    namespaces: Vec<String>,
    runtime_classes: Vec<String>,
}

impl Exemptions {
    fn has_namespace(&self, name: &str) -> bool {
        self.namespaces.iter().any(|exempt| exempt == name)
    }

    fn has_runtime_class_of(&self, pod: &Value) -> bool {
        self.runtime_classes.iter().any(|exempt| pod.at("spec.runtimeClassName") == exempt)
    }

    /// Why a pod is not judged, as the audit log puts it.
    fn ground(&self, request: &Request, pod: &Value) -> Option<&'static str> {
        let grounds = [
            ("namespace", self.has_namespace(request.namespace)),
            ("user", self.usernames.contains(&request.user.name)),
            ("runtimeClass", self.has_runtime_class_of(pod)),
        ];
        grounds.into_iter().find_map(|(ground, holds)| holds.then_some(ground))
    }
}

/// The pod or the pod template that a write is judged by.
struct Subject<'a> {
    pod: &'a Value,
    /// A template is never refused, though its pods may be.
    is_template: bool,
}

impl<'a> Subject<'a> {
    fn of(request: &Request, object: &'a Value) -> Option<Self> {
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
        Some(Self { pod, is_template })
    }

    fn objection(&self, standard: Standard) -> Option<String> {
        standard.complaint(self.pod).map(|complaint| format!("would violate {complaint}"))
    }
}

impl PodSecurity {
    /// Judges a valid object. Returns the warnings for the client.
    pub fn validate(&self, request: &Request, object: &Value, cluster: &dyn Cluster) -> Result<Vec<String>, Denied> {
        if let ("namespaces", None, _) = request.action() {
            return Ok(self.namespace_warnings(object, request.old, cluster));
        }
        let subject = Subject::of(request, object).filter(|it| self.exemptions.ground(request, it.pod).is_none());
        let Some(subject) = subject else { return Ok(Vec::new()) };
        let standards = self.standards(request, cluster);
        let enforced = (!subject.is_template).then(|| standards.of(Mode::Enforce));
        if let Some(complaint) = enforced.and_then(|standard| standard.complaint(subject.pod)) {
            return forbid(format!("violates {complaint}"));
        }
        // It is usually the standard that the pod has just met.
        let warned = Some(standards.of(Mode::Warn)).filter(|standard| Some(*standard) != enforced);
        Ok(Vec::from_iter(warned.and_then(|standard| subject.objection(standard))))
    }

    /// What the audit log says of a write, whether or not it is admitted: why it is exempt, or else the standard that a
    /// pod is held to, and how a pod or a template falls short of the one that its namespace audits.
    pub fn audit_annotations(&self, request: &Request, object: &Value, cluster: &dyn Cluster) -> Vec<(String, String)> {
        let Some(subject) = Subject::of(request, object) else { return Vec::new() };
        if let Some(ground) = self.exemptions.ground(request, subject.pod) {
            return vec![(format!("{PREFIX}exempt"), ground.into())];
        }
        let standards = self.standards(request, cluster);
        let enforced = (!subject.is_template).then(|| standards.of(Mode::Enforce).to_string());
        let notes = [("enforce-policy", enforced), ("audit-violations", subject.objection(standards.of(Mode::Audit)))];
        notes.into_iter().filter_map(|(key, text)| Some((format!("{PREFIX}{key}"), text?))).collect()
    }

    fn standards(&self, request: &Request, cluster: &dyn Cluster) -> Standards {
        self.defaults.in_namespace(&cluster.get("namespaces", "", request.namespace).unwrap_or_default())
    }

    /// A namespace that comes to enforce more is told what that means.
    fn namespace_warnings(&self, namespace: &Value, old: Option<&Value>, cluster: &dyn Cluster) -> Vec<String> {
        let [now, before] = [namespace, old.unwrap_or(&NULL)].map(|it| self.defaults.in_namespace(it));
        let [enforced, former] = [now, before].map(|standards| standards.of(Mode::Enforce));
        let is_stricter =
            enforced.level > former.level || enforced.level > Level::Privileged && enforced.minor != former.minor;
        match (self.exemptions.has_namespace(namespace.name()), old) {
            (true, _) if now != self.defaults && (is_stricter || old.is_none()) => ignored_labels(namespace, now),
            (false, Some(_)) if is_stricter => self.existing_pods(namespace.name(), enforced, cluster),
            _ => Vec::new(),
        }
    }

    /// Warns of the running pods that a standard would have refused.
    fn existing_pods(&self, namespace: &str, standard: Standard, cluster: &dyn Cluster) -> Vec<String> {
        let pods = cluster.list("pods", namespace);
        let judged = pods.iter().filter(|pod| !self.exemptions.has_runtime_class_of(pod));
        let reasons = |pod| standard.violations(pod).iter().map(|violation| violation.reason).join(", ");
        let by_reasons = judged.map(|pod| (reasons(pod), pod.name())).filter(|it| !it.0.is_empty()).into_group_map();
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
            let level = format!("the new PodSecurity enforce level \"{standard}\"");
            warnings.insert(0, format!("existing pods in namespace {namespace:?} violate {level}"));
        }
        warnings
    }
}

fn ignored_labels(namespace: &Value, standards: Standards) -> Vec<String> {
    let restricts = |mode: &Mode| standards.of(*mode).level > Level::Privileged && mode.labels(namespace) != [None; 2];
    let modes = Mode::ALL.into_iter().filter(restricts);
    let (name, policy) = (namespace.name(), modes.map(|it| format!("{}={}", it.name(), standards.of(it))).join(", "));
    let warning = format!("namespace {name:?} is exempt from Pod Security, and the policy ({policy}) will be ignored");
    Vec::from_iter((!policy.is_empty()).then_some(warning))
}

/// A pod that predates its namespace's label may still have its labels and finalizers changed.
fn runs_something_new(pod: &Value, old: &Value) -> bool {
    let image = |container: &'_ Value| container["image"].clone();
    !containers(&pod["spec"]).map(image).eq(containers(&old["spec"]).map(image))
}
