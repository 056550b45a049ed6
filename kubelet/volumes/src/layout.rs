//! Where a pod's volumes lie under the kubelet's root.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Component, Path, PathBuf};

use nix::errno::Errno;
use nix::mount::{MsFlags, mount};
use parking_lot::Mutex;

use crate::error::{At, Error, Result};

pub(crate) struct Layout {
    pub(crate) pods: PathBuf,
    /// One tmpfs for the secret files of all pods. A mount for each volume would slow every container start, since
    /// runc copies and parses the whole mount table.
    pub(crate) secrets: PathBuf,
    secrets_mounted: Mutex<bool>,
}

/// The two trees of one pod. Each has the same shape.
#[derive(Clone)]
pub(crate) struct PodDirs {
    pub(crate) disk: PathBuf,
    pub(crate) memory: PathBuf,
}

pub(crate) const VOLUMES: &str = "volumes";
pub(crate) const SUB_PATHS: &str = "volume-subpaths";

impl Layout {
    pub(crate) fn new(root: &Path) -> Self {
        Self { pods: root.join("pods"), secrets: root.join("secrets"), secrets_mounted: Mutex::new(false) }
    }

    pub(crate) fn pod(&self, uid: &str) -> Result<PodDirs> {
        let uid = file_name("pod uid", uid)?;
        Ok(PodDirs { disk: self.pods.join(uid), memory: self.secrets.join(uid) })
    }

    pub(crate) fn mount_secrets(&self) -> Result<()> {
        let mut mounted = self.secrets_mounted.lock();
        if !*mounted {
            create_dirs(&self.secrets)?;
            if !is_own_file_system(&self.secrets)? {
                let flags = MsFlags::MS_NODEV | MsFlags::MS_NOSUID;
                let with = |options| mount(Some("tmpfs"), &self.secrets, Some("tmpfs"), flags, Some(options));
                match with("mode=0750,noswap") {
                    // Kernels before 6.4 do not know `noswap`.
                    Err(Errno::EINVAL) => with("mode=0750"),
                    other => other,
                }
                .at("mount a tmpfs on", &self.secrets)?;
            }
            *mounted = true;
        }
        Ok(())
    }
}

pub(crate) fn create_dirs(path: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o750).create(path).at("create", path)
}

pub(crate) fn is_own_file_system(path: &Path) -> Result<bool> {
    let device = |path: &Path| fs::metadata(path).map(|metadata| metadata.dev()).at("inspect", path);
    Ok(device(path)? != device(&path.join(".."))?)
}

/// Checks a name that becomes one step of a path. No API server has looked at a static pod's names.
pub(crate) fn file_name<'a>(what: &str, name: &'a str) -> Result<&'a str> {
    if name.is_empty() || name.starts_with('.') || name.contains(['/', '\0']) {
        return Err(Error::Invalid(format!("{what} {name:?} cannot name a folder")));
    }
    Ok(name)
}

/// Cleans a path that must stay below the folder that it is joined to.
pub(crate) fn relative_path(text: &str) -> Result<PathBuf> {
    let steps = Path::new(text).components().filter(|step| *step != Component::CurDir);
    steps
        .map(|step| match step {
            Component::Normal(name) => Ok(name),
            _ => Err(Error::Invalid(format!("path {text:?} must be relative and must not contain '..'"))),
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_paths_cannot_leave_their_folder() {
        for name in ["", ".", "..", "a/b", "/"] {
            assert!(file_name("name", name).is_err(), "{name}");
        }
        for path in ["/a", "..", "a/../b"] {
            assert!(relative_path(path).is_err(), "{path}");
        }
        assert_eq!(relative_path("./a//b..c/").unwrap(), Path::new("a/b..c"));
    }
}
