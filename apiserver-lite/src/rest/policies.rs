//! Holding a call to the ValidatingAdmissionPolicies that are bound to it.

use std::{collections::BTreeMap, sync::Arc};

use keelson_resources::{Access, Denied, Storage};
use serde_json::{Value, json};

use super::{
    Call, convert,
    extensions::{Operation, Shown},
    selection::Selection,
};
use crate::{
    catalog::Kind,
    json::Json,
    policy::{BINDINGS, Binding, Failure, POLICIES, ParameterKind, Parameters, Policy, Sanction},
    status::{Result, Status},
};

/// What the policies have made of a call so far. A refusal does not stop the later ones from warning and auditing.
#[derive(Default)]
struct Outcome {
    refusal: Option<(String, Option<String>)>,
    audited: Vec<Value>,
    annotations: BTreeMap<String, Vec<String>>,
}

impl Outcome {
    /// `binding` is `None` for a fault of the policy alone.
    fn refuse(&mut self, policy: &Policy, binding: Option<&Binding>, Failure { message, reason, .. }: &Failure) {
        let refusal = || (format!("{} denied request: {message}", title(policy, binding)), reason.clone());
        self.refusal.get_or_insert_with(refusal);
    }

    fn cannot_configure(&mut self, policy: &Policy, binding: Option<&Binding>, why: &str) {
        if !policy.fails_open {
            let part = if binding.is_some() { "binding" } else { "policy" };
            self.refuse(policy, binding, &Failure::error(format!("failed to configure {part}: {why}")));
        }
    }
}

fn title(policy: &Policy, binding: Option<&Binding>) -> String {
    let binding = binding.map(|binding| format!(" with binding '{}'", binding.name)).unwrap_or_default();
    format!("ValidatingAdmissionPolicy '{}'{binding}", policy.name)
}

impl Call {
    pub(super) async fn validate_by_policies(&self, operation: Operation<'_>, object: &Value) -> Result<()> {
        if !self.meets_policies() {
            return Ok(());
        }
        let stored = self.server.store.snapshot(BINDINGS);
        let bindings = Vec::from_iter(stored.iter("").map(|it| it.derived(|it| Binding::new(&it.value()))));
        if bindings.is_empty() {
            return Ok(());
        }
        // Boxed, so that other writes do not carry the room for it.
        Box::pin(self.validate_by(&bindings, operation, object)).await
    }

    /// A policy that could refuse changes to policies, or the reviews of who may make them, could never be removed.
    fn meets_policies(&self) -> bool {
        let is_review = self.resource().storage == Storage::Review && !self.resource().group.is_empty();
        self.meets_extensions && !is_review && ![POLICIES, BINDINGS].contains(&self.kind.collection())
    }

    async fn validate_by(&self, bindings: &[Arc<Binding>], operation: Operation<'_>, object: &Value) -> Result<()> {
        let (name, mut outcome) = (self.name_of(object), Outcome::default());
        let mut row_for = self.rows_for_matchers(operation, name);
        let policies = self.server.store.snapshot(POLICIES);
        for policy in Vec::from_iter(policies.iter("").map(|it| it.derived(|it| Policy::new(&it.value())))) {
            let Some(kind) = row_for(&policy.matcher).filter(|_| self.is_selected(&policy.matcher, operation, object))
            else {
                continue;
            };
            let mut in_force = Vec::from_iter(bindings.iter().map(Arc::as_ref));
            in_force.retain(|Binding { policy: bound, matcher, .. }| {
                *bound == policy.name && row_for(matcher).is_some() && self.is_selected(matcher, operation, object)
            });
            if !in_force.is_empty() {
                self.apply_policy(&policy, &in_force, &self.shown(&kind, operation, object).await?, &mut outcome).await;
            }
        }
        for (key, values) in &outcome.annotations {
            self.trail.annotate(key, &values.join(", "));
        }
        if !outcome.audited.is_empty() {
            let failures = Value::Array(outcome.audited).to_string();
            self.trail.annotate("validation.policy.admission.k8s.io/validation_failure", &failures);
        }
        outcome.refusal.map_or(Ok(()), |(why, reason)| Err(Status::refused(self.resource(), name, reason, &why)))
    }

    async fn apply_policy(&self, policy: &Policy, bindings: &[&Binding], shown: &Shown, outcome: &mut Outcome) {
        let kind = match policy.parameter_kind.as_ref().map(|kind| self.parameter_row(kind)).transpose() {
            Ok(kind) => kind,
            Err(why) => return outcome.cannot_configure(policy, None, &why),
        };
        let namespace = self.server.store.get("namespaces", "", &self.namespace).filter(|_| self.resource().namespaced);
        let namespace = namespace.map(|namespace| namespace.value()).unwrap_or_default();
        for &binding in bindings {
            let all_parameters = match kind.as_ref().zip(binding.parameters.as_ref()) {
                Some((kind, parameters)) => self.parameters(kind, parameters).await,
                None => Ok(vec![Value::Null]),
            };
            let all_parameters = all_parameters.inspect_err(|why| outcome.cannot_configure(policy, Some(binding), why));
            for parameters in all_parameters.unwrap_or_default() {
                let inputs =
                    [&shown.inputs()[..], &[("namespaceObject", &namespace), ("params", &parameters)]].concat();
                let findings = self.with_authorizer(|reviews| policy.examine(&inputs, reviews), |_| false).await;
                findings.failures.iter().for_each(|failure| self.sanction(policy, binding, failure, outcome));
                findings.fault.into_iter().for_each(|why| outcome.refuse(policy, Some(binding), &Failure::error(why)));
                for (key, value) in findings.annotations {
                    let values = outcome.annotations.entry(format!("{}/{key}", policy.name)).or_default();
                    if !values.contains(&value) {
                        values.push(value);
                    }
                }
            }
        }
    }

    fn sanction(&self, policy: &Policy, binding: &Binding, failure: &Failure, outcome: &mut Outcome) {
        let Failure { index, message, .. } = failure;
        for sanction in &binding.sanctions {
            match sanction {
                Sanction::Deny => outcome.refuse(policy, Some(binding), failure),
                Sanction::Warn => {
                    self.warn([format!("Validation failed for {}: {message}", title(policy, Some(binding)))]);
                }
                Sanction::Audit => outcome.audited.push(json!({
                    "message": message, "policy": policy.name, "binding": binding.name,
                    "expressionIndex": index, "validationActions": binding.sanctions,
                })),
            }
        }
    }

    fn parameter_row(&self, ParameterKind { api_version, kind }: &ParameterKind) -> Result<Arc<Kind>, String> {
        let mut rows = self.server.catalog.all(&self.server.store).into_iter();
        rows.find(|row| row.resource.kind == *kind && row.resource.api_version() == api_version)
            .ok_or_else(|| format!("failed to find resource referenced by paramKind: '{api_version}, Kind={kind}'"))
    }

    async fn parameters(&self, kind: &Arc<Kind>, wanted: &Parameters) -> Result<Vec<Value>, String> {
        let (store, namespace) = (&self.server.store, wanted.namespace_for(&kind.resource, &self.namespace)?);
        let selection = Selection::new(Arc::clone(kind), namespace, wanted.name.as_deref(), wanted.selector.clone());
        let mut found = Vec::from_iter(selection.select(&store.snapshot(kind.collection()), None).cloned());
        if found.is_empty() && wanted.are_required {
            return Err("no params found for policy binding with `Deny` parameterNotFoundAction".into());
        }
        convert::to_served(store, kind, &self.slot, found.iter_mut().collect()).await.map_err(|why| why.to_string())?;
        Ok(found.iter().map(|object| kind.value(object)).collect())
    }

    /// A policy can quote its parameters, so who writes one, or binds one, must be allowed to read them.
    pub(super) async fn check_parameter_access(&self, object: &Value, old: Option<&Value>) -> Result<(), Denied> {
        let keeps = |field: &str| old.is_some_and(|old| old["spec"][field] == object["spec"][field]);
        let (reference, is_policy) = (&object["spec"]["paramRef"], self.kind.collection() == POLICIES);
        let kind = match is_policy {
            true if object["spec"]["paramKind"].is_null() || keeps("paramKind") => return Ok(()),
            false if reference.is_null() || keeps("paramRef") && keeps("policyName") => return Ok(()),
            true => ParameterKind::of(object),
            false => {
                let policy = self.server.store.get(POLICIES, "", object["spec"]["policyName"].text());
                policy.and_then(|policy| ParameterKind::of(&policy.value()))
            }
        };
        // What is not known yet could turn out to be anything.
        let row = kind.and_then(|kind| self.parameter_row(&kind).ok());
        let (group, version, resource) = row.as_ref().map_or(("*", "*", "*"), |row| {
            (row.resource.group.as_str(), row.resource.version.as_str(), row.resource.plural.as_str())
        });
        let (namespace, name) = (reference["namespace"].text(), reference["name"].text());
        if self.may(&Access { verb: "get", group, version, resource, namespace, name, ..Access::default() }).await {
            return Ok(());
        }
        let objects = if is_policy { "all objects of the paramKind" } else { "the objects of the paramRef" };
        Err(Denied::Forbidden(format!("user {:?} must have \"get\" permission on {objects}", self.user.name)))
    }
}
