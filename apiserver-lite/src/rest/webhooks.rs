//! Showing a call to the admission webhooks: the mutating ones in turn, and then the validating ones all at once.

use std::{mem, sync::Arc};

use futures::future::try_join_all;
use keelson_resources::Subresource;
use keelson_schema::{Evaluation, PatchKind};
use serde_json::{Value, json};

use super::{
    Call,
    decode::Shape,
    extensions::{Operation, Shown},
};
use crate::{
    catalog::Kind,
    json::Json,
    status::{Result, Status},
    webhook::{self, Hook, Phase},
};

/// A webhook whose rules match, and the row in whose version it expects the object.
struct Invocation {
    hook: Arc<Hook>,
    kind: Arc<Kind>,
}

/// The server's own mutating admission, which gets a second look at what webhooks have changed.
pub(super) type Builtin<'a> = &'a (dyn Fn(&mut Value) -> Result<()> + Sync);

impl Call {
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
        if !self.meets_extensions || self.resource().group == webhook::GROUP {
            return Vec::new();
        }
        let mut row_for = self.rows_for_matchers(operation, &self.name);
        let invocation = |hook: Arc<Hook>| Some(Invocation { kind: row_for(&hook.matcher)?, hook });
        webhook::hooks(&self.server.store, &self.server.plugins.keyring, phase)
            .into_iter()
            .filter_map(invocation)
            .collect()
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
        if !self.is_selected(&hook.matcher, operation, object) {
            return Ok(None);
        }
        let shown = self.shown(kind, operation, object).await?;
        let conditions = |reviews: &_| Evaluation::new(&shown.inputs(), reviews).all_hold(&hook.conditions);
        match self.with_authorizer(conditions, Result::is_ok).await {
            Ok(true) => {}
            Err(why) if !hook.fails_open => {
                let why = format!("webhook {:?}: {why}", hook.name);
                return Err(Status::forbidden(self.resource(), self.name_of(object), why));
            }
            Ok(false) | Err(_) => return Ok(None),
        }
        let Shown { row, mut request, new, old } = shown;
        request.set(&["object"], new.clone());
        request.set(&["oldObject"], old);
        let patch = self.ask(hook, request).await?;
        if patch.is_empty() {
            return Ok(Some(object.clone()));
        }
        let unusable =
            |why| Status::internal(format!("admission webhook {:?} sent an unusable patch: {why}", hook.name));
        let patched = self.apply_patch(&row, operation, new, patch).map_err(unusable)?;
        if self.subresource == Some(Subresource::Scale) {
            return super::scale::scaled(self, object.clone(), &patched).map(Some);
        }
        self.translate(patched, &row, &self.kind).await.map(Some)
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
