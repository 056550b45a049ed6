//! Puts a backup in the place of a local cluster's store. The nodes and their pods run on meanwhile.

use std::fs::File;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, ensure};

use super::component::{Component, Site};
use super::host::{self, Namespaces, Request};
use super::layout::Layout;
use super::spec::Spec;
use super::topology::Host;
use super::{preflight, readiness};

/// The last two would otherwise act on what they remember of the former store.
const PAUSED: [Component; 3] = [Component::Apiserver, Component::Controllers, Component::Scheduler];
const PATIENCE: Duration = Duration::from_secs(120);

pub(crate) async fn restore(layout: &Layout, backup: File) -> anyhow::Result<()> {
    preflight::require_root()?;
    let spec = Spec::load(layout)?;
    let restored = async {
        tell_all(layout, &spec, Request::Stop).await?;
        replace_store(layout, &spec, backup).await
    };
    // After a refusal they start again on the store that they had.
    let (restored, started) = (restored.await, tell_all(layout, &spec, Request::Start).await);
    restored.and(started)?;
    let answering = tokio::time::timeout(PATIENCE, async { readiness::api(&layout.client().await?).await }).await;
    answering.with_context(|| format!("the API does not answer; see {}", layout.command("logs apiserver")))?
}

async fn tell_all(layout: &Layout, spec: &Spec, request: fn(Component) -> Request) -> anyhow::Result<()> {
    for host in spec.control_plane_hosts() {
        for component in PAUSED {
            host::ask(layout, host, request(component)).await?;
        }
    }
    Ok(())
}

/// On a control plane, from where the store can be reached.
async fn replace_store(layout: &Layout, spec: &Spec, backup: File) -> anyhow::Result<()> {
    let server = Site { layout, spec, host: Host::ControlPlane, unified_cgroup: None }.invocation(Component::Apiserver);
    let flags = server.arguments.iter().filter(|word| is_store_flag(&word.to_string_lossy()));
    let mut command = Command::new(&server.program);
    command.args(["restore", "/proc/self/fd/0", "--replace"]).args(flags).stdin(backup);
    let output = Namespaces::of(layout, Host::ControlPlane).await?.enter(|| command.output())?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{}",
        complaint.trim().trim_start_matches("error: cannot restore /proc/self/fd/0: ")
    );
    Ok(())
}

/// Whether `keelson restore` has this flag of the API server too.
fn is_store_flag(word: &str) -> bool {
    let name = word.split_once('=').map_or(word, |(name, _)| name);
    matches!(name, "--data-dir" | "--encryption-provider-config") || name.starts_with("--etcd-")
}
