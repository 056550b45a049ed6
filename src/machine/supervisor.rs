//! `keelson run`: keeps a machine's components running where there is no systemd to do it.

use std::fs::{self, File, OpenOptions};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use futures::future::join_all;
use keelson_client::Backoff;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::paths;
use super::record::Record;
use crate::cluster::Component;
use crate::signals;

const STOP_PATIENCE: Duration = Duration::from_secs(10);
/// A component that ran for this long is restarted without delay.
const STEADY: Duration = Duration::from_secs(30);

/// Its lock says that a supervisor runs, so the id in it cannot be stale.
fn id_file() -> PathBuf {
    Path::new(paths::RUN).join("run.pid")
}

/// Returns once it has been interrupted and the components have ended. Pods keep running.
pub(super) async fn run(record: &Record) -> anyhow::Result<()> {
    let interrupted = signals::interruption()?;
    fs::create_dir_all(paths::RUN)?;
    let mut alone = OpenOptions::new().create(true).append(true).open(id_file())?;
    ensure!(alone.try_lock().is_ok(), "`keelson run` is running already; its id is in {}", id_file().display());
    alone.set_len(0).and_then(|()| write!(alone, "{}", std::process::id()))?;

    let stop = CancellationToken::new();
    let components = join_all(record.components().into_iter().map(|component| keep(record, component, &stop)));
    tokio::join!(components, async {
        interrupted.await;
        stop.cancel();
    });
    Ok(())
}

async fn keep(record: &Record, component: Component, stop: &CancellationToken) {
    let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(10));
    while !stop.is_cancelled() {
        let began = Instant::now();
        let mut command = Command::new(&record.program);
        command.args(["run", &component.to_string(), "--supervised"]).stdin(Stdio::null()).kill_on_drop(true);
        // In a group of its own, it is told to end by us, and not also by the terminal.
        match command.process_group(0).spawn() {
            Ok(mut child) => match stop.run_until_cancelled(child.wait()).await {
                Some(Ok(status)) => warn!("{component} ended ({status}); starting it again"),
                Some(Err(error)) => warn!("cannot wait for {component}: {error}"),
                None => return end(child).await,
            },
            Err(error) => warn!("cannot run {} for {component}: {error}", record.program.display()),
        }
        if began.elapsed() > STEADY {
            backoff.reset();
        }
        stop.run_until_cancelled(sleep(backoff.fail())).await;
    }
}

pub(super) async fn end(mut child: Child) {
    // Each fails only for a process that has ended already.
    if let Some(id) = child.id().and_then(|id| id.try_into().ok()) {
        let _ = kill(Pid::from_raw(id), Signal::SIGTERM);
    }
    if timeout(STOP_PATIENCE, child.wait()).await.is_err() {
        let _ = child.kill().await;
    }
}

/// Starts a supervisor that outlives this process and its terminal.
pub(super) fn detach(record: &Record) -> anyhow::Result<()> {
    let log = OpenOptions::new().create(true).append(true).mode(0o600).open(paths::LOG);
    let log = log.with_context(|| format!("cannot open {}", paths::LOG))?;
    let mut command = Command::new(&record.program);
    command.arg("run").current_dir("/").stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
    command.process_group(0).spawn().map(drop).with_context(|| format!("cannot run {}", record.program.display()))
}

/// Ends the supervisor, if one runs in another process.
pub(super) async fn stop() -> anyhow::Result<()> {
    let Ok(file) = File::open(id_file()) else { return Ok(()) };
    let deadline = Instant::now() + 2 * STOP_PATIENCE;
    while file.try_lock().is_err() {
        let id = fs::read_to_string(id_file())?.parse().ok().filter(|id| *id > 0);
        if Instant::now() > deadline {
            bail!("`keelson run` does not end; its id is in {}", id_file().display());
        }
        id.map(|id| kill(Pid::from_raw(id), Signal::SIGTERM));
        sleep(Duration::from_millis(20)).await;
    }
    Ok(())
}
