//! Watches `plugins_registry`. Each socket in it is asked what it is, and its plugin is registered while it is there.

use std::collections::HashMap;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::{FutureExt, StreamExt};
use inotify::{Inotify, WatchMask, Watches};
use keelson_client::Backoff;
use tokio_util::task::AbortOnDropHandle;
use walkdir::WalkDir;

use crate::error::{At, Error, Result};
use crate::rpc::Peer;
use crate::wire::devices;
use crate::wire::registration::{GetInfo, NotifyRegistrationStatus, PluginInfo};
use crate::{Interface, Plugins, files};

const PATIENCE: Duration = Duration::from_secs(5);
/// A socket shows a moment before it listens, and one that a dead plugin has left never does.
const RETRIES: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(120));

/// A plugin that restarts makes a new socket at the same path, perhaps with the same inode number.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Socket {
    path: PathBuf,
    inode: u64,
    made: (i64, i64),
}

/// Keeps a plugin registered until it is dropped.
type Registration = Box<dyn Send>;

pub(crate) fn watch(folder: PathBuf, plugins: Plugins) -> Result<impl Future<Output = ()>> {
    files::create_folder(&folder)?;
    let mut events = Inotify::init().and_then(|it| it.into_event_stream(vec![0; 1024])).at("watch", &folder)?;
    Ok(async move {
        let mut tasks = HashMap::new();
        loop {
            let present = scan(&folder, events.watches());
            tasks.retain(|socket, _| present.contains(socket));
            for socket in present {
                let keep = keep_registered(socket.path.clone(), plugins.clone());
                tasks.entry(socket).or_insert_with(|| AbortOnDropHandle::new(tokio::spawn(keep.boxed())));
            }
            if let Some(Err(error)) = events.next().await {
                tracing::warn!("cannot watch {}: {error}", folder.display());
                tokio::time::sleep(PATIENCE).await;
            }
        }
    })
}

/// A folder's sockets are listed after it is watched, so none can slip in between.
fn scan(folder: &Path, mut watches: Watches) -> Vec<Socket> {
    let mut watch = |path: &Path| {
        if let Err(error) = watches.add(path, WatchMask::CREATE | WatchMask::DELETE | WatchMask::MOVE) {
            tracing::warn!("cannot watch {}: {error}", path.display());
        }
    };
    let is_visible = |entry: &walkdir::DirEntry| !entry.file_name().as_encoded_bytes().starts_with(b".");
    let folders = WalkDir::new(folder).into_iter().filter_entry(is_visible).flatten();
    let mut sockets = Vec::new();
    for folder in folders.filter(|entry| entry.file_type().is_dir()) {
        watch(folder.path());
        let entries = WalkDir::new(folder.path()).min_depth(1).max_depth(1).into_iter().flatten().filter(is_visible);
        sockets.extend(entries.filter_map(|entry| {
            let file = entry.path().metadata().ok().filter(|file| file.file_type().is_socket())?;
            Some(Socket { path: entry.into_path(), inode: file.ino(), made: (file.mtime(), file.mtime_nsec()) })
        }));
    }
    sockets
}

async fn keep_registered(socket: PathBuf, plugins: Plugins) {
    let (mut backoff, mut complaint) = (RETRIES, None);
    let _registration = loop {
        let error = match introduce(&socket, &plugins).await {
            Ok(registration) => break registration,
            Err(error) => error.to_string(),
        };
        if complaint.as_ref() != Some(&error) {
            tracing::warn!("cannot register the plugin at {}, retrying: {error}", socket.display());
        }
        complaint = Some(error);
        tokio::time::sleep(backoff.fail()).await;
    };
    std::future::pending().await
}

async fn introduce(socket: &Path, plugins: &Plugins) -> Result<Registration> {
    let failed = |cause| Error::Call { plugin: "its registrar".into(), cause };
    let registrar = Peer::new(socket, PATIENCE)?;
    let info = registrar.call(GetInfo {}).await.map_err(failed)?;
    let outcome = register(socket, &info, plugins).await;
    let error = outcome.as_ref().err().map(Error::to_string).unwrap_or_default();
    let told = registrar.call(NotifyRegistrationStatus { plugin_registered: outcome.is_ok(), error }).await;
    let registration = outcome?;
    told.map_err(failed)?;
    Ok(registration)
}

async fn register(socket: &Path, info: &PluginInfo, plugins: &Plugins) -> Result<Registration> {
    let endpoint = info.endpoint.strip_prefix("unix://").unwrap_or(&info.endpoint);
    let endpoint = if endpoint.is_empty() { socket } else { Path::new(endpoint) };
    let require = |version: &str, is_it: fn(&str) -> bool| {
        let refusal = || format!("{} speaks {:?}, and not version {version}", info.name, info.supported_versions);
        info.supported_versions.iter().any(|it| is_it(it)).then_some(()).ok_or_else(|| Error::Invalid(refusal()))
    };
    match info.kind.as_str() {
        "CSIPlugin" if plugins.offers(Interface::Csi) => {
            require("1", |version| version.trim_start_matches('v').split('.').next() == Some("1"))?;
            Ok(Box::new(plugins.drivers().register(&info.name, endpoint).await?))
        }
        "DevicePlugin" if plugins.offers(Interface::DevicePlugin) => {
            require(devices::VERSION, |version| version == devices::VERSION)?;
            Ok(Box::new(plugins.devices().register(&info.name, endpoint).await?.drop_guard()))
        }
        kind => Err(Error::Invalid(format!("this kubelet takes no plugins of the type {kind:?}, as {} is", info.name))),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use serde_json::json;

    use crate::testing::{Node, RESOURCE, pod, widgets};
    use crate::wire::csi::NodeGetInfo;

    /// The new instance's socket, which is at the old one's path or beside it.
    const SUCCESSORS: [&str; 2] = ["old", "new"];

    async fn replace(node: &Node, successor: &str, kind: &'static str, name: &'static str) {
        let remove_old = || fs::remove_file(node.socket("old")).unwrap();
        if successor == "old" {
            remove_old();
        }
        node.plug_in(successor, kind, name).await.list(&["y", "z"]);
        if successor != "old" {
            remove_old();
        }
        // The scan that finds this has found the old socket gone.
        node.plug_in("witness", "CSIPlugin", "witness").await;
    }

    #[tokio::test]
    async fn a_device_plugins_successor_outlasts_the_old_socket() {
        for successor in SUCCESSORS {
            let node = Node::start(json!({}), &[]);
            node.plug_in("old", "DevicePlugin", RESOURCE).await.list(&["x"]);
            node.offers(&["x"]).await;

            replace(&node, successor, "DevicePlugin", RESOURCE).await;
            node.offers(&["y", "z"]).await;
            assert_eq!(widgets(&node, &pod(&[], &[("app", 2)])).await.unwrap(), [format!("{successor}=y z")]);

            fs::remove_file(node.socket(successor)).unwrap();
            node.offers(&[]).await;
        }
    }

    #[tokio::test]
    async fn a_csi_drivers_successor_outlasts_the_old_socket() {
        for successor in SUCCESSORS {
            let node = Node::start(json!({}), &[]);
            let drivers = node.plugins.drivers();
            node.plug_in("old", "CSIPlugin", "d").await;

            replace(&node, successor, "CSIPlugin", "d").await;
            assert_eq!(drivers.find("d").unwrap().call(NodeGetInfo {}).await.unwrap().node_id, successor);

            fs::remove_file(node.socket(successor)).unwrap();
            drivers.changed().await;
            assert!(drivers.find("d").is_none());
        }
    }
}
