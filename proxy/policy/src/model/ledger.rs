//! The grants that the filter should hold. Several policies and pods may each be a reason for the same one.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use keelson_dataplane_ebpf::filter::{Grant, RuleId, Table};

type Key = (RuleId, Grant);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Booking {
    Add,
    Withdraw,
}

#[derive(Default)]
pub(super) struct Ledger {
    reasons: HashMap<Key, u32>,
    /// For each that was booked since the last change was taken, whether it was held then.
    touched: HashMap<Key, bool>,
}

impl Ledger {
    pub(super) fn book(&mut self, booking: Booking, grants: Vec<Key>) {
        for grant in grants {
            let entry = self.reasons.entry(grant);
            self.touched.entry(grant).or_insert(matches!(entry, Entry::Occupied(_)));
            match (booking, entry) {
                (Booking::Add, entry) => *entry.or_default() += 1,
                (Booking::Withdraw, Entry::Occupied(last)) if *last.get() == 1 => _ = last.remove(),
                (Booking::Withdraw, entry) => _ = entry.and_modify(|reasons| *reasons -= 1),
            }
        }
    }

    pub(super) fn take_change(&mut self) -> Table {
        let mut change = Table::default();
        for (grant, was_held) in std::mem::take(&mut self.touched) {
            match (was_held, self.reasons.contains_key(&grant)) {
                (false, true) => change.granted.push(grant),
                (true, false) => change.revoked.push(grant),
                _ => {}
            }
        }
        change
    }

    pub(super) fn all(&self) -> Vec<Key> {
        self.reasons.keys().copied().collect()
    }
}
