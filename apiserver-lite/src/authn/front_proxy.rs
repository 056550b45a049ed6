//! Believing the user that a trusted proxy names in the headers, and telling aggregated servers whom to believe.

use std::{path::PathBuf, sync::Arc};

use anyhow::{Context, ensure};
use http::{HeaderMap, HeaderName};
use keelson_resources::User;
use percent_encoding::percent_decode_str;
use rustls::server::danger::ClientCertVerifier;
use serde_json::{Value, json};

use super::Identity;
use crate::{http::tls, json::Json};

#[derive(clap::Args, Clone, Debug)]
#[group(id = "front-proxy")]
pub(crate) struct Options {
    /// Authorities of the proxies that may name a request's user in its headers; not those of ordinary clients
    #[arg(long)]
    pub(crate) requestheader_client_ca_file: Option<PathBuf>,
    /// Common names that those proxies may have; any, if there are none
    #[arg(long, value_delimiter = ',')]
    requestheader_allowed_names: Vec<String>,
    /// Headers that hold the user's name; the first that is present counts
    #[arg(long, value_delimiter = ',')]
    requestheader_username_headers: Vec<String>,
    /// Headers that hold the user's UID
    #[arg(long, value_delimiter = ',')]
    requestheader_uid_headers: Vec<String>,
    /// Headers that hold the user's groups
    #[arg(long, value_delimiter = ',')]
    requestheader_group_headers: Vec<String>,
    /// Beginnings of the headers that hold the user's extra fields
    #[arg(long, value_delimiter = ',')]
    requestheader_extra_headers_prefix: Vec<String>,
}

pub(super) struct FrontProxy {
    pub(super) verifier: Arc<dyn ClientCertVerifier>,
    options: Options,
}

impl FrontProxy {
    pub(super) fn new(options: &Options) -> anyhow::Result<Option<Self>> {
        let Some(authorities) = &options.requestheader_client_ca_file else { return Ok(None) };
        let mut options = options.clone();
        options.requestheader_allowed_names.retain(|name| !name.is_empty());
        for name in options.whole_headers().chain(&options.requestheader_extra_headers_prefix) {
            ensure!(HeaderName::try_from(name).is_ok(), "--requestheader-*: {name:?} is not the name of a header");
        }
        Ok(Some(Self { verifier: tls::client_verifier(authorities)?, options }))
    }

    pub(super) fn allows(&self, common_name: &str) -> bool {
        let allowed = &self.options.requestheader_allowed_names;
        allowed.is_empty() || allowed.iter().any(|name| name == common_name)
    }

    /// The user that the headers name. They are removed whoever sent them, so that none is passed on.
    pub(super) fn take(&self, headers: &mut HeaderMap) -> Option<User> {
        let options = &self.options;
        let mut take = |names: &[String]| names.iter().flat_map(|name| take_values(headers, name)).collect::<Vec<_>>();
        let (names, uids) = (take(&options.requestheader_username_headers), take(&options.requestheader_uid_headers));
        let groups = take(&options.requestheader_group_headers);
        let name = names.first().map_or("", String::as_str);
        let mut user = User::authenticated(name, groups.iter().map(String::as_str))
            .with_uid(uids.first().map_or("", String::as_str));
        for prefix in options.requestheader_extra_headers_prefix.iter().map(|prefix| prefix.to_ascii_lowercase()) {
            let keys: Vec<_> =
                headers.keys().filter_map(|name| name.as_str().strip_prefix(&prefix)).map(str::to_owned).collect();
            for key in keys {
                let values = take_values(headers, &format!("{prefix}{key}"));
                user.extra.entry(percent_decode_str(&key).decode_utf8_lossy().into()).or_default().extend(values);
            }
        }
        (!name.is_empty()).then_some(user)
    }
}

fn take_values(headers: &mut HeaderMap, name: &str) -> Vec<String> {
    let values = headers.get_all(name).iter().filter(|value| !value.is_empty());
    let values = values.map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned()).collect();
    headers.remove(name);
    values
}

impl Options {
    fn whole_headers(&self) -> impl Iterator<Item = &String> {
        [&self.requestheader_username_headers, &self.requestheader_uid_headers, &self.requestheader_group_headers]
            .into_iter()
            .flatten()
    }
}

/// The ConfigMap from which an aggregated server learns to authenticate as this one does.
pub(super) fn published(options: &crate::Options) -> anyhow::Result<Value> {
    let (proxy, mut data) = (&options.front_proxy, json!({}));
    for (key, file) in [
        ("client-ca-file", &options.client_ca_file),
        ("requestheader-client-ca-file", &proxy.requestheader_client_ca_file),
    ] {
        if let Some(file) = file {
            data.set(&[key], tls::public_pem(file).with_context(|| format!("cannot publish {}", file.display()))?);
        }
    }
    for (key, list) in [
        ("allowed-names", &proxy.requestheader_allowed_names),
        ("username-headers", &proxy.requestheader_username_headers),
        ("uid-headers", &proxy.requestheader_uid_headers),
        ("group-headers", &proxy.requestheader_group_headers),
        ("extra-headers-prefix", &proxy.requestheader_extra_headers_prefix),
    ] {
        if proxy.requestheader_client_ca_file.is_some() {
            let list: Value = list.iter().filter(|item| !item.is_empty()).cloned().collect();
            data.set(&[&format!("requestheader-{key}")], list.to_string());
        }
    }
    let metadata = json!({"namespace": "kube-system", "name": "extension-apiserver-authentication"});
    Ok(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}))
}
