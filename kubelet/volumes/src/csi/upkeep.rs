//! What a published volume still needs: to be published again, to grow, and to be measured.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use keelson_conventions::{Quantity, Resources};
use keelson_plugins::wire::csi::{
    Capabilities, CapacityRange, Feature, NodeExpandVolume, NodeGetCapabilities, NodeGetVolumeStats, Unit, VolumeStats,
};
use kube::ResourceExt;
use kube::api::{Api, Patch, PatchParams};
use serde_json::{Value, json};
use tokio::sync::Notify;
use tokio::time::timeout;

use super::api::ask;
use super::publication::Publication;
use super::{Csi, Driver, of_pod, text};
use crate::error::Result;
use crate::{Fullness, Gauge};

/// A node may not watch claims, so it looks at them as often as upstream's does.
const PERIOD: Duration = Duration::from_secs(60);
const RESIZE_CONDITIONS: [&str; 4] =
    ["Resizing", "FileSystemResizePending", "ControllerResizeError", "NodeResizeError"];

impl Publication {
    pub(super) fn keep_up(self) {
        let (csi, key) = (self.csi.clone(), self.volume.record.key());
        csi.uses.send_modify(|uses| {
            if let Some(used) = uses.get_mut(&key).filter(|used| used.upkeep.is_none()) {
                let wake = Arc::new(Notify::new());
                used.upkeep = Some((tokio::spawn(self.run(wake.clone())).abort_handle(), wake));
            }
        });
    }

    async fn run(self, wake: Arc<Notify>) {
        let mut complaint = None;
        loop {
            let _ = timeout(PERIOD, wake.notified()).await;
            let error = Box::pin(self.look_after()).await.err().map(|error| error.to_string());
            if let Some(error) = error.as_ref().filter(|error| complaint.as_ref() != Some(*error)) {
                tracing::warn!(
                    pod = self.pod.name_any(),
                    volume = self.volume.record.name,
                    error,
                    "a volume stays as it is"
                );
            }
            complaint = error;
        }
    }

    async fn look_after(&self) -> Result<()> {
        let (driver, able) = self.reach_driver().await?;
        if self.driver.requires_republish == Some(true) {
            self.publish(&driver, &able).await?;
        }
        self.expand(&driver, &able).await
    }

    /// Finishes an expansion that the driver's resizer has left to the node.
    pub(super) async fn expand(&self, driver: &Driver, able: &Capabilities) -> Result<()> {
        let Self { csi, pod, volume, .. } = self;
        let Some(name) = volume.claim.as_ref().filter(|_| able.has(Feature::ExpandVolume) && !volume.read_only) else {
            return Ok(());
        };
        let claims = Api::<PersistentVolumeClaim>::namespaced(csi.client()?, &pod.namespace().unwrap_or_default());
        let claim = ask("persistentvolumeclaim", name, claims.get(name)).await?;
        if !awaits_node(&claim) {
            return Ok(());
        }
        let (volumes, record) = (Api::<PersistentVolume>::all(csi.client()?), &volume.record);
        let grown = ask("persistentvolume", &record.name, volumes.get(&record.name)).await?.spec.unwrap_or_default();
        let size = Resources::from_api(grown.capacity.as_ref()).amount("storage");
        let request = NodeExpandVolume {
            volume_id: record.handle.clone(),
            volume_path: text(&record.target(&csi.root)),
            capacity_range: Some(CapacityRange { required_bytes: size.value() }),
            staging_target_path: self.staging_path(able),
            volume_capability: Some(volume.capability(pod, able)),
            secrets: csi.secrets(volume.expand_secret.as_ref()).await?,
        };
        let driver = driver.clone();
        csi.in_turn(&record.key(), |_, turn| async move { driver.call(request).await.inspect(|()| drop(turn)) })
            .await?;
        let (options, patch) = (PatchParams::default(), Patch::Merge(expanded(&claim, size)));
        ask("persistentvolumeclaim", name, claims.patch_status(name, &options, &patch)).await.map(drop)
    }
}

/// Older resizers say so with the condition alone.
fn awaits_node(claim: &PersistentVolumeClaim) -> bool {
    claim.status.as_ref().is_some_and(|status| {
        match status.allocated_resource_statuses.as_ref().and_then(|statuses| statuses.get("storage")) {
            Some(state) => matches!(state.as_str(), "NodeResizePending" | "NodeResizeInProgress"),
            None => status.conditions.iter().flatten().any(|it| it.type_ == "FileSystemResizePending"),
        }
    })
}

fn expanded(claim: &PersistentVolumeClaim, size: Quantity) -> Value {
    let conditions = claim.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let others: Vec<_> = conditions.filter(|it| !RESIZE_CONDITIONS.contains(&it.type_.as_str())).collect();
    json!({
        "metadata": {"resourceVersion": claim.resource_version()},
        "status": {"capacity": {"storage": size.to_string()}, "conditions": others, "allocatedResourceStatuses": {"storage": null}},
    })
}

impl Csi {
    /// `None` if the driver does not tell.
    pub(crate) async fn fullness(&self, uid: &str, target: &Path) -> Option<Fullness> {
        let record =
            of_pod(&self.uses.borrow(), uid).map(|it| &it.record).find(|it| it.target(&self.root) == target)?.clone();
        let driver = self.driver(&record.driver).await.ok()?;
        driver.call(NodeGetCapabilities {}).await.ok().filter(|able| able.has(Feature::GetVolumeStats))?;
        let stats = driver.call(NodeGetVolumeStats { volume_id: record.handle, volume_path: text(target) }).await;
        let stats =
            stats.inspect_err(|error| tracing::debug!(volume = record.name, %error, "cannot measure it")).ok()?;
        Some(Fullness { bytes: gauge(&stats, Unit::Bytes)?, inodes: gauge(&stats, Unit::Inodes).unwrap_or_default() })
    }
}

fn gauge(stats: &VolumeStats, unit: Unit) -> Option<Gauge> {
    let usage = stats.usage.iter().find(|usage| usage.unit() == unit)?;
    let [total, available, used] = [usage.total, usage.available, usage.used].map(|it| u64::try_from(it).unwrap_or(0));
    Some(Gauge { total, available, used })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::from_json;

    #[test]
    fn the_node_expands_a_volume_only_once_the_resizer_has_handed_it_over() {
        let pending = json!([{"type": "FileSystemResizePending", "status": "True"}]);
        for (state, conditions, expected) in [
            (None, &Value::Null, false),
            (None, &pending, true),
            (Some("NodeResizePending"), &Value::Null, true),
            (Some("ControllerResizeInProgress"), &pending, false),
        ] {
            let statuses = state.map(|state| json!({"storage": state}));
            let claim = from_json(json!({"status": {"conditions": conditions, "allocatedResourceStatuses": statuses}}));
            assert_eq!(awaits_node(&claim), expected, "{state:?}");
        }
    }
}
