//! Service account tokens: signed, short-lived, and void once the object that they are bound to is gone.

use anyhow::Context;
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation};
use ring::{
    digest::{SHA256, digest},
    rand::SystemRandom,
    signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use keelson_resources::User;

use super::Identity;
use crate::{json::Json, store::Store};

/// How long a token outlives the moment at which its object was due to be deleted, to allow for clock skew.
const DELETION_LEEWAY_SECONDS: i64 = 60;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Reference {
    pub(crate) name: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub(crate) uid: String,
}

/// The account that a token stands for, and the objects that it is bound to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Binding {
    pub(crate) namespace: String,
    pub(crate) serviceaccount: Reference,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) pod: Option<Reference>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) secret: Option<Reference>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) node: Option<Reference>,
}

#[derive(Serialize, Deserialize)]
struct Claims {
    iss: String,
    sub: String,
    aud: Vec<String>,
    iat: i64,
    nbf: i64,
    exp: i64,
    jti: String,
    #[serde(rename = "kubernetes.io")]
    binding: Binding,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum TokenError {
    #[error("invalid bearer token")]
    Invalid,
    #[error("service account token has expired")]
    Expired,
    #[error("service account token is not valid yet")]
    Early,
    #[error("token audiences {0:?} is invalid for the target audiences {1:?}")]
    Audience(Vec<String>, Vec<String>),
    #[error("service account token has been invalidated")]
    Invalidated,
    /// By a provider or a webhook.
    #[error("{0}")]
    Refused(String),
    #[error("{0} failed; the log of the API server says how")]
    Unavailable(String),
}

pub(crate) struct Issuer {
    /// The `iss` claim, which is also the audience that the API server itself accepts.
    pub(crate) url: String,
    private: EncodingKey,
    public: Vec<u8>,
    key_id: String,
}

impl Issuer {
    pub(crate) fn new(url: String, pkcs8: &[u8]) -> anyhow::Result<Self> {
        let pair = EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, pkcs8, &SystemRandom::new())
            .ok()
            .context("it is not an ECDSA P-256 key in PKCS#8 form")?;
        let public = pair.public_key().as_ref().to_vec();
        let key_id = URL_SAFE_NO_PAD.encode(digest(&SHA256, &public));
        Ok(Self { url, private: EncodingKey::from_ec_der(pkcs8), public, key_id })
    }

    pub(crate) fn issue(&self, binding: Binding, aud: Vec<String>, now: i64, exp: i64) -> anyhow::Result<String> {
        let sub = User::service_account(&binding.namespace, &binding.serviceaccount.name).name;
        let jti = uuid::Uuid::new_v4().to_string();
        let claims = Claims { iss: self.url.clone(), sub, aud, iat: now, nbf: now, exp, jti, binding };
        let header = Header { kid: Some(self.key_id.clone()), typ: None, ..Header::new(Algorithm::ES256) };
        jsonwebtoken::encode(&header, &claims, &self.private).context("cannot sign the token")
    }

    /// The token's user, and those of the wanted audiences that the token is for.
    pub(super) fn verify(
        &self,
        token: &str,
        wanted: &[String],
        store: &Store,
        now: i64,
    ) -> Result<(User, Vec<String>), TokenError> {
        let claims = self.claims(token, now)?;
        let audiences: Vec<_> = wanted.iter().filter(|audience| claims.aud.contains(audience)).cloned().collect();
        if audiences.is_empty() {
            return Err(TokenError::Audience(claims.aud, wanted.to_vec()));
        }
        if !claims.binding.holds(store, now) {
            return Err(TokenError::Invalidated);
        }
        Ok((claims.user(), audiences))
    }

    fn claims(&self, token: &str, now: i64) -> Result<Claims, TokenError> {
        let mut validation = Validation::new(Algorithm::ES256);
        validation.set_issuer(&[&self.url]);
        // These are checked by the callers, against the clock and the audiences that they are given.
        (validation.validate_exp, validation.validate_aud) = (false, false);
        let key = DecodingKey::from_ec_der(&self.public);
        let claims = jsonwebtoken::decode::<Claims>(token, &key, &validation).map_err(|_| TokenError::Invalid)?.claims;
        match now {
            now if now >= claims.exp => Err(TokenError::Expired),
            now if now < claims.nbf - DELETION_LEEWAY_SECONDS => Err(TokenError::Early),
            _ => Ok(claims),
        }
    }

    /// The public key as a JSON Web Key Set, for parties that verify tokens themselves.
    pub(crate) fn key_set(&self) -> Value {
        // An uncompressed point: one tag byte, then both coordinates.
        let coordinate = |range| URL_SAFE_NO_PAD.encode(self.public.get(range).unwrap_or_default());
        let (x, y) = (coordinate(1..33), coordinate(33..65));
        json!({"keys": [{"use": "sig", "kty": "EC", "kid": self.key_id, "crv": "P-256", "alg": "ES256", "x": x, "y": y}]})
    }
}

impl Binding {
    fn holds(&self, store: &Store, now: i64) -> bool {
        let lives = |collection, namespace, reference: &Reference| {
            store.get(collection, namespace, &reference.name).map(|object| object.value()).is_some_and(|object| {
                let due = object["metadata"]["deletionTimestamp"].time();
                object.uid() == reference.uid && due.is_none_or(|due| now < due.as_second() + DELETION_LEEWAY_SECONDS)
            })
        };
        let bound = match (&self.pod, &self.secret, &self.node) {
            // A pod's token names its node only for information.
            (Some(pod), ..) => lives("pods", &self.namespace, pod),
            (_, Some(secret), _) => lives("secrets", &self.namespace, secret),
            (_, _, Some(node)) => lives("nodes", "", node),
            (None, None, None) => true,
        };
        bound && lives("serviceaccounts", &self.namespace, &self.serviceaccount)
    }
}

impl Claims {
    fn user(self) -> User {
        let Binding { namespace, serviceaccount, pod, node, .. } = self.binding;
        let mut user = User::service_account(&namespace, &serviceaccount.name).with_uid(&serviceaccount.uid);
        let mut note = |key: &str, value: String| {
            if !value.is_empty() {
                user.extra.insert(format!("authentication.kubernetes.io/{key}"), vec![value]);
            }
        };
        note("credential-id", format!("JTI={}", self.jti));
        for (kind, reference) in [("pod", pod), ("node", node)] {
            if let Some(Reference { name, uid }) = reference {
                note(&format!("{kind}-name"), name);
                note(&format!("{kind}-uid"), uid);
            }
        }
        user
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn issuer() -> Issuer {
        let key = EcdsaKeyPair::generate_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &SystemRandom::new()).unwrap();
        Issuer::new("https://issuer".into(), key.as_ref()).unwrap()
    }

    #[test]
    fn a_token_is_good_only_in_its_time_and_with_its_issuer() {
        let (issuer, stranger) = (issuer(), issuer());
        let serviceaccount = Reference { name: "robot".into(), uid: "1".into() };
        let binding = Binding { namespace: "ns".into(), serviceaccount, pod: None, secret: None, node: None };
        let token = issuer.issue(binding, vec!["api".into()], 1000, 2000).unwrap();
        assert_eq!(issuer.claims(&token, 1999).unwrap().user().name, "system:serviceaccount:ns:robot");
        assert_eq!(issuer.claims(&token, 2000).err(), Some(TokenError::Expired));
        assert_eq!(issuer.claims(&token, 0).err(), Some(TokenError::Early));
        assert_eq!(stranger.claims(&token, 1500).err(), Some(TokenError::Invalid));
    }
}
