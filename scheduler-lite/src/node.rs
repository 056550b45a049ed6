//! A node, and running totals of what is on it.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;
use std::rc::Rc;

use k8s_openapi::api::core::v1::{Node, NodeSpec, Taint};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use keelson_conventions::Resources;

use crate::pod::{Footprint, HostPort, Uid};

/// Resources as whole numbers, CPU in thousandths. Wide enough that no sum of pods overflows.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Amounts {
    pub(crate) cpu: i128,
    pub(crate) memory: i128,
    pub(crate) others: BTreeMap<String, i128>,
}

impl Amounts {
    pub(crate) fn of(resources: &Resources) -> Self {
        let others = resources.0.iter().filter(|(name, _)| !matches!(name.as_str(), "cpu" | "memory"));
        Self {
            cpu: resources.amount("cpu").milli_value().into(),
            memory: resources.amount("memory").value().into(),
            others: others.map(|(name, amount)| (name.clone(), amount.value().into())).collect(),
        }
    }

    pub(crate) fn get(&self, name: &str) -> i128 {
        match name {
            "cpu" => self.cpu,
            "memory" => self.memory,
            _ => self.others.get(name).copied().unwrap_or(0),
        }
    }

    pub(crate) fn nonzero(&self) -> impl Iterator<Item = (&str, i128)> {
        let others = self.others.iter().map(|(name, &amount)| (name.as_str(), amount));
        [("cpu", self.cpu), ("memory", self.memory)].into_iter().chain(others).filter(|&(_, amount)| amount != 0)
    }

    fn add(&mut self, other: &Self, sign: Sign) {
        self.cpu += other.cpu * sign as i128;
        self.memory += other.memory * sign as i128;
        for (name, amount) in &other.others {
            *self.others.entry(name.clone()).or_default() += amount * sign as i128;
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sign {
    Add = 1,
    Remove = -1,
}

/// How many there are of each key. A key of which there are none is absent.
#[derive(Debug)]
pub(crate) struct Tally<K>(pub(crate) HashMap<K, i64>);

impl<K> Default for Tally<K> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<K: Clone + Eq + Hash> Tally<K> {
    pub(crate) fn count(&mut self, key: &K, sign: Sign) {
        let count = self.0.entry(key.clone()).or_default();
        *count += sign as i64;
        if *count == 0 {
            self.0.remove(key);
        }
    }
}

/// What the Node object says.
#[derive(Debug, Default)]
pub(crate) struct Machine {
    /// Only its name, labels and taints.
    pub(crate) node: Node,
    pub(crate) cordoned: bool,
    pub(crate) allocatable: Amounts,
    pub(crate) max_pods: usize,
    /// Sizes in bytes, by each of an image's names.
    pub(crate) images: HashMap<String, i64>,
}

impl Machine {
    pub(crate) fn of(node: Node) -> Self {
        let (spec, status) = (node.spec.unwrap_or_default(), node.status.unwrap_or_default());
        let allocatable = Amounts::of(&Resources::from_api(status.allocatable.as_ref()));
        let images =
            status.images.into_iter().flatten().flat_map(|image| {
                image.names.into_iter().flatten().map(move |name| (name, image.size_bytes.unwrap_or(0)))
            });
        Self {
            node: Node {
                metadata: ObjectMeta {
                    name: node.metadata.name,
                    labels: node.metadata.labels,
                    ..ObjectMeta::default()
                },
                spec: Some(NodeSpec { taints: spec.taints, ..NodeSpec::default() }),
                status: None,
            },
            cordoned: spec.unschedulable == Some(true),
            max_pods: allocatable.get("pods").try_into().unwrap_or(0),
            allocatable,
            images: images.collect(),
        }
    }

    pub(crate) fn label(&self, key: &str) -> Option<&str> {
        self.node.metadata.labels.as_ref()?.get(key).map(String::as_str)
    }

    pub(crate) fn taints(&self) -> &[Taint] {
        self.node.spec.as_ref().and_then(|spec| spec.taints.as_deref()).unwrap_or_default()
    }

    /// Whether the same pods fit. Most updates of a node are heartbeats.
    pub(crate) fn filters_like(&self, other: &Self) -> bool {
        (&self.node, self.cordoned, &self.allocatable) == (&other.node, other.cordoned, &other.allocatable)
    }
}

/// What the pods on a node use.
#[derive(Debug, Default)]
pub(crate) struct Load {
    pub(crate) pods: HashMap<Uid, Rc<Footprint>>,
    pub(crate) requests: Amounts,
    pub(crate) weight: Amounts,
    pub(crate) ports: Tally<HostPort>,
    priorities: Tally<i32>,
    /// Pods for which room is held until their victims leave or their volumes are ready.
    pub(crate) nominees: Vec<Rc<Footprint>>,
}

impl Load {
    pub(crate) fn count(&mut self, pod: &Rc<Footprint>, sign: Sign) {
        match sign {
            Sign::Add => self.pods.insert(pod.uid.clone(), pod.clone()),
            Sign::Remove => self.pods.remove(&pod.uid),
        };
        self.requests.add(&pod.requests, sign);
        self.weight.add(&pod.weight, sign);
        self.priorities.count(&pod.priority, sign);
        pod.ports.iter().for_each(|port| self.ports.count(port, sign));
    }

    pub(crate) fn has_pod_below(&self, priority: i32) -> bool {
        self.priorities.0.keys().any(|&other| other < priority)
    }

    /// The nominees that `pod` must leave room for.
    pub(crate) fn ahead_of(&self, pod: &Footprint) -> impl Iterator<Item = &Footprint> {
        self.nominees
            .iter()
            .map(Rc::as_ref)
            .filter(|nominee| nominee.priority >= pod.priority && nominee.uid != pod.uid)
    }
}
