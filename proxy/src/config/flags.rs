//! The command line, in kube-proxy's spelling.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command};
use ipnet::IpNet;
use keelson_dataplane::Mode;
use keelson_dataplane_netfilter::Scheduler;

#[derive(clap::Args, Debug, Default)]
pub(crate) struct Flags {
    /// How to reach the API [default: the pod's service account; for a subcommand, the local cluster]
    #[arg(long, global = true, value_name = "FILE")]
    pub(super) kubeconfig: Option<PathBuf>,
    /// A KubeProxyConfiguration, in YAML or JSON. Flags override it
    #[arg(long, value_name = "FILE")]
    pub(super) config: Option<PathBuf>,
    /// The name of this node [default: the host name]
    #[arg(long, value_name = "NAME")]
    pub(super) hostname_override: Option<String>,
    /// The dataplane, until `switch` records another on the Node [default: ebpf]
    #[arg(long, value_name = "MODE")]
    pub(super) proxy_mode: Option<Mode>,
    /// The addresses of pods, one range for each family
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    pub(super) cluster_cidr: Option<Vec<IpNet>>,
    /// A cgroup2 folder above the node's processes and pods, for ebpf mode [default: the root]
    #[arg(long, value_name = "FOLDER")]
    pub(super) cgroup_path: Option<PathBuf>,
    /// How ipvs mode picks among backends [default: rr]
    #[arg(long, value_name = "NAME")]
    pub(super) ipvs_scheduler: Option<Scheduler>,
    /// Masquerade pods too when they use a cluster address
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub(super) masquerade_all: Option<bool>,
    /// Masquerade what pods send out of the cluster CIDR [default: true]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub(super) masquerade_egress: Option<bool>,
    /// Enforce NetworkPolicy; turn it off where the network plugin does that [default: true]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub(super) network_policy: Option<bool>,
    /// DNS servers that are not pods: a NetworkPolicy that allows the kube-dns pods allows these on port 53
    #[arg(long, value_name = "IP", value_delimiter = ',')]
    pub(super) cluster_dns: Vec<IpAddr>,
    /// The node addresses that serve node ports: ranges, or `primary` [default: all but loopback]
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    pub(super) nodeport_addresses: Option<Vec<String>>,
    /// How often all of the kernel's state is compared with the API [default: 30s]
    #[arg(long, alias = "ipvs-sync-period", value_name = "DURATION", value_parser = duration)]
    pub(super) iptables_sync_period: Option<Duration>,
    /// Where /healthz and /livez are served; empty for nowhere [default: 0.0.0.0:10256]
    #[arg(long, value_name = "ADDRESS", value_parser = |text: &str| listener(text, 10256))]
    pub(super) healthz_bind_address: Option<Listener>,
    /// Where /metrics is served; empty for nowhere [default: 127.0.0.1:10249]
    #[arg(long, value_name = "ADDRESS", value_parser = |text: &str| listener(text, 10249))]
    pub(super) metrics_bind_address: Option<Listener>,
    /// Conntrack entries for each core; 0 leaves the limit alone [default: 32768]
    #[arg(long, value_name = "N")]
    pub(super) conntrack_max_per_core: Option<u32>,
    /// The fewest conntrack entries, however few the cores [default: 131072]
    #[arg(long, value_name = "N")]
    pub(super) conntrack_min: Option<u32>,
    /// For each conntrack timeout, 0 leaves the kernel's [default: 24h]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub(super) conntrack_tcp_timeout_established: Option<Duration>,
    /// [default: 1h]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub(super) conntrack_tcp_timeout_close_wait: Option<Duration>,
    /// [default: 0]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub(super) conntrack_udp_timeout: Option<Duration>,
    /// [default: 0]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub(super) conntrack_udp_timeout_stream: Option<Duration>,
    /// kube-proxy's spelling of the `cleanup` subcommand.
    #[arg(long, hide = true, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub(super) cleanup: Option<bool>,
    #[command(flatten)]
    pub(super) without_effect: WithoutEffect,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Listener(pub(super) Option<SocketAddr>);

fn listener(text: &str, usual_port: u16) -> Result<Listener, String> {
    let address = text.parse().or_else(|_| text.parse().map(|ip| SocketAddr::new(ip, usual_port)));
    match address {
        Ok(address) => Ok(Listener(Some(address))),
        Err(_) if text.is_empty() => Ok(Listener(None)),
        Err(_) => Err("expected an IP address, with or without a port".into()),
    }
}

fn duration(text: &str) -> Result<Duration, String> {
    let parsed = if text == "0" { Ok(jiff::SignedDuration::ZERO) } else { text.parse() };
    parsed.ok().and_then(|signed| signed.try_into().ok()).ok_or("expected a duration such as 30s or 1h0m0s".into())
}

/// kube-proxy's flags that mean nothing here. They are taken so that its manifests keep working.
const WITHOUT_EFFECT: &[&str] = &[
    "bind-address",
    "bind-address-hard-fail",
    "config-sync-period",
    "conntrack-tcp-be-liberal",
    "detect-local-mode",
    "feature-gates",
    "iptables-localhost-nodeports",
    "iptables-masquerade-bit",
    "iptables-min-sync-period",
    "ipvs-exclude-cidrs",
    "ipvs-min-sync-period",
    "ipvs-strict-arp",
    "ipvs-tcp-timeout",
    "ipvs-tcpfin-timeout",
    "ipvs-udp-timeout",
    "kube-api-burst",
    "kube-api-content-type",
    "kube-api-qps",
    "log-flush-frequency",
    "logging-format",
    "master",
    "oom-score-adj",
    "pod-bridge-interface",
    "pod-interface-name-prefix",
    "profiling",
    "show-hidden-metrics-for-version",
    "v",
    "vmodule",
];

/// The names of the settings without effect that were given.
#[derive(Debug, Default)]
pub(super) struct WithoutEffect(pub(super) Vec<String>);

impl clap::Args for WithoutEffect {
    fn augment_args(command: Command) -> Command {
        let argument = |&name| Arg::new(name).long(name).short((name == "v").then_some('v')).hide(true).num_args(0..=1);
        command.args(WITHOUT_EFFECT.iter().map(argument))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for WithoutEffect {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = WITHOUT_EFFECT.iter().filter(|name| matches.value_source(name) == Some(ValueSource::CommandLine));
        Ok(Self(given.map(|name| format!("--{name}")).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0.extend(Self::from_arg_matches(matches)?.0);
        Ok(())
    }
}
