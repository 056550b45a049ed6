//! The configuration of one run of a container.

use std::path::Path;

use keelson_cri::{labels, v1};

use super::env::{Environment, expand};
use super::layout::{Layout, relative_log};
pub(crate) use super::security::Seccomp;
use super::{GRACE_ANNOTATION, IMAGE_ANNOTATION, pod_labels, security};
use crate::pod::{Image, Member, Spec};

/// What the node has gathered for a container.
pub(crate) struct Inputs<'a> {
    pub attempt: u32,
    pub image: &'a Image,
    pub environment: Environment,
    /// The container's volumes.
    pub mounts: Vec<v1::Mount>,
    /// Whether the runtime has recursive read-only mounts.
    pub recursive_read_only: bool,
    pub resources: v1::LinuxContainerResources,
    pub layout: &'a Layout,
    pub seccomp: Seccomp<'a>,
    pub debug_target: Option<&'a str>,
}

pub(crate) fn config(spec: &Spec, member: Member<'_>, inputs: Inputs<'_>) -> Result<v1::ContainerConfig, String> {
    let Inputs { attempt, image, environment, mut mounts, resources, layout, seccomp, debug_target, .. } = inputs;
    let (container, name) = (member.container, member.name());
    let security = security::of_container(spec, member, image, seccomp, debug_target)?;
    if !inputs.recursive_read_only {
        let mut asked = container.volume_mounts.iter().flatten();
        if let Some(mount) = asked.find(|mount| mount.recursive_read_only.as_deref() == Some("Enabled")) {
            return Err(format!(
                "volume {:?} has recursiveReadOnly: Enabled, which the runtime does not support",
                mount.name
            ));
        }
        mounts.iter_mut().for_each(|mount| mount.recursive_read_only = false);
    }
    let message_path = container.termination_message_path.as_deref().unwrap_or("/dev/termination-log");
    add_unless_covered(&mut mounts, "/etc/hosts", &layout.hosts(), security.readonly_rootfs);
    add_unless_covered(&mut mounts, message_path, &layout.termination_log(name, attempt), false);
    let expanded =
        |words: &Option<Vec<String>>| words.iter().flatten().map(|word| expand(word, &environment)).collect();
    let annotations = [
        ("io.kubernetes.container.restartCount", attempt.to_string()),
        ("io.kubernetes.container.terminationMessagePath", message_path.into()),
        (GRACE_ANNOTATION, spec.grace().as_secs().to_string()),
        (IMAGE_ANNOTATION, member.image().into()),
    ];
    Ok(v1::ContainerConfig {
        metadata: Some(v1::ContainerMetadata { name: name.into(), attempt }),
        image: Some(v1::ImageSpec {
            image: image.id.clone(),
            user_specified_image: member.image().into(),
            ..Default::default()
        }),
        command: expanded(&container.command),
        args: expanded(&container.args),
        working_dir: container.working_dir.clone().unwrap_or_default(),
        envs: environment.into_iter().map(|(key, value)| v1::KeyValue { key, value }).collect(),
        mounts,
        labels: pod_labels(spec).into_iter().chain([(labels::CONTAINER_NAME.into(), name.into())]).collect(),
        annotations: annotations.map(|(key, value)| (key.to_owned(), value)).into(),
        log_path: relative_log(name, attempt),
        stdin: container.stdin == Some(true),
        stdin_once: container.stdin_once == Some(true),
        tty: container.tty == Some(true),
        linux: Some(v1::LinuxContainerConfig { resources: Some(resources), security_context: Some(security) }),
        ..Default::default()
    })
}

/// A volume that the user mounts at the same path takes precedence.
fn add_unless_covered(mounts: &mut Vec<v1::Mount>, container_path: &str, host_path: &Path, readonly: bool) {
    if mounts.iter().all(|mount| mount.container_path != container_path) {
        mounts.push(v1::Mount {
            container_path: container_path.into(),
            host_path: host_path.to_string_lossy().into_owned(),
            readonly,
            selinux_relabel: true,
            ..Default::default()
        });
    }
}
