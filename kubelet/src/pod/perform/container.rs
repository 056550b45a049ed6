//! The steps in the life of one container: create, start, stop, collect and remove.

use std::collections::HashMap;
use std::fs;
use std::net::IpAddr;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{HostIP, Pod, PodIP, PodStatus};
use keelson_cri::v1;
use tokio::time::{Instant, timeout};

use super::observe::found;
use super::{Job, Result, because, blocking, gone, lacks};
use crate::pod::network_policy;
use crate::pod::spec::Member;
use crate::pod::state::{BAD_CONFIG, Exit, Image, Problem, Run};
use crate::pod::status::pod_ips;
use crate::pod::step::Outcome;
use crate::runtime_config::env::{self, Environment, Source};
use crate::runtime_config::{container, dns};

/// A process gets this long after SIGTERM, however much of its grace period a hook has used.
const SHORTEST_GRACE: Duration = Duration::from_secs(2);
/// How often an exit is asked for if the runtime's notice of it does not come.
const COLLECT_PERIOD: Duration = Duration::from_secs(1);

impl Job {
    pub(super) async fn create(&self, member: Member<'_>) -> Result {
        let known = self.state.container(member.name());
        let (sandbox, attempt) = (self.sandbox()?, known.next_attempt());
        let image = known.image.as_ref().ok_or_else(|| lacks("image"))?;
        let configs = async {
            let config = self.container_config(member, image, attempt).await?;
            self.write_files(member, attempt).await?;
            anyhow::Ok((config, self.sandbox_config(sandbox.attempt).await?.0))
        };
        let (config, sandbox_config) = configs.await.map_err(because(BAD_CONFIG))?;
        let created = self.runtime().create_container(&sandbox.id, config, sandbox_config).await;
        let id = created.map_err(|error| Problem::new("CreateContainerError", error.message()))?;
        self.normal(Some(member), "Created", &format!("Created container: {}", member.name()));
        let run = Run::created(id, sandbox.id.clone(), attempt, member);
        Ok(Outcome::Created(Box::new(Run { image_name: image.name.clone(), image_id: image.digest.clone(), ..run })))
    }

    async fn container_config(
        &self,
        member: Member<'_>,
        image: &Image,
        attempt: u32,
    ) -> anyhow::Result<v1::ContainerConfig> {
        let kubelet = self.kubelet();
        let mut environment = self.environment(member).await?;
        let equipment = kubelet.plugins.equipment(&self.spec.pod, member.container).await?;
        equipment.add_variables(&mut environment);
        let expand = |text: &str| env::expand(text, &environment);
        let mounts = kubelet.volumes.mounts(&self.spec.pod, member.container, &expand).await?;
        let debug_target = self.spec.debug_target(member.name()).filter(|name| !name.is_empty()).map(|name| {
            let run = self.state.run(name).filter(|run| !run.is_over());
            run.map(|run| run.id.as_str()).with_context(|| format!("the target container {name:?} is not running"))
        });
        let inputs = container::Inputs {
            attempt,
            image,
            environment,
            mounts,
            recursive_read_only: kubelet.abilities.borrow().recursive_read_only,
            resources: kubelet.node.container_resources(self.spec.spec(), member.container),
            layout: &self.layout(),
            seccomp: container::Seccomp { root_dir: &kubelet.root_dir, by_default: kubelet.config().seccomp_default },
            debug_target: debug_target.transpose()?,
        };
        let mut config = container::config(&self.spec, member, inputs).map_err(anyhow::Error::msg)?;
        config.devices = kubelet.volumes.devices(self.spec.uid(), member.container)?;
        equipment.install(&mut config).await?;
        Ok(config)
    }

    pub(super) async fn environment(&self, member: Member<'_>) -> anyhow::Result<Environment> {
        let (kubelet, sources) = (self.kubelet(), &self.context.sources);
        let (mut config_maps, mut secrets) = (HashMap::new(), HashMap::new());
        for source in env::references(member.container) {
            match source {
                Source::ConfigMap(name) => config_maps.extend(sources.config_map(name).await?.map(|it| (name, it))),
                Source::Secret(name) => secrets.extend(sources.secret(name).await?.map(|it| (name, it))),
            }
        }
        let services = kubelet.services.variables(&self.spec).await?;
        let inputs = env::Inputs {
            pod: &self.addressed_pod(),
            allocatable: &kubelet.node.allocatable(),
            services,
            config_maps,
            secrets,
        };
        env::environment(member.container, inputs).map_err(anyhow::Error::msg)
    }

    /// The pod with the addresses that the downward API offers, which the API may not have been told yet.
    fn addressed_pod(&self) -> Pod {
        let (own, of_node) = (self.ips(), self.kubelet().host_ips());
        let status = PodStatus {
            pod_ip: own.first().map(IpAddr::to_string),
            pod_ips: Some(own.iter().map(|ip| PodIP { ip: ip.to_string() }).collect()),
            host_ip: of_node.first().map(IpAddr::to_string),
            host_ips: Some(of_node.iter().map(|ip| HostIP { ip: ip.to_string() }).collect()),
            ..PodStatus::default()
        };
        Pod { metadata: self.spec.pod.metadata.clone(), spec: self.spec.pod.spec.clone(), status: Some(status) }
    }

    pub(super) fn ips(&self) -> Vec<IpAddr> {
        pod_ips(&self.spec, &self.state, &self.kubelet().host_ips())
    }

    async fn write_files(&self, member: Member<'_>, attempt: u32) -> anyhow::Result<()> {
        let of_node = if self.spec.host_network() { tokio::fs::read_to_string("/etc/hosts").await.ok() } else { None };
        let hosts =
            dns::hosts(&self.spec, &self.kubelet().config().cluster_domain, &self.ips(), &of_node.unwrap_or_default());
        let (layout, name) = (self.layout(), member.name().to_owned());
        blocking(move || {
            // Other containers have this very file mounted, so it is left alone unless it has to change.
            if fs::read_to_string(layout.hosts()).ok().as_ref() != Some(&hosts) {
                write(&layout.hosts(), &hosts, 0o644)?;
            }
            write(&layout.termination_log(&name, attempt), "", 0o666)?;
            make_parent(&layout.log(&name, attempt))
        })
        .await
    }

    pub(super) async fn start(&self, member: Member<'_>, run: &Run) -> Result {
        if !self.spec.host_network() && !network_policy::loaded().await {
            let waited = network_policy::PATIENCE;
            let message =
                format!("The node's proxy has not loaded the network policies in {waited:?}; starting anyway");
            self.warning(Some(member), "NetworkPolicyNotLoaded", &message);
        }
        let started = self.runtime().start_container(&run.id).await;
        self.kubelet().metrics.container_started(started.is_ok());
        started.map_err(|error| Problem::new("RunContainerError", error.message()))?;
        self.normal(Some(member), "Started", &format!("Started container {}", member.name()));
        let layout = self.layout();
        if let Some(link) = layout.log_link(member.name(), &run.id) {
            let log = layout.log(member.name(), run.attempt);
            let linked = blocking(move || make_parent(&link).and_then(|()| Ok(symlink(log, link)?))).await;
            linked.unwrap_or_else(|error| tracing::warn!("cannot link the log of {}: {error:#}", run.id));
        }
        // The runtime's own time, so that a restarted kubelet reports the same one.
        let status = self.runtime().container_status(&run.id).await.ok();
        let started_at = status.and_then(|status| Timestamp::from_nanosecond(status.started_at.into()).ok());
        Ok(Outcome::Started(started_at.unwrap_or_else(Timestamp::now)))
    }

    pub(super) async fn stop(&self, member: Member<'_>, run: &Run, kill_at: Instant) -> Result {
        let left = kill_at.saturating_duration_since(Instant::now());
        let grace = Duration::from_secs(left.as_secs() + u64::from(left.subsec_nanos() > 0)).max(SHORTEST_GRACE);
        found(self.runtime().stop_container(&run.id, grace).await).map_err(because("FailedKillPod"))?;
        self.collect(member, run).await
    }

    /// Waits until the runtime has the run's result, which is also when its log is complete.
    pub(super) async fn collect(&self, member: Member<'_>, run: &Run) -> Result {
        loop {
            let stopped = self.context.stopped.notified();
            match found(self.runtime().container_status(&run.id).await).map_err(because("FailedSync"))? {
                Some(status) if status.state() == v1::ContainerState::ContainerExited => {
                    return Ok(Outcome::Exited(self.exit_of(member, &status).await));
                }
                Some(status) if status.state() != v1::ContainerState::ContainerUnknown => {}
                _ => return Ok(Outcome::Exited(Exit::unknown())),
            }
            let _ = timeout(COLLECT_PERIOD, stopped).await;
        }
    }

    /// The files go first, because only the runtime's record says which they are.
    pub(super) async fn remove_container(&self, id: &str) -> Result {
        let status = found(self.runtime().container_status(id).await).map_err(because("FailedCleanup"))?;
        if let Some(v1::ContainerMetadata { name, attempt }) = status.and_then(|status| status.metadata) {
            let layout = self.layout();
            let (link, message) = (layout.log_link(&name, id), layout.termination_log(&name, attempt));
            let removal = blocking(move || {
                let logs = with_rotations(&layout.log(&name, attempt));
                let remove =
                    |path: &Path| gone(fs::remove_file(path)).with_context(|| format!("removing {}", path.display()));
                logs.iter().chain(&link).chain([&message]).try_for_each(|path| remove(path))
            });
            removal.await.map_err(because("FailedCleanup"))?;
        }
        found(self.runtime().remove_container(id).await).map_err(because("FailedCleanup"))?;
        Ok(Outcome::Done)
    }
}

fn with_rotations(log: &Path) -> Vec<std::path::PathBuf> {
    let siblings = log.parent().and_then(|folder| fs::read_dir(folder).ok()).into_iter().flatten().flatten();
    let prefix = log.as_os_str().as_encoded_bytes();
    siblings.map(|entry| entry.path()).filter(|path| path.as_os_str().as_encoded_bytes().starts_with(prefix)).collect()
}

fn write(path: &Path, text: &str, mode: u32) -> anyhow::Result<()> {
    make_parent(path)?;
    let written = fs::write(path, text).and_then(|()| fs::set_permissions(path, fs::Permissions::from_mode(mode)));
    written.with_context(|| format!("writing {}", path.display()))
}

fn make_parent(path: &Path) -> anyhow::Result<()> {
    let Some(folder) = path.parent() else { return Ok(()) };
    fs::create_dir_all(folder).with_context(|| format!("making {}", folder.display()))
}
