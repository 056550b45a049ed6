//! The TCP connections that the node and its pods have open, as `/proc` shows them.

use std::collections::HashSet;
use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use keelson_dataplane::Protocol;
use procfs::net::{TcpNetEntries, TcpState};
use procfs::{FromReadSI, current_system_info};

use crate::conntrack::Connection;

/// Those of this thread's network namespace, and of each one in which a process can be seen. What cannot be read, such
/// as a process that has just ended, is passed over.
pub(crate) fn open_connections() -> impl Iterator<Item = Connection> {
    let processes = procfs::process::all_processes().into_iter().flatten().flatten();
    let folders = processes.map(|process| PathBuf::from(format!("/proc/{}", process.pid)));
    let mut namespaces = HashSet::new();
    let is_new =
        move |folder: &PathBuf| fs::metadata(folder.join("ns/net")).is_ok_and(|it| namespaces.insert(it.ino()));
    let tables = |folder: PathBuf| ["net/tcp", "net/tcp6"].map(|table| folder.join(table));
    ["/proc/thread-self".into()].into_iter().chain(folders).filter(is_new).flat_map(tables).flat_map(|path| read(&path))
}

fn read(table: &Path) -> Vec<Connection> {
    let sockets = TcpNetEntries::from_file(table, current_system_info()).map(|table| table.0).unwrap_or_default();
    let is_open = |state: &TcpState| matches!(state, TcpState::Established | TcpState::CloseWait | TcpState::FinWait2);
    let on_the_wire = |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), address.port());
    let open = sockets.into_iter().filter(|socket| is_open(&socket.state));
    open.map(|socket| Connection {
        protocol: Protocol::Tcp,
        source: on_the_wire(socket.local_address),
        destination: on_the_wire(socket.remote_address),
    })
    .collect()
}
