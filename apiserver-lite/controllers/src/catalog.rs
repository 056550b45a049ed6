//! Every controller, and the choice among them.

use anyhow::bail;

use crate::plan::Controller;
use crate::{autoscaling, certificates, cluster, network, nodes, storage, workloads};

pub(crate) const ALL: &[Controller] = &[
    autoscaling::AUTOSCALERS,
    certificates::APPROVAL,
    certificates::CLEANING,
    certificates::CLUSTER_INFO_SIGNER,
    certificates::SIGNING,
    certificates::TOKEN_CLEANER,
    cluster::GARBAGE_COLLECTOR,
    cluster::NAMESPACE_DELETION,
    cluster::RESOURCE_QUOTAS,
    cluster::ROLE_AGGREGATION,
    cluster::ROOT_CA,
    cluster::SERVICE_ACCOUNTS,
    network::BALANCER_ADDRESSES,
    network::BALANCER_NODES,
    network::ENDPOINTS,
    network::ENDPOINT_SLICES,
    network::MIRRORING,
    network::POD_CIDRS,
    nodes::NODE_LIFECYCLE,
    nodes::POD_COLLECTION,
    nodes::TAINT_EVICTION,
    storage::ATTACHMENTS,
    storage::BINDER,
    storage::CLAIM_PROTECTION,
    storage::EPHEMERAL_VOLUMES,
    storage::LOCAL_PATH,
    storage::VOLUME_PROTECTION,
    workloads::CRON_JOBS,
    workloads::DAEMON_SETS,
    workloads::DEPLOYMENTS,
    workloads::DISRUPTION_BUDGETS,
    workloads::JOBS,
    workloads::JOB_EXPIRY,
    workloads::REPLICA_SETS,
    workloads::REPLICATION_CONTROLLERS,
    workloads::STATEFUL_SETS,
];

/// Reads `--controllers`: `NAME` turns one on, `-NAME` turns one off, and `*` turns on all the others.
pub(crate) fn choose(choices: &[String]) -> anyhow::Result<Vec<&'static Controller>> {
    let refers_to = |choice: &str, it: &Controller| it.names.contains(&choice.strip_prefix('-').unwrap_or(choice));
    if let Some(unknown) = choices.iter().find(|choice| *choice != "*" && !ALL.iter().any(|it| refers_to(choice, it))) {
        let mut known: Vec<_> = ALL.iter().filter_map(|controller| controller.names.first().copied()).collect();
        known.sort_unstable();
        bail!("--controllers: {unknown:?} is not one of {}", known.join(", "));
    }
    let is_chosen = |controller: &&Controller| match choices.iter().find(|choice| refers_to(choice, controller)) {
        Some(choice) => !choice.starts_with('-'),
        None => choices.iter().any(|choice| choice == "*"),
    };
    Ok(ALL.iter().filter(is_chosen).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn controllers_are_chosen_by_either_name_and_unknown_ones_are_refused() {
        for (flag, expected) in [
            ("*", Some(ALL.len())),
            ("*,-deployment,-namespace-controller", Some(ALL.len() - 2)),
            ("deployment,replicaset-controller", Some(2)),
            ("-deployment", Some(0)),
            ("*,-cloud-node-lifecycle", None),
        ] {
            let choices: Vec<_> = flag.split(',').map(String::from).collect();
            assert_eq!(choose(&choices).ok().map(|chosen| chosen.len()), expected, "{flag}");
        }
    }
}
