//! Issues a certificate for each approved request to a built-in signer.

use std::path::PathBuf;

use anyhow::ensure;
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use serde_json::json;

use super::authority::Authority;
use super::request::{self, Request, Signer};
use crate::observe::Object;
use crate::ownership::wake_self;
use crate::plan::{Controller, Pass, Plan, Step};
use crate::values::after;

pub(crate) const SIGNING: Controller = Controller {
    names: &["certificatesigningrequest-signing-controller", "csrsigning"],
    component: "certificate-controller",
    serial: false,
    wake: |change, _, keys| wake_self::<CertificateSigningRequest>(change, keys),
    plan,
};

/// A certificate starts this early, for machines whose clocks are behind.
const BACKDATE_SECONDS: i64 = 300;
/// The backdating is taken out of a lifetime of at least this, and added to a shorter one.
const LONG_SECONDS: i64 = 8 * 3600;

#[derive(clap::Args, Debug)]
pub(crate) struct SigningOptions {
    /// The authority that issues certificates for the built-in signers; without one, none is issued
    #[arg(long, value_name = "FILE", requires = "cluster_signing_key_file")]
    cluster_signing_cert_file: Option<PathBuf>,
    /// Its key
    #[arg(long, value_name = "FILE", requires = "cluster_signing_cert_file")]
    cluster_signing_key_file: Option<PathBuf>,
    /// Another authority for kubernetes.io/kubelet-serving
    #[arg(long, value_name = "FILE", requires = "cluster_signing_kubelet_serving_key_file")]
    cluster_signing_kubelet_serving_cert_file: Option<PathBuf>,
    /// Its key
    #[arg(long, value_name = "FILE", requires = "cluster_signing_kubelet_serving_cert_file")]
    cluster_signing_kubelet_serving_key_file: Option<PathBuf>,
    /// Another authority for kubernetes.io/kube-apiserver-client-kubelet
    #[arg(long, value_name = "FILE", requires = "cluster_signing_kubelet_client_key_file")]
    cluster_signing_kubelet_client_cert_file: Option<PathBuf>,
    /// Its key
    #[arg(long, value_name = "FILE", requires = "cluster_signing_kubelet_client_cert_file")]
    cluster_signing_kubelet_client_key_file: Option<PathBuf>,
    /// Another authority for kubernetes.io/kube-apiserver-client
    #[arg(long, value_name = "FILE", requires = "cluster_signing_kube_apiserver_client_key_file")]
    cluster_signing_kube_apiserver_client_cert_file: Option<PathBuf>,
    /// Its key
    #[arg(long, value_name = "FILE", requires = "cluster_signing_kube_apiserver_client_cert_file")]
    cluster_signing_kube_apiserver_client_key_file: Option<PathBuf>,
    /// The longest life of an issued certificate
    #[arg(long, value_name = "DURATION", default_value = "8760h")]
    cluster_signing_duration: SignedDuration,
}

/// The authority of each built-in signer.
#[derive(Default)]
pub(crate) struct Signers {
    pub(super) authorities: Vec<(Signer, Authority)>,
    pub(super) longest_seconds: i64,
}

impl SigningOptions {
    pub(crate) fn load(&self) -> anyhow::Result<Signers> {
        let longest_seconds = self.cluster_signing_duration.as_secs();
        ensure!(longest_seconds > 0, "--cluster-signing-duration must be at least a second");
        let common = self.cluster_signing_cert_file.as_ref().zip(self.cluster_signing_key_file.as_ref());
        let mut authorities = Vec::new();
        for (signer, certificate, key) in [
            (
                Signer::KubeletServing,
                &self.cluster_signing_kubelet_serving_cert_file,
                &self.cluster_signing_kubelet_serving_key_file,
            ),
            (
                Signer::KubeletClient,
                &self.cluster_signing_kubelet_client_cert_file,
                &self.cluster_signing_kubelet_client_key_file,
            ),
            (
                Signer::Client,
                &self.cluster_signing_kube_apiserver_client_cert_file,
                &self.cluster_signing_kube_apiserver_client_key_file,
            ),
        ] {
            if let Some((certificate, key)) = certificate.as_ref().zip(key.as_ref()).or(common) {
                authorities.push((signer, Authority::load(certificate, key)?));
            }
        }
        Ok(Signers { authorities, longest_seconds })
    }
}

impl Signers {
    fn validity(&self, asked_seconds: Option<i32>, now: Timestamp) -> (Timestamp, Timestamp) {
        let seconds = asked_seconds.map_or(self.longest_seconds, i64::from).min(self.longest_seconds);
        let start = after(now, -BACKDATE_SECONDS);
        (start, after(if seconds < LONG_SECONDS { now } else { start }, seconds))
    }
}

fn plan(pass: &Pass, plan: &mut Plan) {
    let is_due = |object: &&CertificateSigningRequest| request::is(object, "Approved") && !request::is_settled(object);
    let Some(object) = pass.object::<CertificateSigningRequest>().filter(is_due) else { return };
    let signers = &pass.settings.signers;
    let Some((signer, authority)) = signers.authorities.iter().find(|(it, _)| Some(*it) == Signer::of(object)) else {
        return;
    };
    let patch = match Request::read(object, *signer) {
        Err(flaw) => request::with_condition(object, ["Failed", "SignerValidationFailure", &flaw], pass.now),
        Ok(request) => {
            let validity = signers.validity(object.spec.expiration_seconds, pass.now);
            match authority.issue(&request, object.uid(), validity, pass.now) {
                Ok(pem) => json!({"status": {"certificate": BASE64_STANDARD.encode(pem)}}),
                Err(error) => return plan.warning(object, "SigningFailed", format!("{error:#}")),
            }
        }
    };
    plan.push(Step::patch(object, patch).if_unchanged(object).through_status());
}
