//! Follows services and their slices, and replaces the records of the one service that each event touches.

use std::collections::{BTreeMap, HashMap, HashSet};

use hickory_proto::rr::{Name, RData};
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::ResourceExt;
use kube::runtime::watcher::Event;

use crate::records::{self, Hosts, Target};
use crate::zone::Zone;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Key {
    namespace: String,
    name: String,
}

impl Key {
    fn of(object: &impl ResourceExt) -> Self {
        Self { namespace: object.namespace().unwrap_or_default(), name: object.name_any() }
    }
}

#[derive(Default)]
struct Entry {
    target: Option<Target>,
    slices: BTreeMap<String, Hosts>,
}

/// The objects that a list in progress has not named yet: those left at its end were deleted unseen.
#[derive(Default)]
struct Listing {
    unconfirmed: HashSet<Key>,
    ever_done: bool,
}

impl Listing {
    fn finish(&mut self) -> HashSet<Key> {
        self.ever_done = true;
        std::mem::take(&mut self.unconfirmed)
    }
}

#[derive(Default)]
pub(crate) struct Catalog {
    entries: HashMap<Key, Entry>,
    service_of_slice: HashMap<Key, Key>,
    services: Listing,
    slices: Listing,
}

impl Catalog {
    pub(crate) fn observe_service(&mut self, event: Event<Service>, zone: &mut Zone) {
        match event {
            Event::Init => self.services.unconfirmed = self.entries.keys().cloned().collect(),
            Event::InitApply(service) | Event::Apply(service) => {
                let key = Key::of(&service);
                self.services.unconfirmed.remove(&key);
                self.change(key, zone, |entry| entry.target = Some(service.into()));
            }
            Event::Delete(service) => self.change(Key::of(&service), zone, |entry| entry.target = None),
            Event::InitDone => {
                for key in self.services.finish() {
                    self.change(key, zone, |entry| entry.target = None);
                }
                zone.complete = self.slices.ever_done;
            }
        }
    }

    pub(crate) fn observe_slice(&mut self, event: Event<EndpointSlice>, zone: &mut Zone) {
        match event {
            Event::Init => self.slices.unconfirmed = self.service_of_slice.keys().cloned().collect(),
            Event::InitApply(slice) | Event::Apply(slice) => {
                let key = Key::of(&slice);
                self.slices.unconfirmed.remove(&key);
                self.forget_slice(&key, zone);
                let Some(name) = slice.labels().get("kubernetes.io/service-name").cloned() else { return };
                let service = Key { name, ..key.clone() };
                self.service_of_slice.insert(key.clone(), service.clone());
                self.change(service, zone, |entry| drop(entry.slices.insert(key.name, slice.into())));
            }
            Event::Delete(slice) => self.forget_slice(&Key::of(&slice), zone),
            Event::InitDone => {
                for key in self.slices.finish() {
                    self.forget_slice(&key, zone);
                }
                zone.complete = self.services.ever_done;
            }
        }
    }

    fn forget_slice(&mut self, slice: &Key, zone: &mut Zone) {
        if let Some(service) = self.service_of_slice.remove(slice) {
            self.change(service, zone, |entry| drop(entry.slices.remove(&slice.name)));
        }
    }

    fn change(&mut self, key: Key, zone: &mut Zone, edit: impl FnOnce(&mut Entry)) {
        let name = records::under(&[&key.name, &key.namespace, "svc"], &zone.domain);
        let records = |entry: &Entry| -> Vec<(Name, RData)> {
            let service = name.as_ref().zip(entry.target.as_ref());
            service.map(|(name, target)| records::of_service(name, target, entry.slices.values())).unwrap_or_default()
        };
        let mut entry = self.entries.remove(&key).unwrap_or_default();
        zone.remove(records(&entry));
        edit(&mut entry);
        zone.add(records(&entry));
        if entry.target.is_some() || !entry.slices.is_empty() {
            self.entries.insert(key, entry);
        }
    }
}
