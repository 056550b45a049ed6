//! The volumes of all the node's pods.

use std::collections::{BTreeSet, HashMap};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::stream::{self, BoxStream, StreamExt};
use k8s_openapi::api::core::v1::{Container, NodeStatus, Pod};
use keelson_conventions::Resources;
use keelson_cri::v1;
use parking_lot::Mutex;

use crate::error::{At, Result, blocking};
use crate::layout::{Layout, SUB_PATHS, VOLUMES};
use crate::pod::{Context, Disk, PodVolumes};
use crate::{Csi, Fullness, Placed, Sources, mounts, tree};

/// Sets up, refreshes and removes volumes. Every method may be cancelled, and repeated.
#[derive(Clone)]
pub struct Volumes {
    context: Arc<Context>,
    pods: Arc<Mutex<HashMap<String, Slot>>>,
}

#[derive(Default)]
struct Slot {
    /// Outlives `volumes`, to order a removal after the writes that are still under way.
    disk: Disk,
    volumes: Option<Arc<PodVolumes>>,
}

impl Volumes {
    /// `allocatable` stands in for the limits that a pod leaves unset.
    pub fn new(root_dir: &Path, allocatable: Arc<Resources>, sources: Sources, csi: Option<Csi>) -> Self {
        Self::with(root_dir, allocatable, sources, csi, false)
    }

    /// For a hollow node. Tokens, ConfigMaps and Secrets are fetched and followed, and no file is touched.
    pub fn simulated(root_dir: &Path, allocatable: Arc<Resources>, sources: Sources) -> Self {
        Self::with(root_dir, allocatable, sources, None, true)
    }

    fn with(
        root_dir: &Path,
        allocatable: Arc<Resources>,
        sources: Sources,
        csi: Option<Csi>,
        is_simulated: bool,
    ) -> Self {
        let context = Context {
            layout: Layout::new(root_dir),
            allocatable: Mutex::new(allocatable),
            sources,
            csi: csi.map(Arc::new),
            is_simulated,
        };
        Self { context: Arc::new(context), pods: Arc::default() }
    }

    /// Applies to the volumes that are made or refreshed from now on.
    pub fn set_allocatable(&self, allocatable: Arc<Resources>) {
        *self.context.allocatable.lock() = allocatable;
    }

    /// The pod's folder, which exists after [`Self::set_up`].
    pub fn pod_dir(&self, uid: &str) -> PathBuf {
        self.context.layout.pods.join(uid)
    }

    /// Makes the volumes that the pod's containers mount, adopting those that exist, and keeps them fresh until
    /// [`Self::release`]. Once it has succeeded it costs no I/O.
    pub async fn set_up(&self, pod: &Arc<Pod>) -> Result<()> {
        self.enter(pod)?.set_up().await
    }

    /// Ends when a ConfigMap or Secret that a failed [`Self::set_up`] looked for has changed, or a CSI driver has come.
    pub async fn changed(&self, uid: &str) {
        let Some(volumes) = self.find(uid) else { return std::future::pending().await };
        let drivers = futures::future::OptionFuture::from(self.context.csi.as_ref().map(|csi| csi.drivers.changed()));
        tokio::select! {
            () = volumes.sources.changed() => {}
            Some(()) = drivers => {}
        }
    }

    /// Adds the attached volumes that are in use to the node's status.
    pub fn describe(&self, status: &mut NodeStatus) {
        self.context.csi.iter().for_each(|csi| csi.describe(status));
    }

    /// Yields whenever [`Self::describe`] may have something new to say.
    pub fn changes(&self) -> BoxStream<'static, ()> {
        self.context.csi.as_ref().map_or_else(|| stream::pending().boxed(), |csi| csi.changes())
    }

    /// Passes a new version of the pod on to its downward API files.
    pub fn update(&self, pod: &Arc<Pod>) {
        if let Some(volumes) = self.find(pod.metadata.uid.as_deref().unwrap_or_default()) {
            volumes.update(pod);
        }
    }

    /// The mounts for a new run of `container`, in the order of its `volumeMounts`. `expand` replaces `$(VARIABLE)`.
    ///
    /// Recursive read-only mounts are asked for wherever the pod wants them; the caller knows if the runtime has them.
    pub async fn mounts(
        &self,
        pod: &Arc<Pod>,
        container: &Container,
        expand: &(dyn Fn(&str) -> String + Sync),
    ) -> Result<Vec<v1::Mount>> {
        let volumes = self.enter(pod)?;
        // An ephemeral container may be the first to mount a volume.
        volumes.set_up().await?;
        volumes.mounts(container, expand).await
    }

    /// The block devices for a new run of `container`. They are ready after [`Self::mounts`].
    pub fn devices(&self, uid: &str, container: &Container) -> Result<Vec<v1::Device>> {
        container.volume_devices.iter().flatten().map(|wanted| mounts::device(&self.placed(uid), wanted)).collect()
    }

    /// Asks a CSI volume's driver how full it is.
    pub async fn fullness(&self, uid: &str, volume: &Placed) -> Option<Fullness> {
        Box::pin(self.context.csi.as_ref()?.fullness(uid, &volume.path)).await
    }

    /// The pod's volumes that are ready.
    pub fn placed(&self, uid: &str) -> Vec<Placed> {
        self.find(uid).map(|volumes| volumes.placed()).unwrap_or_default()
    }

    /// Removes the volumes of a pod that has finished, and leaves the rest of its folder.
    pub async fn release(&self, uid: &str) -> Result<()> {
        let dirs = self.context.layout.pod(uid)?;
        self.remove(uid, dirs.disk.join(VOLUMES)).await
    }

    /// Removes all that is left of a pod, also of one that an earlier kubelet ran.
    pub async fn tear_down(&self, uid: &str) -> Result<()> {
        self.remove(uid, self.context.layout.pod(uid)?.disk).await
    }

    /// The pods that have a folder.
    pub async fn pod_uids(&self) -> Result<Vec<String>> {
        let context = self.context.clone();
        blocking(move || {
            let mut uids = BTreeSet::new();
            for folder in [&context.layout.pods, &context.layout.secrets] {
                match std::fs::read_dir(folder) {
                    Err(error) if error.kind() == ErrorKind::NotFound => {}
                    entries => {
                        let names = entries.at("list", folder)?.flatten().map(|entry| entry.file_name());
                        uids.extend(names.filter_map(|name| name.into_string().ok()));
                    }
                }
            }
            Ok(uids.into_iter().collect())
        })
        .await
    }

    fn find(&self, uid: &str) -> Option<Arc<PodVolumes>> {
        self.pods.lock().get(uid)?.volumes.clone()
    }

    fn enter(&self, pod: &Arc<Pod>) -> Result<Arc<PodVolumes>> {
        let mut pods = self.pods.lock();
        let slot = pods.entry(pod.metadata.uid.clone().unwrap_or_default()).or_default();
        let volumes = match &slot.volumes {
            Some(volumes) => volumes,
            None => slot.volumes.insert(Arc::new(PodVolumes::new(&self.context, slot.disk.clone(), pod)?)),
        };
        volumes.update(pod);
        Ok(volumes.clone())
    }

    /// A driver can take its volume back only when no subPath holds it, and needs what `last` holds until it has.
    async fn remove(&self, uid: &str, last: PathBuf) -> Result<()> {
        let dirs = self.context.layout.pod(uid)?;
        let disk = {
            let mut pods = self.pods.lock();
            let slot = pods.entry(uid.into()).or_default();
            if let Some(volumes) = slot.volumes.take() {
                volumes.stop_refreshing();
            }
            if self.context.is_simulated {
                pods.remove(uid);
                return Ok(());
            }
            slot.disk.clone()
        };
        disk.run(move || [dirs.disk.join(SUB_PATHS), dirs.memory].iter().try_for_each(|path| tree::remove(path)))
            .await?;
        if let Some(csi) = &self.context.csi {
            Box::pin(csi.tear_down(uid)).await?;
        }
        disk.run(move || tree::remove(&last)).await?;
        let mut pods = self.pods.lock();
        if pods.get(uid).is_some_and(|slot| slot.volumes.is_none()) {
            pods.remove(uid);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::time::Duration;

    use serde_json::{Value, json};
    use tokio::time::sleep;

    use super::*;
    use crate::testing::{FakeApi, from_json, hanging_mount, own_mounts, own_node};

    fn pod(mut volume: Value, mounts: Value) -> Arc<Pod> {
        volume["name"] = "v".into();
        Arc::new(from_json(json!({
            "metadata": {"name": "p", "namespace": "ns", "uid": "u", "labels": {"a": "1"}},
            "spec": {"containers": [{"name": "c", "volumeMounts": mounts}], "volumes": [volume]},
        })))
    }

    fn whole() -> Value {
        json!([{"name": "v", "mountPath": "/v"}])
    }

    fn volumes(root: &Path, client: Option<kube::Client>) -> Volumes {
        Volumes::new(root, Arc::default(), Sources::new(client, own_node()), None)
    }

    async fn host_paths(volumes: &Volumes, pod: &Arc<Pod>) -> Result<Vec<PathBuf>> {
        let container = &pod.spec.as_ref().unwrap().containers[0];
        let mounts = volumes.mounts(pod, container, &|text| text.to_owned()).await?;
        Ok(mounts.into_iter().map(|mount| mount.host_path.into()).collect())
    }

    fn read(path: impl AsRef<Path>) -> String {
        fs::read_to_string(path).unwrap()
    }

    /// On a paused clock, a sleep ends only when all other work is done.
    async fn pass(seconds: u64) {
        sleep(Duration::from_secs(seconds)).await;
    }

    #[tokio::test(start_paused = true)]
    async fn an_update_reaches_the_volume_while_a_sub_path_keeps_one_whole_version() {
        let (root, api) = (tempfile::tempdir().unwrap(), FakeApi::with_config_map(json!({"k": "old"})));
        let volumes = volumes(root.path(), Some(api.client()));
        let mounts = json!([{"name": "v", "mountPath": "/v"}, {"name": "v", "mountPath": "/k", "subPath": "k"}]);
        let pod = pod(json!({"configMap": {"name": "c"}}), mounts);
        let paths = host_paths(&volumes, &pod).await.unwrap();

        api.set_config_map(json!({"k": "new"}));
        pass(1).await;
        assert_eq!((read(paths[0].join("k")), read(&paths[1])), ("new".into(), "old".into()));
        assert_eq!(read(&host_paths(&volumes, &pod).await.unwrap()[1]), "new", "a restart sees the update");
    }

    #[tokio::test(start_paused = true)]
    async fn a_missing_source_is_named_and_its_arrival_is_noticed() {
        let (root, api) = (tempfile::tempdir().unwrap(), FakeApi::default());
        let volumes = volumes(root.path(), Some(api.client()));
        let pod = pod(json!({"configMap": {"name": "c"}}), whole());
        let error = volumes.set_up(&pod).await.unwrap_err().to_string();
        assert_eq!(error, r#"MountVolume.SetUp failed for volume "v" : configmap "c" not found"#);

        api.set_config_map(json!({}));
        tokio::time::timeout(Duration::from_secs(1), volumes.changed("u")).await.unwrap();
        volumes.set_up(&pod).await.unwrap();
    }

    #[tokio::test(start_paused = true)]
    async fn a_token_outlasts_failed_renewals_and_is_renewed_while_its_pod_terminates() {
        let Some(root) = own_mounts() else { return };
        let api = FakeApi::default();
        let volumes = volumes(root.path(), Some(api.client()));
        let token = json!({"serviceAccountToken": {"path": "token", "expirationSeconds": 600}});
        let mut pod = pod(json!({"projected": {"sources": [token]}}), whole());
        let file = host_paths(&volumes, &pod).await.unwrap()[0].join("token");
        Arc::make_mut(&mut pod).metadata.deletion_timestamp = Some(from_json(json!("2026-01-01T00:00:00Z")));
        volumes.update(&pod);

        api.refuse_tokens(true);
        pass(700).await;
        assert_eq!(read(&file), "token-1");
        api.refuse_tokens(false);
        pass(60).await;
        assert_eq!(read(&file), "token-2");
    }

    #[tokio::test(start_paused = true)]
    async fn downward_files_follow_the_pod() {
        let Some(root) = own_mounts() else { return };
        let volumes = volumes(root.path(), None);
        let item = json!({"path": "labels", "fieldRef": {"fieldPath": "metadata.labels"}});
        let mut pod = pod(json!({"downwardAPI": {"items": [item]}}), whole());
        let file = host_paths(&volumes, &pod).await.unwrap()[0].join("labels");

        Arc::make_mut(&mut pod).metadata.labels = Some([("a".into(), "2".into())].into());
        volumes.update(&pod);
        pass(1).await;
        assert_eq!(read(file), r#"a="2""#);
    }

    #[tokio::test(start_paused = true)]
    async fn a_restarted_kubelet_adopts_files_that_it_cannot_fetch() {
        let (root, api) = (tempfile::tempdir().unwrap(), FakeApi::with_config_map(json!({"k": "v"})));
        let pod = pod(json!({"configMap": {"name": "c"}}), whole());
        volumes(root.path(), Some(api.client())).set_up(&pod).await.unwrap();

        let paths = host_paths(&volumes(root.path(), None), &pod).await.unwrap();
        assert_eq!(read(paths[0].join("k")), "v");
    }

    #[tokio::test]
    async fn a_mount_where_every_call_blocks_holds_up_neither_other_pods_nor_the_removal_of_its_own() {
        let Some(root) = own_mounts() else { return };
        let Some(_unanswered) = hanging_mount(&root.path().join("hung")) else { return };
        let volumes = volumes(root.path(), None);
        let stuck = pod(json!({"hostPath": {"path": root.path().join("hung/data"), "type": "Directory"}}), whole());
        let mut other = pod(json!({"emptyDir": {}}), whole());
        Arc::make_mut(&mut other).metadata.uid = Some("other".into());

        tokio::select! {
            biased;
            result = volumes.set_up(&stuck) => panic!("the mount answered: {result:?}"),
            result = volumes.set_up(&other) => result.unwrap(),
        }
        volumes.tear_down("u").await.unwrap();
        assert_eq!(volumes.pod_uids().await.unwrap(), ["other"]);
    }

    #[tokio::test]
    async fn an_orphans_mounts_and_folder_go_but_the_hosts_files_stay() {
        let Some(root) = own_mounts() else { return };
        let host = root.path().join("host");
        let mounts = json!([{"name": "v", "mountPath": "/v", "subPath": "part"}]);
        let pod = pod(json!({"hostPath": {"path": host, "type": "DirectoryOrCreate"}}), mounts);
        let paths = host_paths(&volumes(root.path(), None), &pod).await.unwrap();
        fs::write(paths[0].join("file"), "data").unwrap();

        let restarted = volumes(root.path(), None);
        assert_eq!(restarted.pod_uids().await.unwrap(), ["u"]);
        restarted.tear_down("u").await.unwrap();

        assert!(restarted.pod_uids().await.unwrap().is_empty());
        assert_eq!(read(host.join("part/file")), "data");
    }
}
