//! Flags, the configuration file and defaults, resolved into one value.

mod file;
mod flags;

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use keelson_dataplane::Mode;
use keelson_dataplane_netfilter::Scheduler;

pub(crate) use self::flags::Flags;
use crate::model::{NodePortAddresses, Options};
use crate::tuning::Conntrack;

#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub(crate) kubeconfig: Option<PathBuf>,
    pub(crate) node_name: String,
    pub(crate) mode: Mode,
    pub(crate) cgroup_path: PathBuf,
    pub(crate) ipvs_scheduler: Scheduler,
    pub(crate) model: Options,
    pub(crate) network_policy: bool,
    pub(crate) cluster_dns: Vec<IpAddr>,
    pub(crate) audit_period: Duration,
    pub(crate) healthz_address: Option<SocketAddr>,
    pub(crate) metrics_address: Option<SocketAddr>,
    pub(crate) conntrack: Conntrack,
    pub(crate) cleanup: bool,
}

const HOUR: Duration = Duration::from_secs(3600);

impl Config {
    pub(crate) fn resolve(flags: Flags) -> Result<Self> {
        let file = flags.config.as_deref().map(read).transpose()?.unwrap_or_default();
        for setting in flags.without_effect.0.iter().chain(&file.without_effect.0) {
            tracing::warn!("the setting {setting} has no effect in Keelson's proxy");
        }
        macro_rules! given {
            ($setting:ident) => {
                flags.$setting.or(file.$setting)
            };
        }
        let node_name = match given!(hostname_override) {
            Some(name) => name,
            None => nix::unistd::gethostname().context("cannot read the host name")?.to_string_lossy().into(),
        };
        let period = given!(iptables_sync_period).filter(|period| !period.is_zero());
        Ok(Self {
            kubeconfig: given!(kubeconfig),
            node_name: node_name.trim().to_lowercase(),
            mode: given!(proxy_mode).unwrap_or_default(),
            cgroup_path: flags.cgroup_path.unwrap_or_else(cgroup2_root),
            ipvs_scheduler: given!(ipvs_scheduler).unwrap_or_default(),
            model: Options {
                cluster_cidrs: given!(cluster_cidr).iter().flatten().map(ipnet::IpNet::trunc).collect(),
                masquerade_all: given!(masquerade_all).unwrap_or(false),
                masquerade_egress: flags.masquerade_egress.unwrap_or(true),
                node_port_addresses: node_port_addresses(&given!(nodeport_addresses).unwrap_or_default())?,
            },
            network_policy: flags.network_policy.unwrap_or(true),
            cluster_dns: flags.cluster_dns,
            audit_period: period.unwrap_or(Duration::from_secs(30)).min(24 * HOUR),
            healthz_address: given!(healthz_bind_address).map_or(Some(([0; 4], 10256).into()), |given| given.0),
            metrics_address: given!(metrics_bind_address).map_or(Some(([127, 0, 0, 1], 10249).into()), |given| given.0),
            conntrack: Conntrack {
                max_per_core: given!(conntrack_max_per_core).unwrap_or(32_768),
                min: given!(conntrack_min).unwrap_or(131_072),
                tcp_established: given!(conntrack_tcp_timeout_established).unwrap_or(24 * HOUR),
                tcp_close_wait: given!(conntrack_tcp_timeout_close_wait).unwrap_or(HOUR),
                udp: given!(conntrack_udp_timeout).unwrap_or_default(),
                udp_stream: given!(conntrack_udp_timeout_stream).unwrap_or_default(),
            },
            cleanup: flags.cleanup.unwrap_or(false),
        })
    }
}

fn read(path: &Path) -> Result<Flags> {
    let parsed = std::fs::read(path).map_err(Into::into).and_then(|bytes| file::parse(&bytes));
    parsed.with_context(|| format!("cannot use the configuration {}", path.display()))
}

fn cgroup2_root() -> PathBuf {
    let beside_v1 = Path::new("/sys/fs/cgroup/unified");
    if beside_v1.join("cgroup.controllers").exists() { beside_v1.into() } else { "/sys/fs/cgroup".into() }
}

fn node_port_addresses(given: &[String]) -> Result<NodePortAddresses> {
    let range = |text: &String| {
        text.trim().parse().with_context(|| format!("node port addresses are ranges, or `primary` alone: not {text:?}"))
    };
    Ok(match given {
        [] => NodePortAddresses::All,
        [only] if only == "primary" => NodePortAddresses::Primary,
        ranges => NodePortAddresses::Within(ranges.iter().map(range).collect::<Result<_>>()?),
    })
}

#[cfg(test)]
mod tests {
    use clap::{Args, FromArgMatches};

    use super::*;

    fn flags(line: &str) -> Flags {
        let command = Flags::augment_args(clap::Command::new("proxy").no_binary_name(true));
        Flags::from_arg_matches(&command.try_get_matches_from(line.split(' ')).unwrap()).unwrap()
    }

    #[test]
    fn flags_without_effect_are_taken_and_named() {
        let flags = flags("--v=2 --profiling --kube-api-qps 50 --masquerade-all --oom-score-adj=-999");
        assert_eq!(flags.without_effect.0, ["--kube-api-qps", "--oom-score-adj", "--profiling", "--v"]);
        assert_eq!(flags.masquerade_all, Some(true));
    }

    #[test]
    fn a_flag_overrides_the_file() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let text = r#"{"apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration",
            "mode": "nftables", "hostnameOverride": "file", "metricsBindAddress": "0.0.0.0"}"#;
        std::fs::write(&file, text).unwrap();
        let line = format!("--config={} --hostname-override=Flag --healthz-bind-address=", file.path().display());
        let config = Config::resolve(flags(&line)).unwrap();
        assert_eq!((config.node_name.as_str(), config.mode), ("flag", Mode::Nftables));
        assert_eq!((config.healthz_address, config.metrics_address), (None, "0.0.0.0:10249".parse().ok()));
    }
}
