//! The configuration of a pod's sandbox.

use std::path::Path;

use k8s_openapi::api::core::v1::ContainerPort;
use keelson_cri::v1;

use super::{pod_labels, security};
use crate::pod::Spec;
use crate::sources::manifests::{SOURCE_ANNOTATION, is_static};

/// What the node decides about a sandbox.
pub(crate) struct Inputs<'a> {
    pub attempt: u32,
    pub hostname: String,
    pub dns: v1::DnsConfig,
    pub log_dir: &'a Path,
    pub cgroup_parent: String,
    pub size: keelson_node::SandboxSize,
}

pub(crate) fn config(spec: &Spec, inputs: Inputs<'_>) -> v1::PodSandboxConfig {
    let metadata = &spec.pod.metadata;
    let ports = spec.members().flat_map(|member| member.container.ports.iter().flatten());
    let sysctls = spec.security().sysctls.iter().flatten();
    // A restarted kubelet reads this to know whom to ask about the pod, so the pod's author has no say in it.
    let source = (SOURCE_ANNOTATION.into(), if is_static(&spec.pod) { "file" } else { "api" }.into());
    v1::PodSandboxConfig {
        metadata: Some(v1::PodSandboxMetadata {
            name: spec.name().into(),
            uid: spec.uid().into(),
            namespace: spec.namespace().into(),
            attempt: inputs.attempt,
        }),
        hostname: inputs.hostname,
        log_directory: inputs.log_dir.to_string_lossy().into_owned(),
        dns_config: Some(inputs.dns),
        port_mappings: ports.map(port_mapping).collect(),
        labels: metadata.labels.clone().into_iter().flatten().chain(pod_labels(spec)).collect(),
        annotations: metadata.annotations.clone().into_iter().flatten().chain([source]).collect(),
        linux: Some(v1::LinuxPodSandboxConfig {
            cgroup_parent: inputs.cgroup_parent,
            security_context: Some(security::of_sandbox(spec)),
            sysctls: sysctls.map(|sysctl| (dotted(&sysctl.name), sysctl.value.clone())).collect(),
            overhead: Some(inputs.size.overhead),
            resources: Some(inputs.size.containers),
        }),
        windows: None,
    }
}

/// A sysctl's name with dots between its parts. In the form with slashes, a dot is part of a name such as `eth0.1`.
pub(crate) fn dotted(sysctl: &str) -> String {
    if sysctl.chars().find(|letter| matches!(letter, '.' | '/')) != Some('/') {
        return sysctl.into();
    }
    sysctl.split('/').map(|part| part.replace('.', "/")).collect::<Vec<_>>().join(".")
}

fn port_mapping(port: &ContainerPort) -> v1::PortMapping {
    let protocol = port.protocol.as_deref().and_then(v1::Protocol::from_str_name).unwrap_or(v1::Protocol::Tcp);
    v1::PortMapping {
        protocol: protocol.into(),
        container_port: port.container_port,
        host_port: port.host_port.unwrap_or(0),
        host_ip: port.host_ip.clone().unwrap_or_default(),
    }
}
