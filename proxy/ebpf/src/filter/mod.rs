//! The packet filter that enforces NetworkPolicy. It knows addresses and numbered rules, and nothing of Kubernetes.
//!
//! A [`Table`] becomes map entries in `entries`. `program` loads and attaches what reads them, with the help of `btf`.

mod btf;
mod entries;
mod program;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fs::File;
use std::path::Path;

use ipnet::IpNet;
use keelson_dataplane::{Error, FrontendKey, Protocol, Result};
pub use keelson_ebpf::policy::MOST_RULES;
use keelson_ebpf::{Prefix, policy as layout};

use self::program::Folder;
use crate::maps::Map;

/// Names a rule. It must come from the rule's content, so that old peers never meet new ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RuleId(pub u64);

/// For each direction, the rules of which one must allow a connection, or `None` if all may pass. Only the first
/// [`MOST_RULES`] count.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Access {
    pub ingress: Option<Vec<RuleId>>,
    pub egress: Option<Vec<RuleId>>,
}

impl Access {
    pub const CLOSED: Self = Self { ingress: Some(Vec::new()), egress: Some(Vec::new()) };
}

/// A rule allows a connection if it has a peer and a port for it, or else its endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Grant {
    Peer(IpNet),
    /// Of any protocol, also one without ports.
    AnyPort,
    Ports {
        protocol: Protocol,
        first: u16,
        last: u16,
    },
    /// A port, but only on this destination.
    PortAt(FrontendKey),
    Endpoint(FrontendKey),
}

/// All that the filter is to hold, or a change to that.
#[derive(Clone, Debug, Default)]
pub struct Table {
    /// Every address that is filtered, where the longest prefix counts. `None` if they stay as they are.
    pub subjects: Option<BTreeMap<IpNet, Access>>,
    pub granted: Vec<(RuleId, Grant)>,
    pub revoked: Vec<(RuleId, Grant)>,
}

impl Table {
    pub fn is_empty(&self) -> bool {
        self.subjects.is_none() && self.granted.is_empty() && self.revoked.is_empty()
    }
}

/// The sizes that the maps are made with. Maps that exist keep their sizes.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub grants: u32,
    /// Each takes about 120 bytes from the start.
    pub connections: u32,
}

impl Default for Capacity {
    fn default() -> Self {
        Self { grants: 1 << 20, connections: 1 << 17 }
    }
}

/// What it puts in the kernel stays at work when it is dropped, until some later one calls [`Filter::remove`].
pub struct Filter {
    folder: Folder,
    capacity: Capacity,
    maps: Option<Maps>,
}

/// A lock on the filter's folder. While it lasts the kubelet starts no container, and it ends with its process.
pub struct Hold {
    _lock: File,
}

impl Default for Filter {
    /// The kubelet knows this folder too.
    fn default() -> Self {
        Self::new(Path::new("/sys/fs/bpf/keelson-policy"), Capacity::default())
    }
}

impl Filter {
    /// `pin_path` is a folder of the filter's own, directly within a mounted BPF file system.
    pub fn new(pin_path: &Path, capacity: Capacity) -> Self {
        Self { folder: Folder::new(pin_path), capacity, maps: None }
    }

    /// Says what this machine lacks, without loading anything.
    pub fn probe(&self) -> Result<()> {
        self.folder.probe()
    }

    /// Tells the kubelet that there are policies which are not in force yet. [`Self::remove`] clears what this makes.
    pub fn hold_containers(&self) -> Result<Hold> {
        self.folder.lock().map(|_lock| Hold { _lock })
    }

    /// Adopts or repairs what the kernel holds, and makes it `table`. Returns what [`Self::apply`] does.
    pub fn sync(&mut self, table: &Table) -> Result<BTreeSet<RuleId>> {
        self.maps = None;
        self.probe()?;
        let program = self.folder.load(self.capacity)?;
        let mut maps = Maps::open(&self.folder)?;
        let mut stale = HashSet::<_>::from_iter(maps.grants.all()?.into_iter().map(|(grant, _)| grant));
        let mut missing = HashSet::<_>::from_iter(entries::grants(&table.granted));
        missing.retain(|grant| !stale.remove(grant));
        let refused = maps.write(table.subjects.as_ref(), missing, &stale)?;
        if let Some(program) = program {
            self.folder.attach(&program)?;
        }
        self.maps = Some(maps);
        Ok(refused)
    }

    /// Returns the rules that allow less than they should for want of room. Each call offers their entries again.
    pub fn apply(&mut self, change: &Table) -> Result<BTreeSet<RuleId>> {
        let maps = self.maps.as_mut().ok_or_else(|| Error::failed("change the policies", "there has been no sync"))?;
        let (granted, revoked) = (entries::grants(&change.granted), entries::grants(&change.revoked));
        maps.write(change.subjects.as_ref(), granted.collect(), &revoked.collect()).inspect_err(|_| self.maps = None)
    }

    /// False until a sync, after a failure, and once somebody has removed a pin.
    pub fn is_intact(&self) -> bool {
        self.maps.is_some() && self.folder.is_whole()
    }

    /// Takes the filter out of the kernel, whichever process or release put it there.
    pub fn remove(&mut self) -> Result<()> {
        self.maps = None;
        self.folder.remove()
    }
}

struct Maps {
    epoch: Map<u32, u32>,
    subjects: Map<Prefix, layout::Subject>,
    grants: Map<layout::Grant, u32>,
    refused: HashSet<layout::Grant>,
}

impl Maps {
    fn open(folder: &Folder) -> Result<Self> {
        Ok(Self {
            epoch: folder.map("epoch")?,
            subjects: folder.map("subjects")?,
            grants: folder.map("grants")?,
            refused: HashSet::new(),
        })
    }

    /// In this order a connection that is allowed before and after is allowed throughout.
    fn write(
        &mut self,
        subjects: Option<&BTreeMap<IpNet, Access>>,
        granted: HashSet<layout::Grant>,
        revoked: &HashSet<layout::Grant>,
    ) -> Result<BTreeSet<RuleId>> {
        self.refused.retain(|grant| !revoked.contains(grant));
        self.refused.extend(granted.into_iter().filter(|grant| self.grants.set(grant, &0).is_err()));
        if let Some(subjects) = subjects {
            self.write_subjects(subjects)?;
        }
        revoked.iter().try_for_each(|grant| self.grants.remove(grant))?;
        let mut has_room = true;
        self.refused.retain(|grant| {
            has_room = has_room && self.grants.set(grant, &0).is_ok();
            !has_room
        });
        if subjects.is_some() || !revoked.is_empty() {
            self.epoch.set(&0, &self.epoch.only()?.wrapping_add(1))?;
        }
        Ok(self.refused.iter().map(|grant| RuleId(grant.rule)).collect())
    }

    fn write_subjects(&self, wanted: &BTreeMap<IpNet, Access>) -> Result<()> {
        let mut held: HashMap<_, _> = self.subjects.all()?.into_iter().collect();
        // Pods come before the ranges that would otherwise close on them.
        let (pods, ranges): (Vec<_>, Vec<_>) =
            wanted.iter().partition(|(net, _)| net.prefix_len() == net.max_prefix_len());
        for (net, access) in pods.into_iter().chain(ranges) {
            let (prefix, subject) = entries::subject(net, access);
            if held.remove(&prefix) != Some(subject) {
                self.subjects.set(&prefix, &subject)?;
            }
        }
        held.keys().try_for_each(|prefix| self.subjects.remove(prefix))
    }
}
