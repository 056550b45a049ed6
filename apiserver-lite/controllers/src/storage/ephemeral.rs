//! Makes the claim for each of a pod's ephemeral volumes. The pod owns it, so it goes when the pod does.

use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::api::ObjectMeta;

use crate::observe::{Change, Key, Object, Term, World};
use crate::plan::{Controller, Pass, Plan, Step};
use crate::pods;

pub(crate) const EPHEMERAL_VOLUMES: Controller = Controller {
    names: &["ephemeral-volume-controller", "ephemeral-volume"],
    component: "ephemeral_volume",
    serial: false,
    wake,
    plan,
};

fn wake(change: &Change, world: &World, keys: &mut Vec<Key>) {
    let added = change.of::<Pod>().filter(|pod| pod.old.is_none()).map(|pod| pod.object);
    keys.extend(added.filter(|pod| pods::volumes(pod).any(|volume| volume.ephemeral.is_some())).map(Object::key));
    if let Some(claim) = change.of::<PersistentVolumeClaim>().filter(|claim| claim.new.is_none()).map(|it| it.object) {
        keys.extend(world.find::<Pod>(Term::UsesClaim(claim.namespace(), claim.name())).map(Object::key));
    }
}

fn plan(pass: &Pass, plan: &mut Plan) {
    let Some(pod) = pass.object::<Pod>().filter(|pod| !pod.is_deleting()) else { return };
    for volume in pods::volumes(pod) {
        let template = volume.ephemeral.as_ref().and_then(|source| source.volume_claim_template.as_ref());
        let (Some(template), Some(name)) = (template, pods::claim_name(pod, volume)) else { continue };
        let preamble = format!("ephemeral volume {}: ", volume.name);
        match pass.world.get::<PersistentVolumeClaim>(pod.namespace(), &name) {
            Some(claim) if claim.is_controlled_by(pod) => {}
            Some(_) => plan.warning(pod, "FailedBinding", format!("{preamble}PVC {name} was not created for this pod")),
            None => {
                let metadata = ObjectMeta {
                    name: Some(name),
                    namespace: pod.metadata.namespace.clone(),
                    owner_references: Some(vec![pod.as_controller()]),
                    ..template.metadata.clone().unwrap_or_default()
                };
                let claim = PersistentVolumeClaim { metadata, spec: Some(template.spec.clone()), status: None };
                plan.push(Step::create(&claim).or_warn(pod, "FailedBinding", preamble));
            }
        }
    }
}
