//! The one namespace that a visit works in, and its pods.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use futures::StreamExt;
use http::Method;
use k8s_openapi::api::core::v1::Pod;
use keelson_conventions::is_ready;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::agent::{self, Task, Usage};
use super::figure::Part;

/// No step of any benchmark takes this long unless something is wrong.
pub(super) const PATIENCE: Duration = Duration::from_secs(600);
const INSPECTOR: &str = "inspector";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Stage {
    Ready,
    /// No longer ready.
    Ended,
    Gone,
}

/// When the watch first showed each pod at each stage, or why a pod cannot start.
#[derive(Default)]
struct Sightings {
    stages: HashMap<(String, Stage), Instant>,
    stuck: HashMap<String, String>,
}

impl Sightings {
    fn note(&mut self, event: Event<Pod>, now: Instant) {
        let (pod, stage) = match event {
            Event::Delete(pod) => (pod, Stage::Gone),
            Event::Apply(pod) | Event::InitApply(pod) if is_ready(&pod) => (pod, Stage::Ready),
            Event::Apply(pod) | Event::InitApply(pod) if self.stages.contains_key(&(pod.name_any(), Stage::Ready)) => {
                (pod, Stage::Ended)
            }
            Event::Apply(pod) | Event::InitApply(pod) => {
                return self.stuck.extend(obstacle(&pod).map(|why| (pod.name_any(), why)));
            }
            Event::Init | Event::InitDone => return,
        };
        self.stages.entry((pod.name_any(), stage)).or_insert(now);
    }
}

fn obstacle(pod: &Pod) -> Option<String> {
    let status = pod.status.as_ref()?;
    let waiting =
        status.container_statuses.iter().flatten().filter_map(|container| container.state.as_ref()?.waiting.as_ref());
    let unpulled = waiting
        .filter(|waiting| waiting.reason.as_deref().is_some_and(|reason| reason.contains("Image")))
        .map(|w| &w.message);
    let unplaced =
        status.conditions.iter().flatten().filter(|c| c.reason.as_deref() == Some("Unschedulable")).map(|c| &c.message);
    let failed = (status.phase.as_deref() == Some("Failed")).then_some(&status.message);
    unpulled
        .chain(unplaced)
        .chain(failed)
        .next()
        .map(|message| message.clone().unwrap_or_else(|| "its container failed".into()))
}

pub(super) struct Workspace {
    api: Client,
    pub(super) namespace: String,
    pub(super) node: String,
    hostname: Value,
    pub(super) image: String,
    pub(super) facts: BTreeMap<String, String>,
    sightings: watch::Receiver<Sightings>,
    has_inspector: Cell<bool>,
    _watcher: AbortOnDropHandle<()>,
}

impl Workspace {
    pub(super) async fn open(kubeconfig: &Path, image: &str, node: Option<&str>) -> anyhow::Result<Self> {
        let api = keelson_client::connect(Some(kubeconfig), "keelson-bench").await?;
        let nodes = call(&api, Method::GET, "/api/v1/nodes", &Value::Null).await?;
        let fit = |candidate: &&Value| match node {
            Some(name) => candidate["metadata"]["name"] == name,
            None => candidate["spec"]["taints"].as_array().is_none_or(Vec::is_empty),
        };
        let chosen = nodes["items"]
            .as_array()
            .into_iter()
            .flatten()
            .find(fit)
            .context("there is no such node; choose one with --node")?;
        let text = |value: &Value| value.as_str().unwrap_or("unknown").to_owned();
        let info = &chosen["status"]["nodeInfo"];
        let facts =
            [("Kubelet", "kubeletVersion"), ("Runtime", "containerRuntimeVersion"), ("Kernel", "kernelVersion")];

        let request = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"generateName": "keelson-bench-"}});
        let namespace = text(&call(&api, Method::POST, "/api/v1/namespaces", &request).await?["metadata"]["name"]);
        let (noted, sightings) = watch::channel(Sightings::default());
        let events = keelson_client::watch(Api::namespaced(api.clone(), &namespace), watcher::Config::default());
        let watcher = events.for_each(move |event| {
            noted.send_modify(|sightings| sightings.note(event, Instant::now()));
            std::future::ready(())
        });
        Ok(Self {
            namespace,
            node: text(&chosen["metadata"]["name"]),
            hostname: chosen["metadata"]["labels"]["kubernetes.io/hostname"].clone(),
            image: image.into(),
            facts: facts.map(|(name, field)| (name.into(), text(&info[field]))).into(),
            sightings,
            has_inspector: Cell::new(false),
            _watcher: AbortOnDropHandle::new(tokio::spawn(watcher)),
            api,
        })
    }

    pub(super) async fn remove(self) -> anyhow::Result<()> {
        let path = format!("/api/v1/namespaces/{}", self.namespace);
        self.call(Method::DELETE, &path, &Value::Null).await?;
        let gone = async {
            while self.call(Method::GET, &path, &Value::Null).await.is_ok() {
                sleep(Duration::from_millis(200)).await;
            }
        };
        timeout(PATIENCE, gone)
            .await
            .with_context(|| format!("the namespace {} is still being removed", self.namespace))
    }

    pub(super) async fn call(&self, method: Method, path: &str, body: &Value) -> anyhow::Result<Value> {
        call(&self.api, method, path, body).await
    }

    /// The path of one of this namespace's collections or objects, such as `pods/a`. The group is empty for core kinds.
    pub(super) fn path(&self, group: &str, rest: &str) -> String {
        let root = if group.is_empty() { "/api".into() } else { format!("/apis/{group}") };
        format!("{root}/v1/namespaces/{}/{rest}", self.namespace)
    }

    /// An ordinary pod, which the scheduler places and which mounts a token, as most do.
    pub(super) fn pod_spec(&self) -> Value {
        json!({
            "containers": [{"name": "agent", "image": self.image, "imagePullPolicy": "IfNotPresent"}],
            "nodeSelector": {"kubernetes.io/hostname": self.hostname},
            "restartPolicy": "Never",
            "enableServiceLinks": false,
        })
    }

    pub(super) async fn create_pod(&self, name: &str, spec: Value) -> anyhow::Result<()> {
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec});
        self.call(Method::POST, &self.path("", "pods"), &pod).await.map(drop)
    }

    pub(super) async fn start_pod(&self, name: &str) -> anyhow::Result<Instant> {
        self.create_pod(name, self.pod_spec()).await?;
        self.seen(name, Stage::Ready).await
    }

    pub(super) async fn delete_pod(&self, name: &str) -> anyhow::Result<Instant> {
        self.call(Method::DELETE, &self.path("", &format!("pods/{name}")), &Value::Null).await?;
        self.seen(name, Stage::Gone).await
    }

    pub(super) async fn seen(&self, name: &str, stage: Stage) -> anyhow::Result<Instant> {
        let (key, mut sightings) = ((name.to_owned(), stage), self.sightings.clone());
        let settled = sightings.wait_for(|seen| seen.stages.contains_key(&key) || seen.stuck.contains_key(name));
        let seen =
            timeout(PATIENCE, settled).await.with_context(|| format!("the pod {name} is still not {stage:?}"))??;
        match (seen.stages.get(&key), seen.stuck.get(name)) {
            (Some(when), _) => Ok(*when),
            (None, why) => bail!("the pod {name} cannot run: {}", why.map_or("", String::as_str)),
        }
    }

    /// Has the agent in a pod carry out a task. The API server passes it on, so this works wherever the cluster is.
    pub(super) async fn ask<T: DeserializeOwned>(&self, pod: &str, task: &Task) -> anyhow::Result<T> {
        let path = self.path("", &format!("pods/{pod}:{}/proxy/", agent::CONTROL_PORT));
        let answer = self.call(Method::POST, &path, &serde_json::to_value(task)?).await?;
        serde_json::from_value::<Result<T, String>>(answer)?
            .map_err(|why| anyhow::anyhow!("the agent in {pod} failed: {why}"))
    }

    /// Waits until the agent of a ready pod listens.
    pub(super) async fn greet(&self, pod: &str) -> anyhow::Result<()> {
        let deadline = Instant::now() + Duration::from_secs(20);
        loop {
            match self.ask::<()>(pod, &Task::Greet).await {
                Err(_) if Instant::now() < deadline => sleep(Duration::from_millis(20)).await,
                outcome => return outcome.context("the API server cannot reach the benchmark's pods"),
            }
        }
    }

    /// The inner error says why the cluster refuses such a pod, which only costs a run its usage figures.
    pub(super) async fn start_inspector(&self) -> anyhow::Result<anyhow::Result<()>> {
        let account = async {
            while self.call(Method::GET, &self.path("", "serviceaccounts/default"), &Value::Null).await.is_err() {
                sleep(Duration::from_millis(20)).await;
            }
        };
        timeout(PATIENCE, account).await.context("the namespace gets no service account")?;
        let mut spec = self.pod_spec();
        spec["hostPID"] = true.into();
        spec["containers"][0]["securityContext"] = json!({"privileged": true});
        if let Err(refusal) = self.create_pod(INSPECTOR, spec).await {
            return Ok(Err(refusal));
        }
        self.seen(INSPECTOR, Stage::Ready).await?;
        self.greet(INSPECTOR).await?;
        self.has_inspector.set(true);
        Ok(Ok(()))
    }

    /// Nothing, if the cluster refused the inspector.
    pub(super) async fn inspect<T: DeserializeOwned + Default>(&self, task: &Task) -> anyhow::Result<T> {
        if self.has_inspector.get() { self.ask(INSPECTOR, task).await } else { Ok(T::default()) }
    }

    pub(super) async fn usage(&self) -> anyhow::Result<BTreeMap<Part, Usage>> {
        self.inspect(&Task::Usage).await
    }
}

async fn call(api: &Client, method: Method, path: &str, body: &Value) -> anyhow::Result<Value> {
    let kind = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
    let bytes = if body.is_null() { Vec::new() } else { serde_json::to_vec(body)? };
    let request =
        http::Request::builder().method(&method).uri(path).header(http::header::CONTENT_TYPE, kind).body(bytes)?;
    api.request(request).await.map_err(|error| anyhow::anyhow!("{method} {path}: {}", keelson_client::describe(&error)))
}
