//! Where a cluster keeps its files.

use std::fmt;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, ensure};

use super::component::Component;
use super::topology::Host;

pub(super) const STATE_PARENT: &str = "/var/lib";

/// A name that is safe in a path and a cgroup, and short enough for a socket's path.
#[derive(Clone, Debug)]
pub(crate) struct ClusterName(String);

impl FromStr for ClusterName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let plain = text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
        if plain && (1..=32).contains(&text.len()) && !text.starts_with('-') {
            Ok(Self(text.into()))
        } else {
            Err("use 1 to 32 lower-case letters, digits and hyphens")
        }
    }
}

impl fmt::Display for ClusterName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Every path of one cluster. They are the same on the machine and on each host.
#[derive(Clone, Debug)]
pub(crate) struct Layout {
    pub(super) name: ClusterName,
    pub(super) root: PathBuf,
}

impl Layout {
    pub(crate) fn new(name: ClusterName) -> Self {
        Self { root: Self::common_folder().join(&name.0), name }
    }

    /// Every cluster that has files on this machine, whether it runs or not.
    pub(super) fn all() -> impl Iterator<Item = Self> {
        let folders = std::fs::read_dir(Self::common_folder()).into_iter().flatten().flatten();
        folders.filter_map(|folder| folder.file_name().to_str()?.parse().ok()).map(Self::new)
    }

    fn common_folder() -> PathBuf {
        Path::new(STATE_PARENT).join("keelson")
    }

    pub(crate) fn kubeconfig(&self) -> PathBuf {
        self.root.join("kubeconfig")
    }

    /// The administrator's connection.
    pub(crate) async fn client(&self) -> anyhow::Result<kube::Client> {
        self.require_up()?;
        Ok(keelson_client::connect(Some(&self.kubeconfig()), "keelson").await?)
    }

    pub(super) fn spec(&self) -> PathBuf {
        self.root.join("cluster.json")
    }

    /// The cluster's own copy of this program, which a rebuild cannot change under it, and its CNI plugins.
    pub(super) fn programs(&self) -> PathBuf {
        self.root.join("bin")
    }

    pub(super) fn program(&self) -> PathBuf {
        self.programs().join("keelson")
    }

    pub(super) fn secrets(&self) -> PathBuf {
        self.root.join("pki")
    }

    pub(super) fn host(&self, host: Host) -> PathBuf {
        self.root.join(host.to_string())
    }

    pub(super) fn control_socket(&self, host: Host) -> PathBuf {
        self.host(host).join("init.sock")
    }

    pub(super) fn log(&self, host: Host, component: Component) -> PathBuf {
        self.host(host).join(format!("{component}.log"))
    }

    pub(super) fn init_log(&self, host: Host) -> PathBuf {
        self.host(host).join("init.log")
    }

    /// How the user spells a command for this cluster.
    pub(super) fn command(&self, verb: &str) -> String {
        match self.name.0.as_str() {
            "default" => format!("`keelson {verb}`"),
            name => format!("`keelson --name {name} {verb}`"),
        }
    }

    pub(super) fn require_up(&self) -> anyhow::Result<()> {
        ensure!(self.root.exists(), "the cluster \"{}\" is not up; start it with {}", self.name, self.command("up"));
        Ok(())
    }
}

/// Waits for any other holder of `folder`. Locking a folder leaves no file behind, and the lock ends with its process.
pub(crate) fn lock(folder: &Path) -> anyhow::Result<File> {
    let lock = File::open(folder).and_then(|file| file.lock().map(|()| file));
    lock.with_context(|| format!("cannot lock {}", folder.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_leave_its_folder_or_pass_for_a_flag() {
        for name in ["", "..", "a/b", "-x", "Big", "é", &"a".repeat(33)] {
            assert!(name.parse::<ClusterName>().is_err(), "{name}");
        }
        assert_eq!(Layout::new("a-1".parse().unwrap()).kubeconfig(), Path::new("/var/lib/keelson/a-1/kubeconfig"));
    }
}
