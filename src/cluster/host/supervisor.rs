//! A host's init: starts and stops components on request, and reaps whatever ends.

use std::collections::HashMap;
use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::OwnedFd;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::signal::unix::{self, SignalKind};
use tracing::warn;

use super::isolate::isolate;
use super::{Request, State, States, visit};
use crate::cluster::cgroups::{self, Cgroups};
use crate::cluster::component::{Component, Site};
use crate::cluster::layout::Layout;
use crate::cluster::relay;
use crate::cluster::spec::Spec;
use crate::cluster::topology::Host;

/// Requests are served one at a time, so none may take longer than this.
const PATIENCE: Duration = Duration::from_secs(30);
/// A component that exits sooner than this has failed to start, and would again.
const START_TIME: Duration = Duration::from_secs(2);
/// The only variables that components inherit from whoever ran `up`.
const INHERITED: [&str; 4] = ["PATH", "KEELSON_LOG", "RUST_BACKTRACE", "SSL_CERT_FILE"];

pub(in crate::cluster) async fn init(layout: &Layout, host: Host) -> anyhow::Result<()> {
    ensure!(std::process::id() == 1, "only {} runs this", layout.command("up"));
    let (spec, cgroups) = (Spec::load(layout)?, Cgroups::find()?);
    cgroups.join(layout, host)?;
    let machine = [File::open("/proc/self/ns/net")?, File::open("/proc/self/ns/mnt")?];
    isolate(layout, &spec, host)?;

    let unified_cgroup = cgroups.unified().map(|mount| mount.join(cgroups::of_host(layout, host)));
    let mut supervisor = Supervisor {
        site: Site { layout, spec: &spec, host, unified_cgroup: unified_cgroup.as_deref() },
        machine,
        exits: unix::signal(SignalKind::child())?,
        running: HashMap::new(),
        states: States::new(),
    };
    // A kept cluster still has the last one.
    let _ = fs::remove_file(layout.control_socket(host));
    let control = UnixListener::bind(layout.control_socket(host)).context("cannot open the control socket")?;
    loop {
        tokio::select! {
            _ = supervisor.exits.recv() => supervisor.reap(),
            Ok((stream, _)) = control.accept() => match tokio::time::timeout(PATIENCE, supervisor.serve(stream)).await {
                Ok(Ok(())) => {}
                Ok(Err(error)) => warn!("cannot serve a request: {error:#}"),
                Err(_) => warn!("a request took too long"),
            },
        }
    }
}

struct Supervisor<'a> {
    site: Site<'a>,
    /// The machine's network and mount namespaces.
    machine: [File; 2],
    exits: unix::Signal,
    running: HashMap<Pid, (Component, Instant)>,
    states: States,
}

impl Supervisor<'_> {
    async fn serve(&mut self, mut stream: UnixStream) -> anyhow::Result<()> {
        let mut request = Vec::new();
        (&mut stream).take(1024).read_to_end(&mut request).await?;
        // A caller that only wants to know who listens says nothing.
        if request.is_empty() {
            return Ok(());
        }
        self.reap();
        let done = match serde_json::from_slice(&request)? {
            Request::Start(component) => self.start(component).with_context(|| format!("cannot start {component}")),
            Request::Stop(component) => self.stop(component).await,
            Request::Status => Ok(()),
        };
        let answer = done.map(|()| &self.states).map_err(|error| format!("{error:#}"));
        Ok(stream.write_all(&serde_json::to_vec(&answer)?).await?)
    }

    fn process_of(&self, component: Component) -> Option<Pid> {
        self.running.iter().find(|(_, (running, _))| *running == component).map(|(process, _)| *process)
    }

    fn start(&mut self, component: Component) -> anyhow::Result<()> {
        if self.process_of(component).is_some() {
            return Ok(());
        }
        let Site { layout, spec, host, .. } = self.site;
        let invocation = self.site.invocation(component);
        let log = fs::OpenOptions::new().create(true).append(true).open(layout.log(host, component))?;
        let mut command = Command::new(&invocation.program);
        command.args(&invocation.arguments).stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        command.env_clear().envs(INHERITED.iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
        let process = match component {
            Component::Door => command.stdin(self.machine[0].try_clone()?).spawn(),
            Component::Apiserver if !spec.is_replicated() => {
                // A socket stays in the namespace where it was opened: this one is the way in, with no relay to cross.
                let door = visit(&self.machine, || TcpListener::bind((Ipv4Addr::LOCALHOST, spec.api_port)));
                let door = door.with_context(|| format!("cannot listen on port {} of the machine", spec.api_port))?;
                command.stdin(OwnedFd::from(door)).env("LISTEN_FDS", "1").env("LISTEN_FDS_FIRST_FD", "0").spawn()
            }
            Component::Containerd if !spec.offline => command.envs(relay::client_environment(layout, spec)?).spawn(),
            Component::Relay | Component::Egress => {
                command.stdin(File::open("/proc/self/ns/net")?);
                visit(&self.machine, || command.spawn())
            }
            Component::Publish => command.stdin(self.machine[0].try_clone()?).spawn(),
            _ => command.spawn(),
        };
        let process = process.with_context(|| format!("cannot run {}", invocation.program.display()))?;
        self.running.insert(Pid::from_raw(process.id().try_into()?), (component, Instant::now()));
        self.states.insert(component, State::Running);
        Ok(())
    }

    async fn stop(&mut self, component: Component) -> anyhow::Result<()> {
        while let Some(process) = self.process_of(component) {
            kill(process, Signal::SIGKILL)?;
            self.exits.recv().await;
            self.reap();
        }
        self.states.insert(component, State::Stopped);
        Ok(())
    }

    /// Collects every ended child, the orphans that fall to an init too.
    fn reap(&mut self) {
        loop {
            let (process, state) = match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
                Ok(WaitStatus::Exited(process, status)) => (process, State::Exited(status)),
                Ok(WaitStatus::Signaled(process, signal, _)) => (process, State::Signalled(signal as i32)),
                _ => return,
            };
            let Some((component, since)) = self.running.remove(&process) else { continue };
            self.states.insert(component, state);
            // A leader exits when it loses its lease, and counts on being started again as a candidate.
            let elected = matches!(component, Component::Controllers | Component::Scheduler);
            let deposed = elected && matches!(state, State::Exited(_)) && since.elapsed() > START_TIME;
            if deposed && self.site.spec.is_replicated() {
                self.start(component).unwrap_or_else(|error| warn!("cannot start {component} again: {error:#}"));
            }
        }
    }
}
