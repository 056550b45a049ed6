//! `keelson bench`: measures clusters from outside, so that any two are treated alike.
//!
//! Each round visits every `target` in turn. A visit opens a `workspace` (one namespace, on one node), runs the `pods` and
//! `proxy` suites through the API and through `agent` pods, and adds raw samples to the `results`. The `table`, the
//! `report` and `compare` are all derived from those samples.

mod agent;
mod charts;
mod compare;
mod figure;
mod pods;
mod proxy;
mod report;
mod results;
mod rounds;
mod scale;
mod statistics;
mod table;
mod target;
mod workspace;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;

use self::results::Results;
use self::rounds::Plan;
use crate::cluster::Layout;

#[derive(clap::Subcommand, Debug)]
pub(crate) enum Command {
    /// Measure how fast pods start and end, and what the node spends on them
    Pods {
        #[command(flatten)]
        plan: Plan,
        #[command(flatten)]
        pods: pods::Options,
    },
    /// Measure how fast services change and carry traffic, as their number grows
    Proxy {
        #[command(flatten)]
        plan: Plan,
        #[command(flatten)]
        proxy: proxy::Options,
    },
    /// Measure both
    All {
        #[command(flatten)]
        plan: Plan,
        #[command(flatten)]
        pods: pods::Options,
        #[command(flatten)]
        proxy: proxy::Options,
    },
    /// Measure the scheduler on nodes that exist only in the API, in the local cluster
    Scheduler(keelson_scheduler::BenchOptions),
    /// Grow a cluster of simulated nodes in steps, and measure its control plane
    Scale(scale::Options),
    /// Give the ratios of two results, and fail on a regression
    Compare(compare::Options),
    /// Make the table, report and charts anew from a results.json, beside it
    Report { results: PathBuf },
    /// Write the image that the benchmarks run, for a cluster that they cannot load it into
    Image { archive: PathBuf },
    /// What runs in the benchmarks' pods
    #[command(hide = true)]
    Agent,
}

impl Command {
    pub(crate) async fn run(self, local: &Layout) -> anyhow::Result<ExitCode> {
        match self {
            Self::Pods { plan, pods } => rounds::run(&plan, Some(&pods), None).await?,
            Self::Proxy { plan, proxy } => rounds::run(&plan, None, Some(&proxy)).await?,
            Self::All { plan, pods, proxy } => rounds::run(&plan, Some(&pods), Some(&proxy)).await?,
            Self::Scheduler(options) => {
                keelson_scheduler::bench(local.client().await?, options, crate::signals::interruption()?).await?
            }
            Self::Scale(options) => return Box::pin(scale::run(&options)).await,
            Self::Compare(options) => return compare::run(&options),
            Self::Report { results } => {
                report::publish(&Results::load(&results)?, results.parent().context("no folder")?)?
            }
            Self::Image { archive } => {
                agent::write_image(&archive)?;
                println!("{} holds {}.", archive.display(), agent::IMAGE);
            }
            Self::Agent => agent::serve().await?,
        }
        Ok(ExitCode::SUCCESS)
    }
}
