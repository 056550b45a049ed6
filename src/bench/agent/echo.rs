//! The server that benchmark traffic goes to. It answers each [`PING`] with its port, and swallows any other stream.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket};
use std::thread;

pub(super) const PING: u8 = b'?';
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
    thread::Builder::new().spawn(move || {
        loop {
            drop(socket.recv_from(&mut [0]).and_then(|(_, client)| socket.send_to(&port.to_be_bytes(), client)));
        }
    })?;
    Ok(())
}

fn converse(mut stream: TcpStream, port: u16) -> io::Result<()> {
    let mut byte = [0];
    while stream.read(&mut byte)? == 1 && byte == [PING] {
        stream.write_all(&port.to_be_bytes())?;
    }
    if byte != [PING] {
        io::copy(&mut io::BufReader::with_capacity(128 << 10, stream), &mut io::sink())?;
    }
    Ok(())
}
