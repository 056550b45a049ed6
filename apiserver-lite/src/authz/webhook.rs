//! Asking a webhook whether a request is allowed, with a SubjectAccessReview.

use std::time::Duration;

use anyhow::{Context, ensure};
use keelson_resources::{Access, User};
use serde_json::{Value, json};

use super::{Decision, Options};
use crate::{
    json::{self, Json},
    limits,
    remote::{Cache, Remote},
    store::Store,
};

pub(super) struct Webhook {
    remote: Remote,
    version: String,
    allowed_life: Duration,
    refused_life: Duration,
    cache: Cache<Decision>,
}

impl Webhook {
    pub(super) fn new(options: &Options) -> anyhow::Result<Self> {
        let file = options.authorization_webhook_config_file.as_deref();
        let file = file.context("the authorization mode Webhook needs --authorization-webhook-config-file")?;
        Ok(Self {
            remote: Remote::from_kubeconfig(file)?,
            version: options.authorization_webhook_version.clone(),
            allowed_life: options.authorization_webhook_cache_authorized_ttl,
            refused_life: options.authorization_webhook_cache_unauthorized_ttl,
            cache: Cache::default(),
        })
    }

    pub(super) async fn decide(&self, store: &Store, user: &User, access: &Access<'_>) -> Decision {
        let review = review(&self.version, user, access);
        let ask = async {
            match self.remote.ask(store, &review, limits::REVIEW_TIME).await.and_then(|answer| read(&answer["status"]))
            {
                Ok(decision @ Decision::Allow(_)) => (decision, self.allowed_life),
                Ok(decision) => (decision, self.refused_life),
                Err(cause) => {
                    (Decision::Failed(format!("the authorization webhook failed: {cause:#}")), Duration::ZERO)
                }
            }
        };
        self.cache.get(&json::encode(&review), ask).await
    }
}

fn review(version: &str, user: &User, access: &Access) -> Value {
    let mut spec = json!({"user": user.name, if version == "v1" { "groups" } else { "group" }: user.groups});
    let mut fill = |path: &[&str], text: &str| {
        if !text.is_empty() {
            spec.set(path, text);
        }
    };
    fill(&["uid"], &user.uid);
    let Access { verb, group, version: served, resource, subresource, namespace, name, path, .. } = *access;
    let attributes = if path.is_some() { "nonResourceAttributes" } else { "resourceAttributes" };
    for (field, text) in [
        ("verb", verb),
        ("path", path.unwrap_or_default()),
        ("group", group),
        ("version", served),
        ("resource", resource),
        ("subresource", subresource),
        ("namespace", namespace),
        ("name", name),
    ] {
        fill(&[attributes, field], text);
    }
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
