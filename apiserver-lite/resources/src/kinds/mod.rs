//! What is particular to each built-in kind.

pub(crate) mod admission_policy;
pub mod api_service;
pub(crate) mod apps;
pub(crate) mod autoscaler;
pub(crate) mod batch;
pub(crate) mod certificate;
pub(crate) mod config;
pub mod definition;
pub(crate) mod endpoints;
pub(crate) mod event;
pub(crate) mod flow_control;
pub(crate) mod limits;
pub(crate) mod namespace;
pub(crate) mod networking;
pub(crate) mod node;
pub mod pod;
pub(crate) mod review;
pub(crate) mod role;
mod schedule;
pub(crate) mod scheduling;
pub mod service;
pub(crate) mod storage;
pub(crate) mod usage;
pub(crate) mod volume;
pub(crate) mod webhook;
