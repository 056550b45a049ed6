//! Sets of completion indexes, spelled as `1,3-5`.

use std::fmt;
use std::ops::Range;

/// Sorted ranges that neither overlap nor touch.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Indexes(Vec<Range<i32>>);

impl Indexes {
    /// Skips what is malformed or not below `limit`, which can shrink while a Job runs.
    pub(super) fn parse(text: Option<&str>, limit: i32) -> Self {
        let mut indexes = Self::default();
        for part in text.unwrap_or_default().split(',') {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            if let (Ok(first), Ok(last)) = (first.parse(), last.parse::<i32>()) {
                indexes.add(first..last.saturating_add(1).min(limit));
            }
        }
        indexes
    }

    pub(super) fn insert(&mut self, index: i32) {
        self.add(index..index.saturating_add(1));
    }

    fn add(&mut self, new: Range<i32>) {
        if !new.is_empty() {
            let touched =
                self.0.partition_point(|it| it.end < new.start)..self.0.partition_point(|it| it.start <= new.end);
            let at = touched.start;
            let merged = self.0.drain(touched).fold(new, |all, it| all.start.min(it.start)..all.end.max(it.end));
            self.0.insert(at, merged);
        }
    }

    pub(super) fn contains(&self, index: i32) -> bool {
        self.0.get(self.0.partition_point(|range| range.end <= index)).is_some_and(|range| range.contains(&index))
    }

    pub(super) fn len(&self) -> i32 {
        self.0.iter().map(|range| range.end - range.start).sum()
    }

    /// How many indexes both sets hold.
    pub(super) fn shared_with(&self, other: &Self) -> i32 {
        let mut union = self.clone();
        other.0.iter().for_each(|range| union.add(range.clone()));
        other.len() - (union.len() - self.len())
    }

    /// The indexes below `limit` that the set lacks, in order.
    pub(super) fn gaps(&self, limit: i32) -> impl Iterator<Item = i32> {
        let starts = [0].into_iter().chain(self.0.iter().map(|range| range.end));
        starts.zip(self.0.iter().map(|range| range.start).chain([limit])).flat_map(|(start, end)| start..end)
    }
}

impl fmt::Display for Indexes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, Range { start, end }) in self.0.iter().enumerate() {
            write!(f, "{}{start}", if position == 0 { "" } else { "," })?;
            match end - start {
                1 => {}
                2 => write!(f, ",{}", end - 1)?,
                _ => write!(f, "-{}", end - 1)?,
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn text_is_read_leniently_and_written_in_upstreams_form() {
        for (text, expected) in
            [("", ""), ("0-1", "0,1"), ("2,0,1,7", "0-2,7"), ("x,5-3,-1,4", "4"), ("8-2147483647,12", "8,9")]
        {
            assert_eq!(Indexes::parse(Some(text), 10).to_string(), expected);
        }
    }

    #[test]
    fn behaves_as_a_set_of_numbers() {
        let mut rng = fastrand::Rng::with_seed(3);
        let mut random = || {
            let mut indexes = Indexes::default();
            let numbers: Vec<_> = (0..rng.usize(..30)).map(|_| rng.i32(0..20)).collect();
            numbers.iter().for_each(|number| indexes.insert(*number));
            (indexes, BTreeSet::from_iter(numbers))
        };
        for _ in 0..500 {
            let ((indexes, model), (other, other_model)) = (random(), random());
            assert!((0..20).all(|number| indexes.contains(number) == model.contains(&number)));
            assert!(indexes.gaps(20).eq((0..20).filter(|number| !model.contains(number))));
            assert_eq!(indexes.shared_with(&other) as usize, model.intersection(&other_model).count());
            assert_eq!(Indexes::parse(Some(&indexes.to_string()), 20), indexes);
        }
    }
}
