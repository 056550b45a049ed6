//! TLS: certificates from Secrets, chosen by the name that the client asks for.

use std::fmt;
use std::sync::{Arc, LazyLock};

use k8s_openapi::api::core::v1::Secret;
use keelson_tls::provider;
use parking_lot::RwLock;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio_rustls::TlsAcceptor;

use crate::model::Model;

/// What a Secret holds, or why it cannot be served.
pub(crate) type Certificate = Result<Arc<CertifiedKey>, String>;

/// The PEM parser's own errors may quote the key, and so are not passed on.
pub(crate) fn parse(secret: &Secret) -> Certificate {
    let entry = |name: &str| {
        let bytes = secret.data.as_ref().and_then(|data| data.get(name)).map_or(&[][..], |bytes| &bytes.0);
        bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
    };
    let chain = CertificateDer::pem_slice_iter(entry("tls.crt")).collect::<Result<Vec<_>, _>>();
    let chain = chain.ok().filter(|chain| !chain.is_empty()).ok_or("tls.crt holds no PEM certificate")?;
    let key = PrivateKeyDer::from_pem_slice(entry("tls.key")).map_err(|_| "tls.key holds no PEM private key")?;
    CertifiedKey::from_der(chain, key, &provider()).map(Arc::new).map_err(|error| match error {
        rustls::Error::InconsistentKeys(_) => "tls.key is not the key of tls.crt".into(),
        other => other.to_string(),
    })
}

pub(crate) fn acceptor(model: Arc<RwLock<Model>>) -> Result<TlsAcceptor, rustls::Error> {
    let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let mut config = builder.with_no_client_auth().with_cert_resolver(Arc::new(ByServerName(model)));
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(config).into())
}

struct ByServerName(Arc<RwLock<Model>>);

impl fmt::Debug for ByServerName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ByServerName")
    }
}

impl ResolvesServerCert for ByServerName {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        static STAND_IN: LazyLock<Option<Arc<CertifiedKey>>> = LazyLock::new(|| {
            self_signed().inspect_err(|error| tracing::warn!("cannot make a stand-in certificate: {error:#}")).ok()
        });
        let name = hello.server_name().unwrap_or_default();
        let own = self.0.read().routes.as_ref().and_then(|routes| routes.certificate(name));
        own.or_else(|| STAND_IN.clone())
    }
}

/// For a name that has no certificate, and for a client that dials an address and so gives no name. It proves nothing,
/// and shows no other site's names.
fn self_signed() -> anyhow::Result<Arc<CertifiedKey>> {
    let issued = rcgen::generate_simple_self_signed([format!("{}.invalid", crate::NAME)])?;
    Ok(Arc::new(CertifiedKey::from_der(vec![issued.cert.into()], issued.signing_key.into(), &provider())?))
}
