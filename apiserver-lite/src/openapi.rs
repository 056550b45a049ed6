//! The OpenAPI documents. They are megabytes that most clusters never ask for, so each is built on demand and
//! forgotten soon after.

use std::{
    collections::{BTreeMap, HashMap},
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, StatusCode, header};
use keelson_resources::Resource;
use keelson_schema::Served;
use serde_json::json;
use tokio::sync::Mutex;

use crate::{
    catalog::Kind,
    http::{
        query::Query,
        response::{self, Accepted, JSON, Response},
    },
    server::Server,
    status::{Result, Status},
};

const V2_PROTOBUF: &str = "application/com.github.proto-openapi.spec.v2.v1.0+protobuf";

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Format {
    V3,
    V2Json,
    V2Protobuf,
}

#[derive(Default)]
pub(crate) struct Documents {
    /// Seeded anew by each process, so that clients never keep a document of another release.
    hasher: RandomState,
    /// Held while a document is built, so that a crowd of clients waits for one build.
    built: Mutex<HashMap<String, Bytes>>,
}

impl Documents {
    pub(crate) async fn forget(&self) {
        self.built.lock().await.clear();
    }

    /// Names a document without building it.
    fn fingerprint(&self, format: Format, kinds: &[Arc<Kind>]) -> String {
        let sources: Vec<_> = kinds
            .iter()
            .map(|kind| (kind.resource.api_version(), kind.definition.as_ref().map(|definition| definition.revision)))
            .collect();
        format!("{:016X}", self.hasher.hash_one((format, sources)))
    }

    async fn get(&self, format: Format, kinds: Vec<Arc<Kind>>) -> Result<Bytes> {
        let key = self.fingerprint(format, &kinds);
        let mut built = self.built.lock().await;
        if let Some(document) = built.get(&key) {
            return Ok(document.clone());
        }
        let build = match format {
            Format::V3 => keelson_schema::openapi_v3,
            Format::V2Json => keelson_schema::openapi_v2_json,
            Format::V2Protobuf => keelson_schema::openapi_v2_protobuf,
        };
        let build = move || build(&kinds.iter().filter_map(served).collect::<Vec<_>>());
        let document = Bytes::from(tokio::task::spawn_blocking(build).await.map_err(Status::internal)?);
        built.insert(key, document.clone());
        Ok(document)
    }
}

/// A definition whose schema is unusable is left out, so that it does not take the other kinds' document with it.
fn served(kind: &Arc<Kind>) -> Option<Served> {
    let Resource { plural, namespaced, .. } = &*kind.resource;
    let verbs = kind.resource.verbs().iter().map(|verb| (*verb).to_owned()).collect();
    Some(Served { schema: kind.schema().ok()?.clone(), plural: plural.clone(), namespaced: *namespaced, verbs })
}

pub(crate) async fn serve(server: &Server, path: &[&str], query: &Query, headers: &HeaderMap) -> Result<Response> {
    let (documents, kinds) = (&server.openapi, server.catalog.all(&server.store));
    let wants_protobuf = || Accepted::all(headers).iter().any(|entry| entry.media_type().ends_with("v1.0+protobuf"));
    let (format, kinds) = match path {
        ["v2"] if wants_protobuf() => (Format::V2Protobuf, kinds),
        ["v2"] => (Format::V2Json, kinds),
        ["v3"] => return Ok(index(server, kinds)),
        ["v3", version @ ..] => {
            (Format::V3, by_version(kinds).remove(&version.join("/")).ok_or_else(Status::no_such_path)?)
        }
        _ => return Err(Status::no_such_path()),
    };
    let fingerprint = documents.fingerprint(format, &kinds);
    let tag = HeaderValue::try_from(format!("\"{fingerprint}\"")).map_err(Status::internal)?;
    let content_type = if format == Format::V2Protobuf { V2_PROTOBUF } else { JSON };
    let mut response = if headers.get(header::IF_NONE_MATCH) == Some(&tag) {
        response::bytes(StatusCode::NOT_MODIFIED, content_type, "")
    } else {
        response::bytes(StatusCode::OK, content_type, documents.get(format, kinds).await?)
    };
    response.headers_mut().insert(header::ETAG, tag);
    response.headers_mut().insert(header::VARY, HeaderValue::from_static("Accept"));
    if query.get("hash") == Some(&fingerprint) {
        let for_ever = HeaderValue::from_static("public, immutable, max-age=31536000");
        response.headers_mut().insert(header::CACHE_CONTROL, for_ever);
    }
    Ok(response)
}

fn index(server: &Server, kinds: Vec<Arc<Kind>>) -> Response {
    let entry = |(path, kinds): (String, Vec<_>)| {
        let url = format!("/openapi/v3/{path}?hash={}", server.openapi.fingerprint(Format::V3, &kinds));
        (path, json!({"serverRelativeURL": url}))
    };
    let mut paths: serde_json::Map<_, _> = by_version(kinds).into_iter().map(entry).collect();
    for extension in server.aggregator.all(&server.store) {
        if let Some(url) = server.aggregator.offer(&extension).and_then(|offer| offer.openapi.clone()) {
            paths.insert(format!("apis/{}/{}", extension.group, extension.version), json!({"serverRelativeURL": url}));
        }
    }
    response::json(StatusCode::OK, &json!({"paths": paths}))
}

/// Keyed by paths such as `api/v1` and `apis/apps/v1`.
fn by_version(kinds: Vec<Arc<Kind>>) -> BTreeMap<String, Vec<Arc<Kind>>> {
    let mut versions = BTreeMap::<_, Vec<_>>::new();
    for kind in kinds {
        let root = if kind.resource.group.is_empty() { "api" } else { "apis" };
        versions.entry(format!("{root}/{}", kind.resource.api_version())).or_default().push(kind);
    }
    versions
}
