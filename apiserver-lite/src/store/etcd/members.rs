//! The members of an etcd. One is used until it fails, and then the next.

use std::{error::Error, path::Path, time::Duration};

use anyhow::{Context, anyhow, ensure};
use etcd_client::{Certificate, Client, ConnectOptions, Identity, KvClient, LeaseClient, TlsOptions, WatchClient};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tonic::Code;

use crate::store::Options;

/// How long one member gets to answer. It outlasts an election, which by default takes up to two seconds.
pub(super) const ANSWER_TIME: Duration = Duration::from_secs(3);
/// How many such times a call may take in all: enough to pass two silent members.
const ATTEMPTS: u32 = 3;
pub(super) const PAUSE: Duration = Duration::from_millis(50);
/// Between pings on a quiet connection. etcd hangs up on a client that pings more than once in five seconds.
const KEEPALIVE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(super) struct Member {
    pub(super) kv: KvClient,
    pub(super) watch: WatchClient,
    pub(super) lease: LeaseClient,
}

pub(super) struct Members {
    all: Vec<(String, Member)>,
    /// How many times a member has been given up on, which also says whose turn it is.
    pub(super) turn: watch::Sender<usize>,
}

impl Members {
    /// Touches no network.
    pub(super) async fn new(options: &Options) -> anyhow::Result<Self> {
        ensure!(!options.etcd_servers.is_empty(), "give --data-dir or --etcd-servers");
        let mut settings = ConnectOptions::new()
            .with_connect_timeout(ANSWER_TIME)
            .with_keep_alive(KEEPALIVE, KEEPALIVE)
            .with_require_leader(true);
        if let Some(authority) = &options.etcd_cafile {
            let mut tls = TlsOptions::new().ca_certificate(Certificate::from_pem(pem("etcd-cafile", authority)?));
            if let Some((certificate, key)) = options.etcd_certfile.as_ref().zip(options.etcd_keyfile.as_ref()) {
                tls = tls.identity(Identity::from_pem(pem("etcd-certfile", certificate)?, pem("etcd-keyfile", key)?));
            }
            settings = settings.with_tls(tls);
        }
        let mut all = Vec::new();
        for url in &options.etcd_servers {
            ensure!(options.etcd_cafile.is_some() || !url.starts_with("https:"), "etcd at {url} needs --etcd-cafile");
            let client = Client::connect([url], Some(settings.clone())).await;
            let client = client.map_err(|error| anyhow!("cannot use etcd at {url}: {}", describe(&error)))?;
            let member = Member {
                kv: client.kv_client().max_decoding_message_size(usize::MAX),
                watch: client.watch_client().max_decoding_message_size(usize::MAX),
                lease: client.lease_client(),
            };
            all.push((url.clone(), member));
        }
        Ok(Self { all, turn: watch::Sender::new(0) })
    }

    pub(super) fn at(&self, turn: usize) -> &(String, Member) {
        &self.all[turn % self.all.len()]
    }

    /// Of all the calls that fail on one member, only the first moves on.
    pub(super) fn give_up_on(&self, turn: usize) {
        self.turn.send_if_modified(|current| {
            let first = *current == turn;
            *current += usize::from(first);
            first
        });
    }

    /// Asks member after member until one answers, so `ask` must be safe to repeat.
    pub(super) async fn call<T, F>(&self, answer_time: Duration, ask: impl Fn(Member) -> F) -> anyhow::Result<T>
    where
        F: Future<Output = Result<T, etcd_client::Error>>,
    {
        let deadline = Instant::now() + answer_time * ATTEMPTS;
        loop {
            let turn = *self.turn.borrow();
            let (url, member) = self.at(turn);
            let cause = match timeout(answer_time, ask(member.clone())).await {
                Ok(Ok(answer)) => return Ok(answer),
                Ok(Err(error)) if is_refusal(&error) => return Err(anyhow!("etcd at {url}: {}", describe(&error))),
                Ok(Err(error)) => describe(&error),
                Err(_) => "no answer in time".into(),
            };
            self.give_up_on(turn);
            ensure!(Instant::now() < deadline, "cannot reach etcd, last tried at {url}: {cause}");
            sleep(PAUSE).await;
        }
    }
}

fn pem(flag: &str, path: &Path) -> anyhow::Result<String> {
    let name = format!("--{flag} {}", path.display());
    let text = keelson_conventions::read_text(path).with_context(|| format!("cannot read {name}"))?;
    ensure!(text.contains("-----BEGIN "), "{name} holds nothing in PEM");
    Ok(text)
}

/// Whether etcd has said no, as every other member would: to a request that is too large, say, or for want of space.
fn is_refusal(error: &etcd_client::Error) -> bool {
    use Code::*;
    matches!(error, etcd_client::Error::GRpcStatus(status) if matches!(
        status.code(),
        InvalidArgument | ResourceExhausted | OutOfRange | NotFound | PermissionDenied | Unauthenticated
    ))
}

/// The innermost cause, which alone says what went wrong.
pub(super) fn describe(error: &etcd_client::Error) -> String {
    let outermost: &dyn Error = match error {
        etcd_client::Error::GRpcStatus(status) if status.source().is_none() => return status.message().into(),
        etcd_client::Error::GRpcStatus(status) => status,
        etcd_client::Error::TransportError(error) => error,
        other => other,
    };
    std::iter::successors(Some(outermost), |cause| (*cause).source()).last().unwrap_or(outermost).to_string()
}
