//! Takes a pod's volumes back, and unstages each that no other pod uses.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::future::join_all;
use keelson_plugins::rpc::Code;
use keelson_plugins::wire::csi::{Feature, NodeGetCapabilities, NodeUnpublishVolume, NodeUnstageVolume};

use super::mount_table::has_mount;
use super::record::{Form, Lifecycle, Progress, Record};
use super::{Csi, of_pod, text};
use crate::error::{At, Error, Result, blocking};

impl Csi {
    /// A volume whose driver is down does not keep the pod's others attached.
    pub(crate) async fn tear_down(self: &Arc<Self>, uid: &str) -> Result<()> {
        let mut keys = Vec::new();
        for used in of_pod(&self.uses.borrow(), uid) {
            used.upkeep.iter().for_each(|(task, _)| task.abort());
            keys.push(used.record.key());
        }
        let removals = keys.iter().map(|key| {
            let csi = self.clone();
            self.in_turn(key, |record, mut staged| async move {
                let name = record.name.clone();
                csi.remove(record, &mut staged).await.map_err(|error| error.in_removal(&name))
            })
        });
        join_all(removals).await.into_iter().collect()
    }

    async fn remove(&self, mut record: Record, staged: &mut Option<PathBuf>) -> Result<()> {
        if record.progress >= Progress::Publishing {
            self.unpublish(&record).await?;
            self.note(&mut record, Progress::Staged).await?;
        }
        let staging = record.staging(&self.root);
        let shares_staging =
            |other: &Record| other.progress >= Progress::Staged && other.staging(&self.root) == staging;
        if !self.has_other_use(&record, shares_staging) && record.lifecycle == Lifecycle::Persistent {
            *staged = None;
            self.unstage(&record, staging).await?;
        }
        let file = record.file(&self.root);
        blocking(move || remove_if_empty(&file)).await?;
        self.uses.send_modify(|uses| drop(uses.remove(&record.key())));
        Ok(())
    }

    async fn unpublish(&self, record: &Record) -> Result<()> {
        let (target, form) = (record.target(&self.root), record.form);
        let request = NodeUnpublishVolume { volume_id: record.handle.clone(), target_path: text(&target) };
        unless_forgotten(self.driver(&record.driver).await?.call(request).await, &target).await?;
        blocking(move || remove_with_parent(&target, form == Form::Block)).await
    }

    async fn unstage(&self, record: &Record, staging: PathBuf) -> Result<()> {
        // A driver may have refused, and yet have come half way.
        if record.progress >= Progress::Staged || has_mount(staging.clone()).await? {
            let driver = self.driver(&record.driver).await?;
            if driver.call(NodeGetCapabilities {}).await?.has(Feature::StageUnstageVolume) {
                let request =
                    NodeUnstageVolume { volume_id: record.handle.clone(), staging_target_path: text(&staging) };
                unless_forgotten(driver.call(request).await, &staging).await?;
            }
        }
        if has_mount(staging.clone()).await? {
            return Err(Error::Invalid(format!(
                "CSI driver {} has left a mount at {}",
                record.driver,
                staging.display()
            )));
        }
        let file = record.file_beside_staging(&self.root);
        blocking(move || {
            file.as_deref().map_or(Ok(()), remove_if_empty)?;
            // Drivers keep notes of their own there. Those are no reason to keep a pod, or a disk attached.
            if let Err(error) = remove_with_parent(&staging, file.is_some()) {
                tracing::warn!("{error}");
            }
            Ok(())
        })
        .await
    }
}

/// A driver that no longer knows a volume will never take it back, and need not if nothing is mounted. That is so when
/// it has deleted an inline volume and its answer was lost, or when a reboot has taken its memory.
async fn unless_forgotten(answer: Result<()>, path: &Path) -> Result<()> {
    let is_unknown = matches!(&answer, Err(Error::Driver { cause, .. }) if cause.code() == Code::NotFound);
    if is_unknown && !has_mount(path.into()).await? { Ok(()) } else { answer }
}

fn remove_with_parent(path: &Path, has_own_parent: bool) -> Result<()> {
    remove_if_empty(path)?;
    if let Some(parent) = path.parent().filter(|_| has_own_parent) {
        // It stays while anything else is in it.
        let _ = fs::remove_dir(parent);
    }
    Ok(())
}

/// Removes a file or an empty folder. If a driver has only claimed to be done, this fails and no data is lost.
fn remove_if_empty(path: &Path) -> Result<()> {
    let removed = match fs::remove_dir(path) {
        Err(error) if error.kind() == ErrorKind::NotADirectory => fs::remove_file(path),
        removed => removed,
    };
    removed.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) }).at("remove", path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_driver_has_left_in_a_target_is_never_deleted() {
        let target = tempfile::tempdir().unwrap();
        let data = target.path().join("data");
        fs::write(&data, "").unwrap();
        assert!(remove_if_empty(target.path()).is_err() && data.exists());
        for path in [data.as_path(), target.path(), target.path()] {
            remove_if_empty(path).unwrap();
            assert!(!path.exists());
        }
    }
}
