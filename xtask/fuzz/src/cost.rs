//! How work grows with its input.

use std::hint::black_box;
use std::time::Duration;

use nix::time::ClockId;

/// Ten times the input should cost ten times as much, and would cost a hundred if the work were quadratic.
const MOST_GROWTH: u32 = 25;
/// A cold cache or a busy neighbour only ever adds time, so one good try is proof enough.
const TRIES: usize = 5;

/// This thread's own, which does not pass while others have the processor.
pub(crate) fn processor_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).unwrap_or_default()
}

/// Compares `work` on inputs of the `usual` size and of ten times that. Making them is not counted.
#[track_caller]
pub fn assert_linear<T, R>(what: &str, usual: usize, input: impl Fn(usize) -> T, work: impl Fn(&T) -> R) {
    let inputs = [input(usual), input(usual * 10)];
    let cost = |input| {
        let began = processor_time();
        black_box(work(black_box(input)));
        processor_time() - began
    };
    // The first call pays for whatever is set up once.
    cost(&inputs[0]);
    let mut costs = [Duration::ZERO; 2];
    let is_linear = (0..TRIES).any(|_| {
        costs = [cost(&inputs[0]), cost(&inputs[1])];
        costs[1] <= costs[0] * MOST_GROWTH
    });
    assert!(is_linear, "{what}: {:?} for {usual}, but {:?} for ten times that", costs[0], costs[1]);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[should_panic = "for ten times that"]
    fn quadratic_work_is_noticed() {
        assert_linear("pairs", 100, |size| size, |&size| (0..size * size).map(black_box).max());
    }
}
