//! Lets a deleted claim or volume go once nothing uses it. Admission gives each the finalizer that holds it until then.

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim, Pod};

use crate::observe::{Change, Key, Object, Term, World};
use crate::ownership::wake_self;
use crate::plan::{Controller, Pass, Plan, Step};
use crate::pods;

pub(crate) const CLAIM_PROTECTION: Controller = Controller {
    names: &["persistentvolumeclaim-protection-controller", "pvc-protection"],
    component: "pvc-protection-controller",
    serial: false,
    wake: wake_claims,
    plan: plan_claim,
};

pub(crate) const VOLUME_PROTECTION: Controller = Controller {
    names: &["persistentvolume-protection-controller", "pv-protection"],
    component: "pv-protection-controller",
    serial: false,
    wake: |change, _, keys| wake_self::<PersistentVolume>(change, keys),
    plan: plan_volume,
};

const CLAIM_FINALIZER: &str = "kubernetes.io/pvc-protection";
const VOLUME_FINALIZER: &str = "kubernetes.io/pv-protection";

/// A pod whose grace period is zero has stopped. It may itself be waiting for its ephemeral claims to go.
fn may_mount(pod: &Pod) -> bool {
    pods::node_name(pod).is_some() && pod.metadata.deletion_grace_period_seconds != Some(0)
}

fn wake_claims(change: &Change, _: &World, keys: &mut Vec<Key>) {
    wake_self::<PersistentVolumeClaim>(change, keys);
    if let Some(pod) = change.of::<Pod>().filter(|pod| pod.alters(may_mount)).and_then(|pod| pod.old) {
        keys.extend(pods::claim_names(pod).map(|name| Key::of::<PersistentVolumeClaim>(pod.namespace(), &name)));
    }
}

fn plan_claim(pass: &Pass, plan: &mut Plan) {
    let Some(claim) = pass.object::<PersistentVolumeClaim>() else { return };
    let mut users = pass.world.find::<Pod>(Term::UsesClaim(claim.namespace(), claim.name()));
    if claim.is_deleting() && claim.has_finalizer(CLAIM_FINALIZER) && !users.any(may_mount) {
        plan.push(Step::remove_finalizer(claim, CLAIM_FINALIZER));
    }
}

fn plan_volume(pass: &Pass, plan: &mut Plan) {
    let Some(volume) = pass.object::<PersistentVolume>() else { return };
    if volume.is_deleting() && volume.has_finalizer(VOLUME_FINALIZER) && super::volume_phase(volume) != Some("Bound") {
        plan.push(Step::remove_finalizer(volume, VOLUME_FINALIZER));
    }
}
