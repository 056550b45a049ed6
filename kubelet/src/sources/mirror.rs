//! Keeps one mirror pod in the API for each static pod. The mirror shows the pod, and has no power over it.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{DeleteParams, PostParams, Preconditions};
use kube::{Api, Client, Resource};
use tokio::sync::watch;

use super::manifests::StaticPods;
use crate::pod::{annotation, uid};

/// Its value is the uid of the static pod.
const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";

#[derive(Clone, Default)]
pub(crate) struct Mirrors {
    pub wanted: StaticPods,
    /// `None` until the API's pods have been listed.
    present: Option<Vec<Arc<Pod>>>,
}

#[derive(Debug)]
enum Change {
    Create(Arc<Pod>),
    Delete(Arc<Pod>),
}

pub(crate) fn is_mirror(pod: &Pod) -> bool {
    annotation(pod, MIRROR_ANNOTATION).is_some()
}

/// The namespace and the name.
pub(crate) fn full_name(pod: &Pod) -> (&str, &str) {
    (pod.metadata.namespace.as_deref().unwrap_or_default(), pod.metadata.name.as_deref().unwrap_or_default())
}

fn reflects(mirror: &Pod, pod: &Pod) -> bool {
    annotation(mirror, MIRROR_ANNOTATION) == Some(uid(pod)) && mirror.metadata.deletion_timestamp.is_none()
}

impl Mirrors {
    pub(crate) fn replace(&mut self, mirrors: Vec<Pod>) {
        self.present = Some(mirrors.into_iter().map(Arc::new).collect());
    }

    pub(crate) fn insert(&mut self, mirror: Pod) {
        self.remove(&mirror);
        self.present.get_or_insert_default().push(Arc::new(mirror));
    }

    pub(crate) fn remove(&mut self, mirror: &Pod) {
        self.present.iter_mut().for_each(|present| present.retain(|other| uid(other) != uid(mirror)));
    }

    pub(crate) fn of(&self, pod: &Pod) -> Option<Arc<Pod>> {
        self.present.iter().flatten().find(|mirror| reflects(mirror, pod)).cloned()
    }

    /// A replacement is created only once the watch shows its predecessor gone, so there is exactly one.
    fn changes(&self) -> Vec<Change> {
        let Some(present) = &self.present else { return Vec::new() };
        let namesake = |among: &[Arc<Pod>], pod: &Pod| among.iter().find(|it| full_name(it) == full_name(pod)).cloned();
        let is_stale = |mirror: &Pod| {
            namesake(&self.wanted.pods, mirror).map_or(self.wanted.complete, |pod| !reflects(mirror, &pod))
        };
        let stale = present.iter().filter(|mirror| is_stale(mirror)).cloned().map(Change::Delete);
        let missing =
            self.wanted.pods.iter().filter(|pod| namesake(present, pod).is_none()).cloned().map(Change::Create);
        stale.chain(missing).collect()
    }
}

pub(crate) async fn maintain(client: Client, node: watch::Receiver<Arc<Node>>, mut mirrors: watch::Receiver<Mirrors>) {
    let mut backoff = keelson_client::Backoff::new(Duration::from_millis(100), Duration::from_secs(30));
    while mirrors.changed().await.is_ok() {
        let (changes, node) = (mirrors.borrow_and_update().changes(), node.borrow().clone());
        let mut failed = false;
        for change in changes {
            if let Err(error) = Box::pin(apply(client.clone(), &change, &node)).await {
                let (Change::Create(pod) | Change::Delete(pod)) = &change;
                tracing::warn!(
                    pod = pod.metadata.name,
                    "cannot maintain the mirror pod: {}",
                    keelson_client::describe(&error)
                );
                failed = true;
            }
        }
        if failed {
            let _ = tokio::time::timeout(backoff.fail(), mirrors.changed()).await;
            mirrors.mark_changed();
        } else {
            backoff.reset();
        }
    }
}

async fn apply(client: Client, change: &Change, node: &Node) -> kube::Result<()> {
    let (Change::Create(pod) | Change::Delete(pod)) = change;
    let (namespace, name) = full_name(pod);
    let api = Api::<Pod>::namespaced(client, namespace);
    let (result, harmless) = match change {
        Change::Create(_) => {
            let mut mirror = Pod::clone(pod);
            mirror.metadata.uid = None;
            mirror.metadata.annotations.get_or_insert_default().insert(MIRROR_ANNOTATION.into(), uid(pod).into());
            mirror.metadata.owner_references = node.controller_owner_ref(&()).map(|mut owner| {
                owner.block_owner_deletion = None;
                vec![owner]
            });
            (api.create(&PostParams::default(), &mirror).await.map(drop), &[409][..])
        }
        Change::Delete(_) => {
            let preconditions = Some(Preconditions { uid: pod.metadata.uid.clone(), resource_version: None });
            let now = DeleteParams { grace_period_seconds: Some(0), preconditions, ..DeleteParams::default() };
            (api.delete(name, &now).await.map(drop), &[404, 409][..])
        }
    };
    result.or_else(|error| {
        keelson_client::status_code(&error).filter(|code| harmless.contains(code)).map(drop).ok_or(error)
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::pod::example::pod;

    fn mirror(of: &str, deleted: bool) -> Pod {
        let mut mirror = pod(json!({}));
        mirror.metadata.annotations = Some([(MIRROR_ANNOTATION.into(), of.into())].into());
        mirror.metadata.deletion_timestamp = deleted.then(|| crate::pod::time(Default::default()));
        mirror
    }

    fn changes(wanted: Vec<Pod>, complete: bool, present: Vec<Pod>) -> Vec<&'static str> {
        let wanted = StaticPods { pods: wanted.into_iter().map(Arc::new).collect(), read: true, complete };
        let mut mirrors = Mirrors { wanted, present: None };
        assert!(mirrors.changes().is_empty(), "nothing is done before the API has been listed");
        mirrors.replace(present);
        mirrors
            .changes()
            .iter()
            .map(|change| if matches!(change, Change::Create(_)) { "create" } else { "delete" })
            .collect()
    }

    #[test]
    fn a_deleted_or_outdated_mirror_is_replaced_exactly_once() {
        let wanted = || vec![pod(json!({}))];
        assert_eq!(changes(wanted(), true, vec![mirror("u", true)]), ["delete"]);
        assert_eq!(changes(wanted(), true, vec![mirror("older", false)]), ["delete"]);
        assert_eq!(changes(wanted(), true, vec![]), ["create"]);
        assert!(changes(wanted(), true, vec![mirror("u", false)]).is_empty());
    }

    #[test]
    fn a_mirror_stays_while_its_manifest_may_only_be_broken() {
        assert!(changes(vec![], false, vec![mirror("u", false)]).is_empty());
        assert_eq!(changes(vec![], true, vec![mirror("u", false)]), ["delete"]);
    }
}
