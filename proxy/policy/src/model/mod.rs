//! The cluster's policies, pods and namespaces, and the table that they give this node's filter.
//!
//! A policy is *active* while it selects a pod of this node, and only then has entries. A pod that changes withdraws
//! what it gave each active policy and adds what it gives now, so the work does not grow with the cluster.

mod explain;
mod grants;
mod ledger;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use keelson_client::{Name, Update};
use keelson_dataplane_ebpf::filter::{Access, MOST_RULES, RuleId, Table};
use keelson_dataplane_netfilter::Closed;

pub use self::explain::{Leg, Ruling};
use self::ledger::{Booking, Ledger};
use crate::pod::{Labels, Pod, in_namespace};
use crate::policy::{Direction, Member, Policy};

pub(crate) enum Input {
    Policies(Update<Policy>),
    Pods(Update<Pod>),
    Namespaces(Update<Labels>),
    /// This node's pod ranges.
    Ranges(Vec<IpNet>),
}

pub(crate) struct Model {
    node: Box<str>,
    dns: (Name, Pod),
    ranges: Vec<IpNet>,
    namespaces: BTreeMap<Name, Labels>,
    pods: BTreeMap<Name, Pod>,
    /// The pods of this node, and others that a network plugin gave an address in its ranges.
    near: BTreeSet<Name>,
    policies: BTreeMap<Name, Policy>,
    active: BTreeSet<Name>,
    /// The policies that have a rule beyond [`MOST_RULES`] for some pod.
    crowded_out: BTreeSet<Name>,
    subjects: BTreeMap<IpNet, Access>,
    subjects_are_stale: bool,
    ledger: Ledger,
}

impl Model {
    pub(crate) fn new(node: &str, cluster_dns: &[IpAddr]) -> Self {
        Self {
            node: node.into(),
            dns: Pod::dns_stand_in(cluster_dns.into()),
            ranges: Vec::new(),
            namespaces: BTreeMap::new(),
            pods: BTreeMap::new(),
            near: BTreeSet::new(),
            policies: BTreeMap::new(),
            active: BTreeSet::new(),
            crowded_out: BTreeSet::new(),
            subjects: BTreeMap::new(),
            subjects_are_stale: false,
            ledger: Ledger::default(),
        }
    }

    pub(crate) fn has_policies(&self) -> bool {
        !self.policies.is_empty()
    }

    pub(crate) fn take(&mut self, input: Input) {
        match input {
            Input::Policies(update) => update.into_each(&self.policies).into_iter().for_each(|it| self.set_policy(it)),
            Input::Pods(update) => update.into_each(&self.pods).into_iter().for_each(|it| self.set_pod(it)),
            Input::Namespaces(update) => {
                update.into_each(&self.namespaces).into_iter().for_each(|it| self.set_namespace(it))
            }
            Input::Ranges(ranges) if ranges == self.ranges => {}
            Input::Ranges(ranges) => {
                self.ranges = ranges;
                self.near = self.pods.iter().filter(|(_, pod)| self.is_near(pod)).map(|it| it.0.clone()).collect();
                self.subjects_are_stale = true;
            }
        }
    }

    /// How the table has changed since the last call.
    pub(crate) fn settle(&mut self) -> Table {
        let subjects = std::mem::take(&mut self.subjects_are_stale).then(|| self.settle_subjects()).flatten();
        Table { subjects, ..self.ledger.take_change() }
    }

    /// As of the last [`Self::settle`].
    pub(crate) fn table(&self) -> Table {
        Table { subjects: Some(self.subjects.clone()), granted: self.ledger.all(), revoked: Vec::new() }
    }

    /// What is left of [`Self::table`] without its rules.
    pub(crate) fn isolation(&self) -> BTreeMap<IpNet, Closed> {
        let closed = |access: &Access| Closed { ingress: access.ingress.is_some(), egress: access.egress.is_some() };
        self.subjects.iter().map(|(net, access)| (*net, closed(access))).collect()
    }

    pub(crate) fn active(&self) -> impl Iterator<Item = (&Name, &Policy)> {
        self.active.iter().filter_map(|name| self.policies.get_key_value(name))
    }

    /// Why an active policy allows less than it says, given the rules for which the kernel had no room.
    pub(crate) fn fault(&self, name: &Name, refused: &BTreeSet<RuleId>) -> Option<String> {
        let policy = self.policies.get(name)?;
        if self.crowded_out.contains(name) {
            Some(format!("a pod would have more than {MOST_RULES} rules in one direction"))
        } else if policy.rules.iter().any(|rule| refused.contains(&rule.id)) {
            Some("the kernel has no room for all its peers and ports".into())
        } else {
            policy.fault.clone()
        }
    }

    fn set_policy(&mut self, (name, policy): (Name, Option<Policy>)) {
        if self.policies.get(&name) == policy.as_ref() {
            return;
        }
        if self.active.remove(&name) {
            self.book_policy(Booking::Withdraw, &name);
        }
        put(&mut self.policies, &name, policy);
        self.subjects_are_stale = true;
    }

    fn set_pod(&mut self, (name, pod): (Name, Option<Pod>)) {
        if self.pods.get(&name) == pod.as_ref() {
            return;
        }
        self.book_pod(Booking::Withdraw, &name);
        self.subjects_are_stale |= self.near.remove(&name);
        if pod.as_ref().is_some_and(|pod| self.is_near(pod)) {
            self.subjects_are_stale |= self.near.insert(name.clone());
        }
        put(&mut self.pods, &name, pod);
        self.book_pod(Booking::Add, &name);
    }

    fn set_namespace(&mut self, (name, labels): (Name, Option<Labels>)) {
        if self.namespaces.get(&name) == labels.as_ref() {
            return;
        }
        self.book_namespace(Booking::Withdraw, &name.name);
        put(&mut self.namespaces, &name, labels);
        self.book_namespace(Booking::Add, &name.name);
    }

    fn is_near(&self, pod: &Pod) -> bool {
        pod.node == self.node || pod.ips.iter().any(|ip| self.ranges.iter().any(|range| range.contains(ip)))
    }

    fn member<'a>(&'a self, name: &'a Name, pod: &'a Pod) -> Member<'a> {
        let namespace = Name::new("", &name.namespace);
        Member { name, pod, namespace_labels: self.namespaces.get(&namespace) }
    }

    fn dns_stand_in(&self) -> Member<'_> {
        self.member(&self.dns.0, &self.dns.1)
    }

    fn is_subject(&self, member: Member<'_>, name: &Name, policy: &Policy) -> bool {
        member.pod.node == self.node && member.name.namespace == name.namespace && policy.selects(member.pod)
    }

    fn book_policy(&mut self, booking: Booking, name: &Name) {
        let Some(policy) = self.policies.get(name) else { return };
        let mut all = [grants::fixed(policy), grants::for_dns(policy, self.dns_stand_in())].concat();
        for member in self.pods.iter().map(|(name, pod)| self.member(name, pod)) {
            all.extend(grants::for_pod(policy, member, self.is_subject(member, name, policy)));
        }
        self.ledger.book(booking, all);
    }

    fn book_pod(&mut self, booking: Booking, name: &Name) {
        let Some(member) = self.pods.get(name).map(|pod| self.member(name, pod)) else { return };
        let of_policy = |(name, policy)| grants::for_pod(policy, member, self.is_subject(member, name, policy));
        let all = self.active().flat_map(of_policy).collect();
        self.ledger.book(booking, all);
    }

    fn book_namespace(&mut self, booking: Booking, namespace: &str) {
        for name in Vec::from_iter(in_namespace(&self.pods, namespace).map(|(name, _)| name.clone())) {
            self.book_pod(booking, &name);
        }
        if *namespace == *self.dns.0.namespace {
            let all = self.active().flat_map(|(_, policy)| grants::for_dns(policy, self.dns_stand_in())).collect();
            self.ledger.book(booking, all);
        }
    }

    /// Works out each near pod's rules, and with them the active policies. Returns the subjects if they changed.
    fn settle_subjects(&mut self) -> Option<BTreeMap<IpNet, Access>> {
        // An address in the ranges that no pod is known to have is a pod that has just started.
        let mut subjects = BTreeMap::from_iter(self.ranges.iter().map(|&range| (range, Access::CLOSED)));
        let (mut active, mut crowded_out) = (BTreeSet::new(), BTreeSet::new());
        let mut near = Vec::from_iter(self.near.iter().filter_map(|name| self.pods.get_key_value(name)));
        near.sort_by_key(|(_, pod)| pod.created.clone());
        for (name, pod) in near {
            let policies = Vec::from_iter(self.selecting(name, pod).filter(|_| pod.node == self.node));
            active.extend(policies.iter().map(|&(name, _)| name.clone()));
            let [ingress, egress] =
                [Direction::Ingress, Direction::Egress].map(|direction| rules(&policies, direction, &mut crowded_out));
            let access = Access { ingress, egress };
            subjects.extend(pod.ips.iter().map(|&ip| (IpNet::from(ip), access.clone())));
        }
        let before = std::mem::replace(&mut self.active, active.clone());
        before.difference(&active).for_each(|name| self.book_policy(Booking::Withdraw, name));
        active.difference(&before).for_each(|name| self.book_policy(Booking::Add, name));
        self.crowded_out = crowded_out;
        (subjects != self.subjects).then(|| {
            self.subjects.clone_from(&subjects);
            subjects
        })
    }

    fn selecting<'a>(&'a self, name: &'a Name, pod: &'a Pod) -> impl Iterator<Item = (&'a Name, &'a Policy)> {
        in_namespace(&self.policies, &name.namespace).filter(move |(_, policy)| policy.selects(pod))
    }
}

/// The rules of a pod that `policies` select, or `None` if none of them isolates it.
fn rules(policies: &[(&Name, &Policy)], direction: Direction, crowded_out: &mut BTreeSet<Name>) -> Option<Vec<RuleId>> {
    let mut ids = None;
    for &(name, policy) in policies.iter().filter(|(_, policy)| policy.isolates.contains(&direction)) {
        let ids: &mut Vec<_> = ids.get_or_insert_default();
        for rule in policy.rules(direction) {
            match (ids.contains(&rule.id), ids.len() < MOST_RULES) {
                (true, _) => {}
                (false, true) => ids.push(rule.id),
                (false, false) => _ = crowded_out.insert(name.clone()),
            }
        }
    }
    ids
}

fn put<T>(objects: &mut BTreeMap<Name, T>, name: &Name, object: Option<T>) {
    match object {
        Some(object) => objects.insert(name.clone(), object),
        None => objects.remove(name),
    };
}
