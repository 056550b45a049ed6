//! Virtual services over generic netlink. The numbers are those of <linux/ip_vs.h>.

use std::collections::BTreeMap;
use std::io;

use keelson_dataplane::{Backend, Family, FrontendKey, Protocol};

use super::Scheduler;
use crate::netlink::{Attributes, DUMP, Socket, Writer, family_number, ip_from, octets};

const NEW_SERVICE: u8 = 1;
const SET_SERVICE: u8 = 2;
const DELETE_SERVICE: u8 = 3;
const GET_SERVICE: u8 = 4;
const NEW_SERVER: u8 = 5;
const SET_SERVER: u8 = 6;
const DELETE_SERVER: u8 = 7;
const GET_SERVER: u8 = 8;
const SERVICE: u16 = 1;
const SERVER: u16 = 2;
const SERVICE_FAMILY: u16 = 1;
const SERVICE_PROTOCOL: u16 = 2;
const SERVICE_ADDRESS: u16 = 3;
const SERVICE_PORT: u16 = 4;
const SERVICE_SCHEDULER: u16 = 6;
const SERVICE_FLAGS: u16 = 7;
const SERVICE_TIMEOUT: u16 = 8;
const SERVICE_NETMASK: u16 = 9;
const SERVER_ADDRESS: u16 = 1;
const SERVER_PORT: u16 = 2;
const SERVER_METHOD: u16 = 3;
const SERVER_WEIGHT: u16 = 4;
const SERVER_UPPER_THRESHOLD: u16 = 5;
const SERVER_LOWER_THRESHOLD: u16 = 6;
const SERVER_ACTIVE: u16 = 7;
const SERVER_INACTIVE: u16 = 8;
const METHOD_NAT: u32 = 0;
/// For `mh`: hash the port too, and fall back to another server.
const HASH_PORT_WITH_FALLBACK: u32 = 0x18;

pub(crate) enum Operation {
    AddService(Scheduler),
    SetScheduler(Scheduler),
    DeleteService,
    AddServer(Backend),
    /// Gives a server its weight back.
    ResetServer(Backend),
    DeleteServer(Backend),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Server {
    pub(crate) weight: u32,
    pub(crate) active: u32,
    pub(crate) inactive: u32,
}

pub(crate) type Servers = BTreeMap<Backend, Server>;

pub(crate) struct Kernel {
    socket: Socket,
    /// The number that generic netlink gave IPVS.
    id: Option<u16>,
}

fn padded(ip: std::net::IpAddr) -> Vec<u8> {
    let mut bytes = octets(ip);
    bytes.resize(16, 0);
    bytes
}

fn write_service<'a>(message: &'a mut Writer, key: &FrontendKey, scheduler: Option<Scheduler>) -> &'a mut Writer {
    message.nest(SERVICE, |service| {
        if let Some(scheduler) = scheduler {
            let flags = if scheduler == Scheduler::Mh { HASH_PORT_WITH_FALLBACK } else { 0 };
            let netmask = if key.ip.is_ipv4() { u32::MAX } else { 128 };
            service.text(SERVICE_SCHEDULER, &scheduler.to_string()).u32(SERVICE_TIMEOUT, 0);
            service.bytes(SERVICE_FLAGS, &[flags.to_ne_bytes(), [0xff; 4]].concat());
            service.bytes(SERVICE_NETMASK, &netmask.to_ne_bytes());
        }
        service.bytes(SERVICE_FAMILY, &u16::from(family_number(key.family())).to_ne_bytes());
        service.bytes(SERVICE_PROTOCOL, &u16::from(key.protocol.number()).to_ne_bytes());
        service.bytes(SERVICE_ADDRESS, &padded(key.ip)).bytes(SERVICE_PORT, &key.port.to_be_bytes())
    })
}

fn write_server(message: &mut Writer, backend: &Backend) {
    message.nest(SERVER, |server| {
        server.bytes(SERVER_ADDRESS, &padded(backend.ip)).bytes(SERVER_PORT, &backend.port.to_be_bytes());
        [(SERVER_METHOD, METHOD_NAT), (SERVER_WEIGHT, 1), (SERVER_UPPER_THRESHOLD, 0), (SERVER_LOWER_THRESHOLD, 0)]
            .into_iter()
            .fold(server, |server, (kind, value)| server.bytes(kind, &value.to_ne_bytes()))
    });
}

fn read_address(attributes: Attributes, family: Family, [ip, port]: [u16; 2]) -> Option<Backend> {
    let ip = ip_from(attributes.get(ip)?.0.get(..if family == Family::V4 { 4 } else { 16 })?)?;
    Some(Backend { ip, port: u16::from_be_bytes(attributes.array(port)?) })
}

fn read_service(message: Attributes) -> Option<(FrontendKey, String)> {
    let service = message.get(SERVICE)?;
    let number = |kind| u8::try_from(u16::from_ne_bytes(service.array(kind)?)).ok();
    let family = Family::ALL.into_iter().find(|family| number(SERVICE_FAMILY) == Some(family_number(*family)))?;
    let address = read_address(service, family, [SERVICE_ADDRESS, SERVICE_PORT])?.address();
    let key = FrontendKey::new(address, Protocol::from_number(number(SERVICE_PROTOCOL)?)?);
    Some((key, service.text(SERVICE_SCHEDULER)?.into()))
}

fn read_server(message: Attributes, family: Family) -> Option<(Backend, Server)> {
    let server = message.get(SERVER)?;
    let number = |kind| server.array(kind).map(u32::from_ne_bytes);
    let state =
        Server { weight: number(SERVER_WEIGHT)?, active: number(SERVER_ACTIVE)?, inactive: number(SERVER_INACTIVE)? };
    Some((read_address(server, family, [SERVER_ADDRESS, SERVER_PORT])?, state))
}

impl Kernel {
    pub(crate) fn new() -> Self {
        Self { socket: Socket::new(netlink_sys::protocols::NETLINK_GENERIC), id: None }
    }

    /// Fails with `NotFound` if the kernel has no IPVS, or has not loaded it.
    pub(crate) fn id(&mut self) -> io::Result<u16> {
        if self.id.is_none() {
            let mut request = Writer::default();
            request.with_header(libc::GENL_ID_CTRL as u16, 0, &[libc::CTRL_CMD_GETFAMILY as u8, 1, 0, 0], |message| {
                message.text(libc::CTRL_ATTR_FAMILY_NAME as u16, "IPVS");
            });
            let id = &mut self.id;
            let mut read =
                |answer: Attributes| *id = answer.array(libc::CTRL_ATTR_FAMILY_ID as u16).map(u16::from_ne_bytes);
            self.socket.exchange(&request, &mut read)?;
        }
        self.id.ok_or(io::ErrorKind::NotFound.into())
    }

    /// Carries out the operations in order. They are no transaction.
    pub(crate) fn change(&mut self, operations: &[(FrontendKey, Operation)]) -> io::Result<()> {
        if operations.is_empty() {
            return Ok(());
        }
        let (id, mut request) = (self.id()?, Writer::default());
        for (key, operation) in operations {
            let (command, scheduler, backend) = match operation {
                Operation::AddService(scheduler) => (NEW_SERVICE, Some(*scheduler), None),
                Operation::SetScheduler(scheduler) => (SET_SERVICE, Some(*scheduler), None),
                Operation::DeleteService => (DELETE_SERVICE, None, None),
                Operation::AddServer(backend) => (NEW_SERVER, None, Some(backend)),
                Operation::ResetServer(backend) => (SET_SERVER, None, Some(backend)),
                Operation::DeleteServer(backend) => (DELETE_SERVER, None, Some(backend)),
            };
            request.with_header(id, 0, &[command, 1, 0, 0], |message| {
                write_service(message, key, scheduler);
                backend.into_iter().for_each(|backend| write_server(message, backend));
            });
        }
        self.socket.exchange(&request, &mut |_| {})
    }

    /// Everybody's virtual services, with the names of their schedulers.
    pub(crate) fn services(&mut self) -> io::Result<BTreeMap<FrontendKey, String>> {
        let (mut request, mut services) = (Writer::default(), BTreeMap::new());
        request.with_header(self.id()?, DUMP, &[GET_SERVICE, 1, 0, 0], |_| {});
        self.socket.exchange(&request, &mut |message| services.extend(read_service(message)))?;
        Ok(services)
    }

    /// Empty for a service that does not exist.
    pub(crate) fn servers(&mut self, key: &FrontendKey) -> io::Result<Servers> {
        let (mut request, mut servers) = (Writer::default(), Servers::new());
        request.with_header(self.id()?, DUMP, &[GET_SERVER, 1, 0, 0], |message| _ = write_service(message, key, None));
        self.socket.exchange(&request, &mut |message| servers.extend(read_server(message, key.family())))?;
        Ok(servers)
    }
}
