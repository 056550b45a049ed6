//! `cargo xtask test`.

use anyhow::Context;

use crate::{guest, packages, shell};

#[derive(clap::Args, Debug)]
pub(crate) struct Options {
    /// Run only the tests whose names contain this
    filter: Option<String>,
    /// Run the dataplane suite in an emulated machine, whose kernel has IPVS and SCTP
    #[arg(long)]
    guest: bool,
}

pub(crate) fn run(options: &Options) -> anyhow::Result<()> {
    packages::for_tests()?;
    let mut cargo = shell::cargo();
    cargo.args(["test", "--workspace", "--locked", "--no-fail-fast"]);
    if options.guest {
        let suite = shell::executables(cargo.arg("--no-run"))?
            .remove("dataplanes")
            .context("cargo built no dataplane suite")?;
        let command = [suite.to_string_lossy().into()].into_iter().chain(options.filter.clone());
        return guest::run(&guest::Options { command: command.collect() });
    }
    if !shell::is_root() {
        eprintln!("The tests are built as you and run with sudo: they make namespaces, cgroups and containers.");
        cargo.args(["--config", "target.'cfg(unix)'.runner = 'sudo'"]);
    }
    shell::run(cargo.args(&options.filter))
}
