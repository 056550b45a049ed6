//! Rotates container logs. A folder is looked at only if the kernel has reported a write to it.
//!
//! Run `N` of a container writes `N.log`. Rotation renames it to `N.log.YYYYMMDD-HHMMSS`, so that the names sort by
//! age, and has the runtime open the file anew.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use inotify::{EventMask, Inotify, WatchDescriptor, WatchMask};
use k8s_openapi::api::core::v1::Pod;
use keelson_cri::{labels, v1};

use crate::error::{At, Result, blocking};
use crate::monitor::uid;
use crate::{Monitor, Node};

pub(crate) fn pod_folder(logs: &Path, pod: &Pod) -> PathBuf {
    let [namespace, name] = [&pod.metadata.namespace, &pod.metadata.name].map(|it| it.as_deref().unwrap_or_default());
    logs.join(format!("{namespace}_{name}_{}", uid(pod)))
}

pub(crate) async fn run(monitor: Monitor) {
    let node = monitor.node();
    let mut quiet = QuietFolders::new();
    loop {
        tokio::time::sleep(node.settings().container_log_monitor_interval.0).await;
        let (pods, scanned) = (monitor.pods.admitted(), node.clone());
        let Ok((kept, due)) = blocking(move || Ok(scan(quiet, &scanned, &pods))).await else { return };
        quiet = kept;
        for log in due {
            if let Err(error) = Box::pin(rotate(node, &log)).await {
                tracing::warn!(folder = %log.folder.display(), %error, "cannot rotate a container's log");
                quiet.armed.retain(|_, folder| *folder != log.folder);
            }
        }
    }
}

/// The folders that have had no write since they were last looked at. Each has a watch that fires only once, so a
/// chatty container costs no more than a quiet one. Without inotify, no folder is ever quiet.
struct QuietFolders {
    inotify: Option<Inotify>,
    armed: HashMap<WatchDescriptor, PathBuf>,
}

impl QuietFolders {
    fn new() -> Self {
        Self { inotify: Inotify::init().ok(), armed: HashMap::new() }
    }

    fn forget_written(&mut self) {
        let mut buffer = [0; 4096];
        while let Some(Ok(events)) = self.inotify.as_mut().map(|inotify| inotify.read_events(&mut buffer)) {
            for event in events {
                if event.mask.contains(EventMask::Q_OVERFLOW) {
                    self.armed.clear();
                }
                self.armed.remove(&event.wd);
            }
        }
    }

    fn arm(&mut self, folder: &Path) {
        let mask = WatchMask::MODIFY | WatchMask::DELETE | WatchMask::ONESHOT;
        if let Some(Ok(watch)) = self.inotify.as_ref().map(|inotify| inotify.watches().add(folder, mask)) {
            self.armed.insert(watch, folder.into());
        }
    }
}

/// A log that needs the runtime to reopen it.
struct Due {
    pod_uid: String,
    container: String,
    folder: PathBuf,
    plan: Plan,
}

fn scan(mut quiet: QuietFolders, node: &Node, pods: &[Arc<Pod>]) -> (QuietFolders, Vec<Due>) {
    let settings = &node.settings();
    let max_bytes = settings.log_max_bytes().unwrap_or(u64::MAX);
    quiet.forget_written();
    let armed: HashSet<_> = quiet.armed.values().map(|folder| folder.as_os_str()).collect();
    let written: Vec<_> = (pods.iter())
        .flat_map(|pod| {
            container_names(pod).map(move |name| (pod, name, pod_folder(&settings.pod_logs_dir, pod).join(name)))
        })
        .filter(|(.., folder)| !armed.contains(folder.as_os_str()))
        .collect();
    let mut due = Vec::new();
    for (pod, name, folder) in written {
        quiet.arm(&folder);
        let entries = fs::read_dir(&folder).into_iter().flatten().flatten();
        let files =
            entries.filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.metadata().ok()?.len())));
        let stamp = jiff::Timestamp::now().strftime("%Y%m%d-%H%M%S").to_string();
        let Some(plan) = Plan::new(files.collect(), max_bytes, settings.container_log_max_files, &stamp) else {
            continue;
        };
        for name in &plan.abandoned {
            drop(fs::remove_file(folder.join(name)));
        }
        if plan.reopen {
            due.push(Due { pod_uid: uid(pod).into(), container: name.into(), folder, plan });
        }
    }
    (quiet, due)
}

fn container_names(pod: &Pod) -> impl Iterator<Item = &str> {
    pod.spec.iter().flat_map(|spec| {
        let regular = spec.containers.iter().chain(spec.init_containers.iter().flatten()).map(|it| it.name.as_str());
        regular.chain(spec.ephemeral_containers.iter().flatten().map(|it| it.name.as_str()))
    })
}

/// What to do in one container's folder.
#[derive(Debug, Default, PartialEq)]
struct Plan {
    /// The latest run.
    attempt: u32,
    /// The new name of its log, if that is full.
    rotated: Option<String>,
    /// Also set if the log is missing, as after a crash in the middle of a rotation.
    reopen: bool,
    /// The oldest files, which the rotation pushes out.
    surplus: Vec<String>,
    /// Rotated files of runs whose own log has been removed.
    abandoned: Vec<String>,
}

impl Plan {
    fn new(mut files: Vec<(String, u64)>, max_bytes: u64, max_files: usize, stamp: &str) -> Option<Self> {
        files.sort();
        let attempt_of = |name: &str| name.split_once(".log")?.0.parse::<u32>().ok();
        let size_of = |attempt| files.iter().find(|(name, _)| *name == format!("{attempt}.log")).map(|(_, size)| *size);
        let attempt = files.iter().filter_map(|(name, _)| attempt_of(name)).max()?;
        let names = || files.iter().map(|(name, _)| name).filter(|name| name.contains(".log."));
        let is_abandoned = |name: &&String| attempt_of(name).is_some_and(|it| it < attempt && size_of(it).is_none());
        let abandoned = names().filter(is_abandoned).cloned().collect();
        let mut plan = Self { attempt, reopen: size_of(attempt).is_none(), abandoned, ..Self::default() };
        if size_of(attempt).is_some_and(|size| size >= max_bytes) {
            let older: Vec<_> = names().filter(|name| attempt_of(name) == Some(attempt)).cloned().collect();
            // The new name must sort last even if the clock was set back.
            let after_last = older.last().map(|last| format!("{last}0")).unwrap_or_default();
            plan.rotated = Some(format!("{attempt}.log.{stamp}").max(after_last));
            plan.surplus = older.iter().take((older.len() + 2).saturating_sub(max_files)).cloned().collect();
            plan.reopen = true;
        }
        Some(plan)
    }
}

async fn rotate(node: &Node, Due { pod_uid, container, folder, plan }: &Due) -> Result<()> {
    let wanted = [(labels::POD_UID, pod_uid), (labels::CONTAINER_NAME, container)];
    let filter = v1::ContainerFilter {
        state: Some(v1::ContainerStateValue { state: v1::ContainerState::ContainerRunning.into() }),
        label_selector: wanted.map(|(key, value)| (key.to_owned(), value.clone())).into(),
        ..Default::default()
    };
    let running = node.0.runtime.list_containers(filter).await?;
    let is_writer = |it: &&v1::Container| it.metadata.as_ref().is_some_and(|metadata| metadata.attempt == plan.attempt);
    let Some(writer) = running.iter().find(is_writer) else { return Ok(()) };

    let log = folder.join(format!("{}.log", plan.attempt));
    let rotated = plan.rotated.as_ref().map(|name| folder.join(name));
    if let Some(rotated) = &rotated {
        tokio::fs::rename(&log, rotated).await.at("rename", &log)?;
    }
    if let Err(error) = node.0.runtime.reopen_container_log(&writer.id).await {
        // Unless the runtime did open a new file after all, the old one is still the log.
        if let Some(rotated) = rotated
            && tokio::fs::hard_link(&rotated, &log).await.is_ok()
        {
            tokio::fs::remove_file(&rotated).await.at("remove", &rotated)?;
        }
        return Err(error.into());
    }
    for surplus in plan.surplus.iter().map(|name| folder.join(name)) {
        tokio::fs::remove_file(&surplus).await.at("remove", &surplus)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(files: &[(&str, u64)]) -> Plan {
        Plan::new(files.iter().map(|&(name, size)| (name.into(), size)).collect(), 100, 3, "5").unwrap()
    }

    #[test]
    fn a_full_log_of_the_latest_run_is_rotated_and_the_oldest_file_goes() {
        assert_eq!(plan(&[("9.log", 500), ("10.log", 99)]), Plan { attempt: 10, ..Plan::default() });
        let full = plan(&[("0.log", 100), ("0.log.2", 100), ("0.log.1", 100)]);
        assert_eq!((full.rotated.as_deref(), full.surplus), (Some("0.log.5"), vec!["0.log.1".to_owned()]));
    }

    #[test]
    fn names_keep_their_order_when_the_clock_is_set_back() {
        assert!(plan(&[("0.log", 100), ("0.log.7", 100)]).rotated.unwrap().as_str() > "0.log.7");
    }

    #[test]
    fn an_interrupted_rotation_is_finished_and_files_of_removed_runs_go() {
        let expected = Plan { attempt: 1, reopen: true, abandoned: vec!["0.log.1".into()], ..Plan::default() };
        assert_eq!(plan(&[("0.log.1", 100), ("1.log.2", 100)]), expected);
    }

    #[test]
    fn a_folder_is_quiet_until_it_is_written_to() {
        let (folder, mut quiet) = (tempfile::tempdir().unwrap(), QuietFolders::new());
        quiet.arm(folder.path());
        quiet.forget_written();
        assert_eq!(quiet.armed.len(), 1);

        fs::write(folder.path().join("0.log"), "line").unwrap();
        quiet.forget_written();
        assert!(quiet.armed.is_empty());
    }
}
