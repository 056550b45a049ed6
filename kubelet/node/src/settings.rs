//! The fields of `KubeletConfiguration` that concern the machine.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity as Text;
use keelson_conventions::{Quantity, Resources};
use serde::{Deserialize, Serialize};

use crate::GoDuration;
use crate::error::{Error, Result};

/// Who makes cgroups. It must be the runtime's choice too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum CgroupDriver {
    #[default]
    Cgroupfs,
    Systemd,
}

/// Each field has upstream's name, meaning and default.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Settings {
    pub max_pods: u32,
    pub fail_swap_on: bool,
    pub cgroup_driver: CgroupDriver,
    pub cgroup_root: String,
    pub kube_reserved: BTreeMap<String, Text>,
    pub system_reserved: BTreeMap<String, Text>,
    pub enforce_node_allocatable: Vec<String>,
    pub pod_pids_limit: i64,
    #[serde(rename = "cpuCFSQuota")]
    pub cpu_cfs_quota: bool,
    #[serde(rename = "cpuCFSQuotaPeriod")]
    pub cpu_cfs_quota_period: GoDuration,
    #[serde(rename = "singleProcessOOMKill")]
    pub single_process_oom_kill: bool,
    /// Not a field of the file: whether `cpuManagerPolicy` is `static`.
    #[serde(skip)]
    pub pins_cpus: bool,
    pub eviction_hard: Option<BTreeMap<String, Text>>,
    pub eviction_soft: BTreeMap<String, Text>,
    pub eviction_soft_grace_period: BTreeMap<String, GoDuration>,
    pub eviction_minimum_reclaim: BTreeMap<String, Text>,
    pub eviction_pressure_transition_period: GoDuration,
    pub eviction_max_pod_grace_period: i64,
    pub merge_default_eviction_settings: bool,
    #[serde(rename = "imageGCHighThresholdPercent")]
    pub image_gc_high_threshold_percent: u8,
    #[serde(rename = "imageGCLowThresholdPercent")]
    pub image_gc_low_threshold_percent: u8,
    #[serde(rename = "imageMinimumGCAge")]
    pub image_minimum_gc_age: GoDuration,
    #[serde(rename = "imageMaximumGCAge")]
    pub image_maximum_gc_age: GoDuration,
    pub pod_logs_dir: PathBuf,
    pub container_log_max_size: Text,
    pub container_log_max_files: usize,
    pub container_log_monitor_interval: GoDuration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            max_pods: 110,
            fail_swap_on: true,
            cgroup_driver: CgroupDriver::default(),
            cgroup_root: String::new(),
            kube_reserved: BTreeMap::new(),
            system_reserved: BTreeMap::new(),
            enforce_node_allocatable: vec!["pods".into()],
            pod_pids_limit: -1,
            cpu_cfs_quota: true,
            cpu_cfs_quota_period: GoDuration(Duration::from_millis(100)),
            single_process_oom_kill: false,
            pins_cpus: false,
            eviction_hard: None,
            eviction_soft: BTreeMap::new(),
            eviction_soft_grace_period: BTreeMap::new(),
            eviction_minimum_reclaim: BTreeMap::new(),
            eviction_pressure_transition_period: GoDuration::from_secs(300),
            eviction_max_pod_grace_period: 0,
            merge_default_eviction_settings: false,
            image_gc_high_threshold_percent: 85,
            image_gc_low_threshold_percent: 80,
            image_minimum_gc_age: GoDuration::from_secs(120),
            image_maximum_gc_age: GoDuration::default(),
            pod_logs_dir: "/var/log/pods".into(),
            container_log_max_size: Text("10Mi".into()),
            container_log_max_files: 5,
            container_log_monitor_interval: GoDuration::from_secs(10),
        }
    }
}

impl Settings {
    /// In these fields a zero stands for the default, and kubeadm writes them out that way.
    pub(crate) fn with_zeros_defaulted(mut self) -> Self {
        fn fill<T: Default + PartialEq>(field: &mut T, default: T) {
            if *field == T::default() {
                *field = default;
            }
        }
        let default = Self::default();
        fill(&mut self.max_pods, default.max_pods);
        fill(&mut self.eviction_pressure_transition_period, default.eviction_pressure_transition_period);
        fill(&mut self.image_minimum_gc_age, default.image_minimum_gc_age);
        fill(&mut self.pod_logs_dir, default.pod_logs_dir);
        fill(&mut self.container_log_max_size, default.container_log_max_size);
        self
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let require =
            |holds: bool, field, problem: &str| if holds { Ok(()) } else { Err(Error::setting(field, problem)) };
        let (high, low) = (self.image_gc_high_threshold_percent, self.image_gc_low_threshold_percent);
        require(high <= 100, "imageGCHighThresholdPercent", "it must be at most 100")?;
        require(low <= high, "imageGCLowThresholdPercent", "it must not be above the high threshold")?;
        let period = Duration::from_millis(1)..=Duration::from_secs(1);
        require(period.contains(&self.cpu_cfs_quota_period.0), "cpuCFSQuotaPeriod", "it must be from 1ms to 1s")?;
        require(self.container_log_max_files >= 2, "containerLogMaxFiles", "it must be at least 2")?;
        let interval = self.container_log_monitor_interval.0;
        require(interval >= Duration::from_secs(1), "containerLogMonitorInterval", "it must be at least 1s")?;
        require(self.pod_logs_dir.is_absolute(), "podLogsDir", "it must be an absolute path")?;
        let only_pods = self.enforce_node_allocatable.iter().all(|it| it == "pods" || it == "none");
        require(only_pods, "enforceNodeAllocatable", "only \"pods\" and \"none\" are supported")?;
        self.log_max_bytes().map(drop)
    }

    pub(crate) fn enforces_allocatable(&self) -> bool {
        self.enforce_node_allocatable.iter().any(|it| it == "pods")
    }

    pub(crate) fn log_max_bytes(&self) -> Result<u64> {
        Ok(amount("containerLogMaxSize", &self.container_log_max_size.0)?.value().unsigned_abs())
    }

    /// What is kept from pods, for the system and for Kubernetes together.
    pub(crate) fn reserved(&self) -> Result<Resources> {
        let mut total = Resources::default();
        for (field, list) in [("kubeReserved", &self.kube_reserved), ("systemReserved", &self.system_reserved)] {
            for (name, text) in list {
                if !matches!(name.as_str(), "cpu" | "memory" | "ephemeral-storage" | "pid") {
                    return Err(Error::setting(field, format!("{name:?} cannot be reserved")));
                }
                *total.entry(name.clone()).or_default() += amount(field, &text.0)?;
            }
        }
        Ok(total)
    }
}

pub(crate) fn amount(field: &'static str, text: &str) -> Result<Quantity> {
    let amount = text.parse::<Quantity>().ok().filter(|amount| !amount.is_negative());
    amount.ok_or_else(|| Error::setting(field, format!("{text:?} is not an amount such as \"100Mi\"")))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::from_json;

    #[test]
    fn a_zero_age_as_kubeadm_writes_it_is_the_default() {
        let settings = from_json::<Settings>(json!({"imageMinimumGCAge": "0s"})).with_zeros_defaulted();
        assert_eq!(settings.image_minimum_gc_age, GoDuration::from_secs(120));
    }

    #[test]
    fn a_setting_that_cannot_be_honoured_is_refused_by_name() {
        for (field, value) in [
            ("imageGCLowThresholdPercent", json!(90)),
            ("cpuCFSQuotaPeriod", json!("2s")),
            ("containerLogMaxSize", json!("large")),
            ("enforceNodeAllocatable", json!(["pods", "system-reserved"])),
        ] {
            let error = from_json::<Settings>(json!({field: value})).validate().unwrap_err().to_string();
            assert!(error.contains(field), "{error}");
        }
    }
}
