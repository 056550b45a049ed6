//! The cluster's records, by name.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;

use hickory_proto::rr::rdata::TXT;
use hickory_proto::rr::{Name, RData};

use crate::records::under;

const SPECIFICATION: &str = "1.1.0";

pub(crate) struct Zone {
    pub(crate) domain: Name,
    /// False until every service has been listed: "no such name" would be cached, so it must be true.
    pub(crate) complete: bool,
    /// Each datum is counted, since two slices or two services may state the same one.
    names: BTreeMap<Name, HashMap<RData, u32>>,
}

pub(crate) enum Lookup {
    /// The name exists. It has no data if it is only a step on the way to longer names.
    Found(Vec<RData>),
    Absent,
    Foreign,
}

impl Zone {
    pub(crate) fn new(domain: Name) -> Self {
        let version = under(&["dns-version"], &domain)
            .zip(TXT::try_new([SPECIFICATION.as_bytes()].into_iter()).ok().map(RData::TXT));
        let mut zone = Self { domain, complete: false, names: BTreeMap::new() };
        zone.add(version.into_iter().collect());
        zone
    }

    pub(crate) fn add(&mut self, records: Vec<(Name, RData)>) {
        for (name, data) in records {
            *self.names.entry(name).or_default().entry(data).or_default() += 1;
        }
    }

    pub(crate) fn remove(&mut self, records: Vec<(Name, RData)>) {
        for (name, data) in records {
            let Entry::Occupied(mut entry) = self.names.entry(name) else { continue };
            match entry.get_mut().get_mut(&data) {
                Some(count @ 2..) => *count -= 1,
                _ => drop(entry.get_mut().remove(&data)),
            }
            if entry.get().is_empty() {
                entry.remove();
            }
        }
    }

    pub(crate) fn look_up(&self, name: &Name) -> Lookup {
        // In DNS order a name is followed at once by the names below it.
        match self.names.range(name..).next() {
            Some((next, data)) if next == name => Lookup::Found(data.keys().cloned().collect()),
            _ if !self.domain.zone_of(name) => Lookup::Foreign,
            Some((next, _)) if name.zone_of(next) => Lookup::Found(Vec::new()),
            _ => self.pod_address(name).map_or(Lookup::Absent, |address| Lookup::Found(vec![address.into()])),
        }
    }

    /// `10-1-2-3.NAMESPACE.pod.DOMAIN` spells its own address.
    fn pod_address(&self, name: &Name) -> Option<IpAddr> {
        let own_labels = name.iter().count().checked_sub(self.domain.iter().count())?;
        let labels: Vec<_> = name.iter().take(own_labels).collect();
        let [address, _namespace, kind] = labels[..] else { return None };
        let address = str::from_utf8(address).ok().filter(|_| kind.eq_ignore_ascii_case(b"pod"))?;
        address.replace('-', ".").parse().or_else(|_| address.replace('-', ":").parse()).ok()
    }
}
