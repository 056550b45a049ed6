//! Makes and times traffic to the echo server.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use socket2::{Domain, SockRef, Socket, Type};

use super::echo::{self, WORKERS};
use super::pinning::{Core, on_shared_core};

/// A connection that needs its SYN sent again has failed.
const PATIENCE: Duration = Duration::from_millis(900);
/// For an exchange whose failure would end the whole measurement.
const LONG_PATIENCE: Duration = Duration::from_secs(10);
/// How long a rate or a round trip is measured for.
const SPELL: Duration = Duration::from_secs(1);

/// Conntrack remembers for two minutes that a port which was tried before a service had rules is not translated. So polls
/// take their ports in turn, from below those that the kernel gives to the connections that are timed.
const POLL_PORTS: Range<u16> = 1024..32768;

/// Dropping the sender ends the load.
static LOAD: Mutex<Option<(mpsc::Sender<()>, JoinHandle<f64>)>> = Mutex::new(None);

fn connect(to: SocketAddr, patience: Duration) -> io::Result<TcpStream> {
    prepare(TcpStream::connect_timeout(&to, patience)?, patience)
}

fn prepare(stream: TcpStream, patience: Duration) -> io::Result<TcpStream> {
    stream.set_read_timeout(Some(patience))?;
    // Closing with a reset leaves nothing in TIME_WAIT, which would slow whatever is measured next.
    SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
    Ok(stream)
}

fn ping(mut stream: &TcpStream, from: Core) -> io::Result<u16> {
    let mut port = [0; 2];
    stream.write_all(&[echo::ping(from)])?;
    stream.read_exact(&mut port)?;
    Ok(u16::from_be_bytes(port))
}

fn call(to: SocketAddr, from: Core) -> io::Result<u16> {
    ping(&connect(to, PATIENCE)?, from)
}

fn poll(to: SocketAddr) -> io::Result<u16> {
    static POLLS: AtomicUsize = AtomicUsize::new(0);
    let port = POLL_PORTS.start + (POLLS.fetch_add(1, Ordering::Relaxed) % POLL_PORTS.len()) as u16;
    let any = if to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = Socket::new(Domain::for_address(to), Type::STREAM, None)?;
    socket.bind(&SocketAddr::new(any, port).into())?;
    socket.connect_timeout(&to.into(), Duration::from_millis(20))?;
    ping(&prepare(socket.into(), PATIENCE)?, Core::Any)
}

fn microseconds<T>(work: impl FnOnce() -> io::Result<T>) -> io::Result<f64> {
    let began = Instant::now();
    work().map(|_| began.elapsed().as_nanos() as f64 / 1e3)
}

/// Polls grow rarer, so that the ports last, and stay within a five-hundredth of the time waited.
pub(super) fn await_port(services: &[SocketAddr], port: u16) -> bool {
    let began = Instant::now();
    services.iter().all(|service| {
        while poll(*service).ok() != Some(port) {
            if began.elapsed() > Duration::from_secs(15) {
                return false;
            }
            thread::sleep(Duration::from_micros(300).max(began.elapsed() / 500));
        }
        true
    })
}

/// Each sample is a connection with one round trip on it. One that fails counts as having taken all of [`PATIENCE`], and
/// more than one in a hundred end the measurement.
pub(super) fn connections(to: &[SocketAddr], count: u32) -> io::Result<Vec<f64>> {
    let mut failures = 0;
    let mut sample = |to| {
        microseconds(|| call(to, Core::Shared)).or_else(|error| {
            failures += 1;
            if failures > count.div_ceil(100) { Err(error) } else { Ok(PATIENCE.as_micros() as f64) }
        })
    };
    on_shared_core(|| (0..count).zip(to.iter().cycle()).map(|(_, to)| sample(*to)).collect())
}

/// A connection that fails is not counted, and costs its time.
pub(super) fn connection_rate(to: SocketAddr) -> io::Result<f64> {
    let began = Instant::now();
    let dial =
        || std::iter::repeat_with(|| call(to, Core::Any)).take_while(|_| began.elapsed() < SPELL).flatten().count();
    let made = thread::scope(|scope| {
        let workers =
            (0..WORKERS).map(|_| thread::Builder::new().spawn_scoped(scope, dial)).collect::<io::Result<Vec<_>>>()?;
        io::Result::Ok(workers.into_iter().filter_map(|worker| worker.join().ok()).sum::<usize>())
    });
    Ok(made? as f64 / SPELL.as_secs_f64())
}

pub(super) fn requests(to: SocketAddr, count: u32) -> io::Result<Vec<f64>> {
    let stream = connect(to, LONG_PATIENCE)?;
    stream.set_nodelay(true)?;
    round_trips(count, || ping(&stream, Core::Shared))
}

pub(super) fn datagrams(to: SocketAddr, count: u32) -> io::Result<Vec<f64>> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    socket.connect(to)?;
    socket.set_read_timeout(Some(LONG_PATIENCE))?;
    round_trips(count, || socket.send(&[echo::ping(Core::Shared)]).and_then(|_| socket.recv(&mut [0; 2])))
}

/// Goes on for a [`SPELL`] and keeps samples from all over it, since `count` in a row would see only one moment.
fn round_trips<T>(count: u32, exchange: impl Fn() -> io::Result<T>) -> io::Result<Vec<f64>> {
    on_shared_core(|| {
        let (began, mut all) = (Instant::now(), Vec::new());
        while began.elapsed() < SPELL || all.len() < count as usize {
            all.push(microseconds(&exchange)?);
        }
        Ok((0..count as usize).map(|index| all[index * all.len() / count as usize]).collect())
    })
}

pub(super) fn throughput(to: SocketAddr) -> io::Result<f64> {
    let (mut stream, block, began, mut sent) = (connect(to, LONG_PATIENCE)?, vec![0; 128 << 10], Instant::now(), 0);
    stream.set_write_timeout(Some(LONG_PATIENCE))?;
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
            failed += u32::from(call(to, Core::Any).is_err());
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
