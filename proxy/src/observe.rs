//! Watches, reduced to updates for the model as they arrive, so that no whole object is kept.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::mpsc::Sender;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::core::v1 as core;
use keelson_client::{Backoff, Name, Recorder, Update};
use kube::api::ListParams;
use kube::runtime::watcher::Config;
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;

use crate::engine::Input;
use crate::model::{PROXY_NAME_LABEL, Pod, Service, Slice};

const HEADLESS_LABEL: &str = "service.kubernetes.io/headless";

pub(crate) struct Observer {
    pub(crate) client: Client,
    pub(crate) recorder: Recorder,
    pub(crate) inputs: Sender<Input>,
}

impl Observer {
    /// Never ends.
    pub(crate) async fn run(&self, node_name: &str) {
        let services = Config::default().labels(&format!("!{PROXY_NAME_LABEL}"));
        let slices = Config::default().labels(&format!("!{HEADLESS_LABEL}"));
        tokio::join!(
            self.follow(services, Service::parse, Input::Services),
            self.follow(slices, Slice::parse, Input::Slices),
            self.follow_pods(format!("spec.nodeName={node_name}")),
        );
    }

    /// kube-proxy's usual role may not read pods. Services must work all the same.
    async fn follow_pods(&self, selector: String) {
        let (pods, one) =
            (Api::<core::Pod>::all(self.client.clone()), ListParams::default().fields(&selector).limit(1));
        let (mut backoff, mut reported) = (Backoff::default(), false);
        while let Err(error) = pods.list(&one).await {
            let forbidden = keelson_client::status_code(&error) == Some(403);
            if forbidden && !std::mem::replace(&mut reported, true) {
                tracing::warn!("host ports are not served until the proxy may list and watch pods");
                _ = self.inputs.send(Input::Pods(Update::All(BTreeMap::new())));
            }
            tokio::time::sleep(if forbidden { Duration::from_secs(10) } else { backoff.fail() }).await;
        }
        self.follow(Config::default().fields(&selector), Pod::parse, Input::Pods).await;
    }

    async fn follow<K, T>(
        &self,
        config: Config,
        parse: fn(&K) -> anyhow::Result<Option<T>>,
        input: fn(Update<T>) -> Input,
    ) where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
        T: Send + 'static,
    {
        let recorder = self.recorder.clone();
        let reduce = move |object: K| {
            parse(&object).unwrap_or_else(|error| {
                tracing::warn!("skipping {} {}: {error:#}", K::kind(&()), Name::of(object.meta()));
                recorder.warning(&object.object_ref(&()), "NotProxied", format!("skipped as invalid: {error:#}"));
                None
            })
        };
        let mut updates = keelson_client::follow(Api::all(self.client.clone()), config, reduce);
        while let Some(update) = updates.next().await {
            // The engine is gone only while the process ends.
            _ = self.inputs.send(input(update));
        }
    }
}
