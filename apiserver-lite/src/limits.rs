//! The stated limits, past which a request is refused at once.

use std::time::Duration;

/// For a request body, and for an object however many patches built it.
pub(crate) const BODY_BYTES: usize = 3 << 20;
/// For a stored object. Parsers stop at 128 levels, and lists and watch events wrap an object in a few more.
pub(crate) const NESTING: usize = 100;
/// For every request but watches, logs and tunnels.
pub(crate) const REQUEST_TIME: Duration = Duration::from_secs(60);
/// How long a watcher may leave its events unread.
pub(crate) const WATCH_STALL: Duration = Duration::from_secs(10);
/// For a token or authorization webhook to answer, and for an identity provider to give its keys.
pub(crate) const REVIEW_TIME: Duration = Duration::from_secs(10);
/// Requests that wait for one webhook, or for the head of one aggregated server's answer.
pub(crate) const REMOTE_CALLS: usize = 400;
/// For what a webhook or an identity provider answers, beyond four times what it was sent.
pub(crate) const REMOTE_ANSWER_BYTES: usize = 2 * BODY_BYTES;
/// For the last audit events, once the server is told to stop. A machine's supervisor kills it after ten seconds.
pub(crate) const STOP_TIME: Duration = Duration::from_secs(8);
/// For a client's TLS handshake, and for reaching a kubelet or a pod.
pub(crate) const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
