//! The credentials that admission webhooks are shown. An `AdmissionConfiguration` names a kubeconfig for each phase,
//! whose users are named after the hosts that they are for.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use anyhow::Context;
use serde::Deserialize;
use serde_json::Value;

use super::Phase;
use crate::{
    json::Json,
    options::{configuration, read_document},
    remote::Credentials,
};

const ANY_HOST: &str = "*";

#[derive(Default)]
pub(crate) struct Keyring(HashMap<Phase, HashMap<String, Credentials>>);

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct WebhookAdmission {
    kube_config_file: PathBuf,
}

impl Keyring {
    /// Takes the configuration of a phase's plugin, whose path is relative to `folder`.
    pub(crate) fn configure(&mut self, phase: Phase, document: Value, folder: &Path) -> anyhow::Result<()> {
        let kind =
            if document["kind"] == "WebhookAdmission" { "WebhookAdmission" } else { "WebhookAdmissionConfiguration" };
        let WebhookAdmission { kube_config_file } = configuration(document, kind)?;
        let file = folder.join(kube_config_file);
        self.0.insert(phase, users(&file).with_context(|| format!("cannot use {}", file.display()))?);
        Ok(())
    }

    pub(super) fn credentials(&self, phase: Phase, host: &str, port: u16) -> Credentials {
        let found = self.0.get(&phase).and_then(|users| names(host, port).iter().find_map(|name| users.get(name)));
        found.cloned().unwrap_or_default()
    }
}

fn users(file: &Path) -> anyhow::Result<HashMap<String, Credentials>> {
    let (kubeconfig, mut users) = (read_document(file)?, HashMap::new());
    for entry in kubeconfig["users"].items() {
        let credentials = Credentials::new(&entry["user"], file.parent().unwrap_or(file));
        users.insert(entry["name"].text().to_owned(), credentials.with_context(|| format!("user {}", entry["name"]))?);
    }
    let current = kubeconfig["contexts"].items().iter().find(|entry| entry["name"] == kubeconfig["current-context"]);
    if let Some(fallback) = current.and_then(|entry| users.get(entry["context"]["user"].text())).cloned() {
        users.entry(ANY_HOST.into()).or_insert(fallback);
    }
    Ok(users)
}

/// The names of the users that would do for a host, best first.
fn names(host: &str, port: u16) -> Vec<String> {
    let full = if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
    let mut names = Vec::new();
    for name in [Some(full.as_str()), (port == 443).then_some(host)].into_iter().flatten() {
        names.push(name.to_owned());
        names.extend(name.match_indices('.').map(|(dot, _)| format!("*{}", name.split_at(dot).1)));
    }
    names.push(ANY_HOST.into());
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_usual_port_may_be_left_out_of_a_name() {
        assert_eq!(names("a.b.svc", 8443), ["a.b.svc:8443", "*.b.svc:8443", "*.svc:8443", "*"]);
        assert_eq!(names("a.svc", 443), ["a.svc:443", "*.svc:443", "a.svc", "*.svc", "*"]);
    }
}
