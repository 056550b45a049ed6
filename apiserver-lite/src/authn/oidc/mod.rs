//! OpenID Connect: tokens that an identity provider has signed.
//!
//! The flags, or a file, give each provider's [`settings`]. A token is checked against its issuer's [`keys`], and its
//! [`claims`] become a user.

mod claims;
mod keys;
mod settings;

use std::sync::Arc;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jiff::Timestamp;
use jsonwebtoken::Algorithm;
use keelson_resources::User;
use parking_lot::RwLock;
use serde_json::Value;

pub(crate) use self::settings::Options;
use self::{keys::Keys, settings::Settings};
use super::TokenError;
use crate::{options::decode_document, store::Store};

/// No provider is contacted before one of its tokens arrives, so none can keep the server from starting.
pub(crate) struct Providers {
    algorithms: Vec<Algorithm>,
    all: RwLock<Vec<Arc<Provider>>>,
}

pub(super) struct Provider {
    settings: Settings,
    keys: Arc<Keys>,
}

impl Providers {
    pub(super) fn new(options: &Options) -> anyhow::Result<Self> {
        let (all, algorithms) = options.settings()?;
        let providers = Self { algorithms, all: RwLock::default() };
        providers.replace(all).map(|()| providers)
    }

    pub(crate) fn reload(&self, file: &[u8]) -> anyhow::Result<()> {
        self.replace(settings::parse(&decode_document(file)?)?)
    }

    /// An issuer that stays the same keeps its keys, which may not be there to fetch again.
    fn replace(&self, all: Vec<Settings>) -> anyhow::Result<()> {
        let before = self.all.read().clone();
        let provider = |settings: Settings| {
            let keys = match before.iter().find(|known| known.settings.issuer == settings.issuer) {
                Some(known) => Arc::clone(&known.keys),
                None => Arc::new(Keys::new(&settings.issuer, self.algorithms.clone())?),
            };
            Ok(Arc::new(Provider { settings, keys }))
        };
        *self.all.write() = all.into_iter().map(provider).collect::<anyhow::Result<_>>()?;
        Ok(())
    }

    /// The provider that a token claims to come from.
    pub(super) fn issuer_of(&self, token: &str) -> Option<Arc<Provider>> {
        let payload = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?;
        let claims: Value = serde_json::from_slice(&payload).ok()?;
        self.all.read().iter().find(|provider| claims["iss"] == provider.settings.issuer.url).cloned()
    }
}

impl Provider {
    pub(super) async fn verify(&self, store: &Store, token: &str) -> Result<User, TokenError> {
        let claims = self.keys.verify(store, token).await?;
        claims::user(&self.settings, &claims, Timestamp::now().as_second())
            .map_err(|why| TokenError::Refused(format!("oidc: {why:#}")))
    }
}
