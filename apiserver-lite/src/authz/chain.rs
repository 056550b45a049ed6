//! Which authorizers are asked, and in what order: as the flags say, or as an `AuthorizationConfiguration` does.

use std::{
    collections::{BTreeSet, HashSet},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use keelson_schema::Expression;
use serde::Deserialize;
use serde_json::Value;

use super::webhook::Webhook;
use crate::{
    limits,
    options::{configuration, duration, read_document},
    remote::{Cache, Remote},
};

const MAX_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args, Debug)]
#[group(id = "authorization")]
pub(crate) struct Options {
    /// An AuthorizationConfiguration, in place of the other --authorization-* flags; changes to it are followed
    #[arg(long, conflicts_with_all = ["authorization_mode", "authorization_webhook_config_file", "authorization_webhook_version", "authorization_webhook_cache_authorized_ttl", "authorization_webhook_cache_unauthorized_ttl"])]
    pub(crate) authorization_config: Option<PathBuf>,
    /// Authorizers, in the order in which they are asked
    #[arg(long, value_delimiter = ',', default_value = "Node,RBAC")]
    authorization_mode: Vec<Mode>,
    /// Kubeconfig of the webhook that the mode Webhook asks
    #[arg(long)]
    authorization_webhook_config_file: Option<PathBuf>,
    /// Version of the SubjectAccessReviews that it is sent
    #[arg(long, default_value = "v1beta1", value_parser = ["v1", "v1beta1"])]
    authorization_webhook_version: String,
    /// How long it is remembered that the webhook allowed a request
    #[arg(long, default_value = "5m", value_parser = duration)]
    authorization_webhook_cache_authorized_ttl: Duration,
    /// How long it is remembered that it did not
    #[arg(long, default_value = "30s", value_parser = duration)]
    authorization_webhook_cache_unauthorized_ttl: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, clap::ValueEnum)]
#[value(rename_all = "verbatim")]
pub(super) enum Mode {
    AlwaysAllow,
    AlwaysDeny,
    Node,
    #[value(name = "RBAC")]
    #[serde(rename = "RBAC")]
    Rbac,
    Webhook,
}

/// Each mode, with its webhook if it is `Webhook`.
pub(crate) struct Chain(pub(super) Vec<(Mode, Option<Webhook>)>);

impl Chain {
    pub(crate) fn new(options: &Options) -> anyhow::Result<Self> {
        if let Some(path) = &options.authorization_config {
            return read_document(path).and_then(Self::parse).with_context(|| format!("cannot use {}", path.display()));
        }
        let modes = &options.authorization_mode;
        let is_unused = options.authorization_webhook_config_file.is_some() && !modes.contains(&Mode::Webhook);
        ensure!(!is_unused, "--authorization-webhook-config-file needs Webhook in --authorization-mode");
        let step = |mode: &Mode| Ok((*mode, (*mode == Mode::Webhook).then(|| options.webhook()).transpose()?));
        modes.iter().map(step).collect::<anyhow::Result<_>>().map(Self)
    }

    pub(super) fn parse(document: Value) -> anyhow::Result<Self> {
        let Configuration { authorizers } = configuration(document, "AuthorizationConfiguration")?;
        ensure!(!authorizers.is_empty(), "it lists no authorizers");
        let (mut names, mut steps) = (HashSet::new(), Vec::new());
        for Entry { r#type: mode, name, webhook } in authorizers {
            ensure!(names.insert(name.clone()), "two authorizers are named {name:?}");
            ensure!(
                webhook.is_some() == (mode == Mode::Webhook),
                "authorizer {name:?}: webhook and type: Webhook go together"
            );
            let webhook = webhook.map(|webhook| webhook.build(&name)).transpose();
            steps.push((mode, webhook.with_context(|| format!("authorizer {name:?}"))?));
        }
        Ok(Self(steps))
    }

    pub(super) fn modes(&self) -> impl Iterator<Item = Mode> {
        self.0.iter().map(|(mode, _)| *mode)
    }

    pub(super) fn builtin_modes(&self) -> BTreeSet<Mode> {
        self.modes().filter(|mode| *mode != Mode::Webhook).collect()
    }
}

impl Options {
    fn webhook(&self) -> anyhow::Result<Webhook> {
        let file = self.authorization_webhook_config_file.as_deref();
        let file = file.context("the authorization mode Webhook needs --authorization-webhook-config-file")?;
        Ok(Webhook {
            title: "the authorization webhook".into(),
            remote: Remote::from_kubeconfig(file)?,
            version: self.authorization_webhook_version.clone(),
            conditions: Vec::new(),
            time: limits::REVIEW_TIME,
            fails_closed: false,
            allowed_life: self.authorization_webhook_cache_authorized_ttl,
            refused_life: self.authorization_webhook_cache_unauthorized_ttl,
            cache: Cache::default(),
        })
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Configuration {
    authorizers: Vec<Entry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    r#type: Mode,
    name: String,
    webhook: Option<WebhookEntry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct WebhookEntry {
    timeout: String,
    #[serde(rename = "authorizedTTL")]
    authorized_ttl: Option<String>,
    #[serde(rename = "unauthorizedTTL")]
    unauthorized_ttl: Option<String>,
    cache_authorized_requests: Option<bool>,
    cache_unauthorized_requests: Option<bool>,
    subject_access_review_version: String,
    match_condition_subject_access_review_version: Option<String>,
    failure_policy: FailurePolicy,
    connection_info: Connection,
    match_conditions: Option<Vec<Condition>>,
}

#[derive(Deserialize, PartialEq)]
enum FailurePolicy {
    Deny,
    NoOpinion,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Connection {
    r#type: String,
    kube_config_file: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Condition {
    expression: String,
}

impl WebhookEntry {
    fn build(self, name: &str) -> anyhow::Result<Webhook> {
        let time = duration(&self.timeout).context("timeout")?;
        ensure!(!time.is_zero() && time <= MAX_TIMEOUT, "timeout must be above 0s, and at most 30s");
        let version = self.subject_access_review_version;
        ensure!(matches!(version.as_str(), "v1" | "v1beta1"), "subjectAccessReviewVersion must be v1 or v1beta1");
        let is_v1 = self.match_condition_subject_access_review_version.is_none_or(|version| version == "v1");
        ensure!(is_v1, "matchConditionSubjectAccessReviewVersion must be v1");
        let compile = |Condition { expression: text }| match Expression::compile(&text, &["request"]) {
            Ok(expression) => Ok(expression),
            Err(why) => bail!("cannot compile {text:?}: {why}"),
        };
        let conditions = self.match_conditions.into_iter().flatten().map(compile).collect::<anyhow::Result<_>>()?;
        let Connection { r#type: connection, kube_config_file } = self.connection_info;
        ensure!(
            connection == "KubeConfigFile",
            "connectionInfo.type {connection:?} is not supported; KubeConfigFile is"
        );
        Ok(Webhook {
            title: format!("the authorization webhook {name:?}"),
            remote: Remote::from_kubeconfig(&kube_config_file.context("connectionInfo.kubeConfigFile is required")?)?,
            version,
            conditions,
            time,
            fails_closed: self.failure_policy == FailurePolicy::Deny,
            allowed_life: life(self.cache_authorized_requests, self.authorized_ttl, 300).context("authorizedTTL")?,
            refused_life: life(self.cache_unauthorized_requests, self.unauthorized_ttl, 30)
                .context("unauthorizedTTL")?,
            cache: Cache::default(),
        })
    }
}

/// As upstream, `0s` stands for the default, and only the switch turns a cache off.
fn life(is_cached: Option<bool>, given: Option<String>, usual_seconds: u64) -> anyhow::Result<Duration> {
    let given = given.as_deref().map(duration).transpose()?.filter(|life| !life.is_zero());
    Ok(if is_cached == Some(false) { Duration::ZERO } else { given.unwrap_or(Duration::from_secs(usual_seconds)) })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::json::Json;

    #[test]
    fn a_configuration_that_cannot_be_honoured_is_refused_by_name() {
        for (path, value, cause) in [
            (&["type"][..], json!("ABAC"), "unknown variant `ABAC`"),
            (&["type"], json!("Node"), "go together"),
            (&["name"], json!("rbac"), "two authorizers"),
            (&["webhook", "timeout"], json!("1m"), "at most 30s"),
            (&["webhook", "failurePolicy"], json!("Allow"), "unknown variant `Allow`"),
            (&["webhook", "matchCondition"], json!([]), "unknown field `matchCondition`"),
            (&["webhook", "matchConditions"], json!([{"expression": "object.a"}]), "undeclared reference to 'object'"),
            (&["webhook", "connectionInfo", "type"], json!("InClusterConfig"), "\"InClusterConfig\" is not supported"),
        ] {
            let webhook = json!({"timeout": "1s", "subjectAccessReviewVersion": "v1", "failurePolicy": "Deny", "connectionInfo": {"type": "KubeConfigFile"}});
            let mut entry = json!({"type": "Webhook", "name": "a", "webhook": webhook});
            entry.set(path, value);
            let document = json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "AuthorizationConfiguration", "authorizers": [{"type": "RBAC", "name": "rbac"}, entry]});
            let error = format!("{:#}", Chain::parse(document).err().unwrap());
            assert!(error.contains(cause), "{error}");
        }
    }
}
