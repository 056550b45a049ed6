//! The files of a projected volume, worked out without I/O.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{
    ConfigMap, Container, DownwardAPIVolumeFile, KeyToPath, Pod, PodSpec, ProjectedVolumeSource, Secret,
    VolumeProjection,
};
use keelson_conventions::Resources;

use crate::error::{Error, Result};
use crate::layout::relative_path;
use crate::{field_value, resource_value};

const DEFAULT_MODE: i32 = 0o644;

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Payload {
    pub(crate) files: BTreeMap<PathBuf, File>,
    /// The pod's `fsGroup`.
    pub(crate) group: Option<u32>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct File {
    pub(crate) data: Vec<u8>,
    pub(crate) mode: u32,
    pub(crate) owner: Option<u32>,
}

/// What was fetched for one source of a projection.
#[derive(Default)]
pub(crate) struct Fetched {
    pub(crate) config_map: Option<Arc<ConfigMap>>,
    pub(crate) secret: Option<Arc<Secret>>,
    pub(crate) token: Option<String>,
}

/// `fetched` has one item for each source. Where two sources name one path, the later wins.
pub(crate) fn project(
    pod: &Pod,
    spec: &PodSpec,
    volume: &ProjectedVolumeSource,
    fetched: &[Fetched],
    allocatable: &Resources,
) -> Result<Payload> {
    let payload = Payload { files: BTreeMap::new(), group: fs_group(spec) };
    let default_mode = volume.default_mode.unwrap_or(DEFAULT_MODE);
    let mut projector = Projector { pod, spec, allocatable, default_mode, payload };
    for (source, fetched) in volume.sources.iter().flatten().zip(fetched) {
        projector.add_source(source, fetched)?;
    }
    Ok(projector.payload)
}

pub(crate) fn fs_group(spec: &PodSpec) -> Option<u32> {
    spec.security_context.as_ref()?.fs_group?.try_into().ok()
}

/// Whether a volume whose root already belongs to the pod's `fsGroup` is left as it is.
pub(crate) fn spares_fitting_root(spec: &PodSpec) -> bool {
    spec.security_context.as_ref().and_then(|it| it.fs_group_change_policy.as_deref()) == Some("OnRootMismatch")
}

/// The user that every container runs as, if they agree.
fn sole_user(spec: &PodSpec) -> Option<u32> {
    let default = spec.security_context.as_ref().and_then(|context| context.run_as_user);
    let user = |it: &Container| it.security_context.as_ref().and_then(|context| context.run_as_user).or(default);
    let mut users = spec.containers.iter().chain(spec.init_containers.iter().flatten()).map(user);
    let first = users.next()??;
    users.all(|user| user == Some(first)).then_some(first)?.try_into().ok()
}

struct Projector<'a> {
    pod: &'a Pod,
    spec: &'a PodSpec,
    allocatable: &'a Resources,
    default_mode: i32,
    payload: Payload,
}

/// The part of a ConfigMap or Secret that a source asks for.
struct Selection<'a> {
    kind: &'static str,
    name: &'a str,
    items: &'a [KeyToPath],
    optional: bool,
}

impl<'a> Selection<'a> {
    fn new(kind: &'static str, name: &'a str, items: Option<&'a [KeyToPath]>, optional: Option<bool>) -> Self {
        Self { kind, name, items: items.unwrap_or_default(), optional: optional == Some(true) }
    }
}

impl Projector<'_> {
    fn add_source(&mut self, source: &VolumeProjection, fetched: &Fetched) -> Result<()> {
        if let Some(it) = &source.config_map {
            let entries = fetched.config_map.as_ref().map(|map| {
                let text = map.data.iter().flatten().map(|(key, text)| (key.as_str(), text.as_bytes()));
                text.chain(map.binary_data.iter().flatten().map(|(key, bytes)| (key.as_str(), &*bytes.0))).collect()
            });
            self.add_keys(&Selection::new("configmap", &it.name, it.items.as_deref(), it.optional), entries)?;
        }
        if let Some(it) = &source.secret {
            let entries = (fetched.secret.as_ref())
                .map(|secret| secret.data.iter().flatten().map(|(key, bytes)| (key.as_str(), &*bytes.0)).collect());
            self.add_keys(&Selection::new("secret", &it.name, it.items.as_deref(), it.optional), entries)?;
        }
        for item in source.downward_api.iter().flat_map(|it| it.items.iter().flatten()) {
            self.add(&item.path, self.downward_value(item)?.as_bytes(), item.mode, None)?;
        }
        if let (Some(it), Some(token)) = (&source.service_account_token, &fetched.token) {
            // A token is private as soon as it is known who may read it.
            let owner = sole_user(self.spec);
            let mode = (owner.is_some() || self.payload.group.is_some()).then_some(0o600);
            self.add(&it.path, token.as_bytes(), mode, owner)?;
        }
        Ok(())
    }

    fn add_keys(&mut self, selection: &Selection, entries: Option<BTreeMap<&str, &[u8]>>) -> Result<()> {
        let &Selection { kind, name, items, optional } = selection;
        let Some(entries) = entries else {
            return if optional { Ok(()) } else { Err(Error::NotFound { kind, name: name.into() }) };
        };
        if items.is_empty() {
            return entries.into_iter().try_for_each(|(key, data)| self.add(key, data, None, None));
        }
        items.iter().try_for_each(|item| match entries.get(item.key.as_str()) {
            Some(data) => self.add(&item.path, data, item.mode, None),
            None if optional => Ok(()),
            None => Err(Error::NoKey { kind, name: name.into(), key: item.key.clone() }),
        })
    }

    fn downward_value(&self, item: &DownwardAPIVolumeFile) -> Result<String> {
        match (&item.field_ref, &item.resource_field_ref) {
            (Some(field), _) => field_value(self.pod, &field.field_path),
            (_, Some(selector)) => resource_value(selector, self.spec, None, self.allocatable),
            _ => Err(Error::Invalid(format!("file {:?} needs a fieldRef or a resourceFieldRef", item.path))),
        }
    }

    fn add(&mut self, path: &str, data: &[u8], mode: Option<i32>, owner: Option<u32>) -> Result<()> {
        let clean = relative_path(path)?;
        // Names that start with two dots belong to the atomic writer.
        if clean.as_os_str().is_empty() || clean.as_os_str().as_encoded_bytes().starts_with(b"..") {
            return Err(Error::Invalid(format!("path {path:?} must not be empty or start with '..'")));
        }
        let readable_by_group = if self.payload.group.is_some() { 0o440 } else { 0 };
        let mode = mode.unwrap_or(self.default_mode).cast_unsigned() & 0o777 | readable_by_group;
        self.payload.files.insert(clean, File { data: data.into(), mode, owner });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::from_json;

    /// Each file as `path mode owner`, or the error.
    fn files(source: &Value, context: &Value) -> String {
        let spec = from_json(json!({"containers": [{"name": "c"}], "securityContext": context}));
        let config_map = from_json(json!({"data": {"a": "1"}, "binaryData": {"b": "AAH/"}}));
        let fetched = Fetched { config_map: Some(Arc::new(config_map)), secret: None, token: Some("t".into()) };
        let volume = from_json(json!({"sources": [source]}));
        match project(&Pod::default(), &spec, &volume, &[fetched], &Resources::default()) {
            Ok(payload) => (payload.files.iter())
                .map(|(path, file)| format!("{} {:o} {};", path.display(), file.mode, file.owner.unwrap_or(0)))
                .collect(),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn sources_select_keys_and_only_optional_ones_may_be_missing() {
        let item = |key: &str, path: &str| json!([{"key": key, "path": path, "mode": 0o400}]);
        for (source, expected) in [
            (json!({"configMap": {"name": "c"}}), "a 644 0;b 644 0;"),
            (json!({"configMap": {"name": "c", "items": item("b", "x/y")}}), "x/y 400 0;"),
            (json!({"configMap": {"name": "c", "items": item("z", "z")}}), r#"configmap "c" has no key "z""#),
            (json!({"configMap": {"name": "c", "items": item("z", "z"), "optional": true}}), ""),
            (json!({"secret": {"name": "s"}}), r#"secret "s" not found"#),
            (json!({"secret": {"name": "s", "optional": true}}), ""),
            (
                json!({"configMap": {"name": "c", "items": item("a", "..data")}}),
                r#"path "..data" must not be empty or start with '..'"#,
            ),
        ] {
            assert_eq!(files(&source, &json!({})), expected, "{source}");
        }
    }

    #[test]
    fn a_token_is_readable_only_by_the_pods_user_or_group_when_they_are_known() {
        for (context, expected) in [
            (json!({}), "token 644 0;"),
            (json!({"runAsUser": 7}), "token 600 7;"),
            (json!({"fsGroup": 8}), "token 640 0;"),
        ] {
            assert_eq!(files(&json!({"serviceAccountToken": {"path": "token"}}), &context), expected);
        }
    }
}
