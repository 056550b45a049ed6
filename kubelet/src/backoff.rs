//! Delays that double.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Backoff {
    pub initial: Duration,
    pub max: Duration,
}

impl Backoff {
    /// Between the runs of a container that keeps ending.
    pub(crate) const CRASH: Self = Self { initial: Duration::from_secs(10), max: Duration::from_secs(300) };
    /// Between requests to a registry.
    pub(crate) const PULL: Self = Self::CRASH;
    /// Between tries of any other step of a pod.
    pub(crate) const STEP: Self = Self { initial: Duration::from_millis(200), max: Duration::from_secs(10) };
    /// While the API server or the runtime is away.
    pub(crate) const RECONNECT: Self = Self { initial: Duration::from_millis(50), max: Duration::from_secs(1) };

    /// The wait after this many failures in a row.
    pub(crate) fn delay(self, failures: u32) -> Duration {
        match failures.checked_sub(1) {
            None => Duration::ZERO,
            Some(doublings) => self.initial.saturating_mul(2u32.saturating_pow(doublings)).min(self.max),
        }
    }
}

/// Calls `attempt` until it succeeds. Only the first failure and every sixtieth after it are logged.
pub(crate) async fn until_success<T, E: std::fmt::Display, F: Future<Output = Result<T, E>>>(
    doing: &str,
    mut attempt: impl FnMut() -> F,
) -> T {
    let mut failures = 0;
    loop {
        match attempt().await {
            Ok(value) => return value,
            Err(error) if failures % 60 == 0 => tracing::warn!("{doing} failed and will be retried: {error:#}"),
            Err(_) => {}
        }
        failures += 1;
        tokio::time::sleep(Backoff::RECONNECT.delay(failures)).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_ceiling_and_never_overflow() {
        let delays = [0, 1, 2, 3, 6, 7, u32::MAX].map(|failures| Backoff::CRASH.delay(failures).as_secs());
        assert_eq!(delays, [0, 10, 20, 40, 300, 300, 300]);
    }
}
