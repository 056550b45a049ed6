//! The nftables mode: one table, `keelson`, for each family.
//!
//! A first packet finds its frontend in a verdict map, which sends it to the chain of the frontend's `Shape`. That
//! chain draws a slot number and finds the backend in a second map. We speak netlink ourselves: `nft` reads the table
//! before it changes anything, and its releases disagree about the very expressions that this needs.

mod barrier;
mod chains;
mod elements;
mod expression;
mod kernel;
mod plan;
mod shape;

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;

use keelson_dataplane::{Change, Error, Family, FrontendKey, Frontends, KernelEntry, Mode, Presence, Result, Settings};

pub use self::barrier::{Closed, set_barrier};
use self::chains::Layout;
use self::elements::{Element, Set};
use self::kernel::{Reader, TableId, Transaction};
pub(crate) use self::kernel::{delete_table, generation, has_chain};
pub(crate) use self::plan::Entry;
use self::plan::Installed;
use crate::dataplane::Ruleset;
use crate::netlink::Socket;

/// The sets that only we write.
const PROGRAMMED: [Set; 5] = [Set::Frontends, Set::SourceRanges, Set::Backends, Set::Sticky, Set::Hairpin];

pub struct Table {
    id: TableId,
    ipvs: Option<IpAddr>,
    socket: Socket,
    installed: Installed,
    rule_count: usize,
}

impl Table {
    fn named(family: Family, name: &'static str, ipvs: Option<IpAddr>) -> Self {
        Self {
            id: TableId { family, name },
            ipvs,
            socket: Socket::netfilter(),
            installed: Installed::default(),
            rule_count: 0,
        }
    }

    /// The table of the IPVS mode, whose virtual services are at `ip`.
    pub(crate) fn before_ipvs(ip: IpAddr) -> Self {
        Self::named(Family::of(ip), "keelson-ipvs", Some(ip))
    }

    pub(crate) fn sync_entries(
        &mut self,
        settings: &Settings,
        entries: Vec<(FrontendKey, Option<Entry>)>,
    ) -> Result<()> {
        let old_chains = self.list(|reader| reader.chains())?;
        crate::check_format(&old_chains, chains::FORMAT_PREFIX)?;
        self.installed = Installed::default();
        let mut plan = self.installed.plan(entries);
        plan.add.sort_unstable();
        let layout = Layout::new(self.id.family, settings, self.ipvs);
        let mut chains = layout.fixed();
        chains.extend(plan.add_chains.iter().map(|shared| layout.shared(shared)));
        self.rule_count = chains.iter().map(|chain| chain.rules.len()).sum();

        let mut transaction = Transaction::new(self.id);
        transaction.add_table();
        transaction.delete_all_rules();
        Set::ALL.into_iter().for_each(|set| transaction.add_set(set));
        chains.iter().for_each(|chain| transaction.add_chain(chain));
        for set in PROGRAMMED {
            self.reconcile(&mut transaction, set, &plan.add)?;
        }
        let unwanted = old_chains.iter().filter(|old| chains.iter().all(|chain| chain.name != **old));
        unwanted.for_each(|name| transaction.delete_chain(name));
        self.commit(transaction)?;
        self.prune_affinity(settings)
    }

    pub(crate) fn apply_entries(
        &mut self,
        settings: &Settings,
        entries: Vec<(FrontendKey, Option<Entry>)>,
    ) -> Result<()> {
        let affinity_changes = entries.iter().any(|(key, _)| self.installed.sticky(key).is_some());
        let plan = self.installed.plan(entries);
        let layout = Layout::new(self.id.family, settings, self.ipvs);

        let mut transaction = Transaction::new(self.id);
        for chain in plan.add_chains.iter().map(|shared| layout.shared(shared)) {
            self.rule_count += chain.rules.len();
            transaction.add_chain(&chain);
        }
        for set in PROGRAMMED {
            transaction.delete_elements(set, encoded(&plan.delete, set));
            transaction.add_elements(set, encoded(&plan.add, set));
        }
        for chain in plan.delete_chains.iter().map(|shared| layout.shared(shared)) {
            self.rule_count -= chain.rules.len();
            transaction.delete_chain(&chain.name);
        }
        self.commit(transaction)?;
        if affinity_changes { self.prune_affinity(settings) } else { Ok(()) }
    }

    fn list<T>(&mut self, what: impl FnOnce(&mut Reader) -> io::Result<T>) -> Result<T> {
        let mut reader = Reader { socket: &mut self.socket, table: self.id };
        what(&mut reader).map_err(|error| Error::failed(format!("list the nftables table {}", self.id.name), error))
    }

    /// Sorted.
    fn elements(&mut self, sets: &[Set]) -> Result<Vec<Element>> {
        let (family, mut elements) = (self.id.family, Vec::new());
        for &set in sets {
            let raw = self.list(|reader| reader.elements(set))?;
            elements.extend(raw.iter().filter_map(|raw| Element::decode(set, family, raw)));
        }
        elements.sort_unstable();
        Ok(elements)
    }

    fn commit(&mut self, transaction: Transaction) -> Result<()> {
        let is_empty = transaction.is_empty();
        let committed = transaction.commit(&mut self.socket);
        // The kernel does not count a transaction that changes nothing.
        if committed.is_ok() && !is_empty {
            crate::generation::count_own_transaction();
        }
        committed.map_err(|error| Error::failed(format!("change the nftables table {}", self.id.name), error))
    }

    /// Adds to the transaction what turns the kernel's elements of this set into the `wanted` ones, which are sorted.
    fn reconcile(&mut self, transaction: &mut Transaction, set: Set, wanted: &[Element]) -> Result<()> {
        let (family, mut present) = (self.id.family, BTreeSet::new());
        let unwanted = self.list(|reader| reader.elements(set))?.into_iter().filter(|raw| {
            let position = Element::decode(set, family, raw).and_then(|element| wanted.binary_search(&element).ok());
            present.extend(position);
            position.is_none()
        });
        transaction.delete_elements(set, unwanted);
        let missing = wanted.iter().enumerate().filter(|(at, element)| element.set() == set && !present.contains(at));
        transaction.add_elements(set, missing.map(|(_, element)| element.encode()));
        Ok(())
    }

    /// Forgets the clients whose backend is no longer theirs to use.
    fn prune_affinity(&mut self, settings: &Settings) -> Result<()> {
        let mut attempts = 0;
        loop {
            let mut stale = self.elements(&[Set::Affinity])?;
            stale.retain(|element| {
                let Element::Affinity { key, client, backend } = element else { return false };
                let frontend = self.installed.sticky(key);
                !frontend.is_some_and(|found| found.target(settings.client_at(*client)).backends().contains(backend))
            });
            if stale.is_empty() {
                return Ok(());
            }
            let mut transaction = Transaction::new(self.id);
            transaction.delete_elements(Set::Affinity, stale.iter().map(Element::encode));
            match self.commit(transaction) {
                // An entry may expire between the listing and the deletion.
                Err(_) if attempts < 3 => attempts += 1,
                outcome => return outcome,
            }
        }
    }
}

fn encoded(elements: &[Element], set: Set) -> impl Iterator<Item = elements::RawElement> {
    elements.iter().filter(move |element| element.set() == set).map(Element::encode)
}

impl Ruleset for Table {
    const MODE: Mode = Mode::Nftables;
    type Options = ();

    fn new(family: Family, (): ()) -> Self {
        Self::named(family, "keelson", None)
    }

    fn probe(&mut self) -> Result<()> {
        generation(&mut self.socket).map(drop).map_err(|error| Error::failed("reach nf_tables in the kernel", error))
    }

    fn presence(&mut self) -> Result<Presence> {
        if self.probe().is_err() {
            return Ok(Presence::Absent);
        }
        Ok(match &self.list(|reader| reader.chains())?[..] {
            [] => Presence::Absent,
            found if found.iter().any(|name| name == chains::DRAINING) => Presence::Draining,
            _ => Presence::Active,
        })
    }

    fn sync(&mut self, settings: &Settings, frontends: Frontends) -> Result<()> {
        self.sync_entries(
            settings,
            frontends.into_iter().map(|(key, frontend)| (key, Some(Entry::direct(frontend)))).collect(),
        )
    }

    fn apply(&mut self, settings: &Settings, changes: &[&Change]) -> Result<()> {
        self.apply_entries(
            settings,
            changes.iter().map(|it| (it.key, it.frontend.clone().map(Entry::direct))).collect(),
        )
    }

    fn is_intact(&mut self) -> Result<bool> {
        let (witnesses, rule_count) = (self.installed.witnesses(), self.rule_count);
        self.list(|reader| {
            for witness in witnesses {
                if !reader.contains(witness.set(), witness.encode().key)? {
                    return Ok(false);
                }
            }
            Ok(reader.rules()?.len() == rule_count)
        })
    }

    fn is_all_in_nf_tables(&self) -> bool {
        true
    }

    fn read(&mut self) -> Result<Frontends> {
        Ok(elements::frontends_from(&self.elements(&[Set::Frontends, Set::SourceRanges, Set::Backends])?))
    }

    fn entries(&mut self, key: &FrontendKey) -> Result<Vec<KernelEntry>> {
        let rules = self.list(|reader| reader.rules())?;
        let mut entries = Vec::new();
        for element in self.elements(&Set::ALL)?.iter().filter(|element| element.frontend() == Some(key)) {
            entries.push(KernelEntry { place: format!("map {}", element.set().name()), text: element.to_string() });
            if let Element::Frontend { shape, .. } = element {
                let name = shape.chain();
                let own = rules.iter().filter(|(chain, _)| *chain == name);
                entries.extend(own.map(|(_, text)| KernelEntry { place: format!("chain {name}"), text: text.clone() }));
            }
        }
        Ok(entries)
    }

    fn drain(&mut self) -> Result<()> {
        let mut transaction = Transaction::new(self.id);
        transaction.delete_table();
        transaction.add_table();
        Layout::draining().iter().for_each(|chain| transaction.add_chain(chain));
        self.commit(transaction)
    }

    fn cleanup(&mut self) -> Result<()> {
        if self.probe().is_err() {
            return Ok(());
        }
        let mut transaction = Transaction::new(self.id);
        transaction.delete_table();
        self.commit(transaction)
    }
}
