//! Responses, and the choice of their form.

use std::convert::Infallible;

use bytes::Bytes;
use futures::{Stream, StreamExt};
use http::{HeaderMap, HeaderValue, StatusCode, header};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::Frame;
use serde_json::Value;

use crate::status::{Result, Status};

pub(crate) type Body = UnsyncBoxBody<Bytes, hyper::Error>;
pub(crate) type Response = http::Response<Body>;

pub(crate) const JSON: &str = "application/json";
pub(crate) const YAML: &str = "application/yaml";

fn with_body(code: StatusCode, content_type: &'static str, body: Body) -> Response {
    let mut response = Response::new(body);
    *response.status_mut() = code;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache, private"));
    response
}

pub(crate) fn whole(body: impl Into<Bytes>) -> Body {
    Full::new(body.into()).map_err(|never: Infallible| match never {}).boxed_unsync()
}

pub(crate) fn bytes(code: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response {
    with_body(code, content_type, whole(body))
}

pub(crate) fn json(code: StatusCode, value: &Value) -> Response {
    bytes(code, JSON, crate::json::encode(value))
}

pub(crate) fn text(text: impl Into<Bytes>) -> Response {
    bytes(StatusCode::OK, "text/plain; charset=utf-8", text)
}

pub(crate) fn json_stream(chunks: impl Stream<Item = Bytes> + Send + 'static) -> Response {
    with_body(StatusCode::OK, JSON, StreamBody::new(chunks.map(|chunk| Ok(Frame::data(chunk)))).boxed_unsync())
}

pub(crate) fn failure(status: Status) -> Response {
    let retry = status.retry_seconds();
    let mut response = json(status.code(), &status.into_value());
    response.headers_mut().extend(retry.map(|seconds| (header::RETRY_AFTER, seconds.into())));
    response
}

/// Adds `Warning` headers, as many as fit what clients and proxies take.
pub(crate) fn warn(response: &mut Response, warnings: &[String]) {
    const TOTAL_CHARACTERS: usize = 4096;
    let mut room = TOTAL_CHARACTERS;
    for warning in warnings {
        let text: String = warning.chars().take(room).map(|c| if c.is_control() { ' ' } else { c }).collect();
        room -= text.chars().count();
        let quoted = text.replace('\\', "\\\\").replace('"', "\\\"");
        if let Ok(value) = HeaderValue::try_from(format!("299 - \"{quoted}\""))
            && !text.is_empty()
        {
            response.headers_mut().append(header::WARNING, value);
        }
    }
}

/// A form for people to read, which is worth no fast path: the JSON answer is parsed and written again.
#[derive(Clone, Copy)]
pub(crate) enum Readable {
    Indented,
    Yaml,
}

impl Readable {
    pub(crate) async fn rewrite(self, response: Response) -> Result<Response> {
        if response.headers().get(header::CONTENT_TYPE).is_none_or(|content_type| content_type != JSON) {
            return Ok(response);
        }
        let (mut head, body) = response.into_parts();
        let json = body.collect().await.map_err(Status::internal)?.to_bytes();
        let value: Value = serde_json::from_slice(&json).map_err(Status::internal)?;
        let (content_type, text) = match self {
            Self::Indented => (JSON, format!("{value:#}\n")),
            Self::Yaml => (YAML, serde_saphyr::to_string(&value).map_err(Status::internal)?),
        };
        head.headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
        Ok(Response::from_parts(head, whole(text)))
    }
}

/// One entry of an `Accept` header.
#[derive(Clone, Copy)]
pub(crate) struct Accepted<'a>(&'a str);

impl<'a> Accepted<'a> {
    /// The entries, the most wanted first.
    pub(crate) fn all(headers: &'a HeaderMap) -> Vec<Self> {
        let header =
            headers.get(header::ACCEPT).and_then(|value| value.to_str().ok()).filter(|value| !value.is_empty());
        let mut entries: Vec<_> = header.unwrap_or("*/*").split(',').map(Self).collect();
        let quality = |entry: &Self| entry.parameter("q").and_then(|q| q.parse().ok()).unwrap_or(1.0_f32);
        entries.sort_by(|a, b| quality(b).total_cmp(&quality(a)));
        entries
    }

    pub(crate) fn media_type(self) -> &'a str {
        self.0.split(';').next().unwrap_or_default().trim()
    }

    pub(crate) fn is_json(self) -> bool {
        matches!(self.media_type(), JSON | "application/*" | "*/*")
    }

    /// Whether the server can answer in this encoding.
    pub(crate) fn is_served(self) -> bool {
        self.is_json() || self.media_type() == YAML
    }

    pub(crate) fn parameter(self, name: &str) -> Option<&'a str> {
        self.0.split(';').skip(1).find_map(|parameter| parameter.trim().strip_prefix(name)?.strip_prefix('='))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_warning_cannot_break_out_of_its_header() {
        let mut response = text("");
        warn(&mut response, &["field \"a\"\r\nSet-Cookie: b".into(), "x".repeat(5000), "no room".into()]);
        let warnings: Vec<_> = response.headers().get_all(header::WARNING).iter().collect();
        assert_eq!(warnings[0], r#"299 - "field \"a\"  Set-Cookie: b""#);
        assert_eq!(warnings.len(), 2);
    }
}
