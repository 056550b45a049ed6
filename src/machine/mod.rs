//! Keelson on a machine of its own.
//!
//! `init` makes a cluster's keys and `join` finds a cluster through `discovery`. Either ends in `enrol`, which asks the
//! `doctor`, writes the machine's `record`, and has `systemd` or the `supervisor` start the `components`. From there
//! both kinds of node take one path: the kubelet trades a bootstrap `token` for certificates. `reset` undoes it all.

mod components;
mod discovery;
mod doctor;
mod enrol;
mod init;
mod join;
mod keys;
mod paths;
mod probes;
mod record;
mod reset;
mod supervisor;
mod systemd;
mod token;

use std::process::ExitCode;

use crate::cluster::{Component, preflight};

#[derive(clap::Subcommand, Debug)]
pub(crate) enum Command {
    /// Make this machine the control plane and first node of a new cluster
    #[command(after_help = "Examples:
  sudo keelson init
  sudo keelson init --node-ip 192.168.1.10 --apiserver-cert-extra-sans k8s.example.com --proxy-mode nftables")]
    Init(Box<init::Options>),
    /// Make this machine a node of a cluster
    #[command(after_help = "Example, as `keelson init` and `keelson token create` print it:
  sudo keelson join https://192.168.1.10:6443 --token abcdef.0123456789abcdef --ca-hash sha256:1f0c...")]
    Join(Box<join::Options>),
    /// Undo init or join: remove this machine's pods, rules, keys and data
    Reset(reset::Options),
    /// Manage the tokens with which machines join
    Token(token::Options),
    /// Run this machine's components in the foreground, or one of them as its unit does
    Run {
        component: Option<Component>,
        /// End when the parent does
        #[arg(long, hide = true)]
        supervised: bool,
    },
    /// Check that this machine can be a node, and name the remedy for what it lacks
    Doctor(doctor::Options),
}

impl Command {
    pub(crate) async fn run(self) -> anyhow::Result<ExitCode> {
        if !matches!(self, Self::Token(_)) {
            preflight::require_root()?;
        }
        match self {
            Self::Doctor(options) => return Ok(doctor::run(&options)),
            Self::Init(options) => Box::pin(init::run(*options)).await?,
            Self::Join(options) => Box::pin(join::run(*options)).await?,
            Self::Reset(options) => Box::pin(reset::run(options)).await?,
            Self::Token(options) => Box::pin(token::run(options)).await?,
            Self::Run { component: Some(component), supervised } => {
                components::become_one(component, supervised).await?
            }
            Self::Run { component: None, .. } => supervisor::run(&record::Record::load()?).await?,
        }
        Ok(ExitCode::SUCCESS)
    }
}
