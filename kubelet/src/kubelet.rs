//! Starts the kubelet's parts, and holds what they share.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use futures::stream::{self, BoxStream, StreamExt};
use k8s_openapi::api::core::v1::{Node, Pod};
use keelson_client::Recorder;
use keelson_cri::{Runtime, v1};
use keelson_kubelet_server::{Metrics, Server};
use keelson_node::{CgroupDriver, Monitor, Pressure};
use keelson_plugins::Plugins;
use keelson_volumes::{Sources, Volumes};
use kube::runtime::watcher;
use tokio::sync::{Notify, Semaphore, watch};

use crate::backoff::until_success;
use crate::config::{Config, Options, reload};
use crate::hollow::Simulation;
use crate::images::PullQueue;
use crate::registry::Registry;
use crate::sources::services::Services;
use crate::{dispatch, node, plugins, shutdown};

/// Sandboxes that start at once, for each processor. More would only make all of them finish last.
const SANDBOXES_PER_CPU: usize = 3;
/// Status writes at once. Each takes a connection, and a burst of pods should not open one apiece.
const STATUS_WRITES: usize = 8;

/// Settings, clients and channels. No pod's state is here: each pod's task owns its own.
pub(crate) struct Kubelet {
    /// Replaced whenever its files change.
    pub config: watch::Sender<Arc<Config>>,
    pub root_dir: PathBuf,
    pub node_name: String,
    /// The addresses that the kubelet was given or has found. Pods are told [`Self::host_ips`].
    pub node_ips: Vec<IpAddr>,
    pub cloud: node::Cloud,
    pub has_apparmor: bool,
    /// Absent in standalone mode.
    pub client: Option<kube::Client>,
    pub recorder: Option<Recorder>,
    pub runtime: Runtime,
    pub runtime_version: v1::VersionResponse,
    pub node: keelson_node::Node,
    pub sources: Sources,
    pub volumes: Volumes,
    pub plugins: Plugins,
    pub services: Services,
    pub metrics: Metrics,
    pub pods: Arc<Registry>,
    pub pulls: PullQueue,
    pub sandbox_slots: Semaphore,
    pub status_slots: Semaphore,
    pub abilities: watch::Sender<node::Abilities>,
    pub pressure: watch::Sender<Pressure>,
    pub shutting_down: watch::Sender<bool>,
    /// The Node as the API has it, or as it would be registered until it does.
    pub node_object: watch::Sender<Arc<Node>>,
    /// Told when a connection to the API server has gone silent, which the watches' may have too.
    pub silence: Arc<Notify>,
    /// On a hollow node, this stands in for the runtime.
    pub simulation: Option<Simulation>,
}

/// What a kubelet finds out about its machine, and a hollow one makes up.
pub(crate) struct Parts {
    pub root_dir: PathBuf,
    pub node_name: String,
    pub node_ips: Vec<IpAddr>,
    pub cloud: node::Cloud,
    pub client: Option<kube::Client>,
    pub runtime: Runtime,
    pub runtime_version: v1::VersionResponse,
    pub node: keelson_node::Node,
    pub simulation: Option<Simulation>,
}

/// Runs the kubelet. It returns only if it cannot start.
pub async fn run(options: Options) -> anyhow::Result<()> {
    if options.print_version {
        println!("Kubernetes {}", node::VERSION);
        return Ok(());
    }
    let (config, files) = Config::load(&options)?;
    crate::format::claim(&options.root_dir)?;
    let server_settings = crate::certificates::for_server(&options, &config.server)?;
    let kubelet = Arc::new(Box::pin(Kubelet::new(&options, config)).await?);
    let registration = node::registration(&kubelet, options.labels());
    kubelet.node_object.send_replace(Arc::new(registration.clone()));
    tokio::spawn(node::maintain(kubelet.clone(), registration));
    tokio::spawn(reload::follow(kubelet.clone(), Arc::new(options), files));
    tokio::spawn(shutdown::guard(kubelet.clone()));
    if let Some(client) = &kubelet.client {
        tokio::spawn(Services::follow(kubelet.clone(), client.clone()));
    }
    let monitor = Monitor::new(kubelet.node.clone(), kubelet.volumes.clone(), kubelet.pods.clone());
    let verdicts =
        monitor.supervise(kubelet.recorder.clone().map(|recorder| (recorder, node::reference(&kubelet.node_name))));
    let server = Server {
        settings: server_settings,
        node_name: kubelet.node_name.clone(),
        root_dir: kubelet.root_dir.clone(),
        client: kubelet.client.clone(),
        runtime: kubelet.runtime.clone(),
        monitor,
        metrics: kubelet.metrics.clone(),
        kubelet: kubelet.clone(),
    };
    tracing::info!(node = kubelet.node_name, runtime = kubelet.runtime_version.runtime_name, "started");
    tokio::select! {
        served = Box::pin(server.run()) => Ok(served?),
        dispatched = Box::pin(dispatch::run(kubelet, verdicts)) => dispatched,
    }
}

impl Kubelet {
    async fn new(options: &Options, config: Config) -> anyhow::Result<Self> {
        // Under memory pressure the kernel should pick a pod, and not the one process that can evict pods.
        if let Err(error) = std::fs::write("/proc/self/oom_score_adj", config.oom_score_adj.to_string()) {
            tracing::warn!("cannot set oomScoreAdj to {}: {error}", config.oom_score_adj);
        }
        let node_name = node::name(options.hostname_override.as_deref())?;
        let cloud = options.cloud();
        let node_ips = node::addresses(&options.node_ips(), &cloud)?;
        let root_dir = std::path::absolute(&options.root_dir).context("cannot resolve --root-dir")?;
        let client = Box::pin(crate::certificates::connect(options, &config, &node_name, &node_ips)).await?;
        let runtime = Runtime::new(&config.container_runtime_endpoint)?.with_deadline(config.runtime_request_timeout.0);
        let introduce = || async { tokio::try_join!(runtime.version(), runtime.cgroup_driver()) };
        let (runtime_version, driver) = until_success("reaching the container runtime", introduce).await;
        // The two must agree, so a runtime that tells its driver overrides the setting.
        let cgroup_driver = match driver {
            Some(v1::CgroupDriver::Systemd) => CgroupDriver::Systemd,
            Some(v1::CgroupDriver::Cgroupfs) => CgroupDriver::Cgroupfs,
            None => config.node.cgroup_driver,
        };
        let settings = keelson_node::Settings { cgroup_driver, ..config.node_settings() };
        let node = keelson_node::Node::start(settings, &root_dir, runtime.clone()).await?;
        Self::assemble(
            config,
            Parts { root_dir, node_name, node_ips, cloud, client, runtime, runtime_version, node, simulation: None },
        )
        .await
    }

    pub(crate) async fn assemble(config: Config, parts: Parts) -> anyhow::Result<Self> {
        let Parts { root_dir, node_name, node_ips, cloud, client, runtime, runtime_version, node, simulation } = parts;
        let (pods, node_object, api) = (Arc::default(), watch::Sender::default(), client.as_ref());
        let footing = plugins::Footing {
            config: &config,
            root_dir: &root_dir,
            runtime: &runtime,
            client: api,
            node: &node_object,
            pods: &pods,
        };
        let (plugins, csi) = plugins::start(footing).await?;
        let sources = Sources::new(client.clone(), node_object.subscribe());
        let processors = std::thread::available_parallelism().map_or(1, usize::from);
        Ok(Self {
            recorder: client.clone().map(|client| Recorder::new(client, "kubelet", Some(&node_name))),
            volumes: match simulation {
                Some(_) => Volumes::simulated(&root_dir, node.allocatable(), sources.clone()),
                None => Volumes::new(&root_dir, node.allocatable(), sources.clone(), csi),
            },
            services: Services::new(client.is_some()),
            metrics: Metrics::default(),
            pulls: PullQueue::new(config.pull_limit()),
            sandbox_slots: Semaphore::new(processors * SANDBOXES_PER_CPU),
            status_slots: Semaphore::new(STATUS_WRITES),
            abilities: watch::Sender::default(),
            pressure: watch::Sender::default(),
            silence: Arc::default(),
            shutting_down: watch::Sender::default(),
            has_apparmor: keelson_node::has_apparmor(),
            config: watch::Sender::new(Arc::new(config)),
            cloud,
            root_dir,
            node_name,
            node_ips,
            client,
            runtime,
            runtime_version,
            node,
            sources,
            plugins,
            simulation,
            pods,
            node_object,
        })
    }

    pub(crate) fn config(&self) -> Arc<Config> {
        self.config.borrow().clone()
    }

    /// If this fails, nothing has changed.
    pub(crate) async fn reconfigure(&self, config: Config) -> anyhow::Result<()> {
        self.node.reconfigure(config.node_settings()).await?;
        self.volumes.set_allocatable(self.node.allocatable());
        if config.pull_limit() != self.config().pull_limit() {
            self.pulls.set_limit(config.pull_limit());
        }
        self.config.send_replace(Arc::new(config));
        // There may be room for a deferred resize now.
        self.pods.freed.notify_one();
        Ok(())
    }

    pub(crate) fn host_ips(&self) -> Vec<IpAddr> {
        self.cloud.host_ips(&self.node_object.borrow(), &self.node_ips)
    }

    /// Watches the objects that match a field selector, starting over whenever the API server has gone silent.
    pub(crate) fn watch<K>(&self, api: kube::Api<K>, fields: &str) -> BoxStream<'static, watcher::Event<K>>
    where
        K: kube::Resource<DynamicType = ()> + Clone + serde::de::DeserializeOwned + std::fmt::Debug + Send + 'static,
    {
        let field_selector = Some(fields.to_owned()).filter(|fields| !fields.is_empty());
        let config = watcher::Config { field_selector, ..watcher::Config::default() };
        stream::repeat(self.silence.clone())
            .flat_map(move |silence| {
                keelson_client::watch(api.clone(), config.clone()).take_until(silence.notified_owned())
            })
            .boxed()
    }
}

impl keelson_kubelet_server::Kubelet for Kubelet {
    fn pods(&self) -> Vec<Pod> {
        self.pods.all().iter().map(|handle| handle.pod_with_status()).collect()
    }

    fn pod(&self, namespace: &str, name: &str) -> Option<Pod> {
        Some(self.pods.named(namespace, name)?.pod_with_status())
    }

    fn trace(&self, namespace: &str, name: &str) -> Option<serde_json::Value> {
        serde_json::to_value(&self.pods.named(namespace, name)?.timeline.lock().trace).ok()
    }

    fn configuration(&self) -> serde_json::Value {
        let mut settings = serde_json::to_value(self.config()).unwrap_or_default();
        settings["cgroupDriver"] = serde_json::json!(self.node.settings().cgroup_driver);
        settings
    }
}
