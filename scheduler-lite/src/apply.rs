//! Writes decisions to the API.

use std::time::Duration;

use anyhow::Context;
use http::Method;
use k8s_openapi::api::core::v1::ObjectReference;
use keelson_client::{Recorder, describe, status_code};
use serde_json::{Value, json};

use crate::NAME;
use crate::pod::{Footprint, Uid};
use crate::queue::Report;
use crate::scheduler::{Action, Decision};
use crate::volumes::{SELECTED_NODE, VolumeStep};

const DEADLINE: Duration = Duration::from_secs(30);

pub(crate) struct Applier {
    client: kube::Client,
    events: Recorder,
}

impl Applier {
    pub(crate) fn new(client: kube::Client) -> Self {
        Self { events: Recorder::new(client.clone(), NAME, None), client }
    }

    /// Returns the pod's uid, and whether everything was written.
    pub(crate) async fn apply(&self, Decision { pod, action }: Decision) -> (Uid, bool) {
        let outcome = match action {
            Action::Bind { node } => self.bind(&pod, &node).await,
            Action::PrepareVolumes { node, steps } => self.prepare_volumes(&node, &steps).await,
            Action::Explain { report, first, victims } => self.explain(&pod, report, first, &victims).await,
        };
        if let Err(error) = &outcome {
            let (pod_name, cause) =
                (format!("{}/{}", pod.cohort.namespace, pod.name), error.downcast_ref::<kube::Error>());
            // Another writer got there first, which the watches are about to show.
            if cause.is_some_and(|cause| matches!(status_code(cause), Some(404 | 409))) {
                tracing::debug!("{pod_name}: {error:#}");
            } else {
                let message = format!("{error}: {}", cause.map_or_else(|| error.root_cause().to_string(), describe));
                tracing::warn!("cannot schedule {pod_name}: {message}");
                self.events.warning(&reference(&pod), "FailedScheduling", message);
            }
        }
        (pod.uid.clone(), outcome.is_ok())
    }

    async fn bind(&self, pod: &Footprint, node: &str) -> anyhow::Result<()> {
        let metadata = json!({"name": pod.name, "namespace": pod.cohort.namespace, "uid": pod.uid});
        let binding = json!({"apiVersion": "v1", "kind": "Binding", "metadata": metadata, "target": {"kind": "Node", "name": node}});
        self.send(Method::POST, path(pod) + "/binding", binding).await.context("Binding rejected")?;
        self.events.normal(
            &reference(pod),
            "Scheduled",
            format!("Successfully assigned {}/{} to {node}", pod.cohort.namespace, pod.name),
        );
        Ok(())
    }

    async fn prepare_volumes(&self, node: &str, steps: &[VolumeStep]) -> anyhow::Result<()> {
        let text = |field: &Option<String>| field.clone().unwrap_or_default();
        for step in steps {
            let (path, patch) = match step {
                VolumeStep::Reserve { volume, claim } => {
                    let annotations = json!({"pv.kubernetes.io/bound-by-controller": "yes"});
                    let kind = "PersistentVolumeClaim";
                    let to = json!({"apiVersion": "v1", "kind": kind, "namespace": claim.namespace, "name": claim.name, "uid": claim.uid});
                    let metadata = json!({"resourceVersion": volume.resource_version, "annotations": annotations});
                    (
                        format!("/api/v1/persistentvolumes/{}", text(&volume.name)),
                        json!({"metadata": metadata, "spec": {"claimRef": to}}),
                    )
                }
                VolumeStep::Provision { claim } => (
                    format!(
                        "/api/v1/namespaces/{}/persistentvolumeclaims/{}",
                        text(&claim.namespace),
                        text(&claim.name)
                    ),
                    json!({"metadata": {"resourceVersion": claim.resource_version, "annotations": {SELECTED_NODE: node}}}),
                ),
            };
            self.send(Method::PATCH, path, patch).await.context("binding volumes")?;
        }
        Ok(())
    }

    async fn explain(
        &self,
        pod: &Footprint,
        report: Report,
        first: bool,
        victims: &[std::rc::Rc<Footprint>],
    ) -> anyhow::Result<()> {
        let Report { message, nominated } = report;
        let mut condition =
            json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message});
        if first {
            condition["lastTransitionTime"] = now().into();
        }
        // The nomination is stored before anyone is evicted, so that a restart cannot give the room to another pod.
        let status = json!({"conditions": [condition], "nominatedNodeName": nominated});
        self.patch_status(pod, status).await.context("recording why the pod waits")?;
        self.events.warning(&reference(pod), "FailedScheduling", message.unwrap_or_default());
        let node = nominated.unwrap_or_default();
        futures::future::try_join_all(victims.iter().map(|victim| self.evict(victim, pod, &node))).await.map(drop)
    }

    async fn evict(&self, victim: &Footprint, preemptor: &Footprint, node: &str) -> anyhow::Result<()> {
        let condition = json!({
            "type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler", "lastTransitionTime": now(),
            "message": format!("{NAME}: preempting to accommodate a higher priority pod"),
        });
        let context = || format!("preempting {}/{}", victim.cohort.namespace, victim.name);
        self.patch_status(victim, json!({"conditions": [condition]})).await.with_context(context)?;
        let options = json!({"apiVersion": "v1", "kind": "DeleteOptions", "preconditions": {"uid": victim.uid}});
        self.send(Method::DELETE, path(victim), options).await.with_context(context)?;
        self.events.normal(
            &reference(victim),
            "Preempted",
            format!("Preempted by pod {} on node {node}", preemptor.uid),
        );
        Ok(())
    }

    /// The uid keeps the patch off a new pod of the same name.
    async fn patch_status(&self, pod: &Footprint, status: Value) -> anyhow::Result<()> {
        self.send(Method::PATCH, path(pod) + "/status", json!({"metadata": {"uid": pod.uid}, "status": status})).await
    }

    /// Answers are not parsed: the watches bring every result.
    async fn send(&self, method: Method, path: String, body: Value) -> anyhow::Result<()> {
        let content_type =
            if method == Method::PATCH { "application/strategic-merge-patch+json" } else { "application/json" };
        let request =
            http::Request::builder().method(method).uri(path).header(http::header::CONTENT_TYPE, content_type);
        tokio::time::timeout(DEADLINE, self.client.request_text(request.body(body.to_string().into_bytes())?))
            .await??;
        Ok(())
    }
}

fn path(pod: &Footprint) -> String {
    format!("/api/v1/namespaces/{}/pods/{}", pod.cohort.namespace, pod.name)
}

fn reference(pod: &Footprint) -> ObjectReference {
    ObjectReference {
        api_version: Some("v1".into()),
        kind: Some("Pod".into()),
        namespace: Some(pod.cohort.namespace.clone()),
        name: Some(pod.name.clone()),
        uid: Some(pod.uid.to_string()),
        ..ObjectReference::default()
    }
}

fn now() -> String {
    format!("{:.0}", jiff::Timestamp::now())
}
