//! Who is asking, and whether they may. The API server decides both for tokens, and the second for certificates.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;
use std::time::Duration;

use http::header::AUTHORIZATION;
use http::{HeaderMap, StatusCode};
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec};
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec};
use kube::{Api, Client};
use parking_lot::Mutex;
use ring::digest::{SHA256, digest};
use tokio::time::{Instant, timeout};

use crate::ServerSettings;
use crate::reply::{Refusal, Result};
use crate::settings::{Authentication, Authorization, Mode};

const REVIEW_PATIENCE: Duration = Duration::from_secs(10);
const MAX_TOKEN_BYTES: usize = 32 << 10;
const CACHE_ENTRIES: usize = 1024;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct User {
    name: String,
    uid: Option<String>,
    groups: Vec<String>,
    extra: Option<BTreeMap<String, Vec<String>>>,
}

/// The subject of a client certificate that the TLS layer has verified.
#[derive(Clone)]
pub(crate) struct Certified {
    user: User,
    /// In Unix seconds. A connection may outlive its certificate.
    expires: i64,
}

impl Certified {
    pub(crate) fn by(certificate: &[u8]) -> Option<Self> {
        let (_, certificate) = x509_parser::parse_x509_certificate(certificate).ok()?;
        let subject = certificate.subject();
        let name = subject.iter_common_name().last()?.as_str().ok().filter(|name| !name.is_empty())?.to_owned();
        let organizations = subject.iter_organization().filter_map(|organization| organization.as_str().ok());
        let groups = organizations.chain(["system:authenticated"]).map(str::to_owned).collect();
        Some(Self {
            user: User { name, groups, ..User::default() },
            expires: certificate.validity().not_after.timestamp(),
        })
    }
}

/// A verb on this node, through any one of some subresources.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Permission {
    pub(crate) verb: &'static str,
    pub(crate) subresources: &'static [&'static str],
}

pub(crate) struct Access {
    authentication: Authentication,
    authorization: Authorization,
    node_name: String,
    client: Option<Client>,
    /// By the hash of the token.
    users: Cache<Vec<u8>, Option<User>>,
    decisions: Cache<(User, &'static str, &'static str), bool>,
}

impl Access {
    pub(crate) fn new(settings: &ServerSettings, node_name: &str, client: Option<Client>) -> Self {
        if client.is_none() && settings.authorization.mode == Mode::Webhook {
            tracing::warn!("without an API server nobody is authorized: set authorization.mode to AlwaysAllow");
        }
        Self {
            authentication: settings.authentication.clone(),
            authorization: settings.authorization.clone(),
            node_name: node_name.into(),
            client,
            users: Cache::default(),
            decisions: Cache::default(),
        }
    }

    pub(crate) async fn check(
        &self,
        certified: Option<Certified>,
        headers: &HeaderMap,
        wanted: Permission,
    ) -> Result<()> {
        let user = self.authenticate(certified, headers).await?;
        let user = user.ok_or_else(|| Refusal(StatusCode::UNAUTHORIZED, "Unauthorized".into()))?;
        for subresource in wanted.subresources {
            if self.authorization.mode == Mode::AlwaysAllow || self.allows(&user, wanted.verb, subresource).await? {
                return Ok(());
            }
        }
        let (name, verb, subresources) = (user.name, wanted.verb, wanted.subresources.join(" "));
        let message = format!("Forbidden (user={name}, verb={verb}, resource=nodes, subresource(s)=[{subresources}])");
        Err(Refusal(StatusCode::FORBIDDEN, message))
    }

    async fn authenticate(&self, certified: Option<Certified>, headers: &HeaderMap) -> Result<Option<User>> {
        if let Some(certified) = certified {
            return Ok((jiff::Timestamp::now().as_second() <= certified.expires).then_some(certified.user));
        }
        let credentials = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.trim().split_once(' '));
        match credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")) {
            // A wrong token is refused, not taken for no token.
            Some((_, token)) if self.authentication.webhook.is_enabled() => self.owner_of(token.trim()).await,
            _ => Ok(self.authentication.anonymous.enabled.then(|| User {
                name: "system:anonymous".into(),
                groups: vec!["system:unauthenticated".into()],
                ..User::default()
            })),
        }
    }

    async fn owner_of(&self, token: &str) -> Result<Option<User>> {
        let Some(client) = self.client.clone().filter(|_| token.len() <= MAX_TOKEN_BYTES) else { return Ok(None) };
        let key = digest(&SHA256, token.as_bytes()).as_ref().to_vec();
        if let Some(user) = self.users.get(&key) {
            return Ok(user);
        }
        let review =
            TokenReview { spec: TokenReviewSpec { token: Some(token.into()), audiences: None }, ..Default::default() };
        let status = ask("token review", Api::all(client).create(&Default::default(), &review)).await?.status;
        let user = status.filter(|status| status.authenticated == Some(true)).and_then(|status| status.user);
        let user = user.and_then(|it| {
            Some(User { name: it.username?, uid: it.uid, groups: it.groups.unwrap_or_default(), extra: it.extra })
        });
        self.users.insert(key, user.clone(), self.authentication.webhook.ttl());
        Ok(user)
    }

    async fn allows(&self, user: &User, verb: &'static str, subresource: &'static str) -> Result<bool> {
        let Some(client) = self.client.clone() else { return Ok(false) };
        let key = (user.clone(), verb, subresource);
        if let Some(allowed) = self.decisions.get(&key) {
            return Ok(allowed);
        }
        let attributes = ResourceAttributes {
            verb: Some(verb.into()),
            version: Some("v1".into()),
            resource: Some("nodes".into()),
            subresource: Some(subresource.into()),
            name: Some(self.node_name.clone()),
            ..Default::default()
        };
        let User { name, uid, groups, extra } = user.clone();
        let spec = SubjectAccessReviewSpec {
            user: Some(name),
            uid,
            groups: Some(groups),
            extra,
            resource_attributes: Some(attributes),
            non_resource_attributes: None,
        };
        let review = SubjectAccessReview { spec, ..Default::default() };
        let status = ask("access review", Api::all(client).create(&Default::default(), &review)).await?.status;
        let allowed = status.is_some_and(|status| status.allowed);
        self.decisions.insert(key, allowed, self.authorization.webhook.ttl(allowed));
        Ok(allowed)
    }
}

/// The cause goes to the log only, since the caller is not yet known to be trusted.
async fn ask<T>(what: &str, review: impl Future<Output = kube::Result<T>>) -> Result<T> {
    let cause = match timeout(REVIEW_PATIENCE, review).await {
        Ok(Ok(answer)) => return Ok(answer),
        Ok(Err(error)) => keelson_client::describe(&error),
        Err(_) => "timed out".into(),
    };
    tracing::warn!(cause, "the API server gave no {what}");
    Err(Refusal::internal(format!("the API server gave no {what}")))
}

/// Entries expire, and a flood of new keys cannot make it grow.
struct Cache<K, V>(Mutex<HashMap<K, (V, Instant)>>);

impl<K, V> Default for Cache<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash, V: Clone> Cache<K, V> {
    fn get(&self, key: &K) -> Option<V> {
        self.0.lock().get(key).filter(|(_, expiry)| Instant::now() < *expiry).map(|(value, _)| value.clone())
    }

    fn insert(&self, key: K, value: V, ttl: Duration) {
        let mut entries = self.0.lock();
        if entries.len() >= CACHE_ENTRIES {
            let soonest = entries.values().map(|(_, expiry)| *expiry).min().max(Some(Instant::now()));
            entries.retain(|_, (_, expiry)| Some(*expiry) > soonest);
        }
        entries.insert(key, (value, Instant::now() + ttl));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use kube::client::Body;
    use serde_json::{Value, json};

    use super::*;

    const STATS: Permission = Permission { verb: "get", subresources: &["stats"] };
    const EXEC: Permission = Permission { verb: "create", subresources: &["proxy"] };

    /// Knows the token "good", lets everyone get statistics and nothing else, and counts its reviews.
    fn access(settings: Value) -> (Access, Arc<AtomicUsize>) {
        let reviews = Arc::new(AtomicUsize::new(0));
        let counter = reviews.clone();
        let api = tower::service_fn(move |request: http::Request<Body>| {
            counter.fetch_add(1, Ordering::Relaxed);
            async {
                let mut review: Value =
                    serde_json::from_slice(&request.into_body().collect_bytes().await.unwrap()).unwrap();
                let spec = &review["spec"];
                let (known, allowed) = (spec["token"] == "good", spec["resourceAttributes"]["subresource"] == "stats");
                review["status"] = json!({"authenticated": known, "user": {"username": "ada"}, "allowed": allowed});
                http::Response::builder().body(Body::from(review.to_string().into_bytes()))
            }
        });
        (Access::new(&serde_json::from_value(settings).unwrap(), "node", Some(Client::new(api, "default"))), reviews)
    }

    async fn status(access: &Access, token: Option<&str>, wanted: Permission) -> u16 {
        let headers =
            token.map(|token| (AUTHORIZATION, format!("Bearer {token}").parse().unwrap())).into_iter().collect();
        access.check(None, &headers, wanted).await.map_or_else(|refusal| refusal.0.as_u16(), |()| 200)
    }

    #[tokio::test]
    async fn strangers_are_unauthorized_and_users_get_only_what_the_api_allows() {
        let anonymous = json!({"authentication": {"anonymous": {"enabled": true}}});
        for (settings, token, wanted, expected) in [
            (json!({}), None, STATS, 401),
            (json!({}), Some("bad"), STATS, 401),
            (json!({}), Some("good"), STATS, 200),
            (json!({}), Some("good"), EXEC, 403),
            (json!({"authentication": {"webhook": {"enabled": false}}}), Some("good"), STATS, 401),
            (json!({"authorization": {"mode": "AlwaysAllow"}}), None, EXEC, 401),
            (anonymous.clone(), None, STATS, 200),
            (anonymous, Some("bad"), STATS, 401),
        ] {
            assert_eq!(status(&access(settings.clone()).0, token, wanted).await, expected, "{settings} {token:?}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn reviews_are_cached_until_they_expire() {
        let (access, reviews) = access(json!({}));
        for (pause, total) in [(0, 2), (60, 2), (100, 3), (200, 5)] {
            tokio::time::advance(Duration::from_secs(pause)).await;
            status(&access, Some("good"), STATS).await;
            assert_eq!(reviews.load(Ordering::Relaxed), total);
        }
    }
}
