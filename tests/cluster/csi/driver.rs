//! A CSI driver whose volumes are folders of the node, which it stages and publishes with bind mounts.

use std::fs;
use std::future::ready;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use futures::StreamExt;
use keelson_plugins::rpc::{self, Answers, Call, Status};
use keelson_plugins::wire::csi::{
    Capabilities, Capability, Feature, NodeExpandVolume, NodeGetCapabilities, NodeGetInfo, NodeGetVolumeStats,
    NodeInfo, NodePublishVolume, NodeStageVolume, NodeUnpublishVolume, NodeUnstageVolume, Rpc, Topology, Unit,
    VolumeStats, VolumeUsage,
};
use keelson_plugins::wire::registration::{GetInfo, NotifyRegistrationStatus, PluginInfo};
use nix::mount::{MsFlags, mount, umount};
use nix::sys::stat::{Mode, SFlag, makedev, mknod};
use parking_lot::Mutex;
use prost::Message;

use crate::plugin_host::listen;

pub(super) const NAME: &str = "folders.example.com";
pub(super) const REGISTRAR: &str = "/var/lib/kubelet/plugins_registry/folders-reg.sock";
pub(super) const DATA: &str = "/var/lib/folders";
const SOCKET: &str = "/var/lib/kubelet/plugins/folders/csi.sock";

/// Every call so far, by method.
#[derive(Clone, Default)]
pub(super) struct Driver(Arc<Mutex<Vec<(String, Bytes)>>>);

impl Driver {
    pub(super) fn calls<C: Call>(&self) -> Vec<C> {
        let calls = self.0.lock();
        calls.iter().filter(|(method, _)| method == C::METHOD).map(|(_, it)| C::decode(it.clone()).unwrap()).collect()
    }

    pub(super) async fn serve(self) {
        let handler = move |method: &str, request: Bytes| {
            self.0.lock().push((method.into(), request.clone()));
            respond(method, request)
        };
        tokio::join!(rpc::serve(listen(SOCKET), handler.clone()), rpc::serve(listen(REGISTRAR), handler));
    }
}

fn with<C: Call>(request: Bytes, work: impl FnOnce(C) -> anyhow::Result<C::Answer>) -> Answers {
    rpc::answer(request, |request| {
        ready(
            work(request).map_err(|error| error.downcast().unwrap_or_else(|error| Status::internal(error.to_string()))),
        )
    })
}

fn respond(method: &str, request: Bytes) -> Answers {
    match method {
        GetInfo::METHOD => with(request, |_: GetInfo| {
            let supported_versions = vec!["1.0.0".into()];
            Ok(PluginInfo { kind: "CSIPlugin".into(), name: NAME.into(), endpoint: SOCKET.into(), supported_versions })
        }),
        NotifyRegistrationStatus::METHOD => with(request, |_: NotifyRegistrationStatus| Ok(())),
        NodeGetInfo::METHOD => with(request, |_: NodeGetInfo| {
            let accessible_topology = Some(Topology { segments: [(format!("{NAME}/rack"), "7".into())].into() });
            Ok(NodeInfo { node_id: "machine-1".into(), max_volumes_per_node: 8, accessible_topology })
        }),
        NodeGetCapabilities::METHOD => with(request, |_: NodeGetCapabilities| {
            let features = [Feature::StageUnstageVolume, Feature::GetVolumeStats, Feature::ExpandVolume];
            Ok(Capabilities {
                capabilities: features.map(|it| Capability { rpc: Some(Rpc { feature: it.into() }) }).into(),
            })
        }),
        NodeStageVolume::METHOD => with(request, stage),
        NodePublishVolume::METHOD
            if NodePublishVolume::decode(request.clone()).unwrap().volume_context.contains_key("hang") =>
        {
            futures::stream::pending().boxed()
        }
        NodePublishVolume::METHOD => with(request, publish),
        NodeUnpublishVolume::METHOD => with(request, |it: NodeUnpublishVolume| {
            anyhow::ensure!(Path::new(&it.target_path).exists(), Status::not_found("no such volume"));
            unbind(&it.target_path)
        }),
        NodeUnstageVolume::METHOD => with(request, |it: NodeUnstageVolume| unbind(&it.staging_target_path)),
        NodeExpandVolume::METHOD => with(request, |it: NodeExpandVolume| {
            anyhow::ensure!(it.capacity_range.unwrap().required_bytes <= 2 << 30, Status::out_of_range("too large"));
            Ok(())
        }),
        NodeGetVolumeStats::METHOD => with(request, |it: NodeGetVolumeStats| {
            let used =
                fs::read_dir(it.volume_path)?.map(|file| file.unwrap().metadata().unwrap().len().cast_signed()).sum();
            Ok(VolumeStats {
                usage: vec![VolumeUsage { total: 1000, available: 1000 - used, used, unit: Unit::Bytes.into() }],
            })
        }),
        other => rpc::unknown(other),
    }
}

fn folder(volume: &str) -> anyhow::Result<PathBuf> {
    let path = Path::new(DATA).join(volume);
    fs::create_dir_all(&path)?;
    Ok(path)
}

fn stage(request: NodeStageVolume) -> anyhow::Result<()> {
    let folder = folder(&request.volume_id)?;
    if request.volume_capability.unwrap().block.is_some() {
        // A number from the range for local use, which no kernel driver has.
        mknod(&folder.join("device"), SFlag::S_IFBLK, Mode::S_IRWXU, makedev(60, 1))?;
        fs::write(Path::new(&request.staging_target_path).join("notes"), "never removed")?;
    }
    bind(&folder, request.staging_target_path.as_ref())
}

fn publish(request: NodePublishVolume) -> anyhow::Result<()> {
    anyhow::ensure!(!request.volume_context.contains_key("refuse"), "the pool is full");
    let (staged, target) = (Path::new(&request.staging_target_path), Path::new(&request.target_path));
    if target.exists() {
        Ok(())
    } else if request.volume_capability.unwrap().block.is_some() {
        fs::write(target, "")?;
        bind(&staged.join("device"), target)
    } else {
        fs::create_dir(target)?;
        bind(&if request.staging_target_path.is_empty() { folder(&request.volume_id)? } else { staged.into() }, target)
    }
}

fn bind(source: &Path, target: &Path) -> anyhow::Result<()> {
    unbind(target.to_str().unwrap())?;
    Ok(mount(Some(source), target, None::<&str>, MsFlags::MS_BIND, None::<&str>)?)
}

fn unbind(path: &str) -> anyhow::Result<()> {
    match umount(path) {
        Err(nix::Error::EINVAL | nix::Error::ENOENT) => Ok(()),
        unmounted => Ok(unmounted?),
    }
}
