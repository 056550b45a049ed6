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

fn read(path: &Path) -> anyhow::Result<Vec<u8>> {
    Ok(keelson_conventions::read_text(path).with_context(|| format!("cannot read {}", path.display()))?.into())
}

fn certificates(path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&read(path)?).collect();
    let found = found.with_context(|| format!("{} is not valid PEM", path.display()))?;
    ensure!(!found.is_empty(), "{} holds no certificate", path.display());
    Ok(found)
}

pub(crate) fn private_key(path: &Path) -> anyhow::Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_slice(&read(path)?).with_context(|| format!("{} holds no private key", path.display()))
}

fn roots(path: &Path) -> anyhow::Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates(path)? {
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
    Ok(certificates(path)?.iter().map(block).collect())
}

/// A certificate to show to other servers.
pub(crate) fn identity(certificate: &Path, key: &Path) -> anyhow::Result<Arc<SingleCertAndKey>> {
    let pair = CertifiedKey::from_der(certificates(certificate)?, private_key(key)?, &provider())
        .with_context(|| format!("cannot use {} with the key {}", certificate.display(), key.display()))?;
    Ok(Arc::new(pair.into()))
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
    let mut config = builder
        .with_single_cert(certificates(certificate)?, private_key(key)?)
        .with_context(|| format!("cannot serve {} with the key {}", certificate.display(), key.display()))?;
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
        Some((certificate, key)) => builder.with_client_cert_resolver(identity(certificate, key)?),
        None => builder.with_no_client_auth(),
    })
}
