//! One admission webhook, and the requests that it wants to see.

use std::time::Duration;

use anyhow::Context;
use keelson_schema::Expression;
use serde_json::{Value, json};

use super::{Keyring, Phase, Verdict, review_version};
use crate::{json::Json, matching::Matcher, remote::Remote, store::Store};

pub(crate) struct Hook {
    pub(crate) name: String,
    pub(crate) configuration: String,
    pub(crate) phase: Phase,
    pub(crate) fails_open: bool,
    /// Whether it wants a second look when the object changes after its first.
    pub(crate) is_reinvoked: bool,
    pub(crate) remote: Remote,
    pub(crate) matcher: Matcher,
    pub(crate) conditions: Vec<Expression>,
    review_version: String,
    time: Duration,
}

impl Hook {
    /// `source` has been validated, and has its defaults.
    pub(super) fn new(phase: Phase, configuration: &str, source: &Value, keyring: &Keyring) -> Self {
        let condition = |entry: &Value| Expression::stored(entry["expression"].text(), Expression::ADMISSION);
        Self {
            name: source["name"].text().to_owned(),
            configuration: configuration.to_owned(),
            phase,
            fails_open: source["failurePolicy"] == "Ignore",
            is_reinvoked: source["reinvocationPolicy"] == "IfNeeded",
            remote: Remote::webhook(&source["clientConfig"], |host, port| keyring.credentials(phase, host, port)),
            matcher: Matcher::of_webhook(source),
            conditions: source["matchConditions"].items().iter().map(condition).collect(),
            review_version: review_version("admission.k8s.io", &source["admissionReviewVersions"]),
            time: Duration::from_secs(source["timeoutSeconds"].as_u64().unwrap_or(10)),
        }
    }

    pub(crate) async fn ask(&self, store: &Store, mut request: Value) -> anyhow::Result<Verdict> {
        request.set(&["uid"], uuid::Uuid::new_v4().to_string());
        let mut review = json!({"apiVersion": self.review_version, "kind": "AdmissionReview"});
        review.set(&["request"], request);
        let answer = self.remote.post(store, &review, self.time).await.context("failed to call webhook")?;
        Verdict::read(self.phase, &review, &answer).context("received invalid webhook response")
    }
}
