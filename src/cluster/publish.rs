//! Makes the Ingress controller and node ports reachable on the machine's loopback.
//!
//! The publisher runs on the host `outside`, and so calls as any client would, but listens in the machine's network.

use std::fs::File;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures::StreamExt;
use futures::future::{join_all, ready};
use futures::stream::FuturesUnordered;
use serde::{Deserialize, Serialize};
use tokio::io::copy_bidirectional;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::layout::Layout;
use super::relay;
use super::spec::Spec;
use super::topology::Family;

/// What `--publish` means without a value.
pub(super) const INGRESS: &str = "8080:80,8443:443";
/// A node with no endpoint of a Service whose policy is Local does not refuse: it stays silent.
const HEAD_START: Duration = Duration::from_millis(100);
/// Long enough to repeat a SYN that a busy server has dropped.
const DIAL_PATIENCE: Duration = Duration::from_secs(10);

/// A port of the machine's loopback, and the port of the cluster that it leads to.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Published {
    pub(super) machine: u16,
    pub(super) cluster: u16,
}

impl FromStr for Published {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (machine, cluster) = text.split_once(':').unwrap_or((text, text));
        let [machine, cluster] = [machine, cluster].map(|port| port.parse().ok().filter(|port| *port != 0));
        let ports = machine.zip(cluster).ok_or("write a TCP port as PORT or LOCAL:PORT, such as 30080 or 8080:80")?;
        Ok(Self { machine: ports.0, cluster: ports.1 })
    }
}

impl Published {
    /// Where to try, in order.
    fn destinations(self, spec: &Spec) -> Arc<[SocketAddr]> {
        let hosts = if matches!(self.cluster, 80 | 443) { vec![spec.hub()] } else { spec.node_hosts().collect() };
        hosts.into_iter().map(|host| SocketAddr::new(host.ip(Family::V4), self.cluster)).collect()
    }
}

/// Fails unless all the ports can be had at once.
pub(super) fn available(ports: &[Published]) -> anyhow::Result<Vec<Published>> {
    let probe = |port: &Published| {
        let bound = TcpListener::bind((Ipv4Addr::LOCALHOST, port.machine));
        let remedy = format!("free it, or choose another with --publish LOCAL:{}", port.cluster);
        bound.with_context(|| format!("cannot use port {} of 127.0.0.1 ({remedy})", port.machine))
    };
    ports.iter().map(probe).collect::<anyhow::Result<Vec<_>>>().map(|_| ports.to_vec())
}

/// Standard input is the machine's network namespace.
pub(super) async fn run(layout: &Layout) -> anyhow::Result<()> {
    let (machine, spec) = (File::from(std::io::stdin().as_fd().try_clone_to_owned()?), Spec::load(layout)?);
    let mut servers = Vec::new();
    for port in &spec.published {
        let destinations = port.destinations(&spec);
        let listener = relay::listen(&machine, port.machine)?;
        servers.push(relay::serve(listener, move |client| forward(client, destinations.clone())));
    }
    join_all(servers).await;
    Ok(())
}

async fn forward(mut client: TcpStream, destinations: Arc<[SocketAddr]>) -> anyhow::Result<()> {
    let mut server = dial(&destinations).await.with_context(|| format!("nothing answers at {destinations:?}"))?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    // Either side may hang up as it likes.
    copy_bidirectional(&mut client, &mut server).await.ok();
    Ok(())
}

/// The first connection that is made. An attempt goes on while the later ones begin.
async fn dial(destinations: &[SocketAddr]) -> Option<TcpStream> {
    let mut attempts = FuturesUnordered::new();
    for destination in destinations {
        attempts.push(TcpStream::connect(*destination));
        if let Ok(Some(Ok(server))) = timeout(HEAD_START, attempts.next()).await {
            return Some(server);
        }
    }
    let mut made = attempts.filter_map(|attempt| ready(attempt.ok()));
    timeout(DIAL_PATIENCE, made.next()).await.ok()?
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpSocket;

    use super::*;

    #[tokio::test]
    async fn a_busy_server_is_waited_for_and_holds_up_no_other() {
        let sockets = [(); 3].map(|()| TcpSocket::new_v4().unwrap());
        let [busy, idle, refusing] = sockets
            .each_ref()
            .map(|socket| socket.bind((Ipv4Addr::LOCALHOST, 0).into()).and_then(|()| socket.local_addr()).unwrap());
        let [first, second, _unheard] = sockets;
        let (full, _listener) = (first.listen(0).unwrap(), second.listen(8).unwrap());
        let _queued = TcpStream::connect(busy).await.unwrap();
        let reached = async |destinations: &[SocketAddr]| dial(destinations).await.map(|it| it.peer_addr().unwrap());
        assert_eq!(reached(&[refusing]).await, None);
        assert_eq!(reached(&[busy, refusing, idle]).await, Some(idle));
        let (destinations, make_room) = ([busy, refusing], async {
            tokio::time::sleep(2 * HEAD_START).await;
            full.accept().await.unwrap()
        });
        assert_eq!(tokio::join!(reached(&destinations), make_room).0, Some(busy));
    }

    #[test]
    fn a_port_is_its_own_local_port_unless_another_is_given() {
        for (text, expected) in [
            ("30080", Some((30080, 30080))),
            ("8080:80", Some((8080, 80))),
            ("0:80", None),
            ("53/udp", None),
            ("1:2:3", None),
        ] {
            assert_eq!(text.parse::<Published>().ok().map(|it| (it.machine, it.cluster)), expected, "{text}");
        }
    }
}
