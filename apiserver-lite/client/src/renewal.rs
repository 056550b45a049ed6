//! Takes up a renewed client certificate without a restart.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use kube::client::Body;
use kube::{Client, Config};

use crate::describe;

/// Builds a client. If its certificate is a file, it is built anew for the first request after each change to that
/// file. A connection keeps the certificate that it began with, so only a new pool of them will do.
pub(crate) fn following<Build>(config: Config, build: Build) -> kube::Result<Client>
where
    Build: Fn(Config) -> kube::Result<Client> + Send + 'static,
{
    let identity = &config.auth_info;
    let Some(file) = identity.client_certificate.clone().filter(|_| identity.client_certificate_data.is_none()) else {
        return build(config);
    };
    let (mut seen, namespace) = (version(file.as_ref()), config.default_namespace.clone());
    let mut current = build(config.clone())?;
    let service = tower::service_fn(move |request: http::Request<Body>| {
        let now = version(file.as_ref());
        if now != seen {
            // A failure is tried again: the key may be a second file that has yet to be replaced.
            match build(config.clone()) {
                Ok(renewed) => (current, seen) = (renewed, now),
                Err(error) => tracing::debug!("cannot use the changed certificate {file}: {}", describe(&error)),
            }
        }
        let client = current.clone();
        async move { client.send(request).await }
    });
    Ok(Client::new(service, namespace))
}

/// Differs once the file has been written or replaced.
fn version(file: &Path) -> Option<(u64, i64, i64)> {
    file.metadata().ok().map(|file| (file.ino(), file.ctime(), file.ctime_nsec()))
}
