//! What a driver's calls need from the API.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Node, Pod, Secret, SecretReference, ServiceAccountTokenProjection};
use k8s_openapi::api::storage::v1::{CSIDriver, CSIDriverSpec, VolumeAttachment};
use kube::{Api, Client};
use tokio::time::timeout;

use super::Csi;
use super::record::Record;
use crate::error::{Error, Result};
use crate::token::Tokens;

const PATIENCE: Duration = Duration::from_secs(10);
/// A cloud disk takes a while. After this the pod's events say that it waits, and it goes on waiting.
const ATTACH_PATIENCE: Duration = Duration::from_secs(30);

pub(super) async fn ask<T>(kind: &str, name: &str, request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    let what = || format!("{kind} {name:?}");
    let answer = timeout(PATIENCE, Box::pin(request)).await;
    answer
        .map_err(|_| Error::Fetch { what: what(), cause: "timed out".into() })?
        .map_err(|it| Error::fetch(what(), &it))
}

impl Csi {
    pub(super) fn client(&self) -> Result<Client> {
        self.client.clone().ok_or_else(|| Error::standalone("what a CSI volume needs".into()))
    }

    /// A driver without a CSIDriver object has every field unset.
    pub(super) async fn driver_spec(&self, name: &str) -> Result<CSIDriverSpec> {
        let object = ask("csidriver", name, Api::<CSIDriver>::all(self.client()?).get_opt(name)).await?;
        Ok(object.unwrap_or_default().spec)
    }

    pub(super) async fn secrets(&self, reference: Option<&SecretReference>) -> Result<BTreeMap<String, String>> {
        let Some(reference) = reference else { return Ok(BTreeMap::new()) };
        let [namespace, name] = [&reference.namespace, &reference.name].map(|it| it.as_deref().unwrap_or_default());
        let secret = ask("secret", name, Api::<Secret>::namespaced(self.client()?, namespace).get(name)).await?;
        let texts = secret.data.into_iter().flatten().map(|(key, value)| match String::from_utf8(value.0) {
            Ok(text) => Ok((key, text)),
            Err(_) => Err(Error::Invalid(format!("the key {key:?} of secret {name:?} is not text, as CSI requires"))),
        });
        texts.collect()
    }

    /// The pod's tokens for the audiences that the driver asks for, as a JSON object.
    pub(super) async fn tokens(&self, pod: &Pod, driver: &CSIDriverSpec, cache: &Tokens) -> Result<Option<String>> {
        let mut tokens = BTreeMap::new();
        for request in driver.token_requests.iter().flatten() {
            let (audience, expiration_seconds) = (Some(request.audience.clone()), request.expiration_seconds);
            let projection = ServiceAccountTokenProjection { audience, expiration_seconds, path: String::new() };
            tokens.insert(&request.audience, cache.get(self.client.as_ref(), pod, &projection).await?);
        }
        Ok((!tokens.is_empty()).then(|| serde_json::json!(tokens).to_string()))
    }

    /// Returns what the attacher has to tell the driver. The stored Node must show the volume as both attached and in
    /// use: the controller changes it only by its version, so it cannot then be about to detach the volume.
    pub(super) async fn await_attachment(&self, record: &Record) -> Result<BTreeMap<String, String>> {
        if record.attachment.is_empty() {
            return Ok(BTreeMap::new());
        }
        let (name, mut node) = (record.unique_name(), self.node.clone());
        let is_held = timeout(ATTACH_PATIENCE, node.wait_for(|node| holds(node, &name))).await.is_ok();
        let attachments = Api::<VolumeAttachment>::all(self.client()?);
        let attachment = ask("volumeattachment", &record.attachment, attachments.get(&record.attachment)).await;
        let attachment = if is_held { attachment? } else { attachment.unwrap_or_default() };
        let status = attachment.status.unwrap_or_default();
        if is_held && status.attached && attachment.metadata.deletion_timestamp.is_none() {
            return Ok(status.attachment_metadata.unwrap_or_default());
        }
        let why = status.attach_error.and_then(|error| error.message);
        let why = why.unwrap_or_else(|| format!("see volumeattachment {}", record.attachment));
        Err(Error::Invalid(format!("CSI driver {} has not attached it to the node: {why}", record.driver)))
    }
}

fn holds(node: &Node, volume: &str) -> bool {
    node.status.as_ref().is_some_and(|status| {
        status.volumes_in_use.iter().flatten().any(|name| name == volume)
            && status.volumes_attached.iter().flatten().any(|attached| attached.name == volume)
    })
}
