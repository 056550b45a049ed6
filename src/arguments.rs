//! The command line.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::{Parser, Subcommand};

use crate::bench;
use crate::cluster::{self, ClusterName, Layout};

const EXAMPLES: &str = "\
Examples:
  sudo keelson doctor                     See whether this machine has what it takes
  sudo keelson up && sudo keelson demo    Start a cluster of namespaces, and call a Service in it
  export KUBECONFIG=$(keelson kubeconfig)
  sudo keelson proxy switch nftables      Change the dataplane under live traffic
  sudo keelson down --keep                Stop the cluster; `up` brings it back
  sudo keelson init                       Start a cluster of real machines, and print the way to join it";

/// A Kubernetes node in Rust, with a compact control plane and a local cluster to run them in
#[derive(Parser, Debug)]
#[command(name = "keelson", version, after_help = EXAMPLES)]
pub(crate) struct Arguments {
    /// Which local cluster to act on
    #[arg(long = "name", value_name = "CLUSTER", env = "KEELSON_CLUSTER", default_value = "default", global = true)]
    pub(crate) cluster: ClusterName,
    /// The least severe messages to log: error, warn, info, debug or trace
    #[arg(long, value_name = "LEVEL", env = "KEELSON_LOG", default_value = "info", global = true)]
    pub(crate) log_level: tracing::Level,
    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Subcommand, Debug)]
pub(crate) enum Command {
    #[command(flatten)]
    Cluster(cluster::Command),
    #[command(flatten)]
    Machine(crate::machine::Command),
    #[command(flatten)]
    Store(crate::backup::Command),
    /// Measure Keelson, upstream or any other cluster
    #[command(subcommand)]
    Bench(bench::Command),
    /// Draw the waterfall of a pod's start
    Trace(Trace),
    #[command(flatten)]
    Component(Component),
    #[command(flatten)]
    Packaging(crate::packaging::Command),
}

#[derive(clap::Args, Debug)]
pub(crate) struct Trace {
    #[command(flatten)]
    options: keelson_kubelet::TraceOptions,
    /// The pod's cluster [default: the local one]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
}

#[derive(Subcommand, Debug)]
pub(crate) enum Component {
    /// Run the kubelet
    Kubelet(Box<keelson_kubelet::Options>),
    /// Run many simulated nodes in one process: real kubelet logic, and no containers
    Hollow(keelson_kubelet::HollowOptions),
    /// Run the service proxy, or inspect and switch the running ones
    Proxy(Box<keelson_proxy::Options>),
    /// Run the API server
    Apiserver(Box<keelson_apiserver::Options>),
    /// Run the controllers
    Controllers(Box<keelson_controllers::Options>),
    /// Run the scheduler
    Scheduler(keelson_scheduler::Options),
    /// Run cluster DNS
    Dns(Box<keelson_dns::Options>),
    /// Run the pod network's agent: CNI configuration, routes between nodes, load balancer addresses and Ingresses
    Network(Box<crate::network::Options>),
}

impl Arguments {
    pub(crate) fn from_process() -> Self {
        Self::parse_from(spelled_out(std::env::args_os().collect()))
    }
}

/// Linked as `kubelet` or `kube-proxy`, the program stands in for that one.
fn spelled_out(mut words: Vec<OsString>) -> Vec<OsString> {
    match words.first().and_then(|program| Path::new(program).file_name()?.to_str()) {
        Some("kubelet") => words.insert(1, "kubelet".into()),
        Some("kube-proxy") => words.insert(1, "proxy".into()),
        _ => {}
    }
    words
}

impl Command {
    pub(crate) fn is_parallel(&self) -> bool {
        matches!(self, Self::Component(Component::Apiserver(_)))
    }
}

impl Trace {
    pub(crate) async fn run(self, local: &Layout) -> anyhow::Result<()> {
        let client = match &self.kubeconfig {
            Some(path) => keelson_client::connect(Some(path), "keelson").await?,
            None => local.client().await?,
        };
        keelson_kubelet::trace(client, self.options).await
    }
}

impl Component {
    pub(crate) async fn run(self, local: &Layout) -> anyhow::Result<()> {
        match self {
            Self::Kubelet(options) => Box::pin(keelson_kubelet::run(*options)).await,
            Self::Hollow(options) => Box::pin(keelson_kubelet::hollow(options)).await,
            Self::Proxy(options) => Box::pin(keelson_proxy::run(*options, local.kubeconfig())).await,
            Self::Apiserver(options) => Box::pin(keelson_apiserver::run(*options)).await,
            Self::Controllers(options) => Box::pin(keelson_controllers::run(*options)).await,
            Self::Scheduler(options) => Box::pin(keelson_scheduler::run(options)).await,
            Self::Dns(options) => Box::pin(keelson_dns::run(*options)).await,
            Self::Network(options) => Box::pin(crate::network::run(*options)).await,
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn no_two_flags_collide() {
        Arguments::command().debug_assert();
    }

    #[test]
    fn a_link_with_an_upstream_name_selects_its_component() {
        for (program, expected) in [("/usr/bin/kubelet", "kubelet"), ("kube-proxy", "proxy"), ("keelson", "--flag")] {
            assert_eq!(spelled_out(vec![program.into(), "--flag".into()])[1], expected);
        }
    }
}
