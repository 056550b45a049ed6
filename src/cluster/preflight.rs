//! Checks, before anything is made, that this machine can run the cluster that was asked for.

use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use keelson_proxy::Mode;
use procfs::process::Process;

use super::cgroups::Cgroups;
use super::egress;
use super::layout::Layout;
use super::spec::Spec;
use super::topology::IpFamily;

/// Where the search for a free port starts: clear of 6443, which another Kubernetes on this machine may want later.
const FIRST_API_PORT: u16 = 7443;
const CAP_SYS_RESOURCE: u32 = 24;

/// What the cluster has to know of the machine.
pub(crate) struct Machine {
    pub(super) cgroups: Cgroups,
    pub(super) runtime: PathBuf,
    /// The program that holds each pod's namespaces open.
    pub(crate) sandbox_program: PathBuf,
    pub(super) may_raise_limits: bool,
    pub(super) has_apparmor: bool,
}

pub(crate) fn require_root() -> anyhow::Result<()> {
    ensure!(
        nix::unistd::geteuid().is_root(),
        "this needs root, since a cluster is made of namespaces and cgroups; run it with sudo"
    );
    Ok(())
}

pub(super) fn inspect(spec: &Spec, runtime: &Path) -> anyhow::Result<Machine> {
    check_kernel(spec, &Cgroups::find()?)?;
    if spec.egress {
        program(egress::PROGRAM, "slirp4netns")?;
        program("nft", "nftables")?;
    }
    survey(spec.proxy_mode, runtime)
}

pub(crate) fn survey(mode: Mode, runtime: &Path) -> anyhow::Result<Machine> {
    for (name, package) in needed_programs(mode) {
        program(name, package)?;
    }
    let may_raise_limits = Process::myself()?.status()?.capeff >> CAP_SYS_RESOURCE & 1 == 1;
    Ok(Machine {
        cgroups: Cgroups::find()?,
        runtime: program(runtime, "runc")?,
        sandbox_program: program("catatonit", "catatonit")?,
        may_raise_limits,
        has_apparmor: may_raise_limits && find("apparmor_parser".as_ref()).is_some(),
    })
}

fn check_kernel(spec: &Spec, cgroups: &Cgroups) -> anyhow::Result<()> {
    for kind in ["net", "mnt", "pid", "uts", "ipc"] {
        ensure!(
            Path::new("/proc/self/ns").join(kind).exists(),
            "this kernel has no {kind} namespaces; use a distribution's kernel"
        );
    }
    ensure!(!cgroups.is_empty(), "no cgroups are mounted; try `mount -t cgroup2 none /sys/fs/cgroup`");
    ensure!(
        spec.proxy_mode != Mode::Ebpf || cgroups.unified().is_some(),
        "the ebpf proxy mode needs cgroup2 under /sys/fs/cgroup; mount it, or use --proxy-mode iptables"
    );
    ensure!(
        spec.ip_family != IpFamily::Dual || Path::new("/proc/sys/net/ipv6").exists(),
        "this kernel has no IPv6; enable it, or use --ip-family ipv4"
    );
    Ok(())
}

/// Each with the Debian package that holds it.
fn needed_programs(mode: Mode) -> impl Iterator<Item = (&'static str, &'static str)> {
    let for_mode = (mode == Mode::Iptables).then_some(("iptables-restore", "iptables"));
    ["containerd", "containerd-shim-runc-v2", "ctr"].map(|name| (name, "containerd")).into_iter().chain(for_mode)
}

pub(super) fn program(name: impl AsRef<Path>, package: &str) -> anyhow::Result<PathBuf> {
    let name = name.as_ref();
    find(name).with_context(|| format!("cannot find the program {}; try `apt-get install {package}`", name.display()))
}

/// The absolute path of a program that is given by its name or a path.
pub(crate) fn find(program: &Path) -> Option<PathBuf> {
    let candidates = match program.components().count() {
        1 => std::env::split_paths(&std::env::var_os("PATH")?).map(|folder| folder.join(program)).collect(),
        _ => vec![program.to_owned()],
    };
    let runnable =
        |path: &PathBuf| path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0);
    std::path::absolute(candidates.into_iter().find(runnable)?).ok()
}

/// The absolute path of a folder that holds the standard CNI plugins.
pub(super) fn standard_plugins(folder: &Path) -> anyhow::Result<PathBuf> {
    let folder = std::path::absolute(folder)?;
    for plugin in ["ptp", "host-local", "loopback"] {
        program(folder.join(plugin), "containernetworking-plugins")?;
    }
    Ok(folder)
}

pub(super) fn api_port(wanted: Option<u16>) -> anyhow::Result<u16> {
    let probe = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).map(|_| port);
    // Nothing listens on the port of a cluster that is kept, or whose API server is stopped, but it will need it again.
    let of_others = Vec::from_iter(Layout::all().filter_map(|layout| Some(Spec::load(&layout).ok()?.api_port)));
    let mut candidates = (FIRST_API_PORT..FIRST_API_PORT + 1000).filter(|port| !of_others.contains(port));
    match wanted {
        Some(port) => probe(port).with_context(|| {
            format!("cannot use port {port} of 127.0.0.1 (free it, or choose another with --api-port)")
        }),
        None => match candidates.find_map(|port| probe(port).ok()) {
            Some(port) => Ok(port),
            None => bail!("no port from {FIRST_API_PORT} on can be used on 127.0.0.1; choose one with --api-port"),
        },
    }
}
