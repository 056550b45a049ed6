//! Where a machine keeps its files.

use std::path::{Path, PathBuf};

/// All that outlives a reboot, but for the kubelet's own folder.
pub(super) const DATA: &str = "/var/lib/keelson-machine";
/// The usual place, which storage drivers take for granted.
pub(super) const KUBELET: &str = "/var/lib/kubelet";
pub(super) const RUN: &str = "/run/keelson";
pub(super) const RUNTIME_SOCKET: &str = "/run/keelson/containerd/containerd.sock";
/// The output of the components, where there is no journal.
pub(super) const LOG: &str = "/var/log/keelson.log";

pub(super) fn data(name: &str) -> PathBuf {
    Path::new(DATA).join(name)
}

pub(super) fn pki(name: &str) -> PathBuf {
    data("pki").join(name)
}

pub(super) fn admin_kubeconfig() -> PathBuf {
    data("admin.conf")
}

/// The kubelet writes it. The proxy, DNS and the network agent use it too, and so act as their node.
pub(super) fn node_kubeconfig() -> PathBuf {
    data("kubelet.conf")
}

pub(super) fn bootstrap_kubeconfig() -> PathBuf {
    data("bootstrap-kubelet.conf")
}
