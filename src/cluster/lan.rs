//! The network between the hosts: a bridge on the hub, which is everyone's default route and has none itself.
//! So a packet for an unknown address dies there, and never reaches the machine.

use keelson_cni::netlink::{End, Link, Mac, Netlink, Route};

use super::host::Namespaces;
use super::layout::Layout;
use super::spec::Spec;
use super::topology::Host;

const MTU: u32 = 1500;

pub(super) async fn connect(layout: &Layout, spec: &Spec) -> anyhow::Result<()> {
    let hub = Netlink::open_in(&Namespaces::of(layout, spec.hub()).await?.network()?)?;
    let bridge = hub.add_bridge("lan", spec.hub().mac()).await?;
    configure(&hub, &bridge, spec, spec.hub()).await?;
    for host in spec.hosts().filter(|host| *host != spec.hub()) {
        let namespace = Namespaces::of(layout, host).await?.network()?;
        let port = End { name: &format!("lan{}", host.station()), mac: Mac([0x02, 0, 0, 0, 1, host.station()]) };
        let port = hub.add_veth(port, End { name: "eth0", mac: host.mac() }, &namespace, MTU).await?;
        hub.join_bridge(&port, &bridge).await?;

        let spoke = Netlink::open_in(&namespace)?;
        configure(&spoke, &spoke.bring_up("eth0").await?, spec, host).await?;
        for family in spec.ip_family.each() {
            spoke.add_route(Route::default_via(spec.hub().ip(family))).await?;
        }
    }
    Ok(())
}

async fn configure(netlink: &Netlink, link: &Link, spec: &Spec, host: Host) -> anyhow::Result<()> {
    netlink.bring_up("lo").await?;
    for family in spec.ip_family.each() {
        netlink.add_address(link, host.address(family)).await?;
    }
    Ok(())
}
