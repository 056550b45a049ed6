//! Pod affinity and anti-affinity.

use std::collections::HashMap;

use k8s_openapi::api::core::v1::{PodAffinityTerm, PodSpec, WeightedPodAffinityTerm};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};
use keelson_conventions::Selector;

use crate::cluster::{Cluster, NodeId};
use crate::node::{Machine, Tally};
use crate::pod::{Cohort, Footprint};
use crate::rejection::Rejection;

/// Some pods, and the node label that says which nodes are close to them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Term {
    /// `None` matches no pod.
    selector: Option<Selector>,
    namespaces: Vec<String>,
    namespace_selector: Option<Selector>,
    topology_key: String,
}

/// A selector, narrowed to the pods that share (`In`) or do not share (`NotIn`) some of the owner's labels.
pub(crate) fn narrowed(
    selector: Option<&LabelSelector>,
    keys: &[(&Option<Vec<String>>, &str)],
    owner: &Cohort,
) -> Option<Selector> {
    let mut selector = selector?.clone();
    for (keys, operator) in keys {
        for (key, value) in keys.iter().flatten().filter_map(|key| owner.labels.get_key_value(key)) {
            let requirement = LabelSelectorRequirement {
                key: key.clone(),
                operator: (*operator).into(),
                values: Some(vec![value.clone()]),
            };
            selector.match_expressions.get_or_insert_default().push(requirement);
        }
    }
    Selector::try_from(&selector).ok()
}

impl Term {
    fn of(term: &PodAffinityTerm, owner: &Cohort) -> Self {
        let mut namespaces = term.namespaces.clone().unwrap_or_default();
        if namespaces.is_empty() && term.namespace_selector.is_none() {
            namespaces.push(owner.namespace.clone());
        }
        Self {
            selector: narrowed(
                term.label_selector.as_ref(),
                &[(&term.match_label_keys, "In"), (&term.mismatch_label_keys, "NotIn")],
                owner,
            ),
            namespaces,
            namespace_selector: term.namespace_selector.as_ref().and_then(|selector| selector.try_into().ok()),
            topology_key: term.topology_key.clone(),
        }
    }

    pub(crate) fn matches(&self, cohort: &Cohort, cluster: &Cluster) -> bool {
        let by_labels = |selector: &Selector| selector.matches(cluster.namespaces.get(&cohort.namespace));
        self.selector.as_ref().is_some_and(|selector| selector.matches(Some(&cohort.labels)))
            && (self.namespaces.contains(&cohort.namespace) || self.namespace_selector.as_ref().is_some_and(by_labels))
    }
}

/// Counts the pods that match every one of the terms.
fn census(terms: &[Term], cluster: &Cluster) -> Tally<NodeId> {
    let selector = terms.first().and_then(|term| term.selector.as_ref());
    let matches = |cohort: &Cohort| terms.iter().all(|term| term.matches(cohort, cluster));
    selector.map(|selector| cluster.census(selector, matches)).unwrap_or_default()
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Affinities {
    pub(crate) near: Vec<Term>,
    pub(crate) apart_from: Vec<Term>,
    /// Anti-affinity has a negative weight.
    preferred: Vec<(Term, i64)>,
}

impl Affinities {
    pub(crate) fn of(spec: &PodSpec, owner: &Cohort) -> Self {
        let mut own = Self::default();
        let required = |terms: &Option<Vec<_>>| terms.iter().flatten().map(|term| Term::of(term, owner)).collect();
        let mut prefer = |terms: &Option<Vec<WeightedPodAffinityTerm>>, sign: i64| {
            let weighted = terms
                .iter()
                .flatten()
                .map(|term| (Term::of(&term.pod_affinity_term, owner), sign * i64::from(term.weight)));
            own.preferred.extend(weighted);
        };
        if let Some(affinity) = spec.affinity.as_ref().and_then(|affinity| affinity.pod_affinity.as_ref()) {
            own.near = required(&affinity.required_during_scheduling_ignored_during_execution);
            prefer(&affinity.preferred_during_scheduling_ignored_during_execution, 1);
        }
        if let Some(affinity) = spec.affinity.as_ref().and_then(|affinity| affinity.pod_anti_affinity.as_ref()) {
            own.apart_from = required(&affinity.required_during_scheduling_ignored_during_execution);
            prefer(&affinity.preferred_during_scheduling_ignored_during_execution, -1);
        }
        own
    }

    /// How this pod, once placed, draws others or keeps them off. What it requires draws them a little.
    pub(crate) fn pulls(&self) -> impl Iterator<Item = (Term, i64)> {
        self.preferred.iter().cloned().chain(self.near.iter().map(|term| (term.clone(), 1)))
    }
}

/// Weighted counts of pods, by topology key and then by its value.
#[derive(Default)]
pub(crate) struct Domains<'a>(HashMap<&'a str, HashMap<&'a str, i64>>);

impl<'a> Domains<'a> {
    fn add(&mut self, term: &'a Term, pods: &Tally<NodeId>, weight: i64, cluster: &'a Cluster) {
        for (&node, count) in &pods.0 {
            if let Some(value) = cluster.site(node).and_then(|site| site.machine.label(&term.topology_key)) {
                *self.0.entry(&term.topology_key).or_default().entry(value).or_default() += count * weight;
            }
        }
    }

    fn count(&self, key: &str, machine: &Machine) -> Option<i64> {
        self.0.get(key)?.get(machine.label(key)?).copied()
    }

    pub(crate) fn total(&self, machine: &Machine) -> i64 {
        self.0.keys().filter_map(|key| self.count(key, machine)).sum()
    }

    /// Where the pod would rather be, and where placed pods would rather have it.
    pub(crate) fn preferred_for(pod: &'a Footprint, cluster: &'a Cluster) -> Self {
        let mut domains = Self::default();
        for (term, weight) in &pod.affinities.preferred {
            domains.add(term, &census(std::slice::from_ref(term), cluster), *weight, cluster);
        }
        for ((term, weight), pods) in
            cluster.preferences.iter().filter(|((term, _), _)| term.matches(&pod.cohort, cluster))
        {
            domains.add(term, pods, *weight, cluster);
        }
        domains
    }
}

pub(crate) struct AffinityFilter<'a> {
    near: &'a [Term],
    wanted: Domains<'a>,
    /// The first of a group that wants to be together has nobody to be near, and may go anywhere.
    is_first: bool,
    avoided: Domains<'a>,
    repelling: Domains<'a>,
}

impl<'a> AffinityFilter<'a> {
    pub(crate) fn new(pod: &'a Footprint, cluster: &'a Cluster) -> Self {
        let [mut wanted, mut avoided, mut repelling] = <[Domains; 3]>::default();
        let (near, companions) = (&pod.affinities.near, census(&pod.affinities.near, cluster));
        near.iter().for_each(|term| wanted.add(term, &companions, 1, cluster));
        for term in &pod.affinities.apart_from {
            avoided.add(term, &census(std::slice::from_ref(term), cluster), 1, cluster);
        }
        for (term, pods) in cluster.repulsions.iter().filter(|(term, _)| term.matches(&pod.cohort, cluster)) {
            repelling.add(term, pods, 1, cluster);
        }
        let is_first = wanted.0.is_empty() && near.iter().all(|term| term.matches(&pod.cohort, cluster));
        Self { near, wanted, is_first, avoided, repelling }
    }

    pub(crate) fn check(&self, machine: &Machine) -> Result<(), Rejection> {
        let met = |key: &str| {
            if self.is_first { machine.label(key).is_some() } else { self.wanted.count(key, machine).is_some() }
        };
        if !self.near.iter().all(|term| met(&term.topology_key)) {
            Err(Rejection::PodAffinity)
        } else if self.avoided.total(machine) > 0 {
            Err(Rejection::PodAntiAffinity)
        } else if self.repelling.total(machine) > 0 {
            Err(Rejection::OthersAntiAffinity)
        } else {
            Ok(())
        }
    }
}
