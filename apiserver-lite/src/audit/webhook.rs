//! Posting events to a webhook, as `EventList`s, in order and one call at a time.

use std::{convert::Infallible, future, num::NonZeroUsize, path::PathBuf, time::Duration};

use bytes::Bytes;
use tokio::{
    sync::{Mutex, mpsc, watch},
    time::{Instant, timeout, timeout_at},
};

use super::sink::{Entry, Mode, Sink};
use crate::{limits, options::duration, remote::Remote, store::Store};

/// How often a batch that nobody waits for is sent again.
const RETRIES: u32 = 4;

#[derive(clap::Args, Debug)]
#[group(id = "audit-webhook")]
pub(super) struct Options {
    /// Kubeconfig of a webhook that is sent the audit events
    #[arg(long)]
    audit_webhook_config_file: Option<PathBuf>,
    /// Whether requests wait for the audit webhook
    #[arg(long, default_value = "batch")]
    audit_webhook_mode: Mode,
    /// Most events that wait for it
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(1..))]
    audit_webhook_batch_buffer_size: u32,
    /// Most events in one call
    #[arg(long, default_value = "400")]
    audit_webhook_batch_max_size: NonZeroUsize,
    /// How long an event waits for others to share its call
    #[arg(long, default_value = "1s", value_parser = duration)]
    audit_webhook_batch_max_wait: Duration,
    /// The first pause before a batch is sent again
    #[arg(long, default_value = "10s", value_parser = duration)]
    audit_webhook_initial_backoff: Duration,
    /// Version of the events
    #[arg(long = "audit-webhook-version", default_value = "audit.k8s.io/v1", value_parser = ["audit.k8s.io/v1"], value_name = "VERSION")]
    _webhook_version: String,
}

pub(super) struct Webhook {
    remote: Remote,
    queue: Mutex<mpsc::Receiver<Entry>>,
    batch_size: usize,
    batch_wait: Duration,
    retries: u32,
    backoff: Duration,
    is_hurried: watch::Sender<bool>,
}

impl Webhook {
    pub(super) fn new(options: &Options) -> anyhow::Result<Option<(Sink, Self)>> {
        let Some(file) = &options.audit_webhook_config_file else { return Ok(None) };
        let (mode, backlog) = (options.audit_webhook_mode, options.audit_webhook_batch_buffer_size as usize);
        let (sink, queue) = Sink::new("webhook", mode, backlog, limits::REVIEW_TIME);
        let (batch_wait, retries) =
            if mode == Mode::Batch { (options.audit_webhook_batch_max_wait, RETRIES) } else { (Duration::ZERO, 0) };
        let webhook = Self {
            remote: Remote::from_kubeconfig(file)?,
            queue: Mutex::new(queue),
            batch_size: options.audit_webhook_batch_max_size.get(),
            batch_wait,
            retries,
            backoff: options.audit_webhook_initial_backoff,
            is_hurried: watch::Sender::new(false),
        };
        Ok(Some((sink, webhook)))
    }

    pub(super) async fn run(&self, store: &Store) -> Infallible {
        let (mut queue, mut was_working) = (self.queue.lock().await, true);
        while let Some(batch) = self.gather(&mut queue).await {
            let (lines, replies): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
            let lines: Vec<_> = lines.into_iter().filter(|line| !line.is_empty()).collect();
            if !lines.is_empty() {
                let outcome = self.deliver(store, event_list(lines)).await;
                match &outcome {
                    Err(cause) if was_working => {
                        tracing::error!(cause = format!("{cause:#}"), "the audit webhook failed; events are being lost")
                    }
                    Ok(()) if !was_working => tracing::info!("the audit webhook answers again"),
                    _ => {}
                }
                was_working = outcome.is_ok();
            }
            replies.into_iter().flatten().for_each(|reply| _ = reply.send(was_working));
        }
        future::pending().await
    }

    /// From now on no batch waits to fill, and no call waits to be repeated.
    pub(super) fn hurry(&self) {
        self.is_hurried.send_replace(true);
    }

    async fn hurried(&self) {
        let _ = self.is_hurried.subscribe().wait_for(|is_hurried| *is_hurried).await;
    }

    async fn next(&self, queue: &mut mpsc::Receiver<Entry>) -> Option<Entry> {
        tokio::select! {
            entry = queue.recv() => entry,
            () = self.hurried() => queue.try_recv().ok(),
        }
    }

    async fn gather(&self, queue: &mut mpsc::Receiver<Entry>) -> Option<Vec<Entry>> {
        let mut batch = vec![queue.recv().await?];
        let deadline = Instant::now().checked_add(self.batch_wait)?;
        while batch.len() < self.batch_size
            && let Ok(Some(entry)) = timeout_at(deadline, self.next(queue)).await
        {
            batch.push(entry);
        }
        Some(batch)
    }

    async fn deliver(&self, store: &Store, list: Bytes) -> anyhow::Result<()> {
        let (send, mut pause) = (|| self.remote.tell(store, list.clone(), limits::REVIEW_TIME), self.backoff);
        for _ in 0..self.retries {
            if send().await.is_ok() {
                return Ok(());
            }
            let _ = timeout(pause, self.hurried()).await;
            pause += pause / 2;
        }
        send().await
    }
}

fn event_list(lines: Vec<Bytes>) -> Bytes {
    let items = lines.iter().map(|line| line.trim_ascii_end()).collect::<Vec<_>>().join(&b',');
    [br#"{"kind":"EventList","apiVersion":"audit.k8s.io/v1","metadata":{},"items":["#.as_slice(), &items, b"]}"]
        .concat()
        .into()
}
