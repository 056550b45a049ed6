//! Builds the committed BPF objects from `ebpf/programs`, or checks that they are what the sources give.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::shell;

const TARGET: &str = "bpfel-unknown-none";
const OBJECTS: [&str; 2] = ["programs", "policy"];

#[derive(clap::Args, Debug)]
pub(crate) struct Options {
    /// Check the format and lints, and compare a fresh build with the committed objects instead of replacing them
    #[arg(long)]
    check: bool,
    /// The `library` folder of rust-src, if the toolchain does not have that component
    #[arg(long, value_name = "FOLDER")]
    rust_src: Option<PathBuf>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let build = Build::new(options)?;
    if options.check {
        shell::run(shell::cargo().args(["fmt", "--check"]).current_dir(&build.workspace))?;
        shell::run(build.cargo("clippy").args(["--", "--deny", "warnings"]))?;
    }
    shell::run(&mut build.cargo("build"))?;
    OBJECTS.into_iter().try_for_each(|name| deliver(name, &build.object(name)?, options))
}

fn deliver(name: &str, object: &[u8], options: &Options) -> Result<()> {
    let committed = shell::root().join(format!("ebpf/{name}.o"));
    if options.check {
        let same = fs::read(&committed).with_context(|| format!("cannot read {}", committed.display()))? == object;
        ensure!(same, "{} is not what its sources give: run `cargo xtask bpf` and commit it", committed.display());
        println!("{} matches its sources", committed.display());
    } else {
        fs::write(&committed, object).with_context(|| format!("cannot write {}", committed.display()))?;
        println!("wrote {} ({} bytes)", committed.display(), object.len());
    }
    Ok(())
}

struct Build {
    workspace: PathBuf,
    rust_src: PathBuf,
    flags: Vec<String>,
}

impl Build {
    fn new(options: &Options) -> Result<Self> {
        shell::output(Command::new("bpf-linker").arg("--version"))
            .context("bpf-linker is missing: docs/ebpf.md says how to install it")?;
        let workspace = shell::root().join("ebpf/programs");
        let rust_src = find_rust_src(options)?;
        let mut flags: Vec<_> =
            [r#"--cfg=bpf_target_arch="x86_64""#, "-Clink-arg=--btf", "-Ctarget-cpu=v3"].map(String::from).into();
        // The object's line information names its source files, and must not depend on where they lie.
        let mut places = vec![(rust_src.clone(), "/rust"), (workspace.clone(), "/programs")];
        places.extend(registry_folders(&workspace)?.into_iter().map(|folder| (folder, "/crates")));
        flags.extend(places.iter().map(|(from, to)| format!("--remap-path-prefix={}={to}", from.display())));
        Ok(Self { workspace, rust_src, flags })
    }

    fn cargo(&self, verb: &str) -> Command {
        let mut command = shell::cargo();
        // The caller's build settings are for the main workspace, and would change the bytes.
        for (name, _) in std::env::vars_os() {
            let prefixes =
                ["CARGO_BUILD_", "CARGO_INCREMENTAL", "CARGO_PROFILE_", "CARGO_RESOLVER_", "CARGO_UNSTABLE_"];
            if prefixes.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
                command.env_remove(name);
            }
        }
        command
            .current_dir(&self.workspace)
            .args([verb, "--release", "--locked", "--target", TARGET, "-Zbuild-std=core", "--target-dir", "target"])
            // The target has no prebuilt `core`, and building it is not stable yet.
            .env("RUSTC_BOOTSTRAP", "1")
            .env("__CARGO_TESTS_ONLY_SRC_ROOT", &self.rust_src)
            .env("CARGO_ENCODED_RUSTFLAGS", self.flags.join("\x1f"));
        command
    }

    /// What was built, with BTF but without DWARF.
    fn object(&self, name: &str) -> Result<Vec<u8>> {
        let built = self.workspace.join("target").join(TARGET).join("release").join(name);
        let stripped = built.with_extension("o");
        shell::run(Command::new("llvm-objcopy-22").arg("--strip-debug").args([&built, &stripped]))?;
        fs::read(&stripped).with_context(|| format!("cannot read {}", stripped.display()))
    }
}

fn find_rust_src(options: &Options) -> Result<PathBuf> {
    let folder = match &options.rust_src {
        Some(folder) => std::path::absolute(folder)?,
        None => {
            let sysroot = shell::output(Command::new("rustc").args(["--print", "sysroot"]))?;
            Path::new(sysroot.trim()).join("lib/rustlib/src/rust/library")
        }
    };
    ensure!(
        folder.join("core/Cargo.toml").is_file(),
        "{} does not hold the standard library's source: run `rustup component add rust-src`, or pass --rust-src",
        folder.display()
    );
    Ok(folder)
}

/// The folders into which Cargo has unpacked the programs' dependencies.
fn registry_folders(workspace: &Path) -> Result<Vec<PathBuf>> {
    let mut metadata = shell::cargo();
    metadata.args(["metadata", "--format-version=1", "--locked"]).current_dir(workspace);
    let metadata: serde_json::Value = serde_json::from_str(&shell::output(&mut metadata)?)?;
    let packages = metadata["packages"].as_array().context("`cargo metadata` lists no packages")?;
    let mut folders: Vec<_> = packages
        .iter()
        .filter(|package| !package["source"].is_null())
        .filter_map(|package| Some(Path::new(package["manifest_path"].as_str()?).ancestors().nth(2)?.to_owned()))
        .collect();
    folders.sort();
    folders.dedup();
    Ok(folders)
}
