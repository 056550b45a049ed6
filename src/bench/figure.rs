//! What can be measured.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A group of a cluster's processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Part {
    Kubelet,
    Proxy,
    /// Keelson's agent for the pod network.
    Network,
    /// containerd or CRI-O, with its process for each pod.
    Runtime,
    /// The API server with its store, the controllers and the scheduler.
    ControlPlane,
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Kubelet => "Kubelet",
            Self::Proxy => "Proxy",
            Self::Network => "Network agent",
            Self::Runtime => "Runtime",
            Self::ControlPlane => "Control plane",
        })
    }
}

/// In the order in which they are shown. The names are part of the results format.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Figure {
    Up,
    PodStart,
    RuntimeFloor,
    ExitReport,
    PodDelete,
    Burst,
    Churn,
    IdleMemory(Part),
    LoadedMemory(Part),
    LoadedCpu(Part),
    /// When a phase of a pod's start begins, counted from the first one.
    PhaseBegins(String),
    PhaseTakes(String),
    Change,
    ColdSync,
    ProxyMemory,
    ConnectDirect,
    Connect,
    ConnectionRate,
    Request,
    Datagram,
    Throughput,
    RolloutFailures,
    SwitchFailures,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Better {
    Lower,
    Higher,
}

impl Figure {
    /// Its name and unit. For a part or a phase, `{}` stands for that.
    fn description(&self) -> (&'static str, &'static str) {
        match self {
            Self::Up => ("Cluster start", "s"),
            Self::PodStart => ("Pod start", "ms"),
            Self::RuntimeFloor => ("Pod start by bare runtime calls", "ms"),
            Self::ExitReport => ("Exit report", "ms"),
            Self::PodDelete => ("Pod delete", "ms"),
            Self::Burst => ("Burst", "s"),
            Self::Churn => ("Churn", "pods/s"),
            Self::IdleMemory(_) => ("{} memory, idle", "MiB"),
            Self::LoadedMemory(_) => ("{} memory", "MiB"),
            Self::LoadedCpu(_) => ("{} CPU", "ms/min"),
            Self::PhaseBegins(_) => ("Start phase {} begins", "ms"),
            Self::PhaseTakes(_) => ("Start phase {}", "ms"),
            Self::Change => ("Endpoint change", "ms"),
            Self::ColdSync => ("Cold sync", "s"),
            Self::ProxyMemory => ("Proxy memory", "MiB"),
            Self::ConnectDirect => ("Connection to a pod", "µs"),
            Self::Connect => ("Connection to a service", "µs"),
            Self::ConnectionRate => ("Connection rate", "1/s"),
            Self::Request => ("TCP round trip", "µs"),
            Self::Datagram => ("UDP round trip", "µs"),
            Self::Throughput => ("Throughput", "Gbit/s"),
            Self::RolloutFailures => ("Failed connections in a rollout", "%"),
            Self::SwitchFailures => ("Failed connections in a live switch", "%"),
        }
    }

    pub(super) fn unit(&self) -> &'static str {
        self.description().1
    }

    pub(super) fn better(&self) -> Better {
        if matches!(self, Self::Churn | Self::ConnectionRate | Self::Throughput) {
            Better::Higher
        } else {
            Better::Lower
        }
    }

    /// What the size of a load counts.
    pub(super) fn counted(&self) -> &'static str {
        if matches!(self, Self::Burst | Self::LoadedMemory(_) | Self::LoadedCpu(_)) { "pods" } else { "services" }
    }

    /// Phases explain a pod's start, and are no result in themselves.
    pub(super) fn is_phase(&self) -> bool {
        matches!(self, Self::PhaseBegins(_) | Self::PhaseTakes(_))
    }

    pub(super) fn at(self, load: u32) -> Measure {
        Measure { figure: self, load: Some(load) }
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let detail = match self {
            Self::IdleMemory(part) | Self::LoadedMemory(part) | Self::LoadedCpu(part) => part.to_string(),
            Self::PhaseBegins(phase) | Self::PhaseTakes(phase) => phase.clone(),
            _ => String::new(),
        };
        f.pad(&self.description().0.replace("{}", &detail))
    }
}

/// A figure, under a load if it depends on one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Measure {
    pub(super) figure: Figure,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) load: Option<u32>,
}

impl From<Figure> for Measure {
    fn from(figure: Figure) -> Self {
        Self { figure, load: None }
    }
}

impl fmt::Display for Measure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let load = self.load.map(|load| format!(", {load} {}", self.figure.counted())).unwrap_or_default();
        write!(f, "{}{load} ({})", self.figure, self.figure.unit())
    }
}
