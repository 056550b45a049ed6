//! Translates `v5.channel.k8s.io` to SPDY streams.
//!
//! The first byte of each message names its channel. v5 differs from v4 only in that a client can close its standard
//! input, which the runtime's own WebSocket has no way to say, and SPDY has.

use std::future::ready;
use std::io;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_tungstenite::WebSocketStream;
use tokio_util::codec::FramedRead;

use super::spdy::{self, Frame, Frames};
use super::websocket::{self, BUFFER_BYTES};

const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const STATUS: u8 = 3;
const RESIZE: u8 = 4;
const CLOSE: u8 = 255;
const OPEN_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug)]
pub(super) struct Wanted {
    pub(super) stdin: bool,
    pub(super) stdout: bool,
    pub(super) stderr: bool,
    pub(super) tty: bool,
}

impl Wanted {
    /// Each channel with the type of its stream, in rising order as SPDY demands.
    fn channels(self) -> impl Iterator<Item = (u8, &'static str)> {
        let all = [
            (self.stdin, STDIN, "stdin"),
            (self.stdout, STDOUT, "stdout"),
            (self.stderr, STDERR, "stderr"),
            (true, STATUS, "error"),
            (self.tty, RESIZE, "resize"),
        ];
        all.into_iter().filter(|(wanted, ..)| *wanted).map(|(_, channel, kind)| (channel, kind))
    }

    fn encode(self, message: &[u8]) -> Option<Bytes> {
        let is_input = |channel| (channel == STDIN && self.stdin) || (channel == RESIZE && self.tty);
        match *message {
            [CLOSE, channel] if is_input(channel) => Some(spdy::finish(stream_id(channel))),
            [channel, ref data @ ..] if is_input(channel) && !data.is_empty() => {
                Some(spdy::data(stream_id(channel), data))
            }
            _ => None,
        }
    }
}

/// A client's streams have odd ids.
fn stream_id(channel: u8) -> u32 {
    u32::from(channel) * 2 + 1
}

fn decode(frame: Frame) -> Option<Bytes> {
    let Frame::Data { stream, data } = frame else { return None };
    let channel = [STDOUT, STDERR, STATUS].into_iter().find(|channel| stream_id(*channel) == stream)?;
    (!data.is_empty()).then(|| [&[channel][..], &data].concat().into())
}

pub(super) async fn translate(
    client: WebSocketStream<impl AsyncRead + AsyncWrite + Unpin>,
    backend: impl AsyncRead + AsyncWrite,
    wanted: Wanted,
) -> io::Result<()> {
    let (from_backend, mut to_backend) = tokio::io::split(backend);
    let mut frames = FramedRead::with_capacity(from_backend, Frames, BUFFER_BYTES);
    to_backend.write_all(&spdy::open(wanted.channels().map(|(channel, kind)| (stream_id(channel), kind)))?).await?;
    // The runtime drops data for a stream that it has not accepted yet.
    let mut unanswered = wanted.channels().count();
    while unanswered > 0 {
        match tokio::time::timeout(OPEN_PATIENCE, frames.try_next()).await?? {
            Some(Frame::Accepted) => unanswered -= 1,
            Some(Frame::Other) => {}
            _ => return Err(io::Error::other("the runtime refused a stream")),
        }
    }
    // An empty message on the first channel that it can read tells a client that the session has begun.
    let greeting = wanted.channels().map(|(channel, _)| channel).find(|channel| *channel != STDIN);
    let messages =
        frames.try_take_while(|frame| ready(Ok(*frame != Frame::GoAway))).try_filter_map(|it| ready(Ok(decode(it))));
    let output = stream::iter(greeting.map(|channel| Ok(Bytes::from(vec![channel])))).chain(messages);
    websocket::relay(client, to_backend, |message| wanted.encode(&message), output).await
}

#[cfg(test)]
mod tests {
    use futures::SinkExt;
    use tokio::io::duplex;
    use tokio_tungstenite::tungstenite::Message;
    use tokio_tungstenite::tungstenite::protocol::Role;

    use super::*;

    /// A runtime whose command prints its input once that has ended.
    async fn echo_after_input(connection: tokio::io::DuplexStream) {
        let (reader, mut writer) = tokio::io::split(connection);
        let (mut frames, mut input) = (FramedRead::new(reader, Frames), Vec::new());
        loop {
            match frames.try_next().await.unwrap().unwrap() {
                Frame::Data { data, .. } if data.is_empty() => break,
                Frame::Data { data, .. } => input.extend(data),
                _ => writer.write_all(&spdy::accepted()).await.unwrap(),
            }
        }
        writer.write_all(&spdy::data(stream_id(STDOUT), &input)).await.unwrap();
        writer.write_all(&spdy::data(stream_id(STATUS), b"{}")).await.unwrap();
    }

    #[tokio::test]
    async fn closing_standard_input_reaches_the_command_and_its_output_still_comes_back() {
        let ((near, far), (backend, runtime)) = (duplex(64), duplex(64));
        let wanted = Wanted { stdin: true, stdout: true, stderr: false, tty: false };
        let server = translate(WebSocketStream::from_raw_socket(far, Role::Server, None).await, backend, wanted);
        let client = async {
            let mut client = WebSocketStream::from_raw_socket(near, Role::Client, None).await;
            for message in [&b"\0hi"[..], b"\0", b"\x04not a terminal", b"", b"\xff\0"] {
                client.send(Message::binary(message)).await.unwrap();
            }
            client.map(Result::unwrap).take_while(|it| ready(it.is_binary())).map(Message::into_data).collect().await
        };
        let (_, (), received): (_, _, Vec<_>) = tokio::join!(server, echo_after_input(runtime), client);
        assert_eq!(received, [&b"\x01"[..], b"\x01hi", b"\x03{}"]);
    }
}
