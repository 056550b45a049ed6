//! Get and list. All the pages of a list come from one revision.

use std::sync::Arc;

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use http::StatusCode;
use keelson_resources::FieldError;
use serde_json::json;

use super::{
    Call,
    selection::Selection,
    view::{Page, View},
};
use crate::{
    http::response::Response,
    json,
    status::{Result, Status},
    store::{Key, Object, Revision, Snapshot},
};

/// Where a list goes on. Without a revision it goes on in the present.
struct Continue {
    revision: Option<Revision>,
    after: Key,
}

impl Continue {
    fn encode(&self) -> String {
        URL_SAFE_NO_PAD.encode(json::encode(&json!([self.revision, self.after.as_str()])))
    }

    fn decode(token: &str) -> Result<Self> {
        let parsed = URL_SAFE_NO_PAD.decode(token).ok().and_then(|json| serde_json::from_slice(&json).ok());
        let (revision, after): (_, String) = parsed.ok_or_else(|| Status::bad_request("continue key is not valid"))?;
        Ok(Self { revision, after: Key::from_encoded(&after) })
    }
}

/// The revision in the query, unless it is absent or `0`, which both leave the choice to the server.
pub(super) fn asked_revision(call: &Call) -> Result<Option<Revision>> {
    Ok(call.query.number("resourceVersion")?.filter(|revision| *revision != 0))
}

/// A server catches up with the others before it reads, so a revision that it has not reached is not worth waiting for.
pub(super) fn check_reached(call: &Call, revision: Option<Revision>) -> Result<()> {
    let current = call.server.store.revision();
    match revision {
        Some(revision) if revision > current => {
            let status = Status::timeout(format!("Too large resource version: {revision}, current: {current}"));
            Err(status.cause("ResourceVersionTooLarge", "Too large resource version", "").retry_after(1))
        }
        _ => Ok(()),
    }
}

pub(super) fn get(call: &Call) -> Result<Arc<Object>> {
    check_reached(call, asked_revision(call)?)?;
    call.current()
}

pub(super) async fn list(call: &Call, view: View) -> Result<Response> {
    let selection = Selection::of(call)?;
    let mut page = page(call, &selection)?;
    if selection.needs_conversion(&view) {
        page.objects = call.narrow(&selection, page.objects).await?;
    }
    Ok(view.respond_list(page))
}

fn page(call: &Call, selection: &Selection) -> Result<Page> {
    let limit =
        call.query.number::<i64>("limit")?.and_then(|limit| usize::try_from(limit).ok()).filter(|limit| *limit > 0);
    let (snapshot, after) = match call.query.get("continue") {
        Some(token) => resume(call, Continue::decode(token)?)?,
        None => (begin(call, limit.is_some())?, None),
    };
    let mut selected = selection.select(&snapshot, after).peekable();
    let objects: Vec<_> = selected.by_ref().take(limit.unwrap_or(usize::MAX)).cloned().collect();
    let last = objects.last().filter(|_| selected.peek().is_some());
    let next = last.map(|last| Continue { revision: Some(snapshot.revision), after: last.key.clone() }.encode());
    let remaining = (next.is_some() && selection.takes_all()).then(|| selected.count());
    Ok(Page { objects, revision: snapshot.revision, next, remaining })
}

fn begin(call: &Call, paged: bool) -> Result<Snapshot> {
    let (store, collection, revision) = (&call.server.store, call.kind.collection(), asked_revision(call)?);
    let forbidden = |field, why| Err(Status::invalid_option("ListOptions", FieldError::forbidden(field, why)));
    if call.query.switch("sendInitialEvents").is_some() {
        return forbidden("sendInitialEvents", "sendInitialEvents is forbidden for list");
    }
    let exact = match call.query.get("resourceVersionMatch") {
        None => paged,
        Some("NotOlderThan") if call.query.get("resourceVersion").is_some() => false,
        Some("Exact") if revision.is_some() => true,
        Some(_) => {
            return forbidden(
                "resourceVersionMatch",
                "must be NotOlderThan with a resourceVersion, or Exact with one other than 0",
            );
        }
    };
    check_reached(call, revision)?;
    match revision.filter(|_| exact) {
        Some(revision) => store.snapshot_at(collection, revision).map_err(|gone| Status::expired(revision, gone)),
        None => Ok(store.snapshot(collection)),
    }
}

fn resume(call: &Call, Continue { revision, after }: Continue) -> Result<(Snapshot, Option<Key>)> {
    let (store, collection) = (&call.server.store, call.kind.collection());
    if asked_revision(call)?.is_some() {
        return Err(Status::bad_request("specifying resource version is not allowed when using continue"));
    }
    check_reached(call, revision)?;
    match revision.map_or_else(|| Ok(store.snapshot(collection)), |revision| store.snapshot_at(collection, revision)) {
        Ok(snapshot) => Ok((snapshot, Some(after))),
        Err(_) => {
            let message = "The provided continue parameter is too old to display a consistent list result. Start a new \
                           list, or go on with the token in this answer and accept that its pages are of a later time.";
            Err(Status::new(StatusCode::GONE, "Expired", message)
                .continue_at(Continue { revision: None, after }.encode()))
        }
    }
}
