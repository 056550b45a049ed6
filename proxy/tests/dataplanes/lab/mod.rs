//! What a test works with: hosts, servers on each, and the dataplane under test on the node.

mod cgroup;
pub(crate) mod network;
pub(crate) mod traffic;

use std::cell::RefCell;
use std::io::Write;
use std::net::SocketAddr;
use std::ops::Range;
use std::time::{Duration, Instant};
use std::{panic, thread};

use keelson_dataplane::{
    Change, Dataplane, Error, Family, Frontend, FrontendKey, Frontends, Mode, Protocol, Settings, Target, diff,
};
use keelson_dataplane_ebpf::{Config, Ebpf};
use keelson_dataplane_netfilter::{Iptables, Ipvs, Nftables};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};

use self::cgroup::Cgroup;
pub(crate) use self::network::Host;
use self::network::{Network, gateway, pick};
pub(crate) use self::traffic::Failure;

/// Each kind of client.
pub(crate) const CLIENTS: [Host; 3] = [Host::Client, Host::Node, Host::Outside];

pub(crate) struct Lab {
    pub(crate) dataplane: Box<dyn Dataplane>,
    pub(crate) settings: Settings,
    /// What the dataplane has been given.
    pub(crate) table: Frontends,
    pub(crate) ebpf: Config,
    pub(crate) network: Network,
    servers: Vec<traffic::Server>,
    source_ports: RefCell<Range<u16>>,
    cgroup: Cgroup,
}

/// Runs `case` in a new lab, on a thread whose namespaces end with it.
pub(crate) fn run(mode: Mode, case: fn(&mut Lab)) {
    let (name, folder) = (thread::current().name().unwrap_or("test").to_owned(), tempfile::tempdir().unwrap());
    let pins = folder.path().to_owned();
    let test = thread::Builder::new().name(name).spawn(move || match Lab::new(mode, &pins) {
        Ok(mut lab) => case(&mut lab),
        Err(reason) => skip(&reason),
    });
    test.unwrap().join().unwrap_or_else(|failure| panic::resume_unwind(failure));
}

/// Says so even when the output of passing tests is hidden.
pub(crate) fn skip(reason: &str) {
    writeln!(std::io::stderr(), "skipped {}: {reason}", thread::current().name().unwrap_or_default()).unwrap();
}

fn dataplane(mode: Mode, ebpf: &Config) -> Box<dyn Dataplane> {
    match mode {
        Mode::Ebpf => Box::new(Ebpf::new(ebpf.clone())),
        Mode::Iptables => Box::new(Iptables::default()),
        Mode::Nftables => Box::new(Nftables::default()),
        Mode::Ipvs => Box::new(Ipvs::default()),
    }
}

impl Lab {
    fn new(mode: Mode, pins: &std::path::Path) -> Result<Self, String> {
        unshare(CloneFlags::CLONE_NEWNS).map_err(|error| format!("namespaces need root: {error}"))?;
        mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>).unwrap();
        // Where this fails, eBPF mode says that it is unavailable.
        let _ = mount(Some("bpf"), pins, Some("bpf"), MsFlags::empty(), None::<&str>);
        let cgroup = Cgroup::new()?;
        let network = Network::new();
        let ebpf = Config { pin_path: pins.join("keelson"), ..Config::new(cgroup.0.clone()) };
        let mut node_addresses = Family::ALL.map(|family| [Host::Node.ip(family), gateway(family)]).concat();
        node_addresses.sort();
        let cluster_cidrs = vec!["10.244.0.0/16".parse().unwrap(), "fd00:244::/56".parse().unwrap()];
        let mut lab = Self {
            dataplane: available(mode, &ebpf)?,
            settings: Settings { cluster_cidrs, masquerade_egress: false, node_addresses },
            table: Frontends::new(),
            ebpf,
            network,
            servers: Vec::new(),
            source_ports: RefCell::new(traffic::SOURCE_PORTS),
            cgroup,
        };
        lab.serve(Protocol::Tcp);
        lab.serve(Protocol::Udp);
        Host::ALL[1..].iter().for_each(|&host| lab.await_link(host));
        Ok(lab)
    }

    /// A link takes a moment to come up, and its ends to find each other.
    pub(crate) fn await_link(&self, host: Host) {
        for family in Family::ALL {
            let server = FrontendKey::new(host.at(family, 8081), Protocol::Tcp);
            eventually("the link is up", || self.try_ask(Host::Node, server).is_ok());
        }
    }

    /// Another value of a mode, as another process would have it.
    pub(crate) fn another(&self, mode: Mode) -> Result<Box<dyn Dataplane>, String> {
        available(mode, &self.ebpf)
    }

    /// Ends the proxy's process, in effect. The next one has yet to sync.
    pub(crate) fn restart(&mut self) {
        self.dataplane = self.another(self.dataplane.mode()).unwrap();
    }

    /// Sockets made in `action` are those of `host`.
    pub(crate) fn on<T>(&self, host: Host, action: impl FnOnce() -> T) -> T {
        self.network.on(host, || if host == Host::Outside { action() } else { self.cgroup.within(action) })
    }

    /// Gives the dataplane the whole table, with these in it.
    pub(crate) fn sync(&mut self, frontends: impl IntoIterator<Item = (FrontendKey, Frontend)>) {
        self.table.extend(frontends);
        assert_eq!(self.dataplane.sync(&self.settings, &self.table).unwrap(), []);
        self.dataplane.forget_stale_flows(&diff(&Frontends::new(), &self.table)).unwrap();
    }

    pub(crate) fn apply(&mut self, changes: &[Change]) {
        for Change { key, frontend } in changes {
            self.table.remove(key);
            self.table.extend(frontend.clone().map(|frontend| (*key, frontend)));
        }
        assert_eq!(self.dataplane.apply(changes).unwrap(), []);
        self.dataplane.forget_stale_flows(changes).unwrap();
    }

    pub(crate) fn set(&mut self, key: FrontendKey, frontend: Frontend) {
        self.apply(&[Change { key, frontend: Some(frontend) }]);
    }

    pub(crate) fn remove(&mut self, key: FrontendKey) {
        self.apply(&[Change { key, frontend: None }]);
    }
}

fn available(mode: Mode, ebpf: &Config) -> Result<Box<dyn Dataplane>, String> {
    let mut dataplane = dataplane(mode, ebpf);
    match dataplane.probe() {
        Err(error @ Error::Unavailable { .. }) => return Err(error.to_string()),
        result => result.unwrap(),
    }
    Ok(dataplane)
}

#[track_caller]
pub(crate) fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + traffic::PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

/// TCP and UDP in both families.
pub(crate) fn kinds() -> impl Iterator<Item = (Family, Protocol)> + Clone {
    Family::ALL.into_iter().flat_map(|family| [(family, Protocol::Tcp), (family, Protocol::Udp)])
}

/// The cluster address numbered `number`.
pub(crate) fn cluster_ip((family, protocol): (Family, Protocol), number: u8) -> FrontendKey {
    let ip = pick(family, &format!("10.96.0.{number}"), &format!("fd00:96::{number}"));
    FrontendKey::new(SocketAddr::new(ip, 80), protocol)
}

pub(crate) fn node_port((family, protocol): (Family, Protocol), port: u16) -> FrontendKey {
    FrontendKey::new(Host::Node.at(family, port), protocol)
}

/// The server of `host` that speaks what `like` does.
pub(crate) fn direct(host: Host, like: FrontendKey) -> FrontendKey {
    FrontendKey::new(host.at(like.family(), 8080), like.protocol)
}

pub(crate) fn target(key: FrontendKey, hosts: &[Host]) -> Target {
    Target::backends_or(hosts.iter().map(|host| host.at(key.family(), 8080).into()), Target::Refuse)
}

/// A plain frontend whose backends are port 8080 of `hosts`.
pub(crate) fn to(key: FrontendKey, hosts: &[Host]) -> Frontend {
    Frontend::new(target(key, hosts))
}

/// A cluster address and a node port of each kind.
pub(crate) fn usual_keys() -> Vec<FrontendKey> {
    kinds().flat_map(|kind| [cluster_ip(kind, 1), node_port(kind, 30080)]).collect()
}

pub(crate) fn all_to(keys: &[FrontendKey], hosts: &[Host]) -> Frontends {
    keys.iter().map(|&key| (key, to(key, hosts))).collect()
}

/// Every client with every key.
pub(crate) fn each_client(keys: &[FrontendKey]) -> impl Iterator<Item = (Host, FrontendKey)> {
    keys.iter().flat_map(|&key| CLIENTS.map(|client| (client, key)))
}
