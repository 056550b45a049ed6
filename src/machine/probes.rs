//! The doctor's looks at a machine. Kernel features are tried, not read from a configuration that may be absent.

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, SystemTime};

use keelson_cni::netlink::{self, End, Mac, Netlink};
use keelson_proxy::Mode;
use nix::libc;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use socket2::{Domain, Socket, Type};

use super::components::{DNS_ADDRESS, mount_bpf};
use crate::cluster::{Cgroups, preflight};

const OLDEST_CONTAINERD: (u32, u32) = (1, 6);
const CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];

#[derive(Debug)]
pub(super) struct Lack {
    pub(super) problem: String,
    pub(super) remedy: String,
}

/// What was seen, or what is missing.
pub(super) type Outcome = Result<String, Lack>;

fn lack(problem: impl ToString, remedy: impl Into<String>) -> Lack {
    Lack { problem: problem.to_string(), remedy: remedy.into() }
}

pub(super) fn cgroups() -> Outcome {
    let mount_them = "mount -t cgroup2 none /sys/fs/cgroup";
    if Cgroups::find().map_err(|error| lack(format!("{error:#}"), "mount /proc"))?.is_empty() {
        return Err(lack("none are mounted", mount_them));
    }
    let root = Path::new("/sys/fs/cgroup");
    let unified = fs::read_to_string(root.join("cgroup.controllers")).ok();
    let has = |name: &str| match &unified {
        Some(offered) => offered.split_whitespace().any(|offered| offered == name),
        None => root.join(name).join("cgroup.procs").exists(),
    };
    match CONTROLLERS.into_iter().find(|name| !has(name)) {
        Some(name) => Err(lack(format!("there is no {name} controller"), format!("boot with cgroup_enable={name}"))),
        None => Ok(format!("{}, with {}", if unified.is_some() { "v2" } else { "v1" }, CONTROLLERS.join(", "))),
    }
}

pub(super) fn program(name: &Path, package: &str) -> Outcome {
    let missing = || lack(format!("cannot find the program {}", name.display()), format!("apt-get install {package}"));
    preflight::find(name).map(|path| path.display().to_string()).ok_or_else(missing)
}

pub(super) fn containerd() -> Outcome {
    for name in ["containerd", "containerd-shim-runc-v2", "ctr"] {
        program(name.as_ref(), "containerd")?;
    }
    let output = Command::new("containerd").arg("--version").output();
    let output =
        output.map_err(|error| lack(format!("cannot run it: {error}"), "apt-get install --reinstall containerd"))?;
    judge_containerd(&String::from_utf8_lossy(&output.stdout))
}

fn judge_containerd(banner: &str) -> Outcome {
    let version = banner.split_whitespace().nth(2).unwrap_or_default();
    let mut numbers = version.trim_start_matches('v').split('.').map(|number| number.parse::<u32>().ok());
    match numbers.next().flatten().zip(numbers.next().flatten()) {
        Some(found) if found < OLDEST_CONTAINERD => Err(lack(format!("{version} is too old"), "install 1.6 or later")),
        _ => Ok(version.into()),
    }
}

/// A board without a battery wakes up long ago, when no certificate was valid yet.
pub(super) fn clock() -> Outcome {
    let written = fs::metadata("/proc/self/exe").and_then(|program| program.modified());
    match written.ok().and_then(|written| written.duration_since(SystemTime::now()).ok()) {
        Some(ahead) if ahead > Duration::from_secs(86400) => {
            Err(lack("it is earlier than this program's own file", "set it with `date -s`, and keep it right with NTP"))
        }
        _ => Ok(format!("{:.0}", jiff::Timestamp::now())),
    }
}

#[expect(unsafe_code, reason = "no crate in use wraps adjtimex")]
pub(super) fn time_service() -> Outcome {
    // SAFETY: `timex` holds only integers, so zeroes are a value of it. With no mode set, the call only fills it in.
    match unsafe { libc::adjtimex(&mut std::mem::zeroed()) } {
        -1 | libc::TIME_ERROR => Err(lack(
            "nothing keeps the clock right, and certificates need machines to agree within minutes",
            "timedatectl set-ntp true, or apt-get install chrony",
        )),
        _ => Ok("the clock is synchronised".into()),
    }
}

pub(super) fn port(port: u16, user: &str) -> Outcome {
    let taken =
        |error| lack(format!("{user} cannot have it: {error}"), format!("stop what `ss -ltnp sport = {port}` shows"));
    TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).map(|_| format!("free for {user}")).map_err(taken)
}

/// Only a resolver that listens on every address is in the way.
pub(super) fn dns_port() -> Outcome {
    let bind = || {
        let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
        socket.set_freebind_v4(true)?;
        socket.bind(&std::net::SocketAddr::new(DNS_ADDRESS, 53).into())
    };
    let remedy = "make the resolver that `ss -lunp sport = 53` shows listen on its own addresses only";
    bind()
        .map(|()| format!("free for DNS on {DNS_ADDRESS}"))
        .map_err(|error| lack(format!("DNS cannot have it: {error}"), remedy))
}

/// Runs `work` in network and mount namespaces that end with it, so that whatever it tries leaves no trace.
pub(super) fn apart<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T, Lack> {
    let isolated = || {
        unshare(
            CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWUTS | CloneFlags::CLONE_NEWIPC,
        )?;
        mount(None::<&str>, "/", None::<&str>, MsFlags::MS_PRIVATE | MsFlags::MS_REC, None::<&str>)?;
        nix::Result::Ok(work())
    };
    let joined = std::thread::scope(|scope| scope.spawn(isolated).join());
    joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic)).map_err(|error| {
        lack(format!("cannot make any: {error}"), "use a distribution's kernel; in a container, use --privileged")
    })
}

pub(super) fn overlay() -> Outcome {
    let attempt = || -> std::io::Result<()> {
        let scratch = tempfile::tempdir_in("/var/lib")?;
        let folders = ["lower", "upper", "work", "merged"].map(|name| scratch.path().join(name));
        folders.iter().try_for_each(fs::create_dir)?;
        let [lower, upper, work, _] = folders.each_ref().map(|folder| folder.display());
        let options = format!("lowerdir={lower},upperdir={upper},workdir={work}");
        mount(Some("overlay"), &folders[3], Some("overlay"), MsFlags::empty(), Some(options.as_str()))?;
        Ok(umount2(&folders[3], MntFlags::MNT_DETACH)?)
    };
    attempt().map(|()| "works under /var/lib".into()).map_err(|error| {
        lack(
            format!("cannot mount one under /var/lib: {error}"),
            "modprobe overlay, and put /var/lib on ext4, xfs or btrfs",
        )
    })
}

fn link(module: &str, purpose: &str, make: impl AsyncFnOnce(Netlink) -> anyhow::Result<netlink::Link>) -> Outcome {
    let attempt = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(async { make(Netlink::open()?).await })
    };
    attempt()
        .map(|_| purpose.into())
        .map_err(|error| lack(format!("{error:#}; it {purpose}"), format!("modprobe {module}")))
}

pub(super) fn veth() -> Outcome {
    link("veth", "links pods to their node", async |netlink| {
        let [here, there] = [("a", 1), ("b", 2)].map(|(name, last)| End { name, mac: Mac([2, 0, 0, 0, 0, last]) });
        Ok(netlink.add_veth(here, there, &File::open("/proc/thread-self/ns/net")?, 1500).await?)
    })
}

pub(super) fn vxlan() -> Outcome {
    link("vxlan", "joins nodes that share no link", async |netlink| {
        Ok(netlink.add_vxlan("tunnel", Mac([2, 0, 0, 0, 0, 3]), false, 1450).await?)
    })
}

pub(super) fn mode(mode: Mode) -> Outcome {
    let remedy = match mode {
        Mode::Ebpf => "boot Linux 6.7 or later with cgroup2 mounted",
        Mode::Iptables => "apt-get install iptables",
        Mode::Nftables => "modprobe nf_tables",
        Mode::Ipvs => "modprobe ip_vs",
    };
    let mounted = if mode == Mode::Ebpf { mount_bpf() } else { Ok(()) };
    let probed = mounted.and_then(|()| keelson_proxy::probe(mode));
    probed
        .map(|()| "works".into())
        .map_err(|error| lack(format!("{error:#}"), format!("{remedy}, or choose another --proxy-mode")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn containerd_is_judged_by_the_version_in_its_banner() {
        for (version, is_fit) in [("1.6.20~ds1", true), ("v2.0.1", true), ("v1.10.0", true), ("1.5.9-0ubuntu3", false)]
        {
            let banner = format!("containerd github.com/containerd/containerd {version} 1234");
            assert_eq!(judge_containerd(&banner).is_ok(), is_fit, "{version}");
        }
    }

    #[test]
    fn a_taken_port_comes_with_the_way_to_find_its_holder() {
        let holder = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let number = holder.local_addr().unwrap().port();
        assert!(port(number, "the kubelet").unwrap_err().remedy.contains(&format!("sport = {number}")));
    }
}
