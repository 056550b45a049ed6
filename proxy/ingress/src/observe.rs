//! Watches, reduced as they arrive to what routing needs.

use std::collections::BTreeMap;
use std::fmt::{self, Debug};

use futures::future::ready;
use futures::stream::{BoxStream, StreamExt};
use k8s_openapi::api::networking::v1::Ingress;
use kube::runtime::watcher::{Config, Event};
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;

use crate::backends::{SERVICE_LABEL, Service, Slice};
use crate::certificates::{self, Certificate};
use crate::class::Class;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Name {
    pub(crate) namespace: String,
    pub(crate) name: String,
}

impl Name {
    pub(crate) fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }

    pub(crate) fn of(object: &impl ResourceExt) -> Self {
        Self { namespace: object.namespace().unwrap_or_default(), name: object.name_any() }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

pub(crate) enum Update<T> {
    One(Name, Option<T>),
    /// A whole list, which replaces all that was known.
    All(BTreeMap<Name, T>),
}

pub(crate) enum Change {
    Ingresses(Update<Box<Ingress>>),
    Classes(Update<Class>),
    Secrets(Update<Certificate>),
    Services(Update<Service>),
    Slices(Update<Slice>),
}

pub(crate) type Changes = BoxStream<'static, Change>;

pub(crate) fn ingresses(client: &Client) -> Changes {
    follow(client, Config::default(), |ingress| Some(Box::new(ingress)), Change::Ingresses)
}

/// All that Ingresses refer to.
pub(crate) fn referents(client: &Client) -> [Changes; 4] {
    let for_tls = Config::default().fields("type=kubernetes.io/tls");
    [
        follow(client, Config::default(), Class::parse, Change::Classes),
        follow(client, for_tls, |secret| Some(certificates::parse(&secret)), Change::Secrets),
        follow(client, Config::default(), Service::parse, Change::Services),
        follow(client, Config::default().labels(SERVICE_LABEL), Slice::parse, Change::Slices),
    ]
}

fn follow<K, T>(client: &Client, config: Config, reduce: fn(K) -> Option<T>, change: fn(Update<T>) -> Change) -> Changes
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    T: Send + 'static,
{
    let mut listing = BTreeMap::new();
    let mut update = move |event: Event<K>| match event {
        Event::Apply(object) => Some(Update::One(Name::of(&object), reduce(object))),
        Event::Delete(object) => Some(Update::One(Name::of(&object), None)),
        Event::InitDone => Some(Update::All(std::mem::take(&mut listing))),
        Event::Init => {
            listing.clear();
            None
        }
        Event::InitApply(object) => {
            let name = Name::of(&object);
            listing.extend(reduce(object).map(|reduced| (name, reduced)));
            None
        }
    };
    let events = keelson_client::watch(Api::all(client.clone()), config);
    events.filter_map(move |event| ready(update(event).map(change))).boxed()
}
