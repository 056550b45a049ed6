//! The vocabulary between the planner and the code that acts: what can be asked for, and what can come of it.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ResourceRequirements;
use tokio::time::Instant;

use super::state::{Cause, Exit, Image, NEVER_PULL, PULL_FAILED, Problem, Reason, Run, Sandbox};
use crate::probe::ProbeKind;

pub(crate) const UNMOUNT_FAILED: &str = "FailedUnmount";

/// A change of mind. It takes effect at once, with no I/O.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Decision {
    End {
        cause: Cause,
        kill_at: Instant,
    },
    Halt {
        name: String,
        reason: Reason,
        kill_at: Instant,
    },
    /// Tell the user that a container is backing off.
    Hold {
        name: String,
        problem: Problem,
    },
}

/// Work that takes time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    /// Read the pod's sandboxes and containers from the runtime.
    Observe,
    Mount,
    RunSandbox,
    /// Bring the cgroups of the pod and its running containers to the specified resources.
    Resize,
    StopSandbox,
    /// Give up volumes and cgroups. Logs stay.
    Release,
    /// Remove all that is left of the pod.
    Purge,
    RemoveSandbox(String),
    RemoveContainer(String),
    /// Work on the container with this name.
    On(String, Action),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Fetch {
        image: String,
    },
    Create,
    /// Remove a container that was created but must not start.
    Discard,
    Start,
    PostStart,
    /// Probe until the verdict differs from `last`.
    Probe {
        kind: ProbeKind,
        last: Option<bool>,
    },
    PreStop,
    Stop {
        kill_at: Instant,
    },
    /// Learn how a run ended.
    Collect,
}

impl Step {
    /// Whether the step can be dropped half way. The others change the runtime or the disk in a way that has to be
    /// known before anything else is changed.
    pub(crate) fn is_interruptible(&self) -> bool {
        match self {
            Self::Mount => true,
            Self::On(_, action) => !matches!(action, Action::Create | Action::Discard | Action::Start),
            _ => false,
        }
    }

    /// The steps that an ending pod gives up on if they hang, with the reason of that failure. The runtime is then read
    /// to learn how far they got.
    pub(crate) fn reason_if_abandoned(&self) -> Option<&'static str> {
        match self {
            Self::RunSandbox => Some("FailedCreatePodSandBox"),
            Self::Resize => Some("ResizeError"),
            Self::On(_, Action::Create) => Some("CreateContainerError"),
            Self::On(_, Action::Start) => Some("RunContainerError"),
            _ => None,
        }
    }

    /// Whether the step's result can tell of something that is already running.
    pub(crate) fn discovers(&self) -> bool {
        matches!(self, Self::Observe | Self::RunSandbox)
    }

    /// The step's name in the trace of a pod's start.
    pub(crate) fn span_name(&self) -> Option<&'static str> {
        match self {
            Self::Mount => Some("volumes"),
            Self::RunSandbox => Some("sandbox"),
            Self::On(_, Action::Fetch { .. }) => Some("pull"),
            Self::On(_, Action::Create) => Some("create"),
            Self::On(_, Action::Start) => Some("start"),
            Self::On(_, Action::PostStart) => Some("post-start"),
            Self::On(_, Action::Probe { kind: ProbeKind::Startup, .. }) => Some("startup"),
            Self::On(_, Action::Probe { kind: ProbeKind::Readiness, .. }) => Some("readiness"),
            _ => None,
        }
    }

    /// The events that tell users of this step's failure, if it concerns them.
    pub(crate) fn failure_events(&self, problem: &Problem) -> Vec<Problem> {
        let error = |text: &str| Problem::new("Failed", format!("Error: {text}"));
        match self {
            Self::Mount | Self::RunSandbox | Self::StopSandbox | Self::Resize => vec![problem.clone()],
            Self::Release if problem.reason == UNMOUNT_FAILED => vec![problem.clone()],
            Self::On(_, Action::Stop { .. }) => vec![problem.clone()],
            Self::On(_, Action::Create | Action::Start) => vec![error(&problem.message)],
            Self::On(_, Action::Fetch { image }) => {
                let cause = match problem.reason.as_str() {
                    NEVER_PULL => problem.clone(),
                    PULL_FAILED => {
                        Problem::new("Failed", format!("Failed to pull image {image:?}: {}", problem.message))
                    }
                    _ => Problem::new("InspectFailed", &problem.message),
                };
                vec![cause, error(&problem.reason)]
            }
            _ => Vec::new(),
        }
    }

    pub(crate) fn container(&self) -> Option<&str> {
        match self {
            Self::On(name, _) => Some(name),
            _ => None,
        }
    }
}

/// What a step that succeeded has to tell.
#[derive(Debug)]
pub(crate) enum Outcome {
    Done,
    Observed(Observation),
    Sandbox(Sandbox),
    Resized {
        pod: Vec<ResourceRequirements>,
        runs: Vec<(String, ResourceRequirements)>,
    },
    Image(Image),
    Created(Box<Run>),
    Started(Timestamp),
    /// The result of a probe or a hook.
    Verdict(bool),
    Exited(Exit),
}

/// Everything that the runtime holds for a pod.
#[derive(Debug, Default)]
pub(crate) struct Observation {
    pub sandboxes: Vec<Sandbox>,
    /// Each run, under its container's name.
    pub runs: Vec<(String, Run)>,
    /// Containers whose name the spec does not have.
    pub strangers: Vec<String>,
}
