use crate::Mode;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// This machine cannot run the mode. Trying again does not help.
    #[error("{mode} mode is not available on this node: {reason}")]
    Unavailable { mode: Mode, reason: String },
    /// `step` completes "cannot …", such as "update the map `services`".
    #[error("cannot {step}: {cause}")]
    Failed { step: String, cause: Box<dyn std::error::Error + Send + Sync> },
}

impl Error {
    pub fn unavailable(mode: Mode, reason: impl ToString) -> Self {
        Self::Unavailable { mode, reason: reason.to_string() }
    }

    pub fn failed(step: impl Into<String>, cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Failed { step: step.into(), cause: cause.into() }
    }
}
