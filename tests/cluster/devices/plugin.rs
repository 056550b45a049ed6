//! A device plugin whose widgets are all `/dev/zero` under another name.

use std::future::ready;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, stream};
use keelson_plugins::rpc::{self, Answers, Call, Peer, Status};
use keelson_plugins::wire::devices::{
    Access, Allocate, Allocations, Device, DeviceIds, DeviceList, DeviceNode, GetDevicePluginOptions,
    GetPreferredAllocation, HEALTHY, ListAndWatch, Options, PreStartContainer, Preferences, Register, VERSION,
};
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::watch;

use crate::plugin_host::listen;

pub(super) const RESOURCE: &str = "example.com/widget";
const FOLDER: &str = "/var/lib/kubelet/device-plugins";

#[derive(Clone, Default)]
pub(super) struct Widgets {
    /// The one that is unhealthy.
    pub broken: watch::Sender<&'static str>,
    /// The widgets of each container that was about to start.
    pub prepared: Arc<Mutex<Vec<String>>>,
}

impl Widgets {
    /// Registers again whenever a new kubelet has removed its socket.
    pub(super) async fn serve(self) {
        let socket = format!("{FOLDER}/widgets.sock");
        loop {
            let widgets = self.clone();
            let server = rpc::serve(listen(&socket), move |method, request| widgets.respond(method, request));
            let registration = async {
                let kubelet = Peer::new(&Path::new(FOLDER).join("kubelet.sock"), Duration::from_secs(30)).unwrap();
                let request = Register {
                    version: VERSION.into(),
                    endpoint: "widgets.sock".into(),
                    resource_name: RESOURCE.into(),
                };
                let mut is_registered = false;
                while Path::new(&socket).exists() {
                    is_registered = is_registered || kubelet.call(request.clone()).await.is_ok();
                    tokio::time::sleep(Duration::from_millis(20)).await;
                }
            };
            tokio::select! { () = server => {}, () = registration => {} }
        }
    }

    fn respond(&self, method: &str, request: Bytes) -> Answers {
        match method {
            GetDevicePluginOptions::METHOD => rpc::answer(request, |_: GetDevicePluginOptions| {
                ready(Ok(Options { pre_start_required: true, get_preferred_allocation_available: true }))
            }),
            ListAndWatch::METHOD => {
                let mut changes = self.broken.subscribe();
                changes.mark_changed();
                let lists = stream::unfold(changes, |mut changes| async move {
                    changes.changed().await.ok()?;
                    let list = list(*changes.borrow());
                    Some((Ok(list.encode_to_vec()), changes))
                });
                lists.boxed()
            }
            // It likes the last ones best, where the kubelet would take the first.
            GetPreferredAllocation::METHOD => rpc::answer(request, |mut request: GetPreferredAllocation| {
                let choice = request.containers.remove(0);
                let ids = choice.available.into_iter().rev().take(choice.size.try_into().unwrap()).collect();
                ready(Ok(Preferences { containers: vec![DeviceIds { ids }] }))
            }),
            Allocate::METHOD => {
                rpc::answer(request, |mut request: Allocate| allocate(request.containers.remove(0).ids))
            }
            PreStartContainer::METHOD => rpc::answer(request, |request: PreStartContainer| {
                self.prepared.lock().push(request.ids.join(","));
                ready(Ok(()))
            }),
            other => rpc::unknown(other),
        }
    }
}

fn list(broken: &str) -> DeviceList {
    let device = |id: &str| Device {
        id: id.into(),
        health: if id == broken { "Unhealthy" } else { HEALTHY }.into(),
        topology: None,
    };
    DeviceList { devices: ["a", "b", "c", "d"].map(device).into() }
}

/// It hangs when it is asked for more than one.
async fn allocate(ids: Vec<String>) -> Result<Allocations, Status> {
    let [id] = ids.as_slice() else { return std::future::pending().await };
    let node = DeviceNode {
        container_path: format!("/dev/widget-{id}"),
        host_path: "/dev/zero".into(),
        permissions: "rw".into(),
    };
    Ok(Allocations {
        containers: vec![Access {
            envs: [("WIDGET".into(), id.clone())].into(),
            devices: vec![node],
            ..Access::default()
        }],
    })
}
