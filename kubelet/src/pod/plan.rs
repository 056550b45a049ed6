//! A pod's whole life, as one pure function from what is wanted and what is known to what should be happening.
//!
//! ```text
//! pod        Observe → Mount ∥ RunSandbox → containers … → End → containers stop → StopSandbox → Release → Purge
//! container  Fetch → Create → Start → PostStart → Probe … → Halt → PreStop → Stop ─┐
//!              ↑                                      └──── it exits → Collect ────┤
//!              └────────────────────── restart policy and back-off ────────────────┘
//! ```
//!
//! A plan lists every step that should be under way now, whether or not it already is. The pod's task begins the
//! ones that are missing and drops the ones that are no longer listed, which is how a deletion cancels a pull.

use std::time::Duration;

use tokio::time::Instant;

use super::spec::{Member, Role, Spec, seconds};
use super::state::{
    CRASH_LOOP, Cause, Ending, Halt, Knowledge, PULL_FAILED, Phase, Problem, Reason, Run, SandboxPhase, State,
};
use super::step::{Action, Decision, Step};
use crate::duration;
use crate::probe::ProbeKind;

/// How long a failure is shown before the status says "backing off" in its place.
const FAILURE_SHOWN: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(crate) struct Plan {
    /// When there are any, the steps are void: record the decisions and plan again.
    pub decisions: Vec<Decision>,
    pub steps: Vec<Step>,
    /// When time alone will change the plan.
    pub wake: Option<Instant>,
}

pub(crate) fn plan(spec: &Spec, state: &State, now: Instant) -> Plan {
    let mut planner = Planner { spec, state, now, plan: Plan::default() };
    if state.knowledge != Knowledge::None {
        match &state.ending {
            None => planner.live(),
            Some(ending) => planner.wind_down(ending),
        }
    }
    if state.knowledge != Knowledge::Current {
        planner.plan.steps.retain(Step::is_interruptible);
        planner.want(Step::Observe);
    }
    planner.plan
}

struct Planner<'a> {
    spec: &'a Spec,
    state: &'a State,
    now: Instant,
    plan: Plan,
}

impl<'a> Planner<'a> {
    fn live(&mut self) {
        if let Some(cause) = self.cause_to_end() {
            return self.plan.decisions.push(Decision::End { cause, kill_at: self.now + self.spec.grace() });
        }
        if !self.state.mounted {
            self.want(Step::Mount);
        }
        match self.state.sandbox.as_ref().map(|sandbox| sandbox.phase) {
            None | Some(SandboxPhase::Stopped) => self.want(Step::RunSandbox),
            Some(SandboxPhase::Lost) if self.state.is_quiet() => self.want(Step::StopSandbox),
            Some(SandboxPhase::Ready) if self.state.is_resizing(self.spec) => self.want(Step::Resize),
            Some(_) => {}
        }
        for (member, run) in self.unfinished_runs() {
            self.tend(member, run);
        }
        self.launch_in_order();
        self.sweep();
    }

    fn cause_to_end(&mut self) -> Option<Cause> {
        let final_code = |member: Member<'_>| {
            let run = self.state.run(member.name()).filter(|run| !run.is_to_restart(member))?;
            Some(run.exit()?.code)
        };
        let finished = self.spec.with_role(Role::App).all(|app| final_code(app).is_some())
            || self.spec.with_role(Role::Init).any(|init| final_code(init).is_some_and(|code| code != 0));
        let deadline = self.spec.spec().active_deadline_seconds.map(|limit| self.state.accepted + seconds(limit));
        if self.state.withdrawn || self.spec.pod.metadata.deletion_timestamp.is_some() {
            Some(Cause::Deleted)
        } else if finished {
            Some(Cause::Finished)
        } else {
            deadline.filter(|deadline| self.has_come(*deadline)).map(|_| Cause::DeadlineExceeded)
        }
    }

    /// Init containers run one at a time, and a sidecar holds up what follows it until it has started.
    fn launch_in_order(&mut self) {
        let initialized = self.state.initialized(self.spec);
        for (at, member) in self.spec.initializers().enumerate().take(initialized + 1) {
            if at == initialized || member.role == Role::Sidecar {
                self.launch(member, true);
            }
        }
        if initialized == self.spec.initializers().count() {
            // Charts rely on a postStart hook holding back the containers listed after it.
            let mut may_start = true;
            for app in self.spec.with_role(Role::App) {
                may_start &= !self.launch(app, may_start);
            }
        }
        for debugger in self.spec.with_role(Role::Ephemeral) {
            self.launch(debugger, true);
        }
    }

    /// Moves a container towards running, if it should run. Returns whether it is on its way, with nothing amiss.
    fn launch(&mut self, member: Member<'_>, may_start: bool) -> bool {
        let container = self.state.container(member.name());
        match container.run.as_ref().map(|run| (run, &run.phase)) {
            None => self.create(member),
            Some((run, Phase::Created)) if may_start && self.is_fit(member, run) => self.act(member, Action::Start),
            Some((_, Phase::Created)) => {}
            Some((run, Phase::Running)) => return !run.post_start_done && run.fault.is_none(),
            Some((_, Phase::Exiting)) => return false,
            Some((run, Phase::Exited { seen, .. })) => {
                let crashed = self.state.is_in_ready_sandbox(run) && run.image == member.image();
                if !self.state.runs_again(member, run) || crashed && self.is_backing_off(member, *seen) {
                    return false;
                }
                self.create(member);
            }
        }
        container.waiting.is_none()
    }

    fn is_backing_off(&mut self, member: Member<'_>, exited: Instant) -> bool {
        let delay = self.state.crash_delay(self.spec, member.name());
        if self.has_come(exited + delay) {
            return false;
        }
        let (delay, name, pod) = (duration::display(delay), member.name(), self.spec.describe());
        let message = format!("back-off {delay} restarting failed container={name} pod={pod}");
        self.hold(member, exited, Problem::new(CRASH_LOOP, message));
        true
    }

    /// The image is fetched while the sandbox and the volumes are still being set up.
    fn create(&mut self, member: Member<'_>) {
        let image = member.image();
        if self.state.container(member.name()).image.as_ref().is_none_or(|fetched| fetched.wanted != image) {
            let fetch = Step::On(member.name().into(), Action::Fetch { image: image.into() });
            if let Some(retry) = self.state.retry(&fetch).filter(|retry| retry.problem.reason == PULL_FAILED) {
                let message = format!("Back-off pulling image {image:?}: ErrImagePull: {}", retry.problem.message);
                self.hold(member, retry.failed, Problem::new("ImagePullBackOff", message));
            }
            self.want(fetch);
        } else if self.state.mounted && self.state.ready_sandbox().is_some() {
            self.act(member, Action::Create);
        }
    }

    /// Looks after a run that exists and is not over.
    fn tend(&mut self, member: Member<'_>, run: &Run) {
        match (&run.phase, run.halt) {
            (Phase::Created, _) if self.is_fit(member, run) => {}
            (Phase::Created, _) => self.act(member, Action::Discard),
            (_, Some(halt)) => self.stop(member, run, halt),
            (Phase::Running, None) => match self.reason_to_halt(member, run) {
                Some(reason) => self.halt(member, reason),
                None if !run.post_start_done => self.act(member, Action::PostStart),
                None if !run.has_started(member) => self.probe(member, ProbeKind::Startup, None),
                None => {
                    self.probe(member, ProbeKind::Liveness, Some(true));
                    self.probe(member, ProbeKind::Readiness, run.readiness);
                }
            },
            (_, None) => self.act(member, Action::Collect),
        }
    }

    /// Whether a container that has only been created is still the one to start.
    fn is_fit(&self, member: Member<'_>, run: &Run) -> bool {
        self.state.ending.is_none() && self.state.is_in_ready_sandbox(run) && run.image == member.image()
    }

    fn reason_to_halt(&self, member: Member<'_>, run: &Run) -> Option<Reason> {
        if self.state.ending.is_some() {
            Some(Reason::PodEnding)
        } else if !self.state.is_in_ready_sandbox(run) {
            Some(Reason::SandboxLost)
        } else if run.image != member.image() {
            Some(Reason::ImageChanged)
        } else if member.resize_needs_restart(&run.resources) {
            Some(Reason::Resized)
        } else {
            run.fault
        }
    }

    fn halt(&mut self, member: Member<'_>, reason: Reason) {
        let of_probe = match reason {
            Reason::ProbeFailed(kind) => member.probe(kind).and_then(|probe| probe.termination_grace_period_seconds),
            _ => None,
        };
        let own = self.now + of_probe.map_or(self.spec.grace(), seconds);
        let kill_at = self.state.ending.as_ref().map_or(own, |ending| ending.kill_at);
        self.plan.decisions.push(Decision::Halt { name: member.name().into(), reason, kill_at });
    }

    /// The hook and the wait for other containers both count against the grace period.
    fn stop(&mut self, member: Member<'_>, run: &Run, halt: Halt) {
        let kill_at = self.state.ending.as_ref().map_or(halt.kill_at, |ending| ending.kill_at.min(halt.kill_at));
        if run.has_started(member) {
            self.probe(member, ProbeKind::Readiness, run.readiness);
        }
        let hook_pending = member.has_pre_stop() && !halt.pre_stop_done;
        let patient = run.phase == Phase::Running && (hook_pending || self.must_outlive_others(member));
        if !patient || self.has_come(kill_at) {
            self.act(member, Action::Stop { kill_at });
        } else if hook_pending {
            self.act(member, Action::PreStop);
        }
    }

    /// When a pod ends, its sidecars stop last, and in reverse order.
    fn must_outlive_others(&self, member: Member<'_>) -> bool {
        let mut later = self.spec.members().rev().take_while(|other| other.name() != member.name());
        let is_alive = |other: Member<'_>| self.state.run(other.name()).is_some_and(|run| !run.is_over());
        member.role == Role::Sidecar
            && self.state.ending.is_some()
            && later.any(|other| other.role != Role::Ephemeral && is_alive(other))
    }

    fn wind_down(&mut self, ending: &Ending) {
        for (member, run) in self.unfinished_runs() {
            self.tend(member, run);
        }
        if !self.state.is_quiet() {
            // After a restart of the kubelet, this is what keeps a slow pod's token fresh.
            if !self.state.mounted && self.now < ending.kill_at && !self.state.withdrawn {
                self.want(Step::Mount);
            }
        } else if self.state.sandbox.as_ref().is_some_and(|sandbox| sandbox.phase != SandboxPhase::Stopped) {
            self.want(Step::StopSandbox);
        } else if !self.state.released {
            self.want(Step::Release);
        } else if self.state.is_to_purge() && !self.state.purged {
            self.want(Step::Purge);
        }
    }

    /// The runtime keeps each container's last two runs, for their logs, and the sandboxes that those ran in.
    fn sweep(&mut self) {
        for id in &self.state.old_containers {
            self.want(Step::RemoveContainer(id.clone()));
        }
        for id in &self.state.old_sandboxes {
            if self.state.runs().all(|run| run.sandbox != *id) {
                self.want(Step::RemoveSandbox(id.clone()));
            }
        }
    }

    fn unfinished_runs(&self) -> impl Iterator<Item = (Member<'a>, &'a Run)> + use<'a> {
        let state = self.state;
        let runs = self.spec.members().filter_map(move |member| Some((member, state.run(member.name())?)));
        runs.filter(|(_, run)| !run.is_over())
    }

    fn probe(&mut self, member: Member<'_>, kind: ProbeKind, last: Option<bool>) {
        if member.probe(kind).is_some() {
            self.act(member, Action::Probe { kind, last });
        }
    }

    fn hold(&mut self, member: Member<'_>, failed: Instant, problem: Problem) {
        let told = self.state.container(member.name()).waiting.as_ref() == Some(&problem);
        if !told && self.has_come(failed + FAILURE_SHOWN) {
            self.plan.decisions.push(Decision::Hold { name: member.name().into(), problem });
        }
    }

    fn act(&mut self, member: Member<'_>, action: Action) {
        self.want(Step::On(member.name().into(), action));
    }

    /// Lists a step, unless it failed too recently.
    fn want(&mut self, step: Step) {
        if self.state.retry(&step).is_none_or(|retry| self.has_come(retry.at)) {
            self.plan.steps.push(step);
        }
    }

    /// Whether `moment` has come. If not, the pod is planned again when it does.
    fn has_come(&mut self, moment: Instant) -> bool {
        if moment > self.now {
            self.plan.wake = Some(self.plan.wake.map_or(moment, |wake| wake.min(moment)));
        }
        moment <= self.now
    }
}
