//! `keelson reset`: undoes `init` or `join`, from whatever state they left. It can be repeated after a failure.

use std::fs;
use std::io::{ErrorKind, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use keelson_cni::netlink::Netlink;
use keelson_cri::Runtime;
use nix::mount::{MntFlags, umount2};
use tokio::process::Command;
use tokio::time::{sleep, timeout};

use super::components::{self, DNS_ADDRESS};
use super::record::Record;
use super::{paths, supervisor, systemd};
use crate::cluster::{self, Cgroups, Component, Invocation};

const RUNTIME_PATIENCE: Duration = Duration::from_secs(30);
const SANDBOXES_AT_ONCE: usize = 8;

#[derive(clap::Args, Debug)]
#[group(id = "reset")]
pub(crate) struct Options {
    /// Do not ask first, as is otherwise done at a terminal
    #[arg(long, short)]
    force: bool,
}

pub(super) async fn run(options: Options) -> anyhow::Result<()> {
    let _alone = cluster::lock("/var/lib".as_ref())?;
    if !Record::exists() {
        // Nothing is started before the record is written, and it is the last to go.
        remove(paths::DATA.as_ref())?;
        eprintln!("This machine is in no cluster.");
        return Ok(());
    }
    let record = Record::load()?;
    if !options.force && std::io::stdin().is_terminal() {
        let store = if record.api_port.is_some() { ", and the whole cluster's objects and keys" } else { "" };
        eprint!("This deletes the pods and local volumes of {}{store}. Go on? [y/N] ", record.node_name);
        let answer = std::io::stdin().lines().next().transpose()?.unwrap_or_default();
        ensure!(matches!(answer.trim(), "y" | "Y" | "yes"), "nothing was changed");
    }
    undo(&record).await?;
    eprintln!("This machine has been reset.");
    if record.api_port.is_none() {
        eprintln!("To remove it from the cluster too: kubectl delete node {}", record.node_name);
    }
    Ok(())
}

pub(super) async fn undo(record: &Record) -> anyhow::Result<()> {
    if systemd::is_running() {
        systemd::remove(record)?;
    }
    supervisor::stop().await?;
    if paths::data("containerd").exists()
        && let Err(error) = remove_pods(record).await
    {
        eprintln!("warning: containerd did not remove the pods, so they are killed: {error:#}");
    }
    clean_network(record).await?;
    let cgroups = Cgroups::find()?;
    cluster::end_processes(&cgroups, &record.cgroup().join("kubepods")).await?;
    cgroups.remove_if_empty(&record.cgroup());

    let run = |name| Path::new(paths::RUN).join(name);
    let transient = [run("containerd"), run("cni"), run("run.pid"), paths::LOG.into()];
    for path in transient.into_iter().chain(["/var/log/pods".into(), "/var/log/containers".into()]) {
        remove(&path)?;
    }
    // containerd keeps the plugin's answers here, and so may another that still uses the folder.
    let _ = fs::remove_dir("/var/lib/cni/results").and_then(|()| fs::remove_dir("/var/lib/cni"));
    remove(paths::KUBELET.as_ref())?;
    children(paths::DATA.as_ref()).iter().filter(|path| path.is_dir()).try_for_each(|folder| remove(folder))?;
    remove(paths::DATA.as_ref())
}

/// Through a containerd of our own, since the machine's has been stopped or was not running. It also ends the shims
/// and has the CNI plugin take each link apart.
async fn remove_pods(record: &Record) -> anyhow::Result<()> {
    let Invocation { program, arguments } = components::invocation(record, Component::Containerd);
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true);
    let containerd = command.spawn().context("cannot run containerd")?;
    let runtime = &Runtime::new(&format!("unix://{}", paths::RUNTIME_SOCKET))?.with_deadline(RUNTIME_PATIENCE);
    let listed = async {
        loop {
            match runtime.list_pod_sandboxes(Default::default()).await {
                Ok(sandboxes) => return sandboxes,
                Err(_) => sleep(Duration::from_millis(20)).await,
            }
        }
    };
    let sandboxes = timeout(RUNTIME_PATIENCE, listed).await.context("it does not answer")?;
    let removals = stream::iter(sandboxes).map(|sandbox| async move {
        runtime.stop_pod_sandbox(&sandbox.id).await?;
        runtime.remove_pod_sandbox(&sandbox.id).await
    });
    let removed = removals.buffer_unordered(SANDBOXES_AT_ONCE).try_collect::<()>().await;
    supervisor::end(containerd).await;
    Ok(removed?)
}

async fn clean_network(record: &Record) -> anyhow::Result<()> {
    // This program, as the recorded one may have been uninstalled.
    let own = Invocation::of("/proc/self/exe").word("proxy");
    let Invocation { program, arguments } = components::proxy(record, own).word("cleanup");
    let output = Command::new(program).args(arguments).output().await.context("cannot run the proxy's cleanup")?;
    ensure!(
        output.status.success(),
        "cannot remove the proxy's rules: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    let netlink = Netlink::open()?;
    netlink.delete_address(DNS_ADDRESS).await?;
    keelson_cni::agent::withdraw(&netlink).await
}

fn children(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

/// Never deletes through a mount: a pod's volume may be somebody's only copy. A folder that is itself a mount or
/// a link, as for a disk of the kubelet's own, is emptied and stays.
pub(super) fn remove(path: &Path) -> anyhow::Result<()> {
    let removed = if path.is_dir() {
        let real = path.canonicalize()?;
        unmount_below(&real)?;
        fs::remove_dir_all(&real).and_then(|()| if path.is_symlink() { fs::create_dir(&real) } else { Ok(()) })
    } else {
        fs::remove_file(path)
    };
    match removed {
        Err(error) if error.kind() == ErrorKind::ResourceBusy && children(path).is_empty() => Ok(()),
        Err(error) if error.kind() != ErrorKind::NotFound => {
            Err(error).with_context(|| format!("cannot remove {}", path.display()))
        }
        _ => Ok(()),
    }
}

fn unmount_below(folder: &Path) -> anyhow::Result<()> {
    loop {
        let mounts = procfs::process::Process::myself()?.mountinfo()?.into_iter().map(|mount| mount.mount_point);
        let Some(mount) = mounts.map(unescaped).filter(|mount| mount.starts_with(folder) && mount != folder).min()
        else {
            return Ok(());
        };
        // Or unmounting what lies below it would reach the place that it was bound from.
        let private = nix::mount::MsFlags::MS_SLAVE | nix::mount::MsFlags::MS_REC;
        nix::mount::mount(None::<&str>, &mount, None::<&str>, private, None::<&str>)
            .and_then(|()| umount2(&mount, MntFlags::MNT_DETACH))
            .with_context(|| format!("cannot unmount {}", mount.display()))?;
    }
}

/// The kernel's list of mounts spells four characters in octal.
fn unescaped(path: PathBuf) -> PathBuf {
    let escapes = [("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")];
    escapes.iter().fold(path.to_string_lossy().into_owned(), |text, (from, to)| text.replace(from, to)).into()
}
