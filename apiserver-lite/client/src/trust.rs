//! Which API servers a client trusts.

use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use keelson_tls::Bundle;
use kube::Config;
use kube::client::ConfigExt;

/// kube's connector, which also accepts a server that shows the kubeconfig's authority as its own certificate.
pub(crate) fn connector<Tcp>(config: &Config, tcp: Tcp) -> kube::Result<HttpsConnector<Tcp>> {
    // kube follows the file of a service account's authority as it rotates, and that is worth more.
    let fixed = config.root_cert.as_ref().filter(|_| !config.accept_invalid_certs && config.root_cert_file.is_none());
    let Some(bundle) = fixed.and_then(|members| Bundle::new(members.iter().cloned().map(Into::into).collect())) else {
        return config.rustls_https_connector_with_connector(tcp);
    };
    let mut tls = config.rustls_client_config()?;
    tls.dangerous().set_certificate_verifier(bundle);
    let mut builder = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
    if let Some(name) = config.tls_server_name.clone() {
        let name = name.try_into().map_err(|error| kube::Error::Service(Box::new(error)))?;
        builder = builder.with_server_name_resolver(FixedServerNameResolver::new(name));
    }
    Ok(builder.enable_http1().wrap_connector(tcp))
}
