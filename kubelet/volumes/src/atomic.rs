//! Replaces all the files of a volume in one step.
//!
//! Each version is a hidden folder. The link `..data` names the current one, and each visible name is a link through
//! `..data`, so one rename changes everything. Programs that reload their configuration watch for that very rename.
//! Nothing is synced: after a crash the files are compared with their sources and written again.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, chown, fchown, symlink};
use std::path::Path;

use crate::error::{At, Result};
use crate::layout::create_dirs;
use crate::payload::Payload;
use crate::tree;

pub(crate) const CURRENT: &str = "..data";
const NEXT: &str = "..data_tmp";

pub(crate) fn is_populated(volume: &Path) -> bool {
    volume.join(CURRENT).exists()
}

/// Makes `volume` hold `payload`, and touches nothing if it already does.
pub(crate) fn write(volume: &Path, payload: &Payload) -> Result<()> {
    let current = fs::read_link(volume.join(CURRENT)).ok();
    if current.is_none() {
        create_dirs(volume)?;
        set_access(volume, 0o777, payload.group)?;
    }
    let version = match current.filter(|version| holds(&volume.join(version), payload)) {
        Some(version) => version,
        None => {
            let stamp = jiff::Timestamp::now().strftime("%Y_%m_%d_%H_%M_%S");
            let version = format!("..{stamp}.{}", fastrand::u32(..));
            let written = write_version(&volume.join(&version), payload).and_then(|()| publish(volume, &version));
            written.inspect_err(|_| drop(tree::remove(&volume.join(&version))))?;
            version.into()
        }
    };
    align_links(volume, payload, version.as_os_str())
}

fn holds(version: &Path, payload: &Payload) -> bool {
    let same = payload.files.iter().all(|(path, file)| {
        let path = version.join(path);
        let fits = |it: fs::Metadata| it.len() == file.data.len() as u64 && it.mode() & 0o777 == file.mode;
        fs::metadata(&path).is_ok_and(fits) && fs::read(&path).is_ok_and(|data| data == file.data)
    });
    same && count_files(version).is_ok_and(|count| count == payload.files.len())
}

fn count_files(folder: &Path) -> io::Result<usize> {
    let count = |entry: fs::DirEntry| if entry.file_type()?.is_dir() { count_files(&entry.path()) } else { Ok(1) };
    fs::read_dir(folder)?.map(|entry| count(entry?)).sum()
}

fn write_version(version: &Path, payload: &Payload) -> Result<()> {
    let folders: BTreeSet<_> = payload.files.keys().flat_map(|path| path.ancestors().skip(1)).collect();
    for folder in folders.into_iter().chain(payload.files.is_empty().then_some(Path::new(""))) {
        let folder = version.join(folder);
        fs::create_dir(&folder).at("create", &folder)?;
        set_access(&folder, 0o755, payload.group)?;
    }
    for (path, file) in &payload.files {
        let path = version.join(path);
        let written = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path).and_then(|mut handle| {
            handle.write_all(&file.data)?;
            fchown(&handle, file.owner, payload.group)?;
            handle.set_permissions(Permissions::from_mode(file.mode))
        });
        written.at("write", &path)?;
    }
    Ok(())
}

/// Sets a folder's mode whatever the umask. With a group, what is made in the folder later belongs to it too.
pub(crate) fn set_access(folder: &Path, mode: u32, group: Option<u32>) -> Result<()> {
    if group.is_some() {
        chown(folder, None, group).at("change the group of", folder)?;
    }
    let mode = if group.is_some() { mode | 0o2000 } else { mode };
    fs::set_permissions(folder, Permissions::from_mode(mode)).at("change the mode of", folder)
}

fn publish(volume: &Path, version: &str) -> Result<()> {
    let next = volume.join(NEXT);
    // A kubelet that died here may have left one.
    drop(fs::remove_file(&next));
    symlink(version, &next).and_then(|()| fs::rename(&next, volume.join(CURRENT))).at("publish", volume)
}

/// Adds the missing visible links, and drops stale links and versions. Mount points of nested volumes stay.
fn align_links(volume: &Path, payload: &Payload, version: &OsStr) -> Result<()> {
    let visible: BTreeSet<_> = payload.files.keys().filter_map(|path| path.iter().next()).collect();
    for name in &visible {
        match symlink(Path::new(CURRENT).join(name), volume.join(name)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            other => other.at("link", &volume.join(name))?,
        }
    }
    for entry in fs::read_dir(volume).at("list", volume)? {
        let entry = entry.at("list", volume)?;
        let name = entry.file_name();
        let wanted = name == CURRENT || name == version || visible.contains(&*name);
        let ours = name.as_encoded_bytes().starts_with(b"..") || entry.file_type().is_ok_and(|it| it.is_symlink());
        if ours && !wanted {
            tree::remove(&entry.path())?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::payload::File;

    fn payload(files: &[(&str, String)]) -> Payload {
        let file = |data: &String| File { data: data.clone().into(), mode: 0o444, owner: None };
        Payload { files: files.iter().map(|(path, data)| (path.into(), file(data))).collect(), group: None }
    }

    #[test]
    fn any_sequence_of_payloads_leaves_exactly_the_last_one() {
        let (folder, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
        let volume = folder.path().join("volume");
        for _ in 0..100 {
            let paths = ["a", ".b", if random.bool() { "c" } else { "c/d/e" }];
            let files: Vec<_> = paths.into_iter().map(|path| (path, random.u8(..3))).filter(|it| it.1 > 0).collect();
            let files: Vec<_> = files.into_iter().map(|(path, data)| (path, data.to_string())).collect();
            write(&volume, &payload(&files)).unwrap();

            for (path, data) in &files {
                assert_eq!(&fs::read_to_string(volume.join(path)).unwrap(), data);
            }
            assert_eq!(fs::read_dir(&volume).unwrap().count(), files.len() + 2, "one version and its link are hidden");
        }
    }

    #[test]
    fn an_unchanged_payload_keeps_its_version_and_a_failed_write_keeps_the_old_files() {
        let folder = tempfile::tempdir().unwrap();
        let version = || fs::read_link(folder.path().join(CURRENT)).unwrap();
        write(folder.path(), &payload(&[("a", "1".into())])).unwrap();
        let first = version();

        write(folder.path(), &payload(&[("a", "1".into())])).unwrap();
        write(folder.path(), &payload(&[("x", "2".into()), ("x/y", "3".into())])).unwrap_err();

        assert_eq!(version(), first);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 3);
    }
}
