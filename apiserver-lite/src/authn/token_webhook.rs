//! Asking a webhook whose token this is, with a TokenReview.

use std::{path::PathBuf, time::Duration};

use anyhow::Context;
use keelson_resources::User;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Identity, TokenError};
use crate::{
    json::{self, Json},
    limits,
    options::duration,
    remote::{Cache, Remote},
    store::Store,
};

#[derive(clap::Args, Debug)]
#[group(id = "token-webhook")]
pub(crate) struct Options {
    /// Kubeconfig of a webhook that is asked about tokens which nothing else knows
    #[arg(long)]
    authentication_token_webhook_config_file: Option<PathBuf>,
    /// Version of the TokenReviews that it is sent
    #[arg(long, default_value = "v1beta1", value_parser = ["v1", "v1beta1"])]
    authentication_token_webhook_version: String,
    /// How long its answers are remembered
    #[arg(long, default_value = "2m", value_parser = duration)]
    authentication_token_webhook_cache_ttl: Duration,
}

type Outcome = Result<(User, Vec<String>), TokenError>;

pub(super) struct TokenWebhook {
    remote: Remote,
    api_version: String,
    life: Duration,
    cache: Cache<Outcome>,
}

impl TokenWebhook {
    pub(super) fn new(options: &Options) -> anyhow::Result<Option<Self>> {
        let Some(file) = &options.authentication_token_webhook_config_file else { return Ok(None) };
        Ok(Some(Self {
            remote: Remote::from_kubeconfig(file)?,
            api_version: format!("authentication.k8s.io/{}", options.authentication_token_webhook_version),
            life: options.authentication_token_webhook_cache_ttl,
            cache: Cache::default(),
        }))
    }

    /// `own` is this server's audience, for which a token is good if the webhook names none.
    pub(super) async fn verify(&self, store: &Store, token: &str, audiences: &[String], own: &str) -> Outcome {
        let spec = json!({"token": token, "audiences": audiences});
        let review = json!({"apiVersion": self.api_version, "kind": "TokenReview", "metadata": {}, "spec": spec});
        let ask = async {
            let answer = self.remote.ask(store, &review, limits::REVIEW_TIME).await;
            match answer.and_then(|answer| read(&answer["status"], audiences, own)) {
                Ok(outcome) => (outcome, self.life),
                Err(cause) => {
                    tracing::warn!(cause = format!("{cause:#}"), "the token webhook failed");
                    (Err(TokenError::Unavailable("the token webhook".into())), Duration::ZERO)
                }
            }
        };
        self.cache.get(&json::encode(&review), ask).await
    }
}

/// An error means that the answer says nothing about the token, and is not to be remembered.
fn read(status: &Value, wanted: &[String], own: &str) -> anyhow::Result<Outcome> {
    status.as_object().context("the answer has no status")?;
    if status["authenticated"] != true {
        return Ok(Err(status["error"]
            .as_str()
            .map_or(TokenError::Invalid, |why| TokenError::Refused(why.to_owned()))));
    }
    let mut given = status["audiences"].texts();
    if given.is_empty() {
        given.push(own.to_owned());
    }
    let audiences: Vec<_> = wanted.iter().filter(|audience| given.contains(audience)).cloned().collect();
    if audiences.is_empty() {
        return Ok(Err(TokenError::Audience(given, wanted.to_vec())));
    }
    let info = &status["user"];
    let name = info["username"].as_str().filter(|name| !name.is_empty()).context("status.user has no username")?;
    let mut user = User::authenticated(name, info["groups"].items().iter().filter_map(Value::as_str));
    user.extra = Option::deserialize(&info["extra"]).context("status.user.extra")?.unwrap_or_default();
    Ok(Ok((user.with_uid(info["uid"].text()), audiences)))
}
