//! The terms under which cached objects can be found.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, ReplicaSet, StatefulSet};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{PersistentVolume, Pod, ReplicationController, Service};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::storage::v1::VolumeAttachment;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use keelson_conventions::Selector;

use super::Object;

/// A question that a cache answers without looking at unrelated objects.
#[derive(Clone, Copy, Hash)]
pub(crate) enum Term<'a> {
    /// Objects with an owner of this UID.
    OwnedBy(&'a str),
    /// Objects in a namespace with a label.
    Labelled(&'a str, (&'a str, &'a str)),
    /// Objects in a namespace whose selector demands a label, or demands no label in particular.
    Selects(&'a str, Option<(&'a str, &'a str)>),
    /// Pods and volume attachments on a node.
    OnNode(&'a str),
    /// Pods that mount, and volumes reserved for, the claim with this namespace and name.
    UsesClaim(&'a str, &'a str),
    /// The attachments of the PersistentVolume with this name.
    Attaches(&'a str),
}

impl Term<'_> {
    /// Indexes hold digests instead of copies of the text. The key is secret, so users cannot craft a collision.
    pub(super) fn digest(self) -> u64 {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        HASHER.hash_one(self)
    }
}

pub(super) fn digests(object: &dyn Object) -> Vec<u64> {
    let namespace = object.namespace();
    let mut digests = Vec::new();
    let mut add = |term: Term| digests.push(term.digest());
    object.owners().iter().for_each(|owner| add(Term::OwnedBy(&owner.uid)));
    object.meta().labels.iter().flatten().for_each(|(name, value)| add(Term::Labelled(namespace, (name, value))));
    if let Some(selector) = object.selector() {
        add(Term::Selects(namespace, selector.required_labels().last()));
    }
    if let Some(pod @ Pod { spec: Some(spec), .. }) = object.cast() {
        spec.node_name.iter().for_each(|node| add(Term::OnNode(node)));
        crate::pods::claim_names(pod).for_each(|claim| add(Term::UsesClaim(namespace, &claim)));
    }
    if let Some(claim) = object.cast().and_then(|volume: &PersistentVolume| volume.spec.as_ref()?.claim_ref.as_ref()) {
        add(Term::UsesClaim(claim.namespace.as_deref().unwrap_or_default(), claim.name.as_deref().unwrap_or_default()));
    }
    if let Some(VolumeAttachment { spec, .. }) = object.cast() {
        add(Term::OnNode(&spec.node_name));
        spec.source.persistent_volume_name.iter().for_each(|name| add(Term::Attaches(name)));
    }
    digests
}

impl dyn Object {
    /// Which objects this one claims or serves. `None` selects nothing.
    pub(crate) fn selector(&self) -> Option<Selector> {
        let equalities = |labels: &BTreeMap<_, _>| (!labels.is_empty()).then(|| Selector::from_labels(labels));
        if let Some(service) = self.cast::<Service>() {
            return equalities(service.spec.as_ref()?.selector.as_ref()?);
        }
        if let Some(controller) = self.cast::<ReplicationController>() {
            return equalities(controller.spec.as_ref()?.selector.as_ref()?);
        }
        Selector::try_from(self.label_selector()?).ok()
    }

    fn label_selector(&self) -> Option<&LabelSelector> {
        None.or_else(|| Some(&self.cast::<ReplicaSet>()?.spec.as_ref()?.selector))
            .or_else(|| Some(&self.cast::<Deployment>()?.spec.as_ref()?.selector))
            .or_else(|| Some(&self.cast::<StatefulSet>()?.spec.as_ref()?.selector))
            .or_else(|| Some(&self.cast::<DaemonSet>()?.spec.as_ref()?.selector))
            .or_else(|| self.cast::<Job>()?.spec.as_ref()?.selector.as_ref())
            .or_else(|| self.cast::<PodDisruptionBudget>()?.spec.as_ref()?.selector.as_ref())
    }
}
