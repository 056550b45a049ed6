//! CertificateSigningRequests.

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use serde_json::{Value, json};
use x509_parser::certification_request::X509CertificationRequest;
use x509_parser::pem::parse_x509_pem;
use x509_parser::prelude::{AttributeTypeAndValue, FromDer};

use crate::check::Field;
use crate::json::{Json, JsonMut, timestamp};
use crate::rules::{Rules, Selectable, Update};
use crate::table::{AGE, NONE, Row, computed, duration, text};
use crate::{Subresource, User};

pub(crate) const RESOURCE: &str = "certificatesigningrequests.certificates.k8s.io";
const MIN_SECONDS: i64 = 600;
const VERDICTS: [&str; 2] = ["Approved", "Denied"];

pub(crate) static REQUEST: Rules = Rules {
    name: keelson_conventions::names::path_segment,
    create: record_requester,
    update,
    validate,
    validate_part: status,
    selectable: &[Selectable::path("spec.signerName")],
    columns: &[
        AGE,
        text("SignerName", "spec.signerName"),
        text("Requestor", "spec.username"),
        computed("RequestedDuration", |row| row.at("spec.expirationSeconds").as_i64().map_or(NONE.into(), duration)),
        computed("Condition", state),
    ],
    ..Rules::PLAIN
};

/// An approver judges by who asked, so that is never the requester's to say.
fn record_requester(request: &mut Value, user: &User, _: Timestamp) {
    let identity = [
        ("username", json!(user.name)),
        ("uid", json!(user.uid)),
        ("groups", json!(user.groups)),
        ("extra", json!(user.extra)),
    ];
    for (field, value) in identity {
        request.slot("spec").set(field, Some(value).filter(|value| !value.lacks("")));
    }
}

fn update(request: &mut Value, &Update { old, part, now }: &Update) {
    request.copy("spec", old);
    if part == Some(Subresource::Approval) {
        request.copy("status.certificate", old);
    }
    for condition in request.items_mut("status.conditions") {
        condition.fill("lastUpdateTime", timestamp(now));
        condition.fill("lastTransitionTime", timestamp(now));
    }
}

/// Whom a certificate would identify.
pub(crate) struct Subject {
    pub(crate) names: Vec<String>,
    pub(crate) groups: Vec<String>,
}

impl Subject {
    /// `None` if the object holds no readable request.
    pub(crate) fn of(request: &Value) -> Option<Self> {
        let bytes = BASE64_STANDARD.decode(request.text("spec.request")).ok()?;
        let (_, pem) = parse_x509_pem(&bytes).ok().filter(|(_, pem)| pem.label == "CERTIFICATE REQUEST")?;
        let (_, parsed) = X509CertificationRequest::from_der(&pem.contents).ok()?;
        let subject = &parsed.certification_request_info.subject;
        let text = |attribute: &AttributeTypeAndValue| attribute.as_str().ok().map(String::from);
        Some(Self {
            names: subject.iter_common_name().map(text).collect::<Option<_>>()?,
            groups: subject.iter_organization().map(text).collect::<Option<_>>()?,
        })
    }
}

fn validate(request: &Field) {
    let spec = request.field("spec");
    if Subject::of(request).is_none() {
        spec.field("request").invalid("PEM block type must be CERTIFICATE REQUEST");
    }
    spec.field("usages").require();
    let signer = spec.field("signerName");
    if signer.require() && signer.str().split('/').count() != 2 {
        signer.invalid("must be a fully qualified domain and path of the form 'example.com/signer-name'");
    }
    if let Some(seconds) = spec.present("expirationSeconds").filter(|seconds| seconds.int("") < MIN_SECONDS) {
        seconds.invalid("may not specify a duration less than 600 seconds (10 minutes)");
    }
}

fn status(request: &Field, part: Subresource) {
    let (conditions, old) = (request.field("status.conditions"), request.before());
    for kind in ["Approved", "Denied", "Failed"] {
        match (old.is(kind), request.is(kind)) {
            (true, false) => conditions.forbidden(format_args!("updates may not remove a condition of type {kind:?}")),
            (false, true) if part != Subresource::Approval && VERDICTS.contains(&kind) => {
                conditions.forbidden(format_args!("updates may not add a condition of type {kind:?}"));
            }
            _ => {}
        }
    }
    for verdict in conditions.each("").filter(|condition| VERDICTS.contains(&condition.text("type"))) {
        verdict.field("status").require_one_of(&["True"]);
    }
    if VERDICTS.iter().all(|verdict| request.is(verdict)) {
        conditions.invalid_as("Denied", "Approved and Denied conditions are mutually exclusive");
    }
    let certificate = request.field("status.certificate");
    if certificate.is_changed() && !certificate.before().is_null() {
        certificate.forbidden("updates may not modify existing certificate content");
    }
}

fn state(request: &Row) -> String {
    let verdict = VERDICTS.into_iter().rfind(|verdict| request.is(verdict)).unwrap_or("Pending");
    let failed = if request.is("Failed") { ",Failed" } else { "" };
    let issued = if request.lacks("status.certificate") { "" } else { ",Issued" };
    format!("{verdict}{failed}{issued}")
}
