//! A cgroup for each test, so that its socket programs see its sockets and no others.
//!
//! A socket belongs to the cgroup of the thread that made it. Threads can move only within a threaded subtree, so the
//! process lives in one of its own while any test runs.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

struct Subtree {
    path: PathBuf,
    users: usize,
    made: usize,
}

static SUBTREE: Mutex<Option<Subtree>> = Mutex::new(None);

pub(super) struct Cgroup(pub(super) PathBuf);

impl Cgroup {
    pub(super) fn new() -> Result<Self, String> {
        let mut guard = SUBTREE.lock().unwrap_or_else(PoisonError::into_inner);
        if guard.is_none() {
            let own = own_cgroup().ok_or("no cgroup2 file system is mounted")?;
            let path = own.join(format!("keelson-test-{}", std::process::id()));
            fs::create_dir(&path).map_err(|error| format!("cannot make {}: {error}", path.display()))?;
            fs::write(path.join("cgroup.procs"), "0").unwrap();
            *guard = Some(Subtree { path, users: 0, made: 0 });
        }
        let subtree = guard.as_mut().unwrap();
        (subtree.users, subtree.made) = (subtree.users + 1, subtree.made + 1);
        let path = subtree.path.join(subtree.made.to_string());
        fs::create_dir(&path).unwrap();
        fs::write(path.join("cgroup.type"), "threaded").unwrap();
        Ok(Self(path))
    }

    pub(super) fn within<T>(&self, action: impl FnOnce() -> T) -> T {
        fs::write(self.0.join("cgroup.threads"), "0").unwrap();
        let result = action();
        self.leave();
        result
    }

    fn leave(&self) {
        fs::write(self.0.with_file_name("cgroup.threads"), "0").unwrap();
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // A panic may have left the thread inside.
        self.leave();
        fs::remove_dir(&self.0).unwrap();
        let mut guard = SUBTREE.lock().unwrap_or_else(PoisonError::into_inner);
        guard.as_mut().unwrap().users -= 1;
        if let Some(Subtree { path, .. }) = guard.take_if(|subtree| subtree.users == 0) {
            fs::write(path.with_file_name("cgroup.procs"), "0").unwrap();
            remove_when_empty(&path);
        }
    }
}

/// A thread that is already exiting does not move with its process.
fn remove_when_empty(path: &Path) {
    super::eventually("the cgroup is removed", || fs::remove_dir(path).is_ok());
}

fn own_cgroup() -> Option<PathBuf> {
    let mounts = fs::read_to_string("/proc/self/mounts").ok()?;
    let mount = mounts.lines().find_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
        [_, folder, "cgroup2", ..] => Some(folder),
        _ => None,
    })?;
    let cgroups = fs::read_to_string("/proc/self/cgroup").ok()?;
    Some(Path::new(mount).join(cgroups.lines().find_map(|line| line.strip_prefix("0::/"))?))
}
