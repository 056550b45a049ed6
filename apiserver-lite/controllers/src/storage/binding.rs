//! Binds claims to volumes. The volume names its claim first: that write decides any race between claims.

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::api::storage::v1::StorageClass;
use serde_json::json;

use super::matching::{self, is_reserved_for};
use super::{PROVISIONED_BY, SELECTED_NODE, claim_ref, class_of, reclaim_policy, volume_name, volume_phase};
use crate::observe::{Change, Key, Object, Term, World};
use crate::plan::{Controller, Expectation, Pass, Plan, Step};
use crate::values::set;

pub(crate) const BINDER: Controller = Controller {
    names: &["persistentvolume-binder-controller", "persistentvolume-binder"],
    component: "persistentvolume-controller",
    serial: true,
    wake,
    plan,
};

const BOUND_BY_CONTROLLER: &str = "pv.kubernetes.io/bound-by-controller";
const BIND_COMPLETED: &str = "pv.kubernetes.io/bind-completed";
/// External provisioners watch for their name in one of these.
const PROVISIONER: [&str; 2] =
    ["volume.kubernetes.io/storage-provisioner", "volume.beta.kubernetes.io/storage-provisioner"];

fn claim_key(volume: &PersistentVolume) -> Option<Key> {
    let claim = claim_ref(volume)?;
    Some(Key::of::<PersistentVolumeClaim>(claim.namespace.as_deref()?, claim.name.as_deref()?))
}

fn wake(change: &Change, world: &World, keys: &mut Vec<Key>) {
    super::wake_on_class(change, world, keys);
    if let Some(claim) = change.of::<PersistentVolumeClaim>().map(|changed| changed.object) {
        keys.push(claim.key());
        keys.extend(world.find::<PersistentVolume>(Term::UsesClaim(claim.namespace(), claim.name())).map(Object::key));
    }
    if let Some(volume) = change.of::<PersistentVolume>() {
        keys.extend(volume.sides().filter_map(claim_key).chain([volume.object.key()]));
        if volume.new.is_some_and(|volume| claim_ref(volume).is_none()) {
            keys.extend(super::unbound_claims(world));
        }
    }
}

fn plan(pass: &Pass, plan: &mut Plan) {
    if let Some(volume) = pass.object() {
        plan_volume(pass.world, volume, plan);
    } else if let Some(claim) = pass.object() {
        match volume_name(claim) {
            Some(name) => follow_named_volume(pass.world, claim, name, plan),
            None if claim.is_deleting() => {}
            None => find_volume(pass.world, claim, plan),
        }
    }
}

fn find_volume(world: &World, claim: &PersistentVolumeClaim, plan: &mut Plan) {
    let class_name = class_of(claim).filter(|name| !name.is_empty());
    let class = class_name.and_then(|name| world.get::<StorageClass>("", name));
    // Then the scheduler picks the volume, together with a node.
    let is_delayed = class.is_some_and(|class| class.volume_binding_mode.as_deref() == Some("WaitForFirstConsumer"));
    let free = || if is_delayed { None } else { matching::best_free(claim, world) };
    if let Some(volume) = matching::reserved(claim, world).or_else(free) {
        return bind(volume, claim, plan);
    }
    match (class_name, class) {
        (Some(name), None) => {
            plan.warning(claim, "ProvisioningFailed", format!("storageclass.storage.k8s.io {name:?} not found"));
        }
        _ if is_delayed && claim.annotation(SELECTED_NODE).is_none() => {
            plan.normal(claim, "WaitForFirstConsumer", "waiting for first consumer to be created before binding");
        }
        (_, Some(class)) => ask_provisioner(claim, &class.provisioner, plan),
        (None, None) => match super::default_class(world).filter(|_| class_of(claim).is_none()) {
            Some(class) => plan.push(Step::patch(claim, json!({"spec": {"storageClassName": class.name()}}))),
            None => {
                let message = "no persistent volumes available for this claim and no storage class is set";
                plan.normal(claim, "FailedBinding", message);
            }
        },
    }
}

fn ask_provisioner(claim: &PersistentVolumeClaim, provisioner: &str, plan: &mut Plan) {
    if provisioner.starts_with("kubernetes.io/") {
        return plan.warning(claim, "ProvisioningFailed", format!("no volume plugin matched name: {provisioner}"));
    }
    let mut asked = claim.clone();
    PROVISIONER.iter().for_each(|name| set(&mut asked.metadata.annotations, name, provisioner));
    let message =
        format!("Waiting for a volume to be created by the provisioner '{provisioner}' or by an administrator");
    plan.extend(Step::update(claim, &asked).map(|step| step.announce(claim, "ExternalProvisioning", message)));
}

fn follow_named_volume(world: &World, claim: &PersistentVolumeClaim, name: &str, plan: &mut Plan) {
    let was_bound = claim.annotation(BIND_COMPLETED).is_some();
    let lose = |reason, message| {
        let is_lost = claim.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Lost"));
        let lost = json!({"status": {"phase": "Lost", "accessModes": null, "capacity": null}});
        (was_bound && !is_lost).then(|| Step::patch(claim, lost).through_status().alert(claim, reason, message))
    };
    let Some(volume) = world.get::<PersistentVolume>("", name) else {
        if let Some(step) = lose("ClaimLost", "Bound claim has lost its PersistentVolume. Data on the volume is lost!")
        {
            plan.extend([Step::expect(Key::of::<PersistentVolume>("", name), Expectation::Absent), step]);
        }
        return;
    };
    if is_reserved_for(volume, claim) {
        bind(volume, claim, plan);
    } else if claim_ref(volume).is_some() && was_bound {
        plan.extend(lose("ClaimMisbound", "Two claims are bound to the same volume, this one is bound incorrectly"));
    } else if claim_ref(volume).is_some() {
        plan.warning(claim, "FailedBinding", format!("volume {name:?} already bound to a different claim."));
    } else if let Some(flaw) = matching::mismatch(volume, claim).filter(|_| !was_bound) {
        plan.warning(claim, "VolumeMismatch", format!("Cannot bind to requested volume {name:?}: {flaw}"));
    } else {
        bind(volume, claim, plan);
    }
}

/// Plans whichever of a binding's writes are still missing.
fn bind(volume: &PersistentVolume, claim: &PersistentVolumeClaim, plan: &mut Plan) {
    if claim_ref(volume).is_none_or(|it| it.uid != claim.metadata.uid) {
        let mut taken = volume.clone();
        if taken.spec.get_or_insert_default().claim_ref.replace(claim.reference()).is_none() {
            set(&mut taken.metadata.annotations, BOUND_BY_CONTROLLER, "yes");
        }
        plan.extend(Step::update(volume, &taken));
    }
    let mut bound = claim.clone();
    if volume_name(claim).is_none() {
        bound.spec.get_or_insert_default().volume_name = Some(volume.name().into());
        set(&mut bound.metadata.annotations, BOUND_BY_CONTROLLER, "yes");
    }
    set(&mut bound.metadata.annotations, BIND_COMPLETED, "yes");
    if let Some(step) = Step::update(claim, &bound) {
        return plan.push(step);
    }
    let mut status = claim.status.clone().unwrap_or_default();
    let spec = volume.spec.as_ref();
    status.access_modes = spec.and_then(|spec| spec.access_modes.clone());
    // Later changes of size and class are for a resizer to report.
    if status.phase.replace("Bound".into()).as_deref() != Some("Bound") {
        status.capacity = spec.and_then(|spec| spec.capacity.clone());
        status.current_volume_attributes_class_name = spec.and_then(|spec| spec.volume_attributes_class_name.clone());
    }
    plan.extend(Step::status(claim, claim.status.as_ref(), &status));
}

fn plan_volume(world: &World, volume: &PersistentVolume, plan: &mut Plan) {
    let uid = claim_ref(volume).and_then(|claim| claim.uid.as_deref()).filter(|uid| !uid.is_empty());
    let (Some(key), Some(uid)) = (claim_key(volume), uid) else { return plan.extend(enter(volume, "Available", None)) };
    let Some(claim) = world.get::<PersistentVolumeClaim>(&key.namespace, &key.name).filter(|it| it.uid() == uid) else {
        if let Some(step) = release(volume) {
            plan.extend([Step::expect(key, Expectation::Gone(uid.into())), step]);
        }
        return;
    };
    match volume_name(claim) {
        None => {}
        Some(name) if name == volume.name() => plan.extend(enter(volume, "Bound", None)),
        // The claim took another volume.
        Some(_) if volume.annotation(PROVISIONED_BY).is_some() && reclaim_policy(volume) == "Delete" => {
            plan.extend(release(volume));
        }
        Some(_) => {
            let patch = match volume.annotation(BOUND_BY_CONTROLLER) {
                Some(_) => {
                    json!({"metadata": {"annotations": {BOUND_BY_CONTROLLER: null}}, "spec": {"claimRef": null}})
                }
                None => json!({"spec": {"claimRef": {"uid": null}}}),
            };
            plan.push(Step::patch(volume, patch).if_unchanged(volume));
        }
    }
}

/// Deleting a released volume is the job of the provisioner that made it.
fn release(volume: &PersistentVolume) -> Option<Step> {
    let (reason, message) = match reclaim_policy(volume) {
        "Recycle" => ("VolumeFailedRecycle", "the Recycle reclaim policy is not supported"),
        "Delete" if volume.annotation(PROVISIONED_BY).is_none() => {
            ("VolumeFailedDelete", "no provisioner can delete this volume")
        }
        _ if volume_phase(volume) == Some("Failed") => return None,
        _ => return enter(volume, "Released", None),
    };
    Some(enter(volume, "Failed", Some(message))?.alert(volume, reason, message))
}

fn enter(volume: &PersistentVolume, phase: &str, message: Option<&str>) -> Option<Step> {
    let patch = json!({"status": {"phase": phase, "message": message}});
    (volume_phase(volume) != Some(phase)).then(|| Step::patch(volume, patch).if_unchanged(volume).through_status())
}
