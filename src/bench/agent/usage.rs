//! The CPU time and memory of a cluster's components, whoever made them.

use std::collections::BTreeMap;
use std::path::Path;

use procfs::process::Process;
use serde::{Deserialize, Serialize};

use crate::bench::figure::Part;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(in crate::bench) struct Usage {
    /// Proportional set size: a page that several processes share counts for each in part.
    pub(in crate::bench) memory_mib: f64,
    /// Since they started, with the programs that they ran.
    pub(in crate::bench) cpu_ms: f64,
}

/// Of the node that this runs on, which may well hold a part of the control plane too.
pub(super) fn by_part() -> procfs::ProcResult<BTreeMap<Part, Usage>> {
    let mut totals = since(0)?;
    totals.remove(&Part::ControlPlane);
    Ok(totals)
}

/// Of a control plane that was started on this machine during this run. An older one is another cluster's.
pub(in crate::bench) fn of_control_plane() -> procfs::ProcResult<Option<Usage>> {
    Ok(since(Process::myself()?.stat()?.starttime)?.remove(&Part::ControlPlane))
}

/// Counts the processes that started no earlier than `ticks` after the boot.
fn since(ticks: u64) -> procfs::ProcResult<BTreeMap<Part, Usage>> {
    let mut totals = BTreeMap::<_, Usage>::new();
    let is_recent = |process: &Process| process.stat().is_ok_and(|stat| stat.starttime >= ticks);
    // A process that ends while it is read is left out.
    for (part, usage) in procfs::process::all_processes()?.flatten().filter(is_recent).filter_map(|it| read(&it)) {
        let total = totals.entry(part).or_default();
        total.memory_mib += usage.memory_mib;
        total.cpu_ms += usage.cpu_ms;
    }
    Ok(totals)
}

fn read(process: &Process) -> Option<(Part, Usage)> {
    let part = part_of(&process.cmdline().ok()?)?;
    let (stat, rollup) = (process.stat().ok()?, process.smaps_rollup().ok()?.memory_map_rollup);
    let bytes = *rollup.iter().next()?.extension.map.get("Pss")?;
    let ticks = (stat.utime + stat.stime) as f64 + (stat.cutime + stat.cstime) as f64;
    Some((
        part,
        Usage {
            memory_mib: bytes as f64 / f64::from(1 << 20),
            cpu_ms: ticks * 1e3 / procfs::ticks_per_second() as f64,
        },
    ))
}

fn part_of(command: &[String]) -> Option<Part> {
    let program = Path::new(command.first()?).file_name()?.to_str()?;
    match if program == "keelson" { command.get(1)? } else { program } {
        "kubelet" => Some(Part::Kubelet),
        "proxy" if program == "keelson" => Some(Part::Proxy),
        "network" if program == "keelson" => Some(Part::Network),
        "kube-proxy" => Some(Part::Proxy),
        "apiserver" | "controllers" | "scheduler" if program == "keelson" => Some(Part::ControlPlane),
        "kube-apiserver" | "kube-controller-manager" | "kube-scheduler" | "etcd" => Some(Part::ControlPlane),
        "crio" | "conmon" => Some(Part::Runtime),
        other => other.starts_with("containerd").then_some(Part::Runtime),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_makers_programs_are_known_and_a_pods_own_are_not() {
        for (command, expected) in [
            ("/bin/keelson kubelet", Some(Part::Kubelet)),
            ("/usr/bin/kubelet --v=2", Some(Part::Kubelet)),
            ("keelson proxy", Some(Part::Proxy)),
            ("kube-proxy", Some(Part::Proxy)),
            ("/usr/bin/containerd-shim-runc-v2 -id 1", Some(Part::Runtime)),
            ("keelson scheduler", Some(Part::ControlPlane)),
            ("/usr/bin/etcd", Some(Part::ControlPlane)),
            ("/app/proxy", None),
            ("keelson", None),
        ] {
            assert_eq!(part_of(&Vec::from_iter(command.split(' ').map(String::from))), expected, "{command}");
        }
    }
}
