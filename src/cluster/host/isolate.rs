//! Turns the first process of a new PID namespace into a host of its own.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::Path;

use anyhow::Context;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};

use crate::cluster::layout::Layout;
use crate::cluster::spec::Spec;
use crate::cluster::topology::Host;

/// Upstream's kubelet rewrites these, and they belong to the whole machine.
const MACHINE_WIDE_SYSCTLS: [&str; 6] = [
    "vm/overcommit_memory",
    "vm/panic_on_oom",
    "kernel/panic",
    "kernel/panic_on_oops",
    "kernel/keys/root_maxkeys",
    "kernel/keys/root_maxbytes",
];

pub(super) fn isolate(layout: &Layout, spec: &Spec, host: Host) -> anyhow::Result<()> {
    nix::unistd::setsid().context("cannot leave the terminal")?;
    let own = CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWUTS | CloneFlags::CLONE_NEWIPC;
    unshare(own).context("cannot make namespaces")?;
    nix::unistd::sethostname(host.to_string()).context("cannot set the host name")?;

    // Private first, so that nothing mounted here reaches the machine; shared after, as mount propagation to pods needs.
    propagate(MsFlags::MS_PRIVATE)?;
    mount_new("proc", "/proc", None)?;
    mount_new("tmpfs", "/run", Some("mode=755"))?;
    if Path::new("/sys/fs/bpf").exists() {
        mount_new("bpf", "/sys/fs/bpf", Some("mode=700"))?;
    }
    own_state(layout, host)?;
    if spec.kubelet.is_some() {
        shadow_sysctls()?;
    }
    hide_unified_controllers()?;
    propagate(MsFlags::MS_SHARED)?;
    route_packets()
}

/// Gives the host a `/var/lib` and `/var/log` of its own, so that its programs can use their usual paths.
fn own_state(layout: &Layout, host: Host) -> anyhow::Result<()> {
    let cluster = File::open(&layout.root)?;
    for (name, place) in [("var-log", "/var/log"), ("var-lib", "/var/lib")] {
        fs::create_dir_all(layout.host(host).join(name))?;
        bind(&layout.host(host).join(name), place.as_ref())?;
    }
    // That has hidden the cluster's own folder, which is still open.
    fs::create_dir_all(&layout.root)?;
    bind(format!("/proc/self/fd/{}", cluster.as_raw_fd()).as_ref(), &layout.root)
}

fn shadow_sysctls() -> anyhow::Result<()> {
    for name in MACHINE_WIDE_SYSCTLS {
        let (real, copy) = (Path::new("/proc/sys").join(name), Path::new("/run").join(name.replace('/', ".")));
        if let Ok(value) = fs::read(&real) {
            fs::write(&copy, value)?;
            bind(&copy, &real)?;
        }
    }
    Ok(())
}

/// crun refuses to run where cgroup2 is mounted beside v1 and has a controller, which no runtime uses there.
fn hide_unified_controllers() -> anyhow::Result<()> {
    let controllers = Path::new("/sys/fs/cgroup/unified/cgroup.controllers");
    if controllers.exists() { bind("/dev/null".as_ref(), controllers) } else { Ok(()) }
}

/// These settings belong to the network namespace.
fn route_packets() -> anyhow::Result<()> {
    fs::write("/proc/sys/net/ipv4/ip_forward", "1").context("cannot turn forwarding on")?;
    let ipv6 = Path::new("/proc/sys/net/ipv6/conf");
    if ipv6.exists() {
        // Every address is handed out once, and looking for a duplicate would keep each new link silent for a second.
        for (setting, value) in [("all/forwarding", "1"), ("default/accept_dad", "0")] {
            fs::write(ipv6.join(setting), value).with_context(|| format!("cannot set IPv6 {setting}"))?;
        }
    }
    Ok(())
}

fn propagate(how: MsFlags) -> anyhow::Result<()> {
    mount(None::<&str>, "/", None::<&str>, how | MsFlags::MS_REC, None::<&str>).context("cannot set mount propagation")
}

fn mount_new(kind: &str, place: &str, options: Option<&str>) -> anyhow::Result<()> {
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
    mount(Some(kind), place, Some(kind), flags, options).with_context(|| format!("cannot mount {kind} on {place}"))
}

fn bind(source: &Path, place: &Path) -> anyhow::Result<()> {
    let bound = mount(Some(source), place, None::<&str>, MsFlags::MS_BIND, None::<&str>);
    bound.with_context(|| format!("cannot mount {} on {}", source.display(), place.display()))
}
