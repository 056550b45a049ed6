//! Encryption at rest: between an object's JSON in memory and its bytes on a disk, in etcd or in a backup.
//!
//! A sealed object is `k8s:enc:aesgcm:v1:KEY-NAME:`, a random nonce, and the AES-GCM ciphertext. Its place in the store
//! is authenticated with it, so it cannot be moved to a name that somebody else may read.

mod config;

use std::{borrow::Cow, fs, path::Path};

use anyhow::{Context, bail};
use parking_lot::RwLock;
use ring::{
    aead::{Aad, LessSafeKey, NONCE_LEN, Nonce},
    digest::Digest,
    rand::{SecureRandom, SystemRandom},
};

use super::Key;

const SEALED: &[u8] = b"k8s:enc:";

/// By default nothing is encrypted.
#[derive(Default)]
pub(crate) struct Encryption {
    rules: RwLock<Vec<Rule>>,
}

struct Rule {
    /// As in `secrets`, `deployments.apps`, `*.apps`, `*.` or `*.*`.
    resources: Vec<String>,
    /// The first writes, and all read.
    ciphers: Vec<Cipher>,
}

#[derive(PartialEq)]
enum Cipher {
    Identity,
    AesGcm { prefix: Vec<u8>, key: Box<Secret> },
}

struct Secret {
    key: LessSafeKey,
    fingerprint: Digest,
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.fingerprint.as_ref() == other.fingerprint.as_ref()
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{collection} {:?} {fault}", key.as_str().trim_start_matches('/'))]
pub(crate) struct EncryptionError {
    collection: String,
    key: Key,
    fault: Fault,
}

#[derive(Debug, thiserror::Error)]
enum Fault {
    #[error("is encrypted with the key {0:?}, which --encryption-provider-config does not give for this resource")]
    MissingKey(String),
    #[error("cannot be decrypted: the key {0:?} in --encryption-provider-config is wrong, or the object is damaged")]
    WrongKey(String),
    #[error("is not encrypted yet; add `identity: {{}}` as the last provider in --encryption-provider-config")]
    Plain,
    #[error("cannot be encrypted: the system gives no random numbers")]
    Sealing,
}

pub(crate) struct Opened<'a> {
    pub(crate) json: Cow<'a, [u8]>,
    /// Whether it would be written in another way now.
    pub(crate) stale: bool,
}

pub(crate) fn is_sealed(stored: &[u8]) -> bool {
    stored.starts_with(SEALED)
}

impl Encryption {
    pub(super) fn load(path: &Path) -> anyhow::Result<Self> {
        let parsed = fs::read(path).map_err(Into::into).and_then(|file| config::parse(&file));
        parsed.with_context(|| format!("cannot use --encryption-provider-config {}", path.display()))
    }

    pub(super) fn has_keys(&self) -> bool {
        self.rules.read().iter().flat_map(|rule| &rule.ciphers).any(|cipher| !matches!(cipher, Cipher::Identity))
    }

    /// A changed file, if it can read what is being written now.
    pub(crate) fn successor(&self, file: &[u8]) -> anyhow::Result<Self> {
        let mut successor = config::parse(file)?;
        for (resource, old, new) in compared(&self.rules.read(), successor.rules.get_mut()) {
            match old.first().filter(|writer| !new.contains(writer)) {
                Some(Cipher::Identity) => {
                    bail!("{resource} are not encrypted yet; add `identity: {{}}` as the last provider")
                }
                Some(Cipher::AesGcm { prefix, .. }) => {
                    bail!("{resource} are encrypted with the key {:?}, which is missing or changed", key_name(prefix))
                }
                None => {}
            }
        }
        Ok(successor)
    }

    /// Whether a successor can read all that this one can.
    pub(crate) fn is_kept_by(&self, successor: &Self) -> bool {
        let (old, new) = (self.rules.read(), successor.rules.read());
        compared(&old, &new).all(|(_, old, new)| old.iter().all(|cipher| new.contains(cipher)))
    }

    pub(crate) fn replace(&self, successor: Self) {
        *self.rules.write() = successor.rules.into_inner();
    }

    pub(crate) fn seal<'a>(
        &self,
        collection: &str,
        key: &Key,
        json: &'a [u8],
    ) -> Result<Cow<'a, [u8]>, EncryptionError> {
        let rules = self.rules.read();
        let Some(Cipher::AesGcm { prefix, key: secret }) = ciphers(&rules, collection).first() else {
            return Ok(json.into());
        };
        let (mut nonce, mut text) = ([0; NONCE_LEN], json.to_vec());
        SystemRandom::new()
            .fill(&mut nonce)
            .and_then(|()| {
                secret.key.seal_in_place_append_tag(
                    Nonce::assume_unique_for_key(nonce),
                    place(collection, key),
                    &mut text,
                )
            })
            .map_err(|_| Fault::Sealing.of(collection, key))?;
        Ok([prefix.as_slice(), &nonce, &text].concat().into())
    }

    pub(crate) fn open<'a>(
        &self,
        collection: &str,
        key: &Key,
        stored: &'a [u8],
    ) -> Result<Opened<'a>, EncryptionError> {
        let (rules, mut tried) = (self.rules.read(), false);
        for (rank, cipher) in ciphers(&rules, collection).iter().enumerate() {
            let json = match cipher {
                Cipher::Identity => (!is_sealed(stored)).then_some(stored.into()),
                Cipher::AesGcm { prefix, key: secret } => stored.strip_prefix(prefix.as_slice()).and_then(|sealed| {
                    tried = true;
                    decrypt(&secret.key, place(collection, key), sealed).map(Cow::Owned)
                }),
            };
            if let Some(json) = json {
                return Ok(Opened { json, stale: rank > 0 });
            }
        }
        let fault = match (is_sealed(stored), tried) {
            (false, _) => Fault::Plain,
            (true, false) => Fault::MissingKey(key_name(stored)),
            (true, true) => Fault::WrongKey(key_name(stored)),
        };
        Err(fault.of(collection, key))
    }
}

impl Fault {
    fn of(self, collection: &str, key: &Key) -> EncryptionError {
        EncryptionError { collection: collection.into(), key: key.clone(), fault: self }
    }
}

fn ciphers<'a>(rules: &'a [Rule], collection: &str) -> &'a [Cipher] {
    let applies = |rule: &&Rule| rule.resources.iter().any(|pattern| covers(pattern, collection));
    rules.iter().find(applies).map_or(&[Cipher::Identity], |rule| &rule.ciphers)
}

/// Each resource that either of two configurations names, with its ciphers in both. Any collection fares as one of them.
fn compared<'a>(old: &'a [Rule], new: &'a [Rule]) -> impl Iterator<Item = (&'a String, &'a [Cipher], &'a [Cipher])> {
    let patterns = old.iter().chain(new).flat_map(|rule| &rule.resources);
    patterns.map(|pattern| (pattern, ciphers(old, pattern), ciphers(new, pattern)))
}

fn key_name(sealed: &[u8]) -> String {
    String::from_utf8_lossy(sealed.split(|byte| *byte == b':').nth(4).unwrap_or_default()).into()
}

fn place(collection: &str, key: &Key) -> Aad<String> {
    Aad::from([collection, key.as_str()].join("/"))
}

fn decrypt(secret: &LessSafeKey, place: Aad<String>, sealed: &[u8]) -> Option<Vec<u8>> {
    let (nonce, text) = sealed.split_first_chunk()?;
    let mut text = text.to_vec();
    let length = secret.open_in_place(Nonce::assume_unique_for_key(*nonce), place, &mut text).ok()?.len();
    text.truncate(length);
    Some(text)
}

fn covers(pattern: &str, resource: &str) -> bool {
    let group = resource.split_once('.').map_or("", |(_, group)| group);
    pattern == resource || pattern.strip_prefix("*.").is_some_and(|wanted| wanted == "*" || wanted == group)
}

#[cfg(test)]
pub(crate) mod tests {
    use base64::prelude::{BASE64_STANDARD, Engine};
    use serde_json::{Value, json};

    use super::*;

    /// A configuration for Secrets. Each provider is `identity`, or a key's name and the byte that fills it.
    pub(crate) fn configuration(providers: &[(&str, u8)]) -> String {
        let provider = |(name, byte): &(&str, u8)| match *name {
            "identity" => json!({"identity": {}}),
            name => json!({"aesgcm": {"keys": [{"name": name, "secret": BASE64_STANDARD.encode([*byte; 32])}]}}),
        };
        let rule = json!({"resources": ["secrets"], "providers": providers.iter().map(provider).collect::<Value>()});
        json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration", "resources": [rule]})
            .to_string()
    }

    fn encryption(providers: &[(&str, u8)]) -> Encryption {
        config::parse(configuration(providers).as_bytes()).unwrap()
    }

    #[test]
    fn a_sealed_object_opens_only_whole_and_in_its_own_place() {
        let (encryption, key) = (encryption(&[("one", 1)]), Key::new("ns", "s"));
        let sealed = encryption.seal("secrets", &key, b"{}").unwrap();
        assert!(sealed.starts_with(b"k8s:enc:aesgcm:v1:one:"));
        assert_ne!(sealed, encryption.seal("secrets", &key, b"{}").unwrap(), "a nonce is used once");
        assert_eq!(*encryption.open("secrets", &key, &sealed).unwrap().json, *b"{}");
        assert!(encryption.open("secrets", &Key::new("other", "s"), &sealed).is_err());
        for index in 0..sealed.len() {
            let mut damaged = sealed.to_vec();
            damaged[index] ^= 1;
            assert!(encryption.open("secrets", &key, &damaged).is_err());
            assert!(encryption.open("secrets", &key, &sealed[..index]).is_err());
        }
        assert_eq!(*encryption.seal("configmaps", &key, b"{}").unwrap(), *b"{}");
    }

    #[test]
    fn a_wildcard_covers_a_group_or_everything() {
        for (pattern, expected) in [
            ("secrets", [true, false, false]),
            ("*.", [true, false, false]),
            ("*.apps", [false, true, false]),
            ("*.*", [true, true, true]),
        ] {
            let covered = ["secrets", "deployments.apps", "secrets.example.com"].map(|name| covers(pattern, name));
            assert_eq!(covered, expected, "{pattern}");
        }
    }
}
