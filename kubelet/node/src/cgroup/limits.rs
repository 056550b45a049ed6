//! From requests and limits to the numbers that the kernel takes. No I/O.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Container, PodSpec, ResourceRequirements};
use keelson_conventions::{QosClass, Quantity, Resources, is_sidecar, pod_limits, pod_requests};
use keelson_cri::v1;
use keelson_plugins::exclusive_cpus;

use super::Hierarchy;
use crate::Settings;

const MIN_SHARES: u64 = 2;
const MAX_SHARES: u64 = 262_144;
const MIN_QUOTA_MICROS: u64 = 1000;
/// The kernel refuses a quota of 2^44 microseconds or more.
const MAX_QUOTA_MICROS: u64 = (1 << 44) - 1;
const GUARANTEED_OOM_SCORE: i64 = -997;
const NODE_CRITICAL_PRIORITY: i32 = 2_000_001_000;

/// One cgroup's settings. `None` is no limit.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Limits {
    /// The requested CPU, which becomes a weight.
    pub(crate) milli_cpu: u64,
    pub(crate) quota: Option<Quota>,
    pub(crate) memory: Option<u64>,
    pub(crate) pids: Option<u64>,
    /// Bytes for each page size, under the kernel's name for it.
    pub(crate) huge_pages: Vec<(String, u64)>,
}

/// In microseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Quota {
    pub(crate) time: u64,
    pub(crate) period: u64,
}

impl Limits {
    /// For the cgroup above all pods.
    pub(crate) fn of_all_pods(capacity: &Resources, reserved: &Resources, pid_limit: u64) -> Self {
        let left = |name| capacity.amount(name) - reserved.amount(name);
        Self {
            milli_cpu: left("cpu").milli_value().unsigned_abs(),
            memory: positive(left("memory")),
            pids: positive(reserved.amount("pid")).map(|reserved| pid_limit.saturating_sub(reserved)),
            ..Self::default()
        }
    }

    pub(crate) fn widened_to(&self, other: &Self) -> Self {
        Self {
            milli_cpu: self.milli_cpu.max(other.milli_cpu),
            quota: self.quota.zip(other.quota).map(|(a, b)| a.max(b)),
            memory: self.memory.zip(other.memory).map(|(a, b)| a.max(b)),
            ..self.clone()
        }
    }

    /// `cpu.shares` on v1, `cpu.weight` on v2.
    pub(crate) fn cpu_weight(&self, v2: bool) -> u64 {
        let shares = shares(self.milli_cpu);
        if v2 { 1 + (shares - MIN_SHARES) * 9999 / (MAX_SHARES - MIN_SHARES) } else { shares }
    }
}

/// What a runtime that runs pods in virtual machines sizes one by.
pub struct SandboxSize {
    pub containers: v1::LinuxContainerResources,
    /// That of the pod's RuntimeClass.
    pub overhead: v1::LinuxContainerResources,
}

/// What the node's settings and kernel add to a pod's own wishes.
#[derive(Default)]
pub(crate) struct Policy {
    /// `None` if CPU limits are not enforced.
    quota_period: Option<Duration>,
    pins_cpus: bool,
    pod_pids: Option<u64>,
    node_memory: u64,
    /// Each size's resource name and kernel name.
    page_sizes: Vec<(String, String)>,
    limits_swap: bool,
    /// Settings that only v2 has.
    unified: Vec<(&'static str, &'static str)>,
}

impl Policy {
    pub(crate) fn new(settings: &Settings, capacity: &Resources, hierarchy: &Hierarchy) -> Self {
        let page_sizes = capacity.keys().filter_map(|name| {
            let size = name.strip_prefix("hugepages-").filter(|_| hierarchy.has_controller("hugetlb"))?;
            Some((name.clone(), size.replace('i', "B")))
        });
        let limits_swap = hierarchy.limits_swap();
        let unified =
            [(!settings.single_process_oom_kill, "memory.oom.group", "1"), (limits_swap, "memory.swap.max", "0")];
        let unified = unified.into_iter().filter(|(wanted, ..)| *wanted && hierarchy.is_v2());
        Self {
            quota_period: settings.cpu_cfs_quota.then_some(settings.cpu_cfs_quota_period.0),
            pins_cpus: settings.pins_cpus,
            pod_pids: u64::try_from(settings.pod_pids_limit).ok().filter(|limit| *limit > 0),
            node_memory: capacity.amount("memory").value().unsigned_abs(),
            page_sizes: page_sizes.collect(),
            limits_swap: limits_swap && !hierarchy.is_v2(),
            unified: unified.map(|(_, file, value)| (file, value)).collect(),
        }
    }

    pub(crate) fn pod(&self, spec: &PodSpec) -> Limits {
        let (requests, total) = (pod_requests(spec), pod_limits(spec));
        let containers = || spec.containers.iter().chain(spec.init_containers.iter().flatten());
        // One container without a limit leaves the whole pod without one.
        let cap = |name| {
            let is_set = |resources: &Option<_>| !limits(resources.as_ref()).amount(name).is_zero();
            let is_capped = is_set(&spec.resources) || containers().all(|container| is_set(&container.resources));
            if is_capped { total.amount(name) } else { Quantity::ZERO }
        };
        Limits {
            milli_cpu: requests.amount("cpu").milli_value().unsigned_abs(),
            quota: self
                .quota(cap("cpu"))
                .filter(|_| !(self.pins_cpus && containers().any(|it| exclusive_cpus(spec, it) > 0))),
            memory: positive(cap("memory")),
            pids: self.pod_pids,
            huge_pages: self.huge_pages(&requests).collect(),
        }
    }

    pub(crate) fn container(&self, spec: &PodSpec, container: &Container) -> v1::LinuxContainerResources {
        let own = limits(container.resources.as_ref());
        let mut effective = limits(spec.resources.as_ref());
        effective.extend(own.iter().filter(|(_, limit)| !limit.is_zero()).map(|(name, limit)| (name.clone(), *limit)));
        let cpu = requests(container).get("cpu").copied().unwrap_or(effective.amount("cpu"));
        let (quota, memory) = (self.quota(effective.amount("cpu")), effective.amount("memory").value());
        let huge_pages = self.huge_pages(&effective).map(|(page_size, limit)| v1::HugepageLimit { page_size, limit });
        v1::LinuxContainerResources {
            cpu_shares: shares(cpu.milli_value().unsigned_abs()).cast_signed(),
            cpu_quota: quota.map_or(0, |quota| quota.time.cast_signed()),
            cpu_period: self.quota_period.map_or(0, |period| period.as_micros() as i64),
            memory_limit_in_bytes: memory,
            memory_swap_limit_in_bytes: if self.limits_swap { memory } else { 0 },
            oom_score_adj: self.oom_score(spec, container),
            hugepage_limits: huge_pages.collect(),
            unified: self.unified.iter().map(|&(file, value)| (file.into(), value.into())).collect(),
            ..Default::default()
        }
    }

    pub(crate) fn sandbox(&self, spec: &PodSpec) -> SandboxSize {
        let size = |cpu_request: Quantity, cpu_limit, memory: Quantity| v1::LinuxContainerResources {
            cpu_shares: shares(cpu_request.milli_value().unsigned_abs()).cast_signed(),
            cpu_quota: self.quota(cpu_limit).map_or(0, |quota| quota.time.cast_signed()),
            cpu_period: self.quota_period.map_or(0, |period| period.as_micros() as i64),
            memory_limit_in_bytes: memory.value(),
            ..Default::default()
        };
        let (requests, limits, overhead) =
            (pod_requests(spec), pod_limits(spec), Resources::from_api(spec.overhead.as_ref()));
        let net = |total: &Resources, name| (total.amount(name) - overhead.amount(name)).max(Quantity::ZERO);
        SandboxSize {
            containers: size(net(&requests, "cpu"), net(&limits, "cpu"), net(&limits, "memory")),
            overhead: size(overhead.amount("cpu"), overhead.amount("cpu"), overhead.amount("memory")),
        }
    }

    fn quota(&self, cpu: Quantity) -> Option<Quota> {
        let period = self.quota_period.filter(|_| cpu > Quantity::ZERO)?.as_micros() as u64;
        let time = cpu.milli_value().unsigned_abs().saturating_mul(period) / 1000;
        Some(Quota { time: time.clamp(MIN_QUOTA_MICROS, MAX_QUOTA_MICROS), period })
    }

    fn huge_pages(&self, amounts: &Resources) -> impl Iterator<Item = (String, u64)> {
        self.page_sizes.iter().map(|(name, size)| (size.clone(), amounts.amount(name).value().unsigned_abs()))
    }

    /// The smaller a burstable container's share of the node's memory, the sooner the kernel kills it.
    fn oom_score(&self, spec: &PodSpec, container: &Container) -> i64 {
        let memory = |container| requests(container).amount("memory").value();
        match QosClass::of(spec) {
            _ if spec.priority >= Some(NODE_CRITICAL_PRIORITY) => GUARANTEED_OOM_SCORE,
            QosClass::Guaranteed => GUARANTEED_OOM_SCORE,
            QosClass::BestEffort => 1000,
            QosClass::Burstable => {
                // A sidecar must outlast every container that it serves.
                let served = spec.containers.iter().map(memory).min().filter(|_| is_sidecar(container));
                let request = memory(container).max(served.unwrap_or(0));
                let share = request.saturating_mul(1000) / self.node_memory.cast_signed().max(1);
                (1000 - share).clamp(1000 + GUARANTEED_OOM_SCORE, 999)
            }
        }
    }
}

fn shares(milli_cpu: u64) -> u64 {
    (milli_cpu.saturating_mul(1024) / 1000).clamp(MIN_SHARES, MAX_SHARES)
}

fn positive(amount: Quantity) -> Option<u64> {
    u64::try_from(amount.value()).ok().filter(|amount| *amount > 0)
}

fn limits(resources: Option<&ResourceRequirements>) -> Resources {
    Resources::from_api(resources.and_then(|resources| resources.limits.as_ref()))
}

fn requests(container: &Container) -> Resources {
    Resources::from_api(container.resources.as_ref().and_then(|resources| resources.requests.as_ref()))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::from_json;

    fn policy() -> Policy {
        Policy { quota_period: Some(Duration::from_millis(100)), node_memory: 1000, ..Policy::default() }
    }

    fn container(requests: Value, limits: Value) -> Value {
        json!({"name": "c", "resources": {"requests": requests, "limits": limits}})
    }

    #[test]
    fn a_pod_is_capped_only_in_what_all_its_containers_limit() {
        let both = container(json!({"cpu": "250m"}), json!({"cpu": "500m", "memory": "100"}));
        let memory_only = container(json!({}), json!({"memory": "50"}));
        for (spec, expected) in [
            (json!({"containers": [both, both]}), (500, Some(100_000), Some(200))),
            (json!({"containers": [both, memory_only]}), (250, None, Some(150))),
            (json!({"containers": [both], "initContainers": [{"name": "i"}]}), (250, None, None)),
            (json!({"containers": [{"name": "c"}], "resources": {"limits": {"memory": "70"}}}), (0, None, Some(70))),
        ] {
            let limits = policy().pod(&from_json(spec.clone()));
            assert_eq!((limits.milli_cpu, limits.quota.map(|quota| quota.time), limits.memory), expected, "{spec}");
        }
    }

    #[test]
    fn containers_get_upstreams_shares_quota_and_oom_score() {
        let exact = json!({"cpu": "200m", "memory": "100"});
        for (container, expected) in [
            (json!({"name": "c"}), (2, 0, 1000)),
            (container(exact.clone(), exact), (204, 20_000, -997)),
            (container(json!({"memory": "250"}), json!({"cpu": "1m"})), (2, 1000, 750)),
            (container(json!({"cpu": "1000"}), json!({})), (262_144, 0, 999)),
            (container(json!({"memory": "1000"}), json!({})), (2, 0, 3)),
        ] {
            let spec: PodSpec = from_json(json!({"containers": [container]}));
            let it = policy().container(&spec, &spec.containers[0]);
            assert_eq!((it.cpu_shares, it.cpu_quota, it.oom_score_adj), expected, "{container}");
        }
    }

    #[test]
    fn shares_span_the_whole_range_of_v2_weights() {
        for (milli_cpu, weight) in [(0, 1), (1000, 39), (u64::MAX, 10_000)] {
            assert_eq!(Limits { milli_cpu, ..Limits::default() }.cpu_weight(true), weight);
        }
    }
}
