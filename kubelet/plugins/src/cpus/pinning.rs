//! Keeps running containers on their CPUs while the shared pool grows and shrinks.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use keelson_cri::{Runtime, labels, v1};
use tokio::time::timeout;

use super::{CpuSet, Cpus};
use crate::ledger::{Book, Ledger};

const PATIENCE: Duration = Duration::from_secs(5);
/// A container that was being created during a change has the pool from before it, so a second look soon follows.
const SECOND_LOOK: Duration = Duration::from_secs(1);

pub(crate) async fn keep_pinned(cpus: Arc<Cpus>, ledger: Arc<Ledger>, runtime: Runtime) {
    let (runtime, mut changes) = (runtime.with_deadline(PATIENCE), ledger.subscribe());
    let (mut pinned, mut pause) = (HashMap::new(), SECOND_LOOK);
    loop {
        let state = Some(v1::ContainerStateValue { state: v1::ContainerState::ContainerRunning.into() });
        match runtime.list_containers(v1::ContainerFilter { state, ..Default::default() }).await {
            Ok(running) => {
                let wanted = ledger.read(|book| places(running, book, &cpus.shared(book)));
                let moves = wanted.into_iter().map(|(id, place)| pin(&runtime, pinned.remove(&id), id, place));
                pinned = join_all(moves).await.into_iter().flatten().collect();
            }
            Err(error) => tracing::debug!("cannot list the containers to pin them: {error}"),
        }
        let has_changed = timeout(pause, changes.changed()).await.is_ok();
        pause = if has_changed { SECOND_LOOK } else { cpus.policy.reconcile_period };
    }
}

/// Where each container of a pod belongs, by id.
fn places(running: Vec<v1::Container>, book: &Book, shared: &CpuSet) -> Vec<(String, CpuSet)> {
    let place = |container: v1::Container| {
        let (uid, name) = (container.labels.get(labels::POD_UID)?, container.labels.get(labels::CONTAINER_NAME)?);
        let own = book.pods.get(uid).and_then(|pod| pod.get(name)).map(|holding| &holding.cpus);
        Some((container.id, own.filter(|own| !own.0.is_empty()).unwrap_or(shared).clone()))
    };
    running.into_iter().filter_map(place).collect()
}

/// Returns what is then known of the container's place.
async fn pin(runtime: &Runtime, known: Option<CpuSet>, id: String, place: CpuSet) -> Option<(String, CpuSet)> {
    if known.as_ref() != Some(&place) {
        let only_cpus = v1::LinuxContainerResources { cpuset_cpus: place.to_string(), ..Default::default() };
        let moved = runtime.update_container_resources(&id, only_cpus).await;
        moved.inspect_err(|error| tracing::warn!(container = id, "cannot move it to CPUs {place}: {error}")).ok()?;
    }
    Some((id, place))
}
