//! Tells the control plane of a driver: in the CSINode, and in the Node's annotations and labels.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::storage::v1::{CSINode, CSINodeDriver, VolumeNodeResources};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use keelson_client::{Backoff, describe, status_code};
use kube::api::{Api, Patch, PatchParams, PostParams};
use kube::{Client, ResourceExt};
use serde_json::{Value, json};
use tokio::sync::{Mutex, watch};
use tokio::time::{sleep, timeout};

use crate::error::{Error, Result};
use crate::wire::csi::NodeInfo;

/// Upstream's controller attaches volumes only to nodes with this annotation.
pub const CONTROLLER_ATTACHES: &str = "volumes.kubernetes.io/controller-managed-attach-detach";
/// A JSON object that gives the node's id at each driver.
const NODE_IDS: &str = "csi.volume.kubernetes.io/nodeid";
const PATIENCE: Duration = Duration::from_secs(10);

pub(super) struct Announcer {
    client: Client,
    node: watch::Receiver<Arc<Node>>,
    pub(super) turn: Mutex<()>,
}

/// A driver's name, and what it says of this node if it is registered.
type News<'a> = (&'a str, Option<&'a NodeInfo>);

impl Announcer {
    pub(super) fn new(client: Client, node: watch::Receiver<Arc<Node>>) -> Self {
        Self { client, node, turn: Mutex::default() }
    }

    /// Outlasts conflicts and outages, and fails if the API server refuses.
    pub(super) async fn announce(&self, news: Option<News<'_>>) -> Result<()> {
        let (mut node, mut backoff) = (self.node.clone(), Backoff::default());
        drop(node.wait_for(|node| node.metadata.uid.is_some()).await);
        loop {
            let node = node.borrow().clone();
            match timeout(PATIENCE, self.write(node, news)).await {
                Ok(Ok(outcome)) => return outcome,
                Ok(Err(error)) if status_code(&error).is_some_and(|code| code < 500 && !matches!(code, 409 | 429)) => {
                    return Err(Error::Api { action: "record the node's CSI drivers", cause: describe(&error) });
                }
                _ => sleep(backoff.fail()).await,
            }
        }
    }

    /// The inner error is a driver that contradicts the node.
    async fn write(&self, mut node: Arc<Node>, news: Option<News<'_>>) -> kube::Result<Result<()>> {
        let (nodes, name) = (Api::<Node>::all(self.client.clone()), node.name_any());
        if let Some(news) = news {
            // A registrar that restarts goes and comes at once, and the watch may not have shown the going yet.
            node = Arc::new(nodes.get(&name).await?);
            match node_patch(&node, news) {
                Ok(Some(patch)) => drop(nodes.patch(&name, &PatchParams::default(), &Patch::Merge(patch)).await?),
                Ok(None) => {}
                Err(error) => return Ok(Err(error)),
            }
        }
        self.write_csi_node(&node, news).await.map(Ok)
    }

    async fn write_csi_node(&self, node: &Node, news: Option<News<'_>>) -> kube::Result<()> {
        let name = node.name_any();
        let api = Api::<CSINode>::all(self.client.clone());
        let stored = api.get_opt(&name).await?;
        let wanted = csi_node(stored.clone().unwrap_or_default(), node, news);
        match stored {
            None => api.create(&PostParams::default(), &wanted).await.map(drop),
            Some(stored) if stored == wanted => Ok(()),
            Some(_) => api.replace(&name, &PostParams::default(), &wanted).await.map(drop),
        }
    }
}

fn segments(info: &NodeInfo) -> impl Iterator<Item = (&String, &String)> {
    info.accessible_topology.iter().flat_map(|topology| &topology.segments)
}

/// Labels stay when a driver goes, because volumes' node affinities still refer to them.
fn node_patch(node: &Node, (name, info): News<'_>) -> Result<Option<Value>> {
    let labels: BTreeMap<_, _> = info.into_iter().flat_map(segments).collect();
    for (key, value) in &labels {
        if let Some(old) = node.labels().get(*key).filter(|old| old != value) {
            let message = format!("CSI driver {name} puts the node in {key}={value}, but its label says {old:?}");
            return Err(Error::Invalid(message));
        }
    }
    let stored = node.annotations().get(NODE_IDS).and_then(|text| serde_json::from_str(text).ok());
    let mut ids: BTreeMap<String, String> = stored.unwrap_or_default();
    let id = info.map(|info| info.node_id.clone());
    if ids.remove(name) == id && labels.keys().all(|key| node.labels().contains_key(*key)) {
        return Ok(None);
    }
    ids.extend(id.map(|id| (name.to_owned(), id)));
    let ids = (!ids.is_empty()).then(|| json!(ids).to_string());
    let annotations = json!({NODE_IDS: ids, CONTROLLER_ATTACHES: "true"});
    let metadata = json!({"resourceVersion": node.resource_version(), "labels": labels, "annotations": annotations});
    Ok(Some(json!({"metadata": metadata})))
}

fn csi_node(mut object: CSINode, node: &Node, news: Option<News<'_>>) -> CSINode {
    let (name, uid) = (node.name_any(), node.uid().unwrap_or_default());
    object.metadata.name = Some(name.clone());
    let owner = OwnerReference { api_version: "v1".into(), kind: "Node".into(), name, uid, ..Default::default() };
    object.metadata.owner_references = Some(vec![owner]);
    if let Some((name, info)) = news {
        let drivers = &mut object.spec.drivers;
        drivers.retain(|driver| driver.name != name);
        drivers.extend(info.map(|info| entry(name, info)));
        drivers.sort_by(|a, b| a.name.cmp(&b.name));
    }
    object
}

fn entry(name: &str, info: &NodeInfo) -> CSINodeDriver {
    let keys: Vec<_> = segments(info).map(|(key, _)| key.clone()).collect();
    let count = (info.max_volumes_per_node > 0).then(|| info.max_volumes_per_node.try_into().unwrap_or(i32::MAX));
    CSINodeDriver {
        name: name.into(),
        node_id: info.node_id.clone(),
        topology_keys: Some(keys).filter(|keys| !keys.is_empty()),
        allocatable: count.map(|count| VolumeNodeResources { count: Some(count) }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::from_json;
    use crate::wire::csi::Topology;

    fn in_zone(zone: &str) -> NodeInfo {
        let accessible_topology = Some(Topology { segments: [("zone".into(), zone.into())].into() });
        NodeInfo { node_id: "1".into(), max_volumes_per_node: 1 << 40, accessible_topology }
    }

    #[test]
    fn a_driver_changes_only_its_own_part_of_the_node() {
        let node =
            from_json(json!({"metadata": {"labels": {"zone": "a"}, "annotations": {NODE_IDS: r#"{"old":"1"}"#}}}));
        let ids =
            |news| node_patch(&node, news).unwrap().map(|patch| patch["metadata"]["annotations"][NODE_IDS].clone());
        let (here, elsewhere) = (in_zone("a"), in_zone("b"));
        assert_eq!(ids(("new", Some(&here))), Some(r#"{"new":"1","old":"1"}"#.into()));
        assert_eq!(ids(("old", Some(&here))), None);
        assert_eq!(ids(("old", None)), Some(Value::Null));
        assert!(node_patch(&node, ("new", Some(&elsewhere))).unwrap_err().to_string().contains("zone=b"));
    }

    #[test]
    fn announcing_a_driver_twice_changes_nothing() {
        let (node, info) = (from_json(json!({"metadata": {"name": "n", "uid": "u"}})), in_zone("a"));
        let first = csi_node(CSINode::default(), &node, Some(("d", Some(&info))));
        let expected =
            json!([{"name": "d", "nodeID": "1", "topologyKeys": ["zone"], "allocatable": {"count": i32::MAX}}]);
        assert_eq!(json!(first.spec.drivers), expected);
        assert_eq!(csi_node(first.clone(), &node, Some(("d", Some(&info)))), first);
    }
}
