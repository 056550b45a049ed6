//! The IPVS mode: IPVS picks the backend, and conntrack carries the flow.
//!
//! An nftables table like that of the nftables mode does what IPVS cannot (source ranges, refusal, masquerade, a
//! separate target for outside clients), and sends a first packet to a virtual service on one private address. IPVS
//! schedules it, and writes the backend into the flow's conntrack entry. So no service address is the node's: none
//! answers ARP or exposes the node's own ports, and a connection outlives its server and its service.

mod kernel;
mod plan;
mod route;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv6Addr};
use std::process::{Command, Stdio};
use std::{fmt, io};

use keelson_dataplane::{
    Change, Error, Family, FrontendKey, Frontends, KernelEntry, Mode, Presence, Result, Settings, Target,
};

use self::kernel::Servers;
pub(crate) use self::kernel::{Kernel, Operation};
use self::plan::Virtuals;
use crate::dataplane::Ruleset;
use crate::nftables::Table;

/// How IPVS picks among backends. Each is a kernel module, `ip_vs_NAME`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Scheduler {
    #[default]
    Rr,
    Wrr,
    Lc,
    Wlc,
    Lblc,
    Lblcr,
    Sh,
    Dh,
    Sed,
    Nq,
    Mh,
    Fo,
    Ovf,
    Twos,
}

impl fmt::Display for Scheduler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// Where the virtual services are. No packet carries it beyond the node.
fn virtual_ip(family: Family) -> IpAddr {
    match family {
        Family::V4 => [169, 254, 107, 1].into(),
        Family::V6 => Ipv6Addr::new(0xfd6b, 0x6565, 0x6c73, 0, 0, 0, 0, 1).into(),
    }
}

pub struct Balancer {
    ip: IpAddr,
    scheduler: Scheduler,
    table: Table,
    virtuals: Virtuals,
    kernel: Kernel,
}

fn listing(error: io::Error) -> Error {
    Error::failed("list the IPVS services", error)
}

impl Balancer {
    /// Our virtual services, with the names of their schedulers.
    fn services(&mut self) -> Result<BTreeMap<FrontendKey, String>> {
        let mut services = self.kernel.services().map_err(listing)?;
        services.retain(|service, _| service.ip == self.ip);
        Ok(services)
    }

    fn servers(&mut self, service: &FrontendKey) -> Result<Servers> {
        self.kernel.servers(service).map_err(listing)
    }

    fn change(&mut self, operations: &[(FrontendKey, Operation)]) -> Result<()> {
        self.kernel.change(operations).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => Error::failed(format!("use the IPVS scheduler {}", self.scheduler), error),
            _ => Error::failed("change the IPVS services", error),
        })
    }

    fn route(&self, on: bool) -> Result<()> {
        route::set_local(self.ip, on)
            .map_err(|error| Error::failed(format!("change the local route to {}", self.ip), error))
    }

    /// Takes over the kernel's virtual services for the frontends that stay, and returns the others.
    fn adopt(&mut self, frontends: &Frontends) -> Result<BTreeSet<FrontendKey>> {
        let (mut found, mut corrections) = (BTreeMap::new(), Vec::new());
        for (service, scheduler) in self.services()? {
            let servers = self.servers(&service)?;
            corrections.extend(
                (scheduler != self.scheduler.to_string()).then_some((service, Operation::SetScheduler(self.scheduler))),
            );
            let idle = servers.iter().filter(|(_, server)| server.weight == 0);
            corrections.extend(idle.map(|(backend, _)| (service, Operation::ResetServer(*backend))));
            found.insert(service, servers.into_keys().collect());
        }
        self.change(&corrections)?;
        Ok(self.virtuals.adopt(found, self.table.read()?.iter().filter(|(key, _)| frontends.contains_key(key))))
    }

    fn remove_services(&mut self) -> Result<()> {
        let deletions: Vec<_> =
            self.services()?.into_keys().map(|service| (service, Operation::DeleteService)).collect();
        self.change(&deletions)?;
        self.route(false)
    }
}

/// Without the first, IPVS would not tell conntrack its choice. Without the second, a client that reuses a port would
/// wait on a server that is gone.
fn tune() -> Result<()> {
    ["conntrack", "expire_nodest_conn"].into_iter().try_for_each(|name| {
        let path = format!("/proc/sys/net/ipv4/vs/{name}");
        let is_on = std::fs::read(&path).is_ok_and(|value| value.starts_with(b"1"));
        if is_on {
            Ok(())
        } else {
            std::fs::write(&path, "1").map_err(|error| Error::failed(format!("turn on {path}"), error))
        }
    })
}

impl Ruleset for Balancer {
    const MODE: Mode = Mode::Ipvs;
    type Options = Scheduler;

    fn new(family: Family, scheduler: Scheduler) -> Self {
        let ip = virtual_ip(family);
        let table = Table::before_ipvs(ip);
        Self { ip, scheduler, table, virtuals: Virtuals::new(ip, scheduler), kernel: Kernel::new() }
    }

    fn probe(&mut self) -> Result<()> {
        if self.kernel.id().is_err() {
            // The kernel loads schedulers on demand, but not IPVS itself. What counts is the second look.
            _ = Command::new("modprobe").arg("ip_vs").stderr(Stdio::null()).status();
        }
        self.kernel.id().map_err(|_| Error::failed("find IPVS in the kernel", "it needs the module ip_vs"))?;
        self.table.probe()
    }

    fn presence(&mut self) -> Result<Presence> {
        self.table.presence()
    }

    fn sync(&mut self, settings: &Settings, frontends: Frontends) -> Result<()> {
        tune()?;
        self.route(true)?;
        let orphans = self.adopt(&frontends)?;
        let plan = self.virtuals.plan(frontends.into_iter().map(|(key, frontend)| (key, Some(frontend))), orphans)?;
        self.change(&plan.first)?;
        self.table.sync_entries(settings, plan.entries)?;
        self.change(&plan.last)
    }

    fn apply(&mut self, settings: &Settings, changes: &[&Change]) -> Result<()> {
        let changes = changes.iter().map(|change| (change.key, change.frontend.clone()));
        let plan = self.virtuals.plan(changes, BTreeSet::new())?;
        self.change(&plan.first)?;
        self.table.apply_entries(settings, plan.entries)?;
        self.change(&plan.last)
    }

    fn is_intact(&mut self) -> Result<bool> {
        let flushed = match self.virtuals.any().copied() {
            Some(witness) => self.servers(&witness)?.is_empty(),
            None => false,
        };
        Ok(!flushed && self.table.is_intact()?)
    }

    fn is_all_in_nf_tables(&self) -> bool {
        false
    }

    fn read(&mut self) -> Result<Frontends> {
        let mut frontends = self.table.read()?;
        for (key, frontend) in &mut frontends {
            let is_shared = frontend.internal == frontend.external;
            for target in
                [&mut frontend.internal, &mut frontend.external].into_iter().take(if is_shared { 1 } else { 2 })
            {
                if let Some(service) = self.virtuals.service_behind(key, target) {
                    let weighted = self.servers(&service)?.into_iter().filter(|(_, server)| server.weight > 0);
                    *target = Target::backends_or(weighted.map(|(backend, _)| backend), Target::Refuse);
                }
            }
            if is_shared {
                frontend.external = frontend.internal.clone();
            }
        }
        Ok(frontends)
    }

    fn entries(&mut self, key: &FrontendKey) -> Result<Vec<KernelEntry>> {
        let mut entries = self.table.entries(key)?;
        let Some(frontend) = self.table.read()?.remove(key) else { return Ok(entries) };
        let own = [&frontend.internal, &frontend.external].map(|target| self.virtuals.service_behind(key, target));
        for (service, scheduler) in self.services()?.into_iter().filter(|(service, _)| own.contains(&Some(*service))) {
            entries.extend(self.servers(&service)?.into_iter().map(|(backend, it)| KernelEntry {
                place: format!("virtual service {service} ({scheduler})"),
                text: format!("{backend} weight {}, {} active and {} inactive", it.weight, it.active, it.inactive),
            }));
        }
        Ok(entries)
    }

    fn drain(&mut self) -> Result<()> {
        self.table.drain()?;
        self.remove_services()
    }

    fn cleanup(&mut self) -> Result<()> {
        self.table.cleanup()?;
        if self.kernel.id().is_ok() { self.remove_services() } else { Ok(()) }
    }
}
