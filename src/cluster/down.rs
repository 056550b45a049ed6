//! `keelson down`: removes a cluster in whatever state it is.
//!
//! It reads nothing that `up` wrote, so it also clears what an interrupted `up` or another release left. Mounts, links and
//! BPF pins exist only in the hosts' namespaces, and end with the last process in them.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;
use tokio::time::{Instant, sleep};

use super::cgroups::{self, Cgroups};
use super::layout::{self, Layout, STATE_PARENT};
use super::{kept, preflight};

const PATIENCE: Duration = Duration::from_secs(120);
const COLLECTION_PATIENCE: Duration = Duration::from_secs(3);

pub(super) async fn run(layout: &Layout) -> anyhow::Result<()> {
    let _alone = layout::lock(STATE_PARENT.as_ref())?;
    let cgroups = Cgroups::find()?;
    if layout.root.exists() || cgroups.exist(layout) {
        preflight::require_root()?;
        remove(layout, &cgroups).await?;
        eprintln!("The cluster \"{}\" has been removed.", layout.name);
    }
    Ok(())
}

/// Ends the cluster as a power cut would, and leaves its files.
pub(super) async fn keep(layout: &Layout) -> anyhow::Result<()> {
    let _alone = layout::lock(STATE_PARENT.as_ref())?;
    if !layout.root.exists() {
        return Ok(());
    }
    preflight::require_root()?;
    // The first release left no mark, but a cluster that serves its API is whole.
    if !kept::is_whole(layout) && layout.client().await?.apiserver_version().await.is_ok() {
        kept::mark(layout)?;
    }
    stop(layout, &Cgroups::find()?).await?;
    eprintln!("The cluster \"{}\" has been stopped; {} brings it back.", layout.name, layout.command("up"));
    Ok(())
}

pub(super) async fn stop(layout: &Layout, cgroups: &Cgroups) -> anyhow::Result<()> {
    end_processes(cgroups, &cgroups::of_cluster(layout)).await
}

pub(super) async fn remove(layout: &Layout, cgroups: &Cgroups) -> anyhow::Result<()> {
    stop(layout, cgroups).await?;
    if layout.root.exists() {
        kept::unmark(layout);
        std::fs::remove_dir_all(&layout.root).with_context(|| format!("cannot remove {}", layout.root.display()))?;
    }
    // This succeeds only for the last cluster.
    layout.root.parent().map(std::fs::remove_dir);
    Ok(())
}

/// Kills all that runs in the cgroup `top` and below, and removes those.
pub(crate) async fn end_processes(cgroups: &Cgroups, top: &Path) -> anyhow::Result<()> {
    let (deadline, mut killed) = (Instant::now() + PATIENCE, BTreeSet::new());
    loop {
        for process in cgroups.processes(top) {
            killed.insert(process);
            // It fails for a process that has ended meanwhile, and one that stays keeps its cgroup from being removed.
            let _ = kill(process, Signal::SIGKILL);
        }
        match cgroups.remove(top) {
            Ok(()) => break,
            Err(error) if Instant::now() > deadline => {
                return Err(error.context("a process of the cluster does not end"));
            }
            Err(_) => sleep(Duration::from_millis(10)).await,
        }
    }
    collected(killed).await;
    Ok(())
}

/// A dead init is listed until its parent collects it: that is this process after a failed `up`, and otherwise the
/// machine's own init, which in a container may never do so.
async fn collected(mut dead: BTreeSet<Pid>) {
    let deadline = Instant::now() + COLLECTION_PATIENCE;
    while !dead.is_empty() && Instant::now() < deadline {
        sleep(Duration::from_millis(2)).await;
        dead.retain(|process| {
            let _ = waitpid(*process, Some(WaitPidFlag::WNOHANG));
            kill(*process, None).is_ok()
        });
    }
}
