//! What each resource means: defaults, validation, tables, admission and RBAC rules.
//!
//! Everything here is pure, and works on `serde_json::Value`s that already have their kind's shape. [`builtin`] is the
//! table, with one [`Resource`] for each row; a custom resource is another row. A write passes through
//! [`Resource::default`], [`admission::mutate`], [`Resource::prepare_create`] or [`Resource::prepare_update`], the
//! matching `validate_*`, [`admission::validate`] and [`quota::charge`]. What is particular to a kind is one `Rules`
//! value under `kinds/`.

mod access;
pub mod admission;
pub mod bootstrap_token;
mod catalog;
mod check;
mod custom;
mod error;
mod json;
mod kinds;
mod metadata;
pub mod node_access;
pub mod quota;
pub mod rbac;
mod resource;
mod rules;
mod subresource;
mod table;
#[cfg(test)]
mod tests;

pub use access::{Access, Cluster, Denied, User};
pub use catalog::{builtin, find};
pub use error::{ErrorKind, FieldError};
pub use kinds::usage::measured;
pub use kinds::{api_service, definition, pod, service};
pub use resource::{Resource, Storage};
pub use subresource::Subresource;
pub use table::Column;
