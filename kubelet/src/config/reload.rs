//! Follows the configuration's files, and puts each valid change in force. Nothing is restarted for it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use keelson_plugins::StaticPolicy;
use serde_json::Value;

use super::layers::Files;
use super::{Config, Options};
use crate::file_watch::{FileWatch, SETTLE};
use crate::kubelet::Kubelet;
use crate::node;

/// The settings that are read anew each time they are used. Any other keeps its value until the next start.
const LIVE: &str = "
    allowedUnsafeSysctls clusterDNS clusterDomain containerLogMaxFiles containerLogMaxSize containerLogMonitorInterval
    cpuCFSQuota cpuCFSQuotaPeriod crashLoopBackOff enforceNodeAllocatable evictionHard evictionMaxPodGracePeriod
    evictionMinimumReclaim evictionPressureTransitionPeriod evictionSoft evictionSoftGracePeriod failSwapOn
    fileCheckFrequency imageGCHighThresholdPercent imageGCLowThresholdPercent imageMaximumGCAge imageMinimumGCAge
    kubeReserved maxParallelImagePulls maxPods mergeDefaultEvictionSettings nodeLeaseDurationSeconds nodeStatusMaxImages
    nodeStatusReportFrequency nodeStatusUpdateFrequency podPidsLimit resolvConf seccompDefault serializeImagePulls
    shutdownGracePeriod shutdownGracePeriodByPodPriority shutdownGracePeriodCriticalPods singleProcessOOMKill
    staticPodPath systemReserved";

/// The files, or why they cannot be read.
type Reading = Result<Files, String>;

/// `loaded` is what the kubelet was started from.
pub(crate) async fn follow(kubelet: Arc<Kubelet>, options: Arc<Options>, loaded: Files) {
    if options.config.is_none() && options.config_dir.is_none() {
        return;
    }
    let mut last = Ok(loaded);
    loop {
        last = next_reading(&options, &last, kubelet.config().file_check_frequency.0).await;
        announce(&kubelet, Box::pin(apply(&kubelet, &options, &last)).await);
    }
}

/// Waits until the files differ from `last`. What the kernel does not report is noticed within `period`.
async fn next_reading(options: &Arc<Options>, last: &Reading, period: Duration) -> Reading {
    loop {
        // A file is watched for the sake of a link's target, and its folder for an editor that replaces it.
        let files = options.config.iter().chain(last.iter().flat_map(Files::all).map(|file| &file.path));
        let folders = options.config_dir.iter().chain(last.iter().flat_map(|files| &files.folders));
        let paths = files.flat_map(|file| [file.as_path(), folder_of(file)]).chain(folders.map(PathBuf::as_path));
        let watch = FileWatch::new(paths);
        let reading = read(options).await;
        if reading == *last {
            watch.changed(period).await;
            continue;
        }
        // A file that is still being written may be valid, and say something else than it is going to.
        tokio::time::sleep(SETTLE).await;
        if read(options).await == reading {
            return reading;
        }
    }
}

fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

async fn read(options: &Arc<Options>) -> Reading {
    let options = options.clone();
    let files = tokio::task::spawn_blocking(move || Files::read(&options)).await;
    files.map_err(|error| error.to_string())?.map_err(|error| format!("{error:#}"))
}

/// The names of the settings that differ from those in force.
#[derive(Debug, Default, PartialEq)]
struct Changes {
    applied: Vec<String>,
    for_next_start: Vec<String>,
}

async fn apply(kubelet: &Kubelet, options: &Options, reading: &Reading) -> anyhow::Result<Changes> {
    let files = reading.as_ref().map_err(|why| anyhow::Error::msg(why.clone()))?;
    // That is what a full disk leaves of a file, and it would put every setting back to its default.
    if let Some(main) = &files.main {
        ensure!(!main.bytes.trim_ascii().is_empty(), "{} is empty", main.path.display());
    }
    let wanted = Config::of(files, options)?;
    // It would wait for the next start, and then keep the kubelet from starting.
    wanted.cpu_policy()?.map_or(Ok(()), StaticPolicy::check).with_context(|| files.complaint())?;
    let (config, changes) = with_live_settings(&kubelet.config(), &wanted)?;
    if !changes.applied.is_empty() {
        kubelet.reconfigure(config).await.with_context(|| files.complaint())?;
    }
    Ok(changes)
}

fn with_live_settings(present: &Config, wanted: &Config) -> serde_json::Result<(Config, Changes)> {
    // The node must not offer more whole CPUs than it can assign, or fewer.
    let held: &[&str] =
        if present.would_move_reserved_cpus(wanted) { &["kubeReserved", "systemReserved"] } else { &[] };
    let (mut settings, wanted) = (serde_json::to_value(present)?, serde_json::to_value(wanted)?);
    let mut changes = Changes::default();
    for (name, value) in wanted.as_object().into_iter().flatten() {
        if settings.get(name).unwrap_or(&Value::Null) == value {
            continue;
        }
        if LIVE.split_whitespace().any(|live| live == name) && !held.contains(&name.as_str()) {
            settings[name] = value.clone();
            changes.applied.push(name.clone());
        } else {
            changes.for_next_start.push(name.clone());
        }
    }
    Ok((serde_json::from_value(settings)?, changes))
}

fn announce(kubelet: &Kubelet, outcome: anyhow::Result<Changes>) {
    let subject = node::reference(&kubelet.node_name);
    let warn = |reason, message: String| {
        tracing::warn!("{message}");
        kubelet.recorder.iter().for_each(|recorder| recorder.warning(&subject, reason, &message));
    };
    let Changes { applied, for_next_start } = match outcome {
        Ok(changes) => changes,
        Err(error) => return warn("InvalidKubeletConfig", format!("Keeping the last good configuration: {error:#}")),
    };
    if !applied.is_empty() {
        let message = format!("Reloaded the configuration: {}", applied.join(", "));
        tracing::info!("{message}");
        kubelet.recorder.iter().for_each(|recorder| recorder.normal(&subject, "KubeletConfigChanged", &message));
    }
    if !for_next_start.is_empty() {
        let message = format!("These settings change when the kubelet next starts: {}", for_next_start.join(", "));
        warn("KubeletRestartRequired", message);
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::pin::pin;

    use tokio::time::timeout;

    use super::*;
    use crate::config::tests::{load, options};

    #[tokio::test]
    async fn a_drop_in_is_noticed_in_a_subfolder_that_was_empty() {
        let folder = tempfile::tempdir().unwrap();
        let options = Arc::new(options(&format!("--config-dir={}", folder.path().display())).unwrap());
        let (mut last, minute) = (read(&options).await, Duration::from_secs(60));
        for name in ["a", "a/b", "a/b/c.conf"] {
            last = {
                let mut next = pin!(next_reading(&options, &last, minute * 60));
                // A paused clock moves only when all else is done, so from here on only the watch can see a change.
                tokio::time::pause();
                timeout(minute, &mut next).await.unwrap_err();
                tokio::time::resume();
                let path = folder.path().join(name);
                let made = if name.ends_with(".conf") { fs::write(path, "maxPods: 7") } else { fs::create_dir(path) };
                made.unwrap();
                timeout(minute, next).await.unwrap()
            };
        }
        assert_eq!(Config::of(&last.unwrap(), &options).unwrap().node.max_pods, 7);
    }

    #[test]
    fn live_settings_change_and_the_others_wait_for_the_next_start() {
        let [present, wanted] =
            ["port: 1\nclusterDomain: a", "port: 2\nmaxPods: 7"].map(|text| load(&[text], "").unwrap().value);
        let (config, mut changes) = with_live_settings(&present, &wanted).unwrap();
        changes.applied.sort();
        assert_eq!((config.server.port, config.node.max_pods, config.cluster_domain.as_str()), (1, 7, ""));
        assert_eq!(changes.applied, ["clusterDomain", "maxPods"]);
        assert_eq!(changes.for_next_start, ["port"]);
        assert_eq!(with_live_settings(&present, &present).unwrap().1, Changes::default());
    }

    #[test]
    fn a_reservation_waits_if_it_would_change_which_cpus_are_exclusive() {
        for (policy, cpu, is_applied) in [
            ("cpuManagerPolicy: static", "1500m", false),
            ("cpuManagerPolicy: static", "900m", true),
            ("cpuManagerPolicy: static\nreservedSystemCPUs: '0'", "1500m", true),
            ("cpuManagerPolicy: none", "1500m", true),
        ] {
            let [present, wanted] =
                ["500m", cpu].map(|cpu| load(&[policy, &format!("kubeReserved: {{cpu: {cpu}}}")], "").unwrap().value);
            let Changes { applied, for_next_start } = with_live_settings(&present, &wanted).unwrap().1;
            assert_eq!(if is_applied { applied } else { for_next_start }, ["kubeReserved"], "{policy} {cpu}");
        }
    }

    #[test]
    fn every_live_setting_exists() {
        let settings = serde_json::json!(Config::default());
        assert_eq!(LIVE.split_whitespace().find(|name| settings.get(name).is_none()), None);
    }
}
