//! The scheduler: filter, score, preempt, bind.
//!
//! `observe` turns watches into updates. `scheduler` folds them into the `cluster` model and the `queue`, and decides
//! for one pod at a time, without I/O: `filter` and `score` choose a node, or `preempt` makes room on one. `apply`
//! writes each decision to the API while the next is made. A pod that fits nowhere waits for an update that could help.

mod affinity;
mod apply;
mod bench;
mod cluster;
mod drivers;
mod filter;
mod node;
mod observe;
mod pod;
mod preempt;
mod queue;
mod rejection;
mod scheduler;
mod score;
mod spread;
mod volumes;

use std::path::PathBuf;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};

use self::apply::Applier;
pub use self::bench::{BenchOptions, bench};
use self::scheduler::Scheduler;

/// The `schedulerName` of the pods that this scheduler places.
const NAME: &str = "default-scheduler";
/// Enough to fill the API server's group commits without crowding out its other clients.
const MAX_WRITES_IN_FLIGHT: usize = 64;

#[derive(clap::Args, Debug)]
pub struct Options {
    /// How to reach the API server.
    #[arg(long)]
    kubeconfig: Option<PathBuf>,
    /// Schedule only while holding the lease kube-system/kube-scheduler.
    #[arg(long, default_value_t = true, action = clap::ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    leader_elect: bool,
    #[command(flatten)]
    election: keelson_client::Election,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let client = keelson_client::connect(options.kubeconfig.as_deref(), "kube-scheduler").await?;
    let work = schedule(client.clone()).boxed_local();
    if options.leader_elect {
        options.election.lead(client, "kube-scheduler", work).await?;
    } else {
        work.await;
    }
    Ok(())
}

async fn schedule(client: kube::Client) {
    let (mut updates, applier) = (observe::updates(&client), Applier::new(client));
    let mut scheduler = Scheduler::new(fastrand::Rng::new());
    let (mut writes, mut pauses) = (FuturesUnordered::new(), FuturesUnordered::new());
    loop {
        tokio::select! {
            // Whatever has arrived is taken in first, so that each decision sees the latest state.
            biased;
            Some((uid, written)) = writes.next() => {
                if let Some(pause) = scheduler.finish(&uid, written) {
                    pauses.push(tokio::time::sleep(pause).map(|()| uid));
                }
            }
            Some(uid) = pauses.next() => scheduler.resume(&uid),
            Some(update) = updates.next() => scheduler.observe(update),
            () = tokio::task::yield_now(), if scheduler.has_work() && writes.len() < MAX_WRITES_IN_FLIGHT => {
                writes.extend(scheduler.decide().map(|decision| applier.apply(decision)));
            }
            else => return,
        }
    }
}
