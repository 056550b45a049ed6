//! What a certificate signing request asks for, and whether its signer allows that.

use jiff::Timestamp;
use k8s_openapi::api::certificates::v1::{CertificateSigningRequest, CertificateSigningRequestCondition};
use serde_json::{Value, json};
use x509_parser::cri_attributes::ParsedCriAttribute;
use x509_parser::oid_registry::OID_X509_EXT_SUBJECT_ALT_NAME;
use x509_parser::pem::parse_x509_pem;
use x509_parser::prelude::{AttributeTypeAndValue, FromDer, ParsedExtension, X509CertificationRequest};

pub(super) const NODE_PREFIX: &str = "system:node:";
pub(super) const KEY_ENCIPHERMENT: &str = "key encipherment";
pub(super) const DIGITAL_SIGNATURE: &str = "digital signature";

/// The signers that are built in. Requests to any other are somebody else's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Signer {
    Client,
    KubeletClient,
    KubeletServing,
}

impl Signer {
    pub(super) fn of(object: &CertificateSigningRequest) -> Option<Self> {
        match object.spec.signer_name.as_str() {
            "kubernetes.io/kube-apiserver-client" => Some(Self::Client),
            "kubernetes.io/kube-apiserver-client-kubelet" => Some(Self::KubeletClient),
            "kubernetes.io/kubelet-serving" => Some(Self::KubeletServing),
            _ => None,
        }
    }

    fn purpose(self) -> &'static str {
        if self == Self::KubeletServing { "server auth" } else { "client auth" }
    }
}

/// A request that its key has signed and its signer allows.
pub(super) struct Request {
    pub signer: Signer,
    pub usages: Vec<String>,
    pub common_name: String,
    /// The DNS names and IP addresses asked for. `None` stands for a name of any other sort.
    pub hosts: Vec<Option<String>>,
    /// These three go into the certificate as they are, in DER. No other extension does, so none makes an authority.
    pub subject: Vec<u8>,
    pub public_key: Vec<u8>,
    pub alternative_names: Option<Vec<u8>>,
    groups: Vec<String>,
}

impl Request {
    pub(super) fn read(object: &CertificateSigningRequest, signer: Signer) -> Result<Self, String> {
        let unreadable = "the request is not a PEM certificate request";
        let (_, pem) = parse_x509_pem(&object.spec.request.0).map_err(|_| unreadable)?;
        let (_, parsed) = X509CertificationRequest::from_der(&pem.contents).map_err(|_| unreadable)?;
        parsed.verify_signature().map_err(|error| format!("the request's signature cannot be verified: {error}"))?;
        let info = &parsed.certification_request_info;
        let mut extensions = info.iter_attributes().flat_map(|attribute| match attribute.parsed_attribute() {
            ParsedCriAttribute::ExtensionRequest(requested) => requested.extensions.as_slice(),
            _ => &[],
        });
        let names = extensions.find(|extension| extension.oid == OID_X509_EXT_SUBJECT_ALT_NAME);
        let hosts = match names.map(|names| names.parsed_extension()) {
            None => Vec::new(),
            Some(ParsedExtension::SubjectAlternativeName(names)) => {
                names.general_names.iter().map(keelson_tls::host).collect()
            }
            Some(_) => return Err("the subject alternative names cannot be read".into()),
        };
        let text =
            |part: &AttributeTypeAndValue| part.as_str().map(String::from).map_err(|_| "the subject is not text");
        let common_names: Vec<_> = info.subject.iter_common_name().map(text).collect::<Result<_, _>>()?;
        if common_names.len() > 1 {
            return Err("the subject has more than one common name".into());
        }
        let request = Self {
            signer,
            usages: object.spec.usages.clone().unwrap_or_default(),
            common_name: common_names.concat(),
            hosts,
            subject: info.subject.as_raw().to_vec(),
            public_key: info.subject_pki.raw.to_vec(),
            alternative_names: names.map(|names| names.value.to_vec()),
            groups: info.subject.iter_organization().map(text).collect::<Result<_, _>>()?,
        };
        request.flaw().map_or(Ok(request), Err)
    }

    pub(super) fn has_usage(&self, usage: &str) -> bool {
        self.usages.iter().any(|asked| asked == usage)
    }

    fn flaw(&self) -> Option<String> {
        let purpose = self.signer.purpose();
        let allowed = [purpose, DIGITAL_SIGNATURE, KEY_ENCIPHERMENT];
        if let Some(usage) = self.usages.iter().find(|usage| !allowed.contains(&usage.as_str())) {
            return Some(format!("this signer does not allow the usage {usage:?}"));
        }
        if !self.has_usage(purpose) {
            return Some(format!("this signer needs the usage {purpose:?}"));
        }
        let flaw = match self.signer {
            Signer::Client => return None,
            _ if !self.has_usage(DIGITAL_SIGNATURE) => "this signer needs the usage \"digital signature\"",
            _ if self.groups != ["system:nodes"] => "subject organization is not system:nodes",
            _ if !self.common_name.starts_with(NODE_PREFIX) => "subject common name does not begin with system:node:",
            Signer::KubeletClient if !self.hosts.is_empty() => "subjectAltNames are not allowed",
            Signer::KubeletServing if self.hosts.is_empty() => "DNS or IP subjectAltName is required",
            _ if self.hosts.contains(&None) => "only DNS and IP subjectAltNames are allowed",
            _ => return None,
        };
        Some(flaw.into())
    }
}

pub(super) fn conditions(object: &CertificateSigningRequest) -> &[CertificateSigningRequestCondition] {
    object.status.as_ref().and_then(|status| status.conditions.as_deref()).unwrap_or_default()
}

pub(super) fn is(object: &CertificateSigningRequest, kind: &str) -> bool {
    conditions(object).iter().any(|condition| condition.type_ == kind && condition.status == "True")
}

pub(super) fn certificate(object: &CertificateSigningRequest) -> Option<&[u8]> {
    Some(object.status.as_ref()?.certificate.as_ref()?.0.as_slice()).filter(|pem| !pem.is_empty())
}

/// Whether nothing more will become of it.
pub(super) fn is_settled(object: &CertificateSigningRequest) -> bool {
    certificate(object).is_some() || is(object, "Denied") || is(object, "Failed")
}

/// The merge patch that adds a condition.
pub(super) fn with_condition(
    object: &CertificateSigningRequest,
    [kind, reason, message]: [&str; 3],
    now: Timestamp,
) -> Value {
    let time = format!("{now:.0}");
    let added = json!({"type": kind, "status": "True", "reason": reason, "message": message, "lastUpdateTime": time});
    let all: Vec<_> = conditions(object).iter().map(|condition| json!(condition)).chain([added]).collect();
    json!({"status": {"conditions": all}})
}
