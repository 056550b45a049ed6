//! A node's plugins in a scratch folder, and a plugin for them to find.

use std::collections::BTreeMap;
use std::future::ready;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use prost::Message;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::UnixListener;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::ledger::{Book, Seat};
use crate::rpc::{self, Answers, Call};
use crate::wire::csi::{NodeGetInfo, NodeInfo};
use crate::wire::devices::{
    Access, Allocate, Allocations, Device, DeviceList, GetDevicePluginOptions, HEALTHY, ListAndWatch, Options, VERSION,
};
use crate::wire::registration::{GetInfo, NotifyRegistrationStatus, PluginInfo};
use crate::{Host, Interface, Plugins, from_json};

pub(crate) const RESOURCE: &str = "example.com/widget";
/// Only a test that is about to fail waits this long.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

/// The pod `ns/p`, whose init containers and containers each have a name and a number of widgets.
pub(crate) fn pod(init: &[(&str, u32)], apps: &[(&str, u32)]) -> Pod {
    let container =
        |(name, count): &(&str, u32)| json!({"name": name, "resources": {"limits": {RESOURCE: count.to_string()}}});
    let [init, apps] = [init, apps].map(|all| Value::from_iter(all.iter().map(container)));
    let metadata = json!({"namespace": "ns", "name": "p", "uid": "u"});
    from_json(json!({"metadata": metadata, "spec": {"initContainers": init, "containers": apps}}))
}

pub(crate) struct Node {
    pub plugins: Plugins,
    pub root: TempDir,
}

impl Node {
    /// `book` is what an earlier kubelet has left.
    pub(crate) fn start(mut book: Value, pods: &[Pod]) -> Self {
        let (root, pods) = (tempfile::tempdir().unwrap(), Vec::from_iter(pods.iter().cloned().map(Arc::new)));
        book["version"] = 1.into();
        std::fs::write(root.path().join("assignments.json"), book.to_string()).unwrap();
        let plugins = Plugins::start(Host {
            root_dir: root.path().into(),
            interfaces: vec![Interface::Csi, Interface::DevicePlugin, Interface::PodResources],
            patience: PATIENCE,
            cpu_policy: None,
            runtime: keelson_cri::Runtime::new(root.path().join("absent.sock").to_str().unwrap()).unwrap(),
            client: None,
            node: watch::channel(Arc::default()).1,
            active_pods: Box::new(move || pods.clone()),
        });
        Self { plugins: plugins.unwrap(), root }
    }

    pub(crate) fn socket(&self, name: &str) -> PathBuf {
        self.root.path().join("plugins_registry").join(name)
    }

    /// Puts a plugin's socket in the registry, and waits until the plugin is told that it is registered.
    pub(crate) async fn plug_in(&self, socket: &str, kind: &'static str, name: &'static str) -> Plugin {
        let (is_registered, devices) = Default::default();
        let plugin = Plugin { socket: socket.into(), kind, name, is_registered, devices };
        let (listener, served) = (UnixListener::bind(self.socket(socket)).unwrap(), plugin.clone());
        tokio::spawn(rpc::serve(listener, move |method, request| served.respond(method, request)));
        timeout(PATIENCE, plugin.is_registered.subscribe().wait_for(|it| *it)).await.unwrap().unwrap();
        plugin
    }

    /// Waits until exactly these widgets are healthy.
    pub(crate) async fn offers(&self, ids: &[&str]) {
        let holds = |book: &Book| book.healthy(RESOURCE).eq(ids);
        timeout(PATIENCE, self.plugins.ledger().subscribe().wait_for(holds)).await.unwrap().unwrap();
    }
}

/// As a CSI driver it gives the node its socket's name for an id. As a device plugin it tells each container its
/// widgets in a variable of that name.
#[derive(Clone)]
pub(crate) struct Plugin {
    socket: String,
    kind: &'static str,
    name: &'static str,
    is_registered: watch::Sender<bool>,
    /// Nothing is sent until there are some.
    devices: watch::Sender<Vec<Device>>,
}

impl Plugin {
    pub(crate) fn list(&self, healthy: &[&str]) {
        let device = |id: &&str| Device { id: (*id).into(), health: HEALTHY.into(), topology: None };
        self.devices.send_replace(healthy.iter().map(device).collect());
    }

    fn respond(&self, method: &str, request: Bytes) -> Answers {
        match method {
            GetInfo::METHOD => rpc::answer(request, |_: GetInfo| {
                let (kind, name) = (self.kind.into(), self.name.into());
                let supported_versions = vec!["1.0.0".into(), VERSION.into()];
                ready(Ok(PluginInfo { kind, name, endpoint: String::new(), supported_versions }))
            }),
            NotifyRegistrationStatus::METHOD => rpc::answer(request, |status: NotifyRegistrationStatus| {
                self.is_registered.send_replace(status.plugin_registered);
                ready(Ok(()))
            }),
            NodeGetInfo::METHOD => rpc::answer(request, |_: NodeGetInfo| {
                ready(Ok(NodeInfo { node_id: self.socket.clone(), ..NodeInfo::default() }))
            }),
            GetDevicePluginOptions::METHOD => {
                rpc::answer(request, |_: GetDevicePluginOptions| ready(Ok(Options::default())))
            }
            ListAndWatch::METHOD => {
                stream::unfold((self.devices.subscribe(), Vec::new()), |(mut lists, sent)| async move {
                    let devices = lists.wait_for(|devices| *devices != sent).await.ok()?.clone();
                    Some((Ok(DeviceList { devices: devices.clone() }.encode_to_vec()), (lists, devices)))
                })
                .boxed()
            }
            Allocate::METHOD => rpc::answer(request, |request: Allocate| {
                let envs = [(self.socket.clone(), request.containers[0].ids.join(" "))].into();
                ready(Ok(Allocations { containers: vec![Access { envs, ..Access::default() }] }))
            }),
            other => rpc::unknown(other),
        }
    }
}

/// What each container is told of its widgets, as `SOCKET=IDS`.
pub(crate) async fn widgets(node: &Node, pod: &Pod) -> Result<Vec<String>, crate::Error> {
    let mut told = Vec::new();
    for (seat, _) in Seat::all(pod) {
        let mut variables = BTreeMap::new();
        node.plugins.equipment(pod, seat.container).await?.add_variables(&mut variables);
        told.extend(variables.iter().map(|(name, value)| format!("{name}={value}")));
    }
    Ok(told)
}
