//! Keeping the service maps equal to a table of frontends.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use keelson_dataplane::{Change, Error, Frontend, FrontendKey, Frontends, Rejected, Result};
use keelson_ebpf::{Endpoint, Member, Pair, Slot};

use crate::encode::{self, Entries};
use crate::maps::Maps;
use crate::successor::successor;

/// Reads the service maps whole.
pub(crate) fn read(maps: &Maps) -> Result<HashMap<Endpoint, Entries>> {
    let mut all: HashMap<Endpoint, Entries> = HashMap::new();
    maps.frontends.for_each(|key, service| all.entry(key).or_default().service = Some(service))?;
    maps.slots.for_each(|slot, backend| all.entry(slot.frontend).or_default().slots.push((slot, backend)))?;
    maps.ranges.for_each(|range, _| all.entry(range.frontend).or_default().ranges.push(range))?;
    maps.members.for_each(|pair, it| all.entry(pair.frontend).or_default().members.push((pair.backend, it.serves)))?;
    all.values_mut().for_each(Entries::sort);
    Ok(all)
}

pub(crate) struct Table {
    maps: Arc<Maps>,
    installed: HashMap<Endpoint, Entries>,
    slots_used: usize,
    ranges_used: usize,
}

impl Table {
    pub(crate) fn adopt(maps: Arc<Maps>) -> Result<Self> {
        let installed = read(&maps)?;
        let slots_used = installed.values().map(|entries| entries.slots.len()).sum();
        let ranges_used = installed.values().map(|entries| entries.ranges.len()).sum();
        Ok(Self { maps, installed, slots_used, ranges_used })
    }

    pub(crate) fn sync(&mut self, frontends: &Frontends) -> Result<Vec<Rejected>> {
        let is_wanted = |key: &Endpoint| encode::key(key).is_some_and(|key| frontends.contains_key(&key));
        let unwanted: Vec<_> = self.installed.keys().filter(|key| !is_wanted(key)).copied().collect();
        unwanted.into_iter().try_for_each(|key| self.replace(key, Entries::default()))?;
        frontends.iter().filter_map(|(key, frontend)| self.set(key, frontend).transpose()).collect()
    }

    pub(crate) fn apply(&mut self, changes: &[Change]) -> Result<Vec<Rejected>> {
        for removal in changes.iter().filter(|change| change.frontend.is_none()) {
            self.replace(encode::endpoint(&removal.key), Entries::default())?;
        }
        changes.iter().filter_map(|change| self.set(&change.key, change.frontend.as_ref()?).transpose()).collect()
    }

    /// Looks for one entry of each main map, which is enough to notice that one was emptied.
    pub(crate) fn seems_whole(&self) -> Result<bool> {
        let Some((key, entries)) = self.installed.iter().find(|(_, entries)| !entries.slots.is_empty()) else {
            return Ok(true);
        };
        let (slot, backend) = entries.slots[0];
        Ok(self.maps.frontends.get(key)? == entries.service
            && self.maps.slots.get(&slot)? == Some(backend)
            && self.maps.members.get(&Pair { frontend: *key, backend })?.is_some())
    }

    fn set(&mut self, key: &FrontendKey, frontend: &Frontend) -> Result<Option<Rejected>> {
        let (endpoint, nothing) = (encode::endpoint(key), Entries::default());
        let old = self.installed.get(&endpoint).unwrap_or(&nothing);
        let Some(new) = successor(old, key, frontend) else { return Ok(None) };
        let rejected = |reason| Ok(Some(Rejected { key: *key, reason }));
        if let Some(map) = self.map_without_room(old, &new) {
            return rejected(format!("the BPF map `{map}` is full"));
        }
        match self.replace(endpoint, new) {
            Err(error) if is_out_of_room(&error) => rejected(error.to_string()),
            result => result.map(|()| None),
        }
    }

    /// A change briefly needs room for both states, so growth stops an eighth short of each map's size. That leaves a
    /// full node able to change and shrink what it has.
    fn map_without_room(&self, old: &Entries, new: &Entries) -> Option<&'static str> {
        let overflows =
            |used: usize, old: usize, new: usize, size: usize| new > old && used + new - old > size - size / 8;
        let Maps { frontends, slots, ranges, .. } = &*self.maps;
        if old.service.is_none() && self.installed.len() >= frontends.capacity() {
            Some(frontends.name)
        } else if overflows(self.slots_used, old.slots.len(), new.slots.len(), slots.capacity()) {
            Some(slots.name)
        } else if overflows(self.ranges_used, old.ranges.len(), new.ranges.len(), ranges.capacity()) {
            Some(ranges.name)
        } else {
            None
        }
    }

    /// Writes what the new state adds, switches to it, and removes what it leaves out. Where both have one generation,
    /// a connection meanwhile gets a backend of either.
    fn replace(&mut self, key: Endpoint, new: Entries) -> Result<()> {
        let nothing = Entries::default();
        let old = self.installed.get(&key).unwrap_or(&nothing);
        if let Err(error) = self.switch(key, old, &new) {
            let overwritten = old.slots_beyond(&new).filter(|(slot, _)| new.backend_in(slot).is_some());
            // This must not pass for a rejection, after which the last state is taken to hold.
            self.write_slots(overwritten).map_err(|error| Error::failed("undo a change", error.to_string()))?;
            self.discard(key, &new, old)?;
            return Err(error);
        }
        self.discard(key, old, &new)?;
        self.slots_used = self.slots_used + new.slots.len() - old.slots.len();
        self.ranges_used = self.ranges_used + new.ranges.len() - old.ranges.len();
        if new.service.is_some() {
            self.installed.insert(key, new);
        } else {
            self.installed.remove(&key);
        }
        Ok(())
    }

    fn switch(&self, key: Endpoint, old: &Entries, new: &Entries) -> Result<()> {
        let Some(service) = &new.service else { return self.maps.frontends.remove(&key) };
        new.ranges.iter().try_for_each(|range| self.maps.ranges.set(range, &0))?;
        for &(backend, serves) in &new.members {
            let pair = Pair { frontend: key, backend };
            let counters = match old.clients_of(&backend) {
                Some(served) if served == serves => continue,
                Some(_) => self.maps.members.get(&pair)?,
                None => None,
            };
            self.maps.members.set(&pair, &Member { serves, ..counters.unwrap_or_default() })?;
        }
        self.write_slots(new.slots_beyond(old))?;
        self.maps.frontends.set(&key, service)
    }

    fn write_slots<'a>(&self, mut slots: impl Iterator<Item = &'a (Slot, Endpoint)>) -> Result<()> {
        slots.try_for_each(|(slot, backend)| self.maps.slots.set(slot, backend))
    }

    fn discard(&self, key: Endpoint, unused: &Entries, current: &Entries) -> Result<()> {
        for &(backend, _) in unused.members.iter().filter(|(backend, _)| current.clients_of(backend).is_none()) {
            self.maps.members.remove(&Pair { frontend: key, backend })?;
        }
        for (slot, _) in unused.slots.iter().filter(|(slot, _)| current.backend_in(slot).is_none()) {
            self.maps.slots.remove(slot)?;
        }
        // They are the same in an edited list, and otherwise all of another generation.
        if unused.ranges != current.ranges {
            unused.ranges.iter().try_for_each(|range| self.maps.ranges.remove(range))?;
        }
        Ok(())
    }
}

fn is_out_of_room(error: &Error) -> bool {
    let Error::Failed { cause, .. } = error else { return false };
    let code = cause.downcast_ref::<io::Error>().and_then(io::Error::raw_os_error);
    matches!(code, Some(libc::E2BIG | libc::ENOSPC | libc::ENOMEM))
}
