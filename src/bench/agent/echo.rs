//! The server that benchmark traffic goes to. It answers each [`PING`] with its port, and swallows any other stream.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket};
use std::thread;

use super::pinning::on_shared_core;

pub(super) const PING: u8 = b'?';
/// Sent first, it has the rest of the conversation held on the shared core, as all datagrams are.
pub(super) const PIN: u8 = b'!';
/// One for each of the client's threads, so that no connection waits for another.
pub(super) const WORKERS: usize = 2;

pub(super) fn start(port: u16) -> io::Result<()> {
    let (listener, socket) =
        (TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))?, UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port))?);
    for _ in 0..WORKERS {
        let listener = listener.try_clone()?;
        // A client that goes away is the normal end of a conversation.
        thread::Builder::new()
            .spawn(move || listener.incoming().flatten().for_each(|stream| drop(converse(stream, port))))?;
    }
    let answer = move || socket.recv_from(&mut [0]).and_then(|(_, client)| socket.send_to(&port.to_be_bytes(), client));
    thread::Builder::new().spawn(move || {
        on_shared_core::<()>(|| {
            loop {
                drop(answer());
            }
        })
    })?;
    Ok(())
}

fn converse(stream: TcpStream, port: u16) -> io::Result<()> {
    match answer_pings(&stream, port)? {
        None => Ok(()),
        Some(PIN) => on_shared_core(|| answer_pings(&stream, port)).map(drop),
        Some(_) => io::copy(&mut io::BufReader::with_capacity(128 << 10, stream), &mut io::sink()).map(drop),
    }
}

/// Returns the first other byte, if the stream has one.
fn answer_pings(mut stream: &TcpStream, port: u16) -> io::Result<Option<u8>> {
    let mut byte = [0];
    while stream.read(&mut byte)? == 1 {
        if byte != [PING] {
            return Ok(Some(byte[0]));
        }
        stream.write_all(&port.to_be_bytes())?;
    }
    Ok(None)
}
