//! The kubelet's flags and its `KubeletConfiguration` file. Both are upstream's, and a flag overrides the file.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use k8s_openapi::api::core::v1::Taint;
use keelson_kubelet_server::ServerSettings;
use keelson_node::GoDuration;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::backoff::Backoff;
use crate::document;

/// Runs the pods of one node.
#[derive(clap::Args, Debug)]
#[group(id = "kubelet")]
pub struct Options {
    /// How to reach the API server. Without it, the kubelet runs static pods only
    #[arg(long, value_name = "FILE")]
    pub(crate) kubeconfig: Option<PathBuf>,
    /// A KubeletConfiguration, in YAML or JSON
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The node's name [default: the host name]
    #[arg(long, value_name = "NAME")]
    pub(crate) hostname_override: Option<String>,
    /// The node's address, or one of each family [default: that of the default route]
    #[arg(long, value_name = "IP", value_delimiter = ',')]
    pub(crate) node_ip: Vec<IpAddr>,
    /// Labels that the node registers with
    #[arg(long, value_name = "KEY=VALUE", value_delimiter = ',', value_parser = label)]
    pub(crate) node_labels: Vec<(String, String)>,
    /// Where the kubelet keeps its pods' volumes and files
    #[arg(long, value_name = "DIR", default_value = "/var/lib/kubelet")]
    pub(crate) root_dir: PathBuf,
    #[command(flatten, next_help_heading = "Overrides of the configuration file")]
    overrides: Overrides,
}

/// Each serializes to the name of the setting that it overrides.
#[derive(clap::Args, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Overrides {
    /// The runtime's socket, as unix:///PATH
    #[arg(long, value_name = "URL")]
    container_runtime_endpoint: Option<String>,
    /// A folder of static pod manifests, or one manifest
    #[arg(long = "pod-manifest-path", value_name = "PATH")]
    static_pod_path: Option<PathBuf>,
    /// The name servers of pods
    #[arg(long, value_name = "IP", value_delimiter = ',')]
    #[serde(rename = "clusterDNS")]
    cluster_dns: Option<Vec<IpAddr>>,
    /// The domain under which services have their names
    #[arg(long, value_name = "DOMAIN")]
    cluster_domain: Option<String>,
    /// The node's resolver configuration, or "" for none
    #[arg(long, value_name = "FILE")]
    resolv_conf: Option<String>,
    /// cgroupfs or systemd
    #[arg(long, value_name = "DRIVER")]
    cgroup_driver: Option<String>,
    /// The cgroup under which pods run
    #[arg(long, value_name = "PATH")]
    cgroup_root: Option<String>,
    /// Refuse to start on a machine with swap
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    fail_swap_on: Option<bool>,
    /// How many pods the node takes
    #[arg(long, value_name = "N")]
    max_pods: Option<u32>,
    /// The address that the HTTPS server listens on
    #[arg(long, value_name = "IP")]
    address: Option<IpAddr>,
    /// The port that the HTTPS server listens on
    #[arg(long)]
    port: Option<u16>,
    /// The machine's name at its cloud provider
    #[arg(long, value_name = "ID")]
    #[serde(rename = "providerID")]
    provider_id: Option<String>,
    /// Taints that the node registers with
    #[arg(long, value_name = "KEY[=VALUE]:EFFECT", value_delimiter = ',', value_parser = taint)]
    register_with_taints: Option<Vec<Taint>>,
    /// Sysctls that pods may set beyond the safe ones, by name or as PREFIX*
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    allowed_unsafe_sysctls: Option<Vec<String>>,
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
            register_node: true,
            register_with_taints: Vec::new(),
            provider_id: String::new(),
            node_lease_duration_seconds: 40,
            node_status_update_frequency: seconds(10),
            node_status_report_frequency: seconds(300),
            node_status_max_images: 50,
            node: Default::default(),
            server: Default::default(),
        }
    }
}

impl Config {
    /// Reads the configuration, with one warning for each setting that has no effect.
    pub(crate) fn load(options: &Options) -> anyhow::Result<Self> {
        let Some(path) = &options.config else { return Ok(Self::parse("", &options.overrides)?.value) };
        let context = || format!("cannot load the configuration {}", path.display());
        let text = std::fs::read_to_string(path).with_context(context)?;
        let document::Parsed { value: mut config, unknown } =
            Self::parse(&text, &options.overrides).with_context(context)?;
        for name in unknown {
            tracing::warn!("the setting {name} in {} has no effect", path.display());
        }
        if options.overrides.static_pod_path.is_none() && !config.static_pod_path.as_os_str().is_empty() {
            config.static_pod_path = path.parent().unwrap_or(Path::new("")).join(&config.static_pod_path);
        }
        Ok(config)
    }

    fn parse(text: &str, overrides: &Overrides) -> anyhow::Result<document::Parsed<Self>> {
        let mut settings = match keelson_conventions::decode_documents(text.as_bytes())?.as_mut_slice() {
            [] => Map::new(),
            [Value::Object(settings)] => std::mem::take(settings),
            documents => {
                // kubeadm's file holds the configurations of several components.
                let own = documents.iter().find(|document| document["kind"] == "KubeletConfiguration");
                own.and_then(Value::as_object).cloned().context("no document in it is a KubeletConfiguration")?
            }
        };
        // Generated files spell out every unset field with its zero value, which means "the default".
        settings.retain(|key, value| !(value.is_null() || *value == "0s" || *value == "" && key != "resolvConf"));
        if let Value::Object(flags) = serde_json::to_value(overrides)? {
            settings.extend(flags.into_iter().filter(|(_, value)| !value.is_null()));
        }
        let parsed = document::parse::<Self>(settings.into(), text).map_err(|error| anyhow!(error))?;
        parsed.value.validate()?;
        Ok(parsed)
    }

    fn validate(&self) -> anyhow::Result<()> {
        let expected = Self::default();
        ensure!(self.kind == expected.kind, "its kind is {}, not {}", self.kind, expected.kind);
        ensure!(
            self.api_version == expected.api_version,
            "its apiVersion is {}, not {}",
            self.api_version,
            expected.api_version
        );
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
        self.node_labels.iter().cloned().collect()
    }
}

fn label(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    let faults = [keelson_conventions::names::qualified_name(key), keelson_conventions::names::label_value(value)];
    faults.into_iter().flatten().next().map_or_else(|| Ok((key.into(), value.into())), Err)
}

fn taint(text: &str) -> Result<Taint, String> {
    let parts =
        text.rsplit_once(':').filter(|(_, effect)| matches!(*effect, "NoSchedule" | "PreferNoSchedule" | "NoExecute"));
    let (pair, effect) = parts.ok_or("expected KEY[=VALUE]:EFFECT, with NoSchedule, PreferNoSchedule or NoExecute")?;
    let (key, value) = if pair.contains('=') { label(pair)? } else { label(&format!("{pair}="))? };
    Ok(Taint { key, value: Some(value).filter(|value| !value.is_empty()), effect: effect.into(), time_added: None })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<document::Parsed<Config>, String> {
        Config::parse(text, &Overrides::default()).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn a_flag_overrides_the_file() {
        let flags = Overrides { max_pods: Some(7), ..Overrides::default() };
        let config = Config::parse("\u{feff}maxPods: 9\r\nclusterDomain: a.test\r\n", &flags).unwrap().value;
        assert_eq!((config.node.max_pods, config.cluster_domain.as_str()), (7, "a.test"));
    }

    #[test]
    fn settings_without_effect_are_named() {
        let parsed =
            parse("maxPods: 9\ncpuManagerPolicy: static\ncrashLoopBackOff: {other: 1}\nsyncFrequency: 0s\n").unwrap();
        assert_eq!(parsed.unknown, ["cpuManagerPolicy", "crashLoopBackOff.other"]);
    }

    #[test]
    fn a_bad_value_is_reported_with_its_name_and_line() {
        for (text, expected) in [
            ("clusterDomain: a\nmaxPods: many\n", "line 2: maxPods: "),
            ("maxPods: 1\nclusterDNS: [10.0.0.1, nowhere]\n", "line 2: clusterDNS.1: "),
            ("kind: Pod\n", "its kind is Pod"),
        ] {
            let error = parse(text).err().unwrap();
            assert!(error.starts_with(expected), "{error}");
        }
    }

    #[test]
    fn taints_parse_with_and_without_a_value() {
        assert_eq!(taint("a=b:NoSchedule").unwrap().value.as_deref(), Some("b"));
        assert_eq!(taint("a:NoExecute").unwrap().value, None);
        assert!(taint("a=b").is_err() && taint("a b:NoSchedule").is_err());
    }
}
