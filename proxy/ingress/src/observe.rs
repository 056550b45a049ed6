//! Watches, reduced as they arrive to what routing needs.

use std::fmt::Debug;

use futures::stream::{BoxStream, StreamExt};
use k8s_openapi::api::networking::v1::Ingress;
use keelson_client::Update;
use kube::runtime::watcher::Config;
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;

use crate::backends::{SERVICE_LABEL, Service, Slice};
use crate::certificates::{self, Certificate};
use crate::class::Class;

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
    keelson_client::follow(Api::all(client.clone()), config, reduce).map(change).boxed()
}
