//! Carries queries and replies over UDP and TCP.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hickory_proto::op::{Message, MessageType};
use parking_lot::RwLock;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tracing::warn;

use crate::answer::{self, Decision, LARGEST_DATAGRAM};
use crate::forward::Forwarder;
use crate::zone::Zone;

const IDLE_LIMIT: Duration = Duration::from_secs(10);
const MOST_CONNECTIONS: usize = 256;

pub(crate) struct Server {
    pub(crate) udp: UdpSocket,
    pub(crate) tcp: TcpListener,
    zone: Arc<RwLock<Zone>>,
    forwarder: Forwarder,
}

#[derive(Clone, Copy)]
enum Transport {
    Udp,
    Tcp,
}

impl Server {
    pub(crate) async fn bind(
        address: SocketAddr,
        zone: Arc<RwLock<Zone>>,
        resolvers: Vec<SocketAddr>,
    ) -> io::Result<Self> {
        let tcp = TcpListener::bind(address).await?;
        let udp = UdpSocket::bind(tcp.local_addr()?).await?;
        Ok(Self { udp, tcp, zone, forwarder: Forwarder::new(resolvers) })
    }

    pub(crate) async fn serve(self) {
        let server = Arc::new(self);
        tokio::join!(server.clone().serve_udp(), server.serve_tcp());
    }

    async fn serve_udp(self: Arc<Self>) {
        let mut buffer = [0; LARGEST_DATAGRAM as usize];
        loop {
            // An error here concerns one datagram, as when an earlier reply bounced.
            let Ok((length, client)) = self.udp.recv_from(&mut buffer).await else { continue };
            let (server, query) = (self.clone(), buffer[..length].to_vec());
            tokio::spawn(async move {
                let reply = server.respond(&query, Transport::Udp).await?;
                server.udp.send_to(&reply, client).await.ok()
            });
        }
    }

    async fn serve_tcp(self: Arc<Self>) {
        let connections = Arc::new(Semaphore::new(MOST_CONNECTIONS));
        loop {
            match self.tcp.accept().await {
                Ok((stream, _)) => {
                    let Ok(permit) = connections.clone().try_acquire_owned() else { continue };
                    let server = self.clone();
                    tokio::spawn(async move { (server.converse(stream).await, permit) });
                }
                Err(error) => {
                    warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }

    async fn converse(&self, mut stream: TcpStream) -> io::Result<()> {
        while let Some(reply) =
            self.respond(&timeout(IDLE_LIMIT, read_framed(&mut stream)).await??, Transport::Tcp).await
        {
            timeout(IDLE_LIMIT, write_framed(&mut stream, &reply)).await??;
        }
        Ok(())
    }

    /// What is no query gets no reply, or two servers could be set to answer each other for ever.
    async fn respond(&self, bytes: &[u8], transport: Transport) -> Option<Vec<u8>> {
        let request = Message::from_vec(bytes).ok().filter(|m| m.metadata.message_type == MessageType::Query)?;
        let decision = answer::decide(&self.zone.read(), &request);
        let reply = match decision {
            Decision::Reply(mut reply) => {
                // Clients take the first address, so the order spreads them over a headless service.
                let aliases = reply.answers.iter().take_while(|record| record.record_type().is_cname()).count();
                fastrand::shuffle(&mut reply.answers[aliases..]);
                reply
            }
            Decision::Ask(question, reply) => Box::pin(self.forwarder.complete(question, reply)).await,
        };
        let limit = match transport {
            Transport::Udp => request.max_payload().min(LARGEST_DATAGRAM),
            Transport::Tcp => u16::MAX,
        };
        answer::encode(reply, limit.into())
    }
}

pub(crate) async fn read_framed(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

pub(crate) async fn write_framed(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    let length = u16::try_from(message.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), message].concat()).await
}
