//! VXLAN to the nodes with which this one shares no link.
//!
//! Nothing is learnt or flooded, and nodes publish nothing. A range's own first address stands for its node inside the
//! tunnel, and the node's Ethernet address follows from its name, so every entry is worked out from the Nodes alone.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use ring::digest::{SHA256, digest};

use crate::netlink::{Error, Link, Mac, Netlink};

pub(crate) const LINK: &str = "keelson-vxlan";

/// A range of another node that is reached through the tunnel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Peer {
    pub(crate) range: IpNet,
    pub(crate) mac: Mac,
    /// Where its packets are sent.
    pub(crate) address: IpAddr,
}

pub(crate) fn mac_of(node: &str) -> Mac {
    // The first byte marks it as local, and not a group's.
    let mut mac = [0x02; 6];
    mac[1..].copy_from_slice(&digest(&SHA256, node.as_bytes()).as_ref()[..5]);
    Mac(mac)
}

/// What the outer headers leave of a link's MTU.
pub(crate) fn inner_mtu(outer: u32, address: IpAddr) -> u32 {
    outer.saturating_sub(if address.is_ipv4() { 50 } else { 70 })
}

/// Remembers what it has told the kernel, so that the work follows the nodes that changed.
#[derive(Default)]
pub(crate) struct Tunnel {
    installed: BTreeSet<Peer>,
}

impl Tunnel {
    /// Makes the link, unless it is there. This node's packets leave it from the first address of `ranges`, so that
    /// the answers come back through it.
    pub(crate) async fn open(
        &mut self,
        netlink: &Netlink,
        node: &str,
        address: IpAddr,
        ranges: &[IpNet],
        mtu: u32,
    ) -> Result<Link, Error> {
        let link = match netlink.link(LINK).await {
            Ok(link) if link.mtu == mtu && link.is_up => link,
            _ => {
                self.close(netlink).await?;
                netlink.add_vxlan(LINK, mac_of(node), address.is_ipv6(), mtu).await?
            }
        };
        for range in ranges {
            netlink.add_address(&link, range.addr().into()).await?;
        }
        Ok(link)
    }

    pub(crate) async fn lead_to(
        &mut self,
        netlink: &Netlink,
        link: &Link,
        peers: &BTreeSet<Peer>,
    ) -> Result<(), Error> {
        for gone in Vec::from_iter(self.installed.difference(peers).copied()) {
            netlink.delete_tunnel_peer(link, gone.range.addr(), gone.mac, gone.address).await?;
            // A node's two ranges share one forwarding entry, which has now gone for both.
            self.installed.retain(|peer| *peer != gone && !(peer.mac == gone.mac && peers.contains(peer)));
        }
        for peer in Vec::from_iter(peers.difference(&self.installed).copied()) {
            netlink.add_tunnel_peer(link, peer.range.addr(), peer.mac, peer.address).await?;
            self.installed.insert(peer);
        }
        Ok(())
    }

    /// For when the kernel has lost routes, and so may have lost these too.
    pub(crate) fn doubt(&mut self, range: IpNet, peers: &BTreeSet<Peer>) {
        self.installed.retain(|peer| peer.range != range || !peers.contains(peer));
    }

    pub(crate) async fn close(&mut self, netlink: &Netlink) -> Result<(), Error> {
        self.installed.clear();
        netlink.delete_link(LINK).await
    }
}
