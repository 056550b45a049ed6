//! What an admission webhook's answer means.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::Value;

use super::Phase;
use crate::{json::Json, status::Status};

#[derive(Debug)]
pub(crate) struct Verdict {
    /// The `Status` that a webhook gave with its refusal, which may be null.
    refusal: Option<Value>,
    /// The operations of a JSON patch.
    pub(crate) patch: Vec<Value>,
    pub(crate) warnings: Vec<String>,
    /// For the audit log.
    pub(crate) annotations: BTreeMap<String, String>,
}

impl Verdict {
    pub(super) fn read(phase: Phase, review: &Value, answer: &Value) -> anyhow::Result<Self> {
        let response = &answer["response"];
        ensure!(response.is_object(), "webhook response was absent");
        if review["apiVersion"] == "admission.k8s.io/v1" {
            check_form(phase, review, answer)?;
        }
        let allowed = Option::<bool>::deserialize(&response["allowed"]).context("response.allowed")? == Some(true);
        let patch = match response["patch"].text() {
            encoded if encoded.is_empty() || !allowed || phase == Phase::Validating => None,
            encoded => {
                let decode = || anyhow::Ok(serde_json::from_slice::<Option<_>>(&BASE64_STANDARD.decode(encoded)?)?);
                decode().context("response.patch is not a JSON patch in base64")?
            }
        };
        Ok(Self {
            refusal: (!allowed).then(|| response["status"].clone()),
            patch: patch.unwrap_or_default(),
            warnings: response["warnings"].texts(),
            annotations: Deserialize::deserialize(&response["auditAnnotations"]).unwrap_or_default(),
        })
    }

    /// What the client is told if the webhook said no.
    pub(crate) fn refusal(&self, hook: &str) -> Option<Status> {
        let status = self.refusal.as_ref()?;
        let why = [&status["message"], &status["reason"]].into_iter().map(Json::text).find(|why| !why.is_empty());
        let message = match why {
            Some(why) => format!("admission webhook {hook:?} denied the request: {why}"),
            None => format!("admission webhook {hook:?} denied the request without explanation"),
        };
        Some(Status::relayed(status, message))
    }
}

/// What the first version of the review left open.
fn check_form(phase: Phase, review: &Value, answer: &Value) -> anyhow::Result<()> {
    let (response, uid) = (&answer["response"], &review["request"]["uid"]);
    ensure!(response["uid"] == *uid, "expected response.uid={uid}, got {}", response["uid"]);
    for field in ["apiVersion", "kind"] {
        ensure!(answer[field] == review[field], "expected {field}={}, got {}", review[field], answer[field]);
    }
    let has_patch = !response["patch"].is_null() && response["patch"] != "";
    if has_patch || !response["patchType"].is_null() {
        ensure!(phase == Phase::Mutating, "validating webhook may not return response.patch");
        ensure!(response["patchType"] == "JSONPatch", "response.patch needs response.patchType=\"JSONPatch\"");
        ensure!(has_patch && response["patch"].is_string(), "response.patchType needs response.patch, in base64");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(phase: Phase, version: &str, response: Value) -> anyhow::Result<Verdict> {
        let head = |part: &str, content| json!({"apiVersion": format!("admission.k8s.io/{version}"), "kind": "AdmissionReview", part: content});
        Verdict::read(phase, &head("request", json!({"uid": "1"})), &head("response", response))
    }

    #[test]
    fn an_answer_that_breaks_the_protocol_is_a_failure_and_not_a_verdict() {
        for (phase, response, cause) in [
            (Phase::Mutating, Value::Null, "absent"),
            (Phase::Mutating, json!({"uid": "2", "allowed": true}), "expected response.uid"),
            (Phase::Mutating, json!({"uid": "1", "allowed": "true"}), "response.allowed"),
            (Phase::Mutating, json!({"uid": "1", "allowed": true, "patch": "W10="}), "patchType"),
            (
                Phase::Mutating,
                json!({"uid": "1", "allowed": true, "patch": "e30=", "patchType": "JSONPatch"}),
                "not a JSON patch",
            ),
            (
                Phase::Validating,
                json!({"uid": "1", "allowed": true, "patch": "W10=", "patchType": "JSONPatch"}),
                "may not",
            ),
        ] {
            let error = read(phase, "v1", response).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
        assert!(read(Phase::Mutating, "v1beta1", json!({"allowed": true, "patch": "W10="})).is_ok());
    }

    #[test]
    fn a_refusal_is_never_passed_on_as_a_success() {
        for (status, code, ending) in [
            (Value::Null, 400, "without explanation"),
            (json!({"code": 200, "reason": "TooBig"}), 400, "request: TooBig"),
            (json!({"code": 403, "reason": "Forbidden", "message": "no"}), 403, "request: no"),
        ] {
            let refusal =
                read(Phase::Validating, "v1", json!({"uid": "1", "status": status})).unwrap().refusal("h").unwrap();
            assert_eq!(refusal.code(), code);
            assert!(refusal.to_string().ends_with(ending), "{refusal}");
        }
    }
}
