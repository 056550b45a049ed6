//! The scheduler's model of the cluster.
//!
//! Placed pods are counted by node under every heading that a filter or score asks about, so that deciding for one
//! pod walks nodes and kinds of pod, never the pods themselves.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::Hash;
use std::rc::Rc;

use keelson_conventions::Selector;

use crate::affinity::Term;
use crate::node::{Load, Machine, Sign, Tally};
use crate::pod::{Cohort, Footprint, Labels, Uid};
use crate::preempt::Budget;
use crate::volumes::Storage;

/// A place in [`Cluster::slots`]. It is reused once no node, pod or nominee is there.
pub(crate) type NodeId = usize;

#[derive(Debug, Default)]
pub(crate) struct Slot {
    pub(crate) name: String,
    /// `None` while pods name a node that does not exist.
    pub(crate) machine: Option<Machine>,
    pub(crate) load: Load,
}

/// A node that exists.
#[derive(Clone, Copy)]
pub(crate) struct Site<'a> {
    pub(crate) id: NodeId,
    pub(crate) name: &'a str,
    pub(crate) machine: &'a Machine,
    pub(crate) load: &'a Load,
}

/// For each key, how many pods on each node have it.
pub(crate) type Census<K> = HashMap<K, Tally<NodeId>>;

fn count_in<K: Clone + Eq + Hash>(census: &mut Census<K>, key: &K, node: NodeId, sign: Sign) {
    let tally = census.entry(key.clone()).or_default();
    tally.count(&node, sign);
    if tally.0.is_empty() {
        census.remove(key);
    }
}

#[derive(Debug, Default)]
pub(crate) struct Cluster {
    pub(crate) slots: Vec<Slot>,
    ids: HashMap<String, NodeId>,
    vacant: Vec<NodeId>,
    pub(crate) node_count: usize,
    /// How many nodes have each image.
    pub(crate) images: Tally<String>,

    homes: HashMap<Uid, NodeId>,
    nominations: HashMap<Uid, NodeId>,
    cohorts: Census<Rc<Cohort>>,
    cohorts_by_label: HashMap<(String, String), HashSet<Rc<Cohort>>>,
    /// By the uid of the set that they belong to.
    pub(crate) replicas: Census<String>,
    /// Required anti-affinity of placed pods.
    pub(crate) repulsions: Census<Term>,
    /// The other affinities of placed pods, with their weights.
    pub(crate) preferences: Census<(Term, i64)>,
    /// By `NAMESPACE/NAME`.
    pub(crate) claims_in_use: Tally<String>,

    pub(crate) namespaces: BTreeMap<String, Labels>,
    pub(crate) budgets: BTreeMap<String, Budget>,
    pub(crate) storage: Storage,
}

impl Cluster {
    pub(crate) fn site(&self, id: NodeId) -> Option<Site<'_>> {
        let slot = self.slots.get(id)?;
        Some(Site { id, name: &slot.name, machine: slot.machine.as_ref()?, load: &slot.load })
    }

    pub(crate) fn sites(&self) -> impl Iterator<Item = Site<'_>> {
        (0..self.slots.len()).filter_map(|id| self.site(id))
    }

    /// The slot for a name, which the caller must then occupy.
    pub(crate) fn slot_for(&mut self, name: &str) -> NodeId {
        *self.ids.entry(name.to_owned()).or_insert_with(|| {
            let id = self.vacant.pop().unwrap_or(self.slots.len());
            self.slots.resize_with(self.slots.len().max(id + 1), Slot::default);
            self.slots[id].name = name.to_owned();
            id
        })
    }

    fn release_if_unused(&mut self, id: NodeId) {
        let slot = &mut self.slots[id];
        if slot.machine.is_none() && slot.load.pods.is_empty() && slot.load.nominees.is_empty() {
            self.ids.remove(&std::mem::take(slot).name);
            self.vacant.push(id);
        }
    }

    /// Returns whether different pods may now fit.
    pub(crate) fn set_node(&mut self, name: &str, new: Option<Machine>) -> bool {
        let id = self.slot_for(name);
        let old = std::mem::replace(&mut self.slots[id].machine, new);
        let new = &self.slots[id].machine;
        if old.as_ref().map(|old| &old.images) != new.as_ref().map(|new| &new.images) {
            for (machine, sign) in [(&old, Sign::Remove), (new, Sign::Add)] {
                machine
                    .iter()
                    .flat_map(|machine| machine.images.keys())
                    .for_each(|image| self.images.count(image, sign));
            }
        }
        self.node_count = self.node_count + usize::from(new.is_some()) - usize::from(old.is_some());
        let alike = old.as_ref().zip(new.as_ref()).is_some_and(|(old, new)| old.filters_like(new));
        self.release_if_unused(id);
        !alike
    }

    pub(crate) fn placed(&self, uid: &str) -> Option<(NodeId, &Rc<Footprint>)> {
        let id = *self.homes.get(uid)?;
        Some((id, self.slots[id].load.pods.get(uid)?))
    }

    /// The pod must not be placed already.
    pub(crate) fn place(&mut self, pod: &Rc<Footprint>, id: NodeId) {
        self.homes.insert(pod.uid.clone(), id);
        self.count(pod, id, Sign::Add);
    }

    pub(crate) fn unplace(&mut self, uid: &str) -> Option<(NodeId, Rc<Footprint>)> {
        let (id, pod) = self.placed(uid).map(|(id, pod)| (id, pod.clone()))?;
        self.homes.remove(uid);
        self.count(&pod, id, Sign::Remove);
        self.release_if_unused(id);
        Some((id, pod))
    }

    fn count(&mut self, pod: &Rc<Footprint>, id: NodeId, sign: Sign) {
        self.slots[id].load.count(pod, sign);
        let known = self.cohorts.contains_key(&pod.cohort);
        count_in(&mut self.cohorts, &pod.cohort, id, sign);
        if known != self.cohorts.contains_key(&pod.cohort) {
            self.index(&pod.cohort, sign);
        }
        if let Some(set) = pod.replica_of.as_ref().filter(|_| !pod.cohort.terminating) {
            count_in(&mut self.replicas, set, id, sign);
        }
        pod.affinities.apart_from.iter().for_each(|term| count_in(&mut self.repulsions, term, id, sign));
        pod.affinities.pulls().for_each(|pull| count_in(&mut self.preferences, &pull, id, sign));
        pod.claims.iter().for_each(|claim| self.claims_in_use.count(&claim.key, sign));
    }

    fn index(&mut self, cohort: &Rc<Cohort>, sign: Sign) {
        for label in cohort.labels.clone() {
            let cohorts = self.cohorts_by_label.entry(label.clone()).or_default();
            match sign {
                Sign::Add => cohorts.insert(cohort.clone()),
                Sign::Remove => cohorts.remove(cohort),
            };
            if cohorts.is_empty() {
                self.cohorts_by_label.remove(&label);
            }
        }
    }

    /// How many pods on each node match the selector and are wanted.
    pub(crate) fn census(&self, selector: &Selector, wanted: impl Fn(&Cohort) -> bool) -> Tally<NodeId> {
        let mut total = Tally::default();
        let mut add = |cohort: &Rc<Cohort>| {
            if selector.matches(Some(&cohort.labels)) && wanted(cohort) {
                for (&node, count) in self.cohorts.get(cohort).into_iter().flat_map(|tally| &tally.0) {
                    *total.0.entry(node).or_default() += count;
                }
            }
        };
        let indexed =
            selector.required_labels().map(|(key, value)| self.cohorts_by_label.get(&(key.into(), value.into())));
        match indexed.min_by_key(|cohorts| cohorts.map_or(0, HashSet::len)) {
            Some(narrowest) => narrowest.into_iter().flatten().for_each(&mut add),
            None => self.cohorts.keys().for_each(&mut add),
        }
        total
    }

    pub(crate) fn nomination(&self, uid: &str) -> Option<NodeId> {
        self.nominations.get(uid).copied()
    }

    /// The pod must not be nominated already.
    pub(crate) fn nominate(&mut self, pod: &Rc<Footprint>, id: NodeId) {
        self.nominations.insert(pod.uid.clone(), id);
        self.slots[id].load.nominees.push(pod.clone());
    }

    /// Returns the node on which room was held.
    pub(crate) fn withdraw_nomination(&mut self, uid: &str) -> Option<NodeId> {
        let id = self.nominations.remove(uid)?;
        self.slots[id].load.nominees.retain(|nominee| &*nominee.uid != uid);
        self.release_if_unused(id);
        Some(id)
    }

    #[cfg(test)]
    pub(crate) fn holds_nothing(&self) -> bool {
        let censuses = [
            self.cohorts.len(),
            self.cohorts_by_label.len(),
            self.replicas.len(),
            self.repulsions.len(),
            self.preferences.len(),
        ];
        let rest =
            [self.ids.len(), self.homes.len(), self.nominations.len(), self.claims_in_use.0.len(), self.images.0.len()];
        censuses.into_iter().chain(rest).all(|length| length == 0)
    }
}
