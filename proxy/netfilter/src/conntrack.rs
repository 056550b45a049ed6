//! The kernel's table of flows, over netlink.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;

use keelson_dataplane::{Backend, Change, Error, Family, Frontend, FrontendKey, Protocol, Result};

use crate::netlink::{ACK, Attributes, DUMP, Socket, Writer, family_number, ip_from, octets};

const FLOW_COUNT: &str = "/proc/sys/net/netfilter/nf_conntrack_count";
const CREATE_ONLY: u16 = (libc::NLM_F_CREATE | libc::NLM_F_EXCL) as u16;
/// kube-proxy's default for an idle connection. The first packet replaces it with the node's own.
const ESTABLISHED_SECONDS: u32 = 24 * 60 * 60;

// From <linux/netfilter/nfnetlink_conntrack.h>.
const NEW: u16 = 0x0100;
const GET: u16 = 0x0101;
const DELETE: u16 = 0x0102;
const TUPLE_ORIGINAL: u16 = 1;
const TUPLE_REPLY: u16 = 2;
const STATUS: u16 = 3;
const PROTOCOL_INFO: u16 = 4;
const TIMEOUT: u16 = 7;
const ID: u16 = 12;
const ZONE: u16 = 18;
const FILTER: u16 = 25;
const FILTER_ORIGINAL: u16 = 1;
const FILTER_BY_PROTOCOL: u32 = 1 << 3;
const TUPLE_IP: u16 = 1;
const TUPLE_PROTOCOL: u16 = 2;
const PROTOCOL_NUMBER: u16 = 1;
const INFO_TCP: u16 = 1;
const TCP_STATE: u16 = 1;
const TCP_FLAGS_ORIGINAL: u16 = 4;
const TCP_FLAGS_REPLY: u16 = 5;
const TCP_SACK_PERMITTED: u8 = 1 << 1;
const TCP_BE_LIBERAL: u8 = 1 << 3;
const TCP_ESTABLISHED: u8 = 3;
const TCP_TIME_WAIT: u8 = 7;
const TCP_CLOSE: u8 = 8;
const SEEN_REPLY: u32 = 1 << 1;
const ASSURED: u32 = 1 << 2;
const CONFIRMED: u32 = 1 << 3;
const SOURCE_NAT: u32 = 1 << 4;
pub(crate) const DESTINATION_NAT: u32 = 1 << 5;

/// The attribute numbers of one end of a tuple.
struct End {
    v4: u16,
    v6: u16,
    port: u16,
}

const SOURCE: End = End { v4: 1, v6: 3, port: 2 };
const DESTINATION: End = End { v4: 2, v6: 4, port: 3 };

struct Flow {
    dialled: FrontendKey,
    answering: Backend,
    /// Where the answers go.
    source: SocketAddr,
    status: u32,
    closed: bool,
}

impl Flow {
    fn parse(entry: Attributes) -> Option<Self> {
        let (original, reply) = (entry.get(TUPLE_ORIGINAL)?, entry.get(TUPLE_REPLY)?);
        let [protocol] = original.get(TUPLE_PROTOCOL)?.array(PROTOCOL_NUMBER)?;
        let tcp_state = entry.get(PROTOCOL_INFO).and_then(|info| info.get(INFO_TCP)?.array(TCP_STATE));
        Some(Self {
            dialled: FrontendKey::new(address(original, &DESTINATION)?, Protocol::from_number(protocol)?),
            answering: address(reply, &SOURCE)?.into(),
            source: address(reply, &DESTINATION)?,
            status: u32::from_be_bytes(entry.array(STATUS)?),
            closed: matches!(tcp_state, Some([TCP_TIME_WAIT | TCP_CLOSE])),
        })
    }

    /// A flow from before its frontend existed was never translated, and never would be: that is stale too.
    fn is_stale(&self, frontend: Option<&Frontend>) -> bool {
        match frontend {
            Some(frontend) => !frontend.has_backend(&self.answering),
            None => self.status & DESTINATION_NAT != 0,
        }
    }
}

fn address(tuple: Attributes, end: &End) -> Option<SocketAddr> {
    let ips = tuple.get(TUPLE_IP)?;
    let ip = ip_from(ips.get(end.v4).or_else(|| ips.get(end.v6))?.0)?;
    Some(SocketAddr::new(ip, u16::from_be_bytes(tuple.get(TUPLE_PROTOCOL)?.array(end.port)?)))
}

/// Deletes the UDP flows that these changes leave without their backend.
pub(crate) fn forget_stale_flows(changes: &[Change]) -> Result<()> {
    for family in Family::ALL {
        let own = changes.iter().filter(|change| change.key.protocol == Protocol::Udp && change.key.family() == family);
        let changed: HashMap<_, _> = own.map(|change| (change.key, change.frontend.as_ref())).collect();
        if !changed.is_empty() {
            forget(family, &changed).map_err(|error| Error::failed("delete stale UDP flows from conntrack", error))?;
        }
    }
    Ok(())
}

fn forget(family: Family, changed: &HashMap<FrontendKey, Option<&Frontend>>) -> io::Result<()> {
    let family = family_number(family);
    let mut list = Writer::default();
    list.message(GET, DUMP, family, |message| {
        let udp = [Protocol::Udp.number()];
        message.nest(TUPLE_ORIGINAL, |tuple| tuple.nest(TUPLE_PROTOCOL, |inner| inner.bytes(PROTOCOL_NUMBER, &udp)));
        message.nest(FILTER, |filter| filter.bytes(FILTER_ORIGINAL, &FILTER_BY_PROTOCOL.to_ne_bytes()));
    });
    let (mut socket, mut deletions) = (Socket::netfilter(), Vec::new());
    socket.exchange(&list, &mut |entry| {
        let Some(flow) = Flow::parse(entry) else { return };
        if changed.get(&flow.dialled).is_some_and(|frontend| flow.is_stale(*frontend)) {
            deletions.push(deletion(family, entry));
        }
    })?;
    for deletion in deletions {
        match socket.exchange(&deletion, &mut |_| {}) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

/// The id keeps a newer flow with the same tuple safe.
fn deletion(family: u8, entry: Attributes) -> Writer {
    let mut request = Writer::default();
    request.message(DELETE, ACK, family, |message| {
        for (kind, value) in entry.iter() {
            match kind {
                TUPLE_ORIGINAL => _ = message.bytes(kind | libc::NLA_F_NESTED as u16, value.0),
                ID | ZONE => _ = message.bytes(kind, value.0),
                _ => {}
            }
        }
    });
    request
}

/// How many open flows depend on a NAT hook. Conntrack does not record whose rule translated a flow.
pub(crate) fn open_translated_flows() -> Result<usize> {
    let mut count = 0;
    for_each_open_flow(|flow| count += usize::from(flow.status & (SOURCE_NAT | DESTINATION_NAT) != 0))?;
    Ok(count)
}

/// A flow's requests, as they are at one point of their way.
#[derive(Clone, Copy, Debug)]
pub struct Connection {
    pub protocol: Protocol,
    pub source: SocketAddr,
    pub destination: SocketAddr,
}

/// The open flows whose source conntrack replaces, by any program's rule, as they leave the node.
pub fn masqueraded_flows() -> Result<Vec<Connection>> {
    let mut flows = Vec::new();
    // Asking over netlink would load conntrack into a kernel that has no use for it.
    if std::fs::read_to_string(FLOW_COUNT).is_ok_and(|count| count.trim() != "0") {
        for_each_open_flow(|Flow { dialled, answering, source, status, .. }| {
            let flow = Connection { protocol: dialled.protocol, source, destination: answering.address() };
            flows.extend((status & SOURCE_NAT != 0).then_some(flow));
        })?;
    }
    Ok(flows)
}

fn for_each_open_flow(mut visit: impl FnMut(Flow)) -> Result<()> {
    let mut list = Writer::default();
    list.message(GET, DUMP, libc::AF_UNSPEC as u8, |_| {});
    let listed = Socket::netfilter().exchange(&list, &mut |entry| {
        Flow::parse(entry).into_iter().filter(|flow| !flow.closed).for_each(&mut visit);
    });
    listed.map_err(|error| Error::failed("list conntrack's flows", error))
}

/// Enters open TCP connections as conntrack would at their next packet, so that it gives no new flow their ports.
pub(crate) fn track(connections: impl Iterator<Item = Connection>) -> Result<()> {
    let mut socket = Socket::netfilter();
    for connection in connections {
        match socket.exchange(&creation(&connection), &mut |_| {}) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
                return Err(Error::failed("tell conntrack of the open connections", error));
            }
            _ => {}
        }
    }
    Ok(())
}

fn creation(&Connection { protocol, source, destination }: &Connection) -> Writer {
    let mut request = Writer::default();
    request.message(NEW, ACK | CREATE_ONLY, family_number(Family::of(source.ip())), |message| {
        message.nest(TUPLE_ORIGINAL, |inner| tuple(inner, protocol, [source, destination]));
        message.nest(TUPLE_REPLY, |inner| tuple(inner, protocol, [destination, source]));
        message.u32(STATUS, SEEN_REPLY | ASSURED | CONFIRMED).u32(TIMEOUT, ESTABLISHED_SECONDS);
        message.nest(PROTOCOL_INFO, |info| {
            info.nest(INFO_TCP, |tcp| {
                // Each is a value and its mask. The windows are unknown, so nothing may be judged by them.
                let flags = [TCP_SACK_PERMITTED | TCP_BE_LIBERAL; 2];
                tcp.bytes(TCP_STATE, &[TCP_ESTABLISHED])
                    .bytes(TCP_FLAGS_ORIGINAL, &flags)
                    .bytes(TCP_FLAGS_REPLY, &flags)
            })
        });
    });
    request
}

fn tuple(tuple: &mut Writer, protocol: Protocol, [source, destination]: [SocketAddr; 2]) -> &mut Writer {
    let ends = [(source, &SOURCE), (destination, &DESTINATION)];
    tuple.nest(TUPLE_IP, |ips| {
        ends.iter().fold(ips, |ips, (at, end)| ips.bytes(if at.is_ipv4() { end.v4 } else { end.v6 }, &octets(at.ip())))
    });
    tuple.nest(TUPLE_PROTOCOL, |ports| {
        let ports = ports.bytes(PROTOCOL_NUMBER, &[protocol.number()]);
        ends.iter().fold(ports, |ports, (at, end)| ports.bytes(end.port, &at.port().to_be_bytes()))
    })
}

/// A segment that conntrack calls invalid is not translated back, and its receiver answers with a reset. Dropping
/// invalid packets instead would break traffic that crosses the node in one direction only.
pub(crate) fn tolerate_segments_out_of_window() {
    // Read-only in some containers, and kernels since 6.1 let most such segments pass anyway.
    _ = std::fs::write("/proc/sys/net/netfilter/nf_conntrack_tcp_be_liberal", "1");
}

#[cfg(test)]
mod tests {
    use keelson_dataplane::Target;

    use super::*;

    #[test]
    fn only_flows_without_their_backend_are_stale() {
        let backend = |text: &str| Backend::from(text.parse::<SocketAddr>().unwrap());
        let (kept, gone, service) = (backend("10.244.0.2:53"), backend("10.244.0.3:53"), backend("10.96.0.10:53"));
        let frontend = Frontend::new(Target::backends_or([kept], Target::Refuse));
        for (name, answering, status, frontend, stale) in [
            ("backend remains", kept, DESTINATION_NAT, Some(&frontend), false),
            ("backend left", gone, DESTINATION_NAT, Some(&frontend), true),
            ("older than the frontend", service, 0, Some(&frontend), true),
            ("frontend deleted", kept, DESTINATION_NAT, None, true),
            ("never ours", service, 0, None, false),
        ] {
            let dialled = FrontendKey::new(service.address(), Protocol::Udp);
            let flow = Flow { dialled, answering, source: "10.244.0.9:40000".parse().unwrap(), status, closed: false };
            assert_eq!(flow.is_stale(frontend), stale, "{name}");
        }
    }
}
