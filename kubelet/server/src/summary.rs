//! A snapshot in the shape of the Summary API, `/stats/summary`.

use jiff::Timestamp;
use keelson_node::stats::{ContainerStats, Detail, FileSystem, Interface, PodStats, Snapshot, Usage};
use serde_json::{Map, Value, json};

/// Pods are written one at a time: a tree of values for a whole node would take megabytes.
pub(crate) fn render(node_name: &str, snapshot: &Snapshot, detail: Detail) -> String {
    let writer = Writer { time: time(snapshot.time), is_full: detail == Detail::Storage };
    let pods: Vec<_> = snapshot.pods.iter().map(|pod| writer.pod(pod).to_string()).collect();
    format!(r#"{{"node":{},"pods":[{}]}}"#, writer.node(node_name, snapshot), pods.join(","))
}

fn time(nanos: i64) -> String {
    Timestamp::from_second(nanos / 1_000_000_000).unwrap_or_default().to_string()
}

struct Writer {
    time: String,
    is_full: bool,
}

impl Writer {
    fn node(&self, name: &str, snapshot: &Snapshot) -> Value {
        let mut all_pods = self.usage(&snapshot.all_pods, snapshot.boot_time);
        all_pods["name"] = "pods".into();
        let mut node = self.usage(&snapshot.node, snapshot.boot_time);
        node["nodeName"] = name.into();
        node["systemContainers"] = json!([all_pods]);
        if self.is_full {
            node["network"] = self.network(&snapshot.interfaces);
            node["fs"] = self.file_system(&snapshot.node_fs);
            if let Some(images) = snapshot.image_fs.map(|images| self.file_system(&images)) {
                node["runtime"] = json!({"imageFs": images, "containerFs": images});
            }
            let processes = snapshot.processes;
            node["rlimit"] = json!({"time": self.time, "maxpid": processes.limit, "curproc": processes.running});
        }
        node
    }

    fn pod(&self, stats: &PodStats) -> Value {
        let metadata = &stats.pod.metadata;
        let mut pod = self.usage(&stats.usage, stats.started);
        pod["podRef"] = json!({"name": metadata.name, "namespace": metadata.namespace, "uid": metadata.uid});
        pod["containers"] = stats.containers.iter().map(|container| self.container(container)).collect();
        if self.is_full {
            let volumes = stats.volumes.iter().map(|(placed, usage)| {
                let mut volume = self.file_system(usage);
                volume["name"] = placed.name.as_str().into();
                if let Some(claim) = &placed.claim {
                    volume["pvcRef"] = json!({"name": claim, "namespace": metadata.namespace});
                }
                volume
            });
            pod["volume"] = volumes.collect();
            pod["network"] = self.network(&stats.interfaces);
            pod["ephemeral-storage"] = self.file_system(&stats.ephemeral);
            pod["process_stats"] = json!({"process_count": stats.usage.processes});
        }
        pod
    }

    fn container(&self, stats: &ContainerStats) -> Value {
        let mut container = self.usage(&stats.usage, stats.started);
        container["name"] = stats.name.as_str().into();
        if self.is_full {
            container["rootfs"] = self.file_system(&stats.root_fs);
            container["logs"] = self.file_system(&stats.logs);
        }
        container
    }

    fn usage(&self, Usage { cpu, memory, .. }: &Usage, started: i64) -> Value {
        let mut usage = json!({
            "startTime": time(started),
            "cpu": {"time": self.time, "usageNanoCores": cpu.nano_cores, "usageCoreNanoSeconds": cpu.total},
            "memory": {
                "time": self.time,
                "usageBytes": memory.usage,
                "workingSetBytes": memory.working_set,
                "rssBytes": memory.rss,
                "pageFaults": memory.page_faults,
                "majorPageFaults": memory.major_page_faults,
            },
            "swap": {"time": self.time, "swapUsageBytes": memory.swap},
        });
        if let Some(available) = memory.available() {
            usage["memory"]["availableBytes"] = available.into();
        }
        usage
    }

    /// The default interface's counters stand beside the list of all.
    fn network(&self, interfaces: &[Interface]) -> Value {
        let counters = |Interface { name, received, sent }: &Interface| json!({"name": name, "rxBytes": received.bytes, "rxErrors": received.errors, "txBytes": sent.bytes, "txErrors": sent.errors});
        let mut network = interfaces.iter().find(|it| it.name == "eth0").map_or_else(|| Map::new().into(), counters);
        network["time"] = self.time.as_str().into();
        network["interfaces"] = interfaces.iter().map(counters).collect();
        network
    }

    fn file_system(&self, it: &FileSystem) -> Value {
        json!({
            "time": self.time,
            "availableBytes": it.available_bytes,
            "capacityBytes": it.capacity_bytes,
            "usedBytes": it.used_bytes,
            "inodesFree": it.inodes_free,
            "inodes": it.inodes,
            "inodesUsed": it.inodes_used,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_interface_is_listed_and_storage_is_left_out_on_request() {
        let interfaces = ["eth0", "net1"].map(|name| Interface { name: name.into(), ..Default::default() }).into();
        let snapshot = Snapshot { pods: vec![PodStats { interfaces, ..Default::default() }], ..Default::default() };
        let pod = |detail| serde_json::from_str::<Value>(&render("n", &snapshot, detail)).unwrap()["pods"][0].take();

        let network = &pod(Detail::Storage)["network"];
        assert_eq!((&network["name"], &network["interfaces"][1]["name"]), (&json!("eth0"), &json!("net1")));
        assert!(pod(Detail::CpuAndMemory).get("ephemeral-storage").is_none());
    }
}
