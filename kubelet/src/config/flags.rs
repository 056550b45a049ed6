//! Upstream's flags that stand for a setting of the configuration file, and those that mean nothing here.

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command};
use k8s_openapi::api::core::v1::Taint;
use keelson_conventions::names;
use serde_json::{Map, Value, json};

use self::Syntax::{List, Number, Pairs, Switch, Taints, Text, Thresholds};

/// How a flag's value is written.
#[derive(Clone, Copy, PartialEq)]
enum Syntax {
    Text,
    Number,
    Switch,
    List,
    Pairs,
    Thresholds,
    Taints,
}

/// Each flag, and the setting that it overrides.
const OVERRIDES: &[(&str, &str, Syntax)] = &[
    ("address", "address", Text),
    ("allowed-unsafe-sysctls", "allowedUnsafeSysctls", List),
    ("anonymous-auth", "authentication.anonymous.enabled", Switch),
    ("authentication-token-webhook", "authentication.webhook.enabled", Switch),
    ("authentication-token-webhook-cache-ttl", "authentication.webhook.cacheTTL", Text),
    ("authorization-mode", "authorization.mode", Text),
    ("authorization-webhook-cache-authorized-ttl", "authorization.webhook.cacheAuthorizedTTL", Text),
    ("authorization-webhook-cache-unauthorized-ttl", "authorization.webhook.cacheUnauthorizedTTL", Text),
    ("cgroup-driver", "cgroupDriver", Text),
    ("cgroup-root", "cgroupRoot", Text),
    ("client-ca-file", "authentication.x509.clientCAFile", Text),
    ("cluster-dns", "clusterDNS", List),
    ("cluster-domain", "clusterDomain", Text),
    ("container-log-max-files", "containerLogMaxFiles", Number),
    ("container-log-max-size", "containerLogMaxSize", Text),
    ("container-runtime-endpoint", "containerRuntimeEndpoint", Text),
    ("cpu-cfs-quota", "cpuCFSQuota", Switch),
    ("cpu-cfs-quota-period", "cpuCFSQuotaPeriod", Text),
    ("cpu-manager-policy", "cpuManagerPolicy", Text),
    ("cpu-manager-policy-options", "cpuManagerPolicyOptions", Pairs),
    ("cpu-manager-reconcile-period", "cpuManagerReconcilePeriod", Text),
    ("enable-controller-attach-detach", "enableControllerAttachDetach", Switch),
    ("enable-debugging-handlers", "enableDebuggingHandlers", Switch),
    ("enforce-node-allocatable", "enforceNodeAllocatable", List),
    ("eviction-hard", "evictionHard", Thresholds),
    ("eviction-max-pod-grace-period", "evictionMaxPodGracePeriod", Number),
    ("eviction-minimum-reclaim", "evictionMinimumReclaim", Pairs),
    ("eviction-pressure-transition-period", "evictionPressureTransitionPeriod", Text),
    ("eviction-soft", "evictionSoft", Thresholds),
    ("eviction-soft-grace-period", "evictionSoftGracePeriod", Pairs),
    ("fail-swap-on", "failSwapOn", Switch),
    ("file-check-frequency", "fileCheckFrequency", Text),
    ("healthz-bind-address", "healthzBindAddress", Text),
    ("healthz-port", "healthzPort", Number),
    ("image-gc-high-threshold", "imageGCHighThresholdPercent", Number),
    ("image-gc-low-threshold", "imageGCLowThresholdPercent", Number),
    ("kube-reserved", "kubeReserved", Pairs),
    ("max-pods", "maxPods", Number),
    ("minimum-image-ttl-duration", "imageMinimumGCAge", Text),
    ("node-status-max-images", "nodeStatusMaxImages", Number),
    ("node-status-update-frequency", "nodeStatusUpdateFrequency", Text),
    ("oom-score-adj", "oomScoreAdj", Number),
    ("pod-manifest-path", "staticPodPath", Text),
    ("pod-max-pids", "podPidsLimit", Number),
    ("port", "port", Number),
    ("provider-id", "providerID", Text),
    ("register-node", "registerNode", Switch),
    ("register-with-taints", "registerWithTaints", Taints),
    ("reserved-cpus", "reservedSystemCPUs", Text),
    ("resolv-conf", "resolvConf", Text),
    ("rotate-certificates", "rotateCertificates", Switch),
    ("rotate-server-certificates", "serverTLSBootstrap", Switch),
    ("runtime-request-timeout", "runtimeRequestTimeout", Text),
    ("seccomp-default", "seccompDefault", Switch),
    ("serialize-image-pulls", "serializeImagePulls", Switch),
    ("system-reserved", "systemReserved", Pairs),
    ("tls-cert-file", "tlsCertFile", Text),
    ("tls-private-key-file", "tlsPrivateKeyFile", Text),
];

/// Taken so that the command lines of kubeadm, k3s and the like keep working.
const WITHOUT_EFFECT: &str = "
    application-metrics-count-limit boot-id-file cgroups-per-qos cloud-config container-hints containerd
    containerd-namespace contention-profiling enable-load-reader enable-server event-burst
    event-qps event-storage-age-limit event-storage-event-limit exit-on-lock-contention
    experimental-allocatable-ignore-eviction experimental-mounter-path fail-cgroupv1 feature-gates
    global-housekeeping-interval hairpin-mode housekeeping-interval http-check-frequency
    image-credential-provider-bin-dir image-credential-provider-config image-service-endpoint kernel-memcg-notification
    kube-api-burst kube-api-content-type kube-api-qps kube-reserved-cgroup kubelet-cgroups
    local-storage-capacity-isolation lock-file log-cadvisor-usage log-flush-frequency log-json-info-buffer-size
    log-json-split-stream log-text-info-buffer-size log-text-split-stream logging-format machine-id-file
    make-iptables-util-chains manifest-url manifest-url-header max-open-files maximum-dead-containers
    maximum-dead-containers-per-container memory-manager-policy minimum-container-ttl-duration pod-cidr
    pod-infra-container-image pods-per-core protect-kernel-defaults qos-reserved read-only-port registry-burst
    registry-qps reserved-memory runonce runtime-cgroups storage-driver-buffer-duration storage-driver-db
    storage-driver-host storage-driver-password storage-driver-secure storage-driver-table storage-driver-user
    streaming-connection-idle-timeout sync-frequency system-cgroups system-reserved-cgroup tls-cipher-suites
    tls-min-version topology-manager-policy topology-manager-policy-options topology-manager-scope v vmodule
    volume-plugin-dir volume-stats-agg-period";

/// The flags that were given.
#[derive(Debug, Default)]
pub(super) struct Flags {
    pub overrides: Vec<Override>,
    pub without_effect: Vec<&'static str>,
}

#[derive(Debug)]
pub(super) struct Override {
    pub flag: &'static str,
    setting: &'static str,
    value: Value,
}

impl Override {
    /// Replaces its own setting whole, and leaves those beside it.
    pub(super) fn apply(&self, settings: &mut Value) {
        let place = self.setting.split('.').fold(settings, |parent, key| {
            if !parent.is_object() {
                *parent = json!({});
            }
            &mut parent[key]
        });
        *place = self.value.clone();
    }
}

impl Syntax {
    fn argument(self, flag: &'static str) -> Arg {
        let argument = Arg::new(flag).long(flag).action(ArgAction::Append);
        let argument = argument.value_parser(move |text: &str| self.parse(text));
        match self {
            Text => argument.value_name("VALUE"),
            Number => argument.value_name("N").allow_negative_numbers(true),
            Switch => argument.value_name("BOOL").num_args(0..=1).default_missing_value("true"),
            List => argument.value_name("A,B"),
            Pairs => argument.value_name("KEY=VALUE,..."),
            Thresholds => argument.value_name("SIGNAL<LEVEL,..."),
            Taints => argument.value_name("KEY[=VALUE]:EFFECT,..."),
        }
    }

    fn parse(self, text: &str) -> Result<Value, String> {
        let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
        match self {
            Text => Ok(text.into()),
            Number => text.parse::<i64>().map(Value::from).map_err(|_| "expected a whole number".into()),
            Switch => match text.to_lowercase().as_str() {
                "true" | "t" | "1" => Ok(true.into()),
                "false" | "f" | "0" => Ok(false.into()),
                _ => Err("expected true or false".into()),
            },
            List => Ok(items.collect()),
            Taints => items.map(|item| taint(item).map(|taint| json!(taint))).collect(),
            Pairs | Thresholds => {
                let sign = if self == Pairs { '=' } else { '<' };
                let pairs = items.map(|item| {
                    let (key, value) = item.split_once(sign).ok_or_else(|| format!("{item:?} has no {sign}"))?;
                    Ok((key.trim().to_owned(), Value::from(value.trim())))
                });
                pairs.collect::<Result<Map<_, _>, String>>().map(Value::Object)
            }
        }
    }
}

/// A repeated flag adds to a list or a map, and replaces any other value.
fn combine(mut earlier: Value, later: Value) -> Value {
    match (&mut earlier, later) {
        (Value::Array(items), Value::Array(more)) => items.extend(more),
        (Value::Object(pairs), Value::Object(more)) => pairs.extend(more),
        (_, later) => return later,
    }
    earlier
}

impl clap::Args for Flags {
    fn augment_args(command: Command) -> Command {
        let overrides = OVERRIDES.iter().map(|&(flag, setting, syntax)| {
            syntax.argument(flag).help(setting).help_heading("Overrides of the configuration file's settings")
        });
        let without_effect = WITHOUT_EFFECT.split_whitespace().map(|flag| {
            let argument = Arg::new(flag).long(flag).short((flag == "v").then_some('v')).action(ArgAction::Append);
            argument.num_args(0..=1).allow_negative_numbers(true).hide(true)
        });
        command.args(overrides).args(without_effect).args_override_self(true)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Flags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let overrides = OVERRIDES.iter().filter_map(|&(flag, setting, _)| {
            Some(Override { flag, setting, value: matches.get_many::<Value>(flag)?.cloned().reduce(combine)? })
        });
        let is_given = |flag: &&str| matches.value_source(flag) == Some(ValueSource::CommandLine);
        let without_effect = WITHOUT_EFFECT.split_whitespace().filter(is_given).collect();
        Ok(Self { overrides: overrides.collect(), without_effect })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        let given = Self::from_arg_matches(matches)?;
        self.overrides.extend(given.overrides);
        self.without_effect.extend(given.without_effect);
        Ok(())
    }
}

/// An item of a list on the command line. Scripts pass an empty one for "none".
pub(super) type Item<T> = Option<T>;

pub(super) fn item<T, E: ToString>(text: &str, parse: impl Fn(&str) -> Result<T, E>) -> Result<Item<T>, String> {
    Some(text.trim()).filter(|text| !text.is_empty()).map(parse).transpose().map_err(|error| error.to_string())
}

pub(super) fn label(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    let faults = [names::qualified_name(key), names::label_value(value)];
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
    use crate::config::tests::options;

    #[test]
    fn each_syntax_becomes_its_setting() {
        for (words, expected) in [
            ("--max-pods=1 --max-pods 7", json!({"maxPods": 7})),
            ("--oom-score-adj -5 -v 2 --runonce --node-labels= --node-ip=", json!({"oomScoreAdj": -5})),
            ("--fail-swap-on --register-node False", json!({"failSwapOn": true, "registerNode": false})),
            ("--anonymous-auth=false", json!({"authentication": {"anonymous": {"enabled": false}}})),
            ("--cluster-dns=::1,::2 --cluster-dns=::3", json!({"clusterDNS": ["::1", "::2", "::3"]})),
            ("--kube-reserved=cpu=1,pid=9", json!({"kubeReserved": {"cpu": "1", "pid": "9"}})),
            ("--eviction-hard=nodefs.available<5%", json!({"evictionHard": {"nodefs.available": "5%"}})),
            ("--eviction-hard=", json!({"evictionHard": {}})),
            (
                "--register-with-taints=a:NoExecute",
                json!({"registerWithTaints": [{"key": "a", "effect": "NoExecute"}]}),
            ),
        ] {
            let mut settings = json!({});
            options(words).unwrap().flags.overrides.iter().for_each(|flag| flag.apply(&mut settings));
            assert_eq!(settings, expected, "{words}");
        }
    }

    #[test]
    fn a_malformed_value_is_refused_with_its_flag() {
        for words in [
            "--max-pods=many",
            "--eviction-hard=memory.available=1Gi",
            "--register-with-taints=a=b",
            "--node-labels=a",
            "--cloud-provider=aws",
            "--no-such-flag=1",
        ] {
            let error = options(words).unwrap_err().to_string();
            assert!(error.contains(words.split('=').next().unwrap()), "{error}");
        }
    }
}
