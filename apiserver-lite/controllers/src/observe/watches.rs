//! The watches: whole objects for the kinds that controllers read, metadata for all the others.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, AbortHandle, LocalBoxStream, SelectAll, StreamExt};
use k8s_openapi::api::autoscaling::v2::HorizontalPodAutoscaler;
use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use k8s_openapi::api::{apps::v1 as apps, batch::v1 as batch, core::v1 as core};
use k8s_openapi::api::{coordination::v1::Lease, discovery::v1::EndpointSlice, policy::v1::PodDisruptionBudget};
use k8s_openapi::api::{rbac::v1::ClusterRole, storage::v1 as storage};
use keelson_client::{Backoff, describe};
use kube::api::{ApiResource, DynamicObject, ObjectMeta, PartialObjectMeta};
use kube::runtime::watcher::{Config, Event};
use kube::{Api, Client};
use serde::de::DeserializeOwned;
use tokio::sync::Notify;

use super::discovery::{Discovery, discover};
use super::object::Outline;
use super::{Kind, Object, Typed};

/// Discovery can trail the definition that changed it, so it is read once more after this long.
const DISCOVERY_LAG: Duration = Duration::from_secs(2);
/// Gathers the definitions that a chart installs together into few readings.
const DISCOVERY_PAUSE: Duration = Duration::from_millis(100);

/// News for the [`World`](super::World).
pub(crate) enum Observation {
    Event(Kind, Event<Rc<dyn Object>>),
    /// These kinds are watched from now on.
    Kinds {
        kinds: BTreeSet<Kind>,
        complete: bool,
    },
}

type Events = LocalBoxStream<'static, Observation>;

/// A kind whose objects are cached whole.
struct Source {
    kind: Kind,
    watch: fn(Client) -> Events,
    #[cfg(test)]
    decode: fn(&serde_json::Value) -> Rc<dyn Object>,
}

fn sources() -> Vec<Source> {
    vec![
        source::<core::ConfigMap>(),
        source::<core::Endpoints>(),
        source::<core::Namespace>(),
        source::<core::Node>(),
        source::<core::PersistentVolume>(),
        source::<core::PersistentVolumeClaim>(),
        source::<core::Pod>(),
        source::<core::ReplicationController>(),
        source::<core::ResourceQuota>(),
        source::<core::Secret>(),
        source::<core::Service>(),
        source::<core::ServiceAccount>(),
        source::<apps::ControllerRevision>(),
        source::<apps::DaemonSet>(),
        source::<apps::Deployment>(),
        source::<apps::ReplicaSet>(),
        source::<apps::StatefulSet>(),
        source::<batch::CronJob>(),
        source::<batch::Job>(),
        source::<CertificateSigningRequest>(),
        source::<ClusterRole>(),
        source::<EndpointSlice>(),
        source::<HorizontalPodAutoscaler>(),
        source::<Lease>(),
        source::<PodDisruptionBudget>(),
        source::<storage::CSIDriver>(),
        source::<storage::StorageClass>(),
        source::<storage::VolumeAttachment>(),
    ]
}

fn source<K>() -> Source
where
    K: Typed + kube::Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send,
{
    Source {
        kind: Kind::of::<K>(),
        watch: |client| observe(Kind::of::<K>(), Api::<K>::all(client), |object| cached(object)),
        #[cfg(test)]
        decode: |value| cached(serde_json::from_str::<K>(&value.to_string()).unwrap()),
    }
}

fn cached<K: Typed + Clone>(mut object: K) -> Rc<dyn Object> {
    trim(&mut object);
    keelson_client::shrink(&mut object);
    Rc::new(object)
}

/// Drops the bulk that no controller reads. Writes are differences, so what is dropped here is never written back.
fn trim(object: &mut dyn std::any::Any) {
    if let Some(core::Pod { spec: Some(spec), .. }) = object.downcast_mut() {
        for container in spec.containers.iter_mut().chain(spec.init_containers.iter_mut().flatten()) {
            let core::Container { name, ports, resources, restart_policy, .. } = std::mem::take(container);
            *container = core::Container { name, ports, resources, restart_policy, ..Default::default() };
        }
        let is_claim = |volume: &core::Volume| volume.persistent_volume_claim.is_some() || volume.ephemeral.is_some();
        spec.volumes = spec.volumes.take().map(|volumes| volumes.iter().filter(|v| is_claim(v)).cloned().collect());
    } else if let Some(core::Node { status: Some(status), .. }) = object.downcast_mut() {
        status.images = None;
    } else if let Some(map) = object.downcast_mut::<core::ConfigMap>()
        && ![crate::cluster::ROOT_CA_NAME, crate::certificates::CLUSTER_INFO].contains(&map.name())
    {
        (map.data, map.binary_data, map.metadata.annotations) = (None, None, None);
    } else if let Some(secret) = object.downcast_mut::<core::Secret>()
        && secret.type_.as_deref() != Some(keelson_resources::bootstrap_token::SECRET_TYPE)
    {
        (secret.data, secret.metadata.annotations) = (None, None);
    }
}

fn observe<K>(kind: Kind, api: Api<K>, keep: impl Fn(K) -> Rc<dyn Object> + 'static) -> Events
where
    K: kube::Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let convert = move |event| match event {
        Event::Init => Event::Init,
        Event::InitApply(object) => Event::InitApply(keep(object)),
        Event::InitDone => Event::InitDone,
        Event::Apply(object) => Event::Apply(keep(object)),
        Event::Delete(object) => Event::Delete(keep(object)),
    };
    let events = keelson_client::watch(api, Config::default());
    events.map(move |event| Observation::Event(kind.clone(), convert(event))).boxed_local()
}

fn observe_metadata(client: Client, kind: Kind) -> Events {
    let resource = ApiResource {
        group: kind.group.to_string(),
        version: kind.version.to_string(),
        api_version: kind.api_version(),
        kind: kind.name.to_string(),
        plural: kind.plural.to_string(),
    };
    observe(kind.clone(), Api::all_with(client, &resource), move |object: PartialObjectMeta<DynamicObject>| {
        Rc::new(Outline { kind: kind.clone(), meta: ObjectMeta { annotations: None, labels: None, ..object.metadata } })
    })
}

/// An object as its watch would deliver it.
#[cfg(test)]
pub(crate) fn decode(value: &serde_json::Value) -> Rc<dyn Object> {
    if let Some(source) = sources().iter().find(|source| value["kind"] == *source.kind.name) {
        return (source.decode)(value);
    }
    let api_version = value["apiVersion"].as_str().unwrap();
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    let name = value["kind"].as_str().unwrap().to_owned();
    let (group, version, plural) = (group.to_owned().into(), version.to_owned().into(), name.to_lowercase() + "s");
    let kind = Kind { group, version, plural: plural.into(), name: name.into(), namespaced: true };
    Rc::new(Outline { kind, meta: serde_json::from_value(value["metadata"].clone()).unwrap() })
}

/// Every watch as one stream, which follows the kinds that come and go.
pub(crate) struct Watches {
    client: Client,
    events: SelectAll<Events>,
    discoveries: LocalBoxStream<'static, Discovery>,
    rediscover: Arc<Notify>,
    metadata: BTreeMap<Kind, AbortHandle>,
}

impl Watches {
    /// The kinds that are cached whole. They are watched from the start, without waiting for discovery.
    pub(crate) fn typed_kinds() -> BTreeSet<Kind> {
        sources().into_iter().map(|source| source.kind).collect()
    }

    pub(crate) fn start(client: Client) -> Self {
        let rediscover = Arc::new(Notify::new());
        Self {
            events: sources().iter().map(|source| (source.watch)(client.clone())).collect(),
            discoveries: discoveries(client.clone(), rediscover.clone()),
            rediscover,
            metadata: BTreeMap::new(),
            client,
        }
    }

    pub(crate) async fn next(&mut self) -> Option<Observation> {
        let observation = tokio::select! {
            observation = self.events.next() => observation?,
            discovery = self.discoveries.next() => self.follow(discovery?),
        };
        if let Observation::Event(kind, Event::Apply(_) | Event::Delete(_) | Event::InitApply(_)) = &observation
            && matches!(&*kind.group, "apiextensions.k8s.io" | "apiregistration.k8s.io")
        {
            self.rediscover.notify_one();
        }
        Some(observation)
    }

    fn follow(&mut self, Discovery { kinds: served, complete }: Discovery) -> Observation {
        if complete {
            self.metadata.extract_if(.., |kind, _| !served.contains(kind)).for_each(|(_, watch)| watch.abort());
        }
        let mut kinds = Self::typed_kinds();
        for kind in served {
            if !kinds.iter().any(|typed| typed.name == kind.name && typed.group == kind.group) {
                self.metadata.entry(kind.clone()).or_insert_with(|| {
                    let (events, watch) = stream::abortable(observe_metadata(self.client.clone(), kind));
                    self.events.push(events.boxed_local());
                    watch
                });
            }
        }
        kinds.extend(self.metadata.keys().cloned());
        Observation::Kinds { kinds, complete }
    }
}

/// Reads discovery at the start, whenever asked to, and for as long as it is incomplete.
fn discoveries(client: Client, asked: Arc<Notify>) -> LocalBoxStream<'static, Discovery> {
    let state = (client, asked, Some(Duration::ZERO));
    stream::unfold(state, async |(client, asked, due)| {
        let was_asked = match due {
            Some(delay) => tokio::time::timeout(delay, asked.notified()).await.is_ok(),
            None => {
                asked.notified().await;
                true
            }
        };
        if was_asked {
            tokio::time::sleep(DISCOVERY_PAUSE).await;
        }
        let mut backoff = Backoff::default();
        let discovery = loop {
            match discover(&client).await {
                Ok(discovery) => break discovery,
                Err(error @ kube::Error::Service(_)) => tracing::debug!("cannot read discovery: {}", describe(&error)),
                Err(error) => tracing::warn!("cannot read discovery: {}", describe(&error)),
            }
            tokio::time::sleep(backoff.fail()).await;
        };
        let due = (was_asked || !discovery.complete).then_some(DISCOVERY_LAG);
        Some((discovery, (client, asked, due)))
    })
    .boxed_local()
}
