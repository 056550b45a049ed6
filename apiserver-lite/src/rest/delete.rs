//! Deletion: at once, or after a grace period and the finalizers.

use std::sync::Arc;

use futures::{StreamExt, stream};
use http::StatusCode;
use jiff::{SignedDuration, Timestamp};
use keelson_resources::{FieldError, Resource, admission::Operation};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    Call, extensions, is_dry_run,
    selection::Selection,
    view::{Page, View},
};
use crate::{
    http::{
        body::Payload,
        response::{self, Response},
    },
    json::{self, Json},
    status::{self, Result, Status},
    store::{Mutation, Object},
};

const ORPHAN: &str = "orphan";
const FOREGROUND: &str = "foregroundDeletion";
/// How many deletions of a collection are in flight, and so share a commit.
const AT_ONCE: usize = 64;
/// Keeps a deletion's time within the years that RFC 3339 can write.
const MAX_GRACE_SECONDS: i64 = 1000 * 365 * 24 * 3600;

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Options {
    grace_period_seconds: Option<i64>,
    propagation_policy: Option<String>,
    orphan_dependents: Option<bool>,
    pub(super) preconditions: Value,
    dry_run: Option<Vec<String>>,
}

impl Options {
    fn of(call: &Call, payload: &Payload) -> Result<Self> {
        if !payload.bytes.is_empty() {
            return Self::from_value(payload.decode()?.0);
        }
        let options = Self {
            grace_period_seconds: call.query.number("gracePeriodSeconds")?,
            propagation_policy: call.query.get("propagationPolicy").map(str::to_owned),
            orphan_dependents: call.query.switch("orphanDependents"),
            ..Self::default()
        };
        options.validated()
    }

    pub(super) fn from_value(value: Value) -> Result<Self> {
        let options: Option<Self> =
            serde_json::from_value(value).map_err(|error| Status::bad_request(format!("DeleteOptions: {error}")))?;
        options.unwrap_or_default().validated()
    }

    fn validated(self) -> Result<Self> {
        is_dry_run(self.dry_run.iter().flatten().map(String::as_str))?;
        let why = match (self.propagation_policy.as_deref(), self.orphan_dependents) {
            (None, _) | (Some("Orphan" | "Foreground" | "Background"), None) => return Ok(self),
            (Some(_), Some(_)) => "orphanDependents and deletionPropagation cannot be both set",
            (Some(_), None) => r#"supported values: "Foreground", "Background", "Orphan""#,
        };
        Err(Status::invalid_option(
            "DeleteOptions",
            FieldError::invalid("propagationPolicy", self.propagation_policy, why),
        ))
    }

    pub(super) fn is_dry_run(&self, call: &Call) -> bool {
        call.dry_run || self.dry_run.as_ref().is_some_and(|modes| !modes.is_empty())
    }

    /// The finalizer through which the garbage collector learns what to do with the dependents.
    fn finalizer(&self, resource: &Resource, present: &[Value]) -> Option<&'static str> {
        match (self.propagation_policy.as_deref(), self.orphan_dependents) {
            _ if resource.storage_name() == "events" => None,
            (Some("Orphan"), _) | (_, Some(true)) => Some(ORPHAN),
            (Some("Foreground"), _) => Some(FOREGROUND),
            (Some(_), _) | (_, Some(false)) => None,
            (None, None) => {
                // These two APIs predate cascading deletion, and keep their old default.
                let orphans = matches!(resource.qualified_name(), "jobs.batch" | "replicationcontrollers");
                let chosen =
                    [ORPHAN, FOREGROUND].into_iter().find(|name| present.iter().any(|finalizer| finalizer == name));
                chosen.or(orphans.then_some(ORPHAN))
            }
        }
    }
}

#[derive(Debug, PartialEq)]
enum Plan {
    /// The object stays, in this state, until its grace period and its finalizers are done with.
    Mark(Value),
    /// The object goes, and this is its last state.
    Remove(Value),
}

fn plan(resource: &Resource, old: &Value, options: &Options, now: Timestamp) -> Plan {
    let asked = options.grace_period_seconds.map(|seconds| if seconds < 0 { 1 } else { seconds });
    let running = old["metadata"]["deletionGracePeriodSeconds"].as_i64().unwrap_or(0);
    let (began, grace) = match old["metadata"]["deletionTimestamp"].time() {
        // A grace period can only be shortened, and still counts from the first request.
        Some(due) if running > 0 => match asked.filter(|asked| *asked < running) {
            Some(shorter) => (shift(due, -running), Some(shorter)),
            None => return Plan::Mark(old.clone()),
        },
        Some(due) => (due, Some(0)),
        None => (now, resource.grace_period(old, asked)),
    };
    let seconds = grace.unwrap_or(0).clamp(0, MAX_GRACE_SECONDS);
    let mut new = old.clone();
    set_collector_finalizer(&mut new, options.finalizer(resource, old["metadata"]["finalizers"].items()));
    new.set(&["metadata", "deletionTimestamp"], json::timestamp(shift(began, seconds)));
    new.set(&["metadata", "deletionGracePeriodSeconds"], seconds);
    if !old.is_being_deleted() {
        resource.prepare_delete(&mut new, now);
    }
    match grace {
        _ if seconds > 0 || resource.is_held(&new) => Plan::Mark(new),
        Some(_) => Plan::Remove(new),
        None => Plan::Remove(old.clone()),
    }
}

fn shift(time: Timestamp, seconds: i64) -> Timestamp {
    time.checked_add(SignedDuration::from_secs(seconds)).unwrap_or(time)
}

fn set_collector_finalizer(object: &mut Value, wanted: Option<&str>) {
    let mut finalizers = object["metadata"]["finalizers"].items().to_vec();
    finalizers.retain(|name| !matches!(name.text(), ORPHAN | FOREGROUND) || name.as_str() == wanted);
    if let Some(wanted) = wanted.filter(|wanted| !finalizers.iter().any(|name| name == wanted)) {
        finalizers.push(wanted.into());
    }
    if finalizers.is_empty() {
        object.unset(&["metadata", "finalizers"]);
    } else {
        object.set(&["metadata", "finalizers"], finalizers);
    }
}

pub(crate) struct Deleted {
    object: Arc<Object>,
    gone: bool,
}

impl Call {
    /// `amend` changes the object in the same write.
    pub(super) async fn delete(
        &self,
        name: &str,
        options: &Options,
        amend: fn(&mut Value, Timestamp),
    ) -> Result<Deleted> {
        let dry_run = options.is_dry_run(self);
        loop {
            let current = self.served(self.stored(name).ok_or_else(|| self.not_found(name))?).await?;
            let (old, now) = (self.kind.value(&current), Timestamp::now());
            self.check_preconditions(&options.preconditions, &old)?;
            let mut request = self.admission(Operation::Delete, name, Some(&old));
            request.subresource = None;
            self.admit(&request, None)?;
            // An eviction has been shown to the webhooks as such.
            if self.subresource.is_none() {
                self.consult_extensions(extensions::Operation::Delete(&old, options), &mut Value::Null).await?;
            }
            let (written, gone) = match plan(self.resource(), &old, options, now) {
                Plan::Mark(new) if new == old => (Some(current), false),
                Plan::Mark(mut new) => {
                    amend(&mut new, now);
                    let mutation = Mutation::Update(current.revision, self.to_stored(new).await?);
                    (self.store(current.key.clone(), mutation, dry_run).await?, false)
                }
                Plan::Remove(mut last) => {
                    amend(&mut last, now);
                    (self.remove(&current, last, dry_run).await?, true)
                }
            };
            if let Some(object) = written {
                return Ok(Deleted { object, gone });
            }
        }
    }

    /// `wanted` may give a `uid` and a `resourceVersion`.
    pub(super) fn check_preconditions(&self, wanted: &Value, object: &Value) -> Result<()> {
        self.check_precondition("UID", wanted["uid"].text(), object.uid())?;
        let version = object["metadata"]["resourceVersion"].text();
        self.check_precondition("ResourceVersion", wanted["resourceVersion"].text(), version)
    }

    /// Deletes those of the objects that are still there. A failure does not stop the others.
    pub(crate) async fn delete_all(&self, objects: Vec<Arc<Object>>, options: &Options) -> Result<Vec<Arc<Object>>> {
        let delete = |object: Arc<Object>| async move {
            let (server, kind, user) = (Arc::clone(&self.server), Arc::clone(&self.kind), Arc::clone(&self.user));
            let call = Self::on_behalf(server, kind, user, object.key.namespace(), object.key.name());
            let (slot, trail) = (self.slot.clone(), self.trail.clone());
            let call = Self { dry_run: self.dry_run, meets_extensions: self.meets_extensions, slot, trail, ..call };
            match call.delete(object.key.name(), options, |_, _| ()).await {
                Err(status) if status.code() != StatusCode::NOT_FOUND => Err(status),
                _ => Ok(object),
            }
        };
        stream::iter(objects).map(delete).buffered(AT_ONCE).collect::<Vec<_>>().await.into_iter().collect()
    }
}

pub(super) async fn one(call: &Call, payload: &Payload, view: &View) -> Result<Response> {
    let options = Options::of(call, payload)?;
    let (Deleted { object, gone }, resource) = (call.delete(&call.name, &options, |_, _| ()).await?, call.resource());
    if !gone || resource.returns_deleted_object {
        let pending = !gone && options.orphan_dependents == Some(false);
        let code = if pending { StatusCode::ACCEPTED } else { StatusCode::OK };
        return Ok(view.respond(code, &*call.served(object).await?));
    }
    let mut status = status::success();
    status.set(&["details"], json!({"name": call.name, "kind": resource.plural, "uid": object.value().uid()}));
    if !resource.group.is_empty() {
        status.set(&["details", "group"], resource.group.as_str());
    }
    Ok(response::json(StatusCode::OK, &status))
}

pub(super) async fn collection(call: &Call, payload: &Payload, view: View) -> Result<Response> {
    let (options, selection) = (Options::of(call, payload)?, Selection::of(call)?);
    let snapshot = call.server.store.snapshot(call.kind.collection());
    let objects = call.narrow(&selection, selection.select(&snapshot, None).cloned().collect()).await?;
    let objects = call.delete_all(objects, &options).await?;
    Ok(view.respond_list(Page { objects, revision: snapshot.revision, next: None, remaining: None }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn planned(plural: &str, metadata: Value, options: Value) -> (bool, Value) {
        let resource = keelson_resources::builtin().iter().find(|resource| resource.plural == plural).unwrap();
        let old = json!({"metadata": metadata, "spec": {"nodeName": "n", "terminationGracePeriodSeconds": 30}});
        match plan(resource, &old, &Options::from_value(options).unwrap(), Timestamp::UNIX_EPOCH) {
            Plan::Mark(new) => (false, new["metadata"].clone()),
            Plan::Remove(last) => (true, last["metadata"].clone()),
        }
    }

    #[test]
    fn a_grace_period_shrinks_from_its_start_and_never_grows() {
        let (gone, first) = planned("pods", json!({}), json!({}));
        assert_eq!((gone, first["deletionTimestamp"].text()), (false, "1970-01-01T00:00:30Z"));
        assert_eq!(planned("pods", first.clone(), json!({"gracePeriodSeconds": 60})), (false, first.clone()));
        let (_, shorter) = planned("pods", first.clone(), json!({"gracePeriodSeconds": 5}));
        assert_eq!(shorter["deletionTimestamp"], "1970-01-01T00:00:05Z");
        assert!(planned("pods", first, json!({"gracePeriodSeconds": 0})).0);
    }

    #[test]
    fn the_propagation_policy_decides_the_collectors_finalizer() {
        for (plural, present, policy, expected) in [
            ("deployments", json!([]), json!(null), json!(null)),
            ("deployments", json!(["a/b"]), json!("Foreground"), json!(["a/b", FOREGROUND])),
            ("deployments", json!([FOREGROUND]), json!("Orphan"), json!([ORPHAN])),
            ("deployments", json!([FOREGROUND]), json!(null), json!([FOREGROUND])),
            ("jobs", json!([]), json!(null), json!([ORPHAN])),
            ("jobs", json!([]), json!("Background"), json!(null)),
        ] {
            let (gone, metadata) =
                planned(plural, json!({"finalizers": present}), json!({"propagationPolicy": policy}));
            let left = if gone { &Value::Null } else { &metadata["finalizers"] };
            assert_eq!(*left, expected, "{plural} {present} {policy}");
        }
    }
}
