use std::io;
use std::path::{Path, PathBuf};

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a volume is not ready, worded for a pod's events and status.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("MountVolume.SetUp failed for volume {volume:?} : {cause}")]
    SetUp { volume: String, cause: Box<Error> },
    #[error("UnmountVolume.TearDown failed for volume {volume:?} : {cause}")]
    TearDown { volume: String, cause: Box<Error> },
    #[error("CSI driver {driver}: {cause}")]
    Driver { driver: String, cause: keelson_plugins::rpc::Failure },
    #[error(transparent)]
    Plugin(#[from] keelson_plugins::Error),
    #[error("failed to prepare subPath for volumeMount {volume:?} of container {container:?}: {cause}")]
    SubPath { volume: String, container: String, cause: Box<Error> },
    #[error("{kind} {name:?} not found")]
    NotFound { kind: &'static str, name: String },
    #[error("{kind} {name:?} has no key {key:?}")]
    NoKey { kind: &'static str, name: String, key: String },
    #[error("cannot fetch {what}: {cause}")]
    Fetch { what: String, cause: String },
    #[error("{0} is not supported")]
    Unsupported(String),
    #[error("{0}")]
    Invalid(String),
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
}

impl Error {
    pub(crate) fn fetch(what: String, cause: &kube::Error) -> Self {
        Self::Fetch { what, cause: keelson_client::describe(cause) }
    }

    pub(crate) fn standalone(what: String) -> Self {
        Self::Fetch { what, cause: "the kubelet runs without an API server".into() }
    }

    pub(crate) fn in_volume(self, volume: &str) -> Self {
        Self::SetUp { volume: volume.into(), cause: Box::new(self) }
    }

    pub(crate) fn in_removal(self, volume: &str) -> Self {
        Self::TearDown { volume: volume.into(), cause: Box::new(self) }
    }
}

/// Names the operation and the path of a failed system call.
pub(crate) trait At<T> {
    fn at(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> At<T> for Result<T, E> {
    fn at(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::Io { action, path: path.into(), cause: cause.into() })
    }
}

/// Runs file work off the runtime's thread.
pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let finished = tokio::task::spawn_blocking(work).await;
    finished.map_err(|error| Error::Invalid(format!("the work on a volume was interrupted: {error}")))?
}
