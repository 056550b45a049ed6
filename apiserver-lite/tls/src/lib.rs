//! How a component judges the certificate of a peer, where rustls's own rules are not those of Kubernetes.
//!
//! [`Bundle`] trusts what a CA bundle vouches for, and [`KeyHolder`] trusts any certificate. With both, the peer must
//! sign the handshake with its certificate's key.

use std::{net::IpAddr, sync::Arc};

use rustls::{
    CertificateError, ClientConfig, ConfigBuilder, DigitallySignedStruct, DistinguishedName, Error, RootCertStore,
    SignatureScheme,
    client::{
        WantsClientCert,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key},
    pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, UnixTime},
    server::{
        ParsedCertificate,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
};
use x509_parser::{certificate::X509Certificate, extensions::GeneralName};

#[expect(deprecated, reason = "ring lacks post-quantum key exchange, but it is the one provider in this workspace")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// The start of a client's configuration.
pub fn client(verifier: Arc<dyn ServerCertVerifier>) -> Result<ConfigBuilder<ClientConfig, WantsClientCert>, Error> {
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    Ok(builder.dangerous().with_custom_certificate_verifier(verifier))
}

/// A certificate's alternative name, if it is a DNS name or an address.
pub fn host(name: &GeneralName) -> Option<String> {
    match *name {
        GeneralName::DNSName(name) => Some(name.into()),
        GeneralName::IPAddress(bytes) => {
            let address = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
            address.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok().map(|ip| ip.to_string())
        }
        _ => None,
    }
}

/// Accepts any certificate from a peer that holds its key.
#[derive(Debug)]
pub struct KeyHolder {
    algorithms: WebPkiSupportedAlgorithms,
    hints: Vec<DistinguishedName>,
}

impl KeyHolder {
    /// `hints` are the authorities whose certificates a server asks its clients for.
    pub fn new(hints: Vec<DistinguishedName>) -> Arc<Self> {
        Arc::new(Self { algorithms: provider().signature_verification_algorithms, hints })
    }
}

/// Accepts a server that one of some certificates has signed for, or that shows one of them itself. The second is how
/// a self-signed certificate is usually deployed, and rustls alone refuses it if it is marked as an authority.
#[derive(Debug)]
pub struct Bundle {
    algorithms: WebPkiSupportedAlgorithms,
    roots: RootCertStore,
    members: Vec<CertificateDer<'static>>,
}

impl Bundle {
    /// `None` if there is no usable certificate among them.
    pub fn new(members: Vec<CertificateDer<'static>>) -> Option<Arc<Self>> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(members.iter().cloned());
        let algorithms = provider().signature_verification_algorithms;
        (!roots.is_empty()).then(|| Arc::new(Self { algorithms, roots, members }))
    }
}

fn parse(certificate: &[u8]) -> Result<X509Certificate<'_>, Error> {
    Ok(x509_parser::parse_x509_certificate(certificate).map_err(|_| CertificateError::BadEncoding)?.1)
}

/// Taken out by a parser that also reads version 1 certificates, which `openssl x509 -req` makes and rustls refuses.
fn public_key(certificate: &[u8]) -> Result<SubjectPublicKeyInfoDer<'_>, Error> {
    Ok(parse(certificate)?.tbs_certificate.subject_pki.raw.into())
}

fn check_time(certificate: &[u8], now: UnixTime) -> Result<(), Error> {
    let (certificate, now) = (parse(certificate)?, i64::try_from(now.as_secs()).unwrap_or(i64::MAX));
    match certificate.validity() {
        validity if now < validity.not_before.timestamp() => Err(CertificateError::NotValidYet.into()),
        validity if now > validity.not_after.timestamp() => Err(CertificateError::Expired.into()),
        _ => Ok(()),
    }
}

/// The half that every verifier spells alike.
macro_rules! verify_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let key = public_key(certificate)?;
            let key = webpki::RawPublicKeyEntity::try_from(&key).map_err(|_| CertificateError::BadEncoding)?;
            // In this version a scheme does not name the curve, so it stands for several algorithms.
            let schemes = self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
            let mut algorithms = schemes.flat_map(|(_, algorithms)| algorithms.iter());
            if algorithms.any(|algorithm| key.verify_signature(*algorithm, message, signed.signature()).is_ok()) {
                return Ok(HandshakeSignatureValid::assertion());
            }
            Err(CertificateError::BadSignature.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature_with_raw_key(message, &public_key(certificate)?, signed, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.algorithms.supported_schemes()
        }
    };
}

impl ClientCertVerifier for KeyHolder {
    verify_signatures!();

    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.hints
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }
}

impl ServerCertVerifier for KeyHolder {
    verify_signatures!();

    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }
}

impl ServerCertVerifier for Bundle {
    verify_signatures!();

    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let parsed = ParsedCertificate::try_from(leaf)?;
        if self.members.iter().any(|member| **member == **leaf) {
            check_time(leaf, now)?;
        } else {
            verify_server_cert_signed_by_trust_anchor(&parsed, &self.roots, intermediates, now, self.algorithms.all)?;
        }
        verify_server_name(&parsed, name).map(|()| ServerCertVerified::assertion())
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair};
    use rustls::{
        ClientConnection, Connection, ServerConfig, ServerConnection,
        sign::{CertifiedKey, SingleCertAndKey},
    };

    use super::*;

    /// As `openssl req -x509` makes them.
    fn self_signed(name: &str, until: i32) -> (CertificateDer<'static>, KeyPair) {
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        let mut params = CertificateParams::new([name.to_owned()]).unwrap();
        (params.is_ca, params.not_after) =
            (IsCa::Ca(BasicConstraints::Unconstrained), rcgen::date_time_ymd(until, 1, 1));
        (params.self_signed(&key).unwrap().into(), key)
    }

    /// Whether a client that wants `hook` gets through a handshake, in TLS 1.2 and in 1.3.
    fn accepts(
        verifier: Arc<dyn ServerCertVerifier>,
        certificate: &CertificateDer<'static>,
        key: &KeyPair,
    ) -> [bool; 2] {
        let config = Arc::new(client(verifier).unwrap().with_no_client_auth());
        [&rustls::version::TLS12, &rustls::version::TLS13].map(|version| {
            let key = provider().key_provider.load_private_key(key.serialize_der().try_into().unwrap()).unwrap();
            let shown = Arc::new(SingleCertAndKey::from(CertifiedKey::new(vec![certificate.clone()], key)));
            let server = ServerConfig::builder_with_provider(provider()).with_protocol_versions(&[version]).unwrap();
            let server = ServerConnection::new(server.with_no_client_auth().with_cert_resolver(shown).into());
            let client = ClientConnection::new(config.clone(), "hook".try_into().unwrap());
            let (mut speaker, mut listener) = (Connection::from(client.unwrap()), Connection::from(server.unwrap()));
            (0..4).all(|_| {
                let mut flight = Vec::new();
                while speaker.wants_write() {
                    speaker.write_tls(&mut flight).unwrap();
                }
                listener.read_tls(&mut flight.as_slice()).unwrap();
                std::mem::swap(&mut speaker, &mut listener);
                speaker.process_new_packets().is_ok()
            })
        })
    }

    #[test]
    fn any_certificate_will_do_but_only_with_its_key() {
        let ((certificate, key), (_, other_key)) = (self_signed("other", 2000), self_signed("other", 2000));
        assert_eq!(accepts(KeyHolder::new(Vec::new()), &certificate, &key), [true; 2]);
        assert_eq!(accepts(KeyHolder::new(Vec::new()), &certificate, &other_key), [false; 2]);
    }

    #[test]
    fn a_member_of_the_bundle_may_serve_under_its_own_name_and_in_its_time() {
        let servers = [("hook", 3000), ("other", 3000), ("hook", 2000), ("hook", 3000)]
            .map(|(name, until)| self_signed(name, until));
        let bundle = Bundle::new(servers[..3].iter().map(|(certificate, _)| certificate.clone()).collect()).unwrap();
        let verdicts = servers.map(|(certificate, key)| accepts(bundle.clone(), &certificate, &key));
        assert_eq!(verdicts, [[true; 2], [false; 2], [false; 2], [false; 2]]);
    }
}
