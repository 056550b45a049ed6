//! The pod suite. Every latency runs from just before a request until a watch shows its effect.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt, stream};
use http::Method;
use serde::Deserialize;
use serde_json::Value;
use tokio::time::sleep;

use super::agent::{self, Task};
use super::figure::{Figure, Part};
use super::rounds::Visit;
use super::workspace::{Stage, Workspace};

const CHURNERS: usize = 4;

#[derive(clap::Args, Debug)]
#[group(id = "pod-options")]
pub(crate) struct Options {
    /// How many pods to start one after another in each round
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = clap::value_parser!(u32).range(2..))]
    pods: u32,
    /// How many pods to start at once, and then to keep running while the node's use is read; 0 skips this
    #[arg(long, value_name = "N", default_value_t = 100)]
    burst: u32,
    /// For how long to count CPU time with those pods running
    #[arg(long, value_name = "SECONDS", default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..))]
    hold: u32,
}

impl Options {
    pub(super) fn footprint(&self) -> String {
        format!("up to {} idle pods", self.burst.max(CHURNERS as u32))
    }
}

pub(super) async fn measure(visit: &mut Visit<'_>, options: &Options) -> anyhow::Result<()> {
    visit.now("warming up");
    visit.space.start_pod("warm-up").await?;
    visit.space.delete_pod("warm-up").await?;
    sleep(settling(options)).await;
    for (part, usage) in visit.space.usage().await? {
        visit.observed.record(Figure::IdleMemory(part), [usage.memory_mib]);
    }
    if visit.managed.is_some() {
        let usage = agent::usage::of_control_plane()?;
        visit.observed.record(Figure::IdleMemory(Part::ControlPlane), usage.map(|usage| usage.memory_mib));
    }
    visit.now("one pod at a time");
    one_at_a_time(visit, options.pods).await?;
    visit.now("churn");
    churn(visit, options.pods).await?;
    visit.now("the runtime alone");
    runtime_floor(visit, options.pods).await?;
    if options.burst > 0 {
        visit.now("a burst");
        burst(visit, options).await?;
    }
    Ok(())
}

/// Time for what a start or a burst set off to die down.
fn settling(options: &Options) -> Duration {
    Duration::from_secs(options.hold.into()) / 5
}

fn milliseconds(from: Instant, to: Instant) -> f64 {
    to.saturating_duration_since(from).as_secs_f64() * 1e3
}

async fn one_at_a_time(visit: &mut Visit<'_>, count: u32) -> anyhow::Result<()> {
    let (space, mut samples) = (visit.space, BTreeMap::<Figure, Vec<f64>>::new());
    // Random pauses spread the samples evenly over the period of a kubelet that polls once a second.
    let pause = || sleep(Duration::from_millis(fastrand::u64(100..1100)));
    let sampled = async {
        for n in 0..count {
            let (name, began) = (format!("single-{n}"), Instant::now());
            let mut found = vec![(Figure::PodStart, milliseconds(began, space.start_pod(&name).await?))];
            space.greet(&name).await?;
            pause().await;
            found.extend(phases(space, &name).await.unwrap_or_default());
            let began = Instant::now();
            if n % 2 == 0 {
                found.push((Figure::PodDelete, milliseconds(began, space.delete_pod(&name).await?)));
            } else {
                // The agent exits without an answer.
                let (_, ended) = tokio::join!(space.ask::<()>(&name, &Task::Exit), space.seen(&name, Stage::Ended));
                found.push((Figure::ExitReport, milliseconds(began, ended?)));
                space.delete_pod(&name).await?;
            }
            found.into_iter().for_each(|(figure, sample)| samples.entry(figure).or_default().push(sample));
            // A deletion ends on a poll, so a fixed pause would put every start at one point of the period.
            pause().await;
        }
        Ok(())
    }
    .await;
    samples.into_iter().for_each(|(figure, samples)| visit.observed.record(figure, samples));
    sampled
}

/// Only Keelson's kubelet reports these.
async fn phases(space: &Workspace, pod: &str) -> Option<Vec<(Figure, f64)>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Span {
        step: String,
        start_ms: f64,
        duration_ms: f64,
    }
    let path = format!("/api/v1/nodes/{}/proxy/trace/{}/{pod}", space.node, space.namespace);
    let spans = Vec::<Span>::deserialize(&space.call(Method::GET, &path, &Value::Null).await.ok()?["spans"]).ok()?;
    let figures = |span: Span| {
        [(Figure::PhaseBegins(span.step.clone()), span.start_ms), (Figure::PhaseTakes(span.step), span.duration_ms)]
    };
    Some(spans.into_iter().flat_map(figures).collect())
}

async fn churn(visit: &mut Visit<'_>, count: u32) -> anyhow::Result<()> {
    let (space, began) = (visit.space, Instant::now());
    let lives = stream::iter(0..count).map(async |n| {
        space.start_pod(&format!("churn-{n}")).await?;
        space.delete_pod(&format!("churn-{n}")).await.map(drop)
    });
    lives.buffer_unordered(CHURNERS).try_collect::<()>().await?;
    visit.observed.record(Figure::Churn, [f64::from(count) / began.elapsed().as_secs_f64()]);
    Ok(())
}

/// No kubelet can start a pod faster than this. The node's own is stopped meanwhile, or it would remove the strangers.
async fn runtime_floor(visit: &mut Visit<'_>, count: u32) -> anyhow::Result<()> {
    let (Some(cluster), space) = (visit.managed, visit.space) else {
        visit.skip(Figure::RuntimeFloor, "it needs the kubelet stopped");
        return Ok(());
    };
    cluster.run(&["stop", "kubelet", "--node", &space.node]).await?;
    let samples: Vec<f64> =
        space.inspect(&Task::BareStarts { image: space.image.clone(), count: count.div_ceil(2) }).await?;
    visit.observed.record(Figure::RuntimeFloor, samples);
    cluster.run(&["start", "kubelet", "--node", &space.node]).await?;
    space.start_pod("after-restart").await?;
    space.delete_pod("after-restart").await.map(drop)
}

async fn burst(visit: &mut Visit<'_>, options: &Options) -> anyhow::Result<()> {
    let (space, count, began) = (visit.space, options.burst, Instant::now());
    let names = Vec::from_iter((0..count).map(|n| format!("burst-{n}")));
    for name in &names {
        space.create_pod(name, space.pod_spec()).await?;
    }
    let mut last = began;
    for name in &names {
        last = last.max(space.seen(name, Stage::Ready).await?);
    }
    visit.observed.record(Figure::Burst.at(count), [milliseconds(began, last) / 1e3]);

    visit.now("the node's use under them");
    sleep(settling(options)).await;
    let (before, began) = (space.usage().await?, Instant::now());
    sleep(Duration::from_secs(options.hold.into())).await;
    for (part, after) in space.usage().await? {
        let minutes = began.elapsed().as_secs_f64() / 60.0;
        visit.observed.record(Figure::LoadedMemory(part).at(count), [after.memory_mib]);
        visit.observed.record(
            Figure::LoadedCpu(part).at(count),
            before.get(&part).map(|before| (after.cpu_ms - before.cpu_ms) / minutes),
        );
    }
    visit.now("removing them");
    stream::iter(&names)
        .map(async |name| space.delete_pod(name).await.map(drop))
        .buffer_unordered(32)
        .try_collect()
        .await
}
