//! Follows a claim to its PersistentVolume, and prepares one that is local or hostPath.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{
    HostPathVolumeSource, Node, NodeSelector, PersistentVolume, PersistentVolumeClaim, Pod, PodSpec,
};
use keelson_conventions::node_selector_matches;
use kube::{Api, Client, ResourceExt};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::atomic::set_access;
use crate::error::{At, Error, Result, blocking};
use crate::payload::{fs_group, spares_fitting_root};
use crate::{Backing, Sources, csi, host_path, tree};

const PATIENCE: Duration = Duration::from_secs(10);
const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";
const LOCAL_PATH_PROVISIONER: &str = "keelson.dev/local-path";

/// Where a PersistentVolume's data is.
struct Folder {
    source: HostPathVolumeSource,
    backing: Backing,
    /// The default storage class only names the folder, and leaves making it to the node.
    is_provisioned: bool,
}

/// What a claim leads to.
pub(crate) enum Found {
    Ready(PathBuf, Backing),
    Csi(Box<csi::Volume>),
}

pub(crate) struct Claim {
    pub(crate) name: String,
    pub(crate) read_only: bool,
    /// A generic ephemeral volume may only use the claim that was made for its pod.
    pub(crate) must_be_owned: bool,
}

impl Claim {
    pub(crate) async fn prepare(&self, sources: &Sources, pod: &Pod, spec: &PodSpec) -> Result<Found> {
        let what = || format!("persistentvolumeclaim {:?}", self.name);
        let client = sources.client.as_ref().ok_or_else(|| Error::standalone(what()))?;
        let fetched = timeout(PATIENCE, self.fetch(client, pod)).await;
        let volume = fetched.map_err(|_| Error::Fetch { what: what(), cause: "timed out".into() })??;
        check_affinity(&volume, sources.node.clone()).await?;
        let of_driver = |spec| csi::Volume::persistent(pod, &self.name, &volume.name_any(), spec);
        if let Some(volume) = volume.spec.as_ref().and_then(of_driver) {
            return Ok(Found::Csi(Box::new(volume)));
        }
        let Folder { source, backing, is_provisioned } = source_of(volume)?;

        let group = fs_group(spec).filter(|_| backing == Backing::Local && !self.read_only);
        let only_on_root_mismatch = spares_fitting_root(spec);
        blocking(move || {
            if backing == Backing::Local {
                host_path::wait_until_it_answers(Path::new(&source.path));
            }
            if backing == Backing::Local && !Path::new(&source.path).is_dir() {
                return Err(Error::Invalid(format!("the local volume's path {:?} is not a directory", source.path)));
            }
            if backing == Backing::LocalDevice
                && !fs::metadata(&source.path).is_ok_and(|it| it.file_type().is_block_device())
            {
                return Err(Error::Invalid(format!("the local volume's path {:?} is not a block device", source.path)));
            }
            if is_provisioned {
                provision(Path::new(&source.path))?;
            }
            let path = host_path::prepare(&source)?;
            group.map_or(Ok(()), |group| tree::hand_to_group(&path, group, only_on_root_mismatch))?;
            Ok(Found::Ready(path, backing))
        })
        .await
    }

    async fn fetch(&self, client: &Client, pod: &Pod) -> Result<PersistentVolume> {
        let claims = Api::<PersistentVolumeClaim>::namespaced(client.clone(), &pod.namespace().unwrap_or_default());
        let failed = |kind: &str, name: &str, error| Error::fetch(format!("{kind} {name:?}"), &error);
        let claim = claims.get(&self.name).await.map_err(|error| failed("persistentvolumeclaim", &self.name, error))?;
        let name = self.bound_volume(&claim, pod)?;
        let volume = Api::<PersistentVolume>::all(client.clone()).get(name).await;
        let volume = volume.map_err(|error| failed("persistentvolume", name, error))?;
        check_binding(&volume, &claim)?;
        Ok(volume)
    }

    fn bound_volume<'a>(&self, claim: &'a PersistentVolumeClaim, pod: &Pod) -> Result<&'a str> {
        let refuse = |why: &str| Error::Invalid(format!("persistentvolumeclaim {:?} {why}", self.name));
        let is_owned = claim.owner_references().iter().any(|owner| Some(&owner.uid) == pod.metadata.uid.as_ref());
        if self.must_be_owned && !is_owned {
            return Err(refuse("was not created for this pod"));
        }
        let name = claim.spec.as_ref().and_then(|spec| spec.volume_name.as_deref());
        name.filter(|name| !name.is_empty()).ok_or_else(|| refuse("is not bound"))
    }
}

/// The nodes from which a volume can be used, if not from all.
fn reach(volume: &PersistentVolume) -> Option<&NodeSelector> {
    volume.spec.as_ref()?.node_affinity.as_ref()?.required.as_ref()
}

/// The scheduler sees to this too, but not for a pod that names its node.
async fn check_affinity(volume: &PersistentVolume, mut own: watch::Receiver<Arc<Node>>) -> Result<()> {
    let Some(nodes) = reach(volume) else { return Ok(()) };
    // Until the stored Node has come, the kubelet knows only the labels that it sets itself.
    let Ok(Ok(node)) = timeout(PATIENCE, own.wait_for(|node| node.metadata.uid.is_some())).await else {
        return Err(Error::Fetch { what: "the node's labels".into(), cause: "timed out".into() });
    };
    if !node_selector_matches(nodes, &node) {
        let (name, why) = (volume.name_any(), "NodeAffinity check failed: no matching NodeSelectorTerms");
        return Err(Error::Invalid(format!("persistentvolume {name:?} is not for this node. {why}")));
    }
    Ok(())
}

/// Anyone may write a volume's name into a claim; only the volume's own reference shows that they are bound.
fn check_binding(volume: &PersistentVolume, claim: &PersistentVolumeClaim) -> Result<()> {
    let owner = volume.spec.as_ref().and_then(|spec| spec.claim_ref.as_ref()?.uid.clone());
    if owner.is_none() || owner != claim.uid() {
        let (volume, claim) = (volume.name_any(), claim.name_any());
        return Err(Error::Invalid(format!("persistentvolume {volume:?} is not bound to claim {claim:?}")));
    }
    Ok(())
}

fn source_of(volume: PersistentVolume) -> Result<Folder> {
    let is_provisioned = volume.annotations().get(PROVISIONED_BY).is_some_and(|name| name == LOCAL_PATH_PROVISIONER);
    let (name, spec) = (volume.name_any(), volume.spec.unwrap_or_default());
    let local_backing =
        if spec.volume_mode.as_deref() == Some("Block") { Backing::LocalDevice } else { Backing::Local };
    if local_backing == Backing::LocalDevice && spec.local.is_none() {
        return Err(Error::Unsupported(format!("the volumeMode Block of persistentvolume {name:?}")));
    }
    if spec.mount_options.is_some_and(|options| !options.is_empty()) {
        return Err(Error::Unsupported(format!("the field mountOptions of persistentvolume {name:?}")));
    }
    let (source, backing) = match (spec.local, spec.host_path) {
        (Some(local), _) => (HostPathVolumeSource { path: local.path, type_: None }, local_backing),
        (_, Some(host_path)) => (host_path, Backing::HostPath),
        _ => {
            return Err(Error::Unsupported(format!("persistentvolume {name:?}, which is not csi, local or hostPath,")));
        }
    };
    Ok(Folder { source, backing, is_provisioned })
}

/// Makes the folder of a new volume. Any user of a pod may write to it, and no user of the node can get to it.
fn provision(path: &Path) -> Result<()> {
    if path.exists() {
        return Ok(());
    }
    let draft = path.with_added_extension("new");
    DirBuilder::new().recursive(true).mode(0o700).create(&draft).at("create", &draft)?;
    set_access(&draft, 0o777, None)?;
    fs::rename(&draft, path).at("create", path)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::from_json;

    #[test]
    fn only_a_local_or_host_volume_that_points_back_at_the_claim_is_used() {
        let claim = from_json(json!({"metadata": {"name": "c", "uid": "1"}}));
        for (spec, expected) in [
            (json!({"claimRef": {"uid": "1"}, "local": {"path": "/d"}}), Some(Backing::Local)),
            (json!({"claimRef": {"uid": "1"}, "hostPath": {"path": "/d"}}), Some(Backing::HostPath)),
            (
                json!({"claimRef": {"uid": "1"}, "local": {"path": "/d"}, "volumeMode": "Block"}),
                Some(Backing::LocalDevice),
            ),
            (json!({"claimRef": {"uid": "2"}, "local": {"path": "/d"}}), None),
            (json!({"local": {"path": "/d"}}), None),
            (json!({"claimRef": {"uid": "1"}, "nfs": {}}), None),
        ] {
            let volume = from_json(json!({"spec": spec}));
            let found = check_binding(&volume, &claim).and_then(|()| source_of(volume));
            assert_eq!(found.ok().map(|folder| folder.backing), expected, "{spec}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn node_affinity_is_judged_by_the_stored_node_and_by_no_other() {
        let terms = json!([{"matchExpressions": [{"key": "rack", "operator": "In", "values": ["7"]}]}]);
        let volume = from_json(json!({"spec": {"nodeAffinity": {"required": {"nodeSelectorTerms": terms}}}}));
        for (stored, refusal) in [
            (json!({"uid": "n", "labels": {"rack": "7"}}), None),
            (json!({"uid": "n", "labels": {"rack": "8"}}), Some("no matching NodeSelectorTerms")),
            (json!({"labels": {"rack": "7"}}), Some("timed out")),
        ] {
            let own = watch::Sender::default();
            let arrival = async { own.send_replace(Arc::new(from_json(json!({"metadata": stored})))) };
            let (checked, _) = futures::future::join(check_affinity(&volume, own.subscribe()), arrival).await;
            let error = checked.err().map(|error| error.to_string());
            assert_eq!(error.as_deref().and_then(|error| error.rsplit(": ").next()), refusal, "{stored}");
        }
    }
}
