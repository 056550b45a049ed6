//! How full the claims are that the node's pods use.

use std::collections::BTreeMap;

use keelson_node::stats::{FileSystem, PodStats};

use super::page::{Kind, Labels, Page};

/// The end of a gauge's name, its help, and how to read it.
type Gauge = (&'static str, &'static str, fn(&FileSystem) -> u64);

const GAUGES: [Gauge; 6] = [
    ("capacity_bytes", "The volume's size.", |it| it.capacity_bytes),
    ("available_bytes", "The room left in it.", |it| it.available_bytes),
    ("used_bytes", "The room taken in it.", |it| it.used_bytes),
    ("inodes", "The most inodes that it can have.", |it| it.inodes),
    ("inodes_free", "The inodes left in it.", |it| it.inodes_free),
    ("inodes_used", "The inodes taken in it.", |it| it.inodes_used),
];

/// A claim that several pods share has one series.
pub(crate) fn claims(pods: &[PodStats]) -> String {
    let mut claims = BTreeMap::new();
    for stats in pods {
        let namespace = stats.pod.metadata.namespace.as_deref().unwrap_or_default();
        claims.extend(stats.volumes.iter().filter_map(|(it, usage)| Some(((namespace, it.claim.as_deref()?), usage))));
    }
    let mut page = Page::default();
    for (name, help, read) in GAUGES.into_iter().filter(|_| !claims.is_empty()) {
        let samples = claims.iter().map(|(&(namespace, claim), usage)| {
            (Labels::new(&[("namespace", namespace), ("persistentvolumeclaim", claim)]), read(usage))
        });
        page.family(&format!("kubelet_volume_stats_{name}"), Kind::Gauge, help, samples);
    }
    page.text
}
