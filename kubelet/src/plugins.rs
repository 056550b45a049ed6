//! The settings of CSI drivers, device plugins and exclusive CPUs, and where the kubelet meets them.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use anyhow::{bail, ensure};
use futures::stream::{self, BoxStream, StreamExt};
use k8s_openapi::api::core::v1::{Node, NodeStatus, Pod};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity as Text;
use keelson_conventions::Resources;
use keelson_cri::Runtime;
use keelson_node::GoDuration;
use keelson_plugins::{CpuSet, Error, Host, Interface, Plugins, StaticPolicy};
use keelson_volumes::Csi;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::config::Config;
use crate::kubelet::Kubelet;
use crate::pod::{Problem, pod_spec};
use crate::registry::Registry;

const UNEXPECTED: &str = "UnexpectedAdmissionError";
const SPLITS_CORE: &str = "SMTAlignmentError";

#[derive(Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Settings {
    plugin_interfaces: Vec<Interface>,
    plugin_request_timeout: GoDuration,
    cpu_manager_policy: CpuPolicy,
    cpu_manager_policy_options: BTreeMap<String, String>,
    cpu_manager_reconcile_period: GoDuration,
    #[serde(rename = "reservedSystemCPUs")]
    reserved_system_cpus: CpuSet,
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
enum CpuPolicy {
    None,
    Static,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            plugin_interfaces: vec![Interface::Csi, Interface::DevicePlugin, Interface::PodResources],
            plugin_request_timeout: GoDuration::from_secs(120),
            cpu_manager_policy: CpuPolicy::None,
            cpu_manager_policy_options: BTreeMap::new(),
            cpu_manager_reconcile_period: GoDuration::from_secs(10),
            reserved_system_cpus: CpuSet::default(),
        }
    }
}

impl Config {
    /// The machine's settings, with what the CPU policy makes of them.
    pub(crate) fn node_settings(&self) -> keelson_node::Settings {
        let pins_cpus = self.plugins.cpu_manager_policy == CpuPolicy::Static;
        let mut settings = keelson_node::Settings { pins_cpus, ..self.node.clone() };
        if let count @ 1.. = self.plugins.reserved_system_cpus.0.len() {
            settings.kube_reserved.remove("cpu");
            settings.system_reserved.insert("cpu".into(), Text(count.to_string()));
        }
        settings
    }

    fn reserved_cpu_count(&self) -> usize {
        let mut reserved = Resources::from_api(Some(&self.node.kube_reserved));
        reserved += &Resources::from_api(Some(&self.node.system_reserved));
        reserved.amount("cpu").value().try_into().unwrap_or(0)
    }

    /// Whether the reservations of `wanted` would have the static policy set other CPUs aside than it has.
    pub(crate) fn would_move_reserved_cpus(&self, wanted: &Self) -> bool {
        self.plugins.cpu_manager_policy == CpuPolicy::Static
            && self.plugins.reserved_system_cpus.0.is_empty()
            && self.reserved_cpu_count() != wanted.reserved_cpu_count()
    }

    pub(crate) fn cpu_policy(&self) -> anyhow::Result<Option<StaticPolicy>> {
        let settings = &self.plugins;
        ensure!(
            settings.cpu_manager_reconcile_period.0.as_millis() >= 100,
            "cpuManagerReconcilePeriod must be at least 100ms"
        );
        if settings.cpu_manager_policy == CpuPolicy::None {
            ensure!(
                settings.cpu_manager_policy_options.is_empty(),
                "cpuManagerPolicyOptions needs cpuManagerPolicy static"
            );
            return Ok(None);
        }
        let mut policy = StaticPolicy {
            reserved: settings.reserved_system_cpus.clone(),
            reserved_count: self.reserved_cpu_count(),
            reconcile_period: settings.cpu_manager_reconcile_period.0,
            ..StaticPolicy::default()
        };
        for (name, value) in &settings.cpu_manager_policy_options {
            match (name.as_str(), value.to_ascii_lowercase().parse()) {
                ("full-pcpus-only", Ok(is_on)) => policy.whole_cores_only = is_on,
                ("strict-cpu-reservation", Ok(is_on)) => policy.strict_reservation = is_on,
                (_, Ok(false)) => {}
                _ => bail!("cpuManagerPolicyOptions: {name}={value} is not supported"),
            }
        }
        Ok(Some(policy))
    }
}

/// The parts of a kubelet that plugins rest on.
pub(crate) struct Footing<'a> {
    pub config: &'a Config,
    pub root_dir: &'a Path,
    pub runtime: &'a Runtime,
    pub client: Option<&'a kube::Client>,
    pub node: &'a watch::Sender<Arc<Node>>,
    pub pods: &'a Arc<Registry>,
}

pub(crate) async fn start(on: Footing<'_>) -> anyhow::Result<(Plugins, Option<Csi>)> {
    let (settings, pods) = (&on.config.plugins, on.pods.clone());
    let plugins = Plugins::start(Host {
        root_dir: on.root_dir.into(),
        interfaces: settings.plugin_interfaces.clone(),
        patience: settings.plugin_request_timeout.0,
        cpu_policy: on.config.cpu_policy()?,
        runtime: on.runtime.clone(),
        client: on.client.cloned(),
        node: on.node.subscribe(),
        active_pods: Box::new(move || pods.active()),
    })?;
    if !settings.plugin_interfaces.contains(&Interface::Csi) {
        return Ok((plugins, None));
    }
    let csi = Csi::recall(on.root_dir, plugins.drivers().clone(), on.client.cloned(), on.node.subscribe()).await?;
    Ok((plugins, Some(csi)))
}

impl Kubelet {
    /// The part of admission that may take time, and is therefore left to the pod's own task.
    pub(crate) async fn assign_devices_and_cpus(&self, pod: &Pod) -> Result<(), Problem> {
        self.plugins.assign(pod).await.map_err(|error| match error {
            Error::SplitsCore { .. } => Problem::new(SPLITS_CORE, error),
            _ => unexpected(error),
        })
    }

    /// Upstream allocates devices before it counts resources, so a lack of them has the reason of a failed allocation.
    pub(crate) fn reword_lack_of_devices(&self, problem: Problem) -> Problem {
        match problem.reason.strip_prefix("OutOf").filter(|resource| self.plugins.provides(resource)) {
            Some(name) => {
                unexpected(format!("requested number of devices unavailable for {name}. {}", problem.message))
            }
            None => problem,
        }
    }

    pub(crate) fn check_not_pinned(&self, pod: &Pod) -> Result<(), Problem> {
        let message = "Resize is infeasible for Guaranteed Pods alongside CPU Manager static policy";
        if self.plugins.may_pin(pod_spec(pod)) { Err(Problem::new("Infeasible", message)) } else { Ok(()) }
    }

    pub(crate) fn with_devices_and_volumes(&self, mut status: NodeStatus) -> NodeStatus {
        self.plugins.describe(&mut status);
        self.volumes.describe(&mut status);
        status
    }

    /// Yields whenever [`Self::with_devices_and_volumes`] may have something new to say.
    pub(crate) fn device_and_volume_changes(&self) -> BoxStream<'static, ()> {
        stream::select(self.plugins.changes(), self.volumes.changes()).boxed()
    }
}

fn unexpected(why: impl Display) -> Problem {
    Problem::new(UNEXPECTED, format!("Allocate failed due to {why}, which is unexpected"))
}

/// Whether a step's failure ends the pod, where others are retried.
pub(crate) fn is_rejection(problem: &Problem) -> bool {
    [UNEXPECTED, SPLITS_CORE].contains(&problem.reason.as_str())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn config(settings: Value) -> Config {
        serde_json::from_value(settings).unwrap()
    }

    #[test]
    fn named_cpus_replace_the_reserved_amounts_and_amounts_round_up_to_whole_cpus() {
        let amounts =
            json!({"cpuManagerPolicy": "static", "kubeReserved": {"cpu": "1"}, "systemReserved": {"cpu": "100m"}});
        assert_eq!(config(amounts).cpu_policy().unwrap().unwrap().reserved_count, 2);
        let named = config(json!({"reservedSystemCPUs": "0-2", "kubeReserved": {"cpu": "1"}})).node_settings();
        assert_eq!(json!([named.kube_reserved, named.system_reserved]), json!([{}, {"cpu": "3"}]));
    }

    #[test]
    fn an_option_that_would_have_no_effect_is_refused() {
        for (policy, options, is_valid) in [
            ("static", json!({"full-pcpus-only": "true", "align-by-socket": "false"}), true),
            ("static", json!({"align-by-socket": "true"}), false),
            ("static", json!({"full-pcpus-only": "perhaps"}), false),
            ("none", json!({"full-pcpus-only": "true"}), false),
        ] {
            let settings = json!({"cpuManagerPolicy": policy, "cpuManagerPolicyOptions": options});
            assert_eq!(config(settings).cpu_policy().is_ok(), is_valid, "{policy} {options}");
        }
    }
}
