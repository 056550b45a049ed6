//! Responses, refusals and query strings.

use std::io;
use std::str::FromStr;

use bytes::Bytes;
use http::header::{CONNECTION, CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderMap, StatusCode, Uri};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};

pub(crate) type Request = http::Request<hyper::body::Incoming>;
pub(crate) type Response = http::Response<UnsyncBoxBody<Bytes, io::Error>>;
pub(crate) type Result<T = Response, E = Refusal> = std::result::Result<T, E>;

pub(crate) const TEXT: &str = "text/plain; charset=utf-8";

/// A request that is not served. kubectl shows the message as it is.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Refusal(pub(crate) StatusCode, pub(crate) String);

impl Refusal {
    pub(crate) fn bad_request(message: impl Into<String>) -> Self {
        Self(StatusCode::BAD_REQUEST, message.into())
    }

    pub(crate) fn not_found(message: impl Into<String>) -> Self {
        Self(StatusCode::NOT_FOUND, message.into())
    }

    pub(crate) fn internal(cause: impl ToString) -> Self {
        Self(StatusCode::INTERNAL_SERVER_ERROR, cause.to_string())
    }

    pub(crate) fn into_response(self) -> Response {
        let mut response = whole(TEXT, self.1);
        *response.status_mut() = self.0;
        response
    }
}

impl From<keelson_cri::Error> for Refusal {
    fn from(error: keelson_cri::Error) -> Self {
        Self::internal(error)
    }
}

pub(crate) fn whole(content_type: &'static str, body: impl Into<Bytes>) -> Response {
    with_body(content_type, Full::new(body.into()).map_err(|never| match never {}).boxed_unsync())
}

pub(crate) fn with_body(content_type: &'static str, body: UnsyncBoxBody<Bytes, io::Error>) -> Response {
    let mut response = Response::new(body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

pub(crate) fn switching_protocols(headers: HeaderMap) -> Response {
    let mut response = Response::default();
    *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
    *response.headers_mut() = headers;
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    response
}

pub(crate) fn json(value: &impl serde::Serialize) -> Result {
    Ok(whole("application/json", serde_json::to_vec(value).map_err(Refusal::internal)?))
}

pub(crate) struct Query(Vec<(String, String)>);

impl Query {
    pub(crate) fn of(uri: &Uri) -> Self {
        Self(form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).into_owned().collect())
    }

    pub(crate) fn all(&self, key: &'static str) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |(name, _)| name == key).map(|(_, value)| value.as_str())
    }

    /// As in the API, anything but `0` and `false` is true.
    pub(crate) fn flag(&self, key: &'static str) -> bool {
        self.all(key).next().is_some_and(|value| value != "0" && !value.eq_ignore_ascii_case("false"))
    }

    pub(crate) fn parse<T: FromStr>(&self, key: &'static str) -> Result<Option<T>> {
        let parse = |value: &str| value.parse().map_err(|_| Refusal::bad_request(format!("invalid {key}: {value:?}")));
        self.all(key).next().filter(|value| !value.is_empty()).map(parse).transpose()
    }
}
