//! The server that benchmark traffic goes to. It answers each [`ping`] with its port, and swallows any other stream.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket};
use std::thread;

use super::pinning::{Core, Seat, on_shared_core};

/// One for each of the client's threads, so that no connection waits for another.
pub(super) const WORKERS: usize = 2;

/// The byte that asks for an answer from that core. A worker stays there, so it meets the next connection there too.
/// Datagrams are always answered from the shared one.
pub(super) fn ping(from: Core) -> u8 {
    match from {
        Core::Any => b'?',
        Core::Shared => b'!',
    }
}

pub(super) fn start(port: u16) -> io::Result<()> {
    let (listener, socket) =
        (TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))?, UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port))?);
    for _ in 0..WORKERS {
        let (listener, mut seat) = (listener.try_clone()?, Seat::new()?);
        // A client that goes away is the normal end of a conversation.
        thread::Builder::new()
            .spawn(move || listener.incoming().flatten().for_each(|stream| drop(converse(stream, port, &mut seat))))?;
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

fn converse(mut stream: TcpStream, port: u16, seat: &mut Seat) -> io::Result<()> {
    let mut byte = [0];
    while stream.read(&mut byte)? == 1 {
        let asked = [Core::Any, Core::Shared].into_iter().find(|core| byte == [ping(*core)]);
        seat.move_to(asked.unwrap_or(Core::Any))?;
        if asked.is_none() {
            return io::copy(&mut io::BufReader::with_capacity(128 << 10, stream), &mut io::sink()).map(drop);
        }
        stream.write_all(&port.to_be_bytes())?;
    }
    Ok(())
}
