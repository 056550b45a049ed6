//! An HTTPS server on loopback for the API server to call: a webhook, an identity provider or an aggregated API.

use std::{
    convert::Infallible,
    future,
    net::{Shutdown, TcpListener},
    sync::Arc,
};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures::{StreamExt, stream};
use http::{Request, Response, request::Parts};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::{
    body::{Frame, Incoming},
    server::conn::http1,
    service::service_fn,
    upgrade::OnUpgrade,
};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rustls::pki_types::CertificateDer;
use serde_json::{Value, json};
use socket2::SockRef;
use tokio::{sync::Notify, task::JoinSet};

use crate::{
    harness::{Authority, Client},
    port::Port,
};

/// A request that the peer got.
pub(crate) struct Seen {
    pub(crate) head: Parts,
    pub(crate) body: Value,
    /// The one that the client showed.
    pub(crate) certificate: Option<CertificateDer<'static>>,
}

/// The status and body of an answer, or `None` never to give one.
pub(crate) type Reply = Option<(u16, Value)>;

struct Shared {
    answer: Box<dyn Fn(&Seen) -> Reply + Send + Sync>,
    seen: Mutex<Vec<Seen>>,
    called: Notify,
}

pub(crate) struct Peer {
    pub(crate) port: u16,
    pub(crate) authority: Authority,
    shared: Arc<Shared>,
    serving: JoinSet<()>,
    socket: TcpListener,
    _reserved: Port,
}

impl Peer {
    pub(crate) fn start(answer: impl Fn(&Seen) -> Reply + Send + Sync + 'static) -> Self {
        let (reserved, authority) = (Port::reserve(), Authority::new());
        let socket = TcpListener::bind(reserved.address).unwrap();
        socket.set_nonblocking(true).unwrap();
        let listener = tokio::net::TcpListener::from_std(socket.try_clone().unwrap()).unwrap();
        let shared = Arc::new(Shared { answer: Box::new(answer), seen: Mutex::default(), called: Notify::new() });
        let (acceptor, state, mut serving) = (authority.acceptor(), Arc::clone(&shared), JoinSet::new());
        serving.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                let (handshake, state) = (acceptor.accept(stream), Arc::clone(&state));
                connections.spawn(async move {
                    let Ok(stream) = handshake.await else { return };
                    let shown = stream.get_ref().1.peer_certificates().map(|chain| chain[0].clone().into_owned());
                    let service = service_fn(move |request| respond(Arc::clone(&state), shown.clone(), request));
                    let _ = http1::Builder::new().serve_connection(TokioIo::new(stream), service).with_upgrades().await;
                });
            }
        });
        Self { port: reserved.address.port(), authority, shared, serving, socket, _reserved: reserved }
    }

    /// Closes every connection, and refuses new ones.
    pub(crate) async fn stop(&mut self) {
        self.serving.shutdown().await;
        // Closing would leave it listening in any process that another test is just starting.
        SockRef::from(&self.socket).shutdown(Shutdown::Both).unwrap();
    }

    pub(crate) fn url(&self, path: &str) -> String {
        format!("https://127.0.0.1:{}{path}", self.port)
    }

    pub(crate) fn bundle(&self) -> String {
        BASE64_STANDARD.encode(self.authority.pem())
    }

    /// Makes the examples' Service lead here, and points a `clientConfig` or an APIService's `spec` at it.
    pub(crate) async fn stand_behind(&self, admin: &Client, config: &mut Value) {
        let spec = json!({"type": "ExternalName", "externalName": "127.0.0.1"});
        admin
            .post("/api/v1/namespaces/default/services", json!({"metadata": {"name": "extension"}, "spec": spec}))
            .await;
        config["service"]["port"] = self.port.into();
        config["caBundle"] = self.bundle().into();
    }

    /// The requests since the last look.
    pub(crate) fn seen(&self) -> Vec<Seen> {
        std::mem::take(&mut self.shared.seen.lock())
    }

    pub(crate) fn paths(&self) -> Vec<String> {
        self.seen().iter().map(|seen| seen.head.uri.path().to_owned()).collect()
    }

    /// Waits until there is a request to look at.
    pub(crate) async fn called(&self) {
        while self.shared.seen.lock().is_empty() {
            self.shared.called.notified().await;
        }
    }
}

/// The answer to a watch is one line, and never ends. After an upgrade, the peer echoes.
async fn respond(
    shared: Arc<Shared>,
    certificate: Option<CertificateDer<'static>>,
    mut request: Request<Incoming>,
) -> Result<Response<UnsyncBoxBody<Bytes, Infallible>>, Infallible> {
    let (is_watch, mut response) =
        (request.uri().query().is_some_and(|query| query.contains("watch")), Response::builder());
    if let Some(protocol) = request.headers().get("upgrade") {
        response = response.header("connection", "Upgrade").header("upgrade", protocol);
        tokio::spawn(echo(hyper::upgrade::on(&mut request)));
    }
    let (head, body) = request.into_parts();
    let body = serde_json::from_slice(&body.collect().await.unwrap().to_bytes()).unwrap_or_default();
    let seen = Seen { head, body, certificate };
    let reply = (shared.answer)(&seen);
    shared.seen.lock().push(seen);
    shared.called.notify_one();
    let Some((code, body)) = reply else { return future::pending().await };
    // Null stands for no body.
    let line = Bytes::from(if body.is_null() { String::new() } else { format!("{body}\n") });
    let body = if is_watch {
        StreamBody::new(stream::iter([Ok(Frame::data(line))]).chain(stream::pending())).boxed_unsync()
    } else {
        Full::new(line).boxed_unsync()
    };
    Ok(response.status(code).header("content-type", "application/json").body(body).unwrap())
}

async fn echo(upgrade: OnUpgrade) {
    let (mut from, mut to) = tokio::io::split(TokioIo::new(upgrade.await.unwrap()));
    let _ = tokio::io::copy(&mut from, &mut to).await;
}

/// Answers an AdmissionReview or a ConversionReview.
pub(crate) fn review(seen: &Seen, mut response: Value) -> Reply {
    response["uid"] = seen.body["request"]["uid"].clone();
    Some((200, json!({"apiVersion": seen.body["apiVersion"], "kind": seen.body["kind"], "response": response})))
}
