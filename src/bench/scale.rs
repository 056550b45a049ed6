//! `keelson bench scale`: grows a cluster of simulated nodes in steps, and measures its control plane at each.

use std::collections::HashMap;
use std::fmt;
use std::path::Path;
use std::process::{ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::{Node, Pod};
use keelson_kubelet::SIMULATED_LABEL;
use kube::api::{Api, ListParams};
use kube::runtime::watcher::{self, Event};
use kube::{Client, ResourceExt};
use serde_json::json;
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::statistics::quantile;
use super::target::Managed;
use crate::signals;

const MOST_MEMORY_MIB: f64 = 2048.0;
const SLOWEST_WRITE_MS: f64 = 1000.0;
const SLOWEST_START_MS: f64 = 5000.0;
const WRITES_AT_ONCE: usize = 64;
/// For the next node to turn ready, or the next pod to run.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(clap::Args, Debug)]
pub(crate) struct Options {
    /// How many simulated nodes there are at each step
    #[arg(long, value_name = "N", value_delimiter = ',', default_value = "100,250,500,1000")]
    nodes: Vec<u16>,
    #[arg(long, value_name = "N", default_value_t = 30, value_parser = clap::value_parser!(u16).range(1..=110))]
    pods_per_node: u16,
    /// How many pods to create each second
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..))]
    rate: u32,
}

/// Fails if a step misses a goal. The cluster then grows no further.
pub(super) async fn run(options: &Options) -> anyhow::Result<ExitCode> {
    ensure!([0].iter().chain(&options.nodes).is_sorted_by(|a, b| a < b), "--nodes must rise, as in 10,100");
    let (keelson, name) = (Managed::keelson("scale", &[]), format!("scale-{}", std::process::id()));
    let interrupted = signals::interruption()?;
    keelson.run(&["up", "--name", &name, "--offline", "--nodes=1", "--proxy-mode=nftables"]).await?;
    let measured = async { grow(options, &name, keelson.run(&["kubeconfig", "--name", &name]).await?.as_ref()).await };
    let outcome = tokio::select! {
        outcome = Box::pin(measured) => outcome,
        () = interrupted => Err(anyhow!("interrupted")),
    };
    keelson.run(&["down", "--name", &name]).await?;
    outcome
}

async fn grow(options: &Options, cluster: &str, kubeconfig: &Path) -> anyhow::Result<ExitCode> {
    let client = keelson_client::connect(Some(kubeconfig), "keelson-bench").await?;
    let running = watcher::Config::default().fields("status.phase=Running");
    let mut running = keelson_client::watch(Api::<Pod>::namespaced(client.clone(), "default"), running);
    println!("The nodes are simulated: real kubelet logic, and no containers. Times are median / 99th percentile.\n");
    println!("| Nodes | Pods | Pods a second | Control plane | API write | Pod start |\n{}|", "| --- ".repeat(6));
    let (mut simulators, mut before) = (Vec::new(), 0);
    for &nodes in &options.nodes {
        simulators.push(simulate(kubeconfig, before + 1, nodes - before)?);
        await_nodes(&client, nodes).await?;
        let [first, pods] = [before, nodes].map(|nodes| u32::from(nodes) * u32::from(options.pods_per_node));
        let began = Instant::now();
        let (writes, ran) =
            tokio::try_join!(create(&client, first..pods, options.rate), await_pods(&mut running, first..pods))?;
        let step = Step {
            nodes,
            pods,
            rate: f64::from(pods - first) / began.elapsed().as_secs_f64(),
            memory_mib: control_plane_memory(cluster)?,
            write_ms: writes.iter().map(|write| milliseconds(write.took)).collect(),
            start_ms: writes
                .iter()
                .filter_map(|write| Some(milliseconds(*ran.get(&write.pod)? - write.sent)))
                .collect(),
            nodes_lost: usize::from(nodes).saturating_sub(ready_nodes(&client).await?),
        };
        println!("{step}");
        if let Some(goal) = step.missed_goal() {
            println!("\nWith {nodes} nodes, {goal}.");
            return Ok(ExitCode::FAILURE);
        }
        before = nodes;
    }
    Ok(ExitCode::SUCCESS)
}

/// In a process of their own, so that their work is in nothing that is timed here.
fn simulate(kubeconfig: &Path, first: u16, count: u16) -> anyhow::Result<Child> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["hollow", "--log-level=error", &format!("--first={first}"), &format!("--nodes={count}")]);
    command.arg("--kubeconfig").arg(kubeconfig).stdin(Stdio::null()).kill_on_drop(true);
    command.spawn().context("cannot start the simulated nodes")
}

/// A node that is not ready, or that has gone silent, is tainted.
async fn ready_nodes(client: &Client) -> anyhow::Result<usize> {
    let nodes = Api::<Node>::all(client.clone()).list(&ListParams::default().labels(SIMULATED_LABEL)).await?;
    Ok(nodes
        .iter()
        .filter_map(|node| node.spec.as_ref())
        .filter(|spec| spec.taints.iter().flatten().count() == 0)
        .count())
}

async fn await_nodes(client: &Client, wanted: u16) -> anyhow::Result<()> {
    let all_ready = async {
        while ready_nodes(client).await? < usize::from(wanted) {
            sleep(Duration::from_millis(100 + u64::from(wanted))).await;
        }
        anyhow::Ok(())
    };
    timeout(PATIENCE, all_ready).await.with_context(|| format!("{wanted} nodes did not turn ready"))?
}

struct Write {
    pod: u32,
    sent: Instant,
    took: Duration,
}

async fn create(client: &Client, pods: std::ops::Range<u32>, rate: u32) -> anyhow::Result<Vec<Write>> {
    let (began, first) = (Instant::now(), pods.start);
    let create = |pod: u32| async move {
        let container =
            json!({"name": "main", "image": "simulated:1", "resources": {"requests": {"cpu": "1m", "memory": "1Mi"}}});
        let spec = json!({"containers": [container], "nodeSelector": {SIMULATED_LABEL: "true"}});
        let body = json!({"metadata": {"name": pod.to_string(), "labels": {"app": "scale"}}, "spec": spec});
        let request = http::Request::post("/api/v1/namespaces/default/pods").body(serde_json::to_vec(&body)?)?;
        sleep_until(began + Duration::from_secs(1) * (pod - first) / rate).await;
        let sent = Instant::now();
        client.request_text(request).await.with_context(|| format!("cannot create pod {pod}"))?;
        anyhow::Ok(Write { pod, sent, took: sent.elapsed() })
    };
    stream::iter(pods).map(create).buffer_unordered(WRITES_AT_ONCE).try_collect().await
}

/// When each pod was first seen to run.
async fn await_pods(
    running: &mut BoxStream<'static, Event<Pod>>,
    pods: std::ops::Range<u32>,
) -> anyhow::Result<HashMap<u32, Instant>> {
    let mut seen = HashMap::new();
    while seen.len() < pods.len() {
        let event = timeout(PATIENCE, running.next()).await.ok().flatten();
        let event = event.with_context(|| format!("{} pods never ran", pods.len() - seen.len()))?;
        if let Event::Apply(pod) | Event::InitApply(pod) = event
            && let Some(number) = pod.name_any().parse::<u32>().ok().filter(|number| pods.contains(number))
        {
            seen.entry(number).or_insert_with(Instant::now);
        }
    }
    Ok(seen)
}

/// The proportional set size of all that runs on the control plane's host.
fn control_plane_memory(cluster: &str) -> anyhow::Result<f64> {
    let host = format!("/keelson-{cluster}/control-plane/");
    let size = |process: procfs::process::Process| {
        process.cgroups().ok()?.0.iter().find(|cgroup| cgroup.pathname.contains(&host))?;
        process.smaps_rollup().ok()?.memory_map_rollup.iter().next()?.extension.map.get("Pss").copied()
    };
    let bytes: u64 = procfs::process::all_processes()?.flatten().filter_map(size).sum();
    ensure!(bytes > 0, "the control plane's processes cannot be seen");
    Ok(bytes as f64 / f64::from(1 << 20))
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

#[derive(Clone, Default)]
struct Step {
    nodes: u16,
    pods: u32,
    rate: f64,
    memory_mib: f64,
    write_ms: Vec<f64>,
    start_ms: Vec<f64>,
    nodes_lost: usize,
}

impl Step {
    fn missed_goal(&self) -> Option<&'static str> {
        let goals = [
            (self.nodes_lost == 0, "some were marked as lost"),
            (self.memory_mib < MOST_MEMORY_MIB, "the control plane takes 2 GiB or more"),
            (quantile(&self.write_ms, 0.99) < SLOWEST_WRITE_MS, "one write in a hundred takes a second or more"),
            (quantile(&self.start_ms, 0.99) < SLOWEST_START_MS, "one pod in a hundred takes 5 s or more to start"),
        ];
        goals.into_iter().find(|(is_met, _)| !is_met).map(|(_, goal)| goal)
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "| {} | {} | {:.0} | {:.0} MiB |", self.nodes, self.pods, self.rate, self.memory_mib)?;
        let mut times = [&self.write_ms, &self.start_ms].into_iter();
        times.try_for_each(|times| write!(f, " {:.0} / {:.0} ms |", quantile(times, 0.5), quantile(times, 0.99)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_is_judged_by_its_slowest_hundredth_its_memory_and_its_nodes() {
        let with_slow = |count| [vec![10.0; 1000], vec![9000.0; count]].concat();
        let good = Step { write_ms: with_slow(5), start_ms: with_slow(5), memory_mib: 2000.0, ..Step::default() };
        assert_eq!(good.missed_goal(), None);
        for (step, goal) in [
            (Step { write_ms: with_slow(20), ..good.clone() }, "write"),
            (Step { start_ms: with_slow(20), ..good.clone() }, "start"),
            (Step { memory_mib: 2048.0, ..good.clone() }, "2 GiB"),
            (Step { nodes_lost: 1, ..good.clone() }, "lost"),
        ] {
            assert!(step.missed_goal().unwrap().contains(goal), "{goal}");
        }
    }
}
