//! The cluster's subtree in each of the machine's cgroup hierarchies: `keelson-NAME/HOST/system` holds a host's own
//! processes, and its kubelet makes `kubepods` beside that.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::Context;
use nix::unistd::Pid;
use procfs::process::Process;
use walkdir::WalkDir;

use super::layout::Layout;
use super::topology::Host;

pub(super) fn of_cluster(layout: &Layout) -> PathBuf {
    format!("keelson-{}", layout.name).into()
}

/// Relative to the root of a hierarchy.
pub(super) fn of_host(layout: &Layout, host: Host) -> PathBuf {
    of_cluster(layout).join(host.to_string())
}

struct Hierarchy {
    mount: PathBuf,
    unified: bool,
}

impl Hierarchy {
    /// Makes `path` fit to hold processes, with the controllers that its parent has.
    fn make(&self, path: &Path) -> io::Result<()> {
        let mut folder = self.mount.clone();
        for step in path {
            let parent = folder.clone();
            folder.push(step);
            if folder.exists() {
                continue;
            }
            if self.unified && parent != self.mount {
                let offered = fs::read_to_string(parent.join("cgroup.controllers"))?;
                let all: String = offered.split_whitespace().map(|name| format!("+{name} ")).collect();
                fs::write(parent.join("cgroup.subtree_control"), all)?;
            }
            fs::create_dir(&folder)?;
            // A new v1 cpuset is empty, and takes no process until it is given CPUs and memory nodes.
            for file in ["cpuset.cpus", "cpuset.mems"].iter().filter(|file| !self.unified && parent.join(file).exists())
            {
                fs::write(folder.join(file), fs::read(parent.join(file))?)?;
            }
        }
        Ok(())
    }
}

pub(crate) struct Cgroups(Vec<Hierarchy>);

impl Cgroups {
    pub(crate) fn find() -> anyhow::Result<Self> {
        let mounts = Process::myself().and_then(|process| process.mountinfo()).context("cannot list the mounts")?;
        let cgroups = mounts
            .into_iter()
            .filter(|m| m.fs_type.starts_with("cgroup") && m.mount_point.starts_with("/sys/fs/cgroup"));
        Ok(Self(cgroups.map(|m| Hierarchy { unified: m.fs_type == "cgroup2", mount: m.mount_point }).collect()))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn unified(&self) -> Option<&Path> {
        self.0.iter().find(|hierarchy| hierarchy.unified).map(|hierarchy| hierarchy.mount.as_path())
    }

    pub(super) fn make(&self, layout: &Layout, host: Host) -> anyhow::Result<()> {
        self.make_at(&of_host(layout, host).join("system"))
    }

    pub(crate) fn make_at(&self, path: &Path) -> anyhow::Result<()> {
        self.0.iter().try_for_each(|hierarchy| {
            let made = hierarchy.make(path);
            made.with_context(|| {
                format!("cannot make a cgroup in {}; is it mounted read-only?", hierarchy.mount.display())
            })
        })
    }

    /// Moves this process to `host`, and so all that it starts.
    pub(super) fn join(&self, layout: &Layout, host: Host) -> anyhow::Result<()> {
        self.0.iter().try_for_each(|hierarchy| {
            let members = hierarchy.mount.join(of_host(layout, host)).join("system/cgroup.procs");
            fs::write(&members, "0").with_context(|| format!("cannot join {}", members.display()))
        })
    }

    /// `top` and all below it, children first.
    fn folders(&self, top: &Path) -> impl Iterator<Item = PathBuf> {
        let trees = self.0.iter().map(move |hierarchy| WalkDir::new(hierarchy.mount.join(top)).contents_first(true));
        trees.flatten().flatten().filter(|entry| entry.file_type().is_dir()).map(|entry| entry.into_path())
    }

    pub(super) fn exist(&self, layout: &Layout) -> bool {
        self.0.iter().any(|hierarchy| hierarchy.mount.join(of_cluster(layout)).exists())
    }

    pub(super) fn processes(&self, top: &Path) -> Vec<Pid> {
        let lists = self.folders(top).filter_map(|folder| fs::read_to_string(folder.join("cgroup.procs")).ok());
        let ids = lists.flat_map(|list| list.lines().filter_map(|id| id.parse().ok()).collect::<Vec<i32>>());
        // A process that this PID namespace cannot see is listed as 0, which `kill` would take for our own group.
        let ids: std::collections::BTreeSet<_> = ids.filter(|id| *id > 0).collect();
        ids.into_iter().map(Pid::from_raw).collect()
    }

    pub(crate) fn remove_if_empty(&self, path: &Path) {
        self.0.iter().for_each(|hierarchy| drop(fs::remove_dir(hierarchy.mount.join(path))));
    }

    pub(super) fn remove(&self, top: &Path) -> anyhow::Result<()> {
        self.folders(top).try_for_each(|folder| match fs::remove_dir(&folder) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(error).with_context(|| format!("cannot remove {}", folder.display()))
            }
            _ => Ok(()),
        })
    }
}
