//! The little HTTP that health checks and metrics need.

use std::convert::Infallible;
use std::io;
use std::net::{Ipv6Addr, SocketAddr};
use std::time::Duration;

use bytes::Bytes;
use futures::future::BoxFuture;
use http::StatusCode;
use http::header::{CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use http_body_util::Full;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use socket2::{Domain, Socket, Type};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

/// Some of these ports face the world, which must not be able to use up the proxy's descriptors.
const MOST_CONNECTIONS: usize = 128;
const HEADER_PATIENCE: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(1);

pub(crate) type Response = http::Response<Full<Bytes>>;

/// Answers a request for a path.
pub(crate) type Handler = std::sync::Arc<dyn Fn(&str) -> BoxFuture<'static, Response> + Send + Sync>;

pub(crate) fn response(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

pub(crate) fn not_found() -> Response {
    response(StatusCode::NOT_FOUND, "text/plain", "404 page not found\n")
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    socket.listen(128)?;
    TcpListener::from_std(socket.into())
}

/// Serves until dropped. A port that is taken is waited for, since services matter more than their health checks.
pub(crate) async fn serve(address: SocketAddr, handler: Handler) {
    let mut reported = false;
    let listener = loop {
        // As in Go, the unspecified IPv4 address stands for both families where there are two.
        let both = address.ip().is_unspecified().then(|| SocketAddr::from((Ipv6Addr::UNSPECIFIED, address.port())));
        match both.and_then(|both| listen(both).ok()).map_or_else(|| listen(address), Ok) {
            Ok(listener) => break listener,
            Err(error) if !std::mem::replace(&mut reported, true) => {
                tracing::warn!("cannot listen on {address}, and keep trying: {error}");
            }
            Err(_) => tokio::time::sleep(RETRY).await,
        }
    };
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            Some(_) = connections.join_next() => {}
            accepted = listener.accept(), if connections.len() < MOST_CONNECTIONS => match accepted {
                Ok((stream, _)) => _ = connections.spawn(converse(stream, handler.clone())),
                Err(_) => tokio::time::sleep(RETRY).await,
            },
        }
    }
}

async fn converse(stream: tokio::net::TcpStream, handler: Handler) {
    let service = hyper::service::service_fn(|request| {
        let response = handler(request.uri().path());
        async { Ok::<_, Infallible>(response.await) }
    });
    let mut server = http1::Builder::new();
    server.timer(TokioTimer::new()).header_read_timeout(HEADER_PATIENCE);
    // A client that hangs up or babbles is its own problem.
    _ = server.serve_connection(TokioIo::new(stream), service).await;
}
