//! One pod, from the moment the node takes it on until nothing of it is left.
//!
//! Start with [`plan`]: it holds the pod's whole life. It reads a [`spec::Spec`] and a [`state::State`] and asks for
//! [`step::Step`]s. [`record`] folds their results back into the state, and [`status`] says what users see. None of
//! those does I/O or reads a clock. [`task`] is the loop around them, [`perform`] carries the steps out, and
//! [`report`] writes the status to the API without ever holding the pod up.

#[cfg(test)]
pub(crate) mod example;
mod handle;
#[cfg(test)]
mod lives;
mod network_policy;
mod perform;
mod plan;
mod recall;
mod record;
mod report;
mod spec;
mod state;
mod status;
mod step;
mod task;
mod tuning;

pub(crate) use handle::{Assignment, Handle, Message};
pub(crate) use recall::container_statuses;
pub(crate) use spec::{Member, Spec, annotation, pod_spec, seconds, uid};
pub(crate) use state::{Image, Problem};
pub(crate) use status::{RESIZE_PENDING, time};
pub(crate) use task::run;
