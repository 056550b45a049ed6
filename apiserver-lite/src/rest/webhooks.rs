//! Showing a call to the admission webhooks: the mutating ones in turn, and then the validating ones all at once.

use std::{mem, sync::Arc};

use futures::future::try_join_all;
use keelson_resources::{Resource, Subresource};
use keelson_schema::PatchKind;
use serde_json::{Value, json};

use super::{Call, decode::Shape, delete};
use crate::{
    authn::user_info,
    catalog::Kind,
    json::Json,
    status::{Result, Status},
    webhook::{self, Action, Hook, Phase},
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

/// A webhook whose rules match, and the row in whose version it expects the object.
struct Invocation {
    hook: Arc<Hook>,
    kind: Arc<Kind>,
}

/// The server's own mutating admission, which gets a second look at what webhooks have changed.
pub(super) type Builtin<'a> = &'a (dyn Fn(&mut Value) -> Result<()> + Sync);

impl Call {
    /// Both phases, for a call in which nothing else happens between them. `object` is null for a deletion.
    pub(super) async fn consult_webhooks(&self, operation: Operation<'_>, object: &mut Value) -> Result<()> {
        self.mutate_by_webhooks(operation, object, &|_| Ok(())).await?;
        self.validate_by_webhooks(operation, object).await
    }

    pub(super) async fn mutate_by_webhooks(
        &self,
        operation: Operation<'_>,
        object: &mut Value,
        builtin: Builtin<'_>,
    ) -> Result<()> {
        match self.invocations(Phase::Mutating, operation).as_slice() {
            [] => Ok(()),
            // Boxed, so that other writes do not carry the room for it.
            invocations => Box::pin(self.mutate_in_rounds(invocations, operation, object, builtin)).await,
        }
    }

    pub(super) async fn validate_by_webhooks(&self, operation: Operation<'_>, object: &Value) -> Result<()> {
        let invocations = self.invocations(Phase::Validating, operation);
        let mut calls = Vec::new();
        for invocation in &invocations {
            calls.push(Box::pin(self.invoke(invocation, operation, object)));
        }
        try_join_all(calls).await.map(drop)
    }

    fn invocations(&self, phase: Phase, operation: Operation) -> Vec<Invocation> {
        // A webhook that could refuse changes to webhooks could never be removed.
        if !self.meets_webhooks || self.resource().group == webhook::GROUP {
            return Vec::new();
        }
        let (store, subresource) = (&self.server.store, self.subresource.map_or("", Subresource::name));
        let mut equivalents = None;
        let invocation = |hook: Arc<Hook>| {
            let wants = |kind: &&Arc<Kind>| {
                hook.wants(Action { operation: operation.name(), resource: &kind.resource, subresource })
            };
            let kind = match Some(&self.kind).filter(wants) {
                Some(exact) => exact,
                None if hook.takes_equivalents => equivalents
                    .get_or_insert_with(|| self.server.catalog.equivalents(store, &self.kind))
                    .iter()
                    .find(wants)?,
                None => return None,
            };
            Some(Invocation { kind: Arc::clone(kind), hook })
        };
        webhook::hooks(store, phase).into_iter().filter_map(invocation).collect()
    }

    /// Calls each webhook, and once more those that asked for it and have not seen the latest change.
    async fn mutate_in_rounds(
        &self,
        invocations: &[Invocation],
        operation: Operation<'_>,
        object: &mut Value,
        builtin: Builtin<'_>,
    ) -> Result<()> {
        let mut turns = vec![Turn::Due; invocations.len()];
        for round in 0..2 {
            let mut changed = false;
            for (index, invocation) in invocations.iter().enumerate() {
                if turns[index] != Turn::Due {
                    continue;
                }
                turns[index] = Turn::Done;
                let Some(mutated) = self.invoke(invocation, operation, object).await? else { continue };
                let Hook { configuration, name, is_reinvoked, .. } = &*invocation.hook;
                let note = json!({"configuration": configuration, "webhook": name, "mutated": mutated != *object});
                self.trail.annotate(
                    &format!("mutation.webhook.admission.k8s.io/round_{round}_index_{index}"),
                    &note.to_string(),
                );
                if mutated != *object {
                    (*object, changed) = (mutated, true);
                    Turn::recall(&mut turns);
                }
                if *is_reinvoked {
                    turns[index] = Turn::Watching;
                }
            }
            if round > 0 || !changed {
                break;
            }
            let before = object.clone();
            builtin(object)?;
            if *object != before {
                Turn::recall(&mut turns);
            }
        }
        Ok(())
    }

    /// The object as the webhook leaves it, or `None` if its selectors or conditions keep it from being called.
    async fn invoke(
        &self,
        Invocation { hook, kind }: &Invocation,
        operation: Operation<'_>,
        object: &Value,
    ) -> Result<Option<Value>> {
        let name = if self.name.is_empty() { object.name() } else { &self.name };
        if !hook.selects_namespace(|| self.namespace_labels(operation, object)) {
            return Ok(None);
        }
        let is_scale = self.subresource == Some(Subresource::Scale);
        let scales = is_scale.then(|| [object, operation.old()].map(|parent| self.resource().scale(parent)));
        let [new, old] = scales.as_ref().map_or([object, operation.old()], <[_; 2]>::each_ref);
        if !hook.selects_object([new, old]) {
            return Ok(None);
        }
        // A Scale is the same in every version of its parent.
        let row = if is_scale { &self.kind } else { kind };
        let new = self.translate(new.clone(), &self.kind, row).await?;
        let old = self.translate(old.clone(), &self.kind, row).await?;
        let mut request = self.admission_request(&kind.resource, operation, name);
        match hook.conditions_hold(&request, [&new, &old]) {
            Ok(true) => {}
            Err(why) if !hook.fails_open => {
                return Err(Status::forbidden(self.resource(), name, format!("webhook {:?}: {why}", hook.name)));
            }
            Ok(false) | Err(_) => return Ok(None),
        }
        request.set(&["object"], new.clone());
        request.set(&["oldObject"], old);
        let patch = self.ask(hook, request).await?;
        if patch.is_empty() {
            return Ok(Some(object.clone()));
        }
        let unusable =
            |why| Status::internal(format!("admission webhook {:?} sent an unusable patch: {why}", hook.name));
        let patched = self.apply_patch(row, operation, new, patch).map_err(unusable)?;
        if is_scale {
            return super::scale::scaled(self, object.clone(), &patched).map(Some);
        }
        self.translate(patched, row, &self.kind).await.map(Some)
    }

    /// The webhook's patch, which is empty if it failed and may be ignored.
    async fn ask(&self, hook: &Hook, request: Value) -> Result<Vec<Value>> {
        let _place = hook.remote.take_place(&hook.name)?;
        self.slot.release();
        match hook.ask(&self.server.store, request).await {
            Ok(mut verdict) => {
                self.warn(mem::take(&mut verdict.warnings));
                for (key, value) in &verdict.annotations {
                    self.trail.annotate(&format!("{}/{key}", hook.name), value);
                }
                verdict.refusal(&hook.name).map_or(Ok(verdict.patch), Err)
            }
            Err(cause) if hook.fails_open => {
                let (configuration, cause) = (&hook.configuration, format!("{cause:#}"));
                tracing::warn!(webhook = hook.name, configuration, cause, "failed calling a webhook, failing open");
                Ok(Vec::new())
            }
            Err(cause) => Err(Status::internal(format!("failed calling webhook {:?}: {cause:#}", hook.name))),
        }
    }

    /// A patched object gets its defaults again, and stays where the call was authorized to put it.
    fn apply_patch(&self, row: &Kind, operation: Operation, object: Value, patch: Vec<Value>) -> Result<Value> {
        if object.is_null() {
            return Err(Status::bad_request("a deletion has no object to modify"));
        }
        let mut patched = row.schema()?.patch(PatchKind::Json, object.clone(), patch.into())?;
        if matches!(operation, Operation::Connect) {
            return Ok(patched);
        }
        let is_whole = object["kind"] == row.resource.kind;
        let shape = if is_whole {
            Shape::of(row)?
        } else {
            Shape::builtin(object["apiVersion"].text(), object["kind"].text())?
        };
        shape.expect(&mut patched)?;
        shape.schema.normalize(&mut patched)?;
        self.place(&mut patched)?;
        if is_whole {
            row.resource.default(&mut patched);
        }
        Ok(patched)
    }

    /// The labels that a namespace selector sees. A namespace is inside itself.
    fn namespace_labels(&self, operation: Operation, object: &Value) -> Option<Value> {
        let labels = |namespace: &Value| namespace["metadata"]["labels"].clone();
        if self.kind.collection() == "namespaces" {
            return Some(labels(if object.is_null() || self.subresource.is_some() { operation.old() } else { object }));
        }
        self.server.store.get("namespaces", "", &self.namespace).map(|namespace| labels(&namespace.value()))
    }

    /// An `AdmissionRequest`, as yet without its objects. `expected` is the row that the webhook asked for.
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

/// Where a mutating webhook stands within one call.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Turn {
    Due,
    /// It has seen the object as it is, and wants to see it again if it changes.
    Watching,
    Done,
}

impl Turn {
    fn recall(turns: &mut [Self]) {
        turns.iter_mut().filter(|turn| **turn == Self::Watching).for_each(|turn| *turn = Self::Due);
    }
}
