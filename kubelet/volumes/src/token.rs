//! A pod's bound service account tokens, and when to renew them.

use std::time::Duration;

use k8s_openapi::api::authentication::v1::{BoundObjectReference, TokenRequest, TokenRequestSpec, TokenRequestStatus};
use k8s_openapi::api::core::v1::{Pod, ServiceAccount, ServiceAccountTokenProjection};
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use crate::error::{Error, Result};

const DEFAULT_LIFETIME_SECONDS: i64 = 3600;
const REQUEST_PATIENCE: Duration = Duration::from_secs(10);
pub(crate) const RETRY: Duration = Duration::from_secs(10);
const LONGEST_USE: Duration = Duration::from_secs(24 * 3600);

#[derive(Default)]
pub(crate) struct Tokens(Mutex<Vec<Token>>);

struct Token {
    projection: ServiceAccountTokenProjection,
    value: TokenRequestStatus,
    renew_at: Instant,
}

impl Tokens {
    /// The token for `projection`, renewed if it is due. While renewal fails, the old one is still the best there is.
    pub(crate) async fn get(
        &self,
        client: Option<&Client>,
        pod: &Pod,
        projection: &ServiceAccountTokenProjection,
    ) -> Result<TokenRequestStatus> {
        let is_fresh = |token: &&Token| token.projection == *projection && Instant::now() < token.renew_at;
        if let Some(token) = self.0.lock().iter().find(is_fresh) {
            return Ok(token.value.clone());
        }
        let answer = Box::pin(request(client, pod, projection)).await;
        let mut tokens = self.0.lock();
        let old = tokens.extract_if(.., |token| token.projection == *projection).last();
        let (value, wait) = match (answer, old) {
            (Ok(fresh), _) => fresh,
            (Err(error), None) => return Err(error),
            (Err(error), Some(old)) => {
                tracing::warn!(pod = pod.name_any(), %error, "keeping the old token");
                (old.value, RETRY)
            }
        };
        tokens.push(Token { projection: projection.clone(), value: value.clone(), renew_at: Instant::now() + wait });
        Ok(value)
    }

    pub(crate) fn next_renewal(&self) -> Option<Instant> {
        self.0.lock().iter().map(|token| token.renew_at).min()
    }
}

/// A new token, and how long to use it.
async fn request(
    client: Option<&Client>,
    pod: &Pod,
    projection: &ServiceAccountTokenProjection,
) -> Result<(TokenRequestStatus, Duration)> {
    let account = pod.spec.as_ref().and_then(|spec| spec.service_account_name.as_deref()).unwrap_or("default");
    let what = || format!("a token for service account {account:?}");
    let client = client.ok_or_else(|| Error::standalone(what()))?;
    let wanted = projection.expiration_seconds.unwrap_or(DEFAULT_LIFETIME_SECONDS);
    let bound_to = BoundObjectReference {
        api_version: Some("v1".into()),
        kind: Some("Pod".into()),
        name: pod.metadata.name.clone(),
        uid: pod.metadata.uid.clone(),
    };
    let spec = TokenRequestSpec {
        audiences: projection.audience.iter().filter(|audience| !audience.is_empty()).cloned().collect(),
        bound_object_ref: Some(bound_to),
        expiration_seconds: Some(wanted),
    };
    let accounts = Api::<ServiceAccount>::namespaced(client.clone(), &pod.namespace().unwrap_or_default());
    let (options, request) = (Default::default(), TokenRequest { spec, ..Default::default() });
    let unanswered = || Error::Fetch { what: what(), cause: "the API server gave no token".into() };
    let answer = timeout(REQUEST_PATIENCE, accounts.create_token_request(account, &options, &request)).await;
    let answer = answer.map_err(|_| unanswered())?.map_err(|error| Error::fetch(what(), &error))?;
    // The granted lifetime rather than the expiry date, so that the node's wall clock plays no part.
    let granted = answer.spec.expiration_seconds.unwrap_or(wanted).min(wanted);
    Ok((answer.status.ok_or_else(unanswered)?, time_of_use(granted, fastrand::f64())))
}

/// Four fifths of the lifetime and at most a day, less up to 10 s so that pods that start together drift apart.
fn time_of_use(lifetime_seconds: i64, jitter: f64) -> Duration {
    let lifetime = Duration::from_secs(lifetime_seconds.try_into().unwrap_or(0));
    (lifetime / 5 * 4).min(LONGEST_USE).saturating_sub(Duration::from_secs(10).mul_f64(jitter)).max(RETRY)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_are_renewed_well_before_they_expire_and_at_least_daily() {
        for (lifetime, jitter, seconds) in [(600, 0.0, 480), (600, 1.0, 470), (i64::MAX, 0.0, 86_400), (-1, 0.0, 10)] {
            assert_eq!(time_of_use(lifetime, jitter).as_secs(), seconds);
        }
    }
}
