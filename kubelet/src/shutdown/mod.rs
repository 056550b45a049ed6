//! Graceful node shutdown: holds the machine up until its pods have stopped, the least important first.
//!
//! [`stages`] says who stops when. [`logind`] announces a shutdown, and waits for as long as a lock is held.

mod logind;
mod stages;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures::StreamExt;
use futures::future::join_all;
use tokio::time::timeout;

use self::logind::Logind;
pub(crate) use self::stages::Settings;
use self::stages::Stages;
use crate::backoff::until_success;
use crate::kubelet::Kubelet;
use crate::node;
use crate::pod::{Message, Spec, pod_spec};

/// How long the machine waits for the last statuses to reach an API server that may have been among the pods.
const REPORT_PATIENCE: Duration = Duration::from_secs(2);

/// Does not touch the system bus until a grace period is configured.
pub(crate) async fn guard(kubelet: Arc<Kubelet>) {
    let (mut configs, mut shutting_down) = (kubelet.config.subscribe(), kubelet.shutting_down.subscribe());
    loop {
        let stages = kubelet.config().shutdown.stages();
        let outdated = async {
            let _ = configs.wait_for(|config| config.shutdown.stages() != stages).await;
            let _ = shutting_down.wait_for(|under_way| !under_way).await;
        };
        let serve = || Box::pin(serve(&kubelet, &stages));
        tokio::select! {
            () = outdated => {}
            _ = until_success("preparing for a graceful shutdown", serve), if !stages.is_empty() => {}
        }
    }
}

/// Runs for as long as the connection to the bus lasts.
async fn serve(kubelet: &Kubelet, stages: &Stages) -> anyhow::Result<Infallible> {
    let logind = Logind::connect().await?;
    let mut announcements = logind.announcements().await?;
    let (mut under_way, mut lock) = (logind.is_shutting_down().await?, None);
    if let Err(error) = logind.allow_delay(stages.total()).await {
        tracing::warn!("the machine may shut down before its pods have stopped: {error:#}");
    }
    loop {
        announce(kubelet, under_way);
        let respond = async {
            if under_way {
                stop_pods(kubelet, stages).await;
                drop(lock.take());
            } else {
                lock = Some(logind.inhibit().await?);
                tracing::info!("a shutdown of the machine waits up to {:?} for the pods", stages.total());
            }
            anyhow::Ok(())
        };
        let next = tokio::select! {
            Err(error) = respond => return Err(error),
            next = announcements.next() => next,
        };
        under_way = next.context("the system bus has closed the connection")?;
    }
}

fn announce(kubelet: &Kubelet, under_way: bool) {
    if kubelet.shutting_down.send_if_modified(|known| std::mem::replace(known, under_way) != under_way) {
        let message =
            format!("Shutdown manager detected shutdown {}", if under_way { "event" } else { "cancellation" });
        tracing::info!("{message}");
        if let Some(recorder) = &kubelet.recorder {
            recorder.normal(&node::reference(&kubelet.node_name), "NodeShutdown", message);
        }
    }
}

/// A stage ends as soon as its pods have stopped and given up their volumes, or when its time is up.
async fn stop_pods(kubelet: &Kubelet, stages: &Stages) {
    let mut pods = kubelet.pods.all();
    pods.retain(|handle| handle.is_active());
    let by_priority = pods.iter().map(|handle| (pod_spec(&handle.pod()).priority.unwrap_or(0), handle));
    for (period, handles) in stages.divide(by_priority) {
        for handle in &handles {
            handle.send(Message::Shutdown { grace: Spec::new(handle.pod()).grace().min(period) });
        }
        if timeout(period, join_all(handles.iter().map(|handle| handle.released()))).await.is_err() {
            tracing::warn!("some pods have not stopped within their {period:?} of the shutdown");
        }
    }
    let _ = timeout(REPORT_PATIENCE, join_all(pods.iter().map(|handle| handle.end_reported()))).await;
    tracing::info!("the machine may shut down");
}
