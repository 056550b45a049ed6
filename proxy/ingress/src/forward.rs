//! Carries one request to an endpoint, and its answer back. Bodies are streamed, never held.

use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE, HOST, TRANSFER_ENCODING, UPGRADE};
use http::request::Parts;
use http::{HeaderValue, Method, Request, Response, StatusCode, Uri, Version};
use http_body_util::{Either, Full};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::upgrade::{self, OnUpgrade};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::{Client, Error};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use parking_lot::{Mutex, RwLock};
use tokio::time::{Instant, timeout_at};

use crate::backends::Endpoints;
use crate::headers::{self, Caller};
use crate::model::Model;

/// How often a request is tried while it reaches nobody, or gets no answer and is safe to repeat.
const ATTEMPTS: usize = 3;
const CONNECT_TIME: Duration = Duration::from_secs(2);
/// Shorter than the five seconds after which many servers hang up, perhaps just as a request sets out.
const IDLE_TIME: Duration = Duration::from_secs(4);
/// Finds out about a pod that vanished in the middle of a stream.
const KEEPALIVE: Duration = Duration::from_secs(30);

type Answer = Response<Either<Incoming, Full<Bytes>>>;

pub(crate) struct Forwarder {
    model: Arc<RwLock<Model>>,
    http1: Client<HttpConnector, Upload>,
    http2: Client<HttpConnector, Upload>,
    patience: Duration,
}

impl Forwarder {
    pub(crate) fn new(model: Arc<RwLock<Model>>, patience: Duration) -> Arc<Self> {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        connector.set_connect_timeout(Some(CONNECT_TIME));
        connector.set_keepalive(Some(KEEPALIVE));
        let mut builder = Client::builder(TokioExecutor::new());
        builder.pool_timer(TokioTimer::new()).pool_idle_timeout(IDLE_TIME);
        builder.http1_preserve_header_case(true).http1_title_case_headers(true);
        let http1 = builder.build(connector.clone());
        Arc::new(Self { model, http1, http2: builder.http2_only(true).build(connector), patience })
    }

    pub(crate) async fn answer(&self, request: Request<Incoming>, caller: Caller) -> Answer {
        self.forward(request, caller).await.map_or_else(refusal, |response| response.map(Either::Left))
    }

    async fn forward(&self, mut request: Request<Incoming>, caller: Caller) -> Result<Response<Incoming>, StatusCode> {
        if request.method() == Method::CONNECT {
            return Err(StatusCode::METHOD_NOT_ALLOWED);
        }
        let client = upgrade::on(&mut request);
        let (mut head, body) = request.into_parts();
        let authority = headers::authority(&head).ok_or(StatusCode::BAD_REQUEST)?;
        let endpoints = self.route(authority.host(), head.uri.path())?;
        headers::cross_hop(&mut head.headers);
        headers::introduce(&mut head.headers, &authority, caller).ok_or(StatusCode::BAD_REQUEST)?;
        // Unless it is told, the client takes a GET of unknown length for one without a body.
        if !endpoints.speak_http2 && !body.is_end_stream() && !head.headers.contains_key(CONTENT_LENGTH) {
            head.headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }

        let mut response = self.send(&head, Upload::new(body), endpoints).await?;
        headers::cross_hop(response.headers_mut());
        *response.version_mut() = head.version;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            if !head.headers.contains_key(UPGRADE) {
                return Err(StatusCode::BAD_GATEWAY);
            }
            tokio::spawn(splice(client, upgrade::on(&mut response)));
        }
        Ok(response)
    }

    fn route(&self, host: &str, path: &str) -> Result<Endpoints, StatusCode> {
        let model = self.model.read();
        let routes = model.routes.as_ref().ok_or(StatusCode::SERVICE_UNAVAILABLE)?;
        let backend = routes.find(host, path).ok_or(StatusCode::NOT_FOUND)?.backend.as_ref();
        backend.and_then(|backend| model.backends.endpoints(backend)).ok_or(StatusCode::SERVICE_UNAVAILABLE)
    }

    async fn send(
        &self,
        head: &Parts,
        body: Upload,
        mut endpoints: Endpoints,
    ) -> Result<Response<Incoming>, StatusCode> {
        let client = if endpoints.speak_http2 { &self.http2 } else { &self.http1 };
        let is_repeatable = head.method.is_safe() && body.is_end_stream();
        for _ in 0..ATTEMPTS {
            let Some(index) = fastrand::choice(0..endpoints.addresses.len()) else { break };
            let endpoint = endpoints.addresses.swap_remove(index);
            let head = addressed(head, endpoint, endpoints.speak_http2).ok_or(StatusCode::BAD_REQUEST)?;
            let answer = self.await_answer(client.request(Request::from_parts(head, body.clone())), &body).await;
            let error = match answer.ok_or(StatusCode::GATEWAY_TIMEOUT)? {
                Ok(response) => return Ok(response),
                Err(error) => error,
            };
            let was_sent = !error.is_connect();
            tracing::debug!("no answer from {endpoint}: {:#}", anyhow::Error::from(error));
            if was_sent && !is_repeatable {
                break;
            }
            // It may only have closed a kept connection just as the request set out.
            if was_sent && endpoints.addresses.is_empty() {
                endpoints.addresses.push(endpoint);
            }
        }
        Err(StatusCode::BAD_GATEWAY)
    }

    /// The backend's time runs from the last piece of the request, so an upload may take as long as it needs.
    async fn await_answer<T>(
        &self,
        mut answer: impl Future<Output = Result<T, Error>> + Unpin,
        body: &Upload,
    ) -> Option<Result<T, Error>> {
        let mut since = Instant::now();
        loop {
            if let Ok(answer) = timeout_at(since + self.patience, &mut answer).await {
                return Some(answer);
            }
            since = Some(body.0.lock().moved).filter(|moved| *moved > since)?;
        }
    }
}

/// The path and query go on exactly as they came.
fn addressed(head: &Parts, endpoint: SocketAddr, is_http2: bool) -> Option<Parts> {
    let mut head = head.clone();
    let target = head.uri.path_and_query()?.clone();
    head.uri = Uri::builder().scheme("http").authority(endpoint.to_string()).path_and_query(target).build().ok()?;
    head.version = if is_http2 { Version::HTTP_2 } else { Version::HTTP_11 };
    if is_http2 {
        // It would contradict the authority, which is the endpoint's.
        head.headers.remove(HOST);
    }
    Some(head)
}

fn refusal(status: StatusCode) -> Answer {
    let mut response = Response::new(Either::Right(format!("{status}\n").into()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    response
}

async fn splice(client: OnUpgrade, backend: OnUpgrade) {
    let Ok((client, backend)) = tokio::try_join!(client, backend) else { return };
    if let Err(error) = tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(backend)).await {
        tracing::debug!("an upgraded connection ended: {error}");
    }
}

/// A request's body, shared so that it is still whole for the next endpoint if one refuses the connection.
#[derive(Clone)]
struct Upload(Arc<Mutex<Progress>>);

struct Progress {
    rest: Incoming,
    moved: Instant,
}

impl Upload {
    fn new(body: Incoming) -> Self {
        Self(Arc::new(Mutex::new(Progress { rest: body, moved: Instant::now() })))
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let mut progress = self.0.lock();
        let frame = std::task::ready!(Pin::new(&mut progress.rest).poll_frame(context));
        progress.moved = Instant::now();
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.0.lock().rest.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.0.lock().rest.size_hint()
    }
}
