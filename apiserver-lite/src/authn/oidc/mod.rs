//! OpenID Connect: tokens that an identity provider has signed.
//!
//! The flags, or a file, give each provider's [`settings`]. A token is checked against its issuer's [`keys`], and its
//! [`claims`] become a user.

mod claims;
mod keys;
mod settings;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jiff::Timestamp;
use keelson_resources::User;
use serde_json::Value;

pub(crate) use self::settings::Options;
use self::{keys::Keys, settings::Settings};
use super::TokenError;
use crate::store::Store;

pub(super) struct Provider {
    settings: Settings,
    keys: Keys,
}

/// No provider is contacted before one of its tokens arrives, so none can keep the server from starting.
pub(super) fn providers(options: &Options) -> anyhow::Result<Vec<Provider>> {
    let (all, algorithms) = options.settings()?;
    let provider =
        |settings: Settings| anyhow::Ok(Provider { keys: Keys::new(&settings.issuer, algorithms.clone())?, settings });
    all.into_iter().map(provider).collect()
}

/// The provider that a token claims to come from.
pub(super) fn issuer_of<'a>(providers: &'a [Provider], token: &str) -> Option<&'a Provider> {
    let payload = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?;
    let claims: Value = serde_json::from_slice(&payload).ok()?;
    providers.iter().find(|provider| claims["iss"] == provider.settings.issuer.url)
}

impl Provider {
    pub(super) async fn verify(&self, store: &Store, token: &str) -> Result<User, TokenError> {
        let claims = self.keys.verify(store, token).await?;
        claims::user(&self.settings, &claims, Timestamp::now().as_second())
            .map_err(|why| TokenError::Refused(format!("oidc: {why:#}")))
    }
}
