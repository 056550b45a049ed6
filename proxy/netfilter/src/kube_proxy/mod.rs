//! What kube-proxy has put into the kernel, in any of its modes, and how to remove it without ending a connection.

mod chains;
mod virtual_services;

use keelson_dataplane::{Error, Family, Result};

use self::chains::Backend;
use crate::dataplane::Ruleset;
use crate::netlink::Socket;
use crate::nftables::{self, Table};

/// kube-proxy's table in its nftables mode.
const TABLE: &str = "kube-proxy";

/// One self-contained part of kube-proxy's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Part {
    Chains(Family, Backend),
    Table(Family),
    VirtualServices,
}

/// All that is left of kube-proxy in this network namespace.
#[derive(Debug)]
pub struct KubeProxyRules(Vec<Part>);

impl KubeProxyRules {
    /// Starts no program, unless the legacy iptables backend is in use.
    pub fn find() -> Option<Self> {
        let (mut socket, mut parts) = (Socket::netfilter(), Vec::new());
        for family in Family::ALL {
            let backends = Backend::ALL.into_iter().filter(|backend| backend.has_kube_proxy(family, &mut socket));
            parts.extend(backends.map(|backend| Part::Chains(family, backend)));
            parts.extend(nftables::has_chain(&mut socket, family, TABLE, "services").then_some(Part::Table(family)));
        }
        parts.extend(virtual_services::exist().then_some(Part::VirtualServices));
        (!parts.is_empty()).then_some(Self(parts))
    }

    /// Whether only virtual services remain, which stay until their last connection ends.
    pub fn is_draining(&self) -> bool {
        self.0 == [Part::VirtualServices]
    }

    /// Leaves the nftables mode draining. Conntrack translates the flows that kube-proxy's rules began only while some
    /// NAT hook is registered, and the eBPF mode has none.
    pub fn keep_flows_translated(&self) -> Result<()> {
        let is_used = |family: &Family| {
            self.0.iter().any(|part| matches!(part, Part::Chains(own, _) | Part::Table(own) if own == family))
        };
        Family::ALL.into_iter().filter(is_used).try_for_each(|family| Table::new(family, ()).drain())
    }

    pub fn remove(self) -> Result<()> {
        self.0.into_iter().try_for_each(|part| {
            let removed = match part {
                Part::Chains(family, backend) => backend.remove_kube_proxy(family),
                Part::Table(family) => nftables::delete_table(&mut Socket::netfilter(), family, TABLE),
                Part::VirtualServices => virtual_services::remove_idle(),
            };
            removed.map_err(|error| Error::failed("remove kube-proxy's rules", error))
        })
    }
}
