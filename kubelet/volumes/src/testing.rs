//! Doubles and guards for this crate's tests.

use std::fs::File;
use std::ops::Deref;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Node;
use kube::client::Body;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::sync::watch;

pub(crate) fn from_json<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

/// A watch of a Node that is stored, and never changes.
pub(crate) fn own_node() -> watch::Receiver<Arc<Node>> {
    watch::channel(Arc::new(from_json(json!({"metadata": {"name": "n", "uid": "n"}})))).1
}

/// A scratch folder in a mount namespace that only this thread and its children see.
pub(crate) struct OwnMounts(TempDir);

pub(crate) fn own_mounts() -> Option<OwnMounts> {
    if let Err(error) = unshare(CloneFlags::CLONE_NEWNS) {
        eprintln!("skipped: this test mounts file systems, which needs root ({error})");
        return None;
    }
    mount(None::<&str>, Path::new("/"), None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>).unwrap();
    let folder = tempfile::tempdir().unwrap();
    mount(Some("tmpfs"), folder.path(), Some("tmpfs"), MsFlags::empty(), None::<&str>).unwrap();
    Some(OwnMounts(folder))
}

impl Deref for OwnMounts {
    type Target = TempDir;

    fn deref(&self) -> &TempDir {
        &self.0
    }
}

impl Drop for OwnMounts {
    fn drop(&mut self) {
        umount2(self.0.path(), MntFlags::MNT_DETACH).unwrap();
    }
}

/// Mounts a FUSE file system that nobody serves. Calls on it block until the returned device is closed.
pub(crate) fn hanging_mount(path: &Path) -> Option<File> {
    let device = File::options().read(true).write(true).open("/dev/fuse");
    let device = device.inspect_err(|error| eprintln!("skipped: this test needs /dev/fuse ({error})")).ok()?;
    let options = format!("fd={},rootmode=40000,user_id=0,group_id=0", device.as_raw_fd());
    std::fs::create_dir(path).unwrap();
    mount(Some("hung"), path, Some("fuse"), MsFlags::empty(), Some(options.as_str())).unwrap();
    Some(device)
}

/// An API server that holds at most one ConfigMap and one CSIDriver, and hands out numbered tokens.
#[derive(Clone, Default)]
pub(crate) struct FakeApi(Arc<watch::Sender<State>>);

#[derive(Default)]
struct State {
    config_map: Option<Value>,
    csi_driver: Option<Value>,
    version: u64,
    tokens: u64,
    refuses_tokens: bool,
}

impl FakeApi {
    pub(crate) fn with_config_map(data: Value) -> Self {
        let api = Self::default();
        api.set_config_map(data);
        api
    }

    pub(crate) fn set_config_map(&self, data: Value) {
        self.0.send_modify(|state| {
            state.version += 1;
            let metadata = json!({"name": "c", "resourceVersion": state.version.to_string()});
            state.config_map = Some(json!({"metadata": metadata, "data": data}));
        });
    }

    pub(crate) fn set_csi_driver(&self, spec: Value) {
        self.0.send_modify(|state| state.csi_driver = Some(json!({"metadata": {}, "spec": spec})));
    }

    pub(crate) fn refuse_tokens(&self, refuse: bool) {
        self.0.send_modify(|state| state.refuses_tokens = refuse);
    }

    pub(crate) fn client(&self) -> kube::Client {
        let api = self.clone();
        let service = tower::service_fn(move |request: http::Request<Body>| {
            let (api, uri) = (api.clone(), request.uri().to_string());
            async move {
                let (code, body) = api.answer(&uri).await;
                http::Response::builder().status(code).body(Body::from(format!("{body}\n").into_bytes()))
            }
        });
        kube::Client::new(service, "default")
    }

    async fn answer(&self, uri: &str) -> (u16, Value) {
        if uri.contains("/token") {
            if self.0.borrow().refuses_tokens {
                return (503, json!({"status": "Failure", "code": 503}));
            }
            self.0.send_modify(|state| state.tokens += 1);
            let token = format!("token-{}", self.0.borrow().tokens);
            return (
                201,
                json!({"spec": {}, "status": {"token": token, "expirationTimestamp": "2099-01-01T00:00:00Z"}}),
            );
        }
        if uri.contains("/csidrivers/") {
            let absent = (404, json!({"status": "Failure", "reason": "NotFound", "message": "not found", "code": 404}));
            return self.0.borrow().csi_driver.clone().map_or(absent, |driver| (200, driver));
        }
        if uri.contains("watch=true") {
            let seen = uri.split(['&', '?']).find_map(|pair| pair.strip_prefix("resourceVersion=")?.parse().ok());
            let mut changes = self.0.subscribe();
            let state = changes.wait_for(|state| Some(state.version) > seen).await.unwrap();
            return (200, json!({"type": "MODIFIED", "object": state.config_map}));
        }
        let state = self.0.borrow();
        let items = Vec::from_iter(&state.config_map);
        (200, json!({"metadata": {"resourceVersion": state.version.to_string()}, "items": items}))
    }
}
