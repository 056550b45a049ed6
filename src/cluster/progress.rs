//! Tells the person at the terminal what is being waited for, and how long each step took.

use std::time::{Duration, Instant};

use indicatif::ProgressBar;

/// Shows `doing` while `work` runs, and leaves `done` behind if it succeeds.
pub(crate) async fn step<T>(
    doing: &str,
    done: &str,
    work: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    let (began, spinner) = (Instant::now(), ProgressBar::new_spinner().with_message(doing.to_owned()));
    spinner.enable_steady_tick(Duration::from_millis(80));
    let result = work.await;
    spinner.finish_and_clear();
    result.inspect(|_| eprintln!("✓ {done} ({:.2} s)", began.elapsed().as_secs_f64()))
}
