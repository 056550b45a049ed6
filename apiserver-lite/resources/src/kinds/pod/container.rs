//! Validation of a pod's containers: ports, environment, probes and hooks.

use std::collections::{HashMap, HashSet};

use keelson_conventions::names;
use serde_json::Value;

use super::{is_sidecar, requirements, security, volumes};
use crate::check::Field;
use crate::json::Json;

const PROBES: [&str; 3] = ["livenessProbe", "readinessProbe", "startupProbe"];
const ENVIRONMENT_FIELDS: [&str; 9] = [
    "metadata.name",
    "metadata.namespace",
    "metadata.uid",
    "spec.nodeName",
    "spec.serviceAccountName",
    "status.hostIP",
    "status.hostIPs",
    "status.podIP",
    "status.podIPs",
];

/// What a pod declares for its containers to name.
struct Declared<'a> {
    volumes: HashMap<&'a str, &'a Value>,
    claims: HashMap<&'a str, &'a Value>,
}

pub(super) fn validate_all(spec: &Field) {
    spec.field("containers").require();
    let declared = Declared { volumes: spec.by_name("volumes"), claims: spec.by_name("resourceClaims") };
    let (mut names, mut host_ports) = (HashSet::new(), HashSet::new());
    for container in spec.each("containers") {
        common(&container, spec, &declared);
        container.field("name").unique(&mut names);

        hooks_and_probes(&container, spec);
        claim_host_ports(&container, &mut host_ports);
    }
    for container in spec.each("initContainers") {
        common(&container, spec, &declared);
        container.field("name").unique(&mut names);

        claim_host_ports(&container, &mut HashSet::new());
        if is_sidecar(&container) {
            hooks_and_probes(&container, spec);
        } else {
            for field in ["lifecycle"].iter().chain(&PROBES).filter_map(|path| container.present(path)) {
                field.forbidden("may not be set for init containers without restartPolicy=Always");
            }
        }
    }
    let targets = names.clone();
    for container in spec.each("ephemeralContainers") {
        common(&container, spec, &declared);
        container.field("name").unique(&mut names);
        ephemeral(&container, &targets);
    }
}

fn common(container: &Field, spec: &Value, declared: &Declared) {
    container.field("name").require_shaped(names::dns_label);
    container.field("image").require();
    container.field("terminationMessagePolicy").require_one_of(&["File", "FallbackToLogsOnError"]);
    ports(container, spec.flag("hostNetwork"));
    container.each("env").for_each(|variable| environment_variable(&variable));
    container.each("envFrom").for_each(|source| environment_source(&source, &container.field("envFrom")));
    volumes::mounts(container, &declared.volumes);
    restart_rules(container);
    container.field("imagePullPolicy").require_one_of(&["Always", "IfNotPresent", "Never"]);
    requirements::of_container(container, spec, &declared.claims);
    security::of_container(&container.field("securityContext"), spec);
}

fn restart_rules(container: &Field) {
    container.field("restartPolicy").one_of(&["Always", "Never", "OnFailure"]);
    if !container.lacks("restartPolicyRules") && !container.has("restartPolicy") {
        container.field("restartPolicy").required("must specify restartPolicy when restart rules are used");
    }
    for rule in container.each("restartPolicyRules") {
        rule.field("action").require_one_of(&["Restart"]);
        rule.field("exitCodes.operator").require_one_of(&["In", "NotIn"]);
    }
}

fn ephemeral(container: &Field, targets: &HashSet<&str>) {
    const REFUSAL: &str = "cannot be set for an Ephemeral Container";
    if let Some(target) = container.filled("targetContainerName")
        && !targets.contains(target.str())
    {
        target.not_found();
    }
    for path in ["ports", "resources", "resizePolicy", "restartPolicy", "lifecycle"].iter().chain(&PROBES) {
        container.field(path).forbid(REFUSAL);
    }
    for mount in container.each("volumeMounts") {
        mount.field("subPath").forbid(REFUSAL);
        mount.field("subPathExpr").forbid(REFUSAL);
    }
}

fn ports(container: &Field, on_host: bool) {
    let mut names = HashSet::new();
    for port in container.each("ports") {
        if let Some(name) = port.filled("name") {
            name.shaped(names::port_name);
            name.unique(&mut names);
        }
        let (inner, outer) = (port.field("containerPort"), port.field("hostPort"));
        if inner.int("") == 0 {
            inner.required("")
        } else {
            inner.port()
        }
        outer.between(1, 65535);
        if on_host && outer.is_set() && outer.value != inner.value {
            outer.invalid("must match `containerPort` when `hostNetwork` is true");
        }
        port.field("protocol").protocol();
    }
}

fn claim_host_ports(container: &Field, taken: &mut HashSet<String>) {
    for port in container.each("ports").filter(|port| port.int("hostPort") != 0) {
        let key = format!("{}/{}/{}", port.text("protocol"), port.text("hostIP"), port.int("hostPort"));
        if let Some(key) = taken.replace(key) {
            port.field("hostPort").showing(&key.into()).duplicate();
        }
    }
}

fn variable_name(name: &str) -> Vec<String> {
    let rule = "a valid environment variable name must consist only of printable ASCII characters other than '='";
    let is_valid = name.bytes().all(|byte| matches!(byte, b' '..=b'~') && byte != b'=');
    if is_valid { Vec::new() } else { vec![rule.into()] }
}

fn environment_variable(variable: &Field) {
    variable.field("name").require_shaped(variable_name);
    let Some(source) = variable.present("valueFrom") else { return };
    if let Some(reference) = source.present("fieldRef") {
        field_reference(&reference, &ENVIRONMENT_FIELDS);
    }
    if let Some(reference) = source.present("resourceFieldRef") {
        requirements::field_reference(&reference);
    }
    for reference in ["configMapKeyRef", "secretKeyRef"].iter().filter_map(|path| source.present(path)) {
        reference.field("name").shaped(names::dns_subdomain);
        reference.field("key").require_shaped(names::data_key);
    }
    match source.entries("").len() {
        0 => source
            .invalid_as("", "must specify one of: `fieldRef`, `resourceFieldRef`, `configMapKeyRef` or `secretKeyRef`"),
        _ if !variable.lacks("value") => source.invalid_as("", "may not be specified when `value` is not empty"),
        1 => {}
        _ => source.invalid_as("", "may not have more than one field specified at a time"),
    }
}

fn environment_source(source: &Field, list: &Field) {
    source.field("prefix").shaped_if_set(variable_name);
    let references = ["configMapRef", "secretRef"].map(|path| source.present(path));
    references.iter().flatten().for_each(|reference| reference.field("name").require_shaped(names::dns_subdomain));
    match references.iter().flatten().count() {
        0 => list.invalid_as("", "must specify one of: `configMapRef` or `secretRef`"),
        1 => {}
        _ => list.invalid_as("", "may not have more than one field specified at a time"),
    }
}

/// A reference to one of the pod's `supported` fields, or to one of its labels or annotations.
pub(super) fn field_reference(reference: &Field, supported: &[&str]) {
    let path = reference.field("fieldPath");
    if !path.require() {
        return;
    }
    if reference.text("apiVersion") != "v1" {
        let version = reference.text("apiVersion");
        return path.invalid(format_args!("error converting fieldPath: unsupported pod version: {version}"));
    }
    let known = ["metadata.labels", "metadata.annotations", "spec.restartPolicy", "spec.schedulerName", "status.phase"];
    match path.str().strip_suffix("']").and_then(|path| path.split_once("['")) {
        Some(("metadata.labels", key)) => reference.text_shaped(key, names::qualified_name),
        Some(("metadata.annotations", key)) => reference.text_shaped(&key.to_ascii_lowercase(), names::qualified_name),
        None if known.contains(&path.str()) || ENVIRONMENT_FIELDS.contains(&path.str()) => path.one_of(supported),
        _ => path.invalid(format_args!("error converting fieldPath: field label not supported: {}", path.str())),
    }
}

fn hooks_and_probes(container: &Field, spec: &Value) {
    for hook in ["lifecycle.postStart", "lifecycle.preStop"].iter().filter_map(|path| container.present(path)) {
        handler(&hook);
        let grace = spec.int("terminationGracePeriodSeconds");
        if hook.has("sleep") && !(0..=grace).contains(&hook.int("sleep.seconds")) {
            let detail = format!("must be non-negative and less than terminationGracePeriodSeconds ({grace})");
            hook.field("sleep").invalid_as(hook.int("sleep.seconds"), detail);
        }
    }
    for (path, probe) in PROBES.into_iter().filter_map(|path| Some((path, container.present(path)?))) {
        handler(&probe);
        probe.non_negative(&[
            "initialDelaySeconds",
            "timeoutSeconds",
            "periodSeconds",
            "successThreshold",
            "failureThreshold",
        ]);
        let grace = probe.field("terminationGracePeriodSeconds");
        grace.positive();
        if path == "readinessProbe" && grace.is_set() {
            grace.invalid("must not be set for readinessProbes");
        } else if path != "readinessProbe" && probe.int("successThreshold") != 1 {
            probe.field("successThreshold").invalid("must be 1");
        }
    }
}

fn handler(handler: &Field) {
    match handler.choice(&["exec", "httpGet", "tcpSocket", "grpc", "sleep"], "handler type") {
        None => handler.required("must specify a handler type"),
        Some("exec") => _ = handler.field("exec.command").require(),
        Some("tcpSocket") => handler.field("tcpSocket.port").port_or_name(),
        Some("grpc") => handler.field("grpc.port").port(),
        Some("httpGet") => {
            handler.field("httpGet.port").port_or_name();
            handler.field("httpGet.scheme").one_of(&["HTTP", "HTTPS"]);
            let headers = handler.field("httpGet.httpHeaders");
            headers.items("").iter().for_each(|header| headers.text_shaped(header.text("name"), header_name));
        }
        Some(_) => {}
    }
}

fn header_name(name: &str) -> Vec<String> {
    let rule = "a valid HTTP header must consist of alphanumeric characters or '-' \
                (e.g. 'X-Header-Name', regex used for validation is '[-A-Za-z0-9]+')";
    let is_valid = !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    if is_valid { Vec::new() } else { vec![rule.into()] }
}
