//! What a restarted kubelet takes from the status that it last reported.
//!
//! The runtime says what runs. Only the status says which probes had passed, and how containers ended that the
//! runtime no longer has.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerState, ContainerStateTerminated, ContainerStatus, PodStatus};
use tokio::time::Instant;

use super::record::STABLE_RUN;
use super::spec::{Member, Spec};
use super::state::{CRASH_LOOP, Cause, Exit, Phase, Problem, Run, SHUT_DOWN, State};

impl State {
    /// Call after the first observation.
    pub(crate) fn recall(&mut self, spec: &Spec, status: &PodStatus, now: Instant) {
        for reported in container_statuses(status) {
            if let Some(member) = spec.member(&reported.name) {
                self.recall_container(member, reported, now);
            }
        }
        if let Some(sandbox) = self.sandbox.as_mut().filter(|sandbox| sandbox.ips.is_empty()) {
            sandbox.ips = status.pod_ips.iter().flatten().filter_map(|address| address.ip.parse().ok()).collect();
        }
        if let Some(reason @ ("Evicted" | "Preempting")) = status.reason.as_deref() {
            self.end(Cause::Evicted(Problem::new(reason, status.message.as_deref().unwrap_or_default())), now);
        } else if status.reason.as_deref() == Some(SHUT_DOWN) {
            self.end(Cause::Shutdown, now + spec.grace());
        } else if matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")) {
            self.end(Cause::Finished, now + spec.grace());
        }
    }

    fn recall_container(&mut self, member: Member<'_>, reported: &ContainerStatus, now: Instant) {
        let attempt = u32::try_from(reported.restart_count).unwrap_or(0);
        let sandbox = self.sandbox.clone();
        let container = self.container_mut(member.name());
        let was_running = reported.state.as_ref().is_some_and(|state| state.running.is_some());
        let (ended, ended_before) = (terminated(&reported.state), terminated(&reported.last_state));
        let remembered = |id: Option<&str>, attempt, exit: Exit| {
            // Reported times are cut to the second.
            let within = sandbox
                .as_ref()
                .filter(|sandbox| exit.finished_at.is_some_and(|at| at.as_second() >= sandbox.created_at.as_second()));
            let sandbox = within.map(|sandbox| sandbox.id.clone()).unwrap_or_default();
            Run {
                phase: Phase::Exited { exit, seen: now },
                image_id: reported.image_id.clone(),
                ..Run::created(bare_id(id).into(), sandbox, attempt, member)
            }
        };
        let id = reported.container_id.as_deref();

        match &mut container.run {
            Some(run) if run.id == bare_id(id) => {
                run.image_name.clone_from(&reported.image);
                if was_running {
                    run.startup = run.startup.or(reported.started.filter(|started| *started));
                    run.readiness = run.readiness.or(Some(true).filter(|_| reported.ready));
                    run.resources = reported.resources.clone().unwrap_or_else(|| run.resources.clone());
                }
            }
            Some(run) if run.attempt >= attempt => {}
            _ => {
                let exit = if was_running { Some(Exit::unknown()) } else { ended.or(ended_before).map(exit_of) };
                if let Some(exit) = exit {
                    container.previous = container.run.replace(remembered(id, attempt, exit));
                }
            }
        }
        let Some(run) = &container.run else { return };
        if let Some(before) = ended_before.filter(|before| bare_id(before.container_id.as_deref()) != run.id) {
            let earlier = run.attempt.saturating_sub(1);
            container
                .previous
                .get_or_insert_with(|| remembered(before.container_id.as_deref(), earlier, exit_of(before)));
        }
        // The count of crashes in a row is not recorded anywhere, but the restart count is its upper bound.
        if let Some(waiting) = reported.state.as_ref().and_then(|state| state.waiting.as_ref())
            && waiting.reason.as_deref() == Some(CRASH_LOOP)
            && run.exit().is_some_and(|exit| !was_stable(exit))
        {
            container.crashes = run.attempt.max(1);
            container.waiting = Some(Problem::new(CRASH_LOOP, waiting.message.as_deref().unwrap_or_default()));
        }
    }
}

pub(crate) fn container_statuses(status: &PodStatus) -> impl Iterator<Item = &ContainerStatus> {
    [&status.init_container_statuses, &status.container_statuses, &status.ephemeral_container_statuses]
        .into_iter()
        .flatten()
        .flatten()
}

/// The runtime's own id, from `containerd://ID`.
fn bare_id(id: Option<&str>) -> &str {
    id.and_then(|id| id.rsplit("://").next()).unwrap_or_default()
}

fn terminated(state: &Option<ContainerState>) -> Option<&ContainerStateTerminated> {
    state.as_ref()?.terminated.as_ref()
}

fn exit_of(ended: &ContainerStateTerminated) -> Exit {
    Exit {
        code: ended.exit_code,
        reason: ended.reason.clone().unwrap_or_default(),
        message: ended.message.clone().unwrap_or_default(),
        started_at: ended.started_at.as_ref().map(|time| time.0),
        finished_at: ended.finished_at.as_ref().map(|time| time.0),
    }
}

fn was_stable(exit: &Exit) -> bool {
    let lasted = |(start, end): (Timestamp, Timestamp)| end.duration_since(start).unsigned_abs();
    exit.started_at.zip(exit.finished_at).map(lasted).is_some_and(|lasted| lasted >= STABLE_RUN)
}
