//! Small conversions between the API's spelling of values and Rust's.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

/// The characters of generated names. Without vowels they cannot spell a word.
pub(crate) const NAME_ALPHABET: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";

/// The API leaves out an empty list.
pub(crate) fn non_empty<T>(items: Vec<T>) -> Option<Vec<T>> {
    (!items.is_empty()).then_some(items)
}

/// The API leaves out a count of zero.
pub(crate) fn non_zero(count: i32) -> Option<i32> {
    (count != 0).then_some(count)
}

pub(crate) fn count<T>(items: impl IntoIterator<Item = T>) -> i32 {
    items.into_iter().count().try_into().unwrap_or(i32::MAX)
}

/// A number from the API as a length, with negatives as none.
pub(crate) fn length(count: impl TryInto<usize>) -> usize {
    count.try_into().unwrap_or(0)
}

pub(crate) fn set(map: &mut Option<BTreeMap<String, String>>, name: &str, value: impl ToString) {
    map.get_or_insert_default().insert(name.into(), value.to_string());
}

/// `seconds` after `time`, or the end of time.
pub(crate) fn after(time: Timestamp, seconds: impl Into<i64>) -> Timestamp {
    let seconds = seconds.into();
    let limit = if seconds < 0 { Timestamp::MIN } else { Timestamp::MAX };
    time.checked_add(SignedDuration::from_secs(seconds)).unwrap_or(limit)
}

#[derive(Clone, Copy)]
pub(crate) enum Round {
    Up,
    Down,
}

/// A number, or a percentage of `total`. Absent is zero.
pub(crate) fn share(value: Option<&IntOrString>, total: i32, round: Round) -> i32 {
    let percent: i32 = match value {
        None => return 0,
        Some(IntOrString::Int(number)) => return *number,
        Some(IntOrString::String(text)) => text.trim_end_matches('%').parse().unwrap_or(0),
    };
    let bias = if matches!(round, Round::Up) { 99 } else { 0 };
    ((i64::from(percent) * i64::from(total) + bias) / 100).try_into().unwrap_or(i32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentages_round_as_asked_and_never_overflow() {
        for (text, total, up, down) in
            [("25%", 10, 3, 2), ("50%", 4, 2, 2), ("0%", 9, 0, 0), ("900%", i32::MAX, i32::MAX, i32::MAX)]
        {
            let value = IntOrString::String(text.into());
            assert_eq!([Round::Up, Round::Down].map(|round| share(Some(&value), total, round)), [up, down]);
        }
    }
}
