//! The thread that writes the audit log, so that a slow disk holds up no worker.

use std::{
    io::{self, Write},
    path::Path,
    thread,
    time::Duration,
};

use anyhow::Context;
use tokio::sync::mpsc;

use super::{
    Options,
    rotation::{Limits, Rotating},
    sink::{Entry, Sink},
};

type Append = Box<dyn FnMut(&[u8]) -> io::Result<()> + Send>;

/// Lines that wait for the disk.
const BACKLOG: usize = 10_000;

pub(super) fn open(path: &Path, options: &Options) -> anyhow::Result<Sink> {
    let limits = Limits {
        bytes: Some(options.audit_log_maxsize).filter(|size| *size > 0).unwrap_or(100).saturating_mul(1 << 20),
        files: Some(options.audit_log_maxbackup).filter(|count| *count > 0),
        age: Some(options.audit_log_maxage).filter(|days| *days > 0).map(|days| Duration::from_hours(24) * days),
        compress: options.audit_log_compress,
    };
    let append: Append = if path == "-" {
        Box::new(|line| io::stdout().write_all(line))
    } else {
        let mut file =
            Rotating::open(path, limits).with_context(|| format!("cannot open the audit log {}", path.display()))?;
        Box::new(move |line| file.append(line))
    };
    let (sink, queue) = Sink::new("log", options.audit_log_mode, BACKLOG, Duration::MAX);
    let name = path.display().to_string();
    thread::Builder::new().name("audit".into()).spawn(move || drain(queue, append, &name))?;
    Ok(sink)
}

fn drain(mut queue: mpsc::Receiver<Entry>, mut append: Append, path: &str) {
    let mut was_working = true;
    while let Some((line, reply)) = queue.blocking_recv() {
        if !line.is_empty() {
            let outcome = append(&line);
            match &outcome {
                Err(error) if was_working => {
                    tracing::error!(path, %error, "cannot write the audit log; events are being lost")
                }
                Ok(()) if !was_working => tracing::info!(path, "the audit log is written again"),
                _ => {}
            }
            was_working = outcome.is_ok();
        }
        if let Some(reply) = reply {
            let _ = reply.send(was_working);
        }
    }
}
