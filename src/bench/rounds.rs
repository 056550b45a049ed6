//! Visits the clusters in turn, round after round, and cleans up however a visit ends.

use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use futures::future::{FusedFuture, FutureExt};
use indicatif::{ProgressBar, ProgressStyle};
use itertools::Itertools;

use super::figure::Figure;
use super::results::{Observed, Results};
use super::target::{Existing, Managed, Target};
use super::workspace::Workspace;
use super::{agent, pods, proxy, report};
use crate::signals;

#[derive(clap::Args, Debug)]
pub(crate) struct Plan {
    /// Start a cluster for each round and measure it, as in 'fast=--runtime crun'. PROGRAM is any that has Keelson's verbs.
    /// Ratios are to the first [default: Keelson as it is]
    #[arg(long = "cluster", value_name = "LABEL[=[PROGRAM] [UP OPTIONS]]")]
    managed: Vec<Managed>,
    /// Measure a cluster that is up already, inside one namespace
    #[arg(long = "kubeconfig", value_name = "[LABEL=]FILE", requires = "image")]
    existing: Vec<Existing>,
    /// The name that such a cluster knows the archive of `keelson bench image` by
    #[arg(long, value_name = "NAME")]
    image: Option<String>,
    /// The node to measure [default: the first that is ready and has no taints]
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// How often to visit each cluster
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// The folder for results.json, results.md, report.html and the charts
    #[arg(short, long, value_name = "DIR", default_value = "keelson-bench")]
    output: PathBuf,
}

/// All that a suite works with during one visit.
pub(super) struct Visit<'a> {
    pub(super) space: &'a Workspace,
    /// Only a managed cluster can have its components stopped.
    pub(super) managed: Option<&'a Managed>,
    pub(super) observed: &'a mut Observed,
    progress: &'a ProgressBar,
}

impl Visit<'_> {
    pub(super) fn now(&self, doing: &str) {
        self.progress.set_message(format!("{}: {doing}", self.observed.label));
    }

    pub(super) fn skip(&mut self, what: impl std::fmt::Display, why: impl std::fmt::Display) {
        self.observed.gaps.insert(format!("{what}: {why}"));
    }
}

struct Run<'a> {
    plan: &'a Plan,
    pods: Option<&'a pods::Options>,
    proxy: Option<&'a proxy::Options>,
    archive: &'a Path,
    progress: ProgressBar,
    interrupted: Pin<Box<dyn FusedFuture<Output = ()>>>,
}

pub(super) async fn run(
    plan: &Plan,
    pods: Option<&pods::Options>,
    proxy: Option<&proxy::Options>,
) -> anyhow::Result<()> {
    let targets = targets(plan, proxy)?;
    std::fs::create_dir_all(&plan.output).with_context(|| format!("cannot make {}", plan.output.display()))?;
    let archive = tempfile::NamedTempFile::new()?;
    agent::write_image(archive.path())?;
    for Existing { label, .. } in &plan.existing {
        let footprint =
            pods.map(pods::Options::footprint).into_iter().chain(proxy.map(proxy::Options::footprint)).join(", ");
        eprintln!(
            "On {label} this makes one namespace, keelson-bench-*, and removes it afterwards. In it, all on one node:"
        );
        eprintln!("{footprint}, and one privileged pod in the host's PID namespace that reads CPU and memory use.");
    }

    let style = ProgressStyle::with_template("{spinner} {bar:24} {pos}/{len} {elapsed} {wide_msg}")?;
    let progress = ProgressBar::new(u64::from(plan.rounds) * targets.len() as u64).with_style(style);
    progress.enable_steady_tick(Duration::from_millis(250));
    let interrupted = Box::pin(signals::interruption()?.fuse());
    let mut run = Run { plan, pods, proxy, archive: archive.path(), progress, interrupted };
    let mut results = Results::begin(targets.iter().map(|target| target.label().into()))?;
    let outcome = run.all_rounds(&targets, &mut results).await;
    run.progress.finish_and_clear();

    results.complete = outcome.is_ok();
    if !results.measures().is_empty() {
        results.save(&plan.output.join("results.json"))?;
        report::publish(&results, &plan.output)?;
    }
    outcome
}

fn targets(plan: &Plan, proxy: Option<&proxy::Options>) -> anyhow::Result<Vec<Target>> {
    let modes = proxy
        .iter()
        .flat_map(|proxy| &proxy.modes)
        .map(|mode| Managed::keelson(mode.name(), &["--proxy-mode", mode.name()]));
    let managed = plan.managed.iter().cloned().chain(modes).map(Target::Managed);
    let mut targets = Vec::from_iter(plan.existing.iter().cloned().map(Target::Existing).chain(managed));
    if targets.is_empty() {
        targets.push(Target::Managed(Managed::keelson("keelson", &[])));
    }
    let repeated = targets.iter().map(Target::label).duplicates().join(", ");
    ensure!(repeated.is_empty(), "each cluster needs a label of its own: {repeated}");
    Ok(targets)
}

impl Run<'_> {
    async fn all_rounds(&mut self, targets: &[Target], results: &mut Results) -> anyhow::Result<()> {
        for round in 0..usize::from(self.plan.rounds) {
            // Each round starts with another cluster, so that none always has the freshest machine.
            for at in (0..targets.len()).map(|step| (round + step) % targets.len()) {
                let (target, observed) = (&targets[at], &mut results.clusters[at]);
                let visited = match target {
                    Target::Managed(managed) => self.visit_managed(managed, observed).await,
                    Target::Existing(existing) => self.visit_existing(existing, observed).await,
                };
                visited.with_context(|| format!("the visit to {} ended early", target.label()))?;
                results.save(&self.plan.output.join("results.json"))?;
                self.progress.inc(1);
            }
        }
        Ok(())
    }

    async fn visit_managed(&mut self, cluster: &Managed, observed: &mut Observed) -> anyhow::Result<()> {
        self.progress.set_message(format!("{}: starting", cluster.label));
        let began = Instant::now();
        // If this fails there is nothing of ours to remove, and there may be a cluster of someone else's.
        cluster.up().await?;
        observed.record(Figure::Up, [began.elapsed().as_secs_f64()]);
        let measured = async {
            cluster.run(&["image".as_ref(), "load".as_ref(), self.archive.as_os_str()]).await?;
            let kubeconfig = cluster.run(&["kubeconfig"]).await?;
            let space = Workspace::open(kubeconfig.as_ref(), agent::IMAGE, self.plan.node.as_deref()).await?;
            self.measure(&space, Some(cluster), observed).await
        }
        .await;
        measured.and(cluster.run(&["down"]).await.map(drop))
    }

    async fn visit_existing(&mut self, cluster: &Existing, observed: &mut Observed) -> anyhow::Result<()> {
        let image = self.plan.image.as_deref().unwrap_or(agent::IMAGE);
        let space = Workspace::open(&cluster.kubeconfig, image, self.plan.node.as_deref()).await?;
        let measured = self.measure(&space, None, observed).await;
        self.progress.set_message(format!("{}: cleaning up", cluster.label));
        measured.and(space.remove().await)
    }

    async fn measure(
        &mut self,
        space: &Workspace,
        managed: Option<&Managed>,
        observed: &mut Observed,
    ) -> anyhow::Result<()> {
        observed.facts = space.facts.clone();
        let mut visit = Visit { space, managed, observed, progress: &self.progress };
        let suites = async {
            if let Err(error) = space.start_inspector().await? {
                visit.skip("CPU and memory use", error);
            }
            if let Some(options) = self.pods {
                pods::measure(&mut visit, options).await?;
            }
            if let Some(options) = self.proxy {
                proxy::measure(&mut visit, options).await?;
            }
            Ok(())
        };
        tokio::select! {
            biased;
            () = &mut self.interrupted => Err(anyhow!("interrupted")),
            measured = suites => measured,
        }
    }
}
