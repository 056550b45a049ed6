//! The controllers that give claims their volumes, have those attached to nodes, and keep both while they are in use.

mod attachment;
mod binding;
mod ephemeral;
mod local_path;
mod matching;
mod protection;
#[cfg(test)]
mod tests;

use k8s_openapi::api::core::v1::{ObjectReference, PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::api::storage::v1::StorageClass;

pub(crate) use attachment::ATTACHMENTS;
pub(crate) use binding::BINDER;
pub(crate) use ephemeral::EPHEMERAL_VOLUMES;
pub(crate) use local_path::LOCAL_PATH;
pub(crate) use protection::{CLAIM_PROTECTION, VOLUME_PROTECTION};

use crate::observe::{Change, Key, Object, World};

/// The scheduler's choice of node for a claim that waits for its first consumer.
const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";
const DEFAULT_CLASS: &str = "storageclass.kubernetes.io/is-default-class";
/// Older than `storageClassName`, and still stronger.
const CLASS_ANNOTATION: &str = "volume.beta.kubernetes.io/storage-class";

/// `None` leaves the choice to the default class, while an empty name asks for no class.
fn class_of(claim: &PersistentVolumeClaim) -> Option<&str> {
    claim.annotation(CLASS_ANNOTATION).or_else(|| claim.spec.as_ref()?.storage_class_name.as_deref())
}

fn volume_name(claim: &PersistentVolumeClaim) -> Option<&str> {
    claim.spec.as_ref()?.volume_name.as_deref().filter(|name| !name.is_empty())
}

fn claim_ref(volume: &PersistentVolume) -> Option<&ObjectReference> {
    volume.spec.as_ref()?.claim_ref.as_ref()
}

fn volume_phase(volume: &PersistentVolume) -> Option<&str> {
    volume.status.as_ref()?.phase.as_deref()
}

fn reclaim_policy(volume: &PersistentVolume) -> &str {
    volume.spec.as_ref().and_then(|spec| spec.persistent_volume_reclaim_policy.as_deref()).unwrap_or("Retain")
}

fn default_class(world: &World) -> Option<&StorageClass> {
    let defaults = world.all::<StorageClass>().filter(|class| class.annotation(DEFAULT_CLASS) == Some("true"));
    defaults.min_by_key(|class| std::cmp::Reverse(class.created()))
}

fn unbound_claims(world: &World) -> impl Iterator<Item = Key> {
    let is_bound =
        |claim: &PersistentVolumeClaim| claim.status.as_ref().is_some_and(|it| it.phase.as_deref() == Some("Bound"));
    world.all().filter(move |claim| !is_bound(claim)).map(Object::key)
}

/// Wakes the claims that a new or altered class may now serve.
fn wake_on_class(change: &Change, world: &World, keys: &mut Vec<Key>) {
    if change.of::<StorageClass>().is_some() {
        keys.extend(unbound_claims(world));
    }
}
