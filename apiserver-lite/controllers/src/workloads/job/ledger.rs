//! Counts each finished pod exactly once, whenever the controller stops and whoever deletes the pod.
//!
//! Pods carry a finalizer. One pass lists a finished pod's UID in the Job's status, the next removes the finalizer, and
//! the third moves the UID into a counter. Each acts only on what the one before has stored.

use std::collections::{BTreeMap, HashSet};

use k8s_openapi::api::batch::v1::{JobSpec, JobStatus, UncountedTerminatedPods};
use k8s_openapi::api::core::v1::Pod;

use super::failures::{self, COUNTED, Consequence};
use super::indexes::Indexes;
use super::{FINALIZER, index, is_indexed};
use crate::observe::Object;
use crate::pods;
use crate::values::{count, non_empty, non_zero};

/// The most UIDs that a status lists at once.
const UNCOUNTED_LIMIT: usize = 500;

/// Pods with one outcome: those in the status's counter, and those on their way there.
#[derive(Default)]
struct Tally {
    counted: i32,
    uncounted: Vec<String>,
}

impl Tally {
    fn carried_over(counted: Option<i32>, listed: Option<Vec<String>>, tracked: &HashSet<&str>) -> Self {
        let (uncounted, released): (Vec<_>, Vec<_>) =
            listed.into_iter().flatten().partition(|uid| tracked.contains(&**uid));
        Self { counted: counted.unwrap_or(0).saturating_add(count(released)), uncounted }
    }

    fn total(&self) -> i32 {
        self.counted.saturating_add(count(&self.uncounted))
    }
}

/// What a Job's pods have achieved.
#[derive(Default)]
pub(super) struct Ledger<'a> {
    succeeded: Tally,
    failed: Tally,
    pub completed_indexes: Indexes,
    pub failed_indexes: Indexes,
    /// The explanation, if a pod matched a FailJob rule.
    pub fatal: Option<String>,
    /// Pods whose outcome is stored or does not count, and whose finalizer may therefore go.
    pub settled: Vec<&'a Pod>,
    /// For a limit on each index: its last failed pod, which is kept until a successor has taken over its count.
    pub awaiting_retry: BTreeMap<i32, &'a Pod>,
}

impl<'a> Ledger<'a> {
    /// `is_ending` says that no more pods will be created.
    pub(super) fn new(spec: &JobSpec, status: &JobStatus, pods: &[&'a Pod], is_ending: bool) -> Self {
        let tracked: Vec<_> = pods.iter().copied().filter(|pod| pod.has_finalizer(FINALIZER)).collect();
        let uids = tracked.iter().map(|pod| pod.uid()).collect();
        let listed = status.uncounted_terminated_pods.clone().unwrap_or_default();
        let indexes = |text: &Option<String>| Indexes::parse(text.as_deref(), spec.completions.unwrap_or(0));
        let stored_indexes = indexes(&status.completed_indexes);
        let mut ledger = Self {
            succeeded: Tally::carried_over(status.succeeded, listed.succeeded, &uids),
            failed: Tally::carried_over(status.failed, listed.failed, &uids),
            completed_indexes: stored_indexes.clone(),
            failed_indexes: indexes(&status.failed_indexes),
            ..Self::default()
        };
        let stored: HashSet<_> = ledger.succeeded.uncounted.iter().chain(&ledger.failed.uncounted).cloned().collect();
        let mut failed = Vec::new();
        for pod in tracked {
            if stored.contains(pod.uid()) {
                ledger.settled.push(pod);
            } else if pods::phase(pod) == "Succeeded" {
                ledger.enter_success(pod, spec, &stored_indexes);
            } else if failures::has_failed(pod, spec) {
                failed.push(pod);
            }
        }
        let attempts: HashSet<_> = pods.iter().map(|pod| (index(pod, spec), failures::attempt(pod))).collect();
        for pod in failed {
            let has_successor = attempts.contains(&(index(pod, spec), failures::attempt(pod) + 1));
            ledger.enter_failure(pod, spec, !is_ending && !has_successor);
        }
        ledger
    }

    fn enter_success(&mut self, pod: &'a Pod, spec: &JobSpec, stored: &Indexes) {
        if !is_indexed(spec) {
            return self.succeeded.uncounted.push(pod.uid().into());
        }
        match index(pod, spec).filter(|index| !stored.contains(*index) && !self.failed_indexes.contains(*index)) {
            Some(index) => self.completed_indexes.insert(index),
            None => self.settled.push(pod),
        }
    }

    fn enter_failure(&mut self, pod: &'a Pod, spec: &JobSpec, lacks_successor: bool) {
        let consequence = failures::consequence(pod, spec);
        let open_index = index(pod, spec).filter(|index| !self.is_decided(*index));
        if let (Some(limit), Some(index)) = (spec.backoff_limit_per_index, open_index) {
            let is_last = consequence != Consequence::Ignore && failures::noted(pod, COUNTED) >= limit;
            if is_last || consequence == Consequence::FailIndex {
                self.failed_indexes.insert(index);
            } else if lacks_successor && matches!(consequence, Consequence::Count | Consequence::Ignore) {
                self.awaiting_retry.insert(index, pod);
                return;
            }
        }
        match consequence {
            Consequence::Ignore => return self.settled.push(pod),
            Consequence::FailJob(explanation) => drop(self.fatal.get_or_insert(explanation)),
            Consequence::Count | Consequence::FailIndex => {}
        }
        self.failed.uncounted.push(pod.uid().into());
    }

    pub(super) fn is_decided(&self, index: i32) -> bool {
        self.completed_indexes.contains(index) || self.failed_indexes.contains(index)
    }

    pub(super) fn successes(&self, spec: &JobSpec) -> i32 {
        if is_indexed(spec) { self.completed_indexes.len() } else { self.succeeded.total() }
    }

    pub(super) fn failures(&self) -> i32 {
        self.failed.total().saturating_add(count(&self.awaiting_retry))
    }

    pub(super) fn store(&self, spec: &JobSpec, status: &mut JobStatus) {
        // Those left out keep their finalizer, and are listed by a later pass.
        let listed = |tally: &Tally| non_empty(tally.uncounted.iter().take(UNCOUNTED_LIMIT).cloned().collect());
        let (succeeded, failed) = (listed(&self.succeeded), listed(&self.failed));
        status.uncounted_terminated_pods = Some(UncountedTerminatedPods { succeeded, failed });
        status.succeeded =
            non_zero(if is_indexed(spec) { self.completed_indexes.len() } else { self.succeeded.counted });
        status.failed = non_zero(self.failed.counted);
        status.completed_indexes = Some(self.completed_indexes.to_string()).filter(|text| !text.is_empty());
        status.failed_indexes = spec.backoff_limit_per_index.map(|_| self.failed_indexes.to_string());
    }
}
