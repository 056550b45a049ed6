//! A pod, reduced to what scheduling reads.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::rc::Rc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{
    Container, ContainerStatus, Pod, PodSpec, PodStatus, PreferredSchedulingTerm, Toleration,
};
use keelson_conventions::{Resources, is_sidecar, pod_requests};

use crate::affinity::Affinities;
use crate::node::Amounts;
use crate::spread::Constraint;

pub(crate) type Uid = Rc<str>;
pub(crate) type Labels = BTreeMap<String, String>;

/// What a selector can see of a pod. The replicas of a workload share one.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Cohort {
    pub(crate) namespace: String,
    pub(crate) labels: Labels,
    pub(crate) terminating: bool,
}

/// What a pod means to its node and to other pods.
#[derive(Debug, PartialEq)]
pub(crate) struct Footprint {
    pub(crate) uid: Uid,
    pub(crate) name: String,
    pub(crate) cohort: Rc<Cohort>,
    /// The uid of the set whose replicas are spread by default.
    pub(crate) replica_of: Option<String>,
    pub(crate) priority: i32,
    pub(crate) requests: Amounts,
    /// CPU and memory for scoring, where a container that asks for none counts as a small one.
    pub(crate) weight: Amounts,
    pub(crate) ports: Vec<HostPort>,
    pub(crate) claims: Vec<ClaimUse>,
    pub(crate) affinities: Affinities,
    pub(crate) started: Option<Timestamp>,
    pub(crate) preempted: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct HostPort {
    /// `None` for every address.
    address: Option<IpAddr>,
    protocol: String,
    port: i32,
}

impl HostPort {
    pub(crate) fn collides(&self, other: &Self) -> bool {
        (self.port, &self.protocol) == (other.port, &other.protocol)
            && self.address.zip(other.address).is_none_or(|(own, others)| own == others)
    }
}

#[derive(Debug, PartialEq)]
pub(crate) struct ClaimUse {
    /// `NAMESPACE/NAME`.
    pub(crate) key: String,
    /// Made for this pod from a template in its spec.
    pub(crate) ephemeral: bool,
}

impl Footprint {
    pub(crate) fn of(pod: &Pod) -> Self {
        let (metadata, mut spec) = (&pod.metadata, pod.spec.clone().unwrap_or_default());
        let status = pod.status.as_ref();
        let name = metadata.name.clone().unwrap_or_default();
        let cohort = Cohort {
            namespace: metadata.namespace.clone().unwrap_or_default(),
            labels: metadata.labels.clone().unwrap_or_default(),
            terminating: metadata.deletion_timestamp.is_some(),
        };
        let controller = metadata.owner_references.iter().flatten().find(|owner| owner.controller == Some(true));
        let set = controller
            .filter(|owner| ["ReplicaSet", "StatefulSet", "ReplicationController"].contains(&owner.kind.as_str()));
        let mut conditions = status.and_then(|status| status.conditions.as_ref()).into_iter().flatten();

        if let Some(status) = status {
            hold_allocated(&mut spec, status);
        }
        let requests = Amounts::of(&pod_requests(&spec));
        assume_small_requests(&mut spec);
        Self {
            uid: metadata.uid.as_deref().unwrap_or_default().into(),
            replica_of: set.map(|owner| owner.uid.clone()),
            priority: spec.priority.unwrap_or(0),
            requests,
            weight: Amounts { others: BTreeMap::new(), ..Amounts::of(&pod_requests(&spec)) },
            ports: host_ports(&spec),
            claims: claims(&spec, &cohort.namespace, &name),
            affinities: Affinities::of(&spec, &cohort),
            started: status.and_then(|status| status.start_time.as_ref()).map(|time| time.0),
            preempted: conditions.any(|condition| {
                condition.status == "True" && condition.reason.as_deref() == Some("PreemptionByScheduler")
            }),
            cohort: Rc::new(cohort),
            name,
        }
    }
}

fn containers(spec: &mut PodSpec) -> impl Iterator<Item = &mut Container> {
    spec.containers.iter_mut().chain(spec.init_containers.iter_mut().flatten())
}

/// While a pod is resized in place, it holds the larger of what it has and what it wants.
fn hold_allocated(spec: &mut PodSpec, status: &PodStatus) {
    let statuses = || status.container_statuses.iter().chain(&status.init_container_statuses).flatten();
    for container in containers(spec) {
        let own = statuses().find(|status| status.name == container.name);
        if let Some(ContainerStatus { allocated_resources: Some(allocated), .. }) = own {
            let requests = &mut container.resources.get_or_insert_default().requests;
            let mut held = Resources::from_api(requests.as_ref());
            held.raise_to(&Resources::from_api(Some(allocated)));
            *requests = Some(held.to_api());
        }
    }
}

fn assume_small_requests(spec: &mut PodSpec) {
    for container in containers(spec) {
        let requests = container.resources.get_or_insert_default().requests.get_or_insert_default();
        for (name, amount) in [("cpu", "100m"), ("memory", "200Mi")] {
            requests
                .entry(name.into())
                .or_insert_with(|| k8s_openapi::apimachinery::pkg::api::resource::Quantity(amount.into()));
        }
    }
}

fn host_ports(spec: &PodSpec) -> Vec<HostPort> {
    let lasting =
        spec.containers.iter().chain(spec.init_containers.iter().flatten().filter(|container| is_sidecar(container)));
    let ports = lasting.flat_map(|container| container.ports.iter().flatten()).filter_map(|port| {
        let address = port.host_ip.as_ref().and_then(|address| address.parse::<IpAddr>().ok());
        Some(HostPort {
            address: address.filter(|address| !address.is_unspecified()),
            protocol: port.protocol.clone().unwrap_or_else(|| "TCP".into()),
            port: port.host_port.filter(|&port| port > 0)?,
        })
    });
    ports.collect()
}

fn claims(spec: &PodSpec, namespace: &str, pod: &str) -> Vec<ClaimUse> {
    let uses =
        spec.volumes.iter().flatten().filter_map(|volume| match (&volume.persistent_volume_claim, &volume.ephemeral) {
            (Some(claim), _) => Some(ClaimUse { key: format!("{namespace}/{}", claim.claim_name), ephemeral: false }),
            (_, Some(_)) => Some(ClaimUse { key: format!("{namespace}/{pod}-{}", volume.name), ephemeral: true }),
            _ => None,
        });
    let mut uses: Vec<_> = uses.collect();
    uses.sort_by(|left, right| left.key.cmp(&right.key));
    uses.dedup();
    uses
}

/// A pod that needs a node.
#[derive(Debug, PartialEq)]
pub(crate) struct Candidate {
    pub(crate) pod: Rc<Footprint>,
    /// Only the fields that choose among nodes.
    pub(crate) spec: PodSpec,
    pub(crate) spread: Vec<Constraint>,
    pub(crate) images: Vec<String>,
}

impl Candidate {
    pub(crate) fn of(pod: Pod) -> Self {
        let (footprint, mut spec) = (Footprint::of(&pod), pod.spec.unwrap_or_default());
        Self {
            spread: Constraint::all_of(&spec, &footprint),
            images: containers(&mut spec).filter_map(|container| container.image.take()).map(with_tag).collect(),
            pod: Rc::new(footprint),
            spec: PodSpec {
                affinity: spec.affinity,
                node_selector: spec.node_selector,
                preemption_policy: spec.preemption_policy,
                resource_claims: spec.resource_claims,
                tolerations: spec.tolerations,
                ..PodSpec::default()
            },
        }
    }

    pub(crate) fn tolerations(&self) -> &[Toleration] {
        self.spec.tolerations.as_deref().unwrap_or_default()
    }

    pub(crate) fn preferred_nodes(&self) -> &[PreferredSchedulingTerm] {
        let affinity = self.spec.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
        affinity
            .and_then(|affinity| affinity.preferred_during_scheduling_ignored_during_execution.as_deref())
            .unwrap_or_default()
    }

    /// The only nodes that the pod's affinity allows, if it names them as a DaemonSet's pods do.
    pub(crate) fn named_nodes(&self) -> Option<Vec<&str>> {
        let affinity = self.spec.affinity.as_ref()?.node_affinity.as_ref()?;
        let mut names = Vec::new();
        for term in &affinity.required_during_scheduling_ignored_during_execution.as_ref()?.node_selector_terms {
            let named = term
                .match_fields
                .as_ref()?
                .iter()
                .find(|field| field.key == "metadata.name" && field.operator == "In")?;
            names.extend(named.values.iter().flatten().map(String::as_str));
        }
        Some(names)
    }
}

/// Nodes list their images with a tag.
fn with_tag(image: String) -> String {
    if image.rfind(':') > image.rfind('/') { image } else { image + ":latest" }
}
