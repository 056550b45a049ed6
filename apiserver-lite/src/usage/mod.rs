//! What nodes and containers use, for `metrics.k8s.io`.
//!
//! Nothing is polled. A request asks the kubelets that it concerns for their `counters`, and two sets of those give a
//! `reading`. It serves other requests for a moment, and is forgotten soon after the last.

mod counters;
mod reading;

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use self::counters::Counters;
pub(crate) use self::reading::{Reading, Usage};
use crate::{
    connect,
    server::Server,
    status::{Result, Status},
};

/// A rate since older counters than these would say little of the present.
const LONGEST_WINDOW: Duration = Duration::from_secs(60);
/// What a request waits for its second set of counters, when there is no first to go by.
const FIRST_WINDOW: Duration = Duration::from_secs(1);
const KUBELET_PATIENCE: Duration = Duration::from_secs(3);

pub(crate) struct Meter {
    /// How long a reading, or a failure to get one, is reused.
    resolution: Duration,
    nodes: Arc<Mutex<HashMap<String, Arc<Slot>>>>,
}

/// Locked while its kubelet is asked, so that requests which come together share one answer.
type Slot = tokio::sync::Mutex<Option<Latest>>;

struct Latest {
    at: Instant,
    outcome: Result<Arc<Reading>>,
}

impl Meter {
    pub(crate) fn new(resolution: Duration) -> Self {
        Self { resolution, nodes: Arc::default() }
    }

    pub(crate) async fn read(&self, server: &Server, node: &str) -> Result<Arc<Reading>> {
        let slot = self.slot(node);
        let mut latest = slot.lock().await;
        let earlier = match &*latest {
            Some(Latest { at, outcome }) if at.elapsed() < self.resolution => return outcome.clone(),
            Some(Latest { at, outcome }) if at.elapsed() < LONGEST_WINDOW => outcome.clone().ok(),
            _ => None,
        };
        let outcome = measure(server, node, earlier).await.map(Arc::new);
        latest.insert(Latest { at: Instant::now(), outcome }).outcome.clone()
    }

    fn slot(&self, node: &str) -> Arc<Slot> {
        let mut nodes = self.nodes.lock();
        let slot = nodes.entry(node.into()).or_insert_with(|| {
            let (nodes, node, slot) = (Arc::clone(&self.nodes), node.to_owned(), Arc::<Slot>::default());
            let (watched, lifetime) = (Arc::clone(&slot), LONGEST_WINDOW.max(self.resolution));
            tokio::spawn(async move {
                sleep(lifetime).await;
                while watched.lock().await.as_ref().is_some_and(|latest| latest.at.elapsed() < lifetime) {
                    sleep(lifetime).await;
                }
                nodes.lock().remove(&node);
            });
            slot
        });
        Arc::clone(slot)
    }
}

async fn measure(server: &Server, node: &str, earlier: Option<Arc<Reading>>) -> Result<Reading> {
    let earlier = match earlier {
        Some(earlier) => earlier,
        None => {
            let first = Reading::default().followed_by(counters(server, node).await?);
            sleep(FIRST_WINDOW).await;
            Arc::new(first)
        }
    };
    Ok(earlier.followed_by(counters(server, node).await?))
}

async fn counters(server: &Server, node: &str) -> Result<Counters> {
    let failed = |cause: String| Status::unavailable(format!("no metrics from node {node}: {cause}"));
    let page = timeout(KUBELET_PATIENCE, connect::read_from_kubelet(server, node, "/metrics/resource")).await;
    let page = page.map_err(|_| failed("its kubelet did not answer in time".into()))?;
    Ok(counters::parse(&String::from_utf8_lossy(&page.map_err(|status| failed(status.to_string()))?)))
}
