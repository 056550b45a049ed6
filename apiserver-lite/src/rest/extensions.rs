//! What admission webhooks and admission policies share: whether a call concerns one, and what it is shown of the call.

use std::sync::Arc;

use keelson_resources::{Resource, Subresource};
use keelson_schema::AccessReviews;
use serde_json::{Value, json};

use super::{Call, delete, review};
use crate::{
    authn::user_info,
    catalog::Kind,
    json::Json,
    matching::{Action, Matcher, Rule},
    status::Result,
};

#[derive(Clone, Copy)]
pub(super) enum Operation<'a> {
    Create,
    /// With the stored object.
    Update(&'a Value),
    Delete(&'a Value, &'a delete::Options),
    Connect,
}

impl<'a> Operation<'a> {
    fn name(self) -> &'static str {
        match self {
            Self::Create => "CREATE",
            Self::Update(_) => "UPDATE",
            Self::Delete(..) => "DELETE",
            Self::Connect => "CONNECT",
        }
    }

    fn old(self) -> &'a Value {
        static NOTHING: Value = Value::Null;
        match self {
            Self::Update(old) | Self::Delete(old, _) => old,
            Self::Create | Self::Connect => &NOTHING,
        }
    }
}

/// A call, in the version that a webhook or a policy expects.
pub(super) struct Shown {
    /// The row that the objects are in.
    pub(super) row: Arc<Kind>,
    /// An `AdmissionRequest`, without its objects.
    pub(super) request: Value,
    pub(super) new: Value,
    pub(super) old: Value,
}

impl Shown {
    /// Under the names that expressions know.
    pub(super) fn inputs(&self) -> [(&str, &Value); 3] {
        [("request", &self.request), ("object", &self.new), ("oldObject", &self.old)]
    }
}

impl Call {
    /// Both phases, for a call in which nothing else happens between them. `object` is null for a deletion.
    pub(super) async fn consult_extensions(&self, operation: Operation<'_>, object: &mut Value) -> Result<()> {
        self.mutate_by_webhooks(operation, object, &|_| Ok(())).await?;
        self.validate_by_extensions(operation, object).await
    }

    pub(super) async fn validate_by_extensions(&self, operation: Operation<'_>, object: &Value) -> Result<()> {
        self.validate_by_policies(operation, object).await?;
        self.validate_by_webhooks(operation, object).await
    }

    pub(super) fn name_of<'a>(&'a self, object: &'a Value) -> &'a str {
        if self.name.is_empty() { object.name() } else { &self.name }
    }

    /// Gives, for each matcher whose rules take the call, the row in whose version they do.
    pub(super) fn rows_for_matchers(
        &self,
        operation: Operation,
        name: &str,
    ) -> impl FnMut(&Matcher) -> Option<Arc<Kind>> {
        let (operation, subresource) = (operation.name(), self.subresource.map_or("", Subresource::name));
        let mut equivalents = None;
        move |matcher| {
            let mut row_for = |rules: &[Rule]| {
                let is_named = |kind: &&Arc<Kind>| {
                    let action = Action { operation, resource: &kind.resource, subresource, name };
                    rules.iter().any(|rule| rule.matches(action))
                };
                match Some(&self.kind).filter(is_named) {
                    None if matcher.takes_equivalents && !rules.is_empty() => {
                        let all = || self.server.catalog.equivalents(&self.server.store, &self.kind);
                        equivalents.get_or_insert_with(all).iter().find(is_named).cloned()
                    }
                    exact => exact.cloned(),
                }
            };
            row_for(&matcher.included).filter(|_| row_for(&matcher.excluded).is_none())
        }
    }

    pub(super) fn is_selected(&self, matcher: &Matcher, operation: Operation, object: &Value) -> bool {
        let scales = self.scales(operation, object);
        matcher.selects_namespace(|| self.namespace_labels(operation, object))
            && matcher.selects_object(scales.as_ref().map_or([object, operation.old()], <[_; 2]>::each_ref))
    }

    pub(super) async fn shown(&self, kind: &Arc<Kind>, operation: Operation<'_>, object: &Value) -> Result<Shown> {
        let request = self.admission_request(&kind.resource, operation, self.name_of(object));
        // A Scale is the same in every version of its parent.
        if let Some([new, old]) = self.scales(operation, object) {
            return Ok(Shown { row: Arc::clone(&self.kind), request, new, old });
        }
        let new = self.translate(object.clone(), &self.kind, kind).await?;
        let old = self.translate(operation.old().clone(), &self.kind, kind).await?;
        Ok(Shown { row: Arc::clone(kind), request, new, old })
    }

    /// Evaluates again for each question that an expression's `authorizer` leaves open, unless the outcome is final.
    pub(super) async fn with_authorizer<T>(
        &self,
        evaluate: impl Fn(&AccessReviews) -> T,
        is_final: impl Fn(&T) -> bool,
    ) -> T {
        let reviews = AccessReviews::default();
        loop {
            let outcome = evaluate(&reviews);
            let Some(spec) = reviews.unanswered().filter(|_| !is_final(&outcome)) else { return outcome };
            self.slot.release();
            reviews.answer(&spec, review::access(self, &review::subject(&spec), &spec).await);
        }
    }

    /// The new and the old one, if the call is about a Scale.
    fn scales(&self, operation: Operation, object: &Value) -> Option<[Value; 2]> {
        let is_scale = self.subresource == Some(Subresource::Scale);
        is_scale.then(|| [object, operation.old()].map(|parent| self.resource().scale(parent)))
    }

    /// The labels that a namespace selector sees. A namespace is inside itself.
    fn namespace_labels(&self, operation: Operation, object: &Value) -> Option<Value> {
        let labels = |namespace: &Value| namespace["metadata"]["labels"].clone();
        if self.kind.collection() == "namespaces" {
            return Some(labels(if object.is_null() || self.subresource.is_some() { operation.old() } else { object }));
        }
        self.server.store.get("namespaces", "", &self.namespace).map(|namespace| labels(&namespace.value()))
    }

    /// An `AdmissionRequest`. `expected` is the row that was asked for.
    fn admission_request(&self, expected: &Resource, operation: Operation, name: &str) -> Value {
        let kind = |row: &Resource| {
            let own = (row.group.as_str(), row.version.as_str(), row.kind.as_str());
            let (group, version, kind) = self.subresource.map_or(own, |subresource| subresource.kind(row));
            json!({"group": group, "version": version, "kind": kind})
        };
        let resource = |row: &Resource| json!({"group": row.group, "version": row.version, "resource": row.plural});
        let dry_run = matches!(operation, Operation::Delete(_, options) if options.is_dry_run(self)) || self.dry_run;
        let mut request = json!({
            "kind": kind(expected), "requestKind": kind(self.resource()),
            "resource": resource(expected), "requestResource": resource(self.resource()),
            "operation": operation.name(), "userInfo": user_info(&self.user),
            "dryRun": dry_run, "options": self.options(operation, dry_run),
        });
        let part = self.subresource.map_or("", Subresource::name);
        let namespace = if self.kind.collection() == "namespaces" { name } else { &self.namespace };
        let texts = [("name", name), ("namespace", namespace), ("subResource", part), ("requestSubResource", part)];
        texts.into_iter().filter(|(_, text)| !text.is_empty()).for_each(|(field, text)| request.set(&[field], text));
        request
    }

    fn options(&self, operation: Operation, dry_run: bool) -> Value {
        let query = |name| self.query.get(name);
        let written = || json!({"fieldManager": query("fieldManager"), "fieldValidation": query("fieldValidation")});
        let (kind, mut options) = match operation {
            Operation::Create => ("CreateOptions", written()),
            Operation::Update(_) => ("UpdateOptions", written()),
            Operation::Delete(_, options) => ("DeleteOptions", json!(options)),
            Operation::Connect => return Value::Null,
        };
        options.set(&["apiVersion"], "meta.k8s.io/v1");
        options.set(&["kind"], kind);
        options.set(&["dryRun"], dry_run.then(|| vec!["All"]));
        options.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
        options
    }
}
