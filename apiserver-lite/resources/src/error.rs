//! One fault in one field, as a `Status` reports it.

use std::fmt::{self, Display};

use itertools::Itertools;
use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    Required,
    Invalid,
    TypeInvalid,
    NotSupported,
    Duplicate,
    NotFound,
    Forbidden,
    TooLong,
    TooMany,
}

impl ErrorKind {
    /// The cause's `reason`, and the words that open its message.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Required => ("FieldValueRequired", "Required value"),
            Self::Invalid => ("FieldValueInvalid", "Invalid value"),
            Self::TypeInvalid => ("FieldValueTypeInvalid", "Invalid value"),
            Self::NotSupported => ("FieldValueNotSupported", "Unsupported value"),
            Self::Duplicate => ("FieldValueDuplicate", "Duplicate value"),
            Self::NotFound => ("FieldValueNotFound", "Not found"),
            Self::Forbidden => ("FieldValueForbidden", "Forbidden"),
            Self::TooLong => ("FieldValueTooLong", "Too long"),
            Self::TooMany => ("FieldValueTooMany", "Too many"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FieldError {
    pub kind: ErrorKind,
    /// As in `spec.containers[0].name`.
    pub field: String,
    /// The value to quote, if any.
    pub value: Option<Value>,
    pub detail: String,
}

impl FieldError {
    pub fn invalid(field: impl Display, value: impl Into<Value>, detail: impl Into<String>) -> Self {
        Self { kind: ErrorKind::Invalid, field: field.to_string(), value: Some(value.into()), detail: detail.into() }
    }

    pub fn required(field: impl Display, detail: impl Into<String>) -> Self {
        Self { kind: ErrorKind::Required, field: field.to_string(), value: None, detail: detail.into() }
    }

    pub fn forbidden(field: impl Display, detail: impl Into<String>) -> Self {
        Self { kind: ErrorKind::Forbidden, field: field.to_string(), value: None, detail: detail.into() }
    }

    /// As in `FieldValueInvalid`.
    pub fn reason(&self) -> &'static str {
        self.kind.names().0
    }

    /// The error without its field.
    pub fn message(&self) -> String {
        let value = self.value.as_ref().map(Value::to_string).unwrap_or_default();
        [self.kind.names().1, &value, &self.detail].iter().filter(|part| !part.is_empty()).join(": ")
    }

    /// All the errors in one line.
    pub fn summary(errors: &[Self]) -> String {
        summarize(errors.iter().map(Self::to_string))
    }
}

/// One reason as it is, several in brackets.
pub(crate) fn summarize(reasons: impl IntoIterator<Item = String>) -> String {
    match reasons.into_iter().unique().collect::<Vec<_>>().as_slice() {
        [only] => only.clone(),
        several => format!("[{}]", several.join(", ")),
    }
}

impl Display for FieldError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.field, self.message())
    }
}

impl std::error::Error for FieldError {}
