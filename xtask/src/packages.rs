//! Installs the Debian or Ubuntu packages that are missing.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, ensure};

use crate::shell;

/// What shows that a package's job is done. Any source will do: Docker's containerd serves, and must not be replaced.
enum Sign {
    Program(&'static str),
    StaticProgram(&'static str),
    File(&'static str),
}

pub(crate) struct Package {
    name: &'static str,
    purpose: &'static str,
    sign: Sign,
}

const fn package(name: &'static str, sign: Sign, purpose: &'static str) -> Package {
    Package { name, purpose, sign }
}

pub(crate) const TO_RUN: &[Package] = &[
    package("protobuf-compiler", Sign::Program("protoc"), "builds the runtime client"),
    package("libprotobuf-dev", Sign::File("/usr/include/google/protobuf/descriptor.proto"), "builds the etcd client"),
    package("containerd", Sign::Program("containerd"), "the container runtime"),
    package("runc", Sign::Program("runc"), "starts containers"),
    package("catatonit", Sign::Program("catatonit"), "becomes the sandbox image"),
    package("busybox-static", Sign::StaticProgram("busybox"), "becomes the demo image"),
    package("iptables", Sign::Program("iptables-restore"), "the iptables proxy mode"),
];

const TO_TEST: &[Package] = &[
    package("curl", Sign::Program("curl"), "calls load balancers and Ingresses"),
    package("iproute2", Sign::Program("ip"), "wires the tests' namespaces"),
    package("bpftool", Sign::Program("bpftool"), "counts the entries of BPF maps, to find leaks"),
    package("nftables", Sign::Program("nft"), "sets up egress, and shows the tests what is in the kernel"),
    package("containernetworking-plugins", Sign::File("/usr/lib/cni/ptp"), "stands in for Keelson's CNI plugin"),
    package("dbus-daemon", Sign::Program("dbus-daemon"), "carries a test's notice of a shutdown"),
    package("crun", Sign::Program("crun"), "stands in for runc"),
    package("slirp4netns", Sign::Program("slirp4netns"), "carries pods' egress"),
];

pub(crate) const FOR_GUEST: &[Package] = &[
    package("qemu-system-x86", Sign::Program("qemu-system-x86_64"), "emulates the guest"),
    package("ipvsadm", Sign::Program("ipvsadm"), "sets IPVS up as kube-proxy does"),
    package("kmod", Sign::Program("depmod"), "loads the guest's kernel modules"),
];

impl Package {
    fn is_present(&self) -> bool {
        let is_static = |path| Command::new("ldd").arg(path).output().is_ok_and(|listing| !listing.status.success());
        match self.sign {
            Sign::Program(name) => shell::find(name).is_some(),
            Sign::File(path) => Path::new(path).exists(),
            Sign::StaticProgram(name) => shell::find(name).is_some_and(is_static),
        }
    }
}

pub(crate) fn install<'a>(needed: impl IntoIterator<Item = &'a Package>) -> anyhow::Result<()> {
    let missing: Vec<_> = needed.into_iter().filter(|package| !package.is_present()).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let list: String = missing.iter().map(|package| format!("\n  {:18} {}", package.name, package.purpose)).collect();
    ensure!(shell::find("apt-get").is_some(), "there is no apt-get; install your distribution's equivalents of:{list}");
    eprintln!("Installing with apt-get, as root:{list}");
    let apt = |words: &[&str]| {
        let mut command = shell::as_root("env")?;
        command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]).args(words);
        anyhow::Ok(command)
    };
    // One broken source among the user's fails the update, and need not stop the install.
    shell::run(&mut apt(&["update"])?).unwrap_or_else(|error| eprintln!("warning: {error}"));
    shell::run(apt(&["install", "--no-install-recommends"])?.args(missing.iter().map(|package| package.name)))
}

/// Unpacks a package into `root` without installing it, so that nothing of it starts or changes the machine.
pub(crate) fn unpack(package: &str, root: &Path) -> anyhow::Result<()> {
    eprintln!("Unpacking {package} into {}.", root.display());
    let parent = root.parent().unwrap_or(root);
    std::fs::create_dir_all(parent)?;
    let scratch = tempfile::tempdir_in(parent)?;
    shell::run(
        Command::new("apt-get").args(["-qq", "-oAPT::Sandbox::User=root", "download", package]).current_dir(&scratch),
    )?;
    let archive = std::fs::read_dir(&scratch)?.next().context("apt downloaded nothing")??.path();
    shell::run(Command::new("dpkg-deb").arg("--extract").arg(archive).arg(scratch.path().join("root")))?;
    Ok(std::fs::rename(scratch.path().join("root"), root)?)
}

/// All that the tests need.
pub(crate) fn for_tests() -> anyhow::Result<()> {
    install(TO_RUN.iter().chain(TO_TEST))?;
    // Installed, this one would start a registry of its own.
    let registry = shell::root().join("target/docker-registry");
    if !registry.exists() {
        unpack("docker-registry", &registry)
            .context("cannot fetch a registry to test pulls with; try `apt-get update`")?;
    }
    // So would this one an etcd.
    let etcd = shell::root().join("target/etcd-server");
    if !etcd.exists() && shell::find("etcd").is_none() {
        unpack("etcd-server", &etcd).context("cannot fetch an etcd to test with; try `apt-get update`")?;
    }
    Ok(())
}
