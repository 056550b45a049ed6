//! Whole lives of pods, played through the planner against an imaginary runtime and a clock that the test moves.

mod endings;
mod restarts;
mod starts;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerStatus, Pod, PodStatus};
use serde_json::Value;
use tokio::time::Instant;

use super::example::spec;
use super::plan::plan;
use super::recall::container_statuses;
use super::spec::Spec;
use super::state::{Exit, Image, Phase, Problem, Run, Sandbox, SandboxPhase, State};
use super::status::{self, Surroundings};
use super::step::{Action, Observation, Outcome, Step};
use crate::backoff::Backoff;

struct World {
    spec: Spec,
    state: State,
    now: Instant,
    wall: Timestamp,
    /// What the runtime holds.
    sandboxes: Vec<Sandbox>,
    runs: BTreeMap<String, (String, Run)>,
    /// Steps that do not finish, and steps that fail with a reason, by their label.
    stalled: Vec<&'static str>,
    failing: Vec<(&'static str, &'static str)>,
    /// The labels of the steps that have finished.
    done: Vec<String>,
    /// The steps that are under way.
    pending: Vec<Step>,
    status: PodStatus,
}

/// Such as `RunSandbox`, `Start main` or `Readiness main`.
fn label(step: &Step) -> String {
    let word = |text: String| text.split([' ', '(']).next().unwrap().to_owned();
    match step {
        Step::On(name, Action::Probe { kind, .. }) => format!("{kind:?} {name}"),
        Step::On(name, action) => format!("{} {name}", word(format!("{action:?}"))),
        _ => word(format!("{step:?}")),
    }
}

impl World {
    fn new(fields: Value) -> Self {
        let (spec, now) = (spec(fields), Instant::now());
        Self {
            state: State::new(&spec, now, Backoff::CRASH),
            spec,
            now,
            wall: Timestamp::from_second(1_000_000).unwrap(),
            sandboxes: Vec::new(),
            runs: BTreeMap::new(),
            stalled: Vec::new(),
            failing: Vec::new(),
            done: Vec::new(),
            pending: Vec::new(),
            status: PodStatus::default(),
        }
    }

    fn started(fields: Value) -> Self {
        let mut world = Self::new(fields);
        world.settle();
        world
    }

    /// Finishes steps until only stalled ones and probes are left. Returns when the planner wants to be woken.
    fn settle(&mut self) -> Option<Instant> {
        for _ in 0..1000 {
            let plan = plan(&self.spec, &self.state, self.now);
            if !plan.decisions.is_empty() {
                plan.decisions.into_iter().for_each(|decision| self.state.decide(decision));
                continue;
            }
            let waits = |step: &Step| {
                matches!(step, Step::On(_, Action::Probe { .. })) || self.stalled.contains(&&*label(step))
            };
            let Some(step) = plan.steps.iter().find(|step| !waits(step)).cloned() else {
                self.pending = plan.steps;
                self.publish();
                return plan.wake;
            };
            self.done.push(label(&step));
            match self.failing.iter().find(|(failing, _)| *failing == label(&step)) {
                Some((_, reason)) => self.state.failed(step, Problem::new(reason, "as the test asked"), self.now),
                None => {
                    let outcome = self.perform(&step);
                    self.state.succeeded(&step, outcome, self.now);
                }
            }
        }
        panic!("the planner never came to rest: {:?}", self.done);
    }

    fn publish(&mut self) {
        let conditions = self.status.conditions.clone().unwrap_or_default();
        let around = Surroundings {
            runtime_name: "test",
            node_ips: &[],
            recursive_read_only: false,
            start_time: self.wall,
            resize_pending: None,
            conditions: &conditions,
        };
        self.status = status::merge(&self.status, &status::status(&self.spec, &self.state, around), self.wall);
    }

    fn perform(&mut self, step: &Step) -> Outcome {
        match step {
            Step::Observe => {
                let runs = self.runs.values().cloned().collect();
                return Outcome::Observed(Observation {
                    sandboxes: self.sandboxes.clone(),
                    runs,
                    strangers: Vec::new(),
                });
            }
            Step::RunSandbox => return Outcome::Sandbox(self.add_sandbox(SandboxPhase::Ready)),
            Step::Resize => {
                let runs = self
                    .spec
                    .members()
                    .filter_map(|it| Some((self.state.run(it.name())?.id.clone(), it.resources().clone())));
                return Outcome::Resized { pod: self.spec.sizes().cloned().collect(), runs: runs.collect() };
            }
            Step::StopSandbox => self.sandboxes.iter_mut().for_each(|sandbox| sandbox.phase = SandboxPhase::Lost),
            Step::RemoveSandbox(id) => self.sandboxes.retain(|sandbox| sandbox.id != *id),
            Step::RemoveContainer(id) => drop(self.runs.remove(id)),
            Step::Purge => (self.sandboxes, self.runs) = Default::default(),
            Step::On(name, action) => return self.act(name, action),
            Step::Mount | Step::Release => {}
        }
        Outcome::Done
    }

    fn act(&mut self, name: &str, action: &Action) -> Outcome {
        let id = self.state.run(name).map(|run| run.id.clone()).unwrap_or_default();
        match action {
            Action::Fetch { image } => Outcome::Image(Image { wanted: image.clone(), ..Image::default() }),
            Action::Create => {
                let (sandbox, attempt) =
                    (self.state.ready_sandbox().unwrap().id.clone(), self.state.container(name).next_attempt());
                let run = Run::created(format!("{name}-{attempt}"), sandbox, attempt, self.spec.member(name).unwrap());
                assert!(self.runs.insert(run.id.clone(), (name.into(), run.clone())).is_none(), "{} exists", run.id);
                Outcome::Created(Box::new(run))
            }
            Action::Discard => self.perform(&Step::RemoveContainer(id)),
            Action::Start => {
                let run = &mut self.runs.get_mut(&id).unwrap().1;
                (run.phase, run.started_at, run.post_start_done) = (Phase::Running, Some(self.wall), true);
                Outcome::Started(self.wall)
            }
            Action::Stop { .. } => Outcome::Exited(self.end_run(&id, 143)),
            Action::Collect => Outcome::Exited(self.runs[&id].1.exit().unwrap().clone()),
            Action::PostStart | Action::PreStop | Action::Probe { .. } => Outcome::Verdict(true),
        }
    }

    fn add_sandbox(&mut self, phase: SandboxPhase) -> Sandbox {
        let attempt = self.state.sandbox.as_ref().map_or(0, |last| last.attempt + 1);
        let ips = vec!["10.244.0.2".parse().unwrap()];
        let sandbox = Sandbox { id: format!("sandbox-{attempt}"), attempt, phase, created_at: self.wall, ips };
        self.sandboxes.push(sandbox.clone());
        sandbox
    }

    fn end_run(&mut self, id: &str, code: i32) -> Exit {
        let run = &mut self.runs.get_mut(id).unwrap().1;
        let exit = Exit { code, started_at: run.started_at, finished_at: Some(self.wall), ..Exit::default() };
        run.phase = Phase::Exited { exit: exit.clone(), seen: self.now };
        exit
    }

    fn exit(&mut self, name: &str, code: i32) {
        let id = self.state.run(name).unwrap().id.clone();
        self.end_run(&id, code);
        self.state.saw_exit(&id);
        self.settle();
    }

    /// Ends the probe or hook with this label.
    fn verdict(&mut self, of: &str, passed: bool) {
        let step = self.pending.iter().find(|step| label(step) == of).cloned();
        let step = step.unwrap_or_else(|| panic!("{of} is not among {:?}", self.under_way()));
        self.state.succeeded(&step, Outcome::Verdict(passed), self.now);
        self.settle();
    }

    fn unstall(&mut self) {
        (self.stalled, self.failing) = Default::default();
        self.settle();
    }

    /// Lets time pass, planning only at the moments for which the planner asked.
    fn wait(&mut self, seconds: u64) {
        let until = self.now + Duration::from_secs(seconds);
        while let Some(wake) = self.settle().filter(|wake| *wake <= until) {
            self.now = wake;
        }
        self.now = until;
        self.wall += Duration::from_secs(seconds);
    }

    fn edit(&mut self, change: impl FnOnce(&mut Pod)) {
        let mut pod = Pod::clone(&self.spec.pod);
        change(&mut pod);
        self.spec = Spec::new(Arc::new(pod));
        self.settle();
    }

    fn delete(&mut self) {
        let at = status::time(self.wall);
        self.edit(|pod| pod.metadata.deletion_timestamp = Some(at));
    }

    fn lose_sandbox(&mut self) {
        let sandbox = self.sandboxes.last_mut().unwrap();
        sandbox.phase = SandboxPhase::Lost;
        self.state.saw_exit(&sandbox.id);
    }

    /// Forgets everything but what the runtime and the API hold.
    fn restart_kubelet(&mut self) {
        self.state = State::new(&self.spec, self.now, Backoff::CRASH);
        let observed = self.perform(&Step::Observe);
        self.state.succeeded(&Step::Observe, observed, self.now);
        self.state.recall(&self.spec, &self.status, self.now);
        self.done.clear();
        self.settle();
    }

    fn under_way(&self) -> Vec<String> {
        self.pending.iter().map(label).collect()
    }

    /// The containers on which this action has finished, in order.
    fn did(&self, action: &str) -> Vec<&str> {
        self.done.iter().filter_map(|label| label.strip_prefix(action)?.strip_prefix(' ')).collect()
    }

    fn phase(&self) -> &str {
        self.status.phase.as_deref().unwrap()
    }

    fn is_ready(&self) -> bool {
        status::is_ready(&self.status)
    }

    fn container(&self, name: &str) -> &ContainerStatus {
        container_statuses(&self.status).find(|status| status.name == name).unwrap()
    }

    /// `running`, `exit CODE`, or the reason for waiting.
    fn shows(&self, name: &str) -> String {
        let state = self.container(name).state.clone().unwrap();
        let ended = state.terminated.map(|ended| format!("exit {}", ended.exit_code));
        ended.or(state.waiting.and_then(|waiting| waiting.reason)).unwrap_or("running".into())
    }

    /// How long the container that is being stopped has left.
    fn grace_left(&self, name: &str) -> Option<u64> {
        self.pending.iter().find_map(|step| match step {
            Step::On(of, Action::Stop { kill_at }) if of == name => Some(kill_at.duration_since(self.now).as_secs()),
            _ => None,
        })
    }
}
