//! Paths of the node, checked against their declared type.

use std::fs::{self, DirBuilder, FileType, OpenOptions};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, OpenOptionsExt};
use std::path::{Component, Path, PathBuf};
use std::process::{Command, Stdio};

use k8s_openapi::api::core::v1::HostPathVolumeSource;

use crate::error::{At, Error, Result};

/// Creates the path if its type says so, and returns it. It blocks.
pub(crate) fn prepare(source: &HostPathVolumeSource) -> Result<PathBuf> {
    let path = Path::new(&source.path);
    if path.components().any(|step| step == Component::ParentDir) {
        return Err(Error::Invalid(format!("hostPath {:?} must not contain '..'", source.path)));
    }
    let declared = source.type_.as_deref().unwrap_or_default();
    let (fits, noun): (fn(&FileType) -> bool, _) = match declared {
        "" => return Ok(path.into()),
        "Directory" | "DirectoryOrCreate" => (FileType::is_dir, "directory"),
        "File" | "FileOrCreate" => (FileType::is_file, "file"),
        "Socket" => (FileType::is_socket, "socket file"),
        "CharDevice" => (FileType::is_char_device, "character device"),
        "BlockDevice" => (FileType::is_block_device, "block device"),
        other => return Err(Error::Unsupported(format!("the hostPath type {other:?}"))),
    };
    wait_until_it_answers(path);
    match (fs::metadata(path).map_err(|error| error.kind()), declared) {
        (Ok(found), _) if fits(&found.file_type()) => {}
        (Err(ErrorKind::NotFound), "DirectoryOrCreate") => {
            DirBuilder::new().recursive(true).mode(0o755).create(path).at("create", path)?;
        }
        (Err(ErrorKind::NotFound), "FileOrCreate") => {
            OpenOptions::new().append(true).create(true).mode(0o644).open(path).at("create", path)?;
        }
        _ => return Err(Error::Invalid(format!("hostPath type check failed: {} is not a {noun}", source.path))),
    }
    Ok(path.into())
}

/// Blocks for as long as the path's file system hangs, but has another process do the asking. A lookup that queues
/// behind a hung one cannot be killed, and a kubelet with such a thread would neither exit nor give up its ports.
pub(crate) fn wait_until_it_answers(path: &Path) {
    let mut test = Command::new("/bin/sh");
    test.args(["-c", r#"test -e "$1""#, "sh"])
        .arg(path)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    // The caller learns the answer by its own look.
    drop(test.status());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_must_be_of_its_type_and_is_created_only_when_asked() {
        let folder = tempfile::tempdir().unwrap();
        for (name, declared, accepted) in [
            ("a/b", "", true),
            ("a/b", "Directory", false),
            ("a/b", "FileOrCreate", false),
            ("a/b", "DirectoryOrCreate", true),
            ("a/b", "Directory", true),
            ("a/b", "FileOrCreate", false),
            ("a/c", "FileOrCreate", true),
            ("a/c", "File", true),
            ("a/c", "Socket", false),
            ("a/../a", "", false),
        ] {
            let path = folder.path().join(name).display().to_string();
            let source = HostPathVolumeSource { path, type_: Some(declared.into()) };
            assert_eq!(prepare(&source).is_ok(), accepted, "{name} as {declared}");
        }
    }
}
