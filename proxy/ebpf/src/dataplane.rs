//! The [`Dataplane`] trait, over the other modules.

use std::collections::HashMap;
use std::sync::Arc;

use keelson_dataplane::{
    BackendCounters, Change, Dataplane, Error, FrontendKey, Frontends, KernelEntry, Mode, Presence, Protocol, Rejected,
    Result, Settings,
};
use keelson_ebpf::Node;

use crate::keeper::Keeper;
use crate::maps::Maps;
use crate::pins::Pins;
use crate::table::{self, Table};
use crate::{Config, Step, encode, expiry, hooks, probe, reservation, sys};

pub struct Ebpf {
    config: Config,
    pins: Pins,
    synced: Option<Synced>,
}

/// What this process holds from `sync` until `drain` or `cleanup`.
struct Synced {
    maps: Arc<Maps>,
    table: Table,
    keeper: Keeper,
}

impl Ebpf {
    pub fn new(config: Config) -> Self {
        Self { pins: Pins::new(&config.pin_path), config, synced: None }
    }

    /// The pinned maps, whichever process made them.
    fn maps(&self) -> Result<Option<Maps>> {
        self.pins.check_version()?;
        self.pins.has_maps().then(|| Maps::open(&self.pins)).transpose()
    }

    fn active_maps(&self) -> Result<Option<Maps>> {
        match self.maps()? {
            Some(maps) if maps.is_active()? => Ok(Some(maps)),
            _ => Ok(None),
        }
    }
}

impl Dataplane for Ebpf {
    fn mode(&self) -> Mode {
        Mode::Ebpf
    }

    fn probe(&mut self) -> Result<()> {
        probe::check(&self.config)?;
        self.pins.check_version()
    }

    fn presence(&mut self) -> Result<Presence> {
        if !self.pins.exist() {
            return Ok(Presence::Absent);
        }
        Ok(if self.active_maps()?.is_some() { Presence::Active } else { Presence::Draining })
    }

    fn sync(&mut self, settings: &Settings, frontends: &Frontends) -> Result<Vec<Rejected>> {
        self.synced = None;
        probe::check(&self.config)?;
        self.pins.load(self.config.capacity)?;
        let maps = Arc::new(Maps::open(&self.pins)?);

        let clients = encode::clients(settings);
        clients.iter().try_for_each(|(prefix, client)| maps.clients.set(prefix, client))?;
        maps.clients.retain(|prefix, _| clients.contains_key(prefix))?;
        let mut table = Table::adopt(maps.clone())?;
        let rejected = table.sync(frontends)?;

        hooks::attach_to_cgroup(&self.pins, &self.config.cgroup_path)?;
        let keeper = Keeper::start(&self.pins, &maps)?;
        if !maps.is_active()?
            && let Err(error) = reservation::renew(&maps)
        {
            tracing::warn!("{error}; a new connection may take the source port of an earlier mode's");
        }
        // Last, because a flow that one hook began would break at a hook that is not there yet.
        let namespace = sys::namespace_cookie().step(|| "identify the network namespace".into())?;
        maps.node.set(&0, &Node { namespace, active: 1, masquerade_egress: settings.masquerade_egress.into() })?;
        self.synced = Some(Synced { maps, table, keeper });
        Ok(rejected)
    }

    fn apply(&mut self, changes: &[Change]) -> Result<Vec<Rejected>> {
        let synced = self.synced.as_mut().ok_or_else(|| Error::failed("apply changes", "there has been no sync"))?;
        synced.table.apply(changes)
    }

    /// The programs look for a datagram's backend in `members`, which `apply` keeps current while there is a table.
    fn forget_stale_flows(&mut self, changes: &[Change]) -> Result<()> {
        if self.synced.is_some() {
            return Ok(());
        }
        let udp = changes.iter().filter(|change| change.key.protocol == Protocol::Udp);
        let changed: HashMap<_, _> = udp.map(|change| (encode::endpoint(&change.key), &change.frontend)).collect();
        let Some(maps) = self.maps()?.filter(|_| !changed.is_empty()) else { return Ok(()) };
        maps.members.retain(|pair, _| match changed.get(&pair.frontend) {
            Some(frontend) => frontend.as_ref().is_some_and(|it| it.has_backend(&encode::backend(&pair.backend))),
            None => true,
        })
    }

    fn is_intact(&mut self) -> Result<bool> {
        let Some(Synced { maps, table, keeper }) = &self.synced else { return Ok(false) };
        Ok(keeper.is_running()
            && self.pins.is_loaded()
            && hooks::is_attached_to_cgroup(&self.pins, &self.config.cgroup_path)
            && maps.is_active()?
            && table.seems_whole()?)
    }

    fn read(&mut self) -> Result<Frontends> {
        let Some(maps) = self.active_maps()? else { return Ok(Frontends::new()) };
        Ok(table::read(&maps)?.iter().filter_map(|(key, it)| Some((encode::key(key)?, it.frontend()?))).collect())
    }

    fn entries(&mut self, key: &FrontendKey) -> Result<Vec<KernelEntry>> {
        let Some(maps) = self.active_maps()? else { return Ok(Vec::new()) };
        Ok(table::read(&maps)?.get(&encode::endpoint(key)).map(|entries| entries.describe(key)).unwrap_or_default())
    }

    fn drain(&mut self) -> Result<()> {
        self.synced = None;
        let Some(maps) = self.maps()? else { return Ok(()) };
        maps.node.set(&0, &Node::default())?;
        maps.frontends.retain(|_, _| false)?;
        maps.slots.retain(|_, _| false)?;
        maps.ranges.retain(|_, _| false)?;
        maps.members.retain(|_, member| member.open != 0)
    }

    fn open_flows(&mut self) -> Result<usize> {
        let Some(maps) = self.maps()? else { return Ok(0) };
        let (census, _) = expiry::sweep_flows(&self.pins, &maps)?;
        Ok(census.translating + maps.totals.only()?.sockets as usize)
    }

    fn avoid_foreign_flows(&mut self) -> Result<()> {
        self.maps()?.map_or(Ok(()), |maps| reservation::renew(&maps))
    }

    fn cleanup(&mut self) -> Result<()> {
        self.synced = None;
        // The hooks go one by one, and no flow may begin among those that are left. Maps of another layout cannot be
        // told so, and go all the same.
        if let Ok(Some(maps)) = self.maps() {
            maps.node.set(&0, &Node::default())?;
        }
        hooks::detach_all(&self.pins)?;
        self.pins.remove()
    }

    fn counters(&mut self) -> Result<Vec<BackendCounters>> {
        let Some(maps) = self.maps()? else { return Ok(Vec::new()) };
        let mut counters = Vec::new();
        maps.members.for_each(|pair, member| {
            counters.extend(encode::key(&pair.frontend).map(|frontend| BackendCounters {
                frontend,
                backend: encode::backend(&pair.backend),
                connections: member.connections,
                open_connections: member.open.cast_signed().max(0).cast_unsigned(),
            }));
        })?;
        counters.sort_unstable_by_key(|counters| (counters.frontend, counters.backend));
        Ok(counters)
    }

    fn kernel_memory(&mut self) -> Result<Option<u64>> {
        self.pins.has_maps().then(|| self.pins.memory()).transpose()
    }
}
