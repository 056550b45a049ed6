//! `cargo xtask package`: a .deb and a tarball with the same files.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Context;

use crate::{shell, up};

const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "share/bash-completion/completions/keelson"),
    ("zsh", "share/zsh/vendor-completions/_keelson"),
    ("fish", "share/fish/vendor_completions.d/keelson.fish"),
];
const COPIES: [(&str, &str); 5] = [
    ("packaging/systemd/keelson.target", "lib/systemd/system/keelson.target"),
    ("packaging/systemd/keelson@.service", "lib/systemd/system/keelson@.service"),
    ("packaging/proxy.yaml", "share/keelson/proxy.yaml"),
    ("docs/operations.md", "share/doc/keelson/operations.md"),
    ("LICENSE", "share/doc/keelson/copyright"),
];

#[derive(clap::Args, Debug)]
pub(crate) struct Options {
    /// Package this program [default: a release build]
    #[arg(long, value_name = "PATH")]
    program: Option<PathBuf>,
    /// Where the packages go [default: target/package]
    #[arg(long, value_name = "DIR")]
    output: Option<PathBuf>,
}

pub(crate) fn run(options: &Options) -> anyhow::Result<()> {
    let program = std::path::absolute(options.program.clone().map_or_else(up::build, Ok)?)?;
    let output = std::path::absolute(options.output.clone().unwrap_or_else(|| shell::root().join("target/package")))?;
    fs::create_dir_all(&output).with_context(|| format!("cannot make {}", output.display()))?;
    let banner = shell::output(Command::new(&program).arg("--version"))?;
    let version =
        banner.trim().strip_prefix("keelson ").with_context(|| format!("{} is not keelson", program.display()))?;

    let stage = tempfile::tempdir_in(&output)?;
    lay_out(&program, &stage.path().join("root/usr"))?;
    for package in [tarball(stage.path(), version, &output)?, deb(stage.path(), version, &output)?] {
        println!("{}", package.display());
    }
    Ok(())
}

fn lay_out(program: &Path, prefix: &Path) -> anyhow::Result<()> {
    let read = |path: &Path| fs::read(path).with_context(|| format!("cannot read {}", path.display()));
    put(&prefix.join("bin/keelson"), &read(program)?, 0o755)?;
    for (source, place) in COPIES {
        put(&prefix.join(place), &read(&shell::root().join(source))?, 0o644)?;
    }
    for (name, place) in COMPLETIONS {
        put(&prefix.join(place), shell::output(Command::new(program).args(["completions", name]))?.as_bytes(), 0o644)?;
    }
    Ok(())
}

fn put(path: &Path, content: &[u8], mode: u32) -> anyhow::Result<()> {
    let written = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(path, content));
    written
        .and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// The folders' modes would otherwise follow the builder's umask.
fn open_folders(root: &Path) -> anyhow::Result<()> {
    shell::run(Command::new("chmod").args(["-R", "u+rwX,go+rX,go-w"]).arg(root))
}

fn tarball(stage: &Path, version: &str, output: &Path) -> anyhow::Result<PathBuf> {
    let name = format!("keelson-{version}-{}-linux", std::env::consts::ARCH);
    let archive = output.join(format!("{name}.tar.gz"));
    open_folders(&stage.join("root"))?;
    let mut tar = Command::new("tar");
    tar.args(["--create", "--gzip", "--sort=name", "--owner=0", "--group=0", "--numeric-owner"]);
    tar.arg(format!("--transform=s,^usr,{name},")).arg("--file").arg(&archive).arg("-C").arg(stage.join("root"));
    shell::run(tar.arg("usr")).map(|()| archive)
}

fn deb(stage: &Path, version: &str, output: &Path) -> anyhow::Result<PathBuf> {
    let root = stage.join("root");
    let architecture = shell::output(Command::new("dpkg").arg("--print-architecture"))?;
    let (architecture, program) = (architecture.trim(), root.join("usr/bin/keelson"));
    // The program needs at most the C library that it was built against.
    let libc = shell::output(Command::new("getconf").arg("GNU_LIBC_VERSION"))?;
    let control = include_str!("../../packaging/debian/control")
        .replace("@VERSION@", version)
        .replace("@ARCHITECTURE@", architecture)
        .replace("@LIBC@", libc.trim().trim_start_matches("glibc "))
        .replace("@KIB@", &(program.metadata()?.len() / 1024).to_string());
    put(&root.join("DEBIAN/control"), control.as_bytes(), 0o644)?;
    put(&root.join("DEBIAN/postinst"), include_bytes!("../../packaging/debian/postinst"), 0o755)?;
    open_folders(&root)?;
    let package = output.join(format!("keelson_{version}_{architecture}.deb"));
    let mut dpkg = Command::new("dpkg-deb");
    shell::output(dpkg.args(["--root-owner-group", "-Zgzip", "-z6", "--build"]).arg(root).arg(&package))
        .map(|_| package)
}
