//! One watch for each ConfigMap and Secret, shared by the pods that use it and ended with the last of them.

use std::collections::HashMap;
use std::fmt::Debug;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::{ConfigMap, Node, Secret};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::sync::{Notify, watch};
use tokio::task::AbortHandle;

use crate::error::{Error, Result};

const FIRST_LIST_PATIENCE: Duration = Duration::from_secs(2);

trait Object:
    Resource<Scope = NamespaceResourceScope, DynamicType = ()>
    + Clone
    + Debug
    + DeserializeOwned
    + PartialEq
    + Send
    + Sync
    + 'static
{
}
impl Object for ConfigMap {}
impl Object for Secret {}

/// The node's watches.
#[derive(Clone)]
pub struct Sources {
    pub(crate) client: Option<Client>,
    /// The kubelet's own Node. It has a uid once it has come from the API.
    pub(crate) node: watch::Receiver<Arc<Node>>,
    config_maps: Arc<Watches<ConfigMap>>,
    secrets: Arc<Watches<Secret>>,
}

/// By namespace and name.
type Watches<K> = Mutex<HashMap<(String, String), Weak<Watch<K>>>>;

impl Sources {
    /// Without a client, every read fails.
    pub fn new(client: Option<Client>, node: watch::Receiver<Arc<Node>>) -> Self {
        Self { client, node, config_maps: Arc::default(), secrets: Arc::default() }
    }

    pub fn for_pod(&self, namespace: &str) -> PodSources {
        PodSources {
            shared: self.clone(),
            namespace: namespace.into(),
            config_maps: Mutex::default(),
            secrets: Mutex::default(),
            changed: Arc::default(),
        }
    }
}

/// One pod's view of its namespace. It keeps alive the watch on each object that it has read.
pub struct PodSources {
    shared: Sources,
    namespace: String,
    config_maps: Mutex<Vec<Arc<Watch<ConfigMap>>>>,
    secrets: Mutex<Vec<Arc<Watch<Secret>>>>,
    changed: Arc<Notify>,
}

impl PodSources {
    /// The ConfigMap without its metadata, or `None` if there is none of that name.
    pub async fn config_map(&self, name: &str) -> Result<Option<Arc<ConfigMap>>> {
        self.read(&self.shared.config_maps, &self.config_maps, name).await
    }

    /// The Secret without its metadata, or `None` if there is none of that name.
    pub async fn secret(&self, name: &str) -> Result<Option<Arc<Secret>>> {
        self.read(&self.shared.secrets, &self.secrets, name).await
    }

    /// Ends when the data of an object has changed since it was read, also if that was before this call.
    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    async fn read<K: Object>(
        &self,
        shared: &Arc<Watches<K>>,
        held: &Mutex<Vec<Arc<Watch<K>>>>,
        name: &str,
    ) -> Result<Option<Arc<K>>> {
        let what = || format!("{} {name:?}", K::kind(&()).to_lowercase());
        let client = self.shared.client.as_ref().ok_or_else(|| Error::standalone(what()))?;
        let watch = Watch::share(shared, client, &self.namespace, name);
        {
            let mut held = held.lock();
            if !held.iter().any(|other| Arc::ptr_eq(other, &watch)) {
                held.push(watch.clone());
            }
        }
        let mut state = watch.state.subscribe();
        drop(tokio::time::timeout(FIRST_LIST_PATIENCE, state.wait_for(|state| state.object.is_some())).await);
        // Listening only from here on spares the pod a wake-up for the list that it has just waited for.
        watch.read_and_listen(&self.changed).ok_or_else(|| Error::Fetch {
            what: what(),
            cause: "the API server has not answered, or does not let this node read it".into(),
        })
    }
}

struct State<K> {
    /// The outer `None` stands until the first list has come.
    object: Option<Option<Arc<K>>>,
    listeners: Vec<Weak<Notify>>,
}

struct Watch<K> {
    state: watch::Sender<State<K>>,
    task: AbortHandle,
    key: (String, String),
    registry: Arc<Watches<K>>,
}

impl<K: Object> Watch<K> {
    fn share(registry: &Arc<Watches<K>>, client: &Client, namespace: &str, name: &str) -> Arc<Self> {
        let key = (namespace.to_owned(), name.to_owned());
        let mut watches = registry.lock();
        if let Some(watch) = watches.get(&key).and_then(Weak::upgrade) {
            return watch;
        }
        let escaped = name.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\=");
        let config = watcher::Config::default().fields(&format!("metadata.name={escaped}"));
        let events = keelson_client::watch(Api::<K>::namespaced(client.clone(), namespace), config);
        let state = watch::Sender::new(State { object: None, listeners: Vec::new() });
        let task = tokio::spawn(follow(events, state.clone())).abort_handle();
        let watch = Arc::new(Self { state, task, key: key.clone(), registry: registry.clone() });
        watches.insert(key, Arc::downgrade(&watch));
        watch
    }

    fn read_and_listen(&self, listener: &Arc<Notify>) -> Option<Option<Arc<K>>> {
        let (listener, mut object) = (Arc::downgrade(listener), None);
        self.state.send_if_modified(|state| {
            state.listeners.retain(|other| other.strong_count() > 0 && !other.ptr_eq(&listener));
            state.listeners.push(listener);
            object = state.object.clone();
            false
        });
        object
    }
}

impl<K> Drop for Watch<K> {
    fn drop(&mut self) {
        self.task.abort();
        let mut watches = self.registry.lock();
        if watches.get(&self.key).is_some_and(|watch| watch.strong_count() == 0) {
            watches.remove(&self.key);
        }
    }
}

async fn follow<K: Object>(mut events: BoxStream<'static, Event<K>>, state: watch::Sender<State<K>>) {
    let keep = |mut object: K| {
        *object.meta_mut() = Default::default();
        Some(Arc::new(object))
    };
    let mut listed = None;
    while let Some(event) = events.next().await {
        match event {
            Event::Init => listed = None,
            Event::InitApply(object) => listed = keep(object),
            Event::InitDone => publish(&state, listed.take()),
            Event::Apply(object) => publish(&state, keep(object)),
            Event::Delete(_) => publish(&state, None),
        }
    }
}

fn publish<K: PartialEq>(state: &watch::Sender<State<K>>, object: Option<Arc<K>>) {
    state.send_if_modified(|state| {
        let changed = state.object.as_ref() != Some(&object);
        if changed {
            state.object = Some(object);
            state.listeners.iter().filter_map(Weak::upgrade).for_each(|listener| listener.notify_one());
        }
        changed
    });
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{FakeApi, own_node};

    #[tokio::test]
    async fn pods_share_one_watch_that_ends_with_the_last_of_them() {
        let api = FakeApi::with_config_map(json!({"k": "v"}));
        let sources = Sources::new(Some(api.client()), own_node());
        let (first, second) = (sources.for_pod("ns"), sources.for_pod("ns"));
        let read = first.config_map("c").await.unwrap().unwrap();
        assert!(Arc::ptr_eq(&read, &second.config_map("c").await.unwrap().unwrap()));

        drop(first);
        assert_eq!(sources.config_maps.lock().len(), 1);
        drop(second);
        assert!(sources.config_maps.lock().is_empty());
    }
}
