//! `keelson up`: makes the cluster whole, or not at all.

use std::fs::{self, DirBuilder, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use keelson_proxy::Mode;

use super::component::Component;
use super::host::{self, Init, Request};
use super::layout::{self, Layout, STATE_PARENT};
use super::preflight::{self, Machine};
use super::progress::step;
use super::publish::{self, Published};
use super::spec::{ExtraArgument, Spec};
use super::topology::{Host, IpFamily, MOST_CONTROL_PLANES, MOST_NODES};
use super::{down, egress, image, kept, lan, pki, readiness, settings};
use crate::signals;

/// What starts before the API answers, in this order.
const FIRST: [Component; 4] = [Component::Etcd, Component::Apiserver, Component::Door, Component::Containerd];

#[derive(clap::Args, Debug)]
pub(crate) struct Options {
    // First, since each later field takes its option out of the matches.
    #[command(flatten)]
    given: kept::Given,
    /// How many nodes to start
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..=i64::from(MOST_NODES)))]
    nodes: u8,
    /// How many control planes to start: 1, or 3 or 5 on etcd, of which fewer than half can be lost
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=i64::from(MOST_CONTROL_PLANES)))]
    control_planes: u8,
    /// The etcd for several control planes
    #[arg(long, value_name = "PROGRAM", default_value = "etcd")]
    etcd: PathBuf,
    /// Add this many simulated nodes, whose pods run nothing
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = clap::value_parser!(u16).range(..=5000))]
    hollow_nodes: u16,
    /// The service proxy's dataplane [default: ebpf, or iptables with --kube-proxy]
    #[arg(long, value_name = "MODE")]
    proxy_mode: Option<Mode>,
    /// The address families of nodes, pods and services
    #[arg(long, value_name = "FAMILY", default_value = "ipv4")]
    ip_family: IpFamily,
    /// The API's port on 127.0.0.1 [default: the first free one from 7443]
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    api_port: Option<u16>,
    /// Run this kubelet, such as upstream's, in place of Keelson's
    #[arg(long, value_name = "PATH")]
    kubelet: Option<PathBuf>,
    /// Run this kube-proxy in place of Keelson's proxy
    #[arg(long, value_name = "PATH")]
    kube_proxy: Option<PathBuf>,
    /// The OCI runtime, such as runc or crun
    #[arg(long, value_name = "PROGRAM", default_value = "runc")]
    runtime: PathBuf,
    /// Wire pods with the standard CNI plugins in this folder, such as /usr/lib/cni, in place of Keelson's
    #[arg(long, value_name = "DIR")]
    cni: Option<PathBuf>,
    /// Do not pull images over the machine's network
    #[arg(long)]
    offline: bool,
    /// Let pods and nodes open connections to whatever the machine can reach, and resolve its names
    #[arg(long, conflicts_with = "offline")]
    egress: bool,
    /// Let the nodes pull from a registry on this port of the machine's localhost
    #[arg(long, value_name = "PORT", conflicts_with = "offline", value_parser = clap::value_parser!(u16).range(1..))]
    registry_port: Vec<u16>,
    /// Reach the Ingress controller (80, 443) or a node port on 127.0.0.1; with no value, 8080:80 and 8443:443
    #[arg(long, value_name = "[LOCAL:]PORT", num_args = 0..=1, value_delimiter = ',', default_missing_value = publish::INGRESS)]
    publish: Vec<Published>,
    /// Add a word to a component's command line, as in kubelet=--log-level=debug
    #[arg(long = "arg", value_name = "COMPONENT=ARGUMENT")]
    extra_arguments: Vec<ExtraArgument>,
    /// Give up, and remove the cluster, after this many seconds
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    timeout: u32,
}

impl Options {
    fn spec(&self) -> anyhow::Result<Spec> {
        let usual_mode = if self.kube_proxy.is_some() { Mode::Iptables } else { Mode::Ebpf };
        let proxy_mode = self.proxy_mode.unwrap_or(usual_mode);
        ensure!(
            self.kube_proxy.is_none() || proxy_mode != Mode::Ebpf,
            "kube-proxy has no ebpf mode; choose another --proxy-mode"
        );
        ensure!(
            self.control_planes % 2 == 1,
            "--control-planes takes 1, 3 or 5: an even number survives no more losses"
        );
        let program = |flag, path: &Option<PathBuf>| {
            let find = |path: &Path| {
                preflight::find(path).with_context(|| format!("--{flag}: {} is not a program", path.display()))
            };
            path.as_deref().map(find).transpose()
        };
        Ok(Spec {
            nodes: self.nodes,
            hollow_nodes: self.hollow_nodes,
            control_planes: self.control_planes,
            etcd: (self.control_planes > 1).then(|| preflight::program(&self.etcd, "etcd-server")).transpose()?,
            proxy_mode,
            ip_family: self.ip_family,
            api_port: preflight::api_port(self.api_port)?,
            kubelet: program("kubelet", &self.kubelet)?,
            kube_proxy: program("kube-proxy", &self.kube_proxy)?,
            cni: self.cni.as_deref().map(preflight::standard_plugins).transpose()?,
            offline: self.offline,
            egress: self.egress,
            registry_ports: self.registry_port.clone(),
            published: publish::available(&self.publish)?,
            extra_arguments: self.extra_arguments.clone(),
        })
    }
}

pub(super) async fn run(layout: &Layout, options: Options) -> anyhow::Result<()> {
    let _alone = layout::lock(STATE_PARENT.as_ref())?;
    refuse_existing(layout).await?;
    let is_kept = kept::is_whole(layout);
    let spec = if is_kept { kept::spec(layout, &options.spec()?, &options.given)? } else { options.spec()? };
    let machine = preflight::inspect(&spec, &options.runtime)?;
    if is_kept {
        let runs_it = |settings: String| settings.contains(&*machine.runtime.to_string_lossy());
        let differs = options.given.has("runtime")
            && !fs::read_to_string(settings::containerd_file(layout, Host::Node(1))).is_ok_and(runs_it);
        kept::require_no_conflict(layout, differs.then(|| "another runtime".into()))?;
        down::stop(layout, &machine.cgroups).await?;
    }

    let interrupted = signals::interruption()?;
    let built = tokio::select! {
        built = build(layout, &spec, &machine, Duration::from_secs(options.timeout.into())) => built,
        () = interrupted => Err(anyhow!("interrupted")),
    };
    if let Err(error) = built.and_then(|()| kept::mark(layout)) {
        if is_kept {
            down::stop(layout, &machine.cgroups).await?;
            bail!("{error:#}\nThe cluster has been stopped again, and its data kept.");
        }
        return Err(match down::remove(layout, &machine.cgroups).await {
            Ok(()) => anyhow!("{error:#}\nThe cluster has been removed."),
            Err(also) => {
                anyhow!("{error:#}\nRemoving the cluster failed too: {also:#}; try {}.", layout.command("down"))
            }
        });
    }
    eprintln!("The cluster is up. To use it: export KUBECONFIG={}", layout.kubeconfig().display());
    Ok(())
}

async fn refuse_existing(layout: &Layout) -> anyhow::Result<()> {
    let (name, down) = (&layout.name, layout.command("down"));
    let runs = async |host| host::ask(layout, host, Request::Status).await.is_ok();
    if runs(Host::ControlPlane).await || runs(Host::Gateway).await {
        bail!("the cluster \"{name}\" is already up; remove it with {down}, or start another with --name");
    }
    ensure!(
        !layout.root.exists() || kept::is_whole(layout),
        "the cluster \"{name}\" no longer runs, but its files remain; remove them with {down}"
    );
    Ok(())
}

async fn build(layout: &Layout, spec: &Spec, machine: &Machine, patience: Duration) -> anyhow::Result<()> {
    let (began, began_at, is_kept) = (tokio::time::Instant::now(), jiff::Timestamp::now(), kept::is_whole(layout));
    step("Making the hosts", "Hosts and their network", async {
        if is_kept {
            install_program(layout).context("cannot replace the cluster's copy of the program")?;
            pki::write_front_proxy(&layout.secrets())?;
        } else {
            write_files(layout, spec, machine)?;
        }
        start_hosts(layout, spec, machine).await
    })
    .await?;

    let mut waiting_for = String::from("the API server");
    let started = async {
        let api = step("Starting the API server", "API server", start_api(layout, spec)).await?;
        if is_kept {
            kept::forget_proxies(&api, spec).await?;
        }
        start_the_rest(layout, spec).await?;
        let sandbox = image::sandbox(machine);
        let ready = async {
            if is_kept {
                kept::kubelets(&api, spec, began_at, &mut waiting_for).await?;
            }
            tokio::try_join!(image::install(layout, spec, sandbox), readiness::cluster(&api, spec, &mut waiting_for))
        };
        step("Waiting for the nodes", &format!("Nodes ready, with the {} dataplane", spec.proxy_mode), ready).await
    };
    let in_time = tokio::select! {
        // A death explains whatever else fails with it.
        biased;
        death = readiness::first_death(layout, spec) => return Err(death),
        outcome = tokio::time::timeout_at(began + patience, started) => outcome,
    };
    match in_time {
        Ok(outcome) => outcome.map(drop),
        Err(_) => bail!(
            "still waiting for {waiting_for} after {} s (--timeout)\n{}",
            patience.as_secs(),
            readiness::last_words(layout, spec)
        ),
    }
}

fn write_files(layout: &Layout, spec: &Spec, machine: &Machine) -> anyhow::Result<()> {
    let folders = || -> std::io::Result<()> {
        // Others may pass through to the kubeconfig, whose own mode decides who reads it, whatever root's umask is.
        fs::create_dir_all(&layout.root)?;
        layout
            .root
            .ancestors()
            .take(2)
            .try_for_each(|folder| fs::set_permissions(folder, Permissions::from_mode(0o711)))?;
        for folder in spec.hosts().map(|host| layout.host(host)).chain([layout.programs()]) {
            DirBuilder::new().mode(0o700).create(folder)?;
        }
        install_program(layout)
    };
    folders().with_context(|| format!("cannot set up {}", layout.root.display()))?;
    spec.save(layout)?;
    pki::write(layout, spec)?;
    spec.node_hosts().try_for_each(|node| settings::write(layout, spec, machine, node))
}

/// A kept cluster comes back with the program that was asked to bring it back, which is how it is upgraded.
fn install_program(layout: &Layout) -> std::io::Result<()> {
    let draft = layout.programs().join("draft");
    fs::copy("/proc/self/exe", &draft)?;
    fs::rename(&draft, layout.program())?;
    let aliases = keelson_cni::plugin::NAMES.iter().map(|name| layout.programs().join(name));
    aliases
        .filter(|alias| *alias != layout.program())
        .try_for_each(|alias| fs::hard_link(layout.program(), &draft).and_then(|()| fs::rename(&draft, alias)))
}

async fn start_hosts(layout: &Layout, spec: &Spec, machine: &Machine) -> anyhow::Result<()> {
    spec.hosts().try_for_each(|host| machine.cgroups.make(layout, host))?;
    let inits = spec.hosts().map(|host| Init::spawn(layout, host)).collect::<anyhow::Result<Vec<_>>>()?;
    for mut init in inits {
        init.ready(layout).await?;
    }
    if spec.egress {
        egress::install_rules(layout, spec.hub()).await?;
    }
    lan::connect(layout, spec).await
}

/// The runtimes start alongside, as they need no API and take the longest.
async fn start_api(layout: &Layout, spec: &Spec) -> anyhow::Result<kube::Client> {
    for component in FIRST {
        for host in spec.hosts().filter(|host| spec.components(*host).contains(&component)) {
            host::ask(layout, host, Request::Start(component)).await?;
        }
    }
    let api = layout.client().await?;
    readiness::api(&api).await?;
    readiness::every_api_server(&api, spec).await?;
    Ok(api)
}

async fn start_the_rest(layout: &Layout, spec: &Spec) -> anyhow::Result<()> {
    for host in spec.hosts() {
        let rest = spec.components(host).iter().filter(|c| !FIRST.contains(c));
        for &component in rest {
            host::ask(layout, host, Request::Start(component)).await?;
        }
    }
    Ok(())
}
