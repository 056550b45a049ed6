//! A snapshot as `/metrics/resource` and as `/metrics/cadvisor`.

use keelson_node::stats::{ContainerStats, DeviceUsage, Interface, PodStats, Snapshot, Usage};

use super::page::Kind::{self, Counter, Gauge};
use super::page::{Labels, Page};

/// The name, kind and help of a family, and how to read it from a `T`.
type Family<T, Value> = (&'static str, Kind, &'static str, fn(&T) -> Value);

const RESOURCE: [Family<Usage, f64>; 3] = [
    ("cpu_usage_seconds_total", Counter, "Processor time used.", |it| seconds(it.cpu.total)),
    ("memory_working_set_bytes", Gauge, "Memory in use, less the inactive page cache.", |it| {
        it.memory.working_set as f64
    }),
    ("swap_usage_bytes", Gauge, "Swap in use.", |it| it.memory.swap as f64),
];

#[rustfmt::skip]
const CGROUP: [Family<Usage, f64>; 8] = [
    ("container_cpu_user_seconds_total", Counter, "Processor time in user mode.", |it| seconds(it.cpu.user)),
    ("container_cpu_system_seconds_total", Counter, "Processor time in the kernel.", |it| seconds(it.cpu.system)),
    ("container_memory_usage_bytes", Gauge, "All memory in use.", |it| it.memory.usage as f64),
    ("container_memory_working_set_bytes", Gauge, "Usage less inactive cache.", |it| it.memory.working_set as f64),
    ("container_memory_rss", Gauge, "Anonymous memory in bytes.", |it| it.memory.rss as f64),
    ("container_memory_cache", Gauge, "Page cache in bytes.", |it| it.memory.cache as f64),
    ("container_memory_swap", Gauge, "Swap in bytes.", |it| it.memory.swap as f64),
    ("container_spec_memory_limit_bytes", Gauge, "The limit, or 0.", |it| it.memory.limit.unwrap_or(0) as f64),
];

/// Not for the node as a whole, whose figures come from procfs.
const BELOW_ROOT: [Family<Usage, f64>; 4] = [
    ("container_spec_cpu_shares", Gauge, "The CPU weight.", |it| it.cpu.shares as f64),
    ("container_oom_events_total", Counter, "Processes killed for lack of memory.", |it| it.oom_kills as f64),
    ("container_processes", Gauge, "Running processes.", |it| it.processes as f64),
    ("container_threads", Gauge, "Running threads.", |it| it.threads as f64),
];

/// Only for cgroups with a CPU limit.
#[rustfmt::skip]
const THROTTLING: [Family<Usage, f64>; 5] = [
    ("container_cpu_cfs_periods_total", Counter, "Periods that have passed.", |it| it.cpu.periods as f64),
    ("container_cpu_cfs_throttled_periods_total", Counter, "Periods cut short.", |it| it.cpu.throttled_periods as f64),
    ("container_cpu_cfs_throttled_seconds_total", Counter, "Time spent throttled.", |it| seconds(it.cpu.throttled)),
    ("container_spec_cpu_quota", Gauge, "Microseconds a period.", |it| it.cpu.quota_micros.unwrap_or(0) as f64),
    ("container_spec_cpu_period", Gauge, "The period in microseconds.", |it| it.cpu.period_micros as f64),
];

const DEVICE: [Family<DeviceUsage, u64>; 4] = [
    ("container_fs_reads_bytes_total", Counter, "Bytes read.", |it| it.read_bytes),
    ("container_fs_writes_bytes_total", Counter, "Bytes written.", |it| it.written_bytes),
    ("container_fs_reads_total", Counter, "Reads completed.", |it| it.reads),
    ("container_fs_writes_total", Counter, "Writes completed.", |it| it.writes),
];

const NETWORK: [Family<Interface, u64>; 8] = [
    ("container_network_receive_bytes_total", Counter, "Bytes received.", |it| it.received.bytes),
    ("container_network_receive_packets_total", Counter, "Packets received.", |it| it.received.packets),
    ("container_network_receive_errors_total", Counter, "Errors in receiving.", |it| it.received.errors),
    ("container_network_receive_packets_dropped_total", Counter, "Packets dropped coming in.", |it| {
        it.received.dropped
    }),
    ("container_network_transmit_bytes_total", Counter, "Bytes sent.", |it| it.sent.bytes),
    ("container_network_transmit_packets_total", Counter, "Packets sent.", |it| it.sent.packets),
    ("container_network_transmit_errors_total", Counter, "Errors in sending.", |it| it.sent.errors),
    ("container_network_transmit_packets_dropped_total", Counter, "Packets dropped going out.", |it| it.sent.dropped),
];

fn seconds(nanos: u64) -> f64 {
    nanos as f64 / 1e9
}

fn pod_labels(stats: &PodStats) -> Labels {
    let metadata = &stats.pod.metadata;
    let [namespace, name] = [&metadata.namespace, &metadata.name].map(|it| it.as_deref().unwrap_or_default());
    Labels::new(&[("namespace", namespace), ("pod", name)])
}

/// metrics-server finds a label by its position in the text, so `container` comes first.
fn container_labels(pod: &PodStats, container: &ContainerStats) -> Labels {
    let metadata = &pod.pod.metadata;
    let [namespace, name] = [&metadata.namespace, &metadata.name].map(|it| it.as_deref().unwrap_or_default());
    Labels::new(&[("container", &container.name), ("namespace", namespace), ("pod", name)])
}

fn containers(snapshot: &Snapshot) -> impl Iterator<Item = (&PodStats, &ContainerStats)> {
    snapshot.pods.iter().flat_map(|pod| pod.containers.iter().map(move |container| (pod, container)))
}

fn start_times(page: &mut Page, snapshot: &Snapshot, labels: fn(&PodStats, &ContainerStats) -> Labels) {
    let samples = containers(snapshot).map(|(pod, it)| (labels(pod, it), seconds(it.started.unsigned_abs())));
    page.family("container_start_time_seconds", Gauge, "When the container started, in Unix time.", samples);
}

/// What metrics-server reads.
pub(crate) fn resource(snapshot: &Snapshot) -> String {
    let mut page = Page::at(snapshot.time);
    let scopes: [(_, Vec<_>); 3] = [
        ("container", containers(snapshot).map(|(pod, it)| (container_labels(pod, it), &it.usage)).collect()),
        ("pod", snapshot.pods.iter().map(|pod| (pod_labels(pod), &pod.usage)).collect()),
        ("node", vec![(Labels::default(), &snapshot.node)]),
    ];
    for (scope, cgroups) in &scopes {
        for (name, kind, help, read) in RESOURCE {
            page.family(&format!("{scope}_{name}"), kind, help, cgroups.iter().map(|(labels, it)| (labels, read(it))));
        }
    }
    start_times(&mut page, snapshot, container_labels);
    page.text
}

/// The series of cAdvisor that dashboards and alerts use.
pub(crate) fn cadvisor(snapshot: &Snapshot, cores: i64) -> String {
    let outer = |labels: Labels, usage: &Usage| labels.with("container", "").with("id", &usage.cgroup);
    let of_node = [&snapshot.node, &snapshot.all_pods].map(|usage| (outer(Labels::default(), usage), usage));
    let of_pods = snapshot.pods.iter().map(|pod| (outer(pod_labels(pod), &pod.usage), &pod.usage));
    let of_containers = containers(snapshot).map(|(pod, it)| (cadvisor_labels(pod, it), &it.usage));
    let cgroups: Vec<_> = of_node.into_iter().chain(of_pods).chain(of_containers).collect();

    let mut page = Page::at(snapshot.time);
    let cpu = cgroups.iter().map(|(labels, it)| (labels.with("cpu", "total"), seconds(it.cpu.total)));
    page.family("container_cpu_usage_seconds_total", Counter, "Processor time used.", cpu);
    let seen = cgroups.iter().map(|(labels, _)| (labels, snapshot.time / 1_000_000_000));
    page.family("container_last_seen", Gauge, "When the cgroup was read, in Unix time.", seen);
    write(&mut page, &CGROUP, cgroups.iter().cloned());
    write(&mut page, &BELOW_ROOT, cgroups.iter().filter(|(_, it)| it.cgroup != "/").cloned());
    write(&mut page, &THROTTLING, cgroups.iter().filter(|(_, it)| it.cpu.quota_micros.is_some()).cloned());
    let devices =
        cgroups.iter().flat_map(|(labels, it)| it.devices.iter().map(|it| (labels.with("device", &it.device), it)));
    write(&mut page, &DEVICE, devices);
    // Rules select a pod's network by a non-empty image and name, which cAdvisor takes from the sandbox.
    let sandbox = |pod: &PodStats| outer(pod_labels(pod), &pod.usage).with("image", "sandbox").with("name", "sandbox");
    let networks = snapshot.pods.iter().map(|pod| (sandbox(pod), &pod.interfaces));
    let networks = networks.chain([(outer(Labels::default(), &snapshot.node), &snapshot.interfaces)]);
    let interfaces =
        networks.flat_map(|(labels, all)| all.iter().map(move |it| (labels.with("interface", &it.name), it)));
    write(&mut page, &NETWORK, interfaces);
    start_times(&mut page, snapshot, cadvisor_labels);
    page.single("machine_cpu_cores", Gauge, "Logical processors.", cores as f64);
    page.single("machine_memory_bytes", Gauge, "Installed memory.", snapshot.node.memory.limit.unwrap_or(0) as f64);
    page.text
}

fn cadvisor_labels(pod: &PodStats, container: &ContainerStats) -> Labels {
    let specs =
        pod.pod.spec.iter().flat_map(|spec| spec.containers.iter().chain(spec.init_containers.iter().flatten()));
    let image = specs.filter(|it| it.name == container.name).find_map(|it| it.image.as_deref()).unwrap_or_default();
    container_labels(pod, container)
        .with("id", &container.usage.cgroup)
        .with("image", image)
        .with("name", &container.id)
}

fn write<'a, T: 'a, Value: std::fmt::Display>(
    page: &mut Page,
    families: &[Family<T, Value>],
    sources: impl Iterator<Item = (Labels, &'a T)>,
) {
    let sources: Vec<_> = sources.collect();
    for (name, kind, help, read) in families {
        page.family(name, *kind, help, sources.iter().map(|(labels, source)| (labels, read(source))));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::sync::Arc;

    use super::*;

    fn snapshot() -> Snapshot {
        let usage = |cgroup: &str| {
            let mut usage = Usage { cgroup: cgroup.into(), ..Default::default() };
            usage.cpu.total = 1_500_000_000;
            usage
        };
        let pod = serde_json::from_value(serde_json::json!({"metadata": {"name": "p", "namespace": "n"}})).unwrap();
        let containers = vec![ContainerStats { name: "c".into(), usage: usage("/pods/p/c"), ..Default::default() }];
        let pods = vec![PodStats { pod: Arc::new(pod), usage: usage("/pods/p"), containers, ..Default::default() }];
        Snapshot { time: 7_000_000, node: usage("/"), all_pods: usage("/pods"), pods, ..Default::default() }
    }

    #[test]
    fn resource_samples_are_in_seconds_and_carry_their_time() {
        let page = resource(&snapshot());
        assert!(
            page.contains("\ncontainer_cpu_usage_seconds_total{container=\"c\",namespace=\"n\",pod=\"p\"} 1.5 7\n")
        );
        assert!(page.contains("\nnode_cpu_usage_seconds_total 1.5 7\n"));
    }

    #[test]
    fn no_cadvisor_series_appears_twice() {
        let (page, mut seen) = (cadvisor(&snapshot(), 2), HashSet::new());
        for series in page.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.split(' ').next()) {
            assert!(seen.insert(series), "{series}");
        }
    }
}
