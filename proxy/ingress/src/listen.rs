//! Accepts clients: HTTP/1 in the clear, and HTTP/1 or HTTP/2 over TLS.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use crate::forward::Forwarder;
use crate::headers::Caller;

const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// For a request's headers, and so also for a connection that is kept alive with none.
const CLIENT_SILENCE: Duration = Duration::from_secs(75);
const MAX_HEADER_BYTES: u32 = 64 << 10;
/// Accepting fails when there are too many open files, and then only time helps.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub(crate) async fn bind(address: SocketAddr) -> anyhow::Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("the Ingress controller cannot listen on {address}"))
}

pub(crate) async fn serve(listener: TcpListener, tls: Option<TlsAcceptor>, forwarder: Arc<Forwarder>) -> Infallible {
    loop {
        match listener.accept().await {
            Ok((stream, peer)) => {
                let caller = Caller { address: peer.ip().to_canonical(), is_secure: tls.is_some() };
                let served = converse(stream, caller, tls.clone(), forwarder.clone());
                tokio::spawn(async move { served.await.unwrap_or_else(|error| tracing::debug!("{peer}: {error:#}")) });
            }
            Err(error) => {
                tracing::warn!("the Ingress controller cannot accept a connection: {error}");
                sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

async fn converse(
    stream: TcpStream,
    caller: Caller,
    tls: Option<TlsAcceptor>,
    forwarder: Arc<Forwarder>,
) -> anyhow::Result<()> {
    stream.set_nodelay(true)?;
    let (is_http2, stream): (bool, Box<dyn Stream>) = match tls {
        Some(tls) => {
            let stream = timeout(HANDSHAKE_TIME, tls.accept(stream)).await??;
            (stream.get_ref().1.alpn_protocol() == Some(b"h2"), Box::new(stream))
        }
        None => (false, Box::new(stream)),
    };
    let service = service_fn(move |request| {
        let forwarder = forwarder.clone();
        async move { Ok::<_, Infallible>(forwarder.answer(request, caller).await) }
    });
    if is_http2 {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder.timer(TokioTimer::new()).keep_alive_interval(CLIENT_SILENCE).max_header_list_size(MAX_HEADER_BYTES);
        builder.serve_connection(TokioIo::new(stream), service).await?;
    } else {
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(CLIENT_SILENCE).max_buf_size(MAX_HEADER_BYTES as usize);
        builder.preserve_header_case(true).title_case_headers(true);
        builder.serve_connection(TokioIo::new(stream), service).with_upgrades().await?;
    }
    Ok(())
}
