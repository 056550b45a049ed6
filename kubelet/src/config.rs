//! The kubelet's flags and its `KubeletConfiguration`, both upstream's.
//!
//! [`layers`] merges the file, its drop-ins and the [`flags`] into one [`Config`]. [`reload`] does so again whenever a
//! file changes.

mod flags;
mod layers;
pub(crate) mod reload;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{bail, ensure};
use k8s_openapi::api::core::v1::Taint;
use keelson_kubelet_server::ServerSettings;
use keelson_node::GoDuration;
use serde::{Deserialize, Serialize};

use self::flags::{Flags, Item, item, label};
use self::layers::Files;
use crate::backoff::Backoff;
use crate::node::Cloud;

/// Runs the pods of one node.
#[derive(clap::Args, Debug)]
#[group(id = "kubelet")]
pub struct Options {
    /// How to reach the API server. Without it, the kubelet runs static pods only
    #[arg(long, value_name = "FILE")]
    pub(crate) kubeconfig: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) certificates: crate::certificates::Flags,
    /// A KubeletConfiguration, in YAML or JSON
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// A folder of *.conf files that override it, in the order of their names
    #[arg(long, value_name = "DIR")]
    config_dir: Option<PathBuf>,
    /// The node's name [default: the host name]
    #[arg(long, value_name = "NAME")]
    pub(crate) hostname_override: Option<String>,
    /// The node's address, or one of each family [default: that of the default route]
    #[arg(long, value_name = "IP", value_delimiter = ',', value_parser = |text: &str| item(text, str::parse::<IpAddr>))]
    node_ip: Vec<Item<IpAddr>>,
    /// "external" leaves the node's addresses and its initialization to a cloud controller manager
    #[arg(long, value_name = "NAME", value_parser = ["external", ""], hide_possible_values = true)]
    cloud_provider: Option<String>,
    /// Labels that the node registers with
    #[arg(long, value_name = "KEY=VALUE", value_delimiter = ',', value_parser = |text: &str| item(text, label))]
    node_labels: Vec<Item<(String, String)>>,
    /// Where the kubelet keeps its pods' volumes and files
    #[arg(long, value_name = "DIR", default_value = "/var/lib/kubelet")]
    pub(crate) root_dir: PathBuf,
    /// Print the release of Kubernetes that this kubelet stands in for, as kubeadm asks
    #[arg(long = "version")]
    pub(crate) print_version: bool,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Config {
    api_version: String,
    kind: String,
    pub container_runtime_endpoint: String,
    pub runtime_request_timeout: GoDuration,
    pub static_pod_path: PathBuf,
    pub file_check_frequency: GoDuration,
    #[serde(rename = "clusterDNS")]
    pub cluster_dns: Vec<IpAddr>,
    pub cluster_domain: String,
    pub resolv_conf: String,
    pub allowed_unsafe_sysctls: Vec<String>,
    pub seccomp_default: bool,
    pub oom_score_adj: i16,
    serialize_image_pulls: bool,
    max_parallel_image_pulls: Option<usize>,
    crash_loop_back_off: CrashLoopBackOff,
    pub rotate_certificates: bool,
    pub register_node: bool,
    pub register_with_taints: Vec<Taint>,
    #[serde(rename = "providerID")]
    pub provider_id: String,
    pub node_lease_duration_seconds: u16,
    pub node_status_update_frequency: GoDuration,
    pub node_status_report_frequency: GoDuration,
    /// Negative for no limit.
    pub node_status_max_images: i32,
    #[serde(flatten)]
    pub shutdown: crate::shutdown::Settings,
    #[serde(flatten)]
    pub plugins: crate::plugins::Settings,
    #[serde(flatten)]
    pub node: keelson_node::Settings,
    #[serde(flatten)]
    pub server: ServerSettings,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct CrashLoopBackOff {
    max_container_restart_period: Option<GoDuration>,
}

impl Default for Config {
    fn default() -> Self {
        let seconds = GoDuration::from_secs;
        Self {
            api_version: "kubelet.config.k8s.io/v1beta1".into(),
            kind: "KubeletConfiguration".into(),
            container_runtime_endpoint: "unix:///run/containerd/containerd.sock".into(),
            runtime_request_timeout: seconds(120),
            static_pod_path: PathBuf::new(),
            file_check_frequency: seconds(20),
            cluster_dns: Vec::new(),
            cluster_domain: String::new(),
            resolv_conf: "/etc/resolv.conf".into(),
            allowed_unsafe_sysctls: Vec::new(),
            seccomp_default: false,
            oom_score_adj: -999,
            serialize_image_pulls: false,
            max_parallel_image_pulls: None,
            crash_loop_back_off: CrashLoopBackOff::default(),
            rotate_certificates: false,
            register_node: true,
            register_with_taints: Vec::new(),
            provider_id: String::new(),
            node_lease_duration_seconds: 40,
            node_status_update_frequency: seconds(10),
            node_status_report_frequency: seconds(300),
            node_status_max_images: 50,
            shutdown: Default::default(),
            plugins: Default::default(),
            node: Default::default(),
            server: Default::default(),
        }
    }
}

impl Config {
    /// Also returns what it was read from.
    pub(crate) fn load(options: &Options) -> anyhow::Result<(Self, Files)> {
        let files = Files::read(options)?;
        Ok((Self::of(&files, options)?, files))
    }

    /// Gives one warning for each setting and flag that has no effect.
    fn of(files: &Files, options: &Options) -> anyhow::Result<Self> {
        let merged = files.merge(&options.flags)?;
        merged.unknown.iter().for_each(|what| tracing::warn!("{what} has no effect"));
        Ok(merged.value)
    }

    fn check_kind(&self) -> anyhow::Result<()> {
        let expected = Self::default();
        ensure!(self.kind == expected.kind, "its kind is {}, not {}", self.kind, expected.kind);
        ensure!(
            self.api_version == expected.api_version,
            "its apiVersion is {}, not {}",
            self.api_version,
            expected.api_version
        );
        Ok(())
    }

    fn validate(&self) -> anyhow::Result<()> {
        self.shutdown.validate()?;
        self.cpu_policy()?;
        ensure!(self.node_lease_duration_seconds > 0, "nodeLeaseDurationSeconds must be positive");
        ensure!(self.max_parallel_image_pulls != Some(0), "maxParallelImagePulls must be positive");
        for (name, period) in [
            ("fileCheckFrequency", &self.file_check_frequency),
            ("nodeStatusUpdateFrequency", &self.node_status_update_frequency),
            ("nodeStatusReportFrequency", &self.node_status_report_frequency),
        ] {
            ensure!(period.0 >= Duration::from_millis(100), "{name} must be at least 100ms");
        }
        let ceiling = self.crash_backoff().max;
        if !(Duration::from_secs(1)..=Backoff::CRASH.max).contains(&ceiling) {
            bail!("crashLoopBackOff.maxContainerRestartPeriod must be from 1s to 5m");
        }
        Ok(())
    }

    pub(crate) fn crash_backoff(&self) -> Backoff {
        let ceiling = self.crash_loop_back_off.max_container_restart_period.as_ref();
        Backoff { max: ceiling.map_or(Backoff::CRASH.max, |max| max.0), ..Backoff::CRASH }
    }

    pub(crate) fn pull_limit(&self) -> Option<usize> {
        if self.serialize_image_pulls { Some(1) } else { self.max_parallel_image_pulls }
    }
}

impl Options {
    pub(crate) fn labels(&self) -> BTreeMap<String, String> {
        self.node_labels.iter().flatten().cloned().collect()
    }

    pub(crate) fn node_ips(&self) -> Vec<IpAddr> {
        self.node_ip.iter().flatten().copied().collect()
    }

    pub(crate) fn cloud(&self) -> Cloud {
        let provided_ips = self.node_ips().into_iter().filter(|ip| !ip.is_unspecified()).collect();
        if self.cloud_provider.as_deref() == Some("external") { Cloud::External { provided_ips } } else { Cloud::None }
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};

    use super::layers::File;
    use super::*;
    use crate::document::Parsed;

    pub(super) fn options(words: &str) -> Result<Options, clap::Error> {
        let command = Options::augment_args(Command::new("kubelet").no_binary_name(true));
        Options::from_arg_matches(&command.try_get_matches_from(words.split_whitespace())?)
    }

    /// The file and its drop-ins are named 0, 1 and so on.
    pub(super) fn load(texts: &[&str], flags: &str) -> anyhow::Result<Parsed<Config>> {
        let file = |(at, text): (usize, &&str)| File { path: at.to_string().into(), bytes: text.as_bytes().into() };
        let mut files = texts.iter().enumerate().map(file);
        Files { main: files.next(), drop_ins: files.collect(), folders: Vec::new() }.merge(&options(flags)?.flags)
    }

    #[test]
    fn the_command_lines_of_kubeadm_and_k3s_are_taken() {
        let flags =
            "--address=0.0.0.0 --anonymous-auth=false --authentication-token-webhook=true --cloud-provider=external
            --authorization-mode=Webhook --cgroup-driver=systemd --client-ca-file=/ca.crt --cluster-dns=10.43.0.10
            --containerd=/c.sock --eviction-hard=imagefs.available<5%,nodefs.available<5% --fail-swap-on=false
            --eviction-minimum-reclaim=imagefs.available=10% --feature-gates=A=true --healthz-bind-address=127.0.0.1
            --node-labels= --pod-infra-container-image=pause:3 --read-only-port=0 --serialize-image-pulls=false";
        let Parsed { value: config, unknown } = load(&[], flags).unwrap();
        assert_eq!((config.node.cgroup_driver, config.node.fail_swap_on), (keelson_node::CgroupDriver::Systemd, false));
        let names = ["containerd", "feature-gates", "pod-infra-container-image", "read-only-port"];
        assert_eq!(unknown, names.map(|name| format!("the flag --{name}")));
    }
}
