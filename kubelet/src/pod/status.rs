//! A pod's status, as a pure function of its spec and its state.

use std::net::IpAddr;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{
    ContainerState, ContainerStateRunning, ContainerStateTerminated, ContainerStateWaiting, ContainerStatus, HostIP,
    PodCondition, PodIP, PodStatus, VolumeMountStatus,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use keelson_conventions::QosClass;

use super::spec::{Member, Role, Spec};
use super::state::{Cause, Exit, Phase, Problem, Run, SHUT_DOWN, State};
use super::step::Step;

/// The conditions that the kubelet removes when it no longer reports them. All others are left as they are.
const TRANSIENT_CONDITIONS: [&str; 2] = [RESIZE_PENDING, "PodResizeInProgress"];
pub(crate) const RESIZE_PENDING: &str = "PodResizePending";

/// What a status says beyond the pod itself.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Surroundings<'a> {
    pub runtime_name: &'a str,
    pub node_ips: &'a [IpAddr],
    pub recursive_read_only: bool,
    pub start_time: Timestamp,
    /// Why the node has not granted the resources that the pod now asks for.
    pub resize_pending: Option<&'a Problem>,
    /// The conditions in the API, among which are the readiness gates.
    pub conditions: &'a [PodCondition],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum PodPhase {
    Pending,
    Running,
    Succeeded,
    Failed,
}

/// The part of a pod's status that the kubelet owns, without transition times: [`timed`] adds those.
pub(crate) fn status(spec: &Spec, state: &State, around: Surroundings<'_>) -> PodStatus {
    let phase = phase(spec, state);
    let verdict = state.ending.as_ref().and_then(|ending| verdict(&ending.cause));
    let summary = PodStatus {
        phase: Some(format!("{phase:?}")),
        reason: verdict.as_ref().map(|verdict| verdict.reason.clone()),
        message: verdict.map(|verdict| verdict.message),
        qos_class: Some(QosClass::of(spec.spec()).to_string()),
        start_time: Some(time(around.start_time)),
        observed_generation: spec.pod.metadata.generation,
        ..PodStatus::default()
    };
    if state.ending.as_ref().is_some_and(|ending| matches!(ending.cause, Cause::Rejected(_))) {
        return summary;
    }
    let report = Report { spec, state, around, phase };
    let statuses = |roles: &[Role]| {
        let members = spec.members().filter(|member| roles.contains(&member.role));
        non_empty(members.map(|member| report.container(member)).collect())
    };
    let pod_ips = if report.shows_sandbox() { pod_ips(spec, state, around.node_ips) } else { Vec::new() };
    PodStatus {
        conditions: Some(report.conditions()),
        init_container_statuses: statuses(&[Role::Init, Role::Sidecar]),
        container_statuses: statuses(&[Role::App]),
        ephemeral_container_statuses: statuses(&[Role::Ephemeral]),
        host_ip: around.node_ips.first().map(IpAddr::to_string),
        host_ips: non_empty(around.node_ips.iter().map(|ip| HostIP { ip: ip.to_string() }).collect()),
        pod_ip: pod_ips.first().map(IpAddr::to_string),
        pod_ips: non_empty(pod_ips.iter().map(|ip| PodIP { ip: ip.to_string() }).collect()),
        ..summary
    }
}

/// The pod's addresses: at most one of each family, the node's first family first.
pub(crate) fn pod_ips(spec: &Spec, state: &State, node_ips: &[IpAddr]) -> Vec<IpAddr> {
    if spec.host_network() {
        return node_ips.to_vec();
    }
    let assigned = state.sandbox.as_ref().map(|sandbox| sandbox.ips.as_slice()).unwrap_or_default();
    let ipv6_first = node_ips.first().is_some_and(IpAddr::is_ipv6);
    let of_family = |ipv6: bool| assigned.iter().copied().find(|ip| ip.is_ipv6() == ipv6);
    [ipv6_first, !ipv6_first].into_iter().filter_map(of_family).collect()
}

/// Gives each condition the time of its last change, which is `now` if it differs from the earlier status.
pub(crate) fn timed(mut ours: PodStatus, earlier: &PodStatus, now: Timestamp) -> PodStatus {
    for condition in ours.conditions.iter_mut().flatten() {
        let before = find(earlier.conditions.as_deref().unwrap_or_default(), &condition.type_);
        let since = before.filter(|before| before.status == condition.status);
        condition.last_transition_time = since.and_then(|it| it.last_transition_time.clone()).or(Some(time(now)));
    }
    ours
}

/// Lays the kubelet's status over the one in the API, keeping what others wrote there.
pub(crate) fn merge(stored: &PodStatus, ours: &PodStatus, now: Timestamp) -> PodStatus {
    let mut ours = timed(ours.clone(), stored, now);
    let own = ours.conditions.take().unwrap_or_default();
    let foreign = stored.conditions.iter().flatten().filter(|condition| {
        !TRANSIENT_CONDITIONS.contains(&condition.type_.as_str()) && find(&own, &condition.type_).is_none()
    });
    let addressed = if ours.pod_ip.is_none() && is_terminal(&ours) { stored } else { &ours };
    PodStatus {
        conditions: non_empty(foreign.chain(&own).cloned().collect()),
        start_time: stored.start_time.clone().or_else(|| ours.start_time.clone()),
        qos_class: stored.qos_class.clone().or_else(|| ours.qos_class.clone()),
        pod_ip: addressed.pod_ip.clone(),
        pod_ips: addressed.pod_ips.clone(),
        resource_claim_statuses: stored.resource_claim_statuses.clone(),
        extended_resource_claim_status: stored.extended_resource_claim_status.clone(),
        ..ours
    }
}

pub(crate) fn is_terminal(status: &PodStatus) -> bool {
    matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"))
}

pub(crate) fn is_ready(status: &PodStatus) -> bool {
    find(status.conditions.as_deref().unwrap_or_default(), "Ready").is_some_and(|ready| ready.status == "True")
}

pub(crate) fn find<'a>(conditions: &'a [PodCondition], kind: &str) -> Option<&'a PodCondition> {
    conditions.iter().find(|condition| condition.type_ == kind)
}

/// The API keeps whole seconds, and a status has to compare equal to its stored self.
pub(crate) fn time(at: Timestamp) -> Time {
    Time(Timestamp::from_second(at.as_second()).unwrap_or(at))
}

/// Why the node failed the pod, if it did.
pub(crate) fn verdict(cause: &Cause) -> Option<Problem> {
    match cause {
        Cause::Finished | Cause::Deleted => None,
        Cause::DeadlineExceeded => {
            Some(Problem::new("DeadlineExceeded", "Pod was active on the node longer than the specified deadline"))
        }
        Cause::Rejected(why) => Some(Problem::new(&why.reason, format!("Pod was rejected: {}", why.message))),
        Cause::Evicted(why) => Some(why.clone()),
        Cause::Shutdown => Some(Problem::new(SHUT_DOWN, "Pod was terminated in response to imminent node shutdown.")),
    }
}

/// A terminal phase tells the scheduler that the pod's resources are free, so it waits for the last container.
fn phase(spec: &Spec, state: &State) -> PodPhase {
    let mut apps = spec.with_role(Role::App).map(|app| state.container(app.name()));
    match state.ending.as_ref().filter(|_| state.is_quiet()) {
        Some(ending) => {
            let succeeded = apps.all(|app| app.run.as_ref().and_then(Run::exit).is_some_and(|exit| exit.code == 0));
            let may_succeed = matches!(ending.cause, Cause::Finished | Cause::Deleted | Cause::Shutdown);
            if succeeded && may_succeed { PodPhase::Succeeded } else { PodPhase::Failed }
        }
        None if apps.all(|app| app.previous.is_some() || app.run.as_ref().is_some_and(has_begun)) => PodPhase::Running,
        None => PodPhase::Pending,
    }
}

/// A run is shown as running only once its postStart hook has returned.
fn has_begun(run: &Run) -> bool {
    run.is_over() || run.started_at.is_some() && run.post_start_done
}

fn non_empty<T>(items: Vec<T>) -> Option<Vec<T>> {
    Some(items).filter(|items| !items.is_empty())
}

fn text(value: &str) -> Option<String> {
    Some(value.to_owned()).filter(|value| !value.is_empty())
}

struct Report<'a> {
    spec: &'a Spec,
    state: &'a State,
    around: Surroundings<'a>,
    phase: PodPhase,
}

impl Report<'_> {
    fn is_over(&self) -> bool {
        matches!(self.phase, PodPhase::Succeeded | PodPhase::Failed)
    }

    /// The sandbox is set up beside the volumes, but users know it as the step after them.
    fn shows_sandbox(&self) -> bool {
        self.state.mounted || self.spec.host_network() || self.state.runs().next().is_some()
    }

    /// The init containers and sidecars that the app containers still wait for. Once those have run, none.
    fn incomplete(&self) -> Vec<&str> {
        if self.spec.with_role(Role::App).any(|app| self.state.run(app.name()).is_some()) {
            return Vec::new();
        }
        let pending = self.spec.initializers().skip(self.state.initialized(self.spec));
        pending.filter(|member| !(self.is_over() && self.is_ready(*member))).map(Member::name).collect()
    }

    fn is_ready(&self, member: Member<'_>) -> bool {
        self.state.run(member.name()).is_some_and(|run| match member.role {
            Role::Init => run.exit().is_some_and(|exit| exit.code == 0),
            Role::Sidecar | Role::App => run.is_ready(member),
            Role::Ephemeral => false,
        })
    }

    fn container(&self, member: Member<'_>) -> ContainerStatus {
        let run = self.state.run(member.name());
        let (state, last) = self.states(member);
        let shown = run.filter(|run| run.phase != Phase::Created).or(last);

        ContainerStatus {
            name: member.name().into(),
            state: Some(state),
            last_state: Some(last.map(|run| self.terminated(run)).unwrap_or_default()),
            ready: self.is_ready(member),
            started: Some(run.is_some_and(|run| run.has_started(member))).filter(|_| member.role != Role::Ephemeral),
            restart_count: shown.map_or(0, |run| i32::try_from(run.attempt).unwrap_or(i32::MAX)),
            image: shown.map_or(member.image(), |run| &run.image_name).into(),
            image_id: shown.map(|run| run.image_id.clone()).unwrap_or_default(),
            container_id: shown.and_then(|run| self.id(run)),
            resources: run.map(|run| run.resources.clone()),
            allocated_resources: run.and_then(|_| member.resources().requests.clone()),
            volume_mounts: non_empty(volume_mounts(member, self.around.recursive_read_only)),
            ..ContainerStatus::default()
        }
    }

    /// A container's state, and the run to show as its last state.
    fn states(&self, member: Member<'_>) -> (ContainerState, Option<&Run>) {
        let container = self.state.container(member.name());
        let problem = container.waiting.as_ref();
        let previous = container.previous.as_ref();
        match &container.run {
            Some(run) if problem.is_some() && self.state.runs_again(member, run) => (self.waiting(problem), Some(run)),
            Some(run) if run.is_over() => (self.terminated(run), previous),
            Some(run) if has_begun(run) => {
                let running = ContainerStateRunning { started_at: run.started_at.map(time) };
                (ContainerState { running: Some(running), ..ContainerState::default() }, previous)
            }
            None if self.is_over() && self.incomplete().is_empty() => (ended(&Exit::unknown(), None), None),
            _ => (self.waiting(problem), previous),
        }
    }

    fn waiting(&self, problem: Option<&Problem>) -> ContainerState {
        let usual = if self.spec.initializers().next().is_some() { "PodInitializing" } else { "ContainerCreating" };
        let waiting = ContainerStateWaiting {
            reason: text(problem.map_or(usual, |problem| &problem.reason)),
            message: problem.and_then(|problem| text(&problem.message)),
        };
        ContainerState { waiting: Some(waiting), ..ContainerState::default() }
    }

    fn terminated(&self, run: &Run) -> ContainerState {
        run.exit().map(|exit| ended(exit, self.id(run))).unwrap_or_default()
    }

    fn id(&self, run: &Run) -> Option<String> {
        text(&run.id).map(|id| format!("{}://{id}", self.around.runtime_name))
    }

    fn conditions(&self) -> Vec<PodCondition> {
        let mut conditions = Vec::with_capacity(5);
        let mut add = |kind: &str, holds: bool, why: Option<Problem>| {
            conditions.push(PodCondition {
                type_: kind.into(),
                status: if holds { "True" } else { "False" }.into(),
                reason: why.as_ref().and_then(|why| text(&why.reason)),
                message: why.as_ref().and_then(|why| text(&why.message)),
                observed_generation: self.spec.pod.metadata.generation,
                ..PodCondition::default()
            });
        };
        let cause = self.state.ending.as_ref().map(|ending| &ending.cause);
        if let Some(why) = cause.filter(|cause| matches!(cause, Cause::Evicted(_) | Cause::Shutdown)).and_then(verdict)
        {
            add("DisruptionTarget", true, Some(Problem::new("TerminationByKubelet", &why.message)));
        }
        if self.state.ending.is_none() {
            if let Some(why) = self.around.resize_pending {
                add(RESIZE_PENDING, true, Some(why.clone()));
            }
            if self.state.is_resizing(self.spec) {
                let failure =
                    self.state.retry(&Step::Resize).map(|retry| Problem::new("Error", &retry.problem.message));
                add("PodResizeInProgress", true, failure);
            }
        }
        let has_sandbox = self.state.ready_sandbox().is_some() && self.shows_sandbox() && !self.is_over();
        add("PodReadyToStartContainers", has_sandbox, None);
        match self.incomplete().as_slice() {
            [] => add(
                "Initialized",
                true,
                Some(Problem::new("PodCompleted", "")).filter(|_| self.phase == PodPhase::Succeeded),
            ),
            names => add("Initialized", false, Some(listing("ContainersNotInitialized", "incomplete", names))),
        }
        let unready = self.why_containers_are_unready();
        let gated = unready.clone().or_else(|| self.why_gates_are_closed());
        add("Ready", gated.is_none(), gated);
        add("ContainersReady", unready.is_none(), unready);
        add("PodScheduled", true, None);
        conditions
    }

    fn why_containers_are_unready(&self) -> Option<Problem> {
        match self.phase {
            PodPhase::Succeeded => Some(Problem::new("PodCompleted", "")),
            PodPhase::Failed => Some(Problem::new("PodFailed", "")),
            PodPhase::Pending | PodPhase::Running => {
                let serving = self.spec.members().filter(|member| matches!(member.role, Role::Sidecar | Role::App));
                let names: Vec<_> = serving.filter(|member| !self.is_ready(*member)).map(Member::name).collect();
                (!names.is_empty()).then(|| listing("ContainersNotReady", "unready", &names))
            }
        }
    }

    fn why_gates_are_closed(&self) -> Option<Problem> {
        let gates = self.spec.spec().readiness_gates.iter().flatten().map(|gate| &gate.condition_type);
        let closed: Vec<_> = gates
            .filter_map(|gate| match find(self.around.conditions, gate).map(|condition| condition.status.as_str()) {
                Some("True") => None,
                Some(other) => Some(format!("the status of pod readiness gate {gate:?} is not \"True\", but {other}")),
                None => Some(format!("corresponding condition of pod readiness gate {gate:?} does not exist.")),
            })
            .collect();
        (!closed.is_empty()).then(|| Problem::new("ReadinessGatesNotReady", closed.join(", ")))
    }
}

fn listing(reason: &str, adjective: &str, names: &[&str]) -> Problem {
    Problem::new(reason, format!("containers with {adjective} status: [{}]", names.join(" ")))
}

fn ended(exit: &Exit, container_id: Option<String>) -> ContainerState {
    let terminated = ContainerStateTerminated {
        container_id,
        exit_code: exit.code,
        reason: text(&exit.reason),
        message: text(&exit.message),
        started_at: exit.started_at.map(time),
        finished_at: exit.finished_at.map(time),
        signal: None,
    };
    ContainerState { terminated: Some(terminated), ..ContainerState::default() }
}

fn volume_mounts(member: Member<'_>, can_recurse: bool) -> Vec<VolumeMountStatus> {
    let mounts = member.container.volume_mounts.iter().flatten().map(|mount| {
        let read_only = mount.read_only.filter(|read_only| *read_only);
        let asked = matches!(mount.recursive_read_only.as_deref(), Some("Enabled" | "IfPossible"));
        let recursive = if asked && can_recurse { "Enabled" } else { "Disabled" };
        VolumeMountStatus {
            name: mount.name.clone(),
            mount_path: mount.mount_path.clone(),
            recursive_read_only: read_only.map(|_| recursive.into()),
            read_only,
        }
    });
    mounts.collect()
}
