//! The controllers that keep house for objects of every kind.

mod aggregation;
mod garbage;
mod namespace_defaults;
mod namespace_deletion;
mod quota;

pub(crate) use aggregation::ROLE_AGGREGATION;
pub(crate) use garbage::GARBAGE_COLLECTOR;
pub(crate) use namespace_defaults::{ROOT_CA, ROOT_CA_NAME, SERVICE_ACCOUNTS};
pub(crate) use namespace_deletion::NAMESPACE_DELETION;
pub(crate) use quota::RESOURCE_QUOTAS;
