//! When to probe, and when the results amount to a verdict.

use std::time::Duration;

use k8s_openapi::api::core::v1::Probe;
use tokio::time::{Instant, sleep_until};

use super::Check;
use crate::pod::seconds;

/// The least time between the extra tries of a probe that has never passed.
const QUICKEST_RETRY: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Schedule {
    pub timeout: Duration,
    /// The end of the initial delay.
    earliest: Instant,
    period: Duration,
    successes_needed: u32,
    failures_needed: u32,
    /// Whether a container that has never passed can run out of tries, as under a startup probe.
    gives_up: bool,
}

impl Schedule {
    pub(crate) fn new(probe: &Probe, period: Option<Duration>, started: Instant, gives_up: bool) -> Self {
        let positive = |value: Option<i32>, default: i32| value.filter(|value| *value > 0).unwrap_or(default);
        Self {
            timeout: seconds(positive(probe.timeout_seconds, 1)),
            earliest: started + seconds(probe.initial_delay_seconds.unwrap_or(0)),
            period: period.unwrap_or(seconds(positive(probe.period_seconds, 10))),
            successes_needed: positive(probe.success_threshold, 1).unsigned_abs(),
            failures_needed: positive(probe.failure_threshold, 3).unsigned_abs(),
            gives_up,
        }
    }

    /// Checks, one at a time, until the verdict differs from `last`.
    ///
    /// Until a probe first passes, it is also tried between its periods, less and less often, so that a container is
    /// seen to be up soon after it is. Those extra tries count only if they pass: `check` is told which ones they are.
    pub(crate) async fn next_verdict<F: Future<Output = Check>>(
        self,
        last: Option<bool>,
        mut check: impl FnMut(bool) -> F,
    ) -> bool {
        let begun = Instant::now().max(self.earliest);
        let mut due = (Instant::now() + self.period).max(self.earliest);
        let mut extra = last.is_none().then_some(begun);
        let (mut successes, mut failures) = (0u32, 0u32);
        loop {
            let early = extra.filter(|at| *at < due);
            sleep_until(early.unwrap_or(due)).await;
            let asked = Instant::now();
            let result = check(early.is_some()).await;
            match result {
                Check::Passed | Check::Warned(_) => {
                    (successes, failures, extra) = (successes.saturating_add(1), 0, None)
                }
                Check::Failed(_) if early.is_none() => (successes, failures) = (0, failures.saturating_add(1)),
                Check::Failed(_) | Check::Unknown(_) => {}
            }
            if successes >= self.successes_needed && last != Some(true) {
                return true;
            }
            if failures >= self.failures_needed && last.unwrap_or(self.gives_up) {
                return false;
            }
            if early.is_none() || successes > 0 {
                due = asked + self.period;
            }
            // A costly check earns a longer pause, so that extra tries never keep a starting container busy.
            let pause = (begun.elapsed() / 4).max(asked.elapsed() * 2).max(QUICKEST_RETRY);
            extra = extra.map(|_| Instant::now() + pause);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn probe(fields: serde_json::Value) -> Probe {
        serde_json::from_value(fields).unwrap()
    }

    /// The verdict and its time on the paused clock, for a container that passes as `passes` says.
    async fn verdict(
        probe: Probe,
        last: Option<bool>,
        gives_up: bool,
        passes: fn(Duration) -> bool,
    ) -> (bool, Duration) {
        let start = Instant::now();
        let check =
            |_| async move { if passes(start.elapsed()) { Check::Passed } else { Check::Failed(String::new()) } };
        (Schedule::new(&probe, None, start, gives_up).next_verdict(last, check).await, start.elapsed())
    }

    #[tokio::test(start_paused = true)]
    async fn a_container_is_ready_soon_after_it_is_and_not_a_period_later() {
        let (ready, at) = verdict(Probe::default(), None, false, |at| at >= Duration::from_secs(1)).await;
        assert!(ready && at <= Duration::from_millis(1260), "{at:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn extra_tries_do_not_use_up_the_startup_budget() {
        assert_eq!(verdict(Probe::default(), None, true, |_| false).await, (false, Duration::from_secs(30)));
    }

    #[tokio::test(start_paused = true)]
    async fn the_initial_delay_and_the_success_threshold_hold() {
        let probe = probe(serde_json::json!({"initialDelaySeconds": 5, "successThreshold": 2}));
        assert_eq!(verdict(probe, None, false, |_| true).await, (true, Duration::from_secs(15)));
    }

    #[tokio::test(start_paused = true)]
    async fn only_failures_in_a_row_count() {
        let passes = |at: Duration| at.as_secs() == 30;
        assert_eq!(verdict(Probe::default(), Some(true), false, passes).await, (false, Duration::from_secs(60)));
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_check_is_never_overlapped_by_the_next() {
        let probe = probe(serde_json::json!({"periodSeconds": 1}));
        let start = Instant::now();
        let slow = |_| async {
            tokio::time::sleep(Duration::from_secs(5)).await;
            Check::Failed("timed out".into())
        };
        assert!(!Schedule::new(&probe, None, start, false).next_verdict(Some(true), slow).await);
        assert_eq!(start.elapsed(), Duration::from_secs(16));
    }

    #[tokio::test(start_paused = true)]
    async fn an_absent_runtime_fails_no_probe() {
        let schedule = Schedule::new(&Probe::default(), None, Instant::now(), false);
        let verdict = schedule.next_verdict(Some(true), |_| async { Check::Unknown("down".into()) });
        assert!(tokio::time::timeout(Duration::from_secs(600), verdict).await.is_err());
    }
}
