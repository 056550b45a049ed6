//! Which pods a running Job starts and stops.

use std::collections::HashSet;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{EnvVar, EnvVarSource, ObjectFieldSelector, Pod};

use super::failures::{self, COUNTED, Consequence, IGNORED};
use super::{FINALIZER, INDEX, Run, index, is_indexed};
use crate::observe::Object;
use crate::plan::{Pass, Plan};
use crate::pods;
use crate::values::{count, length, set};
use crate::workloads::BURST;

const INDEX_VARIABLE: &str = "JOB_COMPLETION_INDEX";

impl Run<'_> {
    pub(super) fn staff(&self, pass: &Pass, plan: &mut Plan) {
        let wanted = self.wanted();
        let surplus = self.surplus(wanted);
        if !surplus.is_empty() {
            return self.dismiss(&surplus, plan);
        }
        let stopping = if failures::awaits_stopping(self.spec) { self.terminating.as_slice() } else { &[] };
        let vacancies = wanted.saturating_sub(self.active.len() + stopping.len()).min(BURST);
        let mut is_due = |time: Option<Timestamp>| match time {
            Some(time) if time > pass.now => {
                plan.revisit(time);
                false
            }
            _ => true,
        };
        if vacancies == 0 || !is_due(self.retry_time()) {
            return;
        }
        let new_pods: Vec<_> = if is_indexed(self.spec) {
            let busy: HashSet<_> = self.active.iter().chain(stopping).filter_map(|pod| index(pod, self.spec)).collect();
            let open = self.ledger.completed_indexes.gaps(self.spec.completions.unwrap_or(0));
            let open = open.filter(|index| !self.ledger.is_decided(*index) && !busy.contains(index));
            let retry_time = |index: &i32| {
                self.ledger.awaiting_retry.get(index).map(|pod| failures::retry_time(pod, failures::attempt(pod) + 1))
            };
            open.filter(|index| is_due(retry_time(index)))
                .take(vacancies)
                .map(|it| self.indexed_pod(pass, it))
                .collect()
        } else {
            (0..vacancies).map(|_| self.pod(pass, format!("{}-", self.job.name()))).collect()
        };
        plan.extend(new_pods.iter().map(|pod| pods::create(self.job, pod)));
    }

    fn wanted(&self) -> usize {
        let (parallelism, successes) = (length(self.spec.parallelism.unwrap_or(1)), self.ledger.successes(self.spec));
        match self.spec.completions {
            _ if self.is_suspended() => 0,
            Some(completions) => length(completions - successes).min(parallelism),
            // In a work queue, one success means that the queue is empty.
            None if successes > 0 => self.active.len(),
            None => parallelism,
        }
    }

    /// The active pods that have no index of their own to work on, and the least useful of any beyond `wanted`.
    fn surplus(&self, wanted: usize) -> Vec<&Pod> {
        let mut ranked = self.active.clone();
        ranked.sort_by_cached_key(|pod| std::cmp::Reverse(pods::expendability(pod, 0)));
        let mut taken = HashSet::new();
        let (mut useful, mut surplus): (Vec<_>, Vec<_>) = ranked.into_iter().partition(|pod| {
            !is_indexed(self.spec)
                || index(pod, self.spec).is_some_and(|it| !self.ledger.is_decided(it) && taken.insert(it))
        });
        surplus.extend(useful.drain(wanted.min(useful.len())..));
        surplus
    }

    /// When the failures since the last success allow another pod. A limit on each index has its own pauses.
    fn retry_time(&self) -> Option<Timestamp> {
        let successes = self.pods.iter().filter(|pod| pods::phase(pod) == "Succeeded");
        let last_success = successes.map(|pod| failures::finish_time(pod)).max();
        let was_dismissed = |pod: &Pod| pod.is_deleting() && !pod.has_finalizer(FINALIZER);
        let failed = self.pods.iter().filter(|pod| failures::has_failed(pod, self.spec) && !was_dismissed(pod));
        let streak = failed.filter(|pod| Some(failures::finish_time(pod)) > last_success);
        let last = streak.clone().max_by_key(|pod| failures::finish_time(pod))?;
        self.spec.backoff_limit_per_index.is_none().then(|| failures::retry_time(last, count(streak)))
    }

    fn pod(&self, pass: &Pass, prefix: String) -> Pod {
        let mut pod = pods::from_template(pass, self.job, &self.spec.template, prefix);
        if !pod.has_finalizer(FINALIZER) {
            pod.metadata.finalizers.get_or_insert_default().push(FINALIZER.into());
        }
        pod
    }

    fn indexed_pod(&self, pass: &Pass, index: i32) -> Pod {
        // A long name gives way, so that the index always shows.
        let suffix = format!("-{index}-");
        let mut pod = self.pod(pass, self.job.name().chars().take(58 - suffix.len()).chain(suffix.chars()).collect());
        set(&mut pod.metadata.labels, INDEX, index);
        set(&mut pod.metadata.annotations, INDEX, index);
        if self.spec.backoff_limit_per_index.is_some() {
            let (counted, ignored) = self.ledger.awaiting_retry.get(&index).map_or((0, 0), |last| {
                let is_ignored = failures::consequence(last, self.spec) == Consequence::Ignore;
                (
                    failures::noted(last, COUNTED) + i32::from(!is_ignored),
                    failures::noted(last, IGNORED) + i32::from(is_ignored),
                )
            });
            set(&mut pod.metadata.annotations, COUNTED, counted);
            if ignored > 0 {
                set(&mut pod.metadata.annotations, IGNORED, ignored);
            }
        }

        let spec = pod.spec.get_or_insert_default();
        spec.hostname = Some(format!("{}-{index}", self.job.name()));
        let field = ObjectFieldSelector { field_path: format!("metadata.labels['{INDEX}']"), api_version: None };
        let value_from = Some(EnvVarSource { field_ref: Some(field), ..Default::default() });
        for container in spec.containers.iter_mut().chain(spec.init_containers.iter_mut().flatten()) {
            let env = container.env.get_or_insert_default();
            if env.iter().all(|variable| variable.name != INDEX_VARIABLE) {
                env.push(EnvVar { name: INDEX_VARIABLE.into(), value: None, value_from: value_from.clone() });
            }
        }
        pod
    }
}
