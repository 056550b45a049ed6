//! A certificate authority, and the DER of the certificates that it issues (RFC 5280).
//!
//! rcgen cannot do this job: it keeps one organization of a subject that has several, which are a user's groups, and
//! cannot read the RSA keys that kubeadm and openssl write.

use std::path::Path;

use anyhow::{Context, bail, ensure};
use jiff::Timestamp;
use ring::digest::{SHA256, digest};
use rustls::SignatureScheme;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, Signer as KeySigner};
use x509_parser::prelude::{ParsedExtension, parse_x509_certificate};
use yasna::models::ObjectIdentifier;
use yasna::tags::{TAG_GENERALIZEDTIME, TAG_UTCTIME};
use yasna::{DERWriter, Tag, construct_der};

use super::request::{DIGITAL_SIGNATURE, KEY_ENCIPHERMENT, Request, Signer};

const ALGORITHMS: [(SignatureScheme, &[u64]); 4] = [
    (SignatureScheme::ECDSA_NISTP256_SHA256, &[1, 2, 840, 10045, 4, 3, 2]),
    (SignatureScheme::ECDSA_NISTP384_SHA384, &[1, 2, 840, 10045, 4, 3, 3]),
    (SignatureScheme::RSA_PKCS1_SHA256, &[1, 2, 840, 113_549, 1, 1, 11]),
    (SignatureScheme::ED25519, &[1, 3, 101, 112]),
];
const SERVER_AUTH: &[u64] = &[1, 3, 6, 1, 5, 5, 7, 3, 1];
const CLIENT_AUTH: &[u64] = &[1, 3, 6, 1, 5, 5, 7, 3, 2];
/// The last arcs of the extensions under 2.5.29.
const KEY_USAGE: u64 = 15;
const ALTERNATIVE_NAMES: u64 = 17;
const BASIC_CONSTRAINTS: u64 = 19;
const AUTHORITY_KEY: u64 = 35;
const EXTENDED_KEY_USAGE: u64 = 37;
const EMPTY_SEQUENCE: [u8; 2] = [0x30, 0];
/// From the year 2050 on, times are written with their century.
const YEAR_2050: i64 = 2_524_608_000;

pub(super) struct Authority {
    key: Box<dyn KeySigner>,
    /// In DER, as is `name`.
    algorithm: Vec<u8>,
    name: Vec<u8>,
    key_id: Option<Vec<u8>>,
    expires: Timestamp,
}

impl Authority {
    pub(super) fn load(certificate: &Path, key: &Path) -> anyhow::Result<Self> {
        let read = || Self::parse(&keelson_conventions::read_text(certificate)?, &keelson_conventions::read_text(key)?);
        read().with_context(|| format!("cannot sign with {} and {}", certificate.display(), key.display()))
    }

    pub(super) fn parse(certificate: &str, key: &str) -> anyhow::Result<Self> {
        let der = CertificateDer::from_pem_slice(certificate.as_bytes()).context("there is no PEM certificate")?;
        let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).ok().context("there is no PEM private key")?;
        let key = rustls::crypto::ring::sign::any_supported_type(&key)?;
        CertifiedKey::new(vec![der.clone()], key.clone()).keys_match().context("the key is not the certificate's")?;
        let usable = ALGORITHMS.iter().find_map(|(scheme, id)| Some((key.choose_scheme(&[*scheme])?, *id)));
        let Some((key, id)) = usable else { bail!("the key is not RSA, P-256, P-384 or Ed25519") };
        let (_, parsed) = parse_x509_certificate(&der)?;
        ensure!(parsed.is_ca(), "the certificate is not an authority's");
        let key_id = parsed.extensions().iter().find_map(|extension| match extension.parsed_extension() {
            ParsedExtension::SubjectKeyIdentifier(id) => Some(id.0.to_vec()),
            _ => None,
        });
        let null = (key.scheme() == SignatureScheme::RSA_PKCS1_SHA256).then(|| construct_der(|to| to.write_null()));
        Ok(Self {
            algorithm: sequence([object_id(id)].into_iter().chain(null)),
            name: parsed.subject().as_raw().to_vec(),
            expires: Timestamp::from_second(parsed.validity().not_after.timestamp()).unwrap_or(Timestamp::MAX),
            key,
            key_id,
        })
    }

    /// Returns PEM. The serial number comes from `unique`, and no certificate outlives its authority.
    pub(super) fn issue(
        &self,
        request: &Request,
        unique: &str,
        (start, end): (Timestamp, Timestamp),
        now: Timestamp,
    ) -> anyhow::Result<String> {
        ensure!(now < self.expires, "the signing authority expired at {}", self.expires);
        let serial = digest(&SHA256, unique.as_bytes());
        let content = sequence([
            explicit(0, &construct_der(|to| to.write_u8(2))),
            construct_der(|to| to.write_bigint_bytes(&serial.as_ref()[..16], true)),
            self.algorithm.clone(),
            self.name.clone(),
            sequence([time(start), time(end.min(self.expires))]),
            request.subject.clone(),
            request.public_key.clone(),
            explicit(3, &sequence(self.extensions(request))),
        ]);
        let signature = self.key.sign(&content)?;
        let signature = construct_der(|to| to.write_bitvec_bytes(&signature, 8 * signature.len()));
        let certificate = pem::Pem::new("CERTIFICATE", sequence([content, self.algorithm.clone(), signature]));
        Ok(pem::encode_config(&certificate, pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF)))
    }

    fn extensions(&self, request: &Request) -> impl Iterator<Item = Vec<u8>> {
        let bit = |usage, mask: u8| if request.has_usage(usage) { mask } else { 0 };
        let bits = bit(DIGITAL_SIGNATURE, 0x80) | bit(KEY_ENCIPHERMENT, 0x20);
        let usage = |to: DERWriter| to.write_bitvec_bytes(&[bits], 8 - bits.trailing_zeros() as usize);
        let purpose = if request.signer == Signer::KubeletServing { SERVER_AUTH } else { CLIENT_AUTH };
        let is_nameless = request.subject == EMPTY_SEQUENCE;
        let extensions = [
            (bits != 0).then(|| extension(KEY_USAGE, true, &construct_der(usage))),
            Some(extension(EXTENDED_KEY_USAGE, false, &sequence([object_id(purpose)]))),
            Some(extension(BASIC_CONSTRAINTS, true, &EMPTY_SEQUENCE)),
            self.key_id.as_ref().map(|id| extension(AUTHORITY_KEY, false, &sequence([implicit(Tag::context(0), id)]))),
            request.alternative_names.as_ref().map(|names| extension(ALTERNATIVE_NAMES, is_nameless, names)),
        ];
        extensions.into_iter().flatten()
    }
}

fn sequence(parts: impl IntoIterator<Item = Vec<u8>>) -> Vec<u8> {
    construct_der(|to| to.write_sequence(|to| parts.into_iter().for_each(|part| to.next().write_der(&part))))
}

fn explicit(number: u64, der: &[u8]) -> Vec<u8> {
    construct_der(|to| to.write_tagged(Tag::context(number), |to| to.write_der(der)))
}

fn implicit(tag: Tag, bytes: &[u8]) -> Vec<u8> {
    construct_der(|to| to.write_tagged_implicit(tag, |to| to.write_bytes(bytes)))
}

fn object_id(arcs: &[u64]) -> Vec<u8> {
    construct_der(|to| to.write_oid(&ObjectIdentifier::from_slice(arcs)))
}

fn extension(arc: u64, critical: bool, der: &[u8]) -> Vec<u8> {
    let critical = critical.then(|| construct_der(|to| to.write_bool(true)));
    sequence([object_id(&[2, 5, 29, arc])].into_iter().chain(critical).chain([construct_der(|to| to.write_bytes(der))]))
}

fn time(time: Timestamp) -> Vec<u8> {
    let (tag, format) = if time.as_second() < YEAR_2050 {
        (TAG_UTCTIME, "%y%m%d%H%M%SZ")
    } else {
        (TAG_GENERALIZEDTIME, "%Y%m%d%H%M%SZ")
    };
    implicit(tag, time.strftime(format).to_string().as_bytes())
}
