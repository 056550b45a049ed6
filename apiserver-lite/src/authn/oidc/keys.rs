//! A provider's public keys. They are fetched when a token fits none that is known, and outlive the provider's outages.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use http::{HeaderMap, Uri};
use jsonwebtoken::{Algorithm, DecodingKey, Header, Validation};
use parking_lot::Mutex;
use rustls::ClientConfig;
use serde_json::Value;

use super::settings::Issuer;
use crate::{
    authn::TokenError,
    json::Json,
    limits,
    remote::{self, Address, Cache, Remote},
    store::Store,
};

pub(super) struct Keys {
    issuer: String,
    discovery_url: String,
    tls: ClientConfig,
    algorithms: Vec<Algorithm>,
    known: Mutex<Arc<[Key]>>,
    /// Remembers nothing, but lets a flood of forged tokens cause only one fetch at a time.
    fetch: Cache<bool>,
}

struct Key {
    id: Option<String>,
    public: DecodingKey,
}

impl Keys {
    pub(super) fn new(issuer: &Issuer, algorithms: Vec<Algorithm>) -> anyhow::Result<Self> {
        let usual = || format!("{}/.well-known/openid-configuration", issuer.url.trim_end_matches('/'));
        let trust = remote::trust(issuer.certificate_authority.as_bytes());
        let trust = trust.with_context(|| format!("cannot trust the OpenID Connect provider {}", issuer.url))?;
        Ok(Self {
            issuer: issuer.url.clone(),
            discovery_url: issuer.discovery_url.clone().unwrap_or_else(usual),
            tls: keelson_tls::client(trust)?.with_no_client_auth(),
            algorithms,
            known: Mutex::default(),
            fetch: Cache::default(),
        })
    }

    /// The claims of a token that the provider has signed.
    pub(super) async fn verify(&self, store: &Store, token: &str) -> Result<Value, TokenError> {
        let header = jsonwebtoken::decode_header(token).map_err(|_| TokenError::Invalid)?;
        if !self.algorithms.contains(&header.alg) {
            return Err(TokenError::Refused(format!("oidc: the algorithm {:?} is not allowed", header.alg)));
        }
        if let Some(claims) = self.signed_claims(&header, token) {
            return Ok(claims);
        }
        if !self.fetch.get(&[], async { (self.refresh(store).await, Duration::ZERO) }).await {
            return Err(TokenError::Unavailable(format!("the OpenID Connect provider {}", self.issuer)));
        }
        self.signed_claims(&header, token).ok_or_else(|| TokenError::Refused("oidc: the signature is not valid".into()))
    }

    fn signed_claims(&self, header: &Header, token: &str) -> Option<Value> {
        let mut validation = Validation::new(header.alg);
        // The claims are judged elsewhere, against a clock that is passed in.
        (validation.validate_exp, validation.validate_aud) = (false, false);
        validation.required_spec_claims.clear();
        let known = Arc::clone(&self.known.lock());
        let mut candidates = known.iter().filter(|key| header.kid.is_none() || key.id == header.kid);
        candidates.find_map(|key| jsonwebtoken::decode(token, &key.public, &validation).ok()).map(|data| data.claims)
    }

    async fn refresh(&self, store: &Store) -> bool {
        let fetched = tokio::time::timeout(limits::REVIEW_TIME, self.download(store)).await;
        let outcome = fetched.context("no answer").flatten().map(|keys| *self.known.lock() = keys);
        let report = |cause: &anyhow::Error| {
            tracing::warn!(issuer = self.issuer, cause = format!("{cause:#}"), "cannot fetch a provider's keys");
        };
        outcome.inspect_err(report).is_ok()
    }

    async fn download(&self, store: &Store) -> anyhow::Result<Arc<[Key]>> {
        let provider = self.get(store, &self.discovery_url).await?;
        ensure!(provider["issuer"] == self.issuer, "the provider calls itself {}", provider["issuer"]);
        let set = self.get(store, provider["jwks_uri"].text()).await.context("jwks_uri")?;
        let keys: Arc<[Key]> = set["keys"].items().iter().filter_map(Key::parse).collect();
        ensure!(!keys.is_empty(), "the provider lists no RSA or ECDSA signing key");
        Ok(keys)
    }

    async fn get(&self, store: &Store, url: &str) -> anyhow::Result<Value> {
        let url: Uri = url.parse().ok().filter(|_| url.starts_with("https://")).context("it is not an HTTPS URL")?;
        let path = url.path_and_query().map_or("/", |path| path.as_str()).to_owned();
        Remote::new(Address::Url(url), Ok(self.tls.clone()))
            .get(store, &path, HeaderMap::new(), limits::REVIEW_TIME)
            .await
    }
}

impl Key {
    /// From a JSON Web Key. One of another type or purpose is skipped.
    fn parse(key: &Value) -> Option<Self> {
        // Providers written in Java put a zero before a number to keep it positive, which ring does not take.
        let number = |field: &str| {
            let bytes = BASE64_URL_SAFE_NO_PAD.decode(key[field].text().trim_end_matches('=')).ok()?;
            Some(bytes.into_iter().skip_while(|byte| *byte == 0).collect::<Vec<_>>())
        };
        let public = match (key["kty"].text(), key["use"].text()) {
            ("RSA", "" | "sig") => DecodingKey::from_rsa_raw_components(&number("n")?, &number("e")?),
            ("EC", "" | "sig") => DecodingKey::from_ec_components(key["x"].text(), key["y"].text()).ok()?,
            _ => return None,
        };
        Some(Self { id: key["kid"].as_str().map(str::to_owned), public })
    }
}
