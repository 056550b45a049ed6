//! The folders, sockets and records under the kubelet's root.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, OpenOptionsExt};
use std::path::Path;

use tokio::net::UnixListener;

use crate::error::{At, Result};

/// Replaces a private file in one step, which a power cut cannot undo. It blocks.
pub fn write_durably(path: &Path, content: &[u8]) -> io::Result<()> {
    let draft = path.with_added_extension("new");
    let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    file.write_all(content)?;
    file.sync_all()?;
    fs::rename(&draft, path)?;
    path.parent().map_or(Ok(()), |folder| File::open(folder)?.sync_all())
}

pub(crate) fn create_folder(path: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o750).create(path).at("create", path)
}

/// Listens on `folder/kubelet.sock`. All sockets in the folder go first: that tells device plugins to register again.
pub(crate) fn listen_in(folder: &Path) -> Result<UnixListener> {
    create_folder(folder)?;
    for entry in fs::read_dir(folder).at("list", folder)?.flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_socket()) {
            let path = entry.path();
            match fs::remove_file(&path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                removed => removed.at("remove", &path)?,
            }
        }
    }
    let path = folder.join("kubelet.sock");
    UnixListener::bind(&path).at("listen on", &path)
}
