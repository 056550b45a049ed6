//! Asking a webhook whether a request is allowed, with a SubjectAccessReview.

use std::time::Duration;

use anyhow::ensure;
use keelson_resources::{Access, User};
use keelson_schema::{AccessReviews, Evaluation, Expression};
use serde_json::{Value, json};

use super::Decision;
use crate::{
    json::{self, Json},
    remote::{Cache, Remote},
    store::Store,
};

pub(super) struct Webhook {
    /// What messages call it.
    pub(super) title: String,
    pub(super) remote: Remote,
    pub(super) version: String,
    /// It is asked only if all hold.
    pub(super) conditions: Vec<Expression>,
    pub(super) time: Duration,
    /// Whether its failure is final, so that no later authorizer is asked.
    pub(super) fails_closed: bool,
    pub(super) allowed_life: Duration,
    pub(super) refused_life: Duration,
    pub(super) cache: Cache<Decision>,
}

impl Webhook {
    pub(super) async fn decide(&self, store: &Store, user: &User, access: &Access<'_>) -> Decision {
        match self.is_concerned(user, access) {
            Ok(true) => {}
            Ok(false) => return Decision::NoOpinion(String::new()),
            Err(why) => return Decision::Failed(format!("{} failed: {why}", self.title)),
        }
        let review = review(&self.version, user, access);
        let ask = async {
            match self.remote.ask(store, &review, self.time).await.and_then(|answer| read(&answer["status"])) {
                Ok(decision @ Decision::Allow(_)) => (decision, self.allowed_life),
                Ok(decision) => (decision, self.refused_life),
                Err(cause) => (Decision::Failed(format!("{} failed: {cause:#}", self.title)), Duration::ZERO),
            }
        };
        self.cache.get(&json::encode(&review), ask).await
    }

    fn is_concerned(&self, user: &User, access: &Access) -> Result<bool, String> {
        if self.conditions.is_empty() {
            return Ok(true);
        }
        // Unlike the webhook, a condition also sees the fields that are empty.
        let mut request = json!({"user": user.name, "uid": user.uid, "groups": user.groups, "extra": user.extra});
        attributes(access).into_iter().for_each(|(path, text)| request.set(&path, text));
        Evaluation::new(&[("request", &request)], &AccessReviews::default()).all_hold(&self.conditions)
    }
}

/// Each with its place in a review's `spec`.
fn attributes<'a>(access: &Access<'a>) -> Vec<([&'static str; 2], &'a str)> {
    let Access { verb, group, version, resource, subresource, namespace, name, path, .. } = *access;
    if let Some(path) = path {
        return vec![(["nonResourceAttributes", "verb"], verb), (["nonResourceAttributes", "path"], path)];
    }
    let fields = [
        ("verb", verb),
        ("group", group),
        ("version", version),
        ("resource", resource),
        ("subresource", subresource),
        ("namespace", namespace),
        ("name", name),
    ];
    fields.map(|(field, text)| (["resourceAttributes", field], text)).into()
}

fn review(version: &str, user: &User, access: &Access) -> Value {
    let mut spec = json!({"user": user.name, if version == "v1" { "groups" } else { "group" }: user.groups});
    let mut fill = |path: &[&str], text: &str| {
        if !text.is_empty() {
            spec.set(path, text);
        }
    };
    fill(&["uid"], &user.uid);
    attributes(access).into_iter().for_each(|(path, text)| fill(&path, text));
    if !user.extra.is_empty() {
        spec.set(&["extra"], json!(user.extra));
    }
    json!({"apiVersion": format!("authorization.k8s.io/{version}"), "kind": "SubjectAccessReview", "metadata": {}, "spec": spec})
}

fn read(status: &Value) -> anyhow::Result<Decision> {
    ensure!(status.is_object(), "the answer has no status");
    let reason = status["reason"].text().to_owned();
    Ok(match (status["denied"] == true, status["allowed"] == true) {
        (true, _) => Decision::Deny(reason),
        (false, true) => Decision::Allow(reason),
        (false, false) => Decision::NoOpinion(reason),
    })
}
