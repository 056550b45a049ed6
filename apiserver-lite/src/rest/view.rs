//! The form in which a client wants objects: whole, as metadata only, or as rows of a table.

use std::{iter, sync::Arc};

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use super::Call;
use crate::{
    catalog::Kind,
    http::response::{self, Accepted, JSON, Response},
    json::{self, Json},
    status::{Result, Status},
    store::{Object, Revision},
};

/// Lists and watches are sent in pieces of about this size, so a large one is never in memory whole.
pub(super) const CHUNK_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Whole,
    Metadata,
    Table(Embed),
}

/// What a table's row carries besides its cells.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Embed {
    Nothing,
    Metadata,
    Whole,
}

pub(super) struct Page {
    pub(super) objects: Vec<Arc<Object>>,
    pub(super) revision: Revision,
    pub(super) next: Option<String>,
    pub(super) remaining: Option<usize>,
}

pub(super) struct View {
    kind: Arc<Kind>,
    form: Form,
    meta_version: &'static str,
}

impl View {
    pub(super) fn negotiate(call: &Call, headers: &HeaderMap) -> Result<Self> {
        let embed = match call.query.get("includeObject") {
            Some("None") => Embed::Nothing,
            Some("Metadata") | None => Embed::Metadata,
            Some("Object") => Embed::Whole,
            Some(other) => return Err(Status::bad_request(format!("unrecognized includeObject value: {other:?}"))),
        };
        let view = |entry: Accepted| {
            let meta_version = match (entry.parameter("g"), entry.parameter("v")) {
                (Some("meta.k8s.io"), Some("v1")) => "meta.k8s.io/v1",
                (Some("meta.k8s.io"), Some("v1beta1")) => "meta.k8s.io/v1beta1",
                _ => "",
            };
            let form = match entry.parameter("as") {
                None => Form::Whole,
                Some(_) if meta_version.is_empty() => return None,
                Some("Table") => Form::Table(embed),
                Some("PartialObjectMetadata" | "PartialObjectMetadataList") => Form::Metadata,
                Some(_) => return None,
            };
            entry.is_served().then(|| Self { kind: Arc::clone(&call.kind), form, meta_version })
        };
        Accepted::all(headers).into_iter().find_map(view).ok_or_else(|| {
            let message = "only the following media types are accepted: application/json, application/yaml";
            Status::new(StatusCode::NOT_ACCEPTABLE, "NotAcceptable", message)
        })
    }

    pub(super) fn shows_content(&self) -> bool {
        self.form != Form::Metadata
    }

    pub(super) fn respond(&self, code: StatusCode, object: &Object) -> Response {
        response::bytes(code, JSON, self.single(object, true))
    }

    /// One object on its own. A watch sends a table's columns with its first event only.
    pub(super) fn single(&self, object: &Object, with_columns: bool) -> Bytes {
        let Form::Table(embed) = self.form else { return self.item(object) };
        let mut table = self.envelope(object.revision, with_columns);
        table.set(&["rows"], vec![self.row(object, embed)]);
        json::encode(&table).into()
    }

    /// An object that holds only a revision, and whether the initial events end there.
    pub(super) fn bookmark(&self, revision: Revision, ends_initial_events: bool) -> Value {
        let mut bookmark = self.envelope(revision, false);
        match self.form {
            Form::Whole => bookmark.set(&["kind"], self.kind.resource.kind.as_str()),
            Form::Metadata => bookmark.set(&["kind"], "PartialObjectMetadata"),
            Form::Table(_) => bookmark.set(&["rows"], json!([])),
        }
        if ends_initial_events {
            bookmark.set(&["metadata", "annotations", "k8s.io/initial-events-end"], "true");
        }
        bookmark
    }

    pub(super) fn respond_list(self, page: Page) -> Response {
        let mut envelope = self.envelope(page.revision, true);
        if let Some(token) = page.next {
            envelope.set(&["metadata", "continue"], token);
        }
        if let Some(count) = page.remaining {
            envelope.set(&["metadata", "remainingItemCount"], count);
        }
        // The envelope is reopened, and the objects go into it as they were encoded when they were written.
        let mut opening = json::encode(&envelope);
        opening.pop();
        opening.extend(if matches!(self.form, Form::Table(_)) { r#","rows":["# } else { r#","items":["# }.bytes());
        let (mut next, mut objects) = (Some(opening), page.objects.into_iter().enumerate());
        response::json_stream(futures::stream::iter(iter::from_fn(move || {
            let mut chunk = next.take()?;
            for (index, object) in objects.by_ref() {
                chunk.extend((index > 0).then_some(b','));
                chunk.extend_from_slice(&self.item(&object));
                if chunk.len() >= CHUNK_BYTES {
                    next = Some(Vec::new());
                    return Some(chunk.into());
                }
            }
            chunk.extend_from_slice(b"]}\n");
            Some(chunk.into())
        })))
    }

    fn envelope(&self, revision: Revision, with_columns: bool) -> Value {
        let resource = &self.kind.resource;
        let (api_version, kind) = match self.form {
            Form::Whole => (resource.api_version(), resource.list_kind.as_str()),
            Form::Metadata => (self.meta_version, "PartialObjectMetadataList"),
            Form::Table(_) => (self.meta_version, "Table"),
        };
        let mut envelope =
            json!({"apiVersion": api_version, "kind": kind, "metadata": {"resourceVersion": revision.to_string()}});
        if with_columns && matches!(self.form, Form::Table(_)) {
            envelope.set(&["columnDefinitions"], json!(resource.columns()));
        }
        envelope
    }

    /// One object as a member of a list.
    fn item(&self, object: &Object) -> Bytes {
        match self.form {
            Form::Whole => self.kind.json(object),
            Form::Metadata => self.metadata_only(object),
            Form::Table(embed) => json::encode(&self.row(object, embed)).into(),
        }
    }

    /// The garbage collector wants this of every write, so the metadata is cut out of the encoding and not rebuilt.
    fn metadata_only(&self, object: &Object) -> Bytes {
        #[derive(Deserialize)]
        struct Head<'a> {
            #[serde(borrow)]
            metadata: &'a RawValue,
        }
        let metadata = object.parse::<Head>().map_or("{}", |head| head.metadata.get());
        format!(r#"{{"apiVersion":"{}","kind":"PartialObjectMetadata","metadata":{metadata}}}"#, self.meta_version)
            .into()
    }

    fn metadata(&self, object: &Value) -> Value {
        json!({"apiVersion": self.meta_version, "kind": "PartialObjectMetadata", "metadata": object["metadata"]})
    }

    fn row(&self, object: &Object, embed: Embed) -> Value {
        let value = self.kind.value(object);
        let mut row = json!({"cells": self.kind.resource.cells(&value, Timestamp::now())});
        match embed {
            Embed::Nothing => {}
            Embed::Metadata => row.set(&["object"], self.metadata(&value)),
            Embed::Whole => row.set(&["object"], value),
        }
        row
    }
}
