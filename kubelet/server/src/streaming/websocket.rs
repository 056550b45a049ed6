//! The server's side of a WebSocket, and the tunnel that carries SPDY in one.

use std::io;

use bytes::Bytes;
use futures::{SinkExt, Stream, StreamExt};
use http::header::{
    HeaderValue, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_PROTOCOL, SEC_WEBSOCKET_VERSION, UPGRADE,
};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, Role, WebSocketConfig};
use tokio_util::io::ReaderStream;

use super::upgrade::{Connection, LINGER};
use crate::reply::{self, Refusal, Request, Result};

pub(super) const BUFFER_BYTES: usize = 32 << 10;
/// Below the largest SPDY frame, so that any message fits in one.
const MAX_MESSAGE_BYTES: usize = 8 << 20;

pub(super) fn offers(request: &Request, protocol: &str) -> bool {
    let headers = request.headers();
    let offered = headers.get_all(SEC_WEBSOCKET_PROTOCOL).iter().filter_map(|value| value.to_str().ok());
    headers.get(UPGRADE).is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(b"websocket"))
        && offered.flat_map(|list| list.split(',')).any(|offer| offer.trim() == protocol)
}

/// Answers the handshake, and runs `session` once the connection is the client's.
pub(super) fn accept<F: Future<Output = io::Result<()>> + Send>(
    request: Request,
    protocol: &'static str,
    session: impl FnOnce(WebSocketStream<Connection>) -> F + Send + 'static,
) -> Result {
    let is_current = request.headers().get(SEC_WEBSOCKET_VERSION).is_some_and(|version| version == "13");
    let key = request.headers().get(SEC_WEBSOCKET_KEY).filter(|_| is_current);
    let key = key.ok_or_else(|| Refusal::bad_request("a WebSocket handshake needs a key and version 13"))?;
    let headers = [
        (UPGRADE, HeaderValue::from_static("websocket")),
        (SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static(protocol)),
        (SEC_WEBSOCKET_ACCEPT, derive_accept_key(key.as_bytes()).parse().map_err(Refusal::internal)?),
    ];
    tokio::spawn(async move {
        let Ok(client) = hyper::upgrade::on(request).await else { return };
        let limit = Some(MAX_MESSAGE_BYTES);
        let config =
            WebSocketConfig::default().read_buffer_size(BUFFER_BYTES).max_message_size(limit).max_frame_size(limit);
        let client = WebSocketStream::from_raw_socket(TokioIo::new(client), Role::Server, Some(config)).await;
        if let Err(error) = session(client).await {
            tracing::debug!(protocol, %error, "a stream broke");
        }
    });
    Ok(reply::switching_protocols(headers.into_iter().collect()))
}

pub(super) async fn tunnel(client: WebSocketStream<Connection>, backend: Connection) -> io::Result<()> {
    let (from_backend, to_backend) = tokio::io::split(backend);
    relay(client, to_backend, Some, ReaderStream::with_capacity(from_backend, BUFFER_BYTES)).await
}

/// Writes each of the client's messages to the runtime as `encode` has it, and sends each item of `output` back as a
/// message, until either side ends.
pub(super) async fn relay(
    client: WebSocketStream<impl AsyncRead + AsyncWrite + Unpin>,
    mut to_backend: impl AsyncWrite + Unpin,
    encode: impl Fn(Bytes) -> Option<Bytes>,
    mut output: impl Stream<Item = io::Result<Bytes>> + Unpin,
) -> io::Result<()> {
    let (mut to_client, mut from_client) = client.split();
    let mut input = Box::pin(async {
        while let Some(message) = from_client.next().await {
            if let Message::Binary(data) = message.map_err(io::Error::other)?
                && let Some(data) = encode(data)
            {
                // A command may exit without reading its input, and its output must still arrive.
                drop(to_backend.write_all(&data).await);
            }
        }
        Ok(())
    });
    let output = async {
        while let Some(data) = output.next().await {
            to_client.send(Message::Binary(data?)).await.map_err(io::Error::other)?;
        }
        let farewell = CloseFrame { code: CloseCode::Normal, reason: "".into() };
        to_client.send(Message::Close(Some(farewell))).await.map_err(io::Error::other)
    };
    tokio::select! {
        ended = &mut input => ended,
        ended = output => {
            ended?;
            // Closing a socket with unread input resets it, and the client would lose the end of the output.
            timeout(LINGER, input).await.unwrap_or(Ok(()))
        }
    }
}
