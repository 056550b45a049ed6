//! An optional way out for pods, which changes nothing on the machine.
//!
//! slirp4netns gives the hub a default route whose packets it turns into ordinary sockets of the machine. So
//! the cluster gets what any program there gets, over IPv4, but for the machine's own loopback.

use std::net::Ipv4Addr;
use std::process::Command;

use anyhow::{Context, ensure};

use super::host::Namespaces;
use super::layout::Layout;
use super::topology::{Family, Host};

pub(super) const PROGRAM: &str = "slirp4netns";
const LINK: &str = "egress";
/// Its standard input is the hub's network namespace.
pub(super) const ARGUMENTS: [&str; 5] =
    ["--configure", "--disable-host-loopback", "--netns-type=path", "/proc/self/fd/0", LINK];
/// Where it stands in for the machine's resolver.
pub(super) const RESOLVER: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 3);

/// It knows only one client, so all leave as the hub. What is meant for a pod or a service never leaves.
pub(super) async fn install_rules(layout: &Layout, hub: Host) -> anyhow::Result<()> {
    let rules = format!(
        "add table ip keelson-egress; \
         add chain ip keelson-egress out {{ type nat hook postrouting priority srcnat; }}; \
         add rule ip keelson-egress out oifname {LINK} ip daddr {{ {}, {} }} drop; \
         add rule ip keelson-egress out oifname {LINK} masquerade",
        Family::V4.pods(),
        Family::V4.services(),
    );
    let namespaces = Namespaces::of(layout, hub).await?;
    let output = namespaces.enter(|| Command::new("nft").arg(rules).output()).context("cannot run nft")?;
    ensure!(output.status.success(), "cannot set up egress: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}
