//! Volume topology: a pod goes where its claims can be mounted, and a claim that waits for its first consumer
//! gets a volume, or a node to be provisioned on, together with that choice.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim, PersistentVolumeClaimSpec};
use k8s_openapi::api::storage::v1::StorageClass;
use k8s_openapi::apimachinery::pkg::api::resource;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use keelson_conventions::{Quantity, Selector, node_selector_matches};

use crate::cluster::{Cluster, Site};
use crate::drivers::Drivers;
use crate::node::Machine;
use crate::pod::{ClaimUse, Footprint};
use crate::rejection::Rejection;

pub(crate) const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
const NO_PROVISIONER: &str = "kubernetes.io/no-provisioner";
const ZONE_LABELS: [&str; 2] = ["topology.kubernetes.io/zone", "topology.kubernetes.io/region"];

#[derive(Debug, Default)]
pub(crate) struct Storage {
    /// By `NAMESPACE/NAME`.
    pub(crate) claims: BTreeMap<String, Box<PersistentVolumeClaim>>,
    pub(crate) volumes: BTreeMap<String, Box<PersistentVolume>>,
    pub(crate) classes: BTreeMap<String, Box<StorageClass>>,
    pub(crate) drivers: Drivers,
}

/// What must be written for a claim that waits for its consumer. The objects' versions guard the writes.
#[derive(Debug)]
pub(crate) enum VolumeStep {
    Reserve { volume: Box<ObjectMeta>, claim: Box<ObjectMeta> },
    Provision { claim: Box<ObjectMeta> },
}

pub(crate) struct VolumeFilter<'a> {
    storage: &'a Storage,
    in_use: bool,
    /// `None` for a claim whose volume does not exist.
    bound: Vec<Option<&'a PersistentVolume>>,
    waiting: Vec<Waiting<'a>>,
}

struct Waiting<'a> {
    claim: &'a PersistentVolumeClaim,
    class: &'a StorageClass,
    size: Quantity,
    /// Free volumes that would do, smallest first; or else the one that is reserved for the claim.
    volumes: Vec<&'a PersistentVolume>,
}

impl<'a> VolumeFilter<'a> {
    /// Fails with a reason that rules out every node.
    pub(crate) fn new(pod: &Footprint, cluster: &'a Cluster) -> Result<Self, String> {
        let storage = &cluster.storage;
        let mut filter = Self { storage, in_use: false, bound: Vec::new(), waiting: Vec::new() };
        for used in &pod.claims {
            let claim = usable_claim(pod, used, storage)?;
            let Some(spec) = &claim.spec else { continue };
            let exclusive = spec.access_modes.iter().flatten().any(|mode| mode == "ReadWriteOncePod");
            filter.in_use |= exclusive && cluster.claims_in_use.0.contains_key(&used.key);

            let class = spec.storage_class_name.as_ref().and_then(|name| storage.classes.get(name));
            let delaying = class.filter(|class| class.volume_binding_mode.as_deref() == Some("WaitForFirstConsumer"));
            match (&spec.volume_name, delaying) {
                (Some(volume), _) if phase(claim) == "Bound" => {
                    filter.bound.push(storage.volumes.get(volume).map(Box::as_ref))
                }
                (_, Some(class)) => filter.waiting.push(Waiting::new(claim, spec, class, storage)),
                _ => return Err("pod has unbound immediate PersistentVolumeClaims".into()),
            }
        }
        // Small claims choose first, as each takes the smallest volume that will do.
        filter.waiting.sort_by_key(|waiting| waiting.size);
        Ok(filter)
    }

    pub(crate) fn check(&self, pod: &Footprint, site: Site) -> Result<(), Rejection> {
        if self.in_use {
            return Err(Rejection::ClaimInUse);
        }
        if self.storage.exceeds_limit(pod, site) {
            return Err(Rejection::VolumeCount);
        }
        for volume in &self.bound {
            check_topology(volume.ok_or(Rejection::VolumeMissing)?, site.machine)?;
        }
        // The room for a volume that is already being provisioned may have been taken by that very volume.
        let mut new = self.waiting.iter().zip(self.assign(site).ok_or(Rejection::NoVolume)?);
        let fits = new.all(|(it, volume)| {
            volume.is_some()
                || selected_node(it.claim).is_some()
                || self.storage.has_room(it.class, it.size, site.machine)
        });
        fits.then_some(()).ok_or(Rejection::NoStorage)
    }

    /// `None` if every claim is bound. Otherwise the pod must wait, after the writes that are still to be made.
    pub(crate) fn steps(&self, site: Site) -> Option<Vec<VolumeStep>> {
        let steps = self.waiting.iter().zip(self.assign(site)?).filter_map(|(waiting, volume)| {
            let claim = Box::new(waiting.claim.metadata.clone());
            match volume {
                Some(volume) if is_reserved_for(volume, waiting.claim) => None,
                Some(volume) => Some(VolumeStep::Reserve { volume: Box::new(volume.metadata.clone()), claim }),
                None => selected_node(waiting.claim).is_none().then_some(VolumeStep::Provision { claim }),
            }
        });
        (!self.waiting.is_empty()).then(|| steps.collect())
    }

    /// For each waiting claim a volume, or `None` where one is to be provisioned.
    fn assign(&self, site: Site) -> Option<Vec<Option<&'a PersistentVolume>>> {
        let mut chosen: Vec<Option<&PersistentVolume>> = Vec::new();
        for waiting in &self.waiting {
            let selected = selected_node(waiting.claim);
            if selected.is_some_and(|node| node != site.name) {
                return None;
            }
            let is_free = |volume| !chosen.iter().flatten().any(|&other| std::ptr::eq(other, volume));
            let mut volumes = waiting.volumes.iter().copied().filter(|_| selected.is_none());
            let volume = volumes.find(|&volume| is_free(volume) && check_topology(volume, site.machine).is_ok());
            if volume.is_none() && !waiting.can_be_provisioned(site.machine) {
                return None;
            }
            chosen.push(volume);
        }
        Some(chosen)
    }
}

fn usable_claim<'a>(
    pod: &Footprint,
    used: &ClaimUse,
    storage: &'a Storage,
) -> Result<&'a PersistentVolumeClaim, String> {
    let name = used.key.split_once('/').map_or("", |(_, name)| name);
    let Some(claim) = storage.claims.get(&used.key) else {
        return Err(if used.ephemeral {
            format!("waiting for ephemeral volume controller to create the persistentvolumeclaim {name:?}")
        } else {
            format!("persistentvolumeclaim {name:?} not found")
        });
    };
    let is_owner = || claim.metadata.owner_references.iter().flatten().any(|owner| owner.uid == *pod.uid);
    if claim.metadata.deletion_timestamp.is_some() {
        Err(format!("persistentvolumeclaim {name:?} is being deleted"))
    } else if phase(claim) == "Lost" {
        let volume = claim.spec.as_ref().and_then(|spec| spec.volume_name.as_deref()).unwrap_or_default();
        Err(format!("persistentvolumeclaim {name:?} bound to non-existent persistentvolume {volume:?}"))
    } else if used.ephemeral && !is_owner() {
        Err(format!(
            "PVC {} was not created for pod {}/{} (pod is not owner)",
            used.key, pod.cohort.namespace, pod.name
        ))
    } else {
        Ok(claim)
    }
}

impl<'a> Waiting<'a> {
    fn new(
        claim: &'a PersistentVolumeClaim,
        spec: &PersistentVolumeClaimSpec,
        class: &'a StorageClass,
        storage: &'a Storage,
    ) -> Self {
        let size = storage_size(spec.resources.as_ref().and_then(|resources| resources.requests.as_ref()));
        let all = || storage.volumes.values().map(Box::as_ref);
        let mut volumes: Vec<_> = match all().find(|volume| is_reserved_for(volume, claim)) {
            Some(reserved) => vec![reserved],
            None if spec.volume_name.is_some() => Vec::new(),
            None => all().filter(|volume| is_free_for(volume, spec) && capacity(volume) >= size).collect(),
        };
        volumes.sort_by_cached_key(|volume| capacity(volume));
        Self { claim, class, size, volumes }
    }

    fn can_be_provisioned(&self, machine: &Machine) -> bool {
        let topologies = self.class.allowed_topologies.as_deref().unwrap_or_default();
        let allowed = topologies.iter().any(|term| {
            let mut rules = term.match_label_expressions.iter().flatten();
            rules.all(|rule| {
                machine.label(&rule.key).is_some_and(|label| rule.values.iter().any(|value| value == label))
            })
        });
        let names_volume = self.claim.spec.as_ref().is_some_and(|spec| spec.volume_name.is_some());
        let has_volume = names_volume || self.volumes.first().is_some_and(|volume| is_reserved_for(volume, self.claim));
        // Once a node is selected, the volume that turns up is the one provisioned there.
        selected_node(self.claim).is_some()
            || !has_volume && self.class.provisioner != NO_PROVISIONER && (topologies.is_empty() || allowed)
    }
}

fn is_reserved_for(volume: &PersistentVolume, claim: &PersistentVolumeClaim) -> bool {
    let reference = volume.spec.as_ref().and_then(|spec| spec.claim_ref.as_ref());
    reference.is_some_and(|to| {
        (&to.namespace, &to.name) == (&claim.metadata.namespace, &claim.metadata.name)
            && to.uid.as_ref().is_none_or(|uid| Some(uid) == claim.metadata.uid.as_ref())
    })
}

fn is_free_for(volume: &PersistentVolume, claim: &PersistentVolumeClaimSpec) -> bool {
    let Some(spec) = &volume.spec else { return false };
    let is_block = |mode: &Option<String>| mode.as_deref() == Some("Block");
    let selects =
        |selector| Selector::try_from(selector).is_ok_and(|selector| selector.matches(volume.metadata.labels.as_ref()));
    spec.claim_ref.is_none()
        && volume.metadata.deletion_timestamp.is_none()
        && volume.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Available"))
        && spec.storage_class_name == claim.storage_class_name
        && is_block(&spec.volume_mode) == is_block(&claim.volume_mode)
        && claim
            .access_modes
            .iter()
            .flatten()
            .all(|mode| spec.access_modes.iter().flatten().any(|offered| offered == mode))
        && claim.selector.as_ref().is_none_or(selects)
}

fn check_topology(volume: &PersistentVolume, machine: &Machine) -> Result<(), Rejection> {
    let required = volume.spec.as_ref().and_then(|spec| spec.node_affinity.as_ref()?.required.as_ref());
    // A volume in several zones joins their names with `__`. A node in no zone is near every volume.
    let in_zone = |key: &&str| {
        let zones = volume.metadata.labels.as_ref().and_then(|labels| labels.get(*key));
        zones.zip(machine.label(key)).is_none_or(|(zones, own)| zones.split("__").any(|zone| zone == own))
    };
    if required.is_some_and(|selector| !node_selector_matches(selector, &machine.node)) {
        Err(Rejection::VolumeAffinity)
    } else if !ZONE_LABELS.iter().all(in_zone) {
        Err(Rejection::VolumeZone)
    } else {
        Ok(())
    }
}

fn phase(claim: &PersistentVolumeClaim) -> &str {
    claim.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or_default()
}

fn selected_node(claim: &PersistentVolumeClaim) -> Option<&str> {
    claim.metadata.annotations.as_ref()?.get(SELECTED_NODE).map(String::as_str)
}

fn capacity(volume: &PersistentVolume) -> Quantity {
    storage_size(volume.spec.as_ref().and_then(|spec| spec.capacity.as_ref()))
}

fn storage_size(resources: Option<&BTreeMap<String, resource::Quantity>>) -> Quantity {
    resources.and_then(|resources| resources.get("storage")?.try_into().ok()).unwrap_or_default()
}
