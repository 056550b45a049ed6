//! Makes, limits and removes cgroups in the kernel, on v1 and v2. Everything here blocks.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use cgroups_rs::fs::cpu::CpuController;
use cgroups_rs::fs::hierarchies::{UNIFIED_MOUNTPOINT, V1, V2, is_cgroup2_unified_mode};
use cgroups_rs::fs::hugetlb::HugeTlbController;
use cgroups_rs::fs::memory::MemController;
use cgroups_rs::fs::pid::PidController;
use cgroups_rs::fs::{Cgroup, MaxValue};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::Limits;
use crate::error::{At, Result};

/// The controllers that a pod's cgroup sets or reads. The runtime adds it to the other hierarchies.
const CONTROLLERS: [&str; 5] = ["cpu", "cpuacct", "memory", "pids", "hugetlb"];
/// The pauses while killed processes leave a cgroup.
const KILL_PAUSES_MILLIS: [u64; 8] = [1, 2, 5, 10, 50, 100, 500, 1000];

/// Where cgroups are mounted, read once: a busy node's mount table is long.
pub(crate) struct Hierarchy {
    v1: Option<V1>,
    mounts: Vec<Mount>,
}

struct Mount {
    point: PathBuf,
    controllers: Vec<String>,
}

impl Hierarchy {
    pub(crate) fn detect() -> Result<Self> {
        let hierarchy = if is_cgroup2_unified_mode() {
            let list = Path::new(UNIFIED_MOUNTPOINT).join("cgroup.controllers");
            let controllers = fs::read_to_string(&list).at("read", &list)?.split_whitespace().map(Into::into).collect();
            Self { v1: None, mounts: vec![Mount { point: UNIFIED_MOUNTPOINT.into(), controllers }] }
        } else {
            let table = procfs::process::Process::myself().and_then(|myself| myself.mountinfo());
            let mounts = (table.at("read", "/proc/self/mountinfo")?.into_iter())
                .filter(|it| it.fs_type.starts_with("cgroup") && it.mount_point.starts_with(UNIFIED_MOUNTPOINT))
                .map(|it| Mount { point: it.mount_point, controllers: it.super_options.into_keys().collect() });
            Self { v1: Some(V1::new()), mounts: mounts.collect() }
        };
        match ["cpu", "memory"].into_iter().find(|name| !hierarchy.has_controller(name)) {
            Some(name) => Err(format!("the kernel offers no {name} controller")).at("use", UNIFIED_MOUNTPOINT),
            None => Ok(hierarchy),
        }
    }

    pub(crate) fn is_v2(&self) -> bool {
        self.v1.is_none()
    }

    pub(crate) fn has_controller(&self, name: &str) -> bool {
        self.mount(name).is_some()
    }

    /// Whether the kernel accounts swap. The root of v2 has no such file, so its children are asked too.
    pub(crate) fn limits_swap(&self) -> bool {
        let root = self.folder("memory", "");
        let has_limit = |child: &PathBuf| child.join("memory.swap.max").exists();
        root.join("memory.memsw.limit_in_bytes").exists() || children(&root).iter().chain([&root]).any(has_limit)
    }

    /// Where the files of `controller` are for the cgroup `path`.
    pub(crate) fn folder(&self, controller: &str, path: &str) -> PathBuf {
        let root = self.mount(controller).map_or(Path::new(UNIFIED_MOUNTPOINT), |mount| &mount.point);
        root.join(path.trim_start_matches('/'))
    }

    pub(super) fn exists(&self, path: &str) -> bool {
        self.folder("cpu", path).exists()
    }

    /// The names of the cgroups just below `path`.
    pub(crate) fn children(&self, path: &str) -> Vec<String> {
        child_names(&self.folder("memory", path)).collect()
    }

    /// Also those that a crash has left in some hierarchies only.
    pub(super) fn children_anywhere(&self, path: &str) -> BTreeSet<String> {
        self.mounts.iter().flat_map(|mount| child_names(&mount.point.join(path))).collect()
    }

    pub(crate) fn processes(&self, path: &str) -> Vec<Pid> {
        processes(&self.folder("memory", path))
    }

    /// Creates the cgroup if need be, and sets its limits.
    pub(super) fn apply(&self, path: &str, limits: &Limits) -> Result<()> {
        let cgroup = match &self.v1 {
            Some(v1) => {
                Cgroup::load_with_specified_controllers(Box::new(v1.clone()), path, CONTROLLERS.map(Into::into).into())
            }
            None => Cgroup::load(Box::new(V2::new()), path),
        };
        cgroup.create().at("create the cgroup", path)?;
        set_limits(&cgroup, limits).at("set the limits of the cgroup", path)
    }

    /// Removes a cgroup and its children from every hierarchy, killing what runs in them.
    pub(super) fn destroy(&self, path: &str) -> Result<()> {
        let mut busy: Vec<_> = self.mounts.iter().map(|mount| mount.point.join(path)).collect();
        for pause in KILL_PAUSES_MILLIS {
            busy.retain(|folder| remove_tree(folder).is_err());
            if busy.is_empty() {
                return Ok(());
            }
            busy.iter().for_each(|folder| kill_tree(folder));
            std::thread::sleep(Duration::from_millis(pause));
        }
        busy.iter().try_for_each(|folder| remove_tree(folder).at("remove the cgroup", folder))
    }

    fn mount(&self, controller: &str) -> Option<&Mount> {
        self.mounts.iter().find(|mount| mount.controllers.iter().any(|name| name == controller))
    }
}

fn set_limits(cgroup: &Cgroup, limits: &Limits) -> cgroups_rs::fs::error::Result<()> {
    let or_unlimited = |limit: Option<u64>| limit.and_then(|limit| i64::try_from(limit).ok()).unwrap_or(-1);
    if let Some(cpu) = cgroup.controller_of::<CpuController>() {
        cpu.set_shares(limits.cpu_weight(cgroup.v2()))?;
        limits.quota.map_or(Ok(()), |quota| cpu.set_cfs_period(quota.period))?;
        cpu.set_cfs_quota(or_unlimited(limits.quota.map(|quota| quota.time)))?;
    }
    if let Some(memory) = cgroup.controller_of::<MemController>() {
        memory.set_limit(or_unlimited(limits.memory))?;
    }
    if let Some(pids) = cgroup.controller_of::<PidController>() {
        pids.set_pid_max(limits.pids.map_or(MaxValue::Max, |limit| MaxValue::Value(limit.cast_signed())))?;
    }
    if let Some(huge_pages) = cgroup.controller_of::<HugeTlbController>() {
        limits.huge_pages.iter().try_for_each(|(size, limit)| huge_pages.set_limit_in_bytes(size, *limit))?;
    }
    Ok(())
}

fn children(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path()).collect()
}

fn child_names(folder: &Path) -> impl Iterator<Item = String> + use<> {
    children(folder).into_iter().filter_map(|child| Some(child.file_name()?.to_str()?.to_owned()))
}

fn processes(folder: &Path) -> Vec<Pid> {
    let list = fs::read_to_string(folder.join("cgroup.procs")).unwrap_or_default();
    // A process outside our PID namespace is listed as 0, which `kill` would take for our own group.
    list.lines().filter_map(|line| line.parse().ok()).filter(|pid| *pid > 0).map(Pid::from_raw).collect()
}

fn remove_tree(folder: &Path) -> io::Result<()> {
    let remove = || match fs::remove_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other,
    };
    remove().or_else(|_| children(folder).iter().try_for_each(|child| remove_tree(child)).and_then(|()| remove()))
}

/// Failures show in the removal that follows.
fn kill_tree(folder: &Path) {
    let write = |file: &str, text: &str| {
        let file = fs::OpenOptions::new().write(true).open(folder.join(file));
        file.and_then(|mut file| io::Write::write_all(&mut file, text.as_bytes())).is_ok()
    };
    if write("cgroup.kill", "1") {
        return;
    }
    for pid in processes(folder) {
        let _ = kill(pid, Signal::SIGKILL);
    }
    // On v1 a frozen process does not die.
    write("freezer.state", "THAWED");
    children(folder).iter().for_each(|child| kill_tree(child));
}
