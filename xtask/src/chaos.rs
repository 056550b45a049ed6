//! `cargo xtask chaos`. The harness is a test in `tests/cluster/chaos`, so that this crate stays quick to build.

use anyhow::Context;

use crate::{packages, shell};

#[derive(clap::Args, Debug)]
pub(crate) struct Options {
    /// Decides the faults, their order and their lengths
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// How many faults to inflict
    #[arg(long, value_name = "N", default_value_t = 200)]
    faults: u32,
    /// With 3, one of them is lost for good before the first fault
    #[arg(long, value_name = "N", default_value = "1", value_parser = ["1", "3"])]
    control_planes: String,
    /// Run a release build
    #[arg(long)]
    release: bool,
}

pub(crate) fn run(options: &Options) -> anyhow::Result<()> {
    packages::for_tests()?;
    let mut cargo = shell::cargo();
    cargo.args(["test", "--workspace", "--locked", "--no-run", "--test", "cluster"]);
    cargo.args(options.release.then_some("--release"));
    let suite = shell::executables(&mut cargo)?.remove("cluster").context("cargo built no cluster suite")?;
    // Through `env`, because sudo passes no variables on.
    let mut run = shell::as_root("env")?;
    run.arg(format!("KEELSON_CHAOS_SEED={}", options.seed));
    run.arg(format!("KEELSON_CHAOS_FAULTS={}", options.faults));
    run.arg(format!("KEELSON_CHAOS_CONTROL_PLANES={}", options.control_planes));
    shell::run(run.arg(suite).args(["--nocapture", "chaos::faults_"]))
}
