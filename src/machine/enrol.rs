//! What `init` and `join` share: makes this machine a node, wholly or not at all.

use std::cell::Cell;
use std::fs::{self, DirBuilder};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Component as Step, Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use futures::future::LocalBoxFuture;
use k8s_openapi::api::core::v1::Node;
use keelson_resources::bootstrap_token::Token;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::components::{self, DNS_ADDRESS};
use super::paths::{self, data};
use super::record::{Network, Record};
use super::{doctor, keys, reset, supervisor, systemd};
use crate::cluster::pki::write_private;
use crate::cluster::{self, ExtraArgument, preflight, step};
use crate::signals;

const POLL_PERIOD: Duration = Duration::from_millis(50);

#[derive(clap::Args, Debug)]
pub(super) struct NodeOptions {
    /// The node's name [default: the host name]
    #[arg(long, value_name = "NAME")]
    node_name: Option<String>,
    /// The address at which other machines reach this one, or one of each family [default: from the routes]
    #[arg(long, value_name = "IP", value_delimiter = ',')]
    node_ip: Vec<IpAddr>,
    /// The OCI runtime, such as runc or crun
    #[arg(long, value_name = "PROGRAM", default_value = "runc")]
    runtime: PathBuf,
    /// The cgroup that holds the pods and the eBPF socket programs. Hosts that share a kernel each need their own
    #[arg(long, value_name = "PATH", default_value = "/")]
    cgroup_root: PathBuf,
    /// Add a word to a component's command line, as in kubelet=--max-pods=50
    #[arg(long = "arg", value_name = "COMPONENT=ARGUMENT")]
    extra_arguments: Vec<ExtraArgument>,
    /// Stay, and run the components until interrupted, as `keelson run` does
    #[arg(long)]
    foreground: bool,
    /// Give up, and reset the machine, after this many seconds
    #[arg(long, value_name = "SECONDS", default_value_t = 120)]
    timeout: u32,
}

impl NodeOptions {
    /// Without `--node-ip`, the node's address is the one from which it would reach `peer`.
    pub(super) fn record(&self, network: Network, api_port: Option<u16>, peer: SocketAddr) -> anyhow::Result<Record> {
        let host_name = nix::unistd::gethostname().context("cannot read the host name")?;
        let node_name = self.node_name.clone().unwrap_or_else(|| host_name.to_string_lossy().to_lowercase());
        let faults = keelson_conventions::names::dns_subdomain(&node_name);
        ensure!(faults.is_empty(), "{node_name:?} cannot be a node's name (set --node-name): {}", faults.join("; "));
        let mut node_ips = self.node_ip.clone();
        if node_ips.is_empty() {
            node_ips.push(source_towards(peer).context("cannot tell this machine's address; set --node-ip")?);
        }
        node_ips.sort_by_key(IpAddr::is_ipv6);
        for ip in &node_ips {
            let is_own = !ip.is_loopback() && !ip.is_unspecified() && UdpSocket::bind((*ip, 0)).is_ok();
            ensure!(is_own, "{ip} is not an address at which other machines can reach this one; set --node-ip");
        }
        network.check(&node_ips)?;
        let is_plain = self.cgroup_root.has_root() && self.cgroup_root.components().all(|step| step != Step::ParentDir);
        ensure!(is_plain, "--cgroup-root must be an absolute path without `..`");
        let record = Record {
            program: std::env::current_exe().context("cannot find this program's file")?,
            cgroup_root: self.cgroup_root.clone(),
            extra_arguments: self.extra_arguments.clone(),
            node_name,
            node_ips,
            network,
            api_port,
        };
        components::check(&record)?;
        Ok(record)
    }
}

/// Connecting a UDP socket only looks up the route. Nothing is sent.
fn source_towards(peer: SocketAddr) -> std::io::Result<IpAddr> {
    let any: IpAddr = if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(peer)?;
    Ok(socket.local_addr()?.ip())
}

pub(super) fn require_vacant() -> anyhow::Result<()> {
    ensure!(!Path::new(paths::DATA).exists(), "this machine is in a cluster already; `keelson reset` takes it out");
    let is_used = fs::read_dir(paths::KUBELET).is_ok_and(|mut entries| entries.next().is_some());
    ensure!(!is_used, "{} holds another kubelet's files; remove that Kubernetes first", paths::KUBELET);
    Ok(())
}

/// The parts in which `init` and `join` differ.
pub(super) struct Enrolment<'a> {
    pub(super) server: &'a str,
    pub(super) token: &'a Token,
    /// Writes the machine's keys, the cluster's `ca.crt` among them, and returns that.
    pub(super) write_keys: &'a dyn Fn() -> anyhow::Result<String>,
    /// Runs once the components are started, and returns what to tell the user at the end.
    pub(super) set_up: LocalBoxFuture<'a, anyhow::Result<String>>,
}

pub(super) async fn run(record: &Record, options: &NodeOptions, enrolment: Enrolment<'_>) -> anyhow::Result<()> {
    let alone = cluster::lock("/var/lib".as_ref())?;
    require_vacant()?;
    doctor::require_fit(record.network.proxy_mode, &options.runtime, record.api_port)?;
    let machine = preflight::survey(record.network.proxy_mode, &options.runtime)?;
    let (interrupted, enrolled) = (signals::interruption()?, Cell::new(false));
    let work = async {
        write_files(record, &machine, &enrolment)?;
        let enrol = async {
            let news = bring_up(record, &machine, enrolment.set_up, options.timeout).await?;
            // The token is of no more use here, and could make other nodes.
            reset::remove(&paths::bootstrap_kubeconfig())?;
            enrolled.set(true);
            drop(alone);
            println!("{news}");
            anyhow::Ok(())
        };
        if options.foreground {
            let then_stay = async {
                enrol.await?;
                std::future::pending().await
            };
            return tokio::select! { ended = supervisor::run(record) => ended, failed = then_stay => failed };
        }
        if systemd::is_running() {
            systemd::start(record)?
        } else {
            supervisor::detach(record)?
        }
        tokio::select! { enrolled = enrol => enrolled, () = interrupted => Ok(()) }
    };
    match Box::pin(work).await {
        Ok(()) if enrolled.get() => {
            if !options.foreground && !systemd::is_running() {
                eprintln!(
                    "\nThere is no systemd: the log is {}, and `keelson run` must be started at each boot.",
                    paths::LOG
                );
            }
            Ok(())
        }
        outcome => Err(undo(record, outcome.err().unwrap_or_else(|| anyhow!("interrupted"))).await),
    }
}

async fn undo(record: &Record, error: anyhow::Error) -> anyhow::Error {
    let log = if systemd::is_running() { systemd::log_ending() } else { cluster::log_ending(paths::LOG.as_ref()) };
    let log = if log.is_empty() { log } else { format!("\nThe log ends:\n{log}") };
    match Box::pin(reset::undo(record)).await {
        Ok(()) => anyhow!("{error:#}{log}\nThe machine has been reset."),
        Err(also) => anyhow!("{error:#}{log}\nResetting the machine failed too: {also:#}; try `keelson reset`."),
    }
}

fn write_files(record: &Record, machine: &preflight::Machine, enrolment: &Enrolment) -> anyhow::Result<()> {
    let folders = || -> std::io::Result<()> {
        for name in ["pki", "bin", "cni", "manifests"] {
            DirBuilder::new().recursive(true).mode(0o700).create(data(name))?;
        }
        let link = |name: &&str| std::os::unix::fs::symlink(&record.program, data("bin").join(name));
        keelson_cni::plugin::NAMES.iter().try_for_each(link)
    };
    folders().with_context(|| format!("cannot set up {}", paths::DATA))?;
    record.save()?;
    let (authority, user) = ((enrolment.write_keys)()?, json!({"token": enrolment.token.to_string()}));
    write_private(&paths::bootstrap_kubeconfig(), &keys::kubeconfig(enrolment.server, &authority, Some(user)))?;
    write_private(&data("containerd.toml"), &cluster::containerd_settings(machine, &data("bin"), &data("cni")))?;
    write_private(&data("kubelet.json"), &format!("{:#}\n", kubelet_settings(record)))
}

fn kubelet_settings(record: &Record) -> Value {
    // The first lists the resolvers behind systemd's stub, which is on a loopback that pods do not share.
    let resolvers = ["/run/systemd/resolve/resolv.conf", "/etc/resolv.conf"];
    json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"x509": {"clientCAFile": keys::files(keys::AUTHORITY).certificate}},
        "rotateCertificates": true,
        "serverTLSBootstrap": true,
        "containerRuntimeEndpoint": format!("unix://{}", paths::RUNTIME_SOCKET),
        "cgroupDriver": "cgroupfs",
        "cgroupRoot": record.cgroup_root,
        "clusterDNS": [DNS_ADDRESS],
        "clusterDomain": record.network.service_dns_domain,
        "resolvConf": resolvers.into_iter().find(|path| Path::new(path).exists()).unwrap_or_default(),
        "staticPodPath": data("manifests"),
        "failSwapOn": false,
    })
}

async fn bring_up(
    record: &Record,
    machine: &preflight::Machine,
    set_up: LocalBoxFuture<'_, anyhow::Result<String>>,
    seconds: u32,
) -> anyhow::Result<String> {
    let mut waiting_for = String::from("the API server");
    let steps = async {
        let news = set_up.await?;
        waiting_for = "containerd".into();
        let archive = tempfile::NamedTempFile::new_in(paths::DATA)?;
        cluster::sandbox_image(machine).write(&archive)?;
        cluster::import_image(&record.node_name, paths::RUNTIME_SOCKET.as_ref(), archive.path()).await?;
        let done = format!("Node {} ready, with the {} dataplane", record.node_name, record.network.proxy_mode);
        step("Waiting for the node", &done, ready(record, &mut waiting_for)).await?;
        Ok(news)
    };
    match timeout(Duration::from_secs(seconds.into()), steps).await {
        Ok(outcome) => outcome,
        Err(_) => bail!("still waiting for {waiting_for} after {seconds} s (--timeout)"),
    }
}

async fn ready(record: &Record, waiting_for: &mut String) -> anyhow::Result<()> {
    for (file, what) in [
        (paths::node_kubeconfig(), "the kubelet's client certificate"),
        (Path::new(paths::KUBELET).join("pki/kubelet-server-current.pem"), "the kubelet's serving certificate"),
    ] {
        *waiting_for = format!("{what} (see `kubectl get csr`)");
        while !file.exists() {
            sleep(POLL_PERIOD).await;
        }
    }
    let nodes = kube::Api::<Node>::all(keelson_client::connect(Some(&paths::node_kubeconfig()), "keelson").await?);
    loop {
        *waiting_for = match nodes.get(&record.node_name).await {
            Ok(node) => match cluster::missing_from(&node, true) {
                Some(missing) => missing,
                None => return Ok(()),
            },
            Err(error) => format!("the node to register ({})", keelson_client::describe(&error)),
        };
        sleep(POLL_PERIOD).await;
    }
}
