//! Registry credentials, from Docker configuration files and the pull secrets that hold them.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use k8s_openapi::api::core::v1::Secret;
use keelson_cri::v1::AuthConfig;
use serde::Deserialize;

use super::reference::Reference;

/// One source of credentials. It has no `Debug`, so that it cannot end up in a log.
#[derive(Default, Deserialize)]
pub(crate) struct Keyring {
    #[serde(default)]
    auths: BTreeMap<String, Entry>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    username: String,
    password: String,
    /// `username:password` in base64.
    auth: String,
    identitytoken: String,
    registrytoken: String,
}

impl Keyring {
    /// Reads a `config.json`. The error gives a position but never quotes the text.
    pub(crate) fn from_json(bytes: &[u8]) -> Result<Self, String> {
        parse(bytes)
    }

    pub(crate) fn from_secret(secret: &Secret) -> Result<Self, String> {
        let value = |key: &str| secret.data.as_ref()?.get(key).map(|bytes| bytes.0.as_slice());
        match (value(".dockerconfigjson"), value(".dockercfg")) {
            (Some(bytes), _) => parse(bytes),
            (None, Some(bytes)) => parse(bytes).map(|auths| Self { auths }),
            (None, None) => Err("it has no key .dockerconfigjson".into()),
        }
    }

    /// The credentials that apply to an image, the most specific first.
    pub(crate) fn matching(&self, image: &Reference<'_>) -> Vec<AuthConfig> {
        let mut found: Vec<_> = self.auths.iter().map(|(key, entry)| (scope(key), entry)).collect();
        found.retain(|((host, path), _)| host_matches(host, image.registry) && is_within(&image.path, path));
        found.sort_by_key(|((host, path), _)| (std::cmp::Reverse(path.len()), host.contains('*')));
        found.into_iter().map(|(_, entry)| entry.to_auth()).collect()
    }
}

impl Entry {
    fn to_auth(&self) -> AuthConfig {
        let decoded = STANDARD_NO_PAD.decode(self.auth.trim().trim_end_matches('=')).unwrap_or_default();
        let decoded = String::from_utf8_lossy(&decoded);
        let (username, password) = decoded.split_once(':').unwrap_or((&self.username, &self.password));
        AuthConfig {
            username: username.into(),
            password: password.into(),
            identity_token: self.identitytoken.clone(),
            registry_token: self.registrytoken.clone(),
            ..AuthConfig::default()
        }
    }
}

fn parse<T: serde::de::DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    serde_json::from_str(&keelson_conventions::decode_text(bytes).map_err(|error| error.to_string())?)
        .map_err(|error| format!("it is not a Docker configuration (line {}, column {})", error.line(), error.column()))
}

/// The registry and the path that a key such as `https://index.docker.io/v1/` covers.
fn scope(key: &str) -> (&str, &str) {
    let key = key.split_once("://").map_or(key, |(_, rest)| rest);
    let (host, path) = key.split_once('/').unwrap_or((key, ""));
    let path = path.strip_prefix("v1/").or_else(|| path.strip_prefix("v2/")).unwrap_or(path);
    let host = if matches!(host, "index.docker.io" | "registry-1.docker.io") { "docker.io" } else { host };
    (host, path.trim_end_matches('/'))
}

fn is_within(path: &str, scope: &str) -> bool {
    scope.is_empty() || path.strip_prefix(scope).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// A `*` stands for part of one label of the host name, and never for a port.
fn host_matches(pattern: &str, host: &str) -> bool {
    let label_matches = |(pattern, label): (&str, &str)| match pattern.split_once('*') {
        Some((start, end)) => {
            label.strip_prefix(start).and_then(|rest| rest.strip_suffix(end)).is_some_and(|it| !it.contains(':'))
        }
        None => pattern == label,
    };
    pattern.split('.').count() == host.split('.').count() && pattern.split('.').zip(host.split('.')).all(label_matches)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_go_only_to_their_own_registry_and_path() {
        let keyring = Keyring::from_json(
            br#"{"auths": {
                "https://index.docker.io/v1/": {"auth": "aHViOnA6dw=="},
                "*.r.test": {"username": "any"},
                "a.r.test/team": {"username": "team"},
                "r.test:5000": {"username": "port"}
            }}"#,
        );
        let keyring = keyring.unwrap();
        let found = |image| keyring.matching(&Reference::parse(image).unwrap());
        for (image, users) in [
            ("nginx", &["hub"][..]),
            ("a.r.test/team/app", &["team", "any"]),
            ("a.r.test/teammate", &["any"]),
            ("r.test/app", &[]),
            ("r.test:5000/app", &["port"]),
            ("a.r.test.other.test/app", &[]),
        ] {
            assert_eq!(found(image).iter().map(|auth| &auth.username).collect::<Vec<_>>(), users, "{image}");
        }
        assert_eq!(found("nginx")[0].password, "p:w");
    }

    #[test]
    fn a_broken_file_is_reported_without_its_text() {
        let error = Keyring::from_json(br#"{"auths": "hunter2"}"#).err().unwrap();
        assert!(error.contains("line 1") && !error.contains("hunter2"), "{error}");
    }
}
