//! Reads a pod's sandboxes and containers from the runtime.

use std::io::SeekFrom;
use std::path::Path;

use jiff::Timestamp;
use keelson_cri::{labels, v1};
use tokio::io::{AsyncReadExt, AsyncSeekExt};

use super::{Job, Result, because, instant_of};
use crate::pod::spec::Member;
use crate::pod::state::{Exit, Phase, Reason, Run, Sandbox, SandboxPhase};
use crate::pod::step::{Observation, Outcome};
use crate::runtime_config::IMAGE_ANNOTATION;

const LONGEST_MESSAGE: usize = 4096;
const LONGEST_MESSAGES_OF_A_POD: usize = 12 * 1024;
const FALLBACK_LINES: u64 = 80;
const FALLBACK_BYTES: usize = 2048;

impl Job {
    pub(super) async fn observe(&self) -> Result {
        self.observation().await.map(Outcome::Observed).map_err(because("FailedSync"))
    }

    async fn observation(&self) -> keelson_cri::Result<Observation> {
        let (sandboxes, containers) = self.list().await?;
        let mut observation = Observation::default();
        for sandbox in sandboxes {
            observation.sandboxes.extend(found(self.runtime().pod_sandbox_status(&sandbox.id).await)?.map(sandbox_of));
        }
        for container in containers {
            let name = container.metadata.map(|metadata| metadata.name).unwrap_or_default();
            let Some(member) = self.spec.member(&name) else {
                observation.strangers.push(container.id);
                continue;
            };
            if let Some(status) = found(self.runtime().container_status(&container.id).await)? {
                observation.runs.push((name, self.run_of(member, container.pod_sandbox_id, status).await));
            }
        }
        Ok(observation)
    }

    pub(super) async fn list(&self) -> keelson_cri::Result<(Vec<v1::PodSandbox>, Vec<v1::Container>)> {
        let label_selector = || [(labels::POD_UID.to_owned(), self.spec.uid().to_owned())].into();
        let sandboxes = v1::PodSandboxFilter { label_selector: label_selector(), ..Default::default() };
        let containers = v1::ContainerFilter { label_selector: label_selector(), ..Default::default() };
        tokio::try_join!(self.runtime().list_pod_sandboxes(sandboxes), self.runtime().list_containers(containers))
    }

    async fn run_of(&self, member: Member<'_>, sandbox: String, status: v1::ContainerStatus) -> Run {
        let attempt = status.metadata.as_ref().map_or(0, |metadata| metadata.attempt);
        let mut run = Run::created(status.id.clone(), sandbox, attempt, member);
        run.phase = match status.state() {
            v1::ContainerState::ContainerCreated => Phase::Created,
            v1::ContainerState::ContainerRunning => Phase::Running,
            v1::ContainerState::ContainerUnknown => {
                run.fault = Some(Reason::StateUnknown);
                Phase::Running
            }
            v1::ContainerState::ContainerExited => {
                let exit = self.exit_of(member, &status).await;
                Phase::Exited { seen: instant_of(exit.finished_at.unwrap_or_else(Timestamp::now)), exit }
            }
        };
        // A hook runs at most once for a container, also if the kubelet died while it ran.
        run.post_start_done |= run.phase != Phase::Created;
        run.started_at = timestamp(status.started_at);
        run.running_since = run.started_at.map(instant_of);
        run.image = status.annotations.get(IMAGE_ANNOTATION).cloned().unwrap_or(run.image);
        run.image_name = status.image.map_or(run.image_name, |image| image.image);
        run.image_id = status.image_ref;
        run
    }

    pub(super) async fn exit_of(&self, member: Member<'_>, status: &v1::ContainerStatus) -> Exit {
        let attempt = status.metadata.as_ref().map_or(0, |metadata| metadata.attempt);
        let limit = LONGEST_MESSAGE.min(LONGEST_MESSAGES_OF_A_POD / self.spec.members().count().max(1));
        let mut written = tail(&self.layout().termination_log(member.name(), attempt), limit).await.unwrap_or_default();
        let falls_back = member.container.termination_message_policy.as_deref() == Some("FallbackToLogsOnError");
        if written.is_empty() && falls_back && status.exit_code != 0 {
            let log = Path::new(&status.log_path);
            written = keelson_kubelet_server::log_tail(log, FALLBACK_LINES, FALLBACK_BYTES.min(limit))
                .await
                .unwrap_or_default();
        }
        let written = String::from_utf8_lossy(&written);
        let parts: Vec<_> = [status.message.as_str(), &written].into_iter().filter(|part| !part.is_empty()).collect();
        Exit {
            code: status.exit_code,
            reason: status.reason.clone(),
            message: parts.join(": "),
            started_at: timestamp(status.started_at),
            finished_at: timestamp(status.finished_at),
        }
    }
}

pub(super) fn sandbox_of(status: v1::PodSandboxStatus) -> Sandbox {
    let ready = status.state() == v1::PodSandboxState::SandboxReady;
    let network = status.network.unwrap_or_default();
    let addresses = std::iter::once(network.ip).chain(network.additional_ips.into_iter().map(|extra| extra.ip));
    Sandbox {
        id: status.id,
        attempt: status.metadata.map_or(0, |metadata| metadata.attempt),
        phase: if ready { SandboxPhase::Ready } else { SandboxPhase::Lost },
        created_at: timestamp(status.created_at).unwrap_or_default(),
        ips: addresses.filter_map(|ip| ip.parse().ok()).collect(),
    }
}

/// `None` if the runtime no longer has what was asked for.
pub(super) fn found<T>(result: keelson_cri::Result<T>) -> keelson_cri::Result<Option<T>> {
    result.map(Some).or_else(|error| if error.is_not_found() { Ok(None) } else { Err(error) })
}

fn timestamp(nanoseconds: i64) -> Option<Timestamp> {
    Timestamp::from_nanosecond(nanoseconds.into()).ok().filter(|_| nanoseconds > 0)
}

async fn tail(path: &Path, limit: usize) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let length = tokio::fs::metadata(path).await?.len();
    if length > 0 {
        let mut file = tokio::fs::File::open(path).await?;
        file.seek(SeekFrom::Start(length.saturating_sub(limit as u64))).await?;
        file.take(limit as u64).read_to_end(&mut bytes).await?;
    }
    Ok(bytes)
}
