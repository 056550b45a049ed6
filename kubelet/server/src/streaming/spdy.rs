//! As much of SPDY/3.1 as a client of a Kubernetes streaming server needs.
//!
//! That server has no flow control, and the headers of its replies say nothing, so they are never decompressed.

use std::io::{self, Write};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use flate2::Compression;
use flate2::write::ZlibEncoder;
use tokio_util::codec::Decoder;

const HEADER_BYTES: usize = 8;
const CONTROL: u32 = 0x8003 << 16;
const SYN_STREAM: u32 = CONTROL | 1;
const SYN_REPLY: u32 = CONTROL | 2;
const RST_STREAM: u32 = CONTROL | 3;
const GO_AWAY: u32 = CONTROL | 7;
const FIN: u8 = 1;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Frame {
    Data { stream: u32, data: Bytes },
    Accepted,
    Reset,
    GoAway,
    Other,
}

pub(super) struct Frames;

impl Decoder for Frames {
    type Item = Frame;
    type Error = io::Error;

    fn decode(&mut self, buffer: &mut BytesMut) -> io::Result<Option<Frame>> {
        let Some(mut header) = buffer.get(..HEADER_BYTES) else { return Ok(None) };
        let (kind, length) = (header.get_u32(), header.get_u32() as usize & 0xff_ffff);
        if buffer.len() < HEADER_BYTES + length {
            return Ok(None);
        }
        buffer.advance(HEADER_BYTES);
        let data = buffer.split_to(length).freeze();
        Ok(Some(match kind {
            stream @ ..0x8000_0000 => Frame::Data { stream, data },
            SYN_REPLY => Frame::Accepted,
            RST_STREAM => Frame::Reset,
            GO_AWAY => Frame::GoAway,
            _ => Frame::Other,
        }))
    }
}

/// The frames that open all the streams of a connection, each given by its id and type.
pub(super) fn open(streams: impl Iterator<Item = (u32, &'static str)>) -> io::Result<Vec<u8>> {
    // All header blocks form one zlib stream. It need not use the protocol's dictionary if it does not ask for it.
    let mut compressor = ZlibEncoder::new(Vec::new(), Compression::none());
    let mut frames = Vec::new();
    for (id, kind) in streams {
        compressor.write_all(&1_u32.to_be_bytes())?;
        for text in ["streamtype", kind] {
            compressor.write_all(&(text.len() as u32).to_be_bytes())?;
            compressor.write_all(text.as_bytes())?;
        }
        compressor.flush()?;
        // No parent stream, priority or credential slot.
        let body = [&id.to_be_bytes()[..], &[0; 6], &std::mem::take(compressor.get_mut())].concat();
        frames.put(frame(SYN_STREAM, 0, &body));
    }
    Ok(frames)
}

/// `data` must be shorter than 16 MiB.
pub(super) fn data(stream: u32, data: &[u8]) -> Bytes {
    frame(stream, 0, data)
}

/// Ends our half of a stream.
pub(super) fn finish(stream: u32) -> Bytes {
    frame(stream, FIN, &[])
}

fn frame(kind: u32, flags: u8, body: &[u8]) -> Bytes {
    let mut frame = BytesMut::with_capacity(HEADER_BYTES + body.len());
    frame.put_u32(kind);
    frame.put_u8(flags);
    frame.put_uint(body.len() as u64, 3);
    frame.put(body);
    frame.freeze()
}

#[cfg(test)]
pub(super) fn accepted() -> Bytes {
    frame(SYN_REPLY, 0, &[0; 4])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_survive_any_fragmentation() {
        let mut random = fastrand::Rng::with_seed(1);
        let sent: Vec<_> =
            (1..50).map(|stream| (stream, Bytes::from(vec![random.u8(..); random.usize(..300)]))).collect();
        let wire: Vec<u8> = sent.iter().flat_map(|(stream, body)| data(*stream, body)).collect();
        for size in [1, 7, 8, 9, 1000] {
            let (mut buffer, mut received) = (BytesMut::new(), Vec::new());
            for fragment in wire.chunks(size) {
                buffer.put(fragment);
                while let Some(Frame::Data { stream, data }) = Frames.decode(&mut buffer).unwrap() {
                    received.push((stream, data));
                }
            }
            assert_eq!(received, sent);
        }
    }

    #[test]
    fn fuzz_spdy_frames() {
        let opening = open([(1, "stdin"), (3, "error")].into_iter()).unwrap();
        let session = [accepted(), data(3, b"output"), finish(3), frame(GO_AWAY, 0, &[0; 8])].concat();
        let read = |wire: &[u8], size| {
            let (mut buffer, mut frames) = (BytesMut::new(), Vec::new());
            for fragment in wire.chunks(size) {
                buffer.put(fragment);
                frames.extend(std::iter::from_fn(|| Frames.decode(&mut buffer).unwrap()));
            }
            assert!(buffer.capacity() < 1 << 20, "room was made for a length that was only claimed");
            (frames, buffer)
        };
        keelson_fuzz::fuzz(&[opening, session], |wire| {
            let whole = read(wire, usize::MAX);
            assert_eq!(read(wire, 3), whole);
            whole.1.is_empty()
        });
    }
}
