//! The proxy's own Node: where its zone, its wanted mode and queries come from, and where its status and answers go.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use futures::StreamExt;
use k8s_openapi::api::core::v1::Node;
use keelson_client::Backoff;
use keelson_dataplane::Mode;
use keelson_policy::Policies;
use kube::api::{Patch, PatchParams};
use kube::runtime::watcher::{Config, Event};
use kube::{Api, ResourceExt};
use serde_json::json;
use tokio::sync::mpsc::UnboundedReceiver;

use crate::engine::Input;
use crate::health::Health;
use crate::model::NodeFacts;
use crate::query::{
    ANSWER_PREFIX, Answer, DRAINING_ANNOTATION, LONGEST_ANSWER, MODE_ANNOTATION, PolicyQuery, QUERY_PREFIX,
    WANTED_ANNOTATION,
};

const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
const AUTOSCALER_TAINT: &str = "ToBeDeletedByClusterAutoscaler";
/// After this long, whoever asked has gone without removing the answer.
const ANSWER_LIFETIME: Duration = Duration::from_secs(60);

/// A value to set, or `None` to remove, for each key.
pub(crate) type Annotations = BTreeMap<String, Option<String>>;

pub(crate) async fn annotate(nodes: &Api<Node>, name: &str, annotations: &Annotations) -> kube::Result<Node> {
    nodes.patch(name, &PatchParams::default(), &Patch::Merge(json!({"metadata": {"annotations": annotations}}))).await
}

pub(crate) fn watch(nodes: &Api<Node>, name: &str) -> futures::stream::BoxStream<'static, Event<Node>> {
    keelson_client::watch(nodes.clone(), Config::default().fields(&format!("metadata.name={name}")))
}

pub(crate) fn addresses(node: &Node) -> impl Iterator<Item = (&str, IpAddr)> {
    let listed = node.status.iter().flat_map(|status| status.addresses.iter().flatten());
    listed.filter_map(|entry| Some((entry.type_.as_str(), entry.address.parse().ok()?)))
}

fn facts(node: &Node) -> NodeFacts {
    let primary =
        |v4| addresses(node).filter(|(_, ip)| ip.is_ipv4() == v4).min_by_key(|(kind, _)| *kind != "InternalIP");
    NodeFacts {
        zone: node.labels().get(ZONE_LABEL).cloned(),
        primary_ips: [true, false].into_iter().filter_map(primary).map(|(_, ip)| ip).collect(),
    }
}

fn is_leaving(node: &Node) -> bool {
    let mut taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
    node.metadata.deletion_timestamp.is_some() || taints.any(|taint| taint.key == AUTOSCALER_TAINT)
}

pub(crate) enum Report {
    Status { mode: Mode, draining: Vec<Mode> },
    Answer { id: String, answer: Answer },
}

pub(crate) struct OwnNode {
    nodes: Api<Node>,
    name: String,
    inputs: Sender<Input>,
    health: Arc<Health>,
    policies: Policies,
    /// The annotations as last seen. `None` while the Node does not exist.
    seen: Option<BTreeMap<String, String>>,
    listed: bool,
    status: Annotations,
    unsent_answers: Annotations,
    /// The queries on the Node that were passed on.
    taken: BTreeSet<String>,
    /// When each answer on the Node was first seen there.
    answers_seen: BTreeMap<String, Instant>,
}

impl OwnNode {
    pub(crate) fn new(
        nodes: Api<Node>,
        name: String,
        inputs: Sender<Input>,
        health: Arc<Health>,
        policies: Policies,
    ) -> Self {
        Self {
            nodes,
            name,
            inputs,
            health,
            policies,
            seen: None,
            listed: false,
            status: Annotations::new(),
            unsent_answers: Annotations::new(),
            taken: BTreeSet::new(),
            answers_seen: BTreeMap::new(),
        }
    }

    /// Never ends.
    pub(crate) async fn run(mut self, mut reports: UnboundedReceiver<Report>) {
        let mut events = watch(&self.nodes, &self.name);
        let (mut backoff, mut retry) = (Backoff::new(Duration::from_millis(50), Duration::from_secs(30)), None);
        loop {
            tokio::select! {
                Some(event) = events.next() => self.observe(event),
                Some(report) = reports.recv() => self.take(report),
                () = tokio::time::sleep(retry.unwrap_or(ANSWER_LIFETIME)) => {}
            }
            while let Ok(report) = reports.try_recv() {
                self.take(report);
            }
            retry = self.write().await.err().map(|error| {
                tracing::warn!("cannot annotate the node {}: {}", self.name, keelson_client::describe(&error));
                backoff.fail()
            });
            if retry.is_none() {
                backoff.reset();
            }
        }
    }

    fn observe(&mut self, event: Event<Node>) {
        match event {
            Event::Apply(node) | Event::InitApply(node) => {
                self.health.set_node_is_leaving(is_leaving(&node));
                let wanted_mode = node.annotations().get(WANTED_ANNOTATION).cloned();
                self.send(Input::Node { facts: facts(&node), wanted_mode });
                self.listed = true;
                self.take_queries(node.annotations());
                self.seen = Some(node.metadata.annotations.unwrap_or_default());
            }
            // The kubelet may not have registered it yet, and services need not wait for that.
            Event::InitDone if !std::mem::replace(&mut self.listed, true) => {
                self.send(Input::Node { facts: NodeFacts::default(), wanted_mode: None });
            }
            Event::Init | Event::Delete(_) => self.seen = None,
            Event::InitDone => {}
        }
    }

    fn take_queries(&mut self, annotations: &BTreeMap<String, String>) {
        self.taken.retain(|key| annotations.contains_key(key));
        self.answers_seen.retain(|key, _| annotations.contains_key(key));
        for (key, text) in annotations {
            if key.starts_with(ANSWER_PREFIX) {
                self.answers_seen.entry(key.clone()).or_insert_with(Instant::now);
            } else if let Some(id) = key.strip_prefix(QUERY_PREFIX).filter(|_| self.taken.insert(key.clone())) {
                self.take_query(id, text);
            }
        }
    }

    fn take_query(&mut self, id: &str, text: &str) {
        match (serde_json::from_str(text), serde_json::from_str(text)) {
            (Ok(query), _) => self.send(Input::Query { id: id.into(), query }),
            (_, Ok(PolicyQuery::Judge(legs))) => self.queue_answer(id, &Ok(json!(self.policies.judge(&legs)))),
            (Err(error), _) => self.queue_answer(id, &Err(format!("the proxy does not know this query: {error}"))),
        }
    }

    fn take(&mut self, report: Report) {
        match report {
            Report::Status { mode, draining } => {
                let draining = draining.iter().map(|mode| mode.name()).collect::<Vec<_>>().join(",");
                self.status.insert(MODE_ANNOTATION.into(), Some(mode.to_string()));
                self.status.insert(DRAINING_ANNOTATION.into(), Some(draining).filter(|modes| !modes.is_empty()));
            }
            Report::Answer { id, answer } => self.queue_answer(&id, &answer),
        }
    }

    fn queue_answer(&mut self, id: &str, answer: &Answer) {
        let text = Some(json!(answer).to_string()).filter(|text| text.len() <= LONGEST_ANSWER);
        let text =
            text.unwrap_or_else(|| json!(Answer::Err("the answer is too long for an annotation".into())).to_string());
        self.unsent_answers
            .extend([(format!("{QUERY_PREFIX}{id}"), None), (format!("{ANSWER_PREFIX}{id}"), Some(text))]);
    }

    async fn write(&mut self) -> kube::Result<()> {
        let Some(seen) = &self.seen else { return Ok(()) };
        let mut annotations = self.status.clone();
        annotations.retain(|key, value| seen.get(key) != value.as_ref());
        let abandoned = self.answers_seen.iter().filter(|(_, since)| since.elapsed() >= ANSWER_LIFETIME);
        annotations.extend(abandoned.map(|(key, _)| (key.clone(), None)));
        // Answers get one try: one that the API refuses must not hold up the status, and whoever asked will time out.
        annotations.append(&mut self.unsent_answers);
        if !annotations.is_empty() {
            self.seen =
                Some(annotate(&self.nodes, &self.name, &annotations).await?.metadata.annotations.unwrap_or_default());
        }
        Ok(())
    }

    fn send(&self, input: Input) {
        // The engine is gone only while the process ends.
        _ = self.inputs.send(input);
    }
}
