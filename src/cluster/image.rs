//! Loads images into the nodes' runtimes.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use tempfile::NamedTempFile;

use super::host::Namespaces;
use super::layout::{self, Layout};
use super::preflight::Machine;
use super::settings::CONTAINERD_SOCKET;
use super::spec::Spec;
use super::topology::Host;
use crate::image::Image;

pub(super) const SANDBOX: &str = "localhost/keelson/sandbox:1";

const NODES_AT_ONCE: usize = 4;
const RUNTIME_PATIENCE: Duration = Duration::from_secs(60);

pub(crate) fn sandbox(machine: &Machine) -> Image<'static> {
    Image::of_program(SANDBOX, &machine.sandbox_program, &["/catatonit", "-P"])
}

pub(super) async fn install(layout: &Layout, spec: &Spec, image: Image<'_>) -> anyhow::Result<()> {
    let archive = NamedTempFile::new_in(&layout.root)?;
    image.write(&archive).with_context(|| format!("cannot build {}", image.name))?;
    load(layout, spec, archive.path()).await
}

pub(super) async fn load(layout: &Layout, spec: &Spec, archive: &Path) -> anyhow::Result<()> {
    let readable = File::open(archive).and_then(|file| file.metadata());
    let kind = readable.with_context(|| format!("cannot read {}", archive.display()))?;
    ensure!(kind.is_file(), "{} is not a file; each node reads the archive anew, so save it as one", archive.display());
    // containerd 1.6 can fail imports of one name that overlap.
    let _alone = layout::lock(&layout.root)?;
    let imports = stream::iter(spec.node_hosts()).map(|node| import(layout, node, archive));
    imports.buffer_unordered(NODES_AT_ONCE).try_collect().await
}

async fn import(layout: &Layout, node: Host, archive: &Path) -> anyhow::Result<()> {
    let socket = Namespaces::of(layout, node).await?.path(CONTAINERD_SOCKET.as_ref());
    import_into(&node.to_string(), &socket, archive).await
}

/// Waits for the containerd of `node` to listen on `socket` first.
pub(crate) async fn import_into(node: &str, socket: &Path, archive: &Path) -> anyhow::Result<()> {
    let listening = async {
        while tokio::net::UnixStream::connect(socket).await.is_err() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    let waited = tokio::time::timeout(RUNTIME_PATIENCE, listening).await;
    waited.with_context(|| format!("containerd on {node} does not answer"))?;

    let mut ctr = tokio::process::Command::new("ctr");
    ctr.arg("--address").arg(socket).args(["--namespace", "k8s.io", "images", "import", "-"]);
    let output = ctr.stdin(File::open(archive)?).kill_on_drop(true).output().await.context("cannot run ctr")?;
    ensure!(
        output.status.success(),
        "{node} cannot load {} (it must be an uncompressed `docker save` or OCI archive): {}",
        archive.display(),
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(())
}
