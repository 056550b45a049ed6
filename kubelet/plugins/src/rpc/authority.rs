//! Replaces the `:authority` of incoming HTTP/2 requests.
//!
//! A Go client that dials a socket by its path, as most device plugins do, sends that path as the authority. The h2
//! crate resets any stream whose authority is not a host name, and has no setting against it.

use std::io;

use bytes::{BufMut, Bytes, BytesMut};
use tokio_util::codec::Decoder;

const PREFACE: usize = 24;
const FRAME_HEAD: usize = 9;
/// The protocol's default, which the server does not raise.
const LARGEST_FRAME: usize = 16_384;
const HEADERS: u8 = 1;
const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;
/// The place of `:authority` in HPACK's static table.
const AUTHORITY: usize = 1;
/// As a string of length one. A value that is no longer than the client's own leaves our copy of its compression table
/// holding at least the entries that it can refer to, at the same places.
const REPLACEMENT: [u8; 2] = [1, b'k'];

/// Cuts a client's bytes into frames, and passes them on.
#[derive(Default)]
pub(super) struct Mender {
    past_preface: bool,
}

impl Decoder for Mender {
    type Item = Bytes;
    type Error = io::Error;

    fn decode(&mut self, received: &mut BytesMut) -> io::Result<Option<Bytes>> {
        if !self.past_preface {
            self.past_preface = received.len() >= PREFACE;
            return Ok(self.past_preface.then(|| received.split_to(PREFACE).freeze()));
        }
        let Some(&[high, middle, low, kind, flags, ..]) = received.first_chunk::<FRAME_HEAD>() else { return Ok(None) };
        let length = u32::from_be_bytes([0, high, middle, low]) as usize;
        if length > LARGEST_FRAME {
            return Err(io::Error::other("the client does not speak HTTP/2"));
        }
        if received.len() < FRAME_HEAD + length {
            return Ok(None);
        }
        let frame = received.split_to(FRAME_HEAD + length).freeze();
        let is_whole_block = kind == HEADERS && flags & !END_STREAM == END_HEADERS;
        let Some(block) = is_whole_block.then(|| mend(&frame[FRAME_HEAD..])).flatten() else { return Ok(Some(frame)) };
        let mut mended = BytesMut::new();
        mended.put_uint(block.len() as u64, 3);
        mended.put_slice(&frame[3..FRAME_HEAD]);
        mended.put_slice(&block);
        Ok(Some(mended.freeze()))
    }
}

/// `None` if the block is malformed, which is for the server to tell the client.
fn mend(mut rest: &[u8]) -> Option<Vec<u8>> {
    let mut mended = Vec::new();
    while let Some(first) = rest.first() {
        let field = rest;
        let (prefix_bits, has_value) = match first {
            0x80.. => (7, false),
            0x40.. => (6, true),
            0x20.. => (5, false),
            _ => (4, true),
        };
        let is_authority = match integer(&mut rest, prefix_bits)? {
            0 if has_value => string(&mut rest)? == b":authority",
            index => index == AUTHORITY,
        };
        let (name, value) = field.split_at(field.len() - rest.len());
        let is_replaced = has_value && !string(&mut rest)?.is_empty() && is_authority;
        mended.extend_from_slice(name);
        mended.extend_from_slice(if is_replaced { &REPLACEMENT[..] } else { &value[..value.len() - rest.len()] });
    }
    Some(mended)
}

fn integer(rest: &mut &[u8], prefix_bits: u8) -> Option<usize> {
    let full = (1 << prefix_bits) - 1;
    let mut value = usize::from(*rest.split_off_first()?) & full;
    if value < full {
        return Some(value);
    }
    for shift in [0, 7, 14] {
        let byte = *rest.split_off_first()?;
        value += usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

fn string<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = integer(rest, 7)?;
    rest.split_off(..length)
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;
    use tokio::net::{UnixListener, UnixStream};

    use super::*;
    use crate::rpc::{serve, unknown};

    fn frame(kind: u8, flags: u8, stream: u8, payload: &[u8]) -> Vec<u8> {
        [&[0, 0, payload.len() as u8, kind, flags, 0, 0, 0, stream], payload].concat()
    }

    #[tokio::test]
    async fn a_client_that_names_the_socket_as_its_authority_is_served_again_and_again() {
        let folder = tempfile::tempdir().unwrap();
        let (socket, (calls, mut called)) = (folder.path().join("socket"), tokio::sync::mpsc::unbounded_channel());
        tokio::spawn(serve(UnixListener::bind(&socket).unwrap(), move |method, _| {
            calls.send(method.to_owned()).unwrap();
            unknown(method)
        }));
        // POST and http from the static table. The path and the authority enter the dynamic one, and are then reused.
        let (first, second) = (b"\x83\x86\x44\x04/a/B\x41\x0d%2Frun%2Fsock", b"\x83\x86\xbf\xbe");
        let mut client = UnixStream::connect(&socket).await.unwrap();
        client.write_all(&[&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..], &frame(4, 0, 0, &[])].concat()).await.unwrap();
        for (stream, block) in [(1, &first[..]), (3, &second[..])] {
            let request = [frame(HEADERS, END_HEADERS, stream, block), frame(0, END_STREAM, stream, &[0; 5])];
            client.write_all(&request.concat()).await.unwrap();
            let call = tokio::time::timeout(std::time::Duration::from_secs(30), called.recv()).await;
            assert_eq!(call.unwrap().unwrap(), "/a/B");
        }
    }

    #[test]
    fn any_block_is_left_alone_or_mended_for_good_and_never_grows() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let block: Vec<_> = (0..random.usize(..12)).map(|_| random.u8(..) & random.u8(..) & 0xe7).collect();
            if let Some(mended) = mend(&block) {
                assert!(mended.len() <= block.len(), "{block:x?}");
                assert_eq!(mend(&mended), Some(mended), "{block:x?}");
            }
        }
    }
}
