//! Hostile input for tests.
//!
//! A test gives [`fuzz`] some good samples and a check. Samples are `mutate`d and checked, and a mutant that is accepted
//! may become a sample itself, so that changes pile up behind the parser's first refusals. An ordinary run tries the same
//! few thousand inputs each time; `cargo xtask fuzz` sets a seed and a length. [`assert_linear`] is for input that is
//! merely large.

mod cost;
mod mutate;

use std::fmt::Debug;
use std::time::Duration;

use fastrand::Rng;

pub use self::cost::assert_linear;
use self::cost::processor_time;
pub use self::mutate::Mutate;

const USUAL_INPUTS: u64 = 2000;
const MOST_MUTANTS_KEPT: usize = 256;
/// Inputs are small, so only a loop that they have sent astray takes this long.
const LONGEST_CHECK: Duration = Duration::from_secs(2);

/// `check` returns whether the input was accepted, and panics if something is wrong. Name the test `fuzz_…`.
pub fn fuzz<T: Mutate>(samples: &[T], mut check: impl FnMut(&T) -> bool) {
    let setting = |name| std::env::var(name).ok().and_then(|value| value.parse().ok());
    let (seed, seconds) = (setting("KEELSON_FUZZ_SEED").unwrap_or(0), setting("KEELSON_FUZZ_SECONDS").unwrap_or(0));
    let (mut random, mut mutants) = (Rng::with_seed(seed), Vec::new());
    let (mut tried, mut accepted, end) = (0, 0, processor_time() + Duration::from_secs(seconds));
    while tried < USUAL_INPUTS || processor_time() < end {
        let parents = if mutants.is_empty() || random.bool() { samples } else { &mutants };
        let mut input = parents[random.usize(..parents.len())].clone();
        for _ in 0..random.usize(1..4) {
            input.mutate(&samples[random.usize(..samples.len())], &mut random);
        }
        tried += 1;
        if Suspect(&input).passes(&mut check) {
            accepted += 1;
            mutants.push(input);
            if mutants.len() > MOST_MUTANTS_KEPT {
                mutants.swap_remove(random.usize(..mutants.len()));
            }
        }
    }
    assert!(0 < accepted && accepted < tried, "{accepted} of {tried} inputs were accepted, so the samples test little");
    println!("{}: {tried} inputs, {accepted} accepted", std::thread::current().name().unwrap_or_default());
}

/// Prints the input that a check panics on.
struct Suspect<'a, T: Debug>(&'a T);

impl<T: Debug> Suspect<'_, T> {
    fn passes(self, check: impl FnOnce(&T) -> bool) -> bool {
        let began = processor_time();
        let accepted = check(self.0);
        assert!(processor_time() - began < LONGEST_CHECK, "one input took more than {LONGEST_CHECK:?}");
        accepted
    }
}

impl<T: Debug> Drop for Suspect<'_, T> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("The input was: {:?}", self.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[should_panic = "overflow"]
    fn a_planted_fault_is_found() {
        fuzz(&["12".to_owned()], |text| {
            text.parse::<i64>().map(|number| number.checked_add(1).expect("overflow")).is_ok()
        });
    }
}
