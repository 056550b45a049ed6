//! What is mounted, going by the kernel's table, since a mount itself may hang.

use std::path::{Path, PathBuf};
use std::{fs, io};

use procfs::FromBufRead;
use procfs::process::MountInfos;

use crate::error::{At, Result, blocking};

const TABLE: &str = "/proc/self/mountinfo";

/// Whether anything is mounted at `path` or below it.
pub(super) async fn has_mount(path: PathBuf) -> Result<bool> {
    blocking(move || {
        // The kubelet's root is often a link to a larger disk, and the table has no links.
        let Some((Ok(parent), name)) = path.parent().map(fs::canonicalize).zip(path.file_name()) else {
            return Ok(false);
        };
        fs::read(TABLE).and_then(|table| lists(&table, &parent.join(name))).at("read", Path::new(TABLE))
    })
    .await
}

fn lists(table: &[u8], path: &Path) -> io::Result<bool> {
    // procfs refuses a whole table for one name that is not UTF-8, and leaves the kernel's octal escapes as they are.
    let mounts = MountInfos::from_buf_read(String::from_utf8_lossy(table).as_bytes()).map_err(io::Error::other)?;
    let escape = |path: String, special: char| path.replace(special, &format!("\\{:03o}", u32::from(special)));
    let path = ['\\', ' ', '\t', '\n'].into_iter().fold(path.to_string_lossy().into_owned(), escape);
    Ok(mounts.iter().any(|mount| mount.mount_point.starts_with(&path)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_is_found_at_a_path_or_below_it_however_that_is_spelt() {
        let table = b"29 1 8:2 / /media/caf\xe9 rw - vfat /dev/sdb rw\n\
            30 1 8:1 /src /data/my\\040disk/staged/rbd rw - ext4 /dev/rbd0 rw\n";
        for (path, expected) in [
            ("/data/my disk/staged/rbd", true),
            ("/data/my disk/staged", true),
            ("/data/my disk/stage", false),
            ("/src", false),
        ] {
            assert_eq!(lists(table, path.as_ref()).unwrap(), expected, "{path}");
        }
    }

    #[tokio::test]
    async fn a_mount_is_found_through_a_link() {
        let folder = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink("/", folder.path().join("root")).unwrap();
        assert!(has_mount(folder.path().join("root/proc")).await.unwrap());
        assert!(!has_mount(folder.path().join("absent/proc")).await.unwrap());
    }
}
