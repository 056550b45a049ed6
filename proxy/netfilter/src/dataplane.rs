//! What the modes share: the split by address family, and conntrack.

use std::collections::{BTreeSet, HashSet};

use keelson_dataplane::{
    Change, Dataplane, Error, Family, FrontendKey, Frontends, KernelEntry, Mode, Presence, Protocol, Rejected, Result,
    Settings,
};

use crate::generation::Seal;
use crate::netlink::Socket;
use crate::{conntrack, loopback, sockets};

/// One mode's rules for one address family. The methods mean what they mean on [`Dataplane`].
pub trait Ruleset: Send {
    const MODE: Mode;
    type Options: Copy + Default + Send;

    fn new(family: Family, options: Self::Options) -> Self;
    fn probe(&mut self) -> Result<()>;
    fn presence(&mut self) -> Result<Presence>;
    fn sync(&mut self, settings: &Settings, frontends: Frontends) -> Result<()>;
    fn apply(&mut self, settings: &Settings, changes: &[&Change]) -> Result<()>;
    fn is_intact(&mut self) -> Result<bool>;
    fn is_all_in_nf_tables(&self) -> bool;
    fn read(&mut self) -> Result<Frontends>;
    fn entries(&mut self, key: &FrontendKey) -> Result<Vec<KernelEntry>>;
    /// Leaves only a NAT hook, without which conntrack would stop translating the flows that it has.
    fn drain(&mut self) -> Result<()>;
    /// Goes by what it finds, since a damaged ruleset may have lost the very chain that `presence` looks for.
    fn cleanup(&mut self) -> Result<()>;
}

struct Half<R> {
    family: Family,
    rules: R,
    /// A family gets no rules until something uses it: its part of netfilter may not even exist.
    in_use: bool,
}

pub struct Netfilter<R: Ruleset> {
    options: R::Options,
    halves: [Half<R>; 2],
    settings: Settings,
    on_loopback: BTreeSet<FrontendKey>,
    seal: Seal,
    socket: Socket,
}

impl<R: Ruleset> Default for Netfilter<R> {
    fn default() -> Self {
        Self::new(R::Options::default())
    }
}

impl<R: Ruleset> Netfilter<R> {
    pub fn new(options: R::Options) -> Self {
        let halves = Family::ALL.map(|family| Half { family, rules: R::new(family, options), in_use: false });
        Self {
            options,
            halves,
            settings: Settings::default(),
            on_loopback: BTreeSet::new(),
            seal: Seal::default(),
            socket: Socket::netfilter(),
        }
    }

    /// Whether `route_localnet` is on for the sake of the rules in the kernel, whichever process wrote them.
    fn routes_loopback(&mut self) -> bool {
        loopback::is_routed() && self.read().is_ok_and(|found| found.keys().any(loopback::needs_routing))
    }

    fn route_loopback(&self, was_ours: bool) -> Result<Vec<Rejected>> {
        if self.on_loopback.is_empty() {
            return if was_ours { loopback::stop_routing().map(|()| Vec::new()) } else { Ok(Vec::new()) };
        }
        let Err(error) = loopback::route(true) else { return Ok(Vec::new()) };
        let reason = format!("cannot turn on route_localnet: {error}");
        Ok(self.on_loopback.iter().map(|&key| Rejected { key, reason: reason.clone() }).collect())
    }

    fn withdraw(&mut self, remove: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let routed_loopback = self.routes_loopback();
        remove(self)?;
        *self = Self::new(self.options);
        if routed_loopback { loopback::hand_over() } else { Ok(()) }
    }

    fn each_present(&mut self, mut act: impl FnMut(&mut Half<R>) -> Result<()>) -> Result<()> {
        for half in &mut self.halves {
            if half.rules.presence()? != Presence::Absent {
                act(half)?;
            }
        }
        Ok(())
    }
}

impl<R: Ruleset> Dataplane for Netfilter<R> {
    fn mode(&self) -> Mode {
        R::MODE
    }

    fn probe(&mut self) -> Result<()> {
        let [v4, v6] = &mut self.halves;
        v4.rules.probe().or_else(|error| v6.rules.probe().map_err(|_| Error::unavailable(R::MODE, error)))
    }

    fn presence(&mut self) -> Result<Presence> {
        let [v4, v6] = &mut self.halves;
        let found = [v4.rules.presence()?, v6.rules.presence()?];
        let strongest = [Presence::Active, Presence::Draining].into_iter().find(|presence| found.contains(presence));
        Ok(strongest.unwrap_or(Presence::Absent))
    }

    fn sync(&mut self, settings: &Settings, frontends: &Frontends) -> Result<Vec<Rejected>> {
        self.seal.holds(&mut self.socket);
        let routed_loopback = self.routes_loopback();
        self.settings = settings.clone();
        self.on_loopback = frontends.keys().copied().filter(loopback::needs_routing).collect();
        for half in &mut self.halves {
            let own = frontends.iter().filter(|(key, _)| key.family() == half.family);
            let own: Frontends = own.map(|(key, frontend)| (*key, frontend.clone())).collect();
            half.in_use = !own.is_empty()
                || settings.cluster_cidrs.iter().any(|cidr| Family::of(cidr.addr()) == half.family)
                || half.rules.presence()? != Presence::Absent;
            if half.in_use {
                half.rules.sync(settings, own)?;
            }
        }
        conntrack::tolerate_segments_out_of_window();
        self.route_loopback(routed_loopback)
    }

    fn apply(&mut self, changes: &[Change]) -> Result<Vec<Rejected>> {
        for half in &mut self.halves {
            let own: Vec<_> = changes.iter().filter(|change| change.key.family() == half.family).collect();
            if own.is_empty() {
                continue;
            }
            if !half.in_use {
                half.rules.sync(&self.settings, Frontends::new())?;
                half.in_use = true;
            }
            half.rules.apply(&self.settings, &own)?;
        }
        let routed_loopback = !self.on_loopback.is_empty();
        for Change { key, frontend } in changes.iter().filter(|change| loopback::needs_routing(&change.key)) {
            _ = if frontend.is_some() { self.on_loopback.insert(*key) } else { self.on_loopback.remove(key) };
        }
        self.route_loopback(routed_loopback)
    }

    fn forget_stale_flows(&mut self, changes: &[Change]) -> Result<()> {
        conntrack::forget_stale_flows(changes)
    }

    fn is_intact(&mut self) -> Result<bool> {
        for half in self.halves.iter_mut().filter(|half| half.in_use) {
            if !half.rules.is_intact()? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn is_untouched(&mut self) -> bool {
        self.halves.iter().all(|half| !half.in_use || half.rules.is_all_in_nf_tables())
            && self.seal.holds(&mut self.socket)
    }

    fn read(&mut self) -> Result<Frontends> {
        let mut frontends = Frontends::new();
        self.each_present(|half| half.rules.read().map(|mut own| frontends.append(&mut own)))?;
        Ok(frontends)
    }

    fn entries(&mut self, key: &FrontendKey) -> Result<Vec<KernelEntry>> {
        let mut entries = Vec::new();
        self.each_present(|half| {
            if half.family == key.family() {
                entries = half.rules.entries(key)?;
            }
            Ok(())
        })?;
        Ok(entries)
    }

    fn drain(&mut self) -> Result<()> {
        self.withdraw(|both| both.each_present(|half| half.rules.drain()))
    }

    fn open_flows(&mut self) -> Result<usize> {
        conntrack::open_translated_flows()
    }

    /// Only a connection to a backend can be mistaken for a service's.
    fn avoid_open_sockets(&mut self, frontends: &Frontends) -> Result<()> {
        let tcp = frontends.iter().filter(|(key, _)| key.protocol == Protocol::Tcp);
        let backends: HashSet<_> = tcp.flat_map(|(_, frontend)| frontend.backends()).map(|it| it.address()).collect();
        conntrack::track(sockets::open_connections().filter(|connection| backends.contains(&connection.destination)))
    }

    fn cleanup(&mut self) -> Result<()> {
        self.withdraw(|both| both.halves.iter_mut().try_for_each(|half| half.rules.cleanup()))
    }
}
