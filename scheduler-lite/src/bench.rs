//! Measures whether the cost of scheduling a pod grows with the pods already placed.
//!
//! The nodes exist only in the API, so no container runs. The same objects also go through a scheduler in this
//! process, which gives the cost of deciding apart from the cost of the API server.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::watcher::{Config, Event};
use kube::{Api, Client};
use serde_json::{Value, json};

use crate::observe::{Update, WATCHES};
use crate::scheduler::{Action, Scheduler};

const ROUNDS: u32 = 10;
const CONCURRENT_REQUESTS: usize = 32;
const PATIENCE: Duration = Duration::from_secs(30);
/// The label and the taint that keep the benchmark's nodes and pods to each other.
const MARK: &str = "keelson.dev/bench";

#[derive(clap::Args, Debug)]
pub struct BenchOptions {
    /// How many API-only nodes to make.
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..))]
    nodes: u32,
    /// How many pods to schedule on them, in ten rounds.
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(i64::from(ROUNDS)..))]
    pods: u32,
}

/// Runs the benchmark against a cluster's own scheduler, prints a table, and removes what it made.
pub async fn bench(client: Client, options: BenchOptions, interrupted: impl Future<Output = ()>) -> anyhow::Result<()> {
    let run = Run { client, options, name: format!("bench-{:08x}", fastrand::u32(..)) };
    let outcome = tokio::select! {
        outcome = Box::pin(run.measure()) => outcome,
        () = interrupted => Err(anyhow::anyhow!("interrupted")),
    };
    outcome.and(run.clean_up().await)
}

struct Run {
    client: Client,
    options: BenchOptions,
    /// Its namespace, and the value of its mark.
    name: String,
}

impl Run {
    async fn measure(&self) -> anyhow::Result<()> {
        let (nodes, batch) = (self.options.nodes, self.options.pods / ROUNDS);
        let deciding = self.decide_here(batch)?;
        let namespace = format!("/api/v1/namespaces/{}", self.name);
        self.create(
            "/api/v1/namespaces",
            [json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.name}})],
        )
        .await?;
        let account = json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "bench"}});
        self.create(&format!("{namespace}/serviceaccounts"), [account]).await?;
        self.create("/api/v1/nodes", (0..nodes).map(|index| self.node(index))).await?;

        let mut events =
            keelson_client::watch(Api::<Pod>::namespaced(self.client.clone(), &self.name), Config::default());
        let (pods, mut bound) = (format!("{namespace}/pods"), HashSet::new());
        println!("{nodes} nodes\n{:>14} {:>16} {:>20}", "PODS PLACED", "DECIDING, µs/POD", "CREATE+BIND, PODS/s");
        for (round, deciding) in (0..ROUNDS).zip(deciding) {
            let (first, end, started) = (round * batch, (round + 1) * batch, Instant::now());
            let all_bound = async {
                while bound.len() < end as usize {
                    match tokio::time::timeout(PATIENCE, events.next()).await {
                        Ok(Some(Event::Apply(pod) | Event::InitApply(pod))) => {
                            bound.extend(pod.spec.and_then(|spec| spec.node_name).and(pod.metadata.name))
                        }
                        Ok(Some(_)) => {}
                        _ => bail!("only {} of {end} pods were bound; is the scheduler running?", bound.len()),
                    }
                }
                Ok(())
            };
            tokio::try_join!(self.create(&pods, (first..end).map(|index| self.pod(index))), all_bound)?;
            let (each, rate) =
                (deciding.as_secs_f64() * 1e6 / f64::from(batch), f64::from(batch) / started.elapsed().as_secs_f64());
            println!("{:>14} {each:>16.0} {rate:>20.0}", format!("{first}-{end}"));
        }
        Ok(())
    }

    /// The time that each round takes to decide.
    fn decide_here(&self, batch: u32) -> anyhow::Result<Vec<Duration>> {
        let mut scheduler = Scheduler::new(fastrand::Rng::new());
        (0..WATCHES).for_each(|_| scheduler.observe(Update::Listed));
        for index in 0..self.options.nodes {
            scheduler.observe(Update::Node(
                self.node_name(index),
                Some(serde_json::from_str(&self.node(index).to_string())?),
            ));
        }
        let mut round = |first: u32| {
            let mut spent = Duration::ZERO;
            for index in first..first + batch {
                let mut pod: Box<Pod> = serde_json::from_str(&self.pod(index).to_string())?;
                pod.metadata.uid = Some(index.to_string());
                let started = Instant::now();
                scheduler.observe(Update::Pod(index.to_string(), Some(pod)));
                let decision = scheduler.decide().filter(|decision| matches!(decision.action, Action::Bind { .. }));
                scheduler.finish(&decision.context("the nodes cannot hold that many pods")?.pod.uid, true);
                spent += started.elapsed();
            }
            Ok(spent)
        };
        (0..ROUNDS).map(|number| round(number * batch)).collect()
    }

    fn node_name(&self, index: u32) -> String {
        format!("{}-{index}", self.name)
    }

    fn node(&self, index: u32) -> Value {
        let (name, room) = (self.node_name(index), json!({"cpu": "32", "memory": "128Gi", "pods": "110"}));
        json!({
            "apiVersion": "v1", "kind": "Node",
            "metadata": {"name": name, "labels": {MARK: self.name, "kubernetes.io/hostname": name}},
            "spec": {"taints": [{"key": MARK, "effect": "NoSchedule"}]},
            "status": {"capacity": room, "allocatable": room},
        })
    }

    /// It tolerates everything, since its node will never be ready.
    fn pod(&self, index: u32) -> Value {
        let container =
            json!({"name": "main", "image": "none", "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}}});
        json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": {"name": format!("pod-{index}"), "namespace": self.name, "labels": {"app": format!("app-{}", index / 100)}},
            "spec": {
                "containers": [container], "nodeSelector": {MARK: self.name}, "tolerations": [{"operator": "Exists"}],
                "serviceAccountName": "bench", "automountServiceAccountToken": false, "terminationGracePeriodSeconds": 0,
            },
        })
    }

    async fn create(&self, path: &str, objects: impl IntoIterator<Item = Value>) -> anyhow::Result<()> {
        let post = |object: Value| async move {
            let request = http::Request::post(path).header(http::header::CONTENT_TYPE, "application/json");
            self.client
                .request_text(request.body(object.to_string().into_bytes())?)
                .await
                .with_context(|| format!("creating in {path}"))?;
            Ok(())
        };
        stream::iter(objects).map(Ok).try_for_each_concurrent(CONCURRENT_REQUESTS, post).await
    }

    async fn clean_up(&self) -> anyhow::Result<()> {
        let namespace = format!("/api/v1/namespaces/{}", self.name);
        for path in [format!("/api/v1/nodes?labelSelector={MARK}%3D{}", self.name), namespace] {
            let request = http::Request::delete(&path).body(Vec::new())?;
            self.client.request_text(request).await.with_context(|| format!("deleting {path}"))?;
        }
        Ok(())
    }
}
