//! The command line of each component of a machine, and what it needs of the kernel before it starts.

use std::fmt::Display;
use std::fs;
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Parser;
use itertools::Itertools;
use keelson_cni::netlink::Netlink;
use nix::mount::{MsFlags, mount};
use nix::sys::signal::Signal;
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};

use super::keys::{self, files};
use super::paths::{self, data};
use super::record::Record;
use crate::arguments::Arguments;
use crate::cluster::{Cgroups, Component, Invocation, lock};

/// Every node answers its own pods here, so DNS needs neither the proxy nor another machine.
pub(super) const DNS_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(169, 254, 20, 10));
const BPF_MOUNT: &str = "/sys/fs/bpf";

fn list(items: &[impl Display]) -> String {
    items.iter().join(",")
}

pub(super) fn invocation(record: &Record, component: Component) -> Invocation {
    let own = Invocation::of(&record.program).word(component.to_string());
    let as_node = |own: Invocation| own.flag("kubeconfig", paths::node_kubeconfig());
    let usual = match component {
        Component::Apiserver => apiserver(record, own),
        Component::Controllers => controllers(record, own),
        Component::Scheduler => own.flag("kubeconfig", data("scheduler.conf")).flag("leader-elect", "false"),
        Component::Containerd => Invocation::of("containerd")
            .flag("config", data("containerd.toml"))
            .flag("root", data("containerd"))
            .flag("state", Path::new(paths::RUN).join("containerd"))
            .flag("address", paths::RUNTIME_SOCKET),
        Component::Kubelet => as_node(own)
            .flag("bootstrap-kubeconfig", paths::bootstrap_kubeconfig())
            .flag("config", data("kubelet.json"))
            .flag("hostname-override", &record.node_name)
            .flag("node-ip", list(&record.node_ips)),
        Component::Network => as_node(own).flag("node", &record.node_name).flag("cni-conf-dir", data("cni")),
        Component::Proxy => proxy(record, as_node(own)),
        Component::Dns => dns(record, as_node(own)),
        _ => own,
    };
    let extra = record.extra_arguments.iter().filter(|extra| extra.component == component);
    extra.fold(usual, |invocation, extra| invocation.word(&extra.word))
}

fn apiserver(record: &Record, own: Invocation) -> Invocation {
    let everywhere = if record.node_ips.iter().any(IpAddr::is_ipv6) { "::" } else { "0.0.0.0" };
    own.flag("data-dir", data("store"))
        .front_proxy(&paths::pki(""))
        .flag("bind-address", everywhere)
        .flag("secure-port", list(record.api_port.as_slice()))
        .flag("advertise-address", list(record.node_ips.get(..1).unwrap_or_default()))
        .flag("tls-cert-file", files(keys::APISERVER).certificate)
        .flag("tls-private-key-file", files(keys::APISERVER).key)
        .flag("client-ca-file", files(keys::AUTHORITY).certificate)
        .flag("enable-bootstrap-token-auth", "true")
        .flag("service-account-signing-key-file", paths::pki(keys::TOKEN_KEY))
        .flag("service-cluster-ip-range", list(&record.network.service_cidr))
        .flag("kubelet-client-certificate", files(keys::KUBELET_CLIENT).certificate)
        .flag("kubelet-client-key", files(keys::KUBELET_CLIENT).key)
        .flag("kubelet-certificate-authority", files(keys::KUBELET_AUTHORITY).certificate)
}

fn controllers(record: &Record, own: Invocation) -> Invocation {
    own.flag("kubeconfig", data("controllers.conf"))
        .flag("leader-elect", "false")
        .flag("root-ca-file", files(keys::AUTHORITY).certificate)
        .flag("cluster-cidr", list(&record.network.pod_network_cidr))
        .flag("local-path-dir", data("volumes"))
        .flag("cluster-signing-cert-file", files(keys::AUTHORITY).certificate)
        .flag("cluster-signing-key-file", files(keys::AUTHORITY).key)
        .flag("cluster-signing-kubelet-serving-cert-file", files(keys::KUBELET_AUTHORITY).certificate)
        .flag("cluster-signing-kubelet-serving-key-file", files(keys::KUBELET_AUTHORITY).key)
}

pub(super) fn proxy(record: &Record, own: Invocation) -> Invocation {
    let proxy = own
        .flag("hostname-override", &record.node_name)
        .flag("cluster-dns", DNS_ADDRESS.to_string())
        .flag("proxy-mode", record.network.proxy_mode.to_string())
        .flag("cluster-cidr", list(&record.network.pod_network_cidr));
    match Cgroups::find().ok().as_ref().and_then(Cgroups::unified) {
        Some(mount) => proxy.flag("cgroup-path", mount.join(record.cgroup())),
        None => proxy,
    }
}

fn dns(record: &Record, own: Invocation) -> Invocation {
    let dns = own.flag("listen", DNS_ADDRESS.to_string()).flag("cluster-domain", &record.network.service_dns_domain);
    let machine = resolvers(&fs::read_to_string("/etc/resolv.conf").unwrap_or_default());
    if machine.is_empty() { dns } else { dns.flag("forward", list(&machine)) }
}

fn resolvers(resolv_conf: &str) -> Vec<IpAddr> {
    let named = resolv_conf.lines().filter_map(|line| line.strip_prefix("nameserver")?.split_whitespace().next());
    named.filter_map(|address| address.parse().ok()).filter(|address| *address != DNS_ADDRESS).collect()
}

/// Finds a mistake in `--arg` now, and not in a unit that restarts for ever.
pub(super) fn check(record: &Record) -> anyhow::Result<()> {
    let components = record.components();
    for extra in &record.extra_arguments {
        ensure!(components.contains(&extra.component), "--arg: {} does not run on this machine", extra.component);
    }
    for component in components.into_iter().filter(|component| *component != Component::Containerd) {
        let Invocation { program, arguments } = invocation(record, component);
        if let Err(error) = Arguments::try_parse_from([program.into()].into_iter().chain(arguments)) {
            anyhow::bail!("--arg for {component}: {}", error.to_string().lines().next().unwrap_or_default());
        }
    }
    Ok(())
}

/// Turns this process into the component. It returns only if that fails.
pub(super) async fn become_one(component: Component, supervised: bool) -> anyhow::Result<()> {
    if supervised {
        nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
    }
    let record = Record::load()?;
    ensure!(record.components().contains(&component), "{component} does not run on this machine");
    prepare(&record, component).await.with_context(|| format!("cannot prepare the machine for {component}"))?;
    if matches!(component, Component::Network | Component::Proxy | Component::Dns) {
        while !paths::node_kubeconfig().exists() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
    let Invocation { program, arguments } = invocation(&record, component);
    let error = std::process::Command::new(&program).args(arguments).exec();
    Err(error).with_context(|| format!("cannot run {}", program.display()))
}

/// None of this outlives a reboot, so it is done at every start.
async fn prepare(record: &Record, component: Component) -> anyhow::Result<()> {
    if matches!(component, Component::Kubelet | Component::Proxy) && record.cgroup_root != Path::new("/") {
        let _alone = lock(paths::DATA.as_ref())?;
        Cgroups::find()?.make_at(&record.cgroup().join("kubepods"))?;
    }
    match component {
        Component::Network => {
            fs::write("/proc/sys/net/ipv4/ip_forward", "1").context("cannot turn forwarding on")?;
            if record.node_ips.iter().any(IpAddr::is_ipv6) {
                fs::write("/proc/sys/net/ipv6/conf/all/forwarding", "1").context("cannot turn IPv6 forwarding on")?;
            }
        }
        Component::Dns => {
            let netlink = Netlink::open()?;
            netlink.add_address(&netlink.link("lo").await?, DNS_ADDRESS.into()).await?;
        }
        Component::Proxy => mount_bpf()?,
        _ => {}
    }
    Ok(())
}

/// systemd does this, and other inits may not.
pub(super) fn mount_bpf() -> anyhow::Result<()> {
    if statfs(BPF_MOUNT).is_ok_and(|mounted| mounted.filesystem_type() != BPF_FS_MAGIC) {
        mount(Some("bpf"), BPF_MOUNT, Some("bpf"), MsFlags::MS_NOSUID | MsFlags::MS_NODEV, Some("mode=700"))
            .with_context(|| format!("cannot mount {BPF_MOUNT}"))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machine::record::tests::example;

    #[test]
    fn every_component_understands_its_command_line_and_a_wrong_word_is_named() {
        check(&example()).unwrap();
        for (extra, expected) in [("kubelet=--no-such-flag", "--no-such-flag"), ("relay=-v", "relay does not run")] {
            let record = Record { extra_arguments: vec![extra.parse().unwrap()], ..example() };
            assert!(check(&record).unwrap_err().to_string().contains(expected), "{extra}");
        }
    }

    #[test]
    fn dns_forwards_to_the_machines_resolvers_but_never_to_itself() {
        let file =
            "# nameserver 10.0.0.9\r\nnameserver\t127.0.0.53 # stub\r\nnameserver 169.254.20.10\nnameserver ::1\r\n";
        assert_eq!(list(&resolvers(file)), "127.0.0.53,::1");
    }
}
