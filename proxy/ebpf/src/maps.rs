//! The pinned maps that the proxy reads and writes.

use std::os::fd::OwnedFd;

use keelson_dataplane::Result;
use keelson_ebpf::{
    Clients, Endpoint, Flow, Member, Node, Pair, Prefix, Range, Service, Slot, Totals, Tuple, Visit, Visitor,
};

use crate::Step;
use crate::pins::Pins;
use crate::sys::{Plain, RawMap};

pub(crate) struct Maps {
    pub(crate) node: Map<u32, Node>,
    pub(crate) totals: Map<u32, Totals>,
    pub(crate) clients: Map<Prefix, Clients>,
    pub(crate) bare_links: Map<u32, u32>,
    pub(crate) frontends: Map<Endpoint, Service>,
    pub(crate) slots: Map<Slot, Endpoint>,
    pub(crate) ranges: Map<Range, u32>,
    pub(crate) members: Map<Pair, Member>,
    pub(crate) affinity: Map<Visitor, Visit>,
    pub(crate) flows: Map<Tuple, Flow>,
}

impl Maps {
    pub(crate) fn open(pins: &Pins) -> Result<Self> {
        Ok(Self {
            node: Map::open(pins, "node")?,
            totals: Map::open(pins, "totals")?,
            clients: Map::open(pins, "clients")?,
            bare_links: Map::open(pins, "bare_links")?,
            frontends: Map::open(pins, "frontends")?,
            slots: Map::open(pins, "slots")?,
            ranges: Map::open(pins, "ranges")?,
            members: Map::open(pins, "members")?,
            affinity: Map::open(pins, "affinity")?,
            flows: Map::open(pins, "flows")?,
        })
    }

    pub(crate) fn is_active(&self) -> Result<bool> {
        Ok(self.node.only()?.active != 0)
    }
}

/// A map whose errors name it.
pub(crate) struct Map<K, V> {
    pub(crate) name: &'static str,
    raw: RawMap<K, V>,
}

impl<K: Plain, V: Plain> Map<K, V> {
    fn open(pins: &Pins, name: &'static str) -> Result<Self> {
        Self::new(name, pins.open_map(name)?)
    }

    pub(crate) fn new(name: &'static str, fd: OwnedFd) -> Result<Self> {
        let raw = RawMap::new(fd).step(|| format!("open the map `{name}`"))?;
        Ok(Self { name, raw })
    }

    pub(crate) fn capacity(&self) -> usize {
        self.raw.capacity()
    }

    pub(crate) fn get(&self, key: &K) -> Result<Option<V>> {
        self.raw.get(key).step(|| format!("read the map `{}`", self.name))
    }

    pub(crate) fn set(&self, key: &K, value: &V) -> Result<()> {
        self.raw.set(key, value).step(|| format!("update the map `{}`", self.name))
    }

    pub(crate) fn remove(&self, key: &K) -> Result<()> {
        self.raw.remove(key).step(|| format!("delete from the map `{}`", self.name))
    }

    pub(crate) fn for_each(&self, mut visit: impl FnMut(K, V)) -> Result<()> {
        self.raw.for_each(&mut visit).step(|| format!("list the map `{}`", self.name))
    }

    pub(crate) fn all(&self) -> Result<Vec<(K, V)>> {
        let mut entries = Vec::new();
        self.for_each(|key, value| entries.push((key, value)))?;
        Ok(entries)
    }

    pub(crate) fn retain(&self, mut keep: impl FnMut(&K, &V) -> bool) -> Result<()> {
        self.all()?.iter().filter(|(key, value)| !keep(key, value)).try_for_each(|(key, _)| self.remove(key))
    }
}

impl<V: Plain> Map<u32, V> {
    /// The value of an array of one.
    pub(crate) fn only(&self) -> Result<V> {
        Ok(self.get(&0)?.unwrap_or_default())
    }
}
