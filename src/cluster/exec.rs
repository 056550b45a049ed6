//! `keelson exec`: runs a program of the machine as a process of a host.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitCode;

use anyhow::Context;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::process::{Child, Command};
use tokio::signal::unix::{SignalKind, signal};

use super::cgroups::Cgroups;
use super::host::Namespaces;
use super::layout::Layout;
use super::topology::Host;

pub(super) async fn run(layout: &Layout, host: Host, words: &[OsString]) -> anyhow::Result<ExitCode> {
    let (program, arguments) = words.split_first().context("no command was given")?;
    let mut child = spawn(layout, host, Command::new(program).args(arguments)).await?;
    let id = Pid::from_raw(child.id().context("the command has no process")?.try_into()?);
    let [mut interrupt, mut terminate, mut hangup] =
        [signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?, signal(SignalKind::hangup())?];
    let status = loop {
        tokio::select! {
            status = child.wait() => break status?,
            // The terminal sends this one to the command itself, which may well choose to live on.
            _ = interrupt.recv() => {}
            _ = terminate.recv() => kill(id, Signal::SIGTERM)?,
            _ = hangup.recv() => kill(id, Signal::SIGHUP)?,
        }
    };
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok(code.and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from))
}

/// This process joins the host's cgroups on the way, since they are what gives the command the host's eBPF dataplane.
pub(super) async fn spawn(layout: &Layout, host: Host, command: &mut Command) -> anyhow::Result<Child> {
    let namespaces = Namespaces::of(layout, host).await?;
    Cgroups::find()?.join(layout, host)?;
    let (runtime, folder) = (tokio::runtime::Handle::current(), std::env::current_dir());
    let child = namespaces.enter(|| {
        let _guard = runtime.enter();
        command.current_dir(folder.ok().filter(|folder| folder.is_dir()).unwrap_or_else(|| "/".into())).spawn()
    });
    child.with_context(|| format!("cannot run {} on {host}", command.as_std().get_program().display()))
}
