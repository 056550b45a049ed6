//! How many requests may be in flight. What keeps the cluster alive has lanes of its own, so that a flood of other
//! requests neither makes nodes seem lost nor unseats the controllers.

use std::sync::Arc;

use keelson_resources::{Access, User};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{
    Options,
    authn::MASTERS,
    status::{Result, Status},
};

const CONTROL_PLANE: [&str; 2] = ["system:kube-controller-manager", "system:kube-scheduler"];

pub(crate) struct Slots {
    reads: Arc<Semaphore>,
    writes: Arc<Semaphore>,
    heartbeats: Arc<Semaphore>,
    control_plane: Arc<Semaphore>,
}

impl Slots {
    pub(crate) fn new(options: &Options) -> Self {
        let lane = |limit| Arc::new(Semaphore::new(if limit == 0 { Semaphore::MAX_PERMITS } else { limit }));
        Self {
            reads: lane(options.max_requests_inflight),
            writes: lane(options.max_mutating_requests_inflight),
            heartbeats: lane(options.max_requests_inflight),
            control_plane: lane(options.max_requests_inflight),
        }
    }

    fn lane(&self, user: &User, access: &Access) -> &Arc<Semaphore> {
        match (access.group, access.resource, access.namespace) {
            _ if CONTROL_PLANE.contains(&user.name.as_str()) => &self.control_plane,
            ("coordination.k8s.io", "leases", "kube-node-lease") if user.node_name().is_some() => &self.heartbeats,
            _ if matches!(access.verb, "get" | "head" | "list") => &self.reads,
            _ => &self.writes,
        }
    }

    /// Administrators are served even when every slot is taken, so that they can end an overload.
    pub(crate) fn take(&self, user: &User, access: &Access) -> Result<Option<OwnedSemaphorePermit>> {
        match Arc::clone(self.lane(user, access)).try_acquire_owned() {
            Ok(slot) => Ok(Some(slot)),
            Err(_) if user.is_in(MASTERS) => Ok(None),
            Err(_) => Err(Status::too_many_requests("Too many requests, please try again later.").retry_after(1)),
        }
    }
}
