//! The service proxy.
//!
//! `observe` and `node` turn watches into small inputs for the `engine`, a thread that owns the rest. There the `model`
//! works out which frontends changed, without I/O, and `dataplanes` carries the changes to the kernel, repairs it, and
//! switches modes. The `commands` reach a running proxy as every component does, through the API: see `query`.
//! NetworkPolicy runs beside all that, in `keelson_policy`.

mod addresses;
mod commands;
mod config;
mod daemon;
mod dataplanes;
mod engine;
mod health;
mod http;
mod metrics;
mod model;
mod node;
mod observe;
mod query;
mod tuning;

use std::path::PathBuf;

pub use keelson_dataplane::Mode;
pub use query::{DRAINING_ANNOTATION, MODE_ANNOTATION};

#[derive(clap::Args, Debug)]
pub struct Options {
    #[command(subcommand)]
    command: Option<commands::Command>,
    #[command(flatten)]
    flags: config::Flags,
}

/// Whether this machine has what a mode needs.
pub fn probe(mode: Mode) -> anyhow::Result<()> {
    let config = config::Config::resolve(config::Flags::default())?;
    Ok(dataplanes::Dataplanes::of_this_node(&config).get(mode)?.probe()?)
}

/// Runs the proxy, or a subcommand. Without `--kubeconfig`, a subcommand uses `local_kubeconfig` if that exists.
pub async fn run(options: Options, local_kubeconfig: PathBuf) -> anyhow::Result<()> {
    let config = config::Config::resolve(options.flags)?;
    match options.command {
        Some(command) => commands::run(command, config, local_kubeconfig).await,
        None if config.cleanup => commands::cleanup(&config),
        None => daemon::run(config).await,
    }
}
