//! Delays that double up to a cap.

use std::time::Duration;

/// The pauses between attempts at something that keeps failing.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    first: Duration,
    cap: Duration,
    failures: u32,
}

impl Default for Backoff {
    /// From 50 ms to 1 s: the pace at which a component waits for an absent API server.
    fn default() -> Self {
        Self::new(Duration::from_millis(50), Duration::from_secs(1))
    }
}

impl Backoff {
    /// Starts at `first` and never exceeds `cap`.
    pub const fn new(first: Duration, cap: Duration) -> Self {
        Self { first, cap, failures: 0 }
    }

    /// Counts a failure and returns how long to wait after it.
    pub fn fail(&mut self) -> Duration {
        let delay = self.first.saturating_mul(2u32.saturating_pow(self.failures)).min(self.cap);
        self.failures = self.failures.saturating_add(1);
        delay
    }

    /// Starts over, after a success.
    pub fn reset(&mut self) {
        self.failures = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn doubles_to_the_cap_and_stays_there() {
        let mut backoff = Backoff::default();
        let delays: Vec<_> = (0..100).map(|_| backoff.fail().as_millis()).collect();
        assert_eq!(delays[..6], [50, 100, 200, 400, 800, 1000]);
        assert_eq!(delays[99], 1000);
        backoff.reset();
        assert_eq!(backoff.fail().as_millis(), 50);
    }
}
