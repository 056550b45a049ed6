//! The queue between requests and a place where events go: the log, or the webhook.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use bytes::Bytes;
use tokio::{
    sync::{mpsc, oneshot},
    time::timeout,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Mode {
    /// They do not, and events are dropped when too many are waiting
    Batch,
    /// They do
    Blocking,
    /// They do, and one whose arrival cannot be recorded is refused
    BlockingStrict,
}

/// An event's line, and who wants to know whether it was recorded. An empty line only asks to be told when the lines
/// before it are done with.
pub(super) type Entry = (Bytes, Option<oneshot::Sender<bool>>);

pub(super) struct Sink {
    pub(super) name: &'static str,
    mode: Mode,
    /// How long a request waits for it.
    patience: Duration,
    entries: mpsc::Sender<Entry>,
    /// So that a run of lost events is reported once.
    is_full: AtomicBool,
}

impl Sink {
    pub(super) fn new(
        name: &'static str,
        mode: Mode,
        backlog: usize,
        patience: Duration,
    ) -> (Self, mpsc::Receiver<Entry>) {
        let (entries, queue) = mpsc::channel(backlog);
        (Self { name, mode, patience, entries, is_full: AtomicBool::new(false) }, queue)
    }

    /// False if the line is lost, and the mode says that this is a reason to refuse the request.
    pub(super) async fn write(&self, line: Bytes) -> bool {
        if self.mode == Mode::Batch {
            self.offer(line);
            return true;
        }
        timeout(self.patience, self.record(line)).await == Ok(true) || self.mode == Mode::Blocking
    }

    /// Waits for the lines that are queued, but no longer than `time`.
    pub(super) async fn flush(&self, time: Duration) {
        if timeout(time, self.record(Bytes::new())).await.is_err() {
            tracing::error!("the audit {} did not take its last events within {time:?}, and they are lost", self.name);
        }
    }

    async fn record(&self, line: Bytes) -> bool {
        let (reply, recorded) = oneshot::channel();
        self.entries.send((line, Some(reply))).await.is_ok() && recorded.await == Ok(true)
    }

    /// Does not wait.
    pub(super) fn offer(&self, line: Bytes) {
        let is_full = self.entries.try_send((line, None)).is_err();
        if !self.is_full.swap(is_full, Ordering::Relaxed) && is_full {
            tracing::warn!("the audit {} is behind, and events are being lost", self.name);
        }
    }
}
