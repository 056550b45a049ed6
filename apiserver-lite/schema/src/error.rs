//! What goes wrong, in the classes that the API server turns into status codes.

use crate::path::MAX_DEPTH;

/// A body that cannot be read as its kind: 400.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct DecodeError(pub(crate) String);

impl DecodeError {
    pub(crate) fn too_deep() -> Self {
        Self(format!("the object is nested more than {MAX_DEPTH} levels deep"))
    }
}

/// A field that decoding dropped. `fieldValidation` decides between an error, a warning and silence.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Dropped {
    #[error("unknown field {0:?}")]
    Unknown(String),
    #[error("duplicate field {0:?}")]
    Duplicate(String),
}

/// The most findings of one sort that are reported for one object.
pub(crate) const MAX_FINDINGS: usize = 100;

/// Adds a finding, unless there are enough already.
pub(crate) fn note<T>(findings: &mut Vec<T>, finding: impl FnOnce() -> T) {
    if findings.len() < MAX_FINDINGS {
        findings.push(finding());
    }
}

/// One cause of a `Status`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {message}")]
pub struct Violation {
    /// As in `spec.size`.
    pub field: String,
    /// As in `FieldValueInvalid`.
    pub reason: &'static str,
    /// As in `Invalid value: 10: spec.size in body should be less than or equal to 9`.
    pub message: String,
}

/// Why a patch or a server-side apply was refused.
#[derive(Debug, thiserror::Error)]
pub enum PatchError {
    /// 400.
    #[error("{0}")]
    Malformed(String),
    /// 422: well formed, but not for this object.
    #[error("{0}")]
    Inapplicable(String),
    /// 413.
    #[error("The allowed maximum operations in a JSON patch is {limit}, got {count}")]
    TooManyOperations { limit: usize, count: usize },
    /// 415.
    #[error("strategic merge patch is not supported for custom resources")]
    Unsupported,
    /// 409.
    #[error("{message}")]
    Conflict { message: String, causes: Vec<Violation> },
}
