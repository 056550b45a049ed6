//! The static CPU policy: a Guaranteed pod's container that asks for whole CPUs has them to itself.

mod pinning;
mod set;
mod topology;

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Container, PodSpec};
use keelson_conventions::{QosClass, Resources};

pub(crate) use self::pinning::keep_pinned;
pub use self::set::CpuSet;
use self::topology::Topology;
use crate::error::{Error, Result};
use crate::ledger::{Book, Seat, Shortage};

/// The settings of the static policy.
#[derive(Clone, Debug, Default)]
pub struct StaticPolicy {
    /// The CPUs that no container gets to itself. If empty, `reserved_count` of them are chosen.
    pub reserved: CpuSet,
    pub reserved_count: usize,
    /// Whether a container gets all of a core's threads or none.
    pub whole_cores_only: bool,
    /// Whether the reserved CPUs are kept out of the shared pool too.
    pub strict_reservation: bool,
    pub reconcile_period: Duration,
}

impl StaticPolicy {
    /// Whether a kubelet could start with it on this machine.
    pub fn check(self) -> Result<()> {
        Cpus::of_machine(self).map(drop)
    }
}

/// How many CPUs the static policy gives a container to itself.
pub fn exclusive_cpus(spec: &PodSpec, container: &Container) -> usize {
    let limits = Resources::from_api(container.resources.as_ref().and_then(|it| it.limits.as_ref()));
    let millis = limits.amount("cpu").milli_value();
    if millis % 1000 == 0 && may_pin(spec) { (millis / 1000).try_into().unwrap_or(0) } else { 0 }
}

/// Containers that draw on their pod's resources have no whole CPUs to call their own.
pub(crate) fn may_pin(spec: &PodSpec) -> bool {
    let is_pooled = spec.resources.iter().flat_map(|it| [&it.limits, &it.requests]).flatten().any(|it| !it.is_empty());
    !is_pooled && QosClass::of(spec) == QosClass::Guaranteed
}

pub(crate) struct Cpus {
    topology: Topology,
    policy: StaticPolicy,
}

impl Cpus {
    pub(crate) fn of_machine(policy: StaticPolicy) -> Result<Self> {
        Self::new(Topology::read(Path::new("/sys/devices/system/cpu"))?, policy)
    }

    fn new(topology: Topology, mut policy: StaticPolicy) -> Result<Self> {
        if policy.reserved.0.is_empty() {
            policy.reserved.0 = topology.take(&topology.all, policy.reserved_count, true);
        }
        if !policy.reserved.0.is_subset(&topology.all) {
            let (reserved, all) = (policy.reserved, CpuSet(topology.all));
            return Err(Error::Invalid(format!("reservedSystemCPUs is {reserved}, and the machine's CPUs are {all}")));
        }
        // Otherwise the shared pool could run dry.
        if policy.reserved.0.is_empty() {
            let message = "cpuManagerPolicy static needs reservedSystemCPUs, or cpu in kubeReserved or systemReserved";
            return Err(Error::Invalid(message.into()));
        }
        Ok(Self { topology, policy })
    }

    /// The CPUs that containers can have to themselves.
    pub(crate) fn assignable(&self) -> BTreeSet<u32> {
        &self.topology.all - &self.policy.reserved.0
    }

    fn free(&self, book: &Book) -> BTreeSet<u32> {
        book.holdings().fold(self.assignable(), |free, holding| &free - &holding.cpus.0)
    }

    /// Where the containers run that have no CPUs of their own. Never empty, which a runtime would take for "all".
    pub(crate) fn shared(&self, book: &Book) -> CpuSet {
        let free = self.free(book);
        CpuSet(if self.policy.strict_reservation && !free.is_empty() { free } else { &free | &self.policy.reserved.0 })
    }

    pub(crate) fn pick(&self, book: &Book, seat: Seat<'_>, requested: usize) -> Result<CpuSet, Shortage> {
        let (splits_cores, threads) = (!self.policy.whole_cores_only, self.topology.threads_per_core());
        if !splits_cores && !requested.is_multiple_of(threads) {
            return Err(Shortage { error: Error::SplitsCore { requested, threads }, may_pass: false });
        }
        let take = |among: &BTreeSet<u32>, count| self.topology.take(among, count, splits_cores);
        let mut picked = take(&book.inheritance(seat, |holding| Some(&holding.cpus.0)), requested);
        picked.extend(take(&self.free(book), requested - picked.len()));
        if picked.len() < requested {
            let may_pass = take(&self.assignable(), requested).len() == requested;
            return Err(Shortage { error: Error::NoCpus { requested, available: picked.len() }, may_pass });
        }
        Ok(CpuSet(picked))
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Pod;
    use serde_json::{Value, json};

    use super::topology::tests::two_sockets;
    use super::*;
    use crate::from_json;

    fn pod(resources: Value) -> Pod {
        from_json(json!({"metadata": {"uid": "u"}, "spec": {"containers": [{"name": "c", "resources": resources}]}}))
    }

    fn reserving(reserved: &str) -> StaticPolicy {
        StaticPolicy { reserved: reserved.parse().unwrap(), ..StaticPolicy::default() }
    }

    #[test]
    fn only_whole_cpus_of_a_guaranteed_pod_are_exclusive() {
        for (requested, limit, expected) in [("2", "2", 2), ("1500m", "1500m", 0), ("1", "2", 0)] {
            let [requests, limits] = [requested, limit].map(|cpu| json!({"cpu": cpu, "memory": "1Gi"}));
            let spec = pod(json!({"requests": requests, "limits": limits})).spec.unwrap();
            assert_eq!(exclusive_cpus(&spec, &spec.containers[0]), expected, "{requested} to {limit}");
        }
    }

    #[test]
    fn the_pool_is_what_no_container_holds() {
        let book = from_json(json!({"pods": {"other": {"c": {"cpus": "1,7"}}}}));
        let pool = |policy| Cpus::new(two_sockets(), policy).unwrap().shared(&book).to_string();
        assert_eq!(pool(reserving("0")), "0,2-6,8-11");
        assert_eq!(pool(StaticPolicy { strict_reservation: true, reserved_count: 2, ..reserving("") }), "2-5,8-11");
    }

    #[test]
    fn a_request_is_met_awaited_or_refused() {
        let (book, pod) = (from_json(json!({"pods": {"other": {"c": {"cpus": "1,7"}}}})), pod(json!({})));
        let cpus = Cpus::new(two_sockets(), StaticPolicy { whole_cores_only: true, ..reserving("0") }).unwrap();
        for (count, expected) in [(2, Ok("2,8")), (3, Err(false)), (10, Err(true)), (12, Err(false))] {
            let picked = cpus.pick(&book, Seat::all(&pod).next().unwrap().0, count);
            assert_eq!(picked.map(String::from).map_err(|it| it.may_pass), expected.map(String::from), "{count}");
        }
    }

    #[test]
    fn a_reservation_must_exist_and_fit_the_machine() {
        for reserved in ["", "11-12"] {
            let error = Cpus::new(two_sockets(), reserving(reserved)).err().unwrap();
            assert!(error.to_string().contains("reservedSystemCPUs"), "{error}");
        }
    }
}
