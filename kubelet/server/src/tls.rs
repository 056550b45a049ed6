//! The server's certificate, and the authority that client certificates must come from. Loading blocks.

use std::error::Error as StdError;
use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use rustls::sign::CertifiedKey;
use rustls::{RootCertStore, ServerConfig};

use crate::certificate::FollowedFiles;
use crate::{Error, ServerSettings};

type Fallible<T> = Result<T, Box<dyn StdError>>;

pub(crate) fn configure(settings: &ServerSettings, root_dir: &Path, node_name: &str) -> Result<ServerConfig, Error> {
    let (mut certificate, mut key) = (settings.tls_cert_file.clone(), settings.tls_private_key_file.clone());
    if is_unset(&certificate) && is_unset(&key) {
        certificate = root_dir.join("pki/kubelet-self-signed.pem");
        key = certificate.clone();
        self_sign(&certificate, node_name).map_err(unusable("a self-signed certificate", &certificate))?;
    }
    let authority = &settings.authentication.x509.client_ca_file;
    let verifier = client_verifier(authority).map_err(unusable("clientCAFile", authority))?;
    let files = FollowedFiles::new(certificate.clone(), key);
    if !settings.server_tls_bootstrap {
        files.refresh()?;
    }
    let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let builder = builder.map_err(|error| unusable("tlsCertFile", &certificate)(error.into()))?;
    Ok(builder.with_client_cert_verifier(verifier).with_cert_resolver(Arc::new(files)))
}

pub(crate) fn certified_key(certificate: &Path, key: &Path) -> Result<CertifiedKey, Error> {
    let chain = certificates(certificate).map_err(unusable("tlsCertFile", certificate))?;
    let with_key = || -> Fallible<_> {
        Ok(CertifiedKey::from_der(chain, PrivateKeyDer::from_pem_slice(&read_pem(key)?)?, &provider())?)
    };
    with_key().map_err(unusable("tlsPrivateKeyFile", key))
}

#[expect(deprecated, reason = "ring lacks post-quantum key exchange, but it is the one provider in this workspace")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn is_unset(path: &Path) -> bool {
    path.as_os_str().is_empty()
}

fn unusable(role: &'static str, path: &Path) -> impl FnOnce(Box<dyn StdError>) -> Error {
    let path = PathBuf::from(path);
    move |cause| Error::Credentials { role, path, cause: cause.to_string() }
}

/// A client without a certificate may still bring a token.
fn client_verifier(authority: &Path) -> Fallible<Arc<dyn ClientCertVerifier>> {
    if is_unset(authority) {
        return Ok(WebPkiClientVerifier::no_client_auth());
    }
    let mut roots = RootCertStore::empty();
    certificates(authority)?.into_iter().try_for_each(|certificate| roots.add(certificate))?;
    Ok(WebPkiClientVerifier::builder_with_provider(roots.into(), provider()).allow_unauthenticated().build()?)
}

fn certificates(path: &Path) -> Fallible<Vec<CertificateDer<'static>>> {
    let chain: Vec<_> = CertificateDer::pem_slice_iter(&read_pem(path)?).collect::<Result<_, _>>()?;
    if chain.is_empty() { Err("it holds no PEM certificate".into()) } else { Ok(chain) }
}

fn read_pem(path: &Path) -> Fallible<Vec<u8>> {
    Ok(keelson_conventions::read_text(path)?.into())
}

/// The key and the certificate share one file, so that a crash cannot leave them mismatched.
fn self_sign(path: &Path, node_name: &str) -> Fallible<()> {
    if path.exists() {
        return Ok(());
    }
    let signed = rcgen::generate_simple_self_signed([node_name.to_owned()])?;
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let draft = path.with_extension("new");
    let mut file = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    file.write_all((signed.cert.pem() + &signed.signing_key.serialize_pem()).as_bytes())?;
    file.sync_all()?;
    Ok(fs::rename(draft, path)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_self_signed_certificate_is_kept_and_a_bad_file_is_named() {
        let root = tempfile::tempdir().unwrap();
        let signed = || {
            configure(&ServerSettings::default(), root.path(), "node").unwrap();
            fs::read(root.path().join("pki/kubelet-self-signed.pem")).unwrap()
        };
        assert_eq!(signed(), signed());

        let settings = ServerSettings { tls_cert_file: root.path().join("absent.pem"), ..Default::default() };
        assert!(
            configure(&settings, root.path(), "node").unwrap_err().to_string().contains("absent.pem as tlsCertFile")
        );
    }
}
