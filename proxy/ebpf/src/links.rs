//! Learning over netlink which network links need the packet programs.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use netlink_packet_core::{
    NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, NetlinkMessage, NlasIterator,
};
use netlink_packet_route::link::{LinkFlags, LinkHeader, LinkLayerType, LinkMessage};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use netlink_sys::{Socket, protocols::NETLINK_ROUTE};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Framing {
    Ethernet,
    /// Packets begin with the IP header.
    Bare,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct News {
    pub(crate) index: u32,
    /// `None` if the link is gone, or is to have no programs.
    pub(crate) framing: Option<Framing>,
}

pub(crate) fn list() -> io::Result<Vec<News>> {
    let mut request = NetlinkMessage::from(RouteNetlinkMessage::GetLink(LinkMessage::default()));
    request.header.flags = NLM_F_REQUEST | NLM_F_DUMP;
    request.finalize();
    let mut bytes = vec![0; request.buffer_len()];
    request.serialize(&mut bytes);
    let socket = Socket::new(NETLINK_ROUTE)?;
    socket.send(&bytes, 0)?;
    let mut news = Vec::new();
    while receive(&socket, &mut news)? {}
    Ok(news)
}

pub(crate) struct Subscription(Socket);

impl Subscription {
    pub(crate) fn new() -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket.bind_auto()?;
        socket.add_membership(libc::RTNLGRP_LINK)?;
        socket.set_non_blocking(true)?;
        Ok(Self(socket))
    }

    /// Takes all that has come. After an error some may be missing.
    pub(crate) fn take(&self) -> io::Result<Vec<News>> {
        let mut news = Vec::new();
        loop {
            match receive(&self.0, &mut news) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(news),
                result => result?,
            };
        }
    }
}

impl AsFd for Subscription {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Reads one datagram. Returns false at the end of a list.
fn receive(socket: &Socket, news: &mut Vec<News>) -> io::Result<bool> {
    let (datagram, _) = socket.recv_from_full()?;
    let mut rest = datagram.as_slice();
    while !rest.is_empty() {
        let message = NetlinkBuffer::new_checked(rest).map_err(io::Error::other)?;
        match message.message_type() {
            NLMSG_DONE => return Ok(false),
            NLMSG_ERROR => return Err(io::Error::other("the kernel refused the request")),
            kind => news.extend(read_link(kind == libc::RTM_NEWLINK, message.payload())),
        }
        rest = rest.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
    }
    Ok(true)
}

/// Reads only what it needs, so that an attribute from a newer kernel cannot hide a link.
fn read_link(exists: bool, payload: &[u8]) -> Option<News> {
    // A bridge reports on its ports in a family of its own.
    let header = LinkHeader::parse(payload).ok().filter(|header| header.interface_family == AddressFamily::Unspec)?;
    let attributes = payload.get(size_of::<libc::ifinfomsg>()..)?;
    let kind = attribute(attributes, libc::IFLA_LINKINFO).and_then(|info| attribute(info, libc::IFLA_INFO_KIND));
    // A packet must meet the programs once. A bond sees all that its ports do; a bridge does not see what it switches.
    let is_doubled = kind == Some(b"bridge\0") || header.flags.contains(LinkFlags::Port);
    let framing = match header.link_layer_type {
        LinkLayerType::Ether | LinkLayerType::Loopback => Some(Framing::Ethernet),
        LinkLayerType::None | LinkLayerType::Tunnel | LinkLayerType::Tunnel6 | LinkLayerType::Sit => {
            Some(Framing::Bare)
        }
        LinkLayerType::Ppp | LinkLayerType::Rawip => Some(Framing::Bare),
        _ => None,
    };
    Some(News { index: header.index, framing: framing.filter(|_| exists && !is_doubled) })
}

fn attribute(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    let found = NlasIterator::new(attributes).map_while(Result::ok).find(|attribute| attribute.kind() == kind)?;
    let len = found.length().into();
    found.into_inner().get(4..len)
}
