//! A device plugin that is found in `plugins_registry`, and gives all that an answer to `Allocate` can hold.

use std::fs;
use std::future::ready;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use futures::{StreamExt, stream};
use keelson_plugins::rpc::{self, Answers, Call};
use keelson_plugins::wire::devices::{
    Access, Allocate, Allocations, CdiDevice, Device, DeviceList, GetDevicePluginOptions, HEALTHY, ListAndWatch, Mount,
    Options, VERSION,
};
use keelson_plugins::wire::registration::{GetInfo, NotifyRegistrationStatus, PluginInfo};
use prost::Message;
use serde_json::json;

use crate::plugin_host::listen;

pub(super) const GADGET: &str = "example.com/gadget";
pub(super) const SOCKET: &str = "/var/lib/kubelet/plugins_registry/gadgets.sock";
const FIRMWARE: &str = "/run/gadget-firmware";

/// Counts its allocations, and tells each container the number of its own.
#[derive(Clone, Default)]
pub(super) struct Gadgets(Arc<AtomicUsize>);

impl Gadgets {
    pub(super) async fn serve(self) {
        // A runtime that knows CDI refuses a name that it cannot find.
        let described = json!({"name": "one", "containerEdits": {"env": ["DESCRIBED=yes"]}});
        let description = json!({"cdiVersion": "0.5.0", "kind": GADGET, "devices": [described]});
        fs::create_dir_all("/run/cdi").unwrap();
        fs::write("/run/cdi/gadgets.json", description.to_string()).unwrap();
        fs::write(FIRMWARE, "v7").unwrap();
        rpc::serve(listen(SOCKET), move |method, request| self.respond(method, request)).await;
    }

    fn respond(&self, method: &str, request: Bytes) -> Answers {
        match method {
            GetInfo::METHOD => rpc::answer(request, |_: GetInfo| {
                let (kind, name, supported_versions) = ("DevicePlugin".into(), GADGET.into(), vec![VERSION.into()]);
                ready(Ok(PluginInfo { kind, name, endpoint: String::new(), supported_versions }))
            }),
            NotifyRegistrationStatus::METHOD => rpc::answer(request, |_: NotifyRegistrationStatus| ready(Ok(()))),
            GetDevicePluginOptions::METHOD => {
                rpc::answer(request, |_: GetDevicePluginOptions| ready(Ok(Options::default())))
            }
            ListAndWatch::METHOD => {
                let devices = vec![Device { id: "one".into(), health: HEALTHY.into(), topology: None }];
                stream::iter([Ok(DeviceList { devices }.encode_to_vec())]).chain(stream::pending()).boxed()
            }
            Allocate::METHOD => rpc::answer(request, |_: Allocate| {
                ready(Ok(Allocations { containers: vec![access(self.0.fetch_add(1, Ordering::Relaxed) + 1)] }))
            }),
            other => rpc::unknown(other),
        }
    }
}

fn access(number: usize) -> Access {
    Access {
        envs: [("ALLOCATION".into(), number.to_string()), ("OWN".into(), "plugin".into())].into(),
        mounts: vec![Mount { container_path: "/firmware".into(), host_path: FIRMWARE.into(), read_only: true }],
        devices: Vec::new(),
        annotations: [(GADGET.into(), "one".into())].into(),
        cdi_devices: vec![CdiDevice { name: format!("{GADGET}=one") }],
    }
}
