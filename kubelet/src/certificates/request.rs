//! One certificate signing request, from a new key to the issued certificate.

use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use futures::StreamExt;
use k8s_openapi::ByteString;
use k8s_openapi::api::certificates::v1::{CertificateSigningRequest, CertificateSigningRequestSpec};
use kube::api::{ObjectMeta, PostParams};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, ResourceExt};
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair, PublicKeyData};

use super::store::Certificate;

/// Then a new request is made, in case this one was overlooked.
const APPROVAL_PATIENCE: Duration = Duration::from_secs(15 * 60);

pub(super) enum Purpose {
    Client,
    /// For these names and addresses.
    Serving(Vec<String>),
}

impl Purpose {
    pub(super) fn file_name(&self) -> &'static str {
        match self {
            Self::Client => "kubelet-client",
            Self::Serving(_) => "kubelet-server",
        }
    }

    pub(super) fn hosts(&self) -> &[String] {
        match self {
            Self::Client => &[],
            Self::Serving(hosts) => hosts,
        }
    }
}

pub(super) fn user(node: &str) -> String {
    format!("system:node:{node}")
}

/// Returns the certificate followed by its key, in PEM.
pub(super) async fn obtain(client: Client, node: &str, purpose: &Purpose) -> anyhow::Result<String> {
    let (api, key) = (Api::all(client), KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?);
    let created = api.create(&PostParams::default(), &describe(&key, node, purpose)?).await;
    let name = created.map_err(|error| anyhow!(keelson_client::describe(&error)))?.name_any();
    tracing::info!("waiting for the certificate signing request {name} to be approved");
    let outcome = tokio::time::timeout(APPROVAL_PATIENCE, issued(api, &name)).await;
    let pem = outcome.unwrap_or_else(|_| bail!("nobody approved and signed it")).context(name)?;
    let certificate = Certificate::read(pem.as_bytes()).context("what was issued is no certificate")?;
    ensure!(certificate.public_key == key.der_bytes(), "the issued certificate is for another key");
    ensure!(certificate.is_live(), "the issued certificate expired at {}; is the clock right?", certificate.end);
    Ok(format!("{}\n{}", pem.trim_end(), key.serialize_pem()))
}

fn describe(key: &KeyPair, node: &str, purpose: &Purpose) -> Result<CertificateSigningRequest, rcgen::Error> {
    let mut params = CertificateParams::new(purpose.hosts())?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::OrganizationName, "system:nodes");
    params.distinguished_name.push(DnType::CommonName, user(node));
    let (signer, usage) = match purpose {
        Purpose::Client => ("kubernetes.io/kube-apiserver-client-kubelet", "client auth"),
        Purpose::Serving(_) => ("kubernetes.io/kubelet-serving", "server auth"),
    };
    Ok(CertificateSigningRequest {
        metadata: ObjectMeta { generate_name: Some("csr-".into()), ..ObjectMeta::default() },
        spec: CertificateSigningRequestSpec {
            request: ByteString(params.serialize_request(key)?.pem()?.into()),
            signer_name: signer.into(),
            usages: Some(vec!["digital signature".into(), usage.into()]),
            ..CertificateSigningRequestSpec::default()
        },
        status: None,
    })
}

async fn issued(api: Api<CertificateSigningRequest>, name: &str) -> anyhow::Result<String> {
    let mut events = keelson_client::watch(api, watcher::Config::default().fields(&format!("metadata.name={name}")));
    loop {
        let status = match events.next().await {
            Some(Event::Apply(request) | Event::InitApply(request)) => request.status.unwrap_or_default(),
            Some(Event::Init | Event::InitDone) => continue,
            Some(Event::Delete(_)) | None => bail!("it was deleted"),
        };
        if let Some(end) = status.conditions.iter().flatten().find(|it| matches!(&*it.type_, "Denied" | "Failed")) {
            bail!("{}: {}", end.type_, end.message.as_deref().unwrap_or("no reason was given"));
        }
        if let Some(pem) = status.certificate.filter(|pem| !pem.0.is_empty()) {
            return Ok(String::from_utf8(pem.0)?);
        }
    }
}
