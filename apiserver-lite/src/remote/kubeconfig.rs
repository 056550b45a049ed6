//! A webhook as its configuration file describes it: a kubeconfig, whose cluster is the webhook and whose user is this
//! server.

use std::path::Path;

use anyhow::{Context, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderValue, Uri};
use keelson_tls::KeyHolder;
use rustls::{
    ClientConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use serde_json::Value;

use super::{Address, Remote, trust};
use crate::{json::Json, options::read_document};

impl Remote {
    pub(crate) fn from_kubeconfig(path: &Path) -> anyhow::Result<Self> {
        let load = || build(&read_document(path)?, path.parent().unwrap_or(path));
        load().with_context(|| format!("cannot use the webhook configuration {}", path.display()))
    }
}

fn build(config: &Value, folder: &Path) -> anyhow::Result<Remote> {
    let context = entry(config, "context", &config["current-context"])?;
    let (cluster, user) = (entry(config, "cluster", &context["cluster"])?, entry(config, "user", &context["user"])?);
    let unsupported = [
        (cluster, "proxy-url"),
        (cluster, "tls-server-name"),
        (user, "exec"),
        (user, "auth-provider"),
        (user, "password"),
    ];
    if let Some((_, field)) = unsupported.iter().find(|(holder, field)| !holder[field].is_null()) {
        bail!("{field} is not supported");
    }
    let url: Uri = cluster["server"].text().parse().context("the cluster has no valid server")?;
    ensure!(matches!(url.scheme_str(), Some("http" | "https")), "the server must begin with https:// or http://");
    let tls = match url.scheme_str() {
        Some("https") => tls(cluster, user, folder)?,
        _ => keelson_tls::client(KeyHolder::new(Vec::new()))?.with_no_client_auth(),
    };
    let token = match user["tokenFile"].as_str() {
        Some(file) => read(&folder.join(file))?,
        None => user["token"].text().to_owned(),
    };
    let bearer = Some(token.trim()).filter(|token| !token.is_empty()).map(|token| format!("Bearer {token}"));
    let authorization = bearer.map(HeaderValue::try_from).transpose().context("the token is not one line of text")?;
    Ok(Remote { authorization, ..Remote::new(Address::Url(url), Ok(tls)) })
}

/// The cluster, user or context of a name. Without a name it is the first, or null.
fn entry<'a>(config: &'a Value, sort: &str, name: &Value) -> anyhow::Result<&'a Value> {
    let list = &config[format!("{sort}s")];
    if name.text().is_empty() {
        return Ok(&list[0][sort]);
    }
    let found = list.items().iter().find(|entry| entry["name"] == *name);
    Ok(&found.with_context(|| format!("it has no {sort} named {name}"))?[sort])
}

fn tls(cluster: &Value, user: &Value, folder: &Path) -> anyhow::Result<ClientConfig> {
    let pem = |holder: &Value, field: &str| match (holder[format!("{field}-data")].as_str(), holder[field].as_str()) {
        (Some(data), _) => {
            BASE64_STANDARD.decode(data.trim()).ok().with_context(|| format!("{field}-data is not base64"))
        }
        (None, Some(file)) => read(&folder.join(file)).map(String::into_bytes),
        (None, None) => Ok(Vec::new()),
    };
    let builder = match cluster["insecure-skip-tls-verify"].as_bool() {
        Some(true) => keelson_tls::client(KeyHolder::new(Vec::new()))?,
        _ => keelson_tls::client(trust(&pem(cluster, "certificate-authority")?)?)?,
    };
    let (chain, key) = (pem(user, "client-certificate")?, pem(user, "client-key")?);
    if chain.is_empty() && key.is_empty() {
        return Ok(builder.with_no_client_auth());
    }
    let chain = CertificateDer::pem_slice_iter(&chain).filter_map(Result::ok).collect();
    let key = PrivateKeyDer::from_pem_slice(&key).ok().context("client-key holds no private key")?;
    builder.with_client_auth_cert(chain, key).context("cannot use client-certificate with client-key")
}

fn read(path: &Path) -> anyhow::Result<String> {
    keelson_conventions::read_text(path).with_context(|| format!("cannot read {}", path.display()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_cannot_be_honoured_is_named() {
        let clusters =
            json!([{"name": "a", "cluster": {"server": "https://127.0.0.1/", "certificate-authority": "ca.pem"}}]);
        for (config, cause) in [
            (json!({}), "no valid server"),
            (json!({"current-context": "b"}), "no context named \"b\""),
            (json!({"clusters": clusters}), "cannot read /nonexistent/ca.pem"),
            (json!({"clusters": clusters, "users": [{"user": {"exec": {}}}]}), "exec is not supported"),
        ] {
            let error = build(&config, Path::new("/nonexistent")).err().unwrap().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
