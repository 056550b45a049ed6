//! Who is asking: the subject of a client certificate, the bearer of a token, or whom a front proxy names.

pub(crate) mod bootstrap;
pub(crate) mod front_proxy;
pub(crate) mod impersonation;
pub(crate) mod oidc;
pub(crate) mod service_account;
mod token_file;
pub(crate) mod token_webhook;

use std::{path::Path, sync::Arc};

use anyhow::Context;
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use http::{HeaderMap, HeaderValue, header};
use jiff::Timestamp;
use keelson_resources::User;
use ring::digest::{SHA256, digest};
use rustls::{
    pki_types::{CertificateDer, UnixTime},
    server::danger::ClientCertVerifier,
};
use serde_json::{Value, json};

use self::{
    front_proxy::FrontProxy,
    service_account::{Issuer, TokenError},
    token_file::TokenFile,
    token_webhook::TokenWebhook,
};
use crate::{
    Options,
    http::tls,
    json::Json,
    status::{Result, Status},
    store::Store,
};

pub(crate) const MASTERS: &str = "system:masters";
const AUTHENTICATED: &str = "system:authenticated";
/// Browsers cannot set headers on a WebSocket, so they offer the token as a subprotocol that begins with this.
const TOKEN_PROTOCOL: &str = "base64url.bearer.authorization.k8s.io.";

/// Ways to make a [`User`].
pub(crate) trait Identity {
    fn authenticated<'a>(name: &str, groups: impl IntoIterator<Item = &'a str>) -> Self;
    fn service_account(namespace: &str, name: &str) -> Self;
    fn with_uid(self, uid: &str) -> Self;
}

impl Identity for User {
    fn authenticated<'a>(name: &str, groups: impl IntoIterator<Item = &'a str>) -> Self {
        let groups = groups.into_iter().filter(|group| *group != AUTHENTICATED).chain([AUTHENTICATED]);
        Self { name: name.to_owned(), groups: groups.map(str::to_owned).collect(), ..Self::default() }
    }

    fn service_account(namespace: &str, name: &str) -> Self {
        let groups = ["system:serviceaccounts", &format!("system:serviceaccounts:{namespace}")];
        Self::authenticated(&format!("system:serviceaccount:{namespace}:{name}"), groups)
    }

    fn with_uid(self, uid: &str) -> Self {
        Self { uid: uid.to_owned(), ..self }
    }
}

/// A user as reviews and the audit log spell it.
pub(crate) fn user_info(user: &User) -> Value {
    let mut info = json!({"username": user.name, "groups": user.groups});
    if !user.uid.is_empty() {
        info.set(&["uid"], user.uid.as_str());
    }
    if !user.extra.is_empty() {
        info.set(&["extra"], json!(user.extra));
    }
    info
}

/// What a connection's client certificate proved. The chain is checked once, the expiry on every request.
#[derive(Clone)]
pub(crate) enum Peer {
    Anonymous,
    Untrusted,
    /// As a user, as a front proxy, or as both.
    Trusted {
        user: Option<Arc<User>>,
        is_proxy: bool,
        until: i64,
    },
}

pub(crate) struct Authenticator {
    clients: Option<Arc<dyn ClientCertVerifier>>,
    tokens: TokenFile,
    takes_bootstrap_tokens: bool,
    pub(crate) issuer: Issuer,
    front_proxy: Option<FrontProxy>,
    pub(crate) providers: oidc::Providers,
    webhook: Option<TokenWebhook>,
    /// The ConfigMap that tells aggregated servers whom to trust.
    pub(crate) published: Value,
}

impl Authenticator {
    pub(crate) fn new(options: &Options) -> anyhow::Result<Self> {
        let read_tokens = |path: &Path| {
            let parsed = || anyhow::Ok(TokenFile::parse(&keelson_conventions::read_text(path)?)?);
            parsed().with_context(|| format!("cannot read the tokens in {}", path.display()))
        };
        let tokens = options.token_auth_file.as_deref().map(read_tokens).transpose()?.unwrap_or_default();
        let key = &options.service_account_signing_key_file;
        let issuer =
            Issuer::new(options.service_account_issuer.clone(), tls::Pem::read(key)?.private_key()?.secret_der())
                .with_context(|| format!("cannot sign tokens with {}", key.display()))?;
        Ok(Self {
            clients: options.client_ca_file.as_deref().map(tls::client_verifier).transpose()?,
            front_proxy: FrontProxy::new(&options.front_proxy)?,
            providers: oidc::Providers::new(&options.oidc)?,
            webhook: TokenWebhook::new(&options.token_webhook)?,
            published: front_proxy::published(options)?,
            tokens,
            takes_bootstrap_tokens: options.enable_bootstrap_token_auth,
            issuer,
        })
    }

    pub(crate) fn peer(&self, chain: Option<&[CertificateDer<'_>]>) -> Peer {
        let Some((leaf, intermediates)) = chain.and_then(<[_]>::split_first) else { return Peer::Anonymous };
        let Some((user, until)) = subject(leaf) else { return Peer::Untrusted };
        let verify = |by: &Arc<dyn ClientCertVerifier>| by.verify_client_cert(leaf, intermediates, UnixTime::now());
        let vouches = |proxy: &FrontProxy| proxy.allows(&user.name) && verify(&proxy.verifier).is_ok();
        match (self.clients.as_ref().map(verify), self.front_proxy.as_ref().is_some_and(vouches)) {
            (Some(Ok(_)), is_proxy) => Peer::Trusted { user: Some(Arc::new(user)), is_proxy, until },
            (_, true) => Peer::Trusted { user: None, is_proxy: true, until },
            (Some(Err(error)), false) => {
                tracing::info!(%error, "refused a client certificate");
                Peer::Untrusted
            }
            (None, false) => Peer::Untrusted,
        }
    }

    /// The request's user, or `None` if it offers no credentials. The credentials are taken out of the headers, so
    /// that nothing further on can pass them to a pod.
    pub(crate) async fn authenticate(
        &self,
        store: &Store,
        peer: &Peer,
        headers: &mut HeaderMap,
    ) -> Result<Option<Arc<User>>> {
        let named = self.front_proxy.as_ref().and_then(|proxy| proxy.take(headers));
        let certified = match peer {
            Peer::Trusted { user, is_proxy, until } if Timestamp::now().as_second() <= *until => {
                named.filter(|_| *is_proxy).map(Arc::new).or_else(|| user.clone())
            }
            _ => None,
        };
        match (certified, take_token(headers)) {
            (Some(user), _) => Ok(Some(user)),
            (None, Some(token)) => match self.review(store, &token, &[]).await {
                Ok((user, _)) => Ok(Some(Arc::new(user))),
                Err(error @ TokenError::Unavailable(_)) => Err(Status::unauthorized().because(error)),
                Err(error) => {
                    tracing::debug!(%error, "refused a token");
                    Err(Status::unauthorized())
                }
            },
            (None, None) if matches!(peer, Peer::Anonymous) => Ok(None),
            (None, None) => Err(Status::unauthorized()),
        }
    }

    /// A token's user, and which of the audiences it is good for. No audiences means this server's own.
    pub(crate) async fn review(
        &self,
        store: &Store,
        token: &str,
        audiences: &[String],
    ) -> Result<(User, Vec<String>), TokenError> {
        let own = std::slice::from_ref(&self.issuer.url);
        let audiences = if audiences.is_empty() { own } else { audiences };
        match self.review_own(store, token, audiences) {
            // A token that this server has signed is never shown to another, even if it is no good.
            Err(TokenError::Invalid) => Box::pin(self.review_foreign(store, token, audiences)).await,
            outcome => outcome,
        }
    }

    async fn review_foreign(
        &self,
        store: &Store,
        token: &str,
        audiences: &[String],
    ) -> Result<(User, Vec<String>), TokenError> {
        let own = &self.issuer.url;
        let outcome = match self.providers.issuer_of(token).filter(|_| audiences.contains(own)) {
            Some(provider) => provider.verify(store, token).await.map(|user| (user, vec![own.clone()])),
            None => Err(TokenError::Invalid),
        };
        match (outcome, &self.webhook) {
            (Err(first), Some(webhook)) => match webhook.verify(store, token, audiences, own).await {
                Err(TokenError::Invalid) => Err(first),
                second => second,
            },
            (outcome, _) => outcome,
        }
    }

    fn review_own(&self, store: &Store, token: &str, audiences: &[String]) -> Result<(User, Vec<String>), TokenError> {
        let joining = || self.takes_bootstrap_tokens.then(|| bootstrap::bearer(store, token)).flatten();
        match self.tokens.user(token).cloned().or_else(joining) {
            Some(user) if audiences.contains(&self.issuer.url) => Ok((user, vec![self.issuer.url.clone()])),
            _ => self.issuer.verify(token, audiences, store, Timestamp::now().as_second()),
        }
    }
}

/// A certificate's user, and its last second.
fn subject(leaf: &CertificateDer<'_>) -> Option<(User, i64)> {
    let (_, certificate) = x509_parser::parse_x509_certificate(leaf).ok()?;
    let name = certificate.subject().iter_common_name().last()?.as_str().ok().filter(|name| !name.is_empty())?;
    let groups = certificate.subject().iter_organization().filter_map(|group| group.as_str().ok());
    let mut user = User::authenticated(name, groups);
    let credential = format!("X509SHA256={}", hex::encode(digest(&SHA256, leaf)));
    user.extra.insert("authentication.kubernetes.io/credential-id".into(), vec![credential]);
    Some((user, certificate.validity().not_after.timestamp()))
}

fn take_token(headers: &mut HeaderMap) -> Option<String> {
    let bearer = headers.remove(header::AUTHORIZATION).and_then(|value| {
        let (scheme, token) = value.to_str().ok()?.trim().split_once(' ')?;
        scheme.eq_ignore_ascii_case("bearer").then(|| token.trim().to_owned())
    });
    bearer.or(take_websocket_token(headers))
}

fn take_websocket_token(headers: &mut HeaderMap) -> Option<String> {
    let offered = headers.get_all(header::SEC_WEBSOCKET_PROTOCOL).iter().filter_map(|value| value.to_str().ok());
    let (tokens, others): (Vec<_>, Vec<_>) =
        offered.flat_map(|value| value.split(',')).map(str::trim).partition(|name| name.starts_with(TOKEN_PROTOCOL));
    let token = URL_SAFE_NO_PAD.decode(tokens.first()?.strip_prefix(TOKEN_PROTOCOL)?).unwrap_or_default();
    let others = HeaderValue::try_from(others.join(", ")).ok()?;
    headers.insert(header::SEC_WEBSOCKET_PROTOCOL, others);
    String::from_utf8(token).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_leave_the_headers() {
        let mut headers = HeaderMap::new();
        headers.insert(header::AUTHORIZATION, "BEARER one".parse().unwrap());
        assert_eq!(take_token(&mut headers).as_deref(), Some("one"));
        assert!(headers.is_empty());

        let offer = format!("v5.channel.k8s.io, {TOKEN_PROTOCOL}{}", URL_SAFE_NO_PAD.encode("two"));
        headers.insert(header::SEC_WEBSOCKET_PROTOCOL, offer.parse().unwrap());
        assert_eq!(take_token(&mut headers).as_deref(), Some("two"));
        assert_eq!(headers[header::SEC_WEBSOCKET_PROTOCOL], "v5.channel.k8s.io");
    }
}
