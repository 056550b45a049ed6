//! The arithmetic of a rollout: how many replicas each set should have next.

use std::cmp::Reverse;

use k8s_openapi::api::apps::v1::DeploymentSpec;

use crate::values::{Round, share};

/// The bounds that a Deployment's strategy sets.
#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    pub replicas: i32,
    pub recreate: bool,
    surge: i32,
    unavailable: i32,
}

impl Limits {
    pub(super) fn of(spec: &DeploymentSpec) -> Self {
        let replicas = spec.replicas.unwrap_or(1);
        let strategy = spec.strategy.clone().unwrap_or_default();
        let recreate = strategy.type_.as_deref() == Some("Recreate");
        if recreate || replicas == 0 {
            return Self { replicas, recreate, surge: 0, unavailable: 0 };
        }
        let rolling = strategy.rolling_update.unwrap_or_default();
        let surge = share(rolling.max_surge.as_ref(), replicas, Round::Up);
        let unavailable = share(rolling.max_unavailable.as_ref(), replicas, Round::Down);
        // Rounding can make both zero, which would allow no move at all.
        Self { replicas, recreate, surge, unavailable: unavailable.max((surge == 0).into()).min(replicas) }
    }

    /// The most pods that may exist.
    pub(super) fn most(self) -> i32 {
        self.replicas.saturating_add(self.surge)
    }

    /// The fewest pods that must stay available.
    pub(super) fn fewest(self) -> i32 {
        self.replicas - self.unavailable
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Size {
    pub replicas: i32,
    pub available: i32,
    /// The Deployment's replica count, and its [`Limits::most`], when this size was chosen.
    pub chosen_for: Option<i32>,
    pub out_of: Option<i32>,
}

/// The sizes of a Deployment's sets. Giving `new` a value asks for that set to be created.
#[derive(Debug)]
pub(super) struct Sizes {
    pub new: Option<Size>,
    /// Oldest first.
    pub old: Vec<Size>,
}

impl Sizes {
    fn total(&self, part: fn(&Size) -> i32) -> i32 {
        self.old.iter().chain(&self.new).map(part).fold(0, i32::saturating_add)
    }

    pub(super) fn were_chosen_for_another_count(&self, limits: Limits) -> bool {
        let mut in_use = self.old.iter().chain(&self.new).filter(|size| size.replicas > 0);
        in_use.any(|size| size.chosen_for.is_some_and(|count| count != limits.replicas))
    }

    /// One move of a rolling update: grow the new set if there is room, or else make room.
    pub(super) fn roll(&mut self, limits: Limits) {
        let (total, available) = (self.total(|size| size.replicas), self.total(|size| size.available));
        let is_first_move = self.new.is_none();
        let new = self.new.get_or_insert_default();
        let grown = new.replicas.saturating_add((limits.most() - total).max(0)).min(limits.replicas);
        if std::mem::replace(&mut new.replicas, grown) != grown || is_first_move {
            return;
        }
        // Old pods that are unavailable go first, but only as far as the new ones have proved themselves.
        let mut unproven = (total - limits.fewest()).saturating_sub(new.replicas - new.available);
        let mut spare = available - limits.fewest();
        for size in &mut self.old {
            let cut = unproven.min(size.replicas - size.available).max(0);
            (size.replicas, unproven) = (size.replicas - cut, unproven - cut);
        }
        for size in &mut self.old {
            let cut = spare.min(size.replicas).max(0);
            (size.replicas, spare) = (size.replicas - cut, spare - cut);
        }
    }

    /// One move of a recreation: no new pod starts while an old one remains.
    pub(super) fn recreate(&mut self, limits: Limits, old_pods_remain: bool) {
        self.old.iter_mut().for_each(|size| size.replicas = 0);
        if !old_pods_remain {
            self.new.get_or_insert_default().replicas = limits.replicas;
        }
    }

    /// Follows a change of the replica count without advancing the rollout.
    pub(super) fn rescale(&mut self, limits: Limits) {
        let total = self.total(|size| size.replicas);
        let is_done = self.new.is_some_and(|new| {
            [new.replicas, new.available] == [limits.replicas; 2] && new.chosen_for == Some(limits.replicas)
        });
        if is_done {
            return self.old.iter_mut().for_each(|size| size.replicas = 0);
        }
        let mut sets: Vec<_> = self.old.iter_mut().chain(&mut self.new).collect();
        if total > 0 {
            sets.retain(|size| size.replicas > 0);
        }
        match sets.as_mut_slice() {
            [.., latest] if total == 0 => latest.replicas = limits.replicas,
            [only] => only.replicas = limits.replicas,
            _ if limits.recreate => {}
            several => spread(several, total, limits.most()),
        }
    }
}

/// Brings `sets` (oldest first) from `total` replicas to `goal`, each in proportion to its size.
fn spread(sets: &mut [&mut Size], total: i32, goal: i32) {
    let mut left = goal - total;
    let growing = left > 0;
    // Among equals, newer sets gain first and older ones lose first.
    if growing {
        sets.reverse();
    }
    sets.sort_by_key(|size| Reverse(size.replicas));
    for size in sets.iter_mut() {
        let before = size.out_of.filter(|most| *most > 0).unwrap_or(total);
        let fair = (f64::from(size.replicas) * f64::from(goal) / f64::from(before)).round() as i32 - size.replicas;
        let change = if growing { fair.clamp(0, left) } else { fair.clamp(left, 0) };
        (size.replicas, left) = (size.replicas + change, left - change);
    }
    if let Some(largest) = sets.first_mut() {
        largest.replicas = (largest.replicas + left).max(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Replicas and available pods of each set, the new one last.
    type Sets = &'static [(i32, i32)];

    fn sizes(sets: &[(i32, i32)]) -> Sizes {
        let mut old: Vec<_> =
            sets.iter().map(|&(replicas, available)| Size { replicas, available, ..Size::default() }).collect();
        Sizes { new: old.pop(), old }
    }

    fn replicas(sizes: &Sizes) -> Vec<i32> {
        sizes.old.iter().chain(&sizes.new).map(|size| size.replicas).collect()
    }

    #[test]
    fn a_rolling_update_makes_the_next_safe_move() {
        let limits = Limits { replicas: 10, recreate: false, surge: 3, unavailable: 2 };
        let cases: [(&str, Sets, &[i32]); 6] = [
            ("surges first", &[(10, 10), (0, 0)], &[10, 3]),
            ("then uses the unavailable allowance", &[(10, 10), (3, 0)], &[8, 3]),
            ("waits for new pods", &[(8, 8), (5, 0)], &[8, 5]),
            ("drops broken pods before working ones", &[(8, 8), (5, 0), (0, 0)], &[8, 0, 0]),
            ("keeps broken pods while the new ones are no better", &[(8, 0), (5, 0)], &[8, 5]),
            ("shrinks a new set that is too large", &[(12, 12)], &[10]),
        ];
        for (behaviour, sets, expected) in cases {
            let mut sizes = sizes(sets);
            sizes.roll(limits);
            assert_eq!(replicas(&sizes), expected, "{behaviour}");
        }
    }

    #[test]
    fn scaling_in_mid_rollout_keeps_the_proportions() {
        let cases: [(i32, Sets, &[i32]); 4] = [
            (15, &[(8, 8), (5, 0)], &[11, 7]),
            (4, &[(8, 8), (5, 0)], &[4, 3]),
            (6, &[(10, 10), (0, 0)], &[6, 0]),
            (6, &[(0, 0), (0, 0)], &[0, 6]),
        ];
        for (count, sets, expected) in cases {
            let mut sizes = sizes(sets);
            sizes.rescale(Limits { replicas: count, recreate: false, surge: 3, unavailable: 2 });
            assert_eq!(replicas(&sizes), expected);
        }
    }

    #[test]
    fn any_rolling_update_ends_and_stays_within_its_limits() {
        let mut rng = fastrand::Rng::with_seed(2);
        for _ in 0..500 {
            let (count, surge) = (rng.i32(1..20), rng.i32(0..4));
            let unavailable = rng.i32(i32::from(surge == 0)..=count);
            let limits = Limits { replicas: count, recreate: false, surge, unavailable };
            let mut sizes = sizes(&[(count, count), (0, 0)]);
            for _ in 0..400 {
                sizes.roll(limits);
                for size in sizes.old.iter_mut().chain(&mut sizes.new) {
                    size.available = (size.available + rng.i32(0..2)).min(size.replicas);
                }
                assert!(sizes.total(|size| size.replicas) <= limits.most(), "{limits:?} {sizes:?}");
                assert!(sizes.total(|size| size.available) >= limits.fewest(), "{limits:?} {sizes:?}");
            }
            assert_eq!(replicas(&sizes), [0, count]);
        }
    }
}
