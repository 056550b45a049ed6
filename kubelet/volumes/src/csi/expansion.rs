//! Finishes an expansion that a driver's resizer has left to the node, and says in the claim how it went.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim, PersistentVolumeClaimCondition};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use keelson_conventions::{Quantity, Resources};
use keelson_plugins::rpc::Code;
use keelson_plugins::wire::csi::{Capabilities, CapacityRange, Feature, NodeExpandVolume};
use kube::api::{Api, Patch, PatchParams};
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};

use super::api::ask;
use super::publication::Publication;
use super::{Driver, text};
use crate::error::{Error, Result};

const NODE_ERROR: &str = "NodeResizeError";
const RESIZE_CONDITIONS: [&str; 4] = ["Resizing", "FileSystemResizePending", "ControllerResizeError", NODE_ERROR];
const NOT_REQUIRED: &str = "volume.kubernetes.io/node-expansion-not-required";

impl Publication {
    /// A volume that cannot grow still serves its pod, so no failure here keeps that from running.
    pub(super) async fn expand(&mut self) {
        let Some(name) = self.volume.claim.clone().filter(|_| !self.volume.read_only) else { return };
        match self.look_at_claim(&name).await {
            Ok(size) => self.size = size.or(self.size),
            Err(error) => tracing::debug!(claim = name, "cannot expand it now: {error}"),
        }
    }

    /// Returns the size that the volume is then known to have on this node.
    async fn look_at_claim(&self, name: &str) -> Result<Option<Quantity>> {
        let (driver, able) = self.reach_driver().await?;
        if !able.has(Feature::ExpandVolume) {
            return Ok(None);
        }
        let claims =
            Api::<PersistentVolumeClaim>::namespaced(self.csi.client()?, &self.pod.namespace().unwrap_or_default());
        let claim = ask("persistentvolumeclaim", name, claims.get(name)).await?;
        if !awaits_node(&claim) && !has_grown_elsewhere(&claim, self.size) {
            return Ok(Some(capacity(&claim)));
        }
        let outcome = self.grow(driver, &able).await;
        self.report(&claim, &outcome);
        let status = match &outcome {
            _ if !awaits_node(&claim) => None,
            Ok(size) => Some(expanded(&claim, *size)),
            Err(Error::Driver { cause, .. }) if cause.is_final() => {
                with_error(&claim, cause.code(), format!("failed to expand pvc with {cause}"), Timestamp::now())
            }
            Err(_) => None,
        };
        if let Some(status) = status {
            let patch =
                Patch::Merge(json!({"metadata": {"resourceVersion": claim.resource_version()}, "status": status}));
            ask("persistentvolumeclaim", name, claims.patch_status(name, &PatchParams::default(), &patch)).await?;
        }
        Ok(Some(outcome.unwrap_or_else(|_| self.size.unwrap_or(capacity(&claim)))))
    }

    /// Returns the new size.
    async fn grow(&self, driver: Driver, able: &Capabilities) -> Result<Quantity> {
        let Self { csi, pod, volume, .. } = self;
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
        csi.in_turn(&record.key(), |_, turn| async move { driver.call(request).await.inspect(|()| drop(turn)) })
            .await?;
        Ok(size)
    }

    fn report(&self, claim: &PersistentVolumeClaim, outcome: &Result<Quantity>) {
        let name = &self.volume.record.name;
        if let Err(error) = outcome {
            self.warn(
                "VolumeResizeFailed",
                &format!("MountVolume.NodeExpandVolume failed for volume {name:?} : {error}"),
            );
        } else if let Some(recorder) = self.csi.recorder() {
            let node = self.csi.node.borrow().name_any();
            let message = format!("MountVolume.NodeExpandVolume succeeded for volume {name:?} {node}");
            for subject in [self.pod.object_ref(&()), claim.object_ref(&())] {
                recorder.normal(&subject, "FileSystemResizeSuccessful", &message);
            }
        }
    }
}

fn capacity(claim: &PersistentVolumeClaim) -> Quantity {
    Resources::from_api(claim.status.as_ref().and_then(|status| status.capacity.as_ref())).amount("storage")
}

fn conditions(claim: &PersistentVolumeClaim) -> impl Iterator<Item = &PersistentVolumeClaimCondition> {
    claim.status.iter().flat_map(|status| status.conditions.iter().flatten())
}

fn resize_state(claim: &PersistentVolumeClaim) -> Option<&str> {
    claim.status.as_ref()?.allocated_resource_statuses.as_ref()?.get("storage").map(String::as_str)
}

/// Older resizers say so with the condition alone.
fn awaits_node(claim: &PersistentVolumeClaim) -> bool {
    match resize_state(claim) {
        Some(state) => matches!(state, "NodeResizePending" | "NodeResizeInProgress"),
        None => conditions(claim).any(|it| it.type_ == "FileSystemResizePending"),
    }
}

/// A shared volume grows on each node that has it, and the first one to be done marks the claim as done.
fn has_grown_elsewhere(claim: &PersistentVolumeClaim, here: Option<Quantity>) -> bool {
    let mut modes = claim.spec.iter().flat_map(|spec| spec.access_modes.iter().flatten());
    modes.any(|mode| mode == "ReadWriteMany")
        && !claim.annotations().contains_key(NOT_REQUIRED)
        && here.is_some_and(|here| here < capacity(claim))
}

fn expanded(claim: &PersistentVolumeClaim, size: Quantity) -> Value {
    let others: Vec<_> = conditions(claim).filter(|it| !RESIZE_CONDITIONS.contains(&it.type_.as_str())).collect();
    json!({"capacity": {"storage": size.to_string()}, "conditions": others, "allocatedResourceStatuses": {"storage": null}})
}

/// An infeasible size is not tried again, and lets the resizer take a smaller one. `None` if there is nothing to add.
fn with_error(claim: &PersistentVolumeClaim, code: Code, message: String, now: Timestamp) -> Option<Value> {
    let is_told = conditions(claim).any(|it| it.type_ == NODE_ERROR && it.message.as_ref() == Some(&message));
    let is_infeasible =
        resize_state(claim).is_some() && matches!(code, Code::InvalidArgument | Code::OutOfRange | Code::NotFound);
    // That is how a driver asks to be called when the volume is not in use.
    if code == Code::FailedPrecondition || is_told && !is_infeasible {
        return None;
    }
    let own = json!({"type": NODE_ERROR, "status": "True", "message": message, "lastTransitionTime": Time(now)});
    let all: Vec<_> = conditions(claim).filter(|it| it.type_ != NODE_ERROR).map(|it| json!(it)).chain([own]).collect();
    let mut status = json!({"conditions": all});
    if is_infeasible {
        status["allocatedResourceStatuses"] = json!({"storage": "NodeResizeInfeasible"});
    }
    Some(status)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::from_json;

    fn claim(state: Option<&str>, conditions: &Value) -> PersistentVolumeClaim {
        let statuses = state.map(|state| json!({"storage": state}));
        from_json(json!({"status": {"conditions": conditions, "allocatedResourceStatuses": statuses}}))
    }

    #[test]
    fn the_node_expands_a_volume_only_once_the_resizer_has_handed_it_over() {
        let pending = json!([{"type": "FileSystemResizePending", "status": "True"}]);
        for (state, conditions, expected) in [
            (None, &Value::Null, false),
            (None, &pending, true),
            (Some("NodeResizePending"), &Value::Null, true),
            (Some("ControllerResizeInProgress"), &pending, false),
            (Some("NodeResizeInfeasible"), &pending, false),
        ] {
            assert_eq!(awaits_node(&claim(state, conditions)), expected, "{state:?}");
        }
    }

    #[test]
    fn a_shared_volume_also_grows_on_the_nodes_that_come_second() {
        for (mode, annotations, here, expected) in [
            ("ReadWriteMany", json!({}), Some("1Gi"), true),
            ("ReadWriteMany", json!({}), Some("2Gi"), false),
            ("ReadWriteMany", json!({}), None, false),
            ("ReadWriteMany", json!({NOT_REQUIRED: "true"}), Some("1Gi"), false),
            ("ReadWriteOnce", json!({}), Some("1Gi"), false),
        ] {
            let claim = from_json(json!({"metadata": {"annotations": annotations}, "spec": {"accessModes": [mode]},
                "status": {"capacity": {"storage": "2Gi"}}}));
            assert_eq!(has_grown_elsewhere(&claim, here.map(|it| it.parse().unwrap())), expected, "{mode} {here:?}");
        }
    }

    #[test]
    fn a_refusal_is_noted_once_and_only_a_hopeless_one_ends_the_tries() {
        let told = json!([{"type": NODE_ERROR, "status": "True", "message": "no"}]);
        for (state, conditions, code, expected) in [
            (Some("NodeResizePending"), &Value::Null, Code::Internal, Some(Value::Null)),
            (Some("NodeResizePending"), &told, Code::Internal, None),
            (Some("NodeResizePending"), &told, Code::OutOfRange, Some("NodeResizeInfeasible".into())),
            (Some("NodeResizePending"), &Value::Null, Code::FailedPrecondition, None),
            (None, &Value::Null, Code::OutOfRange, Some(Value::Null)),
        ] {
            let status = with_error(&claim(state, conditions), code, "no".into(), Timestamp::UNIX_EPOCH);
            assert!(status.iter().all(|status| status["conditions"].as_array().unwrap().len() == 1));
            assert_eq!(status.map(|it| it["allocatedResourceStatuses"]["storage"].clone()), expected, "{code:?}");
        }
    }
}
