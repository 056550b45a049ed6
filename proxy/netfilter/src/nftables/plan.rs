//! What a change means for the table, given what the table holds.

use std::collections::BTreeMap;
use std::net::IpAddr;

use keelson_dataplane::{Frontend, FrontendKey, Protocol};

use super::chains::Shared;
use super::elements::{BYPASS_SLOT, Element, elements_of};
use super::shape::Shape;

/// Counts the frontends that need each shared thing.
struct Users<T> {
    counts: BTreeMap<T, u32>,
    /// Whether each thing touched since the last `settle` existed then.
    touched: BTreeMap<T, bool>,
}

impl<T> Default for Users<T> {
    fn default() -> Self {
        Self { counts: BTreeMap::new(), touched: BTreeMap::new() }
    }
}

impl<T: Copy + Ord> Users<T> {
    fn count(&mut self, thing: T, by: i32) {
        let count = self.counts.entry(thing).or_default();
        self.touched.entry(thing).or_insert(*count > 0);
        *count = count.saturating_add_signed(by);
    }

    /// What came into use and what went out of use.
    fn settle(&mut self) -> (Vec<T>, Vec<T>) {
        let (mut came, mut went) = (Vec::new(), Vec::new());
        for (thing, existed) in std::mem::take(&mut self.touched) {
            if self.counts.get(&thing) == Some(&0) {
                self.counts.remove(&thing);
                went.extend(existed.then_some(thing));
            } else if !existed {
                came.push(thing);
            }
        }
        (came, went)
    }
}

pub(crate) struct Entry {
    pub(crate) frontend: Frontend,
    /// The same with other targets, where something behind the table picks among the real backends.
    pub(crate) stand_in: Option<Box<Frontend>>,
}

impl Entry {
    pub(super) fn direct(frontend: Frontend) -> Self {
        Self { frontend, stand_in: None }
    }

    fn dispatched(&self) -> &Frontend {
        self.stand_in.as_deref().unwrap_or(&self.frontend)
    }
}

#[derive(Debug, Default)]
pub(super) struct Plan {
    pub(super) add_chains: Vec<Shared>,
    pub(super) delete: Vec<Element>,
    pub(super) add: Vec<Element>,
    pub(super) delete_chains: Vec<Shared>,
}

#[derive(Default)]
pub(super) struct Installed {
    entries: BTreeMap<FrontendKey, Entry>,
    chains: Users<Shared>,
    hairpins: Users<IpAddr>,
}

impl Installed {
    /// The frontend at `key`, if it has affinity.
    pub(super) fn sticky(&self, key: &FrontendKey) -> Option<&Frontend> {
        self.entries.get(key).map(|entry| &entry.frontend).filter(|frontend| frontend.affinity_seconds.is_some())
    }

    /// Records the changes as made.
    pub(super) fn plan(&mut self, changes: impl IntoIterator<Item = (FrontendKey, Option<Entry>)>) -> Plan {
        let mut plan = Plan::default();
        for (key, entry) in changes {
            let old = self.entries.remove(&key).map_or_else(Vec::new, |old| self.count(key, &old, -1));
            let new = entry.as_ref().map_or_else(Vec::new, |new| self.count(key, new, 1));
            plan.delete.extend(old.iter().filter(|element| new.binary_search(element).is_err()).cloned());
            plan.add.extend(new.into_iter().filter(|element| old.binary_search(element).is_err()));
            self.entries.extend(entry.map(|entry| (key, entry)));
        }
        let (came, went) = self.hairpins.settle();
        plan.add.extend(came.into_iter().map(Element::Hairpin));
        plan.delete.extend(went.into_iter().map(Element::Hairpin));
        (plan.add_chains, plan.delete_chains) = self.chains.settle();
        plan
    }

    fn count(&mut self, key: FrontendKey, entry: &Entry, by: i32) -> Vec<Element> {
        let frontend = entry.dispatched();
        self.chains.count(Shared::Shape(Shape::of(frontend)), by);
        if let Some(seconds) = frontend.affinity_seconds {
            self.chains.count(Shared::Remember(seconds), by);
        }
        entry.frontend.backends().for_each(|backend| self.hairpins.count(backend.ip, by));
        let mut elements = elements_of(key, frontend);
        if let ([backend, ..], Some(_), Protocol::Udp) =
            (entry.frontend.internal.backends(), &entry.stand_in, key.protocol)
        {
            elements.push(Element::Backend { key, slot: BYPASS_SLOT, backend: *backend });
            elements.sort_unstable();
        }
        elements
    }

    /// A few elements that are gone if somebody flushed a set.
    pub(super) fn witnesses(&self) -> Vec<Element> {
        let served = self.entries.iter().find(|(_, entry)| entry.frontend.backends().next().is_some());
        let first = served.or(self.entries.first_key_value());
        let mut elements = first.map_or_else(Vec::new, |(key, entry)| elements_of(*key, entry.dispatched()));
        elements.extend(self.hairpins.counts.keys().next().copied().map(Element::Hairpin));
        elements.dedup_by_key(|element| element.set());
        elements
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use keelson_dataplane::{Family, Frontends, diff};

    use super::*;
    use crate::samples;

    #[test]
    fn any_run_of_changes_leaves_what_a_fresh_start_would() {
        let mut rng = fastrand::Rng::with_seed(2);
        let pool = samples::frontends(&mut rng, Family::V4, 12);
        let (mut installed, mut elements, mut chains) = (Installed::default(), BTreeSet::new(), BTreeSet::new());
        let mut table = Frontends::new();
        for _ in 0..100 {
            let pick = |key: &FrontendKey| Some((*key, pool.values().nth(rng.usize(..16))?.clone()));
            let wanted: Frontends = pool.keys().filter_map(pick).collect();
            let plan =
                installed.plan(diff(&table, &wanted).into_iter().map(|it| (it.key, it.frontend.map(Entry::direct))));
            table = wanted.clone();
            assert!(plan.add_chains.into_iter().all(|chain| chains.insert(chain)));
            assert!(plan.delete.iter().all(|element| elements.remove(element)));
            assert!(plan.add.into_iter().all(|element| elements.insert(element)));
            assert!(plan.delete_chains.iter().all(|chain| chains.remove(chain)));

            let fresh = Installed::default()
                .plan(wanted.into_iter().map(|(key, frontend)| (key, Some(Entry::direct(frontend)))));
            assert_eq!(elements, BTreeSet::from_iter(fresh.add));
            assert_eq!(chains, BTreeSet::from_iter(fresh.add_chains));
        }
    }
}
