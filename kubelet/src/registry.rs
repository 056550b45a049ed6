//! Finds a pod's handle by uid, by name, or by the id of one of its containers.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use futures::future::{BoxFuture, FutureExt, join_all};
use k8s_openapi::api::core::v1::Pod;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::pod::{Handle, Message, uid};

#[derive(Default)]
pub(crate) struct Registry {
    /// The pods that a source still wants.
    by_uid: Mutex<BTreeMap<String, Arc<Handle>>>,
    /// The sandboxes and containers that their pods believe to be alive.
    by_runtime_id: Mutex<HashMap<String, Arc<Handle>>>,
    /// Told when a pod has finished, and its resources are free.
    pub freed: Notify,
}

impl Registry {
    pub(crate) fn insert(&self, handle: Arc<Handle>) {
        self.by_uid.lock().insert(uid(&handle.pod()).into(), handle);
    }

    pub(crate) fn remove(&self, uid: &str) {
        self.by_uid.lock().remove(uid);
        self.freed.notify_one();
    }

    pub(crate) fn all(&self) -> Vec<Arc<Handle>> {
        self.by_uid.lock().values().cloned().collect()
    }

    pub(crate) fn named(&self, namespace: &str, name: &str) -> Option<Arc<Handle>> {
        let is_it = |pod: Arc<Pod>| {
            pod.metadata.name.as_deref() == Some(name) && pod.metadata.namespace.as_deref() == Some(namespace)
        };
        self.by_uid.lock().values().find(|handle| is_it(handle.pod())).cloned()
    }

    /// The pods that count against the node's resources.
    pub(crate) fn active(&self) -> Vec<Arc<Pod>> {
        self.by_uid.lock().values().filter(|handle| handle.is_active()).map(|handle| handle.pod()).collect()
    }

    /// Replaces the ids whose exits go to this pod.
    pub(crate) fn route(&self, handle: &Arc<Handle>, old: &[String], new: &[String]) {
        let mut routes = self.by_runtime_id.lock();
        for id in old {
            routes.remove(id);
        }
        routes.extend(new.iter().map(|id| (id.clone(), handle.clone())));
    }

    pub(crate) fn owner(&self, runtime_id: &str) -> Option<Arc<Handle>> {
        self.by_runtime_id.lock().get(runtime_id).cloned()
    }

    /// Tells each pod that believes in something which is not among `alive` to look again.
    pub(crate) fn doubt_all_but(&self, alive: &HashSet<&str>) {
        for (_, handle) in self.by_runtime_id.lock().iter().filter(|(id, _)| !alive.contains(id.as_str())) {
            handle.send(Message::Doubt);
        }
    }
}

impl keelson_node::Pods for Registry {
    fn admitted(&self) -> Vec<Arc<Pod>> {
        self.active()
    }

    fn remove_dead_containers(&self) -> BoxFuture<'_, ()> {
        async { drop(join_all(self.all().iter().map(|handle| handle.reclaim())).await) }.boxed()
    }
}
