//! What a pod asks for, and the state that it is in.

use std::fmt;

use k8s_openapi::api::core::v1::{Container, Pod, PodSpec, ResourceRequirements};

use crate::Resources;

type Side = fn(Option<&ResourceRequirements>) -> Resources;

fn requests(resources: Option<&ResourceRequirements>) -> Resources {
    Resources::from_api(resources.and_then(|resources| resources.requests.as_ref()))
}

fn limits(resources: Option<&ResourceRequirements>) -> Resources {
    Resources::from_api(resources.and_then(|resources| resources.limits.as_ref()))
}

/// What a node must set aside for the pod, with its overhead.
pub fn pod_requests(spec: &PodSpec) -> Resources {
    let mut total = peak(spec, requests);
    total += &Resources::from_api(spec.overhead.as_ref());
    total
}

/// The sum of the limits that are set. A container without a limit adds nothing, so this alone is no cap on the pod.
pub fn pod_limits(spec: &PodSpec) -> Resources {
    let mut total = peak(spec, limits);
    for (name, overhead) in Resources::from_api(spec.overhead.as_ref()).iter() {
        if let Some(limit) = total.get_mut(name).filter(|limit| !limit.is_zero()) {
            *limit += *overhead;
        }
    }
    total
}

/// The most in use at any stage: an init container runs beside the sidecars before it, the others beside all sidecars.
fn peak(spec: &PodSpec, side: Side) -> Resources {
    let (mut running, mut init_peak) = (Resources::default(), Resources::default());
    for container in spec.init_containers.iter().flatten() {
        let mut stage = side(container.resources.as_ref());
        stage += &running;
        init_peak.raise_to(&stage);
        if is_sidecar(container) {
            running = stage;
        }
    }
    for container in &spec.containers {
        running += &side(container.resources.as_ref());
    }
    running.raise_to(&init_peak);
    running.extend(side(spec.resources.as_ref()).0);
    running
}

/// Whether an init container keeps running beside the others.
pub fn is_sidecar(init_container: &Container) -> bool {
    init_container.restart_policy.as_deref() == Some("Always")
}

/// A pod's class of service, from the least protected to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum QosClass {
    BestEffort,
    Burstable,
    Guaranteed,
}

impl QosClass {
    pub fn of(spec: &PodSpec) -> Self {
        let own = spec.resources.as_ref();
        if !requests(own).is_empty() || !limits(own).is_empty() {
            return Self::of_one(own);
        }
        let containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
        containers
            .map(|container| Self::of_one(container.resources.as_ref()))
            .reduce(|a, b| if a == b { a } else { Self::Burstable })
            .unwrap_or(Self::BestEffort)
    }

    fn of_one(resources: Option<&ResourceRequirements>) -> Self {
        let (requests, limits) = (requests(resources), limits(resources));
        let pairs = ["cpu", "memory"].map(|name| (requests.amount(name), limits.amount(name)));
        if pairs.iter().all(|(request, limit)| request.is_zero() && limit.is_zero()) {
            Self::BestEffort
        } else if pairs.iter().all(|(request, limit)| request == limit && !limit.is_zero()) {
            Self::Guaranteed
        } else {
            Self::Burstable
        }
    }

    /// As `status.qosClass` spells it.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::BestEffort => "BestEffort",
            Self::Burstable => "Burstable",
            Self::Guaranteed => "Guaranteed",
        }
    }
}

impl fmt::Display for QosClass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// Whether the pod's `Ready` condition is true.
pub fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

/// Whether the pod has ended for good.
pub fn is_terminal(pod: &Pod) -> bool {
    matches!(pod.status.as_ref().and_then(|status| status.phase.as_deref()), Some("Succeeded" | "Failed"))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn spec(value: Value) -> PodSpec {
        serde_json::from_value(value).unwrap()
    }

    fn asking(cpu: &str) -> Value {
        json!({"name": "c", "resources": {"requests": {"cpu": cpu}}})
    }

    #[test]
    fn a_pod_requests_its_busiest_stage() {
        let mut sidecar = asking("1");
        sidecar["restartPolicy"] = json!("Always");
        let cases = [
            (json!({"containers": [asking("1"), asking("500m")]}), "1500m"),
            (json!({"containers": [asking("1")], "initContainers": [asking("3"), asking("2")]}), "3"),
            (json!({"containers": [asking("1")], "initContainers": [sidecar, asking("3")]}), "4"),
            (json!({"containers": [asking("1")], "initContainers": [asking("3"), sidecar]}), "3"),
            (json!({"containers": [asking("1")], "initContainers": [sidecar], "overhead": {"cpu": "1m"}}), "2001m"),
            (json!({"containers": [asking("1")], "resources": {"requests": {"cpu": "5"}}}), "5"),
        ];
        for (pod, cpu) in cases {
            assert_eq!(pod_requests(&spec(pod.clone())).amount("cpu").to_string(), cpu, "{pod}");
        }
    }

    #[test]
    fn only_a_pod_whose_every_container_is_pinned_is_guaranteed() {
        let amounts = json!({"cpu": "1", "memory": "1Gi"});
        let pinned = json!({"name": "c", "resources": {"requests": amounts, "limits": amounts}});
        let cases = [
            (json!({"containers": [asking("0")]}), QosClass::BestEffort),
            (json!({"containers": [asking("1")]}), QosClass::Burstable),
            (json!({"containers": [pinned]}), QosClass::Guaranteed),
            (json!({"containers": [pinned], "initContainers": [{"name": "i"}]}), QosClass::Burstable),
            (json!({"containers": [{"name": "c"}], "resources": pinned["resources"]}), QosClass::Guaranteed),
        ];
        for (pod, class) in cases {
            assert_eq!(QosClass::of(&spec(pod.clone())), class, "{pod}");
        }
    }
}
