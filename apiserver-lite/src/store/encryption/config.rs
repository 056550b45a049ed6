//! Reads an `EncryptionConfiguration`. No message quotes a value that could be a misplaced key.

use anyhow::{Context, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use ring::{
    aead::{AES_128_GCM, AES_256_GCM, LessSafeKey, UnboundKey},
    digest::{SHA256, digest},
};
use serde_json::Value;

use super::{Cipher, Encryption, Rule, Secret, covers};
use crate::json::Json;

const API_VERSION: &str = "apiserver.config.k8s.io/v1";
const KIND: &str = "EncryptionConfiguration";

pub(super) fn parse(file: &[u8]) -> anyhow::Result<Encryption> {
    let documents = keelson_conventions::decode_documents(file)?;
    let [document] = documents.as_slice() else { bail!("it holds {} documents, not one", documents.len()) };
    ensure!(document["apiVersion"] == API_VERSION && document["kind"] == KIND, "it is no {KIND} of {API_VERSION}");
    only(document, &["apiVersion", "kind", "resources"])?;
    let rules = each(document, "resources", rule)?;
    let patterns: Vec<_> = rules.iter().flat_map(|rule| &rule.resources).collect();
    for (index, pattern) in patterns.iter().enumerate() {
        if let Some(earlier) = patterns.iter().take(index).find(|earlier| covers(earlier, pattern)) {
            bail!("the resource {pattern:?} would have no effect, as {earlier:?} comes before it");
        }
    }
    Ok(Encryption { rules: rules.into() })
}

fn rule(entry: &Value) -> anyhow::Result<Rule> {
    only(entry, &["resources", "providers"])?;
    let resources = each(entry, "resources", resource)?;
    Ok(Rule { resources, ciphers: each(entry, "providers", provider)?.into_iter().flatten().collect() })
}

fn resource(entry: &Value) -> anyhow::Result<String> {
    let (name, group) = entry.text().split_once('.').unwrap_or((entry.text(), ""));
    let plain = |part: &str| part.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.'));
    match (name, group) {
        ("*", _) if entry != "*" && (group == "*" || plain(group)) => Ok(entry.text().into()),
        ("events", "events.k8s.io") => bail!("these are stored as `events`; name those"),
        _ if !name.is_empty() && plain(name) && plain(group) => Ok(entry.text().trim_end_matches('.').into()),
        _ => bail!("write a resource in lower case, as in secrets, deployments.apps, *.apps, *. or *.*"),
    }
}

fn provider(entry: &Value) -> anyhow::Result<Vec<Cipher>> {
    let kinds: Vec<_> = entry.as_object().into_iter().flatten().collect();
    let [(kind, settings)] = kinds.as_slice() else { bail!("give exactly one provider, such as aesgcm or identity") };
    match kind.as_str() {
        "identity" => Ok(vec![Cipher::Identity]),
        "aesgcm" => only(settings, &["keys"]).and_then(|()| each(settings, "keys", key)).context("aesgcm"),
        other => bail!("the provider {other:?} is not supported; aesgcm and identity are"),
    }
}

fn key(entry: &Value) -> anyhow::Result<Cipher> {
    only(entry, &["name", "secret"])?;
    let name = entry["name"].text();
    ensure!(!name.is_empty() && !name.contains(':'), "a key needs a name, as text and without a colon");
    let secret: String = entry["secret"].text().split_whitespace().collect();
    let secret = BASE64_STANDARD.decode(secret).map_err(|_| anyhow!("the secret of {name:?} is not in base64"))?;
    let algorithm = if secret.len() == AES_128_GCM.key_len() { &AES_128_GCM } else { &AES_256_GCM };
    let key = UnboundKey::new(algorithm, &secret)
        .map_err(|_| anyhow!("the secret of {name:?} has {} bytes, and must have 16 or 32", secret.len()))?;
    let key = Box::new(Secret { key: LessSafeKey::new(key), fingerprint: digest(&SHA256, &secret) });
    Ok(Cipher::AesGcm { prefix: format!("k8s:enc:aesgcm:v1:{name}:").into(), key })
}

/// Reads each item of a list that must have some.
fn each<T>(parent: &Value, field: &str, read: fn(&Value) -> anyhow::Result<T>) -> anyhow::Result<Vec<T>> {
    let items = parent[field].items();
    ensure!(!items.is_empty(), "{field} must be a list, and not an empty one");
    items.iter().enumerate().map(|(index, item)| read(item).with_context(|| format!("{field}[{index}]"))).collect()
}

fn only(object: &Value, known: &[&str]) -> anyhow::Result<()> {
    let fields = object.as_object().with_context(|| format!("expected the fields {}", known.join(", ")))?;
    match fields.keys().find(|field| !known.contains(&field.as_str())) {
        Some(field) => bail!("unknown field {field:?}"),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECRET: &str = "c2l4dGVlbi1ieXRlLWtleQ==";

    fn file(resources: &str, provider: &str) -> String {
        let rule = format!("- resources: [{resources}]\r\n  providers: [{provider}]");
        format!("\u{feff}# keys\r\napiVersion: {API_VERSION}\r\nkind: {KIND}\r\nresources:\r\n{rule}")
            .replace("SECRET", SECRET)
    }

    #[test]
    fn a_fault_is_named_and_no_key_is_quoted() {
        let good = "{aesgcm: {keys: [{name: a, secret: SECRET}]}}";
        assert!(parse(file("secrets, '*.apps', '*.*'", good).as_bytes()).unwrap().has_keys());
        for (resources, provider, expected) in [
            ("secrets", "{aescbc: {keys: [{name: a, secret: SECRET}]}}", r#"providers[0]: the provider "aescbc" is"#),
            ("secrets", "{identity: {}}, {kms: {name: vault}}", r#"providers[1]: the provider "kms" is not"#),
            ("secrets", "{identity: {}, aesgcm: {}}", "exactly one provider"),
            ("secrets", "", "providers must be a list"),
            ("secrets", "{aesgcm: {keys: [SECRET]}}", "keys[0]: expected the fields name, secret"),
            ("secrets", "{aesgcm: {keys: [{name: a, secrets: SECRET}]}}", r#"unknown field "secrets""#),
            ("secrets", "{aesgcm: {keys: [{name: a, secret: SECRET!}]}}", "not in base64"),
            ("secrets", "{aesgcm: {keys: [{name: a, secret: YWJj}]}}", "has 3 bytes"),
            ("Secrets", good, "in lower case"),
            ("'*'", good, "in lower case"),
            ("'*.', secrets", good, r#""secrets" would have no effect"#),
        ] {
            let message = format!("{:#}", parse(file(resources, provider).as_bytes()).err().unwrap());
            assert!(message.contains(expected) && !message.contains(SECRET), "{message}");
        }
    }
}
