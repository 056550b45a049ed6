//! The defaults of a pod and of a pod template.

use keelson_conventions::pod_requests;
use serde_json::{Value, json};

use super::{CONTAINER_LISTS, resource_outline};
use crate::json::{Json, JsonMut};
use crate::kinds::volume;

/// A template gets fewer defaults than a pod, so that a change to them does not roll every workload.
pub(super) fn pod(pod: &mut Value) {
    let spec = pod.slot("spec");
    default_spec(spec);
    spec.fill("enableServiceLinks", true);
    if spec.int("terminationGracePeriodSeconds") < 0 {
        spec.set("terminationGracePeriodSeconds", 1);
    }
    let on_host = spec.flag("hostNetwork");
    for list in ["initContainers", "containers"] {
        for container in spec.items_mut(list) {
            request_limits(container);
            for port in container.items_mut("ports").iter_mut().filter(|_| on_host) {
                port.fill("hostPort", port["containerPort"].clone());
            }
        }
    }
    if !spec.lacks("resources.limits") {
        request_for_whole_pod(spec);
    }
    pair_addresses(pod);
}

pub(crate) fn template(object: &mut Value, path: &str) {
    let template = object.slot(path);
    template.map("metadata");
    default_spec(template.slot("spec"));
}

fn default_spec(spec: &mut Value) {
    spec.fill("serviceAccountName", spec["serviceAccount"].clone());
    spec.set("serviceAccount", spec["serviceAccountName"].clone());
    spec.fill("dnsPolicy", "ClusterFirst");
    spec.fill("restartPolicy", "Always");
    spec.fill("schedulerName", "default-scheduler");
    spec.fill("terminationGracePeriodSeconds", 30);
    spec.map("securityContext");
    for path in ["overhead", "resources.limits", "resources.requests"] {
        round_amounts(spec, path);
    }
    for list in CONTAINER_LISTS {
        spec.items_mut(list).iter_mut().for_each(default_container);
    }
    spec.items_mut("volumes").iter_mut().for_each(default_volume);
}

fn default_container(container: &mut Value) {
    container.fill("imagePullPolicy", pull_policy(container.text("image")));
    container.fill("terminationMessagePath", "/dev/termination-log");
    container.fill("terminationMessagePolicy", "File");
    container.map("resources");
    round_amounts(container, "resources.limits");
    round_amounts(container, "resources.requests");
    for port in container.items_mut("ports") {
        port.fill("protocol", "TCP");
    }
    for variable in container.items_mut("env") {
        variable.get_mut("valueFrom").into_iter().for_each(default_field_reference);
    }
    for path in ["livenessProbe", "readinessProbe", "startupProbe"] {
        let Some(probe) = container.at_mut(path) else { continue };
        for (field, value) in
            [("timeoutSeconds", 1), ("periodSeconds", 10), ("successThreshold", 1), ("failureThreshold", 3)]
        {
            probe.fill(field, value);
        }
        default_handler(probe);
    }
    for path in ["lifecycle.postStart", "lifecycle.preStop"] {
        container.at_mut(path).into_iter().for_each(default_handler);
    }
}

/// An image that floats, by the tag `latest` or by having neither tag nor digest, is pulled every time.
fn pull_policy(image: &str) -> &'static str {
    let (name, digest) = image.split_once('@').unwrap_or((image, ""));
    let last_part = name.rsplit('/').next().unwrap_or(name);
    let floats = last_part.split_once(':').map_or(digest.is_empty() && !name.is_empty(), |(_, tag)| tag == "latest");
    let is_readable = !name.starts_with('/')
        && last_part.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'.' | b'_' | b'-' | b':'));
    if floats && is_readable { "Always" } else { "IfNotPresent" }
}

fn default_handler(handler: &mut Value) {
    if let Some(request) = handler.at_mut("httpGet") {
        request.fill("path", "/");
        request.fill("scheme", "HTTP");
    }
    if let Some(call) = handler.at_mut("grpc") {
        call.fill("service", "");
    }
}

fn default_field_reference(source: &mut Value) {
    if let Some(reference) = source.at_mut("fieldRef") {
        reference.fill("apiVersion", "v1");
    }
}

fn default_volume(volume: &mut Value) {
    if volume.entries("").iter().all(|(field, _)| *field == "name") {
        volume.set("emptyDir", json!({}));
    }
    for path in ["secret", "configMap", "downwardAPI", "projected"] {
        volume.at_mut(path).into_iter().for_each(|files| files.fill("defaultMode", 0o644));
    }
    volume.items_mut("downwardAPI.items").iter_mut().for_each(default_field_reference);
    for source in volume.items_mut("projected.sources") {
        source.items_mut("downwardAPI.items").iter_mut().for_each(default_field_reference);
        source.at_mut("serviceAccountToken").into_iter().for_each(|token| token.fill("expirationSeconds", 3600));
    }
    if let Some(image) = volume.at_mut("image") {
        image.fill("pullPolicy", pull_policy(image.text("reference")));
    }
    volume.at_mut("ephemeral.volumeClaimTemplate").into_iter().for_each(volume::default_claim_spec);
    volume::default_source(volume);
}

/// Nothing is allotted in less than thousandths.
pub(crate) fn round_amounts(holder: &mut Value, path: &str) {
    for amount in holder.at_mut(path).and_then(Value::as_object_mut).into_iter().flat_map(|list| list.values_mut()) {
        if let Some(exact) = amount.quantity("").filter(|exact| exact.rounded_to_milli() != *exact) {
            *amount = exact.rounded_to_milli().to_string().into();
        }
    }
}

fn request_limits(holder: &mut Value) {
    if let Some(limits) = holder.at("resources.limits").as_object().filter(|limits| !limits.is_empty()).cloned() {
        let requests = holder.map("resources.requests");
        limits.into_iter().for_each(|(name, amount)| _ = requests.entry(name).or_insert(amount));
    }
}

/// A pod with limits of its own requests what its containers do, or else those limits.
fn request_for_whole_pod(spec: &mut Value) {
    let mut outline = resource_outline(spec);
    (outline.resources, outline.overhead) = (None, None);
    for (name, amount) in pod_requests(&outline).iter().filter(|(name, _)| matches!(name.as_str(), "cpu" | "memory")) {
        spec.map("resources.requests").entry(name).or_insert(amount.to_string().into());
    }
    request_limits(spec);
}

/// `podIP` is the first of `podIPs`. Where they differ, the writer knew only the older field.
fn pair_addresses(pod: &mut Value) {
    let listed = pod.at("status.podIPs")[0]["ip"].clone();
    if pod.lacks("status.podIP") {
        pod.set("status.podIP", listed);
    } else if *pod.at("status.podIP") != listed {
        pod.set("status.podIPs", json!([{"ip": pod.at("status.podIP")}]));
    }
}

#[cfg(test)]
mod tests {
    use super::pull_policy;

    #[test]
    fn only_a_floating_image_is_always_pulled() {
        for image in ["nginx", "nginx:latest", "localhost:5000/nginx", "nginx:latest@sha256:00"] {
            assert_eq!(pull_policy(image), "Always", "{image}");
        }
        for image in ["nginx:1", "localhost:5000/nginx:1", "nginx@sha256:00", "", "NGINX"] {
            assert_eq!(pull_policy(image), "IfNotPresent", "{image}");
        }
    }
}
