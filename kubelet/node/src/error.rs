use std::fmt::Display;
use std::path::{Path, PathBuf};

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("invalid {field} in the kubelet's configuration: {problem}")]
    Setting { field: &'static str, problem: String },
    #[error("cannot {action} {}: {cause}", path.display())]
    System { action: &'static str, path: PathBuf, cause: String },
    #[error("swap is on: turn it off, or set failSwapOn to false in the kubelet's configuration")]
    SwapIsOn,
    #[error("pod uid {0:?} cannot name a cgroup")]
    Uid(String),
    #[error(transparent)]
    Runtime(#[from] keelson_cri::Error),
    #[error("work on the node was interrupted: {0}")]
    Interrupted(#[from] tokio::task::JoinError),
}

impl Error {
    pub(crate) fn setting(field: &'static str, problem: impl Display) -> Self {
        Self::Setting { field, problem: problem.to_string() }
    }
}

/// Names the operation and the path of a failure.
pub(crate) trait At<T> {
    fn at(self, action: &'static str, path: impl AsRef<Path>) -> Result<T>;
}

impl<T, E: Display> At<T> for Result<T, E> {
    fn at(self, action: &'static str, path: impl AsRef<Path>) -> Result<T> {
        self.map_err(|cause| Error::System { action, path: path.as_ref().into(), cause: cause.to_string() })
    }
}

/// Runs file and cgroup work off the runtime's thread.
pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}
