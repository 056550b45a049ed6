//! Answers to calls.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::stream::{self, BoxStream, StreamExt};
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;
use tokio_util::codec::FramedRead;
use tokio_util::io::StreamReader;
use tonic::server::Grpc;
use tonic::{Request, Response, Status};

use super::authority::Mender;
use super::{Call, Verbatim};

/// The encoded answers to one call. Most calls have exactly one.
pub type Answers = BoxStream<'static, Result<Vec<u8>, Status>>;

type Handler = Arc<dyn Fn(&str, Bytes) -> Answers + Send + Sync>;

/// Gives each call's method and request to `handler`, for ever. Dropping the future closes the connections too.
pub async fn serve(listener: UnixListener, handler: impl Fn(&str, Bytes) -> Answers + Send + Sync + 'static) {
    let (handler, mut connections): (Handler, _) = (Arc::new(handler), JoinSet::new());
    loop {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok((socket, _)) => drop(connections.spawn(Box::pin(converse(socket, handler.clone())))),
                Err(error) => {
                    tracing::warn!("cannot accept a plugin's connection: {error}");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            },
            Some(_) = connections.join_next() => {}
        }
    }
}

/// Decodes a request, and encodes what `work` makes of it.
pub fn answer<C: Call, F>(request: Bytes, work: impl FnOnce(C) -> F) -> Answers
where
    F: Future<Output = Result<C::Answer, Status>> + Send + 'static,
{
    match C::decode(request) {
        Ok(request) => stream::once(work(request)).map(|answer| answer.map(|it| it.encode_to_vec())).boxed(),
        Err(error) => stream::iter([Err(Status::invalid_argument(error.to_string()))]).boxed(),
    }
}

/// The answer to a method that the server does not have.
pub fn unknown(method: &str) -> Answers {
    stream::iter([Err(Status::unimplemented(format!("unknown method {method}")))]).boxed()
}

async fn converse(socket: UnixStream, handler: Handler) {
    let (incoming, outgoing) = socket.into_split();
    let mended = tokio::io::join(StreamReader::new(FramedRead::new(incoming, Mender::default())), outgoing);
    let service = hyper::service::service_fn(move |request| respond(request, handler.clone()));
    if let Err(error) = http2::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(mended), service).await
    {
        tracing::debug!("a plugin's connection ended: {error}");
    }
}

async fn respond(
    request: http::Request<Incoming>,
    handler: Handler,
) -> Result<http::Response<tonic::body::Body>, Infallible> {
    let method = request.uri().path().to_owned();
    let service = tower::service_fn(move |request: Request<Bytes>| {
        std::future::ready(Ok::<_, Status>(Response::new(handler(&method, request.into_inner()))))
    });
    Ok(Grpc::new(Verbatim).server_streaming(service, request).await)
}
