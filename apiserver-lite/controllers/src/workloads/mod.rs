//! The controllers that run pods.

mod cron_job;
mod daemon_set;
mod deployment;
mod disruption;
mod job;
mod replica_set;
mod revisions;
mod stateful_set;

pub(crate) use cron_job::CRON_JOBS;
pub(crate) use daemon_set::DAEMON_SETS;
pub(crate) use deployment::DEPLOYMENTS;
pub(crate) use disruption::DISRUPTION_BUDGETS;
pub(crate) use job::{JOB_EXPIRY, JOBS};
pub(crate) use replica_set::{REPLICA_SETS, REPLICATION_CONTROLLERS};
pub(crate) use stateful_set::STATEFUL_SETS;

/// The most pods that one pass creates or deletes, so that a huge count cannot starve other keys or exhaust memory.
const BURST: usize = 500;
