//! Where a pod's files lie on the node. The log layout is upstream's, which log shippers depend on.

use std::path::{Path, PathBuf};

use crate::pod::Spec;

const STANDARD_POD_LOGS: &str = "/var/log/pods";
const CONTAINER_LOG_LINKS: &str = "/var/log/containers";
const LONGEST_FILE_NAME: usize = 255;

pub(crate) struct Layout {
    pub pod_dir: PathBuf,
    pub log_dir: PathBuf,
    /// `POD_NAMESPACE`, if the node keeps its logs where shippers look for links to them.
    link_prefix: Option<String>,
}

impl Layout {
    pub(crate) fn new(spec: &Spec, pod_dir: PathBuf, pod_logs_dir: &Path) -> Self {
        let standard = pod_logs_dir == Path::new(STANDARD_POD_LOGS);
        // The longest names that the API allows do not fit in a file name together.
        let room = LONGEST_FILE_NAME.saturating_sub(spec.namespace().len() + spec.uid().len() + 2);
        let name: String = spec.name().chars().take(room).collect();
        Self {
            pod_dir,
            log_dir: pod_logs_dir.join(format!("{}_{name}_{}", spec.namespace(), spec.uid())),
            link_prefix: standard.then(|| format!("{}_{}", spec.name(), spec.namespace())),
        }
    }

    pub(crate) fn hosts(&self) -> PathBuf {
        self.pod_dir.join("etc-hosts")
    }

    pub(crate) fn termination_log(&self, container: &str, attempt: u32) -> PathBuf {
        self.pod_dir.join("containers").join(container).join(attempt.to_string())
    }

    pub(crate) fn log(&self, container: &str, attempt: u32) -> PathBuf {
        self.log_dir.join(relative_log(container, attempt))
    }

    pub(crate) fn log_link(&self, container: &str, id: &str) -> Option<PathBuf> {
        let stem = format!("{}_{container}-{id}", self.link_prefix.as_ref()?);
        let stem: String = stem.chars().take(LONGEST_FILE_NAME - ".log".len()).collect();
        Some(Path::new(CONTAINER_LOG_LINKS).join(stem + ".log"))
    }
}

pub(crate) fn relative_log(container: &str, attempt: u32) -> String {
    format!("{container}/{attempt}.log")
}
