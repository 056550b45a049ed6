//! Gives a pod its account, and that account's token.

use std::hash::{BuildHasher, RandomState};

use itertools::Itertools;
use serde_json::{Value, json};

use crate::access::forbid;
use crate::json::{Json, JsonMut};
use crate::kinds::pod::{is_mirror, references};
use crate::{Cluster, Denied};

const VOLUME_PREFIX: &str = "kube-api-access-";
const MOUNT_PATH: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// An hour and seven seconds: the odd figure marks a token that the kubelet, not the user, asked for.
const TOKEN_SECONDS: i64 = 3607;

pub(super) fn mount(pod: &mut Value, namespace: &str, cluster: &dyn Cluster) -> Result<(), Denied> {
    if is_mirror(pod) {
        return Ok(());
    }
    pod.fill("spec.serviceAccountName", "default");
    let name = pod.shown("spec.serviceAccountName");
    let Some(account) = cluster.get("serviceaccounts", namespace, &name) else {
        return forbid(format!(
            "error looking up service account {namespace}/{name}: serviceaccount {name:?} not found"
        ));
    };
    pod.set("spec.serviceAccount", name);
    pod.fill("spec.imagePullSecrets", account["imagePullSecrets"].clone());
    let wanted =
        [&pod["spec"], &*account].into_iter().find_map(|holder| holder["automountServiceAccountToken"].as_bool());
    if wanted.unwrap_or(true) {
        mount_token(pod.slot("spec"));
    }
    Ok(())
}

fn mount_token(spec: &mut Value) {
    let mut names = spec.items("volumes").iter().map(|volume| volume.shown("name"));
    let existing = names.find(|name| name.starts_with(VOLUME_PREFIX));
    let name = existing.clone().unwrap_or_else(fresh_volume_name);
    let mut mounted = false;
    for list in ["initContainers", "containers"] {
        for container in spec.items_mut(list) {
            if !container.items("volumeMounts").iter().any(|mount| mount["mountPath"] == MOUNT_PATH) {
                container.push("volumeMounts", json!({"name": name, "readOnly": true, "mountPath": MOUNT_PATH}));
                mounted = true;
            }
        }
    }
    if mounted && existing.is_none() {
        let namespace =
            json!({"path": "namespace", "fieldRef": {"apiVersion": "v1", "fieldPath": "metadata.namespace"}});
        let sources = json!([
            {"serviceAccountToken": {"expirationSeconds": TOKEN_SECONDS, "path": "token"}},
            {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
            {"downwardAPI": {"items": [namespace]}},
        ]);
        spec.push("volumes", json!({"name": name, "projected": {"defaultMode": 0o644, "sources": sources}}));
    }
}

/// Five characters without vowels, so that they spell no word.
fn fresh_volume_name() -> String {
    const ALPHABET: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
    let random = RandomState::new().hash_one(()).to_le_bytes();
    let suffix = random.iter().take(5).map(|byte| char::from(ALPHABET[usize::from(*byte) % ALPHABET.len()]));
    VOLUME_PREFIX.chars().chain(suffix).collect()
}

pub(super) fn validate(pod: &Value, cluster: &dyn Cluster) -> Result<(), Denied> {
    let name = pod.text("spec.serviceAccountName");
    if is_mirror(pod) {
        let uses = [
            (!name.is_empty(), "reference service accounts"),
            (!references::secrets(pod).is_empty(), "reference secrets"),
            (references::projects(pod, "serviceAccountToken"), "use ServiceAccountToken volume projections"),
        ];
        let used = uses.iter().find(|(used, _)| *used);
        return used.map_or(Ok(()), |(_, what)| forbid(format!("a mirror pod may not {what}")));
    }
    let account = cluster.get("serviceaccounts", pod.namespace(), name).unwrap_or_default();
    if !matches!(account.annotation("kubernetes.io/enforce-mountable-secrets"), Some("true" | "True" | "TRUE" | "1")) {
        return Ok(());
    }
    let (secrets, may_pull, may_mount) =
        (references::secrets(pod), account.by_name("imagePullSecrets"), account.by_name("secrets"));
    let uses = secrets.iter().counts();
    let pulls = pod.items("spec.imagePullSecrets").iter().counts_by(|secret| secret.text("name"));
    for secret in &secrets {
        let pulls = pulls.get(secret).copied().unwrap_or_default();
        let mounted = uses.get(secret).is_some_and(|uses| *uses > pulls);
        if pulls > 0 && !may_pull.contains_key(secret) || mounted && !may_mount.contains_key(secret) {
            return forbid(format!(
                "secret {secret:?} is not allowed because service account {name} does not reference that secret"
            ));
        }
    }
    Ok(())
}
