//! The Kubernetes API server.
//!
//! A request comes in through `http`, gets a user (`authn`) and permission (`authz`), and `route` hands it on. Every
//! resource, built in or custom, is a row of the `catalog` and takes the one pipeline in `rest`: decode, default,
//! admit, validate, store. The `store` makes a write durable, then shares its one encoding with every reader and
//! watcher. Logs, exec and proxying leave through `connect`, and calls to a `webhook` through `remote`.
//! `aggregation` passes whole APIs on to other servers, and `audit` records it all.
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
mod metrics;
mod openapi;
mod options;
mod process;
mod remote;
mod rest;
mod route;
mod server;
mod status;
mod store;
mod usage;
mod webhook;

use std::{net::TcpListener, sync::Arc};

use anyhow::Context;

pub use crate::options::Options;
use crate::server::Server;

/// Serves on the address in the options and on every inherited socket, until the process ends.
pub async fn run(options: Options) -> anyhow::Result<()> {
    process::raise_descriptor_limit();
    let listeners = http::listeners((options.bind_address, options.secure_port).into())?;
    serve(options, listeners).await
}

/// Like [`run`], on sockets that the caller has bound. Early clients wait in their backlog until the built-in
/// objects exist, so the first answer that anyone gets is from a ready server.
pub async fn serve(options: Options, listeners: Vec<TcpListener>) -> anyhow::Result<()> {
    let authorities = [&options.client_ca_file, &options.front_proxy.requestheader_client_ca_file];
    let authorities: Vec<_> = authorities.into_iter().filter_map(Option::as_deref).collect();
    let tls = http::tls::server(&options.tls_cert_file, &options.tls_private_key_file, &authorities)?;
    let server = Arc::new(Server::open(&options).await?);
    bootstrap::install(&server).await.context("cannot create the built-in objects")?;
    tracing::info!(address = %server.address, revision = server.store.revision(), "serving");
    tokio::select! {
        failure = http::serve(&server, listeners, tls) => failure,
        never = aggregation::run(&server) => match never {},
        never = housekeeping::run(&server, options.event_ttl) => match never {},
    }
}
