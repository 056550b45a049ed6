//! What the kubelet knows about one pod on this node.
//!
//! Deadlines are monotonic instants. Wall-clock timestamps are only ever reported, so a stepped clock changes no
//! decision.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ResourceRequirements;
use tokio::time::Instant;

use super::spec::{Member, RestartPolicy, Role, Spec};
use super::step::Step;
use crate::backoff::Backoff;
use crate::probe::ProbeKind;

/// The reasons for waiting that are acted on as well as shown.
pub(super) const PULL_FAILED: &str = "ErrImagePull";
pub(super) const NEVER_PULL: &str = "ErrImageNeverPull";
pub(super) const BAD_CONFIG: &str = "CreateContainerConfigError";
pub(super) const CRASH_LOOP: &str = "CrashLoopBackOff";
/// The reason in the status of a pod that a shutdown of the machine has ended.
pub(super) const SHUT_DOWN: &str = "Terminated";

#[derive(Clone, Debug)]
pub(crate) struct State {
    /// When the node took the pod on; the active deadline counts from here.
    pub accepted: Instant,
    /// The node's crash back-off, which the pod's annotations may override.
    pub crash_backoff: Backoff,
    pub knowledge: Knowledge,
    pub mounted: bool,
    /// The newest sandbox.
    pub sandbox: Option<Sandbox>,
    pub containers: BTreeMap<String, Container>,
    /// The container resources for which the pod's cgroup is sized.
    pub sized_for: Vec<ResourceRequirements>,
    /// Earlier sandboxes and containers that the runtime still has.
    pub old_sandboxes: Vec<String>,
    pub old_containers: Vec<String>,
    /// Steps whose last try failed.
    pub retries: Vec<Retry>,
    pub ending: Option<Ending>,
    /// The pod is gone from its source, so nobody can ask for its logs any more.
    pub withdrawn: bool,
    /// The pod has finished, and its logs have to make room.
    pub reclaimed: bool,
    pub released: bool,
    pub purged: bool,
}

/// How well this state is known to match the runtime.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Knowledge {
    None,
    /// An event may have been missed, or a call failed half way.
    Doubtful,
    Current,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Sandbox {
    pub id: String,
    pub attempt: u32,
    pub phase: SandboxPhase,
    pub created_at: Timestamp,
    pub ips: Vec<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SandboxPhase {
    Ready,
    /// Dead, but it may still hold an address.
    Lost,
    Stopped,
}

/// One name in the pod's spec, through all its runs.
#[derive(Clone, Debug, Default)]
pub(crate) struct Container {
    pub run: Option<Run>,
    pub previous: Option<Run>,
    /// The image for the next run.
    pub image: Option<Image>,
    /// Why the next run has not begun.
    pub waiting: Option<Problem>,
    /// Runs in a row that ended early, not counting the current one.
    pub crashes: u32,
}

/// One container in the runtime.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Run {
    pub id: String,
    pub sandbox: String,
    pub attempt: u32,
    /// The image as the spec named it when this run was created.
    pub image: String,
    /// The image's name and digest, as the runtime reports them.
    pub image_name: String,
    pub image_id: String,
    pub resources: ResourceRequirements,
    pub phase: Phase,
    pub started_at: Option<Timestamp>,
    pub running_since: Option<Instant>,
    pub post_start_done: bool,
    /// Each probe's last verdict. `None` until it gives one.
    pub startup: Option<bool>,
    pub readiness: Option<bool>,
    pub fault: Option<Reason>,
    pub halt: Option<Halt>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Phase {
    Created,
    Running,
    /// The process is gone, and the runtime is still collecting its logs and its result.
    Exiting,
    Exited {
        exit: Exit,
        seen: Instant,
    },
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Exit {
    pub code: i32,
    pub reason: String,
    pub message: String,
    pub started_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Image {
    /// As the spec names it.
    pub wanted: String,
    pub id: String,
    pub name: String,
    pub digest: String,
    pub uid: Option<i64>,
    pub username: String,
}

/// A reason and a message, as statuses and events carry them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Problem {
    pub reason: String,
    pub message: String,
}

/// The decision to stop one run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Halt {
    pub reason: Reason,
    pub kill_at: Instant,
    pub pre_stop_done: bool,
}

/// Why a run is stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    PodEnding,
    SandboxLost,
    ImageChanged,
    Resized,
    ProbeFailed(ProbeKind),
    PostStartFailed,
    /// The runtime has lost track of it.
    StateUnknown,
}

/// The decision to stop the whole pod, which is never taken back.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Ending {
    pub cause: Cause,
    pub kill_at: Instant,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    /// No container is left to run.
    Finished,
    Deleted,
    DeadlineExceeded,
    /// The node refused the pod, and nothing of it ran.
    Rejected(Problem),
    /// The node needs the pod's resources back.
    Evicted(Problem),
    /// The machine is shutting down.
    Shutdown,
}

#[derive(Clone, Debug)]
pub(crate) struct Retry {
    pub step: Step,
    pub failures: u32,
    pub failed: Instant,
    pub at: Instant,
    pub problem: Problem,
}

impl Problem {
    pub(crate) fn new(reason: &str, message: impl ToString) -> Self {
        Self { reason: reason.into(), message: message.to_string() }
    }
}

impl Exit {
    /// Stands in for the result of a container that the runtime no longer has.
    pub(crate) fn unknown() -> Self {
        Self {
            code: 137,
            reason: "ContainerStatusUnknown".into(),
            message: "The container could not be located when the pod was terminated".into(),
            ..Self::default()
        }
    }
}

impl Run {
    pub(crate) fn created(id: String, sandbox: String, attempt: u32, member: Member<'_>) -> Self {
        Self {
            id,
            sandbox,
            attempt,
            image: member.image().into(),
            image_name: member.image().into(),
            image_id: String::new(),
            resources: member.resources().clone(),
            phase: Phase::Created,
            started_at: None,
            running_since: None,
            post_start_done: !member.has_post_start(),
            startup: None,
            readiness: None,
            fault: None,
            halt: None,
        }
    }

    pub(crate) fn exit(&self) -> Option<&Exit> {
        match &self.phase {
            Phase::Exited { exit, .. } => Some(exit),
            _ => None,
        }
    }

    pub(crate) fn is_over(&self) -> bool {
        self.exit().is_some()
    }

    pub(crate) fn has_started(&self, member: Member<'_>) -> bool {
        let probed = member.probe(ProbeKind::Startup).is_none() || self.startup == Some(true);
        self.phase == Phase::Running && self.post_start_done && probed
    }

    pub(crate) fn is_ready(&self, member: Member<'_>) -> bool {
        self.has_started(member) && (member.probe(ProbeKind::Readiness).is_none() || self.readiness == Some(true))
    }

    /// Whether this run is over and another should follow it.
    pub(crate) fn is_to_restart(&self, member: Member<'_>) -> bool {
        let Some(exit) = self.exit() else { return false };
        match self.halt.map(|halt| halt.reason) {
            None | Some(Reason::PodEnding) => member.restarts_after(exit.code),
            Some(Reason::ImageChanged | Reason::Resized) => true,
            // It did not finish its work, whatever code it chose to exit with.
            Some(_) => member.policy != RestartPolicy::Never || member.restarts_after(exit.code),
        }
    }
}

impl Container {
    pub(crate) fn next_attempt(&self) -> u32 {
        self.run.as_ref().map_or(0, |run| run.attempt.saturating_add(1))
    }
}

impl State {
    pub(crate) fn new(spec: &Spec, accepted: Instant, crash_backoff: Backoff) -> Self {
        Self {
            accepted,
            crash_backoff,
            knowledge: Knowledge::None,
            mounted: false,
            sandbox: None,
            containers: BTreeMap::new(),
            sized_for: spec.sizes().cloned().collect(),
            old_sandboxes: Vec::new(),
            old_containers: Vec::new(),
            retries: Vec::new(),
            ending: None,
            withdrawn: false,
            reclaimed: false,
            released: false,
            purged: false,
        }
    }

    pub(crate) fn container(&self, name: &str) -> &Container {
        static NEW: Container = Container { run: None, previous: None, image: None, waiting: None, crashes: 0 };
        self.containers.get(name).unwrap_or(&NEW)
    }

    pub(crate) fn run(&self, name: &str) -> Option<&Run> {
        self.container(name).run.as_ref()
    }

    /// The current and previous runs of every container.
    pub(crate) fn runs(&self) -> impl Iterator<Item = &Run> {
        self.containers.values().flat_map(|container| container.run.iter().chain(&container.previous))
    }

    pub(crate) fn ready_sandbox(&self) -> Option<&Sandbox> {
        self.sandbox.as_ref().filter(|sandbox| sandbox.phase == SandboxPhase::Ready)
    }

    pub(crate) fn is_in_ready_sandbox(&self, run: &Run) -> bool {
        self.ready_sandbox().is_some_and(|sandbox| sandbox.id == run.sandbox)
    }

    /// Whether no container is running or about to.
    pub(crate) fn is_quiet(&self) -> bool {
        self.runs().all(Run::is_over)
    }

    /// The sandbox and the containers whose exit would be news.
    pub(crate) fn live_ids(&self) -> impl Iterator<Item = &String> {
        let runs = self.runs().filter(|run| !run.is_over()).map(|run| &run.id);
        self.ready_sandbox().map(|sandbox| &sandbox.id).into_iter().chain(runs)
    }

    /// Whether `run` is over and another is to follow. Init containers run again for each new sandbox.
    pub(crate) fn runs_again(&self, member: Member<'_>, run: &Run) -> bool {
        let is_outdated = member.role == Role::Init && run.is_over() && !self.is_in_ready_sandbox(run);
        self.ending.is_none() && (run.is_to_restart(member) || is_outdated)
    }

    /// Whether the runtime and the disk should hold nothing of the pod. An evicted pod's logs go with it, as their
    /// size may be the reason.
    pub(crate) fn is_to_purge(&self) -> bool {
        self.withdrawn
            || self.reclaimed
            || self.ending.as_ref().is_some_and(|ending| matches!(ending.cause, Cause::Evicted(_)))
    }

    pub(crate) fn retry(&self, step: &Step) -> Option<&Retry> {
        self.retries.iter().find(|retry| retry.step == *step)
    }

    /// How many of the init containers and sidecars have done their part in the present sandbox.
    pub(crate) fn initialized(&self, spec: &Spec) -> usize {
        let here = |member: Member<'_>| self.run(member.name()).filter(|run| self.is_in_ready_sandbox(run));
        // A container is only created once all before it have passed, so it vouches for them.
        let ordered = spec.members().filter(|member| member.role != Role::Ephemeral);
        let vouched = ordered.enumerate().filter(|(_, member)| here(*member).is_some()).last().map_or(0, |(at, _)| at);
        let passed = |member: Member<'_>| {
            here(member).is_some_and(|run| match member.role {
                Role::Sidecar => run.has_started(member),
                _ => run.exit().is_some_and(|exit| exit.code == 0) && !run.is_to_restart(member),
            })
        };
        spec.initializers().enumerate().take_while(|(at, member)| *at < vouched || passed(*member)).count()
    }

    /// The back-off that follows the current run of a container.
    pub(crate) fn crash_delay(&self, spec: &Spec, name: &str) -> Duration {
        spec.tuning.crash_backoff(self.crash_backoff).delay(self.container(name).crashes)
    }

    pub(crate) fn is_resizing(&self, spec: &Spec) -> bool {
        let differs = |member: Member<'_>| {
            self.run(member.name()).is_some_and(|run| {
                run.phase == Phase::Running && run.halt.is_none() && run.resources != *member.resources()
            })
        };
        !spec.sizes().eq(&self.sized_for) || spec.members().any(differs)
    }
}
