//! Calls to a plugin.

use std::error::Error;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use futures::stream::{BoxStream, StreamExt};
use http::uri::PathAndQuery;
use prost::Message;
use tokio::time::{Instant, timeout_at};
use tonic::client::Grpc;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Status, Streaming};

use super::{Call, Verbatim};

/// A plugin's words go into events and statuses, so there is a limit to them.
const LONGEST_MESSAGE: usize = 1024;

/// A server on a Unix socket. Clones share one connection, which is dialled whenever a call finds none.
#[derive(Clone, Debug)]
pub struct Peer {
    channel: Channel,
    patience: Duration,
}

/// A call that did not succeed.
#[derive(Debug, thiserror::Error)]
#[error("{method} failed: rpc error: code = {code:?} desc = {message}")]
pub struct Failure {
    method: &'static str,
    code: Code,
    message: String,
    /// False if the fault lay in the connection or the encoding.
    from_peer: bool,
}

impl Failure {
    fn new(method: &'static str, status: &Status) -> Self {
        let method = method.rsplit('/').next().unwrap_or(method);
        let message = status.message().chars().take(LONGEST_MESSAGE).collect();
        Self { method, code: status.code(), message, from_peer: status.source().is_none() }
    }

    pub fn code(&self) -> Code {
        self.code
    }

    /// Whether the plugin has refused. Otherwise it may have done the work, or may still be at it.
    pub fn is_final(&self) -> bool {
        use Code::{Aborted, Cancelled, DeadlineExceeded, ResourceExhausted, Unavailable};
        self.from_peer && !matches!(self.code, Aborted | Cancelled | DeadlineExceeded | ResourceExhausted | Unavailable)
    }
}

impl Peer {
    /// Each call gives up after `patience`.
    pub fn new(socket: &Path, patience: Duration) -> Result<Self, crate::Error> {
        let endpoint =
            Endpoint::from_shared(format!("unix://{}", socket.display())).ok().filter(|_| socket.is_absolute());
        let endpoint =
            endpoint.ok_or_else(|| crate::Error::Invalid(format!("{socket:?} is not a socket's full path")))?;
        Ok(Self { channel: endpoint.connect_lazy(), patience })
    }

    pub async fn call<C: Call>(&self, request: C) -> Result<C::Answer, Failure> {
        let answer = Box::pin(self.exchange(C::METHOD, request.encode_to_vec())).await;
        answer.and_then(decode).map_err(|status| Failure::new(C::METHOD, &status))
    }

    /// Makes a call that is answered again and again. Nothing limits the wait for an answer.
    pub async fn follow<C: Call>(&self, request: C) -> BoxStream<'static, Result<C::Answer, Failure>> {
        let answers = match Box::pin(self.open(C::METHOD, request.encode_to_vec())).await {
            Ok(answers) => answers.boxed(),
            Err(status) => futures::stream::iter([Err(status)]).boxed(),
        };
        answers.map(|answer| answer.and_then(decode).map_err(|status| Failure::new(C::METHOD, &status))).boxed()
    }

    async fn exchange(&self, method: &'static str, message: Vec<u8>) -> Result<Bytes, Status> {
        let deadline = Instant::now() + self.patience;
        let mut request = Request::new(message);
        request.set_timeout(self.patience);
        let call = async { self.ready().await?.unary(request, PathAndQuery::from_static(method), Verbatim).await };
        match timeout_at(deadline, call).await {
            Ok(Ok(answer)) => Ok(answer.into_inner()),
            Ok(Err(status)) if Instant::now() < deadline => Err(status),
            _ => Err(Status::deadline_exceeded(format!("no answer within {:?}", self.patience))),
        }
    }

    async fn open(&self, method: &'static str, message: Vec<u8>) -> Result<Streaming<Bytes>, Status> {
        let (request, method) = (Request::new(message), PathAndQuery::from_static(method));
        Ok(self.ready().await?.server_streaming(request, method, Verbatim).await?.into_inner())
    }

    async fn ready(&self) -> Result<Grpc<Channel>, Status> {
        let mut grpc = Grpc::new(self.channel.clone());
        grpc.ready().await.map_err(|error| Status::unavailable(error.to_string()))?;
        Ok(grpc)
    }
}

fn decode<M: Message + Default>(bytes: Bytes) -> Result<M, Status> {
    M::decode(bytes).map_err(|error| Status::from_error(Box::new(error)))
}
