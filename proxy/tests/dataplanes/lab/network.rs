//! The hosts of a lab, and the links between them. They have no way out.
//!
//! ```text
//! outside ── eth0 ── node ──┬─ client
//!                           ├─ a
//!                           └─ b
//! ```

use std::fs::{self, File};
use std::io::Write;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::process::{Command, Stdio};

use keelson_dataplane::Family;
use nix::sched::{CloneFlags, setns, unshare};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Host {
    Node,
    Outside,
    Client,
    A,
    B,
}

impl Host {
    pub(crate) const ALL: [Self; 5] = [Self::Node, Self::Outside, Self::Client, Self::A, Self::B];

    pub(crate) fn ip(self, family: Family) -> IpAddr {
        match self {
            Self::Node => pick(family, "10.99.0.11", "fd00:99::11"),
            Self::Outside => pick(family, "10.99.0.1", "fd00:99::1"),
            Self::Client => pick(family, "10.244.1.2", "fd00:244::2"),
            Self::A => pick(family, "10.244.1.3", "fd00:244::3"),
            Self::B => pick(family, "10.244.1.4", "fd00:244::4"),
        }
    }

    pub(crate) fn at(self, family: Family, port: u16) -> SocketAddr {
        SocketAddr::new(self.ip(family), port)
    }

    /// The node's end of the link to this host.
    pub(crate) fn link(self) -> &'static str {
        ["lo", "eth0", "pod-client", "pod-a", "pod-b"][self as usize]
    }

    pub(crate) fn link_index(self) -> u32 {
        10 + self as u32
    }
}

/// The node's address on each pod's link.
pub(crate) fn gateway(family: Family) -> IpAddr {
    pick(family, "10.244.1.1", "fd00:244::1")
}

pub(crate) fn pick(family: Family, v4: &str, v6: &str) -> IpAddr {
    if family == Family::V4 { v4 } else { v6 }.parse().unwrap()
}

/// The namespaces go when this does. The thread that made it stays in the node's.
pub(crate) struct Network([File; 5]);

impl Network {
    pub(super) fn new() -> Self {
        let network = Self(Host::ALL.map(|_| {
            unshare(CloneFlags::CLONE_NEWNET).unwrap();
            set("ipv6/conf/all/accept_dad", 0);
            set("ipv6/conf/default/accept_dad", 0);
            // A new namespace copies these from the machine.
            set("ipv4/ip_forward", 0);
            set("ipv4/conf/all/rp_filter", 0);
            set("ipv4/conf/default/rp_filter", 0);
            File::open("/proc/thread-self/ns/net").unwrap()
        }));
        network.enter(Host::Node);
        set("ipv4/ip_forward", 1);
        set("ipv6/conf/all/forwarding", 1);
        set("ipv4/conf/all/rp_filter", 1);
        // A refusal must not depend on how many came before it.
        set("ipv4/icmp_ratemask", 0);
        set("ipv6/icmp/ratelimit", 0);
        network.ip(Host::Node, "link set lo up");
        Host::ALL[1..].iter().for_each(|&host| network.plug(host));
        network
    }

    /// Makes the link between the node and `host`.
    pub(crate) fn plug(&self, host: Host) {
        let (link, index) = (host.link(), host.link_index());
        let namespace = format!("/proc/{}/fd/{}", std::process::id(), self.0[host as usize].as_raw_fd());
        let mut near = format!("link add {link} index {index} up type veth peer eth0 netns {namespace}\n");
        let mut far = String::from("link set lo up\nlink set eth0 up\n");
        for family in Family::ALL {
            let (own, node, gateway) = (host.ip(family), Host::Node.ip(family), gateway(family));
            // An IPv6 address is otherwise unusable for a moment, even with detection of duplicates off.
            let ready = if family == Family::V4 { "" } else { "nodad" };
            if host == Host::Outside {
                let len = if family == Family::V4 { 24 } else { 64 };
                near += &format!("address add {node}/{len} dev {link} {ready}\nroute add default via {own}\n");
                far += &format!("address add {own}/{len} dev eth0 {ready}\nroute add default via {node}\n");
            } else {
                near += &format!("address add {gateway} dev {link} {ready}\nroute add {own} dev {link}\n");
                far += &format!("address add {own} dev eth0 {ready}\n");
                far += &format!("route add {gateway} dev eth0\nroute add default via {gateway}\n");
            }
        }
        self.ip(Host::Node, &near);
        self.ip(host, &far);
    }

    /// Runs `ip` commands, one a line.
    pub(crate) fn ip(&self, host: Host, commands: &str) {
        let mut ip = self.on(host, || Command::new("ip").args(["-batch", "-"]).stdin(Stdio::piped()).spawn().unwrap());
        ip.stdin.take().unwrap().write_all(format!("{commands}\n").as_bytes()).unwrap();
        assert!(ip.wait().unwrap().success(), "ip failed on {host:?}:\n{commands}");
    }

    pub(crate) fn on<T>(&self, host: Host, action: impl FnOnce() -> T) -> T {
        self.enter(host);
        let result = action();
        self.enter(Host::Node);
        result
    }

    fn enter(&self, host: Host) {
        setns(&self.0[host as usize], CloneFlags::CLONE_NEWNET).unwrap();
    }
}

/// Sets a network sysctl of the thread's namespace.
pub(crate) fn set(name: &str, value: impl ToString) {
    fs::write(format!("/proc/sys/net/{name}"), value.to_string()).unwrap();
}

/// Runs a shell command in the thread's namespace, and returns what it printed.
pub(crate) fn shell(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}
