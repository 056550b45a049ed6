//! Sorts the many volume types of the API into the few ways of making one.

use std::path::PathBuf;

use k8s_openapi::api::core::v1::{
    CSIVolumeSource, ConfigMapProjection, DownwardAPIProjection, EmptyDirVolumeSource, HostPathVolumeSource, PodSpec,
    ProjectedVolumeSource, SecretProjection, Volume, VolumeProjection,
};

use crate::error::{Error, Result};

/// A volume that is ready.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placed {
    pub name: String,
    pub path: PathBuf,
    pub backing: Backing,
    pub read_only: bool,
    /// The PersistentVolumeClaim that led to it.
    pub claim: Option<String>,
}

/// What holds a volume's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backing {
    /// An emptyDir on the kubelet's file system.
    DiskScratch,
    /// An emptyDir that is a file system of its own.
    MemoryScratch,
    /// Files that the kubelet writes, on its file system.
    DiskFiles,
    /// Files that the kubelet writes, in memory.
    MemoryFiles,
    /// A path of the node, left as it is.
    HostPath,
    /// A local PersistentVolume.
    Local,
    /// A local PersistentVolume in block mode.
    LocalDevice,
    /// A folder that a CSI driver has published.
    CsiFolder,
    /// A block device that a CSI driver has published.
    CsiDevice,
}

/// How full a volume is, as its driver tells.
#[derive(Clone, Copy, Debug)]
pub struct Fullness {
    pub bytes: Gauge,
    pub inodes: Gauge,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Gauge {
    pub total: u64,
    pub available: u64,
    pub used: u64,
}

impl Backing {
    /// Whether it counts as the pod's ephemeral storage.
    pub fn is_ephemeral_storage(self) -> bool {
        matches!(self, Self::DiskScratch | Self::DiskFiles)
    }

    pub(crate) fn is_device(self) -> bool {
        matches!(self, Self::LocalDevice | Self::CsiDevice)
    }

    pub(crate) fn is_projected(self) -> bool {
        matches!(self, Self::DiskFiles | Self::MemoryFiles)
    }
}

pub(crate) enum Kind<'a> {
    EmptyDir(&'a EmptyDirVolumeSource),
    HostPath(&'a HostPathVolumeSource),
    Csi(&'a CSIVolumeSource),
    Claim {
        name: &'a str,
        read_only: bool,
    },
    /// A claim that a controller makes for this pod alone.
    Ephemeral,
    /// ConfigMap, Secret and downward API volumes are projections with a single source.
    Projected {
        plugin: &'static str,
        backing: Backing,
        source: ProjectedVolumeSource,
    },
}

static PLAIN_EMPTY_DIR: EmptyDirVolumeSource = EmptyDirVolumeSource { medium: None, size_limit: None };

impl<'a> Kind<'a> {
    pub(crate) fn of(volume: &'a Volume) -> Result<Self> {
        if let Some(field) = unsupported_field(volume) {
            return Err(Error::Unsupported(format!("the type {field} of volume {:?}", volume.name)));
        }
        Ok(if let Some(projected) = Self::projected(volume) {
            projected
        } else if let Some(source) = &volume.host_path {
            Self::HostPath(source)
        } else if let Some(source) = &volume.csi {
            Self::Csi(source)
        } else if let Some(source) = &volume.persistent_volume_claim {
            Self::Claim { name: &source.claim_name, read_only: source.read_only == Some(true) }
        } else if volume.ephemeral.is_some() {
            Self::Ephemeral
        } else {
            Self::EmptyDir(volume.empty_dir.as_ref().unwrap_or(&PLAIN_EMPTY_DIR))
        })
    }

    fn projected(volume: &Volume) -> Option<Self> {
        let mut only = VolumeProjection::default();
        let (plugin, backing, default_mode) = if let Some(source) = volume.projected.clone() {
            return Some(Self::Projected { plugin: "projected", backing: Backing::MemoryFiles, source });
        } else if let Some(it) = volume.config_map.clone() {
            only.config_map = Some(ConfigMapProjection { items: it.items, name: it.name, optional: it.optional });
            ("configmap", Backing::DiskFiles, it.default_mode)
        } else if let Some(it) = volume.secret.clone() {
            let name = it.secret_name.unwrap_or_default();
            only.secret = Some(SecretProjection { items: it.items, name, optional: it.optional });
            ("secret", Backing::MemoryFiles, it.default_mode)
        } else {
            let it = volume.downward_api.clone()?;
            only.downward_api = Some(DownwardAPIProjection { items: it.items });
            ("downward-api", Backing::MemoryFiles, it.default_mode)
        };
        let source = ProjectedVolumeSource { default_mode, sources: Some(vec![only]) };
        Some(Self::Projected { plugin, backing, source })
    }
}

/// Names the first volume that this kubelet cannot provide.
pub fn check_supported(spec: &PodSpec) -> Result<()> {
    spec.volumes.iter().flatten().try_for_each(|volume| Kind::of(volume).map(drop))
}

/// The volumes that some container uses. The others are never set up, so they cannot hold the pod back.
pub(crate) fn mounted(spec: &PodSpec) -> impl Iterator<Item = &Volume> {
    spec.volumes.iter().flatten().filter(|volume| {
        let regular = spec.containers.iter().chain(spec.init_containers.iter().flatten());
        let ephemeral = spec.ephemeral_containers.iter().flatten().map(|it| (&it.volume_mounts, &it.volume_devices));
        regular.map(|it| (&it.volume_mounts, &it.volume_devices)).chain(ephemeral).any(|(mounts, devices)| {
            mounts.iter().flatten().any(|it| it.name == volume.name)
                || devices.iter().flatten().any(|it| it.name == volume.name)
        })
    })
}

fn unsupported_field(volume: &Volume) -> Option<&'static str> {
    let projections = || volume.projected.iter().flat_map(|it| it.sources.iter().flatten());
    let fields = [
        ("awsElasticBlockStore", volume.aws_elastic_block_store.is_some()),
        ("azureDisk", volume.azure_disk.is_some()),
        ("azureFile", volume.azure_file.is_some()),
        ("cephfs", volume.cephfs.is_some()),
        ("cinder", volume.cinder.is_some()),
        ("fc", volume.fc.is_some()),
        ("flexVolume", volume.flex_volume.is_some()),
        ("flocker", volume.flocker.is_some()),
        ("gcePersistentDisk", volume.gce_persistent_disk.is_some()),
        ("gitRepo", volume.git_repo.is_some()),
        ("glusterfs", volume.glusterfs.is_some()),
        ("image", volume.image.is_some()),
        ("iscsi", volume.iscsi.is_some()),
        ("nfs", volume.nfs.is_some()),
        ("photonPersistentDisk", volume.photon_persistent_disk.is_some()),
        ("portworxVolume", volume.portworx_volume.is_some()),
        ("projected.clusterTrustBundle", projections().any(|it| it.cluster_trust_bundle.is_some())),
        ("projected.podCertificate", projections().any(|it| it.pod_certificate.is_some())),
        ("quobyte", volume.quobyte.is_some()),
        ("rbd", volume.rbd.is_some()),
        ("scaleIO", volume.scale_io.is_some()),
        ("storageos", volume.storageos.is_some()),
        ("vsphereVolume", volume.vsphere_volume.is_some()),
    ];
    fields.into_iter().find_map(|(name, set)| set.then_some(name))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::from_json;

    #[test]
    fn an_unsupported_type_is_refused_by_name() {
        let spec = from_json(json!({"containers": [], "volumes": [{"name": "a"}, {"name": "b", "nfs": {}}]}));
        assert_eq!(check_supported(&spec).unwrap_err().to_string(), r#"the type nfs of volume "b" is not supported"#);
    }
}
