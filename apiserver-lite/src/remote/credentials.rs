//! How this server proves itself to another: what a kubeconfig says of a user.

use std::{path::Path, sync::Arc};

use anyhow::{Context, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::HeaderValue;
use rustls::{ClientConfig, ConfigBuilder, client::WantsClientCert, sign::SingleCertAndKey};
use serde_json::Value;

use super::{Address, Remote};
use crate::{
    http::tls::{self, Pem},
    json::Json,
};

#[derive(Clone, Default)]
pub(crate) struct Credentials {
    identity: Option<Arc<SingleCertAndKey>>,
    authorization: Option<HeaderValue>,
}

impl Credentials {
    /// `folder` is the kubeconfig's own.
    pub(crate) fn new(user: &Value, folder: &Path) -> anyhow::Result<Self> {
        if let Some(field) = ["exec", "auth-provider", "as"].into_iter().find(|field| !user[field].is_null()) {
            bail!("{field} is not supported");
        }
        let given = |field: &str| pem(user, field, folder).map(|text| Pem { origin: field.into(), text });
        let (certificate, key) = (given("client-certificate")?, given("client-key")?);
        let has_identity = !(certificate.text.is_empty() && key.text.is_empty());
        let identity = has_identity.then(|| tls::identity(&certificate, &key)).transpose()?;
        Ok(Self { identity, authorization: authorization(user, folder)? })
    }

    pub(super) fn shown_to(
        self,
        address: Address,
        tls: anyhow::Result<ConfigBuilder<ClientConfig, WantsClientCert>>,
    ) -> Remote {
        let tls = tls.map(|builder| match self.identity {
            Some(identity) => builder.with_client_cert_resolver(identity),
            None => builder.with_no_client_auth(),
        });
        Remote { authorization: self.authorization, ..Remote::new(address, tls) }
    }
}

fn authorization(user: &Value, folder: &Path) -> anyhow::Result<Option<HeaderValue>> {
    let token = match user["tokenFile"].as_str() {
        Some(file) => read(&folder.join(file))?,
        None => user["token"].text().to_owned(),
    };
    let header = match (token.trim(), user["username"].text(), user["password"].text()) {
        ("", "", "") => return Ok(None),
        ("", name, password) => format!("Basic {}", BASE64_STANDARD.encode(format!("{name}:{password}"))),
        (token, ..) => format!("Bearer {token}"),
    };
    header.try_into().map(Some).context("the token is not one line of text")
}

/// What a cluster or a user gives in `FIELD-data`, or in the file that `FIELD` names.
pub(super) fn pem(holder: &Value, field: &str, folder: &Path) -> anyhow::Result<Vec<u8>> {
    match (holder[format!("{field}-data")].as_str(), holder[field].as_str()) {
        (Some(data), _) => {
            let data: String = data.split_whitespace().collect();
            BASE64_STANDARD.decode(data).ok().with_context(|| format!("{field}-data is not base64"))
        }
        (None, Some(file)) => read(&folder.join(file)).map(String::into_bytes),
        (None, None) => Ok(Vec::new()),
    }
}

fn read(path: &Path) -> anyhow::Result<String> {
    keelson_conventions::read_text(path).with_context(|| format!("cannot read {}", path.display()))
}
