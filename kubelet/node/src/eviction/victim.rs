//! Chooses the pod to evict, and says why. No I/O.

use std::cmp::Reverse;
use std::fmt::Write;

use k8s_openapi::api::core::v1::{Container, Pod, PodSpec};
use keelson_conventions::{Quantity, Resources, is_sidecar, pod_limits, pod_requests};

use super::gauge::Shortage;
use super::threshold::Scarce;
use crate::machine::bytes;
use crate::stats::{ContainerStats, PodStats};

const SYSTEM_CRITICAL_PRIORITY: i32 = 2_000_000_000;
const STORAGE: &str = "ephemeral-storage";

/// Whether the pod is static or of a system priority. Such a pod is never evicted.
pub fn is_critical(pod: &Pod) -> bool {
    let source = pod.metadata.annotations.as_ref().and_then(|all| all.get("kubernetes.io/config.source"));
    // Anyone can write that annotation, but a pod from the API always has a resource version.
    let is_static = source.is_some_and(|source| source == "file") && pod.metadata.resource_version.is_none();
    is_static || priority(pod) >= SYSTEM_CRITICAL_PRIORITY
}

fn priority(pod: &Pod) -> i32 {
    pod.spec.as_ref().and_then(|spec| spec.priority).unwrap_or(0)
}

/// First those over their request, then the lowest priority, then the largest excess.
pub(super) fn choose(pods: &[PodStats], resource: Scarce) -> Option<&PodStats> {
    pods.iter().filter(|stats| !is_critical(&stats.pod)).min_by_key(|stats| {
        let used = match resource {
            Scarce::Memory => stats.usage.memory.working_set,
            Scarce::Storage => stats.ephemeral.used_bytes,
            Scarce::Inodes => stats.ephemeral.inodes_used,
            Scarce::Pids => stats.usage.threads,
        };
        let requested = stats.pod.spec.as_ref().map_or(0, |spec| pod_requests(spec).amount(resource.name()).value());
        let excess = i128::from(used) - i128::from(requested);
        (excess <= 0, priority(&stats.pod), Reverse(excess))
    })
}

pub(super) fn explain(victim: &PodStats, shortage: &Shortage) -> String {
    let (name, level, available) = (shortage.resource.name(), bytes(shortage.level), bytes(shortage.available));
    let mut message =
        format!("The node was low on resource: {name}. Threshold quantity: {level}, available: {available}. ");
    for (container, stats) in containers(victim) {
        let used = bytes(match shortage.resource {
            Scarce::Memory => stats.usage.memory.working_set,
            Scarce::Storage => storage(stats),
            Scarce::Inodes | Scarce::Pids => break,
        });
        let request =
            Resources::from_api(container.resources.as_ref().and_then(|it| it.requests.as_ref())).amount(name);
        if used > request {
            let container = &container.name;
            let _ = write!(
                message,
                "Container {container} was using {used}, request is {request}, has larger consumption of {name}. "
            );
        }
    }
    message
}

/// Whether an emptyDir on disk has a size limit. The kernel itself bounds one in memory.
pub(super) fn limits_volumes(spec: &PodSpec) -> bool {
    let mut empty_dirs = spec.volumes.iter().flatten().filter_map(|volume| volume.empty_dir.as_ref());
    empty_dirs.any(|it| it.size_limit.is_some() && it.medium.as_deref().is_none_or(str::is_empty))
}

pub(super) fn limits_containers(spec: &PodSpec) -> bool {
    spec.containers.iter().chain(spec.init_containers.iter().flatten()).any(|it| !storage_limit(it).is_zero())
}

/// The message for the first of its own limits that the pod has passed.
pub(super) fn exceeded_storage_limit(stats: &PodStats) -> Option<String> {
    let spec = stats.pod.spec.as_ref()?;
    let exceeds = |used, limit: Quantity| !limit.is_zero() && bytes(used) > limit;
    let of_volume = stats.volumes.iter().find_map(|(placed, usage)| {
        let volume = spec.volumes.iter().flatten().find(|volume| volume.name == placed.name)?;
        let limit = Quantity::try_from(volume.empty_dir.as_ref()?.size_limit.as_ref()?).ok()?;
        (placed.backing.is_ephemeral_storage() && exceeds(usage.used_bytes, limit))
            .then(|| format!("Usage of EmptyDir volume {:?} exceeds the limit \"{limit}\". ", placed.name))
    });
    let of_pod = || {
        let limit = pod_limits(spec).amount(STORAGE);
        exceeds(stats.ephemeral.used_bytes, limit)
            .then(|| format!("Pod ephemeral local storage usage exceeds the total limit of containers {limit}. "))
    };
    let of_container = || {
        let (container, _) = containers(stats).find(|(it, stats)| exceeds(storage(stats), storage_limit(it)))?;
        let (name, limit) = (&container.name, storage_limit(container));
        Some(format!("Container {name} exceeded its local ephemeral storage limit \"{limit}\". "))
    };
    of_volume.or_else(of_pod).or_else(of_container)
}

fn containers(stats: &PodStats) -> impl Iterator<Item = (&Container, &ContainerStats)> {
    let specs = stats.pod.spec.iter();
    let lasting = specs
        .flat_map(|spec| spec.init_containers.iter().flatten().filter(|it| is_sidecar(it)).chain(&spec.containers));
    lasting.filter_map(|container| Some((container, stats.containers.iter().find(|it| it.name == container.name)?)))
}

fn storage(container: &ContainerStats) -> u64 {
    container.root_fs.used_bytes + container.logs.used_bytes
}

fn storage_limit(container: &Container) -> Quantity {
    let limit = container.resources.as_ref().and_then(|resources| resources.limits.as_ref()?.get(STORAGE));
    limit.and_then(|limit| Quantity::try_from(limit).ok()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use keelson_volumes::{Backing, Placed};
    use serde_json::json;

    use super::*;
    use crate::from_json;
    use crate::stats::FileSystem;

    fn using(name: &str, priority: i32, request: u64, used: u64) -> PodStats {
        let requests = json!({"memory": request.to_string(), STORAGE: request.to_string()});
        let version = (name != "static").then_some("1");
        let pod = Arc::new(from_json(json!({
            "metadata": {"name": name, "resourceVersion": version, "annotations": {"kubernetes.io/config.source": "file"}},
            "spec": {"priority": priority, "containers": [{"name": "c", "resources": {"requests": requests}}]},
        })));
        let mut stats = PodStats { pod, ..Default::default() };
        (stats.usage.memory.working_set, stats.ephemeral.used_bytes) = (used, used);
        stats
    }

    #[test]
    fn pods_over_their_request_go_first_by_priority_and_then_by_excess_and_critical_ones_never() {
        for resource in [Scarce::Memory, Scarce::Storage] {
            let mut pods = vec![
                using("static", -9, 0, 900),
                using("system", SYSTEM_CRITICAL_PRIORITY, 0, 900),
                using("modest", -5, 500, 400),
                using("important", 100, 0, 800),
                using("large", 0, 690, 700),
                using("greedy", 0, 10, 200),
            ];
            let mut order = Vec::new();
            while let Some(victim) = choose(&pods, resource).map(|stats| stats.pod.clone()) {
                pods.retain(|stats| stats.pod != victim);
                order.extend(victim.metadata.name.clone());
            }
            assert_eq!(order, ["greedy", "large", "important", "modest"]);
        }
    }

    #[test]
    fn each_storage_limit_is_named_when_it_is_passed() {
        let limited = |name| json!({"name": name, "resources": {"limits": {STORAGE: "100"}}});
        let volume = json!({"name": "v", "emptyDir": {"sizeLimit": "150"}});
        let pod: Arc<Pod> =
            Arc::new(from_json(json!({"spec": {"containers": [limited("a"), limited("b")], "volumes": [volume]}})));
        let placed =
            Placed { name: "v".into(), path: "/".into(), backing: Backing::DiskScratch, read_only: false, claim: None };
        for (in_volume, in_container, expected) in [
            (100, 100, ""),
            (151, 0, r#"Usage of EmptyDir volume "v" exceeds the limit "150". "#),
            (150, 51, "Pod ephemeral local storage usage exceeds the total limit of containers 200. "),
            (0, 101, r#"Container a exceeded its local ephemeral storage limit "100". "#),
        ] {
            let holding = |bytes| FileSystem::default().holding(bytes, 1);
            let stats = PodStats {
                pod: pod.clone(),
                containers: vec![ContainerStats {
                    name: "a".into(),
                    root_fs: holding(in_container),
                    ..Default::default()
                }],
                volumes: vec![(placed.clone(), holding(in_volume))],
                ephemeral: holding(in_volume + in_container),
                ..Default::default()
            };
            assert_eq!(exceeded_storage_limit(&stats).unwrap_or_default(), expected);
        }
    }
}
