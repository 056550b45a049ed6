//! Removing, measuring and handing over folders that containers have written to.
//!
//! Such a tree may hold links to anywhere, mounts, and any depth of nesting, and it may change meanwhile. So all here
//! works through folder handles, follows no link and enters no mount.

use std::collections::HashSet;
use std::ffi::{CStr, CString, OsStr};
use std::fs::{self, Permissions};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use nix::dir::Dir;
use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, OpenHow, ResolveFlag, open, openat2, renameat};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::stat::{FileStat, Mode, SFlag, fstat};
use nix::unistd::{Gid, UnlinkatFlags, fchownat, unlinkat};

use crate::error::{At, Result};

/// The most folders held open at once.
const MAX_DEPTH: usize = 128;
/// How often one name is unmounted or emptied before a removal gives up for now.
const MAX_ROUNDS: usize = 256;

/// The path by which the kernel reaches exactly what `handle` has open.
pub(crate) fn path_of(handle: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", handle.as_fd().as_raw_fd()).into()
}

pub(crate) fn open_handle(path: &Path) -> nix::Result<OwnedFd> {
    open(path, OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty())
}

pub(crate) fn is_kind(stat: &FileStat, kind: SFlag) -> bool {
    stat.st_mode & SFlag::S_IFMT.bits() == kind.bits()
}

fn open_child(parent: impl AsFd, name: &CStr) -> nix::Result<OwnedFd> {
    let how = OpenHow::new().flags(OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC);
    openat2(parent, name, how.resolve(ResolveFlag::RESOLVE_NO_XDEV))
}

fn names(folder: impl AsFd) -> nix::Result<Vec<CString>> {
    let mut listing = Dir::openat(folder, c".", OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, Mode::empty())?;
    let names = listing.iter().map(|entry| Ok(entry?.file_name().to_owned()));
    names.filter(|name| !matches!(name.as_deref().map(CStr::to_bytes), Ok(b"." | b".."))).collect()
}

/// Removes a file or a tree, unmounting what is mounted in it. If an unmount fails, nothing under it is deleted.
pub(crate) fn remove(path: &Path) -> Result<()> {
    let removal = || {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::EINVAL)?;
        let name = CString::new(name.as_bytes()).map_err(|_| Errno::EINVAL)?;
        match open_handle(parent) {
            Err(Errno::ENOENT) => Ok(()),
            parent => remove_entry(parent?.as_fd(), &name, None, 0),
        }
    };
    removal().at("unmount and remove", path)
}

fn remove_entry(parent: BorrowedFd, name: &CStr, top: Option<BorrowedFd>, depth: usize) -> nix::Result<()> {
    for _ in 0..MAX_ROUNDS {
        let unlinked = match unlinkat(parent, name, UnlinkatFlags::NoRemoveDir) {
            Err(Errno::EISDIR) => unlinkat(parent, name, UnlinkatFlags::RemoveDir),
            other => other,
        };
        match (unlinked, top) {
            (Ok(()) | Err(Errno::ENOENT), _) => return Ok(()),
            (Err(Errno::EBUSY), _) => unmount(&path_of(parent).join(OsStr::from_bytes(name.to_bytes())))?,
            // The rest of a very deep tree moves to the top, where a later round finds it.
            (Err(Errno::ENOTEMPTY), Some(top)) if depth >= MAX_DEPTH => {
                return renameat(parent, name, top, format!("deep-{:x}", fastrand::u64(..)).as_str());
            }
            (Err(Errno::ENOTEMPTY), _) => {
                let folder = open_child(parent, name)?;
                let top = top.or(Some(folder.as_fd()));
                names(&folder)?.iter().try_for_each(|name| remove_entry(folder.as_fd(), name, top, depth + 1))?;
            }
            (Err(error), _) => return Err(error),
        }
    }
    Err(Errno::ENOTEMPTY)
}

fn unmount(path: &Path) -> nix::Result<()> {
    // Private first, or unmounting what lies below a bind mount would spread to the originals.
    mount(None::<&str>, path, None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>)?;
    umount2(path, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW)
}

/// Calls `visit` for everything below `root`, and last for `root` itself.
fn walk(root: &Path, visit: &mut dyn FnMut(&OwnedFd, &FileStat) -> io::Result<()>) -> io::Result<()> {
    let root = open_handle(root)?;
    let mut open_folders = vec![(root.try_clone()?, names(&root)?)];
    while let Some((folder, mut pending)) = open_folders.pop() {
        let Some(name) = pending.pop() else { continue };
        let child = open_child(&folder, &name);
        if !pending.is_empty() {
            open_folders.push((folder, pending));
        }
        let child = match child {
            Err(Errno::ENOENT | Errno::EXDEV) => continue,
            other => other?,
        };
        let stat = fstat(&child)?;
        visit(&child, &stat)?;
        if is_kind(&stat, SFlag::S_IFDIR) && open_folders.len() < MAX_DEPTH {
            match names(&child) {
                Err(Errno::ENOENT) => {}
                names => open_folders.push((child, names?)),
            }
        }
    }
    visit(&root, &fstat(&root)?)
}

/// The room that a tree takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DiskUsage {
    pub bytes: u64,
    pub inodes: u64,
}

/// Measures like `du -x`. It blocks.
pub fn disk_usage(root: &Path) -> Result<DiskUsage> {
    let (mut usage, mut linked) = (DiskUsage::default(), HashSet::new());
    let walked = walk(root, &mut |_, stat| {
        if stat.st_nlink < 2 || is_kind(stat, SFlag::S_IFDIR) || linked.insert(stat.st_ino) {
            usage.bytes += stat.st_blocks.unsigned_abs() * 512;
            usage.inodes += 1;
        }
        Ok(())
    });
    walked.at("measure", root).map(|()| usage)
}

/// Gives a tree to a pod's `fsGroup`. The root changes last, so a root that fits shows that the work was finished.
pub(crate) fn hand_to_group(root: &Path, group: u32, only_on_root_mismatch: bool) -> Result<()> {
    let wanted_mode = |stat: &FileStat| stat.st_mode | if is_kind(stat, SFlag::S_IFDIR) { 0o2770 } else { 0o660 };
    let fits = |stat: &FileStat| stat.st_gid == group && stat.st_mode == wanted_mode(stat);
    if only_on_root_mismatch && nix::sys::stat::stat(root).is_ok_and(|stat| fits(&stat)) {
        return Ok(());
    }
    let hand_over = |handle: &OwnedFd, stat: &FileStat| -> io::Result<()> {
        fchownat(handle, c"", None, Some(Gid::from_raw(group)), AtFlags::AT_EMPTY_PATH)?;
        if is_kind(stat, SFlag::S_IFLNK) {
            return Ok(());
        }
        fs::set_permissions(path_of(handle), Permissions::from_mode(wanted_mode(stat)))
    };
    // A file that cannot change, such as one in a filer's snapshot folder, must not keep the others from the pod.
    let mut refusal = None;
    let walked = walk(root, &mut |handle, stat| {
        if !fits(stat)
            && let Err(error) = hand_over(handle, stat)
        {
            refusal = Some(error);
        }
        Ok(())
    });
    if let Some(error) = refusal {
        tracing::warn!("cannot apply fsGroup to some files in {}: {error}", root.display());
    }
    walked.at("apply fsGroup to", root)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{MetadataExt, symlink};

    use super::*;
    use crate::testing::own_mounts;

    #[test]
    fn removal_spares_what_is_linked_or_mounted_into_the_tree() {
        let Some(folder) = own_mounts() else { return };
        let (pod, precious) = (folder.path().join("pod"), folder.path().join("precious"));
        fs::create_dir_all(pod.join("mounted")).unwrap();
        fs::create_dir(&precious).unwrap();
        fs::write(precious.join("file"), "data").unwrap();
        symlink(&precious, pod.join("link")).unwrap();
        mount(Some(&precious), &pod.join("mounted"), None::<&str>, MsFlags::MS_BIND, None::<&str>).unwrap();
        assert_eq!(disk_usage(&pod).unwrap().inodes, 2, "the folder and the link");

        remove(&pod).unwrap();

        assert!(!pod.exists() && precious.join("file").exists());
    }

    #[test]
    fn nothing_is_deleted_under_a_mount_that_cannot_be_unmounted() {
        let Some(folder) = own_mounts() else { return };
        let mounted = folder.path().join("pod/mounted");
        let cover = |path: &Path| mount(Some("tmpfs"), path, Some("tmpfs"), MsFlags::empty(), None::<&str>).unwrap();
        fs::create_dir_all(&mounted).unwrap();
        cover(&mounted);
        fs::write(mounted.join("file"), "data").unwrap();
        // Unmounting goes through /proc.
        cover(Path::new("/proc"));

        remove(&folder.path().join("pod")).unwrap_err();

        assert!(mounted.join("file").exists());
    }

    #[test]
    fn a_tree_deeper_than_any_path_is_measured_and_removed() {
        let folder = tempfile::tempdir().unwrap();
        let mut deepest = open_handle(folder.path()).unwrap();
        for _ in 0..1000 {
            nix::sys::stat::mkdirat(&deepest, c"nested", Mode::S_IRWXU).unwrap();
            deepest = open_child(&deepest, c"nested").unwrap();
        }
        assert_eq!(disk_usage(folder.path()).unwrap().inodes, 1001);
        remove(&folder.path().join("nested")).unwrap();
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    }

    #[test]
    fn a_file_that_cannot_change_keeps_fs_group_from_no_other() {
        let Some(folder) = own_mounts() else { return };
        let fixed = folder.path().join("fixed");
        fs::write(&fixed, "").unwrap();
        if !std::process::Command::new("chattr").arg("+i").arg(&fixed).status().is_ok_and(|status| status.success()) {
            return eprintln!("skipped: this test needs chattr, and a tmpfs that has immutable files");
        }
        hand_to_group(folder.path(), 3000, false).unwrap();
        assert_eq!(
            [fixed.as_path(), folder.path()].map(|path| fs::metadata(path).unwrap().gid() == 3000),
            [false, true]
        );
    }

    #[test]
    fn fs_group_reaches_nested_files_but_not_through_links() {
        let Some(folder) = own_mounts() else { return };
        let (volume, outside) = (folder.path().join("volume"), folder.path().join("outside"));
        fs::create_dir_all(volume.join("a")).unwrap();
        fs::write(volume.join("a/file"), "").unwrap();
        fs::write(&outside, "").unwrap();
        symlink(&outside, volume.join("link")).unwrap();

        hand_to_group(&volume, 3000, false).unwrap();

        let access = |path: &Path| fs::metadata(path).map(|it| (it.gid(), it.mode() & 0o2060)).unwrap();
        assert_eq!(access(&volume.join("a")), (3000, 0o2060));
        assert_eq!(access(&volume.join("a/file")), (3000, 0o060));
        assert_ne!(access(&outside).0, 3000);
    }
}
