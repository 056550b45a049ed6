//! A webhook as its configuration file describes it: a kubeconfig, whose cluster is the webhook and whose user is this
//! server.

use std::path::Path;

use anyhow::{Context, bail, ensure};
use http::Uri;
use keelson_tls::KeyHolder;
use serde_json::Value;

use super::{Address, Credentials, Remote, credentials::pem, trust};
use crate::{json::Json, options::read_document};

impl Remote {
    pub(crate) fn from_kubeconfig(path: &Path) -> anyhow::Result<Self> {
        let load = || build(&read_document(path)?, path.parent().unwrap_or(path));
        load().with_context(|| format!("cannot use the webhook configuration {}", path.display()))
    }
}

fn build(config: &Value, folder: &Path) -> anyhow::Result<Remote> {
    let context = entry(config, "context", &config["current-context"])?;
    let cluster = entry(config, "cluster", &context["cluster"])?;
    if let Some(field) = ["proxy-url", "tls-server-name"].into_iter().find(|field| !cluster[field].is_null()) {
        bail!("{field} is not supported");
    }
    let credentials = Credentials::new(entry(config, "user", &context["user"])?, folder)?;
    let url: Uri = cluster["server"].text().parse().context("the cluster has no valid server")?;
    ensure!(matches!(url.scheme_str(), Some("http" | "https")), "the server must begin with https:// or http://");
    let builder = if url.scheme_str() == Some("http") || cluster["insecure-skip-tls-verify"] == true {
        keelson_tls::client(KeyHolder::new(Vec::new()))?
    } else {
        keelson_tls::client(trust(&pem(cluster, "certificate-authority", folder)?)?)?
    };
    Ok(credentials.shown_to(Address::Url(url), Ok(builder)))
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
