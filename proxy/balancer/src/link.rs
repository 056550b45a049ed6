//! The link that the nodes share, through packet sockets.

use std::io::{self, Read};
use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::AsRawFd;

use anyhow::Context;
use nix::ifaddrs::getifaddrs;
use nix::sys::socket::{LinkAddr, SockaddrStorage, bind};
use socket2::{Domain, Protocol, SockFilter, Socket, Type};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::frames::{self, ADVERTISEMENT, ICMPV6, Mac, Message, SOLICITATION};

/// All that is read of a frame.
const HEAD: usize = 128;

const LOAD_BYTE: u16 = 0x30;
const JUMP_IF_EQUAL: u16 = 0x15;
const RETURN: u16 = 0x06;
const EVERYTHING: &[SockFilter] = &[SockFilter::new(RETURN, 0, 0, HEAD as u32)];
/// Keeps the link's other IPv6 traffic in the kernel.
const NEIGHBOUR_DISCOVERY: &[SockFilter] = &[
    SockFilter::new(LOAD_BYTE, 0, 0, 20),
    SockFilter::new(JUMP_IF_EQUAL, 0, 4, ICMPV6 as u32),
    SockFilter::new(LOAD_BYTE, 0, 0, 54),
    SockFilter::new(JUMP_IF_EQUAL, 1, 0, SOLICITATION as u32),
    SockFilter::new(JUMP_IF_EQUAL, 0, 1, ADVERTISEMENT as u32),
    SockFilter::new(RETURN, 0, 0, HEAD as u32),
    SockFilter::new(RETURN, 0, 0, 0),
];

pub(crate) struct Link {
    pub(crate) name: String,
    pub(crate) mac: Mac,
    index: u32,
    arp: AsyncFd<Socket>,
    ndp: AsyncFd<Socket>,
}

/// A multicast group is left when this is dropped.
pub(crate) struct Membership {
    _socket: Socket,
}

impl Link {
    /// Opens the interface that has `address`.
    pub(crate) fn holding(address: IpAddr) -> anyhow::Result<Self> {
        let entries: Vec<_> = getifaddrs().context("cannot list the interfaces")?.collect();
        let holder = entries.iter().find(|entry| entry.address.as_ref().and_then(ip_of) == Some(address));
        let label = &holder.with_context(|| format!("no interface has the node's address {address}"))?.interface_name;
        // An address may be listed under an alias, such as `eth0:1`.
        let name = label.split(':').next().unwrap_or(label);
        let mut own = entries.iter().filter(|entry| entry.interface_name == name);
        let found = own.find_map(|entry| entry.address.as_ref()?.as_link_addr().filter(|it| it.halen() == 6));
        let (link, mac) =
            found.and_then(|it| Some((it, it.addr()?))).with_context(|| format!("{name} is not Ethernet"))?;
        let listen = |protocol, filter| {
            open(link, protocol, filter).with_context(|| format!("cannot open a packet socket on {name}"))
        };
        let (arp, ndp) = (listen(frames::ARP, EVERYTHING)?, listen(frames::IPV6, NEIGHBOUR_DISCOVERY)?);
        Ok(Self { name: name.into(), mac, index: link.ifindex().try_into()?, arp, ndp })
    }

    /// Fails when the interface goes down.
    pub(crate) async fn receive(&self) -> io::Result<Option<Message>> {
        tokio::select! {
            message = receive(&self.arp) => message,
            message = receive(&self.ndp) => message,
        }
    }

    /// A frame that cannot be sent is as one that was lost: its asker asks again.
    pub(crate) fn claim(&self, address: IpAddr, asker: Option<(Mac, IpAddr)>) {
        let socket = if address.is_ipv4() { &self.arp } else { &self.ndp };
        if let Err(error) = socket.get_ref().send(&frames::claim(address, self.mac, asker)) {
            tracing::debug!("cannot answer for {address} on {}: {error}", self.name);
        }
    }

    /// Makes the interface, and switches that snoop, pass on the questions about `address`.
    pub(crate) fn subscribe(&self, address: Ipv6Addr) -> io::Result<Membership> {
        let socket = Socket::new(Domain::IPV6, Type::DGRAM, None)?;
        socket.join_multicast_v6(&frames::solicited_group(address), self.index)?;
        Ok(Membership { _socket: socket })
    }
}

fn ip_of(address: &SockaddrStorage) -> Option<IpAddr> {
    let v4 = address.as_sockaddr_in().map(|it| it.ip().into());
    v4.or_else(|| address.as_sockaddr_in6().map(|it| it.ip().into()))
}

fn open(link: &LinkAddr, protocol: u16, filter: &[SockFilter]) -> io::Result<AsyncFd<Socket>> {
    let protocol = Protocol::from(i32::from(protocol.to_be()));
    let socket = Socket::new(Domain::PACKET, Type::RAW.nonblocking(), Some(protocol))?;
    socket.attach_filter(filter)?;
    // An interface's own address names no protocol, so the socket keeps the one that it has.
    bind(socket.as_raw_fd(), link)?;
    #[expect(unsafe_code)]
    // SAFETY: the socket owns its descriptor, and closes it only when the `AsyncFd` drops it.
    let registered = unsafe { AsyncFd::register(socket) };
    Ok(registered?)
}

async fn receive(socket: &AsyncFd<Socket>) -> io::Result<Option<Message>> {
    let mut frame = [0; HEAD];
    let length = socket.async_io(Interest::READABLE | Interest::ERROR, |mut socket| socket.read(&mut frame)).await?;
    Ok(frame.get(..length).and_then(frames::parse))
}
