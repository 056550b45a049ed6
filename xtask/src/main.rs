//! The project's tasks. This crate builds before any system package is installed, since installing them is one of its jobs.

mod bpf;
mod chaos;
mod fuzz;
mod guest;
mod package;
mod packages;
mod schema;
mod shell;
mod test;
mod up;

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser, Debug)]
#[command(bin_name = "cargo xtask", about = "Set up, build and test Keelson")]
enum Task {
    /// Install what is missing, build, start a cluster and call a demo through its Service
    Up(up::Options),
    /// Remove the cluster
    Down(up::Options),
    /// Install what is missing and run the unit, kernel and end-to-end tests
    Test(test::Options),
    /// Inflict seeded faults on a busy cluster, and check that nothing is lost, broken or leaked
    Chaos(chaos::Options),
    /// Feed mutated input to the parsers
    Fuzz(fuzz::Options),
    /// Install the system packages that building, running and testing need
    Setup,
    /// Run a command in an emulated machine that has IPVS, SCTP and cgroup v2
    Guest(guest::Options),
    /// Build the eBPF programs, or check the committed object against their source
    Bpf(bpf::Options),
    /// Build a .deb and a tarball
    Package(package::Options),
    /// Derive the table of API fields anew
    Schema(schema::Options),
}

fn main() -> ExitCode {
    let done = match Task::parse() {
        Task::Up(options) => up::up(&options),
        Task::Down(options) => up::down(&options),
        Task::Test(options) => test::run(&options),
        Task::Chaos(options) => chaos::run(&options),
        Task::Fuzz(options) => fuzz::run(&options),
        Task::Guest(options) => guest::run(&options),
        Task::Bpf(options) => bpf::run(&options),
        Task::Package(options) => package::run(&options),
        Task::Schema(options) => schema::run(&options),
        Task::Setup => packages::for_tests(),
    };
    done.map(|()| ExitCode::SUCCESS).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
