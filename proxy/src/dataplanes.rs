//! The node's dataplanes: one active, and perhaps some still draining after a switch.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use keelson_dataplane::{Change, Dataplane, Error, Frontends, Mode, Presence, Protocol, Rejected, Settings, diff};
use keelson_dataplane_ebpf::Ebpf;
use keelson_dataplane_netfilter::{Iptables, Ipvs, KubeProxyRules, Nftables};

use crate::config::Config;

pub(crate) struct Dataplanes {
    all: BTreeMap<Mode, Box<dyn Dataplane>>,
    active: Mode,
    /// With the flows that each last had.
    draining: BTreeMap<Mode, usize>,
    /// Earlier modes that may still take new flows.
    to_drain: BTreeSet<Mode>,
    /// UDP changes that the modes in `to_drain` have yet to hear of.
    missed: Vec<Change>,
    kube_proxy: Predecessor,
}

/// Whether another proxy has had rules on this node.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Predecessor {
    Unknown,
    Absent,
    /// It restores its rules for as long as it runs. The count is of the looks since they were last found.
    Seen(u8),
}

impl Predecessor {
    /// A tick apart, these span several of kube-proxy's own rounds of repair.
    const CLOSE_LOOKS: u8 = 120;

    /// One that has long been quiet may be idle and not stopped, so audits still look for it.
    fn is_due(self, is_audit: bool) -> bool {
        match self {
            Self::Unknown => true,
            Self::Absent => false,
            Self::Seen(looks) => is_audit || looks < Self::CLOSE_LOOKS,
        }
    }

    fn after_look(self, is_found: bool) -> Self {
        match self {
            _ if is_found => Self::Seen(0),
            Self::Seen(looks) => Self::Seen(looks.saturating_add(1)),
            Self::Unknown | Self::Absent => Self::Absent,
        }
    }
}

/// Conntrack carries a flow for as long as any NAT hook stays, whoever picked its backend.
fn is_carried_by_conntrack(mode: Mode) -> bool {
    mode != Mode::Ebpf
}

impl Dataplanes {
    pub(crate) fn of_this_node(config: &Config) -> Self {
        let ebpf = Ebpf::new(keelson_dataplane_ebpf::Config::new(config.cgroup_path.clone()));
        let ipvs = Ipvs::new(config.ipvs_scheduler);
        let all: Vec<Box<dyn Dataplane>> =
            vec![Box::new(ebpf), Box::<Iptables>::default(), Box::<Nftables>::default(), Box::new(ipvs)];
        Self { kube_proxy: Predecessor::Unknown, ..Self::new(all, config.mode) }
    }

    pub(crate) fn new(all: Vec<Box<dyn Dataplane>>, active: Mode) -> Self {
        let all: BTreeMap<_, _> = all.into_iter().map(|dataplane| (dataplane.mode(), dataplane)).collect();
        // An earlier process may have run in any mode, or died halfway through a switch.
        Self {
            to_drain: all.keys().copied().collect(),
            all,
            active,
            draining: BTreeMap::new(),
            missed: Vec::new(),
            kube_proxy: Predecessor::Absent,
        }
    }

    pub(crate) fn mode(&self) -> Mode {
        self.active
    }

    pub(crate) fn draining(&self) -> &BTreeMap<Mode, usize> {
        &self.draining
    }

    pub(crate) fn get(&mut self, mode: Mode) -> Result<&mut dyn Dataplane, Error> {
        match self.all.get_mut(&mode) {
            Some(dataplane) => Ok(dataplane.as_mut()),
            None => Err(Error::unavailable(mode, "this build of Keelson does not have it")),
        }
    }

    pub(crate) fn active(&mut self) -> Result<&mut dyn Dataplane, Error> {
        self.get(self.active)
    }

    /// The active dataplane, and those that drain.
    fn carriers(&mut self) -> impl Iterator<Item = &mut Box<dyn Dataplane>> {
        let carries = |mode: &Mode| *mode == self.active || self.draining.contains_key(mode);
        self.all.iter_mut().filter_map(move |(mode, dataplane)| carries(mode).then_some(dataplane))
    }

    /// Picks the mode for the first `sync`.
    pub(crate) fn start_in(&mut self, mode: Mode) -> Result<()> {
        self.get(mode)?.probe()?;
        self.active = mode;
        Ok(())
    }

    /// Adopts or repairs whatever the kernel holds.
    pub(crate) fn sync(&mut self, settings: &Settings, table: &Frontends) -> Result<Vec<Rejected>> {
        // Only to learn which UDP frontends go: what cannot be read must still be repaired.
        let mut before = self.active()?.read().unwrap_or_default();
        let rejected = self.active()?.sync(settings, table)?;
        self.succeed_ebpf(table);
        before.retain(|key, _| !table.contains_key(key));
        // Those that did not change count too: their flows may have begun while the rules were missing.
        let keys = before.keys().chain(table.keys()).filter(|key| key.protocol == Protocol::Udp);
        self.forget_stale_flows(
            keys.map(|&key| Change { key, frontend: table.get(&key).cloned() }).collect(),
            &rejected,
        )?;
        Ok(rejected)
    }

    pub(crate) fn apply(&mut self, changes: Vec<Change>) -> Result<Vec<Rejected>> {
        let rejected = self.active()?.apply(&changes)?;
        self.forget_stale_flows(changes, &rejected)?;
        Ok(rejected)
    }

    fn forget_stale_flows(&mut self, mut changes: Vec<Change>, rejected: &[Rejected]) -> Result<()> {
        let rejected: BTreeSet<_> = rejected.iter().map(|rejected| rejected.key).collect();
        changes.retain(|change| change.key.protocol == Protocol::Udp && !rejected.contains(&change.key));
        if !changes.is_empty() {
            self.carriers().try_for_each(|dataplane| dataplane.forget_stale_flows(&changes))?;
        }
        if !self.to_drain.is_empty() {
            self.missed = changes;
        }
        Ok(())
    }

    /// The active mode stays in charge unless the new one is seen to hold the whole table. Either way, `retire` then
    /// takes the loser out of service.
    pub(crate) fn switch(&mut self, mode: Mode, settings: &Settings, table: &Frontends) -> Result<()> {
        self.get(mode)?.probe()?;
        self.to_drain.extend([self.active, mode]);
        self.draining.remove(&mode);
        let new = self.get(mode)?;
        if let Some(Rejected { key, reason }) = new.sync(settings, table)?.first() {
            bail!("{mode} mode does not take {key}: {reason}");
        }
        if let Some(Change { key, .. }) = diff(&new.read()?, table).first() {
            bail!("{mode} mode does not hold {key} as it was given");
        }
        ensure!(new.is_intact()?, "{mode} mode is not hooked into the kernel");
        self.active = mode;
        self.succeed_ebpf(table);
        Ok(())
    }

    /// Conntrack has not seen the idle connections that were opened under eBPF mode, which is about to drain.
    fn succeed_ebpf(&mut self, table: &Frontends) {
        let is_due = self.active != Mode::Ebpf
            && self.to_drain.contains(&Mode::Ebpf)
            && self.get(Mode::Ebpf).and_then(Dataplane::presence).is_ok_and(|it| it == Presence::Active);
        if is_due && let Err(error) = self.active().and_then(|active| active.avoid_open_sockets(table)) {
            tracing::warn!("{error}; a new connection may take the source port of an idle one");
        }
    }

    /// Moves each inactive mode on: from taking flows to draining, and from draining to gone.
    pub(crate) fn retire(&mut self) -> Result<()> {
        self.to_drain.remove(&self.active);
        let mut outcome = Ok(());
        for mode in self.to_drain.iter().chain(self.draining.keys()).copied().collect::<BTreeSet<_>>() {
            outcome = outcome.and(self.retire_one(mode).with_context(|| format!("cannot retire {mode} mode")));
        }
        self.missed = Vec::new();
        if !self.draining.is_empty() {
            outcome = outcome.and(self.carriers().try_for_each(|it| it.avoid_foreign_flows()).map_err(Into::into));
        }
        outcome
    }

    fn retire_one(&mut self, mode: Mode) -> Result<()> {
        if self.to_drain.contains(&mode) {
            let presence = self.get(mode)?.presence()?;
            if presence == Presence::Active {
                self.get(mode)?.drain()?;
            }
            self.to_drain.remove(&mode);
            if presence == Presence::Absent {
                return Ok(());
            }
            self.draining.insert(mode, 0);
            let missed = self.missed.clone();
            self.get(mode)?.forget_stale_flows(&missed)?;
        }
        let handed_over = is_carried_by_conntrack(mode) && is_carried_by_conntrack(self.active);
        let flows = if handed_over { 0 } else { self.get(mode)?.open_flows()? };
        self.draining.insert(mode, flows);
        if flows == 0 {
            self.get(mode)?.cleanup()?;
            self.draining.remove(&mode);
            tracing::info!("{mode} mode has no flows left, and is removed");
        }
        Ok(())
    }

    /// Removes kube-proxy's rules, once the active mode holds the whole table. True if they were taking new flows.
    pub(crate) fn take_over(&mut self, is_audit: bool) -> Result<bool> {
        if !self.kube_proxy.is_due(is_audit) {
            return Ok(false);
        }
        let rules = KubeProxyRules::find();
        self.kube_proxy = self.kube_proxy.after_look(rules.is_some());
        let Some(rules) = rules else { return Ok(false) };
        let were_active = !rules.is_draining();
        if were_active && !is_carried_by_conntrack(self.active) {
            rules.keep_flows_translated()?;
            self.draining.entry(Mode::Nftables).or_default();
        }
        rules.remove()?;
        Ok(were_active)
    }

    /// Removes what any mode left in the kernel, going on past a failure.
    pub(crate) fn cleanup(&mut self) -> Result<()> {
        ensure!(nix::unistd::geteuid().is_root(), "cleaning up changes the kernel: run it as root, on the node");
        let clean = |(mode, dataplane): (&Mode, &mut Box<dyn Dataplane>)| {
            dataplane.cleanup().with_context(|| format!("cannot clean up {mode} mode"))
        };
        self.all.iter_mut().map(clean).collect::<Vec<_>>().into_iter().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kube_proxy_is_looked_for_at_each_tick_only_while_it_has_lately_been_seen() {
        let after = |found: bool, quiet: usize| {
            let last = (0..quiet).fold(Predecessor::Unknown.after_look(found), |it, _| it.after_look(false));
            [false, true].map(|is_audit| last.is_due(is_audit))
        };
        assert_eq!(
            [after(false, 0), after(true, 60), after(true, 1000)],
            [[false, false], [true, true], [false, true]]
        );
        assert!(Predecessor::Seen(u8::MAX).after_look(true).is_due(false));
    }
}
