use std::io;
use std::path::{Path, PathBuf};

use crate::rpc::Failure;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a plugin or a pod was turned away, worded for a log or a pod's status.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{plugin}: {cause}")]
    Call { plugin: String, cause: Failure },
    #[error("driver name {0} not found in the list of registered CSI drivers")]
    NoDriver(String),
    #[error("the device plugin of {0} is not registered, or has not listed its devices yet")]
    NoPlugin(String),
    #[error("requested number of devices unavailable for {resource}. Requested: {requested}, Available: {available}")]
    NoDevices { resource: String, requested: usize, available: usize },
    #[error("not enough cpus available to satisfy request: requested={requested}, available={available}")]
    NoCpus { requested: usize, available: usize },
    #[error("SMT Alignment Error: requested {requested} cpus not multiple cpus per core = {threads}")]
    SplitsCore { requested: usize, threads: usize },
    #[error("cannot {action}: {cause}")]
    Api { action: &'static str, cause: String },
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("cannot read the machine's boot id: {0}")]
    BootId(procfs::ProcError),
    #[error("{0}")]
    Invalid(String),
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
