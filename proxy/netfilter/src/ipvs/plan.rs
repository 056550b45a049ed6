//! Which virtual service stands for which target, and what a change means for them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use keelson_dataplane::{Backend, Error, Frontend, FrontendKey, Result, Target};

use super::Scheduler;
use super::kernel::Operation;
use crate::nftables::Entry;

/// One of a frontend's two targets. Where they are equal, only the internal one has a virtual service.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Side {
    Internal,
    External,
}

#[derive(Default)]
pub(super) struct Plan {
    /// Before nftables leads anything there.
    pub(super) first: Vec<(FrontendKey, Operation)>,
    pub(super) entries: Vec<(FrontendKey, Option<Entry>)>,
    /// Once nftables leads nothing there any more.
    pub(super) last: Vec<(FrontendKey, Operation)>,
    freed: Vec<FrontendKey>,
}

/// Our virtual services. All are on one address, and differ in their port.
pub(super) struct Virtuals {
    ip: IpAddr,
    scheduler: Scheduler,
    ports: BTreeMap<(FrontendKey, Side), u16>,
    servers: BTreeMap<FrontendKey, Arc<[Backend]>>,
    last_port: u16,
}

impl Virtuals {
    pub(super) fn new(ip: IpAddr, scheduler: Scheduler) -> Self {
        Self { ip, scheduler, ports: BTreeMap::new(), servers: BTreeMap::new(), last_port: 0 }
    }

    /// Starts from what the kernel holds: its virtual services, and the frontends whose targets lead to them. Returns
    /// the services that nothing leads to.
    pub(super) fn adopt<'a>(
        &mut self,
        servers: BTreeMap<FrontendKey, Arc<[Backend]>>,
        stand_ins: impl IntoIterator<Item = (&'a FrontendKey, &'a Frontend)>,
    ) -> BTreeSet<FrontendKey> {
        let mut orphans: BTreeSet<_> = servers.keys().copied().collect();
        *self = Self { servers, ..Self::new(self.ip, self.scheduler) };
        for (key, frontend) in stand_ins {
            for (side, target) in [(Side::Internal, &frontend.internal), (Side::External, &frontend.external)] {
                let service = self.service_behind(key, target).filter(|service| orphans.remove(service));
                self.ports.extend(service.map(|service| ((*key, side), service.port)));
            }
        }
        orphans
    }

    /// The virtual service that a target in nftables leads to.
    pub(super) fn service_behind(&self, key: &FrontendKey, target: &Target) -> Option<FrontendKey> {
        let [only] = target.backends() else { return None };
        (only.ip == self.ip).then(|| FrontendKey::new(only.address(), key.protocol))
    }

    pub(super) fn any(&self) -> Option<&FrontendKey> {
        self.servers.keys().next()
    }

    /// Records the changes as made, and deletes the `orphans` too.
    pub(super) fn plan(
        &mut self,
        changes: impl IntoIterator<Item = (FrontendKey, Option<Frontend>)>,
        orphans: BTreeSet<FrontendKey>,
    ) -> Result<Plan> {
        let mut plan = Plan { freed: orphans.into_iter().collect(), ..Plan::default() };
        for (key, frontend) in changes {
            // IPVS refuses to forward a packet whose source is loopback.
            let scheduled = frontend.as_ref().filter(|_| !key.ip.is_loopback());
            let own_external = scheduled.filter(|it| it.external != it.internal).map(|it| &it.external);
            let internal = self.stand_in((key, Side::Internal), scheduled.map(|it| &it.internal), &mut plan)?;
            let external = self.stand_in((key, Side::External), own_external, &mut plan)?;
            let stand_in = scheduled.zip(internal).map(|(frontend, internal)| {
                Box::new(Frontend {
                    external: external.unwrap_or_else(|| internal.clone()),
                    internal,
                    ..frontend.clone()
                })
            });
            plan.entries.push((key, frontend.map(|frontend| Entry { frontend, stand_in })));
        }
        // Only now, so that no port changes hands within one batch.
        for service in std::mem::take(&mut plan.freed) {
            self.servers.remove(&service);
            plan.last.push((service, Operation::DeleteService));
        }
        Ok(plan)
    }

    /// What nftables is to do in place of the target.
    fn stand_in(
        &mut self,
        of: (FrontendKey, Side),
        target: Option<&Target>,
        plan: &mut Plan,
    ) -> Result<Option<Target>> {
        let at = FrontendKey { ip: self.ip, ..of.0 };
        let Some(Target::Backends(wanted)) = target else {
            plan.freed.extend(self.ports.remove(&of).map(|port| FrontendKey { port, ..at }));
            return Ok(target.cloned());
        };
        let service = match self.ports.get(&of) {
            Some(&port) => FrontendKey { port, ..at },
            None => {
                let service = self.unused(at)?;
                self.ports.insert(of, service.port);
                plan.first.push((service, Operation::AddService(self.scheduler)));
                service
            }
        };
        let old = self.servers.insert(service, wanted.clone()).unwrap_or_default();
        let added = wanted.iter().filter(|one| old.binary_search(one).is_err()).copied().map(Operation::AddServer);
        let gone = old.iter().filter(|one| wanted.binary_search(one).is_err()).copied().map(Operation::DeleteServer);
        plan.first.extend(added.chain(gone).map(|operation| (service, operation)));
        Ok(Some(Target::backends_or([service.address().into()], Target::Drop)))
    }

    fn unused(&mut self, like: FrontendKey) -> Result<FrontendKey> {
        let ports = (self.last_port.saturating_add(1)..=u16::MAX).chain(1..=self.last_port);
        let service =
            ports.map(|port| FrontendKey { port, ..like }).find(|service| !self.servers.contains_key(service));
        let service = service.ok_or_else(|| Error::failed("add a virtual service", "all 65535 are in use"))?;
        self.last_port = service.port;
        Ok(service)
    }
}

#[cfg(test)]
mod tests {
    use keelson_dataplane::{Family, Frontends, diff};

    use super::*;
    use crate::samples;

    #[test]
    fn through_changes_and_restarts_each_target_leads_to_its_backends() {
        let mut rng = fastrand::Rng::with_seed(7);
        let pool = samples::frontends(&mut rng, Family::V4, 12);
        let mut virtuals = Virtuals::new([169, 254, 0, 1].into(), Scheduler::Rr);
        let (mut table, mut stand_ins, mut ipvs) =
            (Frontends::new(), Frontends::new(), BTreeMap::<_, BTreeSet<_>>::new());
        for _ in 0..100 {
            let servers = ipvs.iter().map(|(key, servers)| (*key, servers.iter().copied().collect())).collect();
            let orphans = if rng.bool() { virtuals.adopt(servers, &stand_ins) } else { BTreeSet::new() };
            let pick = |key: &FrontendKey| Some((*key, pool.values().nth(rng.usize(..16))?.clone()));
            let wanted: Frontends = pool.keys().filter_map(pick).collect();
            let plan =
                virtuals.plan(diff(&table, &wanted).into_iter().map(|it| (it.key, it.frontend)), orphans).unwrap();
            for (service, operation) in plan.first.into_iter().chain(plan.last) {
                assert!(match operation {
                    Operation::AddService(_) => ipvs.insert(service, BTreeSet::new()).is_none(),
                    Operation::DeleteService => ipvs.remove(&service).is_some(),
                    Operation::AddServer(backend) => ipvs.get_mut(&service).unwrap().insert(backend),
                    Operation::DeleteServer(backend) => ipvs.get_mut(&service).unwrap().remove(&backend),
                    Operation::SetScheduler(_) | Operation::ResetServer(_) => false,
                });
            }
            for (key, entry) in plan.entries {
                stand_ins.remove(&key);
                stand_ins.extend(entry.map(|entry| (key, *entry.stand_in.unwrap())));
            }
            table = wanted;
            let mut used = BTreeSet::new();
            for ((key, real), shown) in table.iter().zip(stand_ins.values()) {
                for (real, shown) in [(&real.internal, &shown.internal), (&real.external, &shown.external)] {
                    let service = virtuals.service_behind(key, shown);
                    assert!(service.map_or(real == shown, |service| ipvs[&service].iter().eq(real.backends())));
                    used.extend(service);
                }
            }
            assert!(used.iter().eq(ipvs.keys()));
        }
    }
}
