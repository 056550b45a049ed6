//! What CSI drivers can give a node: how many volumes, and how much room for new ones.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::storage::v1::{CSINode, CSIStorageCapacity, StorageClass};
use keelson_conventions::{Quantity, Selector};

use crate::cluster::Site;
use crate::node::Machine;
use crate::pod::Footprint;
use crate::volumes::Storage;

#[derive(Debug, Default)]
pub(crate) struct Drivers {
    /// By node and driver. Most nodes have none.
    pub(crate) limits: BTreeMap<String, BTreeMap<String, usize>>,
    /// The drivers whose provisioners publish their capacity.
    pub(crate) publishing: BTreeSet<String>,
    /// By `NAMESPACE/NAME`.
    pub(crate) pools: BTreeMap<String, Pool>,
}

/// Room for volumes of one class, which some nodes can reach.
#[derive(Debug)]
pub(crate) struct Pool {
    class: String,
    nodes: Selector,
    largest_volume: Quantity,
}

impl Pool {
    pub(crate) fn of(capacity: CSIStorageCapacity) -> Option<Self> {
        Some(Self {
            nodes: Selector::try_from(capacity.node_topology.as_ref()?).ok()?,
            largest_volume: capacity.maximum_volume_size.as_ref().or(capacity.capacity.as_ref())?.try_into().ok()?,
            class: capacity.storage_class_name,
        })
    }
}

pub(crate) fn limits(node: CSINode) -> Option<BTreeMap<String, usize>> {
    let limits =
        node.spec.drivers.into_iter().filter_map(|it| Some((it.name, it.allocatable?.count?.try_into().ok()?)));
    Some(limits.collect::<BTreeMap<_, _>>()).filter(|limits| !limits.is_empty())
}

impl Storage {
    pub(crate) fn has_room(&self, class: &StorageClass, size: Quantity, machine: &Machine) -> bool {
        let serves = |pool: &Pool| {
            Some(&pool.class) == class.metadata.name.as_ref()
                && pool.largest_volume >= size
                && pool.nodes.matches(machine.node.metadata.labels.as_ref())
        };
        !self.drivers.publishing.contains(&class.provisioner) || self.drivers.pools.values().any(serves)
    }

    /// A claim counts once on a node, however many pods use it there.
    pub(crate) fn exceeds_limit(&self, pod: &Footprint, site: Site) -> bool {
        let Some(limits) = self.drivers.limits.get(site.name).filter(|_| !pod.claims.is_empty()) else { return false };
        let others = site.load.pods.values().flat_map(|other| &other.claims);
        let nominees = site.load.ahead_of(pod).flat_map(|nominee| &nominee.claims);
        let present: BTreeSet<_> = others.chain(nominees).map(|used| &used.key).collect();
        limits.iter().any(|(driver, limit)| {
            let is_its = |claim: &&String| self.driver_of(claim) == Some(driver);
            let added =
                pod.claims.iter().map(|used| &used.key).filter(|claim| !present.contains(claim)).filter(is_its).count();
            added > 0 && added + present.iter().copied().filter(is_its).count() > *limit
        })
    }

    /// That of the claim's volume, or else the one that will provision it.
    fn driver_of(&self, claim: &str) -> Option<&String> {
        let spec = self.claims.get(claim)?.spec.as_ref()?;
        match spec.volume_name.as_ref().and_then(|name| self.volumes.get(name)) {
            Some(volume) => Some(&volume.spec.as_ref()?.csi.as_ref()?.driver),
            None => Some(&self.classes.get(spec.storage_class_name.as_ref()?)?.provisioner),
        }
    }
}
