//! A host: network, mount, PID, UTS and IPC namespaces under a small init.
//!
//! Killing that init ends everything the host ran, mounted and pinned. This file is the machine's side: it starts an
//! init and talks to it. `isolate` and `supervisor` run inside.

mod isolate;
mod supervisor;

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use keelson_cni::netlink::on_own_thread;
use nix::sched::{CloneFlags, setns, unshare};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

pub(super) use self::supervisor::init;
use super::component::Component;
use super::layout::Layout;
use super::logs;
use super::topology::Host;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Request {
    Start(Component),
    Stop(Component),
    Status,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum State {
    Running,
    Stopped,
    Exited(i32),
    Signalled(i32),
}

impl std::fmt::Display for State {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Running => f.write_str("running"),
            Self::Stopped => f.write_str("stopped"),
            Self::Exited(status) => write!(f, "exited with status {status}"),
            Self::Signalled(signal) => write!(f, "ended by signal {signal}"),
        }
    }
}

/// The state of each component that was ever started.
pub(super) type States = BTreeMap<Component, State>;

/// A host's init, as its parent sees it.
pub(super) struct Init {
    host: Host,
    process: Child,
}

impl Init {
    pub(super) fn spawn(layout: &Layout, host: Host) -> anyhow::Result<Self> {
        let mut command = Command::new(layout.program());
        command.args(["host-init", &host.to_string(), "--name", &layout.name.to_string()]).current_dir("/");
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::create(layout.init_log(host))?);
        let process = on_own_thread(|| {
            unshare(CloneFlags::CLONE_NEWPID)?;
            command.spawn()
        });
        let remedy = "in a container, this needs --privileged";
        Ok(Self {
            host,
            process: process.with_context(|| format!("cannot start {host} in a new PID namespace ({remedy})"))?,
        })
    }

    pub(super) async fn ready(&mut self, layout: &Layout) -> anyhow::Result<()> {
        while ask(layout, self.host, Request::Status).await.is_err() {
            if self.process.try_wait()?.is_some() {
                bail!("{} could not be set up:\n{}", self.host, logs::ending(&layout.init_log(self.host)));
            }
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        Ok(())
    }
}

async fn connect(layout: &Layout, host: Host) -> anyhow::Result<UnixStream> {
    layout.require_up()?;
    anyhow::ensure!(layout.host(host).exists(), "this cluster has no {host}");
    let stream = UnixStream::connect(layout.control_socket(host)).await;
    stream.with_context(|| {
        format!(
            "{host} is down ({} brings a stopped cluster back, and {} clears it)",
            layout.command("up"),
            layout.command("down")
        )
    })
}

/// Returns once the request is carried out.
pub(super) async fn ask(layout: &Layout, host: Host, request: Request) -> anyhow::Result<States> {
    let (mut stream, mut answer) = (connect(layout, host).await?, Vec::new());
    stream.write_all(&serde_json::to_vec(&request)?).await?;
    stream.shutdown().await?;
    stream.read_to_end(&mut answer).await?;
    let answer: Result<States, String> =
        serde_json::from_slice(&answer).with_context(|| format!("{host} gave no answer"))?;
    answer.map_err(|cause| anyhow!("{host}: {cause}"))
}

/// The way into a running host.
pub(super) struct Namespaces {
    /// The init's folder in `/proc`.
    process: PathBuf,
}

impl Namespaces {
    /// The kernel names the process behind the control socket, so there is no file of ids that could be stale.
    pub(super) async fn of(layout: &Layout, host: Host) -> anyhow::Result<Self> {
        let id = connect(layout, host).await?.peer_cred()?.pid().filter(|id| *id > 0);
        let id = id.with_context(|| format!("{host} cannot be seen from here; run this on the machine itself"))?;
        Ok(Self { process: format!("/proc/{id}").into() })
    }

    pub(super) fn network(&self) -> io::Result<File> {
        File::open(self.process.join("ns/net"))
    }

    /// How the machine reaches what the host calls `path`.
    pub(super) fn path(&self, path: &Path) -> PathBuf {
        self.process.join("root").join(path.strip_prefix("/").unwrap_or(path))
    }

    /// Runs `work` inside: a process that it starts belongs to the host.
    pub(super) fn enter<T: Send>(&self, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
        let namespaces = ["net", "uts", "ipc", "pid", "mnt"].map(|kind| File::open(self.process.join("ns").join(kind)));
        visit(&namespaces.into_iter().collect::<io::Result<Vec<_>>>()?, work)
    }
}

fn visit<T: Send>(namespaces: &[File], work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    on_own_thread(|| {
        // A thread may change its mount namespace only once it shares its root and working folder with no other.
        unshare(CloneFlags::CLONE_FS)?;
        namespaces.iter().try_for_each(|namespace| setns(namespace, CloneFlags::empty()))?;
        work()
    })
}
