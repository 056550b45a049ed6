//! Which volume suits a claim.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity as ApiQuantity;
use keelson_conventions::{Quantity, Resources, Selector};

use super::{CLASS_ANNOTATION, claim_ref, class_of};
use crate::observe::{Object, Term, World};

fn storage(amounts: Option<&BTreeMap<String, ApiQuantity>>) -> Quantity {
    Resources::from_api(amounts).amount("storage")
}

/// Whether `volume` names `claim`. A user may reserve a volume by name alone, before the claim exists.
pub(super) fn is_reserved_for(volume: &PersistentVolume, claim: &PersistentVolumeClaim) -> bool {
    claim_ref(volume).is_some_and(|it| {
        (&it.namespace, &it.name) == (&claim.metadata.namespace, &claim.metadata.name)
            && it.uid.as_deref().is_none_or(|uid| uid.is_empty() || uid == claim.uid())
    })
}

/// Why `volume` cannot serve `claim`, if it cannot. A reservation overrides the class.
pub(super) fn mismatch(volume: &PersistentVolume, claim: &PersistentVolumeClaim) -> Option<&'static str> {
    let (Some(has), Some(wants)) = (&volume.spec, &claim.spec) else { return Some("the spec is missing") };
    let requested = storage(wants.resources.as_ref().and_then(|resources| resources.requests.as_ref()));
    let class = volume.annotation(CLASS_ANNOTATION).or(has.storage_class_name.as_deref()).unwrap_or_default();
    let is_block = |mode: &Option<String>| mode.as_deref() == Some("Block");
    let offers = |mode| has.access_modes.iter().flatten().any(|offered| offered == mode);
    let flaws = [
        (volume.is_deleting(), "the volume is marked for deletion"),
        (storage(has.capacity.as_ref()) < requested, "requested PV is too small"),
        (
            class != class_of(claim).unwrap_or_default() && !is_reserved_for(volume, claim),
            "storageClassName does not match",
        ),
        (
            has.volume_attributes_class_name != wants.volume_attributes_class_name,
            "volumeAttributesClassName does not match",
        ),
        (is_block(&has.volume_mode) != is_block(&wants.volume_mode), "incompatible volumeMode"),
        (!wants.access_modes.iter().flatten().all(offers), "incompatible accessMode"),
    ];
    flaws.into_iter().find_map(|(applies, flaw)| applies.then_some(flaw))
}

pub(super) fn reserved<'w>(claim: &PersistentVolumeClaim, world: &'w World) -> Option<&'w PersistentVolume> {
    let mut volumes = world.find(Term::UsesClaim(claim.namespace(), claim.name()));
    volumes.find(|volume| is_reserved_for(volume, claim) && mismatch(volume, claim).is_none())
}

/// The free volume that wastes least: the fewest access modes, then the smallest size.
pub(super) fn best_free<'w>(claim: &PersistentVolumeClaim, world: &'w World) -> Option<&'w PersistentVolume> {
    let selector = claim.spec.as_ref()?.selector.as_ref().map(Selector::try_from).transpose().ok()?;
    let volumes = world.select::<PersistentVolume>("", &selector.unwrap_or_default()).into_iter();
    let suitable = volumes.filter(|volume| claim_ref(volume).is_none() && mismatch(volume, claim).is_none());
    suitable.min_by_key(|it| {
        it.spec.as_ref().map(|it| (it.access_modes.as_ref().map(Vec::len), storage(it.capacity.as_ref())))
    })
}
