//! Carries one request over a connection of its own. After an upgrade it copies bytes both ways, so it serves
//! WebSocket and SPDY alike and knows neither.

use std::{error::Error, sync::Arc};

use bytes::Bytes;
use http::{Extensions, HeaderMap, HeaderName, StatusCode, Version, header};
use http_body_util::BodyExt;
use hyper::{
    body::Incoming,
    client::conn::http1::{self, SendRequest},
    upgrade::{self, OnUpgrade},
};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::TlsConnector;

use crate::{
    Options,
    http::{
        response::{Body, Response},
        tls, tune,
    },
    limits,
    status::{Result, Status},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Transport {
    Plain,
    /// TLS that checks nothing and shows no certificate.
    Unverified,
    /// TLS with the server's own credentials, which only a kubelet may see.
    Kubelet,
}

pub(super) struct Destination {
    pub(super) host: String,
    pub(super) port: u16,
    pub(super) transport: Transport,
}

impl Destination {
    pub(super) fn authority(&self) -> String {
        let Self { host, port, .. } = self;
        if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
    }
}

pub(crate) struct Dialer {
    kubelet: TlsConnector,
    unverified: TlsConnector,
}

impl Dialer {
    pub(crate) fn new(options: &Options) -> anyhow::Result<Self> {
        let identity = options.kubelet_client_certificate.as_deref().zip(options.kubelet_client_key.as_deref());
        let kubelet = tls::client(options.kubelet_certificate_authority.as_deref(), identity)?;
        Ok(Self { kubelet: Arc::new(kubelet).into(), unverified: Arc::new(tls::client(None, None)?).into() })
    }

    pub(super) async fn forward(
        &self,
        destination: &Destination,
        path: &str,
        request: http::Request<impl hyper::body::Body<Data = Bytes, Error = hyper::Error> + Send + 'static>,
    ) -> Result<Response> {
        let mut request = request.map(BodyExt::boxed_unsync);
        let authority = destination.authority();
        let failed = |cause: &dyn Error| {
            let message = format!("error trying to reach {authority}: {cause}");
            if destination.transport == Transport::Kubelet {
                Status::internal(message)
            } else {
                Status::unavailable(message)
            }
        };
        let relay = Relay::begin(&mut request);
        *request.uri_mut() = path.parse().map_err(Status::bad_request)?;
        *request.version_mut() = Version::HTTP_11;
        request.headers_mut().insert(header::HOST, authority.parse().map_err(Status::bad_request)?);

        let connected =
            timeout(limits::HANDSHAKE_TIME, self.connect(destination)).await.map_err(|error| failed(&error))?;
        let mut sender = connected.map_err(|error| failed(&*error))?;
        Ok(relay.finish(sender.send_request(request).await.map_err(|error| failed(&error))?))
    }

    async fn connect(&self, destination: &Destination) -> Result<SendRequest<Body>, Box<dyn Error + Send + Sync>> {
        let stream = TcpStream::connect((destination.host.as_str(), destination.port)).await?;
        tune(&stream)?;
        let connector = match destination.transport {
            Transport::Plain => return Ok(speak_http(Box::new(stream)).await?),
            Transport::Unverified => &self.unverified,
            Transport::Kubelet => &self.kubelet,
        };
        let stream = connector.connect(ServerName::try_from(destination.host.clone())?, stream).await?;
        Ok(speak_http(Box::new(stream)).await?)
    }
}

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

async fn speak_http(stream: Box<dyn Stream>) -> hyper::Result<SendRequest<Body>> {
    let (sender, connection) = http1::Builder::new().title_case_headers(true).handshake(TokioIo::new(stream)).await?;
    // Its errors reach the request too, and are reported there.
    tokio::spawn(connection.with_upgrades());
    Ok(sender)
}

/// A request that is being passed on, and whose connection may yet be upgraded.
pub(crate) struct Relay {
    client: OnUpgrade,
    /// What the request carried, such as its audit trail. It lives as long as the tunnel.
    carried: Extensions,
}

/// Marks a response whose body comes from another server.
#[derive(Clone)]
pub(crate) struct Relayed;

impl Relay {
    pub(crate) fn begin(request: &mut http::Request<Body>) -> Self {
        drop_hop_headers(request.headers_mut());
        Self { client: upgrade::on(&mut *request), carried: std::mem::take(request.extensions_mut()) }
    }

    pub(crate) fn finish(self, mut response: http::Response<Incoming>) -> Response {
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            tokio::spawn(splice(self, upgrade::on(&mut response)));
        }
        *response.version_mut() = Version::HTTP_11;
        drop_hop_headers(response.headers_mut());
        response.extensions_mut().insert(Relayed);
        response.map(BodyExt::boxed_unsync)
    }
}

async fn splice(Relay { client, carried: _carried }: Relay, backend: OnUpgrade) {
    let Ok((client, backend)) = tokio::try_join!(client, backend) else { return };
    let (mut client, mut backend) = (TokioIo::new(client), TokioIo::new(backend));
    if let Err(error) = tokio::io::copy_bidirectional(&mut client, &mut backend).await {
        tracing::debug!(%error, "tunnel ended");
    }
}

/// Removes the headers that concern one connection only, except for a wish to upgrade.
fn drop_hop_headers(headers: &mut HeaderMap) {
    let keep_alive = HeaderName::from_static("keep-alive");
    for name in [header::CONNECTION, header::TRANSFER_ENCODING, header::TE, header::PROXY_AUTHORIZATION, keep_alive] {
        headers.remove(name);
    }
    if headers.contains_key(header::UPGRADE) {
        headers.insert(header::CONNECTION, header::HeaderValue::from_static("Upgrade"));
    }
}
