//! Accepts connections: TLS for everything, and a plain local port that only answers health checks.

use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use crate::access::{Access, Certified};
use crate::reply::{Refusal, Request};
use crate::routes::{self, Routes};
use crate::{Error, Server, tls};

const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(10);
/// Also how long a connection may idle between requests: longer than Go's clients keep theirs.
const HEADER_PATIENCE: Duration = Duration::from_secs(100);
const MAX_HEADER_BYTES: usize = 1 << 20;

pub(crate) async fn serve(server: Server) -> Result<(), Error> {
    let settings = &server.settings;
    // Nothing is being served yet, so these few small reads may block.
    let acceptor = TlsAcceptor::from(Arc::new(tls::configure(settings, &server.root_dir, &server.node_name)?));
    let secure = listen(settings.address, settings.port)?;
    let health = (settings.healthz_port != 0).then(|| listen(settings.healthz_bind_address, settings.healthz_port));
    if let Some(health) = health.transpose()? {
        tokio::spawn(async move {
            loop {
                tokio::spawn(serve_health(accept(&health).await));
            }
        });
    }
    let access = Access::new(settings, &server.node_name, server.client.clone());
    let routes = Arc::new(Routes { server, access });
    loop {
        tokio::spawn(serve_secure(accept(&secure).await, acceptor.clone(), routes.clone()));
    }
}

/// As in Go, the unspecified address of either family means both, where the kernel has both.
fn listen(ip: IpAddr, port: u16) -> Result<TcpListener, Error> {
    let bind = |address: SocketAddr| -> io::Result<_> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.set_reuse_address(true)?;
        socket.bind(&address.into())?;
        socket.listen(1024)?;
        TcpListener::from_std(socket.into())
    };
    let address = SocketAddr::new(ip, port);
    let both = ip.is_unspecified().then(|| bind((Ipv6Addr::UNSPECIFIED, port).into()).ok()).flatten();
    both.map_or_else(|| bind(address), Ok).map_err(|cause| Error::Listen { address, cause })
}

async fn accept(listener: &TcpListener) -> TcpStream {
    // Keepalives end the streams of a client that has vanished.
    let keepalive = TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(10));
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                if stream.set_nodelay(true).and(SockRef::from(&stream).set_tcp_keepalive(&keepalive)).is_ok() {
                    return stream;
                }
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

fn http() -> http1::Builder {
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HEADER_PATIENCE).max_buf_size(MAX_HEADER_BYTES);
    builder
}

async fn serve_secure(stream: TcpStream, acceptor: TlsAcceptor, routes: Arc<Routes>) {
    let stream = match timeout(HANDSHAKE_PATIENCE, acceptor.accept(stream)).await {
        Ok(Ok(stream)) => stream,
        Ok(Err(error)) => return tracing::debug!(%error, "a TLS handshake failed"),
        Err(_) => return,
    };
    let certified = stream.get_ref().1.peer_certificates().and_then(|chain| Certified::by(chain.first()?));
    let service = service_fn(|request| {
        let (routes, certified) = (routes.clone(), certified.clone());
        Box::pin(async move {
            Ok::<_, Infallible>(routes.answer(request, certified).await.unwrap_or_else(Refusal::into_response))
        })
    });
    if let Err(error) = http().serve_connection(TokioIo::new(stream), service).with_upgrades().await {
        tracing::debug!(%error, "a connection broke");
    }
}

async fn serve_health(stream: TcpStream) {
    let service = service_fn(|request: Request| {
        let answer =
            if request.uri().path() == "/healthz" { routes::healthy() } else { routes::no_route().into_response() };
        std::future::ready(Ok::<_, Infallible>(answer))
    });
    if let Err(error) = http().serve_connection(TokioIo::new(stream), service).await {
        tracing::debug!(%error, "a connection broke");
    }
}
