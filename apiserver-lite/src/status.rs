//! `Status`: how the API says no. Clients match on these reasons, and some on the messages.

use std::fmt::{self, Display};

use http::StatusCode;
use keelson_resources::{Denied, FieldError, Resource};
use keelson_schema::{DecodeError, PatchError, Violation};
use serde_json::{Value, json};

use crate::{
    json::Json,
    store::{Compacted, Revision, WriteError},
};

pub(crate) type Result<T, E = Status> = std::result::Result<T, E>;

#[derive(Clone, Debug)]
pub(crate) struct Status(Box<Failure>);

#[derive(Clone, Debug)]
struct Failure {
    code: StatusCode,
    reason: String,
    message: String,
    /// `details` and `metadata`.
    more: Value,
}

/// A field error, in the form that schema violations already have.
pub(crate) fn violation(error: FieldError) -> Violation {
    Violation { reason: error.reason(), message: error.message(), field: error.field }
}

impl Status {
    pub(crate) fn new(code: StatusCode, reason: &str, message: impl Display) -> Self {
        let (reason, message) = (reason.to_owned(), message.to_string());
        Self(Box::new(Failure { code, reason, message, more: json!({"metadata": {}}) }))
    }

    /// A refusal with the code, reason and details that another server gave for it.
    pub(crate) fn relayed(status: &Value, message: String) -> Self {
        let code = status["code"].as_u64().filter(|code| (400..600).contains(code));
        let code = code.and_then(|code| StatusCode::from_u16(code as u16).ok()).unwrap_or(StatusCode::BAD_REQUEST);
        let mut relayed = Self::new(code, status["reason"].text(), message);
        if status["details"].is_object() {
            relayed.0.more.set(&["details"], status["details"].clone());
        }
        relayed
    }

    pub(crate) fn bad_request(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "BadRequest", message)
    }

    pub(crate) fn unauthorized() -> Self {
        Self::new(StatusCode::UNAUTHORIZED, "Unauthorized", "Unauthorized")
    }

    pub(crate) fn forbidden(resource: &Resource, name: &str, why: impl Display) -> Self {
        let subject = subject(resource.qualified_name(), name);
        Self::new(StatusCode::FORBIDDEN, "Forbidden", format!("{subject} is forbidden: {why}")).about(resource, name)
    }

    /// By an admission policy, which may choose the reason.
    pub(crate) fn refused(resource: &Resource, name: &str, reason: Option<String>, why: &str) -> Self {
        let Self(mut failure) = Self::forbidden(resource, name, why);
        failure.reason = reason.unwrap_or_else(|| "Invalid".into());
        failure.code = match failure.reason.as_str() {
            "Forbidden" => StatusCode::FORBIDDEN,
            "RequestEntityTooLarge" => StatusCode::PAYLOAD_TOO_LARGE,
            _ => StatusCode::UNPROCESSABLE_ENTITY,
        };
        failure.more.set(&["details", "causes"], json!([{"message": why}]));
        Self(failure)
    }

    pub(crate) fn denied(resource: &Resource, name: &str, denied: Denied) -> Self {
        match &denied {
            Denied::Forbidden(_) => Self::forbidden(resource, name, denied),
            Denied::NamespaceNotFound(namespace) => Self::not_found("namespaces", namespace),
            Denied::NamespaceTerminating(_) => {
                Self::forbidden(resource, name, &denied).cause("NamespaceTerminating", &denied, "metadata.namespace")
            }
        }
    }

    /// `resource` is a qualified name, such as `deployments.apps`.
    pub(crate) fn not_found(resource: &str, name: &str) -> Self {
        let (plural, group) = resource.split_once('.').unwrap_or((resource, ""));
        Self::new(StatusCode::NOT_FOUND, "NotFound", format!("{resource} {name:?} not found"))
            .details(group, plural, name)
    }

    pub(crate) fn no_such_path() -> Self {
        Self::new(StatusCode::NOT_FOUND, "NotFound", "the server could not find the requested resource")
    }

    pub(crate) fn method_not_allowed() -> Self {
        let message = "the server does not allow this method on the requested resource";
        Self::new(StatusCode::METHOD_NOT_ALLOWED, "MethodNotAllowed", message)
    }

    pub(crate) fn already_exists(resource: &Resource, name: &str, being_deleted: bool) -> Self {
        let preface = if being_deleted { "object is being deleted: " } else { "" };
        let message = format!("{preface}{} {name:?} already exists", resource.qualified_name());
        Self::new(StatusCode::CONFLICT, "AlreadyExists", message).about(resource, name)
    }

    pub(crate) fn conflict(resource: &Resource, name: &str, why: impl Display) -> Self {
        let message = format!("Operation cannot be fulfilled on {} {name:?}: {why}", resource.qualified_name());
        Self::new(StatusCode::CONFLICT, "Conflict", message).about(resource, name)
    }

    pub(crate) fn expired(revision: Revision, Compacted { oldest }: Compacted) -> Self {
        Self::new(StatusCode::GONE, "Expired", format!("too old resource version: {revision} ({oldest})"))
    }

    pub(crate) fn too_large(message: impl Display) -> Self {
        let message = format!("Request entity too large: {message}");
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "RequestEntityTooLarge", message)
    }

    pub(crate) fn unsupported_media_type(accepted: &str) -> Self {
        let message =
            format!("the body of the request was in an unknown format - accepted media types include: {accepted}");
        Self::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "UnsupportedMediaType", message)
    }

    pub(crate) fn invalid(group: &str, kind: &str, name: &str, causes: Vec<Violation>) -> Self {
        let listed = causes.iter().map(Violation::to_string).collect::<Vec<_>>().join(", ");
        let listed = if causes.len() > 1 { format!("[{listed}]") } else { listed };
        let dot = if group.is_empty() { "" } else { "." };
        let message = format!("{kind}{dot}{group} {name:?} is invalid: {listed}");
        Self::new(StatusCode::UNPROCESSABLE_ENTITY, "Invalid", message).details(group, kind, name).causes(causes)
    }

    pub(crate) fn invalid_fields(resource: &Resource, name: &str, errors: Vec<FieldError>) -> Self {
        Self::invalid(&resource.group, &resource.kind, name, errors.into_iter().map(violation).collect())
    }

    /// For a bad query parameter; `kind` is as in `ListOptions`.
    pub(crate) fn invalid_option(kind: &str, error: FieldError) -> Self {
        Self::invalid("meta.k8s.io", kind, "", vec![violation(error)])
    }

    pub(crate) fn too_many_requests(message: impl Display) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, "TooManyRequests", message)
    }

    pub(crate) fn internal(cause: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "InternalError", format!("Internal error occurred: {cause}"))
    }

    pub(crate) fn unavailable(message: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "ServiceUnavailable", message)
    }

    pub(crate) fn timeout(message: impl Display) -> Self {
        Self::new(StatusCode::GATEWAY_TIMEOUT, "Timeout", format!("Timeout: {message}"))
    }

    pub(crate) fn because(mut self, reason: impl Display) -> Self {
        self.0.message = format!("{}: {reason}", self.0.message);
        self
    }

    fn about(self, resource: &Resource, name: &str) -> Self {
        self.details(&resource.group, &resource.plural, name)
    }

    pub(crate) fn details(mut self, group: &str, kind: &str, name: &str) -> Self {
        for (key, value) in [("group", group), ("kind", kind), ("name", name)] {
            if !value.is_empty() {
                self.0.more.set(&["details", key], value);
            }
        }
        self
    }

    pub(crate) fn cause(self, reason: &'static str, message: impl Display, field: &str) -> Self {
        self.causes(vec![Violation { reason, message: message.to_string(), field: field.to_owned() }])
    }

    fn causes(mut self, causes: Vec<Violation>) -> Self {
        let encode =
            |Violation { reason, message, field }| json!({"reason": reason, "message": message, "field": field});
        self.0.more.set(&["details", "causes"], causes.into_iter().map(encode).collect::<Value>());
        self
    }

    pub(crate) fn retry_after(mut self, seconds: u64) -> Self {
        self.0.more.set(&["details", "retryAfterSeconds"], seconds);
        self
    }

    /// Offers a way on from an expired page of a list.
    pub(crate) fn continue_at(mut self, token: String) -> Self {
        self.0.more.set(&["metadata", "continue"], token);
        self
    }

    pub(crate) fn code(&self) -> StatusCode {
        self.0.code
    }

    pub(crate) fn retry_seconds(&self) -> Option<u64> {
        self.0.more["details"]["retryAfterSeconds"].as_u64()
    }

    pub(crate) fn into_value(self) -> Value {
        let Failure { code, reason, message, more: mut status } = *self.0;
        let fields = [("kind", "Status"), ("apiVersion", "v1"), ("status", "Failure"), ("reason", &reason)];
        for (key, value) in fields {
            status.set(&[key], value);
        }
        status.set(&["message"], message);
        status.set(&["code"], code.as_u16());
        status
    }
}

/// The `Status` that reports success, for requests that have no object to return.
pub(crate) fn success() -> Value {
    json!({"kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Success"})
}

/// `pods "web"`, or `pods` where there is no name.
pub(crate) fn subject(resource: &str, name: &str) -> String {
    if name.is_empty() { resource.to_owned() } else { format!("{resource} {name:?}") }
}

impl Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl std::error::Error for Status {}

impl From<DecodeError> for Status {
    fn from(error: DecodeError) -> Self {
        Self::bad_request(error)
    }
}

impl From<PatchError> for Status {
    fn from(error: PatchError) -> Self {
        match error {
            PatchError::Malformed(_) => Self::bad_request(error),
            PatchError::Inapplicable(_) => Self::new(StatusCode::UNPROCESSABLE_ENTITY, "Invalid", error),
            PatchError::TooManyOperations { .. } => Self::too_large(error),
            PatchError::Unsupported => Self::unsupported_media_type(
                "application/json-patch+json, application/merge-patch+json, application/apply-patch+yaml",
            ),
            PatchError::Conflict { message, causes } => {
                Self::new(StatusCode::CONFLICT, "Conflict", message).causes(causes)
            }
        }
    }
}

/// Turns a lost race into `None`, which callers answer by trying again.
pub(crate) fn unless_raced<T>(outcome: Result<T, WriteError>) -> Result<Option<T>> {
    match outcome {
        Ok(written) => Ok(Some(written)),
        Err(WriteError::Conflict) => Ok(None),
        Err(WriteError::Storage(cause)) => Err(Status::internal(cause)),
    }
}
