//! Netlink: messages, attributes and a blocking socket.

use std::io;
use std::net::IpAddr;

use keelson_dataplane::Family;
use nix::sys::socket::{setsockopt, sockopt};

pub(crate) const ACK: u16 = libc::NLM_F_ACK as u16;
pub(crate) const DUMP: u16 = libc::NLM_F_DUMP as u16;
const REQUEST: u16 = libc::NLM_F_REQUEST as u16;
const NESTED: u16 = libc::NLA_F_NESTED as u16;
const HEADER_LENGTH: usize = 16;
/// The kernel never sends more than 32 KiB at once.
const RECEIVE_BUFFER: usize = 64 * 1024;
/// A datagram up to this size fits the default send buffer.
const SMALL_SEND: usize = 64 * 1024;

pub(crate) fn family_number(family: Family) -> u8 {
    match family {
        Family::V4 => libc::NFPROTO_IPV4 as u8,
        Family::V6 => libc::NFPROTO_IPV6 as u8,
    }
}

pub(crate) fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

pub(crate) fn ip_from(octets: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(octets).map(IpAddr::from).or_else(|_| <[u8; 16]>::try_from(octets).map(IpAddr::from)).ok()
}

/// Builds the messages of one datagram.
#[derive(Default)]
pub(crate) struct Writer(Vec<u8>);

impl Writer {
    /// A netfilter message. `kind` holds the subsystem in its high byte.
    pub(crate) fn message(&mut self, kind: u16, flags: u16, family: u8, attributes: impl FnOnce(&mut Self)) {
        // The last field is read on a batch's brackets only, and nftables is the one subsystem with batches.
        let header = [family, 0, 0, if kind >> 8 == 0 { libc::NFNL_SUBSYS_NFTABLES as u8 } else { 0 }];
        self.with_header(kind, flags, &header, attributes);
    }

    pub(crate) fn with_header(&mut self, kind: u16, flags: u16, header: &[u8], attributes: impl FnOnce(&mut Self)) {
        let start = self.0.len();
        self.0.extend([0; 4]);
        self.0.extend(kind.to_ne_bytes());
        self.0.extend((flags | REQUEST).to_ne_bytes());
        self.0.extend([0; 8]);
        self.0.extend_from_slice(header);
        attributes(self);
        let length = (self.0.len() - start) as u32;
        self.0[start..start + 4].copy_from_slice(&length.to_ne_bytes());
    }

    pub(crate) fn bytes(&mut self, kind: u16, value: &[u8]) -> &mut Self {
        self.attribute(kind, |writer| writer.0.extend_from_slice(value))
    }

    pub(crate) fn u32(&mut self, kind: u16, value: u32) -> &mut Self {
        self.bytes(kind, &value.to_be_bytes())
    }

    pub(crate) fn text(&mut self, kind: u16, value: &str) -> &mut Self {
        self.attribute(kind, |writer| writer.0.extend(value.bytes().chain([0])))
    }

    /// The contents must stay under 64 KiB.
    pub(crate) fn nest(&mut self, kind: u16, contents: impl FnOnce(&mut Self) -> &mut Self) -> &mut Self {
        self.attribute(kind | NESTED, |writer| {
            contents(writer);
        })
    }

    fn attribute(&mut self, kind: u16, value: impl FnOnce(&mut Self)) -> &mut Self {
        let start = self.0.len();
        self.0.extend_from_slice(&[0; 2]);
        self.0.extend_from_slice(&kind.to_ne_bytes());
        value(self);
        let length = (self.0.len() - start) as u16;
        self.0[start..start + 2].copy_from_slice(&length.to_ne_bytes());
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }
}

/// A run of attributes, or one attribute's value.
#[derive(Clone, Copy)]
pub(crate) struct Attributes<'a>(pub(crate) &'a [u8]);

impl<'a> Attributes<'a> {
    pub(crate) fn iter(self) -> impl Iterator<Item = (u16, Self)> {
        let mut rest = self.0;
        std::iter::from_fn(move || {
            let [a, b, c, d] = *rest.first_chunk()?;
            let length = usize::from(u16::from_ne_bytes([a, b]));
            let value = rest.get(4..length)?;
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            Some((u16::from_ne_bytes([c, d]) & libc::NLA_TYPE_MASK as u16, Self(value)))
        })
    }

    pub(crate) fn get(self, kind: u16) -> Option<Self> {
        self.iter().find(|(found, _)| *found == kind).map(|(_, value)| value)
    }

    pub(crate) fn array<const N: usize>(self, kind: u16) -> Option<[u8; N]> {
        self.get(kind)?.0.try_into().ok()
    }

    pub(crate) fn text(self, kind: u16) -> Option<&'a str> {
        Some(std::ffi::CStr::from_bytes_until_nul(self.get(kind)?.0).ok()?.to_str().unwrap_or_default())
    }
}

/// Opened on first use, and kept: closing it waits for the kernel to finish releasing what it replaced.
pub(crate) struct Socket {
    protocol: isize,
    open: Option<netlink_sys::Socket>,
    buffer: Vec<u8>,
}

impl Socket {
    pub(crate) fn new(protocol: isize) -> Self {
        Self { protocol, open: None, buffer: Vec::new() }
    }

    pub(crate) fn netfilter() -> Self {
        Self::new(netlink_sys::protocols::NETLINK_NETFILTER)
    }

    /// Sends the messages and passes to `each` the attributes that follow each answer's four-byte header.
    pub(crate) fn exchange(&mut self, request: &Writer, each: &mut dyn FnMut(Attributes)) -> io::Result<()> {
        let socket = match self.open.take() {
            Some(socket) => socket,
            None => open(self.protocol)?,
        };
        if request.0.len() > SMALL_SEND {
            setsockopt(&socket, sockopt::SndBufForce, &request.0.len())?;
        }
        socket.send(&request.0, 0)?;
        // The kernel answers within `send`, and refills a dump within `recv`, so an empty queue is the end.
        let mut outcome = Ok(());
        self.buffer.reserve(RECEIVE_BUFFER);
        loop {
            self.buffer.clear();
            match socket.recv(&mut self.buffer, libc::MSG_DONTWAIT) {
                Ok(_) => outcome = outcome.and_then(|()| read_messages(&self.buffer, each)),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        self.open = Some(socket);
        outcome
    }
}

fn open(protocol: isize) -> io::Result<netlink_sys::Socket> {
    let mut socket = netlink_sys::Socket::new(protocol)?;
    socket.bind_auto()?;
    socket.set_cap_ack(true)?;
    Ok(socket)
}

fn read_messages(mut datagram: &[u8], each: &mut dyn FnMut(Attributes)) -> io::Result<()> {
    while let Some(&[a, b, c, d, e, f, g, h]) = datagram.first_chunk() {
        let length = u32::from_ne_bytes([a, b, c, d]) as usize;
        let body = datagram.get(HEADER_LENGTH..length).and_then(<[u8]>::split_first_chunk);
        let (&first_word, attributes) = body.ok_or(io::ErrorKind::InvalidData)?;
        if i32::from(u16::from_ne_bytes([g, h])) & libc::NLM_F_DUMP_INTR != 0 {
            return Err(io::ErrorKind::Interrupted.into());
        }
        match (i32::from(u16::from_ne_bytes([e, f])), i32::from_ne_bytes(first_word)) {
            (libc::NLMSG_ERROR | libc::NLMSG_DONE, 0..) => {}
            (libc::NLMSG_ERROR | libc::NLMSG_DONE, code) => return Err(io::Error::from_raw_os_error(-code)),
            _ => each(Attributes(attributes)),
        }
        datagram = datagram.get(length.next_multiple_of(4)..).unwrap_or_default();
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attributes_come_back_as_written() {
        let mut writer = Writer::default();
        writer.text(1, "odd").nest(2, |inner| inner.bytes(1, &[7]).u32(2, 9));
        let attributes = Attributes(&writer.0);
        assert_eq!(attributes.text(1), Some("odd"));
        assert_eq!(attributes.get(2).unwrap().array(2), Some(9u32.to_be_bytes()));
        assert!(attributes.get(3).is_none());
    }

    #[test]
    fn a_truncated_message_is_an_error() {
        let mut writer = Writer::default();
        writer.message(0x0a00, 0, 2, |message| _ = message.text(1, "table"));
        for length in 8..writer.0.len() {
            assert!(read_messages(&writer.0[..length], &mut |_| {}).is_err(), "{length}");
        }
    }
}
