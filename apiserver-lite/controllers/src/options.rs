//! The command line.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use clap::ArgAction;
use ipnet::IpNet;
use jiff::SignedDuration;

use crate::autoscaling::Tuning;
use crate::certificates::{Signers, SigningOptions};
use crate::network::{AddressRange, PodRange};

/// The flags of `keelson controllers`.
#[derive(clap::Args, Debug)]
pub struct Options {
    /// How to reach the API server [default: $KUBECONFIG, ~/.kube/config, or the pod's service account]
    #[arg(long, value_name = "FILE")]
    pub(crate) kubeconfig: Option<PathBuf>,
    /// The controllers to run: NAME turns one on, -NAME turns one off, and * turns on all the others
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "*", allow_hyphen_values = true)]
    pub(crate) controllers: Vec<String>,
    /// Act only while holding the Lease kube-system/kube-controller-manager
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_value_t = true, default_missing_value = "true")]
    pub(crate) leader_elect: bool,
    #[command(flatten)]
    pub(crate) election: keelson_client::Election,
    /// The certificates to publish in every namespace as kube-root-ca.crt
    #[arg(long, value_name = "FILE")]
    root_ca_file: Option<PathBuf>,
    #[command(flatten)]
    signing: SigningOptions,
    /// The pod addresses to divide among nodes, at most one range of each family
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    cluster_cidr: Vec<IpNet>,
    /// The prefix length of each node's IPv4 pod range
    #[arg(long, value_name = "BITS", default_value_t = 24)]
    node_cidr_mask_size_ipv4: u8,
    /// The prefix length of each node's IPv6 pod range
    #[arg(long, value_name = "BITS", default_value_t = 64)]
    node_cidr_mask_size_ipv6: u8,
    /// The addresses for LoadBalancer services, each a CIDR or FIRST-LAST; without any, such services are left alone
    #[arg(long, value_name = "RANGE", value_delimiter = ',')]
    load_balancer_pool: Vec<AddressRange>,
    /// Set to external if a cloud controller serves LoadBalancer services; the pool is then not used
    #[arg(long, value_name = "NAME", value_parser = ["", "external"], hide_possible_values = true)]
    cloud_provider: Option<String>,
    #[command(flatten)]
    autoscaling: Tuning,
    /// How long a node may be silent before it is marked unreachable
    #[arg(long, value_name = "DURATION", default_value = "50s")]
    node_monitor_grace_period: SignedDuration,
    /// How many finished pods may exist before the oldest are deleted; 0 keeps them all
    #[arg(long, value_name = "COUNT", default_value_t = 12500)]
    terminated_pod_gc_threshold: usize,
    /// The directory on each node for volumes of the local-path storage class; without it there is no such class
    #[arg(long, value_name = "DIR")]
    local_path_dir: Option<String>,
    /// An image with `rm`, run on a node to remove the files of a deleted local-path volume; without it they stay
    #[arg(long, value_name = "IMAGE", requires = "local_path_dir")]
    local_path_helper_image: Option<String>,
}

/// The options that decisions depend on, checked and loaded.
pub(crate) struct Settings {
    pub signers: Signers,
    pub root_ca: Option<String>,
    pub pod_ranges: Vec<PodRange>,
    pub load_balancer_pool: Vec<AddressRange>,
    pub autoscaling: Tuning,
    pub node_grace_seconds: i64,
    pub finished_pod_limit: usize,
    pub local_path_dir: Option<String>,
    pub local_path_helper_image: Option<String>,
}

impl Options {
    pub(crate) fn settings(&self) -> anyhow::Result<Settings> {
        let node_grace_seconds = self.node_monitor_grace_period.as_secs();
        ensure!(node_grace_seconds > 0, "--node-monitor-grace-period must be at least a second");
        if let Some(directory) = &self.local_path_dir {
            ensure!(directory.starts_with('/'), "--local-path-dir must be an absolute path, not {directory:?}");
        }
        Ok(Settings {
            signers: self.signing.load()?,
            root_ca: self.root_ca_file.as_deref().map(read_certificates).transpose()?,
            pod_ranges: PodRange::all(
                &self.cluster_cidr,
                self.node_cidr_mask_size_ipv4,
                self.node_cidr_mask_size_ipv6,
            )?,
            load_balancer_pool: match self.cloud_provider.as_deref() {
                Some("external") => Vec::new(),
                _ => self.load_balancer_pool.clone(),
            },
            autoscaling: self.autoscaling.checked()?,
            node_grace_seconds,
            finished_pod_limit: self.terminated_pod_gc_threshold,
            local_path_dir: self.local_path_dir.clone(),
            local_path_helper_image: self.local_path_helper_image.clone(),
        })
    }
}

fn read_certificates(path: &Path) -> anyhow::Result<String> {
    let name = format!("--root-ca-file {}", path.display());
    let text = keelson_conventions::read_text(path).with_context(|| format!("cannot read {name}"))?;
    ensure!(text.contains("-----BEGIN CERTIFICATE-----"), "{name} holds no PEM certificate");
    ensure!(!text.contains("PRIVATE KEY-----"), "{name} holds a private key, which every pod could then read");
    Ok(text.replace("\r\n", "\n"))
}
