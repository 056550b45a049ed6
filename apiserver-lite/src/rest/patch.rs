//! The three kinds of patch, and server-side apply.

use jiff::Timestamp;
use keelson_resources::FieldError;
use keelson_schema::{Dropped, PatchKind};
use serde_json::Value;

use super::{Call, write::Written};
use crate::{
    http::body::Payload,
    json::{self, Json},
    status::{Result, Status},
};

#[derive(Clone, Copy)]
pub(super) enum Method {
    Patch(PatchKind),
    Apply { force: bool },
}

pub(super) struct Patch {
    pub(super) method: Method,
    pub(super) body: Value,
    pub(super) duplicates: Vec<Dropped>,
}

impl Patch {
    pub(super) fn decode(call: &Call, payload: &Payload) -> Result<Self> {
        let force = call.query.switch("force");
        let method = match payload.media_type.as_str() {
            "application/json-patch+json" => Method::Patch(PatchKind::Json),
            "application/merge-patch+json" => Method::Patch(PatchKind::Merge),
            "application/strategic-merge-patch+json" => Method::Patch(PatchKind::Strategic),
            "application/apply-patch+yaml" => Method::Apply { force: force.unwrap_or(false) },
            _ => {
                return Err(Status::unsupported_media_type(
                    "application/json-patch+json, application/merge-patch+json, \
                     application/strategic-merge-patch+json, application/apply-patch+yaml",
                ));
            }
        };
        let invalid = |error| Err(Status::invalid_option("PatchOptions", error));
        let (body, duplicates) = match method {
            Method::Patch(_) if force.is_some() => {
                return invalid(FieldError::forbidden("force", "may not be specified for non-apply patch"));
            }
            Method::Patch(_) => payload.json()?,
            Method::Apply { .. } if call.query.get("fieldManager").is_none() => {
                return invalid(FieldError::required("fieldManager", "is required for apply patch"));
            }
            Method::Apply { .. } => payload.yaml()?,
        };
        Ok(Self { method, body, duplicates })
    }
}

pub(super) async fn patch(call: &Call, payload: &Payload) -> Result<Written> {
    let Patch { method, mut body, duplicates } = Patch::decode(call, payload)?;
    match method {
        Method::Patch(kind) => {
            let change = |old: Option<&Value>| {
                let patched = call.kind.schema()?.patch(kind, old.cloned().unwrap_or_default(), body.clone())?;
                let mut new = call.complete(patched, &duplicates)?;
                call.track(old, &mut new)?;
                Ok(new)
            };
            call.update(false, &change).await
        }
        Method::Apply { force } => {
            call.shape()?.expect(&mut body)?;
            if body.name().is_empty() {
                body.set(&["metadata", "name"], call.name.as_str());
            }
            call.update(true, &|old| call.complete(apply(call, old, body.clone(), force)?, &duplicates)).await
        }
    }
}

pub(super) fn apply(call: &Call, live: Option<&Value>, config: Value, force: bool) -> Result<Value> {
    Ok(call.kind.schema()?.apply(live, config, call.writer(&json::timestamp(Timestamp::now())), force)?)
}
