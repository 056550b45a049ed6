//! Runs a test's own gRPC servers where a node's plugins run: among that node's files and mounts.

use std::fs::File;
use std::os::unix::net::UnixStream;
use std::thread::JoinHandle;

use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::socket::{getsockopt, sockopt};
use serde_json::Value;
use tokio::sync::oneshot;

use crate::fixture::{Cluster, eventually};

pub(crate) const NODE: &str = "/api/v1/nodes/node-1";

/// The `pluginRequestTimeout`. A test waits it out for a call that hangs, and no other call may come near it.
pub(crate) const CALL_LIMIT: &str = "4s";

/// Its connections close when it is dropped, and its sockets stay, as those of a process that was killed.
pub(crate) struct Plugin(Option<(oneshot::Sender<()>, JoinHandle<()>)>);

impl Drop for Plugin {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            assert!(thread.join().is_ok() || std::thread::panicking(), "a plugin has failed");
        }
    }
}

impl Cluster {
    /// Runs `plugin` on a thread in the mount namespace of `node-1`.
    pub(crate) fn plug_in<F: Future<Output = ()>>(&self, plugin: impl FnOnce() -> F + Send + 'static) -> Plugin {
        let init = UnixStream::connect(self.folder().join("node-1/init.sock")).unwrap();
        let mounts = File::open(format!("/proc/{}/ns/mnt", getsockopt(&init, sockopt::PeerCredentials).unwrap().pid()));
        drop(init);
        let (stop, stopped) = oneshot::channel();
        let thread = std::thread::spawn(move || {
            unshare(CloneFlags::CLONE_FS).and_then(|()| setns(mounts.unwrap(), CloneFlags::CLONE_NEWNS)).unwrap();
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            runtime.block_on(futures::future::select(Box::pin(plugin()), stopped));
        });
        Plugin(Some((stop, thread)))
    }

    /// Restarts the kubelet of `node-1` with these settings in place of the ones of the same name.
    pub(crate) fn restart_kubelet_with(&self, settings: &Value) {
        self.succeeds(&["stop", "kubelet"]);
        let file = self.folder().join("node-1/kubelet.json");
        let mut configuration: Value = serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
        configuration.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
        std::fs::write(&file, configuration.to_string()).unwrap();
        self.succeeds(&["start", "kubelet"]);
    }

    /// Waits for an event about a pod whose message holds `text`.
    #[track_caller]
    pub(crate) fn await_pod_event(&self, pod: &str, text: &str) {
        let path = format!("/api/v1/namespaces/default/events?fieldSelector=involvedObject.name={pod}");
        let messages = || self.get(&path)["items"].as_array().unwrap().iter().map(|it| it["message"].clone()).collect();
        eventually(messages, |messages: &Vec<Value>| messages.iter().any(|it| it.as_str().unwrap().contains(text)));
    }
}

/// Replaces whatever an earlier plugin has left at `path`.
pub(crate) fn listen(path: &str) -> tokio::net::UnixListener {
    std::fs::create_dir_all(std::path::Path::new(path).parent().unwrap()).unwrap();
    std::fs::remove_file(path).ok();
    tokio::net::UnixListener::bind(path).unwrap()
}
