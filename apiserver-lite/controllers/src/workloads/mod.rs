//! The controllers that run pods.

mod deployment;
pub(crate) mod ownership;
mod replica_set;
mod revisions;

pub(crate) use deployment::DEPLOYMENTS;
pub(crate) use replica_set::{REPLICA_SETS, REPLICATION_CONTROLLERS};

/// The most pods that one pass creates or deletes, so that a huge count cannot starve other keys or exhaust memory.
const BURST: usize = 500;
