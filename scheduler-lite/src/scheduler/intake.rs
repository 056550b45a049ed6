//! Folds updates into the model, and wakes the waiting pods that each could help.

use std::collections::BTreeMap;
use std::rc::Rc;

use k8s_openapi::api::core::v1::Pod;
use keelson_conventions::is_terminal;

use super::Scheduler;
use crate::cluster::NodeId;
use crate::drivers::{self, Pool};
use crate::filter::{check_machine, check_room};
use crate::node::Machine;
use crate::observe::Update;
use crate::pod::{Candidate, Footprint};
use crate::preempt::Budget;
use crate::queue::{Cause, Report};

impl Scheduler {
    pub(crate) fn observe(&mut self, update: Update) {
        let storage = &mut self.cluster.storage;
        match update {
            Update::Listed => self.unlisted = self.unlisted.saturating_sub(1),
            Update::Pod(uid, pod) => self.observe_pod(&uid, pod),
            Update::Node(name, node) => {
                if self.cluster.set_node(&name, node.map(|node| Machine::of(*node))) {
                    self.queue.notify(Cause::Node, |_| true);
                }
            }
            Update::Namespace(name, namespace) => {
                let labels = namespace.and_then(|namespace| namespace.metadata.labels);
                if self.cluster.namespaces.get(&name) != labels.as_ref() {
                    set(&mut self.cluster.namespaces, name, labels);
                    self.queue.notify(Cause::Peers, |_| true);
                }
            }
            Update::Budget(key, budget) => {
                set(&mut self.cluster.budgets, key, budget.and_then(|budget| Budget::of(*budget)))
            }
            Update::Claim(key, claim) => {
                self.queue.notify(Cause::Storage, |candidate| candidate.pod.claims.iter().any(|used| used.key == key));
                set(&mut storage.claims, key, claim);
            }
            Update::Volume(name, volume) => {
                self.queue.notify(Cause::Storage, |_| true);
                set(&mut storage.volumes, name, volume);
            }
            Update::Class(name, class) => {
                self.queue.notify(Cause::Storage, |_| true);
                set(&mut storage.classes, name, class);
            }
            Update::Driver(name, driver) => {
                self.queue.notify(Cause::Storage, |_| true);
                storage.drivers.publishing.remove(&name);
                storage
                    .drivers
                    .publishing
                    .extend(driver.filter(|it| it.spec.storage_capacity == Some(true)).map(|_| name));
            }
            Update::NodeDrivers(name, node) => {
                self.queue.notify(Cause::Storage, |_| true);
                set(&mut storage.drivers.limits, name, node.and_then(|node| drivers::limits(*node)));
            }
            Update::Capacity(key, capacity) => {
                self.queue.notify(Cause::Storage, |_| true);
                set(&mut storage.drivers.pools, key, capacity.and_then(|capacity| Pool::of(*capacity)));
            }
        }
    }

    fn observe_pod(&mut self, uid: &str, pod: Option<Box<Pod>>) {
        let pod = pod.filter(|pod| !is_terminal(pod));
        let node = pod.as_ref().and_then(|pod| pod.spec.as_ref()?.node_name.clone()).filter(|name| !name.is_empty());
        match (pod, node) {
            (Some(pod), Some(node)) => {
                self.queue.remove(uid);
                let pod = Rc::new(Footprint::of(&pod));
                if self
                    .cluster
                    .placed(uid)
                    .is_none_or(|(id, known)| self.cluster.slots[id].name != node || *known != pod)
                {
                    self.put(pod, &node);
                }
            }
            (Some(pod), None) if is_ours(&pod) => self.enqueue(*pod),
            _ => {
                self.queue.remove(uid);
                self.take_off(uid);
                if let Some(node) = self.cluster.withdraw_nomination(uid) {
                    self.notify_room(node);
                }
            }
        }
    }

    fn enqueue(&mut self, pod: Pod) {
        let report = reported(&pod);
        let candidate = Rc::new(Candidate::of(pod));
        match self.queue.get(&candidate.pod.uid) {
            // Most updates of a waiting pod are the scheduler's own writes coming back.
            Some(entry) if entry.candidate == candidate => {}
            Some(entry) => {
                entry.candidate = candidate.clone();
                self.queue.wake(&candidate.pod.uid);
            }
            None => {
                if let Some(node) = &report.nominated {
                    let node = self.cluster.slot_for(node);
                    self.cluster.nominate(&candidate.pod, node);
                }
                self.queue.add(candidate, report);
            }
        }
    }

    /// Puts a pod on a node, in place of what was known or assumed about it.
    pub(super) fn put(&mut self, pod: Rc<Footprint>, node: &str) {
        let (held, before) = (self.cluster.withdraw_nomination(&pod.uid), self.cluster.unplace(&pod.uid));
        let node = self.cluster.slot_for(node);
        self.cluster.place(&pod, node);
        if let Some(held) = held.filter(|&held| held != node) {
            self.notify_room(held);
        }
        match before {
            Some((was, old)) if (was, &old.cohort, &old.requests) == (node, &pod.cohort, &pod.requests) => return,
            Some((was, old)) => {
                self.notify_room(was);
                self.notify_peers(&old);
            }
            None => {}
        }
        self.notify_peers(&pod);
    }

    pub(super) fn take_off(&mut self, uid: &str) {
        if let Some((node, pod)) = self.cluster.unplace(uid) {
            self.notify_room(node);
            self.notify_peers(&pod);
        }
    }

    /// Holds room for a pod on a node that exists, or on none.
    pub(super) fn hold_room(&mut self, pod: &Rc<Footprint>, node: Option<NodeId>) {
        let before = self.cluster.withdraw_nomination(&pod.uid);
        if let Some(node) = node {
            self.cluster.nominate(pod, node);
        }
        if let Some(before) = before.filter(|_| before != node) {
            self.notify_room(before);
        }
    }

    fn notify_room(&mut self, node: NodeId) {
        let Some(site) = self.cluster.site(node) else { return };
        self.queue.notify(Cause::Room, |candidate| {
            let pod = &candidate.pod;
            check_machine(candidate, site.machine).is_ok()
                && (check_room(pod, site).is_ok()
                    || site.load.has_pod_below(pod.priority)
                    || self.cluster.nomination(&pod.uid) == Some(node))
        });
    }

    fn notify_peers(&mut self, other: &Footprint) {
        let cluster = &self.cluster;
        self.queue.notify(Cause::Peers, |Candidate { pod, spread, .. }| {
            pod.affinities
                .near
                .iter()
                .chain(&pod.affinities.apart_from)
                .any(|term| term.matches(&other.cohort, cluster))
                || other.affinities.apart_from.iter().any(|term| term.matches(&pod.cohort, cluster))
                || spread.iter().any(|constraint| constraint.selects(&other.cohort))
                || pod.claims.iter().any(|own| other.claims.iter().any(|used| used.key == own.key))
        });
    }
}

fn set<T>(map: &mut BTreeMap<String, T>, key: String, value: Option<T>) {
    match value {
        Some(value) => map.insert(key, value),
        None => map.remove(&key),
    };
}

/// Whether a pod without a node is this scheduler's to place now.
fn is_ours(pod: &Pod) -> bool {
    pod.metadata.deletion_timestamp.is_none()
        && pod.spec.as_ref().is_some_and(|spec| {
            spec.scheduler_name.as_deref().is_none_or(|name| name == crate::NAME)
                && spec.scheduling_gates.as_ref().is_none_or(Vec::is_empty)
        })
}

fn reported(pod: &Pod) -> Report {
    let Some(status) = &pod.status else { return Report::default() };
    let waiting = status
        .conditions
        .iter()
        .flatten()
        .find(|condition| condition.type_ == "PodScheduled" && condition.status == "False");
    Report {
        message: waiting.map(|condition| condition.message.clone().unwrap_or_default()),
        nominated: status.nominated_node_name.clone(),
    }
}
