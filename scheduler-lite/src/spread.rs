//! Topology spread: keeping like pods even across zones or nodes.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use k8s_openapi::api::core::v1::{PodSpec, TopologySpreadConstraint};
use keelson_conventions::{Selector, pod_fits_node};

use crate::affinity::narrowed;
use crate::cluster::{Cluster, NodeId, Site};
use crate::filter::tolerates_taints;
use crate::node::Machine;
use crate::pod::{Candidate, Cohort, Footprint};
use crate::rejection::Rejection;

const HOSTNAME: &str = "kubernetes.io/hostname";
/// For the replicas of a set that states no constraint of its own.
const DEFAULTS: [(&str, i64); 2] = [(HOSTNAME, 3), ("topology.kubernetes.io/zone", 5)];

#[derive(Debug, PartialEq)]
pub(crate) struct Constraint {
    peers: Peers,
    key: String,
    max_skew: i64,
    min_domains: usize,
    /// A filter, as opposed to a score.
    hard: bool,
    honours_affinity: bool,
    honours_taints: bool,
}

#[derive(Debug, PartialEq)]
enum Peers {
    /// `None` selects nothing.
    Selected(Option<Selector>),
    ReplicasOf(String),
}

impl Constraint {
    pub(crate) fn all_of(spec: &PodSpec, pod: &Footprint) -> Vec<Self> {
        let stated = |constraint: &TopologySpreadConstraint| Self {
            peers: Peers::Selected(narrowed(
                constraint.label_selector.as_ref(),
                &[(&constraint.match_label_keys, "In")],
                &pod.cohort,
            )),
            key: constraint.topology_key.clone(),
            max_skew: constraint.max_skew.into(),
            min_domains: constraint.min_domains.and_then(|count| count.try_into().ok()).unwrap_or(1),
            hard: constraint.when_unsatisfiable == "DoNotSchedule",
            honours_affinity: constraint.node_affinity_policy.as_deref() != Some("Ignore"),
            honours_taints: constraint.node_taints_policy.as_deref() == Some("Honor"),
        };
        let default = |set: &String, (key, max_skew): (&str, i64)| Self {
            peers: Peers::ReplicasOf(set.clone()),
            key: key.into(),
            max_skew,
            min_domains: 1,
            hard: false,
            honours_affinity: true,
            honours_taints: false,
        };
        match (spec.topology_spread_constraints.as_deref().unwrap_or_default(), &pod.replica_of) {
            ([], Some(set)) => DEFAULTS.into_iter().map(|rule| default(set, rule)).collect(),
            (constraints, _) => constraints.iter().map(stated).collect(),
        }
    }

    /// Whether a pod with these labels counts towards the constraint.
    pub(crate) fn selects(&self, cohort: &Cohort) -> bool {
        matches!(&self.peers, Peers::Selected(Some(selector)) if selector.matches(Some(&cohort.labels)))
    }

    fn peers<'a>(&self, pod: &Footprint, cluster: &'a Cluster) -> Cow<'a, HashMap<NodeId, i64>> {
        match &self.peers {
            Peers::Selected(Some(selector)) if !selector.is_empty() => Cow::Owned(
                cluster.census(selector, |cohort| cohort.namespace == pod.cohort.namespace && !cohort.terminating).0,
            ),
            Peers::Selected(_) => Cow::default(),
            Peers::ReplicasOf(set) => {
                cluster.replicas.get(set).map(|tally| Cow::Borrowed(&tally.0)).unwrap_or_default()
            }
        }
    }

    /// The domain that a node counts towards, if it counts at all.
    fn domain<'a>(&self, candidate: &Candidate, machine: &'a Machine) -> Option<&'a str> {
        machine.label(&self.key).filter(|_| {
            has_keys(candidate, self.hard, machine)
                && (!self.honours_affinity || pod_fits_node(&candidate.spec, &machine.node))
                && (!self.honours_taints || tolerates_taints(candidate, machine))
        })
    }
}

/// Whether the node has a label for each of the hard, or each of the soft, constraints that the pod states.
fn has_keys(candidate: &Candidate, hard: bool, machine: &Machine) -> bool {
    let mut stated = candidate
        .spread
        .iter()
        .filter(|constraint| constraint.hard == hard && matches!(constraint.peers, Peers::Selected(_)));
    stated.all(|constraint| machine.label(&constraint.key).is_some())
}

pub(crate) struct SpreadFilter<'a>(Vec<Limit<'a>>);

struct Limit<'a> {
    key: &'a str,
    peers: HashMap<&'a str, i64>,
    /// The most peers that a domain may have and still take the pod.
    most: i64,
}

impl<'a> SpreadFilter<'a> {
    pub(crate) fn new(candidate: &'a Candidate, cluster: &'a Cluster) -> Self {
        let limit = |constraint: &'a Constraint| {
            let (by_node, mut peers) = (constraint.peers(&candidate.pod, cluster), HashMap::new());
            for site in cluster.sites() {
                if let Some(domain) = constraint.domain(candidate, site.machine) {
                    *peers.entry(domain).or_default() += by_node.get(&site.id).unwrap_or(&0);
                }
            }
            let fewest = peers.values().min().filter(|_| peers.len() >= constraint.min_domains).unwrap_or(&0);
            let most = fewest + constraint.max_skew - i64::from(constraint.selects(&candidate.pod.cohort));
            Limit { key: &constraint.key, peers, most }
        };
        Self(candidate.spread.iter().filter(|constraint| constraint.hard).map(limit).collect())
    }

    pub(crate) fn check(&self, machine: &Machine) -> Result<(), Rejection> {
        self.0.iter().try_for_each(|limit| {
            let domain = machine.label(limit.key).ok_or(Rejection::SpreadLabel)?;
            if *limit.peers.get(domain).unwrap_or(&0) <= limit.most { Ok(()) } else { Err(Rejection::Spread) }
        })
    }
}

/// For each site, how crowded its domains are with the pod's peers; `None` if it lacks a label that the pod spreads by.
pub(crate) fn crowding(candidate: &Candidate, cluster: &Cluster, sites: &[Site]) -> Vec<Option<f64>> {
    let mut crowding: Vec<_> =
        sites.iter().map(|site| has_keys(candidate, false, site.machine).then_some(0.0)).collect();
    for constraint in candidate.spread.iter().filter(|constraint| !constraint.hard) {
        let domains: Vec<_> =
            sites.iter().zip(&crowding).map(|(site, rated)| rated.and(site.machine.label(&constraint.key))).collect();
        let distinct = domains.iter().flatten().collect::<HashSet<_>>().len();
        let (by_node, mut by_domain) = (constraint.peers(&candidate.pod, cluster), HashMap::<_, i64>::new());
        // A hostname's domain is its node, so the rest of the cluster need not be walked.
        if constraint.key != HOSTNAME && distinct > 0 {
            for (&node, count) in by_node.iter() {
                if let Some(domain) = cluster.site(node).and_then(|site| constraint.domain(candidate, site.machine)) {
                    *by_domain.entry(domain).or_default() += count;
                }
            }
        }
        // With more domains each holds fewer peers, so each peer weighs more.
        let weight = (distinct as f64 + 2.0).ln();
        for ((site, domain), crowding) in sites.iter().zip(domains).zip(&mut crowding) {
            if let Some((domain, crowding)) = domain.zip(crowding.as_mut()) {
                let peers = if constraint.key == HOSTNAME { by_node.get(&site.id) } else { by_domain.get(domain) };
                *crowding += *peers.unwrap_or(&0) as f64 * weight + (constraint.max_skew - 1) as f64;
            }
        }
    }
    crowding
}
