//! Upgraded connections to the runtime's streaming server.

use std::error::Error;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONNECTION, HOST, HeaderName, HeaderValue, UPGRADE};
use http::{HeaderMap, Method, StatusCode, Uri};
use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::Incoming;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncWriteExt, copy, split};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::reply::{self, Refusal, Request, Result};

const PATIENCE: Duration = Duration::from_secs(30);
/// How long a client gets to read the last bytes and hang up.
pub(super) const LINGER: Duration = Duration::from_secs(5);
const STREAM_PROTOCOL: HeaderName = HeaderName::from_static("x-stream-protocol-version");

pub(super) type Connection = TokioIo<Upgraded>;

/// Checked before the runtime is asked, which would hold a stream ready for nobody.
pub(super) fn require(request: &Request) -> Result<()> {
    if request.headers().contains_key(UPGRADE) { Ok(()) } else { Err(Refusal::bad_request("Upgrade request required")) }
}

/// Lets the client and the runtime negotiate with each other, then copies bytes.
pub(super) async fn pass_through(request: Request, url: &str) -> Result {
    let answer = dial(url, request.method().clone(), negotiation(request.headers())).await?;
    let response = reply::switching_protocols(negotiation(answer.headers()));
    let backend = upgraded(answer).await?;
    tokio::spawn(async move {
        if let Ok(client) = hyper::upgrade::on(request).await {
            splice(TokioIo::new(client), backend).await;
        }
    });
    Ok(response)
}

pub(super) async fn dial_spdy(url: &str, protocol: &'static str) -> Result<Connection> {
    let headers = [(UPGRADE, "SPDY/3.1"), (STREAM_PROTOCOL, protocol)];
    let headers = headers.into_iter().map(|(name, value)| (name, HeaderValue::from_static(value))).collect();
    upgraded(dial(url, Method::POST, headers).await?).await
}

/// The headers that choose a protocol. Credentials stay behind.
fn negotiation(headers: &HeaderMap) -> HeaderMap {
    let negotiates =
        |name: &HeaderName| name == UPGRADE || name == STREAM_PROTOCOL || name.as_str().starts_with("sec-websocket-");
    headers.iter().filter(|(name, _)| negotiates(name)).map(|(name, value)| (name.clone(), value.clone())).collect()
}

/// The runtime's 101 answer. Any other becomes the refusal.
async fn dial(url: &str, method: Method, headers: HeaderMap) -> Result<http::Response<Incoming>> {
    let unreachable = |cause: String| {
        Refusal(StatusCode::BAD_GATEWAY, format!("cannot reach the runtime's streaming server: {cause}"))
    };
    let answer = timeout(PATIENCE, send(url, method, headers)).await.map_err(|error| unreachable(error.to_string()))?;
    let answer = answer.map_err(|error| unreachable(error.to_string()))?;
    let status = answer.status();
    if status == StatusCode::SWITCHING_PROTOCOLS {
        return Ok(answer);
    }
    let body = timeout(PATIENCE, Limited::new(answer.into_body(), 4096).collect()).await;
    let body = body.ok().and_then(|body| body.ok()).map(|body| body.to_bytes()).unwrap_or_default();
    Err(Refusal(status, String::from_utf8_lossy(&body).into()))
}

async fn send(
    url: &str,
    method: Method,
    headers: HeaderMap,
) -> Result<http::Response<Incoming>, Box<dyn Error + Send + Sync>> {
    let url: Uri = url.parse()?;
    let authority = url.authority().filter(|_| url.scheme_str() == Some("http"));
    let authority = authority.ok_or("only a plain HTTP streaming server is supported")?.as_str();
    let stream = TcpStream::connect(authority).await?;
    stream.set_nodelay(true)?;
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection.with_upgrades());

    let request = http::Request::builder().method(method).uri(url.path_and_query().map_or("/", |path| path.as_str()));
    let mut request = request.header(HOST, authority).header(CONNECTION, "Upgrade").body(Empty::<Bytes>::new())?;
    request.headers_mut().extend(headers);
    Ok(sender.send_request(request).await?)
}

async fn upgraded(answer: http::Response<Incoming>) -> Result<Connection> {
    hyper::upgrade::on(answer).await.map(TokioIo::new).map_err(Refusal::internal)
}

/// A failed write to the runtime must not cut off the output that it sent before it hung up, so only the end of the
/// output or of the client ends the copy.
async fn splice(client: Connection, backend: Connection) {
    let ((mut from_client, mut to_client), (mut from_backend, mut to_backend)) = (split(client), split(backend));
    let mut input = Box::pin(async {
        if copy(&mut from_client, &mut to_backend).await.is_err() {
            drop(copy(&mut from_client, &mut tokio::io::sink()).await);
        }
    });
    let output = async {
        drop(copy(&mut from_backend, &mut to_client).await);
        drop(to_client.shutdown().await);
    };
    tokio::select! {
        () = &mut input => {}
        // Closing a socket with unread input resets it, and the client would lose the end of the output.
        () = output => drop(timeout(LINGER, input).await),
    }
}
