//! The credentials that admission webhooks are shown. An `AdmissionConfiguration` names a kubeconfig for each phase,
//! whose users are named after the hosts that they are for.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};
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
#[serde(deny_unknown_fields)]
struct Configuration {
    plugins: Option<Vec<Plugin>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Plugin {
    name: String,
    #[serde(default)]
    path: PathBuf,
    configuration: Option<Value>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct WebhookAdmission {
    kube_config_file: PathBuf,
}

impl Keyring {
    pub(crate) fn new(file: Option<&Path>) -> anyhow::Result<Self> {
        let Some(file) = file else { return Ok(Self::default()) };
        let load = || {
            let Configuration { plugins } = configuration(read_document(file)?, "AdmissionConfiguration")?;
            let read = |plugin: Plugin| plugin.read(file.parent().unwrap_or(file));
            plugins.into_iter().flatten().map(read).collect::<anyhow::Result<_>>().map(Self)
        };
        load().with_context(|| format!("cannot use {}", file.display()))
    }

    pub(super) fn credentials(&self, phase: Phase, host: &str, port: u16) -> Credentials {
        let found = self.0.get(&phase).and_then(|users| names(host, port).iter().find_map(|name| users.get(name)));
        found.cloned().unwrap_or_default()
    }
}

impl Plugin {
    fn read(self, folder: &Path) -> anyhow::Result<(Phase, HashMap<String, Credentials>)> {
        let phase = match self.name.as_str() {
            "MutatingAdmissionWebhook" => Phase::Mutating,
            "ValidatingAdmissionWebhook" => Phase::Validating,
            other => bail!("configuring the plugin {other:?} is not supported; only the two for webhooks can be"),
        };
        let path = folder.join(self.path);
        let document = self.configuration.map_or_else(|| read_document(&path), Ok);
        let document = document.with_context(|| format!("{}: cannot read {}", self.name, path.display()))?;
        let kind =
            if document["kind"] == "WebhookAdmission" { "WebhookAdmission" } else { "WebhookAdmissionConfiguration" };
        let WebhookAdmission { kube_config_file } = configuration(document, kind).context(self.name)?;
        let file = folder.join(kube_config_file);
        Ok((phase, users(&file).with_context(|| format!("cannot use {}", file.display()))?))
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

    #[test]
    fn a_plugin_that_would_be_ignored_is_refused() {
        let plugin = Plugin { name: "PodSecurity".into(), path: PathBuf::new(), configuration: None };
        assert!(plugin.read(Path::new("")).is_err_and(|error| error.to_string().contains("\"PodSecurity\" is not")));
    }
}
