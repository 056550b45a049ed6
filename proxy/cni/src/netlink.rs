//! Links, addresses, routes and neighbours of one network namespace.

mod queue;

use std::fs::File;
use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::AsRawFd;

use futures::TryStreamExt;
use ipnet::IpNet;
use netlink_packet_route::address::{AddressAttribute, AddressHeaderFlags};
use netlink_packet_route::link::{InfoData, InfoVeth, LinkAttribute, LinkFlags, LinkMessage};
use netlink_packet_route::neighbour::NeighbourFlags;
use netlink_packet_route::route::{RouteAddress, RouteAttribute, RouteMessage, RouteProtocol, RouteScope};
use nix::errno::Errno;
use nix::sched::{CloneFlags, setns};
use rtnetlink::{Handle, LinkBridge, LinkUnspec, LinkVeth, LinkVxlan, NeighbourAddRequest, RouteMessageBuilder};

/// The routing protocol number that marks the routes between nodes, so that they can be told from anyone else's.
const BETWEEN_NODES: RouteProtocol = RouteProtocol::Other(75);

const VXLAN_ID: u32 = 75;
const VXLAN_PORT: u16 = 4789;

/// A netlink request that the kernel refused.
#[derive(Debug, thiserror::Error)]
#[error("cannot {step}: {cause}")]
pub struct Error {
    step: String,
    cause: io::Error,
}

impl Error {
    fn is(&self, errno: Errno) -> bool {
        self.cause.raw_os_error() == Some(errno as i32)
    }
}

fn failed(step: String) -> impl FnOnce(rtnetlink::Error) -> Error {
    move |error| match error {
        rtnetlink::Error::NetlinkError(message) => Error { step, cause: message.to_io() },
        other => Error { step, cause: io::Error::other(other) },
    }
}

/// An Ethernet address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mac(pub [u8; 6]);

impl std::fmt::Display for Mac {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}

/// A network interface that exists.
#[derive(Clone, Debug)]
pub struct Link {
    name: String,
    index: u32,
    pub mtu: u32,
    pub(crate) is_up: bool,
}

/// One end of a veth pair that is to be made.
#[derive(Clone, Copy, Debug)]
pub struct End<'a> {
    pub name: &'a str,
    pub mac: Mac,
}

/// A route through a neighbour.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route {
    pub to: IpNet,
    pub via: IpAddr,
}

impl Route {
    /// The route that sends everything else of `gateway`'s family to it.
    pub fn default_via(gateway: IpAddr) -> Self {
        Self { to: IpNet::new_assert(gateway, 0).trunc(), via: gateway }
    }

    fn message(self) -> Result<RouteMessageBuilder<IpAddr>, Error> {
        route_to(self.to)?.gateway(self.via).map_err(|error| invalid_route(self.to, error))
    }

    fn read(message: &RouteMessage) -> Option<Self> {
        let ip = |address: &RouteAddress| match address {
            RouteAddress::Inet(ip) => Some(IpAddr::from(*ip)),
            RouteAddress::Inet6(ip) => Some(IpAddr::from(*ip)),
            _ => None,
        };
        let (mut to, mut via) = (None, None);
        for attribute in &message.attributes {
            match attribute {
                RouteAttribute::Destination(address) => to = ip(address),
                RouteAttribute::Gateway(address) => via = ip(address),
                _ => {}
            }
        }
        Some(Self { to: IpNet::new(to?, message.header.destination_prefix_length).ok()?, via: via? })
    }
}

fn route_to(to: IpNet) -> Result<RouteMessageBuilder<IpAddr>, Error> {
    let route = RouteMessageBuilder::<IpAddr>::new().destination_prefix(to.addr(), to.prefix_len());
    route.map_err(|error| invalid_route(to, error))
}

fn invalid_route(to: IpNet, error: impl ToString) -> Error {
    Error { step: format!("describe the route to {to}"), cause: io::Error::other(error.to_string()) }
}

/// A routing socket. It stays in the namespace in which it was opened, whichever thread uses it.
pub struct Netlink(Handle);

impl Netlink {
    /// Opens the caller's own namespace.
    pub fn open() -> Result<Self, Error> {
        let (connection, handle, _) =
            rtnetlink::new_connection().map_err(|cause| Error { step: "open a netlink socket".into(), cause })?;
        tokio::spawn(connection);
        Ok(Self(handle))
    }

    /// Opens the network namespace that `namespace` refers to.
    pub fn open_in(namespace: &File) -> Result<Self, Error> {
        let runtime = tokio::runtime::Handle::current();
        let opened = within(namespace, || {
            let _guard = runtime.enter();
            Ok(Self::open())
        });
        opened.map_err(|cause| Error { step: "enter the network namespace".into(), cause })?
    }

    pub async fn link(&self, name: &str) -> Result<Link, Error> {
        let step = || format!("find link {name}");
        let found = self.0.link().get().match_name(name).execute().try_next().await.map_err(failed(step()))?;
        let message = found.ok_or_else(|| Error { step: step(), cause: Errno::ENODEV.into() })?;
        let is_up = message.header.flags.contains(LinkFlags::Up);
        Ok(Link { name: name.into(), index: message.header.index, mtu: mtu_of(&message).unwrap_or_default(), is_up })
    }

    /// The MTU of the link that holds `address`, if any does.
    pub async fn mtu_at(&self, address: IpAddr) -> Result<Option<u32>, Error> {
        let step = || format!("find the link of {address}");
        let held = self.0.address().get().set_address_filter(address).execute().try_collect::<Vec<_>>().await;
        let Some(index) = held.map_err(failed(step()))?.first().map(|held| held.header.index) else { return Ok(None) };
        let link = self.0.link().get().match_index(index).execute().try_next().await.map_err(failed(step()))?;
        Ok(link.as_ref().and_then(mtu_of))
    }

    /// Makes a veth pair with one end here, already up, and the other in `namespace`.
    pub async fn add_veth(&self, here: End<'_>, there: End<'_>, namespace: &File, mtu: u32) -> Result<Link, Error> {
        let peer = LinkUnspec::new_with_name(there.name).address(there.mac.0.into()).mtu(mtu);
        let peer = InfoData::Veth(InfoVeth::Peer(peer.setns_by_fd(namespace.as_raw_fd()).build()));
        let pair = LinkVeth::new(here.name, there.name).address(here.mac.0.into()).mtu(mtu).up().set_info_data(peer);
        self.0.link().add(pair.build()).execute().await.map_err(failed(format!("add veth {}", here.name)))?;
        self.link(here.name).await
    }

    /// Makes a bridge. Its address is fixed, or it would change as ports join and strand neighbours' caches.
    pub async fn add_bridge(&self, name: &str, mac: Mac) -> Result<Link, Error> {
        let bridge = LinkBridge::new(name).address(mac.0.into()).up().build();
        self.0.link().add(bridge).execute().await.map_err(failed(format!("add bridge {name}")))?;
        self.link(name).await
    }

    /// Makes a VXLAN link that sends only to the peers that it is told of.
    pub async fn add_vxlan(&self, name: &str, mac: Mac, over_ipv6: bool, mtu: u32) -> Result<Link, Error> {
        let link = LinkVxlan::new(name, VXLAN_ID).port(VXLAN_PORT).learning(false).address(mac.0.into()).mtu(mtu).up();
        let link = if over_ipv6 { link.local6(Ipv6Addr::UNSPECIFIED) } else { link };
        self.0.link().add(link.build()).execute().await.map_err(failed(format!("add VXLAN link {name}")))?;
        self.link(name).await
    }

    /// The neighbour that gives `inner` its Ethernet address, and the entry that sends that to `outer`.
    fn tunnel_peer(&self, link: &Link, inner: IpAddr, mac: Mac, outer: IpAddr) -> [NeighbourAddRequest; 2] {
        let forwarding =
            self.0.neighbours().add_bridge(link.index, &mac.0).destination(outer).flags(NeighbourFlags::Own);
        [self.0.neighbours().add(link.index, inner).link_layer_address(&mac.0), forwarding]
    }

    pub(crate) async fn add_tunnel_peer(
        &self,
        link: &Link,
        inner: IpAddr,
        mac: Mac,
        outer: IpAddr,
    ) -> Result<(), Error> {
        for entry in self.tunnel_peer(link, inner, mac, outer) {
            entry.replace().execute().await.map_err(failed(format!("add the tunnel to {outer}")))?;
        }
        Ok(())
    }

    pub(crate) async fn delete_tunnel_peer(
        &self,
        link: &Link,
        inner: IpAddr,
        mac: Mac,
        outer: IpAddr,
    ) -> Result<(), Error> {
        for mut entry in self.tunnel_peer(link, inner, mac, outer) {
            let deleted = self.0.neighbours().del(entry.message_mut().clone()).execute().await;
            match deleted.map_err(failed(format!("delete the tunnel to {outer}"))) {
                Err(error) if !error.is(Errno::ENOENT) => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    pub async fn join_bridge(&self, port: &Link, bridge: &Link) -> Result<(), Error> {
        let change = LinkUnspec::new_with_index(port.index).controller(bridge.index).build();
        self.0.link().set(change).execute().await.map_err(failed(format!("add {} to {}", port.name, bridge.name)))
    }

    pub async fn bring_up(&self, name: &str) -> Result<Link, Error> {
        let link = self.link(name).await?;
        let change = LinkUnspec::new_with_index(link.index).up().build();
        self.0.link().set(change).execute().await.map_err(failed(format!("bring {name} up")))?;
        Ok(link)
    }

    /// Deletes a link with its addresses and routes. One that is gone already is no error.
    pub async fn delete_link(&self, name: &str) -> Result<(), Error> {
        let deleted = self.0.link().del_with_message(LinkUnspec::new_with_name(name).build()).execute().await;
        match deleted.map_err(failed(format!("delete link {name}"))) {
            Err(error) if error.is(Errno::ENODEV) => Ok(()),
            other => other,
        }
    }

    /// Adds an address that can be used at once: each is handed out only once, so duplicate detection is skipped.
    pub async fn add_address(&self, link: &Link, address: IpNet) -> Result<(), Error> {
        let mut request = self.0.address().add(link.index, address.addr(), address.prefix_len()).replace();
        if address.addr().is_ipv6() {
            request.message_mut().header.flags |= AddressHeaderFlags::Nodad;
        }
        request.execute().await.map_err(failed(format!("add address {address} to {}", link.name)))
    }

    /// Deletes an address from whichever links hold it.
    pub async fn delete_address(&self, address: IpAddr) -> Result<(), Error> {
        let step = || format!("delete address {address}");
        let held = self.0.address().get().set_address_filter(address).execute().try_collect::<Vec<_>>().await;
        for message in held.map_err(failed(step()))? {
            self.0.address().del(message).execute().await.map_err(failed(step()))?;
        }
        Ok(())
    }

    /// The networks that this host has an address on.
    pub(crate) async fn networks(&self) -> Result<Vec<IpNet>, Error> {
        let networks = self.0.address().get().execute().try_filter_map(|held| async move {
            Ok(held.attributes.iter().find_map(|attribute| match attribute {
                AddressAttribute::Address(address) => IpNet::new(*address, held.header.prefix_len).ok(),
                _ => None,
            }))
        });
        networks.try_collect().await.map_err(failed("list addresses".into()))
    }

    /// Records a neighbour for good, so that a first packet waits for no address resolution.
    pub async fn add_neighbour(&self, link: &Link, address: IpAddr, mac: Mac) -> Result<(), Error> {
        let request = self.0.neighbours().add(link.index, address).link_layer_address(&mac.0).replace();
        request.execute().await.map_err(failed(format!("add neighbour {address} on {}", link.name)))
    }

    /// Routes one address straight out of `link`.
    pub async fn route_on_link(&self, link: &Link, address: IpAddr) -> Result<(), Error> {
        let route = route_to(address.into())?.output_interface(link.index).scope(RouteScope::Link);
        self.replace(route, address.into()).await
    }

    pub async fn add_route(&self, route: Route) -> Result<(), Error> {
        self.replace(route.message()?, route.to).await
    }

    pub(crate) async fn add_node_route(&self, route: Route, tunnel: Option<&Link>) -> Result<(), Error> {
        let message = route.message()?.protocol(BETWEEN_NODES);
        let message = match tunnel {
            Some(link) => message.output_interface(link.index).onlink(),
            None => message,
        };
        self.replace(message, route.to).await
    }

    pub(crate) async fn delete_node_route(&self, route: Route) -> Result<(), Error> {
        let request = self.0.route().del(route.message()?.protocol(BETWEEN_NODES).build());
        request.execute().await.map_err(failed(format!("delete the route to {}", route.to)))
    }

    /// The routes that [`Self::add_node_route`] made, in this process or an earlier one.
    pub(crate) async fn node_routes(&self) -> Result<Vec<Route>, Error> {
        let all = self.0.route().get(RouteMessageBuilder::<IpAddr>::new().build()).execute();
        let ours = all.try_filter_map(|route| async move {
            Ok(Route::read(&route).filter(|_| route.header.protocol == BETWEEN_NODES))
        });
        ours.try_collect().await.map_err(failed("list routes".into()))
    }

    async fn replace(&self, route: RouteMessageBuilder<IpAddr>, to: IpNet) -> Result<(), Error> {
        self.0.route().add(route.build()).replace().execute().await.map_err(failed(format!("add a route to {to}")))
    }
}

fn mtu_of(link: &LinkMessage) -> Option<u32> {
    link.attributes.iter().find_map(|attribute| match attribute {
        LinkAttribute::Mtu(mtu) => Some(*mtu),
        _ => None,
    })
}

/// Runs `work` in a network namespace. The caller stays where it is.
pub fn within<T: Send>(namespace: &File, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    on_own_thread(|| {
        setns(namespace, CloneFlags::CLONE_NEWNET)?;
        work()
    })
}

/// Namespaces belong to a thread, so whatever `work` enters ends with it.
pub fn on_own_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    std::thread::scope(|scope| {
        let visitor = std::thread::Builder::new().spawn_scoped(scope, work)?;
        visitor.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
