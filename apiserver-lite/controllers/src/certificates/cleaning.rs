//! Deletes the certificate signing requests that nobody waits for any more.

use jiff::Timestamp;
use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use x509_parser::pem::parse_x509_pem;

use super::request;
use crate::observe::Object;
use crate::ownership::wake_self;
use crate::plan::{Controller, Pass, Plan, Step};
use crate::values::after;

pub(crate) const CLEANING: Controller = Controller {
    names: &["certificatesigningrequest-cleaner-controller", "csrcleaner"],
    component: "certificate-controller",
    serial: false,
    wake: |change, _, keys| wake_self::<CertificateSigningRequest>(change, keys),
    plan,
};

const SETTLED_SECONDS: i64 = 3600;
const UNSETTLED_SECONDS: i64 = 24 * 3600;

fn plan(pass: &Pass, plan: &mut Plan) {
    let Some(object) = pass.object::<CertificateSigningRequest>().filter(|it| !it.is_deleting()) else { return };
    let updates = request::conditions(object).iter().filter_map(|it| Some(it.last_update_time.as_ref()?.0));
    let kept = if request::is_settled(object) { SETTLED_SECONDS } else { UNSETTLED_SECONDS };
    let end = after(updates.max().unwrap_or(object.created()), kept);
    match request::certificate(object).and_then(expiry).map_or(end, |expiry| expiry.min(end)) {
        end if end <= pass.now => plan.push(Step::delete(object).if_unchanged(object)),
        end => plan.revisit(end),
    }
}

fn expiry(certificate: &[u8]) -> Option<Timestamp> {
    let (_, pem) = parse_x509_pem(certificate).ok()?;
    Timestamp::from_second(pem.parse_x509().ok()?.validity().not_after.timestamp()).ok()
}
