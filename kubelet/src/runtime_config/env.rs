//! A container's environment, and `$(VAR)` references to it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use k8s_openapi::api::core::v1::{ConfigMap, Container, EnvFromSource, EnvVarSource, Pod, Secret};
use keelson_conventions::Resources;

use crate::pod::pod_spec;

/// The kernel refuses a longer argument or variable, and references can double a value at each step.
const LONGEST_VALUE: usize = 128 * 1024;

pub(crate) type Environment = BTreeMap<String, String>;

/// Everything that a container's variables can come from.
pub(crate) struct Inputs<'a> {
    /// With its addresses in its status.
    pub pod: &'a Pod,
    pub allocatable: &'a Resources,
    pub services: Environment,
    /// Those that exist, of the ones that [`references`] names.
    pub config_maps: HashMap<&'a str, Arc<ConfigMap>>,
    pub secrets: HashMap<&'a str, Arc<Secret>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source<'a> {
    ConfigMap(&'a str),
    Secret(&'a str),
}

/// The objects that a container's environment reads.
pub(crate) fn references(container: &Container) -> Vec<Source<'_>> {
    let whole = container.env_from.iter().flatten().filter_map(whole_source).map(|(source, _)| source);
    let keyed = container.env.iter().flatten().filter_map(|variable| keyed_source(variable.value_from.as_ref()?));
    whole.chain(keyed.map(|(source, ..)| source)).collect()
}

/// Later entries override earlier ones, and anything overrides a service's variables.
pub(crate) fn environment(container: &Container, mut inputs: Inputs<'_>) -> Result<Environment, String> {
    let mut environment = std::mem::take(&mut inputs.services);
    for from in container.env_from.iter().flatten() {
        let Some((source, optional)) = whole_source(from) else { continue };
        let prefix = from.prefix.as_deref().unwrap_or_default();
        for (key, value) in inputs.entries(source, optional)? {
            environment.insert(format!("{prefix}{key}"), String::from_utf8_lossy(value).into_owned());
        }
    }
    for variable in container.env.iter().flatten() {
        let value = match (variable.value.as_deref().unwrap_or_default(), &variable.value_from) {
            ("", Some(source)) => inputs.value(source, container)?,
            (literal, _) => Some(expand(literal, &environment)),
        };
        environment.extend(value.map(|value| (variable.name.clone(), value)));
    }
    match environment.iter().find(|(_, value)| value.len() > LONGEST_VALUE || value.contains('\0')) {
        Some((name, _)) => Err(format!("the value of {name} is longer than 128 KiB or holds a NUL byte")),
        None => Ok(environment),
    }
}

impl Inputs<'_> {
    fn entries(&self, source: Source<'_>, optional: bool) -> Result<Vec<(&str, &[u8])>, String> {
        let (kind, name, entries): (_, _, Option<Vec<_>>) = match source {
            Source::ConfigMap(name) => {
                let data = self.config_maps.get(name).map(|object| object.data.iter().flatten());
                ("configmap", name, data.map(|data| data.map(|(key, text)| (key.as_str(), text.as_bytes())).collect()))
            }
            Source::Secret(name) => {
                let data = self.secrets.get(name).map(|object| object.data.iter().flatten());
                ("secret", name, data.map(|data| data.map(|(key, bytes)| (key.as_str(), &*bytes.0)).collect()))
            }
        };
        entries.or(optional.then(Vec::new)).ok_or_else(|| format!("{kind} {name:?} not found"))
    }

    fn value(&self, from: &EnvVarSource, container: &Container) -> Result<Option<String>, String> {
        if let Some((source, key, optional)) = keyed_source(from) {
            let found = self.entries(source, optional)?.into_iter().find(|(name, _)| *name == key);
            let namespace = self.pod.metadata.namespace.as_deref().unwrap_or_default();
            return match (found, source) {
                (Some((_, value)), _) => Ok(Some(String::from_utf8_lossy(value).into_owned())),
                (None, _) if optional => Ok(None),
                (None, Source::ConfigMap(name)) => {
                    Err(format!("couldn't find key {key} in ConfigMap {namespace}/{name}"))
                }
                (None, Source::Secret(name)) => Err(format!("couldn't find key {key} in Secret {namespace}/{name}")),
            };
        }
        let value = if let Some(field) = &from.field_ref {
            keelson_volumes::field_value(self.pod, &field.field_path)
        } else if let Some(resource) = &from.resource_field_ref {
            keelson_volumes::resource_value(resource, pod_spec(self.pod), Some(container), self.allocatable)
        } else if from.file_key_ref.is_some() {
            return Err("env.valueFrom.fileKeyRef is not supported".into());
        } else {
            Ok(String::new())
        };
        value.map(Some).map_err(|error| error.to_string())
    }
}

fn whole_source(from: &EnvFromSource) -> Option<(Source<'_>, bool)> {
    let map = from.config_map_ref.as_ref().map(|map| (Source::ConfigMap(&map.name), map.optional));
    let secret = from.secret_ref.as_ref().map(|secret| (Source::Secret(&secret.name), secret.optional));
    map.or(secret).map(|(source, optional)| (source, optional == Some(true)))
}

fn keyed_source(from: &EnvVarSource) -> Option<(Source<'_>, &str, bool)> {
    let map = from.config_map_key_ref.as_ref().map(|it| (Source::ConfigMap(&it.name), &it.key, it.optional));
    let secret = from.secret_key_ref.as_ref().map(|it| (Source::Secret(&it.name), &it.key, it.optional));
    map.or(secret).map(|(source, key, optional)| (source, key.as_str(), optional == Some(true)))
}

/// Replaces `$(NAME)` where the name is known, and `$$` by `$`. Everything else stays as written.
///
/// Expansion stops once the result is too long for any process to receive.
pub(crate) fn expand(text: &str, environment: &Environment) -> String {
    let mut expanded = String::with_capacity(text.len());
    let mut rest = text;
    while let Some((before, after)) = rest.split_once('$').filter(|_| expanded.len() <= LONGEST_VALUE) {
        expanded.push_str(before);
        if let Some((name, tail)) = after.strip_prefix('(').and_then(|reference| reference.split_once(')')) {
            match environment.get(name) {
                Some(value) => expanded.push_str(value),
                None => expanded.extend(["$(", name, ")"]),
            }
            rest = tail;
        } else {
            expanded.push('$');
            rest = after.strip_prefix('$').unwrap_or(after);
        }
    }
    expanded + rest
}

/// Expands a probe's command, which sees only the values written in the spec.
pub(crate) fn expand_literals(text: &str, container: &Container) -> String {
    let literals = container.env.iter().flatten().map(|it| (it.name.clone(), it.value.clone().unwrap_or_default()));
    expand(text, &literals.collect())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::pod::example::spec;

    fn resolve(container: serde_json::Value) -> Result<Environment, String> {
        let map = serde_json::from_value(json!({"data": {"A": "map", "B": "$(A)"}})).unwrap();
        let inputs = Inputs {
            pod: &spec(json!({})).pod,
            allocatable: &Resources::default(),
            services: [("A".into(), "service".into()), ("HOST".into(), "10.96.0.1".into())].into(),
            config_maps: [("c", Arc::new(map))].into(),
            secrets: HashMap::new(),
        };
        environment(&serde_json::from_value(container).unwrap(), inputs)
    }

    #[test]
    fn references_expand_and_everything_else_stays() {
        let environment = [("A".into(), "1".into())].into();
        for (text, expected) in [
            ("$(A)$(A)", "11"),
            ("$$(A)", "$(A)"),
            ("$$$(A)", "$1"),
            ("$(B)", "$(B)"),
            ("$A", "$A"),
            ("$(A", "$(A"),
            ("é$", "é$"),
            ("$()", "$()"),
        ] {
            assert_eq!(expand(text, &environment), expected);
        }
    }

    #[test]
    fn doubling_every_dollar_protects_any_text() {
        let mut random = fastrand::Rng::with_seed(3);
        let environment = [("A".into(), "1".into())].into();
        for _ in 0..2000 {
            let text: String =
                (0..random.usize(..12)).filter_map(|_| random.choice(['$', '(', ')', 'A', 'é'])).collect();
            assert_eq!(expand(&text.replace('$', "$$"), &environment), text);
        }
    }

    #[test]
    fn later_sources_win_and_only_literals_expand() {
        let env = json!([{"name": "C", "value": "$(A) $(HOST) $(D)"}, {"name": "D", "value": "d"}]);
        let resolved = resolve(json!({"envFrom": [{"configMapRef": {"name": "c"}}], "env": env})).unwrap();
        assert_eq!([&resolved["A"], &resolved["B"], &resolved["C"]], ["map", "$(A)", "map 10.96.0.1 $(D)"]);
    }

    #[test]
    fn what_is_missing_is_named_unless_optional() {
        let from = |source| resolve(json!({"env": [{"name": "X", "valueFrom": source}]}));
        assert_eq!(from(json!({"secretKeyRef": {"name": "s", "key": "k"}})).unwrap_err(), "secret \"s\" not found");
        let no_key = from(json!({"configMapKeyRef": {"name": "c", "key": "k"}}));
        assert_eq!(no_key.unwrap_err(), "couldn't find key k in ConfigMap ns/c");
        assert!(!from(json!({"secretKeyRef": {"name": "s", "key": "k", "optional": true}})).unwrap().contains_key("X"));
    }

    #[test]
    fn a_value_that_doubles_forever_is_refused() {
        let env = vec![json!({"name": "A", "value": "$(A)$(A)"}); 100];
        assert!(resolve(json!({"env": env})).unwrap_err().contains("128 KiB"));
    }
}
