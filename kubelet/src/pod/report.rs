//! Writes a pod's status to the API, and deletes the pod there once it is gone from the node.
//!
//! Only the newest status is ever written, so a slow API server costs writes and never time. The stored status is
//! compared with ours whenever either changes, which also repairs what the control plane wrote during an outage.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, PodStatus};
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use kube::core::Request;
use kube::{Client, Resource};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::handle::Handle;
use super::{network_policy, status};
use crate::kubelet::Kubelet;

/// How long a status that still says Pending is held back. Most pods are running by then, and need only one write.
const PENDING_LINGER: Duration = Duration::from_millis(500);
const CALL_LIMIT: Duration = Duration::from_secs(10);

#[derive(Clone, Default)]
pub(super) struct Report {
    pub status: Option<Arc<PodStatus>>,
    /// The API object, as last seen on the watch.
    pub stored: Option<Arc<Pod>>,
    pub delete: bool,
}

impl Report {
    pub(super) fn is_same(&self, other: &Self) -> bool {
        let identity =
            |it: &Self| (it.status.as_ref().map(Arc::as_ptr), it.stored.as_ref().map(Arc::as_ptr), it.delete);
        identity(self) == identity(other)
    }

    fn can_linger(&self) -> bool {
        let Some(ours) = self.status.as_ref().filter(|it| it.phase.as_deref() == Some("Pending")) else { return false };
        let stored_ip = self.stored.as_ref().and_then(|pod| pod.status.as_ref()?.pod_ip.as_ref());
        let has_new_address = ours.pod_ip.as_ref().is_some_and(|ip| Some(ip) != stored_ip);
        !(has_new_address && network_policy::exists())
    }
}

/// The part of the API's answer that is needed. It can be newer than what the watch has delivered.
#[derive(Deserialize)]
struct Answer {
    metadata: Metadata,
    #[serde(default)]
    status: PodStatus,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    uid: String,
    resource_version: String,
}

struct Reporter {
    client: Client,
    kubelet: Arc<Kubelet>,
    handle: Arc<Handle>,
    answer: Option<Box<Answer>>,
    /// Our status as of the last write, and the version that the write made.
    written: Option<(Arc<PodStatus>, String)>,
}

pub(super) async fn run(
    client: Client,
    kubelet: Arc<Kubelet>,
    handle: Arc<Handle>,
    mut reports: watch::Receiver<Report>,
) {
    let mut reporter = Reporter { client, kubelet: kubelet.clone(), handle, answer: None, written: None };
    while reports.changed().await.is_ok() {
        let _ = timeout_at(Instant::now() + PENDING_LINGER, reports.wait_for(|report| !report.can_linger())).await;
        let mut backoff = keelson_client::Backoff::default();
        let mut warned = false;
        loop {
            let slot = kubelet.status_slots.acquire().await;
            let report = reports.borrow_and_update().clone();
            let (Some(ours), Some(stored)) = (report.status, report.stored) else { break };
            let failure = match timeout(CALL_LIMIT, Box::pin(reporter.reconcile(&ours, &stored, report.delete))).await {
                Ok(Ok(())) if report.delete => return,
                Ok(Ok(())) => break,
                Ok(Err(error)) if keelson_client::status_code(&error) == Some(404) => break,
                Ok(Err(error)) => keelson_client::describe(&error),
                Err(_) => "the API server did not answer in time".into(),
            };
            drop(slot);
            if !std::mem::replace(&mut warned, true) {
                tracing::warn!(pod = stored.metadata.name, "cannot report the pod's status, retrying: {failure}");
            }
            sleep(backoff.fail()).await;
        }
    }
}

impl Reporter {
    async fn reconcile(&mut self, ours: &Arc<PodStatus>, stored: &Pod, delete: bool) -> kube::Result<()> {
        let requests = Request::new(Pod::url_path(&(), stored.metadata.namespace.as_deref()));
        let name = stored.metadata.name.as_deref().unwrap_or_default();
        while let Err(error) = self.write(&requests, ours, stored).await {
            if keelson_client::status_code(&error) != Some(409) {
                return Err(error);
            }
            let request = requests.get(name, &Default::default()).map_err(kube::Error::BuildRequest)?;
            let answer: Box<Answer> = self.client.request(request).await?;
            if Some(&answer.metadata.uid) != stored.metadata.uid.as_ref() {
                return Ok(());
            }
            self.answer = Some(answer);
        }
        if delete {
            let preconditions = Some(Preconditions { uid: stored.metadata.uid.clone(), resource_version: None });
            let now = DeleteParams { grace_period_seconds: Some(0), preconditions, ..DeleteParams::default() };
            let request = requests.delete(name, &now).map_err(kube::Error::BuildRequest)?;
            match self.client.request::<IgnoredAny>(request).await {
                Err(error) if keelson_client::status_code(&error) != Some(409) => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    async fn write(&mut self, requests: &Request, ours: &Arc<PodStatus>, stored: &Pod) -> kube::Result<()> {
        let watched = stored.metadata.resource_version.as_deref().unwrap_or_default();
        self.answer.take_if(|answer| !is_newer(&answer.metadata.resource_version, watched));
        let none = PodStatus::default();
        let (version, theirs) = match &self.answer {
            Some(answer) => (answer.metadata.resource_version.as_str(), &answer.status),
            None => (watched, stored.status.as_ref().unwrap_or(&none)),
        };
        // The API server may store a status in another spelling, which is no reason to write it again.
        let is_own_write =
            self.written.as_ref().is_some_and(|(status, made)| Arc::ptr_eq(status, ours) && made == version);
        let merged = status::merge(theirs, ours, Timestamp::now());
        if is_own_write || merged == *theirs || status::is_terminal(theirs) && theirs.phase != merged.phase {
            return Ok(());
        }
        let begun = Instant::now();
        let patch =
            json!({"metadata": {"resourceVersion": version}, "status": replacing(json!(theirs), json!(merged))});
        let name = stored.metadata.name.as_deref().unwrap_or_default();
        let request = requests.patch_subresource("status", name, &PatchParams::default(), &Patch::Merge(patch));
        let answer: Box<Answer> = self.client.request(request.map_err(kube::Error::BuildRequest)?).await?;
        self.written = Some((ours.clone(), answer.metadata.resource_version.clone()));
        self.answer = Some(answer);
        if status::is_ready(ours) || status::is_terminal(ours) {
            self.handle.timeline.lock().finish(begun, status::is_ready(ours), &self.kubelet.metrics);
        }
        Ok(())
    }
}

fn is_newer(version: &str, than: &str) -> bool {
    (version.len(), version) > (than.len(), than)
}

/// The merge patch that turns the flat object `old` into `new`.
fn replacing(old: Value, new: Value) -> Value {
    let (Value::Object(mut patch), Value::Object(new)) = (old, new) else { return Value::Null };
    let mut changes: serde_json::Map<_, _> =
        new.into_iter().filter(|(key, value)| patch.remove(key).as_ref() != Some(value)).collect();
    changes.extend(patch.into_iter().map(|(removed, _)| (removed, Value::Null)));
    changes.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_names_what_changed_and_what_went() {
        let old = json!({"phase": "Pending", "qosClass": "Burstable", "reason": "Old"});
        let new = json!({"phase": "Running", "qosClass": "Burstable", "podIP": "10.0.0.1"});
        assert_eq!(replacing(old, new), json!({"phase": "Running", "podIP": "10.0.0.1", "reason": null}));
    }

    #[test]
    fn versions_compare_as_numbers() {
        assert!(is_newer("100", "99") && !is_newer("99", "100") && !is_newer("7", "7"));
    }
}
