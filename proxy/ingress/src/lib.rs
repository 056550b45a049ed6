//! The Ingress controller.
//!
//! `observe` turns watches into changes of the `model`: the Ingresses of our `class` become a table of `routes` and
//! `certificates`, and Services and their slices become `backends`. `listen` accepts connections, and `forward` sends
//! each request, with its `headers` rewritten, straight to an endpoint. The `controller` reports back in statuses and
//! events. Until the cluster has an Ingress, nothing else is watched.

mod backends;
mod certificates;
mod class;
mod controller;
mod forward;
mod headers;
mod listen;
mod model;
mod observe;
mod routes;
#[cfg(test)]
mod tests;

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use clap::ArgAction;
use parking_lot::RwLock;

use crate::controller::Controller;
use crate::forward::Forwarder;
use crate::model::Model;

const NAME: &str = "keelson-ingress";

#[derive(clap::Args, Debug)]
#[group(skip)]
pub struct Options {
    /// Serve the cluster's Ingresses from this host
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_value_t = false, default_missing_value = "true", overrides_with = "ingress")]
    ingress: bool,
    /// The Ingress controller's own credentials, as it must read TLS Secrets [default: those of --kubeconfig]
    #[arg(long, value_name = "FILE")]
    ingress_kubeconfig: Option<PathBuf>,
    /// The addresses at which clients reach the Ingress controller, for each Ingress's status
    #[arg(long, value_name = "ADDRESS", value_delimiter = ',')]
    ingress_status_address: Vec<IpAddr>,
    /// Where the Ingress controller listens; :: takes both families
    #[arg(long, value_name = "ADDRESS", default_value = "0.0.0.0")]
    ingress_bind_address: IpAddr,
    /// Its port for HTTP
    #[arg(long, value_name = "PORT", default_value_t = 80)]
    ingress_http_port: u16,
    /// Its port for HTTPS
    #[arg(long, value_name = "PORT", default_value_t = 443)]
    ingress_https_port: u16,
    /// How long a backend may take to begin its answer
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
    ingress_backend_timeout: u32,
}

/// Serves for ever, if that is turned on.
pub async fn run(kubeconfig: Option<&Path>, options: &Options) -> anyhow::Result<()> {
    if !options.ingress {
        return Ok(());
    }
    let client = keelson_client::connect(options.ingress_kubeconfig.as_deref().or(kubeconfig), NAME).await?;
    let model = Arc::new(RwLock::new(Model::default()));
    let forwarder = Forwarder::new(model.clone(), Duration::from_secs(options.ingress_backend_timeout.into()));
    let tls = certificates::acceptor(model.clone())?;
    for (port, tls) in [(options.ingress_http_port, None), (options.ingress_https_port, Some(tls))] {
        let listener = listen::bind((options.ingress_bind_address, port).into()).await?;
        tokio::spawn(listen::serve(listener, tls, forwarder.clone()));
    }
    let controller = Controller::new(client.clone(), model, &options.ingress_status_address);
    tokio::join!(class::install(client), Box::pin(controller.run()));
    Ok(())
}
