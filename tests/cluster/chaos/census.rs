//! Nothing leaks: addresses, links, mounts, cgroups, files, containers, map entries, descriptors or memory.

use std::collections::{BTreeMap, BTreeSet};

use super::faults::insist;
use super::traffic::NODES;
use crate::fixture::{Cluster, eventually};

/// Prints a line for each thing that a node holds for its pods and services.
const HOLDINGS: &str = r#"
    find /run/keelson/cni -type l
    ip -br link | cut -d@ -f1 | cut -d' ' -f1
    ip route
    cut -d' ' -f5 /proc/self/mountinfo
    find /sys/fs/cgroup/*/$CGROUP/kubepods /sys/fs/cgroup/$CGROUP/kubepods -mindepth 2 -type d 2>/dev/null
    find /var/lib/kubelet/pods /var/log/pods /var/log/containers /sys/fs/bpf/keelson/v*/links -mindepth 1 -maxdepth 1
    ctr -n k8s.io containers ls -q
    for map in frontends slots members ranges; do
        entries=$(bpftool --json map dump pinned /sys/fs/bpf/keelson/v*/maps/$map) || exit
        # A count for each frontend, but for the API's own at 10.96.0.1, whose backends come and go with its servers.
        echo "$entries" | sed 's/"0x//g; s/",//g' | grep -o '"key":\[[0-9a-f]\{40\}' | grep -v ffff0a600001 |
            sort | uniq -c | sed "s/^/$map:/"
    done
"#;

/// Prints each component's name, descriptors, and KiB of memory that no file backs.
const USAGE: &str = r#"
    for process in /proc/[0-9]*; do
        set -- $(tr '\0' ' ' <$process/cmdline)
        case $1 in */keelson) echo $2 $(ls $process/fd | wc -l) $(grep RssAnon $process/status | tr -cd 0-9); esac
    done 2>/dev/null
"#;

/// Connections to the API linger for some seconds after a burst.
const SPARE_DESCRIPTORS: u64 = 24;

fn spare_kib(name: &str) -> u64 {
    match name.split(' ').next() {
        // It keeps history for watches, and the faults write large objects.
        Some("apiserver") => 64 << 10,
        _ => 16 << 10,
    }
}

#[derive(Clone, Copy, Debug)]
struct Usage {
    descriptors: u64,
    kib: u64,
}

pub(super) struct Census {
    holdings: BTreeSet<String>,
    usage: BTreeMap<String, Usage>,
}

impl Census {
    pub(super) fn take(cluster: &Cluster) -> Self {
        let holdings = holdings(cluster);
        for kind in ["/leases-v1/10.", ": kl", "/kubepods/", "/var/lib/kubelet/pods/", "/links/", ": slots:"] {
            assert!(holdings.iter().any(|line| line.contains(kind)), "the census sees no {kind} in {holdings:#?}");
        }
        Self { holdings, usage: usage(cluster) }
    }

    /// Waits until the cluster holds no more than it did, and returns a table of what its components use.
    pub(super) fn assert_nothing_leaked(&self, cluster: &Cluster) -> String {
        eventually(|| &holdings(cluster) - &self.holdings, BTreeSet::is_empty);
        insist(cluster, &["proxy", "verify"]);
        let is_modest = |(name, now): (&String, &Usage)| {
            let before = self.baseline(name);
            now.descriptors <= before.descriptors + SPARE_DESCRIPTORS && now.kib <= before.kib + spare_kib(name)
        };
        let (_, now) = eventually(|| (&self.usage, usage(cluster)), |(_, now)| now.iter().all(is_modest));

        let mut table = "| Component | Descriptors | Memory, MiB |\n| --- | --- | --- |\n".to_owned();
        for (name, now) in now {
            let before = self.usage[&name];
            let [from, to] = [before, now].map(|usage| usage.kib as f64 / 1024.0);
            table += &format!("| {name} | {} to {} | {from:.1} to {to:.1} |\n", before.descriptors, now.descriptors);
        }
        table
    }

    /// A standby may have become the leader, so a component of the control plane is held to the busiest of its kind.
    fn baseline(&self, name: &str) -> Usage {
        let kind =
            name.split_once(" on control-plane").map_or(name.into(), |(kind, _)| format!("{kind} on control-plane"));
        let peers = self.usage.iter().filter(|(peer, _)| peer.starts_with(&kind));
        peers.map(|(_, usage)| *usage).max_by_key(|usage| usage.descriptors).unwrap()
    }
}

fn holdings(cluster: &Cluster) -> BTreeSet<String> {
    let mut all = BTreeSet::new();
    for node in NODES {
        let listing = cluster.on(node, &format!("CGROUP=keelson-{}/{node}; {HOLDINGS}", cluster.name));
        all.extend(listing.lines().map(|line| format!("{node}: {line}")));
    }
    all
}

fn usage(cluster: &Cluster) -> BTreeMap<String, Usage> {
    let mut all = BTreeMap::new();
    let planes = ["control-plane", "control-plane-2", "control-plane-3"];
    for host in NODES.into_iter().chain(planes).filter(|host| cluster.folder().join(host).exists()) {
        for line in cluster.on(host, USAGE).lines() {
            if let [component, descriptors, kib] = Vec::from_iter(line.split(' '))[..] {
                let usage = Usage { descriptors: descriptors.parse().unwrap(), kib: kib.parse().unwrap() };
                all.insert(format!("{component} on {host}"), usage);
            }
        }
    }
    all
}
