//! Asks other resolvers about names outside the cluster.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use hickory_proto::op::{Edns, Message, Query, ResponseCode};
use tokio::net::{TcpStream, UdpSocket};
use tokio::sync::Semaphore;
use tracing::debug;

use crate::answer::LARGEST_DATAGRAM;
use crate::server::{read_framed, write_framed};

const PATIENCE: Duration = Duration::from_secs(2);
/// Past this many open questions a further one fails at once, which also ends a forwarding loop.
const MOST_IN_FLIGHT: usize = 512;

pub(crate) struct Forwarder {
    resolvers: Vec<SocketAddr>,
    in_flight: Semaphore,
}

impl Forwarder {
    pub(crate) fn new(resolvers: Vec<SocketAddr>) -> Self {
        Self { resolvers, in_flight: Semaphore::new(MOST_IN_FLIGHT) }
    }

    /// Completes `reply` with what the first resolver that answers says to `question`.
    pub(crate) async fn complete(&self, question: Query, mut reply: Message) -> Message {
        match self.ask(question).await {
            Some(answer) => {
                reply.metadata.response_code = answer.metadata.response_code;
                reply.answers.extend(answer.answers);
                reply.authorities = answer.authorities;
                reply.additionals = answer.additionals;
            }
            // An alias is an answer in itself, which the client may be able to follow.
            None if !reply.answers.is_empty() => {}
            None if self.resolvers.is_empty() => reply.metadata.response_code = ResponseCode::Refused,
            None => reply.metadata.response_code = ResponseCode::ServFail,
        }
        reply
    }

    async fn ask(&self, question: Query) -> Option<Message> {
        let _permit = self.in_flight.try_acquire().ok()?;
        let (mut request, mut edns) = (Message::query(), Edns::new());
        edns.set_max_payload(LARGEST_DATAGRAM);
        request.add_query(question).set_edns(edns).metadata.recursion_desired = true;
        for &resolver in &self.resolvers {
            match tokio::time::timeout(PATIENCE, exchange(resolver, &request)).await {
                Ok(Ok(answer)) => return Some(answer),
                Ok(Err(error)) => debug!(%resolver, "cannot forward: {error}"),
                Err(_) => debug!(%resolver, "no answer in time"),
            }
        }
        None
    }
}

async fn exchange(resolver: SocketAddr, request: &Message) -> io::Result<Message> {
    let bytes = request.to_vec().map_err(io::Error::other)?;
    let answer_in = |bytes: &[u8]| {
        let message = Message::from_vec(bytes).ok()?;
        (message.metadata.id == request.metadata.id && message.queries == request.queries).then_some(message)
    };
    // A fresh socket gives each question a source port of its own, which makes forged answers hard to aim.
    let any: IpAddr = if resolver.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(resolver).await?;
    socket.send(&bytes).await?;
    let mut buffer = Vec::with_capacity(4096);
    let answer = loop {
        buffer.clear();
        socket.recv_buf(&mut buffer).await?;
        if let Some(answer) = answer_in(&buffer) {
            break answer;
        }
    };
    if !answer.metadata.truncation {
        return Ok(answer);
    }
    let mut stream = TcpStream::connect(resolver).await?;
    write_framed(&mut stream, &bytes).await?;
    answer_in(&read_framed(&mut stream).await?).ok_or_else(|| io::Error::other("the answer is to another question"))
}
