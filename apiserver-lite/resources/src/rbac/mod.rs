//! Role-based access: who may do what, and who may grant it.

mod bootstrap;
mod rule;

use std::collections::{BTreeMap, HashMap};

use itertools::Itertools;
use serde_json::{Value, json};

pub use bootstrap::bootstrap;
use rule::Rule;

use crate::access::forbid;
use crate::json::Json;
use crate::{Access, Denied, User};

pub(crate) const GROUP: &str = "rbac.authorization.k8s.io";
pub(crate) const SUPERUSERS: &str = "system:masters";
/// Enough to show what is wrong; a rule's lists multiply.
const MAX_MISSING_SHOWN: usize = 50;
const MAX_PERMISSIONS_CHECKED: usize = 1_000_000;

/// All roles and bindings, parsed once, by namespace. The empty namespace holds the cluster's own.
#[derive(Debug, Default)]
pub struct Policy(HashMap<String, Scope>);

#[derive(Debug, Default)]
struct Scope {
    roles: HashMap<String, Vec<Rule>>,
    bindings: BTreeMap<String, Binding>,
}

#[derive(Debug)]
struct Binding {
    name: String,
    namespace: String,
    role: String,
    role_is_local: bool,
    subjects: Vec<Subject>,
}

#[derive(Debug)]
enum Subject {
    User(String),
    Group(String),
    ServiceAccount { namespace: String, name: String },
}

impl Binding {
    fn parse(object: &Value) -> Self {
        let subject = |subject: &Value| match subject.text("kind") {
            "User" => Some(Subject::User(subject.shown("name"))),
            "Group" => Some(Subject::Group(subject.shown("name"))),
            "ServiceAccount" => {
                let namespace = [subject.text("namespace"), object.namespace()].into_iter().find(|n| !n.is_empty())?;
                Some(Subject::ServiceAccount { namespace: namespace.into(), name: subject.shown("name") })
            }
            _ => None,
        };
        Self {
            name: object.name().into(),
            namespace: object.namespace().into(),
            role: object.shown("roleRef.name"),
            role_is_local: object.text("roleRef.kind") == "Role",
            subjects: object.items("subjects").iter().filter_map(subject).collect(),
        }
    }

    fn explain(&self, subject: &Subject) -> String {
        let binding = match self.namespace.as_str() {
            "" => format!("ClusterRoleBinding {:?}", self.name),
            namespace => format!("RoleBinding \"{}/{namespace}\"", self.name),
        };
        let subject = match subject {
            Subject::User(name) => format!("User {name:?}"),
            Subject::Group(name) => format!("Group {name:?}"),
            Subject::ServiceAccount { namespace, name } => format!("ServiceAccount \"{name}/{namespace}\""),
        };
        let role_kind = if self.role_is_local { "Role" } else { "ClusterRole" };
        format!("RBAC: allowed by {binding} of {role_kind} {:?} to {subject}", self.role)
    }
}

impl Subject {
    fn includes(&self, user: &User) -> bool {
        match self {
            Self::User(name) => user.name == *name,
            Self::Group(name) => user.is_in(name),
            Self::ServiceAccount { namespace, name } => {
                let account = user.name.strip_prefix("system:serviceaccount:");
                account.and_then(|account| account.split_once(':')) == Some((namespace, name))
            }
        }
    }
}

fn is_binding(object: &Value) -> bool {
    object.text("kind").ends_with("Binding")
}

fn rules_of(role: &Value) -> Vec<Rule> {
    role.items("rules").iter().map(Rule::parse).collect()
}

impl Policy {
    /// Adds or replaces a Role, ClusterRole, RoleBinding or ClusterRoleBinding.
    pub fn insert(&mut self, object: &Value) {
        let scope = self.0.entry(object.namespace().into()).or_default();
        if is_binding(object) {
            scope.bindings.insert(object.name().into(), Binding::parse(object));
        } else {
            scope.roles.insert(object.name().into(), rules_of(object));
        }
    }

    pub fn remove(&mut self, object: &Value) {
        let Some(scope) = self.0.get_mut(object.namespace()) else { return };
        if is_binding(object) {
            scope.bindings.remove(object.name());
        } else {
            scope.roles.remove(object.name());
        }
        if scope.bindings.is_empty() && scope.roles.is_empty() {
            self.0.remove(object.namespace());
        }
    }

    /// The reason why the user may do this, if there is one.
    pub fn authorize(&self, user: &User, access: &Access) -> Option<String> {
        if user.is_in(SUPERUSERS) {
            return Some(String::new());
        }
        let namespace = if access.path.is_some() { "" } else { access.namespace };
        let mut grants = self.grants(user, namespace);
        let (binding, subject, _) = grants.find(|(_, _, rules)| rules.iter().any(|rule| rule.allows(access)))?;
        Some(binding.explain(subject))
    }

    /// The `status` of a SelfSubjectRulesReview.
    pub fn rules_review(&self, user: &User, namespace: &str) -> Value {
        let (mut paths, mut resources) = (Vec::new(), Vec::new());
        for rule in self.held(user, namespace) {
            if rule.is_for_paths() { &mut paths } else { &mut resources }.push(rule.to_value());
        }
        json!({"resourceRules": resources, "nonResourceRules": paths, "incomplete": false})
    }

    /// Refuses a role or binding that grants more than its writer holds, unless the writer may `escalate` or `bind`.
    pub fn check_escalation(&self, user: &User, object: &Value, old: Option<&Value>) -> Result<(), Denied> {
        if user.is_in(SUPERUSERS) || old.is_some_and(|old| is_only_collected(object, old)) {
            return Ok(());
        }
        let namespace = object.namespace();
        if self.authorize(user, &escalation_waiver(object)).is_some() {
            return Ok(());
        }
        if is_binding(object) {
            let binding = Binding::parse(object);
            let resource = if binding.role_is_local { "roles" } else { "clusterroles" };
            let Some(rules) = self.role(&binding) else {
                return forbid(format!("{resource}.{GROUP} {:?} not found", binding.role));
            };
            return self.require_held(user, namespace, rules);
        }
        self.require_held(user, namespace, &rules_of(object))?;
        // An aggregating role can gather any rule at all.
        if [object].into_iter().chain(old).any(|role| !role.lacks("aggregationRule.clusterRoleSelectors")) {
            let everything = self.require_held(user, namespace, &Rule::everything());
            return everything.or_else(|_| forbid("must have cluster-admin privileges to use the aggregationRule"));
        }
        Ok(())
    }

    fn require_held(&self, user: &User, namespace: &str, granted: &[Rule]) -> Result<(), Denied> {
        let held: Vec<_> = self.held(user, namespace).collect();
        let mut permissions = granted.iter().flat_map(Rule::permissions);
        let missing = (permissions.by_ref().take(MAX_PERMISSIONS_CHECKED))
            .filter(|permission| !held.iter().any(|rule| rule.covers(permission)))
            .take(MAX_MISSING_SHOWN)
            .collect_vec();
        if !missing.is_empty() {
            return forbid(format!(
                "user {:?} (groups=[{}]) is attempting to grant RBAC permissions not currently held:\n{}",
                user.name,
                user.groups.iter().map(|group| format!("{group:?}")).join(" "),
                rule::describe(&missing)
            ));
        }
        match permissions.next() {
            None => Ok(()),
            Some(_) => forbid(format!("the rules grant more than {MAX_PERMISSIONS_CHECKED} separate permissions")),
        }
    }

    fn role(&self, binding: &Binding) -> Option<&[Rule]> {
        let namespace = if binding.role_is_local { binding.namespace.as_str() } else { "" };
        self.0.get(namespace)?.roles.get(&binding.role).map(Vec::as_slice)
    }

    fn grants(&self, user: &User, namespace: &str) -> impl Iterator<Item = (&Binding, &Subject, &[Rule])> {
        let scopes = [self.0.get(""), self.0.get(namespace).filter(|_| !namespace.is_empty())];
        scopes.into_iter().flatten().flat_map(|scope| scope.bindings.values()).filter_map(|binding| {
            let subject = binding.subjects.iter().find(|subject| subject.includes(user))?;
            Some((binding, subject, self.role(binding)?))
        })
    }

    fn held(&self, user: &User, namespace: &str) -> impl Iterator<Item = &Rule> {
        self.grants(user, namespace).flat_map(|(_, _, rules)| rules)
    }
}

/// The permission with which a role or a binding may grant more than its writer holds.
pub fn escalation_waiver(object: &Value) -> Access<'_> {
    let (verb, is_local, name) = if is_binding(object) {
        ("bind", Binding::parse(object).role_is_local, object.text("roleRef.name"))
    } else {
        ("escalate", !object.namespace().is_empty(), object.name())
    };
    let resource = if is_local { "roles" } else { "clusterroles" };
    Access { verb, group: GROUP, version: "v1", resource, namespace: object.namespace(), name, ..Access::default() }
}

/// What an update does to a CertificateSigningRequest, if that takes a permission on its signer.
pub struct Signing {
    verb: &'static str,
    /// The signer, and all those of its domain.
    names: [String; 2],
}

impl Signing {
    pub fn of(request: &Value, old: &Value) -> Option<Self> {
        let signer = old.text("spec.signerName");
        let whole_domain = format!("{}/*", signer.split('/').next().unwrap_or_default());
        let judged = ["Approved", "Denied"].iter().any(|verdict| request.condition(verdict) != old.condition(verdict));
        let verb = if judged { "approve" } else { (request["status"] != old["status"]).then_some("sign")? };
        Some(Self { verb, names: [signer.to_owned(), whole_domain] })
    }

    /// Either will do.
    pub fn permissions(&self) -> [Access<'_>; 2] {
        let access = Access { verb: self.verb, group: "certificates.k8s.io", resource: "signers", ..Access::default() };
        self.names.each_ref().map(|name| Access { name, ..access })
    }

    pub fn refusal(&self) -> Denied {
        Denied::Forbidden(format!("user not permitted to {} requests with signerName {:?}", self.verb, self.names[0]))
    }
}

/// Whether an update changes only what the garbage collector changes, and so grants nothing.
fn is_only_collected(object: &Value, old: &Value) -> bool {
    let granting = ["rules", "aggregationRule", "subjects", "roleRef", "metadata.labels", "metadata.annotations"];
    granting.iter().all(|path| object.at(path) == old.at(path))
}
