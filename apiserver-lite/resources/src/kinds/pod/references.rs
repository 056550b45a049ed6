//! The other objects that a pod names.

use serde_json::Value;

use super::containers;
use crate::json::Json;

pub(crate) fn secrets(pod: &Value) -> Vec<&str> {
    let mut names = from_environment(pod, "secretRef.name", "valueFrom.secretKeyRef.name");
    names.extend(pod.items("spec.imagePullSecrets").iter().map(|secret| secret.text("name")));
    for volume in pod.items("spec.volumes") {
        names.extend(volume.items("projected.sources").iter().map(|source| source.text("secret.name")));
        for (_, source) in volume.entries("") {
            names.extend(["secretName", "secretRef.name", "nodePublishSecretRef.name"].map(|path| source.text(path)));
        }
    }
    names.retain(|name| !name.is_empty());
    names
}

pub(crate) fn config_maps(pod: &Value) -> Vec<&str> {
    let mut names = from_environment(pod, "configMapRef.name", "valueFrom.configMapKeyRef.name");
    for volume in pod.items("spec.volumes") {
        let sources = volume.items("projected.sources").iter().chain([volume]);
        names.extend(sources.map(|source| source.text("configMap.name")));
    }
    names.retain(|name| !name.is_empty());
    names
}

fn from_environment<'a>(pod: &'a Value, whole: &str, key: &str) -> Vec<&'a str> {
    let mut names = Vec::new();
    for container in containers(&pod["spec"]) {
        names.extend(container.items("envFrom").iter().map(|source| source.text(whole)));
        names.extend(container.items("env").iter().map(|variable| variable.text(key)));
    }
    names
}

pub(crate) fn service_account(pod: &Value) -> Vec<&str> {
    pod.at("spec.serviceAccountName").as_str().into_iter().collect()
}

pub(crate) fn claims(pod: &Value) -> Vec<String> {
    let claim = |volume: &Value| match volume.at("persistentVolumeClaim.claimName").as_str() {
        Some(name) => Some(name.to_owned()),
        None => volume.has("ephemeral").then(|| format!("{}-{}", pod.name(), volume.text("name"))),
    };
    pod.items("spec.volumes").iter().filter_map(claim).collect()
}

pub(crate) fn projects(pod: &Value, source: &str) -> bool {
    pod.items("spec.volumes").iter().flat_map(|volume| volume.items("projected.sources")).any(|own| own.has(source))
}

/// Whether a node needs this secret to mount the persistent volume.
pub(crate) fn volume_uses_secret(volume: &Value, namespace: &str, name: &str) -> bool {
    let fields = ["secretRef", "nodeStageSecretRef", "nodePublishSecretRef", "nodeExpandSecretRef"];
    let mut references = volume.entries("spec").into_iter().flat_map(|(_, source)| fields.map(|field| &source[field]));
    references.any(|reference| {
        let home = reference["namespace"].as_str().unwrap_or(volume.text("spec.claimRef.namespace"));
        reference["name"] == name && home == namespace
    })
}
