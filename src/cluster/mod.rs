//! The local cluster.
//!
//! `up` turns its options into a `spec`, writes the `pki` and `settings` into the `layout`, and starts one `host` for
//! each control plane, each node and the outside, joined by the `lan`. A host's init runs the `component`s when its
//! control socket asks. Everything lives in the cluster's `cgroups` and folder, so `down` needs no other record.

mod cgroups;
mod component;
mod demo;
mod door;
mod down;
mod egress;
mod etcd;
mod exec;
mod host;
mod image;
mod kept;
mod lan;
mod layout;
mod logs;
pub(crate) mod pki;
pub(crate) mod preflight;
mod progress;
mod publish;
mod readiness;
mod relay;
mod restore;
mod settings;
mod spec;
mod status;
mod topology;
mod up;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::bail;

pub(crate) use self::cgroups::Cgroups;
pub(crate) use self::component::{Component, Invocation};
pub(crate) use self::down::end_processes;
use self::host::Request;
pub(crate) use self::image::{import_into as import_image, sandbox as sandbox_image};
pub(crate) use self::layout::{ClusterName, Layout, lock};
pub(crate) use self::logs::ending as log_ending;
pub(crate) use self::progress::step;
pub(crate) use self::readiness::{api as api_is_ready, missing_from};
pub(crate) use self::restore::restore;
pub(crate) use self::settings::containerd as containerd_settings;
pub(crate) use self::spec::ExtraArgument;
use self::spec::Spec;
use self::topology::Host;

#[derive(clap::Subcommand, Debug)]
pub(crate) enum Command {
    /// Start a cluster on this machine, or bring back one that was kept; returns when pods can be created and scheduled
    #[command(after_help = "Examples:
  sudo keelson up
  sudo keelson up --name lab --nodes 3 --proxy-mode nftables --ip-family dual")]
    Up(Box<up::Options>),
    /// Remove the cluster and all that it ran and stored
    Down {
        /// Only stop it, as a reboot would, so that `up` brings it back
        #[arg(long)]
        keep: bool,
    },
    /// Show the hosts and their components; fails unless all of them run
    Status,
    /// Print the path of the administrator's kubeconfig
    Kubeconfig,
    /// Deploy a small web server and call it through its Service
    Demo,
    /// Run a program of this machine on one of the cluster's hosts
    Exec {
        /// control-plane, node-N or outside; with several control planes also control-plane-N or gateway
        host: Host,
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
    /// Give the nodes container images
    #[command(subcommand)]
    Image(ImageCommand),
    /// Kill a component; it stays stopped
    Stop(Selection),
    /// Start a stopped component
    Start(Selection),
    /// Print a component's log
    Logs {
        #[command(flatten)]
        selection: Selection,
        /// Keep printing as the log grows
        #[arg(short, long)]
        follow: bool,
    },
    /// Carries connections from the machine to any API server that answers
    #[command(hide = true)]
    HostDoor,
    /// The first process of a host
    #[command(hide = true)]
    HostInit { host: Host },
    /// Carries a node's image pulls to the machine's network
    #[command(hide = true)]
    HostRelay,
    /// Carries connections from the machine's loopback into the cluster
    #[command(hide = true)]
    HostPublish,
}

#[derive(clap::Subcommand, Debug)]
pub(crate) enum ImageCommand {
    /// Load a `docker save` or OCI archive onto every node
    Load { archive: PathBuf },
}

#[derive(clap::Args, Debug)]
pub(crate) struct Selection {
    component: Component,
    /// Only on this host [default: wherever it runs]
    #[arg(long)]
    node: Option<Host>,
}

impl Selection {
    fn hosts(&self, layout: &Layout) -> anyhow::Result<Vec<Host>> {
        let spec = Spec::load(layout)?;
        let running: Vec<_> = spec.hosts().filter(|host| spec.components(*host).contains(&self.component)).collect();
        let Some(first) = running.first() else { bail!("this cluster has no {}", self.component) };
        match self.node {
            None => Ok(running),
            Some(host) if running.contains(&host) => Ok(vec![host]),
            Some(host) => bail!("{} does not run on {host}; try --node {first}", self.component),
        }
    }

    async fn send(&self, layout: &Layout, request: fn(Component) -> Request) -> anyhow::Result<()> {
        for host in self.hosts(layout)? {
            host::ask(layout, host, request(self.component)).await?;
        }
        Ok(())
    }
}

impl Command {
    pub(crate) async fn run(self, layout: &Layout) -> anyhow::Result<ExitCode> {
        if !matches!(self, Self::Kubeconfig | Self::Down { .. }) {
            preflight::require_root()?;
        }
        match self {
            Self::Exec { host, command } => return exec::run(layout, host, &command).await,
            Self::Status => return status::run(layout).await,
            Self::Up(options) => up::run(layout, *options).await?,
            Self::Down { keep: true } => down::keep(layout).await?,
            Self::Down { keep: false } => down::run(layout).await?,
            Self::Kubeconfig => {
                layout.require_up()?;
                println!("{}", layout.kubeconfig().display());
            }
            Self::Demo => demo::run(layout).await?,
            Self::Image(ImageCommand::Load { archive }) => image::load(layout, &Spec::load(layout)?, &archive).await?,
            Self::Stop(selection) => selection.send(layout, Request::Stop).await?,
            Self::Start(selection) => selection.send(layout, Request::Start).await?,
            Self::Logs { selection, follow } => {
                logs::print(layout, &selection.hosts(layout)?, selection.component, follow).await?
            }
            Self::HostDoor => door::run(layout).await?,
            Self::HostInit { host } => host::init(layout, host).await?,
            Self::HostPublish => publish::run(layout).await?,
            Self::HostRelay => relay::run(layout).await?,
        }
        Ok(ExitCode::SUCCESS)
    }
}
