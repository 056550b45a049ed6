//! What runs in every benchmark pod: an echo server, and a small HTTP server that carries out [`Task`]s.

mod bare;
mod client;
mod echo;
mod pinning;
pub(super) mod usage;

use std::convert::Infallible;
use std::fs::File;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::Context;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use procfs::process::{MMapPath, Process};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

pub(super) use self::usage::Usage;
use crate::image::Image;

pub(super) const IMAGE: &str = "localhost/keelson/bench:1";
pub(super) const CONTROL_PORT: u16 = 8000;
/// Two, so that a change of endpoints needs no second pod.
pub(super) const ECHO_PORTS: [u16; 2] = [8080, 8081];

const LARGEST_TASK: usize = 64 << 10;

/// Each gives samples in the unit of its figure, unless it says otherwise.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Task {
    /// Gives nothing.
    Greet,
    /// Ends the process.
    Exit,
    /// Gives each [`Part`](super::figure::Part)'s [`Usage`]. It needs the host's PID namespace.
    Usage,
    BareStarts {
        image: String,
        count: u32,
    },
    /// Gives whether each service led to `port` within some seconds.
    Await {
        services: Vec<SocketAddr>,
        port: u16,
    },
    Connections {
        to: Vec<SocketAddr>,
        count: u32,
    },
    ConnectionRate {
        to: SocketAddr,
    },
    Requests {
        to: SocketAddr,
        count: u32,
    },
    Datagrams {
        to: SocketAddr,
        count: u32,
    },
    Throughput {
        to: SocketAddr,
    },
    /// Gives nothing.
    BeginLoad {
        to: SocketAddr,
    },
    /// Gives the percentage of connections that failed since `BeginLoad`.
    EndLoad,
}

/// This very program, with the loader and libraries that it runs on.
pub(super) fn write_image(archive: &Path) -> anyhow::Result<()> {
    let mut files = vec![(PathBuf::from("/proc/self/exe"), PathBuf::from("/keelson"))];
    let mut loader = None;
    for map in Process::myself()?.maps()?.into_iter().filter(|map| map.offset == 0) {
        let MMapPath::Path(library) = map.pathname else { continue };
        let Some(name) = library.file_name().and_then(|name| name.to_str()).filter(|name| name.contains(".so")) else {
            continue;
        };
        let inside = format!("/lib/{name}");
        if name.starts_with("ld-") {
            loader = Some(inside.clone());
        }
        files.push((library, inside.into()));
    }
    let through_loader = loader.iter().flat_map(|loader| [loader.as_str(), "--library-path", "/lib"]);
    let command = Vec::from_iter(through_loader.chain(["/keelson", "bench", "agent"]));
    let written = File::create(archive).and_then(|file| Image { name: IMAGE, files, command: &command }.write(file));
    written.with_context(|| format!("cannot write the image to {}", archive.display()))
}

pub(super) async fn serve() -> anyhow::Result<()> {
    let mut terminated = signal(SignalKind::terminate())?;
    ECHO_PORTS.into_iter().try_for_each(echo::start)?;
    let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, CONTROL_PORT)).await?;
    loop {
        let (stream, _) = tokio::select! {
            accepted = listener.accept() => accepted?,
            _ = terminated.recv() => return Ok(()),
        };
        stream.set_nodelay(true)?;
        let service = service_fn(|request| async {
            let answer = answer(request).await.map_err(|error| format!("{error:#}"));
            Ok::<_, Infallible>(http::Response::new(json!(answer).to_string()))
        });
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}

async fn answer(request: http::Request<Incoming>) -> anyhow::Result<Value> {
    let body = Limited::new(request.into_body(), LARGEST_TASK).collect().await.map_err(anyhow::Error::from_boxed)?;
    match serde_json::from_slice(&body.to_bytes())? {
        Task::Exit => std::process::exit(0),
        Task::BareStarts { image, count } => Ok(json!(Box::pin(bare::starts(&image, count)).await?)),
        task => tokio::task::spawn_blocking(|| carry_out(task)).await?,
    }
}

/// Traffic is made with blocking calls, so that no scheduler of ours is in what is timed.
fn carry_out(task: Task) -> anyhow::Result<Value> {
    Ok(match task {
        Task::Greet | Task::Exit | Task::BareStarts { .. } => Value::Null,
        Task::Usage => json!(usage::by_part()?),
        Task::Await { services, port } => json!(client::await_port(&services, port)),
        Task::Connections { to, count } => json!(client::connections(&to, count)?),
        Task::ConnectionRate { to } => json!([client::connection_rate(to)?]),
        Task::Requests { to, count } => json!(client::requests(to, count)?),
        Task::Datagrams { to, count } => json!(client::datagrams(to, count)?),
        Task::Throughput { to } => json!([client::throughput(to)?]),
        Task::BeginLoad { to } => json!(client::begin_load(to)?),
        Task::EndLoad => json!(client::end_load().context("no load is running")?),
    })
}
