//! The watches, as one stream of updates.

use std::collections::HashSet;
use std::fmt::Debug;

use futures::StreamExt;
use futures::stream::{self, LocalBoxStream};
use k8s_openapi::api::core::v1::{Namespace, Node, PersistentVolume, PersistentVolumeClaim, Pod};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::storage::v1::{CSIDriver, CSINode, CSIStorageCapacity, StorageClass};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::runtime::watcher::{Config, Event};
use kube::{Api, Client, Resource};

/// An object's key, and its new state or `None` if it is gone.
pub(crate) enum Update {
    /// By uid, so that a pod made again under the same name is another pod.
    Pod(String, Option<Box<Pod>>),
    Node(String, Option<Box<Node>>),
    Namespace(String, Option<Box<Namespace>>),
    Budget(String, Option<Box<PodDisruptionBudget>>),
    Claim(String, Option<Box<PersistentVolumeClaim>>),
    Volume(String, Option<Box<PersistentVolume>>),
    Class(String, Option<Box<StorageClass>>),
    Driver(String, Option<Box<CSIDriver>>),
    NodeDrivers(String, Option<Box<CSINode>>),
    Capacity(String, Option<Box<CSIStorageCapacity>>),
    /// One of the [`WATCHES`] has delivered its first listing.
    Listed,
}

pub(crate) const WATCHES: usize = 10;

pub(crate) fn updates(client: &Client) -> LocalBoxStream<'static, Update> {
    let unfinished = Config::default().fields("status.phase!=Succeeded,status.phase!=Failed");
    let watches: [_; WATCHES] = [
        watch(client, unfinished, |metadata| metadata.uid.clone().unwrap_or_default(), Update::Pod),
        watch(client, Config::default(), full_name, Update::Node),
        watch(client, Config::default(), full_name, Update::Namespace),
        watch(client, Config::default(), full_name, Update::Budget),
        watch(client, Config::default(), full_name, Update::Claim),
        watch(client, Config::default(), full_name, Update::Volume),
        watch(client, Config::default(), full_name, Update::Class),
        watch(client, Config::default(), full_name, Update::Driver),
        watch(client, Config::default(), full_name, Update::NodeDrivers),
        watch(client, Config::default(), full_name, Update::Capacity),
    ];
    stream::select_all(watches).boxed_local()
}

/// `NAME` or `NAMESPACE/NAME`.
fn full_name(metadata: &ObjectMeta) -> String {
    let name = metadata.name.as_deref().unwrap_or_default();
    metadata.namespace.as_ref().map_or_else(|| name.to_owned(), |namespace| format!("{namespace}/{name}"))
}

fn watch<K>(
    client: &Client,
    config: Config,
    key: fn(&ObjectMeta) -> String,
    update: fn(String, Option<Box<K>>) -> Update,
) -> LocalBoxStream<'static, Update>
where
    K: Resource<DynamicType = ()> + Clone + serde::de::DeserializeOwned + Debug + Send + 'static,
{
    let mut listing = Listing { key, update, known: HashSet::new(), pending: Vec::new(), listed: false };
    keelson_client::watch(Api::all(client.clone()), config)
        .flat_map(move |event| stream::iter(listing.take(event)))
        .boxed_local()
}

/// Turns a new listing into the updates that the watch missed.
struct Listing<K> {
    key: fn(&ObjectMeta) -> String,
    update: fn(String, Option<Box<K>>) -> Update,
    known: HashSet<String>,
    /// The keys in the listing so far.
    pending: Vec<String>,
    listed: bool,
}

impl<K: Resource> Listing<K> {
    fn take(&mut self, event: Event<K>) -> Vec<Update> {
        match event {
            Event::Init => {
                self.pending.clear();
                Vec::new()
            }
            Event::InitApply(object) => {
                self.pending.push((self.key)(object.meta()));
                self.take(Event::Apply(object))
            }
            Event::InitDone => {
                let before =
                    std::mem::replace(&mut self.known, std::mem::take(&mut self.pending).into_iter().collect());
                let gone =
                    before.into_iter().filter(|key| !self.known.contains(key)).map(|key| (self.update)(key, None));
                let first = !std::mem::replace(&mut self.listed, true);
                gone.chain(first.then_some(Update::Listed)).collect()
            }
            Event::Apply(object) => {
                let key = (self.key)(object.meta());
                self.known.insert(key.clone());
                vec![(self.update)(key, Some(Box::new(object)))]
            }
            Event::Delete(object) => {
                let key = (self.key)(object.meta());
                self.known.remove(&key);
                vec![(self.update)(key, None)]
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_listing_reports_what_vanished_while_the_watch_was_broken() {
        let mut listing =
            Listing { key: full_name, update: Update::Node, known: HashSet::new(), pending: Vec::new(), listed: false };
        let node = |name: &str| {
            Event::InitApply(Node {
                metadata: ObjectMeta { name: Some(name.into()), ..Default::default() },
                ..Default::default()
            })
        };
        let events = [Event::Init, node("a"), node("b"), Event::InitDone, Event::Init, node("b"), Event::InitDone];
        let spell = |update| match update {
            Update::Node(name, node) => format!("{}{name}", if node.is_some() { '+' } else { '-' }),
            _ => "listed".into(),
        };
        let updates: Vec<_> = events.into_iter().flat_map(|event| listing.take(event)).map(spell).collect();
        assert_eq!(updates, ["+a", "+b", "listed", "+b", "-a"]);
    }
}
