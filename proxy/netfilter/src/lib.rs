//! The iptables, nftables and IPVS dataplanes.
//!
//! All pick a backend for a flow's first packet in the NAT hooks, and leave the rest of the flow to conntrack. Each is
//! a `Ruleset` for one address family; `Netfilter` joins two of those into a dataplane. A frontend becomes rules or set
//! elements through a pure function, and comes back from the kernel through its inverse. `kube_proxy` removes what
//! that program left, and [`set_barrier`] closes pods for which network policies cannot be programmed.

mod addresses;
mod conntrack;
mod dataplane;
mod generation;
mod iptables;
mod ipvs;
mod kube_proxy;
mod loopback;
mod netlink;
mod nftables;
#[cfg(test)]
mod samples;
mod sockets;

pub use addresses::node_addresses;
pub use conntrack::{Connection, masqueraded_flows};
pub use ipvs::Scheduler;
pub use kube_proxy::KubeProxyRules;
pub use nftables::{Closed, set_barrier};

/// One `iptables-restore --noflush` for each batch, and a dispatch tree over address prefixes.
pub type Iptables = dataplane::Netfilter<iptables::Tables>;

/// One table for each family, programmed over netlink: a change touches set elements only.
pub type Nftables = dataplane::Netfilter<nftables::Table>;

/// IPVS picks the backends, behind an nftables table that does the rest.
pub type Ipvs = dataplane::Netfilter<ipvs::Balancer>;

/// The packet mark that asks for masquerade. It is kube-proxy's, which network plugins know to avoid.
const MASQUERADE_MARK: u32 = 0x4000;

/// The version of the layout in the kernel, kept in the name of an empty chain.
const FORMAT: &str = "1";

/// Refuses rules that a later release wrote, whose meaning this one cannot know.
fn check_format<'a>(chains: impl IntoIterator<Item = &'a String>, prefix: &str) -> keelson_dataplane::Result<()> {
    match chains.into_iter().filter_map(|chain| chain.strip_prefix(prefix)).find(|format| *format != FORMAT) {
        Some(format) => Err(keelson_dataplane::Error::failed(
            "adopt the rules in the kernel",
            format!("their format is {format}, not {FORMAT}; `keelson proxy cleanup` removes them"),
        )),
        None => Ok(()),
    }
}
