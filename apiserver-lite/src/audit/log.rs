//! The thread that writes the audit log, so that a slow disk holds up no worker.

use std::{
    io::{self, Write},
    path::Path,
    thread,
    time::Duration,
};

use anyhow::Context;
use tokio::sync::{mpsc, oneshot};

use super::{
    Options,
    rotation::{Limits, Rotating},
};

/// Lines that wait for the disk.
const BACKLOG: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Mode {
    /// They do not, and events are dropped when 10,000 are waiting
    Batch,
    /// They do
    Blocking,
    /// They do, and one whose arrival cannot be recorded is refused
    BlockingStrict,
}

/// A line, and who wants to know whether it was written.
type Entry = (Vec<u8>, Option<oneshot::Sender<bool>>);

type Append = Box<dyn FnMut(&[u8]) -> io::Result<()> + Send>;

pub(super) struct Log {
    pub(super) mode: Mode,
    entries: mpsc::Sender<Entry>,
}

impl Log {
    pub(super) fn open(path: &Path, options: &Options) -> anyhow::Result<Self> {
        let limits = Limits {
            bytes: Some(options.audit_log_maxsize).filter(|size| *size > 0).unwrap_or(100).saturating_mul(1 << 20),
            files: Some(options.audit_log_maxbackup).filter(|count| *count > 0),
            age: Some(options.audit_log_maxage).filter(|days| *days > 0).map(|days| Duration::from_hours(24) * days),
            compress: options.audit_log_compress,
        };
        let append: Append = if path == "-" {
            Box::new(|line| io::stdout().write_all(line))
        } else {
            let mut file = Rotating::open(path, limits)
                .with_context(|| format!("cannot open the audit log {}", path.display()))?;
            Box::new(move |line| file.append(line))
        };
        let (entries, queue) = mpsc::channel(BACKLOG);
        let name = path.display().to_string();
        thread::Builder::new().name("audit".into()).spawn(move || drain(queue, append, &name))?;
        Ok(Self { mode: options.audit_log_mode, entries })
    }

    /// False if the line is known to be lost.
    pub(super) async fn write(&self, line: Vec<u8>) -> bool {
        if self.mode == Mode::Batch {
            return self.offer(line);
        }
        let (reply, written) = oneshot::channel();
        self.entries.send((line, Some(reply))).await.is_ok() && written.await == Ok(true)
    }

    /// Does not wait.
    pub(super) fn offer(&self, line: Vec<u8>) -> bool {
        self.entries
            .try_send((line, None))
            .inspect_err(|_| tracing::warn!("the audit log is behind, and lost an event"))
            .is_ok()
    }
}

fn drain(mut queue: mpsc::Receiver<Entry>, mut append: Append, path: &str) {
    let mut was_working = true;
    while let Some((line, reply)) = queue.blocking_recv() {
        let outcome = append(&line);
        match &outcome {
            Err(error) if was_working => {
                tracing::error!(path, %error, "cannot write the audit log; events are being lost")
            }
            Ok(()) if !was_working => tracing::info!(path, "the audit log is written again"),
            _ => {}
        }
        was_working = outcome.is_ok();
        if let Some(reply) = reply {
            let _ = reply.send(was_working);
        }
    }
}
