//! Clients and servers. The test's own thread plays both ends, so nothing happens behind its back.

use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::ops::Range;
use std::os::fd::AsFd;
use std::time::Duration;

use keelson_dataplane::{Family, FrontendKey, Protocol};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use socket2::{Domain, Socket, Type};

use super::{Host, Lab};

/// Each host serves each protocol on these.
const PORTS: [u16; 2] = [8080, 8081];
/// For clients: above those that eBPF mode masquerades with, and those that tests name.
pub(super) const SOURCE_PORTS: Range<u16> = 41_000..61_000;

/// For what must come. Long, because an emulated machine is slow.
pub(crate) const PATIENCE: Duration = Duration::from_secs(10);
/// For what must not come.
pub(crate) const SILENCE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Answer {
    pub(crate) host: Host,
    pub(crate) port: u16,
    /// The client, as the server saw it.
    pub(crate) source: SocketAddr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Failure {
    Refused,
    NotDelivered,
    NotAnswered,
    /// The client was told that this is its peer.
    WrongPeer(SocketAddr),
    Other(ErrorKind),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::ConnectionRefused => Self::Refused,
            ErrorKind::WouldBlock => Self::NotAnswered,
            kind => Self::Other(kind),
        }
    }
}

pub(super) struct Server {
    host: Host,
    key: FrontendKey,
    socket: Socket,
}

pub(super) fn socket(address: SocketAddr, protocol: Protocol) -> io::Result<Socket> {
    let kind = if protocol == Protocol::Udp { Type::DGRAM } else { Type::STREAM };
    let socket = Socket::new(Domain::for_address(address), kind, Some(i32::from(protocol.number()).into()))?;
    socket.set_reuse_address(true)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.set_write_timeout(Some(PATIENCE))?;
    Ok(socket)
}

impl Lab {
    pub(crate) fn serve(&mut self, protocol: Protocol) {
        for (host, family) in Host::ALL.into_iter().flat_map(|host| Family::ALL.map(|family| (host, family))) {
            for address in PORTS.map(|port| host.at(family, port)) {
                let socket = self.on(host, || socket(address, protocol)).unwrap();
                socket.bind(&address.into()).unwrap();
                if protocol != Protocol::Udp {
                    socket.listen(16).unwrap();
                }
                self.servers.push(Server { host, key: FrontendKey::new(address, protocol), socket });
            }
        }
    }

    /// A flow from a port that the lab has not used yet. Left to itself the kernel draws one by lot, and a socket that
    /// drew an earlier one's would take that one's answers, go on with its flow, or have its port changed on the way.
    pub(crate) fn dial(&self, from: Host, to: FrontendKey) -> Flow {
        let flow = self.unbound_flow(from, to);
        let any = if to.ip.is_ipv4() { IpAddr::from(Ipv4Addr::UNSPECIFIED) } else { Ipv6Addr::UNSPECIFIED.into() };
        let port = self.source_ports.borrow_mut().next().expect("the lab has no source port left");
        flow.client.bind(&SocketAddr::new(any, port).into()).unwrap();
        flow
    }

    pub(crate) fn dial_from_port(&self, from: Host, port: u16, to: FrontendKey) -> Flow {
        let flow = self.unbound_flow(from, to);
        flow.client.bind(&from.at(to.family(), port).into()).unwrap();
        flow
    }

    fn unbound_flow(&self, from: Host, to: FrontendKey) -> Flow {
        Flow::new(self.on(from, || socket(to.address(), to.protocol)).unwrap(), to)
    }

    /// One question on a new connection, which must be answered.
    #[track_caller]
    pub(crate) fn ask(&self, from: Host, to: FrontendKey) -> Answer {
        match self.try_ask(from, to) {
            Ok(answer) => answer,
            Err(failure) => panic!("{from:?} to {to}: {failure:?}"),
        }
    }

    pub(crate) fn try_ask(&self, from: Host, to: FrontendKey) -> Result<Answer, Failure> {
        self.dial(from, to).exchange(self, 1, PATIENCE)
    }

    /// One question on a new connection, which must reach nobody.
    pub(crate) fn ask_in_vain(&self, from: Host, to: FrontendKey) -> Result<Answer, Failure> {
        self.dial(from, to).exchange(self, 1, SILENCE)
    }

    /// Waits for a server to have a visitor, or for `client` to fail.
    fn visited(&self, client: Option<&Socket>, patience: Duration) -> Result<&Server, Failure> {
        let mut waits: Vec<_> =
            self.servers.iter().map(|it| PollFd::new(it.socket.as_fd(), PollFlags::POLLIN)).collect();
        waits.extend(client.map(|client| PollFd::new(client.as_fd(), PollFlags::empty())));
        poll(&mut waits, PollTimeout::try_from(patience).unwrap()).unwrap();
        let ready = waits.iter().position(|wait| wait.any() == Some(true)).ok_or(Failure::NotDelivered)?;
        self.servers.get(ready).ok_or_else(|| client.unwrap().take_error().unwrap().unwrap().into())
    }

    /// Takes the next datagram that any server gets, and sends it back.
    pub(crate) fn echo_datagram(
        &self,
        client: Option<&Socket>,
        patience: Duration,
    ) -> Result<(Answer, Vec<u8>), Failure> {
        let server = self.visited(client, patience)?;
        let (bytes, source) = receive(&server.socket)?;
        server.socket.send_to(&bytes, &source.into())?;
        Ok((Answer { host: server.host, port: server.key.port, source }, bytes))
    }
}

pub(crate) fn receive(socket: &Socket) -> io::Result<(Vec<u8>, SocketAddr)> {
    let mut bytes = vec![0; 1 << 16];
    let (len, source) = UdpSocket::from(socket.try_clone()?).recv_from(&mut bytes)?;
    bytes.truncate(len);
    Ok((bytes, source))
}

/// A client's socket and, once it has connected, the server's.
pub(crate) struct Flow {
    pub(crate) client: Socket,
    pub(crate) to: FrontendKey,
    /// Whether a UDP socket names the address in each send.
    pub(crate) is_unconnected: bool,
    accepted: Option<(Socket, Answer)>,
}

impl Flow {
    fn new(client: Socket, to: FrontendKey) -> Self {
        Self { client, to, is_unconnected: false, accepted: None }
    }

    #[track_caller]
    pub(crate) fn ask(&mut self, lab: &Lab) -> Answer {
        self.transfer(lab, 1)
    }

    /// Sends `len` bytes there and back.
    #[track_caller]
    pub(crate) fn transfer(&mut self, lab: &Lab, len: usize) -> Answer {
        match self.exchange(lab, len, PATIENCE) {
            Ok(answer) => answer,
            Err(failure) => panic!("{len} bytes from {} to {}: {failure:?}", self.source(), self.to),
        }
    }

    /// Has the server of an open connection speak unasked.
    #[track_caller]
    pub(crate) fn push_from_server(&self) {
        if let Some((server, _)) = &self.accepted {
            assert_eq!(carry(server, &self.client, b"!").map_err(Failure::from), Ok(b"!".into()), "{}", self.to);
        }
    }

    pub(crate) fn source(&self) -> SocketAddr {
        self.client.local_addr().unwrap().as_socket().unwrap()
    }

    pub(crate) fn exchange(&mut self, lab: &Lab, len: usize, patience: Duration) -> Result<Answer, Failure> {
        let question: Vec<_> = (0..len).map(|index| (index % 251) as u8).collect();
        let (answer, echo, peer) = match self.to.protocol {
            Protocol::Udp => self.exchange_datagram(lab, &question, patience)?,
            Protocol::Tcp | Protocol::Sctp => self.exchange_on_stream(lab, &question, patience)?,
        };
        assert!(echo == question, "{} changed the bytes", self.to);
        if peer == self.to.address() { Ok(answer) } else { Err(Failure::WrongPeer(peer)) }
    }

    fn exchange_datagram(&mut self, lab: &Lab, question: &[u8], patience: Duration) -> Result<Exchange, Failure> {
        if self.is_unconnected {
            self.client.send_to(question, &self.to.address().into())?;
        } else {
            if self.client.peer_addr().is_err() {
                self.client.connect(&self.to.address().into())?;
            }
            self.client.send(question)?;
        }
        let (answer, _) = lab.echo_datagram(Some(&self.client), patience)?;
        let (echo, peer) = receive(&self.client)?;
        Ok((answer, echo, peer))
    }

    fn exchange_on_stream(&mut self, lab: &Lab, question: &[u8], patience: Duration) -> Result<Exchange, Failure> {
        if self.accepted.is_none() {
            self.client.set_nonblocking(true)?;
            match self.client.connect(&self.to.address().into()) {
                Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error.into()),
                _ => self.client.set_nonblocking(false)?,
            }
            let server = lab.visited(Some(&self.client), patience)?;
            let (socket, source) = server.socket.accept()?;
            let answer = Answer { host: server.host, port: server.key.port, source: source.as_socket().unwrap() };
            self.accepted = Some((socket, answer));
        }
        let (server, answer) = self.accepted.as_ref().unwrap();
        let echo = carry(server, &self.client, &carry(&self.client, server, question)?)?;
        Ok((*answer, echo, self.client.peer_addr()?.as_socket().unwrap()))
    }
}

/// Who answered, what came back, and who the client takes it to be from.
type Exchange = (Answer, Vec<u8>, SocketAddr);

/// Goes in pieces that fit a socket's buffer, since one thread both sends and receives.
fn carry(from: &Socket, mut to: &Socket, bytes: &[u8]) -> io::Result<Vec<u8>> {
    let mut arrived = vec![0; bytes.len()];
    for (piece, room) in bytes.chunks(16_384).zip(arrived.chunks_mut(16_384)) {
        io::Write::write_all(&mut &*from, piece)?;
        to.read_exact(room)?;
    }
    Ok(arrived)
}
