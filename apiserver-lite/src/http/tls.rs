//! TLS configurations, from PEM files.

use std::{path::Path, sync::Arc};

use anyhow::{Context, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use keelson_tls::{KeyHolder, provider};
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{WebPkiClientVerifier, danger::ClientCertVerifier},
    sign::{CertifiedKey, SingleCertAndKey},
};

/// Certificates or a key, from a file or from a field of one.
pub(crate) struct Pem {
    /// What messages call it.
    pub(crate) origin: String,
    pub(crate) text: Vec<u8>,
}

impl Pem {
    pub(crate) fn read(path: &Path) -> anyhow::Result<Self> {
        let origin = path.display().to_string();
        let text = keelson_conventions::read_text(path).with_context(|| format!("cannot read {origin}"))?;
        Ok(Self { origin, text: text.into() })
    }

    fn certificates(&self) -> anyhow::Result<Vec<CertificateDer<'static>>> {
        let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&self.text).collect();
        let found = found.ok().with_context(|| format!("{} is not valid PEM", self.origin))?;
        ensure!(!found.is_empty(), "{} holds no certificate", self.origin);
        Ok(found)
    }

    /// The parser's own error is left out, as it may quote the key.
    pub(crate) fn private_key(&self) -> anyhow::Result<PrivateKeyDer<'static>> {
        PrivateKeyDer::from_pem_slice(&self.text).ok().with_context(|| format!("{} holds no private key", self.origin))
    }
}

fn roots(path: &Path) -> anyhow::Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    for certificate in Pem::read(path)?.certificates()? {
        roots.add(certificate).with_context(|| format!("{} holds an unusable certificate", path.display()))?;
    }
    Ok(roots)
}

/// The certificates in a file, without any key that is stored beside them.
pub(crate) fn public_pem(path: &Path) -> anyhow::Result<String> {
    let block = |certificate: &CertificateDer| {
        let lines: String = certificate.chunks(48).map(|bytes| BASE64_STANDARD.encode(bytes) + "\n").collect();
        format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
    };
    Ok(Pem::read(path)?.certificates()?.iter().map(block).collect())
}

/// A certificate to show to clients or to other servers.
pub(crate) fn identity(certificate: &Pem, key: &Pem) -> anyhow::Result<Arc<SingleCertAndKey>> {
    let pair = CertifiedKey::from_der(certificate.certificates()?, key.private_key()?, &provider())
        .with_context(|| format!("cannot use {} with the key {}", certificate.origin, key.origin))?;
    Ok(Arc::new(pair.into()))
}

pub(crate) fn read_identity(certificate: &Path, key: &Path) -> anyhow::Result<Arc<SingleCertAndKey>> {
    identity(&Pem::read(certificate)?, &Pem::read(key)?)
}

/// Judges client certificates against the authorities in a file.
pub(crate) fn client_verifier(authorities: &Path) -> anyhow::Result<Arc<dyn ClientCertVerifier>> {
    Ok(WebPkiClientVerifier::builder_with_provider(Arc::new(roots(authorities)?), provider()).build()?)
}

/// The handshake only proves that a client holds its certificate's key. Whether the certificate is trusted is left
/// to authentication, so that an expired or foreign one gets a 401 and not a broken connection.
pub(crate) fn server(certificate: &Path, key: &Path, authorities: &[&Path]) -> anyhow::Result<ServerConfig> {
    let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let hints =
        authorities.iter().map(|path| Ok(roots(path)?.subjects())).collect::<anyhow::Result<Vec<_>>>()?.concat();
    let builder = if hints.is_empty() {
        builder.with_no_client_auth()
    } else {
        builder.with_client_cert_verifier(KeyHolder::new(hints))
    };
    let mut config = builder.with_cert_resolver(read_identity(certificate, key)?);
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(config)
}

/// Without an authority the server's certificate is not checked: pods have none that could be.
pub(crate) fn client(authority: Option<&Path>, files: Option<(&Path, &Path)>) -> anyhow::Result<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let builder = match authority {
        Some(authority) => builder.with_root_certificates(roots(authority)?),
        None => builder.dangerous().with_custom_certificate_verifier(KeyHolder::new(Vec::new())),
    };
    Ok(match files {
        Some((certificate, key)) => builder.with_client_cert_resolver(read_identity(certificate, key)?),
        None => builder.with_no_client_auth(),
    })
}
