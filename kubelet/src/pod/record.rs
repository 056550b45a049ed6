//! How decisions, the results of steps and the runtime's events change a pod's state. All of it is pure.

use std::time::Duration;

use tokio::time::Instant;

use super::state::{
    BAD_CONFIG, Cause, Container, Ending, Exit, Halt, Knowledge, PULL_FAILED, Phase, Problem, Reason, Retry, Run,
    Sandbox, SandboxPhase, State,
};
use super::step::{Action, Decision, Observation, Outcome, Step};
use crate::backoff::Backoff;
use crate::probe::ProbeKind;

/// A run that lasts this long clears its container's crash back-off.
pub(super) const STABLE_RUN: Duration = Duration::from_secs(600);

impl State {
    pub(crate) fn decide(&mut self, decision: Decision) {
        match decision {
            Decision::End { cause, kill_at } => self.end(cause, kill_at),
            Decision::Halt { name, reason, kill_at } => {
                if let Some(run) = &mut self.container_mut(&name).run {
                    run.halt = Some(Halt { reason, kill_at, pre_stop_done: false });
                }
            }
            Decision::Hold { name, problem } => self.container_mut(&name).waiting = Some(problem),
        }
    }

    /// The first cause stands. A later one can only shorten the grace period.
    pub(crate) fn end(&mut self, cause: Cause, kill_at: Instant) {
        let ending = self.ending.get_or_insert(Ending { cause, kill_at });
        ending.kill_at = ending.kill_at.min(kill_at);
    }

    /// The main process of the sandbox or container `id` is gone.
    pub(crate) fn saw_exit(&mut self, id: &str) {
        if let Some(sandbox) = self.sandbox.as_mut().filter(|it| it.id == id && it.phase == SandboxPhase::Ready) {
            sandbox.phase = SandboxPhase::Lost;
        }
        if let Some(run) = self.run_by_id(id).filter(|run| !run.is_over()) {
            run.phase = Phase::Exiting;
        }
    }

    pub(crate) fn doubt(&mut self) {
        if self.knowledge == Knowledge::Current {
            self.knowledge = Knowledge::Doubtful;
        }
    }

    pub(crate) fn succeeded(&mut self, step: &Step, outcome: Outcome, now: Instant) {
        if let Step::On(name, Action::Fetch { .. }) = step {
            // Also those of an image that the spec named earlier.
            let of_fetch = |retry: &mut Retry| matches!(&retry.step, Step::On(of, Action::Fetch { .. }) if of == name);
            if self.retries.extract_if(.., of_fetch).count() > 0 {
                self.container_mut(name).waiting = None;
            }
        }
        self.retries.retain(|retry| retry.step != *step);
        match (step, outcome) {
            (Step::On(name, action), outcome) => self.acted(name, action, outcome, now),
            (_, Outcome::Observed(observation)) => self.observed(observation, now),
            (_, Outcome::Sandbox(sandbox)) => self.replace_sandbox(sandbox),
            (_, Outcome::Resized { pod, runs }) => {
                self.sized_for = pod;
                for (id, resources) in runs {
                    self.run_by_id(&id).into_iter().for_each(|run| run.resources = resources.clone());
                }
            }
            (Step::Mount, _) => self.mounted = true,
            (Step::StopSandbox, _) => self.sandbox.iter_mut().for_each(|it| it.phase = SandboxPhase::Stopped),
            (Step::Release, _) => self.released = true,
            (Step::Purge, _) => self.purged = true,
            (Step::RemoveSandbox(id), _) => self.old_sandboxes.retain(|old| old != id),
            (Step::RemoveContainer(id), _) => self.old_containers.retain(|old| old != id),
            (Step::Observe | Step::RunSandbox | Step::Resize, _) => {}
        }
    }

    pub(crate) fn failed(&mut self, step: Step, problem: Problem, now: Instant) {
        let in_runtime = problem.reason != BAD_CONFIG;
        if let Step::On(name, Action::Fetch { .. } | Action::Create | Action::Start) = &step {
            self.container_mut(name).waiting = Some(problem.clone());
        }
        // A call that failed may have done half its work, or failed because something is gone.
        match &step {
            Step::On(name, Action::Create) if in_runtime => {
                self.container_mut(name).image = None;
                self.doubt();
            }
            Step::RunSandbox | Step::Resize | Step::On(_, Action::Start | Action::Stop { .. }) => self.doubt(),
            _ => {}
        }
        let failures = self.retry(&step).map_or(1, |retry| retry.failures.saturating_add(1));
        let backoff = if problem.reason == PULL_FAILED { Backoff::PULL } else { Backoff::STEP };
        self.retries.retain(|retry| retry.step != step);
        self.retries.push(Retry { step, failures, failed: now, at: now + backoff.delay(failures), problem });
    }

    /// Something that failed steps depend on has changed. Only a registry is still given its time.
    pub(crate) fn retry_now(&mut self, now: Instant) {
        for retry in self.retries.iter_mut().filter(|retry| retry.problem.reason != PULL_FAILED) {
            retry.at = retry.at.min(now);
        }
    }

    fn acted(&mut self, name: &str, action: &Action, outcome: Outcome, now: Instant) {
        if let Outcome::Created(run) = outcome {
            return self.replace_run(name, *run);
        }
        let container = self.container_mut(name);
        match (action, outcome, &mut container.run) {
            (_, Outcome::Image(image), _) => container.image = Some(image),
            (_, Outcome::Exited(exit), _) => container.exited(exit, now),
            (Action::Discard, ..) => container.run = container.previous.take(),
            (_, Outcome::Started(at), Some(run)) => {
                (run.started_at, run.running_since) = (Some(at), Some(now));
                if run.phase == Phase::Created {
                    run.phase = Phase::Running;
                }
                container.waiting = None;
            }
            (Action::PostStart, Outcome::Verdict(true), Some(run)) => run.post_start_done = true,
            (Action::PostStart, _, Some(run)) => {
                run.fault = Some(Reason::PostStartFailed);
                container.waiting = Some(Problem::new("PostStartHookError", "PostStartHook failed"));
            }
            (Action::PreStop, _, Some(Run { halt: Some(halt), .. })) => halt.pre_stop_done = true,
            (Action::Probe { kind, .. }, Outcome::Verdict(passed), Some(run)) => match kind {
                ProbeKind::Readiness => run.readiness = Some(passed),
                ProbeKind::Startup if passed => run.startup = Some(true),
                _ => run.fault = Some(Reason::ProbeFailed(*kind)),
            },
            _ => {}
        }
    }

    fn replace_sandbox(&mut self, sandbox: Sandbox) {
        self.old_sandboxes.extend(self.sandbox.replace(sandbox).map(|old| old.id));
    }

    fn replace_run(&mut self, name: &str, run: Run) {
        let container = self.container_mut(name);
        container.crashes = match &container.run {
            Some(last) if last.image == run.image => container.crashes.saturating_add(1),
            _ => 0,
        };
        (container.image, container.waiting) = (None, None);
        let forgotten = std::mem::replace(&mut container.previous, container.run.replace(run));
        self.old_containers.extend(forgotten.map(|run| run.id).filter(|id| !id.is_empty()));
        self.retries.retain(|retry| retry.step.container() != Some(name));
    }

    /// Merges what the runtime holds. Events may have overtaken the observation, so nothing moves backwards.
    fn observed(&mut self, Observation { mut sandboxes, mut runs, strangers }: Observation, now: Instant) {
        self.knowledge = Knowledge::Current;
        if let Some(known) = self.ready_sandbox().map(|sandbox| sandbox.id.clone())
            && !sandboxes.iter().any(|seen| seen.id == known && seen.phase == SandboxPhase::Ready)
        {
            self.saw_exit(&known);
        }
        sandboxes.sort_by_key(|sandbox| sandbox.attempt);
        self.old_sandboxes.clear();
        for seen in sandboxes {
            match &self.sandbox {
                Some(known) if known.id == seen.id => {}
                Some(known) if known.attempt > seen.attempt => self.old_sandboxes.push(seen.id),
                _ => self.replace_sandbox(seen),
            }
        }

        for container in self.containers.values_mut() {
            match &container.run {
                Some(run) if runs.iter().any(|(_, seen)| seen.id == run.id) => {}
                Some(run) if run.phase == Phase::Created => container.run = container.previous.take(),
                _ => container.exited(Exit::unknown(), now),
            }
        }
        runs.sort_by_key(|(_, run)| run.attempt);
        self.old_containers = strangers;
        for (name, seen) in runs {
            self.observed_run(&name, seen, now);
        }
    }

    fn observed_run(&mut self, name: &str, seen: Run, now: Instant) {
        let container = self.container_mut(name);
        match &mut container.run {
            Some(run) if run.id == seen.id => match seen.phase {
                Phase::Exited { exit, .. } => container.exited(exit, now),
                Phase::Running if run.phase == Phase::Created => {
                    (run.phase, run.started_at, run.running_since) = (Phase::Running, seen.started_at, Some(now));
                    container.waiting = None;
                }
                _ => run.fault = run.fault.or(seen.fault),
            },
            _ if container.previous.as_ref().is_some_and(|previous| previous.id == seen.id) => {}
            Some(run) if run.attempt >= seen.attempt => self.old_containers.push(seen.id),
            _ => {
                // A run that has a successor is over, whatever the runtime says of it.
                container.exited(Exit::unknown(), now);
                self.replace_run(name, seen);
            }
        }
    }

    pub(super) fn container_mut(&mut self, name: &str) -> &mut Container {
        self.containers.entry(name.into()).or_default()
    }

    fn run_by_id(&mut self, id: &str) -> Option<&mut Run> {
        self.containers.values_mut().filter_map(|container| container.run.as_mut()).find(|run| run.id == id)
    }
}

impl Container {
    fn exited(&mut self, exit: Exit, now: Instant) {
        let Some(run) = self.run.as_mut().filter(|run| !run.is_over()) else { return };
        let stable = run.running_since.is_some_and(|since| now.duration_since(since) >= STABLE_RUN);
        if stable || run.halt.is_some_and(|halt| halt.reason == Reason::Resized) {
            self.crashes = 0;
        }
        run.phase = Phase::Exited { exit, seen: now };
    }
}
