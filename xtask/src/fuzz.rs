//! `cargo xtask fuzz`: gives the tests named `fuzz_…` a new seed and more time. It builds what `cargo xtask test` does.

use std::time::SystemTime;

use crate::{packages, shell};

/// An input that makes a parser hoard memory ends its test, and not the machine.
const RUNNER: &str = "target.'cfg(unix)'.runner = 'prlimit --data=1073741824 --core=0'";

#[derive(clap::Args, Debug)]
pub(crate) struct Options {
    /// Run only the tests whose names go on with this, such as `protobuf`
    target: Option<String>,
    /// Processor time for each test
    #[arg(long, default_value_t = 30)]
    seconds: u32,
    /// Repeat the inputs of an earlier run [default: from the clock]
    #[arg(long)]
    seed: Option<u64>,
}

pub(crate) fn run(options: &Options) -> anyhow::Result<()> {
    packages::for_tests()?;
    let seed = options.seed.unwrap_or(SystemTime::UNIX_EPOCH.elapsed()?.as_secs());
    eprintln!("Fuzzing with --seed {seed}");
    let mut cargo = shell::cargo();
    cargo.args(["test", "--quiet", "--workspace", "--locked", "--lib", "--no-fail-fast", "--config", RUNNER]);
    cargo.env("KEELSON_FUZZ_SEED", seed.to_string()).env("KEELSON_FUZZ_SECONDS", options.seconds.to_string());
    shell::run(cargo.args(["--", "--nocapture", &format!("::fuzz_{}", options.target.as_deref().unwrap_or_default())]))
}
