//! The values of the downward API, for files and for variables.

use std::collections::BTreeMap;
use std::fmt::Write;

use k8s_openapi::api::core::v1::{Container, Pod, PodSpec, ResourceFieldSelector};
use keelson_conventions::{Quantity, Resources};

use crate::error::{Error, Result};

/// The value of a `fieldRef`. Addresses come from `pod.status`.
pub fn field_value(pod: &Pod, field_path: &str) -> Result<String> {
    let (metadata, spec, status) = (&pod.metadata, pod.spec.as_ref(), pod.status.as_ref());
    let entry = |map: &Option<BTreeMap<String, String>>, key: &str| map.as_ref()?.get(key).cloned();
    let subscripted = field_path.strip_suffix("']").and_then(|rest| rest.split_once("['"));
    let value = match (field_path, subscripted) {
        (_, Some(("metadata.labels", key))) => entry(&metadata.labels, key),
        (_, Some(("metadata.annotations", key))) => entry(&metadata.annotations, key),
        ("metadata.labels", _) => metadata.labels.as_ref().map(lines),
        ("metadata.annotations", _) => metadata.annotations.as_ref().map(lines),
        ("metadata.name", _) => metadata.name.clone(),
        ("metadata.namespace", _) => metadata.namespace.clone(),
        ("metadata.uid", _) => metadata.uid.clone(),
        ("spec.nodeName" | "spec.host", _) => spec.and_then(|spec| spec.node_name.clone()),
        ("spec.serviceAccountName", _) => spec.and_then(|spec| spec.service_account_name.clone()),
        ("status.podIP", _) => status.and_then(|status| status.pod_ip.clone()),
        ("status.hostIP", _) => status.and_then(|status| status.host_ip.clone()),
        ("status.podIPs", _) => status.map(|it| commas(it.pod_ips.iter().flatten().map(|ip| ip.ip.as_str()))),
        ("status.hostIPs", _) => status.map(|it| commas(it.host_ips.iter().flatten().map(|ip| ip.ip.as_str()))),
        _ => return Err(Error::Unsupported(format!("fieldPath {field_path:?}"))),
    };
    Ok(value.unwrap_or_default())
}

/// The value of a `resourceFieldRef`, in whole divisors rounded up. A limit that is not set is the pod's own, or else
/// what the node can allocate.
pub fn resource_value(
    selector: &ResourceFieldSelector,
    spec: &PodSpec,
    own_container: Option<&Container>,
    allocatable: &Resources,
) -> Result<String> {
    let container = match selector.container_name.as_deref().unwrap_or_default() {
        "" => own_container,
        name => spec.containers.iter().chain(spec.init_containers.iter().flatten()).find(|it| it.name == name),
    };
    let container = container.ok_or_else(|| Error::NotFound {
        kind: "container",
        name: selector.container_name.clone().unwrap_or_default(),
    })?;
    let unsupported = || Error::Unsupported(format!("container resource {:?}", selector.resource));
    let (side, name) = selector.resource.split_once('.').ok_or_else(unsupported)?;
    let resources = container.resources.as_ref();
    let amount = match side {
        "requests" => Resources::from_api(resources.and_then(|it| it.requests.as_ref())).amount(name),
        "limits" => [resources, spec.resources.as_ref()]
            .into_iter()
            .map(|resources| Resources::from_api(resources.and_then(|it| it.limits.as_ref())).amount(name))
            .find(|limit| !limit.is_zero())
            .unwrap_or_else(|| if name.starts_with("hugepages-") { Quantity::ZERO } else { allocatable.amount(name) }),
        _ => return Err(unsupported()),
    };
    let units = match name {
        "cpu" => Quantity::milli_value,
        "memory" | "ephemeral-storage" => Quantity::value,
        _ if name.starts_with("hugepages-") => Quantity::value,
        _ => return Err(unsupported()),
    };
    let divisor = selector.divisor.as_ref().and_then(|divisor| Quantity::try_from(divisor).ok());
    let divisor = divisor.filter(|divisor| !divisor.is_zero()).unwrap_or(Quantity::from_value(1));
    Ok(units(&amount).unsigned_abs().div_ceil(units(&divisor).unsigned_abs().max(1)).to_string())
}

fn commas<'a>(items: impl Iterator<Item = &'a str>) -> String {
    items.collect::<Vec<_>>().join(",")
}

fn lines(map: &BTreeMap<String, String>) -> String {
    map.iter().map(|(key, value)| format!("{key}={}", go_quoted(value))).collect::<Vec<_>>().join("\n")
}

/// Programs parse these files with Go's `strconv.Unquote`, or with a shell.
fn go_quoted(text: &str) -> String {
    let mut quoted = String::from('"');
    for character in text.chars() {
        let code = u32::from(character);
        // Writing to a string cannot fail.
        let _ = match character {
            '"' | '\\' => write!(quoted, "\\{character}"),
            '\x07'..='\r' => write!(quoted, "\\{}", char::from(b"abtnvfr"[code as usize - 7])),
            _ if character.is_ascii_control() => write!(quoted, "\\x{code:02x}"),
            _ if character.is_control() || (character.is_whitespace() && character != ' ') => {
                write!(quoted, "\\u{code:04x}")
            }
            _ => quoted.write_char(character),
        };
    }
    quoted + "\""
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::from_json;

    #[test]
    fn fields_read_as_upstream_writes_them() {
        let pod: Pod = from_json(json!({
            "metadata": {"name": "p", "labels": {"b": "2", "a": "1"}, "annotations": {"x/y": "\"ü\"\n\u{1}"}},
            "status": {"podIPs": [{"ip": "10.0.0.1"}, {"ip": "fd00::1"}]},
        }));
        for (path, expected) in [
            ("metadata.name", "p"),
            ("metadata.labels", "a=\"1\"\nb=\"2\""),
            ("metadata.labels['b']", "2"),
            ("metadata.labels['absent']", ""),
            ("metadata.annotations", r#"x/y="\"ü\"\n\x01""#),
            ("status.podIPs", "10.0.0.1,fd00::1"),
        ] {
            assert_eq!(field_value(&pod, path).unwrap(), expected, "{path}");
        }
        assert!(field_value(&pod, "spec.containers").is_err());
    }

    #[test]
    fn resources_round_up_and_unset_limits_are_the_nodes() {
        let spec: PodSpec = from_json(json!({"containers": [
            {"name": "c", "resources": {"limits": {"cpu": "250m"}, "requests": {"memory": "1500Ki"}}},
        ]}));
        let allocatable = [("memory".to_owned(), Quantity::from_bytes(1 << 30))].into_iter().collect();
        for (resource, divisor, expected) in [
            ("limits.cpu", "0", "1"),
            ("limits.cpu", "1m", "250"),
            ("requests.cpu", "1", "0"),
            ("requests.memory", "1Mi", "2"),
            ("limits.memory", "1Mi", "1024"),
        ] {
            let selector = from_json(json!({"containerName": "c", "resource": resource, "divisor": divisor}));
            assert_eq!(resource_value(&selector, &spec, None, &allocatable).unwrap(), expected, "{resource}");
        }
    }
}
