//! Why a node does not take a pod, in the words that upstream uses and that tools match.

use std::collections::BTreeMap;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Rejection {
    NotNamed,
    Cordoned,
    Taint,
    NodeAffinity,
    Ports,
    Resources {
        too_many_pods: bool,
        short: Vec<String>,
        /// The pod would not fit even alone.
        too_small: bool,
    },
    ClaimInUse,
    VolumeAffinity,
    VolumeZone,
    VolumeMissing,
    NoVolume,
    NoStorage,
    VolumeCount,
    SpreadLabel,
    Spread,
    PodAffinity,
    PodAntiAffinity,
    OthersAntiAffinity,
}

impl Rejection {
    /// Whether the cause is other pods, so that their leaving could lift it.
    pub(crate) fn is_contention(&self) -> bool {
        matches!(
            self,
            Self::Ports
                | Self::Resources { too_small: false, .. }
                | Self::ClaimInUse
                | Self::VolumeCount
                | Self::Spread
                | Self::PodAntiAffinity
                | Self::OthersAntiAffinity
        )
    }

    pub(crate) fn reasons(&self) -> Vec<String> {
        let reason = match self {
            Self::Resources { too_many_pods, short, .. } => {
                let short = short.iter().map(|name| format!("Insufficient {name}"));
                return short.chain(too_many_pods.then(|| "Too many pods".into())).collect();
            }
            Self::NotNamed => "didn't satisfy plugin(s) [NodeAffinity]",
            Self::Cordoned => "were unschedulable",
            Self::Taint => "had untolerated taint(s)",
            Self::NodeAffinity => "didn't match Pod's node affinity/selector",
            Self::Ports => "didn't have free ports for the requested pod ports",
            Self::ClaimInUse => {
                "unavailable due to PersistentVolumeClaim with ReadWriteOncePod access mode already in-use by another pod"
            }
            Self::VolumeAffinity => "didn't match PersistentVolume's node affinity",
            Self::VolumeZone => "had no available volume zone",
            Self::VolumeMissing => "unavailable due to one or more pvc(s) bound to non-existent pv(s)",
            Self::NoVolume => "didn't find available persistent volumes to bind",
            Self::NoStorage => "did not have enough free storage",
            Self::VolumeCount => "exceed max volume count",
            Self::SpreadLabel => "didn't match pod topology spread constraints (missing required label)",
            Self::Spread => "didn't match pod topology spread constraints",
            Self::PodAffinity => "didn't match pod affinity rules",
            Self::PodAntiAffinity => "didn't match pod anti-affinity rules",
            Self::OthersAntiAffinity => "didn't satisfy existing pods anti-affinity rules",
        };
        vec![format!("node(s) {reason}")]
    }
}

/// As in `0/3 nodes are available: 1 Too many pods, 2 Insufficient cpu.`, given each node's reasons.
pub(crate) fn summarize(nodes: usize, reasons: impl Iterator<Item = String>) -> String {
    let mut counts = BTreeMap::<_, usize>::new();
    reasons.for_each(|reason| *counts.entry(reason).or_default() += 1);
    let mut parts: Vec<_> = counts.into_iter().map(|(reason, count)| format!("{count} {reason}")).collect();
    parts.sort();
    none_available(nodes, &parts.join(", "))
}

pub(crate) fn none_available(nodes: usize, why: &str) -> String {
    format!("0/{nodes} nodes are available: {why}.")
}
