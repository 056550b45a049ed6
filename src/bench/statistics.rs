//! Quantiles, and how sure a ratio of medians is.

const RESAMPLES: usize = 1000;
/// With fewer samples than this, their spread says nothing.
const FEWEST_SAMPLES: usize = 3;

/// Interpolates between neighbours. NaN if there are no samples.
pub(super) fn quantile(samples: &[f64], share: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_unstable_by(f64::total_cmp);
    let position = share * sorted.len().saturating_sub(1) as f64;
    match (sorted.get(position.floor() as usize), sorted.get(position.ceil() as usize)) {
        (Some(below), Some(above)) => below + (above - below) * position.fract(),
        _ => f64::NAN,
    }
}

pub(super) fn median(samples: &[f64]) -> f64 {
    quantile(samples, 0.5)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Ratio {
    pub(super) value: f64,
    /// The 95% confidence interval, if there are enough samples for one.
    pub(super) interval: Option<(f64, f64)>,
}

impl Ratio {
    /// The median of `new` over that of `base`, each given round by round.
    ///
    /// The interval comes from a bootstrap that draws rounds and then samples within them, so that it includes the
    /// difference between rounds. It is seeded: the same results always give the same verdict.
    pub(super) fn of(new: &[Vec<f64>], base: &[Vec<f64>]) -> Self {
        let (all_new, all_base) = (new.concat(), base.concat());
        let mut random = fastrand::Rng::with_seed(0);
        let interval = (all_new.len().min(all_base.len()) >= FEWEST_SAMPLES).then(|| {
            let ratios =
                Vec::from_iter((0..RESAMPLES).map(|_| divide(redraw(new, &mut random), redraw(base, &mut random))));
            (quantile(&ratios, 0.025), quantile(&ratios, 0.975))
        });
        Self { value: divide(median(&all_new), median(&all_base)), interval }
    }
}

/// Two counts of failures that are both zero are equal, and the result stays finite so that it can be interpolated.
fn divide(new: f64, base: f64) -> f64 {
    if new == base { 1.0 } else { (new / base).min(f64::MAX) }
}

fn redraw(rounds: &[Vec<f64>], random: &mut fastrand::Rng) -> f64 {
    let mut drawn = Vec::new();
    for _ in rounds {
        let round = &rounds[random.usize(..rounds.len())];
        drawn.extend(round.iter().map(|_| round[random.usize(..round.len())]));
    }
    median(&drawn)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_interpolate() {
        assert_eq!(
            [0.0, 0.5, 0.75, 1.0].map(|share| quantile(&[40.0, 10.0, 30.0, 20.0], share)),
            [10.0, 25.0, 32.5, 40.0]
        );
        assert!(median(&[]).is_nan());
    }

    #[test]
    fn the_interval_nearly_always_covers_the_true_ratio() {
        let mut random = fastrand::Rng::with_seed(7);
        let mut noisy =
            |scale: f64| Vec::from_iter((0..3).map(|_| Vec::from_iter((0..6).map(|_| scale * (1.0 + random.f64())))));
        let covers = |ratio: Ratio| ratio.interval.is_some_and(|(low, high)| (low..high).contains(&0.5));
        assert!((0..20).filter(|_| covers(Ratio::of(&noisy(1.0), &noisy(2.0)))).count() >= 18);
    }

    #[test]
    fn rounds_that_disagree_widen_the_interval_and_two_samples_give_none() {
        let (low, high) = Ratio::of(&[vec![1.0; 50], vec![2.0; 50]], &[vec![1.0; 50]]).interval.unwrap();
        assert_eq!((low, high), (1.0, 2.0));
        assert_eq!(Ratio::of(&[vec![0.0, 0.0]], &[vec![0.0, 0.0]]), Ratio { value: 1.0, interval: None });
    }
}
