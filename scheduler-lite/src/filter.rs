//! Whether a pod may go on a node.

use k8s_openapi::api::core::v1::Taint;
use keelson_conventions::{pod_fits_node, tolerates};

use crate::affinity::AffinityFilter;
use crate::cluster::{Cluster, Site};
use crate::node::Machine;
use crate::pod::{Candidate, Footprint};
use crate::rejection::Rejection;
use crate::spread::SpreadFilter;
use crate::volumes::VolumeFilter;

/// All that is worked out once for a pod, so that each node is quick to judge.
pub(crate) struct Filter<'a> {
    candidate: &'a Candidate,
    named: Option<Vec<&'a str>>,
    pub(crate) volumes: VolumeFilter<'a>,
    spread: SpreadFilter<'a>,
    affinity: AffinityFilter<'a>,
}

impl<'a> Filter<'a> {
    /// Fails with a reason that rules out every node.
    pub(crate) fn new(candidate: &'a Candidate, cluster: &'a Cluster) -> Result<Self, String> {
        if candidate.spec.resource_claims.as_ref().is_some_and(|claims| !claims.is_empty()) {
            return Err("spec.resourceClaims is not supported".into());
        }
        Ok(Self {
            candidate,
            named: candidate.named_nodes(),
            volumes: VolumeFilter::new(&candidate.pod, cluster)?,
            spread: SpreadFilter::new(candidate, cluster),
            affinity: AffinityFilter::new(&candidate.pod, cluster),
        })
    }

    /// The first objection, in upstream's order.
    pub(crate) fn check(&self, site: Site) -> Result<(), Rejection> {
        if self.named.as_ref().is_some_and(|names| !names.contains(&site.name)) {
            return Err(Rejection::NotNamed);
        }
        check_machine(self.candidate, site.machine)?;
        check_room(&self.candidate.pod, site)?;
        self.volumes.check(&self.candidate.pod, site)?;
        self.spread.check(site.machine)?;
        self.affinity.check(site.machine)
    }
}

/// What the node alone decides, whatever is on it.
pub(crate) fn check_machine(candidate: &Candidate, machine: &Machine) -> Result<(), Rejection> {
    let cordon =
        || Taint { key: "node.kubernetes.io/unschedulable".into(), effect: "NoSchedule".into(), ..Taint::default() };
    if machine.cordoned && !tolerates(candidate.tolerations(), &cordon()) {
        Err(Rejection::Cordoned)
    } else if !tolerates_taints(candidate, machine) {
        Err(Rejection::Taint)
    } else if !pod_fits_node(&candidate.spec, &machine.node) {
        Err(Rejection::NodeAffinity)
    } else {
        Ok(())
    }
}

pub(crate) fn tolerates_taints(candidate: &Candidate, machine: &Machine) -> bool {
    machine.taints().iter().all(|taint| taint.effect == "PreferNoSchedule" || tolerates(candidate.tolerations(), taint))
}

/// Host ports and resources, counting what is held for nominees.
pub(crate) fn check_room(pod: &Footprint, Site { machine, load, .. }: Site) -> Result<(), Rejection> {
    let taken = || load.ports.0.keys().chain(load.ahead_of(pod).flat_map(|nominee| &nominee.ports));
    if pod.ports.iter().any(|port| taken().any(|other| other.collides(port))) {
        return Err(Rejection::Ports);
    }
    let too_many_pods = load.pods.len() + load.ahead_of(pod).count() >= machine.max_pods;
    let (mut short, mut too_small) = (Vec::new(), false);
    for (name, wanted) in pod.requests.nonzero() {
        let held: i128 = load.ahead_of(pod).map(|nominee| nominee.requests.get(name)).sum();
        let allocatable = machine.allocatable.get(name);
        if wanted + held + load.requests.get(name) > allocatable {
            short.push(name.to_owned());
            too_small |= wanted > allocatable;
        }
    }
    if too_many_pods || !short.is_empty() {
        Err(Rejection::Resources { too_many_pods, short, too_small })
    } else {
        Ok(())
    }
}
