//! Stages a volume on the node and publishes it to a pod.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::storage::v1::CSIDriverSpec;
use keelson_plugins::wire::csi::{Capabilities, NodeGetCapabilities, NodePublishVolume, NodeStageVolume};
use kube::ResourceExt;

use super::record::{Form, Progress, Record};
use super::{Csi, Driver, Volume, text};
use crate::error::{At, Error, Result, blocking};
use crate::layout::create_dirs;
use crate::payload::spares_fitting_root;
use crate::token::Tokens;
use crate::{Backing, tree};

/// One pod's volume, with all that is needed to publish it again.
pub(super) struct Publication {
    pub csi: Arc<Csi>,
    pub pod: Pod,
    pub volume: Volume,
    pub driver: CSIDriverSpec,
    tokens: Tokens,
}

/// What is to be done in the volume's turn.
struct Work {
    stage: Option<NodeStageVolume>,
    publish: NodePublishVolume,
    group: Option<u32>,
    spares_fitting_root: bool,
}

impl Csi {
    /// Returns where the volume is.
    pub(crate) async fn set_up(self: &Arc<Self>, pod: &Pod, mut volume: Volume) -> Result<(PathBuf, Backing)> {
        let driver = self.driver_spec(&volume.record.driver).await?;
        volume.check_lifecycle(&driver)?;
        if volume.needs_attachment(&driver) {
            volume.record.attachment = volume.record.attachment_to(&self.node.borrow().name_any());
        }
        self.enter(volume.record.clone());
        let (key, target) = (volume.record.key(), volume.record.target(&self.root));
        let backing = if volume.record.form == Form::Block { Backing::CsiDevice } else { Backing::CsiFolder };
        let publication =
            Publication { csi: self.clone(), pod: pod.clone(), volume, driver, tokens: Tokens::default() };
        // What an earlier kubelet published is taken as it is, so its pod does not depend on the driver being up.
        let was_published = self.record(&key).is_some_and(|record| record.progress == Progress::Published);
        if !(was_published && is_mounted(target.clone()).await?) {
            let (driver, able) = publication.reach_driver().await?;
            Box::pin(publication.publish(&driver, &able)).await?;
            Box::pin(publication.expand(&driver, &able)).await?;
        }
        publication.keep_up();
        Ok((target, backing))
    }

    async fn carry_out(
        &self,
        driver: &Driver,
        work: Work,
        mut record: Record,
        staged: &mut Option<PathBuf>,
    ) -> Result<()> {
        let Work { stage, publish, group, spares_fitting_root } = work;
        if let Some(stage) = stage {
            let path = record.staging(&self.root);
            let unless_staged = async {
                if staged.as_ref() == Some(&path) {
                    return Ok(());
                }
                make_folder(path.clone()).await?;
                driver.call(stage).await
            };
            self.attempt(&mut record, Progress::Staged, unless_staged).await?;
            *staged = Some(path);
        }
        let target = record.target(&self.root);
        // The target itself is the driver's to make.
        make_folder(target.with_file_name("")).await?;
        self.attempt(&mut record, Progress::Publishing, driver.call(publish)).await?;
        let name = driver.name.clone();
        blocking(move || {
            // The runtime would make an empty folder in its place, and the pod would write its data to the node's disk.
            if !target.try_exists().at("inspect", &target)? {
                return Err(Error::Invalid(format!("CSI driver {name} has put nothing at {}", target.display())));
            }
            // Many shared file systems let not even root change an owner, and serve their pods all the same.
            if let Some(Err(error)) = group.map(|group| tree::hand_to_group(&target, group, spares_fitting_root)) {
                tracing::warn!("{error}");
            }
            Ok(())
        })
        .await?;
        if record.progress < Progress::Published { self.note(&mut record, Progress::Published).await } else { Ok(()) }
    }

    /// Notes a step before it is taken. If the driver refuses it, there will be nothing to undo.
    async fn attempt(&self, record: &mut Record, step: Progress, call: impl Future<Output = Result<()>>) -> Result<()> {
        let before = record.progress;
        if before >= step {
            return call.await;
        }
        self.note(record, step).await?;
        let outcome = call.await;
        if matches!(&outcome, Err(Error::Driver { cause, .. }) if cause.is_final()) {
            self.note(record, before).await?;
        }
        outcome
    }
}

impl Publication {
    /// A driver that is down fails here, before anything is noted that only it could undo.
    pub(super) async fn reach_driver(&self) -> Result<(Driver, Capabilities)> {
        let driver = self.csi.driver(&self.volume.record.driver).await?;
        let able = driver.call(NodeGetCapabilities {}).await?;
        Ok((driver, able))
    }

    pub(super) async fn publish(&self, driver: &Driver, able: &Capabilities) -> Result<()> {
        let (work, csi, driver) = (self.prepare(able).await?, self.csi.clone(), driver.clone());
        let key = self.volume.record.key();
        self.csi
            .in_turn(&key, |record, mut staged| async move { csi.carry_out(&driver, work, record, &mut staged).await })
            .await
    }

    async fn prepare(&self, able: &Capabilities) -> Result<Work> {
        let Self { csi, pod, volume, driver, tokens } = self;
        let publish = NodePublishVolume {
            volume_id: volume.record.handle.clone(),
            publish_context: csi.await_attachment(&volume.record).await?,
            staging_target_path: self.staging_path(able),
            target_path: text(&volume.record.target(&csi.root)),
            volume_capability: Some(volume.capability(pod, able)),
            readonly: volume.read_only,
            secrets: csi.secrets(volume.publish_secret.as_ref()).await?,
            volume_context: volume.context(pod, driver, csi.tokens(pod, driver, tokens).await?),
        };
        let mut stage = None;
        if volume.needs_staging(able) {
            stage = Some(NodeStageVolume {
                volume_id: publish.volume_id.clone(),
                publish_context: publish.publish_context.clone(),
                staging_target_path: publish.staging_target_path.clone(),
                volume_capability: publish.volume_capability.clone(),
                secrets: csi.secrets(volume.stage_secret.as_ref()).await?,
                volume_context: volume.attributes.clone(),
            });
        }
        let spares_fitting_root = pod.spec.as_ref().is_some_and(spares_fitting_root);
        Ok(Work { stage, publish, group: volume.group(pod, driver, able), spares_fitting_root })
    }

    /// Empty if the volume is not staged.
    pub(super) fn staging_path(&self, able: &Capabilities) -> String {
        if self.volume.needs_staging(able) { text(&self.volume.record.staging(&self.csi.root)) } else { String::new() }
    }
}

/// A mount whose server has died cannot be inspected, and is for the driver to mend.
async fn make_folder(path: PathBuf) -> Result<()> {
    match blocking(move || create_dirs(&path)).await {
        Err(Error::Io { cause, .. }) if cause.kind() == ErrorKind::AlreadyExists => Ok(()),
        made => made,
    }
}

/// Goes by the mount table, since the mount itself may hang.
async fn is_mounted(path: PathBuf) -> Result<bool> {
    blocking(move || {
        let table = Path::new("/proc/self/mountinfo");
        let table = std::fs::read(table).at("read", table)?;
        let is_it = |line: &[u8]| line.split(|byte| *byte == b' ').nth(4) == Some(path.as_os_str().as_encoded_bytes());
        Ok(table.split(|byte| *byte == b'\n').any(is_it))
    })
    .await
}
