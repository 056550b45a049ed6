//! Bootstrap tokens: short-lived passwords with which a machine and a cluster first come to trust each other.
//!
//! A token is kept in a Secret. The API server accepts it as a bearer token, and a controller signs the public
//! `cluster-info` ConfigMap with it, so that whoever holds the token can tell the real one from a forgery.

use std::fmt;
use std::str::FromStr;

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use jiff::Timestamp;
use ring::hmac;
use ring::rand::{SystemRandom, generate};
use serde_json::{Value, json};

use crate::json::Json;

pub const NAMESPACE: &str = "kube-system";
pub const SECRET_TYPE: &str = "bootstrap.kubernetes.io/token";
/// Followed by a token's id, the key of its signature in `cluster-info`.
pub const SIGNATURE_PREFIX: &str = "jws-kubeconfig-";
pub const CLUSTER_INFO_PATH: &str = "/api/v1/namespaces/kube-public/configmaps/cluster-info";

const GROUP: &str = "system:bootstrappers";
const ALPHABET: &[u8; 36] = b"0123456789abcdefghijklmnopqrstuvwxyz";
const ID_LENGTH: usize = 6;
const SECRET_LENGTH: usize = 16;

/// `ID.SECRET`. The id is public. `Debug` shows nothing else, and `Display` shows both.
#[derive(Clone)]
pub struct Token {
    id: String,
    secret: String,
}

impl FromStr for Token {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let fits = |part: &str, length| part.len() == length && part.bytes().all(|byte| ALPHABET.contains(&byte));
        let parts = text.split_once('.').filter(|(id, secret)| fits(id, ID_LENGTH) && fits(secret, SECRET_LENGTH));
        let (id, secret) = parts.ok_or("a token is 6 lower-case letters or digits, a dot, and 16 more")?;
        Ok(Self { id: id.into(), secret: secret.into() })
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.id, self.secret)
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.[hidden]", self.id)
    }
}

impl Token {
    /// `None` if the kernel gives no random numbers.
    pub fn generate() -> Option<Self> {
        let word = |length| -> Option<String> {
            let letter = |bytes| char::from(ALPHABET[(u64::from_le_bytes(bytes) % ALPHABET.len() as u64) as usize]);
            (0..length).map(|_| Some(letter(generate::<[u8; 8]>(&SystemRandom::new()).ok()?.expose()))).collect()
        };
        Some(Self { id: word(ID_LENGTH)?, secret: word(SECRET_LENGTH)? })
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn secret_name(&self) -> String {
        format!("bootstrap-token-{}", self.id)
    }

    /// The Secret that makes this token good for both of its uses, as a member of `group`.
    pub fn to_secret(&self, expires: Option<Timestamp>, group: &str) -> Value {
        let mut data = json!({
            "token-id": self.id,
            "token-secret": self.secret,
            "usage-bootstrap-authentication": "true",
            "usage-bootstrap-signing": "true",
            "auth-extra-groups": group,
        });
        if let Some(expires) = expires {
            data["expiration"] = format!("{expires:.0}").into();
        }
        let metadata = json!({"namespace": NAMESPACE, "name": self.secret_name()});
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "type": SECRET_TYPE, "stringData": data})
    }

    /// A JSON web signature with its payload left out. kubeadm compares these as text, so the header is spelled as its is.
    pub fn sign(&self, content: &str) -> String {
        let header = BASE64_URL_SAFE_NO_PAD.encode(format!(r#"{{"alg":"HS256","kid":"{}"}}"#, self.id));
        let signed = format!("{header}.{}", BASE64_URL_SAFE_NO_PAD.encode(content));
        format!("{header}..{}", BASE64_URL_SAFE_NO_PAD.encode(hmac::sign(&self.key(), signed.as_bytes())))
    }

    fn key(&self) -> hmac::Key {
        hmac::Key::new(hmac::HMAC_SHA256, self.secret.as_bytes())
    }

    /// In a time that says nothing about the secret.
    fn equals(&self, other: &Self) -> bool {
        hmac::verify(&self.key(), self.id.as_bytes(), hmac::sign(&other.key(), other.id.as_bytes()).as_ref()).is_ok()
    }
}

/// A Secret of the bootstrap token type, however well or badly it is filled in.
pub struct TokenSecret<'a>(&'a Value);

impl<'a> TokenSecret<'a> {
    pub fn of(secret: &'a Value) -> Option<Self> {
        (secret.text("type") == SECRET_TYPE && secret.namespace() == NAMESPACE).then_some(Self(secret))
    }

    fn field(&self, key: &str) -> String {
        let bytes = BASE64_STANDARD.decode(self.0["data"][key].as_str().unwrap_or_default()).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into()
    }

    /// A time that cannot be read has passed.
    pub fn expires(&self) -> Option<Timestamp> {
        let text = self.field("expiration");
        (!text.is_empty()).then(|| text.parse().unwrap_or(Timestamp::UNIX_EPOCH))
    }

    fn usable(&self, usage: &str, now: Timestamp) -> Option<Token> {
        let token: Token = format!("{}.{}", self.field("token-id"), self.field("token-secret")).parse().ok()?;
        let is_live = self.0.lacks("metadata.deletionTimestamp") && self.expires().is_none_or(|end| now < end);
        (is_live && self.0.name() == token.secret_name() && self.field(usage) == "true").then_some(token)
    }

    /// The token, if it may sign `cluster-info` now.
    pub fn signer(&self, now: Timestamp) -> Option<Token> {
        self.usable("usage-bootstrap-signing", now)
    }

    /// The user and groups of whoever shows `offered`, if that is this token and it may authenticate now.
    pub fn bearer(&self, offered: &Token, now: Timestamp) -> Option<(String, Vec<String>)> {
        let token = self.usable("usage-bootstrap-authentication", now).filter(|token| token.equals(offered))?;
        let (extra, mut groups) = (self.field("auth-extra-groups"), vec![GROUP.to_owned()]);
        for group in extra.split(',').filter(|_| !extra.is_empty()) {
            groups.push(is_extra_group(group).then(|| group.to_owned())?);
        }
        groups.sort_unstable();
        groups.dedup();
        Some((format!("system:bootstrap:{}", token.id), groups))
    }
}

/// Or whoever may write a Secret in `kube-system` could join any group.
fn is_extra_group(group: &str) -> bool {
    let Some(rest) = group.strip_prefix(GROUP).and_then(|rest| rest.strip_prefix(':')) else { return false };
    rest.len() <= 256
        && rest.bytes().all(|byte| ALPHABET.contains(&byte) || b":-".contains(&byte))
        && rest.bytes().last().is_some_and(|byte| ALPHABET.contains(&byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    const TOKEN: &str = "abcdef.0123456789abcdef";

    fn bearer(offered: &str, key: &str, value: &str) -> Option<(String, Vec<String>)> {
        let mut secret = TOKEN.parse::<Token>().unwrap().to_secret(None, "system:bootstrappers:nodes");
        secret["stringData"][key] = value.into();
        for (key, text) in secret["stringData"].clone().as_object().unwrap() {
            secret["data"][key] = BASE64_STANDARD.encode(text.as_str().unwrap()).into();
        }
        TokenSecret::of(&secret)?.bearer(&offered.parse().unwrap(), "2030-01-01T00:00:00Z".parse().unwrap())
    }

    #[test]
    fn a_live_token_names_its_user_and_groups() {
        let (user, groups) = bearer(TOKEN, "expiration", "2030-01-01T00:00:01Z").unwrap();
        assert_eq!(user, "system:bootstrap:abcdef");
        assert_eq!(groups, ["system:bootstrappers", "system:bootstrappers:nodes"]);
        assert_eq!(bearer(TOKEN, "auth-extra-groups", "").unwrap().1, ["system:bootstrappers"]);
    }

    #[test]
    fn any_flaw_refuses_the_token() {
        assert_eq!(bearer("abcdef.0123456789abcdee", "description", ""), None);
        for (key, value) in [
            ("expiration", "2030-01-01T00:00:00Z"),
            ("expiration", "tomorrow"),
            ("usage-bootstrap-authentication", "True"),
            ("token-id", "abcdeg"),
            ("auth-extra-groups", "system:masters"),
            ("auth-extra-groups", "system:bootstrappers:a,system:bootstrappers:"),
        ] {
            assert_eq!(bearer(TOKEN, key, value), None, "{key}={value}");
        }
    }

    #[test]
    fn only_the_usual_shape_is_a_token_and_debugging_hides_its_secret() {
        for text in ["", "abcdef", "ABCDEF.0123456789abcdef", "abcde.f0123456789abcdef", "abcdef.0123456789abcde/"] {
            assert!(text.parse::<Token>().is_err(), "{text}");
        }
        let token = Token::generate().unwrap();
        assert!(token.to_string().parse::<Token>().unwrap().equals(&token));
        assert!(!format!("{token:?}").contains(&token.secret));
    }

    #[test]
    fn a_signature_is_a_detached_hs256_one() {
        assert_eq!(
            TOKEN.parse::<Token>().unwrap().sign("content"),
            "eyJhbGciOiJIUzI1NiIsImtpZCI6ImFiY2RlZiJ9..psz1NayrXM3IaFzKZGsb5n_mBl7MjtlsZ1xE8MRmF_4"
        );
    }
}
