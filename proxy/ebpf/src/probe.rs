//! What the machine must have.

use std::path::Path;

use aya::util::KernelVersion;
use keelson_dataplane::{Error, Mode, Result};
use nix::sys::statfs::{BPF_FS_MAGIC, CGROUP2_SUPER_MAGIC, FsType, statfs};

use crate::{Config, sys};

pub(crate) fn check(config: &Config) -> Result<()> {
    let missing = |reason: String| Err(Error::unavailable(Mode::Ebpf, reason));
    // TCX came with 6.6, and the source address in a program's route lookup with 6.7.
    if let Ok(running) = KernelVersion::current()
        && running < KernelVersion::new(6, 7, 0)
    {
        return missing(format!("it needs Linux 6.7, and this is {running}; use nftables or iptables mode"));
    }
    let mount = config.pin_path.parent().unwrap_or(&config.pin_path);
    if !lies_on(mount, BPF_FS_MAGIC) {
        return missing(format!("{0} is not a BPF file system; run `mount -t bpf bpf {0}`", mount.display()));
    }
    if !lies_on(&config.cgroup_path, CGROUP2_SUPER_MAGIC) {
        return missing(format!("{} is not a cgroup2 folder; set --cgroup-path", config.cgroup_path.display()));
    }
    sys::open_pinned(&config.pin_path.join("probe"))
        .map(drop)
        .or_else(|error| missing(format!("the bpf system call fails ({error}); run the proxy as root")))
}

pub(crate) fn lies_on(path: &Path, kind: FsType) -> bool {
    statfs(path).is_ok_and(|found| found.filesystem_type() == kind)
}
