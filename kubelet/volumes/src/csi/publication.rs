//! Stages a volume on the node and publishes it to a pod.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::storage::v1::CSIDriverSpec;
use keelson_conventions::Quantity;
use keelson_plugins::wire::csi::{Capabilities, NodeGetCapabilities, NodePublishVolume, NodeStageVolume};
use kube::ResourceExt;

use super::mount_table::has_mount;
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
    /// The size that the volume was last known to have on this node.
    pub size: Option<Quantity>,
    tokens: Tokens,
}

/// What is to be done in the volume's turn.
struct Work {
    stage: Option<NodeStageVolume>,
    publish: NodePublishVolume,
    group: Option<u32>,
    spares_fitting_root: bool,
    is_for_one_pod: bool,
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
        let mut publication =
            Publication { csi: self.clone(), pod: pod.clone(), volume, driver, size: None, tokens: Tokens::default() };
        // What an earlier kubelet published is taken as it is, so its pod does not depend on the driver being up.
        let was_published = self.record(&key).is_some_and(|record| record.progress == Progress::Published);
        if !(was_published && has_mount(target.clone()).await?) {
            let (driver, able) = publication.reach_driver().await?;
            Box::pin(publication.publish(&driver, &able)).await?;
            Box::pin(publication.expand()).await;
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
        let Work { stage, publish, group, spares_fitting_root, is_for_one_pod } = work;
        // The scheduler sees to this too, but not for a pod that names its node or replaces one deleted by force.
        let has_it = |it: &Record| it.progress >= Progress::Publishing;
        if is_for_one_pod && !has_it(&record) && self.has_other_use(&record, has_it) {
            let message = "volume uses the ReadWriteOncePod access mode and is already in use by another pod";
            return Err(Error::Invalid(message.into()));
        }
        if let Some(stage) = stage {
            let (path, root, described) = (record.staging(&self.root), self.root.clone(), record.clone());
            let unless_staged = async {
                if staged.as_ref() == Some(&path) {
                    return Ok(());
                }
                make_folder(path.clone()).await?;
                blocking(move || described.write_beside_staging(&root)).await?;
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
            // Many shared file systems let not even root into every folder, and serve their pods all the same.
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
        let Self { csi, pod, volume, driver, tokens, .. } = self;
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
        let group = volume.group(pod, driver, able);
        Ok(Work { stage, publish, group, spares_fitting_root, is_for_one_pod: volume.is_for_one_pod() })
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

#[cfg(test)]
mod tests {
    use std::future::ready;
    use std::path::Path;
    use std::time::Duration;

    use k8s_openapi::api::core::v1::NodeStatus;
    use keelson_plugins::rpc::{self, Answers, Call};
    use keelson_plugins::wire::csi::{NodeGetInfo, NodeInfo};
    use keelson_plugins::wire::registration::{GetInfo, NotifyRegistrationStatus, PluginInfo};
    use keelson_plugins::{Host, Interface, Plugins};
    use serde_json::json;
    use tokio::net::UnixListener;

    use super::*;
    use crate::testing::{FakeApi, from_json, own_node};

    async fn start(root: &Path, api: &FakeApi) -> Arc<Csi> {
        let plugins = Plugins::start(Host {
            root_dir: root.into(),
            interfaces: vec![Interface::Csi],
            patience: Duration::from_secs(120),
            cpu_policy: None,
            runtime: keelson_cri::Runtime::new(&text(&root.join("absent.sock"))).unwrap(),
            client: None,
            node: own_node(),
            active_pods: Box::new(Vec::new),
        });
        Arc::new(Csi::recall(root, plugins.unwrap().drivers().clone(), Some(api.client()), own_node()).await.unwrap())
    }

    /// The driver `d`, which publishes empty folders.
    fn respond(method: &str, request: Vec<u8>) -> Answers {
        let request = request.into();
        match method {
            GetInfo::METHOD => rpc::answer(request, |_: GetInfo| {
                let (kind, name, supported_versions) = ("CSIPlugin".into(), "d".into(), vec!["1.0.0".into()]);
                ready(Ok(PluginInfo { kind, name, endpoint: String::new(), supported_versions }))
            }),
            NotifyRegistrationStatus::METHOD => rpc::answer(request, |_: NotifyRegistrationStatus| ready(Ok(()))),
            NodeGetInfo::METHOD => rpc::answer(request, |_: NodeGetInfo| {
                ready(Ok(NodeInfo { node_id: "n".into(), ..NodeInfo::default() }))
            }),
            NodeGetCapabilities::METHOD => {
                rpc::answer(request, |_: NodeGetCapabilities| ready(Ok(Capabilities::default())))
            }
            NodePublishVolume::METHOD => rpc::answer(request, |request: NodePublishVolume| {
                std::fs::create_dir(request.target_path).unwrap();
                ready(Ok(()))
            }),
            other => rpc::unknown(other),
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_pod_that_came_before_its_csi_driver_gets_its_volumes_on_that_objects_terms() {
        let (root, api) = (tempfile::tempdir().unwrap(), FakeApi::default());
        let (csi, pod) = (start(root.path(), &api).await, from_json(json!({"metadata": {"uid": "u"}})));
        let inline = || Volume::inline(&pod, "v", from_json(json!({"driver": "d"})));
        let spec = from_json(json!({"csi": {"driver": "d", "volumeHandle": "h"}}));
        let persistent = || Volume::persistent(&pod, "c", "pv", &spec).unwrap();
        let in_use = || {
            let mut status = NodeStatus::default();
            csi.describe(&mut status);
            status.volumes_in_use.unwrap_or_default()
        };
        for (volume, why) in [(inline(), "no CSIDriver object"), (persistent(), "registered CSI drivers")] {
            let error = csi.set_up(&pod, volume).await.unwrap_err().to_string();
            assert!(error.contains(why), "{error}");
        }
        assert_eq!(in_use(), ["kubernetes.io/csi/d^h"], "a driver attaches unless its object says otherwise");

        // A paused clock would run past the deadlines of calls that are under way on a socket.
        tokio::time::resume();
        api.set_csi_driver(json!({"attachRequired": false, "volumeLifecycleModes": ["Persistent", "Ephemeral"]}));
        let listener = UnixListener::bind(root.path().join("plugins_registry/d.sock")).unwrap();
        tokio::spawn(rpc::serve(listener, |method, request| respond(method, request.into())));
        csi.drivers.changed().await;
        for volume in [inline(), persistent()] {
            assert!(csi.set_up(&pod, volume).await.unwrap().0.is_dir());
        }
        assert_eq!(in_use(), [""; 0]);
    }
}
