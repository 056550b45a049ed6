//! Reads an `AdmissionConfiguration`, which holds or names a further file for each admission plugin that it configures.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use keelson_resources::admission::PodSecurity;
use serde::Deserialize;
use serde_json::Value;

use crate::{
    options::{configuration, configuration_of, read_document},
    webhook::{Keyring, Phase},
};

const POD_SECURITY_GROUP: &str = "pod-security.admission.config.k8s.io";

#[derive(Default)]
pub(crate) struct Plugins {
    pub(crate) keyring: Keyring,
    pub(crate) pod_security: PodSecurity,
}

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

impl Plugins {
    pub(crate) fn new(file: Option<&Path>) -> anyhow::Result<Self> {
        let Some(file) = file else { return Ok(Self::default()) };
        let loaded = read_document(file).and_then(|document| Self::parse(document, file.parent().unwrap_or(file)));
        loaded.with_context(|| format!("cannot use {}", file.display()))
    }

    /// Paths are relative to `folder`.
    fn parse(document: Value, folder: &Path) -> anyhow::Result<Self> {
        let Configuration { plugins: listed } = configuration(document, "AdmissionConfiguration")?;
        let (mut plugins, mut seen) = (Self::default(), HashSet::new());
        for plugin in listed.iter().flatten() {
            ensure!(seen.insert(&plugin.name), "the plugin {:?} is listed twice", plugin.name);
            plugins.configure(plugin, folder).with_context(|| format!("the plugin {:?}", plugin.name))?;
        }
        Ok(plugins)
    }

    fn configure(&mut self, plugin: &Plugin, folder: &Path) -> anyhow::Result<()> {
        let path = folder.join(&plugin.path);
        let read = || read_document(&path).with_context(|| format!("cannot read {}", path.display()));
        let document = || plugin.configuration.clone().map_or_else(read, Ok);
        match plugin.name.as_str() {
            "MutatingAdmissionWebhook" => self.keyring.configure(Phase::Mutating, document()?, folder)?,
            "ValidatingAdmissionWebhook" => self.keyring.configure(Phase::Validating, document()?, folder)?,
            "PodSecurity" => {
                self.pod_security = configuration_of(&[POD_SECURITY_GROUP], document()?, "PodSecurityConfiguration")?;
            }
            _ => bail!("configuring it is not supported; only PodSecurity and the two for webhooks can be"),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pod_security(field: &str, value: Value) -> Value {
        let version = format!("{POD_SECURITY_GROUP}/v1");
        let configuration = json!({"apiVersion": version, "kind": "PodSecurityConfiguration", field: value});
        json!({"name": "PodSecurity", "configuration": configuration})
    }

    #[test]
    fn what_would_be_ignored_is_refused_by_name() {
        let usual = pod_security("defaults", json!({"enforce": "baseline"}));
        for (plugins, cause) in [
            (json!([{"name": "EventRateLimit"}]), r#""EventRateLimit": configuring it is not supported"#),
            (json!([usual, usual]), "listed twice"),
            (json!([{"name": "PodSecurity", "path": "absent.yaml"}]), "cannot read absent.yaml"),
            (json!([pod_security("kind", json!("Other"))]), "its kind must be PodSecurityConfiguration"),
            (json!([pod_security("defaults", json!({"enforce": "strict"}))]), "defaults.enforce must be one of"),
            (json!([pod_security("defaults", json!({"warn-version": "1.30"}))]), "defaults.warn-version must be"),
            (json!([pod_security("defaults", json!({"deny": "baseline"}))]), "unknown field `defaults.deny`"),
            (json!([pod_security("exemptions", json!({"users": ["a"]}))]), "unknown field `users`"),
        ] {
            let version = "apiserver.config.k8s.io/v1";
            let file = json!({"apiVersion": version, "kind": "AdmissionConfiguration", "plugins": plugins});
            let message = format!("{:#}", Plugins::parse(file, Path::new("")).err().unwrap());
            assert!(message.contains(cause), "{message}");
        }
    }
}
