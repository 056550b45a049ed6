//! How a component talks to the API.
//!
//! [`connect`] turns a kubeconfig into a client. [`watch`] brings changes in and outlives any outage, and
//! [`follow`] reduces them on the way. A [`WorkQueue`] carries the keys of what changed to whoever acts on them, and a
//! [`Recorder`] tells users what was done. An [`Election`] keeps all but one copy of a component waiting.

mod backoff;
mod connect;
mod events;
mod failover;
mod follow;
mod leader;
mod queue;
mod renewal;
mod trust;
mod watch;

pub use backoff::Backoff;
pub use connect::{ConnectError, connect, read_kubeconfig};
pub use events::Recorder;
pub use failover::FAILOVER_EXTENSION;
pub use follow::{Name, Update, follow};
pub use leader::{Election, LeadershipError};
pub use queue::WorkQueue;
pub use watch::{shrink, watch};

/// An error and its causes on one line. A transport error names its real cause only at the end of the chain.
pub fn describe(error: &kube::Error) -> String {
    if let kube::Error::Api(status) = error {
        return status.message.clone();
    }
    let mut text = error.to_string();
    for cause in std::iter::successors(std::error::Error::source(error), |cause| cause.source()) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

/// The HTTP status of the API server's refusal, or `None` if it did not answer.
pub fn status_code(error: &kube::Error) -> Option<u16> {
    match error {
        kube::Error::Api(status) => Some(status.code),
        _ => None,
    }
}
