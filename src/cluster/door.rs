//! The way from the machine's loopback to any of several API servers, for kubectl and other clients that know only one.
//!
//! It carries bytes and ends no TLS. It runs on the gateway, so it loses a control plane exactly when the nodes do.

use std::fs::File;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::bail;
use parking_lot::Mutex;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::layout::Layout;
use super::relay;
use super::spec::Spec;

const DIAL_PATIENCE: Duration = Duration::from_millis(500);
const KEEPALIVE: Duration = Duration::from_secs(1);
/// A server that acknowledges nothing for this long is gone, and its clients are told so that they connect again.
const SILENCE_LIMIT: Duration = Duration::from_secs(4);

/// Standard input is the machine's network namespace.
pub(super) async fn run(layout: &Layout) -> anyhow::Result<()> {
    let (spec, machine) = (Spec::load(layout)?, File::from(std::io::stdin().as_fd().try_clone_to_owned()?));
    let servers = Arc::new(Mutex::new(spec.api_servers().collect()));
    match relay::serve(relay::listen(&machine, spec.api_port)?, move |client| admit(client, Arc::clone(&servers))).await {}
}

async fn admit(mut client: TcpStream, servers: Arc<Mutex<Vec<SocketAddr>>>) -> anyhow::Result<()> {
    let mut server = dial(&servers).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    SockRef::from(&server).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE).with_interval(KEEPALIVE))?;
    SockRef::from(&server).set_tcp_user_timeout(Some(SILENCE_LIMIT))?;
    // Clients hang up in every way, and none of them is worth a line in the log.
    let _ = tokio::io::copy_bidirectional(&mut client, &mut server).await;
    Ok(())
}

/// A server that fails goes to the back, so that only one client waits for it.
async fn dial(servers: &Mutex<Vec<SocketAddr>>) -> anyhow::Result<TcpStream> {
    let order = servers.lock().clone();
    for address in order {
        match timeout(DIAL_PATIENCE, TcpStream::connect(address)).await {
            Ok(Ok(server)) => return Ok(server),
            _ => servers.lock().sort_by_key(|other| *other == address),
        }
    }
    bail!("no API server accepts connections")
}
