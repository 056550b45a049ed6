//! The one program of Keelson: each component, the local cluster that runs them, and the CNI plugin.
//!
//! This crate only parses arguments and wires things together. `cluster` builds hosts out of namespaces and starts this
//! same program on them, once for each component. `machine` does the same on real machines. `bench` measures any cluster
//! from outside.

mod arguments;
mod backup;
mod bench;
mod cluster;
mod image;
mod machine;
mod network;
mod packaging;
mod signals;

use std::process::ExitCode;

use anyhow::Context;
use tokio::runtime::{Builder, Runtime};

use crate::arguments::{Arguments, Command};
use crate::cluster::Layout;

fn main() -> ExitCode {
    if keelson_cni::plugin::is_called() {
        return keelson_cni::plugin::main();
    }
    let arguments = Arguments::from_process();
    let logs = tracing_subscriber::fmt().with_writer(std::io::stderr).with_max_level(arguments.log_level);
    logs.with_ansi(false).init();
    run(arguments).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let layout = Layout::new(arguments.cluster);
    let runtime = runtime(&arguments.command).context("cannot start the asynchronous runtime")?;
    let ended = match arguments.command {
        Command::Cluster(command) => runtime.block_on(command.run(&layout)),
        Command::Machine(command) => runtime.block_on(command.run()),
        Command::Store(command) => runtime.block_on(command.run(&layout)).map(|()| ExitCode::SUCCESS),
        Command::Packaging(command) => command.run().map(|()| ExitCode::SUCCESS),
        Command::Bench(command) => runtime.block_on(command.run(&layout)),
        Command::Trace(trace) => runtime.block_on(trace.run(&layout)).map(|()| ExitCode::SUCCESS),
        Command::Component(component) => runtime.block_on(component.run(&layout)).map(|()| ExitCode::SUCCESS),
    };
    // A blocking call that hangs, as on a dead mount, must not keep a failed component from exiting.
    runtime.shutdown_background();
    ended
}

/// Only the API server has work for several cores. One thread serves the rest sooner, and in less memory.
fn runtime(command: &Command) -> std::io::Result<Runtime> {
    let mut builder = if command.is_parallel() { Builder::new_multi_thread() } else { Builder::new_current_thread() };
    builder.enable_all().build()
}
