//! The configuration files of a node's containerd and kubelet.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use serde_json::{Value, json};

use super::layout::Layout;
use super::preflight::Machine;
use super::spec::Spec;
use super::topology::{CLUSTER_DOMAIN, Family, Host};
use super::{cgroups, image, pki};

/// As a node sees it: `/run` is each host's own.
pub(super) const CONTAINERD_SOCKET: &str = "/run/containerd/containerd.sock";

pub(super) fn containerd_file(layout: &Layout, node: Host) -> PathBuf {
    layout.host(node).join("containerd.toml")
}

pub(super) fn kubelet_file(layout: &Layout, node: Host) -> PathBuf {
    layout.host(node).join("kubelet.json")
}

pub(super) fn cni_folder(layout: &Layout, node: Host) -> PathBuf {
    layout.host(node).join("cni")
}

fn static_pod_folder(layout: &Layout, node: Host) -> PathBuf {
    layout.host(node).join("manifests")
}

pub(super) fn write(layout: &Layout, spec: &Spec, machine: &Machine, node: Host) -> anyhow::Result<()> {
    let plugins = spec.cni.clone().unwrap_or_else(|| layout.programs());
    let written = fs::create_dir(cni_folder(layout, node))
        .and_then(|()| fs::create_dir(static_pod_folder(layout, node)))
        .and_then(|()| {
            fs::write(containerd_file(layout, node), containerd(machine, &plugins, &cni_folder(layout, node)))
        })
        .and_then(|()| fs::write(kubelet_file(layout, node), format!("{:#}\n", kubelet(layout, spec, machine, node))));
    written.with_context(|| format!("cannot write the settings of {node}"))
}

pub(crate) fn containerd(machine: &Machine, plugins: &Path, networks: &Path) -> String {
    // A JSON string is a TOML string too.
    let quoted = |path: &Path| Value::from(path.to_string_lossy());
    format!(
        r#"version = 2
# The first would make a folder in the machine's /opt, and the others only slow the start.
disabled_plugins = [
  "io.containerd.internal.v1.opt",
  "io.containerd.snapshotter.v1.aufs",
  "io.containerd.snapshotter.v1.btrfs",
  "io.containerd.snapshotter.v1.devmapper",
  "io.containerd.snapshotter.v1.zfs",
]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{sandbox}"
restrict_oom_score_adj = {restricted}
disable_apparmor = {no_apparmor}
cni = {{ bin_dir = {plugins}, conf_dir = {networks} }}

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {{ BinaryName = {runtime} }}
"#,
        sandbox = image::SANDBOX,
        restricted = !machine.may_raise_limits,
        no_apparmor = !machine.has_apparmor,
        plugins = quoted(plugins),
        networks = quoted(networks),
        runtime = quoted(&machine.runtime),
    )
}

fn kubelet(layout: &Layout, spec: &Spec, machine: &Machine, node: Host) -> Value {
    let serving = pki::serving(layout, node);
    let mut configuration = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"x509": {"clientCAFile": pki::authority(layout)}},
        "tlsCertFile": serving.certificate,
        "tlsPrivateKeyFile": serving.key,
        "containerRuntimeEndpoint": format!("unix://{CONTAINERD_SOCKET}"),
        "cgroupDriver": "cgroupfs",
        "cgroupRoot": Path::new("/").join(cgroups::of_host(layout, node)),
        "clusterDNS": [spec.hub().ip(Family::V4)],
        "clusterDomain": CLUSTER_DOMAIN,
        "resolvConf": "",
        "staticPodPath": static_pod_folder(layout, node),
        "maxPods": 250,
        // The swap and the disk are the whole machine's, so their state says nothing about this node.
        "failSwapOn": false,
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "100Mi"},
    });
    if spec.kubelet.is_some() && !machine.may_raise_limits {
        // This lets upstream's kubelet start although it cannot lower its OOM score.
        configuration["featureGates"] = json!({"KubeletInUserNamespace": true});
    }
    configuration
}
