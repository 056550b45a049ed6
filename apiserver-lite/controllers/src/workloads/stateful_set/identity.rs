//! What belongs to one ordinal of a StatefulSet: its pod's name and labels, and its claims.

use k8s_openapi::api::apps::v1::{StatefulSet, StatefulSetSpec};
use k8s_openapi::api::core::v1::{
    PersistentVolumeClaim, PersistentVolumeClaimVolumeSource, Pod, PodTemplateSpec, Volume,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::ObjectMeta;
use serde_json::json;

use crate::observe::{Object, World};
use crate::plan::{Pass, Plan, Step};
use crate::pods;
use crate::values::{non_empty, set};
use crate::workloads::revisions::REVISION_LABEL;

const NAME_LABEL: &str = "statefulset.kubernetes.io/pod-name";
const INDEX_LABEL: &str = "apps.kubernetes.io/pod-index";

/// The number in a pod's name, if that is a name which `set` would give.
pub(super) fn ordinal(set: &StatefulSet, pod: &Pod) -> Option<i32> {
    let digits = pod.name().strip_prefix(set.name())?.strip_prefix('-')?;
    digits.parse().ok().filter(|ordinal: &i32| *ordinal >= 0 && ordinal.to_string() == digits)
}

pub(super) struct Identity<'a> {
    pub set: &'a StatefulSet,
    pub spec: &'a StatefulSetSpec,
    pub ordinal: i32,
}

impl Identity<'_> {
    fn name(&self) -> String {
        format!("{}-{}", self.set.name(), self.ordinal)
    }

    /// Each claim template, and the name of the claim that it gives this ordinal.
    fn claims(&self) -> impl Iterator<Item = (&PersistentVolumeClaim, String)> {
        self.spec.volume_claim_templates.iter().flatten().map(|it| (it, format!("{}-{}", it.name(), self.name())))
    }

    pub(super) fn pod(&self, pass: &Pass, template: &PodTemplateSpec, revision: &str) -> Pod {
        let mut pod = pods::from_template(pass, self.set, template, format!("{}-", self.set.name()));
        pod.metadata.name = Some(self.name());
        set(&mut pod.metadata.labels, NAME_LABEL, self.name());
        set(&mut pod.metadata.labels, INDEX_LABEL, self.ordinal);
        set(&mut pod.metadata.labels, REVISION_LABEL, revision);

        let spec = pod.spec.get_or_insert_default();
        (spec.hostname, spec.subdomain) = (Some(self.name()), self.spec.service_name.clone());
        let volume = |(template, claim_name): (&PersistentVolumeClaim, _)| Volume {
            name: template.name().into(),
            persistent_volume_claim: Some(PersistentVolumeClaimVolumeSource { claim_name, read_only: None }),
            ..Default::default()
        };
        let others = spec.volumes.take().into_iter().flatten();
        let others = others.filter(|volume| self.claims().all(|(template, _)| template.name() != volume.name));
        spec.volumes = non_empty(self.claims().map(volume).chain(others).collect());
        pod
    }

    /// Creates the claims that are missing. Returns false while one is on its way out, and so must not be mounted.
    pub(super) fn ensure_claims(&self, world: &World, plan: &mut Plan) -> bool {
        let mut usable = true;
        for (template, name) in self.claims() {
            match world.get::<PersistentVolumeClaim>(self.set.namespace(), &name) {
                Some(claim) => usable &= !claim.is_deleting() && !claim.owners().iter().any(|it| self.is_pod(it)),
                None => plan.push(self.create_claim(template, name)),
            }
        }
        usable
    }

    fn create_claim(&self, template: &PersistentVolumeClaim, name: String) -> Step {
        let deed = format!("create Claim {name} Pod {} in StatefulSet {}", self.name(), self.set.name());
        let mut metadata = ObjectMeta {
            name: Some(name),
            namespace: self.set.metadata.namespace.clone(),
            owner_references: self.claim_owner(None).map(|owner| vec![owner]),
            ..template.metadata.clone()
        };
        self.spec
            .selector
            .match_labels
            .iter()
            .flatten()
            .for_each(|(name, value)| set(&mut metadata.labels, name, value));
        let step = Step::create(&PersistentVolumeClaim { metadata, spec: template.spec.clone(), status: None });
        let step = step.announce(self.set, "SuccessfulCreate", format!("{deed} success"));
        step.or_warn(self.set, "FailedCreate", deed + " failed error: ")
    }

    /// The retention policy works through the garbage collector: a claim is owned by whatever it should not outlive.
    fn claim_owner(&self, surplus_pod: Option<&Pod>) -> Option<OwnerReference> {
        let policy = self.spec.persistent_volume_claim_retention_policy.as_ref()?;
        let pod = surplus_pod.filter(|_| policy.when_scaled.as_deref() == Some("Delete")).map(Object::as_controller);
        pod.or_else(|| (policy.when_deleted.as_deref() == Some("Delete")).then(|| self.set.as_controller()))
    }

    fn is_pod(&self, owner: &OwnerReference) -> bool {
        owner.kind == "Pod" && owner.name == self.name()
    }

    /// Restores an existing pod's labels, and gives its claims the owner that the retention policy asks for.
    pub(super) fn repair(&self, pod: &Pod, is_surplus: bool, world: &World, plan: &mut Plan) {
        if pod.label(NAME_LABEL) != Some(pod.name()) {
            let labels = json!({NAME_LABEL: pod.name(), INDEX_LABEL: self.ordinal.to_string()});
            plan.push(Step::patch(pod, json!({"metadata": {"labels": labels}})));
        }
        for claim in self.claims().filter_map(|(_, name)| world.get::<PersistentVolumeClaim>(pod.namespace(), &name)) {
            let is_ours = |owner: &OwnerReference| owner.uid == self.set.uid() || owner.uid == pod.uid();
            let (ours, mut owners): (Vec<_>, Vec<_>) = claim.owners().iter().cloned().partition(is_ours);
            let wanted = self.claim_owner(is_surplus.then_some(pod)).filter(|_| claim.controller().is_none_or(is_ours));
            if ours != wanted.as_slice() {
                owners.extend(wanted);
                plan.push(Step::set_owners(claim, owners));
            }
        }
    }
}
