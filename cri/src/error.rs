use std::time::Duration;

use tonic::{Code, Status};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call to the runtime failed.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    #[error("the container runtime endpoint {0:?} is not of the form unix:///path/to/socket")]
    Endpoint(String),
    #[error("{call}: the container runtime gave no answer in {deadline:?}")]
    Deadline { call: &'static str, deadline: Duration },
    #[error("{call}: {message}")]
    Call { call: &'static str, code: Code, message: String },
}

impl Error {
    pub(crate) fn from_status(call: &'static str, status: &Status) -> Self {
        // Only a status that tonic made up for a broken connection has a source; its innermost one names the cause.
        let causes = std::iter::successors(std::error::Error::source(status), |error| error.source());
        match causes.last() {
            Some(cause) => {
                let message = format!("cannot reach the container runtime: {cause}");
                Self::Call { call, code: Code::Unavailable, message }
            }
            None => Self::Call { call, code: status.code(), message: status.message().to_owned() },
        }
    }

    /// The runtime does not know the sandbox, container or image.
    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Call { code: Code::NotFound, .. })
    }

    /// The runtime is down or restarting.
    pub fn is_unavailable(&self) -> bool {
        matches!(self, Self::Call { code: Code::Unavailable, .. })
    }

    /// The runtime does not have this call.
    pub fn is_unimplemented(&self) -> bool {
        matches!(self, Self::Call { code: Code::Unimplemented, .. })
    }

    /// The call ran out of time, here or in the runtime.
    pub fn is_timeout(&self) -> bool {
        matches!(self, Self::Deadline { .. } | Self::Call { code: Code::DeadlineExceeded, .. })
    }

    /// The runtime's own words without the name of the call, for a pod's status.
    pub fn message(&self) -> String {
        match self {
            Self::Call { message, .. } => message.clone(),
            other => other.to_string(),
        }
    }
}
