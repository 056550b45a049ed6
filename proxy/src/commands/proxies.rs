//! The command line's side of a query.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures::StreamExt;
use k8s_openapi::api::core::v1::Node;
use kube::api::ListParams;
use kube::runtime::watcher::Event;
use kube::{Api, Client, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::node::{Annotations, annotate, watch};
use crate::query::{ANSWER_PREFIX, Answer, MODE_ANNOTATION, QUERY_PREFIX};

pub(super) const PATIENCE: Duration = Duration::from_secs(10);

pub(super) fn api_error(error: kube::Error) -> anyhow::Error {
    anyhow!(keelson_client::describe(&error))
}

/// The proxies of a cluster.
pub(super) struct Proxies {
    pub(super) client: Client,
    nodes: Api<Node>,
}

impl Proxies {
    pub(super) fn new(client: Client) -> Self {
        Self { nodes: Api::all(client.clone()), client }
    }

    /// The named node, or all that have had Keelson's proxy.
    pub(super) async fn nodes(&self, name: Option<&str>) -> Result<Vec<Node>> {
        let listed = self.nodes.list(&ListParams::default()).await.map_err(api_error);
        let mut nodes = listed.context("cannot list the nodes")?.items;
        if let Some(name) = name {
            nodes.retain(|node| node.name_any() == name);
            ensure!(!nodes.is_empty(), "there is no node {name:?}");
        }
        nodes.retain(|node| node.annotations().contains_key(MODE_ANNOTATION));
        ensure!(!nodes.is_empty(), "Keelson's proxy has not run on {}", name.unwrap_or("any node"));
        Ok(nodes)
    }

    pub(super) async fn annotate(&self, node: &str, annotations: &Annotations) -> Result<()> {
        let written = annotate(&self.nodes, node, annotations).await.map_err(api_error);
        written.map(drop).with_context(|| format!("cannot annotate the node {node}"))
    }

    pub(super) async fn ask<T: DeserializeOwned>(&self, node: &str, query: &impl Serialize) -> Result<T> {
        self.ask_with(node, query, Annotations::new(), PATIENCE).await
    }

    /// The proxy acts on `annotations` before it answers.
    pub(super) async fn ask_with<T: DeserializeOwned>(
        &self,
        node: &str,
        query: &impl Serialize,
        mut annotations: Annotations,
        patience: Duration,
    ) -> Result<T> {
        let id = fastrand::u64(..);
        let (query_key, answer_key) = (format!("{QUERY_PREFIX}{id:016x}"), format!("{ANSWER_PREFIX}{id:016x}"));
        annotations.insert(query_key.clone(), Some(serde_json::to_string(query)?));
        self.annotate(node, &annotations).await?;
        let text = tokio::time::timeout(patience, self.annotation(node, &answer_key)).await;
        self.annotate(node, &[(query_key, None), (answer_key, None)].into()).await?;
        let text = text.ok().flatten().with_context(|| {
            format!("the proxy on {node} did not answer within {} s; is it running?", patience.as_secs())
        })?;
        let unreadable = || format!("cannot read the answer of the proxy on {node}");
        let answer: Answer = serde_json::from_str(&text).with_context(unreadable)?;
        serde_json::from_value(answer.map_err(|message| anyhow!("{node}: {message}"))?).with_context(unreadable)
    }

    async fn annotation(&self, node: &str, key: &str) -> Option<String> {
        let mut events = watch(&self.nodes, node);
        loop {
            if let Event::Apply(mut node) | Event::InitApply(mut node) = events.next().await?
                && let Some(value) = node.annotations_mut().remove(key)
            {
                return Some(value);
            }
        }
    }
}
