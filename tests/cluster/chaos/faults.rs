//! What goes wrong, and how each fault is undone.

use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use serde_json::json;

use super::ledger::CONFIG_MAPS;
use super::load::Load;
use super::session::Session;
use super::timed;
use super::traffic::NODES;
use crate::fixture::{Cluster, assert_mentions, eventually};

/// Its processes are never killed, so whatever they leak adds up over the whole run.
const SPARED: &str = "node-2";
/// With several control planes, this host stands for the network between them.
const GATEWAY: &str = "gateway";
const DISK_MIB: usize = 32;
/// How long a component stays dead or a link cut, in milliseconds.
const OUTAGE: std::ops::Range<u64> = 0..300;

/// A component on a host.
#[derive(Clone, Debug)]
pub(super) struct Process {
    pub(super) host: String,
    pub(super) component: String,
}

impl Process {
    pub(super) fn all(cluster: &Cluster) -> Vec<Self> {
        let status = cluster.succeeds(&["status"]);
        let rows = status.lines().map(|line| Vec::from_iter(line.split_whitespace()));
        rows.filter_map(|row| match row[..] {
            [host, _, component, "running", ..] if component != "-" => {
                Some(Self { host: host.into(), component: component.into() })
            }
            _ => None,
        })
        .collect()
    }

    pub(super) fn kill(&self, cluster: &Cluster) {
        cluster.succeeds(&["stop", &self.component, "--node", &self.host]);
    }

    pub(super) fn start(&self, cluster: &Cluster) {
        cluster.succeeds(&["start", &self.component, "--node", &self.host]);
    }
}

#[derive(Clone, Debug)]
pub(super) enum Fault {
    Kill(Process),
    Cut { hub: &'static str, node: usize },
    Flush { node: &'static str },
    Switch { node: &'static str },
    FillDisk,
}

/// Every fault once, shuffled anew when it runs out, so that a short run misses none.
pub(super) struct Deck {
    all: Vec<Fault>,
    left: Vec<Fault>,
}

impl Deck {
    pub(super) fn new(processes: &[Process], control_planes: u64) -> Self {
        let victims = processes.iter().filter(|process| ![SPARED, GATEWAY].contains(&process.host.as_str()));
        let mut all = Vec::from_iter(victims.cloned().map(Fault::Kill));
        let hub = if control_planes == 1 { "control-plane" } else { GATEWAY };
        for (place, node) in NODES.into_iter().enumerate() {
            all.extend([Fault::Cut { hub, node: place + 1 }, Fault::Flush { node }, Fault::Switch { node }]);
        }
        all.extend((control_planes == 1).then_some(Fault::FillDisk));
        Self { all, left: Vec::new() }
    }

    pub(super) fn size(&self) -> usize {
        self.all.len()
    }

    pub(super) fn deal(&mut self, random: &mut Rng) -> Fault {
        if self.left.is_empty() {
            self.left.clone_from(&self.all);
        }
        self.left.swap_remove(random.usize(..self.left.len()))
    }
}

impl Fault {
    pub(super) fn kind(&self) -> String {
        match self {
            Self::Kill(process) => format!("kill {}", process.component),
            Self::Cut { .. } => "cut a link".into(),
            Self::Flush { .. } => "flush the rules".into(),
            Self::Switch { .. } => "switch the mode".into(),
            Self::FillDisk => "fill the disk".into(),
        }
    }

    /// Returns how long the cluster took to mend what it has to mend by itself.
    pub(super) fn inflict(&self, load: &Load<'_>, random: &mut Rng) -> Duration {
        let (cluster, outage) = (load.cluster, Duration::from_millis(random.u64(OUTAGE)));
        match self {
            Self::Kill(process) => {
                process.kill(cluster);
                sleep(outage);
                timed(|| process.start(cluster))
            }
            Self::Cut { hub, node } => {
                let set = |state| cluster.on(hub, &format!("ip link set lan{} {state}", 10 + node));
                set("down");
                sleep(outage);
                timed(|| drop(set("up")))
            }
            Self::Flush { node } => load.traffic.excuse(node, || {
                let pins = if random.bool() { "keelson" } else { "keelson/v*/links/*" };
                // A proxy that mends its folder as it is being removed makes `rm` fail.
                cluster
                    .on(node, &format!("iptables -t nat -F && nft flush ruleset && (rm -rf /sys/fs/bpf/{pins}; true)"));
                timed(|| insist(cluster, &["proxy", "verify", "--node", node]))
            }),
            Self::Switch { node } => {
                let present = cluster.get(&format!("/api/v1/nodes/{node}"));
                let present = &present["metadata"]["annotations"][keelson_proxy::MODE_ANNOTATION];
                let others = Vec::from_iter(["ebpf", "iptables", "nftables"].into_iter().filter(|it| present != it));
                timed(|| switch(cluster, &[others[random.usize(..others.len())], "--node", node]))
            }
            Self::FillDisk => fill_the_disk(cluster),
        }
    }
}

pub(super) fn switch(cluster: &Cluster, words: &[&str]) {
    cluster.succeeds(&[&["proxy", "switch"], words].concat());
}

/// Repeats a command until it succeeds.
#[track_caller]
pub(super) fn insist(cluster: &Cluster, words: &[&str]) {
    eventually(|| cluster.command(words).output().unwrap(), |output| output.status.success());
}

/// Kills for good all that one control plane runs.
pub(super) fn lose_a_control_plane(cluster: &Cluster, processes: &mut Vec<Process>, random: &mut Rng) {
    let servers = Vec::from_iter(processes.iter().filter(|process| process.component == "apiserver"));
    let host = servers[random.usize(..servers.len())].host.clone();
    println!("{host} is lost");
    for process in processes.extract_if(.., |process| process.host == host) {
        process.kill(cluster);
    }
}

fn disk(cluster: &Cluster) -> String {
    cluster.folder().join("control-plane/store").display().to_string()
}

/// Moves the store to a tmpfs that only the control plane sees.
pub(super) fn shrink_the_disk(cluster: &Cluster) {
    let disk = disk(cluster);
    cluster.succeeds(&["stop", "apiserver"]);
    let mount = format!("mount -t tmpfs -o size={DISK_MIB}m,mode=700 tmpfs {disk}");
    cluster.on("control-plane", &format!("cp -a {disk} /run/store && {mount} && mv /run/store/* {disk}"));
    cluster.succeeds(&["start", "apiserver"]);
    let api = Session::open(cluster);
    eventually(|| api.get(CONFIG_MAPS), Result::is_ok).unwrap();
}

fn fill_the_disk(cluster: &Cluster) -> Duration {
    let (api, disk) = (Session::open(cluster), disk(cluster));
    cluster.on("control-plane", &format!("head -c {DISK_MIB}M /dev/zero >{disk}/filler; true"));
    // The store's file has room of its own, which has to be used up as well.
    let metadata = json!({"generateName": "ballast-", "labels": {"ballast": ""}});
    let ballast = json!({"metadata": metadata, "data": {"weight": "x".repeat(256 << 10)}});
    let refusal = (0..DISK_MIB * 4).find_map(|_| api.post(CONFIG_MAPS, &ballast).err()).unwrap();
    assert_eq!(refusal.code, Some(500), "{refusal:?}");
    assert_mentions(&refusal.message, &[&disk, "No space left"]);
    api.get("/api/v1/nodes").unwrap();

    cluster.on("control-plane", &format!("rm {disk}/filler"));
    timed(|| {
        eventually(|| api.post(CONFIG_MAPS, &ballast).map(drop), Result::is_ok).unwrap();
        api.delete(&format!("{CONFIG_MAPS}?labelSelector=ballast")).unwrap();
    })
}
