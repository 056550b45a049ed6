//! `cargo xtask test`.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, ensure};

use crate::{guest, packages, shell};

#[derive(clap::Args, Debug)]
pub(crate) struct Options {
    /// Run only the tests whose names contain this
    filter: Option<String>,
    /// Run the dataplane suite in an emulated machine, whose kernel has IPVS and SCTP
    #[arg(long)]
    guest: bool,
    /// Run the kubelet under a real systemd in the emulated machine: its cgroup driver, and a shutdown
    #[arg(long, conflicts_with_all = ["guest", "filter"])]
    systemd: bool,
}

pub(crate) fn run(options: &Options) -> anyhow::Result<()> {
    packages::for_tests()?;
    let mut cargo = shell::cargo();
    cargo.args(["test", "--workspace", "--locked", "--no-fail-fast"]);
    if options.systemd {
        return under_systemd(&mut cargo);
    }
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

fn under_systemd(tests: &mut Command) -> anyhow::Result<()> {
    ensure!(Path::new("/usr/lib/systemd/systemd").exists(), "the guest runs this machine's systemd, and it has none");
    let built = |cargo: &mut Command, name: &str| {
        let path = shell::executables(cargo)?.remove(name).with_context(|| format!("cargo built no {name}"))?;
        anyhow::Ok(path.to_string_lossy().into_owned())
    };
    let tests = built(tests.arg("--no-run"), "keelson_node")?;
    let program = built(shell::cargo().args(["build", "--locked", "--bin", "keelson"]), "keelson")?;
    let script = shell::root().join("xtask/src/guest-systemd.sh").to_string_lossy().into_owned();
    guest::run(&guest::Options { command: vec!["sh".into(), script, program, tests] })
}
