//! Pins the part of a volume that a container mounts, so that nothing can redirect it before the runtime gets there.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use nix::mount::{MsFlags, mount};
use nix::sys::stat::{Mode, SFlag, fstat, mkdirat};

use crate::atomic::{CURRENT, set_access};
use crate::error::{At, Error, Result};
use crate::layout::create_dirs;
use crate::tree::{self, is_kind, open_handle, path_of};

/// How often a look-up is repeated when the kernel cannot rule out a race with a rename.
const ATTEMPTS: usize = 16;

/// Opens `sub_path` in `volume`, making the folders that are missing. Links may be followed but not out of the volume.
pub(crate) fn open_inside(volume: &Path, sub_path: &Path) -> Result<OwnedFd> {
    let root = open_handle(volume).at("open", volume)?;
    let mode = Mode::from_bits_truncate(fstat(&root).at("inspect", volume)?.st_mode);
    let mut handle = root.try_clone().at("open", volume)?;
    let mut reached = Path::new(".").to_owned();
    for step in sub_path {
        reached.push(step);
        let opened = match open_beneath(&root, &reached) {
            Err(Errno::ENOENT) => match mkdirat(&handle, step, mode) {
                // The new folder is as open as the volume, whatever the umask.
                Ok(()) => open_beneath(&root, &reached).and_then(|made| change_mode(&made, mode).map(|()| made)),
                Err(Errno::EEXIST) => open_beneath(&root, &reached),
                Err(error) => Err(error),
            },
            other => other,
        };
        handle = match opened {
            Err(Errno::EXDEV) => return Err(Error::Invalid(format!("{} leads out of the volume", sub_path.display()))),
            other => other.at("open the subPath", sub_path)?,
        };
    }
    Ok(handle)
}

fn open_beneath(root: &OwnedFd, path: &Path) -> nix::Result<OwnedFd> {
    let resolve = ResolveFlag::RESOLVE_BENEATH | ResolveFlag::RESOLVE_NO_MAGICLINKS;
    let how = OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC).resolve(resolve);
    let mut attempts = (0..ATTEMPTS).map(|_| openat2(root, path, how));
    attempts.find(|opened| !matches!(opened, Err(Errno::EAGAIN))).unwrap_or(Err(Errno::EAGAIN))
}

fn change_mode(handle: &OwnedFd, mode: Mode) -> nix::Result<()> {
    use nix::sys::stat::{FchmodatFlags, fchmodat};
    fchmodat(nix::fcntl::AT_FDCWD, &path_of(handle), mode, FchmodatFlags::FollowSymlink)
}

/// Mounts what `source` has open on `pin`, where no container can reach.
pub(crate) fn bind(source: &OwnedFd, pin: &Path) -> Result<()> {
    clear(pin)?;
    let is_folder = is_kind(&fstat(source).at("inspect the source of", pin)?, SFlag::S_IFDIR);
    if is_folder { fs::create_dir(pin) } else { fs::write(pin, "") }.at("create", pin)?;
    mount(Some(&path_of(source)), pin, None::<&str>, MsFlags::MS_BIND, None::<&str>).at("bind the subPath to", pin)
}

/// Hard-links the current version of a projected file or folder to `pin`. A bind mount would not do: the next update
/// deletes its source, and the kernel refuses to mount a deleted file into a container.
pub(crate) fn snapshot(volume: &Path, sub_path: &Path, pin: &Path) -> Result<()> {
    clear(pin)?;
    let source = volume.join(CURRENT).join(sub_path.strip_prefix(CURRENT).unwrap_or(sub_path));
    if source.exists() {
        return link_tree(&source, pin);
    }
    create_dirs(pin)?;
    set_access(pin, 0o755, None)
}

fn link_tree(source: &Path, target: &Path) -> Result<()> {
    let metadata = fs::metadata(source).at("inspect", source)?;
    if !metadata.is_dir() {
        return fs::hard_link(source, target).at("link", target);
    }
    create_dirs(target)?;
    set_access(target, metadata.mode() & 0o777, (metadata.mode() & 0o2000 != 0).then_some(metadata.gid()))?;
    for entry in fs::read_dir(source).at("list", source)? {
        let entry = entry.at("list", source)?;
        link_tree(&entry.path(), &target.join(entry.file_name()))?;
    }
    Ok(())
}

/// Drops the pin of the container's previous run.
fn clear(pin: &Path) -> Result<()> {
    tree::remove(pin)?;
    pin.parent().map_or(Ok(()), create_dirs)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_are_followed_inside_the_volume_and_never_out_of_it() {
        let folder = tempfile::tempdir().unwrap();
        let (volume, outside) = (folder.path().join("volume"), folder.path().join("outside"));
        fs::create_dir_all(volume.join("real")).unwrap();
        fs::create_dir(&outside).unwrap();
        symlink("real", volume.join("inner")).unwrap();
        symlink("../outside", volume.join("relative")).unwrap();
        symlink(&outside, volume.join("absolute")).unwrap();
        symlink("../outside/new", volume.join("dangling")).unwrap();

        open_inside(&volume, Path::new("inner/a/b")).unwrap();
        assert!(volume.join("real/a/b").is_dir());
        for path in ["relative", "relative/new", "absolute", "absolute/new", "dangling"] {
            assert!(open_inside(&volume, Path::new(path)).is_err(), "{path}");
        }
        assert_eq!(fs::read_dir(&outside).unwrap().count(), 0);
    }
}
