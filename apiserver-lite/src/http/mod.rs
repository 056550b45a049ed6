//! HTTP/1.1 and HTTP/2 over TLS: from a socket to a parsed request, and from an answer back to bytes.

pub(crate) mod body;
pub(crate) mod query;
pub(crate) mod response;
pub(crate) mod target;
pub(crate) mod tls;

use std::{
    convert::Infallible,
    io,
    net::{self, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;

use crate::{limits, route, server::Server};

pub(crate) type Request = http::Request<Incoming>;

/// Enough for a kubelet, which watches every ConfigMap and Secret of its pods over one connection.
const MAX_STREAMS: u32 = 2000;
/// An HTTP/1.1 connection that sends no request for this long is closed.
const IDLE_TIME: Duration = Duration::from_secs(30 * 60);

/// The inherited sockets, and one bound to `address`.
pub(crate) fn listeners(address: SocketAddr) -> anyhow::Result<Vec<net::TcpListener>> {
    let mut inherited = listenfd::ListenFd::from_env();
    let mut listeners = vec![bind(address).with_context(|| format!("cannot listen on {address}"))?];
    for index in 0..inherited.len() {
        listeners.extend(inherited.take_tcp_listener(index).context("cannot use an inherited socket")?);
    }
    Ok(listeners)
}

fn bind(address: SocketAddr) -> io::Result<net::TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    socket.listen(4096)?;
    Ok(socket.into())
}

/// The connections are closed when this is dropped.
pub(crate) async fn serve(
    server: &Arc<Server>,
    listeners: Vec<net::TcpListener>,
    tls: rustls::ServerConfig,
) -> anyhow::Result<()> {
    let acceptor = TlsAcceptor::from(Arc::new(tls));
    let loops = listeners.into_iter().map(|listener| accept(server, listener, &acceptor));
    futures::future::try_join_all(loops).await.context("cannot accept connections").map(drop)
}

async fn accept(server: &Arc<Server>, listener: net::TcpListener, acceptor: &TlsAcceptor) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener)?;
    let mut connections = JoinSet::new();
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            Some(_) = connections.join_next() => continue,
        };
        match accepted {
            Ok((stream, client)) => {
                let (server, acceptor) = (Arc::clone(server), acceptor.clone());
                connections.spawn(async move {
                    if let Err(error) = converse(server, acceptor, stream).await {
                        tracing::debug!(%client, %error, "connection failed");
                    }
                });
            }
            Err(error) => {
                // Usually the process is out of descriptors, which passes when connections close.
                tracing::warn!(%error, "cannot accept a connection");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn converse(
    server: Arc<Server>,
    acceptor: TlsAcceptor,
    stream: TcpStream,
) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    tune(&stream)?;
    let client = stream.peer_addr()?.ip();
    let stream = timeout(limits::HANDSHAKE_TIME, acceptor.accept(stream)).await??;
    let peer = server.authenticator.peer(stream.get_ref().1.peer_certificates());
    let service = service_fn(move |request| {
        // Boxed, so that an idle connection does not carry the room for a request.
        let answer = Box::pin(route::answer(Arc::clone(&server), peer.clone(), client, request));
        async { Ok::<_, Infallible>(answer.await) }
    });
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new()).header_read_timeout(IDLE_TIME).title_case_headers(true);
    builder.http2().max_concurrent_streams(MAX_STREAMS).max_header_list_size(1 << 20);
    builder.serve_connection_with_upgrades(TokioIo::new(stream), service).await
}

/// Sends small writes at once, and notices a peer that has vanished.
pub(crate) fn tune(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let probes = TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(10));
    SockRef::from(stream).set_tcp_keepalive(&probes)
}
