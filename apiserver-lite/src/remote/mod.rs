//! Calls to the servers that extend this one: webhooks, aggregated APIs and identity providers.

mod cache;
mod credentials;
mod kubeconfig;

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use anyhow::{Context, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Uri, header};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_rustls::{FixedServerNameResolver, HttpsConnector};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use keelson_tls::Bundle;
use rustls::{
    ClientConfig,
    client::danger::ServerCertVerifier,
    pki_types::{CertificateDer, pem::PemObject},
};
use serde_json::Value;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::timeout,
};

pub(crate) use self::{cache::Cache, credentials::Credentials};
use crate::{
    connect,
    http::response::{self, Body, JSON},
    json::{self, Json},
    limits,
    status::{Result, Status},
    store::Store,
};

/// Shorter than most servers keep a connection, so that a call rarely meets one that is just being closed.
const IDLE_TIME: Duration = Duration::from_secs(30);
/// How much of a refusal is quoted.
const QUOTED_CHARACTERS: usize = 256;

pub(crate) struct Remote {
    address: Address,
    /// A fault in the settings is kept for the calls to report, so that it fails no other request.
    client: anyhow::Result<Client<HttpsConnector<HttpConnector>, Body>>,
    authorization: Option<HeaderValue>,
    places: Semaphore,
}

pub(crate) enum Address {
    Url(Uri),
    Service { namespace: String, name: String, port: u16, path: String },
}

impl Address {
    /// From a `ServiceReference`.
    pub(crate) fn service(reference: &Value) -> Self {
        let [namespace, name, path] = ["namespace", "name", "path"].map(|field| reference[field].text().to_owned());
        let port = reference["port"].as_u64().and_then(|port| port.try_into().ok()).unwrap_or(443);
        Self::Service { namespace, name, port, path }
    }

    /// What the server's certificate must name.
    fn host(&self) -> String {
        match self {
            Self::Url(url) => url.host().unwrap_or_default().trim_matches(['[', ']']).to_owned(),
            Self::Service { namespace, name, .. } => format!("{name}.{namespace}.svc"),
        }
    }

    fn port(&self) -> u16 {
        match self {
            Self::Url(url) => url.port_u16().unwrap_or(443),
            Self::Service { port, .. } => *port,
        }
    }

    fn authority(&self) -> String {
        match self {
            Self::Url(url) => url.authority().map(ToString::to_string).unwrap_or_default(),
            Self::Service { port, .. } => format!("{}:{port}", self.host()),
        }
    }

    fn scheme(&self) -> &str {
        match self {
            Self::Url(url) => url.scheme_str().unwrap_or_default(),
            Self::Service { .. } => "https",
        }
    }

    fn path(&self) -> &str {
        match self {
            Self::Url(url) => url.path_and_query().map_or("/", |path| path.as_str()),
            Self::Service { path, .. } if path.is_empty() => "/",
            Self::Service { path, .. } => path,
        }
    }
}

/// Trusts the certificates in some PEM, or the machine's authorities if it is empty.
pub(crate) fn trust(pem: &[u8]) -> anyhow::Result<Arc<dyn ServerCertVerifier>> {
    static MACHINE: LazyLock<Option<Arc<Bundle>>> =
        LazyLock::new(|| Bundle::new(rustls_native_certs::load_native_certs().certs));
    if pem.is_empty() {
        return Ok(MACHINE.clone().context("no authority was given, and this machine trusts none")?);
    }
    let certificates = CertificateDer::pem_slice_iter(pem).filter_map(Result::ok).collect();
    Ok(Bundle::new(certificates).context("unable to load root certificates: the bundle holds no PEM certificate")?)
}

/// Trusts what an object's `caBundle` holds.
pub(crate) fn trust_bundle(bundle: &Value) -> anyhow::Result<Arc<dyn ServerCertVerifier>> {
    trust(&BASE64_STANDARD.decode(bundle.text()).context("the caBundle is not base64")?)
}

impl Remote {
    /// Connects at the first call, and keeps the connection for the next.
    pub(crate) fn new(address: Address, tls: anyhow::Result<ClientConfig>) -> Self {
        let client = tls.and_then(|tls| {
            let mut tcp = HttpConnector::new();
            tcp.enforce_http(false);
            tcp.set_nodelay(true);
            tcp.set_connect_timeout(Some(limits::HANDSHAKE_TIME));
            tcp.set_keepalive(Some(IDLE_TIME));
            let name = FixedServerNameResolver::new(address.host().try_into().context("the host is not valid")?);
            let mut client = Client::builder(TokioExecutor::new());
            client.pool_timer(TokioTimer::new()).pool_idle_timeout(IDLE_TIME).http1_title_case_headers(true);
            Ok(client.build(HttpsConnector::new(tcp, tls, false, Arc::new(name))))
        });
        Self { address, client, authorization: None, places: Semaphore::new(limits::REMOTE_CALLS) }
    }

    /// From a `WebhookClientConfig`. `credentials` gives those for a host and a port.
    pub(crate) fn webhook(config: &Value, credentials: impl FnOnce(&str, u16) -> Credentials) -> Self {
        let address = match config["url"].as_str() {
            Some(url) => Address::Url(url.parse().unwrap_or_default()),
            None => Address::service(&config["service"]),
        };
        let tls = || anyhow::Ok(keelson_tls::client(trust_bundle(&config["caBundle"])?)?);
        credentials(&address.host(), address.port()).shown_to(address, tls())
    }

    /// A place among the requests that wait for this server. They have a limit of their own, so that a server that
    /// hangs cannot use up the one that all other requests share.
    pub(crate) fn take_place(&self, name: &str) -> Result<SemaphorePermit<'_>> {
        let full = |_| Status::too_many_requests(format!("too many requests are waiting for {name:?}")).retry_after(1);
        self.places.try_acquire().map_err(full)
    }

    /// Sends a request whose URI is only a path and a query. A Service is reached at one of its endpoints, because no
    /// service proxy need run on this machine.
    pub(crate) async fn send(
        &self,
        store: &Store,
        mut request: http::Request<Body>,
    ) -> anyhow::Result<http::Response<Incoming>> {
        let client = self.client.as_ref().map_err(|fault| anyhow!("{fault:#}"))?;
        let authority = match &self.address {
            Address::Url(_) => self.address.authority(),
            Address::Service { namespace, name, port, .. } => connect::backend(store, namespace, name, *port)?,
        };
        *request.uri_mut() = format!("{}://{authority}{}", self.address.scheme(), request.uri()).parse()?;
        request.headers_mut().insert(header::HOST, self.address.authority().parse()?);
        request.headers_mut().extend(self.authorization.clone().map(|token| (header::AUTHORIZATION, token)));
        Ok(client.request(request).await?)
    }

    /// Posts a review, and tells the server how long it has to answer.
    pub(crate) async fn post(&self, store: &Store, review: &Value, time: Duration) -> anyhow::Result<Value> {
        let separator = if self.address.path().contains('?') { '&' } else { '?' };
        let path = format!("{}{separator}timeout={}s", self.address.path(), time.as_secs().max(1));
        let body = json::encode(review);
        let limit = limits::REMOTE_ANSWER_BYTES + 4 * body.len();
        self.exchange(store, posting(&path, body.into())?, limit, time, parse).await
    }

    /// Posts JSON to a server that need not answer with any.
    pub(crate) async fn tell(&self, store: &Store, body: Bytes, time: Duration) -> anyhow::Result<()> {
        self.exchange(store, posting(self.address.path(), body)?, limits::REMOTE_ANSWER_BYTES, time, |_| Ok(())).await
    }

    /// Like [`post`](Self::post), for a caller that has no place yet.
    pub(crate) async fn ask(&self, store: &Store, review: &Value, time: Duration) -> anyhow::Result<Value> {
        let _place = self.take_place(&self.address.host())?;
        self.post(store, review, time).await
    }

    pub(crate) async fn get(
        &self,
        store: &Store,
        path: &str,
        headers: HeaderMap,
        time: Duration,
    ) -> anyhow::Result<Value> {
        let mut request = http::Request::get(path).body(response::whole(""))?;
        *request.headers_mut() = headers;
        self.exchange(store, request, limits::REMOTE_ANSWER_BYTES, time, parse).await
    }

    async fn exchange<T>(
        &self,
        store: &Store,
        mut request: http::Request<Body>,
        limit: usize,
        time: Duration,
        decode: fn(&[u8]) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let method = if request.method() == Method::POST { "Post" } else { "Get" };
        let step = format!("{method} \"{}://{}{}\"", self.address.scheme(), self.address.authority(), request.uri());
        request.headers_mut().entry(header::ACCEPT).or_insert(HeaderValue::from_static(JSON));
        request.headers_mut().insert(header::USER_AGENT, HeaderValue::from_static("kube-apiserver"));
        let answer = timeout(time, Box::pin(async { read(self.send(store, request).await?, limit).await })).await;
        answer
            .unwrap_or_else(|_| Err(anyhow!("context deadline exceeded")))
            .and_then(|bytes| decode(&bytes))
            .context(step)
    }
}

fn posting(path: &str, json: Bytes) -> http::Result<http::Request<Body>> {
    http::Request::post(path).header(header::CONTENT_TYPE, JSON).body(response::whole(json))
}

fn parse(answer: &[u8]) -> anyhow::Result<Value> {
    serde_json::from_slice(answer).context("the answer is not JSON")
}

async fn read(response: http::Response<Incoming>, limit: usize) -> anyhow::Result<Vec<u8>> {
    let (code, mut body, mut bytes) = (response.status(), response.into_body(), Vec::new());
    // Simple servers end a body by closing the socket, which TLS reports as an error. JSON shows whether it is whole.
    while let Some(Ok(frame)) = body.frame().await {
        bytes.extend_from_slice(&frame.into_data().unwrap_or_default());
        ensure!(bytes.len() <= limit, "the answer is larger than {limit} bytes");
    }
    let quoted = || String::from_utf8_lossy(&bytes).trim().chars().take(QUOTED_CHARACTERS).collect::<String>();
    ensure!(code.is_success(), "the server answered {code}: {:?}", quoted());
    Ok(bytes)
}
