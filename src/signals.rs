//! The ways in which a person or a supervisor asks a command to end.

use tokio::signal::unix::{SignalKind, signal};

/// Resolves at the first of them. It listens from now on, not from its first poll.
pub(crate) fn interruption() -> std::io::Result<impl Future<Output = ()>> {
    let [mut interrupt, mut terminate, mut hangup] =
        [signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?, signal(SignalKind::hangup())?];
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
    })
}
