//! Makes and times traffic to the echo server.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream, UdpSocket};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use socket2::SockRef;

use super::echo::{PING, WORKERS};

/// A connection that needs its SYN sent again has failed.
const PATIENCE: Duration = Duration::from_millis(900);
const TRIES: u32 = 3;
/// How long a rate is measured for.
const SPELL: Duration = Duration::from_secs(1);

/// Dropping the sender ends the load.
static LOAD: Mutex<Option<(mpsc::Sender<()>, JoinHandle<f64>)>> = Mutex::new(None);

fn connect(to: SocketAddr, patience: Duration) -> io::Result<TcpStream> {
    let stream = TcpStream::connect_timeout(&to, patience)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    // Closing with a reset leaves nothing in TIME_WAIT, which would slow whatever is measured next.
    SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
    Ok(stream)
}

fn ping(mut stream: &TcpStream) -> io::Result<u16> {
    let mut port = [0; 2];
    stream.write_all(&[PING])?;
    stream.read_exact(&mut port)?;
    Ok(u16::from_be_bytes(port))
}

fn call(to: SocketAddr, patience: Duration) -> io::Result<u16> {
    ping(&connect(to, patience)?)
}

fn microseconds<T>(work: impl FnOnce() -> io::Result<T>) -> io::Result<f64> {
    let began = Instant::now();
    work().map(|_| began.elapsed().as_nanos() as f64 / 1e3)
}

pub(super) fn await_port(services: &[SocketAddr], port: u16) -> bool {
    let deadline = Instant::now() + Duration::from_secs(15);
    services.iter().all(|service| {
        while call(*service, Duration::from_millis(20)).ok() != Some(port) {
            if Instant::now() > deadline {
                return false;
            }
            thread::sleep(Duration::from_micros(300));
        }
        true
    })
}

/// Each sample is a connection with one round trip on it. One that fails is made again, from another port: conntrack
/// remembers for two minutes that the ports which were tried before a service had rules are not translated.
pub(super) fn connections(to: &[SocketAddr], count: u32) -> io::Result<Vec<f64>> {
    let sample = |to| (1..TRIES).fold(timed_call(to), |outcome, _| outcome.or_else(|_| timed_call(to)));
    (0..count).zip(to.iter().cycle()).map(|(_, to)| sample(*to)).collect()
}

fn timed_call(to: SocketAddr) -> io::Result<f64> {
    microseconds(|| call(to, PATIENCE))
}

/// A connection that fails is not counted, and costs its time.
pub(super) fn connection_rate(to: SocketAddr) -> io::Result<f64> {
    let began = Instant::now();
    let dial =
        || std::iter::repeat_with(|| call(to, PATIENCE)).take_while(|_| began.elapsed() < SPELL).flatten().count();
    let made = thread::scope(|scope| {
        let workers =
            (0..WORKERS).map(|_| thread::Builder::new().spawn_scoped(scope, dial)).collect::<io::Result<Vec<_>>>()?;
        io::Result::Ok(workers.into_iter().filter_map(|worker| worker.join().ok()).sum::<usize>())
    });
    Ok(made? as f64 / SPELL.as_secs_f64())
}

pub(super) fn requests(to: SocketAddr, count: u32) -> io::Result<Vec<f64>> {
    let stream = connect(to, PATIENCE)?;
    (0..count).map(|_| microseconds(|| ping(&stream))).collect()
}

pub(super) fn datagrams(to: SocketAddr, count: u32) -> io::Result<Vec<f64>> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    socket.connect(to)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    (0..count).map(|_| microseconds(|| socket.send(&[PING]).and_then(|_| socket.recv(&mut [0; 2])))).collect()
}

pub(super) fn throughput(to: SocketAddr) -> io::Result<f64> {
    let (mut stream, block, began, mut sent) = (connect(to, PATIENCE)?, vec![0; 128 << 10], Instant::now(), 0);
    stream.set_write_timeout(Some(PATIENCE))?;
    while began.elapsed() < SPELL {
        sent += stream.write(&block)?;
    }
    Ok(sent as f64 * 8.0 / began.elapsed().as_nanos() as f64)
}

pub(super) fn begin_load(to: SocketAddr) -> io::Result<()> {
    let (running, ended) = mpsc::channel();
    let load = thread::Builder::new().spawn(move || {
        let (mut made, mut failed) = (0u32, 0u32);
        while ended.recv_timeout(Duration::from_millis(2)) == Err(RecvTimeoutError::Timeout) {
            made += 1;
            failed += u32::from(call(to, PATIENCE).is_err());
        }
        100.0 * f64::from(failed) / f64::from(made.max(1))
    })?;
    *LOAD.lock() = Some((running, load));
    Ok(())
}

pub(super) fn end_load() -> Option<f64> {
    let (running, load) = LOAD.lock().take()?;
    drop(running);
    load.join().ok()
}
