//! The steps that concern a pod as a whole: its volumes, its cgroup and its sandbox.

use std::time::Duration;

use anyhow::{Context, anyhow};
use futures::future::join;
use jiff::Timestamp;
use k8s_openapi::api::node::v1::RuntimeClass;
use keelson_conventions::{QosClass, Resources, read_text};
use keelson_cri::v1;
use tokio::time::timeout;

use super::observe::{found, sandbox_of};
use super::{Job, Result, because, blocking, gone, instant_of};
use crate::pod::state::{Phase, Problem, Run, Sandbox};
use crate::pod::step::{Outcome, UNMOUNT_FAILED};
use crate::runtime_config::{dns, sandbox};

/// A sandbox that takes longer than this is waiting for something other than the processor, and gives up its slot.
const LONGEST_TURN: Duration = Duration::from_secs(5);
const NETWORK_PATIENCE: Duration = Duration::from_secs(2);
const CNI_RESULTS: &str = "/var/lib/cni/results";

impl Job {
    pub(super) async fn mount(&self) -> Result {
        let kubelet = self.kubelet();
        // A new pod's cgroup is made with its sandbox. This is for a pod that an earlier kubelet started.
        if self.state.ready_sandbox().is_some() {
            kubelet
                .node
                .ensure_pod_cgroup(self.spec.uid(), self.spec.spec())
                .await
                .map_err(because("FailedToCreatePodContainer"))?;
        }
        kubelet.volumes.set_up(&self.spec.pod).await.map_err(because("FailedMount"))?;
        Ok(Outcome::Done)
    }

    pub(super) async fn run_sandbox(&self) -> Result {
        let kubelet = self.kubelet();
        // Network plugins such as Multus ask for the pod's devices while they set up its sandbox.
        if self.state.runs().next().is_none() {
            let assignment = Box::pin(kubelet.assign_devices_and_cpus(&self.spec.pod));
            let Some(assigned) = self.context.ending.run_until_cancelled(assignment).await else {
                return Ok(Outcome::Done);
            };
            assigned?;
        }
        if !self.spec.host_network() {
            let mut abilities = kubelet.abilities.subscribe();
            if timeout(NETWORK_PATIENCE, abilities.wait_for(|abilities| abilities.network)).await.is_err() {
                return Err(Problem::new(
                    "NetworkNotReady",
                    "network is not ready: container runtime network not ready",
                ));
            }
        }
        let Some(slot) = self.context.ending.run_until_cancelled(kubelet.sandbox_slots.acquire()).await else {
            return Ok(Outcome::Done);
        };
        if self.state.runs().next().is_some() {
            self.normal(None, "SandboxChanged", "Pod sandbox changed, it will be killed and re-created.");
        }
        let mut start = std::pin::pin!(self.start_sandbox());
        let early = timeout(LONGEST_TURN, &mut start).await;
        drop(slot);
        let started = match early {
            Ok(started) => started,
            Err(_) => start.await,
        };
        kubelet.metrics.sandbox_started(started.is_ok());
        let failed = |error| Problem::new("FailedCreatePodSandBox", format!("Failed to create pod sandbox: {error:#}"));
        started.map(Outcome::Sandbox).map_err(failed)
    }

    async fn start_sandbox(&self) -> anyhow::Result<Sandbox> {
        let attempt = self.state.sandbox.as_ref().map_or(0, |last| last.attempt.saturating_add(1));
        let (config, warnings) = self.sandbox_config(attempt).await?;
        for (reason, message) in warnings {
            self.warning(None, reason, &message);
        }
        let handler = self.runtime_handler().await?;
        self.kubelet().node.ensure_pod_cgroup(self.spec.uid(), self.spec.spec()).await?;
        let asked = Timestamp::now();
        let id = self.runtime().run_pod_sandbox(config, &handler).await.map_err(|error| anyhow!(error.message()))?;
        let (status, networked) = join(self.runtime().pod_sandbox_status(&id), network_finished(id.clone())).await;
        let sandbox = sandbox_of(status?);
        if let Some(finished) = networked {
            // Some runtimes record the sandbox just before they set up its network, and the others begin with it.
            let begun = if sandbox.created_at < finished { sandbox.created_at } else { asked };
            self.context.record_span("network", None, instant_of(begun), instant_of(finished));
        }
        Ok(sandbox)
    }

    /// The runtime wants this again with each container. Warnings come with it, as reason and message.
    pub(super) async fn sandbox_config(
        &self,
        attempt: u32,
    ) -> anyhow::Result<(v1::PodSandboxConfig, Vec<(&'static str, String)>)> {
        let kubelet = self.kubelet();
        let config = kubelet.config();
        let of_node = match config.resolv_conf.as_str() {
            "" => None,
            path => {
                let path = path.to_owned();
                Some(blocking(move || read_text(&path).with_context(|| format!("reading {path}"))).await?)
            }
        };
        let cluster = dns::ClusterDns { servers: &config.cluster_dns, domain: &config.cluster_domain };
        let (dns, warnings) = dns::resolver(&self.spec, cluster, of_node.as_deref());
        let inputs = sandbox::Inputs {
            attempt,
            hostname: dns::hostname(&self.spec, cluster.domain).map_err(anyhow::Error::msg)?,
            dns,
            log_dir: &self.layout().log_dir,
            cgroup_parent: kubelet.node.cgroup_parent(self.spec.uid(), QosClass::of(self.spec.spec())),
            size: kubelet.node.sandbox_resources(self.spec.spec()),
        };
        Ok((sandbox::config(&self.spec, inputs), warnings))
    }

    async fn runtime_handler(&self) -> anyhow::Result<String> {
        let Some(name) = self.spec.spec().runtime_class_name.as_deref().filter(|name| !name.is_empty()) else {
            return Ok(String::new());
        };
        let client = self.kubelet().client.clone().context("runtimeClassName needs an API server")?;
        let class = kube::Api::<RuntimeClass>::all(client).get(name).await;
        Ok(class.map_err(|error| anyhow!("RuntimeClass {name:?}: {}", keelson_client::describe(&error)))?.handler)
    }

    /// The pod's cgroup must hold its containers at every moment, so it grows first and shrinks last.
    pub(super) async fn resize(&self) -> Result {
        let (node, uid, spec) = (&self.kubelet().node, self.spec.uid(), self.spec.spec());
        node.widen_pod_cgroup(uid, spec).await.map_err(because("ResizeError"))?;
        let mut runs = Vec::new();
        for member in self.spec.members() {
            let Some(run) = self.state.run(member.name()) else { continue };
            if run.phase == Phase::Running && run.halt.is_none() && run.resources != *member.resources() {
                let resources = node.container_resources(spec, member.container);
                self.check_memory_fits(run, resources.memory_limit_in_bytes).await?;
                self.runtime().update_container_resources(&run.id, resources).await.map_err(because("ResizeError"))?;
                runs.push((run.id.clone(), member.resources().clone()));
            }
        }
        node.ensure_pod_cgroup(uid, spec).await.map_err(because("ResizeError"))?;
        self.normal(None, "ResizeCompleted", "Pod resize completed");
        Ok(Outcome::Resized { pod: self.spec.sizes().cloned().collect(), runs })
    }

    /// On cgroup v2, a limit below what a container holds would kill it. The resize waits until it has shrunk.
    async fn check_memory_fits(&self, run: &Run, limit: i64) -> Result<()> {
        let old = Resources::from_api(run.resources.limits.as_ref()).amount("memory").value();
        if limit == 0 || (1..=limit).contains(&old) {
            return Ok(());
        }
        let filter = v1::ContainerStatsFilter { id: run.id.clone(), ..Default::default() };
        let stats = self.runtime().list_container_stats(filter).await.map_err(because("ResizeError"))?;
        match stats.first().and_then(|stats| Some(stats.memory.as_ref()?.working_set_bytes?.value)) {
            Some(used) if used >= limit.unsigned_abs() => {
                let message =
                    format!("cannot decrease the memory limit to {limit} bytes, below current usage ({used})");
                Err(Problem::new("ResizeError", message))
            }
            _ => Ok(()),
        }
    }

    pub(super) async fn stop_sandbox(&self) -> Result {
        found(self.runtime().stop_pod_sandbox(&self.sandbox()?.id).await).map_err(because("FailedKillPod"))?;
        Ok(Outcome::Done)
    }

    /// Stopping frees the sandbox's address, and a sandbox that is removed can never be stopped.
    pub(super) async fn remove_sandbox(&self, id: &str) -> Result {
        found(self.runtime().stop_pod_sandbox(id).await).map_err(because("FailedKillPod"))?;
        found(self.runtime().remove_pod_sandbox(id).await).map_err(because("FailedKillPod"))?;
        Ok(Outcome::Done)
    }

    pub(super) async fn release(&self) -> Result {
        let (kubelet, uid) = (self.kubelet(), self.spec.uid());
        kubelet.plugins.release(uid).await;
        let (cgroup, volumes) = join(kubelet.node.remove_pod_cgroup(uid), kubelet.volumes.release(uid)).await;
        cgroup.map_err(because("FailedCleanup"))?;
        volumes.map_err(because(UNMOUNT_FAILED))?;
        Ok(Outcome::Done)
    }

    /// The pod's folder goes last: while it exists, a restarted kubelet knows that there is something to clean up.
    pub(super) async fn purge(&self) -> Result {
        let (sandboxes, containers) = self.list().await.map_err(because("FailedCleanup"))?;
        for container in containers {
            self.remove_container(&container.id).await?;
        }
        let logs = self.layout().log_dir;
        let removed = gone(tokio::fs::remove_dir_all(&logs).await);
        removed.with_context(|| format!("removing {}", logs.display())).map_err(because("FailedCleanup"))?;
        for sandbox in sandboxes {
            self.remove_sandbox(&sandbox.id).await?;
        }
        self.kubelet().volumes.tear_down(self.spec.uid()).await.map_err(because("FailedCleanup"))?;
        Ok(Outcome::Done)
    }
}

/// CRI does not say when a sandbox got its network, but the CNI library saves each result as soon as it has it.
async fn network_finished(sandbox_id: String) -> Option<Timestamp> {
    let newest = move || {
        let results = std::fs::read_dir(CNI_RESULTS)?.flatten();
        let own = results.filter(|result| result.file_name().to_string_lossy().contains(&sandbox_id));
        Ok(own.filter_map(|result| result.metadata().ok()?.modified().ok()).max())
    };
    blocking(newest).await.ok()??.try_into().ok()
}
