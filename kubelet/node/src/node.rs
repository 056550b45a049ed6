//! What the node has, what it offers to pods, and their place in its cgroup tree.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Container, NodeSystemInfo, PodSpec};
use keelson_conventions::{QosClass, Quantity, Resources};
use keelson_cri::{Runtime, v1};
use tokio::sync::watch;

use crate::cgroup::{Hierarchy, Limits, Policy, SandboxSize, Tree};
use crate::error::{At, Error, Result, blocking};
use crate::eviction::{Signal, Threshold, thresholds};
use crate::{Settings, machine};

#[derive(Clone)]
pub struct Node(pub(crate) Arc<Facts>);

pub(crate) struct Facts {
    pub(crate) root_dir: PathBuf,
    pub(crate) runtime: Runtime,
    pub(crate) cgroups: Tree,
    pub(crate) terms: watch::Sender<Arc<Terms>>,
    system_info: NodeSystemInfo,
}

/// The settings and all that follows from them. A change of the configuration replaces it whole.
pub(crate) struct Terms {
    pub(crate) settings: Arc<Settings>,
    pub(crate) thresholds: Vec<Threshold>,
    policy: Policy,
    capacity: Arc<Resources>,
    allocatable: Arc<Resources>,
    all_pods: Limits,
}

impl Node {
    /// Checks the settings and the machine, and makes `root_dir` and the cgroups above the pods.
    pub async fn start(settings: Settings, root_dir: &Path, runtime: Runtime) -> Result<Self> {
        let (settings, root_dir) = (settings.with_zeros_defaulted(), root_dir.to_owned());
        blocking(move || Ok(Self(Arc::new(Facts::gather(settings, root_dir, runtime)?)))).await
    }

    /// A made-up machine, for hollow nodes. It has only facts to offer: no folder or cgroup is made.
    pub fn simulated(capacity: Resources, runtime: Runtime) -> Result<Self> {
        let (settings, hierarchy) = (Settings::default().with_zeros_defaulted(), Hierarchy::detect()?);
        let (policy, capacity) = (Policy::new(&settings, &capacity, &hierarchy), Arc::new(capacity));
        let cgroups = Tree::planned(hierarchy, settings.cgroup_driver, &settings.cgroup_root)?;
        let (settings, allocatable, all_pods) = (settings.into(), capacity.clone(), Limits::default());
        let terms = Terms { settings, thresholds: Vec::new(), policy, capacity, allocatable, all_pods };
        let NodeSystemInfo { architecture, operating_system, .. } = machine::system_info();
        let system_info =
            NodeSystemInfo { architecture, operating_system, os_image: "Simulated".into(), ..Default::default() };
        let terms = watch::Sender::new(Arc::new(terms));
        Ok(Self(Arc::new(Facts { root_dir: PathBuf::new(), runtime, cgroups, terms, system_info })))
    }

    /// Checks new settings as [`Self::start`] does, and puts them in force. The cgroup tree stays where it is.
    pub async fn reconfigure(&self, settings: Settings) -> Result<()> {
        let (facts, present) = (self.0.clone(), self.terms());
        let settings = Settings { cgroup_driver: present.settings.cgroup_driver, ..settings.with_zeros_defaulted() };
        blocking(move || {
            let terms = Terms::new(settings, &facts.root_dir, &facts.cgroups.hierarchy)?;
            if terms.all_pods != present.all_pods {
                facts.cgroups.limit_all_pods(&terms.all_pods)?;
            }
            facts.terms.send_replace(Arc::new(terms));
            Ok(())
        })
        .await
    }

    pub(crate) fn terms(&self) -> Arc<Terms> {
        self.0.terms.borrow().clone()
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.terms().settings.clone()
    }

    pub fn capacity(&self) -> Arc<Resources> {
        self.terms().capacity.clone()
    }

    pub fn allocatable(&self) -> Arc<Resources> {
        self.terms().allocatable.clone()
    }

    /// All but the versions of the kubelet and the runtime.
    pub fn system_info(&self) -> NodeSystemInfo {
        self.0.system_info.clone()
    }

    pub fn is_cgroup_v2(&self) -> bool {
        self.0.cgroups.hierarchy.is_v2()
    }

    /// The pod's cgroup, as a sandbox's configuration names it.
    pub fn cgroup_parent(&self, uid: &str, qos: QosClass) -> String {
        self.0.cgroups.parent(uid, qos)
    }

    /// Makes or adopts the pod's cgroup, with the limits of `spec`.
    pub async fn ensure_pod_cgroup(&self, uid: &str, spec: &PodSpec) -> Result<()> {
        let (facts, uid, qos, limits) =
            (self.0.clone(), uid.to_owned(), QosClass::of(spec), self.terms().policy.pod(spec));
        blocking(move || facts.cgroups.ensure_pod(&uid, qos, limits)).await
    }

    /// The first step of a resize: makes room for both the present limits and those of `spec`. When the containers
    /// have changed, [`Self::ensure_pod_cgroup`] narrows it.
    pub async fn widen_pod_cgroup(&self, uid: &str, spec: &PodSpec) -> Result<()> {
        let (facts, uid, qos, limits) =
            (self.0.clone(), uid.to_owned(), QosClass::of(spec), self.terms().policy.pod(spec));
        blocking(move || facts.cgroups.widen_pod(&uid, qos, limits)).await
    }

    /// Kills whatever still runs in the pod's cgroup, and removes it with its children from every hierarchy.
    pub async fn remove_pod_cgroup(&self, uid: &str) -> Result<()> {
        let (facts, uid) = (self.0.clone(), uid.to_owned());
        blocking(move || facts.cgroups.remove_pod(&uid)).await
    }

    /// The pods that have a cgroup.
    pub async fn pod_cgroup_uids(&self) -> Result<Vec<String>> {
        let facts = self.0.clone();
        blocking(move || Ok(facts.cgroups.pod_uids())).await
    }

    /// What the runtime is to enforce on one container.
    pub fn container_resources(&self, spec: &PodSpec, container: &Container) -> v1::LinuxContainerResources {
        self.terms().policy.container(spec, container)
    }

    pub fn sandbox_resources(&self, spec: &PodSpec) -> SandboxSize {
        self.terms().policy.sandbox(spec)
    }
}

impl Facts {
    fn gather(settings: Settings, root_dir: PathBuf, runtime: Runtime) -> Result<Self> {
        std::fs::create_dir_all(&root_dir).at("create", &root_dir)?;
        let hierarchy = Hierarchy::detect()?;
        let terms = Terms::new(settings, &root_dir, &hierarchy)?;
        let cgroups =
            Tree::create(hierarchy, terms.settings.cgroup_driver, &terms.settings.cgroup_root, &terms.all_pods)?;
        let terms = watch::Sender::new(Arc::new(terms));
        Ok(Self { root_dir, runtime, cgroups, terms, system_info: machine::system_info() })
    }
}

impl Terms {
    fn new(settings: Settings, root_dir: &Path, hierarchy: &Hierarchy) -> Result<Self> {
        settings.validate()?;
        let (thresholds, reserved) = (thresholds(&settings)?, settings.reserved()?);
        if settings.fail_swap_on && machine::has_swap()? {
            return Err(Error::SwapIsOn);
        }
        let mut capacity = machine::capacity(root_dir)?;
        capacity.insert("pods".into(), Quantity::from_value(settings.max_pods.into()));
        let allocatable = allocatable(&capacity, &reserved, &thresholds)?;
        let policy = Policy::new(&settings, &capacity, hierarchy);
        let enforced = if settings.enforces_allocatable() { reserved } else { Resources::default() };
        let all_pods = Limits::of_all_pods(&capacity, &enforced, machine::processes()?.limit);
        let (settings, capacity, allocatable) = (settings.into(), capacity.into(), allocatable.into());
        Ok(Self { settings, thresholds, policy, capacity, allocatable, all_pods })
    }
}

/// Capacity, less reservations, hard eviction thresholds and the memory that lies in huge pages.
fn allocatable(capacity: &Resources, reserved: &Resources, thresholds: &[Threshold]) -> Result<Resources> {
    let margin = |signal, total: Quantity| {
        let hard = thresholds.iter().find(|threshold| threshold.signal == signal && threshold.grace.is_none());
        machine::bytes(hard.map_or(0, |threshold| threshold.level.of(total.value().unsigned_abs())))
    };
    let huge_pages = capacity.iter().filter(|(name, _)| name.starts_with("hugepages-")).map(|(_, amount)| *amount);
    let left = capacity.iter().map(|(name, &total)| {
        let withheld = match name.as_str() {
            "memory" => margin(Signal::Memory, total) + huge_pages.clone().sum(),
            "ephemeral-storage" => margin(Signal::NodeFsBytes, total),
            _ => Quantity::ZERO,
        };
        let left = total - reserved.amount(name) - withheld;
        if left.is_negative() {
            let problem = format!("more {name} is set aside than the node's {total}");
            return Err(Error::setting("kubeReserved, systemReserved or evictionHard", problem));
        }
        Ok((name.clone(), left))
    });
    left.collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::from_json;

    fn offered(settings: Value) -> Result<Resources> {
        let capacity = json!({"cpu": "4", "memory": "8Gi", "ephemeral-storage": "1000", "hugepages-2Mi": "1Gi"});
        let settings: Settings = from_json(settings);
        allocatable(&Resources::from_api(Some(&from_json(capacity))), &settings.reserved()?, &thresholds(&settings)?)
    }

    #[test]
    fn pods_get_what_reservations_thresholds_and_huge_pages_leave() {
        let left = offered(json!({"kubeReserved": {"cpu": "500m", "memory": "924Mi"}, "systemReserved": {"cpu": "1"}}));
        let expected = json!({"cpu": "2500m", "memory": "6Gi", "ephemeral-storage": "900", "hugepages-2Mi": "1Gi"});
        assert_eq!(left.unwrap(), Resources::from_api(Some(&from_json(expected))));
    }

    #[test]
    fn impossible_reservations_are_refused() {
        for reserved in [json!({"cpu": "5"}), json!({"gpu": "1"}), json!({"memory": "lots"}), json!({"cpu": "-1"})] {
            assert!(offered(json!({"kubeReserved": reserved})).is_err(), "{reserved}");
        }
    }
}
