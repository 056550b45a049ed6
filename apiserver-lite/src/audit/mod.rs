//! The audit log: who asked for what, and what came of it.
//!
//! Each request carries a [`Trail`], which is empty unless auditing is on. Once its user is known the [`policy`]
//! says how much of it to record; the [`event`] fills up as the request goes on, and each stage is a line in the [`log`],
//! or an item for the [`webhook`].

mod event;
mod log;
mod policy;
mod rotation;
mod sink;
mod webhook;

use std::{convert::Infallible, future, net::IpAddr, path::PathBuf, sync::Arc};

use anyhow::Context;
use bytes::Bytes;
use futures::future::join_all;
use http::{HeaderValue, StatusCode, header};
use http_body_util::BodyExt;
use keelson_resources::User;
use parking_lot::Mutex;

use self::{
    event::Event,
    policy::{Policy, Stage},
    sink::{Mode, Sink},
    webhook::Webhook,
};
use crate::{
    connect::Relayed,
    http::{
        Request,
        body::Payload,
        response::{self, JSON, Response},
    },
    limits,
    options::read_document,
    server::Server,
    status::{Result, Status},
};

#[derive(clap::Args, Debug)]
#[group(id = "audit")]
pub(crate) struct Options {
    /// An audit Policy, which says what to record of which requests
    #[arg(long)]
    audit_policy_file: Option<PathBuf>,
    /// File of the audit log; `-` for standard output
    #[arg(long)]
    audit_log_path: Option<PathBuf>,
    /// Megabytes at which the file is rotated; 0 means 100
    #[arg(long, default_value_t = 0)]
    audit_log_maxsize: u64,
    /// Rotated files to keep; 0 for all
    #[arg(long, default_value_t = 0)]
    audit_log_maxbackup: usize,
    /// Days for which rotated files are kept; 0 for ever
    #[arg(long, default_value_t = 0)]
    audit_log_maxage: u32,
    /// Compress rotated files with gzip
    #[arg(long, num_args = 0..=1, require_equals = true, default_value = "false", default_missing_value = "true", action = clap::ArgAction::Set)]
    audit_log_compress: bool,
    /// Whether requests wait for the log
    #[arg(long, default_value = "blocking")]
    audit_log_mode: Mode,
    /// Form of the events
    #[arg(long = "audit-log-format", default_value = "json", value_parser = ["json"], value_name = "FORMAT")]
    _format: String,
    /// Version of the events
    #[arg(long = "audit-log-version", default_value = "audit.k8s.io/v1", value_parser = ["audit.k8s.io/v1"], value_name = "VERSION")]
    _log_version: String,
    #[command(flatten)]
    webhook: webhook::Options,
}

pub(crate) struct Auditor {
    policy: Policy,
    sinks: Vec<Sink>,
    webhook: Option<Webhook>,
}

impl Auditor {
    pub(crate) fn new(options: &Options) -> anyhow::Result<Option<Arc<Self>>> {
        let load = |path: &PathBuf| {
            let policy = read_document(path).and_then(Policy::parse);
            policy.with_context(|| format!("cannot use the audit policy {}", path.display()))
        };
        let policy = options.audit_policy_file.as_ref().map(load).transpose()?;
        let (sink, webhook) = Webhook::new(&options.webhook)?.unzip();
        if policy.is_some() != (options.audit_log_path.is_some() || webhook.is_some()) {
            tracing::warn!("auditing needs --audit-policy-file, and --audit-log-path or --audit-webhook-config-file");
            return Ok(None);
        }
        let Some(policy) = policy else { return Ok(None) };
        let log = options.audit_log_path.as_deref().map(|path| log::open(path, options)).transpose()?;
        Ok(Some(Arc::new(Self { policy, sinks: log.into_iter().chain(sink).collect(), webhook })))
    }
}

/// Feeds the webhook, if there is one.
pub(crate) async fn run(server: &Server) -> Infallible {
    match server.auditor.as_ref().and_then(|auditor| auditor.webhook.as_ref()) {
        Some(webhook) => webhook.run(&server.store).await,
        None => future::pending().await,
    }
}

/// Waits for the events that are queued, for a limited time. [`run`] must go on meanwhile.
pub(crate) async fn flush(server: &Server) {
    let Some(auditor) = &server.auditor else { return };
    auditor.webhook.iter().for_each(Webhook::hurry);
    join_all(auditor.sinks.iter().map(|sink| sink.flush(limits::STOP_TIME))).await;
}

#[derive(Clone, Default)]
pub(crate) struct Trail(Option<Arc<Record>>);

struct Record {
    auditor: Arc<Auditor>,
    event: Mutex<Event>,
}

impl Trail {
    pub(crate) fn new(auditor: Option<&Arc<Auditor>>, request: &Request, client: IpAddr) -> Self {
        let record = |auditor| Record { auditor: Arc::clone(auditor), event: Mutex::new(Event::new(request, client)) };
        Self(auditor.map(record).map(Arc::new))
    }

    fn note(&self, note: impl FnOnce(&mut Event)) {
        if let Some(record) = &self.0 {
            note(&mut record.event.lock());
        }
    }

    /// Whether the request must be seen through to its answer even if the client hangs up, so that the log has it.
    pub(crate) fn wants_outcome(&self) -> bool {
        self.0.as_ref().is_some_and(|record| record.event.lock().is_short_write())
    }

    /// The credentials are good, or there are none.
    pub(crate) async fn begin(&self, user: Option<&User>) -> Result<()> {
        let Some(record) = &self.0 else { return Ok(()) };
        record.event.lock().attribute(user, &record.auditor.policy);
        let failed = record.write(Stage::RequestReceived).await;
        failed.map_or(Ok(()), |sink| Err(Status::internal(format!("failed to store audit event in the {sink}"))))
    }

    pub(crate) fn impersonates(&self, user: &User) {
        self.note(|event| event.impersonates(user));
    }

    pub(crate) fn annotate(&self, key: &str, value: &str) {
        self.note(|event| event.annotate(key, value));
    }

    /// They are worked out only if the server audits.
    pub(crate) fn annotate_with(&self, annotations: impl FnOnce() -> Vec<(String, String)>) {
        self.note(|event| annotations().iter().for_each(|(key, value)| event.annotate(key, value)));
    }

    pub(crate) fn received(&self, payload: &Payload) {
        self.note(|event| event.received(payload));
    }

    /// Has the request's last stage wait for the tunnel that it may become.
    pub(crate) fn accompany(&self, request: &mut Request) {
        request.extensions_mut().insert(self.clone());
    }

    pub(crate) async fn finish(self, mut response: Response) -> Response {
        let Some(record) = self.0 else { return response };
        let code = response.status();
        let (id, wants_body, goes_on) = {
            let mut event = record.event.lock();
            event.answered(code, &record.auditor.policy);
            let goes_on = event.is_long_running && (code.is_success() || code.is_informational());
            (HeaderValue::try_from(&event.id), event.wants_body(code), goes_on)
        };
        response.headers_mut().extend(id.ok().map(|id| (event::AUDIT_ID, id)));
        let is_json = response.headers().get(header::CONTENT_TYPE).is_some_and(|media_type| media_type == JSON);
        // Another server's answer may have any size, and is not looked into.
        if wants_body && is_json && !goes_on && response.extensions().get::<Relayed>().is_none() {
            let (head, body) = response.into_parts();
            let body = body.collect().await.map(|body| body.to_bytes()).unwrap_or_default();
            record.event.lock().sent(&body);
            response = Response::from_parts(head, response::whole(body));
        }
        // As upstream, a request that is not authenticated has this one stage.
        let is_refused = code == StatusCode::UNAUTHORIZED && !record.event.lock().is_open;
        if !goes_on {
            record.write(if is_refused { Stage::ResponseStarted } else { Stage::ResponseComplete }).await;
            return response;
        }
        record.write(Stage::ResponseStarted).await;
        response.map(|body| {
            let holding = move |frame| {
                let _until_the_end = &record;
                frame
            };
            body.map_frame(holding).boxed_unsync()
        })
    }
}

impl Record {
    /// Gives the name of a strict sink that lost the line.
    async fn write(&self, stage: Stage) -> Option<&'static str> {
        let (line, mut failed) = (Bytes::from(self.event.lock().line(stage)?), None);
        for sink in &self.auditor.sinks {
            if !sink.write(line.clone()).await {
                failed = Some(sink.name);
            }
        }
        failed
    }
}

/// The end of a watch or a tunnel, or of a read whose client has gone.
impl Drop for Record {
    fn drop(&mut self) {
        let event = self.event.get_mut();
        if event.is_open
            && let Some(line) = event.line(Stage::ResponseComplete)
        {
            let line = Bytes::from(line);
            self.auditor.sinks.iter().for_each(|sink| sink.offer(line.clone()));
        }
    }
}
