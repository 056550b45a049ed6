//! Whether the node takes a pod on. Pure, and with upstream's reasons, which controllers and people match on.

use std::cmp::Reverse;
use std::fmt;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{ContainerPort, Node, Pod, PodSpec, Taint};
use keelson_conventions::{QosClass, Quantity, Resources, is_sidecar, pod_fits_node, pod_requests, tolerates};
use keelson_node::{Pressure, is_critical};

use crate::pod::{Problem, pod_spec};
use crate::runtime_config::needs_apparmor;
use crate::runtime_config::sandbox::dotted;
use crate::sources::manifests::is_static;

/// Namespaced, and unable to harm other pods.
const SAFE_SYSCTLS: [&str; 12] = [
    "kernel.shm_rmid_forced",
    "net.ipv4.ip_local_port_range",
    "net.ipv4.ip_local_reserved_ports",
    "net.ipv4.ip_unprivileged_port_start",
    "net.ipv4.ping_group_range",
    "net.ipv4.tcp_fin_timeout",
    "net.ipv4.tcp_keepalive_intvl",
    "net.ipv4.tcp_keepalive_probes",
    "net.ipv4.tcp_keepalive_time",
    "net.ipv4.tcp_rmem",
    "net.ipv4.tcp_syncookies",
    "net.ipv4.tcp_wmem",
];
const IPC_SYSCTLS: [&str; 4] = ["kernel.shm", "kernel.msg", "kernel.sem", "fs.mqueue."];

pub(crate) struct Situation<'a> {
    pub node: &'a Node,
    /// The pods that hold resources on the node.
    pub pods: &'a [Arc<Pod>],
    pub pressure: Pressure,
    pub shutting_down: bool,
    pub allowed_sysctls: &'a [String],
    pub has_apparmor: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Admitted {
    /// The pods that must go to make room for a critical one.
    pub victims: Vec<Arc<Pod>>,
}

pub(crate) struct Shortage {
    pub resource: String,
    /// In thousandths for CPU, and in whole units for the rest.
    pub requested: i64,
    used: i64,
    pub capacity: i64,
}

pub(crate) fn admit(pod: &Pod, situation: &Situation<'_>) -> Result<Admitted, Problem> {
    let spec = pod_spec(pod);
    if situation.shutting_down {
        return Err(Problem::new("NodeShutdown", "Pod was rejected as the node is shutting down."));
    }
    if !is_critical(pod) {
        check_pressure(spec, situation.pressure)?;
    }
    check_supported(spec, situation.node)?;
    check_sysctls(spec, situation.allowed_sysctls)?;
    if !situation.has_apparmor && needs_apparmor(pod) {
        return Err(Problem::new("AppArmor", "Cannot enforce AppArmor: AppArmor is not enabled on the host"));
    }
    let allocatable =
        Resources::from_api(situation.node.status.as_ref().and_then(|status| status.allocatable.as_ref()));
    let victims = make_room(pod, situation.pods, &allocatable)?;
    check_placement(pod, situation)?;
    Ok(Admitted { victims })
}

/// Under memory pressure alone, only pods that ask for nothing are refused.
fn check_pressure(spec: &PodSpec, pressure: Pressure) -> Result<(), Problem> {
    let conditions =
        [("MemoryPressure", pressure.memory), ("DiskPressure", pressure.disk), ("PIDPressure", pressure.pid)];
    let names: Vec<_> = conditions.into_iter().filter(|(_, holds)| *holds).map(|(name, _)| name).collect();
    let taint =
        Taint { key: "node.kubernetes.io/memory-pressure".into(), effect: "NoSchedule".into(), ..Taint::default() };
    let copes = || {
        QosClass::of(spec) != QosClass::BestEffort || tolerates(spec.tolerations.as_deref().unwrap_or_default(), &taint)
    };
    match names.as_slice() {
        [] => Ok(()),
        ["MemoryPressure"] if copes() => Ok(()),
        _ => Err(Problem::new("Evicted", format!("The node had condition: [{}]. ", names.join(" ")))),
    }
}

fn check_supported(spec: &PodSpec, node: &Node) -> Result<(), Problem> {
    if spec.os.as_ref().is_some_and(|os| os.name != "linux") {
        return Err(Problem::new("PodOSNotSupported", "Failed to admit pod as the OS field doesn't match node OS"));
    }
    let strict =
        spec.security_context.as_ref().and_then(|it| it.supplemental_groups_policy.as_deref()) == Some("Strict");
    let features = node.status.as_ref().and_then(|status| status.features.as_ref());
    if strict && features.and_then(|features| features.supplemental_groups_policy) != Some(true) {
        let message = "SupplementalGroupsPolicy=Strict is not supported in this node";
        return Err(Problem::new("SupplementalGroupsPolicyNotSupported", message));
    }
    let containers = || spec.init_containers.iter().flatten().chain(&spec.containers);
    let mut sources = containers().flat_map(|it| it.env.iter().flatten()).filter_map(|it| it.value_from.as_ref());
    let unsupported = [
        ("spec.resourceClaims", spec.resource_claims.as_ref().is_some_and(|claims| !claims.is_empty())),
        ("spec.hostUsers: false", spec.host_users == Some(false)),
        (
            "lifecycle.stopSignal",
            containers().any(|it| it.lifecycle.as_ref().is_some_and(|it| it.stop_signal.is_some())),
        ),
        ("env.valueFrom.fileKeyRef", sources.any(|source| source.file_key_ref.is_some())),
    ];
    if let Some((field, _)) = unsupported.into_iter().find(|(_, used)| *used) {
        return Err(Problem::new("UnsupportedField", format!("{field} is not supported by this kubelet")));
    }
    keelson_volumes::check_supported(spec).map_err(|error| Problem::new("UnsupportedField", error))
}

fn check_sysctls(spec: &PodSpec, allowed: &[String]) -> Result<(), Problem> {
    for sysctl in spec.security_context.iter().flat_map(|context| context.sysctls.iter().flatten()) {
        let name = dotted(&sysctl.name);
        let permits = |pattern: &String| match dotted(pattern).strip_suffix('*') {
            Some(prefix) => name.starts_with(prefix),
            None => name == dotted(pattern),
        };
        let (of_network, of_ipc) =
            (name.starts_with("net."), IPC_SYSCTLS.iter().any(|prefix| name.starts_with(prefix)));
        let why = if !(of_network || of_ipc) || !(SAFE_SYSCTLS.contains(&name.as_str()) || allowed.iter().any(permits))
        {
            "not allowlisted"
        } else if of_network && spec.host_network == Some(true) {
            "not allowed with host net enabled"
        } else if of_ipc && spec.host_ipc == Some(true) {
            "not allowed with host ipc enabled"
        } else {
            continue;
        };
        return Err(Problem::new("SysctlForbidden", format!("forbidden sysctl: {name:?} {why}")));
    }
    Ok(())
}

fn check_placement(pod: &Pod, situation: &Situation<'_>) -> Result<(), Problem> {
    let spec = pod_spec(pod);
    let failed = |predicate: &str, why: &str| {
        Err(Problem::new(predicate, format!("Predicate {predicate} failed: node(s) {why}")))
    };
    let mut taints = situation.node.spec.iter().flat_map(|node| node.taints.iter().flatten());
    let repels = |taint: &Taint| {
        taint.effect == "NoExecute" && !tolerates(spec.tolerations.as_deref().unwrap_or_default(), taint)
    };
    let is_taken =
        |port| situation.pods.iter().flat_map(|other| host_ports(pod_spec(other))).any(|used| collide(port, used));
    if !pod_fits_node(spec, situation.node) {
        failed("NodeAffinity", "didn't match Pod's node affinity/selector")
    } else if host_ports(spec).any(is_taken) {
        failed("NodePorts", "didn't have free ports for the requested pod ports")
    } else if !is_static(pod) && taints.any(repels) {
        failed("TaintToleration", "had taints that the pod didn't tolerate")
    } else {
        Ok(())
    }
}

fn host_ports(spec: &PodSpec) -> impl Iterator<Item = &ContainerPort> {
    let lasting = spec.init_containers.iter().flatten().filter(|it| is_sidecar(it)).chain(&spec.containers);
    lasting.flat_map(|container| container.ports.iter().flatten()).filter(|port| port.host_port.unwrap_or(0) > 0)
}

fn collide(one: &ContainerPort, other: &ContainerPort) -> bool {
    let [protocol, other_protocol] = [one, other].map(|port| port.protocol.as_deref().unwrap_or("TCP"));
    let [ip, other_ip] = [one, other].map(|port| port.host_ip.as_deref().filter(|ip| !matches!(*ip, "" | "0.0.0.0")));
    one.host_port == other.host_port && protocol == other_protocol && ip.zip(other_ip).is_none_or(|(a, b)| a == b)
}

/// A critical pod displaces others: the lowest class first, and within a class the one that frees the most.
fn make_room(pod: &Pod, pods: &[Arc<Pod>], allocatable: &Resources) -> Result<Vec<Arc<Pod>>, Problem> {
    let (mut staying, mut victims) = (pods.to_vec(), Vec::new());
    while let Some(shortage) = shortages(pod, &staying, allocatable).into_iter().next() {
        let frees = |other: &Pod| demand(other).amount(&shortage.resource);
        let rank = |other: &Pod| match QosClass::of(pod_spec(other)) {
            QosClass::BestEffort => 0,
            QosClass::Burstable => 1,
            QosClass::Guaranteed => 2,
        };
        let candidates = staying.iter().enumerate().filter(|(_, other)| is_critical(pod) && !is_critical(other));
        let helpful = candidates.filter(|(_, other)| !frees(other).is_zero());
        match helpful.min_by_key(|(_, other)| (rank(other), Reverse(frees(other)))) {
            Some((at, _)) => victims.push(staying.swap_remove(at)),
            None => return Err(Problem::new(&format!("OutOf{}", shortage.resource), shortage)),
        }
    }
    Ok(victims)
}

/// What `pod` would lack beside `others`. An extended resource that the node does not list is not the node's to count.
pub(crate) fn shortages(pod: &Pod, others: &[Arc<Pod>], allocatable: &Resources) -> Vec<Shortage> {
    let mut used = Resources::default();
    for other in others {
        used += &demand(other);
    }
    let counted = demand(pod).0.into_iter().filter(|(name, _)| !name.contains('/') || allocatable.contains_key(name));
    let short = counted.filter_map(|(resource, requested)| {
        let (used, capacity) = (used.amount(&resource), allocatable.amount(&resource));
        let is_short = !requested.is_zero() && used + requested > capacity;
        let count = |amount: Quantity| if resource == "cpu" { amount.milli_value() } else { amount.value() };
        let [requested, used, capacity] = [requested, used, capacity].map(count);
        is_short.then_some(Shortage { resource, requested, used, capacity })
    });
    short.collect()
}

fn demand(pod: &Pod) -> Resources {
    let mut demand = pod_requests(pod_spec(pod));
    demand.insert("pods".into(), Quantity::from_value(1));
    demand
}

impl fmt::Display for Shortage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { resource, requested, used, capacity } = self;
        write!(
            f,
            "Node didn't have enough resource: {resource}, requested: {requested}, used: {used}, capacity: {capacity}"
        )
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::pod::example::pod;

    fn asking(requests: Value) -> Value {
        json!({"containers": [{"name": "main", "resources": {"requests": requests}}]})
    }

    fn port(port: Value) -> Value {
        json!({"containers": [{"name": "main", "ports": [port]}]})
    }

    fn sysctl(name: &str, host_network: bool) -> Value {
        json!({"hostNetwork": host_network, "securityContext": {"sysctls": [{"name": name, "value": "1"}]}})
    }

    fn decide(fields: Value, pressure: Pressure) -> Result<Admitted, Problem> {
        let node = json!({
            "metadata": {"labels": {"zone": "a"}},
            "status": {"allocatable": {"cpu": "2", "memory": "1Gi", "pods": "10", "example.com/gpu": "1"}},
        });
        let web = port(json!({"containerPort": 80, "hostPort": 80, "hostIP": "10.0.0.1"}));
        let pods = [asking(json!({"cpu": "1"})), asking(json!({"cpu": "500m"})), web].map(|it| Arc::new(pod(it)));
        let node = &serde_json::from_value(node).unwrap();
        admit(
            &pod(fields),
            &Situation {
                node,
                pods: &pods,
                pressure,
                shutting_down: false,
                has_apparmor: false,
                allowed_sysctls: &["net.core.*".into(), "vm.*".into()],
            },
        )
    }

    #[test]
    fn each_refusal_has_upstreams_reason() {
        for (fields, reason) in [
            (asking(json!({"cpu": "500m", "example.com/unlisted": "9"})), None),
            (asking(json!({"cpu": "501m"})), Some("OutOfcpu")),
            (asking(json!({"example.com/gpu": "2"})), Some("OutOfexample.com/gpu")),
            (json!({"nodeSelector": {"zone": "b"}}), Some("NodeAffinity")),
            (port(json!({"containerPort": 1, "hostPort": 80})), Some("NodePorts")),
            (port(json!({"containerPort": 1, "hostPort": 80, "hostIP": "10.0.0.2"})), None),
            (port(json!({"containerPort": 1, "hostPort": 80, "protocol": "UDP"})), None),
            (sysctl("net/core/somaxconn", false), None),
            (sysctl("net.core.somaxconn", true), Some("SysctlForbidden")),
            (sysctl("kernel.msgmax", false), Some("SysctlForbidden")),
            (sysctl("vm.swappiness", false), Some("SysctlForbidden")),
            (json!({"os": {"name": "windows"}}), Some("PodOSNotSupported")),
            (json!({"securityContext": {"appArmorProfile": {"type": "RuntimeDefault"}}}), Some("AppArmor")),
            (json!({"securityContext": {"appArmorProfile": {"type": "Unconfined"}}}), None),
            (json!({"hostUsers": false}), Some("UnsupportedField")),
        ] {
            let refusal = decide(fields.clone(), Pressure::default()).err();
            assert_eq!(refusal.as_ref().map(|problem| problem.reason.as_str()), reason, "{fields}");
        }
    }

    #[test]
    fn memory_pressure_turns_away_only_pods_that_request_nothing() {
        let memory = Pressure { memory: true, ..Pressure::default() };
        assert_eq!(decide(json!({}), memory).unwrap_err().reason, "Evicted");
        assert!(decide(asking(json!({"memory": "1Mi"})), memory).is_ok());
        assert!(decide(asking(json!({"memory": "1Mi"})), Pressure { disk: true, ..memory }).is_err());
    }

    #[test]
    fn a_critical_pod_displaces_no_more_than_it_must() {
        let critical = |cpu: &str| {
            let mut fields = asking(json!({"cpu": cpu}));
            fields["priority"] = json!(2_000_001_000);
            decide(fields, Pressure { disk: true, ..Pressure::default() })
        };
        assert_eq!(critical("1500m").unwrap().victims.len(), 1);
        assert_eq!(critical("3").unwrap_err().reason, "OutOfcpu");
    }
}
