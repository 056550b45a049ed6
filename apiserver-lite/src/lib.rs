//! The Kubernetes API server.
//!
//! A request comes in through `http`, gets a user (`authn`) and permission (`authz`), and `route` hands it on. Every
//! resource, built in or custom, is a row of the `catalog` and takes the one pipeline in `rest`: decode, default,
//! admit, validate, store. The `store` makes a write durable, then shares its one encoding with every reader and
//! watcher. Logs, exec and proxying leave through `connect`, and calls to a `webhook` through `remote`; an
//! admission `policy` runs in place. `aggregation` passes whole APIs on to other servers, and `audit` records it all.
//!
//! What a kind looks like and what it means are pure functions in `keelson-schema` and `keelson-resources`.

mod aggregation;
mod allocator;
mod audit;
mod authn;
mod authz;
pub mod backup;
mod bootstrap;
mod catalog;
mod connect;
mod discovery;
mod housekeeping;
mod http;
mod json;
mod limits;
mod matching;
mod metrics;
mod openapi;
mod options;
mod plugins;
mod policy;
mod reload;
mod remote;
mod rest;
mod route;
mod server;
mod slots;
mod status;
mod store;
mod usage;
mod webhook;

use std::{net::TcpListener, pin::pin, sync::Arc};

use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};

pub use crate::options::Options;
use crate::server::Server;

/// Serves on the address in the options and on every inherited socket, until `SIGTERM` or `SIGINT`.
pub async fn run(options: Options) -> anyhow::Result<()> {
    keelson_process::raise_descriptor_limit();
    let listeners = http::listeners((options.bind_address, options.secure_port).into())?;
    let [terminate, interrupt] = [SignalKind::terminate(), SignalKind::interrupt()].map(signal);
    let (mut terminate, mut interrupt) = (terminate?, interrupt?);
    let stop = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    serve(options, listeners, stop).await
}

/// Like [`run`], on sockets that the caller has bound. Early clients wait in their backlog until the built-in
/// objects exist, so the first answer that anyone gets is from a ready server. At `stop` it closes its
/// connections, and then delivers the audit events that are left.
pub async fn serve(
    options: Options,
    listeners: Vec<TcpListener>,
    stop: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let authorities = [&options.client_ca_file, &options.front_proxy.requestheader_client_ca_file];
    let authorities: Vec<_> = authorities.into_iter().filter_map(Option::as_deref).collect();
    let tls = http::tls::server(&options.tls_cert_file, &options.tls_private_key_file, &authorities)?;
    let files = reload::Files::note(&options);
    let mut stop = pin!(stop);
    let server = tokio::select! {
        started = start(&options) => started?,
        () = &mut stop => return Ok(()),
    };
    tracing::info!(address = %server.address, revision = server.store.revision(), "serving");
    let serving = async {
        let outcome = tokio::select! {
            failure = http::serve(&server, listeners, tls) => failure,
            () = stop => Ok(()),
        };
        audit::flush(&server).await;
        outcome
    };
    tokio::select! {
        outcome = serving => outcome,
        never = aggregation::run(&server) => match never {},
        never = files.follow(&server) => match never {},
        never = audit::run(&server) => match never {},
        never = housekeeping::run(&server, options.event_ttl) => match never {},
    }
}

async fn start(options: &Options) -> anyhow::Result<Arc<Server>> {
    let server = Arc::new(Server::open(options).await?);
    bootstrap::install(&server).await.context("cannot create the built-in objects")?;
    Ok(server)
}
